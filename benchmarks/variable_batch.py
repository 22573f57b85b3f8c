"""A step with each user's bags written out, and shared: `python -m benchmarks.variable_batch`."""

import argparse
import time
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from benchmarks.launch import launch, print_table
from benchmarks.sides import BUILDERS, Blocks, Side, median_ms, ratio_cells, take_turns
from benchmarks.workloads import Workload

FEATURES, ROWS, DIM, SAMPLES, CANDIDATES = 8, 200_000, 64, 4096, 16
HISTORIES = (1, 10, 50)
_STEPS = 6


def _arguments(history: int, is_shared: bool, names: list[str], seed: int) -> dict[str, Any]:
    """Return a batch: the users' features, with `history` ids a bag, then the items', with one."""
    generator, users = torch.Generator().manual_seed(seed), SAMPLES // CANDIDATES
    histories = torch.randint(ROWS, (FEATURES, users, history), generator=generator)
    items = torch.randint(ROWS, (FEATURES * SAMPLES,), generator=generator)
    samples, shared = torch.arange(SAMPLES), dict[str, Any]()
    if is_shared:
        shared["stride_per_key_per_rank"] = [[users]] * FEATURES + [[SAMPLES]] * FEATURES
        indices = [samples // CANDIDATES] * FEATURES + [samples] * FEATURES
        shared["inverse_indices"] = names, torch.stack(indices)
    else:
        histories = histories[:, samples // CANDIDATES]
    lengths = torch.full(histories.shape[:2], history).flatten(), torch.ones_like(items)
    values = torch.cat([histories.flatten(), items])
    return {"keys": names, "values": values, "lengths": torch.cat(lengths).int(), **shared}


def _time(side: Side, batches: list[dict[str, Any]], gradient: Tensor) -> list[float]:
    dist.barrier()
    seconds = []
    for arguments in batches:
        start = time.perf_counter()
        side.model(side.library.KeyedJaggedTensor(**arguments)).wait().values().backward(gradient)
        seconds.append(time.perf_counter() - start)
    return seconds


def time_steps(history: int, blocks: int) -> Blocks:
    """Return the step seconds of each library on each form of the same batches, in turns."""
    ids = (history,) * FEATURES + (1,) * FEATURES
    workload, runs = Workload((ROWS,) * len(ids), ids, DIM, SAMPLES), {}
    gradient, first = torch.randn(SAMPLES, len(ids) * DIM), _STEPS * dist.get_rank()
    for library, build in BUILDERS.items():
        for form, is_shared in (("written out", False), ("shared", True)):
            seeds = range(first, first + _STEPS)
            batches = [_arguments(history, is_shared, workload.names, seed) for seed in seeds]
            runs[f"{library} {form}"] = partial(_time, build(workload), batches, gradient)
    return take_turns(runs, blocks)


def main() -> None:
    """Run each length of history, and print one table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=5, help="timed blocks a side (default 5)")
    blocks, rows = parser.parse_args().blocks, []
    for history in HISTORIES:
        times = launch("benchmarks.variable_batch:time_steps", history, blocks)[0]
        gain = ratio_cells(times["shardwise written out"], times["shardwise shared"])
        lead = ratio_cells(times["torchrec shared"], times["shardwise shared"])
        rows.append([str(history), *(f"{median_ms(t):.1f}" for t in times.values()), *gain, *lead])
    ratios = ["our gain", "by block", "TorchRec over ours, shared", "by block"]
    print_table(["ids a user's bag", *(f"{label} ms" for label in times), *ratios], rows)


if __name__ == "__main__":
    main()
