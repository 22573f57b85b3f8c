"""The unsharded sequence collection."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sharding.base.eager import run_or_export
from sharding.base.jagged import JaggedTensor, KeyedJaggedTensor
from sharding.base.keyed import jagged_result
from sharding.base.tracing import find_tracer
from sharding.kernels.routing import Batch
from sharding.modules.collection import Collection, cast_output, table_rows
from sharding.optim.output_clipping import output_clipper
from sharding.stages.variable_batch import expand_lists, expansion_of
from sharding.tables.configs import EmbeddingConfig, FeatureBinding, list_lookups
from sharding.tables.shard import LocalShard


class SequenceMetadata:
    """What TorchRec's models ask of a sequence collection, sharded or not."""

    def embedding_configs(self) -> list[EmbeddingConfig]:
        """Return the tables' configs."""
        raise NotImplementedError

    def embedding_dim(self) -> int:
        """Return the tables' dim, or raise if they have several."""
        dims = sorted({config.embedding_dim for config in self.embedding_configs()})
        if len(dims) > 1:
            raise ValueError(f"the tables have the dims {dims}; read each from embedding_configs()")
        return dims[0]

    def embedding_names_by_table(self) -> list[list[str]]:
        """Return the keys of each table's results."""
        configs = self.embedding_configs()
        lookups = list_lookups(configs)
        return [[each.key for each in lookups if each.table == n] for n in range(len(configs))]


class EmbeddingCollection(Collection, SequenceMetadata):
    """Tables that return one row for each id. `embeddings[name].weight` is a table.

    Args:
        need_indices: Return each feature's ids too, as its result's `weights`.
        use_gather_select: With the next argument, chooses among TorchRec's kernels. No effect.
    """

    _CONFIG = EmbeddingConfig
    _HOLDERS = "embeddings"
    embeddings: nn.ModuleDict
    _use_gather_select = _use_sorted_select = False
    _use_gather_select_per_sharding: Mapping[str, bool] | None = None

    def __init__(
        self,
        tables: Sequence[EmbeddingConfig],
        device: torch.device | str | None = None,
        need_indices: bool = False,
        use_gather_select: bool = False,
        use_gather_select_per_sharding: Mapping[str, bool] | None = None,
    ) -> None:
        super().__init__(tables, device)
        self._need_indices, self._use_gather_select = need_indices, use_gather_select
        self._use_gather_select_per_sharding = use_gather_select_per_sharding

    def embedding_configs(self) -> list[EmbeddingConfig]:
        """Return the tables' configs."""
        return list(self._configs)

    def need_indices(self) -> bool:
        """Whether results carry their ids."""
        return self._need_indices

    def use_gather_select(self) -> bool:
        """Return the argument of that name."""
        return self._use_gather_select

    def use_gather_select_per_sharding(self) -> Mapping[str, bool] | None:
        """Return the argument of that name."""
        return self._use_gather_select_per_sharding

    def use_sorted_select(self) -> bool:
        """Return what `set_use_sorted_select` was given."""
        return self._use_sorted_select

    def set_use_sorted_select(self, use_sorted_select: bool) -> None:
        """Choose among TorchRec's kernels. It has no effect."""
        self._use_sorted_select = use_sorted_select

    def forward(self, features: KeyedJaggedTensor) -> dict[str, JaggedTensor]:
        """Return each feature's rows, FP32 `[ids, dim]` in the input's order, with its lengths."""
        if tracer := find_tracer(features):
            return self._record_call(tracer, features)
        return run_or_export(self._forward, features)

    def _forward(self, features: KeyedJaggedTensor) -> dict[str, JaggedTensor]:
        batch, rows = self._gated_look_up(features)
        rows = output_clipper(self._infos, self._lookups, pooled=False)(rows)
        options: dict[str, Any] = {"dtype": self._output_dtype, "is_torchrec": self._is_torchrec}
        return label_sequences(rows, batch, self._lookups, with_ids=self._need_indices, **options)

    def _look_up(self, features: Any) -> tuple[Batch, Sequence[Tensor]]:
        batch, weights = self._read_input(features, pooled=False, weighted=False), self._weights()
        rows, dynamic = [], self._read_dynamic_rows(batch)
        for index, lookup in enumerate(self._lookups):
            config = self._configs[lookup.table]
            if config.dynamic:
                rows.append(dynamic[index])
                continue
            ids = table_rows(config, batch.part(index)[0])
            rows.append(self._read_rows(config, weights[lookup.table], ids))
        if sum(each.requires_grad for each in rows) > 1:
            rows = _Together.apply(*rows)
        return batch, rows

    def _build_holder(self, shard: LocalShard) -> nn.Module:
        padding_idx = shard.config.padding_idx
        return nn.Embedding(*shard.shape, padding_idx, sparse=True, _weight=shard.weight.detach())


def label_sequences(
    rows: Sequence[Tensor],
    batch: Batch,
    lookups: Sequence[FeatureBinding],
    *,
    with_ids: bool,
    dtype: torch.dtype | None,
    is_torchrec: bool,
) -> dict[str, JaggedTensor]:
    """Return each lookup's rows under its key. Nothing in the result shares the input's memory."""
    by_key = batch.lengths.clone().view(len(batch.names), batch.size)
    expansion, results = expansion_of(batch), {}
    for index, lookup in enumerate(lookups):
        values, lengths = rows[index], by_key[batch.keys[index]]
        ids = batch.part(index)[0].clone() if with_ids else None
        if expansion:
            values, ids, lengths = expand_lists(values, ids, lengths, expansion, index)
        parts = cast_output(values, dtype), ids, lengths
        results[lookup.key] = jagged_result(parts, is_torchrec=is_torchrec)
    return results


class _Together(torch.autograd.Function):
    """Give a call's unused outputs zero gradients, so that it touches rows as when sharded."""

    @staticmethod
    def forward(ctx: Any, *rows: Tensor) -> tuple[Tensor, ...]:
        outputs = tuple(each.detach() for each in rows)
        needed = zip(outputs, ctx.needs_input_grad, strict=True)
        ctx.mark_non_differentiable(*(output for output, trains in needed if not trains))
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        return gradients
