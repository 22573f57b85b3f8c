"""Reading a model's dynamic tables, sharded or not: their ids and rows, and their counts."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from planner.spec.discovery import find_collections, table_configs
from planner.spec.errors import suggest
from sharding.base.torch_compat import uncompiled
from sharding.kernels.dynamic import EXPIRED
from sharding.kernels.jobs import ENCODINGS
from sharding.kernels.reference.rows import decode
from sharding.tables.dynamic.store import DynamicStore, dynamic_store
from sharding.tables.info import table_info
from sharding.tables.shard import LocalShard

T = TypeVar("T")


@dataclass(frozen=True, slots=True, kw_only=True)
class DynamicStatistics:
    """One dynamic table, over all ranks. The last four run from the building of the model.

    Attributes:
        size: The ids that it holds.
        step: The updates that it has had, those before a checkpoint included.
        evicted: The ids that lost their row to another; `expired`, those dropped by `ttl_steps`.
        refused: The new ids of each call that found no room.
    """

    capacity: int
    size: int
    step: int
    admitted: int
    evicted: int
    expired: int
    refused: int

    @property
    def load(self) -> float:
        """The share of the rows that are in use."""
        return self.size / self.capacity


def dynamic_rows(model: nn.Module, table: str) -> tuple[Tensor, Tensor]:
    """Return the ids that a dynamic table holds, ascending, and their FP32 rows. Collective.

    Every rank gets all of them, on CPU.

    Args:
        table: Its name, or `"<module path>.<name>"`.
    """
    shards = _find_table(model, table)

    def read(shard: LocalShard, store: DynamicStore) -> tuple[Tensor, list[int], Tensor]:
        slots = (store.stamps >= store.oldest_stamp).nonzero()[:, 0]
        columns = shard.stored_columns(shard.piece)
        return store.ids[slots].cpu(), columns, shard.weight.detach()[slots].cpu()

    parts, config = _from_all_ranks(shards, read, f"dynamic_rows of {table!r}"), shards[0].config
    ids = torch.cat([own for own, _, _ in parts]).unique()
    stored = parts[0][2].new_empty(len(ids), shards[0].whole_shape[1])
    for own, columns, values in parts:
        stored[torch.searchsorted(ids, own)[:, None], columns] = values
    if not config.data_type.is_quantized:
        return ids, stored.float()
    return ids, decode(stored, ENCODINGS[config.data_type])[:, : config.embedding_dim].contiguous()


def dynamic_statistics(model: nn.Module) -> dict[str, DynamicStatistics]:
    """Return the load and counts of each dynamic table, by `"<module path>.<name>"`. Collective."""

    def count(shard: LocalShard, store: DynamicStore) -> Any:
        (size, expired), counts = (
            store.occupancy() if store.is_primary else (0, 0),
            store.counts.copy(),
        )
        counts[EXPIRED] += expired
        return np.append(size, counts)

    found = {}
    for key, (_, shards) in _tables(model).items():
        if (store := dynamic_store(shards[0].weight)) is not None:
            totals = np.sum(_from_all_ranks(shards, count, "dynamic_statistics"), axis=0).tolist()
            counts = dict(
                zip(("size", "admitted", "evicted", "expired", "refused"), totals, strict=True)
            )
            found[key] = DynamicStatistics(
                capacity=store.config.num_embeddings, step=store.step, **counts
            )
    return found


def _tables(model: nn.Module) -> dict[str, tuple[str, Sequence[LocalShard]]]:
    """Return each table's name, and what this process holds of it."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be an nn.Module, got {type(model).__name__}")
    return dict(_each_table(uncompiled(model)))


def _each_table(model: nn.Module) -> Iterator[tuple[str, tuple[str, Any]]]:
    for path, collection in find_collections(model).items():
        holders = getattr(collection, "embedding_bags", None) or collection.embeddings
        for config in table_configs(collection):
            holder = holders[config.name]
            yield (
                f"{path}.{config.name}".lstrip("."),
                (config.name, getattr(holder, "shards", [holder])),
            )


def _find_table(model: nn.Module, name: str) -> Sequence[LocalShard]:
    tables = _tables(model)
    keys = [name] if name in tables else [key for key, (own, _) in tables.items() if own == name]
    if not keys:
        known = {*tables, *(own for own, _ in tables.values())}
        raise ValueError(f"the model has no table {name!r}; {suggest(str(name), known)}")
    if len({id(tables[key][1][0].weight) for key in keys}) > 1:
        raise ValueError(f"several collections have a table {name!r}; name one of {keys}")
    shards = tables[keys[0]][1]
    if dynamic_store(shards[0].weight) is None:
        raise ValueError(
            f"table {name!r} is not dynamic, so an id is the number of its row; read it from "
            f"full_state_dict(model), or give its config dynamic=DynamicIds()"
        )
    return shards


def _from_all_ranks(
    shards: Sequence[LocalShard], read: Callable[[LocalShard, DynamicStore], T], what: str
) -> list[T]:
    def read_own() -> list[T]:
        if shards[0].weight.is_meta:
            raise ValueError(
                f"table {shards[0].config.name!r} is on the meta device, and holds nothing; wrap "
                f"the model in DistributedModelParallel, or build it on a real device"
            )
        return [read(each, store) for each in shards if (store := dynamic_store(each.weight))]

    info = table_info(shards[0].weight)
    if not info or not info.placement:
        return read_own()
    context = info.placement.context
    return [
        each
        for own in context.gather(context.run_and_sync_errors(read_own, what), what)
        for each in own
    ]
