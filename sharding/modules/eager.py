"""Keeping `torch.compile` out of code that works on addresses and on the values of tensors."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

T = TypeVar("T")


def run_eagerly(function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Return the function's result. A compiled model breaks its graph here."""
    if torch.compiler.is_exporting():
        raise RuntimeError(
            "sharded and cached tables cannot be exported; export the unsharded model"
        )
    # Wrapping the function once and for all would make every program import the compiler.
    if torch.compiler.is_compiling():
        function = torch.compiler.disable(function)
    return function(*args, **kwargs)
