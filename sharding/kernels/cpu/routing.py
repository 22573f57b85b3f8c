"""Routing on CPU: check every id, sort it into its cell, and drop repeats."""

from collections.abc import Callable
from itertools import groupby
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from sharding.kernels.compiler import kernel, routine, variants
from sharding.kernels.cpu.hashing import hash_row
from sharding.kernels.cpu.pointers import bit_length, fill_bytes, int32_at, int64_at
from sharding.kernels.hashing import GAMMA
from sharding.kernels.jobs import Flags, Ints, Records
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
    Summary,
    TableRecords,
)

# On one-hot bags a pass for each band took 0.3 ms, and the two passes for any number 2.2 ms.
_MOST_SIFTED_BANDS = 8
# The addresses of a batch's values, lengths and any weights; its size; its keys and key bounds.
_Source = tuple[int, int, int, int, Ints, Ints]
_CHOSEN = WeakKeyDictionary[Bands, dict[bool, list[tuple[Any, Records]]]]()


def route(bands: Bands, batch: Batch, deduplicated: Flags, buffers: Buffers) -> Routed | None:
    cells = bands.cells + 1
    words = buffers.take((WORD_ROWS, sum(batch.lookup_ids.tolist()) + 1), torch.int32)
    edges = np.zeros(2 * cells + len(deduplicated) + 1, dtype=np.int64)
    weights = 0 if batch.bag_weights is None else batch.bag_weights.data_ptr()
    routed = Routed(
        words, edges[:cells], edges[cells : 2 * cells], edges[2 * cells :], weights != 0
    )
    addresses = batch.values.data_ptr(), batch.lengths.data_ptr(), weights
    source = *addresses, batch.size, batch.keys, batch.key_bounds
    for sort, tables in routing_kernels(bands, batch.pooled):
        if not sort(tables, bands.first_rows, source, routed.summary):
            return None
    given = bands.tables, bands.first_rows, deduplicated, routed.summary
    if np.count_nonzero(deduplicated):
        seen = buffers.take((drop_repeats(*given, 0),), torch.int32)
        drop_repeats(*given, seen.data_ptr())
    return routed


def routing_kernels(bands: Bands, pooled: bool) -> list[tuple[Any, Records]]:
    """Return the kernel for each run of a collection's tables, with those tables."""
    if pooled not in (known := _CHOSEN.setdefault(bands, {})):
        shapes = bands.tables[["bands", "hashed"]].tolist()
        chosen = [
            _deal(pooled) if count > _MOST_SIFTED_BANDS else _sift(pooled, bool(hashed))
            for count, hashed in shapes
        ]
        runs, start = [], 0
        for each, run in groupby(chosen):
            stop = start + len(list(run))
            runs.append((each, bands.tables[start:stop]))
            start = stop
        known[pooled] = runs
    return known[pooled]


@variants
def _sift(pooled: bool, hashed: bool) -> Callable[..., bool]:
    def sift(tables: TableRecords, first_rows: Ints, source: _Source, routed: Summary) -> bool:
        """Route tables with a pass over their ids for each band, so that the cells fill in order.

        Every id is written and only the band's are kept, since no branch could predict which.
        """
        values, lengths, weights, size, keys, key_bounds = source
        words, cell_ids, cell_bags, _ = routed
        ids, offsets, places = (
            int32_at(words[IDS]),
            int32_at(words[OFFSETS]),
            int32_at(words[PLACES]),
        )
        for table in tables:
            rows, padding, cell = table.rows, table.padding, table.first_cell
            filled, bags = cell_ids[cell], cell_bags[cell]
            for number in range(table.bands * table.lookups):
                band, key = (
                    number // table.lookups,
                    keys[table.first_lookup + number % table.lookups],
                )
                first_row, position = first_rows[table.first_band + band], key_bounds[key]
                end_row = (
                    first_rows[table.first_band + band + 1] if band + 1 < table.bands else rows
                )
                band_rows, opened = np.uint64(end_row - first_row), filled
                for place in range(size if pooled else key_bounds[key + 1] - position):
                    stop = position + (int64_at(lengths)[key * size + place] if pooled else 1)
                    places[bags + filled - opened] = place
                    while position < stop:
                        row = int64_at(values)[position]
                        if hashed:
                            row = hash_row(row, rows)
                        if np.uint64(row) >= np.uint64(rows):
                            return False
                        ids[filled], is_kept = (
                            row - first_row,
                            np.uint64(row - first_row) < band_rows,
                        )
                        if pooled:
                            is_kept &= row != padding
                            if weights:
                                int32_at(words[WEIGHTS])[filled] = int32_at(weights)[position]
                        filled, position = filled + is_kept, position + 1
                    if pooled:
                        offsets[bags] = opened
                        bags, opened = bags + (filled > opened), filled
                # In a sequence each id is a bag.
                for entry in range(opened, filled):
                    offsets[bags + entry - opened] = entry
                bags += filled - opened
                cell_ids[cell + number + 1], cell_bags[cell + number + 1] = filled, bags
            offsets[bags] = filled
        return True

    return sift


