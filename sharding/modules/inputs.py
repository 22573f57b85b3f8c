"""Reading and checking a call's input. Sharded and unsharded collections refuse the same things."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sharding.errors import InputError
from sharding.kernels.routing import Batch
from sharding.modules.configs import Lookup, TableConfig

_INTEGER_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_MOST_IDS = 2**31 - 2


def read_batch(
    features: Any, lookups: Sequence[Lookup], device: torch.device, *, pooled: bool, weighted: bool
) -> Batch:
    """Return the input in the form that kernels take, with everything but its ids checked."""
    lookup_keys = np.array(key_positions(features, lookups), dtype=np.int64)
    keys, size = features.keys(), features.stride()
    values = _integers("values", features.values(), device)
    lengths = _integers("lengths", features.lengths(), device)
    if len(lengths) != len(keys) * size:
        raise InputError(
            f"the input has {len(lengths)} lengths, but {len(keys)} keys with a batch size of "
            f"{size} need {len(keys) * size}; give every key one length a sample"
        )
    offsets = features.offsets_or_none()
    if offsets is not None and len(offsets) and offsets[0]:
        raise InputError(f"the offsets of features {keys} begin at {int(offsets[0])}, not at 0")
    key_bounds = np.zeros(len(keys) + 1, dtype=np.int64)
    if size:
        by_key = lengths.cpu().numpy().reshape(len(keys), size)
        # Unsigned, a negative length is huge. The bound also keeps the sums from overflowing.
        unsigned = by_key.view(np.uint64)
        if unsigned.max() > _MOST_IDS:
            key, sample = np.argwhere(unsigned > _MOST_IDS)[0]
            raise InputError(
                f"feature {keys[key]!r} has length {by_key[key, sample]} in sample {sample}; "
                f"lengths must be from 0 to {len(values)}, the number of values"
            )
        by_key.sum(axis=1).cumsum(out=key_bounds[1:])
    if key_bounds[-1] != len(values):
        raise InputError(
            f"the lengths of features {keys} add up to {key_bounds[-1]}, but there are "
            f"{len(values)} values"
        )
    weights = _weights(features.weights_or_none(), len(values), device) if weighted else None
    batch = Batch(values, lengths, weights, size, lookup_keys, key_bounds, pooled)
    if len(values) * len(lookups) > _MOST_IDS and batch.lookup_ids.sum() > _MOST_IDS:
        raise InputError(
            f"one call looks up {batch.lookup_ids.sum():,} ids, and the most is {_MOST_IDS:,}; "
            f"use smaller batches"
        )
    return batch


def key_positions(features: Any, lookups: Sequence[Lookup]) -> list[int]:
    """Return where each lookup's feature stands among the input's keys."""
    if not hasattr(features, "weights_or_none") or not hasattr(features, "keys"):
        raise InputError(f"the input must be a KeyedJaggedTensor, got {type(features).__name__}")
    if hasattr(features, "variable_stride_per_key") and (
        features.variable_stride_per_key() or features.inverse_indices_or_none() is not None
    ):
        raise InputError(
            "stride_per_key_per_rank and inverse_indices are not supported; give every key a bag "
            "for each sample. Repeated ids are dropped before they travel anyway"
        )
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


def check_ids(batch: Batch, tables: Sequence[TableConfig], lookups: Sequence[Lookup]) -> None:
    """Raise for the first id that its table has no row for."""
    for index, lookup in enumerate(lookups):
        config = tables[lookup.table]
        if config.hash_ids:
            continue
        ids, lengths, _ = batch.part(index)
        outside = (ids < 0) | (ids >= config.num_embeddings)
        if outside.any():
            position = outside.nonzero()[0, 0]
            sample = int((lengths.cumsum(0) <= position).sum())
            raise InputError(
                f"feature {lookup.feature!r} has id {int(ids[position])} in sample {sample}, "
                f"outside [0, {config.num_embeddings}) of table {config.name!r}; fix the data, "
                f"raise num_embeddings, or set hash_ids=True on the table"
            )


def _integers(name: str, tensor: Tensor, device: torch.device) -> Tensor:
    # `torch.tensor([])` is float32, and is how people write a batch without ids.
    if (
        not isinstance(tensor, Tensor)
        or tensor.dim() != 1
        or (tensor.dtype not in _INTEGER_DTYPES and tensor.numel())
    ):
        raise InputError(f"{name} must be a 1-D int32 or int64 tensor, got {_describe(tensor)}")
    if tensor.dtype is not torch.int64 or tensor.device != device:
        tensor = tensor.to(device, torch.int64)
    return tensor.contiguous()


def _weights(weights: Tensor | None, count: int, device: torch.device) -> Tensor:
    if weights is None and not count:
        return torch.empty(0, dtype=torch.float32, device=device)
    if not isinstance(weights, Tensor) or weights.shape != (count,):
        raise InputError(
            f"the collection is weighted, so {count} ids need weights of shape [{count}], "
            f"got {_describe(weights)}"
        )
    return weights.to(device, torch.float32).contiguous()


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype} of shape {list(value.shape)}"
    return "None" if value is None else f"a {type(value).__name__}"
