"""The gradient of a sharded table, as its `.grad` holds it."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from sharding.base.torch_compat import NORMS, map_tensors, without_torch_function
from sharding.tables.info import Placement


class PieceGradient(Tensor):
    """A sparse gradient that has no norm, so that torch cannot clip by one rank's piece."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in NORMS or func is Tensor.clamp_:
            raise NotImplementedError(
                "each rank holds only a piece of a sharded table's sparse gradient, so torch "
                "cannot clip it; use sharding.optim.clip_grad_norm_ or clip_grad_value_, leave the "
                "table out, or give it an optimizer in backward"
            )
        with without_torch_function():
            return func(*args, **(kwargs or {}))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()


class WholeGradient(PieceGradient):
    """The sparse gradient of a table that this rank holds whole, which torch can clip."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in NORMS or func is Tensor.clamp_:
            args = map_tensors(lambda each: each.values() if isinstance(each, cls) else each, args)
        with without_torch_function():
            return func(*args, **(kwargs or {}))


def prepare_for_clipping(weight: Tensor, placement: Placement) -> None:
    """Give a sparse `.grad` the class that makes torch's clipping right, or has it refused.

    TorchRec's programs clip their tables, so theirs always get one. Other gradients stay plain
    where this torch refuses their norm by itself.
    """
    gradient, is_torchrecs = weight.grad, hasattr(weight, "_allows_dense_gradient")
    if gradient is None or not gradient.is_sparse:
        return
    if is_torchrecs and (placement.replicated or not placement.context.others):
        gradient.__class__ = WholeGradient
    elif placement.context.others and (is_torchrecs or _has_sparse_norms()):
        gradient.__class__ = PieceGradient


@cache
def _has_sparse_norms() -> bool:
    try:
        torch.linalg.vector_norm(torch.ones(1, 1, device="cpu").to_sparse(1))
    except NotImplementedError:
        return False
    return True
