"""Running a benchmark's function on several ranks, in fresh processes, and reporting."""

import ctypes
import importlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

_ROOT = Path(__file__).parents[1]


def launch(target: str, *arguments: object, ranks: int = 2) -> list[Any]:
    """Return each rank's result of `"module:function"`, run under torchrun, one thread each."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        command += ["--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
        command += ["-m", "benchmarks.launch", target, json.dumps(arguments), folder]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        done = subprocess.run(command, cwd=_ROOT, env=environment, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"{target} failed:\n{done.stderr[-12000:]}")
        return [json.loads(Path(folder, str(rank)).read_text()) for rank in range(ranks)]


def memory_mib(field: str = "VmRSS") -> float:
    """Return this process's resident memory; "VmHWM" is its peak. Linux with glibc only."""
    # Otherwise the C allocator's hoard of freed memory would count as held.
    ctypes.CDLL(None).malloc_trim(0)
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


@contextmanager
def peak_growth_mib() -> Iterator[list[float]]:
    """Yield a list that, after the block, holds how far resident memory rose within it."""
    growth, before = list[float](), memory_mib()
    Path("/proc/self/clear_refs").write_text("5")
    yield growth
    growth.append(memory_mib("VmHWM") - before)


def drop_from_page_cache(folder: Path) -> None:
    """Make the next read of a folder's files, which must have been synced, go to the disk."""
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a Markdown table."""
    table = Table(*headers, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*row)
    Console(width=160).print(table)


def _run_rank(target: str, arguments: str, folder: str) -> None:
    import torch.distributed as dist

    module, function = target.split(":")
    dist.init_process_group("gloo")
    result = getattr(importlib.import_module(module), function)(*json.loads(arguments))
    Path(folder, str(dist.get_rank())).write_text(json.dumps(result))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    _run_rank(*sys.argv[1:])
