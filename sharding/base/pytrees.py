"""Walking the nested values that people use for batches and for model outputs."""

import copy
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor

from sharding.base.jagged import is_jagged
from sharding.base.keyed import KeyedTensor

Path = tuple[Hashable, ...]


def find_tensors(value: object, seen: set[int] | None = None) -> Iterator[Tensor]:
    """Yield the tensors in any nest of sequences, mappings, dataclasses and plain objects."""
    if isinstance(value, Tensor):
        yield value
        return
    seen = set() if seen is None else seen
    for _, part in _parts(value, seen):
        yield from find_tensors(part, seen)


def find_jagged(value: object, seen: set[int] | None = None) -> dict[Path, Any]:
    """Return the jagged tensors in such a nest, by the keys, places and names that lead to each."""
    if is_jagged(value):
        return {(): value}
    seen = set() if seen is None else seen
    return {
        (step, *path): found
        for step, part in _parts(value, seen)
        if not isinstance(part, Tensor)
        for path, found in find_jagged(part, seen).items()
    }


def moved(value: Any, device: torch.device) -> Any:
    """Return a batch on `device`. Anything with a `to` method moves itself."""
    if all(tensor.device == device for tensor in find_tensors(value)):
        return value
    if hasattr(value, "to"):
        return value.to(device, non_blocking=device.type != "cpu")
    if isinstance(value, Mapping):
        return {key: moved(part, device) for key, part in value.items()}
    if isinstance(value, list | tuple):
        parts = [moved(part, device) for part in value]
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    result = copy.copy(value)
    for name, part in _parts(value, set()):
        object.__setattr__(result, name, moved(part, device))
    return result


def _parts(value: object, seen: set[int]) -> list[tuple[Any, object]]:
    """Return what a value holds that could hold tensors, unless the value has been seen."""
    if id(value) in seen or callable(value):
        return []
    seen.add(id(value))
    parts: Iterable[tuple[Any, object]]
    if isinstance(value, KeyedTensor):
        parts = [("_values", value.values())]
    elif isinstance(value, Mapping):
        parts = value.items()
    elif isinstance(value, list | tuple | set):
        parts = enumerate(value)
    elif is_dataclass(value):
        parts = ((field.name, getattr(value, field.name, None)) for field in fields(value))
    else:
        parts = getattr(value, "__dict__", {}).items()
    return [(step, part) for step, part in parts if not isinstance(part, str | int | float)]
