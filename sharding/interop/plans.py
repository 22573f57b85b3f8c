"""Plans to and from TorchRec's."""

from typing import Any

from torch import nn

from planner import PlannerError, ShardingPlan
from planner.search.torchrec_layouts import COLUMN_MULTIPLE
from planner.spec.discovery import describe_model
from planner.spec.placement import ModulePlan, TablePlan
from planner.spec.topology import running_topology
from planner.torchrec import is_torchrec
from sharding.adopting.plans import read_plan

_WAY_OUT = "plan with EmbeddingShardingPlanner(runtime='torchrec')"


def from_torchrec_plan(
    plan: Any, model: nn.Module, *, world_size: int | None = None
) -> ShardingPlan:
    """Return the same rectangles as our plan. `DistributedModelParallel` does this by itself.

    Args:
        world_size: Defaults to the running job's.
    """
    return read_plan(plan, model, running_topology("cpu", world_size).world_size)


def to_torchrec_plan(
    plan: ShardingPlan, model: nn.Module, *, device_type: str, local_size: int | None = None
) -> Any:
    """Return TorchRec's `ShardingPlan` for the same rectangles, or raise if it cannot run them.

    Args:
        device_type: "cpu" or "cuda".
        local_size: The ranks a host, which says each one's GPU. Defaults to the running job's.
    """
    from torchrec.distributed import types

    if not isinstance(plan, ShardingPlan):
        raise TypeError(f"plan must be shardwise's ShardingPlan, got {type(plan).__name__}")
    world_size = max((module.world_size for module in plan.values()), default=1)
    plan.check_covers(describe_model(model), world_size)
    host_size = running_topology(device_type, world_size, local_size).host_size

    def sharding(table: TablePlan) -> Any:
        kind, boxes = _boxes(table, world_size)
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
            _their_path(model, path, module): types.EmbeddingModuleShardingPlan(
                {n: sharding(t) for n, t in module.items()}
            )
            for path, module in plan.items()
        }
    )


def _their_path(model: nn.Module, path: str, plan: ModulePlan) -> str:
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


def _boxes(table: TablePlan, world_size: int) -> tuple[str, list[tuple[int, list[int], list[int]]]]:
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
        raise PlannerError(f"TorchRec cannot run table {table.name!r}: {problem}; {_WAY_OUT}")
    return kind, boxes
