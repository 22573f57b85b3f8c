"""One step of an element-wise optimizer, on the pieces whose state this rank keeps."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.optim import Optimizer

from sharding.dense.layouts import layout_of
from sharding.modules.tags import tag_of
from sharding.stages.sharing import gather

ShardFn = Callable[[str, Tensor, DTensor], Tensor]


def split_further(tensor: DTensor, axis: str | None) -> tuple[Placement, ...]:
    """Return a tensor's placements, with `axis` splitting the first dimension that is whole."""
    placements, axes = list(tensor.placements), tensor.device_mesh.mesh_dim_names or ()
    taken = {getattr(each, "dim", None) for each in placements}
    free = [dim for dim, size in enumerate(tensor.shape) if dim not in taken and size > 1]
    if free and axis in axes and placements[axes.index(axis)].is_replicate():
        placements[axes.index(axis)] = Shard(free[0])
    return tuple(placements)


class SplitStep:
    """Keeps an optimizer's state as DTensors, and shows it plain pieces while it steps."""

    def __init__(self, mesh: DeviceMesh, axis: str | None, shard_fn: ShardFn | None) -> None:
        self._mesh, self._axis, self._shard_fn = mesh, axis, shard_fn
        self._has_checked = False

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
        return _joined(_local(placed, placed.placements), placed, placed.placements)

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
        with torch.no_grad(), ExitStack() as stack:
            pieces = {p: stack.enter_context(self._piece(optimizer, p)) for p in params}
            try:
                for group, own in groups:
                    group["params"] = [pieces.get(param, param) for param in own]
                yield
            finally:
                for group, own in groups:
                    group["params"] = own
        torch.autograd.graph.increment_version(params)

    @contextmanager
    def _piece(self, optimizer: Optimizer, param: Any) -> Iterator[Tensor]:
        whole, state = self._on_mesh(param), optimizer.state[param]
        kept = {n: self._kept(n, param, v) for n, v in state.items() if _is_per_element(v, param)}
        work = next((each.placements for each in kept.values()), split_further(whole, self._axis))
        piece = _local(whole, work).detach().requires_grad_()
        piece.grad = _local(self._on_mesh(param.grad), work)
        plain = {n: v.to_local() if isinstance(v, DTensor) else v for n, v in state.items()}
        optimizer.state[piece] = plain | {name: _local(v, work) for name, v in kept.items()}
        try:
            yield piece
        finally:
            stepped = optimizer.state.pop(piece)
        for name, value in stepped.items():
            if _is_per_element(value, piece):
                value = _joined(value, whole, work)
                is_new = name not in kept
                value = (
                    self.place(name, param, value)
                    if is_new
                    else _joined(_local(value, kept[name].placements), whole, kept[name].placements)
                )
            state[name] = value
        whole.to_local().copy_(_local(_joined(piece.detach(), whole, work), whole.placements))

    def _kept(self, name: str, param: Tensor, value: Tensor) -> DTensor:
        # Loading a state dict may have brought whole tensors.
        return (
            self._on_mesh(value) if isinstance(value, DTensor) else self.place(name, param, value)
        )

    def _on_mesh(self, tensor: Tensor) -> DTensor:
        """Return the same values, as replicated along the axes that the tensor does not know."""
        axes, known, local = (
            self._mesh.mesh_dim_names or (),
            dict[str, Placement](),
            tensor.detach(),
        )
        if isinstance(local, DTensor):
            names = local.device_mesh.mesh_dim_names
            if not names or not set(names) < set(axes):
                return local
            known, local = dict(zip(names, local.placements, strict=True)), local.to_local()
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


def _joined(piece: Tensor, like: DTensor, placements: Sequence[Placement]) -> DTensor:
    # A view would keep all that it was cut from alive.
    if piece.storage_offset() or piece.untyped_storage().nbytes() > piece.nbytes:
        piece = piece.clone()
    stride = torch.empty(like.shape, device="meta").stride()
    return DTensor.from_local(piece, like.device_mesh, placements, shape=like.shape, stride=stride)
