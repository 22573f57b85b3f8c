"""Routing on CPU: check every id, sort it into its cell, and drop repeats."""

from typing import Any

import numpy as np
import torch

from sharding.kernels.compiler import inline, kernel, routine
from sharding.kernels.cpu.hashing import hash_row
from sharding.kernels.cpu.simd import int32_at, int64_at
from sharding.kernels.hashing import GAMMA
from sharding.kernels.jobs import Flags
from sharding.kernels.memory import Buffers
from sharding.kernels.routing import (
    DISTINCT,
    IDS,
    OFFSETS,
    PLACES,
    SLOTS,
    WEIGHTS,
    WORD_ROWS,
    Bands,
    Batch,
    Routed,
)

# On one-hot bags a pass for each band took 0.3 ms, and the two passes for any number 2.2 ms.
_MOST_SIFTED_BANDS = 8


def route(bands: Bands, batch: Batch, deduplicated: Flags, buffers: Buffers) -> Routed | None:
    columns = int(batch.lookup_ids.sum()) + 1
    words = buffers.take((WORD_ROWS, columns), torch.int32)
    cell_ids, cell_bags = np.zeros((2, bands.cells + 1), dtype=np.int64)
    band_distinct = np.zeros(len(deduplicated) + 1, dtype=np.int64)
    weights = 0 if batch.bag_weights is None else batch.bag_weights.data_ptr()
    source = (batch.values.data_ptr(), batch.lengths.data_ptr(), weights, batch.size, batch.pooled)
    in_range = _route(
        bands.tables,
        bands.first_rows,
        source,
        batch.keys,
        batch.key_bounds,
        deduplicated,
        (words.data_ptr(), 4 * columns),
        cell_ids,
        cell_bags,
        band_distinct,
    )
    return Routed(words, cell_ids, cell_bags, band_distinct, weights != 0) if in_range else None


@kernel
def _route(
    tables: Any,
    first_rows: Any,
    source: Any,
    keys: Any,
    key_bounds: Any,
    deduplicated: Any,
    words: Any,
    cell_ids: Any,
    cell_bags: Any,
    band_distinct: Any,
) -> bool:
    cursors = (np.empty_like(cell_ids), np.empty_like(cell_ids), np.empty_like(cell_ids))
    for table in tables:
        starts, first = first_rows.ctypes.data + 8 * table.first_band, table.first_cell
        inputs = (table, starts, source, keys, key_bounds, words, cell_ids, cell_bags)
        if not (_sift(*inputs) if table.bands <= _MOST_SIFTED_BANDS else _deal(*inputs, cursors)):
            return False
        for offset in range(table.bands):
            band, cell = table.first_band + offset, first + offset * table.lookups
            found = band_distinct[band]
            if deduplicated[band]:
                stop = first_rows[band + 1] if offset + 1 < table.bands else table.rows
                span = (cell_ids[cell], cell_ids[cell + table.lookups], stop - first_rows[band])
                found += (
                    _list_numbers(words, span, found)
                    if table.numbered
                    else _drop_repeats(words, span, found)
                )
            band_distinct[band + 1] = found
    _word_row(words, OFFSETS)[cell_bags[-1]] = cell_ids[-1]
    return True


@inline
def _word_row(words: Any, row: int) -> Any:
    return int32_at(words[0] + row * words[1])


@routine
def _sift(
    table: Any,
    starts: int,
    source: Any,
    keys: Any,
    key_bounds: Any,
    words: Any,
    cell_ids: Any,
    cell_bags: Any,
) -> bool:
    """Route a table with a pass over its ids for each band, so that the cells fill in order."""
    cell = table.first_cell
    for band in range(table.bands):
        stop = int64_at(starts)[band + 1] if band + 1 < table.bands else table.rows
        for lookup in range(table.lookups):
            key, rows = keys[table.first_lookup + lookup], (int64_at(starts)[band], stop)
            span = (key, key_bounds[key], key_bounds[key + 1])
            ends = _sift_ids(table, rows, source, span, words, cell_ids[cell], cell_bags[cell])
            if ends[0] < 0:
                return False
            cell += 1
            cell_ids[cell], cell_bags[cell] = ends
    return True


@routine
def _sift_ids(
    table: Any, band: Any, source: Any, span: Any, words: Any, filled: int, bags: int
) -> Any:
    """Fill one cell, and return where it ends, or -1 for a bad id.

    Every id is written and only the band's are kept, since no branch could predict which.
    """
    values, lengths, weights, size, pooled = source
    key, position, end = span
    rows, hashed, padding = np.uint64(table.rows), table.hashed, table.padding if pooled else -1
    first_row, band_rows = band[0], np.uint64(band[1] - band[0])
    ids, offsets, places = (
        _word_row(words, IDS),
        _word_row(words, OFFSETS),
        _word_row(words, PLACES),
    )
    if not pooled and not hashed:
        first = filled
        for place in range(end - position):
            row = int64_at(values)[position + place]
            if np.uint64(row) >= rows:
                return -1, -1
            ids[filled], places[bags - first + filled] = row - first_row, place
            filled += int(np.uint64(row - first_row) < band_rows)
        for entry in range(first, filled):
            offsets[bags - first + entry] = entry
        return filled, bags - first + filled
    for place in range(size if pooled else end - position):
        stop = position + (int64_at(lengths)[key * size + place] if pooled else 1)
        offsets[bags], places[bags] = filled, place
        opened = filled
        while position < stop:
            row = int64_at(values)[position]
            if hashed:
                row = hash_row(row, table.rows)
            if np.uint64(row) >= rows:
                return -1, -1
            ids[filled] = row - first_row
            if weights:
                _word_row(words, WEIGHTS)[filled] = int32_at(weights)[position]
            filled += (row != padding) & (np.uint64(row - first_row) < band_rows)
            position += 1
        bags += filled > opened
    return filled, bags


