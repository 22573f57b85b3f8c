"""A collection's input and results as the tensors, strings and numbers that an operator takes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sharding.base.jagged import KeyedJaggedTensor, is_jagged
from sharding.base.keyed import Sequences, jagged_result, keyed_result
from sharding.stages.variable_batch import is_variable

# An operator takes no list of strings. These part the keys, and the keys from the inverse indices'.
_UNIT, _RECORD = "\x1f", "\x1e"
_UNKNOWN = -1

# In the order of `Input`, and then of `ResultForm`'s first fields.
SCHEMA = (
    "str keys, SymInt samples, Tensor values, Tensor? weights, Tensor? lengths, Tensor? offsets, "
    "Tensor? strides, Tensor? inverse, int[] dims, bool pooled, bool with_ids, ScalarType dtype"
)
WEIGHTS_PLACE, SCHEMA_ARGUMENTS = 3, len(SCHEMA.split(","))


class Input(NamedTuple):
    """A `KeyedJaggedTensor`, unchecked. `samples` is negative if each key has its own number."""

    keys: str
    samples: int
    values: Tensor
    weights: Tensor | None
    lengths: Tensor | None
    offsets: Tensor | None
    strides: Tensor | None
    inverse: Tensor | None

    def features(self) -> KeyedJaggedTensor:
        """Return the container again."""
        keys, inverse_keys = (each.split(_UNIT)[:-1] for each in self.keys.split(_RECORD))
        stride = None if self.samples == _UNKNOWN or self.inverse is not None else self.samples
        parts = self.values, self.weights, self.lengths, self.offsets, stride, self.strides
        inverse = None if self.inverse is None else (inverse_keys, self.inverse)
        return KeyedJaggedTensor(keys, *parts, inverse_indices=inverse)


def flatten_input(features: Any) -> tuple[Any, ...] | None:
    """Return the fields of an `Input`, or `None` for what is no batch of known form."""
    if not is_jagged(features) or not hasattr(features, "keys"):
        return None
    strides, inverse_keys, inverse = None, [], None
    if not is_variable(features):
        samples = features.stride()
    elif isinstance(features, KeyedJaggedTensor):
        strides, inverse = features._stride_per_key_per_rank, features._inverse_indices
        inverse_keys = features._inverse_keys or []
        samples = _UNKNOWN if inverse is None else inverse.shape[-1]
    else:
        return None
    names = ["".join([key + _UNIT for key in own]) for own in (features.keys(), inverse_keys)]
    sizes = features.lengths_or_none(), features.offsets_or_none(), strides, inverse
    return _RECORD.join(names), samples, features.values(), features.weights_or_none(), *sizes


class ResultForm(NamedTuple):
    """What a collection returns: one matrix, or each key's rows, then lengths, then any ids."""

    dims: list[int]
    pooled: bool
    with_ids: bool
    dtype: torch.dtype
    keys: Sequence[str] = ()
    is_torchrec: bool = False

    def arguments(self) -> tuple[Any, ...]:
        """Return the fields that an operator takes."""
        return self.dims, self.pooled, self.with_ids, self.dtype

    def flatten(self, result: Any) -> list[Tensor]:
        """Return a result's tensors, which share no memory."""
        if self.pooled:
            return [result.values().contiguous()]
        lists = list(result.values())
        tensors = [each.values() for each in lists] + [each.lengths().clone() for each in lists]
        return tensors + [each.weights() for each in lists if self.with_ids]

    def fake(self, samples: int, like: Tensor) -> list[Tensor]:
        """Return tensors of those shapes, for a compiler."""
        new_size = torch.library.get_ctx().new_dynamic_size

        def bags() -> Any:
            return new_size() if isinstance(samples, int) and samples == _UNKNOWN else samples

        if self.pooled:
            return [like.new_empty((bags(), sum(self.dims)), dtype=self.dtype)]
        rows = [like.new_empty((new_size(), dim), dtype=self.dtype) for dim in self.dims]
        counts = [bags() for _ in rows] + [each.shape[0] for each in rows if self.with_ids]
        return rows + [like.new_empty(count, dtype=torch.int64) for count in counts]

    def unflatten(self, tensors: Sequence[Tensor]) -> Any:
        """Return the result again."""
        keys, count, is_torchrec = list(self.keys), len(self.dims), self.is_torchrec
        if self.pooled:
            return keyed_result(keys, self.dims, tensors[0], is_torchrec=is_torchrec)
        results = Sequences()
        for n, key in enumerate(keys):
            ids = tensors[2 * count + n] if self.with_ids else None
            parts = tensors[n], ids, tensors[count + n]
            results[key] = jagged_result(parts, is_torchrec=is_torchrec)
        return results


def read_arguments(args: Sequence[Any]) -> tuple[Input, ResultForm, Sequence[Any]]:
    """Return what an operator's arguments in `SCHEMA` stand for, and its other arguments."""
    count = len(Input._fields)
    return Input(*args[:count]), ResultForm(*args[count:SCHEMA_ARGUMENTS]), args[SCHEMA_ARGUMENTS:]


def result_form(collection: Any) -> ResultForm:
    """Return the form of an unsharded collection's results, which is also its sharded form's."""
    configs, lookups = collection._configs, collection._lookups
    return ResultForm(
        [configs[each.table].embedding_dim for each in lookups],
        hasattr(collection, "is_weighted"),
        getattr(collection, "_need_indices", False),
        collection._output_dtype or torch.float32,
        [each.key for each in lookups],
        collection._is_torchrec,
    )
