"""The tensor that stands for a cached piece, or for its optimizer state. It has no storage."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, TypeAlias

import numpy as np
import torch
from torch import Tensor

from sharding.base.torch_compat import gradient_rows
from sharding.kernels.jobs import Ints
from sharding.tables.boxes import Box, Part, Region, box_shape, index_within, split_parts, whole_box
from sharding.tables.changes import changes_of
from sharding.tables.info import direct_use_refusal
from sharding.tables.piece_tensor import PieceTensor
from sharding.tables.virtual_tensor import VirtualTensor, plain, views_of

_aten = torch.ops.aten
_BLOCK_BYTES = 32 * 2**20
_BY_BLOCKS = (_aten.zero_, _aten.fill_, _aten.uniform_, _aten.normal_)
# Returns the first values, on CPU, of a range or a tensor of rows.
Initial: TypeAlias = Callable[[Any], Tensor]
# If first values come only in blocks, returns the blocks that hold some rows.
WholeBlocks: TypeAlias = Callable[[Ints], list[range]] | None


class CachedBuffer(ABC):
    """One tensor of a cached shard, its weight or some optimizer state, across the two tiers.

    Attributes:
        row_shape: `(width,)`, or `()` for one number a row.
        writes: How often it has been written to, other than by an update.
        reads_in_background: Whether another thread may call `read_flushed`.
    """

    writes, reads_in_background = 0, True

    def __init__(self, cache: Any, row_shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self.cache, self.row_shape, self.dtype = cache, row_shape, dtype
        self.row_bytes = dtype.itemsize * math.prod(row_shape)

    @property
    def block_rows(self) -> int:
        """How many rows to move at once, so that temporary memory stays small."""
        return max(_BLOCK_BYTES // self.row_bytes, 1)

    def __deepcopy__(self, memo: Any) -> Self:
        # `dcp.async_save` copies a tensor's attributes along with its values.
        return self

    def blocks(self, rows: int) -> Iterator[slice]:
        """Cut so many rows into blocks."""
        return (slice(start, start + self.block_rows) for start in range(0, rows, self.block_rows))

    def before_write(self, rows: Tensor) -> None:
        """Tell any saves that some distinct rows are about to be written to."""
        self.writes += 1
        if changes := changes_of(self.cache):
            changes.before_rows(rows)

    @abstractmethod
    def start_from(self, initial: Initial, whole_blocks: WholeBlocks) -> None:
        """Give the rows their first values."""

    @abstractmethod
    def read(self, rows: Ints) -> Tensor:
        """Return some rows, on CPU, without admitting them."""

    @abstractmethod
    def read_flushed(self, rows: Ints) -> Tensor:
        """Return some rows, on CPU. Any that have changed since the last flush are undefined."""

    @abstractmethod
    def write(self, rows: Ints, values: Tensor) -> None:
        """Change some distinct rows, in both tiers."""

    @abstractmethod
    def add_sparse(self, change: Tensor, **options: Any) -> None:
        """Add a coalesced sparse tensor, as one of torch's own optimizers does."""


