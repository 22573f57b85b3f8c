"""Writing a table's weights on CPU: their first values, and optimizer steps."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from sharding.kernels.compiler import inline, kernel, routine, variants
from sharding.kernels.cpu.gradients import Entries, group, sum_entries
from sharding.kernels.cpu.hashing import uniform
from sharding.kernels.cpu.pointers import (
    float32_at,
    int64_at,
    prefetch,
    stack_bytes,
    uint8_at,
    uint16_at,
)
from sharding.kernels.cpu.rows import AHEAD, values_moved
from sharding.kernels.cpu.simd import (
    add,
    divide,
    multiply,
    multiply_add,
    splat,
    square_root,
    store_fp16,
    subtract,
    zeros,
)
from sharding.kernels.cpu.spans import (
    lanes_for,
    load_floats,
    load_row,
    prefetch_row,
    span_size,
    store_floats,
    sum_squares,
    takes_width,
)
from sharding.kernels.cpu.threads import in_parts
from sharding.kernels.jobs import BITS, FP16, FP32, Floats, Ints, Jobs, Records
from sharding.kernels.memory import Buffers
from sharding.kernels.updates import (
    ADAGRAD,
    ADAM,
    CHANGED,
    PARTIAL_ROW_WISE_ADAM,
    ROW_WISE_ADAGRAD,
    ROW_WISE_KINDS,
    RowGradients,
    Update,
    UpdateRecords,
    Updates,
    describe,
)

# The most rows whose sums wait for their update at a time.
_BLOCK_ROWS = 32
_BLOCK_BYTES = 4 * _BLOCK_ROWS


def fill_uniform(
    out: Tensor, key: int, rows: Tensor, columns: Tensor, dim: int, span: tuple[float, float]
) -> None:
    values, numbers, places = out.numpy(), rows.numpy(), columns.numpy()
    low, extent = float(span[0]), float(span[1] - span[0])

    def fill(part: int, parts: int) -> None:
        own = slice(len(values) * part // parts, len(values) * (part + 1) // parts)
        fill_kernel(values[own].reshape(-1), key, numbers[own], places, dim, low, extent)

    in_parts(fill, out.numel)


def update(steps: Sequence[tuple[Update, RowGradients]]) -> None:
    for each, gradients in steps:
        _update(each, *gradients)


def _update(update: Update, rows: Tensor, gradients: Tensor, mean_squares: Tensor | None) -> None:
    # Summed gradients are groups of one entry each.
    count, records = len(rows), describe([update])
    ends = np.arange(1, count + AHEAD + 2)
    addresses = gradients.data_ptr() + (ends - 1) * 4 * gradients.shape[1]
    entries = rows.data_ptr(), ends.ctypes.data, addresses.ctypes.data, 0
    squares = 0 if mean_squares is None else mean_squares.data_ptr()

    def apply(part: int, parts: int) -> None:
        edges = np.array([count * part // parts, count * (part + 1) // parts])
        _apply(records, entries, edges, 1.0, squares)

    in_parts(apply, gradients.numel)


def sum_and_update(
    updates: Updates, jobs: Jobs, bounds: Ints, scale: float, buffers: Buffers
) -> None:
    def apply(part: int, parts: int) -> None:
        groups = group(jobs.records, bounds, part, parts, buffers)
        _apply(updates.records, groups.entries, groups.edges, float(scale), 0)

    in_parts(apply, lambda: values_moved(jobs.records))


def _apply(updates: Records, entries: Entries, edges: Ints, scale: float, squares: int) -> None:
    kinds, encodings, widths = (updates[name].tolist() for name in ("kind", "encoding", "width"))
    row = np.empty(_BLOCK_ROWS * max(widths) + 16, np.float32)
    for each in {
        update_kernel(*shape) for shape in set(zip(kinds, encodings, widths, strict=True))
    }:
        each(updates, entries, edges, scale, squares, row.ctypes.data + 63 & -64)


def update_kernel(kind: int, encoding: int, width: int) -> Any:
    """Return the kernel that takes the updates of this optimizer, encoding and width."""
    return _update_groups(kind, encoding, lanes_for(width))


@kernel
def fill_kernel(
    out: Floats, key: int, rows: Ints, columns: Ints, dim: int, low: float, extent: float
) -> None:
    """Write the hashed values of some rows and columns."""
    for row in range(len(rows)):
        values, first = float32_at(out.ctypes.data + 4 * row * len(columns)), rows[row] * dim
        for column in range(len(columns)):
            draw = uniform(key, first + columns[column])
            values[column] = draw * np.float32(extent) + np.float32(low)


@variants
def _update_groups(kind: int, encoding: int, lanes: int) -> Callable[..., None]:
    # Numba leaves out a branch only if a constant alone decides it.
    is_row_wise, is_row_wise_adagrad = kind in ROW_WISE_KINDS, kind == ROW_WISE_ADAGRAD
    is_adagrad, is_adam, is_partial = kind == ADAGRAD, kind == ADAM, kind == PARTIAL_ROW_WISE_ADAM
    has_moment, rounds, value_bytes = is_adam or is_partial, encoding != FP32, BITS[encoding] // 8
    has_wide_state, block = is_adagrad or has_moment, min(max(512 // lanes, 4), _BLOCK_ROWS)

    def apply(
        updates: UpdateRecords, entries: Entries, edges: Ints, scale: float, squares: int, sums: int
    ) -> None:
        """Sum each row's gradients and apply them while the sum is in the nearest cache."""
        like, rows, found = (
            zeros(lanes),
            int64_at(entries[0]),
            float32_at(stack_bytes(_BLOCK_BYTES)),
        )
        for index in range(len(updates)):
            rule, stop = updates[index], edges[index + 1]
            if (rule.kind != kind) | (rule.encoding != encoding) | ~takes_width(like, rule.width):
                continue
            width, weight, state, second = rule.width, rule.weight, rule.state, rule.second_state
            step, eps = np.float32(rule.step_size), np.float32(rule.eps)
            decay, shrink = (
                np.float32(rule.weight_decay),
                np.float32(rule.lr * rule.decoupled_decay),
            )
            factor, stride = splat(like, scale * rule.sign), width * value_bytes
            padding_row, marks = rule.padding_row, rule.marks
            norms, first = state if is_row_wise_adagrad else second, edges[index]
            while first < stop:
                # A wrong guess at the number of a row's entries would hold up the square roots and
                # divisions of the rows before it, so some rows are summed before any is updated.
                end = min(first + block, stop)
                for position in range(first, end):
                    ahead, done = rows[min(position + 2 * block, stop - 1)], np.int64(0)
                    stored, square = weight + rows[position] * stride, np.float32(0)
                    if marks:
                        prefetch(marks + ahead)
                    if is_row_wise:
                        prefetch(norms + 4 * ahead)
                    while done < width:
                        size = span_size(like, width - done)
                        prefetch_row(like, encoding, weight + ahead * stride, done, size)
                        if has_wide_state:
                            prefetch_row(like, FP32, state + 4 * width * ahead, done, size)
                        if is_adam:
                            prefetch_row(like, FP32, second + 4 * width * ahead, done, size)
                        change = multiply(sum_entries(like, entries, position, done, size), factor)
                        if decay:
                            values = load_row(like, encoding, stored, stride, done, size)
                            change = multiply_add(values, splat(like, decay), change)
                        store_floats(sums + 4 * (width * (position - first) + done), change, size)
                        if is_row_wise:
                            square += sum_squares(change, size)
                        done += size
                    found[position - first] = square
                for position in range(first, end):
                    row, rate, done = rows[position], step, np.int64(0)
                    stored, own = weight + row * stride, sums + 4 * width * (position - first)
                    if row == padding_row:
                        continue
                    if marks:
                        uint8_at(marks)[row] = CHANGED
                    if is_row_wise:
                        square = found[position - first] / np.float32(width)
                        square = float32_at(squares)[position] if squares else square
                    if is_row_wise_adagrad:
                        float32_at(norms)[row] += square
                        rate /= np.sqrt(float32_at(norms)[row]) + eps
                    if is_partial:
                        norm = float32_at(norms)[row]
                        float32_at(norms)[row] += (square - norm) * np.float32(1 - rule.beta2)
                        rate /= np.sqrt(float32_at(norms)[row]) + np.float32(
                            rule.eps * rule.eps_scale
                        )
                    while done < width:
                        size, place = span_size(like, width - done), 4 * (width * row + done)
                        change = load_floats(like, own + 4 * done, size)
                        if is_adagrad:
                            total = add(
                                load_floats(like, state + place, size), multiply(change, change)
                            )
                            store_floats(state + place, total, size)
                            change = divide(change, add(square_root(total), splat(like, eps)))
                        if is_adam:
                            total = _average(
                                second + place, multiply(change, change), size, rule.beta2
                            )
                        if has_moment:
                            change = _average(state + place, change, size, rule.beta1)
                        if is_adam:
                            change = divide(change, add(square_root(total), splat(like, eps)))
                        values = load_row(like, encoding, stored, stride, done, size)
                        if shrink:
                            values = multiply_add(values, splat(like, -shrink), values)
                        values = multiply_add(change, splat(like, -rate), values)
                        store_floats((own if rounds else stored) + 4 * done, values, size)
                        done += size
                    if rounds:
                        _round(rule, row, own)
                first = end

    return apply


