"""Embedding tables sharded over ranks. The plan changes speed and memory, never the result."""

from planner import DataType, PoolingType
from sharding.batches import pad_batches
from sharding.errors import CacheError, CheckpointError, ExchangeError, InputError
from sharding.gathering import full_state_dict
from sharding.interop.options import (
    EmbeddingBagCollectionSharder,
    EmbeddingCollectionSharder,
    ShardingEnv,
)
from sharding.model_parallel import DistributedModelParallel
from sharding.modules.configs import EmbeddingBagConfig, EmbeddingConfig
from sharding.modules.embedding import EmbeddingCollection
from sharding.modules.embedding_bag import EmbeddingBagCollection
from sharding.modules.freq_aware import FreqAwareEmbeddingBag
from sharding.modules.parallel_freq_aware import ParallelFreqAwareEmbeddingBag
from sharding.sparse.jagged import JaggedTensor, KeyedJaggedTensor
from sharding.sparse.keyed import KeyedTensor
from sharding.stores.cache.shard import find_caches
from sharding.train_pipeline import TrainPipelineSparseDist

__all__ = [
    "CacheError",
    "CheckpointError",
    "DataType",
    "DistributedModelParallel",
    "EmbeddingBagCollection",
    "EmbeddingBagCollectionSharder",
    "EmbeddingBagConfig",
    "EmbeddingCollection",
    "EmbeddingCollectionSharder",
    "EmbeddingConfig",
    "ExchangeError",
    "FreqAwareEmbeddingBag",
    "InputError",
    "JaggedTensor",
    "KeyedJaggedTensor",
    "KeyedTensor",
    "ParallelFreqAwareEmbeddingBag",
    "PoolingType",
    "ShardingEnv",
    "TrainPipelineSparseDist",
    "find_caches",
    "full_state_dict",
    "pad_batches",
]
