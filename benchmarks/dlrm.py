"""Whole models' steps beside TorchRec's, plain and pipelined: `python -m benchmarks.dlrm`."""

import argparse
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from itertools import cycle, pairwise, product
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
    gradient_noise,
    ms_cell,
    ratio_cell,
    take_turns,
)
from benchmarks.workloads import WORKLOADS, Workload, make_batches

DENSE_FEATURES = 13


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
        return _loss(self.top(torch.cat([first, products], dim=1))[:, 0], features)


class SequenceModel(nn.Module):
    """Passes each id's row through two layers, and pools each list by attention."""

    def __init__(self, workload: Workload, tables: nn.Module) -> None:
        super().__init__()
        self.sparse, dim = tables, workload.dim
        self.bottom = _mlp(DENSE_FEATURES, 512, 256, dim)
        self.items = _mlp(dim, 2 * dim, dim)
        self.top = _mlp(dim * (len(workload.rows) + 1), 512, 256, 1)[:-1]

    def forward(self, batch: tuple[Tensor, Any]) -> tuple[Tensor, Tensor]:
        """Return the loss and each sample's logit."""
        dense, features = batch
        sequences, query = self.sparse(features), self.bottom(dense)
        vectors = [query]
        for key in features.keys():  # noqa: SIM118
            items = self.items(sequences[key].values())
            samples = torch.repeat_interleave(sequences[key].lengths().long())
            weights = (items * query.index_select(0, samples)).sum(1, keepdim=True).sigmoid()
            vectors.append(torch.zeros_like(query).index_add(0, samples, weights * items))
        return _loss(self.top(torch.cat(vectors, dim=1))[:, 0], features)


class NoTables(nn.Module):
    """Returns ready-made results, and drops their gradients. So it costs nothing."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self._workload, self._values = workload, gradient_noise(workload) / 100
        self._leaf = torch.empty(0, requires_grad=True)

    def forward(self, features: Any) -> Any:
        names, dim = self._workload.names, self._workload.dim
        if self._workload.pooled:
            values = _Constant.apply(self._values.view(features.stride(), -1), self._leaf)
            return sharding.KeyedTensor(names, [dim] * len(names), values)
        counts, lengths = features.length_per_key(), features.lengths().view(len(names), -1)
        parts = self._values.view(-1, dim)[: sum(counts)].split(counts)
        return {
            name: sharding.JaggedTensor(_Constant.apply(part, self._leaf), lengths=own)
            for name, part, own in zip(names, parts, lengths, strict=True)
        }


class _Constant(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, leaf: Tensor) -> Tensor:
        return values.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None]:
        return None, None


def _loss(logits: Tensor, features: Any) -> tuple[Tensor, Tensor]:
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
    named = side.model.named_parameters()
    optimizer = torch.optim.SGD([param for name, param in named if "sparse." not in name], lr=0.01)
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
    """Return the step seconds of TorchRec, our loop, our pipeline and the dense layers alone."""
    workload = WORKLOADS[name]
    around = partial(DLRM if workload.pooled else SequenceModel, workload)
    dense = sharding.DistributedModelParallel(around(NoTables(workload)))
    steps = {
        "TorchRec": _stepper(build_torchrec(workload, around), False),
        "shardwise": _stepper(build_shardwise(workload, around), False),
        "pipelined": _stepper(build_shardwise(workload, around), True),
        "dense": _stepper(Side(workload, sharding, dense), False),
    }
    # Short blocks keep the sides close in time, as the ratios that matter here are near 1.
    count = workload.block_steps // 4
    return take_turns({label: partial(_time, step, count) for label, step in steps.items()}, blocks)


def measure(
    names: Iterable[str], blocks: int, launches: int, run: Callable[..., list[Any]] = launch
) -> dict[str, list[Blocks]]:
    """Return `time_models`'s results of each launch, by workload."""
    found = defaultdict(list)
    for _, name in product(range(launches), names):
        found[name].append(run("benchmarks.dlrm:time_models", name, blocks)[0])
    return found


def print_models(found: dict[str, list[Blocks]]) -> None:
    """Print the results of `measure`."""
    pairs = ("TorchRec", "shardwise"), ("shardwise", "pipelined"), ("shardwise", "dense")
    rows = [
        [name, *(ms_cell(own, label) for label in own[0]), *(ratio_cell(own, *p) for p in pairs)]
        for name, own in found.items()
    ]
    times = ["TorchRec ms", "shardwise ms", "Pipelined ms", "Dense alone ms"]
    ratios = ["TorchRec over ours", "Plain over pipelined", "Ours over dense alone"]
    print_table(["Workload", *times, *ratios], rows)


def main() -> None:
    """Run the workloads and print one table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=7, help="timed blocks a side (default 7)")
    parser.add_argument("--launches", type=int, default=1, help="default 1")
    options = parse_with_workloads(parser, WORKLOADS)
    print_models(measure(options.workloads, options.blocks, options.launches))


if __name__ == "__main__":
    main()
