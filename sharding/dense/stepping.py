"""One step of an element-wise optimizer, on the pieces whose state this rank keeps."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.optim import Optimizer

from sharding.comm.objects import gather
from sharding.dense.layouts import layout_of
from sharding.dense.pieces import Cut, local_values, share_pieces
from sharding.modules.tags import tag_of

ShardFn = Callable[[str, Tensor, DTensor], Tensor]


def split_further(tensor: DTensor, axis: str | None) -> tuple[Placement, ...]:
    """Return a tensor's placements, with `axis` splitting the first dimension that is whole."""
    placements, axes = list(tensor.placements), tensor.device_mesh.mesh_dim_names or ()
    taken = {getattr(each, "dim", None) for each in placements}
    free = [dim for dim, size in enumerate(tensor.shape) if dim not in taken and size > 1]
    if free and axis in axes and placements[axes.index(axis)].is_replicate():
        placements[axes.index(axis)] = Shard(free[0])
    return tuple(placements)


class _Work(NamedTuple):
    """The layout in which a parameter is stepped.

    Attributes:
        cut: What makes it from the parameter's own, if one cut does.
        is_moved: Whether it takes more than that.
    """

    mesh: DeviceMesh
    placements: tuple[Placement, ...]
    cut: Cut | None
    is_moved: bool


def _plan_work(whole: DTensor, placements: tuple[Placement, ...]) -> _Work:
    mesh, own = whole.device_mesh, whole.placements
    changed = [axis for axis in range(mesh.ndim) if own[axis] != placements[axis]]
    if len(changed) == 1 and own[changed[0]].is_replicate():
        new = placements[changed[0]]
        if type(new) is Shard and all(getattr(each, "dim", None) != new.dim for each in own):
            return _Work(mesh, placements, Cut(mesh.get_group(changed[0]), new.dim), False)
    return _Work(mesh, placements, None, bool(changed))


