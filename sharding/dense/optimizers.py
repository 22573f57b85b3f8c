"""Splitting an optimizer's state, and its parameters and gradients, over a mesh axis."""

from collections.abc import Iterator
from functools import partial, wraps
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Optimizer

from sharding.comm.objects import gather, run_and_sync_errors
from sharding.dense.elementwise import require_elementwise
from sharding.dense.layouts import DenseLayout, layout_of
from sharding.dense.meshes import BATCH_AXES, build_mesh, require_axis, require_mesh, sizes_of
from sharding.dense.stepping import ShardFn, SplitStep, split_further
from sharding.modules.tags import tag_of
from sharding.optim.torch_optim_checks import replacement_of
from sharding.wrapping.checks import refuse_differences
from sharding.wrapping.joining import find_group

OptimizerT = TypeVar("OptimizerT", bound=Optimizer)
_WHAT = "sharding the optimizer"


def shard_optimizer(
    optimizer: OptimizerT,
    shard_fn: ShardFn | None = None,
    *,
    stage: int = 0,
    axis: str | None = None,
    mesh: DeviceMesh | None = None,
) -> OptimizerT:
    """Split an element-wise optimizer's dense state, in place, and return it. Collective.

    Tables keep the state that their plan gives them.

    Args:
        shard_fn: In place of a stage. Given `(state name, parameter, state as a DTensor)`, returns
            the state as it is to be kept.
        stage: 0 lays state out like its parameter, and 1 also splits it over `axis`. 2 splits the
            gradients too, and 3 the parameters, which a layer gathers only while it runs.
            After `shard_dense`, 2 does what 3 does.
        axis: Defaults to the mesh's last batch axis that has several ranks.
        mesh: Defaults to that of the parameters, or else to all ranks on one axis.
    """
    group = find_group(None)

    def inspect() -> dict[str, str]:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                f"shard_optimizer takes a torch optimizer, got {type(optimizer).__name__}"
            )
        if is_sharded(optimizer):
            raise ValueError("the optimizer is already sharded; ask for a stage in one place only")
        if stage not in (0, 1, 2, 3) or not (shard_fn is None or callable(shard_fn)):
            raise ValueError(f"give a stage from 0 to 3 or a function, not {shard_fn or stage!r}")
        if shard_fn and stage:
            raise ValueError(f"shard_fn and stage={stage} both place the state; give one of them")
        require_elementwise(optimizer)
        return {"the stage": f"{stage} on {axis}"}

    refuse_differences(gather(group, run_and_sync_errors(group, inspect, _WHAT), _WHAT), "sharding")
    follow_parameters(optimizer)
    params = list(_dense(optimizer))
    if group is None or not params:
        return optimizer
    layout = next(filter(None, map(layout_of, params)), None)
    mesh = require_mesh(_default_mesh(params, layout, axis) if mesh is None else mesh)
    axis = _split_axis(mesh, axis) if stage else None
    if stage > 1 and axis and layout:
        if axis not in BATCH_AXES:
            raise ValueError(f"stage {stage} splits over one of {BATCH_AXES}, not over {axis!r}")
        layout._split_parameters(params, axis)
        follow_parameters(optimizer)
    elif stage > 1 and axis:
        _split_dtensors(params, axis, stage)
    _install(optimizer, SplitStep(mesh, axis, shard_fn))
    return optimizer


def is_sharded(optimizer: Optimizer) -> bool:
    """Whether `shard_optimizer` has been given this optimizer."""
    return hasattr(optimizer, "_place_state")


def follow_parameters(optimizer: Optimizer) -> None:
    """Give an optimizer the parameters that have taken the place of its own. Collective."""
    for group in optimizer.param_groups:
        for index, old in enumerate(group["params"]):
            new: Any = replacement_of(old)
            if new is old:
                continue
            group["params"][index] = new
            for name, value in optimizer.state.pop(old, {}).items():
                if isinstance(value, Tensor) and value.dim() and value.shape == old.shape:
                    whole = value.full_tensor() if isinstance(value, DTensor) else value
                    where = new.device_mesh, new.placements
                    value = distribute_tensor(whole, *where, src_data_rank=None).clone()
                optimizer.state[new][name] = value


def _dense(optimizer: Optimizer) -> Iterator[Tensor]:
    return (p for group in optimizer.param_groups for p in group["params"] if not tag_of(p))


def _default_mesh(params: list[Tensor], layout: DenseLayout | None, axis: str | None) -> Any:
    if layout:
        return layout.mesh
    meshes = [param.device_mesh for param in params if isinstance(param, DTensor)]
    if meshes:
        return max(meshes, key=DeviceMesh.size)
    return build_mesh({axis or "data": -1}, device_type=params[0].device.type)


def _split_axis(mesh: DeviceMesh, axis: str | None) -> str | None:
    """Return the axis that a stage splits over, or `None` if that has only one rank."""
    sizes = sizes_of(mesh)
    if axis is None:
        if not sizes.keys() & set(BATCH_AXES) and mesh.size() > 1:
            raise ValueError(
                f"the mesh's axes are {list(sizes)}, and none is one of {BATCH_AXES}; name the "
                f"one to split over with axis=, and give mesh= if it is not the parameters'"
            )
        return next((a for a in reversed(sizes) if a in BATCH_AXES and sizes[a] > 1), None)
    require_axis(axis, sizes, "shard_optimizer")
    if axis not in sizes and mesh.size() > 1:
        raise ValueError(
            f"the mesh {sizes} has no axis {axis!r} to split over; name one of its own"
        )
    return axis if sizes.get(axis, 1) > 1 else None


def _split_dtensors(params: list[Tensor], axis: str, stage: int) -> None:
    """Split parameters that were placed by hand. DTensor gathers them where they are used."""
    spread = [p for p in params if isinstance(p, DTensor) and axis in sizes_of(p.device_mesh)]
    if len(spread) < len(params):
        raise ValueError(
            f"stage {stage} needs all {len(params)} dense parameters on a mesh with the axis "
            f"{axis!r}, but only {len(spread)} are; call shard_dense or shard_layer first, or ask "
            f"to_static for Strategy(sharding_stage={stage})"
        )
    for param in spread:
        placements = split_further(param, axis)
        if stage == 3 and placements != param.placements:
            split = param.redistribute(placements=placements).detach().clone()
            torch.utils.swap_tensors(param, torch.nn.Parameter(split, param.requires_grad))
        if param.requires_grad:
            param.register_hook(partial(DTensor.redistribute, placements=placements))


def _install(optimizer: Any, split: SplitStep) -> None:
    whole_step = optimizer.step

    @wraps(whole_step)
    def step(self: Optimizer, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        with split.on_pieces(self):
            whole_step()
        return loss

    with torch.no_grad():
        for param in _dense(optimizer):
            state = optimizer.state.get(param, {})
            state.update({name: split.place(name, param, value) for name, value in state.items()})
    # The optimizer keeps its class, so schedulers and checkpoints see what they expect.
    optimizer.step, optimizer._place_state = MethodType(step, optimizer), split.place
