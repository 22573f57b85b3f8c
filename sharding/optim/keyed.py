"""`KeyedOptimizer`: TorchRec's interface to optimizers, whose state goes by parameter name."""

import copy
from abc import ABCMeta
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from sharding.base.torch_compat import is_in_get_state_dict
from sharding.optim.registry import parameters_of
from sharding.optim.tables import compute_dtype
from sharding.tables.info import table_info
from sharding.tables.piece_tensor import can_fill, fill_from, restore_placement, whole_shape

SAVES_GROUPS = "_save_param_groups"


class KeyedOptimizer(Optimizer, metaclass=ABCMeta):
    """An optimizer that saves its state by parameter name, and loads it in place.

    There must be state to load into, so call `init_state` before `load_state_dict`.

    Attributes:
        params: The parameters by name.
    """

    params: Any
    # Whether `save_param_groups` has been called.
    _has_chosen_form = False

    def __init__(
        self,
        params: Mapping[str, Tensor],
        state: Mapping[Any, Any],
        param_groups: Collection[Mapping[str, Any]],
    ) -> None:
        known = set(map(id, params.values()))
        if strays := [key for key in state if id(key) not in known]:
            raise ValueError(f"All state keys must be params, but these are not: {strays}")
        self._set_up(params=params, state=state, param_groups=param_groups)

    def _set_up(self, **attributes: Any) -> None:
        # This makes the hooks that every optimizer has, and no groups of its own.
        self.__setstate__({"defaults": {SAVES_GROUPS: False}, **attributes})

    def save_param_groups(self, save: bool) -> None:
        """Set whether learning rates and other options are saved and loaded with the state."""
        self.defaults[SAVES_GROUPS], self._has_chosen_form = save, True

    def state_dict(self) -> dict[str, Any]:
        """Return the state by name, sharing its memory, and any groups that are to be saved."""
        self._refuse_get_state_dict()
        return self._by_name()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load what `state_dict` returned. If any of it does not fit, nothing is loaded."""
        names, given = self._names(), state_dict["state"]
        own = {names[param]: state for param, state in self.state.items() if state}
        given = {name: state for name, state in given.items() if state}
        if lacking := [name for name in given if name not in own]:
            raise ValueError(
                f"this optimizer has no state for {lacking[0]!r} to load into; call init_state() "
                f"first, on the same parameters and wrappers that saved it"
            )
        loads = list(_loads(own, given, "state"))
        is_implied = "param_groups" in state_dict and not self._has_chosen_form
        if is_implied or self.defaults.get(SAVES_GROUPS):
            loads += self._group_loads(state_dict.get("param_groups", ()))
        with torch.no_grad():
            for load in loads:
                load()
        self.post_load_state_dict()

    def post_load_state_dict(self) -> None:
        """Called after each load, for a subclass to read its new state."""

    def init_state(self, sparse_grad_parameter_names: Collection[str] | None = None) -> None:
        """Step once with gradients of zero, so that the state exists. No row of a table moves."""
        for name, param in self.params.items():
            info = table_info(param)
            if not param.requires_grad or (info and info.fused):
                continue
            if info:
                rows = torch.empty(1, 0, dtype=torch.int64, device=param.device)
                values = rows.new_empty(0, param.shape[1], dtype=compute_dtype(param))
                param.grad = torch.sparse_coo_tensor(
                    rows, values, param.shape, check_invariants=False
                )
            elif name in (sparse_grad_parameter_names or ()):
                param.grad = torch.zeros_like(param).to_sparse()
            else:
                param.grad = torch.zeros_like(param)
        self.step()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Raise: the parameters are fixed when the optimizer is built."""
        raise NotImplementedError(f"a {type(self).__name__} takes no further parameter group")

    def __getitem__(self, place: int) -> Any:
        """Unpack as `(name, optimizer)`, the one form in which TorchRec combines another's."""
        return ("", self)[place]

    def __getstate__(self) -> dict[str, Any]:
        # A scheduler puts its own `step` on the instance. Like hooks, that is not pickled.
        kept = vars(self).items()
        return {name: each for name, each in kept if name != "step" and not name.endswith("_hooks")}

    def _holds_tables(self) -> bool:
        return any(table_info(param) for param in parameters_of(self))

    def _names(self) -> dict[Tensor, str]:
        return {param: name for name, param in self.params.items()}

    def _by_name(self) -> dict[str, Any]:
        names = self._names()
        saved: dict[str, Any] = {
            "state": {names[param]: _saved(state) for param, state in self.state.items()}
        }
        if self.defaults.get(SAVES_GROUPS):
            saved["param_groups"] = [
                {"params": sorted(names[param] for param in group["params"])}
                | copy.deepcopy({key: value for key, value in group.items() if key != "params"})
                for group in self.param_groups
            ]
        return saved

    def _group_loads(self, saved: Collection[Mapping[str, Any]]) -> Iterator[Callable[[], Any]]:
        names, waiting = self._names(), list(saved)
        if len(waiting) != len(self.param_groups):
            raise ValueError(
                f"the state dict has {len(waiting)} parameter groups, but this optimizer has "
                f"{len(self.param_groups)}; call save_param_groups alike before saving and loading"
            )
        for group in self.param_groups:
            own = sorted(names[param] for param in group["params"])
            found = [n for n, each in enumerate(waiting) if sorted(each["params"]) == own]
            if not found:
                raise ValueError(f"no saved parameter group has just {own}; build the same groups")
            options = {k: v for k, v in waiting.pop(found[0]).items() if k != "params"}
            _refuse_other_keys(group.keys() - {"params"}, options, f"the group of {own[:1]}")
            yield lambda group=group, options=options: group.update(copy.deepcopy(options))  # type: ignore[misc]

    def _refuse_get_state_dict(self) -> None:
        if is_in_get_state_dict():
            raise TypeError(
                f"torch's get_state_dict and set_state_dict cannot take a {type(self).__name__}; "
                f"give them a list of the optimizers within it, or use its own state_dict()"
            )


