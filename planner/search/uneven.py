"""Uneven cuts of one table, shaped by the load and the memory of the ranks."""

import numpy as np

from planner.cost import work as w
from planner.cost.demand import Flags, Floats, Ints, Records
from planner.cost.loads import Loads, Placed, price_pieces
from planner.cost.model import CostModel
from planner.search.cuts import CUT, cut_tables, edges_by_work
from planner.search.placing import allowed_ranks


def splits_rows_freely(model: CostModel, table: int) -> bool:
    """Whether a table may be cut into any row ranges, on any of its ranks."""
    return "row_wise" in (model.demands.each[table].constraints.sharding_types or ["row_wise"])


def level_rows(loads: Loads, table: int, weights: Floats, counts: list[int]) -> list[Placed]:
    """Return a table in row ranges that level the load, on each route and each count of ranks."""
    allowed = _ranks_for(loads, table, "row_wise")
    found = (
        _level(loads, whole, weights, count, allowed)
        for whole in (_wholes(loads.model, table) if allowed.any() else ())
        for count in counts
    )
    # A table that stays whole is one of the even cuts, if its constraints allow that.
    return [placed for placed in found if placed and len(placed.pieces) > 1]


def fit_columns(loads: Loads, table: int) -> list[Placed]:
    """Return a table in column ranges as wide as the emptiest ranks can take, on each route."""
    demands, allowed, found = loads.model.demands, _ranks_for(loads, table, "column_wise"), []
    rows, dim = demands.rows[table], demands.dim[table]
    least = demands.each[table].constraints.min_partition or 1
    fixed, per_column = rows * demands.held[:, table]
    for whole in _wholes(loads.model, table) if allowed.any() else ():
        buffers = whole.base[-1] + max(whole.extra[0, -1] - fixed - per_column * dim, 0)
        room = ((loads.free_bytes - fixed - buffers) // per_column).clip(0, dim - least) * allowed
        ranks = _roomy_ranks(-room, room * (room >= least), dim, 2)
        if ranks is not None and least * len(ranks) <= dim:
            pieces = np.repeat(whole.pieces, len(ranks))
            widths = _within(np.full(len(ranks), least), room[ranks], dim)
            pieces["rank"], pieces["width"], pieces["column"] = (
                ranks,
                widths,
                widths.cumsum() - widths,
            )
            found.append(_if_it_fits(loads, pieces))
    return [placed for placed in found if placed]


def _ranks_for(loads: Loads, table: int, layout: str) -> Flags:
    """Return the ranks over which a table may be spread in a layout, or in its one-host form."""
    model = loads.model
    types, allowed = (
        model.demands.each[table].constraints.sharding_types,
        allowed_ranks(model, table),
    )
    if types is None or layout in types:
        return allowed
    emptiest = (loads.free_bytes * allowed).reshape(-1, model.host_size).sum(axis=1).argmax()
    return (
        allowed
        & (np.arange(model.ranks) // model.host_size == emptiest)
        & (f"table_{layout}" in types)
    )


def _wholes(model: CostModel, table: int) -> list[Placed]:
    """Return the table in one piece, on each of its routes."""
    cuts = np.zeros(1 + (bool(model.demands.pooled[table]) and model.ranks > 1), CUT)
    cuts["table"], cuts["route"] = table, (w.ROWS, w.BAGS)[: len(cuts)]
    cuts["bands"] = cuts["strips"] = 1
    return cut_tables(model, cuts)


def _level(
    loads: Loads, whole: Placed, weights: Floats, count: int, allowed: Flags
) -> Placed | None:
    """Return a table cut into uneven row ranges that level the load, or `None` if it cannot fit.

    It takes `count` ranks, or as many more as memory calls for. `whole` is the table in one piece,
    of which nothing is in `loads`.
    """
    model, table, slots = loads.model, whole.table, loads.slots_of(whole.table)
    rows = int(model.demands.rows[table])
    row_bytes = float(model.demands.held_row_bytes(table, model.demands.dim[table]))
    buffers = max(whole.extra[0, -1] - rows * row_bytes, 0)
    pull = whole.extra[0] * weights[slots]
    pull[-1] = 0
    heights = pull @ loads.extra[slots] / (pull @ whole.extra[0] + 1e-300)
    free = (loads.free_bytes - whole.base[-1]) * allowed
    # The owner's buffers follow its share of the ids, which may be its share of the rows, or all.
    for room in (
        (free - 2 * (buffers > 0)) / (row_bytes + buffers / rows),
        (free - buffers) / row_bytes,
    ):
        room = np.floor(room).clip(0, rows)
        ranks = _roomy_ranks(heights, room, rows, count)
        if ranks is None:
            return None
        shares = _fill(heights[ranks], room[ranks] / rows)
        ranks, shares = ranks[shares > 0], shares[shares > 0]
        sizes = np.diff(edges_by_work(model, table, int(whole.pieces["route"][0]), shares))
        if (sizes > room[ranks]).any():
            sizes = _within(np.floor(shares * rows).astype(np.int64), room[ranks], rows)
        ranks, sizes = ranks[sizes > 0], sizes[sizes > 0]
        pieces = np.repeat(whole.pieces, len(sizes))
        pieces["rank"], pieces["stop"] = ranks, np.cumsum(sizes)
        pieces["start"] = pieces["stop"] - sizes
        if placed := _if_it_fits(loads, pieces):
            return placed
    return None


def _if_it_fits(loads: Loads, pieces: Records) -> Placed | None:
    (placed,) = price_pieces(loads.model, pieces, np.array([len(pieces)]))
    taken = placed.base[-1] + loads.spread(pieces["rank"], placed.extra)[-1]
    return placed if (taken <= loads.free_bytes).all() else None


def _roomy_ranks(heights: Floats, room: Floats, rows: int, count: int) -> Ints | None:
    """Return the `count` idlest ranks if they can hold `rows`, or else enough of the emptiest."""
    idlest = np.argsort(np.where(room > 0, heights, np.inf), kind="stable")[: min(count, rows)]
    if room[idlest].sum() >= rows:
        return np.sort(idlest)
    emptiest = np.argsort(-room, kind="stable")
    needed = int(np.searchsorted(room[emptiest].cumsum(), rows)) + 1
    return None if needed > len(room) else np.sort(emptiest[: max(needed, min(count, rows))])


def _fill(heights: Floats, most: Floats) -> Floats:
    """Return shares that add up to 1, each at most `most`, poured into the lowest heights."""
    heights = (heights - heights.min()).clip(max=1e6)
    marks = np.concatenate([heights, heights + most])
    order = np.argsort(marks, kind="stable")
    filling = np.repeat([1, -1], len(heights))[order].cumsum()
    poured = np.append(0, (filling[:-1] * np.diff(marks[order])).cumsum())
    return (np.interp(1, poured, marks[order]) - heights).clip(0, most)


def _within(sizes: Ints, room: Floats, rows: int) -> Ints:
    """Return `sizes`, with the rows that rounding left over given to whoever has room."""
    spare = room.astype(np.int64) - sizes
    return sizes + np.diff(np.minimum(spare.cumsum(), rows - sizes.sum()), prepend=0)
