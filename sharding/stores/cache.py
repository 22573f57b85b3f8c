"""A cache of one piece's rows. Every plane of a row, weight and optimizer state, moves together."""

import os
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sharding.errors import CacheError
from sharding.kernels.jobs import Ints
from sharding.kernels.updates import Update
from sharding.stores.backing import Backing, HostMemory, open_scratch_file
from sharding.stores.directory import Admission, Directory
from sharding.stores.planes import Plane

_MOVED_BYTES = 32 * 2**20
# An overflow buffer is given back after this many steps in which half of it went unused.
_IDLE_STEPS = 100


@dataclass(frozen=True, slots=True, kw_only=True)
class CacheStatistics:
    """One rank's cache of one table. The counts run from its making.

    Attributes:
        capacity: The slots; `resident` rows are in them, and `pinned` ones await their update.
        hits: The distinct rows of each lookup that were there; `misses`, the others.
        evictions: The rows that lost their slot to another.
        overflows: The rows that found no slot, and spent their step in the overflow buffer.
        bytes_read: From the slow tier, optimizer state included; `bytes_written` likewise.
    """

    capacity: int
    resident: int
    pinned: int
    hits: int = 0
    misses: int = 0
    evictions: int = 0
    overflows: int = 0
    bytes_read: int = 0
    bytes_written: int = 0

    @property
    def hit_rate(self) -> float:
        """The share of hits, or 0 before the first lookup."""
        return self.hits / max(self.hits + self.misses, 1)


class Policy(NamedTuple):
    """Which rows a cache evicts: the least used lately, unless `is_static`.

    Attributes:
        counts: If static, each row's FP32 frequency. Without any, the last rows go first.
    """

    is_static: bool = False
    counts: Any = None


