"""The search, from initial plans to trades, resharding and the exact solver.

Its limits count tries and nodes, never time, so equal inputs give equal plans.
"""

from collections.abc import Iterator
from heapq import nsmallest
from itertools import islice

import numpy as np

from planner.cost.loads import Solution
from planner.cost.model import CostModel
from planner.cost.workload import Floats
from planner.search.balancing import balance_ranks
from planner.search.enumerator import enumerate_options
from planner.search.local_search import reshard_tables
from planner.search.milp import count_choices, solve_exactly
from planner.search.partitioner import GreedyPartitioner, NoRoom

# The search ends within this much of the bound: the model itself is far less exact.
_CLOSE_ENOUGH = 1.005
# Placing a plan, a trial of it, a round of trades and resharding a table each take time in
# proportion to a job's size. These over that size are how many of each it gets.
_PLACED, _TRIED, _BALANCED, _RESHARDED = 8_000, 6_000, 100_000, 16_000
# A job's size is its tables and ranks, and this for each collection.
_TABLES_A_COLLECTION = 20
# The largest jobs place only the plans that get a trial, unless some do not fit.
_MIN_PLACED, _TRIAL_ROUNDS = 8, 25
# HiGHS gets the jobs with at most this many choices; more, where nothing else found a plan.
_EXACT_CHOICES, _LAST_RESORT_CHOICES = 200, 2000


def search(model: CostModel, room_bytes: Floats, bound_s: float) -> Solution | NoRoom:
    """Return the fastest plan found, or the table that found no room."""
    partitioner, enough_s = GreedyPartitioner(model, room_bytes), _CLOSE_ENOUGH * bound_s
    size = len(model.arrays) + model.ranks + _TABLES_A_COLLECTION * len(model.arrays.paths)
    rounds, tries = _within(_BALANCED // size, 30, 120), _within(_RESHARDED // size, 4, 16)
    if not (best := _best_start(partitioner, size, enough_s)):
        compact = _any_that_fits(partitioner)
        if isinstance(compact, NoRoom):
            return compact
        # Its layouts were chosen to fit, and trades would use up the room that better ones need.
        best = reshard_tables(compact, tries=2 * tries, enough_s=enough_s)
    best = balance_ranks(best, rounds=rounds, enough_s=enough_s)
    for _ in range(tries // 4):
        resharded = reshard_tables(best, tries=tries, enough_s=enough_s)
        if resharded.seconds() >= best.seconds() * (1 - 1e-4):
            break
        best = balance_ranks(resharded, rounds=rounds, enough_s=enough_s)
    if best.seconds() > enough_s and (exact := _exact(partitioner, _EXACT_CHOICES, best.seconds())):
        return min(best, exact, key=Solution.seconds)
    return best


def can_fit(model: CostModel, room_bytes: Floats) -> bool:
    """Return true only if `search` would find a plan."""
    partitioner = GreedyPartitioner(model, room_bytes)
    return partitioner.has_enough_memory and isinstance(partitioner.compact_solution(), Solution)


def _best_start(partitioner: GreedyPartitioner, size: int, enough_s: float) -> Solution | None:
    """Return the fastest initial plan after a few rounds of trades, or `None` if none fits."""
    if not partitioner.has_enough_memory:
        return None
    plans = partitioner.fast_solutions(_within(_PLACED // size, _MIN_PLACED, 26))
    count, best = _within(_TRIED // size, 2, 12), None

    def worth_a_trial() -> Iterator[Solution]:
        # The first plans promise most once they are balanced. Of the others, the fastest do.
        yield from islice(plans, count - count // 3)
        yield from nsmallest(count // 3, plans, key=Solution.seconds)

    for plan in worth_a_trial():
        tried = balance_ranks(plan, rounds=_TRIAL_ROUNDS, enough_s=enough_s)
        best = min(best or tried, tried, key=Solution.seconds)
        if best.seconds() <= enough_s:
            break
    return best


def _any_that_fits(partitioner: GreedyPartitioner) -> Solution | NoRoom:
    compact = partitioner.compact_solution()
    if isinstance(compact, Solution):
        return compact
    unit_s = partitioner.proposer.options["price"].max()
    return _exact(partitioner, _LAST_RESORT_CHOICES, unit_s) or compact


def _within(count: int, least: int, most: int) -> int:
    return min(max(count, least), most)


def _exact(partitioner: GreedyPartitioner, max_choices: int, unit_s: float) -> Solution | None:
    model, options = partitioner.model, partitioner.proposer.options
    at_least = count_choices(model, options[options["last"] == 1]), len(model.arrays) * model.ranks
    if max(at_least) > max_choices:
        return None
    tables = np.arange(len(model.arrays))
    options = enumerate_options(model, tables, np.full_like(tables, model.ranks))
    if count_choices(model, options) > max_choices:
        return None
    return solve_exactly(model, options, partitioner.room_bytes, unit_s + 1e-12)
