"""Dynamic tables in plain torch. The Triton back end shares all but the work within buckets."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from planner.spec.buckets import BUCKET_ROWS, bucket_count
from sharding.kernels.dynamic import (
    ADMISSION_BITS,
    ADMITTED,
    BAND_NUMBERS,
    EVICTED,
    EXPIRED,
    MAX_COUNT,
    REFUSED,
    Buckets,
    NewRows,
    Numbered,
    Resolved,
    bucket_starts,
    digests_of,
    home_rows,
)
from sharding.kernels.hashing import draw, shift_right
from sharding.kernels.jobs import Ints, Records
from sharding.kernels.memory import Buffers, upload
from sharding.kernels.reference.weights import fill_uniform
from sharding.kernels.routing import Batch

# Each id is compared with a whole bucket, so this bounds the temporary memory.
_BLOCK_IDS = 2**14
# In place of a slot, for an id that was found expired and has been removed.
WAS_EXPIRED = -2


class Ids(NamedTuple):
    """Distinct ids of some tables, table by table, and how often each has come."""

    tables: Tensor
    ids: Tensor
    counts: Tensor

    def select(self, places: Tensor) -> "Ids":
        """Return those at some places."""
        return Ids(*(each[places] for each in self))


# Returns each id's slot, -1 or `WAS_EXPIRED`, and stamps the ids where a table's `now` is set.
Find = Callable[[Sequence[Buckets], Ids], Tensor]
# Takes new ids bucket by bucket, in the order in which they take slots, and each one's bucket as a
# number that ascends. Returns each one's slot or -1, and the stamp that the slot had.
Admit = Callable[[Sequence[Buckets], Ids, Tensor], tuple[Tensor, Tensor]]


def number(tables: Records, first_rows: Ints, batch: Batch, buffers: Buffers) -> Numbered:
    device = batch.values.device
    owners = np.repeat(np.arange(len(tables)), tables["lookups"])
    lookups = np.concatenate([each.first_lookup + np.arange(each.lookups) for each in tables])
    spans = np.stack([batch.key_bounds[batch.keys], batch.lookup_ids], axis=1)[lookups]
    places, span = _expand(spans, device)
    table, ids = upload(owners, device)[span], batch.values[places]

    # With all tables laid end to end, one search finds every id's band.
    capacities = np.ascontiguousarray(tables["capacity"])
    origins = capacities.cumsum() - capacities
    rows = home_rows(ids, upload(capacities, device)[table]) + upload(origins, device)[table]
    edges = upload(np.repeat(origins, tables["bands"]) + first_rows, device)
    band = torch.searchsorted(edges, rows, right=True) - 1
    distinct, place = _merge(Ids(band, ids, torch.ones_like(ids)))
    starts = torch.searchsorted(distinct.tables, torch.arange(len(first_rows) + 1, device=device))
    own_band = band - upload(np.ascontiguousarray(tables["first_band"]), device)[table]
    values = batch.values.index_put((places,), own_band * BAND_NUMBERS + place - starts[band])
    bounds = starts.cpu().numpy()
    pairs = torch.stack([distinct.ids, distinct.counts], dim=1)
    return Numbered(values, pairs, np.stack([bounds[:-1], np.diff(bounds)], axis=1))


def collect(distinct: Tensor, spans: Ints, out: Tensor) -> None:
    torch.index_select(distinct, 0, _expand(spans, distinct.device)[0], out=out)


def resolve(tables: Sequence[Buckets], distinct: Tensor, spans: Ints, buffers: Buffers) -> Resolved:
    return resolve_with(_find, _admit, tables, distinct, spans, buffers)


def resolve_with(
    find: Find,
    admit: Admit,
    tables: Sequence[Buckets],
    distinct: Tensor,
    spans: Ints,
    buffers: Buffers,
) -> Resolved:
    """Do `resolve` with some kernels. A call that only reads never waits for the device."""
    device, counts = distinct.device, np.zeros((len(tables), 4), np.int64)
    places, span = _expand(spans[:, 1:], device)
    asked = Ids(upload(spans[:, 0].copy(), device)[span], *distinct[places].T.contiguous())
    slots, admitted = distinct.new_empty(len(distinct), dtype=torch.int32), distinct.new_empty(2, 0)
    if not any(table.now for table in tables):
        slots[places] = find(tables, asked).int()
        return Resolved(slots, counts, admitted, counts[:, ADMITTED])

    merged, place = _merge(asked)
    found = find(tables, merged)
    fields = [(t.capacity, bucket_count(t.capacity), *t[-3:], t.oldest) for t in tables]
    capacity, buckets, seed, key, threshold, oldest = upload(np.array(fields).T.copy(), device)
    passes = shift_right(draw(key[merged.tables], merged.ids), 64 - ADMISSION_BITS)
    new = ((found < 0) & (passes < threshold[merged.tables])).nonzero()[:, 0]
    new = new[merged.counts[new].sort(descending=True, stable=True)[1]]
    table = merged.tables[new]
    bucket = home_rows(merged.ids[new], capacity[table]) // BUCKET_ROWS
    bucket = bucket.minimum(buckets[table] - 1) + (buckets.cumsum(0) - buckets)[table]
    bucket, order = bucket.sort(stable=True)
    new, table = new[order], table[order]
    taken, stamps = admit(tables, merged.select(new), bucket)

    totals = distinct.new_zeros(4, len(tables))
    totals[ADMITTED].index_add_(0, table, (taken >= 0).long())
    totals[REFUSED].index_add_(0, table, (taken < 0).long())
    totals[EVICTED].index_add_(0, table, (stamps >= oldest[table]).long())
    totals[EXPIRED].index_add_(0, table, ((stamps > 0) & (stamps < oldest[table])).long())
    totals[EXPIRED].index_add_(0, merged.tables, (found == WAS_EXPIRED).long())
    slots[places] = found.index_put_((new,), taken).clamp_(min=-1)[place].int()
    admitted = torch.stack([taken, draw(seed[table], merged.ids[new])])[:, taken >= 0]
    counts = totals.cpu().numpy().T
    return Resolved(slots, counts, admitted, counts[:, ADMITTED].cumsum() - counts[:, ADMITTED])


def start_rows(new: NewRows) -> None:
    slots, numbers = new.admitted
    values = numbers.new_empty(len(numbers), len(new.columns), dtype=torch.float32)
    fill_uniform(values, new.seed, numbers, new.columns, new.dim, new.span)
    new.weight.index_copy_(0, slots, values.to(new.weight.dtype))
    for tensor, start in new.state:
        tensor.index_fill_(0, slots, start)


def find_slots(
    ids: Tensor, held: Tensor, stamps: Tensor, capacity: int, oldest: Tensor | int
) -> Tensor:
    """Return each id's slot in a whole table, or -1. It reads no value, so it can be exported."""
    return _search(ids, held, stamps, _bucket_slots(ids, capacity), oldest)


