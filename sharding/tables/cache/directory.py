"""Which row is in which slot of a cache, and which goes next. It grows with the cache alone."""

from typing import Any, NamedTuple

import numpy as np

from sharding.kernels import slots as kernels
from sharding.kernels.jobs import Ints

# Scores are halved whenever this many ids a slot have been looked up.
AGEING_IDS = 32
# A prefetched row that is never asked for becomes a victim after this many calls.
_AWAITED_CALLS = 32


class Admission(NamedTuple):
    """The outcome of a call.

    Attributes:
        found: int32, the slot of each of the call's ids.
        hits: How many of its distinct rows were there already.
        places: The slots of the others, which have yet to be filled.
        victims: The row that each of those slots held, or -1.
    """

    found: Any
    hits: int
    places: Ints
    victims: Ints


class Directory:
    """Slots from `capacity` to `end` are the overflow buffer's.

    Args:
        counts: Each row's frequency in the dataset. With `is_static` they alone decide evictions,
            and without any, the last rows go first. Otherwise the least used lately go first.
    """

    def __init__(self, capacity: int, counts: Any = None, *, is_static: bool = False) -> None:
        self.capacity = self.end = capacity
        self.filled, self.epoch = 0, 1
        self._counts, self._is_static = counts if is_static else None, is_static
        self._calls = self._unaged = 0
        self._slots = np.zeros(capacity, kernels.SLOT)
        self._heap = np.zeros(capacity, kernels.ENTRY)
        self._table = np.zeros(1, dtype=np.int32)

    @property
    def rows(self) -> Ints:
        """The row in each slot."""
        return self._slots["row"]

    def count_pinned(self) -> int:
        """Return the number of rows that are pinned."""
        pins = self._slots["pin"]
        return sum(int((pins[span] == self.epoch).sum()) for span in self.spans())

    def spans(self) -> tuple[slice, slice]:
        """Return the slots in use: the cache's and the overflow buffer's."""
        return slice(self.filled), slice(self.capacity, self.end)

    def find(self, rows: Ints) -> Any:
        """Return each row's slot, or -1."""
        found = np.empty(len(rows), dtype=np.int32)
        kernels.find(self._table, self._slots, rows, found)
        return found

    def admit(self, rows: Ints, *, counts: bool, pins: bool, ahead: bool = False) -> Admission:
        """Give every row a slot.

        Args:
            counts: Whether this is a use of the rows, which raises their scores.
            ahead: Whether they are for a later call, and must stay until then.
        """
        self._make_room(len(rows))
        self._calls += 1
        # Stamps are even, and those of prefetched rows odd, so that a first use is seen as one.
        stamp, gain = 2 * self._calls, float(counts and not self._is_static)
        keep, first = stamp + (2 * _AWAITED_CALLS + 1) * ahead, self.end
        found, where = np.empty(len(rows), dtype=np.int32), (self._table, self._slots)
        hits, end = kernels.touch(
            *where, rows, found, first, (keep, self.epoch * pins, counts), gain
        )
        places, victims = np.empty((2, end - first), dtype=np.int64)
        if end > first:
            if self._counts is not None:
                self._slots["score"][first:end] = self._counts[self.rows[first:end]]
            options = (stamp, self.epoch, self._is_static, places, victims)
            promoted, self.filled = kernels.promote(
                *where, self._heap, self.filled, (first, end), *options
            )
            self.end = end - promoted
            kernels.renumber(found, first, places)
        self._age(len(rows) * int(gain))
        return Admission(found, hits, places, victims)

    def seed(self, slots: Any, scores: Any) -> None:
        """Give newly admitted slots their first scores."""
        self._slots["score"][slots] = scores

    def shorten(self, end: int) -> None:
        """Forget the overflow buffer's rows from slot `end` on."""
        kernels.remove(self._table, self._slots, end, self.end)
        self.end = end

    def _age(self, ids: int) -> None:
        self._unaged += ids
        if self._unaged >= AGEING_IDS * self.capacity:
            self._unaged = 0
            self._slots["score"][: self.filled] *= 0.5
            self._heap["key"][: self.filled] *= 0.5

    def _make_room(self, ids: int) -> None:
        """Make sure that all of a call's ids could be new."""
        needed = self.end + ids
        if needed > len(self._slots):
            old, self._slots = self._slots, np.zeros(needed + ids // 4, kernels.SLOT)
            for span in self.spans():
                self._slots[span] = old[span]
        if 2 * needed > len(self._table):
            self._table = np.zeros(1 << (2 * needed).bit_length(), dtype=np.int32)
            kernels.insert(self._table, self._slots, 0, self.filled)
            kernels.insert(self._table, self._slots, self.capacity, self.end)
