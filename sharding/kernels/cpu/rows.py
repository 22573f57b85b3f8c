"""Jobs on CPU: pool rows into their targets, and scatter gradients back."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from torch import Tensor

from sharding.kernels.compiler import kernel, routine, variants
from sharding.kernels.cpu.pointers import (
    bag_start,
    copy_bytes,
    fill_bytes,
    float32_at,
    int32_at,
    pick,
    prefetch_bytes,
)
from sharding.kernels.cpu.simd import add, end_streaming, multiply, multiply_add, splat, zeros
from sharding.kernels.cpu.spans import (
    lanes_for,
    load_floats,
    load_row,
    prefetch_row,
    span_size,
    store_floats,
    stream_floats,
    takes_width,
)
from sharding.kernels.cpu.threads import in_parts
from sharding.kernels.jobs import BITS, BYTES, FP32, Ints, JobRecords, Jobs, Records

# How far ahead to start loading, to cover a read from memory: in bytes, within so many rows.
_BYTES_AHEAD, AHEAD, _MOST_AHEAD = 8192, 16, 48
# Bags are taken in runs, so that a row wider than the registers is finished while still in cache.
_RUN_IDS = 128
# Results this large would not stay in the cache, and writing past it saves reading each line first.
_STREAMED_BYTES = 8 * 2**20


def gather(jobs: Jobs) -> None:
    records = jobs.records
    shapes = set(zip(records["encoding"].tolist(), records["width"].tolist(), strict=True))
    _run({gather_kernel(*shape) for shape in shapes if shape[1]}, records)


def scatter_add(jobs: Jobs) -> None:
    widths = set(jobs.records["width"].tolist())
    _run({scatter_kernel(width) for width in widths if width}, jobs.records)


def _run(kernels: set[Any], records: Records) -> None:
    """Let each kernel take its own jobs. Those that add to the same columns have one kernel."""

    def work(part: int, parts: int) -> None:
        for each in kernels:
            each(records, part, parts)

    in_parts(work, lambda: values_moved(records))


def gather_kernel(encoding: int, width: int) -> Any:
    """Return the kernel that takes the jobs of this encoding and width."""
    return _copy if encoding == BYTES else _pool(encoding, lanes_for(width))


@cache
def scatter_kernel(width: int) -> Any:
    """Return the kernel that takes the adjoints of jobs of this width."""
    return _scatter_add(lanes_for(width))


def _rows_ahead(encoding: int, lanes: int) -> int:
    return min(max(_BYTES_AHEAD * 8 // (BITS[encoding] * lanes), AHEAD), _MOST_AHEAD)


def values_moved(jobs: Records) -> int:
    """Return about how many numbers some jobs read."""
    return int(jobs["count"] @ (jobs["width"] >> 2 * (jobs["encoding"] == BYTES)))


@kernel
def _copy(jobs: JobRecords, part: int, parts: int) -> None:
    for job in jobs:
        if job.encoding != BYTES:
            continue
        stride, width, ids, last = job.source_stride, job.width, job.ids, job.bags - 1
        source = job.source + job.first_row * stride
        target, target_stride = job.target, job.target_stride
        distance = min(max(_BYTES_AHEAD // width, AHEAD), _MOST_AHEAD)
        for bag in range(job.bags * part // parts, job.bags * (part + 1) // parts):
            if ids:
                prefetch_bytes(source + int32_at(ids)[min(bag + distance, last)] * stride, width)
            row = pick(ids, bag)
            if row < 0:
                fill_bytes(target + bag * target_stride, width, 0)
            else:
                copy_bytes(target + bag * target_stride, source + row * stride, width)


@variants
def _pool(encoding: int, lanes: int) -> Callable[..., None]:
    distance = _rows_ahead(encoding, lanes)

    def pool(jobs: JobRecords, part: int, parts: int) -> None:
        like, written, added_rows = zeros(lanes), 0, 0
        for job in jobs:
            written += 4 * job.bags * job.width * (job.encoding != BYTES)
            added_rows = max(added_rows, job.target_rows)
            if job.add * job.bags:
                added_rows = max(added_rows, pick(job.places, job.bags - 1) + 1)
        for job in jobs:
            if job.encoding != encoding or not takes_width(like, job.width):
                continue
            stride, ids, weights, width = job.source_stride, job.ids, job.weights, job.width
            source, last, last_bag = (
                job.source + job.first_row * stride,
                job.count - 1,
                job.bags - 1,
            )
            target, target_stride, places, adds = job.target, job.target_stride, job.places, job.add
            offsets = job.offsets * (job.count > job.bags)
            first, stop = job.bags * part // parts, job.bags * (part + 1) // parts
            low, high = added_rows * part // parts, added_rows * (part + 1) // parts
            is_shared = adds | job.target_rows
            if is_shared * (parts - 1):
                # Several jobs may add to one row, and must all do so in the same part.
                first = _first_bag_from(places, job.bags, low)
                stop = _first_bag_from(places, job.bags, high)
            if job.target_rows > job.bags:
                _zero_gaps(job, first, low, high)
            is_aligned = (target | target_stride | 4 * width) % 64 == 0
            streams = is_aligned & (written >= _STREAMED_BYTES) & (is_shared | offsets == 0)
            run, done = _RUN_IDS * job.bags // (job.count + 1) + 1, 0
            while first < stop:
                size, column = span_size(like, width - done), job.column + done
                entry = bag_start(offsets, first)
                for bag in range(first, min(first + run, stop)):
                    if not streams:
                        ahead = target + pick(places, min(bag + distance, last_bag)) * target_stride
                        prefetch_row(like, FP32, ahead, done, size)
                    # Negative zero is the one start that leaves a lone row's bits as they are.
                    total, end = splat(like, -0.0), bag_start(offsets, bag + 1)
                    while entry < end:
                        ahead = source + pick(ids, min(entry + distance, last)) * stride
                        prefetch_row(like, encoding, ahead, column, size)
                        values, row = like, source + pick(ids, entry) * stride
                        if row >= source:
                            values = load_row(like, encoding, row, stride, column, size)
                        if weights:
                            values = multiply(values, splat(like, float32_at(weights)[entry]))
                        total = add(total, values)
                        entry += 1
                    out = target + pick(places, bag) * target_stride + 4 * done
                    if adds:
                        total = add(total, load_floats(like, out, size))
                    if streams:
                        stream_floats(out, total, size)
                    else:
                        store_floats(out, total, size)
                done = (done + size) % width
                first += run * (done == 0)
        end_streaming()

    return pool


@routine
def _zero_gaps(job: Any, bag: int, low: int, high: int) -> None:
    """Zero a job's target rows from `low` to `high` that have no bag. `bag` is the first there."""
    for row in range(low, high):
        if bag < job.bags and pick(job.places, bag) == row:
            bag += 1
        else:
            fill_bytes(job.target + row * job.target_stride, 4 * job.width, 0)


