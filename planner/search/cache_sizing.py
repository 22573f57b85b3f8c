"""Putting tables behind caches when they would not otherwise fit, and sizing those caches."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import cast

import numpy as np

from planner.cost.loads import Solution
from planner.cost.workload import Floats, Workload
from planner.search.explanations import describe_ranks, no_room_error
from planner.search.partitioner import GreedyPartitioner, NoRoom
from planner.search.problem import Problem
from planner.search.solver import can_fit, search
from planner.search.world_size import ranks_that_fit
from planner.spec.errors import PlannerError, format_bytes
from planner.spec.layouts import row_wise
from planner.spec.placement import TablePlan
from planner.spec.tables import SLOT_BYTES, row_bytes

# The shares of the ranks' free memory that the tables and caches are sized to, tried in turn. The
# rest goes to the exchanges' buffers, and to what placement wastes.
_MEMORY_SHARES = (0.9, 0.75, 0.5, 0.25, 0.0)
# The tables that stay whole leave at least this share to the caches.
_MIN_CACHE_SHARE = 0.2


def search_with_caches(problem: Problem) -> tuple[Problem, Solution]:
    """Return the problem with whatever caches it needs, and its plan, or raise."""
    overflow = None
    for each in _variants(problem):
        found = search(each.model, each.room_bytes, each.bound_s)
        if isinstance(found, NoRoom):
            continue
        if fitted := _within_slow_tier(each, found):
            return each, fitted
        overflow = overflow or (each, found)
    ranks = ranks_that_fit(problem, might_fit=_might_fit, fits=_fits)
    if overflow:
        raise _slow_tier_error(*overflow, ranks)
    raise no_room_error(each, cast(NoRoom, found), ranks)


def _variants(problem: Problem) -> Iterator[Problem]:
    yield problem
    if problem.topology.slow_tier_bytes:
        yield from _cached_variants(problem)


def _within_slow_tier(problem: Problem, found: Solution) -> Solution | None:
    """Return `found`, or another plan if it overflows the slow tier, which the search ignores."""
    room = problem.topology.slow_tier_bytes
    if room is None or (_slow_bytes(problem, problem.table_plans(found)) <= room).all():
        return found
    if (plans := _row_wise_plans(problem)) and (_slow_bytes(problem, plans) <= room).all():
        spread = problem.price(plans)
        if spread.loads.free_bytes.min() >= 0:
            return spread
    return None


def _might_fit(problem: Problem) -> bool:
    slow = sum(problem.topology.slow_tier_bytes or ())
    # Sizing caches takes long, and is of no use while both tiers together are too small.
    if slow and _whole_bytes(problem.workloads) > slow + problem.room_bytes.sum():
        return False
    return any(map(_has_enough_in_all, _variants(problem)))


def _fits(problem: Problem) -> bool:
    """Return true only if `search_with_caches` would find a plan. It searches at most once."""
    for each in filter(_has_enough_in_all, _variants(problem)):
        if can_fit(each.model, each.room_bytes):
            if each.topology.slow_tier_bytes is None or not _cached_bytes(each):
                return True
            found = search(each.model, each.room_bytes, each.bound_s)
            return isinstance(found, Solution) and _within_slow_tier(each, found) is not None
    return False


def _has_enough_in_all(problem: Problem) -> bool:
    """Whether the ranks' memories and slow tiers add up to what the tables need."""
    room = problem.topology.slow_tier_bytes
    return (
        (room is None or _cached_bytes(problem) <= sum(room))
        and problem.room_bytes.min() >= 0
        and GreedyPartitioner(problem.model, problem.room_bytes).has_enough_memory
    )


def _cached_bytes(problem: Problem) -> int:
    return _whole_bytes([each for each in problem.workloads if each.cache_ratio])


def _whole_bytes(workloads: Sequence[Workload]) -> int:
    return sum(each.table.rows * _row_bytes(each, each.table.dim) for each in workloads)


