"""Converting sharding plans from and to TorchRec's."""

import warnings
from functools import partial
from typing import Any

from torch import nn

from planner import PlannerError, ShardingPlan
from planner.search.torchrec_layouts import COLUMN_MULTIPLE
from planner.shared_tables import follow_owners, modules_of
from planner.spec.buckets import NOT_ON_TORCHREC, nearest_edge
from planner.spec.discovery import describe_model, find_shared_tables
from planner.spec.options import IGNORED, refuse_options
from planner.spec.placement import ModulePlan, Shard, TablePlan, check_names
from planner.spec.tables import Table
from planner.spec.topology import running_topology
from planner.torchrec import is_torchrec
from sharding.tables.info import table_info

# TorchRec's default, where a plan asks for a cache and gives no size.
_DEFAULT_CACHE_RATIO = 0.2
_UNSUPPORTED_OPTIONS = {
    "compute_kernel": "use 'fused', or 'fused_uvm_caching' for a cache",
    **dict.fromkeys(["enforce_hbm", "stochastic_rounding", "bounds_check_mode"], IGNORED),
}


def from_torchrec_plan(
    plan: Any, model: nn.Module, *, world_size: int | None = None
) -> ShardingPlan:
    """Return the same shards as our plan. `DistributedModelParallel` does this by itself.

    Args:
        world_size: Defaults to the running job's.
    """
    return _read_plan(plan, model, running_topology("cpu", world_size).world_size)


def to_torchrec_plan(
    plan: ShardingPlan, model: nn.Module, *, device_type: str, local_size: int | None = None
) -> Any:
    """Return TorchRec's `ShardingPlan` for the same shards, or raise if it cannot run them.

    Args:
        device_type: "cpu" or "cuda".
        local_size: The ranks a host, which says each one's GPU. Defaults to the running job's.
    """
    from torchrec.distributed import types

    if not isinstance(plan, ShardingPlan):
        raise TypeError(f"plan must be shardwise's ShardingPlan, got {type(plan).__name__}")
    world_size = max((module.world_size for module in plan.values()), default=1)
    if plan.replicas > 1:
        raise PlannerError(
            f"the plan has replicas={plan.replicas}, and TorchRec's plans have none; convert "
            f"ShardingPlan(dict(plan)), and give its DMPCollection sharding_group_size={world_size}"
        )
    plan.check_covers(tables := describe_model(model), world_size)
    if dynamic := [table.label for table in tables if table.dynamic]:
        raise PlannerError(f"table {dynamic[0]} is dynamic, and {NOT_ON_TORCHREC}")
    if shared := find_shared_tables(model):
        raise PlannerError(
            f"table {min(shared)[1]!r} shares its weight with another collection, and TorchRec "
            f"would train two copies; run this model on shardwise"
        )
    host_size = running_topology(device_type, world_size, local_size).host_size

    def sharding(table: TablePlan) -> Any:
        kind, boxes = _torchrec_shards(table, world_size)
        ranks = [rank for rank, _, _ in boxes]
        if table.is_replicated:
            return types.ParameterSharding(kind, "dense", ranks)
        devices = [f"cuda:{rank % host_size}" if device_type == "cuda" else "cpu" for rank in ranks]
        shards = [
            types.ShardMetadata(corner, size, f"rank:{rank}/{device}")
            for (rank, corner, size), device in zip(boxes, devices, strict=True)
        ]
        return types.ParameterSharding(kind, "fused", ranks, types.EnumerableShardingSpec(shards))

    return types.ShardingPlan(
        {
            _torchrec_path(model, path, module): types.EmbeddingModuleShardingPlan(
                {n: sharding(t) for n, t in module.items()}
            )
            for path, module in plan.items()
        }
    )


def convert_plan(plan: Any, model: nn.Module, world_size: int | None) -> Any:
    """Return a TorchRec plan as ours, and anything else as it is."""
    if not is_torchrec(plan):
        return plan
    if world_size is None:
        tables = (
            table for module in getattr(plan, "plan", {}).values() for table in module.values()
        )
        world_size = 1 + max((rank for table in tables for rank in table.ranks or ()), default=0)
    return _read_plan(plan, model, world_size)


