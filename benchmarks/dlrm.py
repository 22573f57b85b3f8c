"""A whole DLRM step beside TorchRec's, plain and pipelined: `python -m benchmarks.dlrm`."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from itertools import cycle, pairwise
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import sharding
from benchmarks.launch import launch, parse_with_workloads, print_table
from benchmarks.sides import (
    Blocks,
    Side,
    build_shardwise,
    build_torchrec,
    median_ms,
    ratio_cells,
    take_turns,
)
from benchmarks.workloads import WORKLOADS, Workload, make_batches

DENSE_FEATURES = 13
POOLED = [name for name, workload in WORKLOADS.items() if workload.pooled]


class DLRM(nn.Module):
    """The layers of the model for Criteo Terabyte, over a workload's tables."""

    def __init__(self, workload: Workload, tables: nn.Module) -> None:
        super().__init__()
        self.sparse, count = tables, len(workload.rows) + 1
        self.bottom = _mlp(DENSE_FEATURES, 512, 256, workload.dim)
        self.top = _mlp(workload.dim + count * (count - 1) // 2, 512, 512, 256, 1)[:-1]
        self._pairs = tuple(torch.triu_indices(count, count, 1))

    def forward(self, batch: tuple[Tensor, Any]) -> tuple[Tensor, Tensor]:
        """Return the loss and each sample's logit. A sample is a click if its first id is odd."""
        dense, features = batch
        # Asked for first, so that a library that returns a promise can overlap the bottom layers.
        pooled, first = self.sparse(features), self.bottom(dense)
        vectors = torch.cat([first, pooled.values()], dim=1).view(len(first), -1, first.shape[1])
        products = torch.bmm(vectors, vectors.transpose(1, 2))[:, *self._pairs]
        logits = self.top(torch.cat([first, products], dim=1))[:, 0]
        labels = (features.values()[: len(logits)] % 2).float()
        return F.binary_cross_entropy_with_logits(logits, labels), logits


def _mlp(*sizes: int) -> nn.Sequential:
    pairs = pairwise(sizes)
    return nn.Sequential(*(each for pair in pairs for each in (nn.Linear(*pair), nn.ReLU())))


def _stepper(side: Side, is_pipelined: bool) -> Callable[[], object]:
    """Return what trains a side on its next batch."""
    dense = torch.rand(side.workload.batch_size, DENSE_FEATURES)
    ids = make_batches(side.workload, "power-law", rank=dist.get_rank())
    batches = ((dense, side.features(*batch)) for batch in cycle(ids))
    model = side.model.module
    optimizer = torch.optim.SGD([*model.bottom.parameters(), *model.top.parameters()], lr=0.01)
    if is_pipelined:
        return partial(sharding.TrainPipelineSparseDist(side.model, optimizer).progress, batches)

    def step() -> None:
        optimizer.zero_grad()
        side.model(next(batches))[0].backward()
        optimizer.step()

    return step


def _time(step: Callable[[], object], steps: int) -> list[float]:
    dist.barrier()
    marks = [time.perf_counter()]
    for _ in range(steps):
        step()
        marks.append(time.perf_counter())
    return [stop - start for start, stop in pairwise(marks)]


def time_models(name: str, blocks: int) -> Blocks:
    """Return the step seconds of TorchRec, of our plain loop and of our pipeline, in turns."""
    workload = WORKLOADS[name]
    around = partial(DLRM, workload)
    steps = {
        "TorchRec": _stepper(build_torchrec(workload, around), False),
        "shardwise": _stepper(build_shardwise(workload, around), False),
        "pipelined": _stepper(build_shardwise(workload, around), True),
    }
    count = workload.block_steps // 2
    return take_turns({label: partial(_time, step, count) for label, step in steps.items()}, blocks)


def print_models(found: dict[str, Blocks]) -> None:
    """Print the results of `time_models`, by workload."""
    rows = [
        [
            name,
            *(f"{median_ms(each):.1f}" for each in times.values()),
            *ratio_cells(times["TorchRec"], times["shardwise"]),
            *ratio_cells(times["shardwise"], times["pipelined"]),
        ]
        for name, times in found.items()
    ]
    headers = ["TorchRec ms", "shardwise ms", "pipelined ms", "TorchRec over ours", "by block"]
    print_table(["workload", *headers, "plain over pipelined", "by block"], rows)


def main() -> None:
    """Run the workloads and print one table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=7, help="timed blocks a side (default 7)")
    options = parse_with_workloads(parser, POOLED)
    run = partial(launch, "benchmarks.dlrm:time_models")
    print_models({name: run(name, options.blocks)[0] for name in options.workloads})


if __name__ == "__main__":
    main()
