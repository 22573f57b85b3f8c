"""Dynamic tables on CPU: number a batch's ids, and find or admit them in their buckets."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from planner.spec.buckets import BUCKET_ROWS
from sharding.kernels.compiler import inline, kernel, routine
from sharding.kernels.cpu.hashing import draw, uniform
from sharding.kernels.cpu.pointers import (
    copy_bytes,
    float32_at,
    int32_at,
    int64_at,
    match_bytes,
    prefetch,
    prefetch_bytes,
    trailing_zeros,
    uint8_at,
)
from sharding.kernels.cpu.rows import AHEAD
from sharding.kernels.cpu.threads import in_parts
from sharding.kernels.dynamic import (
    ADMISSION_BITS,
    ADMITTED,
    BAND_NUMBERS,
    BUCKET_KEY,
    BUCKETS,
    EVICTED,
    EXPIRED,
    MAX_COUNT,
    REFUSED,
    Buckets,
    NewRows,
    Numbered,
    Resolved,
    describe_buckets,
)
from sharding.kernels.hashing import GAMMA
from sharding.kernels.jobs import Ints, Records
from sharding.kernels.memory import Buffers
from sharding.kernels.reference import dynamic as reference
from sharding.kernels.routing import Batch

# Ids are found in blocks, so that the loads of one pass have arrived when the next begins.
_BLOCK = 64
# An id takes about as long as moving this many values.
_ID_VALUES = 16


def number(tables: Records, first_rows: Ints, batch: Batch, buffers: Buffers) -> Numbered:
    count, values = len(batch.values), buffers.take(batch.values.shape, torch.int64)
    if tables["lookups"].sum() < len(batch.keys):
        values.copy_(batch.values)
    distinct = buffers.take((count + len(tables), 2), torch.int64)
    spans = np.empty((len(first_rows), 2), np.int64)
    source = batch.values.data_ptr(), batch.keys, batch.key_bounds
    work = partial(
        _number, tables, first_rows, source, values.data_ptr(), distinct.data_ptr(), spans
    )
    in_parts(work, lambda: _ID_VALUES * count)
    return Numbered(values, distinct, spans)


def collect(distinct: Tensor, spans: Ints, out: Tensor) -> None:
    _collect(distinct.data_ptr(), spans, out.data_ptr())


def resolve(tables: Sequence[Buckets], distinct: Tensor, spans: Ints, buffers: Buffers) -> Resolved:
    count, records = len(distinct), np.array(describe_buckets(tables), BUCKETS)
    slots, admitted = buffers.take((count,), torch.int32), buffers.take((2, count), torch.int64)
    counts, starts = np.zeros((len(tables), 4), np.int64), np.zeros(len(tables), np.int64)
    arrays = distinct.data_ptr(), slots.data_ptr(), admitted.data_ptr(), 8 * count
    in_parts(partial(_resolve, records, spans, arrays, counts, starts), lambda: _ID_VALUES * count)
    return Resolved(slots, counts, admitted, starts)


def start_rows(new: NewRows) -> None:
    admitted, weight, seed, columns, dim, (low, high), state = new
    if any(t.dtype is not torch.float32 or not t.is_contiguous() for t, _ in ((weight, 0), *state)):
        reference.start_rows(new)
        return
    slots, count = admitted.data_ptr(), admitted.shape[1]
    where = slots, slots + 8 * admitted.stride(0), count, weight.data_ptr(), columns.data_ptr()
    _start_rows(where, len(columns), seed, dim, low, high - low)
    for tensor, start in state:
        _fill_rows(slots, count, tensor.data_ptr(), tensor.numel() // len(tensor), float(start))


@kernel
def _start_rows(where: Any, width: int, seed: int, dim: int, low: float, extent: float) -> None:
    slots, numbers, count, weight, columns = where
    for index in range(count):
        prefetch_bytes(weight + 4 * width * int64_at(slots)[min(index + 4, count - 1)], 4 * width)
        row = float32_at(weight + 4 * width * int64_at(slots)[index])
        first = int64_at(numbers)[index] * dim
        for column in range(width):
            share = uniform(seed, first + int64_at(columns)[column])
            row[column] = share * np.float32(extent) + np.float32(low)


@kernel
def _fill_rows(slots: int, count: int, values: int, width: int, start: float) -> None:
    for index in range(count):
        row = float32_at(values + 4 * width * int64_at(slots)[index])
        for column in range(width):
            row[column] = start


@inline
def _home_row(hashed: Any, capacity: int) -> Any:
    share = np.int64(hashed >> np.uint64(24))
    return (share * (capacity >> 16) + (share * (capacity & 0xFFFF) >> 16)) >> 24


@inline
def _bucket(table: Any, hashed: Any) -> Any:
    """Return the first slot of a hash's bucket, and the bucket's size."""
    last = max(table.capacity // BUCKET_ROWS - 1, 0) * BUCKET_ROWS
    start = min(_home_row(hashed, table.capacity) & -BUCKET_ROWS, last)
    return start - table.first_row, table.capacity - last if start == last else BUCKET_ROWS


@inline
def _digest(hashed: Any) -> Any:
    return max(np.int64(hashed & np.uint64(0xFF)), 1)


@inline
def _index_bits(entries: int) -> int:
    """Return the bits of a scratch hash table's index."""
    bits = 4
    while 1 << bits < 4 * entries:
        bits += 1
    return bits


