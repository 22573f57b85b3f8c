"""The result of a pooled lookup."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from sharding.sparse.jagged import key_position
from sharding.torch_private import register_container


@dataclass(init=False, eq=False)
class KeyedTensor:
    """One dense tensor whose slices along `key_dim` have names."""

    _keys: list[str]
    _length_per_key: list[int]
    _values: Tensor
    _key_dim: int

    def __init__(
        self, keys: Sequence[str], length_per_key: Sequence[int], values: Tensor, key_dim: int = 1
    ) -> None:
        self._keys, self._length_per_key = list(keys), list(length_per_key)
        self._values, self._key_dim = values, key_dim

    def keys(self) -> list[str]:
        """Return the names, in the order of their slices."""
        return self._keys

    def values(self) -> Tensor:
        """Return all slices side by side."""
        return self._values

    def key_dim(self) -> int:
        """Return the dimension that is sliced."""
        return self._key_dim

    def length_per_key(self) -> list[int]:
        """Return each slice's width."""
        return self._length_per_key

    def offset_per_key(self) -> list[int]:
        """Return where each slice begins, and then where the last one ends."""
        return list(accumulate(self._length_per_key, initial=0))

    def to_dict(self) -> dict[str, Tensor]:
        """Return each slice, as a view."""
        slices = self._values.split(self._length_per_key, self._key_dim)
        return dict(zip(self._keys, slices, strict=True))

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "KeyedTensor":
        """Return the same tensor on `device`."""
        values = self._values.to(device, non_blocking=non_blocking)
        return KeyedTensor(self._keys, self._length_per_key, values, self._key_dim)

    def __getitem__(self, key: str) -> Tensor:
        index, widths = key_position(self._keys, key), self._length_per_key
        return self._values.narrow(self._key_dim, sum(widths[:index]), widths[index])


register_container(
    KeyedTensor,
    ["_values"],
    lambda each: {name: getattr(each, name) for name in ("_keys", "_length_per_key", "_key_dim")},
)
