"""The limits on a piece's size that promise one collection the shortest step.

Under given limits each heavy table takes its cheapest sharding option. The step is then estimated
without placing anything, as the options' prices plus the wait for the largest pieces.
"""

from itertools import product

import numpy as np

from planner.cost.workload import Floats, Ints, Records
from planner.search.stage_groups import RESULTS

# The limits that are tried for each group of stages, in mean loads of a rank.
_LIMITS = np.array(
    list(
        product(
            (0.85, 1, 1.1, 1.2, 1.3, 1.45, 1.6, 1.8, 2.2, np.inf),
            (0.7, 0.8, 0.9, 0.95, 1, 1.05, 1.1, 1.15, 1.25, 1.35, 1.5, 1.7, 2, np.inf),
            (0.6, 1, np.inf),
        )
    )
)
_MAX_LIMITS_TIMES_OPTIONS = 1_000_000
# What a second over a limit counts for: enough that the limit is kept wherever it can be.
STRICT_PENALTY = 1e3


def promising_excesses(
    options: Records, counts: Ints, means: Floats, light: Floats, *, ranks: int, most: int
) -> Floats:
    """Return `[limits, options]`: the seconds by which options exceed the `most` promising limits.

    Args:
        options: Those of the heavy classes, in order. `counts` has the tables that each stands for.
        means: `[GROUPS]`: a rank's mean load, of which `light` is from the other classes.
    """
    # Light tables fill a rank up to the mean load of results, which adds to its other loads.
    gaps = (means[RESULTS] - options["sizes"][:, RESULTS]).clip(0, 2 * light[RESULTS])
    filling = np.outer(gaps, light / (light[RESULTS] + 1e-30))
    filling[:, RESULTS] = 0
    limits = _LIMITS[:: 1 + len(_LIMITS) * len(options) // _MAX_LIMITS_TIMES_OPTIONS] * means
    pairs = zip((options["sizes"] + filling).T, limits.T, strict=True)
    excess = np.sum([np.maximum(size - limit[:, None], 0) for size, limit in pairs], axis=0)
    choices = _cheapest(options, ranked_prices(options) + STRICT_PENALTY * excess)
    cases = np.array(list({row.tobytes(): case for case, row in enumerate(choices)}.values()))
    chosen = choices[cases]
    seconds = _estimate(options[chosen], counts[chosen[0]], filling[chosen], light, ranks)
    return excess[cases[np.argsort(seconds, kind="stable")[:most]]]


def ranked_prices(options: Records) -> Floats:
    """Return the prices, with ties going to the shortest last range, which leaves most room."""
    return options["price"] * (1 + 1e-9 * options["last"])


def _cheapest(options: Records, prices: Floats) -> Ints:
    """Return `[cases, classes]`: the first option of least price, given `[cases, options]`."""
    is_first = np.diff(options["table"], prepend=-1) > 0
    starts = np.flatnonzero(is_first)
    least = np.minimum.reduceat(prices, starts, axis=1)[:, is_first.cumsum() - 1]
    index = np.where(prices == least, np.arange(len(options)), len(options))
    return np.minimum.reduceat(index, starts, axis=1)


def _estimate(chosen: Records, counts: Ints, filling: Floats, light: Floats, ranks: int) -> Floats:
    """Return the seconds that each case's options, `[cases, classes]`, add to a step."""
    sizes, full, last = chosen["sizes"], chosen["pieces"] - 1, chosen["last"]
    means = light + counts @ ((full + last)[..., None] * sizes) / ranks
    peaks = np.maximum((sizes + filling).max(axis=1), means)
    share = (
        (sizes / (peaks[:, None] - filling).clip(1e-30))[..., :RESULTS].max(axis=2).clip(1e-6, 1)
    )
    needed = (full * _ranks_taken(share) + _ranks_taken(share * last)) @ counts
    peaks[:, :RESULTS] *= np.maximum(needed / ranks, 1)[:, None]
    return chosen["price"] @ counts + (peaks - means).sum(axis=1)


def _ranks_taken(share: Floats) -> Floats:
    """Return how much of a rank a piece takes, with half the gap that equal pieces would leave."""
    return (share + 1 / np.floor(1.05 / share)) / 2
