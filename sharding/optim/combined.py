"""Combining several optimizers into one, and finding the optimizers within another."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from planner.torchrec import is_torchrec
from sharding.optim.base import unscale_or_skip
from sharding.optim.keyed import SAVES_GROUPS, KeyedOptimizer
from sharding.optim.keyed_view import FusedView, KeyedView, as_keyed
from sharding.optim.named import KeyedOptimizerWrapper, WithFallback
from sharding.optim.wrappers import OptimizerWrapper, call_if_present


class CombinedOptimizer(KeyedOptimizer):
    """Steps, schedules and saves several optimizers, each given alone or as `(name, optimizer)`.

    A name goes before the names of that optimizer's parameters. It saves by position until
    `save_param_groups` is called, because stored checkpoints have those keys.
    """

    def __init__(self, optims: Sequence[Optimizer | tuple[str, Optimizer]]) -> None:
        self.optimizers = [each if isinstance(each, tuple) else ("", each) for each in optims]
        for _, each in self.optimizers:
            if not isinstance(each, Optimizer):
                raise TypeError(f"CombinedOptimizer takes optimizers, got {type(each).__name__}")
        self._set_up()
        self.defaults[SAVES_GROUPS] = any(
            each.defaults.get(SAVES_GROUPS) for _, each in self._keyed()
        )

    @staticmethod
    def prepend_opt_key(name: str, opt_key: str) -> str:
        """Return a parameter's name after its optimizer's, either of which may be empty."""
        return ".".join(filter(None, (opt_key, name)))

    @property
    def params(self) -> dict[str, Tensor]:
        """The parameters of all the optimizers, by name."""
        if "params" in vars(self):
            return vars(self)["params"]
        named: dict[str, Tensor] = {}
        for prefix, each in self._keyed():
            for own, param in each.params.items():
                if named.setdefault(name := self.prepend_opt_key(own, prefix), param) is not param:
                    raise ValueError(
                        f"two of the optimizers have a parameter named {name!r}; give each as "
                        f"(name, optimizer)"
                    )
        return named

    @params.setter
    def params(self, params: Any) -> None:
        vars(self)["params"] = params

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Whether `GradScaler` leaves unscaling to `step`, which can ask every rank."""
        return self._holds_tables()

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        """The groups of all the optimizers. Changing one changes its optimizer's."""
        return [group for _, each in self.optimizers for group in each.param_groups]

    @property
    def state(self) -> dict[Tensor, Any]:  # type: ignore[override]
        """The state of all the optimizers, by parameter."""
        # A fused table may also be in a dense optimizer, whose state for it is never used.
        members = sorted(self._keyed(), key=lambda each: isinstance(each[1], FusedView))
        return {param: own for _, each in members for param, own in each.state.items()}

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        """Run the closure once, and step each optimizer."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        if unscale_or_skip(self):
            for _, each in self.optimizers:
                each.step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear every optimizer's gradients."""
        for _, each in self.optimizers:
            each.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Raise: a group belongs to one of the optimizers."""
        raise TypeError("add the group to one of the optimizers that this one combines")

    def scratch_buffers(self) -> tuple[Tensor, ...]:
        """Return any temporary tensors that a wrapped optimizer reports. Ours have none."""
        found: Any = (getattr(each, "scratch_buffers", tuple)() for _, each in self.optimizers)
        return tuple(tensor for own in found for tensor in own)

    def save_param_groups(self, save: bool) -> None:
        """Save by name from now on, with or without the groups."""
        super().save_param_groups(save)
        for _, each in self._keyed():
            each.save_param_groups(save)

    def state_dict(self) -> dict[str, Any]:
        """Return the state by name, or each optimizer's state dict under its position.

        In both forms, `["state"]` is the state by name.
        """
        if not _saves_by_position(self):
            return super().state_dict()
        self._refuse_get_state_dict()
        saved = {str(place): each.state_dict() for place, (_, each) in enumerate(self.optimizers)}
        return WithFallback(saved, lambda: self._by_name())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load what `state_dict` returned."""
        if "state" in state_dict:
            return super().load_state_dict(state_dict)
        if set(state_dict) != (places := set(map(str, range(len(self.optimizers))))):
            raise ValueError(
                f"the state dict has {list(state_dict)}, but this one saves {sorted(places)}; "
                f"combine the same optimizers that saved it"
            )
        for place, (_, each) in enumerate(self.optimizers):
            each.load_state_dict(state_dict[str(place)])

    def post_load_state_dict(self) -> None:
        """Tell each optimizer that its state has been loaded."""
        call_if_present(self._members(), "post_load_state_dict")

    def set_optimizer_step(self, step: int) -> None:
        """Set the step count of those optimizers that have such a method."""
        call_if_present(self._members(), "set_optimizer_step", step)

    def update_hyper_parameters(self, params_dict: Mapping[str, Any]) -> None:
        """Pass options to those optimizers that have such a method."""
        call_if_present(self._members(), "update_hyper_parameters", params_dict)

    def _members(self) -> list[Optimizer]:
        return [each for _, each in self.optimizers]

    def _keyed(self) -> list[tuple[str, Any]]:
        return [(name, as_keyed(each)) for name, each in self.optimizers]


def _saves_by_position(optimizer: Any) -> bool:
    """Whether an optimizer is put together only of parts that stored checkpoints can have."""
    if isinstance(optimizer, CombinedOptimizer):
        return not optimizer._has_chosen_form and all(map(_saves_by_position, optimizer._members()))
    if isinstance(optimizer, KeyedOptimizerWrapper):
        return not optimizer.saves_by_name
    return not isinstance(optimizer, KeyedOptimizer)


def in_backward_optimizer_filter(
    named_parameters: Iterable[tuple[str, Tensor]], include: bool = False
) -> Iterator[tuple[str, Tensor]]:
    """Yield the parameters that have no optimizer in backward, or with `include` those that do."""
    return (each for each in named_parameters if hasattr(each[1], "_optimizer_classes") == include)


def walk_optimizers(given: Any) -> Iterator[Any]:
    """Yield the optimizers of a list, and all that they combine or wrap, outermost first."""
    if not isinstance(given, list | tuple | None):
        yield given
    for part in _parts(given) or ():
        yield from walk_optimizers(part)


def plain_optimizers(given: Any) -> list[Any]:
    """Return the innermost optimizers of a list, or of a keyed optimizer of either library."""
    return [each for each in walk_optimizers(given) if _parts(each) is None]


def _parts(given: Any) -> Sequence[Any] | None:
    if isinstance(given, list | tuple):
        return given
    if isinstance(given, CombinedOptimizer) or is_torchrec(given, "CombinedOptimizer"):
        # TorchRec keeps an optimizer of ours as it was given, because that unpacks as a pair.
        return [each[1] for each in given.optimizers]
    is_theirs = is_torchrec(given, "KeyedOptimizerWrapper", "OptimizerWrapper")
    return (
        [given._optimizer] if is_theirs or isinstance(given, KeyedView | OptimizerWrapper) else None
    )
