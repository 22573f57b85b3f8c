"""Embedding tables sharded over ranks. The plan changes speed and memory, never the result."""

from planner import DataType, PoolingType
from sharding.batches import pad_batches
from sharding.errors import CheckpointError, ExchangeError, InputError
from sharding.gathering import full_state_dict
from sharding.model_parallel import DistributedModelParallel
from sharding.modules.configs import EmbeddingBagConfig, EmbeddingConfig
from sharding.modules.embedding import EmbeddingCollection
from sharding.modules.embedding_bag import EmbeddingBagCollection
from sharding.sparse.jagged import JaggedTensor, KeyedJaggedTensor
from sharding.sparse.keyed import KeyedTensor

__all__ = [
    "CheckpointError",
    "DataType",
    "DistributedModelParallel",
    "EmbeddingBagCollection",
    "EmbeddingBagConfig",
    "EmbeddingCollection",
    "EmbeddingConfig",
    "ExchangeError",
    "InputError",
    "JaggedTensor",
    "KeyedJaggedTensor",
    "KeyedTensor",
    "PoolingType",
    "full_state_dict",
    "pad_batches",
]
