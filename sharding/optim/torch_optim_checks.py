"""Hooks on other libraries' optimizers: refusing steps that would go wrong, and noting the rest."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor

from sharding.base.torch_compat import (
    after_every_optimizer_step,
    before_every_optimizer_step,
    gradient_rows,
    step_hooks,
)
from sharding.optim.admission import starting_state
from sharding.optim.base import TableOptimizer
from sharding.optim.dense_gradients import densify
from sharding.optim.registry import is_wrapper, optimizers_of, parameters_of, register_optimizer
from sharding.tables.changes import changes_of
from sharding.tables.dynamic.store import DynamicStore
from sharding.tables.info import table_info
from sharding.tables.store import store_of


def install_step_checks() -> None:
    """Check every optimizer's step from now on.

    Call it once a table can have a `.grad`, or a dense parameter has been replaced.
    """
    before_every_optimizer_step(_check_step)


def mark_replaced(old: Tensor, new: Tensor) -> None:
    """Record that a dense parameter has been replaced in its model."""
    old._replacement = new  # type: ignore[attr-defined]


def replacement_of(param: Tensor) -> Tensor:
    """Return what now stands in a dense parameter's place, which may be the parameter itself."""
    later = getattr(param, "_replacement", None)
    return param if later is None else replacement_of(later)


def _check_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if not isinstance(optimizer, TableOptimizer):
        _reset_new_rows(optimizer)
        register_optimizer(optimizer)
    kind = type(optimizer)
    for param in parameters_of(optimizer):
        if hasattr(param, "_replacement"):
            raise RuntimeError(
                f"this {kind.__name__} holds a parameter of shape {list(param.shape)} as it was "
                f"before it was split, so the model's would never train; build the optimizer "
                f"afterwards, or pass it through shard_optimizer"
            )
    if not kind.__module__.startswith("torch.optim."):
        return
    for group in optimizer.param_groups:
        for param in group["params"]:
            info = table_info(param)
            if not info or param.grad is None or (not info.placement and store_of(param).is_direct):
                continue
            if densify(optimizer, group, param):
                continue
            if kind.__name__ in ("Adam", "AdamW", "RMSprop") and param.grad.is_sparse:
                raise RuntimeError(
                    f"torch.optim.{kind.__name__} does not support sparse gradients, such as those "
                    f"of table {info.config.name!r}; give the tables to an optimizer from "
                    f"sharding.optim, or to apply_optimizer_in_backward before wrapping"
                )
            if param.itemsize == 2:
                problem = "it would keep its state in 16 bits, and round small steps away"
            elif group.get("momentum"):
                problem = "momentum would move rows that were not looked up"
            elif group.get("weight_decay"):
                problem = "its weight_decay does not take sparse gradients"
            else:
                continue
            raise ValueError(
                f"torch.optim.{kind.__name__} cannot train table {info.config.name!r}: {problem}; "
                f"give the tables to an optimizer from sharding.optim"
            )


def watch_steps_of_dynamic_tables() -> None:
    """Let any optimizer's step end a dynamic table's. Call it once such a table is not fused."""
    install_step_checks()
    after_every_optimizer_step(_end_steps)


def _dynamic_tables(optimizer: torch.optim.Optimizer) -> Iterator[tuple[Tensor, DynamicStore]]:
    """Yield those that another library's optimizer updates."""
    for param in parameters_of(optimizer) if _is_foreign(optimizer) else ():
        info, store = table_info(param), store_of(param)
        if info and not info.fused and isinstance(store, DynamicStore):
            yield param, store


def _reset_new_rows(optimizer: torch.optim.Optimizer) -> None:
    """Before its first step, admission could not reach any state that an optimizer has loaded."""
    for weight, store in _dynamic_tables(optimizer):
        state = [] if optimizer in optimizers_of(weight) else starting_state(optimizer, weight)
        for slots, (tensor, start) in product(store.new_slots, state):
            tensor.index_fill_(0, slots, start)


def _end_steps(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for _weight, store in _dynamic_tables(optimizer):
        store.end_update()


def watch_steps_of_saved_tables() -> None:
    """Have any optimizer say which rows it will change. Call it once a save needs to know."""
    install_step_checks()
    before_every_optimizer_step(_before_update)
    after_every_optimizer_step(_after_update)


def _is_foreign(optimizer: torch.optim.Optimizer) -> bool:
    return not isinstance(optimizer, TableOptimizer) and not is_wrapper(optimizer)


def _before_update(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
    if not _is_foreign(optimizer) or not any(map(changes_of, parameters_of(optimizer))):
        return None
    closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
    if not callable(closure):
        return _begin_update(optimizer)

    def with_update() -> Any:
        loss = closure()
        _begin_update(optimizer)
        return loss

    if "closure" in kwargs:
        return args, kwargs | {"closure": with_update}
    return (args[0], with_update, *args[2:]), kwargs


def _begin_update(optimizer: torch.optim.Optimizer) -> None:
    is_sparse = type(optimizer) in (torch.optim.SGD, torch.optim.Adagrad, torch.optim.SparseAdam)
    # A user's hook may write to any row, and that would be taken for part of the step.
    modules = (str(getattr(hook, "__module__", "")) for hook in step_hooks(optimizer))
    is_sparse &= all(each.startswith(("sharding.", "torch.")) for each in modules)
    for group in optimizer.param_groups:
        for param in group["params"]:
            if param.grad is not None and (changes := changes_of(param)):
                is_by_row = is_sparse and param.grad.is_sparse and not group.get("momentum")
                changes.begin_update(param, gradient_rows(param.grad) if is_by_row else None)


def _after_update(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for param in parameters_of(optimizer) if _is_foreign(optimizer) else ():
        if changes := changes_of(param):
            changes.end_update()
