"""What must hold of a model, and of all ranks' models together, before anything is changed."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

import torch
from torch import nn

from planner.plan import ShardingPlan
from planner.spec.discovery import find_collections, find_shared_tables
from sharding.base.torch_compat import gradient_hooks, has_forward_hooks
from sharding.modules.collection import Collection
from sharding.modules.replacing import refuse_aliases
from sharding.optim.fused_options import fused_options
from sharding.optim.in_backward import step_after_gradient
from sharding.optim.output_clipping import max_gradient
from sharding.parallel.shared_tables import check_shared_tables
from sharding.tables.cache.shard import CachedShard
from sharding.tables.cache.tensor import CachedTensor
from sharding.tables.info import hook_refusal, table_info
from sharding.tables.shard import whole_piece


def check_model(model: nn.Module) -> dict[str, Collection]:
    """Return the model's collections by path, or raise if it cannot be sharded faithfully."""
    collections = find_collections(model)
    for path, collection in collections.items():
        check_collection(path, collection)
        if path and collection._infos[0].replaced:
            warnings.warn(
                f"collection {path!r} has been sharded for another model, and this one gets its "
                f"own copy of the tables; to share them, wrap one module that holds both models",
                stacklevel=1,
            )
    check_shared_tables(model, collections)
    # An owner learns only now of an optimizer that a later collection has for its weight.
    for collection in collections.values():
        collection._attach_infos()
    holders = {id(holder) for each in collections.values() for holder in each.modules()}
    holders.update(id(each) for each in model.modules() if isinstance(each, CachedShard))
    for path, module in model.named_modules():
        for name, param in module.named_parameters(prefix=path, recurse=False):
            if (info := table_info(param)) and id(module) not in holders:
                raise ValueError(
                    f"parameter {name!r} is tied to table {info.config.name!r}, and "
                    f"sharding would untie them; read its rows through a collection, which "
                    f"may share the weight with another"
                )
    refuse_aliases(model, collections)
    return collections


def check_collection(path: str, collection: Any) -> None:
    """Raise unless another module can take the place of `collection` with nothing lost."""
    what = f"{type(collection).__name__} at {path!r}"
    if hasattr(collection, "input_dist"):
        raise ValueError(f"{what} is already sharded; wrap a model only once")
    if not isinstance(collection, Collection):
        raise TypeError(
            f"{what} is not supported; use an EmbeddingBagCollection or an EmbeddingCollection, "
            f"shardwise's or TorchRec's"
        )
    own_modules = len(list(collection.modules())) > len(collection._configs) + 2
    if (
        not type(collection).forward.__module__.startswith("sharding.")
        or own_modules
        or len(list(collection.parameters(recurse=True))) > len(collection._configs)
        or any(map(has_forward_hooks, collection.modules()))
    ):
        raise TypeError(
            f"{what} has a forward, a hook or parameters of its own, which sharding would drop; "
            f"put them in a module that holds the collection"
        )
    collection._attach_infos()
    for weight, info in zip(collection._weights(), collection._infos, strict=True):
        shard = collection._build_shard(info.config, whole_piece(info.config), torch.device("meta"))
        if (weight.shape, weight.dtype) != (shard.shape, shard.dtype):
            raise ValueError(
                f"table {info.config.name!r} of {what} is {weight.dtype} {list(weight.shape)}, but "
                f"its config says {shard.dtype} {list(shard.shape)}; set data_type and the shape "
                f"in the config rather than casting or replacing the weight"
            )
        if info.fused is None and hasattr(weight, "_optimizer_classes"):
            raise ValueError(
                f"table {info.config.name!r} of {what} has another library's optimizer in "
                f"backward; use sharding.optim.apply_optimizer_in_backward"
            )
        if any(
            getattr(hook, "__module__", "") != step_after_gradient.__module__
            for hook in gradient_hooks(weight)
        ):
            raise ValueError(hook_refusal(info))


def describe_job(
    model: nn.Module,
    collections: Mapping[str, Collection],
    plan: ShardingPlan | None,
    **arguments: object,
) -> dict[str, str]:
    """Return, by subject, everything that must be the same on every rank."""
    settings = {f"the argument {name}": repr(value) for name, value in arguments.items()}
    settings["the plan"] = "left to the planner" if plan is None else "given"
    settings["the list of collections"] = repr(list(collections))
    settings["the shared tables"] = repr(find_shared_tables(model))
    for path, collection in collections.items():
        settings[f"collection {path!r}"] = (
            f"{type(collection).__name__} of {[config.name for config in collection._configs]}"
            + ", weighted" * getattr(collection, "_is_weighted", False)
        )
        for info in collection._infos:
            subject, config = f"table {info.config.name!r} of {path!r}", info.config
            for field in fields(config):
                value = getattr(config, field.name)
                settings[f"{field.name} of {subject}"] = "given" if callable(value) else repr(value)
            settings[f"the fused optimizer of {subject}"] = repr(
                info.fused and fused_options(*info.fused, info)
            )
            settings[f"max_gradient of {subject}"] = repr(max_gradient(info))
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        trains = ", trained" * tensor.requires_grad
        shape = "cached" if isinstance(tensor, CachedTensor) else list(tensor.shape)
        settings[f"tensor {name!r}"] = f"{tensor.dtype} {shape}{trains}"
    settings["the order of the parameters"] = repr([name for name, _ in model.named_parameters()])
    return settings | describe_plan(plan)


def describe_plan(plan: ShardingPlan | None) -> dict[str, str]:
    """Return, by subject, what must be the same in every rank's plan."""
    settings = {
        f"the plan of table {table.name!r} of {path!r}": f"{table.route}, {table.pieces()}"
        + f", cache_ratio={table.cache_ratio}" * bool(table.cache_ratio)
        for path, module in (plan or {}).items()
        for table in module.tables
    }
    settings["the plan's replicas"] = repr(plan.replicas if plan else 1)
    settings["the plan's estimate"] = repr(plan and plan.estimate and plan.estimate.capacity_bytes)
    return settings


def refuse_differences(jobs: Sequence[Mapping[str, str]], doing: str = "wrapping") -> None:
    """Raise for the first subject on which some rank differs from rank 0."""
    for rank, job in enumerate(jobs):
        for subject in {**jobs[0], **job}:
            ours, theirs = jobs[0].get(subject, "absent"), job.get(subject, "absent")
            if ours != theirs:
                raise ValueError(
                    f"the ranks are {doing} different models or plans: {subject} is {ours} on "
                    f"rank 0 but {theirs} on rank {rank}; build the same on every rank"
                )
