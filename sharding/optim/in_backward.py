"""Asking for a table to be updated during backward."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from sharding.base.torch_compat import gradient_hooks
from sharding.optim.fused import FusedOptimizer
from sharding.optim.fused_options import fused_options
from sharding.tables.info import TableInfo, attach_info, table_info


def apply_optimizer_in_backward(
    optimizer_class: type[torch.optim.Optimizer],
    params: Iterable[Tensor],
    optimizer_kwargs: Mapping[str, Any],
) -> None:
    """Update these tables at the end of every backward pass, without ever storing a gradient.

    Call it before wrapping. The wrapped model's `fused_optimizer` then holds the learning rates and
    the state. An optimizer of your own that is also given these tables leaves them alone.

    Args:
        optimizer_kwargs: The class's options, or FBGEMM's. With `gradient_clipping=True`, each
            value of the gradient of these tables' outputs is clamped to `max_gradient` (default 1).
    """
    weights = [params] if isinstance(params, Tensor) else list(dict.fromkeys(params))
    if not weights:
        raise ValueError(
            "apply_optimizer_in_backward got no parameters; pass collection.parameters()"
        )
    infos = [_fusable_info(weight) for weight in weights]
    for info in infos:
        fused_options(optimizer_class, optimizer_kwargs, info)
    fused = (optimizer_class, dict(optimizer_kwargs))
    for weight, info in zip(weights, infos, strict=True):
        info.fused = fused
        attach_info(weight, info)
        step_after_gradient(weight, info)


def step_after_gradient(weight: Tensor, info: TableInfo) -> None:
    """Make an unsharded table take its fused step whenever autograd has given it a gradient."""
    if _fused_steps(weight):
        return
    trains = weight.requires_grad
    hook = torch.utils.hooks.unserializable_hook(_FusedStep(info))
    weight.requires_grad_().register_post_accumulate_grad_hook(hook)
    weight.requires_grad_(trains)


def own_optimizer(weight: Tensor) -> FusedOptimizer | None:
    """Return the optimizer that an unsharded table runs in backward, if it has one."""
    steps = _fused_steps(weight)
    return steps[0].optimizer(weight) if steps else None


class _FusedStep:
    def __init__(self, info: TableInfo) -> None:
        self._info = info
        self._optimizer: FusedOptimizer | None = None

    def __call__(self, weight: Tensor) -> None:
        with torch.no_grad():
            self.optimizer(weight).end_backward(defers=False)

    def optimizer(self, weight: Tensor) -> FusedOptimizer:
        self._optimizer = self._optimizer or FusedOptimizer([(weight, self._info)])
        return self._optimizer


def _fused_steps(weight: Tensor) -> list[_FusedStep]:
    return [hook for hook in gradient_hooks(weight) if isinstance(hook, _FusedStep)]


def _fusable_info(weight: Tensor) -> TableInfo:
    info = table_info(weight)
    if info is None:
        raise ValueError(
            f"a parameter of shape {list(weight.shape)} is not a collection's table. DDP averages "
            f"dense gradients only when backward ends, so give it to an ordinary optimizer. For a "
            f"table of TorchRec's, use its apply_optimizer_in_backward, or a sharder's fused_params"
        )
    table = f"table {info.config.name!r}"
    if refusal := getattr(weight, "_in_backward_refusal", None):
        raise ValueError(refusal)
    if info.placement or info.replaced:
        raise ValueError(f"{table} is already sharded; apply the optimizer before wrapping")
    # A collection that shares another's weight only reports that one's optimizer.
    if info.fused and all(step._info is info for step in _fused_steps(weight)):
        raise ValueError(
            f"{table} already has {info.fused[0].__name__} in backward; apply only one"
        )
    if not weight.is_floating_point() or info.is_for_serving:
        raise ValueError(f"{table} is quantized and cannot be trained")
    return info