@variants
def _deal(pooled: bool) -> Callable[..., bool]:
    def deal(tables: TableRecords, first_rows: Ints, source: _Source, routed: Summary) -> bool:
        """Route tables of many bands in two passes, of which the first only counts."""
        words, cell_ids, cell_bags, _ = routed
        cursors = (np.empty_like(cell_ids), np.empty_like(cell_ids), np.empty_like(cell_ids))
        next_id, next_bag, last_place = cursors
        for table in tables:
            first, cells = table.first_cell, table.bands * table.lookups
            starts = first_rows.ctypes.data + 8 * table.first_band
            for writes in range(2):
                for cell in range(first, first + cells):
                    next_id[cell], next_bag[cell] = (
                        writes * cell_ids[cell],
                        writes * cell_bags[cell],
                    )
                    last_place[cell] = -1
                for lookup in range(table.lookups):
                    if not _deal_ids(table, lookup, starts, source, pooled, words, cursors, writes):
                        return False
                for cell in range(first, first + cells * (1 - writes)):
                    cell_ids[cell + 1] = cell_ids[cell] + next_id[cell]
                    cell_bags[cell + 1] = cell_bags[cell] + next_bag[cell]
            int32_at(words[OFFSETS])[cell_bags[first + cells]] = cell_ids[first + cells]
        return True

    return deal


@routine
def _deal_ids(
    table: Any,
    lookup: int,
    starts: int,
    source: _Source,
    pooled: bool,
    words: Any,
    cursors: Any,
    writes: int,
) -> bool:
    """Advance the cursors of one lookup's cells, and write through them if asked."""
    next_id, next_bag, last_place = cursors
    values, lengths, weights, size, keys, key_bounds = source
    key, first_cell = keys[table.first_lookup + lookup], table.first_cell + lookup
    position, end = key_bounds[key], key_bounds[key + 1]
    rows, hashed, padding = table.rows, table.hashed, table.padding if pooled else -1
    bands, lookups, first_rows = table.bands, table.lookups, int64_at(starts)
    ids, offsets, places = int32_at(words[IDS]), int32_at(words[OFFSETS]), int32_at(words[PLACES])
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
                    int32_at(words[WEIGHTS])[filled] = int32_at(weights)[entry]
            if last_place[cell] != place:
                if writes:
                    offsets[next_bag[cell]], places[next_bag[cell]] = filled, place
                last_place[cell] = place
                next_bag[cell] += 1
        position = stop
    return True


@kernel
def drop_repeats(
    tables: TableRecords, first_rows: Ints, deduplicated: Flags, routed: Summary, memory: int
) -> int:
    """List some bands' distinct ids, and give each id its slot.

    Without `memory` for a hash table, only return how many int32 values that needs.
    """
    words, cell_ids, _, band_distinct = routed
    ids, slots, seen, most = int32_at(words[IDS]), int32_at(words[SLOTS]), int32_at(memory), 0
    for table in tables:
        for offset in range(table.bands):
            band, cell = table.first_band + offset, table.first_cell + offset * table.lookups
            start, stop = cell_ids[cell], cell_ids[cell + table.lookups]
            band_distinct[band + 1] = band_distinct[band]
            if not deduplicated[band]:
                continue
            end_row = first_rows[band + 1] if offset + 1 < table.bands else table.rows
            rows = stop - start if table.numbered else end_row - first_rows[band]
            bits = bit_length(max(min(rows, 4 * (stop - start)), 16) - 1)
            most, found = max(most, 1 << bits), 0
            if not memory:
                continue
            distinct, shift = (
                int32_at(words[DISTINCT] + 4 * band_distinct[band]),
                np.uint64(64 - bits),
            )
            if table.numbered:
                # Such ids are their own slots.
                for entry in range(start, stop):
                    slots[entry], found = ids[entry], max(found, ids[entry] + 1)
                for slot in range(found):
                    distinct[slot] = slot
                band_distinct[band + 1] += found
                continue
            fill_bytes(memory, 4 << bits, 0xFF)
            # A band that fits in the hash table indexes it directly, and never collides.
            multiplier = np.uint64(1) << shift if rows <= 1 << bits else np.uint64(GAMMA)
            for entry in range(start, stop):
                row = ids[entry]
                probe = np.int64(np.uint64(row) * multiplier >> shift)
                distinct[found] = row
                while True:
                    # An empty entry stands for the next slot, which makes a new id look like a
                    # repeat: the processor cannot predict which of the two comes.
                    slot = seen[probe] + ((found + 1) & (seen[probe] >> 31))
                    if distinct[slot] == row:
                        break
                    probe = (probe + 1) & (1 << bits) - 1
                seen[probe] = slots[entry] = slot
                found += slot == found
            band_distinct[band + 1] += found
    return most
