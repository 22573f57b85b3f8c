"""Balancing a plan by rounds of trades, one collection at a time."""

import numpy as np

from planner.cost.loads import Loads, PlacedTable, Solution
from planner.search.trades import trade
from planner.search.transfers import MovablePieces

_ONE_HOST_TYPES = {"table_row_wise", "table_column_wise"}
# The soft maxima sharpen from the first round to the last.
_FIRST_SOFTNESS, _LAST_SOFTNESS = 1, 0.3
# It gives up after some rounds without a trade, or more without a faster plan.
_MIN_ROUNDS, _MAX_IDLE_ROUNDS, _PATIENCE = 4, 3, 8
# A piece more on every rank must shorten the step by this share, which keeps plans simple.
_MIN_GAIN = 1e-3


def balance_ranks(solution: Solution, *, rounds: int, enough_s: float) -> Solution:
    """Return a plan on the same routes that is no slower. It stops at a step of `enough_s`."""
    tables, loads = list(solution.tables), solution.loads.copy()
    arrays, seconds = loads.model.arrays, loads.seconds()
    movable: dict[int, list[PlacedTable]] = {}
    for placed, workload, number in zip(
        tables, arrays.workloads, arrays.collection.tolist(), strict=True
    ):
        types = workload.constraints.sharding_types or ()
        if loads.model.ranks > 1 and not placed.is_replicated and _ONE_HOST_TYPES.isdisjoint(types):
            movable.setdefault(number, []).append(placed)
    # Of very many collections, only those that wait longest get a turn.
    stages = loads.stage_seconds()
    waits = (stages.max(axis=2) - stages.mean(axis=2)).sum(axis=1).tolist()
    for number in sorted(movable, key=lambda number: -waits[number])[:rounds]:
        own = movable[number]
        if seconds <= enough_s:
            break
        seconds -= loads.seconds_around(own[0].table)
        own_rounds = max(rounds * len(own) // len(tables), _MIN_ROUNDS)
        for placed in _balance(loads, own, own_rounds, seconds, enough_s):
            tables[placed.table] = placed
        seconds += loads.seconds_around(own[0].table)
    return Solution(tables, loads)


def _balance(
    loads: Loads, tables: list[PlacedTable], rounds: int, rest_s: float, enough_s: float
) -> list[PlacedTable]:
    """Return the tables as in the best plan seen, and leave `loads` at that plan.

    Args:
        rest_s: The time of the stages that the tables take no part in.
    """
    table, pieces = tables[0].table, MovablePieces(loads, tables)
    slots, generator = loads.slots_of(table), np.random.default_rng(0)
    start = loads.base[slots], loads.extra[slots]
    best_s, best, idle = rest_s + loads.seconds_around(table), None, 0
    piece_s = _MIN_GAIN * best_s / loads.model.ranks
    last = patience = _PATIENCE + loads.model.ranks // 2
    for number, softness in enumerate(np.geomspace(_FIRST_SOFTNESS, _LAST_SOFTNESS, rounds)):
        idle = 0 if trade(pieces, generator, softness=softness, piece_s=piece_s) else idle + 1
        seconds = np.inf if idle else rest_s + loads.seconds_around(table)
        if seconds < best_s * (1 - 1e-9) and loads.free_bytes.min() >= 0:
            best_s, best, last = seconds, pieces.pieces.copy(), number + patience
        if best_s <= enough_s or idle >= _MAX_IDLE_ROUNDS or number >= last:
            break
    loads.base[slots], loads.extra[slots] = start
    if best is None:
        return tables
    found = pieces.placed_tables(best)
    loads.add_all(tables, -1)
    loads.add_all(found)
    return found
