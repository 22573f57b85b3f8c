"""Group a piece's gradients by row, and sum each group, on CPU."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sharding.kernels.compiler import inline, kernel, routine
from sharding.kernels.cpu.rows import AHEAD, bag_end, pick
from sharding.kernels.cpu.simd import (
    float32_at,
    int32_at,
    int64_at,
    lane_count,
    load_fp32,
    multiply,
    multiply_add,
    prefetch,
    splat,
    store_fp32,
    zeros,
)
from sharding.kernels.cpu.threads import in_parts
from sharding.kernels.jobs import Jobs
from sharding.kernels.memory import Buffers

# The rows of the scratch matrix. After `group`, ROWS has the sorted distinct rows and ENDS where
# each one's entries end in ADDRESSES (of gradients) and FACTORS (their FP32 weights).
ROWS, ENDS, ADDRESSES, FACTORS, _ENTRY_ADDRESSES, _ENTRY_FACTORS = range(6)
SCRATCH_ROWS = 6
# The counts of a wider digit would not stay in the first-level cache.
_DIGIT_BITS = 11
# Threads share out a piece's rows by a hash below this, which is alike for the 16 rows whose
# row-wise state may share a cache line.
WINDOW = 2**16


def sum_by_row(jobs: Jobs, scale: float, buffers: Buffers) -> tuple[Tensor, Tensor]:
    records = jobs.records
    columns = int(records["count"].sum()) + AHEAD + 1
    scratch = buffers.take((SCRATCH_ROWS, 8 * columns), torch.uint8)
    where = (scratch.data_ptr(), 8 * columns)
    count, weighted = group(records, where, (0, WINDOW))
    sums = buffers.take((count, int(records["width"][0])), torch.float32)
    work = partial(_sum_groups, where, count, weighted, scale, sums.data_ptr(), sums.shape[1])
    in_parts(work, lambda: columns * sums.shape[1])
    return scratch[ROWS].view(torch.int64)[:count].clone(), sums


@inline
def row_of(scratch: Any, row: int) -> int:
    """Return the address of one row of the scratch matrix."""
    return scratch[0] + row * scratch[1]


@kernel
def group(jobs: Any, scratch: Any, window: Any) -> Any:
    """Sort the jobs' entries by row, stably. Return the row count, and whether any is weighted.

    `scratch` is the address and row stride of a matrix with `AHEAD + 1` more columns than entries.
    Only the rows whose hash lies in `window`, a half-open part of `[0, WINDOW)`, are kept.
    """
    total, weighted = 0, False
    for job in jobs:
        total += job.count
        weighted |= job.weights != 0
    # A key is a row above the number of its entry, so that sorting moves one word.
    shift = _bit_length(total)
    keys, addresses = int64_at(row_of(scratch, ROWS)), int64_at(row_of(scratch, _ENTRY_ADDRESSES))
    factors = float32_at(row_of(scratch, _ENTRY_FACTORS))
    low, extent = window[0], np.uint64(window[1] - window[0])
    total, all_bits, keeps_all = 0, 0, extent == WINDOW
    for job in jobs:
        ids, first_row, weights = job.ids, job.first_row, job.weights
        target, target_stride, places = job.target, job.target_stride, job.places
        offsets, entry = job.offsets if job.count > job.bags else 0, 0
        for bag in range(job.bags):
            address, end = target + pick(places, bag) * target_stride, bag_end(offsets, bag)
            while entry < end:
                row = first_row + int32_at(ids)[entry]
                if row < 0:
                    entry += 1
                    continue
                all_bits |= row
                keys[total], addresses[total] = (row << shift) | total, address
                if weighted:
                    factors[total] = float32_at(weights)[entry] if weights else 1
                hashed = (row >> 4) * 40_503 & WINDOW - 1
                total += int(keeps_all or np.uint64(hashed - low) < extent)
                entry += 1

    ordered = _radix_sort(row_of(scratch, ROWS), row_of(scratch, ENDS), total, shift, all_bits)
    rows, ends = int64_at(row_of(scratch, ROWS)), int64_at(row_of(scratch, ENDS))
    count, previous = 0, -1
    for position in range(total):
        key = int64_at(ordered)[position]
        row, entry = key >> shift, key & ((1 << shift) - 1)
        int64_at(row_of(scratch, ADDRESSES))[position] = addresses[entry]
        if weighted:
            float32_at(row_of(scratch, FACTORS))[position] = factors[entry]
        count += row != previous
        # Both writes land at or before `position`, on keys that have been read.
        rows[count - 1], ends[count - 1], previous = row, position + 1, row
    return count, weighted


@inline
def _bit_length(value: int) -> int:
    bits = 0
    while value >> bits:
        bits += 1
    return bits


@routine
def _radix_sort(keys: int, spare: int, total: int, shift: int, all_bits: int) -> int:
    """Sort keys by their bits from `shift` up, and return whichever buffer has the result."""
    bits, widest = _bit_length(all_bits), max(min(_DIGIT_BITS, _bit_length(total)), 4)
    passes = (bits + widest - 1) // widest
    width = (bits + passes - 1) // max(passes, 1)
    counts = np.empty(1 << max(width, 0), dtype=np.int32)
    cursors, mask = int32_at(counts.ctypes.data), len(counts) - 1
    for _ in range(passes):
        counts[:] = 0
        for position in range(total):
            cursors[(int64_at(keys)[position] >> shift) & mask] += 1
        start = 0
        for digit in range(len(counts)):
            start, cursors[digit] = start + cursors[digit], start
        for position in range(total):
            key = int64_at(keys)[position]
            int64_at(spare)[cursors[(key >> shift) & mask]] = key
            cursors[(key >> shift) & mask] += 1
        keys, spare, shift = spare, keys, shift + width
    return keys


@inline
def sum_group(scratch: Any, span: Any, weighted: bool, scale: Any, out: int, width: int) -> None:
    """Write `scale` times the sum of the grouped entries in `span` to the FP32 row at `out`."""
    addresses, factors = row_of(scratch, ADDRESSES), row_of(scratch, FACTORS) if weighted else 0
    done = 0
    while done + 256 <= 4 * width:
        done = _sum_columns(zeros(64), addresses, factors, span, scale, out, done)
    if done + 128 <= 4 * width:
        done = _sum_columns(zeros(32), addresses, factors, span, scale, out, done)
    if done + 64 <= 4 * width:
        done = _sum_columns(zeros(16), addresses, factors, span, scale, out, done)
    if done + 32 <= 4 * width:
        done = _sum_columns(zeros(8), addresses, factors, span, scale, out, done)
    if done + 16 <= 4 * width:
        done = _sum_columns(zeros(4), addresses, factors, span, scale, out, done)
    while done < 4 * width:
        done = _sum_columns(zeros(1), addresses, factors, span, scale, out, done)


@inline
def _sum_columns(
    like: Any, addresses: int, factors: int, span: Any, scale: Any, out: int, done: int
) -> int:
    total = like
    for entry in range(span[0], span[1]):
        for line in range(0, 4 * lane_count(like), 64):
            prefetch(int64_at(addresses)[entry + AHEAD] + done + line)
        factor = splat(like, float32_at(factors)[entry] if factors else np.float32(1))
        total = multiply_add(load_fp32(like, int64_at(addresses)[entry] + done), factor, total)
    store_fp32(out + done, multiply(total, splat(like, scale)))
    return done + 4 * lane_count(like)


@kernel
def _sum_groups(
    scratch: Any,
    count: int,
    weighted: bool,
    scale: float,
    out: int,
    width: int,
    part: int,
    parts: int,
) -> None:
    first = count * part // parts
    start = int64_at(row_of(scratch, ENDS))[first - 1] if first else 0
    for index in range(first, count * (part + 1) // parts):
        end = int64_at(row_of(scratch, ENDS))[index]
        sum_group(
            scratch, (start, end), weighted, np.float32(scale), out + 4 * width * index, width
        )
        start = end
