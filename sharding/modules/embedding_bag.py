"""The unsharded pooled collection."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sharding.base.eager import run_or_export
from sharding.base.jagged import KeyedJaggedTensor
from sharding.base.keyed import KeyedTensor, keyed_result
from sharding.base.torch_compat import is_exporting
from sharding.base.tracing import find_tracer
from sharding.kernels.routing import Batch
from sharding.modules.collection import Collection, cast_output, pool_rows, table_rows
from sharding.optim.output_clipping import output_clipper
from sharding.stages.variable_batch import expand_bags, expansion_of
from sharding.tables.configs import EmbeddingBagConfig, FeatureBinding, TableConfig, is_mean
from sharding.tables.shard import LocalShard


class EmbeddingBagCollection(Collection):
    """Tables that return one vector for each bag of ids. `embedding_bags[name].weight` is a table.

    Args:
        is_weighted: Multiply each row by its id's weight. If not, the input's weights are ignored.
    """

    _CONFIG = EmbeddingBagConfig
    _HOLDERS = "embedding_bags"
    embedding_bags: nn.ModuleDict

    def __init__(
        self,
        tables: Sequence[EmbeddingBagConfig],
        is_weighted: bool = False,
        device: torch.device | str | None = None,
    ) -> None:
        for config in tables:
            if is_weighted and is_mean(config):
                raise ValueError(
                    f"table {config.name!r} asks for a weighted mean, whose divisor is ambiguous; "
                    f"use PoolingType.SUM with weights that add up to 1 in each bag"
                )
        super().__init__(tables, device)
        self._is_weighted = is_weighted

    def embedding_bag_configs(self) -> list[EmbeddingBagConfig]:
        """Return the tables' configs."""
        return list(self._configs)

    def is_weighted(self) -> bool:
        """Whether the input's weights are applied."""
        return self._is_weighted

    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        """Return FP32 `[batch size, sum of dims]`, table by table. An empty bag gives zeros."""
        if tracer := find_tracer(features):
            return self._record_call(tracer, features)
        return run_or_export(self._forward, features)

    def _forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        batch, outputs = self._gated_look_up(features)
        (pooled,) = output_clipper(self._infos, self._lookups, pooled=True)(outputs)
        options: dict[str, Any] = {"dtype": self._output_dtype, "is_torchrec": self._is_torchrec}
        return label_bags(pooled, batch, self._configs, self._lookups, **options)

    def _look_up(self, features: Any) -> tuple[Batch, Sequence[Tensor]]:
        batch = self._read_input(features, pooled=True, weighted=self._is_weighted)
        weights, dynamic = self._weights(), self._read_dynamic_rows(batch)
        pooled = [
            pool_rows(self._configs[lookup.table], dynamic[index], *batch.part(index))
            if index in dynamic
            else self._pool(self._configs[lookup.table], weights[lookup.table], *batch.part(index))
            for index, lookup in enumerate(self._lookups)
        ]
        return batch, [torch.cat(pooled, dim=1)]

    def _pool(
        self,
        config: TableConfig,
        table: Tensor,
        ids: Tensor,
        lengths: Tensor,
        weights: Tensor | None,
    ) -> Tensor:
        ids = table_rows(config, ids)
        if table.dtype != torch.float32 or is_exporting() or not len(ids):
            return pool_rows(config, self._read_rows(config, table, ids), ids, lengths, weights)
        return F.embedding_bag(
            ids,
            table,
            lengths.cumsum(0) - lengths,
            mode="mean" if is_mean(config) else "sum",
            sparse=True,
            per_sample_weights=weights,
            padding_idx=config.padding_idx,
        )

    def _build_holder(self, shard: LocalShard) -> nn.Module:
        return nn.EmbeddingBag(
            *shard.shape,
            mode="mean" if is_mean(shard.config) else "sum",
            sparse=True,
            _weight=shard.weight.detach(),
            include_last_offset=True,
            padding_idx=shard.config.padding_idx,
        )


def label_bags(
    values: Tensor,
    batch: Batch,
    tables: Sequence[TableConfig],
    lookups: Sequence[FeatureBinding],
    *,
    dtype: torch.dtype | None,
    is_torchrec: bool,
) -> KeyedTensor:
    """Return each sample's pooled vectors of all lookups under their keys."""
    dims = [tables[lookup.table].embedding_dim for lookup in lookups]
    if expansion := expansion_of(batch):
        values = expand_bags(values, dims, expansion)
    values = cast_output(values, dtype)
    return keyed_result([lookup.key for lookup in lookups], dims, values, is_torchrec=is_torchrec)
