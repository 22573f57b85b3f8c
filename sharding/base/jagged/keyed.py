"""One jagged batch for each key."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any, Self, TypeAlias

import torch
from torch import Tensor

from planner.spec.errors import suggest
from sharding.base.errors import InputError
from sharding.base.jagged.all_to_all import AllToAllMethods
from sharding.base.jagged.tensor import TENSORS, JaggedBase, JaggedTensor, as_lists, end_to_end
from sharding.base.torch_compat import register_container
from sharding.base.tracing import find_tracer

Strides: TypeAlias = Sequence[Sequence[int]] | Tensor
InverseIndices: TypeAlias = tuple[Sequence[str], Tensor]


@dataclass(init=False, eq=False)
class KeyedJaggedTensor(JaggedBase, AllToAllMethods):
    """One jagged batch for each key, stored key after key.

    Args:
        lengths: `[keys * batch size]`. `offsets` may be given instead.
        stride: The batch size. Defaults to the number of lengths a key.
        stride_per_key_per_rank: `[keys, 1]`, each key's number of lists, if they differ. Several
            numbers for one key are added up. `stride_per_key` may be given instead.
        inverse_indices: Some keys, and `[keys, batch size]`: the list that each sample reads.
        length_per_key: Spares a wait under `deferred_errors`. The other arguments are TorchRec's
            caches, and are ignored.
    """

    _keys: list[str]
    _stride: int | None
    _length_per_key: list[int] | None = field(default=None, repr=False)
    # A tensor, so that compiled and exported programs take other strides. It stays on the host.
    _stride_per_key_per_rank: Tensor | None = None
    _inverse_keys: list[str] | None = None
    _inverse_indices: Tensor | None = None

    def __init__(
        self,
        keys: Sequence[str],
        values: Tensor,
        weights: Tensor | None = None,
        lengths: Tensor | None = None,
        offsets: Tensor | None = None,
        stride: int | None = None,
        stride_per_key_per_rank: Strides | None = None,
        stride_per_key: Sequence[int] | None = None,
        length_per_key: Sequence[int] | None = None,
        lengths_offset_per_key: Sequence[int] | None = None,
        offset_per_key: Sequence[int] | None = None,
        index_per_key: Mapping[str, int] | None = None,
        jt_dict: Mapping[str, Any] | None = None,
        inverse_indices: InverseIndices | None = None,
        **torchrec_options: Any,
    ) -> None:
        for name in torchrec_options:
            raise TypeError(f"KeyedJaggedTensor got an unexpected keyword argument {name!r}")
        super().__init__(values, weights, lengths, offsets)
        self._keys, self._stride = list(keys), stride
        if length_per_key is not None:
            self._length_per_key = list(length_per_key)
        if stride_per_key_per_rank is not None:
            self._stride_per_key_per_rank = _as_strides(stride_per_key_per_rank)
        elif stride_per_key is not None and any(n != stride_per_key[0] for n in stride_per_key):
            self._stride_per_key_per_rank = _as_strides([[each] for each in stride_per_key])
        if inverse_indices is not None:
            if isinstance(inverse_indices, Tensor) or len(inverse_indices) != 2:
                raise InputError("inverse_indices must be a pair: a list of keys, and a tensor")
            self._inverse_keys, self._inverse_indices = list(inverse_indices[0]), inverse_indices[1]

    def __fx_create_arg__(self, tracer: Any) -> Any:
        parts = self._keys, self._values, self._weights, self._lengths, self._offsets, self._stride
        options = {
            "stride_per_key_per_rank": self._stride_per_key_per_rank,
            "inverse_indices": self.inverse_indices_or_none(),
        }
        return tracer.create_proxy("call_function", type(self), parts, options).node

    @classmethod
    def from_lengths_sync(
        cls,
        keys: Sequence[str],
        values: Tensor,
        lengths: Tensor,
        weights: Tensor | None = None,
        stride: int | None = None,
        stride_per_key_per_rank: Strides | None = None,
        inverse_indices: InverseIndices | None = None,
        **torchrec_options: Any,
    ) -> Self:
        """Return a batch given by its lengths."""
        parts = keys, values, weights, lengths, None, stride, stride_per_key_per_rank
        return cls(*parts, inverse_indices=inverse_indices, **torchrec_options)

    @classmethod
    def from_offsets_sync(
        cls,
        keys: Sequence[str],
        values: Tensor,
        offsets: Tensor,
        weights: Tensor | None = None,
        stride: int | None = None,
        stride_per_key_per_rank: Strides | None = None,
        inverse_indices: InverseIndices | None = None,
        **torchrec_options: Any,
    ) -> Self:
        """Return a batch given by its offsets."""
        parts = keys, values, weights, None, offsets, stride, stride_per_key_per_rank
        return cls(*parts, inverse_indices=inverse_indices, **torchrec_options)

    @classmethod
    def from_jt_dict(
        cls, jt_dict: Mapping[str, JaggedTensor], force_variable_stride: bool = False
    ) -> Self:
        """Return the batch of each key's jagged tensor. Their batch sizes may differ.

        Args:
            force_variable_stride: Give each key a batch size of its own, even if they are equal.
        """
        keys, parts = list(jt_dict), list(jt_dict.values())
        sizes = [each.lengths().shape[0] for each in parts]
        if force_variable_stride or any(size != sizes[0] for size in sizes):
            return cls(keys, *_joined(parts), stride_per_key_per_rank=[[size] for size in sizes])
        return cls(keys, *_joined(parts), stride=sizes[0] if sizes else 0)

    @classmethod
    def concat(cls, kjt_list: Sequence["KeyedJaggedTensor"]) -> Self:
        """Return the keys of several batches of the same samples, side by side."""
        parts = [each for each in kjt_list if each.keys()] or kjt_list[:1]
        keys = [key for each in parts for key in each.keys()]  # noqa: SIM118
        strides = _all_or_none(
            "stride_per_key_per_rank", [each._stride_per_key_per_rank for each in parts]
        )
        inverses = _all_or_none("inverse_indices", [_inverse_of(p, p.keys()) for p in parts])
        shared = [] if strides else [each.stride() for each in parts]
        for sizes in (shared, [each[1].shape[-1] for each in inverses]):
            if not parts or any(size != sizes[0] for size in sizes):
                raise InputError(f"concat takes batches of one size, and at least one; got {sizes}")
        inverse_keys = [key for each in inverses for key in each[0]]
        inverse = (inverse_keys, torch.cat([each[1] for each in inverses])) if inverses else None
        stride, by_key = (None, torch.cat(strides)) if strides else (shared[0], None)
        return cls(keys, *_joined(parts), None, stride, by_key, inverse_indices=inverse)

    @classmethod
    def empty(
        cls,
        is_weighted: bool = False,
        device: torch.device | str | None = None,
        values_dtype: torch.dtype | None = None,
        weights_dtype: torch.dtype | None = None,
        lengths_dtype: torch.dtype = torch.int32,
    ) -> Self:
        """Return a batch of no keys and no samples."""
        none = JaggedTensor.empty(is_weighted, device, values_dtype, weights_dtype, lengths_dtype)
        return cls([], none._values, none._weights, none._lengths, stride=0)

    @classmethod
    def empty_like(cls, kjt: Any, device: torch.device | str | None = None) -> Self:
        """Return a batch of no keys, with the types and strides of `kjt`.

        With a `device`, return the same keys and unfilled tensors there, for `copy_` to fill.
        """
        like, inverse = JaggedTensor.empty_like(kjt, device), kjt.inverse_indices_or_none()
        parts = like._values, like._weights, like._lengths, like._offsets
        if device is None:
            return cls([], *parts, *_strides_of(kjt))
        inverse = inverse and (inverse[0], torch.empty_like(inverse[1], device=device))
        counts = kjt.length_per_key_or_none()
        return cls(kjt.keys(), *parts, *_strides_of(kjt), None, counts, inverse_indices=inverse)

    def copy_(self, kjt: Any, non_blocking: bool = False) -> Self:
        """Fill this batch's tensors from a batch of the same shapes, and return this one.

        It takes that batch's keys and strides too.
        """
        self._copy_tensors(kjt, non_blocking)
        self._keys, self._length_per_key = list(kjt.keys()), kjt.length_per_key_or_none()
        self._stride, self._stride_per_key_per_rank = _strides_of(kjt)
        if inverse := kjt.inverse_indices_or_none():
            self._inverse_keys = list(inverse[0])
        return self

    def _pairs_to_copy(self, source: Any) -> dict[str, tuple[Tensor | None, Tensor | None]]:
        _, inverse = source.inverse_indices_or_none() or (None, None)
        return super()._pairs_to_copy(source) | {
            "inverse_indices": (self._inverse_indices, inverse)
        }

    def clear_storage(self) -> int:
        """Let go of the values, weights, lengths and offsets, and return their size in bytes.

        Memory that another tensor shares, such as a part from `split`, stays valid.
        """
        # With the batch size kept, a collection refuses this batch and does not take it as empty.
        before, self._stride = self.size_in_bytes(), self.stride()
        for name in TENSORS:
            if (tensor := getattr(self, name)) is not None:
                setattr(self, name, tensor.new_empty(0))
        return before - self.size_in_bytes()

    def permute(self, indices: Sequence[int], indices_tensor: Tensor | None = None) -> Self:
        """Return the keys at `indices`, which may repeat some and leave some out."""
        if outside := [index for index in indices if not 0 <= index < len(self._keys)]:
            raise IndexError(f"there is no key {outside[0]} among the {len(self._keys)}")
        part = self._slicer()
        parts = [part(index, index + 1) for index in indices]
        return self._of_keys(indices, *_joined(parts or [part(0, 0)]))

    def split(self, segments: Sequence[int]) -> list[Self]:
        """Return batches of so many keys each. They share this one's memory."""
        if sum(segments) > len(self._keys) or min(segments, default=0) < 0:
            raise ValueError(f"{len(self._keys)} keys cannot be split into {list(segments)}")
        part, batches = self._slicer(), []
        for start, stop in pairwise(accumulate(segments, initial=0)):
            own = part(start, stop)
            batches.append(
                self._of_keys(range(start, stop), own._values, own._weights, own._lengths)
            )
        return batches

    def flatten_lengths(self) -> Self:
        """Return the same batch with its lengths in one dimension."""
        lengths = self.lengths().flatten()
        return self._of_keys(range(len(self._keys)), self._values, self._weights, lengths)

    def sync(self) -> Self:
        """Return this batch. In TorchRec it would fill caches, of which this one has none."""
        return self

    def unsync(self) -> Self:
        """Forget any `length_per_key` that was given, and return this batch."""
        self._length_per_key = None
        return self

    def keys(self) -> list[str]:
        """Return the keys, in their stored order."""
        return self._keys

    def index_per_key(self) -> dict[str, int]:
        """Return each key's position."""
        return {key: index for index, key in enumerate(self._keys)}

    def stride(self) -> int:
        """Return the batch size. With one for each key, the inverse indices' or the largest."""
        return self._implied_stride() if self._stride is None else self._stride

    def _implied_stride(self) -> int:
        if not self._keys:
            return 0
        if self._stride_per_key_per_rank is not None:
            inverse = self._inverse_indices
            return max(self.stride_per_key(), default=0) if inverse is None else inverse.shape[-1]
        if self._lengths is None:
            return max(self.offsets().shape[0] - 1, 0) // len(self._keys)
        return self._lengths.numel() // len(self._keys)

    def variable_stride_per_key(self) -> bool:
        """Whether each key has a batch size of its own."""
        return self._stride_per_key_per_rank is not None

    def stride_per_key(self) -> list[int]:
        """Return each key's number of lists."""
        strides = self._stride_per_key_per_rank
        return [self.stride()] * len(self._keys) if strides is None else strides.sum(1).tolist()

    def stride_per_key_per_rank(self) -> list[list[int]]:
        """Return the strides as they were given, or an empty list if all keys share one."""
        strides = self._stride_per_key_per_rank
        return [] if strides is None else strides.tolist()

    def inverse_indices(self) -> tuple[list[str], Tensor]:
        """Return some keys and, for each, the list that each sample reads; or raise."""
        if (inverse := self.inverse_indices_or_none()) is None:
            raise ValueError("this batch has no inverse indices; use inverse_indices_or_none()")
        return inverse

    def inverse_indices_or_none(self) -> tuple[list[str], Tensor] | None:
        """Return `inverse_indices`, if there are any."""
        keys, indices = self._inverse_keys, self._inverse_indices
        return None if keys is None or indices is None else (keys, indices)

    def length_per_key(self) -> list[int]:
        """Return the number of entries of each key."""
        if self._stride_per_key_per_rank is None:
            return self.lengths().reshape(len(self._keys), self.stride()).sum(1).tolist()
        if not self._keys:
            return []
        by_key = self.lengths().flatten().split(self.stride_per_key())
        return torch.stack([each.sum() for each in by_key]).tolist()

    def length_per_key_or_none(self) -> list[int] | None:
        """Return `length_per_key` if it was given."""
        return self._length_per_key

    def offset_per_key(self) -> list[int]:
        """Return where each key's entries begin, and then where the last key's end."""
        return list(accumulate(self.length_per_key(), initial=0))

    def offset_per_key_or_none(self) -> list[int] | None:
        """Return `offset_per_key` if `length_per_key` was given."""
        counts = self._length_per_key
        return None if counts is None else list(accumulate(counts, initial=0))

    def lengths_offset_per_key(self) -> list[int]:
        """Return where each key's lengths begin, and then where the last key's end."""
        return list(accumulate(self.stride_per_key(), initial=0))

    def to_dict(self, compute_offsets: bool = True) -> dict[str, JaggedTensor]:
        """Return each key's lists as stored, whatever `inverse_indices` say. They share memory.

        Args:
            compute_offsets: Ignored. A jagged tensor computes its offsets when asked for them.
        """
        part = self._slicer()
        return {key: part(index, index + 1) for index, key in enumerate(self._keys)}

    def __getitem__(self, key: str) -> JaggedTensor:
        index = key_position(self._keys, key)
        return self._slicer()(index, index + 1)

    def __str__(self) -> str:
        try:
            by_key = [(key, as_lists(self[key])) for key in self._keys]
        except RuntimeError:
            # The lengths do not fit the keys, or are on `meta`.
            return repr(self)
        weighted = '{{\n        "values": {0},\n        "weights": {1}\n    }}'
        form = "{0}" if self._weights is None else weighted
        lines = [f'    "{key}": {form.format(*lists)}' for key, lists in by_key]
        return format_keyed("KeyedJaggedTensor", lines)

    def _slicer(self) -> Callable[[int, int], JaggedTensor]:
        """Return what gives the lists of the keys from one position up to another."""
        bounds, lists, lengths = (
            self.offset_per_key(),
            self.lengths_offset_per_key(),
            self.lengths(),
        )

        def part(start: int, stop: int) -> JaggedTensor:
            entries = slice(bounds[start], bounds[stop])
            weights = None if self._weights is None else self._weights[entries]
            own = lengths.flatten()[lists[start] : lists[stop]]
            return JaggedTensor(self._values[entries], weights, own)

        return part

    def _of_keys(
        self, indices: Sequence[int], values: Tensor, weights: Tensor | None, lengths: Tensor | None
    ) -> Self:
        """Return the batch of some keys' lists, with their strides and inverse indices."""
        keys, strides = [self._keys[index] for index in indices], self._stride_per_key_per_rank
        strides = None if strides is None else strides[list(indices)]
        parts = keys, values, weights, lengths, None, self.stride(), strides
        return type(self)(*parts, inverse_indices=_inverse_of(self, keys))

    def _mapped(self, function: Callable[[Tensor], Any]) -> Self:
        strides = self._stride_per_key_per_rank
        return super()._mapped(lambda each: each if each is strides else function(each))


