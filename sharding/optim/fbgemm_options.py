"""FBGEMM's options for a fused table. Each is honoured, changes no result here, or is refused."""

import math
import warnings
from collections.abc import Mapping
from numbers import Real
from typing import Any

from planner.spec.options import FEATURE_OMITTED, IGNORED, USE_WIRE_DTYPE, refuse_options
from planner.spec.tables import DataType
from sharding.tables.configs import TableConfig

_DECAY_MODES = ("NONE", "L2", "DECOUPLE")
_BOUNDS_CHECK_MODES = ("FATAL", "WARNING", "IGNORE", "NONE", "V2_IGNORE", "V2_WARNING", "V2_FATAL")
_CLIPPING = ("gradient_clipping", "max_gradient")
_USE_DECAY = "use weight_decay, which applies to the rows looked up"
_USE_STATISTICS = "read the statistics() of sharding.find_caches(model)"

# Options that are refused only where `_asks_for_more` says so.
_WAYS_OUT = {
    # These choose a kernel or a kind of memory, which is the plan's to do. Only LARS reads `eta`.
    **dict.fromkeys(
        [
            *("cache_algorithm", "cache_load_factor", "cache_precision", "cache_reserved_memory"),
            *("cache_sets", "prefetch_pipeline", "multipass_prefetch_config", "enforce_hbm"),
            *("gather_uvm_cache_stats", "uvm_host_mapped", "uvm_non_rowwise_momentum"),
            *("use_experimental_tbe", "use_one_tbe_per_table", "table_names", "eta"),
            *("embedding_table_index_type", "embedding_table_offset_type"),
        ],
        IGNORED,
    ),
    "bounds_check_mode": "a bad id always raises InputError; leave it out, and see hash_ids",
    "stochastic_rounding": "16-bit tables always round stochastically; leave it out, or use FP32",
    "output_dtype": f"outputs are FP32, so cast them. For less traffic, {USE_WIRE_DTYPE}",
    "optimizer_state_dtypes": "state is FP32; for less of it use a row-wise optimizer",
    "max_norm": "rows are never rescaled; use weight_decay, or gradient_clipping",
    "weights_precision": "set data_type in the table's config",
    "pooling_mode": "set pooling in the table's config",
    "device": "give DistributedModelParallel the device",
    **dict.fromkeys(["record_cache_metrics", "stats_reporter_config"], _USE_STATISTICS),
    **dict.fromkeys(
        ["counter_based_regularization", "cowclip_regularization", "global_weight_decay"],
        _USE_DECAY,
    ),
    **dict.fromkeys(
        [
            *("ensemble_mode", "emainplace_mode", "extra_optimizer_config", "is_qr_tbe"),
            *("enable_raw_embedding_streaming", "res_params", "tbe_input_multiplexer_config"),
            *("embedding_specs", "feature_table_map", "embedding_shard_info"),
            "preallocated_host_buffers",
        ],
        FEATURE_OMITTED,
    ),
}


def with_torch_names(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Return some options, merged under torch's names. Each layer overrides those before it."""
    options: dict[str, Any] = {}
    for layer in layers:
        options |= {"lr" if name == "learning_rate" else name: v for name, v in layer.items()}
        if options.keys() & {"beta1", "beta2"}:
            first, second = options.get("betas", (0.9, 0.999))
            options["betas"] = options.pop("beta1", first), options.pop("beta2", second)
    return options


def optimizer_options(arguments: Mapping[str, Any], config: TableConfig) -> dict[str, Any]:
    """Return the arguments that are for the optimizer's class, having checked the others."""
    unmet = {
        name: getattr(value, "name", value)
        for name, value in arguments.items()
        if name in _WAYS_OUT and _asks_for_more(name, value, config)
    }
    if "stochastic_rounding" in unmet:
        # `refuse_options` takes False for an option that is not set.
        raise ValueError(
            f"table {config.name!r} is {config.data_type.name}, and does not support "
            f"stochastic_rounding=False; {_WAYS_OUT['stochastic_rounding']}"
        )
    refuse_options(f"table {config.name!r}", unmet, _WAYS_OUT)
    weight_decay_mode(arguments), gradient_bound(arguments)
    if "max_gradient" in arguments and "gradient_clipping" not in arguments:
        warnings.warn(
            "max_gradient clips nothing by itself, as in FBGEMM; add gradient_clipping=True",
            stacklevel=1,
        )
    read = {*_WAYS_OUT, *_CLIPPING, "weight_decay_mode"}
    return {name: value for name, value in arguments.items() if name not in read}


def weight_decay_mode(arguments: Mapping[str, Any]) -> str | None:
    """Return the name of any FBGEMM `WeightDecayMode` among an optimizer's arguments, or raise."""
    if (mode := arguments.get("weight_decay_mode")) is None:
        return None
    if (name := _enum_name(mode, _DECAY_MODES)) not in _DECAY_MODES:
        raise ValueError(f"weight_decay_mode={name} is not supported; use one of {_DECAY_MODES}")
    return name


def gradient_bound(arguments: Mapping[str, Any]) -> float:
    """Return the `max_gradient` among an optimizer's arguments, or infinity if they do not clip."""
    clips, bound = arguments.get("gradient_clipping"), arguments.get("max_gradient", 1.0)
    if clips not in (None, False, True):
        raise ValueError(
            f"gradient_clipping must be True or False, got {clips!r}; the bound is max_gradient"
        )
    if clips and not (isinstance(bound, Real) and float(bound) >= 0):
        raise ValueError(f"max_gradient must be a number of at least 0, got {bound!r}")
    return float(bound) if clips else math.inf


def _asks_for_more(name: str, value: Any, config: TableConfig) -> bool:
    """Whether an option's value may ask for other than what a table does without it."""
    match name:
        case "bounds_check_mode":
            mode = _enum_name(value, _BOUNDS_CHECK_MODES)
            return mode not in _BOUNDS_CHECK_MODES or mode.endswith("IGNORE")
        case "stochastic_rounding":
            return value is not None and not value and config.data_type is not DataType.FP32
        case "output_dtype":
            return not _is_fp32(value)
        case "optimizer_state_dtypes":
            return not isinstance(value, Mapping) or not all(map(_is_fp32, value.values()))
        case "max_norm":
            return bool(value)
    return True


def _is_fp32(kind: Any) -> bool:
    return _enum_name(kind, ()) in ("FP32", "TORCH.FLOAT32")


def _enum_name(value: Any, names: tuple[str, ...]) -> str:
    """Return the name of a member of an enum, given itself, its name or its place in `names`."""
    name = str(getattr(value, "name", value)).upper()
    return {str(place): each for place, each in enumerate(names)}.get(name, name)
