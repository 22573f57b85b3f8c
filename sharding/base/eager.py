"""Keeping `torch.compile` out of code that works on addresses and on the values of tensors."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass
from typing import Any, TypeVar

import torch

from sharding.base.jagged import is_jagged
from sharding.base.torch_compat import flatten_nest, is_exporting, mark_any_length

T = TypeVar("T")


def run_eagerly(function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Return the function's result. A compiled model breaks its graph here."""
    if is_exporting():
        raise RuntimeError(
            "sharded and cached tables cannot be exported; export the unsharded model"
        )
    # Wrapping the function once and for all would make every program import the compiler.
    if torch.compiler.is_compiling():
        return torch.compiler.disable(_run_for_compiler)(function, args, kwargs)
    return function(*args, **kwargs)


def run_or_export(function: Callable[..., T], *args: Any) -> T:
    """Return the result of a function that `torch.export` may record and no compiler should."""
    return function(*args) if is_exporting() else run_eagerly(function, *args)


def mark_jagged(nest: Any) -> None:
    """Tell the compiler that the number of entries in a nest's jagged tensors will change."""
    for each in flatten_nest(nest, is_jagged)[0]:
        if is_jagged(each):
            for entries in (each.values(), each.weights_or_none()):
                if isinstance(entries, torch.Tensor) and entries.dim():
                    mark_any_length(entries)
        elif is_dataclass(each) and not isinstance(each, type):
            mark_jagged([getattr(each, field.name, None) for field in fields(each)])


def _run_for_compiler(function: Callable[..., T], args: Any, kwargs: Any) -> T:
    result = function(*args, **kwargs)
    mark_jagged(result)
    return result
