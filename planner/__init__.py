"""Plans for embedding tables. Pure: it needs no torch, no process group and no weights."""

import sys

from planner.plan import ShardingPlan
from planner.planning import EmbeddingShardingPlanner
from planner.replanning import ReplanResult
from planner.spec.constraints import ParameterConstraints, ShardingType
from planner.spec.errors import PlannerError
from planner.spec.ids import IdStatistics
from planner.spec.layouts import (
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
from planner.spec.placement import Shard
from planner.spec.profiles import Profile
from planner.spec.reservations import (
    FixedPercentageStorageReservation,
    HeuristicalStorageReservation,
)
from planner.spec.table_files import read_tables
from planner.spec.tables import DataType, PoolingType
from planner.spec.topology import Topology

__all__ = [
    "DataType",
    "EmbeddingShardingPlanner",
    "FixedPercentageStorageReservation",
    "HeuristicalStorageReservation",
    "IdStatistics",
    "ParameterConstraints",
    "PlannerError",
    "PoolingType",
    "Profile",
    "ReplanResult",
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

# A pickle names each class by its module, and those written by release 0.1.0 name these.
_PICKLED = "constraints errors estimate ids placement profiles tables topology"
for _name in _PICKLED.split():
    sys.modules[f"planner.{_name}"] = sys.modules[f"planner.spec.{_name}"]
