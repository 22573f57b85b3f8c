"""Time to the first step, with a cold and a warm kernel cache: `python -m benchmarks.startup`."""

import argparse
import importlib
import tempfile
import time
from itertools import pairwise
from statistics import median

import torch.distributed as dist

from benchmarks.launch import launch, memory_mib, parse_with_workloads, print_table
from benchmarks.sides import BUILDERS, gradient_noise
from benchmarks.workloads import WORKLOADS, make_batches

_PACKAGES = {"shardwise": "sharding", "torchrec": "torchrec.distributed"}


def time_start(name: str, label: str) -> list[float]:
    """Return the seconds to import, to plan and wrap, and to take a step; then the peak MiB."""
    workload = WORKLOADS[name]
    (batch,) = make_batches(workload, "power-law", rank=dist.get_rank(), count=1)
    noise, marks = gradient_noise(workload), list[float]()

    def mark() -> None:
        dist.barrier()
        marks.append(time.perf_counter())

    mark()
    importlib.import_module(_PACKAGES[label])
    mark()
    side = BUILDERS[label](workload)
    mark()
    side.step(*batch, noise)
    mark()
    seconds = [stop - start for start, stop in pairwise(marks)]
    return [*seconds, sum(seconds), memory_mib("VmHWM")]


def main() -> None:
    """Start each side several times, in turns, and print the medians."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="default 3")
    options, rows = parse_with_workloads(parser, WORKLOADS, ["one-hot"]), []
    starts = {"TorchRec": "torchrec", "cold": "shardwise", "warm": "shardwise"}
    for name in options.workloads:
        found: dict[str, list[list[float]]] = {start: [] for start in starts}
        for _ in range(options.rounds):
            with tempfile.TemporaryDirectory() as cache:
                for start, side in starts.items():
                    ranks = launch(
                        "benchmarks.startup:time_start", name, side, NUMBA_CACHE_DIR=cache
                    )
                    found[start].append([*ranks[0][:-1], sum(rank[-1] for rank in ranks)])
        for start, rounds in found.items():
            *seconds, peak = map(median, zip(*rounds, strict=True))
            rows.append([name, start, *(f"{each:.2f}" for each in seconds), f"{peak:,.0f}"])
    headers = ["import s", "plan and wrap s", "first step s", "in all s", "peak MiB"]
    print_table(["workload", "start", *headers], rows)


if __name__ == "__main__":
    main()
