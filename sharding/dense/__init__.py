"""Sharding for dense layers: specs on a named mesh, sharded optimizers and a compiled model."""

from sharding.dense.dtensors import shard_layer, shard_tensor
from sharding.dense.layout import DenseLayout, shard_dense
from sharding.dense.mesh import build_mesh
from sharding.dense.specs import MeshRule, PartitionSpec, Specs, transformer_specs
from sharding.dense.static import DistModel, to_static
from sharding.dense.strategy import Strategy
from sharding.dense.zero import shard_optimizer

__all__ = [
    "DenseLayout",
    "DistModel",
    "MeshRule",
    "PartitionSpec",
    "Specs",
    "Strategy",
    "build_mesh",
    "shard_dense",
    "shard_layer",
    "shard_optimizer",
    "shard_tensor",
    "to_static",
    "transformer_specs",
]