def _saved(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return a parameter's state, with the state dicts of any objects in it."""

    def entry(value: Any) -> Any:
        if isinstance(value, Mapping):
            return _saved(value)
        return value.state_dict() if hasattr(value, "state_dict") else value

    return {name: entry(value) for name, value in state.items()}


def _loads(own: Any, given: Mapping[str, Any], path: str) -> Iterator[Callable[[], Any]]:
    """Check that `given` fits nested state, and yield the calls that would put it there."""
    _refuse_other_keys(own, given, path)
    for name, value in own.items():
        yield from _entry_loads(own, name, value, restore_placement(given[name]), f"{path}.{name}")


def _entry_loads(
    state: Any, name: str, own: Any, given: Any, path: str
) -> Iterator[Callable[[], Any]]:
    if isinstance(own, Mapping):
        yield from _loads(own, given, path)
    elif hasattr(own, "load_state_dict"):
        yield lambda: own.load_state_dict(given)
    elif isinstance(own, Tensor):
        source = given if isinstance(given, Tensor) else torch.tensor(given)
        if not can_fill(own, source):
            raise ValueError(
                f"{path} was saved with shape {list(whole_shape(source))}, and lacks values of "
                f"this rank's part of {list(whole_shape(own))}; load it on the same rank and plan "
                f"that saved it, or go through sharding.checkpoint"
            )
        yield lambda: fill_from(own, source)
    else:
        yield lambda: state.__setitem__(name, copy.deepcopy(given))


def _refuse_other_keys(own: Collection[Any], given: Collection[Any], path: str) -> None:
    if others := sorted(map(str, set(own) ^ set(given))):
        raise ValueError(
            f"in {path}, only one of the saved state and this optimizer has {others[0]!r}; load it "
            f"into the same kind of optimizer, with the same parameters and wrappers"
        )
