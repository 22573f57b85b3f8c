"""A lower bound on the step time of any plan that fits in memory, under the cost model.

A piece loads its owner in three groups of stages (`stage_groups`). Call the most that one rank's
pieces add to a group its *peak*. A step is at least the load that all ranks have, plus the peaks.
Of any plan:

1. A peak is at least its group's mean load. So for any weight `x >= 0`, it is at least `x` means
   plus `1 - x` peaks. Means are sums over pieces, which makes each piece's part a price.
2. No piece is larger than a peak, or than the largest rank's memory. That gives each table a least
   price, in whole pieces of whole rows (`least_prices`).
3. Two pieces that are over half of a peak, or of that memory, cannot share a rank. So no more
   tables than ranks have such a piece, and the others pay the least price at half the limit.
4. A rank that is full in one group cannot be filled up in another. Count each piece's load in the
   second only up to its load in the first over some ratio `r`, and call what that leaves of the
   first its surplus. A rank whose surplus is `s` past `first peak - r * second peak` is at least
   `s / r` short of the second peak. So the second peak is at least its mean load plus the mean of
   those shortfalls, and each piece pays for the one that it would cause alone.
5. A table may be replicated instead, but all copies must fit in the spare memory. Charging for
   their bytes, and refunding all that are spare, can only lower the sum.

For the plans whose peaks lie in a box, each peak may be replaced by the end of its range that gives
less (`peak_bounds`). The boxes cover all peaks, so the least of their bounds holds for every plan.
Splitting the boxes with the least bounds raises it. Plans that exchange row norms pay a fixed time
for it, and are bounded apart from those that do not.

With replica groups the model is of one group. The work of summing gradients over the groups is
concave like the rest, so the argument is the same.
"""

from collections.abc import Sequence

import numpy as np

from planner.cost import work as w
from planner.cost.model import CostModel
from planner.cost.workload import Flags, Floats, Ints
from planner.search.least_prices import IMPOSSIBLE_S
from planner.search.peak_bounds import PeakBounds
from planner.search.stage_groups import GROUPS, IDS, OWN_WORK, RESULTS, group_sizes

# A rank that is full in the first group may have to idle in the second. The other four pairs added
# at most 0.15% on the published shapes, and doubled the time.
_FULL_AND_IDLE = (OWN_WORK, RESULTS), (IDS, OWN_WORK)
# A box is split in four until each of its sides is under this share of the step.
_PARTS, _PRECISION = 4, 5e-4
# A round splits fewer boxes the more curves of work each has to be priced on.
_MAX_ROUNDS, _MAX_BOXES_A_ROUND, _CURVES_A_ROUND = 32, 16, 400
# Each collection has boxes of its own, so where there are many they get a rougher bound.
_FEW_COLLECTIONS, _ROUGH_ROUNDS = 8, 4


def lower_bound_seconds(model: CostModel, room_bytes: Floats) -> float:
    """Return the bound. It holds for any rectangles and routes, whatever the constraints."""
    arrays = model.arrays
    # Beside the fixed time of many collections, that of the norms' exchange is not worth a search.
    if len(arrays.paths) > _FEW_COLLECTIONS or not arrays.needs_norms.any():
        return model.fixed_s + _bound(model, room_bytes, arrays.dim > 1, np.inf)
    without_norms = _bound(model, room_bytes, ~arrays.needs_norms, np.inf)
    with_norms = _bound(model, room_bytes, arrays.dim > 1, without_norms - model.norms_s)
    return model.fixed_s + min(without_norms, with_norms + model.norms_s)


def _bound(model: CostModel, room_bytes: Floats, splits_columns: Flags, enough_s: float) -> float:
    """Return a bound on the plans that split only some tables by columns. `enough_s` will do."""
    collection, sizes = model.arrays.collection, group_sizes(model)
    pairs: Sequence[tuple[int, int]] = _FULL_AND_IDLE
    rounds = _MAX_ROUNDS

    def of(tables: Ints, enough_s: float) -> float:
        bounds = PeakBounds(model, room_bytes, tables, sizes, splits_columns, pairs)
        fixed_s = model.fixed_s * len(tables) / len(collection)
        return _least_over_boxes(bounds, rounds, fixed_s, enough_s)

    together = of(np.arange(len(collection)), enough_s)
    if together >= enough_s or not collection.any():
        return together
    # Up to the update, which they share, each collection waits for its own peaks.
    sizes[:, [w.UPDATE_S, w.REPLICA_BYTES]] = 0
    if len(model.arrays.paths) > _FEW_COLLECTIONS:
        sizes = np.outer(np.arange(GROUPS) == OWN_WORK, sizes.sum(axis=0))
        pairs, rounds = (), _ROUGH_ROUNDS
    parts = (np.flatnonzero(collection == number) for number in range(collection.max() + 1))
    return max(together, sum(of(own, np.inf) for own in parts))


def _least_over_boxes(bounds: PeakBounds, rounds: int, fixed_s: float, enough_s: float) -> float:
    """Return the least bound of any box, after splitting the lowest for some rounds."""
    low, high = np.zeros((1, GROUPS)), np.full((1, GROUPS), IMPOSSIBLE_S)
    seconds, curves = bounds.of(low, high), len(bounds.heavy)
    for _ in range(rounds):
        start, stop = np.maximum(low, bounds.bottom), np.minimum(high, bounds.top)
        is_fine = (stop - start).max(axis=1) <= _PRECISION * (seconds + fixed_s)
        # Nothing is gained by raising a box above one that will not be split.
        count = (seconds < seconds[is_fine].min(initial=enough_s)).sum()
        if not count:
            break
        count = min(count, _MAX_BOXES_A_ROUND, max(_CURVES_A_ROUND // curves, 4))
        split = np.argsort(seconds, kind="stable")[:count]
        lows, highs = _split(low[split], high[split], start[split], stop[split])
        found = np.maximum(bounds.of(lows, highs), seconds[split].repeat(_PARTS))
        low, high, seconds = (
            np.concatenate([np.delete(old, split, axis=0), new])
            for old, new in ((low, lows), (high, highs), (seconds, found))
        )
    return float(seconds.min())


def _split(low: Floats, high: Floats, start: Floats, stop: Floats) -> tuple[Floats, Floats]:
    """Return the parts of boxes, cut across the side that is longest from `start` to `stop`."""
    group = (stop - start).argmax(axis=1)
    first, last, least, most = (a[np.arange(len(low)), group] for a in (start, stop, low, high))
    cuts = first[:, None] * (last / first)[:, None] ** (np.arange(1, _PARTS) / _PARTS)
    lows, highs = low.repeat(_PARTS, axis=0), high.repeat(_PARTS, axis=0)
    side = np.arange(len(lows)), group.repeat(_PARTS)
    lows[side], highs[side] = np.c_[least, cuts].ravel(), np.c_[cuts, most].ravel()
    return lows, highs
