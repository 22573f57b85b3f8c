"""A bound on plans whose peaks lie in a box. `lower_bound` has the argument, in parts 1-5."""

from collections.abc import Sequence
from itertools import product

import numpy as np

from planner.cost import work as w
from planner.cost.model import CostModel
from planner.cost.workload import Flags, Floats, Ints
from planner.search.bands import Bands, whole_loads
from planner.search.least_prices import IMPOSSIBLE_S, Pricing, least_prices
from planner.search.stage_groups import GROUPS, OWN_WORK

# The weights that a group's mean may have. Its peak gets the rest of 1.
_WEIGHTS = np.array([(*each, 1) for each in product([0, 0.5, 0.8, 1, 3], repeat=GROUPS)]).T
# Tables under this share of a rank's mean load are priced whole, which is their cheapest.
_LIGHT = 0.7


class PeakBounds:
    """Bounds on the time that some tables add to a step.

    Args:
        sizes: `[GROUPS, KINDS]`: what work adds to each group, on its owner alone.
        splits_columns: Whether each of the model's tables may be split by columns.
        full_and_idle: The pairs of groups to which part 4 is applied.

    Attributes:
        bottom: `[GROUPS]`: peaks that no plan is likely to be below.
        top: Likewise, peaks above which no table is limited.
        heavy: The tables that may be limited.
    """

    def __init__(
        self,
        model: CostModel,
        room_bytes: Floats,
        tables: Ints,
        sizes: Floats,
        splits_columns: Flags,
        full_and_idle: Sequence[tuple[int, int]],
    ) -> None:
        ranks, self._most_bytes = model.ranks, max(room_bytes.max(), 0)
        self._per_rank = np.append([1 / ranks] * GROUPS, 1)[:, None]
        tables, counts = np.unique(model.arrays.first_alike[tables], return_counts=True)
        loads = np.vstack([sizes, model.price - sizes.sum(axis=0) / ranks])
        sizes = np.vstack([sizes, np.arange(w.KINDS) == w.HELD_BYTES])
        whole, size = np.split(whole_loads(model, tables, np.vstack([loads, sizes])), 2, axis=2)
        whole[~model.arrays.pooled[tables], w.BAGS] = whole[~model.arrays.pooled[tables], w.ROWS]
        price, held = (whole @ self._per_rank)[..., 0], size[:, w.ROWS, -1]
        usual = size[np.arange(len(tables)), price[:, : w.REPLICATED].argmin(axis=1)]

        mean = np.append(counts @ usual[:, :-1] / ranks, self._most_bytes)
        self._places = np.append([ranks] * GROUPS, (2 * room_bytes > self._most_bytes).sum())
        self._is_crowded = counts @ (2 * usual > mean) > self._places
        reach = usual * np.where(self._is_crowded, 2, 1 / _LIGHT)
        is_likely = price <= 2 * price[:, : w.REPLICATED].min(axis=1, keepdims=True)
        likely = (size * is_likely[..., None])[:, : w.REPLICATED].max(axis=1)
        is_heavy = (np.maximum(reach, likely) > mean).any(axis=1)
        is_heavy[usual[:, OWN_WORK].argmax()] = True
        self.top = 2 * np.maximum(likely.max(axis=0), mean)[:-1]
        self.bottom = np.maximum(mean[:-1] / 2, self.top / (8 * ranks))
        heavy, self._counts, self._usual = tables[is_heavy], counts[is_heavy], usual[is_heavy]
        self.heavy = Bands(model, heavy, sizes, loads, splits_columns[heavy])

        replica = ranks * price[:, w.REPLICATED]
        replica[(held > room_bytes.min()) | (ranks == 1)] = IMPOSSIBLE_S
        gains = counts * (price[:, : w.REPLICATED].min(axis=1) - replica)
        spare_bytes, copies_bytes = room_bytes.sum() - counts @ held, held * (ranks - 1)
        byte_s = np.unique([0, _memory_price(gains, counts * copies_bytes, spare_bytes)])[:, None]
        replica = (replica + byte_s * copies_bytes)[..., None]
        self._replica = replica[:, None, is_heavy]

        # Where a group has no load, its weight makes no difference.
        self._weights = _WEIGHTS[:, (_WEIGHTS[~loads.any(axis=1)] == 1).all(axis=0)]
        self._parts = []
        for pricing in self._pricings(counts[:, None] * usual, full_and_idle):
            least = pricing.of(whole[None, ~is_heavy, : w.REPLICATED]).min(axis=1)
            least = np.minimum(least, replica[:, ~is_heavy])
            self._parts.append((pricing, counts[~is_heavy] @ least - byte_s * spare_bytes))

    def of(self, low: Floats, high: Floats) -> Floats:
        """Return a bound for each box, given their corners: `[boxes, GROUPS]`."""
        limits, bounds = np.c_[high, np.full(len(high), self._most_bytes)], []
        for pricing, light in self._parts:
            if pricing.ratio:
                allowance = (high[:, pricing.full] - pricing.ratio * low[:, pricing.idle]).clip(0)
                heavy = self._counts @ self._prices(limits, pricing, allowance)
            else:
                heavy = self._with_few_large(limits, pricing)
            peak = 1 - (pricing.weights / self._per_rank)[:-1]
            peaks = low @ peak.clip(min=0) + high @ peak.clip(max=0)
            bounds.append((heavy + light[:, None] + peaks).max(axis=(0, 2)))
        return np.max(bounds, axis=0)

    def _pricings(self, totals: Floats, pairs: Sequence[tuple[int, int]]) -> list[Pricing]:
        """Return the pricing for part 3, then for part 4. `totals` has each class's usual sizes."""
        pricings = [Pricing(self._weights * self._per_rank)]
        for full, idle in pairs:
            # Any ratio gives a bound. The best is about the least that much of the load has.
            ratios = totals[:, full] / (totals[:, idle] + 1e-300)
            order = np.argsort(ratios, kind="stable")
            below = totals[order, idle].cumsum()
            ratio = float(ratios[order[np.searchsorted(below, below[-1] / 50)]])
            if 1e-6 < ratio < 1e6:
                weights = _WEIGHTS[
                    :, (_WEIGHTS[idle] >= 1) & np.isin(_WEIGHTS, (0, 1, 3)).all(axis=0)
                ]
                pricings.append(Pricing(weights * self._per_rank, full, idle, ratio))
        return pricings

    def _prices(self, limits: Floats, pricing: Pricing, allowance: Floats | None = None) -> Floats:
        """Return `[prices of memory, boxes, heavy classes, prices]`."""
        return np.minimum(least_prices(self.heavy, limits, pricing, allowance), self._replica)

    def _with_few_large(self, limits: Floats, pricing: Pricing) -> Floats:
        """Return the heavy tables' least sum, if no rank has two pieces over half a limit."""
        prices = self._prices(limits, pricing)
        total = self._counts @ prices
        for kind in np.flatnonzero(self._is_crowded).tolist():
            places = self._places[kind]
            if (
                own := (2 * self._usual[:, kind] > limits[:, [kind]]) @ self._counts > places
            ).any():
                halved = self._prices(limits[own] / (1 + (np.arange(GROUPS + 1) == kind)), pricing)
                # The places go to the tables that gain most by one.
                order = np.argsort(prices[:, own] - halved, axis=2, kind="stable")
                large, small = (np.take_along_axis(a, order, 2) for a in (prices[:, own], halved))
                counts = self._counts[order]
                placed = np.diff(counts.cumsum(axis=2).clip(max=places), axis=2, prepend=0)
                least = (placed * large + (counts - placed) * small).sum(axis=2)
                total[:, own] = np.maximum(total[:, own], least)
        return total


def _memory_price(gains: Floats, costs: Floats, spare_bytes: float) -> float:
    """Return the seconds a byte at which the replicas that still gain fit in spare memory."""
    worthwhile = np.flatnonzero((gains > 0) & (costs > 0))
    rates = gains[worthwhile] / costs[worthwhile]
    order = np.argsort(-rates)
    over = np.flatnonzero(costs[worthwhile][order].cumsum() > spare_bytes)
    return float(rates[order[over[0]]]) if len(over) else 0.0
