"""Routing on the device: check every length and id, sort the ids into cells, and drop repeats.

The host knows only a bound on the number of ids, so every array is that long and ends with keys
above all real ones. A refused batch stays within its arrays, and is left with no id in any cell.
"""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from sharding.kernels import routing as terms
from sharding.kernels.jobs import Flags
from sharding.kernels.routing import DISTINCT, IDS, OFFSETS, PLACES, SLOTS, WEIGHTS, Batch
from sharding.kernels.triton.launch import BLOCK, Fields, Kernel, ceil_div
from sharding.kernels.triton.plan import DevicePlan
from sharding.kernels.triton.runs import find_runs, key_dtype
from sharding.kernels.triton.search import bag_of, count_up_to, draw, owner_of

_TABLE, _FAULT = Fields(terms.TABLE), Fields(terms.FAULT)
# A status is the kind of the first fault above its position, so that the least is the first.
_KIND = tl.constexpr(2**40)
VALID = tl.constexpr(2**50)
_BAD_OFFSET, _BAD_LENGTH, _BAD_TOTAL, _BAD_KEY_BOUND, _BAD_ID = map(
    tl.constexpr,
    (terms.BAD_OFFSET, terms.BAD_LENGTH, terms.BAD_TOTAL, terms.BAD_KEY_BOUND, terms.BAD_ID),
)
_MAX_IDS = tl.constexpr(terms.MAX_IDS)
# A bag's key is its cell above its output row.
_CELL = tl.constexpr(2**31)


class DeviceRouted(NamedTuple):
    """What `Routed` is, with its counts on the device.

    Attributes:
        words: As in `Routed`, except that SLOTS count from the start of DISTINCT.
        counts: int64: `cell_ids`, `cell_bags` and `band_distinct`, one after the other.
        summary: int64, for the host: the status, `key_bounds`, and room for the sizes.
        padded: int32 `[lookups, size]`, each bag's padding ids, if any mean must leave them out.
        keys: The batch's own, on the device, and then whether each band drops its repeats.
        ends: Where each bag ends among the values; `lookup_ends`, each lookup among all ids.
    """

    words: Tensor
    counts: Tensor
    summary: Tensor
    padded: Tensor | None
    keys: Tensor
    ends: Tensor
    lookup_ends: Tensor


def route(plan: DevicePlan, batch: Batch, deduplicated: Flags, spare_words: int) -> DeviceRouted:
    """Return the routed batch, with `spare_words` unset at the end of its summary."""
    bands, lookups, values = plan.routing.bands, len(batch.keys), batch.values
    value_count, length_count = values.numel(), batch.lengths.numel()
    known = batch.key_bounds is not None
    bound = batch.lookup_ids.sum() if known else value_count * np.bincount(batch.keys).max()
    columns = int(bound) + 1
    keys = plan.upload(np.concatenate([batch.keys, deduplicated]))
    summary = values.new_empty(2 + len(batch.names) + spare_words)
    ends, lookup_ends = batch.lengths.cumsum(0), values.new_empty(lookups)
    offsets = ends if batch.offsets is None else batch.offsets[:1].to(values)
    _bound_lookups.launch(
        1,
        *(ends, keys, lookups, len(batch.names), batch.size, value_count),
        *(offsets, int(batch.offsets is not None)),
        *(plan.upload(batch.key_bounds) if known else keys, int(known)),
        *(summary, lookup_ends),
        BLOCK=BLOCK,
    )

    # Lookups go table by table, so ids are in cell order unless bands or padding part them.
    pads = batch.pooled and plan.has_padding
    sorts, drops_repeats = pads or bands.cells > lookups, len(plan.routing.asked) > 0
    words = values.new_empty((terms.WORD_ROWS, columns), dtype=torch.int32)
    word_rows, bag_keys = words.unbind(), values.new_empty(columns)
    # A kernel is given `words` in place of any array that it will not touch.
    cell_type = torch.int16 if bands.cells < 2**15 else torch.int32
    cells = values.new_empty(columns, dtype=cell_type) if sorts else words
    rows = values.new_empty(columns, dtype=key_dtype(plan.total_rows)) if drops_repeats else words
    counts_padding = pads and bool(plan.routing.mean_runs)
    padded = words.new_zeros((lookups, batch.size)) if counts_padding else None
    # PLACES and SLOTS are free until the end, and hold ids and weights while those are unsorted.
    placed = word_rows[IDS], word_rows[WEIGHTS]
    ids, weights = (word_rows[PLACES], word_rows[SLOTS]) if sorts else placed
    flags = {"WEIGHTED": batch.bag_weights is not None, "DROPS_REPEATS": drops_repeats}
    _place_ids.launch(
        ceil_div(max(columns, length_count), BLOCK),
        *(values, value_count, batch.lengths, length_count, ends, batch.size),
        values if batch.bag_weights is None else batch.bag_weights.detach(),
        *(keys, lookups, lookup_ends, plan.lookup_table, plan.tables, plan.band_starts),
        *(bands.cells, plan.total_rows, summary, columns),
        *(ids, weights, bag_keys, cells, rows, words if padded is None else padded),
        POOLED=batch.pooled,
        HASHES=plan.has_hashing,
        SORTS=sorts,
        COUNTS_PADDING=counts_padding,
        BLOCK=BLOCK,
        **flags,
    )
    blocks = ceil_div(columns, BLOCK)
    if sorts:
        order, unsorted = cells.sort(stable=True)[1], (ids, weights, bag_keys, rows)
        bag_keys = torch.empty_like(bag_keys)
        rows = torch.empty_like(rows) if drops_repeats else rows
        arrays = (*unsorted, *placed, bag_keys, rows)
        _permute.launch(blocks, order, columns, *arrays, BLOCK=BLOCK, **flags)

    bag_of_id = find_runs(bag_keys, word_rows[OFFSETS]).run_of
    rows, order = rows.sort() if drops_repeats else (rows, bag_keys)
    slot_of = find_runs(rows).run_of if drops_repeats else bag_of_id
    counts = values.new_empty(2 * (bands.cells + 1) + len(deduplicated) + 1)
    _list_cells.launch(
        max(blocks, ceil_div(bands.cells + 1, BLOCK)),
        *(bag_keys, bag_of_id, rows, order, slot_of, columns, summary),
        *(plan.band_starts, len(deduplicated), bands.cells),
        *(word_rows[IDS], word_rows[PLACES], word_rows[SLOTS], word_rows[DISTINCT], counts),
        DROPS_REPEATS=drops_repeats,
        BLOCK=BLOCK,
    )
    return DeviceRouted(words, counts, summary, padded, keys, ends, lookup_ends)


