"""ZeRO: splitting an optimizer's state, gradients and parameters over a mesh axis."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import wraps
from types import MethodType
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.optim import Optimizer

from sharding.comm.objects import gather, run_and_sync_errors
from sharding.comm.transport import as_bytes, exchange_error
from sharding.dense.dtensors import (
    copy_shard,
    from_local_shard,
    local_shard,
    redistribute_gradients,
)
from sharding.dense.layout import DenseLayout, layout_of
from sharding.dense.mesh import BATCH_AXES, build_mesh, require_axis, require_mesh, sizes_of
from sharding.optim.combined import plain_optimizers
from sharding.optim.registry import parameters_of
from sharding.optim.torch_optim_checks import replacement_of
from sharding.parallel.averaging import buckets, unflatten_into
from sharding.parallel.checks import refuse_differences
from sharding.parallel.job import find_group
from sharding.tables.info import table_info

ShardFn = Callable[[str, Tensor, DTensor], Tensor]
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
    if isinstance(optimizer, Optimizer) and (parts := plain_optimizers(optimizer)) != [optimizer]:
        for part in (each for each in parts if list(_dense_parameters(each))):
            shard_optimizer(part, shard_fn, stage=stage, axis=axis, mesh=mesh)
        return optimizer
    group = find_group(None)

    def check() -> dict[str, str]:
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
        _require_elementwise(optimizer)
        return {"the stage": f"{stage} on {axis}"}

    refuse_differences(gather(group, run_and_sync_errors(group, check, _WHAT), _WHAT), "sharding")
    replace_stale_parameters(optimizer)
    params = list(_dense_parameters(optimizer))
    if group is None or not params:
        return optimizer
    layout = next(filter(None, map(layout_of, params)), None)
    mesh = require_mesh(_default_mesh(params, layout, axis) if mesh is None else mesh)
    axis = _split_axis(mesh, axis) if stage else None
    if stage > 1 and axis and layout:
        if axis not in BATCH_AXES:
            raise ValueError(f"stage {stage} splits over one of {BATCH_AXES}, not over {axis!r}")
        layout._split_parameters(params, axis)
        replace_stale_parameters(optimizer)
    elif stage > 1 and axis:
        _split_dtensors(params, axis, stage)
    _wrap_step(optimizer, _ShardedStep(mesh, axis, shard_fn))
    return optimizer


def is_sharded(optimizer: Optimizer) -> bool:
    """Whether `shard_optimizer` has been given this optimizer."""
    return hasattr(optimizer, "_place_state")


def replace_stale_parameters(optimizer: Optimizer) -> None:
    """Swap an optimizer's parameters, and their state, for the sharded ones. Collective."""
    for group in optimizer.param_groups:
        for index, old in enumerate(group["params"]):
            new: Any = replacement_of(old)
            if new is old:
                continue
            group["params"][index] = new
            for name, value in optimizer.state.pop(old, {}).items():
                if _is_per_element(value, old):
                    full = value.full_tensor() if isinstance(value, DTensor) else value
                    value = copy_shard(full, new.device_mesh, new.placements)
                optimizer.state[new][name] = value


def _dense_parameters(optimizer: Optimizer) -> Iterator[Tensor]:
    return (param for param in parameters_of(optimizer) if not table_info(param))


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
    on_axis = [p for p in params if isinstance(p, DTensor) and axis in sizes_of(p.device_mesh)]
    if len(on_axis) < len(params):
        raise ValueError(
            f"stage {stage} needs all {len(params)} dense parameters on a mesh with the axis "
            f"{axis!r}, but only {len(on_axis)} are; call shard_dense or shard_layer first, or ask "
            f"to_static for Strategy(sharding_stage={stage})"
        )
    for param in on_axis:
        placements = _split_further(param, axis)
        if stage == 3 and placements != param.placements:
            split = param.redistribute(placements=placements).detach().clone()
            torch.utils.swap_tensors(param, torch.nn.Parameter(split, param.requires_grad))
        redistribute_gradients(param, placements)