def _search(
    ids: Tensor, held: Tensor, stamps: Tensor, slots: Tensor, oldest: Tensor | int
) -> Tensor:
    holds = (held[slots] == ids[:, None]) & (stamps[slots] >= oldest)
    return torch.where(holds, slots, -1).amax(1)


def _bucket_slots(ids: Tensor, capacity: int) -> Tensor:
    """Return the rows of each id's bucket. A short one repeats its last, to be as long as any."""
    starts, last = bucket_starts(ids, capacity)[:, None], BUCKET_ROWS * (bucket_count(capacity) - 1)
    offsets = torch.arange(capacity - last, device=ids.device)
    return starts + torch.where(starts == last, offsets, offsets.clamp(max=BUCKET_ROWS - 1))


def _blocks(tables: Sequence[Buckets], asked: Ids) -> list[tuple[Buckets, slice]]:
    """Return each table's ids, in blocks."""
    numbers = torch.arange(len(tables) + 1, device=asked.ids.device)
    edges = torch.searchsorted(asked.tables, numbers).tolist()
    return [
        (table, slice(start, min(start + _BLOCK_IDS, stop)))
        for table, first, stop in zip(tables, edges, edges[1:], strict=False)
        for start in range(first, stop, _BLOCK_IDS)
    ]


def _find(tables: Sequence[Buckets], asked: Ids) -> Tensor:
    found = torch.empty_like(asked.ids)
    for table, own in _blocks(tables, asked):
        ids = asked.ids[own]
        candidates = _bucket_slots(ids, table.capacity) - table.first_row
        slots = _search(ids, table.ids, table.stamps, candidates, 1 if table.now else table.oldest)
        if table.now:
            is_held = (slots >= 0) & (table.stamps[slots] >= table.oldest)
            has_expired, hit = (slots >= 0) & ~is_held, slots[is_held]
            counts = (table.stamps[hit] & MAX_COUNT) + asked.counts[own][is_held]
            table.stamps[hit] = table.now | counts.clamp(max=MAX_COUNT)
            table.stamps[slots[has_expired]] = table.digests[slots[has_expired]] = 0
            slots[has_expired] = WAS_EXPIRED
        found[own] = slots
    return found


