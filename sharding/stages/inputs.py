"""Reading and checking a call's input. Sharded and unsharded collections refuse the same things."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sharding.base.errors import InputError
from sharding.base.jagged import KeyedJaggedTensor, is_jagged
from sharding.base.torch_compat import record_check
from sharding.kernels.routing import MAX_IDS, Batch
from sharding.stages.input_tensors import read_integers, read_weights
from sharding.stages.variable_batch import (
    PaddedBatch,
    check_indices,
    is_variable,
    pad_lengths,
    trace_padding,
)
from sharding.tables.configs import FeatureBinding, TableConfig


class TableIds(NamedTuple):
    """An input that asks for rows of one table, whatever the collection's kind and features.

    Attributes:
        ids: Contiguous int64, on the collection's device.
        admits: Whether a dynamic table may admit and stamp them, as in a training call.
    """

    table: int
    ids: Tensor
    admits: bool

    def first_lookup(self, lookups: Sequence[FeatureBinding]) -> int:
        """Return the lookup whose output has the rows."""
        return [each.table for each in lookups].index(self.table)

    def length_per_key(self, lookups: Sequence[FeatureBinding]) -> list[int]:
        """Return each lookup's number of ids."""
        first = self.first_lookup(lookups)
        return [len(self.ids) * (number == first) for number in range(len(lookups))]

    def as_batch(self, lookups: Sequence[FeatureBinding]) -> Batch:
        """Return one sample, in which each lookup has a key of its own."""
        lengths = self.ids.new_zeros(len(lookups))
        lengths[self.first_lookup(lookups)] = len(self.ids)
        names, keys = [each.feature for each in lookups], np.arange(len(lookups))
        return PaddedBatch(self.ids, lengths, None, 1, names, keys, pooled=False)


def read_batch(
    features: Any,
    lookups: Sequence[FeatureBinding],
    device: torch.device,
    *,
    pooled: bool,
    weighted: bool,
) -> Batch:
    """Return the input in the form that kernels take, with everything but its ids checked."""
    batch = view_batch(features, lookups, device, pooled=pooled, weighted=weighted)
    count_ids(batch)
    return batch


def view_batch(
    features: Any,
    lookups: Sequence[FeatureBinding],
    device: torch.device,
    *,
    pooled: bool,
    weighted: bool,
) -> Batch:
    """Do the part of `read_batch` that reads no tensor's values."""
    if isinstance(features, TableIds):
        return features.as_batch(lookups)
    if is_jagged(features) and hasattr(features, "keys") and not features.keys():
        # With no samples either, it is the empty batch of every feature.
        names = [] if features.stride() else list(dict.fromkeys(each.feature for each in lookups))
        features = KeyedJaggedTensor(names, features.values(), lengths=features.lengths())
    lookup_keys = np.array(key_positions(features, lookups), dtype=np.int64)
    keys, expansion = features.keys(), None
    values = read_integers("values", features.values(), device)
    lengths = read_integers("lengths", features.lengths(), device)
    if is_variable(features):
        by_key, expansion = pad_lengths(features, lengths, lookup_keys.tolist(), pooled=pooled)
        lengths, size = by_key.flatten(), by_key.shape[1]
    elif len(lengths) != len(keys) * (size := int(features.stride())):
        raise InputError(
            f"the input has {len(lengths)} lengths, but {len(keys)} keys with a batch size of "
            f"{size} need {len(keys) * size}; give every key one length a sample"
        )
    weights = read_weights(features.weights_or_none(), len(values), device) if weighted else None
    offsets = features.offsets_or_none()
    offsets = offsets if offsets is not None and len(offsets) else None
    return PaddedBatch(
        values, lengths, weights, size, keys, lookup_keys, pooled, offsets, None, expansion
    )


def count_ids(batch: Batch) -> None:
    """Check a batch's lengths and inverse indices on the host, and set its `key_bounds`."""
    keys, values = batch.names, len(batch.values)
    if batch.offsets is not None and batch.offsets[0]:
        raise offset_error(keys, int(batch.offsets[0]))
    check_indices(batch)
    key_bounds = np.zeros(len(keys) + 1, dtype=np.int64)
    if batch.size:
        by_key = batch.lengths.cpu().numpy().reshape(len(keys), batch.size)
        # Unsigned, a negative length is huge. The bound also keeps the sums from overflowing.
        unsigned = by_key.view(np.uint64)
        if unsigned.max() > MAX_IDS:
            key, sample = np.argwhere(unsigned > MAX_IDS)[0]
            raise length_error(keys[key], by_key[key, sample], sample, values)
        by_key.sum(axis=1).cumsum(out=key_bounds[1:])
    if key_bounds[-1] != values:
        raise total_error(keys, key_bounds[-1], values)
    batch.key_bounds = key_bounds
    if values * len(batch.keys) > MAX_IDS and batch.lookup_ids.sum() > MAX_IDS:
        raise InputError(
            f"one call looks up {batch.lookup_ids.sum():,} ids, and the most is {MAX_IDS:,}; "
            f"use smaller batches"
        )


