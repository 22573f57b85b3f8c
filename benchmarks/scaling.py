"""What ten times the batch, the tables or the rows costs: `python -m benchmarks.scaling`."""

import argparse
from dataclasses import replace
from functools import partial

import torch.distributed as dist

from benchmarks.launch import launch, parse_with_workloads, print_table
from benchmarks.sides import (
    Blocks,
    build_shardwise,
    gradient_noise,
    median_ms,
    ratio_cells,
    take_turns,
    time_block,
)
from benchmarks.workloads import DISTRIBUTIONS, Workload, make_batches

_ROWS = (200_000, 200_000, 20_000, 2_000) * 2
BASES = {
    "one-hot": Workload(_ROWS, (1,) * 8, 64, 2048),
    "multi-hot": Workload(_ROWS, (20,) * 8, 64, 1024),
    "sequence": Workload(_ROWS[:4], (100,) * 4, 64, 256, pooled=False),
}
_SAME_IDS = "rows, same ids spread out"


def time_variants(name: str, blocks: int) -> dict[str, Blocks]:
    """Return the step seconds of a workload and its larger forms, which take turns."""
    base, rank, times = BASES[name], dist.get_rank(), {}
    workloads = {
        "base": base,
        "batch": replace(base, batch_size=10 * base.batch_size),
        "tables": replace(base, rows=10 * base.rows, ids_per_sample=10 * base.ids_per_sample),
        "rows": replace(base, rows=tuple(10 * rows for rows in base.rows)),
    }
    sides = {label: build_shardwise(workload) for label, workload in workloads.items()}
    sides[_SAME_IDS], noise = sides["rows"], gradient_noise(workloads["batch"])
    for distribution in DISTRIBUTIONS:
        batches = {n: make_batches(each, distribution, rank=rank) for n, each in workloads.items()}
        # More rows also mean fewer repeated ids. This form has as many as the base.
        batches[_SAME_IDS] = [(10 * ids, lengths) for ids, lengths in batches["base"]]
        runs = {n: partial(time_block, side, batches[n], noise) for n, side in sides.items()}
        times[distribution] = take_turns(runs, blocks)
    return times


def main() -> None:
    """Run the workloads and print one table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=5, help="timed blocks (default 5)")
    options, rows = parse_with_workloads(parser, BASES), []
    for name in options.workloads:
        found = launch("benchmarks.scaling:time_variants", name, options.blocks)[0]
        for distribution, times in found.items():
            base = times.pop("base")
            cells = ("{} ({})".format(*ratio_cells(each, base)) for each in times.values())
            rows.append([name, distribution, f"{median_ms(base):.1f}", *cells])
    print_table(["workload", "ids", "base ms", *(f"10 x {label}" for label in times)], rows)


if __name__ == "__main__":
    main()
