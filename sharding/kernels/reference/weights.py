"""Writing a table's weights in plain torch: their first values, and optimizer steps."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sharding.kernels.hashing import uniform
from sharding.kernels.jobs import Ints, Jobs
from sharding.kernels.memory import Buffers
from sharding.kernels.reference.rows import sum_by_row
from sharding.kernels.updates import (
    ADAGRAD,
    ADAM,
    CHANGED,
    PARTIAL_ROW_WISE_ADAM,
    ROW_WISE_ADAGRAD,
    RowGradients,
    Update,
    Updates,
)


def fill_uniform(
    out: Tensor, key: int, rows: Tensor, columns: Tensor, dim: int, span: tuple[float, float]
) -> None:
    out.copy_(uniform(key, rows[:, None] * dim + columns)).mul_(span[1] - span[0]).add_(span[0])


def update(steps: Sequence[tuple[Update, RowGradients]]) -> None:
    for each, gradients in steps:
        _update(each, *gradients)


def _update(update: Update, rows: Tensor, gradients: Tensor, mean_squares: Tensor | None) -> None:
    # Through `.data`, since the tuned kernels change no tensor's version.
    rule, weight, state = update.rule, update.weight.data, [each.data for each in update.state]
    if 0 <= update.padding_row < len(weight):
        moves = rows != update.padding_row
        rows, gradients = rows[moves], gradients[moves]
        mean_squares = None if mean_squares is None else mean_squares[moves]
    if update.marks is not None:
        update.marks.index_fill_(0, rows, CHANGED)
    values = weight[rows].to(gradients.dtype)
    change = rule.sign * gradients
    if rule.weight_decay:
        change += rule.weight_decay * values
    if rule.kind == ROW_WISE_ADAGRAD:
        state[0][rows] += _mean_squares(change, mean_squares)
        change /= state[0][rows, None].sqrt() + rule.eps
    elif rule.kind == ADAGRAD:
        state[0][rows] += change.square()
        change /= state[0][rows].sqrt() + rule.eps
    elif rule.kind == ADAM:
        state[0][rows] += (change - state[0][rows]) * (1 - rule.beta1)
        state[1][rows] += (change.square() - state[1][rows]) * (1 - rule.beta2)
        change = state[0][rows] / (state[1][rows].sqrt() + rule.eps)
    elif rule.kind == PARTIAL_ROW_WISE_ADAM:
        state[0][rows] += (change - state[0][rows]) * (1 - rule.beta1)
        state[1][rows] += (_mean_squares(change, mean_squares) - state[1][rows]) * (1 - rule.beta2)
        change = state[0][rows] / (state[1][rows, None].sqrt() + rule.eps * rule.eps_scale)
    if rule.decoupled_decay:
        values *= 1 - rule.lr * rule.decoupled_decay
    values -= rule.step_size * change
    if weight.dtype != values.dtype:
        held = rows if update.slot_rows is None else update.slot_rows[rows]
        counters = (held[:, None] + update.first_row) * update.dim + update.columns
        values = _round(values, weight.dtype, uniform(update.noise_key, counters))
    weight[rows] = values


def _mean_squares(change: Tensor, given: Tensor | None) -> Tensor:
    return change.square().mean(1) if given is None else given


def sum_and_update(
    updates: Updates, jobs: Jobs, bounds: Ints, scale: float, buffers: Buffers
) -> None:
    for each, (start, stop) in zip(updates.pieces, bounds.tolist(), strict=True):
        own = Jobs(jobs.records[start:stop], jobs.buffers)
        _update(each, *sum_by_row(own, scale, buffers), None)


def _round(values: Tensor, dtype: torch.dtype, noise: Tensor) -> Tensor:
    """Round to one of the two nearest values of `dtype`, the nearer the likelier."""
    kind = torch.finfo(dtype)
    power = (values.view(torch.int32) & 0x7F800000).view(torch.float32)
    spacing = power.clamp(min=kind.smallest_normal) * kind.eps
    steps = values / spacing
    below = steps.floor()
    return ((below + (steps - below > noise)) * spacing).to(dtype)
