"""Planning a weight that several collections share as one table with all their features."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from planner.cost.workload import Workload
from planner.spec.discovery import TableKey
from planner.spec.errors import PlannerError
from planner.spec.placement import ModulePlan, TablePlan

Shared = Mapping[TableKey, TableKey]


def merge_workloads(workloads: Sequence[Workload], shared: Shared) -> list[Workload]:
    """Return the workloads with each shared table's added to its owner's."""
    by_key = {(each.table.path, each.table.name): each for each in workloads}
    for user, owner in shared.items():
        by_key[owner] = _merged(by_key[owner], by_key.pop(user))
    return list(by_key.values())


def _merged(owner: Workload, user: Workload) -> Workload:
    first, second = (replace(each.constraints, pooling_factors=None) for each in (owner, user))
    free = type(first)()
    if first != second and free not in (first, second):
        raise PlannerError(
            f"tables {owner.table.label} and {user.table.label} share a weight, but have other "
            f"constraints; constrain one of them"
        )
    table = replace(
        owner.table,
        ids_per_sample=owner.table.ids_per_sample + user.table.ids_per_sample,
        # A sequence needs the `rows` route, on which a bag costs about what its ids would.
        pooled=owner.table.pooled and user.table.pooled,
        # The collections' gradients are stored and added before any optimizer sees them.
        fused_optimizer=None,
    )
    constraints = second if first == free else first
    statistics = owner.statistics or user.statistics
    return Workload(table, owner.optimizer, constraints, statistics, constraints.cache_ratio)


def follow_owners(plans: Mapping[TableKey, TablePlan], shared: Shared) -> dict[TableKey, TablePlan]:
    """Return the plans with each shared table where its owner is, on any route that it has."""
    followers = {
        user: replace(plans[owner], name=user[1], route=plans.get(user, plans[owner]).route)
        if not plans[owner].is_replicated
        else replace(plans[owner], name=user[1])
        for user, owner in shared.items()
    }
    return {**plans, **followers}


def check_shared_places(plan: Mapping[str, ModulePlan], shared: Shared) -> None:
    """Raise unless a plan puts each shared table where its owner is."""
    for user, owner in shared.items():
        first, second = (plan[path][name] for path, name in (owner, user))
        if (first.pieces(), first.cache_ratio) != (second.pieces(), second.cache_ratio):
            raise PlannerError(
                f"tables {owner[1]!r} of {owner[0]!r} and {user[1]!r} of {user[0]!r} share a "
                f"weight, but the plan gives them other shards or caches; give both the same "
                f"layout, on any route"
            )


def modules_of(plans: Mapping[TableKey, TablePlan], world_size: int) -> dict[str, ModulePlan]:
    """Return tables' plans by collection."""
    by_path: dict[str, list[TablePlan]] = {}
    for (path, _), table in plans.items():
        by_path.setdefault(path, []).append(table)
    return {path: ModulePlan(tuple(own), world_size) for path, own in by_path.items()}
