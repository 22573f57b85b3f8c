"""The tensor that a state dict holds for a sharded table, or for its optimizer state."""

import copy
import math
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from planner.spec.placement import Piece
from sharding.base.torch_compat import (
    DCP_COPIER,
    DCP_PLANNER,
    DCP_SENDER,
    DCP_STAGER,
    dtensor_boxes,
    is_called_by,
    is_called_within,
    is_in_torch_save,
    is_sharded_tensor,
    without_torch_function,
)
from sharding.tables.boxes import (
    Box,
    Part,
    Region,
    box_shape,
    copy_overlaps,
    format_box,
    intersect,
    split_parts,
    table_regions,
    volume,
    whole_box,
)
from sharding.tables.local_shards import ShardedView, TableLayout

_KEEP_PLACES = {
    *("clone", "detach", "contiguous", "pin_memory", "get", "to", "cpu", "cuda", "type", "type_as"),
    *("half", "bfloat16", "float", "double", "empty_like", "zeros_like", "ones_like", "full_like"),
    *("add", "sub", "rsub", "mul", "div", "truediv", "neg", "lerp", "clamp", "where", "nan_to_num"),
}


class BoxedTensor(Tensor):
    """A tensor whose `parts` `torch.distributed.checkpoint` saves and loads.

    It imports that package only when called from it, which spares every other job the import.
    """

    whole_shape: tuple[int, ...]
    _table_layout: TableLayout | None = None

    def parts(self) -> list[Part]:
        """Return a view of each box that this process holds."""
        raise NotImplementedError

    def dcp_parts(self) -> list[Part]:
        """Return the parts as DCP is to move them."""
        return self.parts()

    def local_shards(self) -> list[Any]:
        """Return this rank's boxes, as `ShardedTensor` does. Writing to them changes this one."""
        return ShardedView(self, self._table_layout).local_shards()

    def metadata(self) -> Any:
        """Return the whole size and every rank's boxes, as `ShardedTensor` does."""
        return ShardedView(self, self._table_layout).metadata()

    def gather(self, *args: Any, **kwargs: Any) -> Any:
        """Do what `ShardedTensor.gather` does or, given an index, what `torch.gather` does."""
        return ShardedView(self, self._table_layout).gather(*args, **kwargs)

    def size(self, dim: Any = None) -> Any:
        if is_called_by(DCP_PLANNER):
            return torch.Size(self.whole_shape)
        return self.shape if dim is None else self.shape[dim]

    def __create_write_items__(self, fqn: str, _: object) -> list[Any]:
        from torch.distributed.checkpoint import metadata, planner

        properties, items = metadata.TensorProperties(dtype=self.dtype), []
        for part, chunk in zip(self.dcp_parts(), self.__create_chunk_list__(), strict=True):
            if part.is_primary:
                index = metadata.MetadataIndex(fqn, chunk.offsets)
                data = planner.TensorWriteData(chunk, properties, torch.Size(self.whole_shape))
                items.append(planner.WriteItem(index, planner.WriteItemType.SHARD, None, data))
        return items

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        return [
            ChunkStorageMetadata(_corner(part.box), torch.Size(box_shape(part.box)))
            for part in self.dcp_parts()
        ]

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        return next(part.values for part in self.dcp_parts() if _corner(part.box) == index.offset)


def _corner(box: Box) -> torch.Size:
    return torch.Size([span.start for span in box])


class PieceTensor(BoxedTensor):
    """One rank's piece, as an ordinary tensor of the local shape that knows where it lies.

    Copies, casts and arithmetic give another `PieceTensor`, and anything else a plain tensor.
    """

    _regions: tuple[Region, ...]

    def __new__(cls, local: Tensor, shape: Sequence[int], regions: Sequence[Region]) -> Any:
        tensor = local.detach().as_subclass(cls)
        tensor.whole_shape, tensor._regions = tuple(shape), tuple(regions)
        return tensor

    def __init__(self, *_: Any) -> None:
        pass

    def parts(self) -> list[Part]:
        """Return a view of each box that this rank holds."""
        return split_parts(self.as_subclass(Tensor), self._regions)

    def _placed_like(self, values: Tensor) -> Tensor:
        """Return `values` as a tensor whose parts lie where this one's do."""
        placed = values.as_subclass(type(self))
        vars(placed).update(vars(self))
        return placed

    def _keeps_places(self, name: str, others: Sequence[Any]) -> bool:
        """Whether a function of this tensor and others leaves every value where it is."""
        pieces = (each for each in others if isinstance(each, PieceTensor))
        return name.strip("_") in _KEEP_PLACES and all(p._regions == self._regions for p in pieces)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_torch_function():
            result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
            own = next((each for each in args if isinstance(each, cls)), None)
            if own is None or type(result) is not Tensor:
                return result
            # The two ways in which `dcp.async_save` makes its copy.
            if name == "new_empty" and is_called_by(DCP_STAGER):
                return own._placed_like(result)
            if name == "copy_" and is_called_by(DCP_COPIER):
                result.__class__ = cls
                vars(result).update(vars(own))
            elif result.shape == own.shape and own._keeps_places(name, args):
                return own._placed_like(result)
        return result

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        place = f"{format_parts(self)} of {list(self.whole_shape)}"
        return f"PieceTensor({place}, {self.as_subclass(Tensor)!r})"

    def __copy__(self) -> Tensor:
        return self._placed_like(self.as_subclass(Tensor).detach())

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self._placed_like(copy.deepcopy(self.as_subclass(Tensor), memo))

    def __reduce_ex__(self, protocol: Any) -> Any:
        regions = [
            ([(s.start, s.stop) for s in box], is_primary) for box, is_primary in self._regions
        ]
        local: Any = self.as_subclass(Tensor)
        if local.numel() < math.prod(self.whole_shape) and not is_called_within(DCP_SENDER):
            warn_of_pickled_part()
        if not is_in_torch_save():
            return _restore_piece, (local, self.whole_shape, regions)
        local._piece_v1 = self.whole_shape, regions
        return local.__reduce_ex__(protocol)


