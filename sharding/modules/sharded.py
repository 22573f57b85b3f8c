"""The sharded collections: the three stages, as modules."""

import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Generic, NoReturn, Self, TypeVar

import torch
from torch import Tensor, nn

from planner.spec.placement import ModulePlan
from sharding.base.errors import InputError
from sharding.base.gate import LookupGate
from sharding.base.jagged import JaggedTensor, KeyedJaggedTensor
from sharding.base.keyed import KeyedTensor, Sequences, result_types
from sharding.base.lazy import lazy
from sharding.base.tracing import LeafModule, find_tracer
from sharding.comm.context import ShardingContext
from sharding.comm.transport import Awaitable
from sharding.kernels.routing import Batch
from sharding.modules.collection import Collection, pool_rows
from sharding.modules.embedding import SequenceMetadata, label_sequences
from sharding.modules.embedding_bag import label_bags
from sharding.modules.operator_io import result_form
from sharding.modules.operators import CollectionOperator
from sharding.optim.fused import FusedOptimizer
from sharding.optim.output_clipping import output_clipper
from sharding.stages.input_dist import Requests, input_dist
from sharding.stages.inputs import TableIds
from sharding.stages.lazy_results import lazy_results
from sharding.stages.lookup import Results, lookup, prefetch
from sharding.stages.output_dist import output_dist
from sharding.stages.state import CollectionState
from sharding.stages.table_rows import read_rows
from sharding.stages.variable_batch import expansion_of
from sharding.tables.cache.shard import CachedShard
from sharding.tables.configs import EmbeddingBagConfig, EmbeddingConfig
from sharding.tables.info import (
    TableInfo,
    attach_info,
    direct_use_refusal,
    mark_shared,
    place_table,
)
from sharding.tables.shard import LocalShard
from sharding.tables.torchrec_rows import convert_state_dict

Output = TypeVar("Output")


