"""A batch size for each key.

The input is padded with empty bags until all keys have equally many, so that the stages and kernels
see an ordinary batch. Empty bags are neither sent nor looked up. The finished results are then
expanded to the samples by torch's operators, whose backward sums each bag's gradients.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sharding.base.errors import InputError
from sharding.base.jagged import JaggedTensor, select_lists
from sharding.base.streams import is_capturing
from sharding.base.torch_compat import record_check
from sharding.kernels.memory import upload
from sharding.kernels.routing import Batch
from sharding.stages.input_tensors import INTEGER_DTYPES, describe


class Expansion(NamedTuple):
    """How the results of a padded batch become those of its samples.

    Attributes:
        strides: The number of bags of each lookup, before padding.
        indices: int64 `[lookups, samples]`, the bag that each sample reads, if the input says.
    """

    strides: Sequence[int]
    indices: Tensor | None


@dataclass(slots=True)
class PaddedBatch(Batch):
    """A batch whose `size` is the most bags of any key, if it has an `expansion`."""

    expansion: Expansion | None = None


def is_variable(features: Any) -> bool:
    """Whether an input has a batch size for each key, or inverse indices."""
    return hasattr(features, "variable_stride_per_key") and (
        features.variable_stride_per_key() or features.inverse_indices_or_none() is not None
    )


def expansion_of(batch: Batch) -> Expansion | None:
    """Return a batch's expansion, or `None` if each of its bags is one sample's."""
    return batch.expansion if isinstance(batch, PaddedBatch) else None


def strides_of(features: Any) -> list[int]:
    """Return each key's number of bags. TorchRec's `stride_per_key()` may be out of date."""
    if features.variable_stride_per_key():
        return [sum(each) for each in features.stride_per_key_per_rank()]
    return [features.stride()] * len(features.keys())


def pad_lengths(
    features: Any, lengths: Tensor, lookup_keys: Sequence[int], *, pooled: bool
) -> tuple[Tensor, Expansion | None]:
    """Return the lengths as `[keys, size]`, and their expansion. It reads nothing from a device.

    An inverse index out of range makes the first length negative. Kernels on a device then refuse
    the batch as they do any other, and `check_indices` tells why.
    """
    keys, strides, device = features.keys(), strides_of(features), lengths.device
    _check_strides(keys, strides, len(lengths))
    inverse = features.inverse_indices_or_none()
    if inverse is None and len(set(strides)) == 1:
        return lengths.view(len(keys), strides[0]), None
    if is_capturing(device):
        raise RuntimeError(
            "a CUDA graph cannot capture a call with stride_per_key_per_rank or inverse_indices, "
            "which the host must check; give every key a bag for each sample"
        )
    names, own = [keys[key] for key in lookup_keys], [strides[key] for key in lookup_keys]
    rows = [] if inverse is None else _inverse_rows(inverse, names)
    numbers = upload(np.array([*strides, *own, *rows], dtype=np.int64), device)
    counts, bounds, positions = numbers.split([len(strides), len(own), len(rows)])
    padded = JaggedTensor(lengths, lengths=counts).to_padded_dense(max(*strides, 1), 0)
    if inverse is None:
        if pooled and len(set(own)) > 1:
            sizes = dict(zip(names, own, strict=True))
            raise InputError(
                f"stride_per_key_per_rank gives the features the batch sizes {sizes}, but pooled "
                f"results need one; give the KeyedJaggedTensor inverse_indices"
            )
        return padded, Expansion(own, None)
    indices = inverse[1].to(device).index_select(0, positions).long()
    padded[0, :1].masked_fill_(_outside(indices, bounds).any(), -1)
    return padded, Expansion(own, indices)


def check_indices(batch: Batch) -> None:
    """Raise for the first inverse index that its feature has no bag for."""
    expansion = expansion_of(batch)
    if expansion is None or expansion.indices is None or batch.lengths[0] >= 0:
        return
    strides, indices = expansion.strides, expansion.indices
    for lookup, sample in _outside(indices, indices.new_tensor(strides)).nonzero()[:1].tolist():
        raise InputError(
            f"feature {batch.names[batch.keys[lookup]]!r} has inverse index "
            f"{int(indices[lookup, sample])} in sample {sample}, outside [0, {strides[lookup]}), "
            f"its number of bags; count each key's bags from 0"
        )


def trace_padding(
    features: Any, lengths: Tensor, lookup_keys: Sequence[int], *, pooled: bool
) -> tuple[Tensor, Expansion]:
    """Do `pad_lengths` for any strides and batch size. Bad data raises when the program is run."""
    keys, strides, inverse = (
        features.keys(),
        strides_of(features),
        features.inverse_indices_or_none(),
    )
    if len(strides) != len(keys):
        raise _count_error(keys, len(strides))
    counts = torch.tensor(strides, dtype=torch.int64, device=lengths.device)
    record_check(
        (counts >= 0).all() & (counts.sum() == lengths.shape[0]),
        "the strides must be at least 0, and add up to the number of lengths",
    )
    bounds, indices = counts[list(lookup_keys)], None
    if inverse is not None:
        indices = inverse[1][_inverse_rows(inverse, [keys[key] for key in lookup_keys])].long()
        record_check(~_outside(indices, bounds).any(), "an inverse index is outside its key's bags")
    elif pooled:
        record_check((bounds == bounds[0]).all(), "unequal strides need inverse_indices")
    padded = JaggedTensor(lengths, lengths=counts).to_padded_dense(None, 0)
    return padded, Expansion([strides[key] for key in lookup_keys], indices)


def expand_bags(pooled: Tensor, dims: Sequence[int], expansion: Expansion) -> Tensor:
    """Return `[samples, sum of dims]`, from the pooled results of a padded batch."""
    if expansion.indices is None:
        return _first_rows(pooled, expansion.strides[0])
    # Neighbouring lookups of one dim are rows of one matrix, and take one gather.
    runs = [(len(list(same)), dim) for dim, same in groupby(dims)]
    blocks = pooled.split([n * dim for n, dim in runs], 1) if len(runs) > 1 else [pooled]
    by_run, parts = expansion.indices.split([count for count, _ in runs]), []
    for (count, dim), block, indices in zip(runs, blocks, by_run, strict=True):
        rows = indices.T.contiguous() * count + torch.arange(count, device=indices.device)
        taken = _take_rows(block.reshape(block.shape[0] * count, dim), rows.flatten())
        parts.append(taken.view(indices.shape[1], count * dim))
    return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]


def expand_lists(
    rows: Tensor, ids: Tensor | None, lengths: Tensor, expansion: Expansion, lookup: int
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Return one lookup's rows, ids and lengths for each sample, from those of a padded batch."""
    if expansion.indices is None:
        return rows, ids, _first_rows(lengths, expansion.strides[lookup])
    lengths, positions = select_lists(lengths, expansion.indices[lookup])
    return _take_rows(rows, positions), None if ids is None else ids[positions], lengths


