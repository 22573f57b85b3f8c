"""Dynamic tables on the device: find ids by their digests, and admit them a bucket a program.

A call's ids are distinct and one program owns a bucket, so nothing needs atomics.
"""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from planner.spec.buckets import BUCKET_ROWS
from sharding.kernels import dynamic as terms
from sharding.kernels.dynamic import Buckets, Resolved, describe_buckets
from sharding.kernels.jobs import Ints
from sharding.kernels.memory import Buffers, upload
from sharding.kernels.reference.dynamic import WAS_EXPIRED, Ids, resolve_with
from sharding.kernels.triton.build_jobs import DEVICE_JOB
from sharding.kernels.triton.launch import (
    BLOCK,
    Fields,
    Kernel,
    ceil_div,
    programs_for,
    tile_for,
)
from sharding.kernels.triton.search import draw, owner_of

_BUCKETS, _JOB = Fields(terms.BUCKETS), Fields(DEVICE_JOB)
_ROWS, _KEY, _MAX_COUNT = map(tl.constexpr, (BUCKET_ROWS, terms.BUCKET_KEY, terms.MAX_COUNT))
_WAS_EXPIRED, _MAX = tl.constexpr(WAS_EXPIRED), tl.constexpr(2**63 - 1)


def resolve(tables: Sequence[Buckets], distinct: Tensor, spans: Ints, buffers: Buffers) -> Resolved:
    return resolve_with(_find, _admit, tables, distinct, spans, buffers)


def point_at_slots(jobs: Tensor, starts: Tensor, slots: Tensor, bound: int) -> Tensor:
    """Make each job with a start read slots in place of numbers, and return what holds them."""
    rows = slots.new_empty(bound + 1)
    _list_slots.launch(
        ceil_div(bound + 1, BLOCK), jobs, jobs.shape[0], starts, slots, rows, BLOCK=BLOCK
    )
    own = rows.data_ptr() + 4 * (jobs[:, _JOB.entry_end] - jobs[:, _JOB.count])
    jobs[:, _JOB.ids] = own.where(starts >= 0, jobs[:, _JOB.ids])
    return rows


def _records(tables: Sequence[Buckets]) -> tuple[Tensor, int]:
    """Return the tables' `BUCKETS` on their device, and the lanes that cover any bucket."""
    is_even = all(t.capacity <= BUCKET_ROWS or not t.capacity % BUCKET_ROWS for t in tables)
    records = upload(np.array(describe_buckets(tables)), tables[0].ids.device)
    return records, BUCKET_ROWS * (1 if is_even else 2)


def _find(tables: Sequence[Buckets], asked: Ids) -> Tensor:
    found = torch.empty_like(asked.ids)
    if count := len(found):
        records, lanes = _records(tables)
        at_once = tile_for(lanes, 32).ROWS
        programs = ceil_div(count, at_once)
        _find_ids.launch(programs, records, *asked, count, found, FOUND=at_once, LANES=lanes)
        if any(table.now and table.oldest > terms.stamp_of(0) for table in tables):
            given = records, asked.tables, count, found
            _drop_expired.launch(ceil_div(count, BLOCK), *given, BLOCK=BLOCK)
    return found


def _admit(tables: Sequence[Buckets], new: Ids, buckets: Tensor) -> tuple[Tensor, Tensor]:
    taken, stamps = torch.full_like(new.ids, -1), torch.zeros_like(new.ids)
    if count := len(taken):
        records, lanes = _records(tables)
        ends = torch.searchsorted(buckets, buckets, right=True)
        programs, out = programs_for(count, taken.device), (taken, stamps)
        _admit_ids.launch(programs, records, *new, ends, count, *out, LANES=lanes, warps=1)
    return taken, stamps