@routine
def _first_bag_from(places: int, bags: int, row: int) -> int:
    """Return the first of a job's bags whose target row is not before `row`."""
    low, high = 0, bags
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if pick(places, middle) < row else (low, middle)
    return low


@variants
def _scatter_add(lanes: int) -> Callable[..., None]:
    distance = _rows_ahead(FP32, lanes)

    def scatter(jobs: JobRecords, part: int, parts: int) -> None:
        like, total, before, owner, previous = zeros(lanes), 1, 0, 0, 0
        for job in jobs:
            total += job.count
        for job in jobs:
            # Jobs that add to the same rows have one source and are neighbours: one part has all.
            if job.source != previous:
                owner, previous = before * parts // total, job.source
            before += job.count
            if owner != part or not takes_width(like, job.width):
                continue
            stride, width, ids, weights = job.source_stride, job.width, job.ids, job.weights
            source, last, last_bag = job.source + 4 * job.column, job.count - 1, job.bags - 1
            target, target_stride, places = job.target, job.target_stride, job.places
            offsets, done = job.offsets * (job.count > job.bags), 0
            while done < width:
                size, entry = span_size(like, width - done), 0
                for bag in range(job.bags):
                    ahead = target + pick(places, min(bag + distance, last_bag)) * target_stride
                    prefetch_row(like, FP32, ahead, done, size)
                    given = target + pick(places, bag) * target_stride + 4 * done
                    gradient, end = load_floats(like, given, size), bag_start(offsets, bag + 1)
                    while entry < end:
                        ahead = source + pick(ids, min(entry + distance, last)) * stride
                        prefetch_row(like, FP32, ahead, done, size)
                        row = source + pick(ids, entry) * stride + 4 * done
                        weight = float32_at(weights)[entry] if weights else np.float32(1)
                        base = load_floats(like, row, size)
                        store_floats(row, multiply_add(gradient, splat(like, weight), base), size)
                        entry += 1
                done += size

    return scatter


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
