"""What the command lines share: argument types, and errors without a traceback."""

import argparse
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")


@contextmanager
def one_line_errors(*kinds: type[Exception]) -> Iterator[None]:
    """Exit with a message in place of a traceback, for an `OSError` or an error of these kinds."""
    kinds = (OSError, *kinds)
    try:
        yield
    except BrokenPipeError:
        # The reader, such as `head`, has seen enough. This keeps the exit from flushing again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except kinds as error:
        raise SystemExit(f"error: {error}") from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None


def argument_type(parse: Callable[[str], T]) -> Callable[[str], T]:
    """Return `parse` as an argument's `type`. argparse would hide its `ValueError`'s message."""

    def checked(text: str) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return checked
