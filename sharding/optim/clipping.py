"""Clipping gradients by their norm or by value, wherever their shards are."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sharding.comm.context import ShardingContext
from sharding.tables.info import table_info


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """Scale the gradients to a global norm of at most `max_norm`, and return the norm they had.

    Collective. The norm is the unsharded model's: whatever is replicated counts once.
    """
    params = clippable(parameters)
    total = total_norm(params, norm_type)
    if error_if_nonfinite and not math.isfinite(total):
        raise RuntimeError(f"the gradients' norm is {float(total)}, so they cannot be clipped")
    factor = (max_norm / (total + 1e-6)).clamp(max=1)
    for param in params:
        if param.grad is not None:
            _values(param.grad).mul_(factor.to(param.device))
    return total


@torch.no_grad()
def total_norm(params: Sequence[Tensor], norm_type: float) -> Tensor:
    """Return the norm of the unsharded model's gradients, the same on every rank. Collective."""
    order = float(norm_type)
    if not order > 0:
        raise ValueError(f"norm_type must be above 0, got {norm_type}")
    shared: list[Tensor] = []
    sharded: dict[ShardingContext, list[Tensor]] = {}
    split: dict[tuple[dist.ProcessGroup, ...], list[Tensor]] = {}
    for param in params:
        info = table_info(param)
        norms = shared
        if info and info.placement and not info.placement.replicated:
            norms = sharded.setdefault(info.placement.context, [])
            norms = [] if info.placement.is_copy else norms
        if groups := _finish_gradient(param):
            norms = split.setdefault(groups, [])
        if param.grad is not None and (values := _values(param.grad)).numel():
            norms.append(torch.linalg.vector_norm(values, order, dtype=torch.float64))

    device = params[0].device if params else torch.device("cpu")
    for context, norms in sharded.items():
        # Every rank's norm, in rank order, so that all ranks compute the same total.
        norm, ranks = _combined(norms, order, context.device), context.world_size
        shared.extend(context.exchange_tensors([norm] * ranks, [()] * ranks, "clip_grad_norm_"))
    # One exchange a group, in one order: the stages of a pipeline hold different parameters.
    stages = {param._stage_group for param in params if hasattr(param, "_stage_group")}
    staged: list[Tensor] = []
    for groups, norms in split.items():
        norm = _combined(norms, order, device)
        for group in (each for each in groups if each not in stages):
            norm = _combined(_gather_over(group, norm), order, device)
        (staged if stages & set(groups) else shared).append(norm)
    for group in stages:
        shared.extend(_gather_over(group, _combined(staged, order, device)))
    return _combined(shared, order, device).float()


@torch.no_grad()
def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
    """Clamp each value of the gradients to `[-clip_value, clip_value]`. Every rank must call it.

    A table's row is clamped after its gradients from all ranks, passes and repeats are summed.
    """
    params, bound = clippable(parameters), float(clip_value)
    if not bound >= 0:
        raise ValueError(f"clip_value must be at least 0, got {clip_value}")
    for param in params:
        _finish_gradient(param)
        if param.grad is not None:
            _values(param.grad).clamp_(-bound, bound)


def clippable(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    """Return the parameters as a list, or raise if any is updated in backward."""
    params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    for param in params:
        if (info := table_info(param)) and info.fused and param.requires_grad:
            raise ValueError(
                f"table {info.config.name!r} is updated in backward, before its gradient could be "
                f"clipped; give it to an ordinary optimizer, or clip only the other parameters, "
                f"and add gradient_clipping=True to the table's options"
            )
    return params


def _finish_gradient(param: Any) -> tuple[dist.ProcessGroup, ...]:
    """Finish summing a gradient, and return the groups over which a dense one is split."""
    gradient, groups = param.grad, []
    if gradient is not None and gradient.is_sparse:
        param.grad = gradient.coalesce()
    elif hasattr(gradient, "device_mesh"):
        if any(each.is_partial() for each in gradient.placements):
            param.grad = gradient.redistribute(placements=param.placements)
        axes = zip(gradient.device_mesh.get_all_groups(), param.grad.placements, strict=True)
        groups = [group for group, placement in axes if not placement.is_replicate()]
    return (*groups, param._stage_group) if hasattr(param, "_stage_group") else tuple(groups)


def _values(gradient: Any) -> Tensor:
    if hasattr(gradient, "device_mesh"):
        return gradient.to_local()
    return gradient.values() if gradient.is_sparse else gradient


def _gather_over(group: dist.ProcessGroup | None, norm: Tensor) -> list[Tensor]:
    norms = [torch.empty_like(norm) for _ in range(dist.get_world_size(group))]
    dist.all_gather(norms, norm, group=group)
    return norms


def _combined(norms: list[Tensor], order: float, device: torch.device) -> Tensor:
    zero = torch.zeros((), dtype=torch.float64, device=device)
    return torch.linalg.vector_norm(
        torch.stack([zero, *(norm.to(device) for norm in norms)]), order
    )