def _wrap_step(optimizer: Any, sharded: "_ShardedStep") -> None:
    """Replace the `step` of one optimizer instance.

    Step hooks cannot do this: torch skips the second when a step raises, which would leave the
    optimizer holding temporary shards in place of the model's parameters.
    """
    original_step = optimizer.step

    @wraps(original_step)
    def step(self: Optimizer, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        with sharded.without_autocast(), sharded.on_shards(self):
            original_step()
        return loss

    with torch.no_grad(), sharded.without_autocast():
        for param in _dense_parameters(optimizer):
            state = optimizer.state.get(param, {})
            state.update({name: sharded.place(name, param, value) for name, value in state.items()})
    # The optimizer keeps its class, so schedulers and checkpoints see what they expect.
    optimizer.step, optimizer._place_state = MethodType(step, optimizer), sharded.place


def _require_elementwise(optimizer: Optimizer) -> None:
    """Raise unless stepping a small matrix and stepping its halves give the same values."""
    name, generator = type(optimizer).__name__, torch.Generator().manual_seed(0)
    refusal = f"{name} is not element-wise, so its state cannot be split; leave it unsharded"
    values = torch.randn(3, 4, 6, generator=generator, device="cpu").cumsum(1)
    for group in optimizer.param_groups:
        try:
            whole = _trial_steps(optimizer, group, values)
            halves = [_trial_steps(optimizer, group, half) for half in values.chunk(2, dim=1)]
        except Exception as error:
            raise ValueError(f"{refusal}. A trial step failed: {error}") from error
        if not torch.allclose(whole, torch.cat(halves), rtol=1e-5, atol=1e-6):
            raise ValueError(refusal)


def _trial_steps(optimizer: Optimizer, group: dict[str, Any], values: Tensor) -> Tensor:
    """Return `values[0]` after a step of a copy of the optimizer with each further row."""
    trial, param = copy.copy(optimizer), values[0].clone().requires_grad_()
    vars(trial).update({n: v for n, v in vars(optimizer).items() if n not in vars(trial)})
    options = copy.deepcopy({n: v for n, v in group.items() if n not in ("params", "param_names")})
    # A warm-up may have left the learning rate at zero, where every optimizer would pass.
    changes = {"lr": 0.1, "capturable": False, "fused": False}
    trial.param_groups = [
        options | {n: changes[n] for n in changes.keys() & options} | {"params": [param]}
    ]
    trial.state = defaultdict(dict)
    if isinstance(trial, torch.optim.Adagrad):
        # The one optimizer of torch's that makes its state when it is built.
        trial.state[param] = {"step": torch.tensor(0.0), "sum": torch.zeros_like(param)}
    for gradient in values[1:]:
        param.grad = gradient.clone()
        type(trial).step(trial)
    return param.detach()


def _split_further(tensor: DTensor, axis: str | None) -> tuple[Placement, ...]:
    """Return a tensor's placements, with `axis` splitting the first dimension that is whole."""
    placements, axes = list(tensor.placements), tensor.device_mesh.mesh_dim_names or ()
    taken = {getattr(each, "dim", None) for each in placements}
    free = [dim for dim, size in enumerate(tensor.shape) if dim not in taken and size > 1]
    if free and axis in axes and placements[axes.index(axis)].is_replicate():
        placements[axes.index(axis)] = Shard(free[0])
    return tuple(placements)


class _StepLayout(NamedTuple):
    """The layout in which a parameter is stepped.

    Attributes:
        group: Set if this is the parameter's own layout with `dim` also split over this group, so
            that a shard is a slice of the local tensor.
        needs_redistribute: Whether it differs from the parameter's layout in any other way.
    """

    mesh: DeviceMesh
    placements: tuple[Placement, ...]
    needs_redistribute: bool = False
    group: dist.ProcessGroup | None = None
    dim: int = 0

    def slice_of(self, local: Tensor, rank: int | None = None) -> Tensor:
        """Return a view of a rank's shard, by default this rank's, as `Shard` would split it."""
        if self.group is None:
            return local
        length, rank = local.shape[self.dim], self.group.rank() if rank is None else rank
        chunk = -(-length // self.group.size())
        start = min(rank * chunk, length)
        return local.narrow(self.dim, start, min(chunk, length - start))


def _step_layout(param: DTensor, placements: tuple[Placement, ...]) -> _StepLayout:
    mesh, own = param.device_mesh, param.placements
    changed = [axis for axis in range(mesh.ndim) if own[axis] != placements[axis]]
    if len(changed) == 1 and own[changed[0]].is_replicate():
        new = placements[changed[0]]
        if type(new) is Shard and all(getattr(each, "dim", None) != new.dim for each in own):
            return _StepLayout(mesh, placements, group=mesh.get_group(changed[0]), dim=new.dim)
    return _StepLayout(mesh, placements, needs_redistribute=bool(changed))


class _ShardedStep:
    """Keeps an optimizer's state as DTensors, and gives it plain local shards while it steps."""

    def __init__(self, mesh: DeviceMesh, axis: str | None, shard_fn: ShardFn | None) -> None:
        self._mesh, self._axis, self._shard_fn = mesh, axis, shard_fn
        self._has_checked, self._layouts = False, dict[Tensor, _StepLayout]()

    def without_autocast(self) -> torch.autocast:
        """Return the context for all work on shards. BF16 autocast cannot join FP16 tensors."""
        return torch.autocast(self._mesh.device_type, enabled=False)

    def place(self, name: str, param: Tensor, value: Any) -> Any:
        """Return an entry of a parameter's state as it is to be kept."""
        if not _is_per_element(value, param):
            return value
        state = self._on_mesh(value)
        if self._shard_fn is None:
            placed: Any = state.redistribute(
                placements=_split_further(self._on_mesh(param), self._axis)
            )
        else:
            placed = self._shard_fn(name, param, state)
            is_ours = isinstance(placed, DTensor) and placed.device_mesh == state.device_mesh
            if not is_ours or placed.shape != param.shape:
                raise ValueError(
                    f"for {name!r}, shard_fn must return a DTensor of shape {list(param.shape)} "
                    f"on the mesh of the one that it is given, got {type(placed).__name__}"
                )
        shard = _contiguous_shard(placed, placed.placements)
        # A view would keep all that it was cut from alive.
        if shard.storage_offset() or shard.untyped_storage().nbytes() > shard.nbytes:
            shard = shard.clone()
        return from_local_shard(shard, placed.device_mesh, placed.placements, placed.shape)

    @contextmanager
    def on_shards(self, optimizer: Optimizer) -> Iterator[None]:
        """Within the block the optimizer holds shards. Afterwards the parameters are updated."""
        groups = [(group, group["params"]) for group in optimizer.param_groups]
        params = [
            param
            for _, own in groups
            for param in own
            if param.grad is not None and not param.grad.is_sparse and not table_info(param)
        ]
        if not self._has_checked:
            self._check_averaged(params)
        with torch.no_grad():
            shards = {param: self._make_shard(optimizer, param) for param in params}
            try:
                for group, own in groups:
                    group["params"] = [shards.get(param, param) for param in own]
                yield
            finally:
                for group, own in groups:
                    group["params"] = own
                states = [optimizer.state.pop(shard) for shard in shards.values()]
            for (param, shard), state in zip(shards.items(), states, strict=True):
                self._write_back(param, shard, optimizer.state[param], state)
            _all_gather_shards({local_shard(param): self._layouts[param] for param in params})
        torch.autograd.graph.increment_version(params)

    def _make_shard(self, optimizer: Optimizer, param: Any) -> Tensor:
        """Return what this rank steps of a parameter, with its gradient and its state."""
        state = optimizer.state[param]
        for name, value in state.items():
            # Loading a state dict may have brought full tensors.
            state[name] = value if isinstance(value, DTensor) else self.place(name, param, value)
        if param not in self._layouts:
            on_mesh = self._on_mesh(param)
            kept = [self._on_mesh(v) for v in state.values() if _is_per_element(v, param)]
            placements = kept[0].placements if kept else _split_further(on_mesh, self._axis)
            self._layouts[param] = _step_layout(on_mesh, placements)
        layout, own = self._layouts[param], getattr(param, "placements", None)

        def shard_of(tensor: Any) -> Tensor:
            if getattr(tensor, "placements", None) == own and not layout.needs_redistribute:
                return layout.slice_of(local_shard(tensor)).contiguous()
            return _contiguous_shard(self._on_mesh(tensor), layout.placements)

        shard = shard_of(param).detach().requires_grad_()
        shard.grad = shard_of(param.grad)
        optimizer.state[shard] = {
            name: _contiguous_shard(self._on_mesh(value), layout.placements)
            if _is_per_element(value, param)
            else local_shard(value)
            for name, value in state.items()
        }
        return shard

    def _write_back(self, param: Tensor, shard: Tensor, state: Any, stepped: Any) -> None:
        """Put a stepped shard, and its state, back where they are kept."""
        layout = self._layouts[param]

        def as_global(values: Tensor) -> DTensor:
            return from_local_shard(values.detach(), layout.mesh, layout.placements, param.shape)

        def copy_into(target: Tensor, values: Tensor) -> None:
            placements = self._on_mesh(target).placements
            local_shard(target).copy_(_contiguous_shard(as_global(values), placements))

        for name, value in stepped.items():
            old = state.get(name)
            if not _is_per_element(value, shard):
                state[name] = value
            elif not isinstance(old, DTensor):
                state[name] = self.place(name, param, as_global(value))
            elif value is not old.to_local():
                copy_into(old, value)
        if layout.needs_redistribute:
            copy_into(param, shard)
        else:
            layout.slice_of(local_shard(param)).copy_(shard)

    def _on_mesh(self, tensor: Tensor) -> DTensor:
        """Return the same values, as replicated along the axes that the tensor does not know."""
        axes, known = self._mesh.mesh_dim_names or (), dict[str, Placement]()
        if isinstance(tensor, DTensor):
            names = tensor.device_mesh.mesh_dim_names
            if not names or not set(names) < set(axes):
                return tensor
            known = dict(zip(names, tensor.placements, strict=True))
        local = local_shard(tensor).detach()
        placements = [known.get(axis, Replicate()) for axis in axes or [""] * self._mesh.ndim]
        return DTensor.from_local(
            local, self._mesh, placements, shape=tensor.shape, stride=tensor.stride()
        )

    def _check_averaged(self, params: Sequence[Any]) -> None:
        plain = [p.grad for p in params if not isinstance(p, DTensor) and not layout_of(p)]
        if plain and self._axis:
            own = repr([float(each.sum(dtype=torch.float64)) for each in plain])
            if len(set(gather(self._mesh.get_group(self._axis), own, "the first step"))) > 1:
                raise RuntimeError(
                    f"the ranks along {self._axis!r} have different gradients, and each would "
                    f"step its shard by its own; put the model under DDP or shard_dense"
                )
        self._has_checked = True


def _is_per_element(value: Any, param: Tensor) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0 and value.shape == param.shape


def _contiguous_shard(tensor: DTensor, placements: Sequence[Placement]) -> Tensor:
    is_there = tuple(tensor.placements) == tuple(placements)
    shard = (tensor if is_there else tensor.redistribute(placements=placements)).to_local()
    # Fused optimizers take it that a parameter, its gradient and its state are laid out alike.
    return getattr(shard, "wait", lambda: shard)().contiguous()


def _all_gather_shards(layouts: Mapping[Tensor, _StepLayout]) -> None:
    """Fill in the other ranks' shards of each tensor, a bucket at a time. Collective.

    DTensor does the same a tensor at a time, which made a step of 37 small parameters 89 ms.
    """
    alike: dict[tuple[dist.ProcessGroup, torch.dtype], list[Tensor]] = defaultdict(list)
    for tensor, layout in layouts.items():
        if layout.group is not None:
            alike[layout.group, tensor.dtype].append(tensor)
    for (group, _), tensors in alike.items():
        for bucket in buckets(tensors):
            by_rank = [[layouts[t].slice_of(t, r) for t in bucket] for r in range(group.size())]
            # The first rank's shards are the largest.
            rows = bucket[0].new_zeros(group.size() + 1, sum(each.numel() for each in by_rank[0]))
            own = torch.cat([each.flatten() for each in by_rank[group.rank()]])
            rows[-1, : len(own)] = own
            try:
                dist.all_gather([as_bytes(row) for row in rows[:-1]], as_bytes(rows[-1]), group)
            except RuntimeError as error:
                raise exchange_error("sharing the stepped parameters", error) from error
            for row, shards in zip(rows, by_rank, strict=False):
                unflatten_into(shards, row)