class CachedTensor(VirtualTensor):
    """A box of a buffer, always up to date, wherever its rows are.

    Slices and single rows are views. Indexing by ids reads only those rows, and `copy_` and
    elementwise work in place go block by block. Anything else reads the whole box.
    """

    buffer: CachedBuffer
    _box: Box
    _regions: tuple[Region, ...] | None = None

    def __new__(cls, buffer: CachedBuffer, box: Box | None = None, shape: Any = None) -> Any:
        box = box or whole_box((buffer.cache.rows, *buffer.row_shape))
        tensor = cls.shell(
            box_shape(box) if shape is None else shape, buffer.dtype, buffer.cache.device
        )
        tensor.buffer, tensor._box = buffer, box
        return tensor

    @property
    def _store(self) -> Any:
        return self.buffer.cache

    def placed(self, shape: Sequence[int], regions: Sequence[Region]) -> Tensor:
        """Return the same values as some regions of a tensor of whole `shape`."""
        tensor = CachedTensor(self.buffer, self._box)
        tensor.whole_shape, tensor._regions = tuple(shape), tuple(regions)
        return tensor

    def new_handle(self) -> Any:
        if self._regions is None:
            return CachedTensor(self.buffer, self._box, self.shape)
        return self.placed(self.whole_shape, self._regions)

    def parts(self) -> list[Part]:
        own = CachedTensor(self.buffer, self._box, self.shape)
        return split_parts(own, self._regions or [Region(whole_box(self.shape), True)])

    def dcp_parts(self) -> list[Part]:
        # DCP holds one part at a time in memory.
        return [
            Part((box[0][rows], *box[1:]), values[rows], is_primary)
            for box, values, is_primary in self.parts()
            for rows in self.buffer.blocks(len(box[0]))
        ]

    def as_copy(self, values: Tensor) -> Tensor:
        return PieceTensor(values, self.whole_shape, self._regions) if self._regions else values

    def joined(self) -> Tensor:
        rows = self._box[0]
        if len(blocks := list(self.buffer.blocks(len(rows)))) <= 1:
            return self._read(np.arange(rows.start, rows.stop)).view(self.shape)
        whole = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        for block in blocks:
            whole[block] = self._view(block).joined()
        return whole

    def flushed_rows(self, rows: Ints) -> Tensor:
        """Return the box's part of `CachedBuffer.read_flushed`, for some of its rows."""
        return self.buffer.read_flushed(rows + self._box[0].start)[self._columns()].contiguous()

    def assign(self, values: Tensor) -> None:
        if isinstance(values, CachedTensor) and values.buffer is self.buffer:
            if values._box == self._box:
                return
            values = values.joined()
        if self.dim() < len(self._box):
            values = plain(values).reshape(box_shape(self._box))
        for block in self.buffer.blocks(len(self._box[0])):
            rows = self._box[0][block]
            self._write(np.arange(rows.start, rows.stop), plain(values.detach()[block]))

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"CachedTensor({self.dtype} {list(self.shape)} of {self.buffer.cache.name})"

    def __getitem__(self, index: Any) -> Tensor:
        view = self._any_view(index)
        is_tracked = self.requires_grad and torch.is_grad_enabled()
        if view is not None and not is_tracked:
            return view
        if view is None:
            rows, inner = self._named_rows(index)
            values = (self.joined() if rows is None else self._read(rows)).to(self.device)[inner]
        else:
            values = plain(view)
        if is_tracked:
            values.requires_grad_().register_hook(direct_use_refusal(self.buffer.cache.name))
        return values

    def __setitem__(self, index: Any, value: Any) -> None:
        if (view := self._as_view(index)) is not None:
            view.copy_(
                torch.as_tensor(value).detach() if not isinstance(value, Tensor) else value.detach()
            )
            return
        rows, inner = self._named_rows(index)
        values = (self.joined() if rows is None else self._read(rows)).to(self.device)
        values[inner] = value
        if rows is None:
            self.assign(values)
        else:
            self._write(rows, values)

    @classmethod
    def run_operator(cls, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        first, name = args[0], operator.overloadpacket
        if not isinstance(first, cls) or first.dim() < len(first._box):
            return super().run_operator(operator, args, kwargs)
        if name is _aten.slice:
            dim, start, stop, step = list(args[1:]) + [0, None, None, 1][len(args) - 1 :]
            if step == 1:
                return first._view(*[slice(None)] * (dim % first.dim()), slice(start, stop))
        others = [each for each in (*args[1:], *kwargs.values()) if isinstance(each, Tensor)]
        if name is _aten.add_ and others and others[0].is_sparse and is_whole_buffer(first):
            change = others[0].coalesce()
            first.buffer.before_write(gradient_rows(change))
            first.buffer.add_sparse(change, **kwargs)
            return first
        is_elementwise = name in _BY_BLOCKS or torch.Tag.pointwise in operator.tags
        if is_elementwise and name.__name__.endswith("_") and not any(t.dim() for t in others):
            for block in map(first._view, first.buffer.blocks(len(first))):
                block.assign(operator(plain(block), *args[1:], **kwargs))
            return first
        return super().run_operator(operator, args, kwargs)

    def _view(self, *index: slice) -> "CachedTensor":
        picked = (span[own] for span, own in zip(self._box, (*index, slice(None)), strict=False))
        return CachedTensor(self.buffer, tuple(range(s.start, s.start + len(s)) for s in picked))

    def _any_view(self, index: Any) -> Tensor | None:
        """Return the view that an index stands for, if it does for a plain tensor."""
        items = [_scalar(item) for item in (index if isinstance(index, tuple) else [index])]
        if not all(item is None or item is ... or type(item) in (int, slice) for item in items):
            return None
        if (view := self._as_view(tuple(items))) is not None:
            return view
        if items and (rows := self._as_view(items[0])) is not None and items[0] is not ...:
            rest = (*[slice(None)] * isinstance(items[0], slice), *items[1:])
            return views_of(rows, lambda values: values[rest])
        return views_of(self.new_handle(), lambda values: values[tuple(items)])

    def _as_view(self, index: Any) -> "CachedTensor | None":
        """Return the view that an index of slices, or of one row and a slice, stands for."""
        items = list(index) if isinstance(index, tuple) else [index]
        if dots := [place for place, item in enumerate(items) if item is ...]:
            items[dots[0] : dots[0] + 1] = [slice(None)] * (self.dim() + 1 - len(items))
        if self.dim() < len(self._box) or not 0 < len(items) <= self.dim():
            return None
        if is_row := type(items[0]) is int:
            row = range(len(self))[items[0]]
            items[0] = slice(row, row + 1)
        if not all(isinstance(item, slice) and item.step in (None, 1) for item in items):
            return None
        view = self._view(*items)
        return CachedTensor(self.buffer, view._box, view.shape[1:]) if is_row else view

    def _named_rows(self, index: Any) -> tuple[Ints | None, Any]:
        """Return the distinct rows that an index names, if it does, and the index among them."""
        first, *rest = index if isinstance(index, tuple) and index else (index,)
        span = self._box[0]
        if self.dim() < len(self._box) or first is ... or first is None:
            return None, index
        if isinstance(first, slice):
            picked = span[first]
            return np.arange(picked.start, picked.stop, picked.step), (slice(None), *rest)
        ids = torch.as_tensor(first)
        ids = ids if ids.numel() else ids.long()
        if ids.dtype not in (torch.int32, torch.int64):
            return None, index
        if ids.numel() and not -len(span) <= ids.min() <= ids.max() < len(span):
            raise IndexError(f"an index is outside the {len(span)} rows of {self!r}")
        rows, inner = (ids.cpu().long() % max(len(span), 1)).unique(return_inverse=True)
        return rows.numpy() + span.start, (inner, *rest)

    def _columns(self) -> tuple[Any, ...]:
        return slice(None), *index_within(self._box[1:], whole_box(self.buffer.row_shape))

    def _read(self, rows: Ints) -> Tensor:
        return self.buffer.read(rows)[self._columns()].contiguous()

    def _write(self, rows: Ints, values: Tensor) -> None:
        if box_shape(self._box[1:]) != self.buffer.row_shape:
            whole = self.buffer.read(rows)
            whole[self._columns()] = values.cpu()
            values = whole
        self.buffer.before_write(torch.from_numpy(rows))
        self.buffer.write(rows, values)


def _scalar(item: Any) -> Any:
    is_array = (
        isinstance(item, Tensor) and not item.dim() and item.dtype in (torch.int32, torch.int64)
    )
    return int(item) if is_array or isinstance(item, np.integer) else item


def is_whole_buffer(tensor: Any) -> bool:
    """Whether a tensor stands for all of one buffer of a cache."""
    if not isinstance(tensor, CachedTensor):
        return False
    return tensor.shape == (tensor.buffer.cache.rows, *tensor.buffer.row_shape)
