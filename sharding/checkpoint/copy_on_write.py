"""Reading a model as it was at one moment, while it trains on.

Dense tensors and small tables are copied at once. Of the other tables, an update first copies the
rows that it is about to change, unless the writer has passed them or they have been copied before.
"""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from sharding.base.errors import CheckpointError
from sharding.base.streams import synchronize
from sharding.checkpoint.format import Key
from sharding.checkpoint.snapshot import LiveTable, Snapshot, Source
from sharding.checkpoint.writer import WriteItem
from sharding.kernels.jobs import Ints
from sharding.optim.registry import optimizers_of
from sharding.tables.boxes import Box, put_rows, take_rows
from sharding.tables.cache.tensor import CachedTensor
from sharding.tables.changes import is_replayed, track_rows
from sharding.tables.store import store_of
from sharding.tables.virtual_tensor import plain

# Copying this much at once takes some milliseconds, and spares its tables any bookkeeping.
COPIED_BYTES = 32 * 2**20
# The copied rows may take this share of a rank's tables in memory, or else this much.
PRESERVED_SHARE, MIN_PRESERVED_BYTES = 1 / 6, 64 * 2**20


class _Budget:
    """The memory that is left for copied rows. `changed` guards it, and all that uses it."""

    def __init__(self, nbytes: int) -> None:
        self.total_bytes = self.free_bytes = nbytes
        self.changed = threading.Condition()


