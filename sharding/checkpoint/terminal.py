"""What the commands that work on checkpoints share: a progress bar, tables, and one-line errors."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich import box, progress
from rich.console import Console
from rich.table import Table

from sharding.checkpoint.rewriting import Progress
from sharding.errors import CheckpointError


@contextmanager
def progress_bar(label: str) -> Iterator[Progress]:
    """Show the bytes done, the speed and the time left, on standard error."""
    columns = (progress.DownloadColumn(binary_units=True), progress.TransferSpeedColumn())
    console = Console(stderr=True)
    with progress.Progress(
        *progress.Progress.get_default_columns(), *columns, console=console
    ) as bar:

        def start(total_bytes: int) -> Callable[[int], None]:
            task = bar.add_task(label, total=total_bytes)
            return lambda count: bar.advance(task, count)

        yield start


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print rows under headers, without ever cutting a name short."""
    table = Table(*headers, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for row in rows:
        table.add_row(*row)
    Console(width=10_000, markup=False, highlight=False, emoji=False).print(table)


@contextmanager
def one_line_errors() -> Iterator[None]:
    """End the process with a message in place of a traceback, for what a user can mend."""
    try:
        yield
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (CheckpointError, ValueError, OSError) as error:
        raise SystemExit(f"error: {error}") from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None
