"""Scoring stored rows for many queries, and keeping only the pairs that pass a floor.

No score reaches memory, and a row is decoded once for all the queries.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sharding.kernels.backend import Queries
from sharding.kernels.compiler import inline, kernel, routine
from sharding.kernels.cpu.pointers import float32_at, prefetch_bytes, trailing_zeros
from sharding.kernels.cpu.simd import (
    HAS_AVX512,
    first_lane,
    lane_count,
    lanes_above,
    load_fp32,
    multiply_add,
    splat,
    store_fp32,
    sum_lanes,
    zeros,
)
from sharding.kernels.cpu.spans import load_row
from sharding.kernels.cpu.threads import in_parts

# Six rows' sums for this many queries take three quarters of the vector registers.
_WIDE, _NARROW = 64 if HAS_AVX512 else 16, 16
# The rows that are decoded at a time. They share the first cache with one vector of queries.
_TILE_ROWS = 48
# Added to a norm, for the values whose squares are too small for FP32.
_TINY = 1e-16


def rows_above(
    rows: Tensor, encoding: int, queries: Queries, floors: Tensor, most: int
) -> tuple[Tensor, Tensor] | None:
    rows, found = rows.contiguous(), list[Any]()
    given = queries.values.numpy(), queries.errors.numpy(), floors.numpy()
    norms = queries.min_norm, queries.max_norm

    def work(part: int, parts: int) -> None:
        span = len(rows) * part // parts, len(rows) * (part + 1) // parts
        stored = rows.data_ptr(), rows.shape[1] * rows.element_size(), encoding, *span
        count = _scan(stored, given, norms, pairs := np.empty((2, most // parts), np.int64))
        found.append(pairs[:, :count] if count >= 0 else None)

    in_parts(work, lambda: len(rows) * queries.values.numel() // 16)
    if any(each is None for each in found):
        return None
    owners, places = torch.from_numpy(np.concatenate(found, 1))
    return owners, places


def decode_rows(rows: Tensor, encoding: int, dim: int, places: Tensor) -> Tensor:
    rows, out = rows.contiguous(), rows.new_empty(len(places), dim, dtype=torch.float32)
    stride = rows.shape[1] * rows.element_size()
    _decode_rows(
        rows.data_ptr(), stride, encoding, dim, places.contiguous().numpy(), out.data_ptr()
    )
    return out


@kernel
def _decode_rows(source: int, stride: int, encoding: int, dim: int, places: Any, out: int) -> None:
    for number, row in enumerate(places):
        _decode(source + row * stride, stride, encoding, dim, out + 4 * dim * number, 0.0)


@kernel
def _scan(stored: Any, given: Any, norms: Any, pairs: Any) -> int:
    if len(given[2]) > 2 * _NARROW:
        return _scan_by(zeros(_WIDE), stored, given, norms, pairs)
    return _scan_by(zeros(_NARROW), stored, given, norms, pairs)


@routine
def _scan_by(like: Any, stored: Any, given: Any, norms: Any, pairs: Any) -> int:
    """Return how many pairs have been written, or -1. A vector has a lane for each query."""
    (source, stride, encoding, start, stop), (values, errors, floors) = stored, given
    lanes, dim, count, found = lane_count(like), len(values), len(floors), 0
    vectors, vector_bytes = -(-count // lanes), 4 * lanes
    # For each vector of queries: their columns, their errors and their floors. Then the tile.
    memory = np.empty(vectors * (dim + 2) * lanes + _TILE_ROWS * dim + 16, np.float32)
    packed = np.int64(memory.ctypes.data) + 63 & -64
    tile, out = packed + vectors * (dim + 2) * vector_bytes, float32_at(packed)
    for query in range(vectors * lanes):
        place, is_real = query // lanes * (dim + 2) * lanes + query % lanes, query < count
        for column in range(dim):
            out[place + column * lanes] = values[column, query] if is_real else 0
        out[place + dim * lanes] = errors[query] if is_real else 0
        out[place + (dim + 1) * lanes] = floors[query] if is_real else np.inf
    for first in range(start, stop, _TILE_ROWS):
        size, largest = min(_TILE_ROWS, stop - first), 0.0
        for row in range(-(-size // 6) * 6):
            address = source + (first + min(row, size - 1)) * stride
            norm = _decode(address, stride, encoding, dim, tile + 4 * dim * row, norms[0])
            if not norm <= norms[1]:
                return -1
            largest = max(largest, (norm + _TINY) / (max(norm, norms[0]) if norms[0] else 1))
        for vector in range(vectors):
            columns = packed + vector * (dim + 2) * vector_bytes
            least = multiply_add(
                load_fp32(like, columns + dim * vector_bytes),
                splat(like, -largest),
                load_fp32(like, columns + (dim + 1) * vector_bytes),
            )
            for row in range(0, size, 6):
                if not vector:
                    prefetch_bytes(source + (first + _TILE_ROWS + row) * stride, 6 * stride)
                masks = _score_six(like, tile + 4 * dim * row, dim, columns, least)
                if not masks[0] | masks[1] | masks[2] | masks[3] | masks[4] | masks[5]:
                    continue
                for each in range(min(6, size - row)):
                    mask = masks[each]
                    while mask:
                        if found == pairs.shape[1]:
                            return -1
                        pairs[0, found] = vector * lanes + trailing_zeros(mask)
                        pairs[1, found] = first + row + each
                        mask, found = mask & mask - np.uint64(1), found + 1
    # Numba frees an array after its last use, and does not see those by address.
    return found if len(memory) else -1


@inline
def _decode(row: int, stride: int, encoding: int, dim: int, out: int, min_norm: float) -> float:
    """Write a row in FP32, normalized unless `min_norm` is 0, and return its norm before that."""
    sums, whole, wide = zeros(16), dim - dim % 16, dim - dim % 64
    for column in range(0, wide, 64):
        store_fp32(out + 4 * column, load_row(zeros(64), encoding, row, stride, column, 64))
    for column in range(wide, whole, 16):
        store_fp32(out + 4 * column, load_row(sums, encoding, row, stride, column, 16))
    for column in range(0, whole, 16):
        values = load_fp32(sums, out + 4 * column)
        sums = multiply_add(values, values, sums)
    squares, written = sum_lanes(sums), float32_at(out)
    for column in range(whole, dim):
        written[column] = first_lane(load_row(zeros(2), encoding, row, stride, column, 1))
        squares += written[column] * written[column]
    norm = math.sqrt(squares)
    if min_norm:
        scale = np.float32(1 / max(norm, min_norm))
        for column in range(dim):
            written[column] *= scale
    return norm


@inline
def _score_six(like: Any, rows: int, dim: int, columns: int, least: Any) -> Any:
    """Return, for each of six rows, a bit for each query whose score is above `least`."""
    a = b = c = d = e = f = splat(like, 0)
    values = float32_at(rows)
    for column in range(dim):
        queries = load_fp32(like, columns + 4 * lane_count(like) * column)
        a = multiply_add(splat(like, values[column]), queries, a)
        b = multiply_add(splat(like, values[column + dim]), queries, b)
        c = multiply_add(splat(like, values[column + 2 * dim]), queries, c)
        d = multiply_add(splat(like, values[column + 3 * dim]), queries, d)
        e = multiply_add(splat(like, values[column + 4 * dim]), queries, e)
        f = multiply_add(splat(like, values[column + 5 * dim]), queries, f)
    return (
        lanes_above(a, least),
        lanes_above(b, least),
        lanes_above(c, least),
        lanes_above(d, least),
        lanes_above(e, least),
        lanes_above(f, least),
    )
