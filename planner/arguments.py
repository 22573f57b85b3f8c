"""Argument types that the command lines share."""

import argparse
import re
from collections.abc import Callable
from decimal import Decimal
from typing import TypeVar

T = TypeVar("T")
_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4, "p": 5}


def argument_type(parse: Callable[[str], T]) -> Callable[[str], T]:
    """Return `parse` as an argument's `type`. argparse would hide its `ValueError`'s message."""

    def checked(text: str) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return checked


def parse_bytes(text: str) -> int:
    """Return a size such as "80GiB" or "80G" (powers of 1024), "80 GB" (of 1000) or "4096B"."""
    match = re.fullmatch(r"(\d+\.?\d*(?:e\d\d?)?)\s*(?:([kmgtp])(i?)(b?)|b)", text.strip().lower())
    if not match:
        raise ValueError(f"{text!r} is not a size; give a number and a unit, such as 80GiB")
    base = 1000 if match[4] and not match[3] else 1024
    return int(Decimal(match[1]) * base ** _UNITS[match[2] or ""])
