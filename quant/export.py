"""An operator through which an exported program reads quantized tables with the tuned kernels."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from planner.spec.documents import decode_document, encode_document
from planner.spec.tables import DataType
from quant.modules import QuantCollection, QuantEmbeddingBagCollection, QuantEmbeddingCollection
from sharding.modules.operator_io import (
    SCHEMA,
    ResultForm,
    flatten_input,
    read_arguments,
    result_form,
)
from sharding.tables.configs import EmbeddingBagConfig, EmbeddingConfig, PoolingType

_KIND, _FORMAT_VERSION = "exported collection", 1
_FIELDS = "num_embeddings", "embedding_dim", "name", "feature_names", "padding_idx", "hash_ids"
# By its first table, the collection that reads a program's tables, and what it was built from.
_BUILT = WeakTensorKeyDictionary()


def use_kernels_in_export(model: nn.Module) -> nn.Module:
    """Make `torch.export` record each quantized collection as one operator. Return the model.

    The program is then as fast as the model, and needs `import quant` before it is loaded.
    """
    found = {p: m for p, m in model.named_modules() if isinstance(m, QuantCollection)}
    if not found:
        raise ValueError(
            f"the {type(model).__name__} has no unsharded quantized collection; call "
            f"quantize_inference_model first, and export before sharding"
        )
    for path, collection in found.items():
        for config in (each for each in collection._configs if each.dynamic):
            raise ValueError(
                f"table {config.name!r} of collection {path!r} is dynamic, and the operator does "
                f"not hold its ids; export the model without use_kernels_in_export"
            )
    for collection in found.values():
        collection._exported_call = _ExportedCall(collection)
    return model


class _ExportedCall:
    def __init__(self, collection: QuantCollection) -> None:
        tables = [
            {name: getattr(config, name) for name in _FIELDS}
            | {"data_type": config.data_type.name}
            | ({"pooling": config.pooling.name} if hasattr(config, "pooling") else {})
            for config in collection._configs
        ]
        fields = {"tables": tables, "is_weighted": getattr(collection, "_is_weighted", False)}
        self._description = encode_document(_KIND, _FORMAT_VERSION, fields)
        self._form = result_form(collection)

    def __call__(self, features: Any, tables: list[nn.Parameter]) -> Any:
        if (given := flatten_input(features)) is None:
            raise TypeError(f"the input must be a KeyedJaggedTensor, got {type(features).__name__}")
        form = self._form
        return form.unflatten(_lookup(*given, *form.arguments(), tables, self._description))


@torch.library.custom_op(
    "shardwise::quantized_lookup",
    mutates_args=(),
    schema=f"({SCHEMA}, Tensor[] tables, str description) -> Tensor[]",
)
def _lookup(*args: Any) -> list[Tensor]:
    given, form, (tables, description) = read_arguments(args)
    key = description, form, [(each.data_ptr(), each.shape, each.dtype) for each in tables]
    if (built := _BUILT.get(tables[0])) is None or built[0] != key:
        built = _BUILT[tables[0]] = key, _build(description, form, tables)
    return form.flatten(built[1](given.features()))


@_lookup.register_fake
def _fake_lookup(*args: Any) -> list[Tensor]:
    given, form, (tables, _) = read_arguments(args)
    return form.fake(given.samples, tables[0])


def _build(description: str, form: ResultForm, tables: list[Tensor]) -> QuantCollection:
    """Return a collection over the memory of a program's tables."""

    def build(document: Any) -> QuantCollection:
        configs: list[Any] = []
        for table in document["tables"]:
            fields = {name: table[name] for name in _FIELDS}
            fields["data_type"] = DataType[table["data_type"]]
            if form.pooled:
                configs.append(EmbeddingBagConfig(**fields, pooling=PoolingType[table["pooling"]]))
            else:
                configs.append(EmbeddingConfig(**fields))
        if form.pooled:
            return QuantEmbeddingBagCollection(configs, document["is_weighted"], "meta", form.dtype)
        return QuantEmbeddingCollection(configs, "meta", form.with_ids, form.dtype)

    # Building a collection draws a seed.
    with torch.random.fork_rng(devices=[]):
        collection = decode_document(description, _KIND, _FORMAT_VERSION, build)
    names = [name for name, _ in collection.named_parameters()]
    state = {name: each.detach() for name, each in zip(names, tables, strict=True)}
    collection.load_state_dict(state, assign=True)
    return collection
