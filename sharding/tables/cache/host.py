"""The cache that the host runs. It admits every row before the kernels read or update it."""

import os
import threading
import weakref
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sharding.base.errors import CacheError
from sharding.base.files import remedy
from sharding.kernels.jobs import Ints
from sharding.kernels.memory import allocate
from sharding.kernels.slots import list_unset, set_bits
from sharding.kernels.updates import Update
from sharding.tables.cache.backing import Backing, Bytes, HostMemory, open_scratch_file
from sharding.tables.cache.base import Cache, CacheStatistics, Policy
from sharding.tables.cache.directory import Admission, Directory
from sharding.tables.cache.tensor import CachedBuffer, Initial, WholeBlocks

# An overflow buffer is given back after this many steps in which half of it went unused.
_IDLE_STEPS = 100


class HostBuffer(CachedBuffer):
    """A row is in its slot if it has one, else in the backing if ever written, else as it began.

    Attributes:
        slots: The cache's rows, and then the overflow buffer's.
    """

    cache: "HostCache"

    def __init__(
        self, cache: "HostCache", row_shape: tuple[int, ...], dtype: torch.dtype, initial: Initial
    ) -> None:
        super().__init__(cache, row_shape, dtype)
        self.start_from(initial, None)
        self._row_type = np.dtype((np.void, self.row_bytes))
        self._allocate(cache.room)
        self._backing = cache.open_backing(self.row_bytes)
        self._written = np.zeros(-(-cache.rows // 8), dtype=np.uint8)

    def start_from(self, initial: Initial, whole_blocks: WholeBlocks) -> None:
        """Have each row get its first values when it is first wanted, and each block once."""
        self.initial, self.whole_blocks = initial, whole_blocks
        # An `init_fn` draws from torch's one generator, which the training thread uses too.
        self.reads_in_background = whole_blocks is None

    def add_sparse(self, change: Tensor, **options: Any) -> None:
        places = self.cache.slots_to_change(change.indices()[0])
        indices, shape = torch.cat([places[None], change.indices()[1:]]), self.slots.shape
        moved = torch.sparse_coo_tensor(indices, change.values(), shape, check_invariants=False)
        self.slots.add_(moved, **options)
        self.cache.end_update()

    def resize(self, room: int, kept: tuple[slice, ...]) -> None:
        """Hold `room` slots from now on, keeping the values of some."""
        old = self.slots
        self._allocate(room)
        for span in kept:
            self.slots[span] = old[span]

    def load(self, rows: Ints, places: Ints) -> int:
        """Fill slots from the backing. Return the bytes read."""
        values, count = self._stored(rows)
        self._put(places, values)
        return count * self.row_bytes

    def store(self, rows: Ints, places: Ints) -> int:
        """Write slots to the backing. Return the bytes written."""
        self._keep(rows, self._get(places))
        return len(rows) * self.row_bytes

    def read(self, rows: Ints) -> Tensor:
        with self.cache.working("reading", changes=False):
            places, values = self.cache.directory.find(rows), self._stored(rows)[0]
            if (held := places >= 0).any():
                values[held] = self._get(places[held].astype(np.int64))
            return self._typed(values)

    def read_flushed(self, rows: Ints) -> Tensor:
        return self._typed(self._stored(rows)[0])

    def write(self, rows: Ints, values: Tensor) -> None:
        raw = self._raw(values.detach().to("cpu", self.dtype))
        with self.cache.working("writing"):
            self._keep(rows, raw)
            places = self.cache.directory.find(rows)
            if (held := places >= 0).any():
                self._put(places[held].astype(np.int64), raw[held])

    def written_rows(self, octets: int) -> Iterator[Ints]:
        """Yield the rows that the backing has, up to eight times `octets` at once."""
        for start in range(0, len(self._written), octets):
            if (bits := self._written[start : start + octets]).any():
                yield 8 * start + np.flatnonzero(np.unpackbits(bits, bitorder="little"))

    def _stored(self, rows: Ints) -> tuple[Bytes, int]:
        """Return rows as the slow tier has them, and how many of them it really has."""
        fresh = list_unset(self._written, rows)
        if (count := len(rows) - len(fresh)) == len(rows):
            return self._backing.read(rows), count
        values, is_written = (
            np.empty((len(rows), self.row_bytes), np.uint8),
            np.ones(len(rows), bool),
        )
        is_written[fresh] = False
        self._whole_rows(values)[is_written] = self._whole_rows(
            self._backing.read(rows[is_written])
        )
        if self.whole_blocks is None:
            made = self._raw(self.initial(torch.from_numpy(rows[fresh])))
            self._whole_rows(values)[fresh] = self._whole_rows(made)
            return values, count
        for block in self.whole_blocks(rows[fresh]):
            made, every = self._raw(self.initial(block)), np.arange(block.start, block.stop)
            own = fresh[(rows[fresh] >= block.start) & (rows[fresh] < block.stop)]
            values[own], unwritten = made[rows[own] - block.start], list_unset(self._written, every)
            if len(own) < len(block):
                self._keep(every[unwritten], made[unwritten])
        return values, count

    def _keep(self, rows: Ints, values: Bytes) -> None:
        self._backing.write(rows, values)
        set_bits(self._written, rows)

    def _allocate(self, room: int) -> None:
        with torch.inference_mode(False):
            self.slots = allocate((room, *self.row_shape), self.dtype, self.cache.device)
        # NumPy moves whole rows, several times as fast as torch moves their values.
        self._host_slots = self._raw(self.slots) if self.slots.is_cpu else None

    def _get(self, places: Ints) -> Bytes:
        if self._host_slots is not None:
            return self._host_slots.take(places, axis=0)
        return self._raw(self.slots.index_select(0, self._index(places)).cpu())

    def _put(self, places: Ints, values: Bytes) -> None:
        if self._host_slots is not None:
            self._whole_rows(self._host_slots)[places] = self._whole_rows(values)
        else:
            self.slots[self._index(places)] = self._typed(values).to(self.slots.device)

    def _whole_rows(self, values: Bytes) -> Any:
        return values.view(self._row_type)[:, 0]

    def _index(self, places: Ints) -> Tensor:
        return torch.from_numpy(places).to(self.slots.device)

    def _raw(self, values: Tensor) -> Bytes:
        flat = values.contiguous().as_strided((values.numel(),), (1,))
        return flat.view(torch.uint8).numpy().reshape(len(values), self.row_bytes)

    def _typed(self, raw: Bytes) -> Tensor:
        if not len(raw):
            return torch.empty((0, *self.row_shape), dtype=self.dtype, device="cpu")
        return torch.from_numpy(raw).view(self.dtype).view(len(raw), *self.row_shape)


class HostCache(Cache):
    """Slots on the device, over a scratch file in `folder`, or over host memory if that is `None`.

    Attributes:
        room: The slots that every buffer has, the overflow buffer's included.
    """

    fuses_update = False

    def __init__(
        self, name: str, rows: int, capacity: int, device: torch.device, folder: str | None
    ) -> None:
        super().__init__(name, rows, capacity, device)
        self.folder, self.directory, self.room = folder, Directory(capacity), capacity
        self._awaits_update = False
        self._dirty = np.zeros(capacity, dtype=bool)
        self._holders: list[weakref.ref[Any]] = []
        self._pinned_end, self._idle_steps = capacity, 0
        self._counts: Counter[str] = Counter()
        self._prefetching: Future[None] | None = None
        self._failure: str | None = None
        self._process, self._lock = os.getpid(), threading.Lock()
        # The thread between `resolve` and `release`, and the one that last was.
        self._reader: int | None = None
        self._last_reader: int | None = None

    def add_buffer(
        self, row_shape: tuple[int, ...], dtype: torch.dtype, initial: Initial | None
    ) -> HostBuffer:
        with self.working("opening"):
            buffer = HostBuffer(self, row_shape, dtype, initial or _unset)
            self._load([buffer], self._used_slots())
            self._buffers.add(buffer)
            return buffer

    def open_backing(self, row_bytes: int) -> Backing:
        """Return the slow tier of a new buffer."""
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

    def resolve(self, weight: Any, rows: Ints, call: object | None) -> Any:
        """Admit the rows, and return the slots and each row's as int32. A `call` pins them."""
        with self.working("lookup"):
            self._reader = self._last_reader = threading.get_ident()
            self._unpin_if_abandoned(weight)
            found, hits, places, _ = self._admit(rows, counts=True, pins=call is not None)
            self._counts.update(hits=hits, misses=len(places))
            if call is not None:
                self._holders.append(weakref.ref(call))
                self._pinned_end = self.directory.end
            return weight.buffer.slots, torch.from_numpy(found).to(self.device)

    def release(self) -> None:
        """Empty the overflow buffer of the rows that no update will want."""
        if self._reader is not None:
            with self.working("lookup"):
                self._reader = None
                if self._holders or self._awaits_update:
                    self._shorten(self._pinned_end)
                else:
                    self._unpin()

    def expect_update(self, weight: Tensor) -> None:
        self._awaits_update = True

    def begin_update(self, update: Update, rows: Any) -> tuple[Update, Any]:
        slots, padding, slot_rows = self.slots_to_change(rows), -1, None
        handles: list[Any] = [update.weight, *update.state]
        weight, *state = (each.buffer.slots for each in handles)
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

    def prefetch(self, weight: Any, rows: Ints) -> None:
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
            self._unpin_if_abandoned(weight)
            # On a GPU the worker's copies would not be in order with the caller's stream.
            if self.device.type == "cpu" and weight.buffer.reads_in_background:
                self._prefetching = _prefetcher().submit(fetch)
            else:
                fetch()

    def flush(self) -> None:
        with self.working("flushing"):
            places = self._used_slots()
            self._write_back(places, self.directory.rows[places])

    def restart(self, policy: Policy, rows: Ints, scores: Any) -> None:
        self.flush()
        with self.working("warming up"):
            self._unpin()
            self.policy = policy
            self.directory = Directory(self.capacity, policy.counts, is_static=policy.is_static)
            found = self._admit(rows, counts=False, pins=False).found
            self.directory.seed(found, scores[rows] if len(rows) else 0)

    def changed_rows(self, buffer: HostBuffer) -> Iterator[Ints]:
        self.flush()
        yield from buffer.written_rows(max(buffer.block_rows // 8, 1))

    def statistics(self, weight: Tensor) -> CacheStatistics:
        with self.working("counting", changes=bool(self._holders)):
            self._unpin_if_abandoned(weight)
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
                f"{self.folder}: {error.strerror or error}; "
                f"{remedy(error, 'give another cache_dir=')}, and {way_out}"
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
            self._load(list(self._buffers), places)

    def _load(self, buffers: list[HostBuffer], places: Ints) -> None:
        rows = self.directory.rows[places]
        for buffer in buffers:
            for batch in buffer.blocks(len(places)):
                self._counts["bytes_read"] += buffer.load(rows[batch], places[batch])

    def _write_back(self, places: Ints, rows: Ints) -> None:
        dirty = self._dirty[places]
        places, rows = places[dirty], rows[dirty]
        if not len(places):
            return
        for buffer in list(self._buffers):
            for batch in buffer.blocks(len(places)):
                self._counts["bytes_written"] += buffer.store(rows[batch], places[batch])
        self._dirty[places] = False

    def _used_slots(self) -> Ints:
        spans = self.directory.spans()
        return np.concatenate([np.arange(span.start or 0, span.stop) for span in spans])

    def _unpin_if_abandoned(self, weight: Tensor) -> None:
        """Unpin once a call that pinned can get no backward pass. The others' rows come back."""
        self._awaits_update &= weight.grad is not None
        if not self._awaits_update and any(holder() is None for holder in self._holders):
            self._unpin()

    def _unpin(self) -> None:
        capacity = self._pinned_end = self.directory.capacity
        self.directory.epoch += 1
        self._holders, self._awaits_update = [], False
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
        for buffer in list(self._buffers):
            buffer.resize(room, kept)
        self._dirty = np.pad(self._dirty[:kept_end], (0, room - kept_end))
        self.room, self._idle_steps = room, 0


def _unset(rows: Any) -> Tensor:
    raise RuntimeError("rows were read before they were given values")


@cache
def _prefetcher() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, thread_name_prefix="shardwise-prefetch")