def warn_of_pickled_part() -> None:
    """Warn that a pickle lacks some of a table. The text names none, so Python shows it once."""
    warnings.warn(
        "only this rank's part of a sharded table, or of its optimizer state, is being pickled. "
        "Unless every rank saves its own file, the rest is lost; save "
        "sharding.full_state_dict(model), or use sharding.checkpoint.save",
        stacklevel=1,
    )


def _restore_piece(local: Tensor, shape: Sequence[int], regions: Any) -> PieceTensor:
    """Rebuild a piece. Pickled state dicts refer to this function by its module and name."""
    boxes = [Region(tuple(range(*span) for span in box), is_primary) for box, is_primary in regions]
    return PieceTensor(local, shape, boxes)


def restore_placement(value: Any) -> Any:
    """Return as a `PieceTensor` one that `torch.save` wrote as a plain tensor with its place."""
    return _restore_piece(value, *value._piece_v1) if hasattr(value, "_piece_v1") else value


def as_table_tensor(
    local: Tensor, piece: Piece, dim: int, shape: Sequence[int], packing: int = 1
) -> Tensor:
    """Return a piece's values, placed in the whole `shape`. All of a table stays a plain tensor."""
    if len(piece.rows) == shape[0] and piece.width == dim:
        return local
    placed = getattr(local, "placed", partial(PieceTensor, local))
    return placed(shape, table_regions(piece, dim, shape, packing))


def parts_of(tensor: Tensor) -> list[Part]:
    """Return views of what this process holds of a plain tensor, or of any sharded one."""
    if isinstance(tensor, BoxedTensor):
        return tensor.parts()
    if is_sharded_tensor(tensor):
        shards = [(s.metadata.shard_offsets, s.tensor) for s in tensor.local_shards()]  # type: ignore[attr-defined]
        return [
            Part(tuple(range(a, a + n) for a, n in zip(at, own.shape, strict=True)), own.detach())
            for at, own in shards
            if own.numel()
        ]
    if hasattr(tensor, "device_mesh"):
        local = tensor.detach().to_local()  # type: ignore[attr-defined]
        return [Part(box, local) for box in dtensor_boxes(tensor) if all(box)]
    return [Part(whole_box(tensor.shape), tensor.detach())] if tensor.numel() else []


def whole_shape(tensor: Tensor) -> tuple[int, ...]:
    """Return the shape of all that a tensor may be only a piece of."""
    return tensor.whole_shape if isinstance(tensor, BoxedTensor) else tuple(tensor.shape)


def is_in_parts(tensor: Tensor) -> bool:
    """Whether a tensor is one of ours or a DTensor, whose values may lie in several places."""
    return isinstance(tensor, BoxedTensor) or hasattr(tensor, "device_mesh")


def format_parts(tensor: Tensor) -> str:
    """Return the boxes that this rank holds of a tensor."""
    return " and ".join(format_box(part.box) for part in parts_of(tensor)) or "no rows"


def can_fill(target: Tensor, source: Tensor) -> bool:
    """Whether this rank's part of `source` has all the values of its part of `target`."""
    if whole_shape(source) != whole_shape(target):
        return False
    needed, given = ([part.box for part in parts_of(each)] for each in (target, source))
    shared = [box for a in needed for b in given if (box := intersect(a, b)) is not None]
    # Only a source that has all of the tensor has parts that overlap.
    return sum(map(volume, shared)) >= sum(map(volume, needed))


def fill_from(target: Tensor, source: Tensor) -> Tensor:
    """Give this rank's part of `target` the values of `source`, which may be whole, or raise."""
    if not can_fill(target, source):
        raise ValueError(_mismatch_message(source, target))
    copy_overlaps(parts_of(target), parts_of(source))
    return target


def _mismatch_message(source: Tensor, target: Tensor) -> str:
    return (
        f"a tensor that holds {format_parts(source)} of {list(whole_shape(source))} cannot "
        f"stand for one that holds {format_parts(target)} of {list(whole_shape(target))}; go "
        f"through sharding.checkpoint or full_state_dict(model)"
    )
