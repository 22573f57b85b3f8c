"""Moving between DTensors and plain tensors, and the operators that have rules of their own.

Ranks that share a batch compute the same plain tensors, so those can stand in as replicated ones.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard


def lifted(tensor: Tensor, mesh: DeviceMesh) -> DTensor:
    """Return a DTensor as it is, and a plain tensor as a replicated one."""
    if isinstance(tensor, DTensor):
        return tensor
    return DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim)


def summed(tensor: DTensor) -> DTensor:
    """Return a tensor with no partial sums. Collective."""
    if not any(each.is_partial() for each in tensor.placements):
        return tensor
    placements = [Replicate() if each.is_partial() else each for each in tensor.placements]
    return tensor.redistribute(placements=placements)


def lowered(tensor: Tensor) -> Tensor:
    """Return all of a tensor, as a plain one. Collective."""
    if not isinstance(tensor, DTensor):
        return tensor
    whole: list[Placement] = [Replicate()] * tensor.device_mesh.ndim
    return _piece(tensor, whole, whole)


def _piece(tensor: DTensor, placements: list[Placement], of_gradient: list[Placement]) -> Tensor:
    """Return this rank's piece under `placements`.

    An exchange packs the piece but keeps the DTensor's strides, and a later view would then fail.
    So what is exchanged, either way, is packed first.
    """
    moved: Any = tensor
    if any(own != placements[axis] for axis, own in enumerate(tensor.placements)):
        moved = moved.contiguous().redistribute(placements=placements)
    piece = moved.to_local(grad_placements=of_gradient)
    # The gradient of a reshape is packed. Unlike a hook or a Function, it costs nothing to trace.
    return piece.flatten().view(piece.shape)


def dropout(
    mesh: DeviceMesh, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """Draw the whole mask: pieces would all get the same one, or leave the generators apart."""
    if not training or not p:
        return input
    ones = torch.ones(input.shape, dtype=input.dtype, device=input.device)
    mask = lifted(F.dropout(ones, p), mesh)
    return input.mul_(mask) if inplace else input * mask


def attention(
    mesh: DeviceMesh,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """Attend on each rank to its own heads. DTensor has no rule for the CPU's kernel."""
    inputs, heads = [lifted(each, mesh) for each in (query, key, value)], query.dim() - 3
    by_head = [heads >= 0 and each == Shard(heads) for each in inputs[0].placements]
    ways = math.prod([mesh.size(axis) for axis in range(mesh.ndim) if by_head[axis]])
    if ways > 1 and any(each.shape[-3] % ways for each in inputs):
        by_head = [False] * mesh.ndim

    def local(tensor: DTensor) -> Tensor:
        is_shared = tensor.dim() < 3 or tensor.shape[-3] == 1
        own: Placement = Replicate() if is_shared else Shard(tensor.dim() - 3)
        gradient = Partial() if is_shared else own
        placements = [own if is_split else Replicate() for is_split in by_head]
        return _piece(tensor, placements, [gradient if s else Replicate() for s in by_head])

    mask = None if attn_mask is None else local(lifted(attn_mask, mesh))
    query, key, value = (local(each) for each in inputs)
    result = F.scaled_dot_product_attention(query, key, value, mask, *args, **kwargs)
    placements = [Shard(heads) if is_split else Replicate() for is_split in by_head]
    return DTensor.from_local(result.contiguous(), mesh, placements)


def linear(mesh: DeviceMesh, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Multiply the pieces, and never move the weight.

    DTensor's own rule merges the leading dimensions, which does not compile if one is split.
    """
    x, w, last = lifted(input, mesh), lifted(weight, mesh), input.dim() - 1
    # By axis: the placements of the input, of its gradient, of the weight's and of the result.
    rules: list[tuple[Placement, ...]] = []
    for given, own in zip(x.placements, w.placements, strict=True):
        if own == Shard(0):
            rules.append((Replicate(), Partial(), own, Shard(last)))
        elif own == Shard(1):
            rules.append((Shard(last), Shard(last), own, Partial()))
        elif own == Replicate() and any(given == Shard(dim) for dim in range(last)):
            rules.append((given, given, Partial(), given))
        elif own == Replicate():
            rules.append((own, own, own, own))
        else:
            return F.linear(x, w, None if bias is None else lifted(bias, mesh))
    needed, of_input, of_weight, placements = ([rule[n] for rule in rules] for n in range(4))
    product = F.linear(_piece(x, needed, of_input), w.to_local(grad_placements=of_weight))
    result = _joined(product, mesh, placements, (*x.shape[:-1], w.shape[0]))
    return result if bias is None else result + lifted(bias, mesh).to(result.dtype)


def is_split_by_batch(first: Any, second: Any) -> bool:
    """Whether two stacks of matrices are split alike, and only between their matrices."""
    if not isinstance(first, DTensor) or not isinstance(second, DTensor):
        return False
    batch = range(first.dim() - 2)
    return (
        min(first.dim(), second.dim()) > 2
        and (first.shape[:-2], first.placements) == (second.shape[:-2], second.placements)
        and all(
            each == Replicate() or any(each == Shard(d) for d in batch) for each in first.placements
        )
    )


def batched_product(mesh: DeviceMesh, first: DTensor, second: DTensor) -> Tensor:
    """Multiply the pieces of tensors that are split by batch, which torch 2.11's DTensor cannot."""
    placements = list(first.placements)
    product = _piece(first, placements, placements) @ _piece(second, placements, placements)
    return _joined(product, mesh, placements, (*first.shape[:-1], second.shape[-1]))


def _joined(piece: Tensor, mesh: DeviceMesh, placements: list[Placement], shape: Any) -> DTensor:
    strides = tuple([math.prod(shape[dim + 1 :]) for dim in range(len(shape))])
    return DTensor.from_local(piece.contiguous(), mesh, placements, shape=shape, stride=strides)
