"""Plans for embedding tables. Pure: it needs no torch, no process group and no weights."""

from planner.constraints import ParameterConstraints, ShardingType
from planner.errors import PlannerError
from planner.files import read_tables
from planner.ids import IdStatistics
from planner.layouts import (
    column_wise,
    construct_module_sharding_plan,
    data_parallel,
    from_shards,
    grid_shard,
    row_wise,
    table_column_wise,
    table_row_wise,
    table_wise,
)
from planner.placement import Shard
from planner.plan import ShardingPlan
from planner.planning import EmbeddingShardingPlanner
from planner.profiles import Profile
from planner.tables import DataType, PoolingType
from planner.topology import Topology

__all__ = [
    "DataType",
    "EmbeddingShardingPlanner",
    "IdStatistics",
    "ParameterConstraints",
    "PlannerError",
    "PoolingType",
    "Profile",
    "Shard",
    "ShardingPlan",
    "ShardingType",
    "Topology",
    "column_wise",
    "construct_module_sharding_plan",
    "data_parallel",
    "from_shards",
    "grid_shard",
    "read_tables",
    "row_wise",
    "table_column_wise",
    "table_row_wise",
    "table_wise",
]
