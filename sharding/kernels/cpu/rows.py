"""Jobs on CPU: pool rows into their targets, and scatter gradients back."""

from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from sharding.kernels.compiler import inline, kernel, routine
from sharding.kernels.cpu.simd import (
    add,
    clear_bytes,
    copy_bytes,
    end_streaming,
    first_lane,
    float32_at,
    int32_at,
    lane_count,
    load_bf16,
    load_fp16,
    load_fp32,
    load_uint2,
    load_uint4,
    load_uint8,
    multiply,
    multiply_add,
    prefetch,
    splat,
    store_fp32,
    stream_fp32,
    zeros,
)
from sharding.kernels.cpu.threads import in_parts
from sharding.kernels.jobs import BF16, BITS, BYTES, FP16, FP32, INT4, INT8, Ints, Jobs, Records

# How many rows ahead to start loading. Enough to cover a read from memory.
AHEAD = 12
# Bags are taken in runs, so that a row wider than the registers is finished while still in cache.
_RUN_IDS = 128
# Results this large would not stay in the cache, and writing past it saves reading each line first.
_STREAMED_BYTES = 8 * 2**20


def gather(jobs: Jobs) -> None:
    in_parts(partial(_gather, jobs.records), partial(values_moved, jobs.records))


def scatter_add(jobs: Jobs) -> None:
    in_parts(partial(_scatter_add, jobs.records), partial(values_moved, jobs.records))


def values_moved(jobs: Records) -> int:
    """Return about how many numbers some jobs read."""
    return int(jobs["count"] @ (jobs["width"] >> 2 * (jobs["encoding"] == BYTES)))


@inline
def pick(indices: int, position: int) -> int:
    """Return `indices[position]`, where no indices stand for 0, 1, 2 and so on."""
    return int32_at(indices)[position] if indices else position


@inline
def bag_end(offsets: int, bag: int) -> int:
    """Return the entry after a bag's last, where no offsets stand for one entry a bag."""
    return int32_at(offsets)[bag + 1] - int32_at(offsets)[0] if offsets else bag + 1


@inline
def prefetch_bytes(address: int, count: int) -> None:
    """Start loading every cache line of a row."""
    line = address & -64
    while line < address + count:
        prefetch(line)
        line += 64


@inline
def load_row(like: Any, encoding: int, row: int, stride: int, column: int) -> Any:
    """Return the FP32 values of a stored row from `column` on, as many as `like` has lanes."""
    if encoding == FP32:
        return load_fp32(like, row + 4 * column)
    if encoding == FP16:
        return load_fp16(like, row + 2 * column)
    if encoding == BF16:
        return load_bf16(like, row + 2 * column)
    scale = splat(like, first_lane(load_fp16(zeros(1), row + stride - 4)))
    bias = splat(like, first_lane(load_fp16(zeros(1), row + stride - 2)))
    # A code times an FP16 scale is exact in FP32, so fusing the sum changes no bit.
    if encoding == INT8:
        return multiply_add(load_uint8(like, row + column), scale, bias)
    if encoding == INT4:
        return multiply_add(load_uint4(like, row, column), scale, bias)
    return multiply_add(load_uint2(like, row, column), scale, bias)


