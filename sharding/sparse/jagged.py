"""Jagged batches. They do not check their data: the collection that reads them does."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Self

import torch
from torch import Tensor

from planner.errors import suggest
from sharding.torch_private import register_container


# These are dataclasses because DDP looks inside dataclasses for the tensors of a model's output.
@dataclass(init=False, eq=False)
class _Jagged:
    _values: Tensor
    _weights: Tensor | None
    _lengths: Tensor | None
    _offsets: Tensor | None

    def __init__(
        self, values: Tensor, weights: Tensor | None, lengths: Tensor | None, offsets: Tensor | None
    ) -> None:
        if lengths is None and offsets is None:
            raise ValueError(f"a {type(self).__name__} needs lengths or offsets")
        self._values, self._weights, self._lengths, self._offsets = (
            values,
            weights,
            lengths,
            offsets,
        )

    def values(self) -> Tensor:
        """Return all entries, list after list."""
        return self._values

    def weights(self) -> Tensor:
        """Return one weight an entry, or raise if there are none."""
        if self._weights is None:
            raise ValueError(f"this {type(self).__name__} has no weights; use weights_or_none()")
        return self._weights

    def weights_or_none(self) -> Tensor | None:
        """Return one weight an entry, if there are any."""
        return self._weights

    def lengths(self) -> Tensor:
        """Return each list's length."""
        return self.offsets().diff() if self._lengths is None else self._lengths

    def offsets(self) -> Tensor:
        """Return where each list begins, and then where the last one ends."""
        if self._offsets is not None:
            return self._offsets
        lengths = self.lengths()
        return torch.cat([lengths.new_zeros(1), lengths.cumsum(0, dtype=lengths.dtype)])

    def offsets_or_none(self) -> Tensor | None:
        """Return the offsets if they were given, or have been computed."""
        return self._offsets

    def device(self) -> torch.device:
        """Return the device of the values."""
        return self._values.device

    def to(self, device: torch.device | str, non_blocking: bool = False) -> Self:
        """Return the same batch on `device`."""
        moved = object.__new__(type(self))
        for name, field in vars(self).items():
            is_tensor = isinstance(field, Tensor)
            setattr(
                moved, name, field.to(device, non_blocking=non_blocking) if is_tensor else field
            )
        return moved


@dataclass(init=False, eq=False)
class JaggedTensor(_Jagged):
    """A batch of lists of different lengths: `values` holds them end to end."""

    def __init__(
        self,
        values: Tensor,
        weights: Tensor | None = None,
        lengths: Tensor | None = None,
        offsets: Tensor | None = None,
    ) -> None:
        super().__init__(values, weights, lengths, offsets)

    def to_dense(self) -> list[Tensor]:
        """Return the lists one by one."""
        return list(self._values.split(self.lengths().tolist()))

    def to_padded_dense(
        self, desired_length: int | None = None, padding_value: float = 0.0
    ) -> Tensor:
        """Return `[lists, length, ...]`: each list cut or padded at its end.

        The length defaults to the longest list's.
        """
        lengths, values = self.lengths(), self._values
        if desired_length is None:
            desired_length = int(lengths.max()) if len(lengths) else 0
        steps = torch.arange(desired_length, device=values.device)
        positions = (self.offsets()[:-1, None] + steps).where(
            steps < lengths[:, None], values.shape[0]
        )
        padded = torch.cat([values, values.new_full((1, *values.shape[1:]), padding_value)])
        return padded.index_select(0, positions.flatten()).view(*positions.shape, *values.shape[1:])


@dataclass(init=False, eq=False)
class KeyedJaggedTensor(_Jagged):
    """One jagged batch for each key, stored key after key.

    Args:
        lengths: `[keys * batch size]`. `offsets` may be given instead.
        stride: The batch size. Defaults to the number of lengths a key.
    """

    _keys: list[str]
    _stride: int | None

    def __init__(
        self,
        keys: Sequence[str],
        values: Tensor,
        weights: Tensor | None = None,
        lengths: Tensor | None = None,
        offsets: Tensor | None = None,
        stride: int | None = None,
    ) -> None:
        super().__init__(values, weights, lengths, offsets)
        self._keys, self._stride = list(keys), stride

    @classmethod
    def from_lengths_sync(
        cls,
        keys: Sequence[str],
        values: Tensor,
        lengths: Tensor,
        weights: Tensor | None = None,
        stride: int | None = None,
    ) -> Self:
        """Return a batch given by its lengths."""
        return cls(keys, values, weights, lengths=lengths, stride=stride)

    @classmethod
    def from_offsets_sync(
        cls,
        keys: Sequence[str],
        values: Tensor,
        offsets: Tensor,
        weights: Tensor | None = None,
        stride: int | None = None,
    ) -> Self:
        """Return a batch given by its offsets."""
        return cls(keys, values, weights, offsets=offsets, stride=stride)

    def keys(self) -> list[str]:
        """Return the keys, in their stored order."""
        return self._keys

    def stride(self) -> int:
        """Return the batch size."""
        return self._lists_a_key() if self._stride is None else self._stride

    def _lists_a_key(self) -> int:
        lists = self.offsets().shape[0] - 1 if self._lengths is None else self._lengths.shape[0]
        return lists // len(self._keys) if self._keys else 0

    def length_per_key(self) -> list[int]:
        """Return the number of entries of each key."""
        return self.lengths().reshape(len(self._keys), self.stride()).sum(1).tolist()

    def offset_per_key(self) -> list[int]:
        """Return where each key's entries begin, and then where the last key's end."""
        return list(accumulate(self.length_per_key(), initial=0))

    def to_dict(self) -> dict[str, JaggedTensor]:
        """Return each key's batch. They share this one's memory."""
        bounds, lengths = self.offset_per_key(), self.lengths()
        return {key: self._part(index, bounds, lengths) for index, key in enumerate(self._keys)}

    def __getitem__(self, key: str) -> JaggedTensor:
        return self._part(key_position(self._keys, key), self.offset_per_key(), self.lengths())

    def _part(self, index: int, bounds: Sequence[int], lengths: Tensor) -> JaggedTensor:
        entries = slice(bounds[index], bounds[index + 1])
        return JaggedTensor(
            self._values[entries],
            None if self._weights is None else self._weights[entries],
            lengths[index * self.stride() : (index + 1) * self.stride()],
        )


def _describe_keyed(batch: KeyedJaggedTensor) -> dict[str, Any]:
    # A batch size that the lengths tell is left out, so that an exported program takes any.
    is_told = batch._stride is None or batch._stride == batch._lists_a_key()
    return {"_keys": batch._keys, "_stride": None if is_told else batch._stride}


_TENSORS = ("_values", "_weights", "_lengths", "_offsets")
register_container(JaggedTensor, _TENSORS, lambda _: {})
register_container(KeyedJaggedTensor, _TENSORS, _describe_keyed)


def key_position(keys: list[str], key: Any) -> int:
    """Return where `key` stands among `keys`, or raise a `KeyError` that offers the nearest."""
    if key not in keys:
        raise KeyError(f"there is no key {key!r}; {suggest(key, keys)}")
    return keys.index(key)
