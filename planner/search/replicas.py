"""Planning for replica groups, and choosing their number."""

from dataclasses import replace

from planner.cost.links import Replication
from planner.cost.loads import Solution
from planner.search.cache_sizing import search_with_caches
from planner.search.problem import Problem
from planner.search.solver import search
from planner.spec.errors import PlannerError

# Replicas take memory, and the model cannot tell a smaller gain, as a share of a step, from none.
_MIN_GAIN = 0.05


def with_replicas(problem: Problem, replicas: int) -> Problem:
    """Return the problem of one of `replicas` groups, given that of the whole job."""
    group = problem.topology.replica_group(replicas)
    for workload in problem.workloads:
        if (last := max(workload.constraints.ranks or [0])) >= group.world_size:
            whose = f" of each of {replicas} replica groups" * (replicas > 1)
            raise PlannerError(
                f"table {workload.table.label} is pinned to rank {last}, but the ranks{whose} are "
                f"0 to {group.world_size - 1}"
            )
    if replicas == 1:
        return problem
    replication = Replication(replicas, problem.topology.host_size)
    return replace(problem, topology=group, replication=replication)


def search_with_replicas(problem: Problem, *, chooses: bool) -> tuple[Problem, Solution]:
    """Return the problem with its caches and, if it `chooses`, its replicas; and its plan."""
    try:
        best = search_with_caches(problem)
    except PlannerError as error:
        if problem.replicas == 1:
            raise
        raise PlannerError(
            f"each of {problem.replicas} replica groups must hold all tables on its "
            f"{problem.topology.world_size} ranks, and cannot; use fewer replicas. Of one group: "
            f"{error}"
        ) from None
    # The model does not price a cache's misses, so it cannot weigh them against replicas.
    if not chooses or best[0] is not problem:
        return best
    for each in sorted(_arrangements(problem), key=lambda each: each.bound_s):
        needed_s = best[1].seconds() * (1 - _MIN_GAIN * (each.replicas > best[0].replicas))
        if each.bound_s < needed_s:
            found = search(each.model, each.room_bytes, each.bound_s)
            if isinstance(found, Solution) and found.seconds() < needed_s:
                best = each, found
    return best


def _arrangements(problem: Problem) -> list[Problem]:
    """Return the problem with each number of replicas that may fit, and that cuts no host oddly."""
    ranks, host = problem.topology.world_size, problem.topology.host_size
    # A copy would be on a rank that a pinned table may not use, or need a slow tier of its own.
    if any(each.constraints.ranks or each.cache_ratio for each in problem.workloads):
        return []
    sizes = [n for n in range(ranks - 1, 0, -1) if not ranks % n and not (n % host and host % n)]
    held = problem.model.arrays.table_bytes.sum()
    found = (with_replicas(problem, ranks // size) for size in sizes)
    return [each for each in found if each.room_bytes.min() >= 0 and held <= each.room_bytes.sum()]