class _LiveRows:
    """A source that the writer reads in order, and the copies of its rows that lie ahead.

    A row's *position* counts only the rows that are written.
    """

    def __init__(self, source: Source, budget: _Budget) -> None:
        self._source, self._budget, values = source, budget, source.values
        self._rows = None if source.rows is None else source.rows.numpy()
        self._count, self._passed = len(values if self._rows is None else self._rows), 0
        self._row_bytes = math.prod(values.shape[1:]) * values.itemsize
        # Neither takes memory until it is written to. Place 0 stands for no copy.
        room = min(self._count, budget.total_bytes // self._row_bytes) + 1
        self._places = np.zeros(self._count, np.int32 if room < 2**31 else np.int64)
        self._copies = torch.empty((room, *values.shape[1:]), dtype=values.dtype, device="cpu")
        self._used, self._vacant = 0, self._places[:0]

    def preserve(self, rows: Ints) -> None:
        """Copy those of some rows that need it. Without the memory, wait for the writer."""
        if self._passed == self._count:
            return
        rows = rows - self._source.first_row
        rows = rows[rows < len(self._source.values)]
        if self._rows is not None:
            found = self._rows.searchsorted(rows).clip(max=self._count - 1)
            rows = found[self._rows[found] == rows]
        with self._budget.changed:
            while len(rows := rows[rows >= self._passed]):
                rows = rows[self._places[rows] == 0]
                more = max(len(rows) - len(self._vacant), 0)
                if more * self._row_bytes <= self._budget.free_bytes:
                    return self._copy(rows, more)
                self._budget.changed.wait()

    def read(self, box: Box) -> Tensor:
        """Return the next rows as they were."""
        start, stop = self._passed, self._passed + len(box[0])
        # An update may be writing to these, but only to rows that it has copied.
        values = self._read_live(np.arange(start, stop))
        with self._budget.changed:
            own = np.flatnonzero(self._places[start:stop])
            places = self._places[start + own]
            put_rows(
                values, torch.from_numpy(own), take_rows(self._copies, torch.from_numpy(places))
            )
            self._passed, self._vacant = stop, np.concatenate([self._vacant, places])
            if stop == self._count:
                self.close()
            self._budget.changed.notify_all()
        return values

    def close(self) -> None:
        """Free the copies."""
        self._budget.free_bytes += self._used * self._row_bytes
        self._passed, self._used = self._count, 0
        self._places = self._vacant = np.zeros(0, np.int32)
        self._copies = self._copies.new_empty(0)

    def _copy(self, positions: Ints, more: int) -> None:
        if not len(positions):
            return
        kept = len(self._vacant) - (len(positions) - more)
        places = np.concatenate([self._vacant[kept:], self._used + 1 + np.arange(more)])
        put_rows(self._copies, torch.from_numpy(places), self._read_live(positions))
        self._places[positions], self._vacant = places, self._vacant[:kept]
        self._used += more
        self._budget.free_bytes -= more * self._row_bytes

    def _read_live(self, positions: Ints) -> Tensor:
        rows, values = (
            positions if self._rows is None else self._rows[positions],
            self._source.values,
        )
        if isinstance(values, CachedTensor):
            return values.flushed_rows(rows)
        return take_rows(values, torch.from_numpy(rows))


class _LiveTable:
    """What a table's updates see of the save."""

    def __init__(self, parts: Sequence[_LiveRows], is_read: threading.Event) -> None:
        self.parts, self._is_read = parts, is_read

    def preserve(self, rows: Ints) -> None:
        for part in self.parts:
            part.preserve(rows)

    def wait(self) -> None:
        self._is_read.wait()


class FrozenModel:
    """A snapshot's sources, as they are now. Make it between steps, and read it in any thread.

    Attributes:
        must_wait: Whether nothing may train until it has been read.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self._is_read, self._tables = threading.Event(), dict[str, LiveTable]()
        self._parts: list[_LiveRows] = []
        self.must_wait = False
        resident = (s.values.nbytes for s in snapshot.sources if store_of(s.values).is_direct)
        budget = self._budget = _Budget(
            max(int(sum(resident) * PRESERVED_SHARE), MIN_PRESERVED_BYTES)
        )
        by_key: dict[Key, list[Source]] = {key: [] for key in snapshot.draft.tensors}
        for source in snapshot.sources:
            by_key[source.key].append(source)
        self._items, room, live = list[WriteItem](), COPIED_BYTES, {}
        for name, table in snapshot.tables.items():
            # Lookups change a dynamic table's ids and stamps, so those are always copied.
            keys = [key for key in table.keys if key.name == name]
            own = [source for key in keys for source in by_key[key]]
            nbytes = sum(source.item().nbytes for source in own)
            if nbytes <= room or not _reports_rows(table):
                room -= min(nbytes, room)
                continue
            self._flush(table)
            parts = [_LiveRows(source, budget) for source in own]
            self._items += [s.item(part.read) for s, part in zip(own, parts, strict=True)]
            self._parts += parts
            self._tables[name], live[name] = table, _LiveTable(parts, self._is_read)
            for key in keys:
                del by_key[key]
        self._items += [_copied(source) for own in by_key.values() for source in own]
        for name, table in self._tables.items():
            track_rows(table.weight).snapshot = live[name]

    @contextmanager
    def reading(self) -> Iterator[Sequence[WriteItem]]:
        """Yield the items, to be read once and in order. Then raise if they had changed."""
        try:
            yield self._items
            for name, table in self._tables.items():
                if track_rows(table.weight).find_other_writes():
                    raise CheckpointError(
                        f"{name!r} or its optimizer state was written to during a background save, "
                        f"other than by an optimizer or a load, so the former checkpoint is kept; "
                        f"call result() on the save before such a write"
                    )
        finally:
            self.release()

    def release(self) -> None:
        """Let training go on without copying rows."""
        if self._is_read.is_set():
            return
        with self._budget.changed:
            for part in self._parts:
                part.close()
            self._budget.changed.notify_all()
        for table in self._tables.values():
            track_rows(table.weight).snapshot = None
        self._items = []
        self._is_read.set()

    def wait(self) -> None:
        """Wait until it has been read, or given up."""
        self._is_read.wait()

    def _flush(self, table: LiveTable) -> None:
        """Make a table's rows readable from another thread."""
        if isinstance(weight := table.weight, CachedTensor):
            weight.buffer.cache.flush()
            self.must_wait |= not weight.buffer.reads_in_background
        else:
            synchronize(weight.device)


def _reports_rows(table: LiveTable) -> bool:
    """Whether what trains a table says which rows it changes. A loop of the user's does not."""
    weight = table.weight
    if is_replayed(weight):
        return False
    is_held = table.has_optimizer or optimizers_of(weight) or isinstance(weight, CachedTensor)
    return bool(is_held) or not weight.requires_grad


def _copied(source: Source) -> WriteItem:
    item = source.item()
    values = plain(item.read(item.box)).to("cpu", copy=source.rows is None)
    return item._replace(read=Source(source.key, item.box, values).item().read)
