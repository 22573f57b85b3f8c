"""Checking the class and the options of an optimizer in backward."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch

from sharding.optim.base import TableOptimizer
from sharding.optim.methods import METHODS
from sharding.optim.optimizers import SGD, Adagrad, Adam, RowWiseAdagrad
from sharding.optim.tables import refuse_dense_options
from sharding.tables.info import TableInfo

_OURS: Mapping[type, type[TableOptimizer]] = {
    **{ours: ours for ours in (SGD, Adagrad, RowWiseAdagrad, Adam)},
    torch.optim.SGD: SGD,
    torch.optim.Adagrad: Adagrad,
    torch.optim.Adam: Adam,
    torch.optim.SparseAdam: Adam,
}
_DECAY_MODES = ("NONE", "L2", "DECOUPLE")


def fused_options(
    optimizer_class: type, arguments: Mapping[str, Any], info: TableInfo
) -> dict[str, Any]:
    """Return the parameter group's options for an optimizer in backward, or raise."""
    if getattr(optimizer_class, "__module__", "").startswith("torchrec."):
        namesakes = (each for each in _OURS.values() if each.__name__ == optimizer_class.__name__)
        optimizer_class = next(namesakes, optimizer_class)
    if optimizer_class not in _OURS:
        raise ValueError(
            f"{optimizer_class!r} cannot run in backward; use SGD, Adagrad, RowWiseAdagrad or Adam "
            f"from sharding.optim"
        )
    ours, mode = _OURS[optimizer_class], weight_decay_mode(arguments)
    arguments = {name: value for name, value in arguments.items() if name != "weight_decay_mode"}
    known = list(inspect.signature(ours).parameters)[1:]
    if unknown := sorted(set(arguments) - set(known)):
        raise ValueError(f"{ours.__name__} has no option {unknown[0]!r}; its options are {known}")
    options = ours([{"params": []}], **arguments).defaults
    refuse_dense_options(METHODS[ours.__name__], options, info)
    if mode == "NONE":
        options["weight_decay"] = 0
    # Other groups lack the key, so that their state dicts stay as they have been stored.
    if mode == "DECOUPLE":
        options["decoupled_weight_decay"] = True
    return dict(options, optimizer=ours.__name__)


def weight_decay_mode(arguments: Mapping[str, Any]) -> str | None:
    """Return the name of any FBGEMM `WeightDecayMode` among an optimizer's arguments, or raise."""
    mode = arguments.get("weight_decay_mode")
    name = str(getattr(mode, "name", mode)).upper()
    name = dict(zip("012", _DECAY_MODES, strict=True)).get(name, name)
    if mode is not None and name not in _DECAY_MODES:
        raise ValueError(f"weight_decay_mode={name} is not supported; use one of {_DECAY_MODES}")
    return None if mode is None else name