class ShardedCollection(LeafModule, Generic[Output]):
    """Stands where an unsharded collection stood, with the same parameter names and results.

    The pieces are not filled yet, and the collection is not usable until its state is registered.

    Args:
        plan: Of each of `replicas` groups, which the context must have made.
        shared: By table name, the shards of earlier collections that this one reads too.
    """

    def __init__(
        self,
        source: Collection,
        *,
        path: str,
        plan: ModulePlan,
        context: ShardingContext,
        optimizer: FusedOptimizer | None,
        state_room_bytes: tuple[int, ...],
        replicas: int = 1,
        cache_dir: str | os.PathLike[str] | None = None,
        wire_dtype: torch.dtype | None = None,
        deferred_errors: bool = False,
        divides_gradients: Callable[[], bool] = lambda: True,
        shared: Mapping[str, LocalShard] | None = None,
    ) -> None:
        super().__init__()
        shards, infos = {}, []
        for old, weight in zip(source._infos, source._weights(), strict=True):
            if shared and (owned := shared.get(old.config.name)) is not None:
                shards[old.config.name] = owned
                infos.append(mark_shared(owned.weight))
                continue
            placement = place_table(plan[old.config.name], context, state_room_bytes, replicas)
            config, piece = old.config, placement.piece
            columns = torch.tensor(piece.columns, device=context.device)
            infos.append(replace(old, columns=columns, placement=placement, replaced=False))
            if placement.cache_ratio is None:
                shard = source._build_shard(config, piece, context.device)
            else:
                form = source._build_shard(config, piece, torch.device("meta"))
                name = f"table {config.name!r}" + f" of collection {path!r}" * bool(path)
                shard = CachedShard(form, name, context.device, placement.cache_ratio, cache_dir)
            adopt_table(shard, infos[-1], trains=weight.requires_grad)
            shards[config.name] = shard
        self._cache_dir, self._gate = cache_dir, LookupGate(is_collective=True)
        # Set by a pipeline, while it runs the model.
        self._look_up_prefetched: Callable[[Any], Results | None] | None = None
        self.add_module(source._HOLDERS, nn.ModuleDict(shards))
        self.train(source.training)
        module = weakref.proxy(self)
        self._state = CollectionState(
            path=path,
            configs=source._configs,
            lookups=source._lookups,
            plan=plan,
            replicas=replicas,
            shards=list(shards.values()),
            infos=infos,
            context=context,
            optimizer=optimizer,
            pooled=hasattr(source, "is_weighted"),
            weighted=getattr(source, "_is_weighted", False),
            wire_dtype=wire_dtype,
            deferred_errors=deferred_errors,
            divides_gradients=divides_gradients,
            is_training=lambda: module.training,
        )
        self._clip = output_clipper(
            infos,
            source._lookups,
            pooled=self._state.pooled,
            loss_divisor=lambda: context.world_size if divides_gradients() else 1,
        )
        self._need_indices: bool = getattr(source, "_need_indices", False)
        self._output_dtype, self._is_torchrec = source._output_dtype, source._is_torchrec
        self._operator = CollectionOperator(self._forward, result_form(source), self._state)

    @property
    def device(self) -> torch.device:
        """The device of this rank's pieces."""
        return self._state.context.device

    def output_dtype(self) -> torch.dtype:
        """Return the type of the results."""
        return self._output_dtype or torch.float32

    def input_dist(self, features: KeyedJaggedTensor) -> Awaitable[Requests]:
        """Check the ids and start sending them. `wait()` raises any rank's error. Collective."""
        return input_dist(self._state, features)

    def prefetch(self, batch: KeyedJaggedTensor | Requests) -> None:
        """Start bringing a coming batch's rows into the caches. It never changes a result.

        Given features it is collective. Given what `input_dist` returned for them, it is not.
        """
        if not isinstance(batch, Requests):
            try:
                with torch.no_grad():
                    batch = self.input_dist(batch).wait()
            except InputError:
                # Every rank has it now, and will again when the batch is looked up.
                return
        prefetch(self._state, batch)

    def lookup(self, requests: Requests) -> Results:
        """Read this rank's pieces for every rank's ids."""
        with self._gate:
            return lookup(self._state, requests)

    def output_dist(self, results: Results) -> Awaitable[Output]:
        """Start sending the results back. `wait()` gives the collection's output. Collective."""
        outputs = output_dist(self._state, results)
        batch = results.requests.batch
        with_gradients = torch.is_grad_enabled()

        def finish() -> Output:
            if torch.is_grad_enabled() or not with_gradients:
                return self._label(outputs.wait(), batch)
            # The call must be recorded, in whichever mode its results are waited for.
            with torch.inference_mode(False), torch.enable_grad():
                return self._label(outputs.wait(), batch)

        return Awaitable(finish)

    def forward(self, features: KeyedJaggedTensor) -> Output:
        """Return what the unsharded collection would. Collective."""
        if tracer := find_tracer(features):
            return self._record_call(tracer, features)
        return self._operator(self._forward, features)

    def _forward(self, features: KeyedJaggedTensor) -> Output:
        # Some ranks may look a prefetched batch up twice, and the gate must count alike on all.
        with self._gate:
            results = self._look_up_prefetched(features) if self._look_up_prefetched else None
            results = results or lookup(self._state, self.input_dist(features).wait())
        state, batch = self._state, results.requests.batch
        started = lazy_results(state.context).started
        # Expanding results, or pooling them here, saves tensors, which `checkpoint()` would count.
        is_plain = batch.pooled == state.pooled and not expansion_of(batch)
        if started is None or not is_plain or not state.wire.transport.overlaps:
            return self.output_dist(results).wait()
        started.append(output := self.output_dist(results))
        return self._label_lazily(output, batch)

    def _read_table(self, ids: TableIds) -> Tensor:
        """Return each id's row, inside the gate. Collective."""
        return read_rows(self._state, ids)

    def _label(self, outputs: Sequence[Tensor], batch: Batch) -> Output:
        raise NotImplementedError

    def _label_lazily(self, output: Awaitable[Output], batch: Batch) -> Output:
        raise NotImplementedError

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        convert_state_dict(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._refuse_conversion(fn)
        return self

    def _refuse_conversion(self, fn: Callable[[Tensor], Tensor]) -> None:
        """Raise if `fn`, which is how `.to()` and `.half()` work, would change a table."""
        for shard in self._state.shards:
            result = fn(shard.weight.new_empty(0))
            if (result.dtype, result.device) != (shard.dtype, self.device):
                raise RuntimeError(
                    f"sharded table {shard.config.name!r} cannot be cast or moved from "
                    f"{shard.dtype} on {self.device} to {result.dtype} on {result.device}; set "
                    f"data_type in its config and device= when wrapping, and convert only the "
                    f"dense modules"
                )

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            "a sharded collection cannot be copied or pickled, because it belongs to a process "
            "group; save full_state_dict(model), or copy the model before wrapping it"
        )


