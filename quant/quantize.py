"""Turning a trained model's collections into quantized ones."""

from collections.abc import Mapping
from typing import Any, TypeVar, cast

import torch
from torch import nn

from planner.spec.discovery import table_configs
from planner.spec.options import IGNORED, torchrec_options
from planner.spec.tables import DataType
from quant.float_tables import model_collections, shard_blocks, table_weights, tables_group
from quant.modules import (
    QuantCollection,
    QuantEmbeddingBagCollection,
    QuantEmbeddingCollection,
    Tables,
    check_output_dtype,
    copy_ids,
    fill_shard,
)
from quant.widths import TableName, Width, resolve_widths
from sharding.adapters.collections import replace_torchrec_collections
from sharding.comm.objects import gather, run_and_sync_errors
from sharding.modules.replacing import replace_modules
from sharding.modules.sharded import ShardedCollection, shard_collection
from sharding.parallel.checks import refuse_differences

Model = TypeVar("Model", bound=nn.Module)


@torchrec_options(
    "quantization_mapping per_table_weight_dtype fp_weight_dtype quantization_dtype output_dtype",
    quantization_mapping="all collections are quantized; see per_table_weight_dtype",
    fp_weight_dtype=IGNORED,
)
def quantize_inference_model(
    model: Model,
    *,
    quantization_dtype: Width = torch.qint8,
    per_table_weight_dtype: Mapping[str, Width] | None = None,
    output_dtype: torch.dtype = torch.float32,
) -> Model:
    """Replace the model's collections by quantized ones, in place, and return it.

    A model that is itself a collection cannot change in place, so use the result. On a wrapped
    model this is collective: each rank quantizes its own shards, and the plan stays. If any row
    cannot be quantized, the model is left as it was.

    Args:
        quantization_dtype: `torch.qint8`, `quint4x2`, `quint2x4`, a float type, or a `DataType`.
        per_table_weight_dtype: Exceptions, by table name or by `"<module path>.<table name>"`.
        output_dtype: FP32, FP16 or BF16.
    """
    with replace_torchrec_collections(model, is_trained=False) as own:
        return cast(Model, _quantize(own, quantization_dtype, per_table_weight_dtype, output_dtype))


def _quantize(
    model: nn.Module,
    quantization_dtype: Width,
    per_table_weight_dtype: Mapping[str, Width] | None,
    output_dtype: torch.dtype,
) -> nn.Module:
    group = tables_group(model)

    def inspect() -> tuple[dict[str, Any], dict[str, Tables], dict[TableName, DataType]]:
        check_output_dtype(output_dtype)
        collections = model_collections(model)
        tables: dict[str, Tables] = {p: table_weights(p, c) for p, c in collections.items()}
        names = [TableName(path, info.config.name) for path in tables for info, _ in tables[path]]
        widths = resolve_widths(names, quantization_dtype, per_table_weight_dtype)
        return collections, tables, widths

    collections, tables, widths = run_and_sync_errors(group, inspect, "quantizing")
    settings = {f"the type of table '{name}'": width.name for name, width in widths.items()}
    settings["output_dtype"] = str(output_dtype)
    refuse_differences(gather(group, settings, "quantizing"), "quantizing")
    replacements: dict[nn.Module, nn.Module] = {}
    for path, source in collections.items():
        types = [widths[TableName(path, info.config.name)] for info, _ in tables[path]]
        pooled = hasattr(source, "is_weighted")
        kind = QuantEmbeddingBagCollection if pooled else QuantEmbeddingCollection
        target = kind._on_meta(source, tables[path], types, output_dtype)
        if tables[path][0][0].is_for_serving:
            _refuse_requantizing(path, source, target)
        elif isinstance(source, ShardedCollection):
            replacements[source] = _quantize_sharded(source, tables[path], target)
        else:
            replacements[source] = target._fill_from(tables[path])
    for source, quantized in replacements.items():
        if isinstance(source, ShardedCollection) and isinstance(quantized, ShardedCollection):
            source._state.optimizer.drop_tables(source._state.weights)
            quantized._state.register()
    return replace_modules(model, replacements)


def _refuse_requantizing(path: str, source: Any, target: QuantCollection) -> None:
    """Raise unless a collection that is already quantized has the requested types."""
    for old, new in zip(table_configs(source), target._configs, strict=True):
        has = old.data_type.name, source._output_dtype
        wants = new.data_type.name, target._output_dtype
        if has != wants:
            raise ValueError(
                f"table '{TableName(path, old.name)}' is already {has[0]} with {has[1]} output, "
                f"and cannot become {wants[0]} with {wants[1]}; quantize the float model instead"
            )


def _quantize_sharded(
    source: ShardedCollection[Any], tables: Tables, target: QuantCollection
) -> ShardedCollection[Any]:
    state, context = source._state, source._state.context
    where = {
        "path": state.path,
        "plan": state.plan,
        "replicas": state.groups.count,
        "context": context,
        "optimizer": state.optimizer,
    }
    room = (0,) * context.world_size
    quantized = context.run_and_sync_errors(
        lambda: shard_collection(
            target, **where, state_room_bytes=room, cache_dir=source._cache_dir
        ),
        "quantizing",
    )
    failure: Exception | None = None
    for shard, (info, weight) in zip(quantized._state.shards, tables, strict=True):
        blocks = shard_blocks(info, weight, shard.config.data_type.packing)
        try:
            fill_shard(shard, () if failure else blocks, target._output_dtype)
            copy_ids(shard, weight)
        except Exception as error:
            # Raising now would leave the other ranks waiting in the next table's exchange.
            failure = error

    def finish() -> ShardedCollection[Any]:
        if failure:
            raise failure
        return quantized

    return context.run_and_sync_errors(finish, "quantizing")
