"""Putting tables behind caches when they would not otherwise fit, and sizing those caches."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, chain
from typing import cast

import numpy as np

from planner.cost.demand import Demand, Floats
from planner.errors import PlannerError, format_bytes
from planner.failures import no_room_error
from planner.job import Job
from planner.layouts import row_wise
from planner.placement import TablePlan
from planner.search.packing import Packing, Stuck
from planner.search.run import search
from planner.tables import SLOT_BYTES, row_bytes

# The shares of the ranks' free memory that the tables and caches are sized to, tried in turn. The
# rest goes to the exchanges' buffers, and to what packing wastes.
_FILLS = (0.9, 0.75, 0.5, 0.25, 0.0)
# The tables that stay whole leave at least this share to the caches.
_LEAST_CACHE_SHARE = 0.2


def search_both_tiers(job: Job) -> tuple[Job, Packing]:
    """Return the job with whatever caches it needs, and its plan, or raise."""
    room, failure = job.topology.slow_tier_bytes, None
    for each in chain([job], _with_caches(job) if room else ()):
        found = search(each.model, each.room_bytes, each.bound_s)
        if isinstance(found, Stuck):
            continue
        if room is None or ((needs := _slow_bytes(each, each.unpack(found))) <= room).all():
            return each, found
        # The search knows only the devices' memory.
        if (plans := _spread(each)) and (_slow_bytes(each, plans) <= room).all():
            spread = each.pack(plans)
            if spread.loads.free_bytes.min() >= 0:
                return each, spread
        failure = failure or _no_slow_room_error(each, needs, room)
    raise failure or no_room_error(each, cast(Stuck, found))


def _with_caches(job: Job) -> Iterator[Job]:
    """Yield the job with ever smaller caches, on as few of its largest tables as will do."""
    demands = job.model.demands
    whole = demands.rows * demands.held_row_bytes(np.arange(len(demands)), demands.dim)
    slot = np.array([_row_bytes(each, each.table.dim) + SLOT_BYTES for each in job.demands])
    least = np.minimum(np.maximum(demands.touched, 1) * slot, whole)
    free = [index for index in np.argsort(-whole, kind="stable") if _may_cache(job.demands[index])]
    for fill in _FILLS:
        budget, held, cached = fill * job.room_bytes.sum(), whole.copy(), list[int]()
        for index in free:
            if cached and held.sum() <= (1 - _LEAST_CACHE_SHARE) * budget:
                break
            if least[index] < whole[index]:
                held[index] = least[index]
                cached.append(index)
        if not cached:
            return
        spare = budget - held.sum() + held[cached].sum()
        sizes = _share_out(job, cached, slot[cached], least[cached], whole[cached], spare)
        chosen = list(job.demands)
        for index, size in zip(cached, sizes, strict=True):
            if size < whole[index]:
                ratio = size / slot[index] / demands.rows[index]
                chosen[index] = replace(chosen[index], cache_ratio=float(f"{ratio:.3g}"))
        yield replace(job, demands=chosen)


def _spread(job: Job) -> list[TablePlan] | None:
    """Return plans that cut the cached tables by rows, as the slow tiers are sized, if any fit."""
    room, plans = job.topology.slow_tier_bytes or (), {}
    for index, demand in enumerate(job.demands):
        limits, rows = demand.constraints, demand.table.rows
        may_cut = not limits.ranks and "row_wise" in (limits.sharding_types or ["row_wise"])
        if demand.cache_ratio and may_cut:
            edges = [edge * rows // max(sum(room), 1) for edge in accumulate(room[:-1], initial=0)]
            sizes = np.diff([*edges, rows]).tolist()
            layout = row_wise(sizes=sizes, cache_ratio=demand.cache_ratio)
            plans[index] = layout.place(demand.table, job.topology)
    if not plans:
        return None
    if others := [index for index in range(len(job.demands)) if index not in plans]:
        cut, rest = (replace(job, demands=[job.demands[i] for i in own]) for own in (plans, others))
        taken = cut.room_bytes - cut.pack(list(plans.values())).loads.free_bytes
        left = job.room_bytes - taken
        found = search(rest.model, left, rest.bound_s) if left.min() >= 0 else None
        if not isinstance(found, Packing):
            return None
        plans |= zip(others, rest.unpack(found), strict=True)
    return [plans[index] for index in range(len(plans))]


def _no_slow_room_error(job: Job, needs: Floats, room: Sequence[int]) -> PlannerError:
    rank, name = int((needs - room).argmax()), job.topology.slow_tier_name
    largest = max((d.table for d in job.demands if d.cache_ratio), key=lambda t: t.rows * t.dim)
    return PlannerError(
        f"the cached tables, of which {largest.label} is the largest, need "
        f"{format_bytes(needs.sum())} behind their caches and {format_bytes(needs[rank])} of it on "
        f"rank {rank}, whose {name} is {format_bytes(room[rank])}; raise {name}, or add ranks"
    )


def _may_cache(demand: Demand) -> bool:
    return demand.cache_ratio is None and demand.constraints.sharding_types != ("data_parallel",)


def _row_bytes(demand: Demand, width: int) -> int:
    return row_bytes(demand.table.data_type, width) + demand.state_row_bytes(width)


def _slow_bytes(job: Job, plans: Sequence[TablePlan]) -> Floats:
    needs = np.zeros(job.topology.world_size)
    for demand, plan in zip(job.demands, plans, strict=True):
        for rank, piece in plan.pieces().items() if plan.cache_ratio else ():
            needs[rank] += len(piece.rows) * _row_bytes(demand, piece.width)
    return needs


def _share_out(
    job: Job, tables: list[int], slot: Floats, least: Floats, most: Floats, budget: float
) -> Floats:
    """Return each cache's bytes, such that a last byte saves as many misses in all of them.

    A cache that holds the distinct rows of `n` ids has a last row that is hit once in `n` ids. So
    the best `n` is in proportion to the table's ids a step over its bytes a row.
    """
    pace = job.model.demands.ids[tables] / slot

    def sizes(horizon: float) -> Floats:
        pairs = zip(tables, (horizon * pace).tolist(), strict=True)
        rows = np.array([job.demands[table].distinct_among(ids) for table, ids in pairs])
        return np.clip(rows * slot, least, most)

    low, high = 0.0, 60.0
    for _ in range(24):
        middle = (low + high) / 2
        low, high = (middle, high) if sizes(2**middle).sum() <= budget else (low, middle)
    return sizes(2**low)