def _admit(tables: Sequence[Buckets], new: Ids, buckets: Tensor) -> tuple[Tensor, Tensor]:
    taken, stamps = torch.empty_like(new.ids), torch.empty_like(new.ids)
    for table, own in _blocks(tables, new):
        ids, last = new.ids[own], BUCKET_ROWS * (bucket_count(table.capacity) - 1)
        _, bucket, sizes = buckets[own].unique_consecutive(return_inverse=True, return_counts=True)
        firsts = sizes.cumsum(0) - sizes
        rank = torch.arange(len(ids), device=ids.device) - firsts[bucket]
        slots = _bucket_slots(ids[firsts], table.capacity)
        room = torch.where(slots[:, 0] == last, slots.shape[1], BUCKET_ROWS)
        slots -= table.first_row
        is_repeat = torch.arange(slots.shape[1], device=ids.device) >= room[:, None]
        ages = table.stamps[slots].masked_fill_(is_repeat, table.now)
        order = table.ids[slots].where(ages > 0, 0).argsort(dim=1, stable=True)
        order = order.gather(1, ages.gather(1, order).argsort(dim=1, stable=True))
        place = order[bucket, rank.clamp(max=slots.shape[1] - 1)]
        fits = (rank < slots.shape[1]) & (ages[bucket, place] < table.now)
        taken[own] = slots[bucket, place].where(fits, -1)
        stamps[own] = ages[bucket, place].where(fits, 0)
        slots, ids = taken[own][fits], ids[fits]
        table.ids[slots], table.digests[slots] = ids, digests_of(ids)
        table.stamps[slots] = table.now | new.counts[own][fits].clamp(max=MAX_COUNT)
    return taken, stamps


def _expand(spans: Ints, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return every index within some (start, length) spans, and the span of each."""
    lengths, total = np.ascontiguousarray(spans[:, 1]), int(spans[:, 1].sum())
    span = torch.repeat_interleave(upload(lengths, device), output_size=total)
    shifts = upload(spans[:, 0] - (lengths.cumsum() - lengths), device)
    return torch.arange(total, device=device) + shifts[span], span


def _merge(given: Ids) -> tuple[Ids, Tensor]:
    """Return each table's ids once and ascending, with summed counts, and where each one went."""
    order = given.ids.argsort()
    order = order[given.tables[order].argsort(stable=True)]
    tables, ids, counts = given.select(order)
    is_first = torch.ones_like(ids, dtype=torch.bool)
    is_first[1:] = (ids[1:] != ids[:-1]) | (tables[1:] != tables[:-1])
    firsts, place = is_first.nonzero()[:, 0], is_first.cumsum(0) - 1
    counts = torch.zeros_like(firsts).index_add_(0, place, counts)
    return Ids(tables[firsts], ids[firsts], counts), torch.empty_like(place).index_put_(
        (order,), place
    )
