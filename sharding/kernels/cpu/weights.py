"""Writing a table's weights on CPU: their first values, and optimizer steps."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sharding.kernels.compiler import inline, kernel, routine
from sharding.kernels.cpu.gradients import (
    ADDRESSES,
    ENDS,
    ROWS,
    SCRATCH_ROWS,
    WINDOW,
    group,
    row_of,
    sum_group,
)
from sharding.kernels.cpu.hashing import uniform
from sharding.kernels.cpu.rows import AHEAD, add_scaled, load_row, prefetch_bytes, values_moved
from sharding.kernels.cpu.simd import (
    first_lane,
    float32_at,
    int64_at,
    load_fp32,
    multiply_add,
    prefetch,
    splat,
    store_fp16,
    sum_lanes,
    uint8_at,
    uint16_at,
    zeros,
)
from sharding.kernels.cpu.threads import in_parts
from sharding.kernels.jobs import FP16, FP32, Ints, Jobs
from sharding.kernels.memory import Buffers
from sharding.kernels.updates import (
    ADAGRAD,
    ADAM,
    CHANGED,
    PARTIAL_ROW_WISE_ADAM,
    ROW_WISE_ADAGRAD,
    RowGradients,
    Update,
    Updates,
    describe,
)

# Sorting an entry takes about as long as summing this many of its values.
_SORTING_VALUES = 32


def fill_uniform(
    out: Tensor, key: int, rows: Tensor, columns: Tensor, dim: int, span: tuple[float, float]
) -> None:
    values, numbers, places = out.numpy(), rows.numpy(), columns.numpy()

    def fill(part: int, parts: int) -> None:
        own = slice(len(values) * part // parts, len(values) * (part + 1) // parts)
        _fill_uniform(values[own], key, numbers[own], places, dim, span[0], span[1] - span[0])

    in_parts(fill, out.numel)


def update(steps: Sequence[tuple[Update, RowGradients]]) -> None:
    for each, gradients in steps:
        _update(each, *gradients)


def _update(update: Update, rows: Tensor, gradients: Tensor, mean_squares: Tensor | None) -> None:
    # Summed gradients are groups of one entry each.
    count = len(rows)
    scratch = np.empty((ADDRESSES + 1, count + AHEAD + 1), dtype=np.int64)
    scratch[ROWS, :count] = rows.numpy()
    scratch[ENDS] = np.arange(1, scratch.shape[1] + 1)
    scratch[ADDRESSES] = gradients.data_ptr() + (scratch[ENDS] - 1) * 4 * gradients.shape[1]
    squares = 0 if mean_squares is None else mean_squares.data_ptr()
    where, records = (scratch.ctypes.data, scratch.strides[0]), describe([update])

    def apply(part: int, parts: int) -> None:
        groups = (count * part // parts, count * (part + 1) // parts)
        _update_groups(records, 0, where, groups, False, 1.0, squares)

    in_parts(apply, gradients.numel)


def sum_and_update(
    updates: Updates, jobs: Jobs, bounds: Ints, scale: float, buffers: Buffers
) -> None:
    records, rules, entries = jobs.records, updates.records, np.empty(len(bounds), np.int64)
    stride = 8 * (_count_entries(records, bounds, entries) + AHEAD + 1)

    def apply(part: int, parts: int) -> None:
        scratch = buffers.take((SCRATCH_ROWS, stride), torch.uint8)
        where = (scratch.data_ptr(), stride)
        _sum_and_update(rules, records, bounds, entries, scale, where, part, parts)

    in_parts(apply, lambda: values_moved(records))


@kernel
def _fill_uniform(
    out: Any, key: int, rows: Any, columns: Any, dim: int, low: float, extent: float
) -> None:
    for row in range(out.shape[0]):
        for column in range(out.shape[1]):
            draw = uniform(key, rows[row] * dim + columns[column])
            out[row, column] = draw * np.float32(extent) + np.float32(low)


@kernel
def _count_entries(jobs: Any, bounds: Any, entries: Any) -> int:
    """Write the number of entries of each piece, and return the largest."""
    most = 0
    for index in range(len(bounds)):
        entries[index] = 0
        for job in range(bounds[index, 0], bounds[index, 1]):
            entries[index] += jobs[job].count
        most = max(most, entries[index])
    return most


@kernel
def _sum_and_update(
    updates: Any,
    jobs: Any,
    bounds: Any,
    entries: Any,
    scale: float,
    scratch: Any,
    part: int,
    parts: int,
) -> None:
    """Update one stretch of the pieces laid end to end, each as long as its work."""
    total = before = 0
    for index in range(len(updates)):
        total += entries[index] * (updates[index].width + _SORTING_VALUES)
    start, stop = total * part // parts, total * (part + 1) // parts
    for index in range(len(updates)):
        length = entries[index] * (updates[index].width + _SORTING_VALUES)
        low, high = max(start - before, 0), min(stop - before, length)
        before += length
        if low < high:
            window = (WINDOW * low // length, WINDOW * high // length)
            count, weighted = group(jobs[bounds[index, 0] : bounds[index, 1]], scratch, window)
            groups = (np.int64(0), count)
            _update_groups(updates, index, scratch, groups, weighted, scale, np.int64(0))


@kernel
def _update_groups(
    updates: Any, index: int, scratch: Any, groups: Any, weighted: bool, scale: float, squares: int
) -> None:
    """Sum each row's gradients and apply them at once, while the sum is in the nearest cache."""
    rule = updates[index]
    kind, width, encoding, weight, state = (
        rule.kind,
        rule.width,
        rule.encoding,
        rule.weight,
        rule.state,
    )
    stride = width * (4 if encoding == FP32 else 2)
    step, eps, decay = (
        np.float32(rule.step_size),
        np.float32(rule.eps),
        np.float32(rule.weight_decay),
    )
    shrink = np.float32(rule.lr * rule.decoupled_decay)
    factor, padding_row, marks = np.float32(scale * rule.sign), rule.padding_row, rule.marks
    second_stride = 4 if kind == PARTIAL_ROW_WISE_ADAM else 4 * width
    work = np.empty((2, width), dtype=np.float32)
    change = np.int64(work.ctypes.data)
    rows, ends = int64_at(row_of(scratch, ROWS)), int64_at(row_of(scratch, ENDS))
    for position in range(groups[0], groups[1]):
        row, ahead = rows[position], rows[min(position + AHEAD // 2, groups[1] - 1)]
        prefetch_bytes(weight + ahead * stride, stride)
        if kind == ROW_WISE_ADAGRAD:
            prefetch(state + 4 * ahead)
        elif state:
            prefetch_bytes(state + 4 * width * ahead, 4 * width)
            prefetch_bytes(rule.second_state + second_stride * ahead, second_stride)
        if row == padding_row:
            continue
        if marks:
            prefetch(marks + ahead)
            uint8_at(marks)[row] = CHANGED
        span = (ends[position - 1] if position else 0, ends[position])
        sum_group(scratch, span, weighted, factor, change, width)
        values = weight + row * stride
        if encoding != FP32:
            for column in range(width):
                work[1, column] = first_lane(load_row(zeros(1), encoding, values, stride, column))
            values = change + 4 * width
        if decay:
            add_scaled(change, values, decay, width)
        if shrink:
            add_scaled(values, values, -shrink, width)
        rate = step
        if kind == ROW_WISE_ADAGRAD:
            total = float32_at(state)[row]
            total += float32_at(squares)[position] if squares else _mean_square(change, width)
            float32_at(state)[row] = total
            rate /= np.sqrt(total) + eps
        elif kind == PARTIAL_ROW_WISE_ADAM:
            rate /= _advance_moments(rule, row, change, squares + 4 * position if squares else 0)
        elif state:
            _adapt(rule, row, change)
        add_scaled(values, change, -rate, width)
        if encoding != FP32:
            _round(rule, row, work)


@inline
def _mean_square(row: int, width: int) -> Any:
    squares, done = zeros(16), 0
    while done + 16 <= width:
        values = load_fp32(squares, row + 4 * done)
        squares = multiply_add(values, values, squares)
        done += 16
    total = sum_lanes(squares)
    for column in range(done, width):
        total += float32_at(row)[column] * float32_at(row)[column]
    return total / np.float32(width)


@routine
def _adapt(rule: Any, row: int, address: int) -> None:
    """Advance a row's Adagrad or Adam state, and turn its gradient into its direction."""
    width, eps, change = rule.width, np.float32(rule.eps), float32_at(address)
    first = float32_at(rule.state + 4 * width * row)
    second = float32_at(rule.second_state + 4 * width * row)
    if rule.kind == ADAGRAD:
        for column in range(width):
            first[column] += change[column] * change[column]
            change[column] /= np.sqrt(first[column]) + eps
    elif rule.kind == ADAM:
        rates = np.float32(1 - rule.beta1), np.float32(1 - rule.beta2)
        for column in range(width):
            first[column] += (change[column] - first[column]) * rates[0]
            second[column] += (change[column] * change[column] - second[column]) * rates[1]
            change[column] = first[column] / (np.sqrt(second[column]) + eps)


@routine
def _advance_moments(rule: Any, row: int, address: int, given_square: int) -> Any:
    """Turn a row's gradient into partial row-wise Adam's first moment, and return its divisor."""
    width, change, seconds = rule.width, float32_at(address), float32_at(rule.second_state)
    square = float32_at(given_square)[0] if given_square else _mean_square(address, width)
    seconds[row] += (square - seconds[row]) * np.float32(1 - rule.beta2)
    first, rate = float32_at(rule.state + 4 * width * row), np.float32(1 - rule.beta1)
    for column in range(width):
        first[column] += (change[column] - first[column]) * rate
        change[column] = first[column]
    return np.sqrt(seconds[row]) + np.float32(rule.eps * rule.eps_scale)


@routine
def _round(rule: Any, row: int, work: Any) -> None:
    """Store `work[1]` in a 16-bit row: each value goes up or down, the nearer the likelier."""
    is_fp16, out = rule.encoding == FP16, rule.weight + 2 * rule.width * row
    smallest, eps = np.float32(2.0**-14 if is_fp16 else 2.0**-126), 2.0**-10 if is_fp16 else 2.0**-7
    held = int64_at(rule.slot_rows)[row] if rule.slot_rows else row
    counter = (rule.first_row + held) * rule.dim
    for column in range(rule.width):
        value = work[1, column]
        power = np.int32(np.float32(value).view(np.int32) & 0x7F800000).view(np.float32)
        spacing = max(power, smallest) * np.float32(eps)
        steps = value / spacing
        below = np.floor(steps)
        noise = uniform(rule.noise_key, counter + int64_at(rule.columns)[column])
        rounded = np.float32((below + np.float32(steps - below > noise)) * spacing)
        if is_fp16:
            store_fp16(out + 2 * column, splat(zeros(1), rounded))
        else:
            uint16_at(out)[column] = rounded.view(np.int32) >> 16
