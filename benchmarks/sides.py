"""The same workload under shardwise and under TorchRec, each planned by its own planner."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from benchmarks.workloads import Workload

_OPTIONS = {"lr": 0.01, "eps": 1e-8}
_CPU = torch.device("cpu")
_Around = Callable[[nn.Module], nn.Module]
Blocks = dict[str, list[list[float]]]


class Model(nn.Module):
    """A workload's tables, on `meta`, built from the classes of either library."""

    def __init__(self, library: Any, workload: Workload, **options: Any) -> None:
        super().__init__()
        config = library.EmbeddingBagConfig if workload.pooled else library.EmbeddingConfig
        kind = library.EmbeddingBagCollection if workload.pooled else library.EmbeddingCollection
        tables = [
            config(
                num_embeddings=rows,
                embedding_dim=workload.dim,
                name=name,
                feature_names=[name],
                **options,
            )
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

    def features(self, ids: Tensor, lengths: Tensor) -> Any:
        """Return a batch in the library's container."""
        return self.library.KeyedJaggedTensor(keys=self.workload.names, values=ids, lengths=lengths)

    def forward(self, ids: Tensor, lengths: Tensor) -> Any:
        """Build the input, and return the finished output."""
        output = self.model(self.features(ids, lengths))
        # TorchRec's managed-collision collections also return their remapped features.
        output = output[0] if isinstance(output, tuple) else output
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


def gradient_noise(workload: Workload, device: torch.device = _CPU) -> Tensor:
    """Return enough random numbers to cut any batch's output gradients from."""
    rows = len(workload.rows) if workload.pooled else 2 * sum(workload.ids_per_sample)
    return torch.randn(workload.batch_size * rows * workload.dim, device=device)


def time_block(
    side: Side, batches: Sequence[tuple[Tensor, Tensor]], noise: Tensor, steps: int = 0
) -> list[float]:
    """Return the seconds of each of some steps in a row, by default a block's. Collective."""
    dist.barrier()
    seconds = []
    for step in range(steps or side.workload.block_steps):
        start = time.perf_counter()
        side.step(*batches[step % len(batches)], noise)
        seconds.append(time.perf_counter() - start)
    return seconds


def take_turns(runs: Mapping[str, Callable[[], list[float]]], blocks: int) -> Blocks:
    """Return the seconds from each run, by block. A first block warms up and is left out."""
    rounds = [{label: run() for label, run in runs.items()} for _ in range(1 + blocks)]
    return {label: [each[label] for each in rounds[1:]] for label in runs}


def median_ms(blocks: Sequence[Sequence[float]]) -> float:
    """Return the median step of some blocks."""
    return 1e3 * median(step for block in blocks for step in block)


def ratio_cells(over: Sequence[Sequence[float]], under: Sequence[Sequence[float]]) -> list[str]:
    """Return a table's cells for the ratio of two runs' median steps, and its range by block."""
    ratios = [median(a) / median(b) for a, b in zip(over, under, strict=True)]
    return [f"{median_ms(over) / median_ms(under):.2f}", f"{min(ratios):.1f}-{max(ratios):.1f}"]


def ratios(launches: Sequence[Blocks], over: str, under: str) -> list[float]:
    """Return, for each launch, the ratio of two runs' median steps."""
    return [median_ms(each[over]) / median_ms(each[under]) for each in launches]


def ms_cell(launches: Sequence[Blocks], label: str) -> str:
    """Return a table's cell for a run's median step, in the median launch."""
    return f"{median(median_ms(each[label]) for each in launches):.1f}"


def ratio_cell(launches: Sequence[Blocks], over: str, under: str) -> str:
    """Return a table's cell for the median of `ratios`, with their range if there are several."""
    found = ratios(launches, over, under)
    return f"{median(found):.2f}" + f" ({min(found):.2f}-{max(found):.2f})" * (len(found) > 1)


def shardwise_model(workload: Workload, **options: Any) -> nn.Module:
    """Return our model, on `meta`, with its fused optimizer. `options` go to the configs."""
    import sharding
    from sharding.optim import RowWiseAdagrad, apply_optimizer_in_backward

    model = Model(sharding, workload, **options)
    apply_optimizer_in_backward(RowWiseAdagrad, model.parameters(), _OPTIONS)
    return model


def torchrec_model(workload: Workload) -> Any:
    """Return TorchRec's model likewise."""
    import torchrec
    from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

    model = Model(torchrec, workload)
    # TorchRec writes into the options that it is given.
    apply_optimizer_in_backward(torchrec.optim.RowWiseAdagrad, model.parameters(), {**_OPTIONS})
    return model


def _bare(tables: nn.Module) -> nn.Module:
    return tables


def build_shardwise(
    workload: Workload,
    around: _Around = _bare,
    device: torch.device = _CPU,
    *,
    dynamic: Any = None,
    layouts: list[str] | None = None,
    **options: Any,
) -> Side:
    """Return our side. `around` makes a model of the tables, and `options` go to the wrapper."""
    import planner
    import sharding

    model = around(shardwise_model(workload, dynamic=dynamic))
    given = planning(planner, workload, device, sharding_types=layouts)
    plan = planner.EmbeddingShardingPlanner(**given).collective_plan(model)
    return Side(
        workload,
        sharding,
        sharding.DistributedModelParallel(model, device=device, plan=plan, **options),
    )


def build_torchrec(
    workload: Workload, around: _Around = _bare, device: torch.device = _CPU
) -> Side:
    """Return TorchRec's side, with its default sharders and bounds checks."""
    import torchrec
    from torchrec.distributed import DistributedModelParallel, planner

    # On CPU its other kernel, for replicated tables, pools a sequence's rows and then fails. On a
    # GPU the fused one is the one to beat.
    limits = {} if workload.pooled and device == _CPU else {"compute_kernels": ["fused"]}
    chooser = planner.EmbeddingShardingPlanner(**planning(planner, workload, device, **limits))
    model = around(torchrec_model(workload))
    plan = chooser.collective_plan(model, pg=dist.group.WORLD)
    return Side(workload, torchrec, DistributedModelParallel(model, device=device, plan=plan))


BUILDERS: dict[str, Callable[..., Side]] = {
    "shardwise": build_shardwise,
    "torchrec": build_torchrec,
}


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


def planning(
    planner: Any, workload: Workload, device: torch.device, **limits: Any
) -> dict[str, Any]:
    """Return the arguments of either library's planner."""
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    host_size = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
    memory = {} if device == _CPU else {"hbm_cap": torch.cuda.mem_get_info(device)[1]}
    return {
        "topology": planner.Topology(
            world_size=ranks, compute_device=device.type, local_world_size=host_size, **memory
        ),
        "batch_size": workload.batch_size,
        "constraints": {
            name: planner.ParameterConstraints(pooling_factors=[float(ids)], **limits)
            for name, ids in zip(workload.names, workload.ids_per_sample, strict=True)
        },
    }