@inline
def _first_probe(value: int, bits: int) -> Any:
    return np.int64(np.uint64(value ^ value >> 32) * np.uint64(GAMMA) >> np.uint64(64 - bits))


@inline
def _enter(seen: Any, bits: int, distinct: Any, found: int, value: int, times: int) -> int:
    """Count an id in a list of `found` (id, count) pairs. Return its place: `found`, if new."""
    probe = _first_probe(value, bits)
    distinct[2 * found], distinct[2 * found + 1] = value, 0
    while True:
        place = seen[np.uint64(probe)]
        # An empty entry stands for the next place, which makes a new id look like a repeat.
        place += (found + 1) & (place >> 31)
        if distinct[2 * place] == value:
            break
        probe = probe + 1 & (1 << bits) - 1
    seen[np.uint64(probe)] = place
    distinct[2 * place + 1] += times
    return place


@kernel
def _number(
    tables: Any,
    first_rows: Any,
    source: Any,
    out: int,
    distinct: int,
    spans: Any,
    part: int,
    parts: int,
) -> None:
    values, keys, key_bounds = source
    start = 0
    for index in range(len(tables)):
        table, total = tables[index], 0
        own_keys = keys[table.first_lookup : table.first_lookup + table.lookups]
        for key in own_keys:
            total += key_bounds[key + 1] - key_bounds[key]
        if index % parts == part:
            bits, found, listed = _index_bits(total), 0, distinct + 16 * start
            seen = np.full(1 << bits, -1, np.int32)
            for key in own_keys:
                last = key_bounds[key + 1] - 1
                for entry in range(key_bounds[key], last + 1):
                    value, ahead = (
                        int64_at(values)[entry],
                        int64_at(values)[min(entry + AHEAD, last)],
                    )
                    prefetch(seen.ctypes.data + 4 * _first_probe(ahead, bits))
                    place = _enter(seen, bits, int64_at(listed), found, value, 1)
                    int64_at(out)[entry] = place
                    found += place == found
            spans[table.first_band, 0], spans[table.first_band, 1] = start, found
            if table.bands > 1:
                numbers = _sort_into_bands(table, first_rows, listed, found, spans)
                for key in own_keys:
                    for entry in range(key_bounds[key], key_bounds[key + 1]):
                        int64_at(out)[entry] = numbers[np.uint64(int64_at(out)[entry])]
        start += total + 1


@routine
def _sort_into_bands(table: Any, first_rows: Any, listed: int, found: int, spans: Any) -> Any:
    """Put a table's distinct ids in order of band, and return the number of each, as they were."""
    first, pairs, capacity = table.first_band, int64_at(listed), table.capacity
    edges, bands = int64_at(first_rows.ctypes.data + 8 * first), table.bands
    work = np.empty((4, found), np.int64)
    sizes = np.zeros(bands, np.int64)
    for place in range(found):
        row, band, left = _home_row(draw(BUCKET_KEY, pairs[2 * place]), capacity), 0, bands
        while left > 1:
            half = left >> 1
            band += half & ((edges[band + half] - row - 1) >> 63)
            left -= half
        work[0, place], work[1, place] = sizes[band], band
        work[2, place], work[3, place] = pairs[2 * place], pairs[2 * place + 1]
        sizes[band] += 1
    start, before = spans[first, 0], 0
    for band in range(bands):
        spans[first + band, 0], spans[first + band, 1] = start + before, sizes[band]
        sizes[band], before = before, before + sizes[band]
    for place in range(found):
        target = 2 * (sizes[work[1, place]] + work[0, place])
        pairs[target], pairs[target + 1] = work[2, place], work[3, place]
        work[0, place] += work[1, place] * BAND_NUMBERS
    return work[0]


