"""Comparing jagged batches, ours or TorchRec's."""

from typing import Any

import torch
from torch import Tensor

from sharding.base.jagged.tensor import is_jagged


def jt_is_equal(jt_1: Any, jt_2: Any) -> bool:
    """Whether two `JaggedTensor`s hold the same lists. Floats need only be `torch.allclose`."""
    are_jagged = all(is_jagged(each) and not hasattr(each, "keys") for each in (jt_1, jt_2))
    return are_jagged and _same_entries(jt_1, jt_2)


def kjt_is_equal(kjt_1: Any, kjt_2: Any) -> bool:
    """Whether two `KeyedJaggedTensor`s have the same keys in order, lists and inverse indices."""
    if not all(is_jagged(each) and hasattr(each, "keys") for each in (kjt_1, kjt_2)):
        return False
    first, second = (
        (list(each.keys()), each.stride(), each.stride_per_key(), _inverse_by_key(each))
        for each in (kjt_1, kjt_2)
    )
    return first == second and _same_entries(kjt_1, kjt_2)


def _inverse_by_key(batch: Any) -> dict[str, Any] | None:
    inverse = batch.inverse_indices_or_none()
    return None if inverse is None else dict(zip(inverse[0], inverse[1].tolist(), strict=False))


def _same_entries(first: Any, second: Any) -> bool:
    parts = ("lengths", "values", "weights_or_none")
    return all(_same(getattr(first, part)(), getattr(second, part)()) for part in parts)


def _same(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None:
        return first is second
    if first.shape != second.shape:
        return False
    if first.is_floating_point() and second.is_floating_point():
        return torch.allclose(first.double(), second.double())
    return bool((first == second).all())
