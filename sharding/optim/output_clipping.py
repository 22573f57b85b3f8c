"""FBGEMM's `gradient_clipping`: clamping the gradients of fused tables' outputs.

It happens on the rank that has the output, before any exchange or sum, so no plan can change it.
"""

import math
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sharding.base.torch_compat import is_exporting
from sharding.optim.fbgemm_options import gradient_bound
from sharding.tables.configs import FeatureBinding
from sharding.tables.info import TableInfo


class _Run(NamedTuple):
    """Neighbouring columns of an output whose gradients have one bound."""

    start: int
    stop: int
    bound: float


def max_gradient(info: TableInfo) -> float:
    """Return the bound on the gradients of a table's outputs, which is infinite if it has none."""
    return gradient_bound(info.fused[1]) if info.fused else math.inf


def output_clipper(
    infos: Sequence[TableInfo],
    lookups: Sequence[FeatureBinding],
    *,
    pooled: bool,
    loss_divisor: Callable[[], int] = lambda: 1,
) -> Callable[[Sequence[Tensor]], Sequence[Tensor]]:
    """Return what makes a collection's outputs clamp their gradients.

    Args:
        pooled: Whether the outputs are one matrix with all lookups side by side, or one for each.
        loss_divisor: Returns what this rank's loss is divided by in the job's loss, to whose
            gradients the bounds apply.
    """
    bounds = list(map(max_gradient, infos))
    if all(map(math.isinf, bounds)):
        return lambda outputs: outputs
    columns = [(bounds[each.table], infos[each.table].config.embedding_dim) for each in lookups]
    runs = [_runs(columns)] if pooled else [_runs([each]) for each in columns]

    # Outputs that were recorded may be waited for with gradients off.
    @torch.enable_grad()
    def clip(outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return [
            _ClampGradient.apply(output, own, loss_divisor)
            if own and output.requires_grad and not is_exporting()
            else output
            for output, own in zip(outputs, runs, strict=True)
        ]

    return clip


def _runs(columns: Sequence[tuple[float, int]]) -> list[_Run]:
    """Return the bounded runs of an output, given the bound and the width of each of its parts."""
    runs, stop = [], 0
    for bound, parts in groupby(columns, lambda part: part[0]):
        start, stop = stop, stop + sum(width for _, width in parts)
        if math.isfinite(bound):
            runs.append(_Run(start, stop, bound))
    return runs


class _ClampGradient(torch.autograd.Function):
    """An autograd node, and not a hook, so that it comes after the user's hooks on the output."""

    @staticmethod
    def forward(
        ctx: Any, output: Tensor, runs: Sequence[_Run], loss_divisor: Callable[[], int]
    ) -> Tensor:
        ctx.runs, ctx.loss_divisor = runs, loss_divisor
        # The output itself would come back as a view, which may not be changed in place.
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        divisor, largest = ctx.loss_divisor(), torch.finfo(gradient.dtype).max
        limits = [min(run.bound * divisor, largest) for run in ctx.runs]
        if ctx.runs[0][:2] == (0, gradient.shape[1]):
            return gradient.clamp(-limits[0], limits[0]), None, None
        clamped = gradient.clone(memory_format=torch.contiguous_format)
        for run, limit in zip(ctx.runs, limits, strict=True):
            clamped[:, run.start : run.stop].clamp_(-limit, limit)
        return clamped, None, None
