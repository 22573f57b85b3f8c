"""Each optimizer's mathematics: its rule for table rows, and torch's own step for the rest."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.adagrad import adagrad
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from sharding.kernels.updates import (
    ADAGRAD,
    ADAM,
    PARTIAL_ROW_WISE_ADAM,
    ROW_WISE_ADAGRAD,
    SGD,
    Rule,
)

Group = Mapping[str, Any]
State = dict[str, Any]
# The dimensions of a tensor of state.
_PER_ROW, _PER_WEIGHT = 1, 2


@dataclass(frozen=True, slots=True)
class Method:
    """One optimizer.

    Attributes:
        state_dims: The tensors kept for a table, in the order that the kernels take them. Each
            has this many of the weight's dimensions.
        dense_only: Options that would move untouched rows, each with the way out.
        rule: Gives the rule for a parameter group's tables at a step, counted from 1.
        start_dense: Gives a dense parameter's state before its first step.
    """

    name: str
    state_dims: Mapping[str, int]
    dense_only: Mapping[str, str]
    rule: Callable[[Group, int], Rule]
    step_dense: Callable[[list[Tensor], list[Tensor], Sequence[State], Group], None]
    start_dense: Callable[[Tensor, Group], State]

    @property
    def is_row_wise(self) -> bool:
        """Whether some of a table's state is one number a row, which needs all its columns."""
        return _PER_ROW in self.state_dims.values()


def _rule(kind: int, group: Group, step_size: float) -> Rule:
    decay, eps = float(group["weight_decay"]), float(group.get("eps", 0.0))
    beta1, beta2 = map(float, group.get("betas", (0, 0)))
    rule = Rule(kind, step_size, decay, eps, beta1, beta2, -1.0 if group["maximize"] else 1.0)
    if group.get("decoupled_weight_decay"):
        return rule._replace(weight_decay=0.0, decoupled_decay=decay, lr=float(group["lr"]))
    return rule


def _adagrad_rule(group: Group, step: int, kind: int = ADAGRAD) -> Rule:
    return _rule(kind, group, float(group["lr"]) / (1 + (step - 1) * float(group["lr_decay"])))


def _adam_rule(group: Group, step: int) -> Rule:
    beta1, beta2 = map(float, group["betas"])
    step_size = float(group["lr"]) * math.sqrt(1 - beta2**step) / (1 - beta1**step)
    return _rule(ADAM, group, step_size)


def _partial_row_wise_adam_rule(group: Group, step: int) -> Rule:
    # FBGEMM adds eps after the bias correction, and SparseAdam before it.
    rule = _adam_rule(group, step)
    return rule._replace(kind=PARTIAL_ROW_WISE_ADAM, eps_scale=math.sqrt(1 - rule.beta2**step))


def _options(group: Group, *names: str) -> dict[str, Any]:
    return {name: group[name] for name in ("lr", "weight_decay", "maximize", *names)}


def _sgd_start(param: Tensor, group: Group) -> State:
    return {"momentum_buffer": torch.zeros_like(param)} if group["momentum"] else {}


def _adagrad_start(param: Tensor, group: Group) -> State:
    sums = torch.full_like(param, group["initial_accumulator_value"])
    return {"step": torch.tensor(0.0, device="cpu"), "sum": sums}


def _adam_start(param: Tensor, group: Group) -> State:
    names = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 2 + bool(group["amsgrad"])]
    moments = {name: torch.zeros_like(param) for name in names}
    return {"step": torch.tensor(0.0, device="cpu"), **moments}


def _kept(
    params: list[Tensor],
    states: Sequence[State],
    names: Sequence[str],
    start: Callable[[Tensor], State],
) -> list[list[Tensor]]:
    """Return, for each name, each parameter's state tensor, making those that are missing."""
    for param, state in zip(params, states, strict=True):
        if not all(name in state for name in names):
            state.update(start(param) | state)
    return [[state[name] for state in states] for name in names]


def _sgd_dense(
    params: list[Tensor], grads: list[Tensor], states: Sequence[State], group: Group
) -> None:
    buffers = [state.get("momentum_buffer") for state in states]
    sgd(params, grads, buffers, **_options(group, "momentum", "dampening", "nesterov"))
    for state, buffer in zip(states, buffers, strict=True):
        if buffer is not None:
            state["momentum_buffer"] = buffer


def _adagrad_dense(
    params: list[Tensor], grads: list[Tensor], states: Sequence[State], group: Group
) -> None:
    sums, steps = _kept(params, states, ("sum", "step"), lambda p: _adagrad_start(p, group))
    adagrad(params, grads, sums, steps, **_options(group, "lr_decay", "eps"))


def _adam_dense(
    params: list[Tensor],
    grads: list[Tensor],
    states: Sequence[State],
    group: Group,
    *,
    more_options: Sequence[str] = (),
) -> None:
    names = ("exp_avg", "exp_avg_sq", "step", "max_exp_avg_sq")[: 3 + bool(group["amsgrad"])]
    first, second, steps, *rest = _kept(params, states, names, lambda p: _adam_start(p, group))
    peaks = rest[0] if rest else []
    beta1, beta2 = group["betas"]
    options = _options(group, "eps", "amsgrad", *more_options)
    adam(params, grads, first, second, peaks, steps, beta1=beta1, beta2=beta2, **options)


_ADAGRAD = Method(
    "Adagrad", {"sum": _PER_WEIGHT}, {}, _adagrad_rule, _adagrad_dense, _adagrad_start
)
_ADAM = Method(
    "Adam",
    {"exp_avg": _PER_WEIGHT, "exp_avg_sq": _PER_WEIGHT},
    {"amsgrad": "put the tables in a parameter group with amsgrad=False"},
    _adam_rule,
    _adam_dense,
    _adam_start,
)
METHODS = {
    method.name: method
    for method in (
        Method(
            "SGD",
            {},
            {"momentum": "put the tables in a parameter group with momentum=0, or use Adam"},
            lambda group, step: _rule(SGD, group, float(group["lr"])),
            _sgd_dense,
            _sgd_start,
        ),
        _ADAGRAD,
        replace(
            _ADAGRAD,
            name="RowWiseAdagrad",
            state_dims={"sum": _PER_ROW},
            rule=lambda group, step: _adagrad_rule(group, step, ROW_WISE_ADAGRAD),
        ),
        _ADAM,
        replace(
            _ADAM,
            name="PartialRowWiseAdam",
            state_dims={"exp_avg": _PER_WEIGHT, "exp_avg_sq": _PER_ROW},
            rule=_partial_row_wise_adam_rule,
            step_dense=partial(_adam_dense, more_options=["decoupled_weight_decay"]),
        ),
    )
}
