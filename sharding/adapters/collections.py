"""Replacing TorchRec's collections by ours, which share their weights."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from planner.spec.discovery import (
    TableKey,
    find_collections,
    find_managed,
    find_shared_tables,
    table_configs,
    table_weights,
)
from planner.spec.options import refuse_options
from planner.torchrec import fused_params, is_torchrec
from sharding.adapters.fused_params import apply_fused_optimizers
from sharding.adapters.managed_collision import (
    ManagedCollisionAdapter,
    check_managed,
    keep_learnt_rows,
)
from sharding.base.torch_compat import gradient_hooks, has_forward_hooks
from sharding.modules.collection import Collection
from sharding.modules.embedding import EmbeddingCollection
from sharding.modules.embedding_bag import EmbeddingBagCollection
from sharding.modules.replacing import refuse_aliases, replace_modules
from sharding.tables.configs import DynamicIds
from sharding.tables.info import hook_refusal

_CLASS_NAMES = ("EmbeddingBagCollection", "EmbeddingCollection")
_HOLDER_OPTIONS = ("padding_idx", "max_norm", "scale_grad_by_freq")


@contextmanager
def replace_torchrec_collections(
    model: nn.Module, sharders: Sequence[Any] | None = None, *, is_trained: bool = True
) -> Iterator[nn.Module]:
    """Yield the model with only our collections. An error in the block puts TorchRec's back.

    Args:
        sharders: Their `fused_params` give the tables an optimizer in backward, if `is_trained`.
    """
    theirs = {p: c for p, c in find_collections(model).items() if is_torchrec(c, *_CLASS_NAMES)}
    around, shared = find_managed(model), find_shared_tables(model)
    refuse_aliases(model, theirs | around)
    managed = {each._embedding_module: (path, each) for path, each in around.items()}
    if tied := [key for pair in shared.items() for key in pair if theirs.get(key[0]) in managed]:
        raise ValueError(
            f"table {tied[0][1]!r} of {tied[0][0]!r} has managed collision and shares its weight, "
            f"so two mappings of ids would meet in its rows; share a table with "
            f"dynamic=DynamicIds() between shardwise's collections"
        )
    replacements: dict[nn.Module, nn.Module] = {
        c: _convert_managed(*managed[c]) if c in managed else _convert(path, c)
        for path, c in theirs.items()
    }
    adapters: dict[nn.Module, nn.Module] = {}
    for source, (path, each) in managed.items():
        if source not in replacements:
            raise TypeError(
                f"{type(each).__name__} at {path!r} holds a {type(source).__name__}; give it "
                f"TorchRec's float collection, or use dynamic=DynamicIds() in its place"
            )
        adapters[each] = ManagedCollisionAdapter(replacements[source])
    result = replace_modules(replace_modules(model, replacements), adapters)
    try:
        _share_again(find_collections(result), shared, sharders if is_trained else None)
        for collection in find_collections(result).values():
            if is_trained and isinstance(collection, Collection):
                source = next((c for c, ours in replacements.items() if ours is collection), None)
                apply_fused_optimizers(
                    collection, source, fused_params(sharders, pooled=_is_pooled(collection))
                )
        yield result
    except BaseException:
        for done in (adapters, replacements):
            replace_modules(model, {ours: source for source, ours in done.items()})
        raise


def convert_collection(path: str, collection: Any) -> Any:
    """Return a TorchRec collection as ours, sharing its weights, and anything else as it is."""
    return _convert(path, collection) if is_torchrec(collection, *_CLASS_NAMES) else collection


def _share_again(
    collections: Mapping[str, Any], shared: Mapping[TableKey, TableKey], sharders: Any
) -> None:
    """Give converted tables the one weight that they had, or raise if sharders disagree on it."""
    for (path, name), (owner_path, owner_name) in shared.items():
        user, owner = collections[path], collections[owner_path]
        first, second = (fused_params(sharders, pooled=_is_pooled(each)) for each in (owner, user))
        if first != second:
            raise ValueError(
                f"tables {owner_name!r} of {owner_path!r} and {name!r} of {path!r} share a weight, "
                f"but their sharders have the fused_params {first} and {second}; give both the same"
            )
        if isinstance(user, Collection) and isinstance(owner, Collection):
            getattr(user, user._HOLDERS)[name].weight = table_weights(owner)[owner_name]


def _is_pooled(collection: Any) -> bool:
    return hasattr(collection, "embedding_bag_configs")


def _convert_managed(path: str, managed: Any) -> Collection:
    """Return the collection within a managed-collision one, with dynamic tables of its own."""
    check_managed(path, managed)
    source = managed._embedding_module
    static, weights = _convert(path, source), table_weights(source)
    configs = [replace(config, dynamic=DynamicIds()) for config in static._configs]
    ours = _build(source, configs, static.device)
    for own, theirs in zip(ours._weights(), weights.values(), strict=True):
        own.requires_grad_(theirs.requires_grad)
    keep_learnt_rows(path, managed, weights, ours)
    return ours.train(source.training)


def _build(source: Any, configs: Sequence[Any], device: torch.device | str) -> Collection:
    ours: Collection
    if _is_pooled(source):
        ours = EmbeddingBagCollection(configs, source.is_weighted(), device)
    else:
        ours = EmbeddingCollection(configs, device, source.need_indices())
    ours._is_torchrec = True
    return ours


def _convert(path: str, source: Any) -> Collection:
    what, configs = f"{type(source).__name__} at {path!r}", table_configs(source)
    holders = source.embedding_bags if _is_pooled(source) else source.embeddings
    if (
        type(source).forward.__module__ != "torchrec.modules.embedding_modules"
        or len(list(source.modules())) > len(configs) + 2
        or len(list(source.parameters())) > len(configs)
        or any(map(has_forward_hooks, source.modules()))
    ):
        raise TypeError(
            f"{what} has a forward, a hook or parameters of its own, which sharding would drop; "
            f"put them in a module that holds a float collection"
        )
    # A collection draws the seed of its initial weights, which only tables on `meta` will use.
    with torch.random.fork_rng([], not any(weight.is_meta for weight in source.parameters())):
        ours = _build(source, configs, "meta")
    for info, own in zip(ours._infos, getattr(ours, ours._HOLDERS).values(), strict=True):
        holder = holders[info.config.name]
        options = {name: getattr(holder, name) for name in _HOLDER_OPTIONS}
        refuse_options(f"table {info.config.name!r} of {what}", options, {})
        if getattr(holder, "mode", None) != getattr(own, "mode", None):
            raise ValueError(
                f"table {info.config.name!r} of {what} has mode={holder.mode!r}, but its config "
                f"says {own.mode!r}; make them agree"
            )
        if gradient_hooks(holder.weight):
            raise ValueError(hook_refusal(info))
        if not holder.weight.is_meta:
            # TorchRec keeps an unsharded BF16 table in FP16.
            is_bf16 = (holder.weight.dtype, own.weight.dtype) == (torch.float16, torch.bfloat16)
            values = holder.weight.detach()
            own.weight = nn.Parameter(values.bfloat16() if is_bf16 else values)
        own.weight.requires_grad_(holder.weight.requires_grad)
    ours._attach_infos()
    return ours.train(source.training)