class ShardedEmbeddingCollection(ShardedCollection[dict[str, JaggedTensor]], SequenceMetadata):
    """The sharded form of an `EmbeddingCollection`."""

    def embedding_configs(self) -> list[EmbeddingConfig]:
        """Return the tables' configs."""
        return [config for config in self._state.configs if isinstance(config, EmbeddingConfig)]

    def need_indices(self) -> bool:
        """Whether results carry their ids."""
        return self._need_indices

    def _label(self, outputs: Sequence[Tensor], batch: Batch) -> dict[str, JaggedTensor]:
        options: dict[str, Any] = {"dtype": self._output_dtype, "is_torchrec": self._is_torchrec}
        lookups, with_ids = self._state.lookups, self._need_indices
        rows = self._clip(outputs)
        return Sequences(label_sequences(rows, batch, lookups, with_ids=with_ids, **options))

    def _label_lazily(self, output: Awaitable[Any], batch: Batch) -> dict[str, JaggedTensor]:
        # The caller may write to its input before it reads the results.
        batch.lengths = batch.lengths.clone()
        batch.values = batch.values.clone() if self._need_indices else batch.values
        kind = result_types(is_torchrec=self._is_torchrec)[1]

        def wait(key: str) -> JaggedTensor:
            return output.wait()[key]

        return Sequences({x.key: lazy(kind, partial(wait, x.key)) for x in self._state.lookups})


class ShardedEmbeddingBagCollection(ShardedCollection[KeyedTensor]):
    """The sharded form of an `EmbeddingBagCollection`."""

    def embedding_bag_configs(self) -> list[EmbeddingBagConfig]:
        """Return the tables' configs."""
        return [config for config in self._state.configs if isinstance(config, EmbeddingBagConfig)]

    def is_weighted(self) -> bool:
        """Whether the input's weights are applied."""
        return self._state.weighted

    def _label(self, outputs: Sequence[Tensor], batch: Batch) -> KeyedTensor:
        options: dict[str, Any] = {"dtype": self._output_dtype, "is_torchrec": self._is_torchrec}
        state, (pooled,) = self._state, self._clip([pool_outputs(self._state, outputs, batch)])
        return label_bags(pooled, batch, state.configs, state.lookups, **options)

    def _label_lazily(self, output: Awaitable[KeyedTensor], batch: Batch) -> KeyedTensor:
        return lazy(result_types(is_torchrec=self._is_torchrec)[0], output.wait)


def pool_outputs(state: CollectionState, outputs: Sequence[Tensor], batch: Batch) -> Tensor:
    """Return a call's pooled matrix. Where its weights need gradients, it has only rows so far."""
    if batch.pooled:
        return outputs[0]
    pooled = [
        pool_rows(state.configs[each.table], outputs[index], *batch.part(index))
        for index, each in enumerate(state.lookups)
    ]
    return torch.cat(pooled, dim=1)


def shard_collection(source: Collection, **where: Any) -> ShardedCollection[Any]:
    """Return the sharded form of `source`; `where` holds `ShardedCollection`'s arguments."""
    if hasattr(source, "is_weighted"):
        return ShardedEmbeddingBagCollection(source, **where)
    return ShardedEmbeddingCollection(source, **where)


def adopt_table(shard: LocalShard, info: TableInfo, *, trains: bool) -> None:
    """Make a shard's weight a table, whose gradients come only through the stages."""
    attach_info(shard.weight, info)
    if shard.dynamic and info.placement:
        shard.dynamic.is_primary = info.placement.is_primary
    if shard.weight.is_floating_point():
        refusal = direct_use_refusal(f"sharded table {info.config.name!r}")
        shard.weight.requires_grad_().register_hook(refusal)
        shard.weight.requires_grad_(trains)
