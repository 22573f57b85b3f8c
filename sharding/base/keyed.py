"""The results of lookups, as our containers or as TorchRec's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, Self

import torch
from torch import Tensor

from sharding.base.jagged import JaggedTensor
from sharding.base.jagged.keyed import format_keyed, key_position
from sharding.base.torch_compat import register_container, register_mapping


@dataclass(init=False, eq=False)
class KeyedTensor:
    """One dense tensor whose slices along `key_dim` have names.

    `offset_per_key` and `index_per_key` are TorchRec's caches, and are ignored.
    """

    _keys: list[str]
    _length_per_key: list[int]
    _values: Tensor
    _key_dim: int

    def __init__(
        self,
        keys: Sequence[str],
        length_per_key: Sequence[int],
        values: Tensor,
        key_dim: int = 1,
        offset_per_key: Sequence[int] | None = None,
        index_per_key: Mapping[str, int] | None = None,
    ) -> None:
        self._keys, self._length_per_key = list(keys), list(length_per_key)
        self._values, self._key_dim = values, key_dim

    def __fx_create_arg__(self, tracer: Any) -> Any:
        parts = (self._keys, self._length_per_key, self._values, self._key_dim)
        return tracer.create_proxy("call_function", type(self), parts, {}).node

    @classmethod
    def from_tensor_list(
        cls, keys: Sequence[str], tensors: Sequence[Tensor], key_dim: int = 1, cat_dim: int = 1
    ) -> Self:
        """Return the tensors side by side, under their keys."""
        widths = [each.shape[key_dim] for each in tensors]
        values = torch.cat(list(tensors), cat_dim) if tensors else torch.empty([0] * (key_dim + 1))
        return cls(keys, widths, values, key_dim)

    @staticmethod
    def regroup(
        keyed_tensors: Sequence["KeyedTensor"], groups: Sequence[Sequence[str]]
    ) -> list[Tensor]:
        """Return, for each group, its keys' slices side by side."""
        slices = {key: part for each in keyed_tensors for key, part in each.to_dict().items()}
        for key in (key for group in groups for key in group if key not in slices):
            key_position(list(slices), key)
        return [
            torch.cat([slices[key] for key in group], keyed_tensors[0].key_dim())
            if group
            else keyed_tensors[0].values().narrow(keyed_tensors[0].key_dim(), 0, 0)
            for group in groups
        ]

    @staticmethod
    def regroup_as_dict(
        keyed_tensors: Sequence["KeyedTensor"], groups: Sequence[Sequence[str]], keys: Sequence[str]
    ) -> dict[str, Tensor]:
        """Return what `regroup` does, under a key for each group."""
        return dict(zip(keys, KeyedTensor.regroup(keyed_tensors, groups), strict=True))

    def wait(self) -> Self:
        """Return this, which is ready. TorchRec's sharded results must be waited for."""
        return self

    def device(self) -> torch.device:
        """Return the device of the values."""
        return self._values.device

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
        if not self._keys:
            return {}
        slices = self._values.split(self._length_per_key, self._key_dim)
        return dict(zip(self._keys, slices, strict=True))

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "KeyedTensor":
        """Return the same tensor on `device`."""
        values = self._values.to(device, non_blocking=non_blocking)
        return KeyedTensor(self._keys, self._length_per_key, values, self._key_dim)

    def record_stream(self, stream: torch.Stream) -> None:
        """Keep the memory from being reused until a CUDA stream has done its work."""
        self._values.record_stream(stream)

    def size_in_bytes(self) -> int:
        """Return the size of the values."""
        return self._values.numel() * self._values.element_size()

    def __str__(self) -> str:
        if self._values.is_meta:
            return repr(self)
        lines = [f'    "{key}": {self[key].tolist()}' for key in self._keys]
        return format_keyed("KeyedTensor", lines)

    def __getitem__(self, key: str) -> Tensor:
        index, widths = key_position(self._keys, key), self._length_per_key
        return self._values.narrow(self._key_dim, sum(widths[:index]), widths[index])


register_container(
    KeyedTensor,
    ["_values"],
    lambda each: {name: getattr(each, name) for name in ("_keys", "_length_per_key", "_key_dim")},
)
torch.serialization.add_safe_globals([KeyedTensor])


class Sequences(dict[str, JaggedTensor]):
    """Each feature's rows."""

    def wait(self) -> Self:
        """Return this, which is ready."""
        return self


register_mapping(Sequences)


def result_types(*, is_torchrec: bool) -> tuple[Any, Any]:
    """Return the classes of pooled results and of sequences."""
    if not is_torchrec:
        return KeyedTensor, JaggedTensor
    from torchrec.sparse import jagged_tensor

    return jagged_tensor.KeyedTensor, jagged_tensor.JaggedTensor


def keyed_result(keys: list[str], dims: list[int], values: Tensor, *, is_torchrec: bool) -> Any:
    """Return pooled vectors under their keys."""
    result = (kind := result_types(is_torchrec=is_torchrec)[0])(keys, dims, values)
    if is_torchrec:
        # Returning the result itself would make a cycle, which would keep the step's memory.
        result.wait = partial(kind, keys, dims, values)
    return result


def jagged_result(parts: Sequence[Tensor | None], *, is_torchrec: bool) -> Any:
    """Return values, weights and lengths as a jagged tensor."""
    return result_types(is_torchrec=is_torchrec)[1](*parts)
