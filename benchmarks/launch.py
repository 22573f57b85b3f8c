"""Running a benchmark's function on several ranks, in fresh processes, and reporting."""

import argparse
import ctypes
import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

_ROOT = Path(__file__).parents[1]
TORCHRUN = (sys.executable, "-m", "torch.distributed.run")


def launch(target: str, *arguments: object, ranks: int = 2, **variables: str) -> list[Any]:
    """Return each rank's result of `"module:function"`, run under torchrun.

    `variables` are added to the environment. Without `OMP_NUM_THREADS`, a rank has one thread.
    """
    agent = [*TORCHRUN, "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    return run_agents([agent], target, arguments, variables)


def run_agents(
    agents: Sequence[Sequence[str]], target: str, arguments: object, variables: Mapping[str, str]
) -> list[Any]:
    """Do `launch` with some torchrun commands at once. If one fails, the others are stopped."""
    environment = {**os.environ, "OMP_NUM_THREADS": "1", **variables}
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        program = ["-m", "benchmarks.launch", target, json.dumps(arguments), folder]
        running = [
            subprocess.Popen([*agent, *program], cwd=_ROOT, env=environment, stdout=log, stderr=log)
            for agent in agents
        ]
        try:
            while None in (codes := [each.poll() for each in running]) and not any(codes):
                time.sleep(0.5)
        finally:
            for each in running:
                each.terminate()
                each.wait()
        if any(codes):
            log.seek(0)
            raise SystemExit(f"{target} failed:\n{log.read()[-12000:]}")
        results = sorted(Path(folder).iterdir(), key=lambda path: int(path.name))
        return [json.loads(path.read_text()) for path in results]


def run_example(name: str, *options: str) -> Any:
    """Return the metrics of a program under `examples/`, run on two ranks."""
    agent = [*TORCHRUN, "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    with tempfile.TemporaryDirectory() as folder:
        command = [
            *agent,
            str(_ROOT / "examples" / name),
            f"--json={folder}/metrics.json",
            *options,
        ]
        if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise SystemExit(done.stderr[-4000:])
        return json.loads(Path(folder, "metrics.json").read_text())


def parse_with_workloads(
    parser: argparse.ArgumentParser, known: Collection[str], default: Iterable[str] = ()
) -> argparse.Namespace:
    """Return the command line's options, with `workloads`: those named, `default`, or all."""
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(known))
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(known):
        parser.error(f"unknown workloads {sorted(unknown)}; the choices are {list(known)}")
    options.workloads = options.workloads or list(default or known)
    return options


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
    Console(width=200).print(table)


def _run_rank(target: str, arguments: str, folder: str) -> None:
    import torch.distributed as dist

    module, function = target.split(":")
    dist.init_process_group(os.environ.get("BENCHMARK_BACKEND", "gloo"))
    result = getattr(importlib.import_module(module), function)(*json.loads(arguments))
    Path(folder, str(dist.get_rank())).write_text(json.dumps(result))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    _run_rank(*sys.argv[1:])
