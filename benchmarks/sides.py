"""The same workload under shardwise and under TorchRec, each planned by its own planner."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from benchmarks.workloads import Workload

_OPTIONS = {"lr": 0.01, "eps": 1e-8}


class Model(nn.Module):
    """A workload's tables, on `meta`, built from the classes of either library."""

    def __init__(self, library: Any, workload: Workload) -> None:
        super().__init__()
        config = library.EmbeddingBagConfig if workload.pooled else library.EmbeddingConfig
        kind = library.EmbeddingBagCollection if workload.pooled else library.EmbeddingCollection
        tables = [
            config(num_embeddings=rows, embedding_dim=workload.dim, name=name, feature_names=[name])
            for name, rows in zip(workload.names, workload.rows, strict=True)
        ]
        self.tables = kind(tables=tables, device=torch.device("meta"))

    def forward(self, features: Any) -> Any:
        return self.tables(features)


@dataclass
class Side:
    """A wrapped model, and the library whose containers it takes."""

    workload: Workload
    library: Any
    model: Any

    def forward(self, ids: Tensor, lengths: Tensor) -> Any:
        """Build the input, and return the finished output."""
        names = self.workload.names
        output = self.model(self.library.KeyedJaggedTensor(keys=names, values=ids, lengths=lengths))
        return output.wait() if hasattr(output, "wait") else output

    def by_feature(self, ids: Tensor, lengths: Tensor) -> dict[str, Tensor]:
        """Return each feature's output. TorchRec orders a pooled output's keys its own way."""
        with torch.no_grad():
            output = self.forward(ids, lengths)
        pooled = self.workload.pooled
        return {n: output[n] if pooled else output[n].values() for n in self.workload.names}

    def step(self, ids: Tensor, lengths: Tensor, noise: Tensor) -> None:
        """Run forward and backward. The output gradients are cut from `noise`, at no cost."""
        result, start, gradients = self.forward(ids, lengths), 0, []
        outputs = [
            each.values() for each in ([result] if self.workload.pooled else result.values())
        ]
        for output in outputs:
            gradients.append(noise[start : start + output.numel()].view(output.shape))
            start += output.numel()
        torch.autograd.backward(outputs, gradients)


def gradient_noise(workload: Workload) -> Tensor:
    """Return enough random numbers to cut any batch's output gradients from."""
    rows = len(workload.rows) if workload.pooled else 2 * sum(workload.ids_per_sample)
    return torch.randn(workload.batch_size * rows * workload.dim)


def time_block(
    side: Side, batches: Sequence[tuple[Tensor, Tensor]], noise: Tensor, steps: int = 16
) -> list[float]:
    """Return the seconds of each of some steps in a row. Collective."""
    dist.barrier()
    seconds = []
    for step in range(steps):
        start = time.perf_counter()
        side.step(*batches[step % len(batches)], noise)
        seconds.append(time.perf_counter() - start)
    return seconds


def shardwise_model(workload: Workload) -> nn.Module:
    """Return our model, on `meta`, with its fused optimizer."""
    import sharding
    from sharding.optim import RowWiseAdagrad, apply_optimizer_in_backward

    model = Model(sharding, workload)
    apply_optimizer_in_backward(RowWiseAdagrad, model.parameters(), _OPTIONS)
    return model


def build_shardwise(workload: Workload) -> Side:
    """Return our side."""
    import planner
    import sharding

    model = shardwise_model(workload)
    plan = planner.EmbeddingShardingPlanner(**_planning(planner, workload)).collective_plan(model)
    return Side(workload, sharding, sharding.DistributedModelParallel(model, plan=plan))


def build_torchrec(workload: Workload) -> Side:
    """Return TorchRec's side, with its default sharders and bounds checks."""
    import torchrec
    from torchrec.distributed import DistributedModelParallel, planner
    from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

    model = Model(torchrec, workload)
    apply_optimizer_in_backward(torchrec.optim.RowWiseAdagrad, model.parameters(), _OPTIONS)
    chooser = planner.EmbeddingShardingPlanner(**_planning(planner, workload))
    plan = chooser.collective_plan(model, pg=dist.group.WORLD)
    return Side(
        workload, torchrec, DistributedModelParallel(model, device=torch.device("cpu"), plan=plan)
    )


BUILDERS = {"shardwise": build_shardwise, "torchrec": build_torchrec}


def copy_into_torchrec(state: dict[str, Tensor], model: Any) -> None:
    """Give a TorchRec model the whole tables in `state`."""
    with torch.no_grad():
        for name, value in model.state_dict().items():
            if not hasattr(value, "local_shards"):
                value.copy_(state[name])
                continue
            for shard in value.local_shards():
                (top, left), (rows, columns) = shard.metadata.shard_offsets, shard.tensor.shape
                shard.tensor.copy_(state[name][top : top + rows, left : left + columns])


def _planning(planner: Any, workload: Workload) -> dict[str, Any]:
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    return {
        "topology": planner.Topology(
            world_size=ranks, compute_device="cpu", local_world_size=ranks
        ),
        "batch_size": workload.batch_size,
        "constraints": {
            name: planner.ParameterConstraints(pooling_factors=[float(ids)])
            for name, ids in zip(workload.names, workload.ids_per_sample, strict=True)
        },
    }
