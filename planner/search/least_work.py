"""The least that a table can cost, under any rectangles and routes, if no piece may be too large.

Work is concave in a piece's share of the ids and in its width. So where pieces differ in only one
of the two, the cheapest cut has as many of the largest as fit, and one more for the rest. Pieces
that are cut both ways cost at least their area times the least price per area of any that fits.

Work is known at some shares and interpolated between them, which for concave work errs low. Widths
are taken in ranges, with the size of the narrowest piece and the price of the widest. Each table,
route and range of widths is one *curve* of work against share.
"""

from typing import NamedTuple

import numpy as np

from planner.cost import work as w
from planner.cost.model import CostModel
from planner.cost.workload import Flags, Floats, Ints

# The price of a table that cannot be cut small enough. Unlike infinity, it may be multiplied by 0.
IMPOSSIBLE_S = 1e30
_SHARE_STEP, _WIDTH_STEPS = 2 ** (1 / 3), 24
# Rounding must not rule out a piece that is exactly at a limit.
_SLACK = 1 + 1e-9


class Pricing(NamedTuple):
    """Some ways to price a piece, from its *loads*: one in each group, then one on every rank.

    Attributes:
        weights: `[loads, prices]`, none negative.
        ratio: If not 0, a piece's load in group `idle` counts only up to its load in group `full`
            over `ratio`. What that leaves of the latter is its *surplus*. Surplus past an allowance
            counts as load in `idle` too, over `ratio`.
    """

    weights: Floats
    full: int = 0
    idle: int = 0
    ratio: float = 0

    def of(self, loads: Floats) -> Floats:
        """Return `[..., prices]` for `[..., loads]`, apart from surplus. It is concave."""
        if self.ratio:
            loads = loads.copy()
            loads[..., self.idle] = loads[..., self.idle].clip(
                max=loads[..., self.full] / self.ratio
            )
        return loads @ self.weights

    def of_surplus(self, seconds: Floats) -> Floats:
        """Return `[..., prices]` for surplus past the allowance."""
        return seconds.clip(0)[..., None] * (self.weights[self.idle] / self.ratio)


def whole_loads(model: CostModel, tables: Ints, measures: Floats, distinct: float = 1) -> Floats:
    """Return `[tables, routes, measures]` for tables in one piece. `measures` weigh the `KINDS`."""
    arrays, table, routes = model.arrays, np.repeat(tables, 3), np.tile(range(3), len(tables))
    ones, no = np.ones(len(table)), np.zeros(len(table), dtype=bool)
    shape = arrays.rows[table], arrays.dim[table], ones, distinct * ones
    work = model.work(w.Shapes(table, routes, *shape, no, no))
    return (work.T @ measures.T).reshape(len(tables), 3, len(measures))


