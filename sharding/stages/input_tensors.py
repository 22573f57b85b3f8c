"""The types and shapes that an input's tensors may have."""

import torch
from torch import Tensor

from sharding.base.errors import InputError

INTEGER_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def read_integers(name: str, tensor: Tensor, device: torch.device) -> Tensor:
    """Return ids or lengths as contiguous int64 on `device`, or raise."""
    # `torch.tensor([])` is float32, and is how people write a batch without ids.
    if (
        not isinstance(tensor, Tensor)
        or tensor.dim() != 1
        or (tensor.dtype not in INTEGER_DTYPES and tensor.numel())
    ):
        raise InputError(f"{name} must be a 1-D int32 or int64 tensor, got {describe(tensor)}")
    return (tensor if tensor.device == device else tensor.to(device)).long().contiguous()


def read_weights(weights: Tensor | None, count: int, device: torch.device) -> Tensor:
    """Return `count` weights as contiguous FP32 on `device`, or raise."""
    if weights is None and not count:
        return torch.empty(0, dtype=torch.float32, device=device)
    if not isinstance(weights, Tensor) or weights.shape != (count,):
        raise InputError(
            f"the collection is weighted, so {count} ids need weights of shape [{count}], "
            f"got {describe(weights)}"
        )
    return weights.to(device, torch.float32).contiguous()


def describe(value: object) -> str:
    """Return what an error says of a value that should be a tensor."""
    if isinstance(value, Tensor):
        return f"{value.dtype} of shape {list(value.shape)}"
    return "None" if value is None else f"a {type(value).__name__}"
