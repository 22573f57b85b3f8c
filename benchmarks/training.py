"""Training steps beside TorchRec's: `python -m benchmarks.training [WORKLOAD ...]`."""

import argparse
from functools import partial

import torch
import torch.distributed as dist
from rich.console import Console

from benchmarks.launch import launch, memory_mib, parse_with_workloads, print_table
from benchmarks.sides import (
    BUILDERS,
    Blocks,
    copy_into_torchrec,
    gradient_noise,
    median_ms,
    ratio_cells,
    take_turns,
    time_block,
)
from benchmarks.workloads import ALL_WORKLOADS, DISTRIBUTIONS, MADE_UP, WORKLOADS, make_batches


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


def main() -> None:
    """Run the workloads and print one table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=11, help="timed blocks a side (default 11)")
    parser.add_argument("--no-memory", action="store_true", help="skip the peak-memory launches")
    parser.add_argument("--made-up", action="store_true", help="run the made-up shapes")
    parser.add_argument("--ranks", type=int, default=2, help="default 2")
    parser.add_argument("--threads", default="1", help="threads a rank (default 1)")
    options, rows = parse_with_workloads(parser, ALL_WORKLOADS, WORKLOADS), []
    run = partial(launch, ranks=options.ranks, OMP_NUM_THREADS=options.threads)
    for name in MADE_UP if options.made_up else options.workloads:
        with Console().status(name):
            times = run("benchmarks.training:time_both", name, options.blocks)[0]
            for distribution in DISTRIBUTIONS:
                both = times[distribution]["torchrec"], times[distribution]["shardwise"]
                row = [name, distribution, *(f"{median_ms(side):.1f}" for side in both)]
                row += ratio_cells(*both)
                for side in () if options.no_memory else ("torchrec", "shardwise"):
                    peaks = run("benchmarks.training:peak_memory", name, side, distribution)
                    row.append(f"{sum(peaks):,.0f}")
                rows.append(row)
    headers = ["workload", "ids", "TorchRec ms", "shardwise ms", "ratio", "by block"]
    print_table(headers + ["TorchRec MiB", "shardwise MiB"] * (not options.no_memory), rows)


if __name__ == "__main__":
    main()