def warn_of_dense_kernels(plan: Any, model: nn.Module) -> None:
    """Warn of fused tables that TorchRec would leave to the dense optimizer under its plan."""
    modules = plan.plan.values() if is_torchrec(plan) else ()
    dense = {n for each in modules for n, table in each.items() if table.compute_kernel == "dense"}
    infos = filter(None, map(table_info, model.parameters())) if dense else ()
    if names := [info.config.name for info in infos if info.fused and info.config.name in dense]:
        warnings.warn(
            f"tables {names} follow their optimizer in backward, as under any plan. This one gives "
            f"them the dense kernel, as it does all data_parallel tables, and TorchRec would leave "
            f"them to the dense optimizer; for that, give them no optimizer in backward",
            stacklevel=1,
        )


def _read_plan(plan: Any, model: nn.Module, world_size: int) -> ShardingPlan:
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
    # TorchRec plans each use of a shared weight as a table of its own.
    by_key = {(path, name): own[name] for path, own in modules.items() for name in own}
    shared = {user: owner for user, owner in find_shared_tables(model).items() if owner in by_key}
    return ShardingPlan(modules_of(follow_owners(by_key, shared), world_size))


def _read_table(table: Table, sharding: Any, world_size: int) -> TablePlan:
    read = ("sharding_type", "ranks", "sharding_spec", "cache_params")
    options, ratio = {n: v for n, v in vars(sharding).items() if n not in read}, None
    if options["compute_kernel"] == "fused_uvm_caching":
        ratio = getattr(sharding.cache_params, "load_factor", None) or _DEFAULT_CACHE_RATIO
        del options["compute_kernel"]
    if getattr(options.get("output_dtype"), "name", None) == "FP32":
        del options["output_dtype"]
    refuse_options(f"the plan of table {table.label}", options, _UNSUPPORTED_OPTIONS)
    if sharding.sharding_type == "data_parallel":
        shards = [Shard(rank, range(table.rows), range(table.dim)) for rank in range(world_size)]
    elif sharding.sharding_spec is None:
        raise PlannerError(f"the plan of table {table.label} has no sharding_spec")
    else:
        edge = partial(nearest_edge, table.rows) if table.dynamic else int
        shards = [
            Shard(each.placement.rank(), own, range(left, left + width))
            for each in sharding.sharding_spec.shards
            for (top, left), (rows, width) in [(each.shard_offsets, each.shard_sizes)]
            if (own := range(edge(top), edge(top + rows))) and width
        ]
    return TablePlan(table.name, table.rows, table.dim, tuple(shards), cache_ratio=ratio)


def _torchrec_path(model: nn.Module, path: str, plan: ModulePlan) -> str:
    """TorchRec trains position weights only if the plan names the module around the collection."""
    parent = path.rpartition(".")[0]
    if not is_torchrec(model.get_submodule(parent), "FeatureProcessedEmbeddingBagCollection"):
        return path
    if split := [table.name for table in plan.tables if table.sharding_type == "row_wise"]:
        raise PlannerError(
            f"table {split[0]!r} has a feature processor, so it is not exported row-wise; give it "
            f"ParameterConstraints(sharding_types=['table_wise', 'column_wise'])"
        )
    return parent


def _torchrec_shards(
    table: TablePlan, world_size: int
) -> tuple[str, list[tuple[int, list[int], list[int]]]]:
    """Return a table's layout, and each shard's rank, corner and size, as TorchRec lists them."""
    kind, rows, dim = table.sharding_type, table.num_embeddings, table.embedding_dim
    shards = sorted(table.shards, key=lambda each: (each.rows.start, each.cols.start, each.rank))
    boxes = [(s.rank, [s.rows.start, s.cols.start], [len(s.rows), len(s.cols)]) for s in shards]
    widths, problem = {size[1] for _, _, size in boxes}, None
    if kind == "row_wise":
        block = -(-rows // world_size)
        edges = [min(rank * block, rows) for rank in range(world_size + 1)]
        even = [(r, [edges[r], 0], [edges[r + 1] - edges[r], dim]) for r in range(world_size)]
        if boxes != even:
            problem = f"rows must be split over all {world_size} ranks in order, {block:,} each"
    if kind == "grid_shard" or table.cache_ratio:
        problem = "it is cached" if table.cache_ratio else "it is split both by rows and by columns"
    if len(widths) > 1 or min(widths) % COLUMN_MULTIPLE:
        problem = (
            f"its shards must be of one width, which {COLUMN_MULTIPLE} divides: {sorted(widths)}"
        )
    if problem:
        raise PlannerError(
            f"TorchRec cannot run table {table.name!r}: {problem}; plan with "
            f"EmbeddingShardingPlanner(runtime='torchrec')"
        )
    return kind, boxes
