"""Asking for a table to be updated during backward."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from sharding.modules.tags import TableTag, attach_tag, tag_of
from sharding.optim.fused import FusedOptimizer, fused_options
from sharding.stores.store import store_of
from sharding.torch_private import gradient_hooks


def apply_optimizer_in_backward(
    optimizer_class: type[torch.optim.Optimizer],
    params: Iterable[Tensor],
    optimizer_kwargs: Mapping[str, Any],
) -> None:
    """Update these tables at the end of every backward pass, without ever storing a gradient.

    Call it before wrapping. The wrapped model's `fused_optimizer` then holds the learning rates and
    the state. An optimizer of your own that is also given these tables leaves them alone.
    """
    weights = [params] if isinstance(params, Tensor) else list(params)
    if not weights:
        raise ValueError(
            "apply_optimizer_in_backward got no parameters; pass collection.parameters()"
        )
    tags = [_fusable_tag(weight) for weight in weights]
    for tag in tags:
        fused_options(optimizer_class, optimizer_kwargs, tag)
    fused = (optimizer_class, dict(optimizer_kwargs))
    for weight, tag in zip(weights, tags, strict=True):
        tag.fused = fused
        attach_tag(weight, tag)
        step_after_gradient(weight, tag)


def step_after_gradient(weight: Tensor, tag: TableTag) -> None:
    """Make an unsharded table take its fused step whenever autograd has given it a gradient."""
    trains = weight.requires_grad
    hook = torch.utils.hooks.unserializable_hook(_FusedStep(tag))
    weight.requires_grad_().register_post_accumulate_grad_hook(hook)
    weight.requires_grad_(trains)


def own_optimizer(weight: Tensor) -> FusedOptimizer | None:
    """Return the optimizer that an unsharded table runs in backward, if it has one."""
    steps = [hook for hook in gradient_hooks(weight) if isinstance(hook, _FusedStep)]
    return steps[0].optimizer(weight) if steps else None


class _FusedStep:
    def __init__(self, tag: TableTag) -> None:
        self._tag = tag
        self._optimizer: FusedOptimizer | None = None

    def __call__(self, weight: Tensor) -> None:
        with torch.no_grad():
            self.optimizer(weight).end_backward(defers=False)

    def optimizer(self, weight: Tensor) -> FusedOptimizer:
        self._optimizer = self._optimizer or FusedOptimizer([(weight, self._tag)])
        return self._optimizer


def _fusable_tag(weight: Tensor) -> TableTag:
    tag = tag_of(weight)
    if tag is None:
        raise ValueError(
            f"a parameter of shape {list(weight.shape)} is not a collection's table. DDP averages "
            f"dense gradients only when backward ends, so give it to an ordinary optimizer. For a "
            f"table of TorchRec's, use its apply_optimizer_in_backward, or a sharder's fused_params"
        )
    table = f"table {tag.config.name!r}"
    if not store_of(weight).is_direct and not (tag.placement and tag.placement.cache_ratio):
        raise ValueError("a cached bag cannot be updated in backward; give it to an optimizer")
    if tag.placement or tag.replaced:
        raise ValueError(f"{table} is already sharded; apply the optimizer before wrapping")
    if tag.fused:
        raise ValueError(f"{table} already has {tag.fused[0].__name__} in backward; apply only one")
    if not weight.is_floating_point() or tag.is_for_serving:
        raise ValueError(f"{table} is quantized and cannot be trained")
    return tag