class RowCache:
    """Slots on the device, over a scratch file in `folder`, or over host memory if that is `None`.

    Attributes:
        room: The slots that every plane has, the overflow buffer's included.
        awaits_update: Whether the table holds a gradient that has not been applied.
    """

    is_found_by_kernels = False

    def __init__(
        self, name: str, rows: int, capacity: int, device: torch.device, folder: str | None
    ) -> None:
        self.name, self.rows, self.device, self.folder = name, rows, device, folder
        self.directory, self.room = Directory(capacity), capacity
        self.capacity, self.policy, self.awaits_update = capacity, Policy(), False
        self._planes: weakref.WeakSet[Plane] = weakref.WeakSet()
        self._dirty = np.zeros(capacity, dtype=bool)
        self._holders: list[weakref.ref[Any]] = []
        self._pinned_end, self._idle_steps = capacity, 0
        self._counts: Counter[str] = Counter()
        self._prefetching: Future[None] | None = None
        self._failure: str | None = None
        self._process, self._lock = os.getpid(), threading.Lock()
        # The thread between `look_up` and `end_lookup`, and the one that last was.
        self._reader: int | None = None
        self._last_reader: int | None = None

    def add_plane(
        self,
        row_shape: tuple[int, ...],
        dtype: torch.dtype,
        initial: Callable[[Any], Tensor] | None,
    ) -> Plane:
        """Return one more tensor that travels with the rows, for as long as it lives."""
        with self.working("opening"):
            plane = Plane(self, row_shape, dtype, initial or _unset)
            self._load([plane], self._used_slots())
            self._planes.add(plane)
            return plane

    def open_backing(self, row_bytes: int) -> Backing:
        """Return the slow tier of a new plane."""
        if self.folder is None:
            return HostMemory(self.rows, row_bytes)
        return open_scratch_file(self.rows, row_bytes, self.folder)

    @contextmanager
    def working(self, stage: str, *, changes: bool = True) -> Iterator[None]:
        """Have the cache to oneself. A change that fails half way leaves it unusable, not wrong."""
        if os.getpid() != self._process:
            raise RuntimeError(
                f"the cache of {self.name} belongs to the process that made it, and a forked one "
                f"would overwrite its rows; load a checkpoint in this process"
            )
        if self._reader not in (None, threading.get_ident()) or self._lock.locked():
            raise RuntimeError(
                f"the cache of {self.name} is in the middle of a call; use it from one thread, and "
                f"have a signal handler only set a flag that is read between steps"
            )
        with self._lock:
            if self._prefetching is not None:
                # If this wait is interrupted, the next call waits again. `_guarded` has any error.
                self._prefetching.exception()
                self._prefetching = None
            with self._guarded(stage, changes=changes):
                yield

    def look_up(self, plane: Plane, rows: Ints, holder: object | None) -> Any:
        """Return a plane's slots, and each row's as int32.

        They are valid until `end_lookup`, and pinned while a `holder` awaits them.
        """
        with self.working("lookup"):
            self._reader = self._last_reader = threading.get_ident()
            self._unpin_if_abandoned()
            found, hits, places, _ = self._admit(rows, counts=True, pins=holder is not None)
            self._counts.update(hits=hits, misses=len(places))
            if holder is not None:
                self._holders.append(weakref.ref(holder))
                self._pinned_end = self.directory.end
            return plane.slots, torch.from_numpy(found).to(self.device)

    def end_lookup(self) -> None:
        """Empty the overflow buffer of the rows that no update will want."""
        if self._reader is not None:
            with self.working("lookup"):
                self._reader = None
                if self._holders or self.awaits_update:
                    self._shorten(self._pinned_end)
                else:
                    self._unpin()

    def begin_update(
        self, update: Update, planes: Sequence[Plane], rows: Any
    ) -> tuple[Update, Any]:
        """Return an update of handles, and its rows, in terms of their slots."""
        slots, padding, slot_rows = self.slots_to_change(rows), -1, None
        weight, *state = (plane.slots for plane in planes)
        if update.padding_row >= 0:
            (padding,) = self.directory.find(np.array([update.padding_row])).tolist()
        if weight.itemsize == 2:
            slot_rows = slots.new_empty(len(weight)).index_copy_(0, slots, rows)
        changes: dict[str, Any] = {"weight": weight, "state": tuple(state), "padding_row": padding}
        return update._replace(**changes, slot_rows=slot_rows), slots

    def slots_to_change(self, rows: Tensor) -> Tensor:
        """Return the slots of distinct rows that are about to change, valid until `end_update`."""
        with self.working("the update"):
            found = self._admit(rows.cpu().numpy(), counts=False, pins=False).found
            self._dirty[found] = True
            return torch.from_numpy(found).to(self.device, torch.int64)

    def end_update(self) -> None:
        """Unpin every row, and empty the overflow buffer."""
        with self.working("the update"):
            self._unpin()

    def prefetch(self, rows: Ints, *, in_background: bool) -> None:
        """Bring in as many of these rows as find a slot."""

        def fetch() -> None:
            with self._guarded("prefetching"):
                end = self.directory.end
                _, _, places, victims = self.directory.admit(
                    rows, counts=False, pins=False, ahead=True
                )
                self.directory.shorten(end)
                fits = places < self.directory.capacity
                self._exchange(places[fits], victims[fits])

        if self._last_reader not in (None, threading.get_ident()):
            raise RuntimeError(f"prefetch {self.name} from the thread that looks it up")
        with self.working("prefetching"):
            self._unpin_if_abandoned()
            # On a GPU the worker's copies would not be in order with the caller's stream.
            if in_background and self.device.type == "cpu":
                self._prefetching = _prefetcher().submit(fetch)
            else:
                fetch()

    def flush(self) -> None:
        """Write every changed row to the slow tier. All stay in the cache."""
        with self.working("flushing"):
            places = self._used_slots()
            self._write_back(places, self.directory.rows[places])

    def restart(self, policy: Policy, rows: Ints, scores: Any) -> None:
        """Go on under another policy, with only these rows, scored from every row's `scores`."""
        self.flush()
        with self.working("warming up"):
            self._unpin()
            self.policy = policy
            self.directory = Directory(self.capacity, policy.counts, is_static=policy.is_static)
            found = self._admit(rows, counts=False, pins=False).found
            self.directory.seed(found, scores[rows] if len(rows) else 0)

    def changed_rows(self, plane: Plane) -> Iterator[Ints]:
        """Yield, in batches, all rows of a plane that may differ from their first values."""
        self.flush()
        yield from plane.written_rows(max(_MOVED_BYTES // plane.row_bytes // 8, 1))

    def statistics(self) -> CacheStatistics:
        """Return the counts so far."""
        with self.working("counting", changes=bool(self._holders)):
            self._unpin_if_abandoned()
            sizes = {"capacity": self.directory.capacity, "resident": self.directory.filled}
            return CacheStatistics(**sizes, pinned=self.directory.count_pinned(), **self._counts)

    @contextmanager
    def _guarded(self, stage: str, *, changes: bool = True) -> Iterator[None]:
        if self._failure:
            raise CacheError(self._failure)
        try:
            yield
        except BaseException as error:
            if isinstance(error, CacheError) or not (changes or isinstance(error, OSError)):
                raise
            way_out = "start again from the last checkpoint, if any"
            self._failure = f"{stage} failed in the cache of {self.name}: {error!r}; {way_out}"
            if not isinstance(error, OSError):
                raise
            self._failure = (
                f"{stage} failed in the cache of {self.name}, whose scratch files are in "
                f"{self.folder}: {error.strerror or error}; free some space or give another "
                f"cache_dir=, and {way_out}"
            )
            raise CacheError(self._failure) from error

    def _admit(self, rows: Ints, *, counts: bool, pins: bool) -> Admission:
        before = self.directory.end
        admission = self.directory.admit(rows, counts=counts, pins=pins)
        end, capacity = self.directory.end, self.directory.capacity
        if end > self.room:
            self._resize(end + (end - capacity) // 4, before)
        self._counts["overflows"] += end - before
        self._exchange(admission.places, admission.victims)
        return admission

    def _exchange(self, places: Ints, victims: Ints) -> None:
        """Write back what some slots held, and fill them with their new rows."""
        if len(places):
            self._counts["evictions"] += int(np.count_nonzero(victims >= 0))
            self._write_back(places, victims)
            self._load(list(self._planes), places)

    def _load(self, planes: list[Plane], places: Ints) -> None:
        rows = self.directory.rows[places]
        for plane in planes:
            for batch in _batches(len(places), plane):
                self._counts["bytes_read"] += plane.load(rows[batch], places[batch])

    def _write_back(self, places: Ints, rows: Ints) -> None:
        dirty = self._dirty[places]
        places, rows = places[dirty], rows[dirty]
        if not len(places):
            return
        for plane in list(self._planes):
            for batch in _batches(len(places), plane):
                self._counts["bytes_written"] += plane.store(rows[batch], places[batch])
        self._dirty[places] = False

    def _used_slots(self) -> Ints:
        spans = self.directory.spans()
        return np.concatenate([np.arange(span.start or 0, span.stop) for span in spans])

    def _unpin_if_abandoned(self) -> None:
        """Unpin once a call that pinned can get no backward pass. The others' rows come back."""
        if not self.awaits_update and any(holder() is None for holder in self._holders):
            self._unpin()

    def _unpin(self) -> None:
        capacity = self._pinned_end = self.directory.capacity
        self.directory.epoch += 1
        self._holders, self.awaits_update = [], False
        is_idle = 2 * (self.directory.end - capacity) < self.room - capacity
        self._idle_steps = (self._idle_steps + 1) * is_idle
        self._shorten(capacity)
        if self._idle_steps >= _IDLE_STEPS:
            self._resize(capacity, capacity)

    def _shorten(self, end: int) -> None:
        if end < self.directory.end:
            places = np.arange(end, self.directory.end)
            self._write_back(places, self.directory.rows[places])
            self.directory.shorten(end)

    def _resize(self, room: int, kept_end: int) -> None:
        kept = slice(self.directory.filled), slice(self.directory.capacity, kept_end)
        for plane in list(self._planes):
            plane.resize(room, kept)
        self._dirty = np.pad(self._dirty[:kept_end], (0, room - kept_end))
        self.room, self._idle_steps = room, 0


def _unset(rows: Any) -> Tensor:
    raise RuntimeError("rows were read before they were given values")


def _batches(count: int, plane: Plane) -> Iterator[slice]:
    size = max(_MOVED_BYTES // plane.row_bytes, 1)
    return (slice(start, start + size) for start in range(0, count, size))


@cache
def _prefetcher() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, thread_name_prefix="shardwise-prefetch")