def _as_strides(given: Any) -> Any:
    if find_tracer(given):
        return given
    if isinstance(given, Tensor):
        strides = given.cpu()
    elif all(isinstance(each, Sequence) and len(each) == len(given[0]) for each in given):
        strides = torch.tensor(given, dtype=torch.int32, device="cpu")
    else:
        strides = None
    if strides is not None and not strides.shape[0]:
        return strides if strides.dim() == 2 else strides.new_zeros((0, 1), dtype=torch.int32)
    if strides is None or strides.dim() != 2 or strides.is_floating_point():
        raise InputError(
            f"stride_per_key_per_rank needs a list of integers for each key, as in [[2], [6]]; "
            f"got {given!r:.80}"
        )
    return strides


def _strides_of(batch: Any) -> tuple[int, Tensor | None]:
    """Return the `stride` and `stride_per_key_per_rank` of a batch, ours or TorchRec's."""
    is_variable = batch.variable_stride_per_key()
    return batch.stride(), _as_strides(batch.stride_per_key_per_rank()) if is_variable else None


def _inverse_of(batch: Any, keys: Sequence[str]) -> tuple[list[str], Tensor] | None:
    """Return those of a batch's inverse indices that belong to `keys`."""
    if (inverse := batch.inverse_indices_or_none()) is None:
        return None
    rows = [row for row, key in enumerate(inverse[0]) if key in keys]
    is_whole = len(rows) == len(inverse[0])
    return inverse if is_whole else ([inverse[0][row] for row in rows], inverse[1][rows])


