"""Sharding for dense layers: specs on a named mesh, sharded optimizers and a compiled model."""

from sharding.dense.layouts import DenseLayout, shard_dense
from sharding.dense.meshes import build_mesh
from sharding.dense.optimizers import shard_optimizer
from sharding.dense.presets import transformer_specs
from sharding.dense.specs import MeshRule, PartitionSpec, Specs
from sharding.dense.static import DistModel, to_static
from sharding.dense.strategy import Strategy
from sharding.dense.tensors import shard_layer, shard_tensor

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
