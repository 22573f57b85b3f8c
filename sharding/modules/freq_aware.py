"""A cached table with the interface of `nn.EmbeddingBag`."""

import copy
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NoReturn, Self

import numpy as np
import torch
from torch import Tensor, nn

from planner.spec.placement import check_cache_ratio
from planner.spec.tables import PoolingType
from sharding.base.eager import run_eagerly
from sharding.base.errors import InputError
from sharding.base.gate import LookupGate
from sharding.base.jagged import KeyedJaggedTensor
from sharding.base.torch_compat import ignored_by_wrapping_ddp
from sharding.base.tracing import LeafModule, find_tracer
from sharding.comm.context import ShardingContext
from sharding.kernels.hashing import derive_key
from sharding.modules.sharded import adopt_table, pool_outputs
from sharding.optim.fused import FusedOptimizer
from sharding.optim.torch_optim_checks import install_step_checks
from sharding.stages.input_dist import Requests, input_dist
from sharding.stages.lookup import lookup, prefetch
from sharding.stages.output_dist import output_dist
from sharding.stages.state import CollectionState, whole_tables
from sharding.tables.cache.shard import CachedShard
from sharding.tables.configs import FLOAT_DTYPES, EmbeddingBagConfig, list_lookups
from sharding.tables.info import Placement, TableInfo
from sharding.tables.shard import LocalShard, whole_piece

_FEATURE = "input"
# What a copy either shares, or makes anew.
_NOT_COPIED = (
    "_form",
    "_cache",
    "_weight_buffer",
    "_info",
    "_gate",
    "_states",
    "_context",
    "_group",
)
_DATA_TYPES = {dtype: data_type for data_type, dtype in FLOAT_DTYPES.items()}


