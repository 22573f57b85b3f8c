"""Picking one option from each row of a table, for the least cost within a total size."""

import heapq
from typing import Any

import numpy as np


def cheapest_choice(sizes: Any, costs: Any, room: int) -> list[int]:
    """Return each row's column. An infinite cost bars an option, and the smallest must fit.

    The solver's tolerances are relative, and costs span many powers of ten. So a greedy choice sets
    the scale first, and its last pass spends what the solver leaves.
    """
    rows = np.arange(len(sizes))
    smallest = np.where(np.isfinite(costs), sizes, sizes.max() + 1).argmin(axis=1)
    best = _upgraded(sizes, costs, room, smallest)
    solved = _solved(sizes, costs - costs.min(axis=1, keepdims=True), room, best)
    if solved is not None and sizes[rows, solved].sum() <= room:
        solved = _upgraded(sizes, costs, room, solved)
        best = min(best, solved, key=lambda each: costs[rows, each].sum())
    return best.tolist()


def _upgraded(sizes: Any, costs: Any, room: int, start: Any) -> Any:
    """Keep making the change that fits and saves the most cost a byte."""
    chosen, free = start.copy(), room - sizes[np.arange(len(sizes)), start].sum()
    offers: list[tuple[float, int, Any, Any]] = []

    def offer(row: int) -> None:
        old = chosen[row]
        for new in np.flatnonzero(costs[row] < costs[row, old]):
            growth = max(sizes[row, new] - sizes[row, old], 0.5)
            heapq.heappush(offers, ((costs[row, new] - costs[row, old]) / growth, row, old, new))

    for row in range(len(sizes)):
        offer(row)
    while offers:
        _, row, old, new = heapq.heappop(offers)
        if chosen[row] == old and (growth := sizes[row, new] - sizes[row, old]) <= free:
            chosen[row], free = new, free - growth
            offer(row)
    return chosen


def _solved(sizes: Any, costs: Any, room: int, known: Any) -> Any:
    """Return the integer program's answer, if it has one that could beat the `known` choice."""
    from scipy import optimize, sparse

    count, options = sizes.shape
    if not (ceiling := costs[np.arange(count), known].sum()):
        return None
    allowed, least = costs <= ceiling, sizes.min(axis=1, keepdims=True)
    # Half a byte of slack admits an exact fit, and nothing larger.
    spare = room - least.sum() + 0.5
    result = optimize.milp(
        np.where(allowed, 1e6 * costs / ceiling, 0).ravel(),
        integrality=1,
        bounds=optimize.Bounds(0, (allowed & (sizes - least <= spare)).ravel()),
        constraints=[
            optimize.LinearConstraint(sparse.kron(sparse.eye(count), np.ones((1, options))), 1, 1),
            optimize.LinearConstraint(1e6 * (sizes - least).reshape(1, -1) / spare, ub=1e6),
        ],
        options={"mip_rel_gap": 1e-6, "node_limit": 2000},
    )
    return None if result.x is None else result.x.reshape(count, options).argmax(axis=1)
