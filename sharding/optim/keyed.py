"""The fused optimizer as TorchRec's `CombinedOptimizer` needs to see it."""

import weakref
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from sharding.optim.state_dicts import whole_state


class KeyedView:
    """Has the attributes of TorchRec's `KeyedOptimizer`, with state that knows its place."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._owner, self._shown = weakref.ref(optimizer), dict[Tensor, dict[str, Any]]()
        self.defaults = {"_save_param_groups": False}

    @property
    def _optimizer(self) -> Any:
        return self._owner()

    def __getattr__(self, name: str) -> Any:
        if name not in ("step", "zero_grad", "param_groups"):
            raise AttributeError(name)
        return getattr(self._optimizer, name)

    @property
    def params(self) -> dict[str, Tensor]:
        """The tables by name."""
        groups = self._optimizer.param_groups
        return {param._unsharded_name: param for group in groups for param in group["params"]}

    @property
    def state(self) -> dict[Tensor, dict[str, Any]]:
        """Each table's state. TorchRec loads by changing it in place."""
        for param, own in self._optimizer.state.items():
            shown = self._shown.setdefault(param, {})
            shown.update({name: whole_state(param, value) for name, value in own.items()})
        return self._shown

    def post_load_state_dict(self) -> None:
        """Take the step counts, which unlike the tensors are not shared."""
        for param, shown in self._shown.items():
            self._optimizer.state[param]["step"] = int(shown["step"])

    def save_param_groups(self, save: bool) -> None:
        """Note whether TorchRec is to save the learning rates."""
        self.defaults["_save_param_groups"] = save
