"""Reading TorchRec's plans."""

from typing import Any

from torch import nn

from planner import PlannerError, ShardingPlan
from planner.spec.discovery import describe_model
from planner.spec.options import IGNORED, refuse_options
from planner.spec.placement import ModulePlan, Shard, TablePlan, check_names
from planner.spec.tables import Table
from planner.torchrec import is_torchrec

# TorchRec's own, where a plan asks for a cache and gives no size.
_CACHE_RATIO = 0.2
_WAYS_OUT = {
    "compute_kernel": "use 'fused', or 'fused_uvm_caching' for a cache",
    **dict.fromkeys(["enforce_hbm", "stochastic_rounding", "bounds_check_mode"], IGNORED),
}


def own_plan(plan: Any, model: nn.Module, world_size: int | None) -> Any:
    """Return a plan that is TorchRec's as ours, and anything else as it is."""
    if not is_torchrec(plan):
        return plan
    if world_size is None:
        tables = (
            table for module in getattr(plan, "plan", {}).values() for table in module.values()
        )
        world_size = 1 + max((rank for table in tables for rank in table.ranks or ()), default=0)
    return read_plan(plan, model, world_size)


def read_plan(plan: Any, model: nn.Module, world_size: int) -> ShardingPlan:
    """Return the rectangles of one of TorchRec's plans."""
    if not is_torchrec(plan, "ShardingPlan"):
        raise TypeError(
            f"plan must be a ShardingPlan, got TorchRec's or another {type(plan).__name__}"
        )
    tables, modules = describe_model(model), {}
    paths = list(dict.fromkeys(table.path for table in tables))
    for given, placed in plan.plan.items():
        # TorchRec plans a module that wraps a collection, such as one that weights positions.
        within = [path for path in paths if path.startswith(f"{given}.".lstrip("."))]
        path = within[0] if given not in paths and len(within) == 1 else given
        if path not in paths:
            check_names("collection", given=[path], needed=paths)
        own = [table for table in tables if table.path == path]
        check_names("table", given=list(placed), needed=[table.name for table in own])
        plans = tuple(_read_table(table, placed[table.name], world_size) for table in own)
        modules[path] = ModulePlan(plans, world_size)
    return ShardingPlan(modules)


def _read_table(table: Table, sharding: Any, world_size: int) -> TablePlan:
    read = ("sharding_type", "ranks", "sharding_spec", "cache_params")
    options, ratio = {n: v for n, v in vars(sharding).items() if n not in read}, None
    if options["compute_kernel"] == "fused_uvm_caching":
        ratio = getattr(sharding.cache_params, "load_factor", None) or _CACHE_RATIO
        del options["compute_kernel"]
    if getattr(options.get("output_dtype"), "name", None) == "FP32":
        del options["output_dtype"]
    refuse_options(f"the plan of table {table.label}", options, _WAYS_OUT)
    if sharding.sharding_type == "data_parallel":
        shards = [Shard(rank, range(table.rows), range(table.dim)) for rank in range(world_size)]
    elif sharding.sharding_spec is None:
        raise PlannerError(f"the plan of table {table.label} has no sharding_spec")
    else:
        shards = [
            Shard(each.placement.rank(), range(top, top + rows), range(left, left + width))
            for each in sharding.sharding_spec.shards
            for (top, left), (rows, width) in [(each.shard_offsets, each.shard_sizes)]
            if rows and width
        ]
    return TablePlan(table.name, table.rows, table.dim, tuple(shards), cache_ratio=ratio)
