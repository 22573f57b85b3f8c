"""Our step by stage, and the machine's floor: `python -m benchmarks.floor [WORKLOAD ...]`."""

import argparse
import time
from collections.abc import Sequence
from functools import partial
from statistics import mean
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from benchmarks.launch import launch, parse_with_workloads, print_table
from benchmarks.sides import (
    Side,
    build_shardwise,
    gradient_noise,
    median_ms,
    ratio_cells,
    take_turns,
    time_block,
)
from benchmarks.workloads import ALL_WORKLOADS, DISTRIBUTIONS, WORKLOADS, Workload, make_batches
from sharding.comm.context import ShardingContext

STAGES = ("route", "ids", "lookup", "results", "assemble", "spread", "gradients", "update")
# Ids go out, results come back, and gradients go out: each needs the one before.
_EXCHANGES = 3
# Far more than a processor's caches hold, as the tables are.
_ARENA_BYTES = 2**28


class Moved(NamedTuple):
    """The bytes that a step cannot avoid, for the mean rank."""

    read: float
    written: float
    sent: float


def least_bytes(workload: Workload, batches: Sequence[tuple[Tensor, Tensor]]) -> Moved:
    """Return what a step must move, given each rank's batch, if every row lives on one rank."""
    ranks, tables, row = len(batches), len(workload.rows), 4 * workload.dim
    by_rank = [ids.split(lengths.view(tables, -1).sum(1).tolist()) for ids, lengths in batches]
    inputs = sum(ids.nbytes + lengths.nbytes for ids, lengths in batches)
    outputs = row * sum(len(lengths if workload.pooled else ids) for ids, lengths in batches)
    distinct = sum(len(torch.cat(parts).unique()) for parts in zip(*by_rank, strict=True))
    crossing = 0
    for ids in (ids for own in by_rank for ids in own):
        # Either distinct rows or sums travel, with 4 bytes an id, and then their gradients.
        rows, sums = len(ids.unique()), 4 * len(ids) + 2 * row * workload.batch_size
        crossing += min(rows * (4 + 2 * row), sums) if workload.pooled else rows * (4 + 2 * row)
    # A row is read to look it up, then read and written to update it, as is its 4-byte state.
    read, written = inputs + outputs + distinct * (2 * row + 4), outputs + distinct * (row + 4)
    return Moved(read / ranks, written / ranks, crossing * (ranks - 1) / ranks**2)


class Floor:
    """A step that does only what none can avoid: one plain copy, and exchanges of 8 bytes."""

    def __init__(self) -> None:
        self._exchange = ShardingContext(dist.group.WORLD, torch.device("cpu"), None).sizes
        self._arena, self._place = torch.ones(2, _ARENA_BYTES, dtype=torch.uint8).numpy(), 0

    def time_block(self, moved: Moved, steps: int) -> list[float]:
        """Return the seconds of each of some steps in a row. Collective."""
        # A copy reads and writes each byte, as sending one does.
        size, sizes = (
            int((moved.read + moved.written) / 2 + moved.sent),
            [8 * (rank != dist.get_rank()) for rank in range(dist.get_world_size())],
        )
        sent, received = torch.zeros(2, sum(sizes), dtype=torch.uint8)
        dist.barrier()
        seconds = []
        for _ in range(steps):
            start = time.perf_counter()
            self._copy(size)
            for _ in range(_EXCHANGES):
                self._exchange.all_to_all(sent, sizes, received, sizes, "the floor")()
            seconds.append(time.perf_counter() - start)
        return seconds

    def _copy(self, size: int) -> None:
        while size:
            stop = min(self._place + size, _ARENA_BYTES)
            self._arena[1, self._place : stop] = self._arena[0, self._place : stop]
            size, self._place = size - (stop - self._place), stop % _ARENA_BYTES


def stage_ms(side: Side, batches: Sequence[tuple[Tensor, Tensor]], noise: Tensor) -> list[float]:
    """Return the mean time in each of the profiler's ranges, then outside them all. Collective."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        seconds = time_block(side, batches, noise, 4 * side.workload.block_steps)
    totals = {event.key: event.cpu_time_total for event in profile.key_averages()}
    inside = [totals[f"shardwise.{stage}"] / 1e3 / len(seconds) for stage in STAGES]
    return [*inside, 1e3 * mean(seconds) - sum(inside)]


def measure(name: str, blocks: int) -> dict[str, Any]:
    """Return, by id distribution, the bytes, our step and the floor in turns, and the stages."""
    workload, found = ALL_WORKLOADS[name], {}
    side, floor, noise = build_shardwise(workload), Floor(), gradient_noise(workload)
    for distribution in DISTRIBUTIONS:
        everyone = [
            make_batches(workload, distribution, rank=rank) for rank in range(dist.get_world_size())
        ]
        batches, moved = everyone[dist.get_rank()], least_bytes(workload, [b[0] for b in everyone])
        runs = {
            "step": partial(time_block, side, batches, noise),
            "floor": partial(floor.time_block, moved, workload.block_steps),
        }
        found[distribution] = moved, take_turns(runs, blocks), stage_ms(side, batches, noise)
    return found


def main() -> None:
    """Run the workloads, and print the floors and the stages."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=11, help="timed blocks (default 11)")
    options, floors, stages = parse_with_workloads(parser, ALL_WORKLOADS, WORKLOADS), [], []
    for name in options.workloads:
        ranks = launch("benchmarks.floor:measure", name, options.blocks)
        for distribution, (moved, times, _) in ranks[0].items():
            cells = [f"{each / 2**20:.1f}" for each in moved]
            cells += [f"{median_ms(times[run]):.2f}" for run in ("floor", "step")]
            floors.append([name, distribution, *cells, *ratio_cells(times["step"], times["floor"])])
            by_stage = zip(*(rank[distribution][2] for rank in ranks), strict=True)
            stages.append([name, distribution, *(f"{mean(each):.2f}" for each in by_stage)])
    headers = ["MiB read", "written", "sent", "floor ms", "step ms", "over the floor", "by block"]
    print_table(["workload", "ids", *headers], floors)
    print_table(["workload", "ids", *STAGES, "outside"], stages)


if __name__ == "__main__":
    main()