def _cached_variants(problem: Problem) -> Iterator[Problem]:
    """Yield the problem with ever smaller caches, on as few of its largest tables as will do."""
    arrays = problem.model.arrays
    whole, workloads = arrays.table_bytes, problem.workloads
    slot = np.array([_row_bytes(each, each.table.dim) + SLOT_BYTES for each in workloads])
    least = np.minimum(np.maximum(arrays.updated, 1) * slot, whole)
    cacheable = [
        index for index in np.argsort(-whole, kind="stable") if _may_cache(workloads[index])
    ]
    for share in _MEMORY_SHARES:
        budget, held, cached = share * problem.room_bytes.sum(), whole.copy(), list[int]()
        for index in cacheable:
            if cached and held.sum() <= (1 - _MIN_CACHE_SHARE) * budget:
                break
            if least[index] < whole[index]:
                held[index] = least[index]
                cached.append(index)
        if not cached:
            return
        spare = budget - held.sum() + held[cached].sum()
        sizes = _cache_sizes(problem, cached, slot[cached], least[cached], whole[cached], spare)
        chosen = list(workloads)
        for index, size in zip(cached, sizes, strict=True):
            if size < whole[index]:
                ratio = size / slot[index] / arrays.rows[index]
                chosen[index] = replace(chosen[index], cache_ratio=float(f"{ratio:.3g}"))
        yield replace(problem, workloads=chosen)


def _row_wise_plans(problem: Problem) -> list[TablePlan] | None:
    """Return plans that split cached tables by rows, in proportion to the slow tiers, or `None`."""
    room, plans = problem.topology.slow_tier_bytes or (), {}
    for index, workload in enumerate(problem.workloads):
        if workload.cache_ratio and workload.allows("row_wise") and not workload.constraints.ranks:
            rows = workload.table.rows
            edges = [edge * rows // max(sum(room), 1) for edge in accumulate(room[:-1], initial=0)]
            sizes = np.diff([*edges, rows]).tolist()
            layout = row_wise(sizes=sizes, cache_ratio=workload.cache_ratio)
            plans[index] = layout.place(workload.table, problem.topology)
    if not plans:
        return None
    if others := [index for index in range(len(problem.workloads)) if index not in plans]:
        cached = replace(problem, workloads=[problem.workloads[index] for index in plans])
        rest = replace(problem, workloads=[problem.workloads[index] for index in others])
        taken = cached.room_bytes - cached.price(list(plans.values())).loads.free_bytes
        left = problem.room_bytes - taken
        found = search(rest.model, left, rest.bound_s) if left.min() >= 0 else None
        if not isinstance(found, Solution):
            return None
        plans |= zip(others, rest.table_plans(found), strict=True)
    return [plans[index] for index in range(len(plans))]


def _slow_tier_error(problem: Problem, found: Solution, ranks: int | None) -> PlannerError:
    needs = _slow_bytes(problem, problem.table_plans(found))
    room = problem.topology.slow_tier_bytes or ()
    rank, name = int((needs - room).argmax()), problem.topology.slow_tier_name
    cached = [each.table for each in problem.workloads if each.cache_ratio]
    largest = max(cached, key=lambda table: table.rows * table.dim)
    return PlannerError(
        f"the cached tables, of which {largest.label} is the largest, need "
        f"{format_bytes(needs.sum())} behind their caches and {format_bytes(needs[rank])} of it on "
        f"rank {rank}, whose {name} is {format_bytes(room[rank])}; raise {name}. "
        f"{describe_ranks(problem, ranks)}"
    )


def _may_cache(workload: Workload) -> bool:
    must_replicate = workload.constraints.sharding_types == ("data_parallel",)
    return workload.cache_ratio is None and not must_replicate and not workload.table.dynamic


def _row_bytes(workload: Workload, width: int) -> int:
    return row_bytes(workload.table.data_type, width) + workload.state_row_bytes(width)


def _slow_bytes(problem: Problem, plans: Sequence[TablePlan]) -> Floats:
    needs = np.zeros(problem.topology.world_size)
    for workload, plan in zip(problem.workloads, plans, strict=True):
        for rank, piece in plan.pieces().items() if plan.cache_ratio else ():
            needs[rank] += len(piece.rows) * _row_bytes(workload, piece.width)
    return needs


def _cache_sizes(
    problem: Problem, tables: list[int], slot: Floats, least: Floats, most: Floats, budget: float
) -> Floats:
    """Return each cache's bytes, such that a last byte saves as many misses in all of them.

    A cache that holds the distinct rows of `n` ids has a last row that is hit once in `n` ids. So
    the best `n` is in proportion to the table's ids a step over its bytes a row.
    """
    id_rate = problem.model.arrays.ids[tables] / slot

    def sizes(horizon: float) -> Floats:
        pairs = zip(tables, (horizon * id_rate).tolist(), strict=True)
        rows = np.array([problem.workloads[table].distinct_among(ids) for table, ids in pairs])
        return np.clip(rows * slot, least, most)

    low, high = 0.0, 60.0
    for _ in range(24):
        middle = (low + high) / 2
        low, high = (middle, high) if sizes(2**middle).sum() <= budget else (low, middle)
    return sizes(2**low)
