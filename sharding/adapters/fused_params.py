"""Giving tables the optimizers in backward that TorchRec's marks and sharders ask for."""

import warnings
from collections.abc import Mapping
from typing import Any

from planner.torchrec import fused_optimizer_name
from sharding.modules.collection import Collection
from sharding.optim import optimizers
from sharding.optim.fused_options import fused_options, weight_decay_mode
from sharding.optim.in_backward import step_after_gradient
from sharding.tables.info import attach_info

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
            continue
        kind = kinds[0] if kinds else getattr(optimizers, str(name))
        options = _torch_options(shared) | _torch_options(
            original._optimizer_kwargs[0] if kinds else {}
        )
        # FBGEMM has one list of options, and each optimizer reads only its own.
        for option in {"SGD": ("eps", "betas"), "Adam": ()}.get(kind.__name__, ("betas",)):
            options.pop(option, None)
        if source is not None or not kinds:
            # What TorchRec's fused tables get from FBGEMM, whatever the class's own defaults.
            options = {"lr": 0.01} | ({} if kind.__name__ == "SGD" else {"eps": 1e-8}) | options
        _warn_of_other_decay(fused_options(kind, options, info)["optimizer"], options)
        distinct += [(kind, options)] * ((kind, options) not in distinct)
        was_fused, info.fused = info.fused, distinct[distinct.index((kind, options))]
        attach_info(weight, info)
        if not was_fused:
            step_after_gradient(weight, info)


def _warn_of_other_decay(optimizer: str, options: Mapping[str, Any]) -> None:
    """Warn if FBGEMM would decay otherwise. Of its optimizers, row-wise Adagrad reads the mode."""
    mode = weight_decay_mode(options)
    theirs = {"RowWiseAdagrad": mode or "NONE", "Adam": "DECOUPLE"}.get(optimizer, "NONE")
    if options.get("weight_decay") and theirs != (ours := mode or "L2"):
        warnings.warn(
            f"fused {optimizer} with weight_decay={options['weight_decay']} trains differently "
            f"from TorchRec, which {_DECAY_WORDS[theirs]}: shardwise {_DECAY_WORDS[ours]}. For "
            f"TorchRec's results, add weight_decay_mode={theirs!r} to the optimizer's options",
            stacklevel=1,
        )


def _torch_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return FBGEMM's options under torch's names."""
    options = {"lr" if name == "learning_rate" else name: value for name, value in given.items()}
    options.pop("optimizer", None)
    if options.get("stochastic_rounding"):
        del options["stochastic_rounding"]
    if options.keys() & {"beta1", "beta2"}:
        options["betas"] = options.pop("beta1", 0.9), options.pop("beta2", 0.999)
    return options
