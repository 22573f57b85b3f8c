"""Giving tables the optimizers in backward that TorchRec's marks and sharders ask for."""

import warnings
from collections.abc import Mapping
from typing import Any

from planner.torchrec import fused_optimizer_name
from sharding.modules.collection import Collection
from sharding.optim import optimizers
from sharding.optim.fbgemm_options import optimizer_options, weight_decay_mode, with_torch_names
from sharding.optim.fused_options import fused_options, option_names
from sharding.optim.in_backward import step_after_gradient
from sharding.tables.info import TableInfo, attach_info

# The optimizers that decay in one way in FBGEMM, whatever the mode.
_FBGEMM_DECAY = {
    "SGD": "NONE",
    "Adagrad": "NONE",
    "Adam": "DECOUPLE",
    "PartialRowWiseAdam": "DECOUPLE",
}
_DECAY_WORDS = {
    "NONE": "ignores the decay",
    "L2": "adds the decay to the gradient",
    "DECOUPLE": "decouples the decay from the gradient",
}


def apply_fused_optimizers(collection: Collection, source: Any, shared: Mapping[str, Any]) -> None:
    """Give each table its optimizer in backward: its own, with the sharder's as defaults."""
    if collection._IS_FOR_SERVING or (source is None and not shared):
        return
    name, distinct = fused_optimizer_name(shared), list[tuple[type, dict[str, Any]]]()
    if name and not hasattr(optimizers, name):
        raise ValueError(f"fused_params do not support optimizer={name}")
    originals: list[Any] = collection._weights() if source is None else list(source.parameters())
    for weight, info, original in zip(
        collection._weights(), collection._infos, originals, strict=True
    ):
        kinds = getattr(original, "_optimizer_classes", [])
        if len(kinds) > 1:
            raise ValueError(f"table {info.config.name!r} has {len(kinds)} optimizers; apply one")
        if not kinds and not name:
            _check_without_optimizer(shared, info)
            continue
        kind = kinds[0] if kinds else getattr(optimizers, str(name))
        options = with_torch_names(shared, original._optimizer_kwargs[0] if kinds else {})
        options.pop("optimizer", None)
        # FBGEMM has one list of options, and each optimizer reads only its own.
        for option in {"eps", "betas"} - set(option_names(kind)):
            options.pop(option, None)
        if source is not None or not kinds:
            # What TorchRec's fused tables get from FBGEMM, whatever the class's own defaults.
            options = {"lr": 0.01} | ({} if kind.__name__ == "SGD" else {"eps": 1e-8}) | options
        _warn_of_other_decay(
            fused_options(kind, options, info),
            weight_decay_mode(options),
            options.get("weight_decay"),
        )
        distinct += [(kind, options)] * ((kind, options) not in distinct)
        was_fused, info.fused = info.fused, distinct[distinct.index((kind, options))]
        attach_info(weight, info)
        if not was_fused:
            step_after_gradient(weight, info)


def _check_without_optimizer(shared: Mapping[str, Any], info: TableInfo) -> None:
    """Raise unless `fused_params` ask nothing of a table that has no optimizer in backward."""
    left = [*optimizer_options(shared, info.config)]
    if left := left + ["gradient_clipping"] * bool(shared.get("gradient_clipping")):
        raise ValueError(
            f"fused_params have {left[0]!r}, but table {info.config.name!r} has no optimizer in "
            f"backward; add an 'optimizer' to them, or leave the option out"
        )


def _warn_of_other_decay(group: Mapping[str, Any], mode: str | None, decay: Any) -> None:
    """Warn if FBGEMM would decay otherwise. Of its optimizers, row-wise Adagrad reads the mode."""
    optimizer = group["optimizer"]
    theirs = _FBGEMM_DECAY.get(optimizer, mode or "NONE")
    ours = mode or ("DECOUPLE" if group.get("decoupled_weight_decay") else "L2")
    if decay and theirs != ours:
        warnings.warn(
            f"fused {optimizer} with weight_decay={decay} trains differently "
            f"from TorchRec, which {_DECAY_WORDS[theirs]}: shardwise {_DECAY_WORDS[ours]}. For "
            f"TorchRec's results, add weight_decay_mode={theirs!r} to the optimizer's options",
            stacklevel=1,
        )
