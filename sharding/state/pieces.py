"""The tensor that a state dict holds for a sharded table, or for its optimizer state."""

import copy
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from planner.placement import Piece
from sharding.state.boxes import Part, copy_overlaps, format_box, intersect, volume, whole_box
from sharding.state.regions import Region, split_parts, table_regions
from sharding.torch_private import BoxedTensor, dtensor_boxes, map_tensors

_aten = torch.ops.aten
# Like the pointwise operators, these leave every value where it is.
_KEEP_PLACES = {
    *(_aten.alias, _aten.clone, _aten.detach, _aten._to_copy, _aten._pin_memory, _aten.copy_),
    *(_aten.empty_like, _aten.zeros_like, _aten.ones_like, _aten.full_like, _aten.rand_like),
    *(_aten.randn_like, _aten.fill_, _aten.zero_, _aten.normal_, _aten.uniform_),
}


class PieceTensor(BoxedTensor):
    """Has the whole tensor's shape, and the values of one rank's piece. It never communicates.

    Copies, casts and elementwise arithmetic give another `PieceTensor`. Any other operation acts
    on the piece alone, with a warning.
    """

    _local: Tensor
    _regions: tuple[Region, ...]

    def __new__(cls, local: Tensor, shape: Sequence[int], regions: Sequence[Region]) -> Any:
        tensor = cls.shell(shape, local)
        tensor._local, tensor._regions = local, tuple(regions)
        return tensor

    def __init__(self, *_: Any) -> None:
        pass

    def to_local(self) -> Tensor:
        """Return this rank's piece as a plain tensor, with its column ranges side by side."""
        return self._local

    def parts(self) -> list[Part]:
        """Return a view of each box that this rank holds."""
        return split_parts(self._local, self._regions)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"PieceTensor({format_parts(self)} of {list(self.shape)}, {self._local!r})"

    def __getitem__(self, index: Any) -> Tensor:
        return self._alone("indexing")[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        self._alone("indexing")[index] = value

    def __iter__(self) -> Any:
        return iter(self._alone("iterating"))

    def numpy(self, *, force: bool = False) -> Any:
        return self._alone("numpy()").numpy(force=force)

    def tolist(self) -> Any:
        return self._alone("tolist()").tolist()

    def __deepcopy__(self, memo: Any) -> "PieceTensor":
        return self._holding(copy.deepcopy(self._local, memo))

    def __reduce_ex__(self, protocol: Any) -> Any:
        regions = [([(s.start, s.stop) for s in box], leads) for box, leads in self._regions]
        return restore_piece_v1, (self._local, tuple(self.shape), regions)

    @classmethod
    def run_operator(cls, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        pieces: list[PieceTensor] = []

        def unwrap(tensor: Tensor) -> Tensor:
            if isinstance(tensor, PieceTensor):
                pieces.append(tensor)
                return tensor._local
            return tensor

        local_args, local_kwargs = map_tensors(unwrap, (args, kwargs))
        first, name = pieces[0], operator.overloadpacket
        if name is _aten.new_empty and list(args[1]) == list(first.shape):
            # How `dcp.async_save` starts its copy.
            return first._holding(operator(first._local, first._local.shape, **kwargs))
        if name is _aten.copy_ and args[0] is first and args[1].shape == first.shape:
            return fill_from(first, args[1])
        if name is _aten.copy_ and args[0] is not first and args[0].shape != first._local.shape:
            raise ValueError(_lack(first, args[0]))
        for other in pieces[1:]:
            if other._regions != first._regions:
                raise ValueError(_lack(other, first))
        result = operator(*local_args, **local_kwargs)
        if name in _KEEP_PLACES or torch.Tag.pointwise in operator.tags:
            if result is local_args[0] and name.__name__.endswith("_"):
                return args[0]
            if isinstance(result, Tensor) and result.shape == first._local.shape:
                return first._holding(result)
        if name not in (_aten.equal, _aten.allclose, _aten.is_pinned, _aten.new_empty):
            first._alone(f"{name.__name__}()")
        return result

    def _holding(self, local: Tensor) -> "PieceTensor":
        return PieceTensor(local, self.shape, self._regions)

    def _alone(self, what: str) -> Tensor:
        warnings.warn(
            f"{what} sees only this rank's {format_parts(self)} of a sharded tensor of shape "
            f"{list(self.shape)}; call to_local() if that is meant, or use full_state_dict(model)",
            stacklevel=3,
        )
        return self._local


def restore_piece_v1(local: Tensor, shape: Sequence[int], regions: Any) -> PieceTensor:
    """Rebuild a pickled `PieceTensor`. Files that `torch.save` wrote name this function."""
    boxes = [Region(tuple(range(*span) for span in box), leads) for box, leads in regions]
    return PieceTensor(local, shape, boxes)


torch.serialization.add_safe_globals([restore_piece_v1])


def as_table_tensor(local: Tensor, piece: Piece, dim: int, shape: Sequence[int]) -> Tensor:
    """Return a piece's values under the whole `shape`. All of a table stays a plain tensor."""
    if len(piece.rows) == shape[0] and piece.width == dim:
        return local
    return PieceTensor(local.detach(), shape, table_regions(piece, dim, shape))


def parts_of(tensor: Tensor) -> list[Part]:
    """Return views of what this rank holds of a plain tensor, a `PieceTensor` or a DTensor."""
    if isinstance(tensor, PieceTensor):
        return tensor.parts()
    if hasattr(tensor, "device_mesh"):
        local = tensor.detach().to_local()  # type: ignore[attr-defined]
        return [Part(box, local) for box in dtensor_boxes(tensor) if all(box)]
    return [Part(whole_box(tensor.shape), tensor.detach())] if tensor.numel() else []


def format_parts(tensor: Tensor) -> str:
    """Return the boxes that this rank holds of a tensor."""
    return " and ".join(format_box(part.box) for part in parts_of(tensor)) or "no rows"


def can_fill(target: Tensor, source: Tensor) -> bool:
    """Whether this rank's part of `source` has all the values of its part of `target`."""
    if source.shape != target.shape:
        return False
    needed, given = ([part.box for part in parts_of(each)] for each in (target, source))
    shared = [box for a in needed for b in given if (box := intersect(a, b)) is not None]
    return sum(map(volume, shared)) == sum(map(volume, needed))


def fill_from(target: Tensor, source: Tensor) -> Tensor:
    """Give this rank's part of `target` the values of `source`, which may be whole, or raise."""
    if not can_fill(target, source):
        raise ValueError(_lack(source, target))
    copy_overlaps(parts_of(target), parts_of(source))
    return target


def _lack(source: Tensor, target: Tensor) -> str:
    return (
        f"a tensor that holds {format_parts(source)} of {list(source.shape)} cannot stand for one "
        f"that holds {format_parts(target)} of {list(target.shape)}; go through "
        f"sharding.checkpoint or full_state_dict(model)"
    )
