"""A learning-rate schedule in stages, as an optimizer that wraps another."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from sharding.optim.base import unscale_or_skip
from sharding.optim.wrappers import OptimizerWrapper


class WarmupPolicy(Enum):
    """How the learning rate moves within a `WarmupStage`."""

    NONE = "none"
    LINEAR = "linear"
    CONSTANT = "constant"
    POLY = "poly"
    STEP = "step"
    INVSQRT = "inv_sqrt"
    COSINE_ANNEALING_WARM_RESTARTS = "cosine_annealing_warm_restarts"
    INTERPOLATE = "interpolate"


@dataclass
class WarmupStage:
    """The factor on the learning rate until step `max_iters`, counted from the start of training.

    Attributes:
        value: Where LINEAR and INTERPOLATE start, CONSTANT's factor, POLY's power, STEP's factor
            for each `decay_iters` steps, or the least that the cosine reaches.
        lr_scale: A further factor.
        decay_iters: The step at which POLY reaches zero, by default `max_iters`. For STEP it
            defaults to 1.
        sgdr_period: The steps between the cosine's restarts.
        start_interpolating_iters: The step at which INTERPOLATE has `value`. At `max_iters` it has
            `end_value`.
    """

    policy: WarmupPolicy = WarmupPolicy.LINEAR
    max_iters: int = 1
    value: float = 1.0
    lr_scale: float = 1.0
    decay_iters: int = -1
    sgdr_period: int = 1
    start_interpolating_iters: int | None = None
    end_value: float | None = None


class WarmupOptimizer(OptimizerWrapper):
    """Sets every group's learning rate to `lr` times the current stage's factor, or 1 after them.

    Args:
        lr_param: The option that is set.
        param_name: The name under which the count of steps is saved, from the first step on.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        stages: Sequence[WarmupStage],
        lr: float = 0.1,
        lr_param: str = "lr",
        param_name: str = "__warmup",
    ) -> None:
        _check_stages(stages)
        super().__init__(optimizer)
        self._stages, self._lr, self._lr_param = list(stages), lr, lr_param
        self._name, self._param = param_name, nn.Parameter()
        self._state: dict[str, Any] = {}
        self._set_rates()

    @property
    def params(self) -> Any:
        """The wrapped optimizer's parameters, and an empty one that the count belongs to."""
        return {**self._optimizer.params, self._name: self._param}

    @property
    def state(self) -> Any:  # type: ignore[override]
        """The wrapped optimizer's state, and the numbers of the step and the stage."""
        return {**self._optimizer.state, **({self._param: self._state} if self._step() else {})}

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        """Step the wrapped optimizer, and set the rates of the next step."""
        if not unscale_or_skip(self):
            return None
        loss = super().step(closure)
        self._set_step(self._step() + 1)
        return loss

    @property
    def _step_supports_amp_scaling(self) -> bool:
        return self._holds_tables()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load what `state_dict` returned. Before the first step, that has no count."""
        start = {self._name: {"warmup": torch.zeros(2, dtype=torch.int64)}} if self._step() else {}
        super().load_state_dict({**state_dict, "state": {**start, **state_dict["state"]}})

    def post_load_state_dict(self) -> None:
        """Set the rates of the loaded step."""
        super().post_load_state_dict()
        self._set_rates()

    def _step(self) -> int:
        return int(self._state["warmup"][0]) if self._state else 0

    def _set_step(self, step: int) -> None:
        self._state["warmup"] = torch.tensor([step, self._stage_at(step)], device="cpu")
        self._set_rates()

    def _stage_at(self, step: int) -> int:
        return sum(stage.max_iters < step for stage in self._stages)

    def _set_rates(self) -> None:
        step = self._step()
        current = self._stages[self._stage_at(step) :][:1]
        rate = self._lr * (_factor(current[0], step) * current[0].lr_scale if current else 1.0)
        for group in self.param_groups:
            group[self._lr_param] = rate


def _factor(stage: Any, step: int) -> float:
    value, end = stage.value, stage.max_iters
    match WarmupPolicy(stage.policy.value):
        case WarmupPolicy.NONE:
            return 1.0
        case WarmupPolicy.CONSTANT:
            return value
        case WarmupPolicy.LINEAR:
            return value + (1 - value) * step / end
        case WarmupPolicy.INTERPOLATE:
            start = stage.start_interpolating_iters
            return value + (stage.end_value - value) * (step - start) / (end - start)
        case WarmupPolicy.POLY:
            return max(1 - step / (stage.decay_iters if stage.decay_iters > 0 else end), 0) ** value
        case WarmupPolicy.STEP:
            return value ** (step // max(stage.decay_iters, 1))
        case WarmupPolicy.INVSQRT:
            return 1 / math.sqrt(max(step, 1))
        case WarmupPolicy.COSINE_ANNEALING_WARM_RESTARTS:
            angle = math.pi * (step % stage.sgdr_period) / stage.sgdr_period
            return value + (1 - value) * (1 + math.cos(angle)) / 2


def _check_stages(stages: Sequence[WarmupStage]) -> None:
    ends = [stage.max_iters for stage in stages]
    if any(first >= second for first, second in pairwise([0, *ends])):
        raise ValueError(f"max_iters counts from the start, so it must grow from 1; got {ends}")
    for number, stage in enumerate(stages):
        if stage.policy.name != "INTERPOLATE":
            continue
        start = stage.start_interpolating_iters
        if start is None or start >= stage.max_iters or stage.end_value is None:
            raise ValueError(
                f"stage {number} interpolates, so it needs an end_value and a "
                f"start_interpolating_iters below {stage.max_iters}; they are {stage.end_value} "
                f"and {start}"
            )
