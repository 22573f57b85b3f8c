"""`KeyedOptimizerWrapper`: an ordinary optimizer that also has `KeyedOptimizer`'s methods."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping
from functools import cache
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from planner.torchrec import is_torchrec
from sharding.base.torch_compat import is_in_get_state_dict, register_mapping
from sharding.optim.keyed import SAVES_GROUPS, KeyedOptimizer
from sharding.optim.keyed_view import KeyedView
from sharding.optim.registry import parameters_of


@KeyedOptimizer.register
class KeyedOptimizerWrapper(Optimizer):
    """The optimizer that a factory makes of named parameters, as a `KeyedOptimizer`.

    It is that very optimizer, of a subclass of its class. It saves in its own form until
    `save_param_groups` is called, because stored checkpoints have those keys.

    Args:
        pass_params_dict: Give the factory the mapping, rather than a list of its parameters.

    Attributes:
        keyed: This optimizer as wrappers of optimizers see it.
    """

    keyed: KeyedView
    _plain_class: type

    def __new__(
        cls,
        params: Mapping[str, Tensor],
        optim_factory: Callable[[Any], Optimizer],
        pass_params_dict: bool = False,
    ) -> Any:
        optimizer: Any = optim_factory(params if pass_params_dict else list(params.values()))
        if isinstance(optimizer, KeyedOptimizer) or is_torchrec(optimizer, "KeyedOptimizer"):
            return optimizer
        names = {param: name for name, param in params.items()}
        held = [names.get(param) for param in parameters_of(optimizer)]
        optimizer.__class__ = _keyed_class(cls, type(optimizer))  # type: ignore[arg-type]
        optimizer._add_view(KeyedView(optimizer, held, is_owned=True))
        return optimizer

    def __init__(
        self,
        params: Mapping[str, Tensor],
        optim_factory: Callable[[Any], Optimizer],
        pass_params_dict: bool = False,
    ) -> None:
        """Do nothing: the factory has built the optimizer."""

    def _add_view(self, view: KeyedView) -> None:
        # TorchRec's wrappers look in the defaults for whether the groups are saved.
        self.keyed, self.defaults = view, WithFallback(self.defaults, lambda: view.defaults)

    @property
    def params(self) -> Any:
        """The parameters by name, unless the optimizer's own class has such an attribute."""
        return vars(self).get("params", self.keyed.params)

    @params.setter
    def params(self, params: Any) -> None:
        vars(self)["params"] = params

    def init_state(self, sparse_grad_parameter_names: Collection[str] | None = None) -> None:
        """Step once with gradients of zero, so that the state exists. No row of a table moves."""
        self.keyed.init_state(sparse_grad_parameter_names)

    def scratch_buffers(self) -> tuple[Tensor, ...]:
        """Return any temporary tensors that a wrapped optimizer reports. Ours have none."""
        return getattr(super(), "scratch_buffers", tuple)()

    def save_param_groups(self, save: bool) -> None:
        """Save by name from now on, with or without the groups."""
        self.keyed.save_param_groups(save)

    def post_load_state_dict(self) -> None:
        """Called after each load by name, for a subclass to read its new state."""

    def set_optimizer_step(self, step: int) -> None:
        """Set the optimizer's step count, if its class has such a method."""
        getattr(super(), "set_optimizer_step", lambda _: None)(step)

    def update_hyper_parameters(self, params_dict: Mapping[str, Any]) -> None:
        """Pass options to the optimizer, if its class has such a method."""
        getattr(super(), "update_hyper_parameters", lambda _: None)(params_dict)

    @property
    def saves_by_name(self) -> bool:
        """Whether `state_dict` has TorchRec's form. It must, once their warmup adds its count."""
        return self.keyed._has_chosen_form or bool(self.keyed.added_params())

    def state_dict(self) -> dict[str, Any]:
        """Return the state by name, or the optimizer's own state dict.

        In both forms, `["state"][name]` is a parameter's state.
        """
        if self.saves_by_name:
            return self.keyed.state_dict()
        saved = super().state_dict()
        if type(saved.get("state")) is dict and not is_in_get_state_dict():
            saved["state"] = WithFallback(saved["state"], lambda: self.keyed.state_dict()["state"])
        return saved

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load either form."""
        groups, names = state_dict.get("param_groups"), self.keyed.params
        keys = [key for group in groups or () for key in group["params"]]
        has_names = all(isinstance(key, str) and key in names for key in keys)
        if "state" not in state_dict or not has_names or is_in_get_state_dict():
            super().load_state_dict(state_dict)  # type: ignore[arg-type]
        elif groups is None or self.saves_by_name:
            self.keyed.load_state_dict(state_dict)
            self.post_load_state_dict()
        else:
            # torch pairs a group's parameters by position, and this form has them sorted.
            order = {name: position for position, name in enumerate(names)}
            groups = [g | {"params": sorted(g["params"], key=order.__getitem__)} for g in groups]
            super().load_state_dict({**state_dict, "param_groups": groups})

    def __getitem__(self, place: int) -> Any:
        """Unpack as `(name, optimizer)`, the one form in which TorchRec combines another's."""
        return ("", self)[place]

    def __reduce_ex__(self, protocol: Any) -> Any:
        view, state = self.keyed, self.__getstate__() | {"defaults": dict(self.defaults)}
        form = view.defaults[SAVES_GROUPS] if view._has_chosen_form else None
        classes = type(self).__bases__[0], self._plain_class
        return _new_wrapper, (*classes, view.names, form), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._add_view(self.keyed)


@cache
def _keyed_class(wrapper: type, plain: type) -> type:
    """Return a subclass of both, which has the plain one's name, and builds one when called."""
    attributes = {"__module__": plain.__module__, "_plain_class": plain}
    attributes["__new__"] = lambda _, *args, **kwargs: plain(*args, **kwargs)
    return type(plain.__name__, (wrapper, plain), attributes)


def _new_wrapper(wrapper: type, plain: type, names: list[str | None], form: bool | None) -> Any:
    """Return an empty wrapper. Pickled optimizers refer to this function by its module and name."""
    optimizer: Any = object.__new__(_keyed_class(wrapper, plain))
    optimizer.keyed = KeyedView(optimizer, names, is_owned=True)
    if form is not None:
        optimizer.save_param_groups(form)
    return optimizer


class WithFallback(dict[Any, Any]):
    """A dict that also answers to the keys of another, which it neither lists nor copies."""

    def __init__(self, entries: Any = (), fallback: Callable[[], Mapping[str, Any]] = dict) -> None:
        super().__init__(entries)
        self._fallback = fallback

    def __missing__(self, key: Any) -> Any:
        return self._fallback()[key]

    def __deepcopy__(self, memo: Any) -> dict[Any, Any]:
        return copy.deepcopy(dict(self), memo)

    def __reduce__(self) -> Any:
        return OrderedDict, (), None, None, iter(self.items())


register_mapping(WithFallback)
