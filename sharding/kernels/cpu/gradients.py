"""Group pieces' gradients by row, and sum each group, on CPU."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sharding.kernels.compiler import inline, kernel, variants
from sharding.kernels.cpu.pointers import (
    bag_start,
    bit_length,
    fill_bytes,
    float32_at,
    int32_at,
    int64_at,
    pick,
    stack_bytes,
)
from sharding.kernels.cpu.rows import AHEAD
from sharding.kernels.cpu.simd import multiply, multiply_add, splat, zeros
from sharding.kernels.cpu.spans import lanes_for, load_floats, prefetch_row, span_size, store_floats
from sharding.kernels.cpu.threads import in_parts
from sharding.kernels.jobs import FP32, IntMatrix, Ints, JobRecords, Jobs, Records
from sharding.kernels.memory import Buffers

# The counts of a wider digit would not stay in the first-level cache.
_DIGIT_BITS = 11
_COUNT_BYTES = 4 << _DIGIT_BITS
# Threads share out a piece's rows by a hash below this, which is alike for the 16 rows whose
# row-wise state may share a cache line.
_WINDOW = 2**16
# Sorting an entry takes about as long as summing this many of its values.
_SORTING_VALUES = 32

# The addresses of four arrays: the rows; where each one's entries end; each entry's gradient, with
# `AHEAD` more that may be anything; and each entry's FP32 weight, or 0 if there are none.
Entries = tuple[int, int, int, int]


class Groups(NamedTuple):
    """The sorted, distinct rows of some pieces, each with its entries in the order of the jobs.

    Attributes:
        edges: Where each piece's rows begin, and then where the last one's end.
    """

    entries: Entries
    edges: Ints
    memory: Tensor


def group(jobs: Records, bounds: Ints, part: int, parts: int, buffers: Buffers) -> Groups:
    """Return one part of the rows of the pieces whose jobs have these bounds."""
    stride = 8 * (int(jobs["count"].sum()) + AHEAD + 1)
    memory, edges = buffers.take((8 * stride,), torch.uint8), np.zeros(len(bounds) + 1, np.int64)
    start = memory.data_ptr()
    is_weighted = sort_entries(jobs, bounds, start, stride, edges, part, parts)
    entries = start, start + stride, start + 2 * stride, is_weighted * (start + 3 * stride)
    return Groups(entries, edges, memory)


def sum_by_row(jobs: Jobs, scale: float, buffers: Buffers) -> tuple[Tensor, Tensor]:
    records = jobs.records
    groups, width = group(records, np.array([[0, len(records)]]), 0, 1, buffers), records[0].width
    count, add_up = int(groups.edges[1]), sum_kernel(width := int(width))
    sums = buffers.take((count, width), torch.float32)

    def work(part: int, parts: int) -> None:
        own = count * part // parts, count * (part + 1) // parts
        add_up(groups.entries, *own, float(scale), sums.data_ptr(), width)

    in_parts(work, lambda: int(records["count"].sum()) * width)
    return groups.memory[: 8 * count].view(torch.int64).clone(), sums


def sum_kernel(width: int) -> Any:
    """Return the kernel that sums groups of rows of this width."""
    return _sum_groups(lanes_for(width))


@kernel
def sort_entries(
    jobs: JobRecords,
    bounds: IntMatrix,
    scratch: int,
    stride: int,
    edges: Ints,
    part: int,
    parts: int,
) -> bool:
    """Fill the first four of eight rows of `scratch` as `Entries`; return if any has a weight.

    The pieces are laid end to end, each as long as its work, and a part is one stretch of that.
    """
    rows, ends = int64_at(scratch), int64_at(scratch + stride)
    addresses, factors = int64_at(scratch + 2 * stride), float32_at(scratch + 3 * stride)
    given, given_factors = int64_at(scratch + 4 * stride), float32_at(scratch + 5 * stride)
    work = weighted = 0
    for piece in range(len(bounds)):
        for index in range(bounds[piece, 0], bounds[piece, 1]):
            work += jobs[index].count * (jobs[index].width + _SORTING_VALUES)
            weighted |= jobs[index].weights
    start, stop, counts = (
        work * part // parts,
        work * (part + 1) // parts,
        stack_bytes(_COUNT_BYTES),
    )
    found = filled = 0
    for piece in range(len(bounds)):
        total = length = 0
        for index in range(bounds[piece, 0], bounds[piece, 1]):
            total += jobs[index].count
            length += jobs[index].count * (jobs[index].width + _SORTING_VALUES)
        low, high = _WINDOW * max(start, 0) // length, _WINDOW * min(stop, length) // length
        start, stop, edges[piece + 1] = start - length, stop - length, found
        if low >= high:
            continue
        # A key is a row above the number of its bag, or of a weighted entry. So sorting moves one
        # word.
        keys, spare = int64_at(scratch + 6 * stride), int64_at(scratch + 7 * stride)
        shift, total, tag, all_bits = bit_length(total), 0, 0, 0
        for index in range(bounds[piece, 0], bounds[piece, 1]):
            job = jobs[index]
            ids, first_row, weights = int32_at(job.ids), job.first_row, job.weights
            target, target_stride, places = job.target, job.target_stride, job.places
            offsets, entry = job.offsets * (job.count > job.bags), 0
            for bag in range(job.bags):
                address = given[tag] = target + pick(places, bag) * target_stride
                end = bag_start(offsets, bag + 1)
                while entry < end:
                    row = first_row + ids[entry]
                    keys[total], hashed = (row << shift) | tag, (row >> 4) * 40_503 & _WINDOW - 1
                    if weighted:
                        given_factors[tag] = float32_at(weights)[entry] if weights else 1.0
                        given[tag], tag = address, tag + 1
                    all_bits |= max(row, 0)
                    total += (row >= 0) & (low <= hashed) & (hashed < high)
                    entry += 1
                tag += not weighted

        bits, widest = bit_length(all_bits), max(min(_DIGIT_BITS, bit_length(total)), 4)
        passes = (bits + widest - 1) // widest
        width, cursors = (bits + passes - 1) // passes, int32_at(counts)
        mask = (1 << width) - 1
        for number in range(passes):
            fill_bytes(counts, 4 << width, 0)
            digit_shift, before = shift + number * width, 0
            for position in range(total):
                cursors[(keys[position] >> digit_shift) & mask] += 1
            for digit in range(mask + 1):
                before, cursors[digit] = before + cursors[digit], before
            for position in range(total):
                key = keys[position]
                digit = (key >> digit_shift) & mask
                spare[cursors[digit]], cursors[digit] = key, cursors[digit] + 1
            keys, spare = spare, keys

        previous = -1
        for position in range(total):
            row, tag = keys[position] >> shift, keys[position] & ((1 << shift) - 1)
            addresses[filled] = given[tag]
            if weighted:
                factors[filled] = given_factors[tag]
            found, filled = found + (row != previous), filled + 1
            rows[found - 1], ends[found - 1], previous = row, filled, row
        edges[piece + 1] = found
    return weighted != 0


@inline
def sum_entries(like: Any, entries: Entries, position: int, column: int, size: int) -> Any:
    """Return a span of the sum of one row's gradients."""
    ends, addresses, factors, total = int64_at(entries[1]), int64_at(entries[2]), entries[3], like
    for entry in range(ends[position - 1] if position else 0, ends[position]):
        prefetch_row(like, FP32, addresses[entry + AHEAD], column, size)
        factor = splat(like, float32_at(factors)[entry] if factors else np.float32(1))
        total = multiply_add(load_floats(like, addresses[entry] + 4 * column, size), factor, total)
    return total


@variants
def _sum_groups(lanes: int) -> Callable[..., None]:
    def add_up(entries: Entries, first: int, stop: int, scale: float, out: int, width: int) -> None:
        like = zeros(lanes)
        for position in range(first, stop):
            done = np.int64(0)
            while done < width:
                size = span_size(like, width - done)
                total = multiply(
                    sum_entries(like, entries, position, done, size), splat(like, scale)
                )
                store_floats(out + 4 * (width * position + done), total, size)
                done += size

    return add_up
