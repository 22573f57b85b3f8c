"""`ShardedTensor`'s methods for a state dict's entry, and the entry as a real `ShardedTensor`."""

import copy
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from planner.spec.placement import Piece
from sharding.base.torch_compat import new_shard, new_sharded_metadata, new_sharded_tensor
from sharding.comm.objects import run_and_sync_errors
from sharding.comm.process_group import default_device_type
from sharding.tables.boxes import Box, Part, box_shape, index_within, table_regions, whole_box
from sharding.tables.info import TableInfo


@dataclass(frozen=True, slots=True)
class TableLayout:
    """Where one copy of a table is. Unlike its placement, it keeps no process group alive.

    Attributes:
        pieces: By rank within a replica group. This rank's group begins at `first_rank`.
    """

    pieces: Mapping[int, Piece]
    first_rank: int
    dim: int
    packing: int
    context: "weakref.ref[Any]"

    @classmethod
    def of(cls, info: TableInfo) -> Self:
        """Return a sharded table's present layout."""
        config, placement = info.config, info.placement
        assert placement is not None
        shape = config.embedding_dim, config.data_type.packing
        return cls(
            placement.primary_pieces,
            placement.groups.ranks[0],
            *shape,
            weakref.ref(placement.context),
        )

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    @property
    def group(self) -> dist.ProcessGroup | None:
        """The ranks that share the table, or `None` for a world of one."""
        if (context := self.context()) is None:
            raise RuntimeError(
                "this table's model is gone; keep the model while you use its shards"
            )
        return context.object_group

    def boxes(self, shape: Sequence[int]) -> Iterator[tuple[int, Box]]:
        """Yield ranks and boxes that tile the table, or some state of it, of whole `shape`."""
        for rank, piece in self.pieces.items():
            for box, is_primary in table_regions(piece, self.dim, shape, self.packing):
                if is_primary and all(box):
                    yield rank, box


class ShardedView:
    """One rank's parts of a table, or of its state, behind `ShardedTensor`'s methods."""

    def __init__(self, tensor: Tensor, layout: TableLayout | None) -> None:
        self._tensor, self._known_layout = tensor, layout
        # The entry that has this view's methods as attributes. It has `tensor`'s memory.
        self.entry: Callable[[], Tensor | None] = lambda: None

    def __deepcopy__(self, memo: Any) -> "ShardedView":
        return ShardedView(copy.deepcopy(self._tensor, memo), self._known_layout)

    def local_shards(self) -> list[Any]:
        """Return torch's `Shard` for each box of this rank. Writing to its tensor changes ours."""
        rank = dist.get_rank() if dist.is_initialized() else 0
        return [
            new_shard(part.values, part.box, f"rank:{rank}/{part.values.device}")
            for part in self._parts()
        ]

    def metadata(self) -> Any:
        """Return torch's `ShardedTensorMetadata`: the whole size, and every rank's boxes."""
        group, device = self._layout.group, self._tensor.device

        def place(rank: int) -> str:
            if group is None or rank == group.rank():
                return f"rank:{dist.get_rank() if dist.is_initialized() else 0}/{device}"
            rank = dist.get_global_rank(group, rank)
            # A rank knows only its own GPU for certain. This is the usual one of the others.
            gpu = f":{rank % torch.cuda.device_count()}" if device.type == "cuda" else ""
            return f"rank:{rank}/{device.type}{gpu}"

        first = self._layout.first_rank
        boxes = [(box, place(first + rank)) for rank, box in self._layout.boxes(self._shape)]
        return new_sharded_metadata(boxes, self._shape, self._tensor.dtype)

    def gather(self, *args: Any, **kwargs: Any) -> Any:
        """With `(dst=0, out=None)`, fill rank `dst`'s `out` with the whole tensor. Collective.

        With a dimension and an index, it is `torch.gather`.
        """
        second = args[1] if len(args) > 1 else None
        if "index" in kwargs or getattr(second, "dtype", None) in (torch.int32, torch.int64):
            entry = self.entry()
            return Tensor.gather(self._tensor if entry is None else entry, *args, **kwargs)
        return self._gather_shards(*args, **kwargs)

    def as_sharded_tensor(self, group: dist.ProcessGroup) -> Tensor:
        """Return a `ShardedTensor` over the same memory. `group` has the table's ranks."""
        return new_sharded_tensor(self.local_shards(), self.metadata(), group)

    def _gather_shards(
        self,
        dst: int = 0,
        out: Tensor | None = None,
        enforce_dtype: bool = False,
        dtype: torch.dtype | None = None,
    ) -> None:
        """Send each box in the table's own type, so that the last two arguments are not needed."""
        group, shape = self._layout.group, self._shape
        rank, ranks = (0, 1) if group is None else (group.rank(), group.size())

        def check() -> None:
            if dst not in range(ranks):
                raise ValueError(f"dst is {dst}, but the ranks are 0 to {ranks - 1}")
            if rank == dst and (out is None or out.shape != shape):
                raise ValueError(
                    f"rank {dst} needs an out= of the whole shape, {list(shape)}, which "
                    f"metadata().size gives; got {None if out is None else list(out.shape)}"
                )

        run_and_sync_errors(group, check, "gathering a table")
        held = {part.box: part.values for part in self._parts()}
        device = "cpu" if group is None else default_device_type(group)
        for source, box in self._layout.boxes(shape):
            if rank == source != dst:
                # Cached rows have no memory of their own to send.
                values = torch.empty(box_shape(box), dtype=self._tensor.dtype, device=device)
                dist.send(values.copy_(held[box]), group=group, group_dst=dst)
            elif rank == dst and out is not None:
                if source == dst:
                    values = held[box]
                else:
                    values = torch.empty(box_shape(box), dtype=self._tensor.dtype, device=device)
                    dist.recv(values, group=group, group_src=source)
                out.detach()[index_within(box, whole_box(shape))].copy_(values)

    @property
    def _layout(self) -> TableLayout:
        if self._known_layout is None:
            raise RuntimeError(
                "this tensor no longer knows the other ranks' shards; take it from the sharded "
                "model's state_dict() again, or use sharding.full_state_dict(model)"
            )
        return self._known_layout

    @property
    def _shape(self) -> tuple[int, ...]:
        return tuple(getattr(self._tensor, "whole_shape", self._tensor.shape))

    def _parts(self) -> list[Part]:
        if hasattr(self._tensor, "parts"):
            return self._tensor.parts()
        return [Part(whole_box(self._shape), self._tensor.detach())]


def with_layout(tensor: Any, info: TableInfo | None) -> Tensor:
    """Tell a sharded table's entry in a state dict where the other ranks' shards are."""
    if info is None or info.placement is None:
        return tensor
    if hasattr(tensor, "parts"):
        tensor._table_layout = TableLayout.of(info)
        return tensor
    # A whole table stays of the plain class, which `nn.Parameter` and `load_state_dict` need. It
    # gets the methods as attributes, and leaves them out of its pickles.
    view, tensor = sharded_view(tensor.detach(), info), tensor.detach()
    view.entry = weakref.ref(tensor)
    tensor.local_shards, tensor.metadata = view.local_shards, view.metadata
    tensor.gather, tensor.__getstate__ = view.gather, dict
    return tensor


def sharded_view(tensor: Tensor, info: Any) -> ShardedView:
    """Return the view of a sharded table's entry in a state dict."""
    return ShardedView(tensor, TableLayout.of(info))