class SplitStep:
    """Keeps an optimizer's state as DTensors, and shows it plain pieces while it steps."""

    def __init__(self, mesh: DeviceMesh, axis: str | None, shard_fn: ShardFn | None) -> None:
        self._mesh, self._axis, self._shard_fn = mesh, axis, shard_fn
        self._has_checked, self._works = False, dict[Tensor, _Work]()

    def place(self, name: str, param: Tensor, value: Any) -> Any:
        """Return an entry of a parameter's state as it is to be kept."""
        if not _is_per_element(value, param):
            return value
        state = self._on_mesh(value)
        if self._shard_fn is None:
            placed: Any = state.redistribute(
                placements=split_further(self._on_mesh(param), self._axis)
            )
        else:
            placed = self._shard_fn(name, param, state)
            is_ours = isinstance(placed, DTensor) and placed.device_mesh == state.device_mesh
            if not is_ours or placed.shape != param.shape:
                raise ValueError(
                    f"for {name!r}, shard_fn must return a DTensor of shape {list(param.shape)} "
                    f"on the mesh of the one that it is given, got {type(placed).__name__}"
                )
        return _joined(
            _local(placed, placed.placements), placed.device_mesh, placed.shape, placed.placements
        )

    @contextmanager
    def on_pieces(self, optimizer: Optimizer) -> Iterator[None]:
        """Within the block the optimizer holds pieces. Afterwards the parameters are updated."""
        groups = [(group, group["params"]) for group in optimizer.param_groups]
        params = [
            param
            for _, own in groups
            for param in own
            if param.grad is not None and not param.grad.is_sparse and not tag_of(param)
        ]
        if not self._has_checked:
            self._refuse_unaveraged(params)
        with torch.no_grad():
            pieces = {param: self._piece(optimizer, param) for param in params}
            try:
                for group, own in groups:
                    group["params"] = [pieces.get(param, param) for param in own]
                yield
            finally:
                for group, own in groups:
                    group["params"] = own
                states = [optimizer.state.pop(piece) for piece in pieces.values()]
            for (param, piece), state in zip(pieces.items(), states, strict=True):
                self._keep(optimizer.state[param], param, piece, state)
            cuts = [(local_values(param), self._works[param].cut) for param in params]
            share_pieces([(values, cut) for values, cut in cuts if cut])
        torch.autograd.graph.increment_version(params)

    def _piece(self, optimizer: Optimizer, param: Any) -> Tensor:
        """Return what this rank steps of a parameter, with its gradient and its state."""
        state = optimizer.state[param]
        for name, value in state.items():
            # Loading a state dict may have brought whole tensors.
            state[name] = value if isinstance(value, DTensor) else self.place(name, param, value)
        if param not in self._works:
            whole = self._on_mesh(param)
            kept = (
                self._on_mesh(v).placements for v in state.values() if _is_per_element(v, param)
            )
            self._works[param] = _plan_work(whole, next(kept, split_further(whole, self._axis)))
        work = self._works[param]

        def part(tensor: Any) -> Tensor:
            if not work.is_moved and getattr(tensor, "placements", None) == getattr(
                param, "placements", None
            ):
                values = local_values(tensor)
                return (work.cut.piece(values) if work.cut else values).contiguous()
            return _local(self._on_mesh(tensor), work.placements)

        piece = part(param).detach().requires_grad_()
        piece.grad = part(param.grad)
        optimizer.state[piece] = {
            name: _local(self._on_mesh(value), work.placements)
            if _is_per_element(value, param)
            else local_values(value)
            for name, value in state.items()
        }
        return piece

    def _keep(self, state: dict[str, Any], param: Tensor, piece: Tensor, stepped: Any) -> None:
        """Put a stepped piece, and its state, back where they are kept."""
        work = self._works[param]

        def joined(values: Tensor) -> DTensor:
            return _joined(values.detach(), work.mesh, param.shape, work.placements)

        for name, value in stepped.items():
            old = state.get(name)
            if not _is_per_element(value, piece):
                state[name] = value
            elif not isinstance(old, DTensor):
                state[name] = self.place(name, param, joined(value))
            elif value is not old.to_local():
                old.to_local().copy_(_local(joined(value), self._on_mesh(old).placements))
        own = local_values(param)
        if work.is_moved:
            own.copy_(_local(joined(piece), self._on_mesh(param).placements))
        else:
            (work.cut.piece(own) if work.cut else own).copy_(piece)

    def _on_mesh(self, tensor: Tensor) -> DTensor:
        """Return the same values, as replicated along the axes that the tensor does not know."""
        axes, known = self._mesh.mesh_dim_names or (), dict[str, Placement]()
        if isinstance(tensor, DTensor):
            names = tensor.device_mesh.mesh_dim_names
            if not names or not set(names) < set(axes):
                return tensor
            known = dict(zip(names, tensor.placements, strict=True))
        local = local_values(tensor).detach()
        placements = [known.get(axis, Replicate()) for axis in axes or [""] * self._mesh.ndim]
        return DTensor.from_local(
            local, self._mesh, placements, shape=tensor.shape, stride=tensor.stride()
        )

    def _refuse_unaveraged(self, params: Sequence[Any]) -> None:
        plain = [p.grad for p in params if not isinstance(p, DTensor) and not layout_of(p)]
        if plain and self._axis:
            own = repr([float(each.sum(dtype=torch.float64)) for each in plain])
            if len(set(gather(self._mesh.get_group(self._axis), own, "the first step"))) > 1:
                raise RuntimeError(
                    f"the ranks along {self._axis!r} have different gradients, and each would "
                    f"step its piece by its own; put the model under DDP or shard_dense"
                )
        self._has_checked = True


def _is_per_element(value: Any, param: Tensor) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0 and value.shape == param.shape


def _local(tensor: DTensor, placements: Sequence[Placement]) -> Tensor:
    is_there = tuple(tensor.placements) == tuple(placements)
    piece = (tensor if is_there else tensor.redistribute(placements=placements)).to_local()
    # Fused optimizers take it that a parameter, its gradient and its state are laid out alike.
    return getattr(piece, "wait", lambda: piece)().contiguous()


def _joined(
    piece: Tensor, mesh: DeviceMesh, shape: torch.Size, placements: Sequence[Placement]
) -> DTensor:
    # A view would keep all that it was cut from alive.
    if piece.storage_offset() or piece.untyped_storage().nbytes() > piece.nbytes:
        piece = piece.clone()
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(piece, mesh, placements, shape=shape, stride=stride)