class LeastWork:
    """Some tables' least prices, as a function of the limits on a piece.

    Args:
        sizes: `[limits, KINDS]`: the sizes that have limits, in each group and then in memory.
        loads: `[loads, KINDS]`: see `Pricing`.
        splits_columns: Whether each table may be split by columns.
    """

    def __init__(
        self, model: CostModel, tables: Ints, sizes: Floats, loads: Floats, splits_columns: Flags
    ) -> None:
        self._model, arrays = model, model.arrays
        index, route, column = np.indices((len(tables), 2, 1 + _WIDTH_STEPS)).reshape(3, -1)
        dims, steps = arrays.dim[tables], np.arange(1 + _WIDTH_STEPS) / _WIDTH_STEPS
        widths = np.ceil(dims[:, None] ** (1 - steps**1.5) - 1e-9)
        widest, narrowest = np.c_[dims, widths - 1][index, column], widths[index, column]
        exists = (narrowest <= widest) & ((route == w.ROWS) | arrays.pooled[tables][index])
        exists &= (column == 0) | splits_columns[index]
        self._table, self._route = tables[index[exists]], route[exists]
        widest, narrowest, dim = widest[exists], narrowest[exists], arrays.dim[self._table]
        # Each table and route has one curve of full width, and then its narrower ones.
        self._is_narrow = widest < dim
        self._wide = np.flatnonzero(widest == dim)

        count, rest = np.divmod(dim, widest)
        first, last = count * self._all_rows(widest), (rest > 0) * self._all_rows(rest.clip(1))
        # Norms alone cost less the more even the widths are.
        even = np.minimum(widest, dim / 2)
        first[w.NORM_BYTES], last[w.NORM_BYTES] = dim / even * self._all_rows(even)[w.NORM_BYTES], 0
        self._all_rows_loads = np.array([first.T, last.T]) @ loads.T
        self._all_rows_sizes = sizes @ self._all_rows(narrowest)

        points = int(np.log(4 * model.ranks) / np.log(_SHARE_STEP))
        self._shares = np.append(0, _SHARE_STEP ** np.arange(-points, 1.0))
        # The running maximum only removes rounding errors.
        self._sizes = np.maximum.accumulate(np.tensordot(sizes, self._by_share(narrowest), 1), 2)
        self._loads = np.tensordot(self._by_share(widest) * (dim / widest)[:, None], loads, (0, 1))
        # Measured ids need not be spread like their distinct values, nor like the rows. So the work
        # that follows distinct ids is left out of the curves, and priced for the whole table.
        self._is_measured = arrays.has_statistics[self._table]
        by_distinct = whole_loads(model, tables, loads) - whole_loads(model, tables, loads, 0)
        self._by_distinct = (by_distinct[index, route][exists] * self._is_measured[:, None])[
            self._wide
        ]

    def __len__(self) -> int:
        return len(self._table)

    def prices(self, limits: Floats, pricing: Pricing, allowance: Floats | None = None) -> Floats:
        """Return `[cases, tables, prices]`.

        Args:
            limits: `[cases, limits]`.
            allowance: `[cases]`: the surplus that is free. Pieces of some of the columns, and of
                some of the rows where ids are measured, are not charged for theirs.
        """
        wide, curves = self._wide, np.arange(len(self))
        fits = (self._all_rows_sizes <= limits[..., None] * _SLACK).min(axis=1)
        all_rows = np.where(fits[..., None], pricing.of(self._all_rows_loads).sum(0), IMPOSSIBLE_S)
        share = self._largest_share(limits)
        # The least price per area of anything but full-width pieces of up to `share`.
        other = np.minimum.reduceat(
            self._per_area(share, curves, pricing, self._is_narrow), wide, 1
        )
        share = share[:, wide]
        if allowance is not None:
            full, idle = self._all_rows_sizes[[[pricing.full], [pricing.idle]], wide]
            all_rows[:, wide] += pricing.of_surplus(
                full - pricing.ratio * idle - allowance[:, None]
            )
            share, beyond = self._within_allowance(share, pricing, allowance)
            other = np.minimum(other, beyond)
        rest = np.fmod(1, share, out=np.zeros_like(share), where=share > 0)
        rest_s = np.minimum(pricing.of(self._loads_at(rest, wide)), rest[..., None] * other)
        some_rows = (1 - rest[..., None]) * self._per_area(share, wide, pricing, True) + rest_s
        some_rows = np.minimum(some_rows, other) + pricing.of(self._by_distinct)
        least = np.minimum(some_rows, np.minimum.reduceat(all_rows, wide, axis=1))
        return np.minimum.reduceat(least, np.flatnonzero(self._route[wide] == w.ROWS), axis=1)

    def _largest_share(self, limits: Floats) -> Floats:
        """Return the most of its table's ids that a piece with some of the rows can have."""
        pairs = zip(self._sizes, limits.T, strict=True)
        share = np.min([self._share_at(sizes, limit[:, None]) for sizes, limit in pairs], axis=0)
        rows = self._model.arrays.rows[self._table]
        whole_rows = np.minimum(np.floor(share * rows * _SLACK), rows - 1) / rows
        return np.where(self._is_measured, share, whole_rows)

    def _within_allowance(
        self, most: Floats, pricing: Pricing, allowance: Floats
    ) -> tuple[Floats, Floats]:
        """Return a share whose surplus may be free, and the least price of each share beyond it."""
        wide, full = self._wide, self._sizes[pricing.full, self._wide]
        idle = self._sizes[pricing.idle][wide, np.searchsorted(self._shares, most)]
        free = allowance[:, None] + pricing.ratio * idle
        share = np.where(self._is_measured[wide], most, self._share_at(full, free).clip(max=most))
        # Past `share` the price is concave, so it rises at least as fast as its chord.
        rise = pricing.of(self._loads[wide, -1]) - pricing.of(self._loads_at(share, wide))
        rise += pricing.of_surplus(full[:, -1] - free * _SLACK)
        slope = rise / (1 - share).clip(1e-12)[..., None]
        return share, np.where((share < most)[..., None], slope, IMPOSSIBLE_S)

    def _share_at(self, sizes: Floats, limits: Floats) -> Floats:
        """Return the largest share at which each curve, `[curves, shares]`, is within its limit."""
        # One interpolation serves all curves, once they are scaled to 1 and laid end to end.
        offsets, top = 2 * np.arange(len(sizes)), sizes[:, -1]
        wanted = np.minimum(limits * _SLACK, top) / (top + 1e-300) + offsets
        known = sizes / (top + 1e-300)[:, None] + offsets[:, None]
        return np.interp(wanted, known.ravel(), np.tile(self._shares, len(sizes)))

    def _per_area(
        self, share: Floats, curves: Ints, pricing: Pricing, counts: Flags | bool
    ) -> Floats:
        price = pricing.of(self._loads_at(share, curves) / share.clip(1e-300)[..., None])
        price[~((share > 0) & counts)] = IMPOSSIBLE_S
        return price

    def _loads_at(self, share: Floats, curves: Ints) -> Floats:
        shares = self._shares
        above = np.searchsorted(shares, share).clip(1)
        part = (share - shares[above - 1]) / (shares[above] - shares[above - 1])
        low, high = self._loads[curves, above - 1], self._loads[curves, above]
        return low + part[..., None] * (high - low)

    def _all_rows(self, width: Floats) -> Floats:
        """Return `[KINDS, curves]`, for pieces with all of their table's rows."""
        ones, rows = np.ones(len(self)), self._model.arrays.rows[self._table]
        shape = rows, width, ones, ones, ones == 0, self._is_narrow
        return self._model.work(w.Shapes(self._table, self._route, *shape))

    def _by_share(self, width: Floats) -> Floats:
        """Return `[KINDS, curves, shares]`. A share of 0 is no piece, and has no work."""
        arrays, points = self._model.arrays, len(self._shares)
        table, route, width, is_narrow = (
            np.repeat(each, points) for each in (self._table, self._route, width, self._is_narrow)
        )
        share = np.tile(self._shares, len(self))
        even = share * ~arrays.has_statistics[table]
        shape = arrays.rows[table] * even, width, share, even, share > 0, is_narrow
        work = self._model.work(w.Shapes(table, route, *shape)) * (share > 0)
        return work.reshape(w.KINDS, len(self), points)
