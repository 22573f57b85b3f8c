"""Id statistics from sample batches."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from planner import IdStatistics
from planner.spec.discovery import describe_tables, find_collections, table_configs
from sharding.base.errors import InputError
from sharding.kernels.dynamic import home_rows
from sharding.kernels.jobs import Ints
from sharding.modules.collection import table_rows
from sharding.stages.inputs import check_ids, read_batch
from sharding.stages.variable_batch import expansion_of
from sharding.tables.configs import FeatureBinding, TableConfig

# Row edges are put at this many quantiles of the ids, and as many of the distinct ids.
_QUANTILES = 128


def measure_ids(model: nn.Module, batches: Iterable[Any]) -> dict[str, IdStatistics]:
    """Return each table's statistics, for the planner's `statistics=`. It needs no process group.

    Args:
        batches: `KeyedJaggedTensor`s, or tuples, dicts or dataclasses that hold them. Their ids are
            kept in memory, so pass a few dozen batches, not an epoch.
    """
    configs = {
        table.key: config
        for path, collection in find_collections(model).items()
        for table, config in zip(
            describe_tables(collection, path), table_configs(collection), strict=True
        )
    }
    samples = {key: _IdSample(config) for key, config in configs.items()}
    count = 0
    for count, batch in enumerate(batches, 1):
        by_key = {key: features for features in _find_features(batch) for key in features.keys()}  # noqa: SIM118
        try:
            for sample in samples.values():
                sample.add(by_key)
        except InputError as error:
            raise InputError(f"sample batch {count}: {error}") from None
    if not count:
        raise ValueError("measure_ids got no batches; pass a few that are like those of training")
    return {key: sample.statistics() for key, sample in samples.items()}


class _IdSample:
    """One table's ids, batch by batch."""

    def __init__(self, config: TableConfig) -> None:
        self.config, self.batches = config, list[Ints]()
        self.ids, self.samples = np.zeros((2, len(config.feature_names)))

    def add(self, by_key: Mapping[str, Any]) -> None:
        config, rows, positions = self.config, [], []
        for number, feature in enumerate(config.feature_names):
            if feature not in by_key:
                raise InputError(
                    f"table {config.name!r} reads feature {feature!r}, but the batch's "
                    f"KeyedJaggedTensors have keys {list(by_key)}"
                )
            lookups = [FeatureBinding(0, feature, feature)]
            batch = read_batch(
                by_key[feature], lookups, torch.device("cpu"), pooled=True, weighted=False
            )
            check_ids(batch, [config], lookups)
            ids, lengths, _ = batch.part(0)
            rows.append(table_rows(config, ids).numpy())
            # A bag that several samples share is looked up once, so its ids count once.
            (bags,), indices = expansion_of(batch) or ([batch.size], None)
            positions.append(np.repeat(np.arange(batch.size) / max(bags, 1), lengths.numpy()))
            self.ids[number] += len(ids)
            self.samples[number] += bags if indices is None else indices.shape[1]
        # In the order of their samples, so that a prefix is a smaller batch.
        order = np.argsort(np.concatenate(positions), kind="stable")
        self.batches.append(np.concatenate(rows)[order])

    def statistics(self) -> IdStatistics:
        rows, ids = self.config.num_embeddings, np.concatenate(self.batches)
        _, firsts = np.unique(ids, return_index=True)
        read = sorted({len(ids) >> shift for shift in range(len(ids).bit_length())})
        distinct = np.searchsorted(np.sort(firsts), read).tolist()
        both = [ids, np.concatenate([np.unique(own) for own in self.batches])]
        if self.config.dynamic:
            both = [home_rows(torch.from_numpy(own), rows).numpy() for own in both]
        sorted_ids = list(map(np.sort, both))
        quantiles = [own[:: len(own) // _QUANTILES + 1] for own in sorted_ids]
        edges = np.unique(np.concatenate([[0, rows], *quantiles, *(own + 1 for own in quantiles)]))
        ids_below, distinct_below = (
            (np.searchsorted(own, edges) / len(own) if len(own) else edges / rows).tolist()
            for own in sorted_ids
        )
        return IdStatistics(
            ids_per_sample=tuple((self.ids / self.samples.clip(min=1)).tolist()),
            distinct=tuple(zip(read, distinct, strict=True)),
            row_edges=tuple(edges.tolist()),
            ids_below=tuple(ids_below),
            distinct_below=tuple(distinct_below),
        )


def _find_features(batch: Any) -> Iterator[Any]:
    parts: Iterable[Any] = ()
    if hasattr(batch, "keys") and hasattr(batch, "weights_or_none"):
        yield batch
    elif isinstance(batch, Mapping):
        parts = batch.values()
    elif isinstance(batch, Sequence) and not isinstance(batch, str):
        parts = batch
    elif is_dataclass(batch):
        parts = [getattr(batch, field.name) for field in fields(batch)]
    for part in parts:
        yield from _find_features(part)
