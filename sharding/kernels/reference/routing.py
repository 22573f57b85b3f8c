"""Routing in plain torch, with a fixed number of host reads whatever the number of tables."""

import numpy as np
import torch
from torch import Tensor

from sharding.kernels.hashing import hash_rows
from sharding.kernels.jobs import Flags, Ints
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


def route(bands: Bands, batch: Batch, deduplicated: Flags, buffers: Buffers) -> Routed | None:
    device = batch.values.device

    def put(array: Ints | Flags) -> Tensor:
        return torch.tensor(np.ascontiguousarray(array), device=device)

    tables, counts = bands.tables, batch.lookup_ids
    total = int(counts.sum())
    lookup = torch.repeat_interleave(put(counts), output_size=total)
    table = put(np.repeat(np.arange(len(tables)), tables["lookups"]))[lookup]
    place = torch.arange(total, device=device) - put(counts.cumsum() - counts)[lookup]
    position = place + put(batch.key_bounds[batch.keys])[lookup]
    ids, rows = batch.values[position], put(tables["rows"])[table]
    ids = torch.where(put(tables["hashed"] != 0)[table], hash_rows(ids, rows), ids)
    if ((ids < 0) | (ids >= rows)).any():
        return None
    if batch.pooled:
        bag = torch.repeat_interleave(batch.lengths, output_size=len(batch.values))
        place = bag[position] % max(batch.size, 1)
        kept = (ids != put(tables["padding"])[table]).nonzero()[:, 0]
        lookup, table, place, position, ids = (
            each[kept] for each in (lookup, table, place, position, ids)
        )

    # With all tables laid end to end, one search finds every id's band.
    table_starts = tables["rows"].cumsum() - tables["rows"]
    band_starts = put(np.repeat(table_starts, tables["bands"]) + bands.first_rows)
    row = ids + put(table_starts)[table]
    band = torch.searchsorted(band_starts, row, right=True) - 1
    origins = tables["first_cell"] - tables["first_band"] * tables["lookups"]
    cell = (
        put(origins - tables["first_lookup"])[table] + band * put(tables["lookups"])[table] + lookup
    )
    cell, order = cell.sort(stable=True)
    row, band, place, position = (each[order] for each in (row, band, place, position))

    opens_bag = torch.ones_like(cell, dtype=torch.bool)
    opens_bag[1:] = (cell[1:] != cell[:-1]) | (place[1:] != place[:-1])
    offsets = opens_bag.nonzero()[:, 0]
    repeating = put(deduplicated)[band].nonzero()[:, 0]
    distinct, slots = row[repeating].unique(return_inverse=True)
    band_distinct = torch.searchsorted(distinct, band_starts)
    distinct_band = torch.searchsorted(band_starts, distinct, right=True) - 1

    words = buffers.take((WORD_ROWS, total + 1), torch.int32)
    words[IDS, : len(row)] = row - band_starts[band]
    words[SLOTS, repeating] = (slots - band_distinct[band[repeating]]).int()
    words[DISTINCT, : len(distinct)] = distinct - band_starts[distinct_band]
    words[OFFSETS, : len(offsets)] = offsets
    words[OFFSETS, len(offsets)] = len(row)
    words[PLACES, : len(offsets)] = place[offsets]
    if batch.bag_weights is not None:
        words[WEIGHTS, : len(row)] = batch.bag_weights[position].view(torch.int32)
    cell_ids = torch.searchsorted(cell, torch.arange(bands.cells + 1, device=device))
    return Routed(
        words,
        cell_ids.cpu().numpy(),
        torch.searchsorted(offsets, cell_ids).cpu().numpy(),
        np.append(band_distinct.cpu().numpy(), len(distinct)),
        batch.bag_weights is not None,
    )
