"""Checking that a model, its optimizers and a strategy go together, and giving them their mesh."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.optim import Optimizer
from torch.utils.data import DistributedSampler

from sharding.dense.layouts import is_spread, layout_of, shard_dense, unwrapped
from sharding.dense.meshes import BATCH_AXES, PIPELINE_AXIS, mesh_sizes
from sharding.dense.optimizers import follow_parameters, is_sharded, shard_optimizer
from sharding.dense.staging import cut_stages
from sharding.dense.strategy import Strategy
from sharding.model_parallel import DistributedModelParallel
from sharding.modules.tags import tag_of
from sharding.optim.torch_optim_checks import replacement_of
from sharding.torch_private import uncompiled


def check_job(
    model: nn.Module, loader: Any, loss: Any, optimizers: Sequence[Any], strategy: Strategy
) -> None:
    """Raise for what `to_static` cannot run. Nothing is changed."""
    arguments = [("model", model, nn.Module), ("strategy", strategy, Strategy)]
    for name, value, kind in (*arguments, *(("optimizer", each, Optimizer) for each in optimizers)):
        if not isinstance(value, kind):
            raise TypeError(f"the {name} must be a {kind.__name__}, got {type(value).__name__}")
    if (loss is not None and not callable(loss)) or callable(loader):
        raise TypeError("to_static takes (model, loader, loss, ...), and the loss is a function")
    own = {id(param) for param in model.parameters()}
    for optimizer in optimizers:
        if strategy.sharding_stage and is_sharded(optimizer):
            raise ValueError(
                "sharding_stage is set, but the optimizer is already sharded; drop one"
            )
        for param in (param for group in optimizer.param_groups for param in group["params"]):
            if id(replacement_of(param)) not in own:
                raise ValueError(
                    f"the {type(optimizer).__name__} holds a parameter of shape "
                    f"{list(param.shape)} that is not the model's; build it after wrapping"
                )
    fused = [
        tag for p in model.parameters() if p.requires_grad and (tag := tag_of(p)) and tag.fused
    ]
    is_fp16 = strategy.mixed_precision == torch.float16
    if fused and optimizers and (is_fp16 or strategy.max_grad_norm):
        raise ValueError(
            f"{'mixed_precision=float16' if is_fp16 else 'max_grad_norm'} cannot be combined with "
            f"table {fused[0].config.name!r}, which is updated in backward; give the table to the "
            f"optimizer, or drop the option"
        )
    sizes = _mesh_shape(model, strategy)
    _check_pipeline(model, strategy, sizes)
    _check_sampler(model, loader, sizes)


def assemble(model: nn.Module, optimizers: Sequence[Optimizer], strategy: Strategy) -> None:
    """Lay the model out if it needs that, and shard the optimizers. Collective."""
    if not layout_of(model) and (sizes := _mesh_shape(model, strategy)):
        shard_dense(model, sizes)
    for optimizer in optimizers:
        follow_parameters(optimizer)
        if strategy.sharding_stage:
            shard_optimizer(optimizer, stage=strategy.sharding_stage, axis=strategy.sharding_axis)


def _mesh_shape(model: nn.Module, strategy: Strategy) -> dict[str, int]:
    """Return the mesh that the model has or is to get. It is empty if the model needs none."""
    if layout := layout_of(model):
        return layout._sizes
    ranks, wrapper = dist.get_world_size() if dist.is_initialized() else 1, uncompiled(model)
    if ranks == 1 or is_spread(model):
        return {}
    axis = strategy.sharding_axis if strategy.sharding_axis in BATCH_AXES else "data"
    if strategy.pipeline_schedule:
        stages = len(strategy.split_points) + 1 if strategy.split_points else ranks
        return mesh_sizes({PIPELINE_AXIS: stages, axis: -1}, ranks)
    keeps_wrapping = isinstance(wrapper, DistributedModelParallel) and (
        (wrapper._data_parallel and not strategy.sharding_stage) or wrapper._peers.world_size == 1
    )
    return {} if keeps_wrapping else {axis: ranks}


def _check_pipeline(model: nn.Module, strategy: Strategy, sizes: dict[str, int]) -> None:
    stages = sizes.get(PIPELINE_AXIS, 1)
    if not strategy.pipeline_schedule:
        if stages > 1:
            raise ValueError(f"the mesh has {stages} pipeline stages; set pipeline_schedule too")
        return
    if any(isinstance(module, FSDPModule) for module in model.modules()):
        raise ValueError(
            "pipeline_schedule cannot be combined with parameters that are split over a batch "
            "axis; put those ranks on the data axis, and use sharding_stage=1"
        )
    if stages == 1:
        raise ValueError(
            f"pipeline_schedule needs a mesh whose {PIPELINE_AXIS!r} axis has at least 2 ranks; "
            f"start more ranks, or give shard_dense such a mesh"
        )
    if strategy.pipeline_schedule == "1F1B" and (strategy.micro_batches or stages) < stages:
        raise ValueError(
            f"1F1B needs at least as many micro_batches as its {stages} stages, "
            f"got {strategy.micro_batches}"
        )
    cut_stages(unwrapped(model), stages, strategy.split_points)


def _check_sampler(model: nn.Module, loader: Any, sizes: dict[str, int]) -> None:
    sampler, layout = getattr(loader, "sampler", None), layout_of(model)
    if not isinstance(sampler, DistributedSampler) or not sizes:
        return
    ranks = sizes.get("data", 1) * sizes.get("fsdp", 1)
    rank = layout.batch_rank if layout else dist.get_rank() % ranks
    if (sampler.num_replicas, sampler.rank) != (ranks, rank):
        raise ValueError(
            f"the loader's sampler takes part {sampler.rank} of {sampler.num_replicas}, but on the "
            f"mesh {sizes} this rank needs part {rank} of {ranks}; give it num_replicas={ranks} "
            f"and rank={rank}"
        )
