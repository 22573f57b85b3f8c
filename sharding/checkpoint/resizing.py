"""Loading a dynamic table, and its optimizer state, at another capacity."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from planner.spec.buckets import BUCKET_ROWS, bucket_count, bucket_edge
from sharding.checkpoint.format import Key
from sharding.checkpoint.reader import Checkpoint
from sharding.kernels.dynamic import bucket_starts, stamp_of
from sharding.tables.boxes import Box, Part, put_rows, volume
from sharding.tables.dynamic.state_dicts import entry_name
from sharding.tables.dynamic.store import OLDEST_STEP

_READ_VALUES = 2**23


class _Moves(NamedTuple):
    """The saved rows, ascending, that some whole buckets take, and the slot that each goes to."""

    rows: Tensor
    slots: Tensor
    dropped: int


class Rehash:
    """Moves a saved table's ids to their buckets at a new capacity. The most recent are kept.

    An id's place is the same share of any capacity, so a piece reads only its share of the rows.

    Args:
        name: Of the saved weight.
    """

    def __init__(self, checkpoint: Checkpoint, name: str, capacity: int) -> None:
        self._checkpoint, self._name, self.capacity = checkpoint, name, capacity
        self.saved_capacity = checkpoint.manifest.tensors[Key(name)].shape[0]
        self._moves: dict[range, _Moves] = {}

    @property
    def dropped(self) -> dict[range, int]:
        """The ids that found no room, for each piece that has been looked at."""
        return {rows: moves.dropped for rows, moves in self._moves.items()}

    def saved_boxes(self, parts: Sequence[Part]) -> list[Box]:
        """Return what some parts of the weight, or of a tensor with its rows, will read."""
        for part in parts:
            self._moves_to(part.box[0])
        return [(self._saved_rows(part.box[0]), *part.box[1:]) for part in parts]

    def fill(self, key: Key, parts: Sequence[Part]) -> None:
        """Give some parts their saved rows, and zeros where they have no id."""
        for part, box in zip(parts, self.saved_boxes(parts), strict=True):
            rows, slots, _ = self._moves_to(part.box[0])
            part.values.zero_()
            size = max(_READ_VALUES // volume(box[1:]), 1)
            for start in box[0][::size]:
                run = range(start, min(start + size, box[0].stop))
                edges = torch.tensor([run.start, run.stop], device="cpu")
                own = slice(*torch.searchsorted(rows, edges).tolist())
                values = self._checkpoint.read(key, (run, *box[1:]))[rows[own] - start]
                put_rows(part.values, slots[own], values.to(part.values.dtype))

    def _saved_rows(self, rows: range) -> range:
        old, new = self.saved_capacity, self.capacity
        first = min(rows.start * old // new // BUCKET_ROWS, bucket_count(old) - 1)
        return range(
            bucket_edge(old, first), bucket_edge(old, rows.stop * old // new // BUCKET_ROWS + 1)
        )

    def _moves_to(self, piece: range) -> _Moves:
        if piece not in self._moves:
            self._moves[piece] = self._plan_moves(piece)
        return self._moves[piece]

    def _plan_moves(self, piece: range) -> _Moves:
        saved = self._saved_rows(piece)
        ids, stamps, header = (
            self._checkpoint.read(Key(entry_name(self._name, entry)), (span,))
            for entry, span in (("ids", saved), ("stamps", saved), ("header", range(4)))
        )
        starts = bucket_starts(ids, self.capacity)
        is_held = stamps >= stamp_of(int(header[OLDEST_STEP]))
        order = (is_held & (starts >= piece.start) & (starts < piece.stop)).nonzero()[:, 0]
        # Bucket by bucket, in the reverse of the order of eviction.
        for values, descending in ((ids, True), (stamps, True), (starts, False)):
            order = order[values[order].argsort(descending=descending, stable=True)]
        starts, last = starts[order], bucket_edge(self.capacity, bucket_count(self.capacity) - 1)
        places = torch.arange(len(order), device="cpu") - torch.searchsorted(starts, starts)
        fits = places < torch.where(starts == last, self.capacity - last, BUCKET_ROWS)
        rows, by_row = order[fits].sort()
        slots = (starts + places - piece.start)[fits][by_row]
        return _Moves(rows + saved.start, slots, len(order) - len(rows))
