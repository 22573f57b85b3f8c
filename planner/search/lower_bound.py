"""A lower bound on the step time of any plan that fits in memory, under the cost model.

A stage lasts at least as long as its mean load, so a plan costs at least the sum of its pieces'
prices. A table's pieces cover it, so they cost at least its area times the least price per area of
any of them. Larger pieces are cheaper per area, but they must fit on a rank, and everyone waits for
the owner of the largest. So the bound is the least, over the size of that largest piece, of the
prices that such pieces allow plus the wait that they cause.
"""

from typing import NamedTuple

import numpy as np

from planner.cost import work as w
from planner.cost.model import CostModel
from planner.cost.workload import Flags, Floats, Ints

# Sizes and shapes are searched on grids, and each cell is given the best that is true of any point.
_SIZE_STEP, _SHARE_STEP, _WIDTH_STEPS = 1.02, 2 ** (1 / 8), 24
# Any mix of "the mean rank" and "the owner of the largest piece" gives a valid bound.
_MIXES = np.array([0, 0.125, 0.25, 0.5, 0.75, 1])
_TABLES_AT_ONCE = 8


class _Cells(NamedTuple):
    """Ranges of piece shapes. `table` counts among the tables that were asked for.

    Attributes:
        total: `[KINDS, cells]`: the least work of a table whose cheapest piece lies in the cell.
        least: Likewise, of that one piece.
    """

    table: Ints
    total: Floats
    least: Floats


def lower_bound_seconds(model: CostModel, room_bytes: Floats) -> float:
    """Return the bound. It holds for any rectangles and routes, whatever the constraints."""
    collection, is_update = model.arrays.collection, np.arange(w.KINDS) == w.UPDATE_S
    tables = np.arange(len(collection))
    # A piece's size may count all stages, or only the one that is hardest to spread.
    sizes = model.size, model.size * is_update
    bounds = [_bound(model, tables, size, room_bytes) for size in sizes]
    if collection.any():
        # Up to the update, which they share, each collection waits for its own largest piece.
        parts = [tables[collection == number] for number in range(collection.max() + 1)]
        each = [_bound(model, own, model.size * ~is_update, room_bytes) for own in parts]
        bounds.append(np.sum(each, axis=0))
    without_norms, with_norms = np.max(bounds, axis=0).tolist()
    return model.fixed_s + min(without_norms, with_norms + model.norms_s)


def _bound(model: CostModel, tables: Ints, measure: Floats, room_bytes: Floats) -> Floats:
    """Return a bound on some tables' time: without pieces that exchange norms, and with them."""
    whole = _whole_work(model, tables)
    price, size = np.tensordot([model.price, measure], whole, axes=1)
    price[w.BAGS, ~model.arrays.pooled[tables]] = np.inf
    held = whole[w.HELD_BYTES, w.ROWS]
    replica_price = np.where(
        (held <= room_bytes.min()) & (model.ranks > 1), model.ranks * price[w.REPLICATED], np.inf
    )
    price, size = price[: w.REPLICATED], size[: w.REPLICATED]

    # Pieces up to a rank's mean load delay nobody, so `limits` begins there.
    mean = float(np.take_along_axis(size, price.argmin(axis=0)[None], 0).sum()) / model.ranks
    first = max(mean, size.max() / (2 * model.ranks), 1e-12)
    steps = int(np.log(max(size.max() / first, 1)) / np.log(_SIZE_STEP)) + 2
    limits = first * _SIZE_STEP ** np.arange(steps)
    is_heavy = (size.max(axis=0) > first) | (held > room_bytes.max())
    light_s = (price - _MIXES[:, None, None] * size / model.ranks).min(axis=1)[:, ~is_heavy]
    heavy_s = _least_prices(model, tables[is_heavy], measure, limits, room_bytes.max())

    # Replicas compete for the spare memory. A Lagrangian price on it keeps the bound valid.
    spare_bytes, replica_bytes = room_bytes.sum() - held.sum(), held * (model.ranks - 1)
    gains = price.min(axis=0)
    gains[is_heavy] = np.maximum(gains[is_heavy], np.nan_to_num(heavy_s[1, 0, :, -1], posinf=0))
    bounds = []
    for byte_price in (0, _memory_price(gains - replica_price, replica_bytes, spare_bytes)):
        replicas = replica_price + byte_price * replica_bytes
        total = np.minimum(light_s, replicas[~is_heavy]).sum(axis=1)[:, None]
        total = total + np.minimum(heavy_s, replicas[is_heavy, None]).sum(axis=2)
        bounds.append(
            total + np.outer(_MIXES, np.append(0, limits[:-1])) - byte_price * spare_bytes
        )
    return np.max(bounds, axis=(0, 2)).min(axis=1)