def _take_rows(matrix: Tensor, rows: Tensor) -> Tensor:
    # Each form's backward sums in a fixed order on only one kind of device.
    return matrix[rows] if matrix.is_cuda else matrix.index_select(0, rows)


def _first_rows(tensor: Tensor, count: int) -> Tensor:
    # Unlike a slice, this takes a count that an exported program learns only when it runs.
    return tensor.index_select(0, torch.arange(count, device=tensor.device))


def _outside(indices: Tensor, bounds: Tensor) -> Tensor:
    return (indices < 0) | (indices >= bounds[:, None])


def _count_error(keys: Sequence[str], count: int) -> InputError:
    return InputError(
        f"stride_per_key_per_rank has {count} entries, but there are {len(keys)} keys, {keys}; "
        f"give one for each key"
    )


def _check_strides(keys: Sequence[str], strides: Sequence[int], lengths: int) -> None:
    if len(strides) != len(keys):
        raise _count_error(keys, len(strides))
    for key, stride in zip(keys, strides, strict=True):
        if not 0 <= stride <= lengths:
            raise InputError(
                f"feature {key!r} has stride {stride}; strides must be from 0 to {lengths}, the "
                f"number of lengths"
            )
    if sum(strides) != lengths:
        raise InputError(
            f"the strides {dict(zip(keys, strides, strict=True))} add up to {sum(strides)}, but "
            f"there are {lengths} lengths; give each key one length a bag"
        )


def _inverse_rows(inverse: tuple[Sequence[str], Any], features: Sequence[str]) -> list[int]:
    """Return each feature's row of the inverse indices, having checked their shape and type."""
    keys, indices = inverse
    if (
        not isinstance(indices, Tensor)
        or indices.dim() != 2
        or indices.shape[0] != len(keys)
        or (indices.dtype not in INTEGER_DTYPES and indices.numel())
    ):
        raise InputError(
            f"inverse_indices has {len(keys)} keys, and so needs an int32 or int64 tensor of shape "
            f"[{len(keys)}, batch size]; got {describe(indices)}"
        )
    rows = {key: row for row, key in enumerate(keys)}
    if len(rows) < len(keys):
        repeated = Counter(keys).most_common(1)[0][0]
        raise InputError(f"inverse_indices has key {repeated!r} more than once")
    for feature in features:
        if feature not in rows:
            raise InputError(
                f"inverse_indices lacks feature {feature!r}; its keys are {list(keys)}. A feature "
                f"with a bag for each sample takes torch.arange(batch size)"
            )
    return [rows[feature] for feature in features]
