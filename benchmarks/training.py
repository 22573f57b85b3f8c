"""Training steps beside TorchRec's: `python -m benchmarks.training [WORKLOAD ...]`."""

import argparse
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from itertools import product
from typing import Any

import torch
import torch.distributed as dist
from rich.console import Console

from benchmarks.launch import launch, memory_mib, parse_with_workloads, print_table
from benchmarks.sides import (
    BUILDERS,
    Blocks,
    copy_into_torchrec,
    gradient_noise,
    ms_cell,
    ratio_cell,
    take_turns,
    time_block,
)
from benchmarks.workloads import ALL_WORKLOADS, DISTRIBUTIONS, MADE_UP, WORKLOADS, make_batches

SIDES = "torchrec", "shardwise"
Launches = dict[tuple[str, str], list[Blocks]]


def time_both(name: str, blocks: int) -> dict[str, Blocks]:
    """Return step seconds by id distribution, side and block. The sides take turns."""
    from sharding import full_state_dict

    workload = ALL_WORKLOADS[name]
    sides = {side: build(workload) for side, build in BUILDERS.items()}
    noise, times = gradient_noise(workload), {}
    for distribution in DISTRIBUTIONS:
        batches = make_batches(workload, distribution, rank=dist.get_rank())
        copy_into_torchrec(full_state_dict(sides["shardwise"].model), sides["torchrec"].model)
        ours, theirs = (side.by_feature(*batches[0]) for side in sides.values())
        # A bag of 100 rows is summed in a different order on each side.
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
        del ours, theirs
        runs = {label: partial(time_block, side, batches, noise) for label, side in sides.items()}
        times[distribution] = take_turns(runs, blocks)
    return times


def peak_memory(name: str, side: str, distribution: str) -> float:
    """Return the peak MiB of a process that runs only one side."""
    workload = ALL_WORKLOADS[name]
    batches = make_batches(workload, distribution, rank=dist.get_rank())
    time_block(BUILDERS[side](workload), batches, gradient_noise(workload))
    return memory_mib("VmHWM")


def measure(names: Iterable[str], blocks: int, launches: int, **where: Any) -> Launches:
    """Return `time_both`'s results of each launch, by workload and id distribution."""
    found: Launches = defaultdict(list)
    for _, name in product(range(launches), names):
        with Console().status(name):
            times = launch("benchmarks.training:time_both", name, blocks, **where)[0]
        for distribution, own in times.items():
            found[name, distribution].append(own)
    return found


def print_steps(found: Launches) -> None:
    """Print the results of `measure`."""
    rows = [
        [*key, *(ms_cell(own, side) for side in SIDES), ratio_cell(own, *SIDES)]
        for key, own in found.items()
    ]
    print_table(["Workload", "Ids", "TorchRec ms", "shardwise ms", "Ratio (by launch)"], rows)


def main() -> None:
    """Run the workloads, and print a table of times and one of memory."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=11, help="timed blocks a side (default 11)")
    parser.add_argument("--launches", type=int, default=1, help="default 1; 0 for memory alone")
    parser.add_argument("--no-memory", action="store_true", help="skip the peak-memory launches")
    parser.add_argument("--made-up", action="store_true", help="run the made-up shapes")
    parser.add_argument("--ranks", type=int, default=2, help="default 2")
    parser.add_argument("--threads", default="1", help="threads a rank (default 1)")
    options, rows = parse_with_workloads(parser, ALL_WORKLOADS, WORKLOADS), []
    names = MADE_UP if options.made_up else options.workloads
    where = {"ranks": options.ranks, "OMP_NUM_THREADS": options.threads}
    if options.launches:
        print_steps(measure(names, options.blocks, options.launches, **where))
    if options.no_memory:
        return
    run = partial(launch, "benchmarks.training:peak_memory", **where)
    for name, distribution in product(names, DISTRIBUTIONS):
        peaks = [sum(run(name, side, distribution)) for side in SIDES]
        rows.append([name, distribution, *(f"{peak:,.0f}" for peak in peaks)])
    print_table(["Workload", "Ids", "TorchRec MiB", "shardwise MiB"], rows)


if __name__ == "__main__":
    main()
