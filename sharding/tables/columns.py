"""Share one value a row among the ranks that hold different columns of that row."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sharding.tables.info import Placement


class RowValues(NamedTuple):
    """FP32 `[rows, k]` for some sorted rows of this rank's piece of a table."""

    placement: Placement
    rows: Tensor
    values: Tensor


def reduce_over_columns(
    tables: Sequence[RowValues],
    combine: Callable[[Tensor, Tensor], Tensor],
    start: float,
    what: str,
) -> list[Tensor]:
    """Return each table's values combined, in rank order, over its group's pieces of each row.

    Collective: one exchange for all tables, which have the same replica groups. Ranks that hold the
    same row must both list it.
    """
    context, groups = tables[0].placement.context, tables[0].placement.groups
    edges = []
    for table in tables:
        first, pieces = table.placement.piece.rows.start, table.placement.pieces
        spans = [
            pieces[rank].rows if rank in pieces and rank in groups.ranks else range(0)
            for rank in range(context.world_size)
        ]
        wanted = [[span.start - first, span.stop - first] for span in spans]
        edges.append(torch.searchsorted(table.rows, table.rows.new_tensor(wanted)))
    shared = [[slice(*pair) for pair in rank] for rank in torch.stack(edges, dim=1).tolist()]

    parts = [
        [table.values[rows] for table, rows in zip(tables, shared[rank], strict=True)]
        for rank in range(context.world_size)
    ]
    # Both ends of a pair list the same rows, so each sends as much as it receives.
    sent = [torch.cat([part.flatten() for part in own]) for own in parts]
    received = context.exchange_tensors(sent, [each.shape for each in sent], what, groups.results)

    totals = [torch.full_like(table.values, start) for table in tables]
    for message, own, spans_of_rank in zip(received, parts, shared, strict=True):
        theirs = message.split([part.numel() for part in own])
        for total, rows, part in zip(totals, spans_of_rank, theirs, strict=True):
            total[rows] = combine(total[rows], part.view_as(total[rows]))
    return totals
