"""Carrying over to a sharded model an optimizer that was built before the model was wrapped."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.optim import Optimizer

from sharding.optim.combined import plain_optimizers
from sharding.optim.registry import parameters_of
from sharding.tables.info import table_info


def replace_parameters(optimizer: Optimizer, replacements: Mapping[Tensor, Tensor]) -> None:
    """Give an optimizer the sharded tables in place of unsharded ones that it has not stepped.

    The groups stay the same objects, so that schedulers go on working.
    """
    for each in plain_optimizers(optimizer):
        groups = list(each.param_groups)
        if replaced := [p for group in groups for p in group["params"] if p in replacements]:
            for table in replaced:
                _refuse_stepped(each, table, replacements[table])
            for table in replaced:
                each.state.pop(table, None)
            # Adding a group is what makes a sharded table's state, and checks that it fits.
            each.param_groups.clear()
            for group in groups:
                group["params"] = [replacements.get(param, param) for param in group["params"]]
                each.add_param_group(group)
        if isinstance(each, torch.optim.Adagrad):
            _restart_adagrad(each)


def _refuse_stepped(optimizer: Optimizer, old: Tensor, new: Tensor) -> None:
    if (state := optimizer.state.get(old)) and state.get("step", 1):
        info = table_info(new)
        raise ValueError(
            f"the {type(optimizer).__name__} already has state for table "
            f"{info and info.config.name!r}, which sharding would lose; step it, or load its "
            f"state, only after the model is prepared"
        )


def _restart_adagrad(optimizer: torch.optim.Adagrad) -> None:
    """Make the state that torch's Adagrad would have, if it had been built after wrapping.

    It makes its state when it is built, and on the device, perhaps `meta`, of that time.
    """
    start = optimizer.defaults["initial_accumulator_value"]
    for param in parameters_of(optimizer):
        state = optimizer.state[param]
        if not state or (state["sum"].device != param.device and not state["step"]):
            state["step"] = torch.tensor(0.0, device="cpu")
            state["sum"] = torch.full_like(param, start, requires_grad=False)