class FreqAwareEmbeddingBag(CachedShard, LeafModule):
    """An `nn.EmbeddingBag` that keeps only a share of its rows on the device.

    Gradients are always sparse. `weight` is a handle that reads and writes both tiers by id.

    Args:
        cache_ratio: The share of the rows that have a slot; at least one does.
        ids_freq_mapping: With `warmup_ratio` and `evict_strategy`, as in `warm_up`.
        cache_dir: The folder of the scratch files, on CPU.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = True,
        _weight: Tensor | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        cache_ratio: float = 0.01,
        ids_freq_mapping: Any = None,
        warmup_ratio: float = 0.7,
        evict_strategy: str = "lfu",
        cache_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        if max_norm is not None or scale_grad_by_freq or mode not in ("sum", "mean"):
            raise ValueError(
                f"a cached bag takes mode='sum' or 'mean', and no max_norm or scale_grad_by_freq; "
                f"got mode={mode!r}, max_norm={max_norm}, scale_grad_by_freq={scale_grad_by_freq}"
            )
        check_cache_ratio(cache_ratio)
        if _weight is not None and _weight.shape != (num_embeddings, embedding_dim):
            raise ValueError(
                f"the weight is {list(_weight.shape)}, not [{num_embeddings}, {embedding_dim}]"
            )
        config = EmbeddingBagConfig(
            num_embeddings,
            embedding_dim,
            "weight",
            _data_type(dtype or (torch.float32 if _weight is None else _weight.dtype)),
            [_FEATURE],
            padding_idx=padding_idx,
            pooling=PoolingType[mode.upper()],
        )
        self.max_norm, self.norm_type, self.scale_grad_by_freq = None, norm_type, False
        self.sparse = True
        self.cache_ratio, self.cache_dir = cache_ratio, cache_dir
        self.mode, self.include_last_offset = mode, include_last_offset
        self.num_embeddings, self.embedding_dim = config.num_embeddings, config.embedding_dim
        self.padding_idx = config.padding_idx
        key = derive_key(int(torch.randint(2**62, (), device="cpu")), config.name)
        default = torch.get_default_device() if _weight is None else _weight.device
        self._open(config, _real_device(device or default), key, trains=True)
        self._fill(_weight)
        self._on_every_rank(lambda: self.warm_up(ids_freq_mapping, warmup_ratio, evict_strategy))

    @classmethod
    def from_pretrained(cls, embeddings: Tensor, freeze: bool = True, **options: Any) -> Self:
        """Return a bag that has a copy of these rows. `options` are the constructor's."""
        if embeddings.dim() != 2:
            raise ValueError(f"embeddings must be 2-D, got {list(embeddings.shape)}")
        bag = cls(len(embeddings), embeddings.shape[1], _weight=embeddings, **options)
        return bag.requires_grad_(not freeze)

    def forward(
        self,
        input: Tensor,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
        shape_hook: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor:
        """Return `[bags, dim]` in the weight's type, passed through any `shape_hook`."""
        if tracer := find_tracer(input, offsets, per_sample_weights):
            pooled = self._record_call(tracer, input, offsets, per_sample_weights)
        else:
            pooled = run_eagerly(self._gated, self._pool, input, offsets, per_sample_weights)
        return pooled if shape_hook is None else shape_hook(pooled)

    def prefetch(self, input: Tensor) -> None:
        """Start bringing in the rows of a coming batch's ids, of any shape."""
        if self._states:
            with torch.no_grad(), suppress(InputError):
                prefetch(self._states[0], self._requests(input.reshape(1, -1), None, None))

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        if ignored_by_wrapping_ddp("weight", None)[0] is not None:
            raise TypeError(
                f"DistributedDataParallel cannot keep copies of a {type(self).__name__} in step; "
                f"use ParallelFreqAwareEmbeddingBag, and wrap the model in DistributedModelParallel"
            )
        return super().named_modules(*args, **kwargs)

    def _place(
        self, config: EmbeddingBagConfig, device: torch.device, key: int
    ) -> tuple[Placement | None, int]:
        """Return where the table lies among the ranks, and the key that they share."""
        return None, key

    def _fill(self, source: Tensor | None) -> None:
        if source is not None:
            self.weight.detach().copy_(source.detach())

    def _on_every_rank(self, action: Callable[[], None]) -> None:
        action()

    def _open(
        self, config: EmbeddingBagConfig, device: torch.device, key: int, *, trains: bool
    ) -> None:
        placement, key = self._place(config, device, key)
        piece = placement.piece if placement else whole_piece(config)
        form = LocalShard(config, piece, torch.device("meta"))
        name = f"{type(self).__name__}({config.num_embeddings}, {config.embedding_dim})"
        where = (name, device, self.cache_ratio, self.cache_dir)
        self._on_every_rank(lambda: CachedShard.__init__(self, form, *where))
        self._info = TableInfo(config, key, torch.tensor(piece.columns, device=device), placement)
        self._gate = LookupGate(is_collective=placement is not None)
        adopt_table(self, self._info, trains=trains)
        refusal = "a cached bag cannot be updated in backward; give it to an optimizer"
        self.weight._in_backward_refusal = refusal  # type: ignore[attr-defined]
        install_step_checks()
        self.initialise(key)
        # The stages see a world of one, whose one table is this rank's columns.
        configs = [replace(config, embedding_dim=piece.width)]
        shared: dict[str, Any] = {
            "context": ShardingContext(None, device, None),
            "optimizer": FusedOptimizer(),
        }
        shared |= {
            "configs": configs,
            "lookups": list_lookups(configs),
            "plan": whole_tables(configs),
        }
        self._states = [
            CollectionState(
                path=name, shards=[self], infos=[self._info], pooled=True, weighted=each, **shared
            )
            for each in ((False, True) if piece.rows else ())
        ]
        for state in self._states:
            state.register()

    def _gated(self, call: Callable[..., Tensor], *arguments: Any) -> Tensor:
        with self._gate:
            return call(*arguments)

    def _pool(self, input: Tensor, offsets: Tensor | None, weights: Tensor | None) -> Tensor:
        requests = self._requests(input, offsets, weights)
        outputs = output_dist(requests.state, lookup(requests.state, requests)).wait()
        return pool_outputs(requests.state, outputs, requests.call.batch).to(self.dtype)

    def _requests(self, input: Tensor, offsets: Tensor | None, weights: Tensor | None) -> Requests:
        features = self._as_features(input, offsets, weights)
        try:
            return input_dist(self._states[weights is not None], features).wait()
        except InputError as error:
            # A bag has no config in which to set `hash_ids`.
            raise InputError(str(error).partition(", or set hash_ids")[0]) from None

    def _as_features(
        self, input: Tensor, offsets: Tensor | None, weights: Tensor | None
    ) -> KeyedJaggedTensor:
        if weights is not None and (self.mode != "sum" or weights.shape != input.shape):
            raise InputError(
                f"per_sample_weights need mode='sum' and the input's shape {list(input.shape)}; "
                f"got mode={self.mode!r} and {list(weights.shape)}"
            )
        if input.dim() == 2 and offsets is None:
            offsets = torch.arange(len(input) + 1, device=input.device) * input.shape[1]
        elif input.dim() != 1 or offsets is None or offsets.dim() != 1:
            raise InputError(
                f"the input must be 2-D with no offsets, or 1-D with 1-D offsets; got "
                f"{list(input.shape)} and {None if offsets is None else list(offsets.shape)}"
            )
        elif not self.include_last_offset:
            offsets = torch.cat([offsets, offsets.new_tensor([len(input)])])
        elif len(offsets) and 0 <= (end := int(offsets[-1])) < len(input):
            input, weights = input[:end], None if weights is None else weights[:end]
        weights = None if weights is None else weights.flatten()
        return KeyedJaggedTensor([_FEATURE], input.flatten(), weights, offsets=offsets)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Move or cast the table block by block, into a new cache and a new `weight`."""
        result, old = fn(self.weight.new_empty(0)), self.weight
        if (result.dtype, result.device) != (old.dtype, old.device):
            self._open_as(self, _data_type(result.dtype), _real_device(result.device))
            # Optimizers that hold the old weight then raise, rather than train nothing.
            old._table_info.replaced = True  # type: ignore[attr-defined]
        weight, self._parameters["weight"] = self.weight, None
        try:
            return super()._apply(fn, recurse)
        finally:
            self._parameters["weight"] = weight

    def __deepcopy__(self, memo: Any) -> Self:
        clone = memo[id(self)] = object.__new__(type(self))
        shared = {name: value for name, value in vars(self).items() if name in _NOT_COPIED}
        memo[id(self.weight)] = self.weight
        own = {name: value for name, value in vars(self).items() if name not in shared}
        vars(clone).update(shared | copy.deepcopy(own, memo))
        clone._open_as(self, self.config.data_type, self.weight.device)
        memo[id(self.weight)] = clone.weight
        return clone

    def _open_as(
        self, source: "FreqAwareEmbeddingBag", data_type: Any, device: torch.device
    ) -> None:
        """Take a new cache, with the rows and the policy that `source` has now."""
        buffer, weight = source._weight_buffer, source.weight
        config: Any = replace(source.config, data_type=data_type)
        self._open(config, device, source._info.key, trains=weight.requires_grad)
        self._cache.restart(buffer.cache.policy, np.zeros(0, np.int64), None)
        # Unused rows begin in FP32, and must not miss a rounding to 16 bits on the way.
        if buffer.dtype not in (torch.float32, self.dtype):
            self.weight.detach().copy_(weight.detach())
            return
        for rows in buffer.cache.changed_rows(buffer):
            self._weight_buffer.write(rows, buffer.read(rows))

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            "a cached table cannot be pickled; use sharding.checkpoint, or its state dict"
        )


def _data_type(dtype: torch.dtype) -> Any:
    if dtype not in _DATA_TYPES:
        raise ValueError(f"a cached table must be one of {list(_DATA_TYPES)}, got {dtype}")
    return _DATA_TYPES[dtype]


def _real_device(given: torch.device | str) -> torch.device:
    device = torch.empty(0, device=given).device
    if device.type not in ("cpu", "cuda"):
        raise ValueError(
            f"a cached table opens at once, so build it on a real device, not {device}"
        )
    return device


def lone_bags(model: nn.Module) -> list[str]:
    """Return the names of the trainable cached bags that know nothing of other ranks."""
    return [
        name
        for name, each in model.named_modules()
        if isinstance(each, FreqAwareEmbeddingBag)
        and each.weight.requires_grad
        and each._info.placement is None
    ]