@inline
def _average(address: int, values: Any, size: int, beta: float) -> Any:
    """Move a span of one of Adam's moments towards `values`, and return it."""
    moment = load_floats(values, address, size)
    moment = add(moment, multiply(subtract(values, moment), splat(values, 1 - beta)))
    store_floats(address, moment, size)
    return moment


@routine
def _round(rule: Any, row: int, values: int) -> None:
    """Store FP32 values in a 16-bit row: each goes up or down, the nearer the likelier."""
    is_fp16, out = rule.encoding == FP16, rule.weight + 2 * rule.width * row
    smallest, eps = np.float32(2.0**-14 if is_fp16 else 2.0**-126), 2.0**-10 if is_fp16 else 2.0**-7
    held = int64_at(rule.slot_rows)[row] if rule.slot_rows else row
    counter = (rule.first_row + held) * rule.dim
    for column in range(rule.width):
        value = float32_at(values)[column]
        power = np.int32(np.float32(value).view(np.int32) & 0x7F800000).view(np.float32)
        spacing = max(power, smallest) * np.float32(eps)
        steps = value / spacing
        below = np.floor(steps)
        noise = uniform(rule.noise_key, counter + int64_at(rule.columns)[column])
        rounded = np.float32((below + np.float32(steps - below > noise)) * spacing)
        if is_fp16:
            store_fp16(out + 2 * column, rounded)
        else:
            uint16_at(out)[column] = rounded.view(np.int32) >> 16