def _all_or_none(name: str, found: Sequence[Any]) -> list[Any]:
    given = [each for each in found if each is not None]
    if 0 < len(given) < len(found):
        raise InputError(f"only {len(given)} of {len(found)} have {name}; give all or none")
    return given


def _joined(parts: Sequence[JaggedBase]) -> tuple[Tensor, Tensor | None, Tensor]:
    """Return the values, weights and lengths of some batches, end to end."""
    weights = [each.weights() for each in parts if each.weights_or_none() is not None]
    if weights and any(p.weights_or_none() is None and p.values().shape[0] for p in parts):
        raise InputError(f"only {len(weights)} of {len(parts)} have weights; give all or none")
    values = end_to_end([each.values() for each in parts])
    lengths = end_to_end([each.lengths() for each in parts])
    return values, end_to_end(weights) if weights else None, lengths


def _describe(batch: KeyedJaggedTensor) -> dict[str, Any]:
    # A batch size that the tensors tell is left out, so that an exported program takes any.
    is_told = batch._stride is None or batch._stride == batch._implied_stride()
    inverse = {} if batch._inverse_keys is None else {"_inverse_keys": batch._inverse_keys}
    return {"_keys": batch._keys, "_stride": None if is_told else batch._stride} | inverse


register_container(
    KeyedJaggedTensor, (*TENSORS, "_stride_per_key_per_rank", "_inverse_indices"), _describe
)
torch.serialization.add_safe_globals([KeyedJaggedTensor])


def key_position(keys: list[str], key: Any) -> int:
    """Return where `key` stands among `keys`, or raise a `KeyError` that offers the nearest."""
    if key not in keys:
        raise KeyError(f"there is no key {key!r}; {suggest(key, keys)}")
    return keys.index(key)


def format_keyed(kind: str, lines: Sequence[str]) -> str:
    """Return the text of a keyed container, from each key's."""
    body = ",\n".join(lines)
    return f"{kind}({{\n{body}\n}})\n" if lines else f"{kind}()\n"