@triton.jit
def _place(table: tl.tensor, ids: tl.tensor) -> tl.tuple:
    """Return the first slot of each id's bucket, the bucket's size, and the id's digest."""
    hashed, capacity = draw(tl.full((), _KEY, tl.int64), ids), tl.load(table + _BUCKETS.capacity)
    share = (hashed >> 24).to(tl.int64)
    row = (share * (capacity >> 16) + (share * (capacity & 0xFFFF) >> 16)) >> 24
    last = tl.maximum(capacity // _ROWS - 1, 0) * _ROWS
    start = tl.minimum(row // _ROWS * _ROWS, last)
    return (
        start - tl.load(table + _BUCKETS.first_row),
        tl.where(start == last, capacity - last, _ROWS),
        tl.maximum((hashed & 0xFF).to(tl.int32), 1).to(tl.uint8),
    )


@triton.jit
def _arrays(table: tl.tensor, start: tl.tensor) -> tl.tuple:
    """Return where a bucket's ids, stamps and digests begin."""
    return (
        tl.load(table + _BUCKETS.ids).to(tl.pointer_type(tl.int64)) + start,
        tl.load(table + _BUCKETS.stamps).to(tl.pointer_type(tl.int64)) + start,
        tl.load(table + _BUCKETS.digests).to(tl.pointer_type(tl.uint8)) + start,
    )


@Kernel
def _find_ids(
    records: tl.tensor,
    tables: tl.tensor,
    ids: tl.tensor,
    counts: tl.tensor,
    count: tl.int64,
    found: tl.tensor,
    FOUND: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * FOUND + tl.arange(0, FOUND)
    live, lanes = at < count, tl.arange(0, LANES)[None, :]
    table, own = (
        records + tl.load(tables + at, live, 0) * _BUCKETS.words,
        tl.load(ids + at, live, 0),
    )
    start, size, digest = _place(table, own)
    held, stamps, digests = _arrays(table, start)
    within = live[:, None] & (lanes < size[:, None])
    matches = within & (tl.load(digests[:, None] + lanes, within, 0) == digest[:, None])
    matches &= tl.load(held[:, None] + lanes, matches, 0) == own[:, None]
    lane = tl.max(tl.where(matches, lanes, -1), 1)
    stamp = tl.load(stamps + lane, lane >= 0, 0)
    now, is_held = tl.load(table + _BUCKETS.now), stamp >= tl.load(table + _BUCKETS.oldest)
    times = tl.minimum((stamp & _MAX_COUNT) + tl.load(counts + at, live, 0), _MAX_COUNT)
    changes = (lane >= 0) & (now != 0)
    tl.debug_barrier()
    tl.store(stamps + lane, now | times, changes & is_held)
    # Other programs are reading this bucket, so an expired id's slot is left for `_drop_expired`.
    absent = tl.where(changes, _WAS_EXPIRED - (start + lane), -1)
    tl.store(found + at, tl.where(is_held, start + lane, absent), live)


@Kernel
def _drop_expired(
    records: tl.tensor, tables: tl.tensor, count: tl.int64, found: tl.tensor, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    slot = _WAS_EXPIRED - tl.load(found + at, at < count, 0)
    _, stamps, digests = _arrays(
        records + tl.load(tables + at, slot >= 0, 0) * _BUCKETS.words, slot
    )
    tl.debug_barrier()
    tl.store(stamps, 0, slot >= 0)
    tl.store(digests, 0, slot >= 0)
    tl.store(found + at, _WAS_EXPIRED, slot >= 0)


@Kernel
def _admit_ids(
    records: tl.tensor,
    tables: tl.tensor,
    ids: tl.tensor,
    counts: tl.tensor,
    ends: tl.tensor,
    count: tl.int64,
    taken: tl.tensor,
    old_stamps: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    lanes = tl.arange(0, LANES)
    for first in range(tl.program_id(0), count, tl.num_programs(0)):
        # Only a bucket's first id begins any work.
        if tl.load(ends + first - 1, first > 0, 0) == first:
            table = records + tl.load(tables + first) * _BUCKETS.words
            start, size, _ = _place(table, tl.load(ids + first))
            held, stamps, digests = _arrays(table, start)
            now = tl.load(table + _BUCKETS.now)
            ages = tl.load(stamps + lanes, lanes < size, _MAX)
            names = tl.load(held + lanes, (lanes < size) & (ages > 0), 0)
            tl.debug_barrier()
            for at in range(first, tl.minimum(tl.load(ends + first), first + size)):
                least = tl.min(ages)
                name = tl.min(tl.where(ages == least, names, _MAX))
                lane = tl.min(tl.where((ages == least) & (names == name), lanes, LANES))
                own, fits = tl.load(ids + at), least < now
                tl.store(held + lane, own, fits)
                tl.store(stamps + lane, now | tl.minimum(tl.load(counts + at), _MAX_COUNT), fits)
                tl.store(digests + lane, _place(table, own)[2], fits)
                tl.store(taken + at, start + lane, fits)
                tl.store(old_stamps + at, least, fits)
                ages = tl.where(lanes == lane, _MAX, ages)


@Kernel
def _list_slots(
    jobs: tl.tensor,
    job_count: tl.int64,
    starts: tl.tensor,
    slots: tl.tensor,
    rows: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    number = owner_of(jobs + _JOB.entry_end, job_count, at, _JOB.words)
    job, start = jobs + number * _JOB.words, tl.load(starts + number)
    end = tl.load(job + _JOB.entry_end)
    live, ids = (at < end) & (start >= 0), tl.load(job + _JOB.ids).to(tl.pointer_type(tl.int32))
    own = tl.load(ids + (at - end + tl.load(job + _JOB.count)), live, 0)
    tl.store(rows + at, tl.load(slots + start + own, live, -1), live)
