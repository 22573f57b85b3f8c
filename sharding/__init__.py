"""Embedding tables sharded over ranks. The plan changes speed and memory, never the result."""

from planner import DataType, PoolingType
from sharding.adapters import options as _options
from sharding.adapters.options import (
    EmbeddingBagCollectionSharder,
    EmbeddingCollectionSharder,
    ShardingEnv,
    get_default_sharders,
)
from sharding.base import errors as _errors
from sharding.base import jagged as _jagged
from sharding.base import keyed as _keyed
from sharding.base.errors import CacheError, CheckpointError, ExchangeError, InputError
from sharding.base.jagged import JaggedTensor, KeyedJaggedTensor, jt_is_equal, kjt_is_equal
from sharding.base.keyed import KeyedTensor
from sharding.base.pickle_aliases import alias_module as _alias_module
from sharding.kernels.hashing import hash_ids
from sharding.modules.embedding import EmbeddingCollection
from sharding.modules.embedding_bag import EmbeddingBagCollection
from sharding.modules.freq_aware import FreqAwareEmbeddingBag
from sharding.parallel.batches import pad_batches
from sharding.parallel.dmp_collection import DMPCollection
from sharding.parallel.dynamic import DynamicStatistics, dynamic_rows, dynamic_statistics
from sharding.parallel.freq_aware import ParallelFreqAwareEmbeddingBag
from sharding.parallel.model_parallel import DistributedModelParallel
from sharding.parallel.train_pipeline import TrainPipelineBase, TrainPipelineSparseDist
from sharding.parallel.weights import full_state_dict
from sharding.tables import configs as _configs
from sharding.tables import info as _info
from sharding.tables import piece_tensor as _piece_tensor
from sharding.tables.cache import base as _cache
from sharding.tables.cache.shard import find_caches
from sharding.tables.configs import DynamicIds, EmbeddingBagConfig, EmbeddingConfig

__all__ = [
    "CacheError",
    "CheckpointError",
    "DMPCollection",
    "DataType",
    "DistributedModelParallel",
    "DynamicIds",
    "DynamicStatistics",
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
    "TrainPipelineBase",
    "TrainPipelineSparseDist",
    "dynamic_rows",
    "dynamic_statistics",
    "find_caches",
    "full_state_dict",
    "get_default_sharders",
    "hash_ids",
    "jt_is_equal",
    "kjt_is_equal",
    "pad_batches",
]

# The modules that pickles and exported programs from release 0.1.0 name.
_alias_module("sharding.adopting.options", _options)
_alias_module("sharding.errors", _errors)
_alias_module("sharding.modules.configs", _configs, Lookup=_configs.FeatureBinding)
_alias_module("sharding.modules.tags", _info, TableTag=_info.TableInfo)
_alias_module("sharding.sparse.jagged", _jagged)
_alias_module("sharding.sparse.keyed", _keyed)
_alias_module("sharding.sparse.results", _keyed)
_alias_module("sharding.state.pieces", _piece_tensor)
_alias_module("sharding.stores.cache", _cache)
