"""Any optimizer as a `KeyedOptimizer`."""

import weakref
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from itertools import chain, repeat
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from planner.torchrec import is_torchrec
from sharding.base.torch_compat import locals_of_caller
from sharding.optim.keyed import SAVES_GROUPS, KeyedOptimizer
from sharding.optim.registry import parameters_of
from sharding.optim.state_dicts import whole_state
from sharding.tables.info import table_info

TORCHREC_KEYED = "torchrec.optim.keyed"
_TORCHREC_CLIPPING = "torchrec.optim.clipping"


class KeyedView(KeyedOptimizer):
    """Shows an optimizer's parameters by name, and tables' state with its place in each table.

    TorchRec's wrappers may add a parameter and a state of their own, as `WarmupOptimizer` does.

    Args:
        names: One for each of the optimizer's parameters, in order. A parameter without one keeps
            its model's, or gets its position.
        is_owned: Whether the optimizer keeps this view, which then must not keep it alive.
    """

    def __init__(
        self, optimizer: Optimizer, names: Sequence[str | None] = (), *, is_owned: bool = False
    ) -> None:
        self._owner: Any = weakref.ref(optimizer) if is_owned else optimizer
        self.names, self.defaults = list(names), {SAVES_GROUPS: False}
        self._params, self._added_state = dict[str, Tensor](), dict[Tensor, Any]()
        self._own_names: list[str] = []

    @property
    def _optimizer(self) -> Any:
        return self._owner() if isinstance(self._owner, weakref.ref) else self._owner

    @property
    def params(self) -> dict[str, Tensor]:
        """The parameters by name, and what wrappers have added."""
        own: dict[str, Tensor] = {}
        for position, (param, given) in enumerate(
            zip(parameters_of(self._optimizer), chain(self.names, repeat(None)), strict=False)
        ):
            name = given or getattr(param, "_unsharded_name", None)
            own[str(position) if name is None or name in own else name] = param
        # Wrappers keep this dict, and add to it.
        added = self.added_params()
        self._params.clear()
        self._params |= own | added
        self._own_names = list(own)
        return self._params

    def added_params(self) -> dict[str, Tensor]:
        """Return the parameters that wrappers have added."""
        return {name: each for name, each in self._params.items() if name not in self._own_names}

    @property
    def state(self) -> Any:  # type: ignore[override]
        """Each parameter's state."""
        return _State(self._optimizer, self._added_state)

    @property
    def param_groups(self) -> Any:  # type: ignore[override]
        """The optimizer's own groups."""
        return self._optimizer.param_groups

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        """Step the optimizer."""
        return self._optimizer.step() if closure is None else self._optimizer.step(closure)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the optimizer's gradients."""
        self._optimizer.zero_grad(*() if set_to_none else (False,))

    def __getattr__(self, name: str) -> Any:
        # Such as the hooks. `GradScaler` asks for the last, and would leave its scale on the view.
        if name.startswith("__") or name in ("_owner", "_step_supports_amp_scaling"):
            raise AttributeError(name)
        return getattr(self._optimizer, name)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_owner": self._optimizer}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class FusedView(KeyedView):
    """The view that a fused optimizer keeps of itself."""

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer, is_owned=True)

    @property
    def params(self) -> dict[str, Tensor]:
        """The tables by name, and what wrappers have added."""
        self.refuse_clipping()
        return super().params

    def refuse_clipping(self) -> None:
        """Raise if TorchRec's `GradientClippingOptimizer` is calling, and would skip the tables."""
        caller = locals_of_caller(_TORCHREC_CLIPPING)
        kind = caller.get("clipping") or getattr(caller.get("self"), "_clipping", None)
        trained = (each for each in parameters_of(self._optimizer) if each.requires_grad)
        if kind and kind.name != "NONE" and (table := next(trained, None)) is not None:
            raise ValueError(
                f"table {table._unsharded_name!r} is updated in backward, before "
                f"GradientClippingOptimizer could clip it; wrap only the dense optimizer, and clip "
                f"the tables with gradient_clipping and max_gradient in their fused options"
            )


def as_keyed(optimizer: Any) -> Any:
    """Return a keyed optimizer of either library as it is, and any other through a view.

    The view may not keep the optimizer alive.
    """
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"expected an optimizer, got {type(optimizer).__name__}")
    if (
        isinstance(own := getattr(optimizer, "keyed", None), KeyedView)
        and own._optimizer is optimizer
    ):
        return own
    is_keyed = isinstance(optimizer, KeyedOptimizer) or is_torchrec(optimizer, "KeyedOptimizer")
    return optimizer if is_keyed else KeyedView(optimizer)


class _State(MutableMapping[Tensor, Any]):
    """An optimizer's state, as it is now. Wrappers keep this object, so it never holds a copy."""

    def __init__(self, optimizer: Optimizer, added: dict[Tensor, Any]) -> None:
        self._optimizer, self._added = optimizer, added

    def __getitem__(self, param: Tensor) -> Any:
        if param in self._added:
            return self._added[param]
        state, info = self._optimizer.state[param], table_info(param)
        return _TableState(param, state) if info and info.placement else state

    def __setitem__(self, param: Tensor, state: Any) -> None:
        is_held = any(each is param for each in parameters_of(self._optimizer))
        (self._optimizer.state if is_held else self._added)[param] = state

    def __delitem__(self, param: Tensor) -> None:
        del (self._added if param in self._added else self._optimizer.state)[param]

    def __contains__(self, param: object) -> bool:
        return param in self._added or param in self._optimizer.state

    def get(self, param: Tensor, default: Any = None) -> Any:
        return self[param] if param in self else default  # noqa: SIM401

    def __iter__(self) -> Iterator[Tensor]:
        return iter([*self._optimizer.state, *self._added])

    def __len__(self) -> int:
        return len(self._optimizer.state) + len(self._added)


class _TableState(MutableMapping[str, Any]):
    """A sharded table's state, whose tensors know their place in the table."""

    def __init__(self, weight: Tensor, state: dict[str, Any]) -> None:
        self._weight, self._state = weight, state

    def __getitem__(self, name: str) -> Any:
        return whole_state(self._weight, self._state[name])

    def __setitem__(self, name: str, value: Any) -> None:
        self._state[name] = value

    def copy(self) -> dict[str, Any]:
        return dict(self)

    def __delitem__(self, name: str) -> None:
        del self._state[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._state)

    def __len__(self) -> int:
        return len(self._state)
