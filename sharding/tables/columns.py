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
    """Return each table's values combined, in rank order, over all pieces of each row.

    Collective: one exchange for all tables. Ranks that hold the same row must both list it.
    """
    context = tables[0].placement.context
    edges = []
    for table in tables:
        first, pieces = table.placement.piece.rows.start, table.placement.pieces
        spans = [
            pieces[rank].rows if rank in pieces else range(0) for rank in range(context.world_size)
        ]
        wanted = [[span.start - first, span.stop - first] for span in spans]
        edges.append(torch.searchsorted(table.rows, table.rows.new_tensor(wanted)))
    shared = [[slice(*pair) for pair in rank] for rank in torch.stack(edges, dim=1).tolist()]

    parts = [
        [table.values[rows] for table, rows in zip(tables, shared[rank], strict=True)]
        for rank in range(context.world_size)
    ]
    send_buffer = torch.cat([part.flatten() for rank in context.others for part in parts[rank]])
    sizes = [
        4 * sum(part.numel() for part in own) * (rank != context.rank)
        for rank, own in enumerate(parts)
    ]
    recv_buffer = torch.empty_like(send_buffer)
    context.results.all_to_all(send_buffer, sizes, recv_buffer, sizes, what)()

    totals, position = [torch.full_like(table.values, start) for table in tables], 0
    for rank, own in enumerate(parts):
        for total, rows, part in zip(totals, shared[rank], own, strict=True):
            if rank != context.rank:
                part = recv_buffer[position : position + part.numel()].view_as(part)
                position += part.numel()
            total[rows] = combine(total[rows], part)
    return totals
