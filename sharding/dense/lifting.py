"""Deciding how each operator meets a DTensor.

Only the operators listed here work on pieces. All others get whole tensors: DTensor's rules for
some, such as mean losses, slice assignment and random draws, are wrong without an error.
"""

import math
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from sharding.dense.operators import (
    attention,
    batched_product,
    dropout,
    is_split_by_batch,
    lifted,
    linear,
    lowered,
    summed,
)
from sharding.torch_private import MERGES_SPLIT_DIMS, map_tensors


def _functions(names: str) -> frozenset[Any]:
    homes = (torch, Tensor, F)
    found = (getattr(home, name, None) for name in names.split() for home in homes)
    return frozenset(each for each in found if callable(each))


_READ_NO_VALUES = _functions(
    "size dim numel stride element_size is_floating_point is_complex is_contiguous __len__ "
    "__hash__ __repr__ register_hook retain_grad requires_grad_ detach storage_offset"
) | frozenset(
    getattr(member, access)
    for member in (getattr(Tensor, name) for name in dir(Tensor))
    if type(member) is type(Tensor.shape)
    for access in ("__get__", "__set__")
)
_ON_PIECES = _functions(
    "add sub mul div neg pow square sqrt rsqrt exp sin cos tanh sigmoid relu relu_ gelu silu "
    "leaky_relu __add__ __radd__ __sub__ __rsub__ __mul__ __rmul__ __truediv__ __neg__ __pow__ "
    "masked_fill to type_as float half bfloat16 contiguous clone view reshape flatten unflatten "
    "transpose permute unsqueeze softmax layer_norm cat stack"
)
_PRODUCTS, _CHUNKS = _functions("matmul __matmul__"), _functions("chunk")
_RESHAPES = frozenset() if MERGES_SPLIT_DIMS else _functions("view reshape flatten")
_IN_PLACE = frozenset(
    getattr(Tensor, name)
    for name in dir(Tensor)
    if re.fullmatch(r"[a-z]\w*_|__setitem__|__i(add|sub|mul|\w+div|mod|pow|and|x?or)__", name)
)


class Lifting(TorchFunctionMode):
    """Gives every operator on a mesh's DTensors the unsplit result, gradients included."""

    def __init__(self, mesh: DeviceMesh) -> None:
        super().__init__()
        self._mesh = mesh

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, mesh = kwargs or {}, self._mesh
        # Within a mode, the compiler cannot trace this one method.
        func = torch.unflatten if func is Tensor.unflatten else func
        spread = _dtensors([*args, *kwargs.values()])
        # `fully_shard` has DTensors of its own.
        if not spread or func in _READ_NO_VALUES or spread[0].device_mesh != mesh:
            return func(*args, **kwargs)
        if func is F.linear and len(args) > 1 and args[1].dim() == 2:
            return linear(mesh, *args, **kwargs)
        if func is F.dropout:
            return dropout(mesh, *args, **kwargs)
        if func is F.scaled_dot_product_attention:
            return attention(mesh, *args, **kwargs)
        if func in _PRODUCTS and len(args) == 2 and not kwargs and is_split_by_batch(*args):
            return batched_product(mesh, *args)
        is_listed = func in _ON_PIECES and not _merges_split_dim(func, args, kwargs)
        if is_listed or _keeps_pieces(func, args, kwargs, spread):
            args, kwargs = map_tensors(lambda each: summed(lifted(each, mesh)), (args, kwargs))
            return func(*args, **kwargs)
        whole_args, whole_kwargs = map_tensors(lowered, (args, kwargs))
        if (func in _IN_PLACE or kwargs.get("inplace")) and isinstance(args[0], DTensor):
            changed = whole_args[0].clone()
            func(changed, *whole_args[1:], **whole_kwargs)
            return args[0].copy_(lifted(changed, mesh).redistribute(placements=args[0].placements))
        return func(*whole_args, **whole_kwargs)


def _dtensors(values: Iterable[Any]) -> list[DTensor]:
    found: list[DTensor] = []
    for value in values:
        if isinstance(value, DTensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += _dtensors(value)
    return found


def _merges_split_dim(func: Any, args: Any, kwargs: Any) -> bool:
    """Whether a reshape joins a split dimension to the one before it, where DTensor cannot."""
    if func not in _RESHAPES or not args or not isinstance(first := args[0], DTensor):
        return False
    shape = func(
        torch.empty(first.shape, dtype=first.dtype, device="meta"), *args[1:], **kwargs
    ).shape
    starts = [math.prod(shape[:dim]) for dim in range(len(shape))]
    return any(math.prod(first.shape[:dim]) not in starts for dim in _split_dims(first))


def _keeps_pieces(func: Any, args: Any, kwargs: Any, spread: list[DTensor]) -> bool:
    """Whether a cut leaves the split dimensions alone, as it does the heads'."""
    first = spread[0]
    if func in _CHUNKS:
        dim = args[2] if len(args) > 2 else kwargs.get("dim", 0)
        return dim % first.dim() not in _split_dims(first)
    if func is not Tensor.__getitem__ or not isinstance(args[0], DTensor):
        return False
    index = args[1] if isinstance(args[1], tuple) else (args[1],)
    if not all(each is Ellipsis or isinstance(each, slice) for each in index):
        return False
    dim = 0
    for each in index:
        is_all = each is Ellipsis or (
            each.start is None and each.stop is None and each.step is None
        )
        if not is_all and dim in _split_dims(first):
            return False
        dim += first.dim() - len(index) + 1 if each is Ellipsis else 1
    return True


def _split_dims(tensor: Any) -> list[int]:
    return [
        each.dim for each in tensor.placements if not (each.is_replicate() or each.is_partial())
    ]