@kernel
def _collect(distinct: int, spans: Any, out: int) -> None:
    for index in range(len(spans)):
        copy_bytes(out, distinct + 16 * spans[index, 0], 16 * spans[index, 1])
        out += 16 * spans[index, 1]


@kernel
def _resolve(
    tables: Any, spans: Any, arrays: Any, counts: Any, starts: Any, part: int, parts: int
) -> None:
    first = before = 0
    for index in range(len(tables)):
        stop, total = first, 0
        while stop < len(spans) and spans[stop, 0] == index:
            stop, total = stop + 1, total + spans[stop, 2]
        if index % parts == part:
            table, missed, misses = tables[index], np.empty(total + 1, np.int64), 0
            for span in range(first, stop):
                start, end = spans[span, 1], spans[span, 1] + spans[span, 2]
                misses = _find_all(table, arrays, start, end, missed, misses, counts[index])
            if misses and table.now:
                _admit_all(table, arrays, missed[:misses], before, counts[index])
            starts[index] = before
        first, before = stop, before + total


@inline
def _matches(table: Any, start: int, size: int, done: int, digest: int) -> Any:
    """Return a bit for each of a bucket's next 64 slots that has a digest."""
    bits = match_bytes(table.digests + start + done, digest)
    return (
        bits
        if size - done >= 64
        else bits & (np.uint64(1) << np.uint64(size - done)) - np.uint64(1)
    )


@inline
def _find(table: Any, start: int, size: int, digest: int, value: int) -> int:
    for done in range(0, size, 64):
        bits = _matches(table, start, size, done, digest)
        while bits:
            slot = start + done + trailing_zeros(bits)
            if int64_at(table.ids)[slot] == value:
                return slot
            bits &= bits - np.uint64(1)
    return -1


@routine
def _find_all(
    table: Any, arrays: Any, start: int, stop: int, missed: Any, misses: int, counts: Any
) -> int:
    """Write the slots of a span's ids, and stamp them. Add the others to `missed`."""
    pairs, slots = int64_at(arrays[0]), int32_at(arrays[1])
    ids, stamps, oldest, now = int64_at(table.ids), int64_at(table.stamps), table.oldest, table.now
    work = np.empty((4, _BLOCK), np.int64)
    for first in range(start, stop, _BLOCK):
        count = min(_BLOCK, stop - first)
        for at in range(count):
            hashed = draw(BUCKET_KEY, pairs[2 * (first + at)])
            bucket, size = _bucket(table, hashed)
            work[0, at], work[1, at], work[2, at] = bucket, size, _digest(hashed)
            prefetch(table.digests + bucket)
        for at in range(count):
            # Buckets fill from their start, so the second line of digests is often not needed.
            is_later = (match_bytes(table.digests + work[0, at], work[2, at]) == 0) & (
                work[1, at] > 64
            )
            work[3, at] = work[0, at] + 64 * is_later
            prefetch(table.digests + work[3, at])
        for at in range(count):
            # The first match, or else some slot of the bucket. It is right for most ids.
            offset = trailing_zeros(match_bytes(table.digests + work[3, at], work[2, at]))
            slot = min(work[3, at] + offset, work[0, at] + work[1, at] - 1)
            work[3, at] = slot
            prefetch(table.ids + 8 * slot)
            prefetch(table.stamps + 8 * slot)
        for at in range(count):
            value, slot = pairs[2 * (first + at)], work[3, at]
            if ids[slot] != value or not stamps[slot]:
                slot = _find(table, work[0, at], work[1, at], work[2, at], value)
            if slot >= 0 and stamps[slot] < oldest:
                if now:
                    stamps[slot] = uint8_at(table.digests)[slot] = 0
                    counts[EXPIRED] += 1
                slot = -1
            if slot < 0:
                missed[misses], misses = first + at, misses + 1
            elif now:
                times = (stamps[slot] & MAX_COUNT) + pairs[2 * (first + at) + 1]
                stamps[slot] = now | min(times, MAX_COUNT)
            slots[first + at] = slot
    return misses


