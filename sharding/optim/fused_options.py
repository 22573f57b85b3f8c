"""Checking the class and the options of an optimizer in backward."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch

from sharding.optim.base import TableOptimizer
from sharding.optim.fbgemm_options import optimizer_options, weight_decay_mode, with_torch_names
from sharding.optim.methods import METHODS
from sharding.optim.optimizers import SGD, Adagrad, Adam, PartialRowWiseAdam, RowWiseAdagrad
from sharding.optim.tables import refuse_dense_options
from sharding.tables.info import TableInfo

_OURS: Mapping[type, type[TableOptimizer]] = {
    **{ours: ours for ours in (SGD, Adagrad, RowWiseAdagrad, Adam, PartialRowWiseAdam)},
    torch.optim.SGD: SGD,
    torch.optim.Adagrad: Adagrad,
    torch.optim.Adam: Adam,
    torch.optim.SparseAdam: Adam,
}


def fused_options(
    optimizer_class: type, arguments: Mapping[str, Any], info: TableInfo
) -> dict[str, Any]:
    """Return the parameter group's options for an optimizer in backward, or raise."""
    ours, mode = _our_class(optimizer_class), weight_decay_mode(arguments)
    known = option_names(ours)
    # FBGEMM has one list of options for all its optimizers, and each reads only its own.
    unread = () if "betas" in known else ("beta1", "beta2")
    arguments = with_torch_names({name: v for name, v in arguments.items() if name not in unread})
    arguments = optimizer_options(arguments, info.config)
    if "momentum" not in known and arguments.pop("momentum", 0):
        raise ValueError(
            f"{ours.__name__} has no option 'momentum', and FBGEMM's ignores it; leave it out"
        )
    if unknown := sorted(set(arguments) - set(known)):
        raise ValueError(f"{ours.__name__} has no option {unknown[0]!r}; its options are {known}")
    options = ours([{"params": []}], **arguments).defaults
    refuse_dense_options(METHODS[ours.__name__], options, info)
    if mode == "NONE":
        options["weight_decay"] = 0
    # Other groups lack the key, so that their state dicts stay as they have been stored.
    if mode == "DECOUPLE" or (mode == "L2" and "decoupled_weight_decay" in options):
        options["decoupled_weight_decay"] = mode == "DECOUPLE"
    return dict(options, optimizer=ours.__name__)


def option_names(optimizer_class: type) -> list[str]:
    """Return torch's names for the options of an optimizer in backward."""
    return list(inspect.signature(_our_class(optimizer_class)).parameters)[1:]


def _our_class(optimizer_class: type) -> type[TableOptimizer]:
    if getattr(optimizer_class, "__module__", "").startswith("torchrec."):
        namesakes = (each for each in _OURS.values() if each.__name__ == optimizer_class.__name__)
        optimizer_class = next(namesakes, optimizer_class)
    if optimizer_class not in _OURS:
        raise ValueError(
            f"{optimizer_class!r} cannot run in backward; use one of {list(METHODS)} from "
            f"sharding.optim"
        )
    return _OURS[optimizer_class]