@kernel
def _gather(jobs: Any, part: int, parts: int) -> None:
    written = added_rows = 0
    for job in jobs:
        written += 4 * job.bags * job.width * (job.encoding != BYTES)
        if job.add and job.bags:
            added_rows = max(added_rows, pick(job.places, job.bags - 1) + 1)
    for job in jobs:
        start, stop = job.bags * part // parts, job.bags * (part + 1) // parts
        if job.add and parts > 1:
            # Several jobs may add to one row, and must all do so in the same part.
            start = _first_bag_from(job, added_rows * part // parts)
            stop = _first_bag_from(job, added_rows * (part + 1) // parts)
        if job.encoding == BYTES:
            _copy(job, start, stop)
            continue
        if written >= _STREAMED_BYTES and _can_stream(job):
            _stream(job, start, stop)
            continue
        run = max(_RUN_IDS * job.bags // max(job.count, 1), 1)
        for first in range(start, stop, run):
            bags, done = (first, min(first + run, stop)), 0
            while done < job.width and (job.column + done) * BITS[job.encoding] % 8:
                done = _pool(zeros(1), job, bags, done)
            while done + 64 <= job.width:
                done = _pool(zeros(64), job, bags, done)
            # Each pass costs a bag's ids again, so rows of 8 and 32 columns get one of their own.
            if done + 32 <= job.width:
                done = _pool(zeros(32), job, bags, done)
            if done + 16 <= job.width:
                done = _pool(zeros(16), job, bags, done)
            if done + 8 <= job.width:
                done = _pool(zeros(8), job, bags, done)
            if done + 4 <= job.width:
                done = _pool(zeros(4), job, bags, done)
            while done < job.width:
                done = _pool(zeros(1), job, bags, done)


@routine
def _first_bag_from(job: Any, row: int) -> int:
    """Return the first of a job's bags whose target row is not before `row`."""
    low, high = 0, job.bags
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if pick(job.places, middle) < row else (low, middle)
    return low


@inline
def _can_stream(job: Any) -> bool:
    """Whether a job only decodes rows, from whole bytes into whole cache lines."""
    is_aligned = not (job.target | job.target_stride | 4 * job.width | 16 * job.column) % 64
    return is_aligned and job.count == job.bags and not job.weights and not job.add


@routine
def _stream(job: Any, start: int, stop: int) -> None:
    stride, encoding, column, width = job.source_stride, job.encoding, job.column, job.width
    source, ids, last = job.source + job.first_row * stride, job.ids, job.bags - 1
    target, target_stride, places = job.target, job.target_stride, job.places
    first_byte, read_bytes = BITS[encoding] * column // 8, BITS[encoding] * width // 8
    read_bytes += 4 * (encoding >= INT8)
    for bag in range(start, stop):
        prefetch_bytes(source + pick(ids, min(bag + AHEAD, last)) * stride + first_byte, read_bytes)
        row, out, done = (
            source + pick(ids, bag) * stride,
            target + pick(places, bag) * target_stride,
            0,
        )
        if row < source:
            clear_bytes(out, 4 * width)
            continue
        while done + 64 <= width:
            stream_fp32(out + 4 * done, load_row(zeros(64), encoding, row, stride, column + done))
            done += 64
        while done < width:
            stream_fp32(out + 4 * done, load_row(zeros(16), encoding, row, stride, column + done))
            done += 16
    end_streaming()


@routine
def _copy(job: Any, start: int, stop: int) -> None:
    stride, width, ids, last = job.source_stride, job.width, job.ids, job.bags - 1
    source, target, target_stride = (
        job.source + job.first_row * stride,
        job.target,
        job.target_stride,
    )
    for bag in range(start, stop):
        if ids:
            prefetch_bytes(source + int32_at(ids)[min(bag + AHEAD, last)] * stride, width)
        if pick(ids, bag) < 0:
            clear_bytes(target + bag * target_stride, width)
        else:
            copy_bytes(target + bag * target_stride, source + pick(ids, bag) * stride, width)


@routine
def _pool(like: Any, job: Any, bags: Any, done: int) -> int:
    """Pool the next columns of a run of bags, and return how many columns are now done."""
    stride, encoding, column = job.source_stride, job.encoding, job.column + done
    source, ids, weights, last = (
        job.source + job.first_row * stride,
        job.ids,
        job.weights,
        job.count - 1,
    )
    target, target_stride, places, adds = (
        job.target + 4 * done,
        job.target_stride,
        job.places,
        job.add,
    )
    offsets, last_bag, lanes = (
        job.offsets if job.count > job.bags else 0,
        job.bags - 1,
        lane_count(like),
    )
    first_byte, read_bytes = BITS[encoding] * column // 8, BITS[encoding] * lanes // 8 + 4
    entry = bag_end(offsets, bags[0] - 1)
    for bag in range(bags[0], bags[1]):
        if lanes >= 16:
            ahead = target + pick(places, min(bag + AHEAD, last_bag)) * target_stride
            for line in range(0, 4 * lanes, 64):
                prefetch(ahead + line)
        # Negative zero is the one start that leaves a lone row's bits as they are.
        total, end = splat(like, np.float32(-0.0)), bag_end(offsets, bag)
        while entry < end:
            ahead = source + pick(ids, min(entry + AHEAD, last)) * stride
            if encoding == FP32:
                for line in range(0, 4 * lanes, 64):
                    prefetch(ahead + 4 * column + line)
            else:
                prefetch_bytes(ahead + first_byte, read_bytes)
            row = pick(ids, entry)
            values = (
                like if row < 0 else load_row(like, encoding, source + row * stride, stride, column)
            )
            if weights:
                values = multiply(values, splat(like, float32_at(weights)[entry]))
            total = add(total, values)
            entry += 1
        out = target + pick(places, bag) * target_stride
        store_fp32(out, add(total, load_fp32(like, out)) if adds else total)
    return done + lanes


@kernel
def _scatter_add(jobs: Any, part: int, parts: int) -> None:
    total, before, owner, previous = 1, 0, 0, 0
    for job in jobs:
        total += job.count
    for job in jobs:
        # Jobs that add to the same rows have one source and are neighbours, so one part has all.
        if job.source != previous:
            owner, previous = before * parts // total, job.source
        before += job.count
        if owner != part:
            continue
        stride, width, ids, weights = job.source_stride, job.width, job.ids, job.weights
        source, last = job.source + 4 * job.column, job.count - 1
        target, target_stride, places = job.target, job.target_stride, job.places
        offsets, last_bag = job.offsets if job.count > job.bags else 0, job.bags - 1
        entry = 0
        for bag in range(job.bags):
            prefetch_bytes(
                target + pick(places, min(bag + AHEAD, last_bag)) * target_stride, 4 * width
            )
            gradient, end = target + pick(places, bag) * target_stride, bag_end(offsets, bag)
            while entry < end:
                prefetch_bytes(source + pick(ids, min(entry + AHEAD, last)) * stride, 4 * width)
                weight = float32_at(weights)[entry] if weights else np.float32(1)
                add_scaled(source + pick(ids, entry) * stride, gradient, weight, width)
                entry += 1


@inline
def add_scaled(target: int, source: int, factor: Any, width: int) -> None:
    """Add `factor` times one FP32 row to another."""
    done = 0
    while done + 64 <= 4 * width:
        done = _add_scaled(zeros(16), target, source, factor, done)
    while done + 16 <= 4 * width:
        done = _add_scaled(zeros(4), target, source, factor, done)
    while done < 4 * width:
        done = _add_scaled(zeros(1), target, source, factor, done)


@inline
def _add_scaled(like: Any, target: int, source: int, factor: Any, done: int) -> int:
    values, base = load_fp32(like, source + done), load_fp32(like, target + done)
    store_fp32(target + done, multiply_add(values, splat(like, factor), base))
    return done + 4 * lane_count(like)


def point_at_slots(jobs: Jobs, starts: Ints, slots: Tensor, out: Tensor) -> None:
    _point_at_slots(jobs.records, starts, slots.data_ptr(), out.data_ptr())


@kernel
def _point_at_slots(jobs: Any, starts: Any, slots: int, out: int) -> None:
    for index in range(len(jobs)):
        if starts[index] >= 0:
            job, own = jobs[index], int32_at(slots + 4 * starts[index])
            numbers, rows = int32_at(job.ids), int32_at(out)
            for entry in range(job.count):
                rows[entry] = own[numbers[entry]]
            job.ids, out = out, out + 4 * job.count