def record_fault(batch: Batch, routed: DeviceRouted, record: Tensor, names: int) -> Tensor:
    """Describe any fault in `record`, unless that holds one. Return 1 or 0, on the device."""
    values, fault = batch.values, batch.values.new_empty(1)
    offsets = routed.ends if batch.offsets is None else batch.offsets[:1].to(values)
    _record_fault.launch(
        1,
        *(routed.summary, values, len(values), batch.lengths, routed.ends, offsets, batch.size),
        *(routed.keys, len(batch.keys), len(batch.names), routed.lookup_ends),
        *(names, record.data_ptr(), fault),
        warps=1,
    )
    return fault


@triton.jit
def _key_start(ends: tl.tensor, key: tl.tensor, size: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.load(ends + key * size - 1, live & (key * size > 0), 0)


@Kernel
def _bound_lookups(
    ends: tl.tensor,
    keys: tl.tensor,
    lookups: tl.int64,
    key_count: tl.int64,
    size: tl.int64,
    value_count: tl.int64,
    offsets: tl.tensor,
    has_offsets: tl.int64,
    expected: tl.tensor,
    has_expected: tl.int64,
    summary: tl.tensor,
    lookup_ends: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Write where each key's and each lookup's ids end, and the status of those."""
    lanes = tl.arange(0, BLOCK).to(tl.int64)
    status = tl.where(tl.load(offsets, has_offsets != 0, 0) != 0, _BAD_OFFSET * _KIND, VALID)
    for start in range(0, key_count + 1, BLOCK):
        key = start + lanes
        live = key <= key_count
        bound = _key_start(ends, key, size, live)
        tl.store(summary + 1 + key, bound, live)
        is_checked = live & (has_expected != 0)
        differs = is_checked & (tl.load(expected + key, is_checked, 0) != bound)
        found = tl.where(differs, _BAD_KEY_BOUND * _KIND + key, VALID)
        found = tl.where((key == key_count) & (bound != value_count), _BAD_TOTAL * _KIND, found)
        status = tl.minimum(status, tl.min(found))
    tl.store(summary, status)
    before = tl.full((), 0, tl.int64)
    for start in range(0, lookups, BLOCK):
        live = start + lanes < lookups
        key = tl.load(keys + start + lanes, live, 0)
        count = _key_start(ends, key + 1, size, live) - _key_start(ends, key, size, live)
        tl.store(lookup_ends + start + lanes, before + tl.cumsum(count), live)
        before += tl.sum(count)


@triton.jit
def _find_entries(
    entry: tl.tensor,
    live: tl.tensor,
    keys: tl.tensor,
    lookups: tl.tensor,
    lookup_ends: tl.tensor,
    ends: tl.tensor,
    size: tl.tensor,
    value_count: tl.tensor,
    POOLED: tl.constexpr,
) -> tl.tuple:
    """Return each entry's lookup, position among the values and output row, and if it has them."""
    lookup = owner_of(lookup_ends, lookups, entry, 1)
    begins, stops = tl.load(lookup_ends + lookup - 1, lookup > 0, 0), tl.load(lookup_ends + lookup)
    key = tl.load(keys + lookup)
    first = _key_start(ends, key, size, live)
    place = entry - begins
    position = first + place
    live &= (entry < stops) & (place >= 0) & (position >= 0) & (position < value_count)
    if POOLED:
        place = bag_of(ends + key * size, size, first, stops - begins, position, live)
    return lookup, position, place, live


@Kernel
def _place_ids(
    values: tl.tensor,
    value_count: tl.int64,
    lengths: tl.tensor,
    length_count: tl.int64,
    ends: tl.tensor,
    size: tl.int64,
    given_weights: tl.tensor,
    keys: tl.tensor,
    lookups: tl.int64,
    lookup_ends: tl.tensor,
    lookup_table: tl.tensor,
    tables: tl.tensor,
    band_starts: tl.tensor,
    cell_count: tl.int64,
    total_rows: tl.int64,
    status: tl.tensor,
    columns: tl.int64,
    ids: tl.tensor,
    weights: tl.tensor,
    bag_keys: tl.tensor,
    cells: tl.tensor,
    rows: tl.tensor,
    padded: tl.tensor,
    POOLED: tl.constexpr,
    WEIGHTED: tl.constexpr,
    HASHES: tl.constexpr,
    SORTS: tl.constexpr,
    DROPS_REPEATS: tl.constexpr,
    COUNTS_PADDING: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Check the lengths and the ids, and give each id its cell, its bag and its row."""
    entry = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    length = tl.load(lengths + entry, entry < length_count, 0)
    found = tl.where((length < 0) | (length > _MAX_IDS), _BAD_LENGTH * _KIND + entry, VALID)
    lookup, position, place, live = _find_entries(
        entry, entry < columns - 1, keys, lookups, lookup_ends, ends, size, value_count, POOLED
    )
    table = tables + tl.load(lookup_table + lookup) * _TABLE.words
    row, table_rows = tl.load(values + position, live, 0), tl.load(table + _TABLE.rows)
    if HASHES:
        hashed = (draw(tl.full((), 0, tl.int64), row) >> 1).to(tl.int64) % table_rows
        row = tl.where(tl.load(table + _TABLE.hashed) != 0, hashed, row)
    is_outside = live & ((row < 0) | (row >= table_rows))
    found = tl.min(tl.minimum(found, tl.where(is_outside, _BAD_ID * _KIND + entry, VALID)))
    tl.atomic_min(status, found, found < VALID)
    live &= ~is_outside
    if POOLED:
        is_padding = live & (row == tl.load(table + _TABLE.padding))
        live &= ~is_padding
        if COUNTS_PADDING:
            tl.atomic_add(padded + lookup * size + place, 1, is_padding)

    # With all tables laid end to end, a row's band is the last that starts at or before it.
    first_band = tl.load(table + _TABLE.first_band)
    row = tl.where(live, row, 0) + tl.load(band_starts + first_band)
    band = first_band
    if SORTS:
        last_band = first_band + tl.load(table + _TABLE.bands) - 1
        band = count_up_to(band_starts + 1, row, first_band, last_band, 1)
    cell = tl.load(table + _TABLE.first_cell) + lookup - tl.load(table + _TABLE.first_lookup)
    cell += (band - first_band) * tl.load(table + _TABLE.lookups)
    cell = tl.where(live, cell, cell_count)

    inside = entry < columns
    tl.store(ids + entry, row - tl.load(band_starts + band), inside)
    tl.store(bag_keys + entry, cell * _CELL + tl.where(live, place, 0), inside)
    if WEIGHTED:
        weight = tl.load(given_weights + position, live, 0)
        tl.store(weights + entry, weight.to(tl.int32, bitcast=True), inside)
    if SORTS:
        tl.store(cells + entry, cell, inside)
    if DROPS_REPEATS:
        is_listed = live & (tl.load(keys + lookups + band) != 0)
        tl.store(rows + entry, tl.where(is_listed, row, total_rows), inside)


@Kernel
def _permute(
    order: tl.tensor,
    columns: tl.int64,
    old_ids: tl.tensor,
    old_weights: tl.tensor,
    old_bag_keys: tl.tensor,
    old_rows: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    bag_keys: tl.tensor,
    rows: tl.tensor,
    WEIGHTED: tl.constexpr,
    DROPS_REPEATS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = at < columns
    old = tl.load(order + at, live, 0)
    tl.store(ids + at, tl.load(old_ids + old), live)
    tl.store(bag_keys + at, tl.load(old_bag_keys + old), live)
    if WEIGHTED:
        tl.store(weights + at, tl.load(old_weights + old), live)
    if DROPS_REPEATS:
        tl.store(rows + at, tl.load(old_rows + old), live)


@Kernel
def _list_cells(
    bag_keys: tl.tensor,
    bag_of_id: tl.tensor,
    rows: tl.tensor,
    order: tl.tensor,
    slot_of: tl.tensor,
    columns: tl.int64,
    status: tl.tensor,
    band_starts: tl.tensor,
    band_count: tl.int64,
    cell_count: tl.int64,
    ids: tl.tensor,
    places: tl.tensor,
    slots: tl.tensor,
    distinct: tl.tensor,
    counts: tl.tensor,
    DROPS_REPEATS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write each bag's output row, each id's slot, and where each cell and each band begins."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live, follows = at < columns, (at > 0) & (at < columns)
    bag = tl.load(bag_of_id + at, live, 0)
    opens = live & (bag != tl.load(bag_of_id + at - 1, follows, -1))
    tl.store(places + bag, tl.load(bag_keys + at, opens, 0) & (_CELL - 1), opens)
    if DROPS_REPEATS:
        slot, entry = tl.load(slot_of + at, live, 0), tl.load(order + at, live, 0)
        tl.store(slots + entry, slot, live)
        opens = live & (slot != tl.load(slot_of + at - 1, follows, -1))
        tl.store(distinct + slot, tl.load(ids + entry, opens, 0), opens)

    last = tl.where(tl.load(status) == VALID, columns - 1, 0).to(tl.int64)
    is_cell, is_band = at <= cell_count, at <= band_count
    first = count_up_to(bag_keys, at * _CELL - 1, at * 0, tl.where(is_cell, last, 0), 1)
    tl.store(counts + at, first, is_cell)
    tl.store(counts + cell_count + 1 + at, tl.load(bag_of_id + first), is_cell)
    listed = at * 0
    if DROPS_REPEATS:
        start = tl.load(band_starts + at, is_band, 0)
        listed += tl.load(slot_of + count_up_to(rows, start - 1, at * 0, is_band * last, 1))
    tl.store(counts + 2 * (cell_count + 1) + at, listed, is_band)


@Kernel
def _record_fault(
    summary: tl.tensor,
    values: tl.tensor,
    value_count: tl.int64,
    lengths: tl.tensor,
    ends: tl.tensor,
    offsets: tl.tensor,
    size: tl.int64,
    keys: tl.tensor,
    lookups: tl.int64,
    key_count: tl.int64,
    lookup_ends: tl.tensor,
    names: tl.int64,
    address: tl.int64,
    fault: tl.tensor,
) -> None:
    status = tl.load(summary)
    tl.store(fault, status != VALID)
    # Host memory is slow to read, so a valid batch leaves it alone.
    if status != VALID:
        lane = tl.arange(0, 1).to(tl.int64)
        record = (address + lane).to(tl.pointer_type(tl.int64))
        kind, at = status // _KIND + lane, status % _KIND + lane
        lookup, position, sample, is_id = _find_entries(
            at, kind == _BAD_ID, keys, lookups, lookup_ends, ends, size, value_count, True
        )
        is_length, is_bound = kind == _BAD_LENGTH, kind == _BAD_KEY_BOUND
        value = tl.load(values + position, is_id, 0) + tl.load(lengths + at, is_length, 0)
        value += tl.load(offsets + lane, kind == _BAD_OFFSET, 0)
        value += tl.load(summary + 1 + key_count + lane, kind == _BAD_TOTAL, 0)
        value += tl.load(summary + 1 + at, is_bound, 0) - tl.load(summary + at, is_bound, 0)
        index = tl.where(is_id, lookup, tl.where(is_bound, at - 1, at // tl.maximum(size, 1)))
        is_first = tl.load(record + _FAULT.kind) == 0
        tl.debug_barrier()
        tl.store(record + _FAULT.index, index, is_first)
        tl.store(record + _FAULT.sample, tl.where(is_id, sample, at - index * size), is_first)
        tl.store(record + _FAULT.found, value, is_first)
        tl.store(record + _FAULT.ids, value_count, is_first)
        tl.store(record + _FAULT.keys, key_count, is_first)
        tl.store(record + _FAULT.names, names, is_first)
        tl.store(record + _FAULT.kind, kind, is_first)