@routine
def _deal(
    table: Any,
    starts: int,
    source: Any,
    keys: Any,
    key_bounds: Any,
    words: Any,
    cell_ids: Any,
    cell_bags: Any,
    cursors: Any,
) -> bool:
    """Route a table of many bands in two passes, of which the first only counts."""
    next_id, next_bag, last_place = cursors
    first, cells = table.first_cell, table.bands * table.lookups
    for writes in range(2):
        for cell in range(first, first + cells):
            next_id[cell], next_bag[cell] = (cell_ids[cell], cell_bags[cell]) if writes else (0, 0)
            last_place[cell] = -1
        for lookup in range(table.lookups):
            key = keys[table.first_lookup + lookup]
            span = (key, key_bounds[key], key_bounds[key + 1])
            if not _deal_ids(table, starts, source, span, words, first + lookup, cursors, writes):
                return False
        for cell in range(first, first + cells * (1 - writes)):
            cell_ids[cell + 1] = cell_ids[cell] + next_id[cell]
            cell_bags[cell + 1] = cell_bags[cell] + next_bag[cell]
    return True


@routine
def _deal_ids(
    table: Any,
    starts: int,
    source: Any,
    span: Any,
    words: Any,
    first_cell: int,
    cursors: Any,
    writes: int,
) -> bool:
    """Advance the cursors of one lookup's cells, and write through them if asked."""
    next_id, next_bag, last_place = cursors
    values, lengths, weights, size, pooled = source
    key, position, end = span
    rows, hashed, padding = table.rows, table.hashed, table.padding if pooled else -1
    bands, lookups, first_rows = table.bands, table.lookups, int64_at(starts)
    ids, offsets, places = (
        _word_row(words, IDS),
        _word_row(words, OFFSETS),
        _word_row(words, PLACES),
    )
    for place in range(size if pooled else end - position):
        stop = position + (int64_at(lengths)[key * size + place] if pooled else 1)
        for entry in range(position, stop):
            row = int64_at(values)[entry]
            if hashed:
                row = hash_row(row, rows)
            if np.uint64(row) >= np.uint64(rows):
                return False
            if row == padding:
                continue
            # A binary search without branches: which band an id falls in is unpredictable.
            band, left = 0, bands
            while left > 1:
                half = left >> 1
                band += half & ((first_rows[band + half] - row - 1) >> 63)
                left -= half
            cell = np.uint64(first_cell + band * lookups)
            filled = next_id[cell]
            next_id[cell] = filled + 1
            if writes:
                ids[filled] = row - first_rows[band]
                if weights:
                    _word_row(words, WEIGHTS)[filled] = int32_at(weights)[entry]
            if last_place[cell] != place:
                if writes:
                    offsets[next_bag[cell]], places[next_bag[cell]] = filled, place
                last_place[cell] = place
                next_bag[cell] += 1
        position = stop
    return True


@routine
def _list_numbers(words: Any, span: Any, first: int) -> int:
    """Do `_drop_repeats` for ids that are their own slots."""
    ids, slots, found = _word_row(words, IDS), _word_row(words, SLOTS), 0
    for entry in range(span[0], span[1]):
        slots[entry], found = ids[entry], max(found, ids[entry] + 1)
    for slot in range(found):
        _word_row(words, DISTINCT)[first + slot] = slot
    return found


@routine
def _drop_repeats(words: Any, span: Any, first: int) -> int:
    """List a band's distinct ids from `first` on, give each id its slot, and return the count."""
    start, stop, rows = span
    ids, slots = _word_row(words, IDS), _word_row(words, SLOTS)
    distinct = int32_at(words[0] + DISTINCT * words[1] + 4 * first)
    size, shift = 16, 60
    while size < min(rows, 4 * (stop - start)):
        size, shift = 2 * size, shift - 1
    seen = np.full(size, -1, dtype=np.int32)
    # A band that fits in the hash table indexes it directly, and never collides.
    multiplier = np.uint64(1) << np.uint64(shift) if rows <= size else np.uint64(GAMMA)
    found = 0
    for entry in range(start, stop):
        row = ids[entry]
        probe = (np.uint64(row) * multiplier) >> np.uint64(shift)
        distinct[found] = row
        while True:
            slot = seen[probe]
            # An empty entry stands for the next slot, which makes a new id look like a repeat:
            # the processor cannot predict which of the two comes.
            slot += (found + 1) & (slot >> 31)
            if distinct[slot] == row:
                break
            probe = (probe + np.uint64(1)) & np.uint64(size - 1)
        seen[probe] = slots[entry] = slot
        found += slot == found
    return found
