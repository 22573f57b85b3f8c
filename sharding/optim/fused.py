"""The optimizer of the tables that are updated during backward."""

import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from sharding.base.torch_compat import is_called_by
from sharding.optim.base import TableOptimizer, unscale_or_skip
from sharding.optim.fused_options import fused_options
from sharding.optim.keyed_view import TORCHREC_KEYED, FusedView
from sharding.optim.methods import METHODS, Group, Method
from sharding.optim.registry import IdleWatch
from sharding.tables.info import TableInfo, is_shared
from sharding.tables.store import store_of


class _KeyedForTorchRec:
    """An attribute that torch and TorchRec read differently. TorchRec's wrappers get `keyed`'s."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, optimizer: Any, owner: type) -> Any:
        if optimizer is None:
            return getattr(TableOptimizer, self._name, self)
        if is_called_by(TORCHREC_KEYED):
            return getattr(optimizer.keyed, self._name)
        own = vars(optimizer)
        if self._name in own:
            return own[self._name]
        return getattr(super(FusedOptimizer, optimizer), self._name)

    def __set__(self, optimizer: Any, value: Any) -> None:
        vars(optimizer)[self._name] = value


class FusedOptimizer(TableOptimizer):
    """The learning rates and state of a model's fused tables, the same on every rank.

    It has a parameter group for each call of `apply_optimizer_in_backward`. Backward does the
    updates, so `step()` only marks a step for learning-rate schedulers.

    Attributes:
        keyed: This optimizer as TorchRec's wrappers of optimizers see it.
        dense_tables: Tables of the model, not fused, whose gradients are made dense after backward.
        has_deferred: Whether `deferring` has ever been entered.
    """

    state: Any = _KeyedForTorchRec()
    defaults: Any = _KeyedForTorchRec()
    state_dict: Any = _KeyedForTorchRec()
    load_state_dict: Any = _KeyedForTorchRec()

    def __init__(self, tables: Sequence[tuple[Tensor, TableInfo]] = ()) -> None:
        super().__init__([{"params": []}], {"lr": 0.0, "optimizer": "SGD"})
        self.is_deferring = self.has_deferred = self._is_due = False
        self.idle_watch: IdleWatch | None = None
        self.dense_tables: list[Tensor] = []
        self._group_numbers: dict[Tensor, int] = {}
        self.keyed = FusedView(self)
        self.add_tables(tables)

    def add_tables(self, tables: Sequence[tuple[Tensor, TableInfo]]) -> None:
        """Take on those of `tables` that are fused."""
        groups: list[tuple[object, dict[str, Any]]] = []
        for weight, info in dict(tables).items():
            if info.fused is None:
                continue
            if not any(fused is info.fused for fused, _ in groups):
                groups.append((info.fused, dict(fused_options(*info.fused, info), params=[])))
            next(group for fused, group in groups if fused is info.fused)["params"].append(weight)
        if groups and not self.param_groups[0]["params"]:
            self.param_groups.clear()
        for _, group in groups:
            self.add_param_group(group)
            self._group_numbers |= dict.fromkeys(group["params"], len(self.param_groups) - 1)
        # Schedulers look here for the options that they may drive.
        self.defaults |= {
            name: value
            for name, value in self.param_groups[0].items()
            if name != "params" and all(name in group for group in self.param_groups)
        }

    def drop_tables(self, weights: Sequence[Tensor]) -> None:
        """Let go of tables that have left the model, and of their state."""
        for weight in weights:
            if weight in self._group_numbers:
                group = self.param_groups[self._group_numbers.pop(weight)]
                group["params"] = [param for param in group["params"] if param is not weight]
                self.state.pop(weight, None)
        self.idle_watch = None

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        """Do nothing but run the closure: backward has already updated the tables."""
        unscale_or_skip(self)
        self.keyed.refuse_clipping()
        for weight in self._group_numbers if TORCHREC_KEYED in sys.modules else ():
            # TorchRec's `init_state` leaves a gradient of zeros, which would touch every row.
            if weight.grad is not None and not weight.grad.is_sparse and not weight.grad.any():
                weight.grad = None
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._is_due = not self.is_deferring and self.holds_gradients()
        if self._is_due:
            warnings.warn(
                "fused tables still hold gradients from no_sync(), which step() does not apply. "
                "The next pass through the wrapper, or this optimizer's zero_grad(), applies them "
                "at the learning rate of that time, and the model's zero_grad() drops them. End "
                "each accumulation with a pass through the wrapper, outside no_sync()",
                stacklevel=1,
            )
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop what `no_sync()` has accumulated or, just after `step()`, apply it. Collective.

        The pass that was meant to apply it may not have gone through the model.
        """
        if self._is_due:
            with torch.no_grad():
                self.end_backward(defers=False)
        super().zero_grad(set_to_none)

    def set_optimizer_step(self, step: int) -> None:
        """Set the number of steps that every table has taken, which Adam and `lr_decay` read."""
        for state in self.state.values():
            if isinstance(state["step"], Tensor):
                state["step"].fill_(step)
            else:
                state["step"] = int(step)

    def update_hyper_parameters(self, params_dict: Mapping[str, Any]) -> None:
        """Set "lr", "eps", "weight_decay", "beta1" or "beta2" in the groups that have them."""
        known = ("lr", "eps", "weight_decay", "beta1", "beta2")
        if unknown := [name for name in params_dict if name not in known]:
            raise ValueError(f"fused tables cannot update {unknown[0]!r}; the choices are {known}")
        for group in self.param_groups:
            group |= {name: value for name, value in params_dict.items() if name in group}
            if "betas" in group:
                group["betas"] = tuple(map(params_dict.get, ("beta1", "beta2"), group["betas"]))

    def __getattr__(self, name: str) -> Any:
        if name not in ("params", "init_state", "post_load_state_dict", "save_param_groups"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.keyed, name)

    def __getitem__(self, place: int) -> Any:
        return self.keyed[place]

    @contextmanager
    def deferring(self) -> Iterator[None]:
        """Keep gradients in `.grad`, for the next backward pass outside the block to apply."""
        before, self.is_deferring, self.has_deferred = self.is_deferring, True, True
        try:
            yield
        finally:
            self.is_deferring = before

    def group_number(self, weight: Tensor) -> int:
        """Return the position of a fused table's parameter group."""
        return self._group_numbers[weight]

    def update_kind(self, weight: Tensor) -> int:
        """Return the kernels' number for a fused table's optimizer."""
        group = self.param_groups[self._group_numbers[weight]]
        return self._method(group).rule(group, 1).kind

    def can_update_at_once(self, weight: Tensor, info: TableInfo) -> bool:
        """Whether a table with no `.grad` can be updated as its rows' gradients are summed."""
        if info.fused is None or is_shared(weight) or not store_of(weight).fuses_update:
            return False
        if info.placement and info.placement.splits_columns:
            return not self._method(self.param_groups[self._group_numbers[weight]]).is_row_wise
        return True

    def end_backward(self, *, defers: bool) -> None:
        """Apply and clear any gradients that fused tables hold. Collective."""
        if self.idle_watch and not self.idle_watch.keeps_watching():
            self.idle_watch = None
        self._is_due = False
        for weight in self.dense_tables:
            if weight.grad is not None:
                weight.grad = weight.grad.to_dense()
        if not defers and (waiting := [w for w in self._group_numbers if w.grad is not None]):
            self._step_tables()
            for weight in waiting:
                weight.grad = None

    def holds_gradients(self) -> bool:
        """Whether a table has a gradient that is still to be applied."""
        return self.has_deferred and any(weight.grad is not None for weight in self._group_numbers)

    def _method(self, group: Group) -> Method:
        return METHODS[group["optimizer"]]

    def _trains(self, info: TableInfo) -> bool:
        return True