def key_positions(features: Any, lookups: Sequence[FeatureBinding]) -> list[int]:
    """Return where each lookup's feature stands among the input's keys."""
    if not hasattr(features, "weights_or_none") or not hasattr(features, "keys"):
        raise InputError(f"the input must be a KeyedJaggedTensor, got {type(features).__name__}")
    keys = features.keys()
    positions = {key: position for position, key in enumerate(keys)}
    if len(positions) < len(keys):
        raise InputError(f"the input has key {Counter(keys).most_common(1)[0][0]!r} more than once")
    try:
        return [positions[lookup.feature] for lookup in lookups]
    except KeyError as error:
        raise InputError(
            f"the input lacks feature {error}; its keys are {keys}. Give the feature empty bags "
            f"if it has no ids"
        ) from None


def check_ids(
    batch: Batch, tables: Sequence[TableConfig], lookups: Sequence[FeatureBinding]
) -> None:
    """Raise for the first id that its table has no row for."""
    for index, lookup in enumerate(lookups):
        config = tables[lookup.table]
        if config.hash_ids or config.dynamic:
            continue
        ids, lengths, _ = batch.part(index)
        outside = (ids < 0) | (ids >= config.num_embeddings)
        if outside.any():
            position = outside.nonzero()[0, 0]
            sample = int((lengths.cumsum(0) <= position).sum())
            raise id_error(lookup, config, int(ids[position]), sample)


def offset_error(keys: Sequence[str], first: int) -> InputError:
    """Return the error for offsets that do not begin at 0."""
    return InputError(f"the offsets of features {keys} begin at {first}, not at 0")


def length_error(key: str, length: int, sample: int, values: int) -> InputError:
    """Return the error for a negative or a huge length."""
    return InputError(
        f"feature {key!r} has length {length} in sample {sample}; lengths must be from 0 to "
        f"{values}, the number of values"
    )


def total_error(keys: Sequence[str], total: int, values: int) -> InputError:
    """Return the error for lengths that do not add up."""
    return InputError(
        f"the lengths of features {keys} add up to {total}, but there are {values} values"
    )


def id_error(lookup: FeatureBinding, config: TableConfig, value: int, sample: int) -> InputError:
    """Return the error for an id that its table has no row for."""
    return InputError(
        f"feature {lookup.feature!r} has id {value} in sample {sample}, outside "
        f"[0, {config.num_embeddings}) of table {config.name!r}; fix the data, raise "
        f"num_embeddings, or set hash_ids=True or dynamic=DynamicIds() on the table"
    )


@dataclass(slots=True, kw_only=True)
class _TracedBatch(PaddedBatch):
    """A batch whose sizes are symbols."""

    parts: Sequence[tuple[Tensor, Tensor, Tensor | None]]

    def part(self, lookup: int) -> tuple[Tensor, Tensor, Tensor | None]:
        return self.parts[self.keys[lookup]]


def trace_batch(
    features: Any,
    tables: Sequence[TableConfig],
    lookups: Sequence[FeatureBinding],
    *,
    pooled: bool,
    weighted: bool,
) -> Batch:
    """Return the input, for any batch size and numbers of ids. Bad data raises when it is run."""
    keys: Any = key_positions(features, lookups)
    count, values = len(features.keys()), features.values()
    if values.is_floating_point():
        raise InputError(f"values must be a 1-D int32 or int64 tensor, got {values.dtype}")
    values, lengths = values.long(), features.lengths().long()
    if is_variable(features):
        by_key, expansion = trace_padding(features, lengths, keys, pooled=pooled)
        lengths = by_key.flatten()
    else:
        by_key, expansion = lengths.view(count, features.stride()), None
    totals = by_key.sum(dim=1)
    record_check(
        (lengths >= 0).all() & (totals.sum() == values.shape[0]),
        "the lengths must be at least 0, and add up to the number of values",
    )
    if (offsets := features.offsets_or_none()) is not None:
        record_check(offsets[0] == 0, "the offsets must begin at 0")
    sizes = totals.tolist()
    weights = features.weights().float() if weighted else None
    split_weights = [None] * count if weights is None else weights.split(sizes)
    parts = list(zip(values.split(sizes), by_key.unbind(), split_weights, strict=True))
    for lookup, key in zip(lookups, keys, strict=True):
        config, ids = tables[lookup.table], parts[key][0]
        if not config.hash_ids and not config.dynamic:
            record_check(
                ((ids >= 0) & (ids < config.num_embeddings)).all(),
                f"feature '{lookup.feature}' has an id outside [0, {config.num_embeddings}) of "
                f"table '{config.name}'",
            )
    size, names = by_key.shape[1], features.keys()
    return _TracedBatch(
        values, lengths, weights, size, names, keys, pooled, expansion=expansion, parts=parts
    )