def _memory_price(gains: Floats, costs: Floats, spare_bytes: float) -> float:
    """Return the seconds a byte at which the replicas that still gain fit in spare memory."""
    worthwhile = np.flatnonzero((gains > 0) & (costs > 0))
    rates = gains[worthwhile] / costs[worthwhile]
    order = np.argsort(-rates)
    over = np.flatnonzero(costs[worthwhile][order].cumsum() > spare_bytes)
    return float(rates[order[over[0]]]) if len(over) else 0.0


def _least_prices(
    model: CostModel, tables: Ints, measure: Floats, limits: Floats, room_bytes: float
) -> Floats:
    """Return each table's least price given a largest piece: `[2, mixes, tables, limits]`.

    The first half is without pieces that need the norms' exchange, and the second with them.
    """
    least = np.full((2, len(_MIXES), len(tables), len(limits)), np.inf)
    for start in range(0, len(tables), _TABLES_AT_ONCE):
        cells = _list_cells(model, tables[start : start + _TABLES_AT_ONCE])
        fits = cells.least[w.HELD_BYTES] <= room_bytes
        price, size = (model.price @ cells.total)[fits], (measure @ cells.total)[fits]
        step = np.searchsorted(limits, (measure @ cells.least)[fits] * (1 - 1e-9))
        norms = cells.least[w.SHARES_NORMS, fits].astype(np.int64)
        for number, mix in enumerate(_MIXES):
            where = norms, number, start + cells.table[fits], step.clip(max=len(limits) - 1)
            np.minimum.at(least, where, price - mix * size / model.ranks)
    return np.minimum.accumulate(np.minimum.accumulate(least, axis=3), axis=0)


def _list_cells(model: CostModel, tables: Ints) -> _Cells:
    """Return cells that cover every shape. The first along each axis is the unsplit table's."""
    arrays = model.arrays
    shares = _SHARE_STEP ** -np.arange(np.log(4 * model.ranks) / np.log(_SHARE_STEP))
    grid = np.indices((len(tables), 2, len(shares) + 1, _WIDTH_STEPS + 1)).reshape(4, -1)
    dims, steps = arrays.dim[tables], np.arange(_WIDTH_STEPS + 1) / _WIDTH_STEPS
    widths = np.ceil(dims[:, None] ** (1 - steps**1.5) - 1e-9)
    widest, narrowest = np.c_[dims, widths - 1][grid[0], grid[3]], widths[grid[0], grid[3]]
    exists = (narrowest <= widest) & ((grid[1] == w.ROWS) | arrays.pooled[tables][grid[0]])
    (index, route, row, column), widest, narrowest = (
        a[..., exists] for a in (grid, widest, narrowest)
    )
    table, dim = tables[index], dims[index]
    most, fewest = np.append(1, shares)[row], np.append(shares, 0)[row]

    def work(share: Floats, width: Floats | Ints, where: Flags | slice = slice(None)) -> Floats:
        own, even = table[where], share[where] * ~arrays.has_statistics[table[where]]
        rows, splits = np.maximum(arrays.rows[own] * even, 1), (row[where] > 0, column[where] > 0)
        return model.work(
            w.Shapes(own, route[where], rows, width[where], share[where], even, *splits)
        )

    # A cell's upper corner is its cheapest per area, and its lower corner its smallest.
    upper = work(most, widest)
    total = upper / (most * widest / dim)
    # A piece that is over half of a table leaves a rest, which is at best one more piece.
    tall = (column == 0) & (row > 0) & (fewest >= 0.5)
    wide = (row == 0) & (column > 0) & (2 * narrowest >= dim)
    total[:, tall] = work(1.0 - most, widest, tall) + upper[:, tall]
    total[:, wide] = upper[:, wide] + work(most, dim - widest, wide)
    total[w.NORM_BYTES, wide] = 2 * work(most, dim / 2, wide)[w.NORM_BYTES]
    # Measured ids need not be spread like their distinct values, nor like the rows. So the work
    # that follows distinct ids is left out of the cells, and priced as if the table were whole.
    by_distinct = _whole_work(model, tables) - _whole_work(model, tables, distinct_share=0)
    total += (by_distinct * arrays.has_statistics[tables])[:, route, index]
    return _Cells(index, total, work(fewest, narrowest))


def _whole_work(model: CostModel, tables: Ints, *, distinct_share: float = 1) -> Floats:
    """Return `[KINDS, routes, tables]`."""
    arrays, table, routes = model.arrays, np.tile(tables, 3), np.repeat(range(3), len(tables))
    ones, no = np.ones(len(table)), np.zeros(len(table), dtype=bool)
    shape = arrays.rows[table], arrays.dim[table], ones, distinct_share * ones
    return model.work(w.Shapes(table, routes, *shape, no, no)).reshape(w.KINDS, 3, -1)