@routine
def _admit_all(table: Any, arrays: Any, missed: Any, before: int, counts: Any) -> None:
    """Give slots to the missed ids that are admitted, bucket by bucket."""
    pairs, bits, found = int64_at(arrays[0]), _index_bits(len(missed)), 0
    seen, merged = np.full(1 << bits, -1, np.int32), np.empty(2 * len(missed) + 2, np.int64)
    places = np.full(len(missed), -1, np.int64)
    for miss in range(len(missed)):
        value, times = pairs[2 * missed[miss]], pairs[2 * missed[miss] + 1]
        if (
            np.int64(draw(table.admission_key, value) >> np.uint64(64 - ADMISSION_BITS))
            < table.threshold
        ):
            places[miss] = _enter(seen, bits, merged, found, value, times)
            found += places[miss] == found

    # The same scratch table now chains the new ids of each bucket, from its latest to its first.
    seen[:] = -1
    work = np.empty((5, found), np.int64)
    buckets, sizes, earlier, heads, slots = work[0], work[1], work[2], work[3], work[4]
    chains = 0
    for place in range(found):
        buckets[place], sizes[place] = _bucket(table, draw(BUCKET_KEY, merged[2 * place]))
        probe = _first_probe(buckets[place], bits)
        while seen[probe] >= 0 and buckets[seen[probe]] != buckets[place]:
            probe = probe + 1 & (1 << bits) - 1
        earlier[place], seen[probe], slots[place] = seen[probe], place, -1
        heads[chains] = probe
        chains += earlier[place] < 0

    best = np.empty(2 * BUCKET_ROWS, np.int64)
    new_slots, numbers = (
        int64_at(arrays[2] + 8 * before),
        int64_at(arrays[2] + arrays[3] + 8 * before),
    )
    for chain in range(chains):
        _prefetch_bucket(table, buckets[seen[heads[min(chain + 2, chains - 1)]]])
        head = seen[heads[chain]]
        bucket, size = buckets[head], sizes[head]
        for rank in range(_first_in_line(merged, earlier, head, best, size)):
            slot, value = _victim(table, bucket, size), merged[2 * best[rank]]
            if slot < 0:
                break
            stamp = int64_at(table.stamps)[slot]
            if stamp:
                counts[EXPIRED if stamp < table.oldest else EVICTED] += 1
            int64_at(table.ids)[slot], slots[best[rank]] = value, slot
            int64_at(table.stamps)[slot] = table.now | min(merged[2 * best[rank] + 1], MAX_COUNT)
            uint8_at(table.digests)[slot] = _digest(draw(BUCKET_KEY, value))
            new_slots[counts[ADMITTED]] = slot
            numbers[counts[ADMITTED]] = np.int64(draw(table.seed, value))
            counts[ADMITTED] += 1
    counts[REFUSED] = found - counts[ADMITTED]
    for miss in range(len(missed)):
        if places[miss] >= 0:
            int32_at(arrays[1])[missed[miss]] = slots[places[miss]]


@inline
def _prefetch_bucket(table: Any, start: int) -> None:
    """Start loading what `_victim` will read, or write."""
    empty = match_bytes(table.digests + start, 0)
    first = start + (trailing_zeros(empty) if empty else 0)
    prefetch(table.ids + 8 * first)
    for line in range(0, 64 if empty else 8 * BUCKET_ROWS, 64):
        prefetch(table.stamps + 8 * first + line)


@routine
def _first_in_line(merged: Any, earlier: Any, place: int, best: Any, most: int) -> int:
    """List up to `most` ids of a chain, by count descending and then by id. Return how many."""
    listed = 0
    while place >= 0:
        value, times, rank = merged[2 * place], merged[2 * place + 1], listed
        while rank:
            other, other_times = merged[2 * best[rank - 1]], merged[2 * best[rank - 1] + 1]
            if other_times > times or (other_times == times and other < value):
                break
            best[rank], rank = best[rank - 1], rank - 1
        best[rank], listed, place = place, min(listed + 1, most), earlier[place]
    return listed


@routine
def _victim(table: Any, start: int, size: int) -> int:
    """Return a bucket's slot that is least in (stamp, id), or -1 if all were seen in this step."""
    for done in range(0, size, 64):
        empty = _matches(table, start, size, done, np.int64(0))
        if empty:
            return start + done + trailing_zeros(empty)
    ids, stamps = int64_at(table.ids + 8 * start), int64_at(table.stamps + 8 * start)
    least, victim = table.now, -1
    for slot in range(size):
        least = min(least, stamps[slot])
    for slot in range(size if least < table.now else 0):
        if stamps[slot] == least and (victim < 0 or ids[slot] < ids[victim]):
            victim = slot
    return start + victim if victim >= 0 else -1
