"""The least that a table can cost, under any rectangles and routes, if no piece may be too large.

A table is one band or several (`bands`). A band's price is concave in its share of the ids, so the
cheapest stack of full-width bands has as many of the largest as fit, and one more for the rest.
Narrower bands may take the place of any part of that, at their least price per share.
"""

from typing import NamedTuple

import numpy as np

from planner.cost import work as w
from planner.cost.workload import Floats
from planner.search.bands import SLACK, Bands

# The price of a table that cannot be cut small enough. Unlike infinity, it may be multiplied by 0.
IMPOSSIBLE_S = 1e30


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
        """Return `[..., prices]` for `[pieces, ..., loads]`, apart from surplus. It is concave."""
        total = loads.sum(axis=0)
        if self.ratio:
            counted = np.minimum(loads[..., self.idle], loads[..., self.full] / self.ratio)
            total[..., self.idle] = counted.sum(axis=0)
        return total @ self.weights

    def of_surplus(self, seconds: Floats) -> Floats:
        """Return `[..., prices]` for surplus past the allowance."""
        return np.maximum(seconds, 0)[..., None] * (self.weights[self.idle] / self.ratio)


def least_prices(
    bands: Bands, limits: Floats, pricing: Pricing, allowance: Floats | None = None
) -> Floats:
    """Return `[cases, tables, prices]`.

    Args:
        limits: `[cases, sizes]`: the most that a piece may have of each of the bands' sizes.
        allowance: `[cases]`: the surplus that is free. Narrow bands are not charged for theirs,
            nor is one of several bands where ids are measured.
    """
    wide, share = bands.wide, bands.largest_shares(limits)
    fits = (bands.all_rows_sizes <= limits[..., None] * SLACK).min(axis=1)
    one_band = np.where(fits[..., None], pricing.of(bands.all_rows_loads), IMPOSSIBLE_S)
    rates = _per_share(pricing.of(bands.loads_at(share, np.arange(len(bands)))), share)
    share, rate = share[:, wide], rates[:, wide]
    # `other` is the least price per share of anything but full-width bands of up to `share`.
    rates[:, wide] = IMPOSSIBLE_S
    other = np.minimum.reduceat(rates, wide, axis=1)
    if allowance is not None:
        full, idle = bands.all_rows_sizes[[[pricing.full], [pricing.idle]], wide]
        one_band[:, wide] += pricing.of_surplus(full - pricing.ratio * idle - allowance[:, None])
        share, rate, beyond = _within_allowance(bands, share, pricing, allowance)
        other = np.minimum(other, beyond)
    rest = _rest(share)
    rest_s = np.minimum(pricing.of(bands.loads_at(rest, wide)), rest[..., None] * other)
    several = np.minimum((1 - rest[..., None]) * rate + rest_s, other)
    several += pricing.of(bands.by_distinct)
    least = np.minimum(several, np.minimum.reduceat(one_band, wide, axis=1))
    return np.minimum.reduceat(least, np.flatnonzero(bands.route[wide] == w.ROWS), axis=1)


def _within_allowance(
    bands: Bands, most: Floats, pricing: Pricing, allowance: Floats
) -> tuple[Floats, Floats, Floats]:
    """Return a share whose surplus may be free, and the least price per share up to it and past it.

    Args:
        most: `[cases, wide]`: the largest share that a full-width band can have.
    """
    wide, full = bands.wide, bands.sizes[pricing.full, bands.wide]
    idle = bands.sizes[pricing.idle][wide, np.searchsorted(bands.shares, most)]
    free = allowance[:, None] + pricing.ratio * idle
    share = np.where(bands.is_measured[wide], most, np.minimum(bands.share_at(full, free), most))
    price = pricing.of(bands.loads_at(share, wide))
    # Past `share` the price is concave, so it rises at least as fast as its chord.
    rise = pricing.of(bands.loads_at(np.ones((1, len(wide))), wide)) - price
    rise += pricing.of_surplus(full[:, -1] - free * SLACK)
    return share, _per_share(price, share), _per_share(rise, (1 - share) * (share < most))


def _rest(share: Floats) -> Floats:
    """Return what is left of a table after as many bands of this share as it has room for."""
    return np.fmod(1, share, out=np.zeros_like(share), where=share > 0)


def _per_share(prices: Floats, share: Floats) -> Floats:
    share = share[..., None]
    return np.divide(prices, share, out=np.full_like(prices, IMPOSSIBLE_S), where=share > 0)
