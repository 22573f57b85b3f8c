"""The search, from initial plans to local search and the exact solver.

Its limits count tries and nodes, never time, so equal inputs give equal plans.
"""

import numpy as np

from planner.cost.loads import Solution
from planner.cost.model import CostModel
from planner.cost.workload import Floats
from planner.search.enumerator import enumerate_options
from planner.search.local_search import reshard_tables, swap_pieces
from planner.search.milp import count_choices, solve_exactly
from planner.search.partitioner import GreedyPartitioner, NoRoom

# The search ends within this much of the bound: the model itself is far less exact.
_CLOSE_ENOUGH = 1.005
_ROUNDS, _RESHARDS_A_ROUND = 2, 16
# HiGHS gets the jobs with at most this many choices; more, where nothing else found a plan.
_EXACT_CHOICES, _LAST_RESORT_CHOICES = 200, 2000


def search(model: CostModel, room_bytes: Floats, bound_s: float) -> Solution | NoRoom:
    """Return the fastest plan found, or the table that found no room."""
    partitioner, enough_s = GreedyPartitioner(model, room_bytes), _CLOSE_ENOUGH * bound_s
    found: list[Solution] = []
    for solution in partitioner.fast_solutions() if partitioner.has_enough_memory else ():
        found = sorted([*found, solution], key=Solution.seconds)[:2]
        if found[0].seconds() <= enough_s:
            return found[0]
    if not found:
        compact = partitioner.compact_solution()
        if isinstance(compact, Solution):
            found = [compact]
        elif exact := _exact(partitioner, _LAST_RESORT_CHOICES, partitioner.options["price"].max()):
            found = [exact]
        else:
            return compact
    best = min((swap_pieces(each, enough_s=enough_s) for each in found), key=Solution.seconds)
    for _ in range(_ROUNDS):
        resharded = reshard_tables(best, tries=_RESHARDS_A_ROUND, enough_s=enough_s)
        if resharded.seconds() >= best.seconds() * (1 - 1e-4):
            break
        best = swap_pieces(resharded, enough_s=enough_s)
    if best.seconds() > enough_s and (exact := _exact(partitioner, _EXACT_CHOICES, best.seconds())):
        return min(best, exact, key=Solution.seconds)
    return best


def can_fit(model: CostModel, room_bytes: Floats) -> bool:
    """Return true only if `search` would find a plan."""
    partitioner = GreedyPartitioner(model, room_bytes)
    return partitioner.has_enough_memory and isinstance(partitioner.compact_solution(), Solution)


def _exact(partitioner: GreedyPartitioner, max_choices: int, unit_s: float) -> Solution | None:
    model = partitioner.model
    if count_choices(model, partitioner.options) > max_choices:
        return None
    tables = np.arange(len(model.arrays))
    options = enumerate_options(model, tables, np.full_like(tables, model.ranks))
    if count_choices(model, options) > max_choices:
        return None
    return solve_exactly(model, options, partitioner.room_bytes, unit_s + 1e-12)
