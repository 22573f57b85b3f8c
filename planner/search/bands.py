"""The least work of a *band*: a range of a table's rows, whole or cut into ranges of columns.

The cost model cuts a table at every row edge, so any rectangles are a stack of bands. Work is
concave in width, so a band's cheapest cut has as many of its widest piece as fit, and one more for
the rest. Widths are taken in ranges, with the size of the narrowest and the work of the widest.

Each table, route and range of widths has a *curve*: a band's work against its share of the ids. It
is known at some shares and interpolated between them, which for concave work errs low.
"""

import numpy as np

from planner.cost import work as w
from planner.cost.model import CostModel
from planner.cost.workload import Flags, Floats, Ints

# The shares, and the ranges of widths, that there are in each halving.
_STEPS = 3
# Rounding must not rule out a piece that is exactly at a limit.
SLACK = 1 + 1e-9


def whole_loads(model: CostModel, tables: Ints, measures: Floats, distinct: float = 1) -> Floats:
    """Return `[tables, routes, measures]` for tables in one piece. `measures` weigh the `KINDS`."""
    arrays, table, routes = model.arrays, np.repeat(tables, 3), np.tile(range(3), len(tables))
    ones, no = np.ones(len(table)), np.zeros(len(table), dtype=bool)
    shape = arrays.rows[table], arrays.dim[table], ones, distinct * ones
    work = model.work(w.Shapes(table, routes, *shape, no, no))
    return (work.T @ measures.T).reshape(len(tables), 3, len(measures))


class Bands:
    """Some tables' curves. Loads come in two parts: of a band's widest pieces, and of the rest.

    Args:
        sizes: `[sizes, KINDS]`: the ways to measure a band's widest piece.
        loads: `[loads, KINDS]`: the ways to measure the band.
        splits_columns: Whether each table may be cut into columns.

    Attributes:
        wide: The curves of full width. Each is followed by the narrower of its table and route.
        all_rows_sizes: `[sizes, curves]`, for a band that is the whole table.
        all_rows_loads: Likewise, `[2, curves, loads]`.
        sizes: `[sizes, curves, shares]`, for a band that is one of several.
        by_distinct: `[1, wide, loads]`: what the curves of several bands leave out of a table.
    """

    def __init__(
        self, model: CostModel, tables: Ints, sizes: Floats, loads: Floats, splits_columns: Flags
    ) -> None:
        self._model, arrays = model, model.arrays
        # A range has the widths that call for about as many pieces, each on a rank of its own.
        dims, most = arrays.dim[tables], model.ranks if splits_columns.any() else 1
        counts = np.unique(np.ceil(np.geomspace(1, most, 2 + int(_STEPS * np.log2(most))) / SLACK))
        index, route, column = np.indices((len(tables), 2, len(counts))).reshape(3, -1)
        widths = np.ceil(dims[:, None] / counts)
        widest, narrowest = np.c_[dims, widths - 1][index, column], widths[index, column]
        exists = (narrowest <= widest) & ((route == w.ROWS) | arrays.pooled[tables][index])
        exists &= (column == 0) | splits_columns[index]
        index, self.route, widest, narrowest = (
            a[exists] for a in (index, route, widest, narrowest)
        )
        self._table, dim = tables[index], dims[index]
        self.wide, self.is_measured = (
            np.flatnonzero(widest == dim),
            arrays.has_statistics[self._table],
        )

        points = int(_STEPS * np.log2(4 * model.ranks))
        self.shares = np.append(0, 2 ** (np.arange(-points, 1) / _STEPS))
        count, rest = np.divmod(dim, widest)
        even = dim / (count + (rest > 0))
        least, first, last, norms = self._work(np.array([narrowest, widest, rest.clip(1), even]))
        first, last = first * count[:, None], last * (rest > 0)[:, None]
        # Norms alone cost less the fewer and the more even the widths are.
        first[w.NORM_BYTES] = norms[w.NORM_BYTES] * (dim / even)[:, None]
        last[w.NORM_BYTES] = 0
        size, load = np.tensordot(sizes, least, 1), np.tensordot([first, last], loads, (1, 1))
        self.all_rows_sizes, self.all_rows_loads = size[..., -1], load[:, :, -1]
        # The running maximum only removes rounding errors.
        self.sizes, self._loads = np.maximum.accumulate(size[..., :-1], axis=2), load[:, :, :-1]

        # Measured ids need not be spread like their distinct values, nor like the rows. So the work
        # that follows distinct ids is left out of the curves, and priced for the whole table.
        by_distinct = whole_loads(model, tables, loads) - whole_loads(model, tables, loads, 0)
        self.by_distinct = (by_distinct[index, self.route] * self.is_measured[:, None])[
            None, self.wide
        ]

    def __len__(self) -> int:
        return len(self._table)

    def largest_shares(self, limits: Floats) -> Floats:
        """Return the most that one of several bands can have, given `[cases, sizes]`."""
        pairs = zip(self.sizes, limits.T, strict=True)
        share = np.min([self.share_at(sizes, limit[:, None]) for sizes, limit in pairs], axis=0)
        rows = self._model.arrays.rows[self._table]
        return np.where(self.is_measured, share, _in_whole_rows(share, rows))

    def share_at(self, sizes: Floats, limits: Floats) -> Floats:
        """Return the largest share at which each of `[curves, shares]` is within its limit."""
        # One interpolation serves all curves, once they are scaled to 1 and laid end to end.
        offsets, top = 2 * np.arange(len(sizes)), sizes[:, -1]
        wanted = np.minimum(limits * SLACK, top) / (top + 1e-300) + offsets
        known = sizes / (top + 1e-300)[:, None] + offsets[:, None]
        return np.interp(wanted, known.ravel(), np.tile(self.shares, len(sizes)))

    def loads_at(self, share: Floats, curves: Ints) -> Floats:
        """Return `[2, cases, curves, loads]`, given `[cases, curves]`."""
        shares = self.shares
        above = np.maximum(np.searchsorted(shares, share), 1)
        part = (share - shares[above - 1]) / (shares[above] - shares[above - 1])
        low, high = self._loads[:, curves, above - 1], self._loads[:, curves, above]
        return low + part[..., None] * (high - low)

    def _work(self, widths: Floats) -> Floats:
        """Return `[widths, KINDS, curves, points]`: a piece at each share, then with all rows."""
        arrays, point = self._model.arrays, np.arange(len(self.shares) + 1)
        grid = self._table[:, None], self.route[:, None], widths[..., None], point
        table, route, width, point = (each.ravel() for each in np.broadcast_arrays(*grid))
        share, splits_rows = np.append(self.shares, 1)[point], point < len(self.shares)
        even = share * ~(arrays.has_statistics[table] & splits_rows)
        shape = (
            arrays.rows[table] * even,
            width,
            share,
            even,
            splits_rows,
            width < arrays.dim[table],
        )
        # A share of 0 is no piece, and has no work.
        work = self._model.work(w.Shapes(table, route, *shape)) * (share > 0)
        return work.reshape(w.KINDS, *widths.shape, -1).swapaxes(0, 1)


def _in_whole_rows(share: Floats, rows: Ints) -> Floats:
    """Return a share rounded down to whole rows, and to fewer than all."""
    return np.minimum(np.floor(share * rows * SLACK), rows - 1) / rows
