"""Optimizers that wrap another: the base class, and clipping before each step."""

from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from planner.spec.options import IGNORED, torchrec_options
from sharding.optim import clipping as clip
from sharding.optim.base import unscale_or_skip
from sharding.optim.keyed import KeyedOptimizer
from sharding.optim.keyed_view import as_keyed
from sharding.optim.registry import parameters_of


class OptimizerWrapper(KeyedOptimizer):
    """A `KeyedOptimizer` that passes every call to another optimizer, keyed or not."""

    _optimizer: Any

    def __init__(self, optimizer: Optimizer) -> None:
        self._wrapped = optimizer
        self._set_up(_optimizer=as_keyed(optimizer))
        self.defaults = {**optimizer.defaults, **self._optimizer.defaults}

    @property
    def params(self) -> Any:
        """The wrapped optimizer's parameters, by name."""
        return self._optimizer.params

    @property
    def state(self) -> Any:  # type: ignore[override]
        """The wrapped optimizer's state."""
        return self._optimizer.state

    @property
    def param_groups(self) -> Any:  # type: ignore[override]
        """The wrapped optimizer's groups."""
        return self._optimizer.param_groups

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        """Step the wrapped optimizer."""
        return self._optimizer.step(closure)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the wrapped optimizer's gradients."""
        self._optimizer.zero_grad(set_to_none)

    def scratch_buffers(self) -> tuple[Tensor, ...]:
        """Return any temporary tensors that a wrapped optimizer reports. Ours have none."""
        return getattr(self._optimizer, "scratch_buffers", tuple)()

    def save_param_groups(self, save: bool) -> None:
        """Set whether the groups are saved, here and in the wrapped optimizer."""
        super().save_param_groups(save)
        self._optimizer.save_param_groups(save)

    def post_load_state_dict(self) -> None:
        """Tell the wrapped optimizer that its state has been loaded."""
        self._optimizer.post_load_state_dict()

    def set_optimizer_step(self, step: int) -> None:
        """Set the wrapped optimizer's step count, if it has such a method."""
        call_if_present([self._optimizer], "set_optimizer_step", step)

    def update_hyper_parameters(self, params_dict: Mapping[str, Any]) -> None:
        """Pass options to the wrapped optimizer, if it has such a method."""
        call_if_present([self._optimizer], "update_hyper_parameters", params_dict)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._wrapped!r})"


def call_if_present(optimizers: Iterable[Any], method: str, *args: Any) -> None:
    """Call a method of those optimizers that have it."""
    for optimizer in optimizers:
        if hasattr(optimizer, method):
            getattr(optimizer, method)(*args)


class GradientClipping(Enum):
    """What `GradientClippingOptimizer` limits: the gradients' norm, each value, or nothing."""

    NORM = "norm"
    VALUE = "value"
    NONE = "none"


@torchrec_options(
    "enable_global_grad_clip param_to_pgs track_grad_norm",
    # The norm is always the whole model's, and each parameter knows where its shards are.
    enable_global_grad_clip=IGNORED,
    param_to_pgs="the norm covers tables' shards and DTensors by itself; leave it out",
)
class GradientClippingOptimizer(OptimizerWrapper):
    """Clips the gradients before each step, by the unsharded model's norm or by value. Collective.

    Tables that are updated in backward are refused: they would step before they were clipped.

    Args:
        track_grad_norm: Keep `last_total_grad_norm` even when not clipping by norm.

    Attributes:
        last_total_grad_norm: The norm at the last step, before clipping.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        clipping: GradientClipping = GradientClipping.NONE,
        max_gradient: float = 0.1,
        norm_type: float | str = 2.0,
        *,
        track_grad_norm: bool = False,
    ) -> None:
        super().__init__(optimizer)
        self._clipping = GradientClipping(getattr(clipping, "value", clipping))
        self._max_gradient, self._norm_type = max_gradient, float(norm_type)
        self._tracks_norm = track_grad_norm
        self.last_total_grad_norm: Tensor | None = None
        if self._clipping is not GradientClipping.NONE or track_grad_norm:
            clip.clippable(parameters_of(self))

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        """Run the closure, clip, and step the wrapped optimizer."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        if not unscale_or_skip(self):
            return loss
        if self._clipping is GradientClipping.NORM:
            self.last_total_grad_norm = self.clip_grad_norm_()
        elif self._tracks_norm:
            self.last_total_grad_norm = self.compute_total_grad_norm()[0]
        if self._clipping is GradientClipping.VALUE:
            clip.clip_grad_value_(parameters_of(self), self._max_gradient)
        super().step()
        return loss

    @property
    def _step_supports_amp_scaling(self) -> bool:
        return self._holds_tables()

    def clip_grad_norm_(self) -> Tensor:
        """Clip by norm now, and return the norm that the gradients had."""
        return clip.clip_grad_norm_(parameters_of(self), self._max_gradient, self._norm_type)

    def compute_total_grad_norm(self) -> tuple[Tensor, list[Tensor]]:
        """Return the gradients' norm, and this rank's gradients."""
        params = parameters_of(self)
        norm = clip.total_norm(params, self._norm_type)
        return norm, [param.grad for param in params if param.grad is not None]
