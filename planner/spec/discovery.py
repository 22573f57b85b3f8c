"""Read a model's collections and tables by duck typing, so that torch is never imported."""

from dataclasses import replace
from typing import Any

from planner.spec.tables import DataType, Table, optimizer_name

# A collection's path, and a table's name in it.
TableKey = tuple[str, str]


def is_collection(module: Any) -> bool:
    """Whether `module` describes embedding tables the way a collection does."""
    return hasattr(module, "embedding_bag_configs") or hasattr(module, "embedding_configs")


def is_managed(module: Any) -> bool:
    """Whether `module` is TorchRec's managed-collision collection, whose tables become dynamic."""
    return hasattr(module, "_managed_collision_collection") and hasattr(module, "_embedding_module")


def find_managed(model: Any) -> dict[str, Any]:
    """Return each of those by its module path."""
    return {path: module for path, module in model.named_modules() if is_managed(module)}


def find_collections(model: Any) -> dict[str, Any]:
    """Return each collection under its first module path. The model itself has the path ""."""
    modules = dict(model.named_modules())
    # These have the configs of the collection beside them, and no tables.
    remappers = {id(m._managed_collision_collection) for m in modules.values() if is_managed(m)}
    return {path: m for path, m in modules.items() if is_collection(m) and id(m) not in remappers}


def table_configs(collection: Any) -> list[Any]:
    """Return the configs of a pooled or a sequence collection."""
    pooled = hasattr(collection, "embedding_bag_configs")
    return collection.embedding_bag_configs() if pooled else collection.embedding_configs()


def table_weights(collection: Any) -> dict[str, Any]:
    """Return a collection's weights by table name, in its order."""
    pooled = hasattr(collection, "embedding_bag_configs")
    holders = getattr(collection, "embedding_bags" if pooled else "embeddings", None)
    if holders is None:
        raise TypeError(
            f"{type(collection).__name__} is not supported; use an EmbeddingBagCollection or an "
            f"EmbeddingCollection, shardwise's or TorchRec's"
        )
    return {config.name: holders[config.name].weight for config in table_configs(collection)}


def find_shared_tables(model: Any) -> dict[TableKey, TableKey]:
    """Return each table whose weight an earlier table has too, and that earlier one, its owner."""
    weights = {
        (path, name): weight
        for path, collection in find_collections(model).items()
        for name, weight in table_weights(collection).items()
    }
    owners = {id(weight): key for key, weight in reversed(weights.items())}
    return {key: owners[id(each)] for key, each in weights.items() if owners[id(each)] != key}


def describe_tables(collection: Any, path: str = "") -> tuple[Table, ...]:
    """Return the tables of one collection, in its order."""
    if is_managed(collection):
        return tuple(
            replace(t, dynamic=True) for t in describe_tables(collection._embedding_module, path)
        )
    pooled = hasattr(collection, "embedding_bag_configs")
    weights, tables = table_weights(collection), []
    for config in table_configs(collection):
        weight = weights[config.name]
        fused = getattr(weight, "_optimizer_classes", None)
        tables.append(
            Table(
                path=path,
                name=config.name,
                rows=config.num_embeddings,
                dim=config.embedding_dim,
                data_type=DataType[config.data_type.name],
                ids_per_sample=(1.0,) * len(config.feature_names),
                pooled=pooled,
                weighted=pooled and collection.is_weighted(),
                trained=weight.requires_grad,
                fused_optimizer=optimizer_name(fused[0]) if fused else None,
                dynamic=getattr(config, "dynamic", None) is not None,
            )
        )
    return tuple(tables)


def describe_model(model: Any) -> tuple[Table, ...]:
    """Return the tables of every collection in `model`."""
    around = {id(each._embedding_module): each for each in find_managed(model).values()}
    collections = ((path, around.get(id(c), c)) for path, c in find_collections(model).items())
    return tuple(table for path, module in collections for table in describe_tables(module, path))


def dense_bytes(model: Any, *, training: bool) -> int:
    """Return the bytes that every rank spends on the parameters outside the collections.

    A trained parameter counts five times: itself, its gradient, DDP's bucket and Adam's moments.
    """
    in_tables = {id(p) for module in find_collections(model).values() for p in module.parameters()}
    return sum(
        p.numel() * p.element_size() * (5 if training and p.requires_grad else 1)
        for p in model.parameters()
        if id(p) not in in_tables and not hasattr(p, "_table_info")
    )
