"""A cache's directory on the device, and the copies between its slots and pinned host memory.

A row can lie only in the 16 slots of one set. Kernels read and update a row that has no slot where
it is, in host memory, so no result depends on what is admitted.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sharding.kernels.triton.launch import Kernel, ceil_div, programs_for, tile_for
from sharding.kernels.triton.rows import WAYS, find_slots, pointers, set_of, within
from sharding.kernels.triton.runs import find_runs

# Of the rows admitted, `filled` counts those that a lookup missed.
_COUNTERS = ("hits", "misses", "filled", "admitted", "evictions", "written_back")
_HITS, _MISSES, _FILLED, _ADMITTED, _EVICTIONS, _WRITTEN_BACK = map(
    tl.constexpr, range(len(_COUNTERS))
)
# A move's slot, for a row that needs none and for one that has none.
_STAYS, _MISSED = tl.constexpr(-1), tl.constexpr(-2)
_LANES = 32
_INT64_MAX = tl.constexpr(2**63 - 1)


class Moves(NamedTuple):
    """For the first `total` slots, the row to write back from each and the row to load, or -1."""

    slots: Tensor
    old_rows: Tensor
    new_rows: Tensor
    total: Tensor


class DeviceDirectory:
    """Which row is in which slot. A call evicts a set's lowest score that is not stamped of late.

    Attributes:
        address: Of its `DIRECTORY` record.
    """

    def __init__(self, capacity: int, rows: int, device: torch.device) -> None:
        self.capacity, self._rows = capacity, rows
        self._sets = max(ceil_div(capacity, WAYS.value), 1)
        with torch.inference_mode(False):
            self._tags = torch.full((self._sets * WAYS.value,), -1, device=device)
            self._scores = torch.zeros_like(self._tags, dtype=torch.float32)
            self._stamps = torch.zeros_like(self._tags)
            self._dirty = torch.zeros_like(self._tags, dtype=torch.bool)
            self._counters = self._tags.new_zeros(len(_COUNTERS))
            where = [self._tags.data_ptr(), self._dirty.data_ptr(), capacity, self._sets]
            self._record = self._tags.new_tensor(where)
        self.address = self._record.data_ptr()

    def admit(
        self, rows: Tensor, stamps: range, *, is_use: bool, scores: int, by_row: bool
    ) -> Moves:
        """Give slots to as many of these rows as find one. The last of them must be -1, for none.

        Args:
            stamps: Slots with one of these stay, and the rows' slots get the last.
            is_use: Whether the rows count as hits and misses, and unless `by_row`, raise scores.
            scores: The address of each row's first FP32 score, or 0.
            by_row: Whether ties evict the last row, rather than the one unused for longest.
        """
        count, keys = len(rows), torch.empty_like(rows)
        blocks, sizes = ceil_div(count, _LANES), (self._rows, self._sets)
        _key_by_set.launch(blocks, rows, count, *sizes, keys, BLOCK=_LANES)
        keys = keys.sort()[0]
        run_of, starts = find_runs(keys)
        slots, old_rows, new_rows = rows.new_empty((3, count))
        moves = Moves(slots, old_rows, new_rows, run_of[-1:])
        state = (
            self._scores,
            self._stamps,
            stamps[-1],
            self._counters,
            int(is_use),
            int(is_use and not by_row),
        )
        runs = (keys, starts, moves.total, self._rows, moves.slots, *state)
        _touch.launch(blocks, *runs, self.address, BLOCK=_LANES)
        _replace.launch(
            blocks,
            *(*runs, self._tags, self._dirty.view(torch.int8), self.capacity, stamps[0]),
            *(scores, int(by_row), moves.old_rows, moves.new_rows),
            BLOCK=_LANES,
        )
        return moves

    def find(self, rows: Tensor) -> Tensor:
        """Return each row's slot, or -1."""
        slots, blocks = torch.empty_like(rows), max(ceil_div(len(rows), _LANES), 1)
        _find.launch(blocks, rows, len(rows), self.address, slots, BLOCK=_LANES)
        return slots

    def fill(self) -> Moves:
        """Return the moves that load every row that has a slot."""
        return self._for_all(torch.full_like(self._tags, -1), self._tags)

    def flush(self) -> Moves:
        """Return the moves that write back every changed row, which then counts as unchanged."""
        moves = self._for_all(self._tags.where(self._dirty, -1), torch.full_like(self._tags, -1))
        self._counters[_WRITTEN_BACK.value].add_(self._dirty.sum())
        self._dirty.zero_()
        return moves

    def clear(self) -> None:
        """Forget every row. None may be changed."""
        self._tags.fill_(-1)
        self._stamps.zero_()

    def age(self) -> None:
        """Halve every score."""
        self._scores.mul_(0.5)

    def counts(self) -> dict[str, int]:
        """Return the counters, and the rows resident. It waits for the device."""
        counters = dict(zip(_COUNTERS, self._counters.tolist(), strict=True))
        return counters | {"resident": int((self._tags >= 0).sum())}

    @staticmethod
    def move(moves: Moves, slots: Tensor, backing: Tensor) -> None:
        """Copy rows between contiguous slots on the device and a backing in pinned memory."""
        row_bytes = backing[0].nbytes if len(backing) else 0
        unit = 1 if row_bytes % 4 else 4
        tile = tile_for(row_bytes // unit, 4)
        programs = programs_for(ceil_div(len(moves.slots), tile.ROWS), slots.device)
        arguments = (*moves, slots.data_ptr(), backing.data_ptr(), row_bytes)
        _move.launch(programs, *arguments, UNIT=unit, warps=1, **tile._asdict())

    def _for_all(self, old_rows: Tensor, new_rows: Tensor) -> Moves:
        slots = torch.arange(self.capacity, device=self._tags.device)
        return Moves(
            slots, old_rows, new_rows, slots.new_full((1,), self.capacity, dtype=torch.int32)
        )


@Kernel
def _key_by_set(
    rows: tl.tensor,
    count: tl.int64,
    row_count: tl.int64,
    sets: tl.int64,
    keys: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(rows + at, at < count, -1)
    tl.store(
        keys + at, tl.where(row >= 0, set_of(row, sets) * row_count + row, _INT64_MAX), at < count
    )


@Kernel
def _find(
    rows: tl.tensor, count: tl.int64, directory: tl.int64, slots: tl.tensor, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = at < count
    tl.store(
        slots + at, find_slots(directory.to(tl.int64), tl.load(rows + at, live, 0), live), live
    )


@triton.jit
def _run(keys: tl.tensor, starts: tl.tensor, run: tl.tensor, live: tl.tensor) -> tl.tuple:
    """Return each run's key, and its length."""
    start = tl.load(starts + run, live, 0)
    return tl.load(keys + start, live, 0), tl.load(starts + run + 1, live, 0) - start


@triton.jit
def _count(counter: tl.tensor, happened: tl.tensor) -> None:
    total = tl.sum(happened.to(tl.int64))
    tl.atomic_add(counter, total, total > 0)


@Kernel
def _touch(
    keys: tl.tensor,
    starts: tl.tensor,
    run_count: tl.tensor,
    row_count: tl.int64,
    slots: tl.tensor,
    scores: tl.tensor,
    stamps: tl.tensor,
    stamp: tl.int64,
    counters: tl.tensor,
    is_use: tl.int64,
    gain: tl.int64,
    directory: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    """Stamp the distinct rows that have a slot, and mark the others as missed."""
    run = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = run < tl.load(run_count)
    key, uses = _run(keys, starts, run, live)
    slot = find_slots(directory.to(tl.int64), key % row_count, live)
    hits = slot >= 0
    score = tl.load(scores + slot, hits, 0.0) + (uses * gain).to(tl.float32)
    tl.debug_barrier()
    tl.store(scores + slot, score, hits)
    tl.store(stamps + slot, stamp, hits)
    tl.store(slots + run, tl.where(hits, _STAYS, _MISSED), live)
    _count(counters + _HITS, hits & (is_use != 0))
    _count(counters + _MISSES, live & ~hits & (is_use != 0))


@Kernel
def _replace(
    keys: tl.tensor,
    starts: tl.tensor,
    run_count: tl.tensor,
    row_count: tl.int64,
    slots: tl.tensor,
    scores: tl.tensor,
    stamps: tl.tensor,
    stamp: tl.int64,
    counters: tl.tensor,
    is_use: tl.int64,
    gain: tl.int64,
    tags: tl.tensor,
    dirty: tl.tensor,
    capacity: tl.int64,
    kept_from: tl.int64,
    first_scores: tl.int64,
    by_row: tl.int64,
    old_rows: tl.tensor,
    new_rows: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Give missed rows their victims' slots. The lane of a set's first run does all of the set."""
    run, runs = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK), tl.load(run_count)
    own_set = _run(keys, starts, run, run < runs)[0] // row_count
    earlier_set = _run(keys, starts, run - 1, (run > 0) & (run < runs))[0] // row_count
    live = (run < runs) & ((run == 0) | (own_set != earlier_set))
    ways = tl.arange(0, WAYS)[None, :]
    places = own_set[:, None] * WAYS + ways
    is_slot = live[:, None] & (places < capacity)
    tag, used = tl.load(tags + places, is_slot, -1), tl.load(stamps + places, is_slot, 0)
    is_free = is_slot & ((tag < 0) | (used < kept_from))
    score = tl.where(tag < 0, -1.0, tl.load(scores + places, is_slot, 0.0))
    tie = tl.where(by_row != 0, -tag, used)
    tl.debug_barrier()
    live &= tl.max(is_free.to(tl.int32), 1) > 0
    while tl.max(live.to(tl.int32)) > 0:
        key, uses = _run(keys, starts, run, live)
        live &= key // row_count == own_set
        row, admits = key % row_count, live & (tl.load(slots + run, live, _STAYS) == _MISSED)
        is_lowest = is_free & (score <= tl.min(tl.where(is_free, score, float("inf")), 1)[:, None])
        is_lowest &= tie <= tl.min(tl.where(is_lowest, tie, _INT64_MAX), 1)[:, None]
        way = tl.min(tl.where(is_lowest, ways, WAYS - 1), 1)
        is_victim = admits[:, None] & (ways == way[:, None])
        slot, old_row = own_set * WAYS + way, tl.max(tl.where(is_victim, tag, -1), 1)
        is_dirty = tl.load(dirty + slot, admits, 0) != 0
        given = (first_scores + 4 * row).to(tl.pointer_type(tl.float32))
        new_score = tl.load(given, admits & (first_scores != 0), 0.0) + (uses * gain).to(tl.float32)
        tl.debug_barrier()
        tl.store(slots + run, slot, admits)
        tl.store(old_rows + run, tl.where(is_dirty, old_row, -1), admits)
        tl.store(new_rows + run, row, admits)
        tl.store(tags + slot, row, admits)
        tl.store(scores + slot, new_score, admits)
        tl.store(stamps + slot, stamp, admits)
        tl.store(dirty + slot, 0, admits)
        _count(counters + _ADMITTED, admits)
        _count(counters + _FILLED, admits & (is_use != 0))
        _count(counters + _EVICTIONS, old_row >= 0)
        _count(counters + _WRITTEN_BACK, is_dirty)
        is_free &= ~is_victim
        run += 1
        live &= (run < runs) & (tl.max(is_free.to(tl.int32), 1) > 0)


@Kernel
def _move(
    slots: tl.tensor,
    old_rows: tl.tensor,
    new_rows: tl.tensor,
    move_count: tl.tensor,
    held: tl.int64,
    backing: tl.int64,
    row_bytes: tl.int64,
    UNIT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    KIND: tl.constexpr = tl.int32 if UNIT == 4 else tl.int8
    count = tl.load(move_count).to(tl.int64)
    for start in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        at = start + tl.arange(0, ROWS).to(tl.int64)
        slot = tl.load(slots + at, at < count, -1)
        old_row, new_row = (
            tl.load(old_rows + at, slot >= 0, -1),
            tl.load(new_rows + at, slot >= 0, -1),
        )
        for done in range(0, tl.where(tl.max(slot) >= 0, row_bytes, 0), UNIT * COLUMNS):
            left, own = (
                (row_bytes - done) // UNIT,
                pointers(held + slot * row_bytes + done, KIND, COLUMNS, 1),
            )
            leaves, comes = (
                within(old_row >= 0, left, COLUMNS, 1),
                within(new_row >= 0, left, COLUMNS, 1),
            )
            leaving = tl.load(own, leaves)
            coming = tl.load(
                pointers(backing + new_row * row_bytes + done, KIND, COLUMNS, 1), comes
            )
            tl.debug_barrier()
            tl.store(
                pointers(backing + old_row * row_bytes + done, KIND, COLUMNS, 1), leaving, leaves
            )
            tl.store(own, coming, comes)
