"""The user's limits and hints for one table."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from enum import StrEnum
from numbers import Real

from planner.spec.errors import PlannerError, require_count, suggest
from planner.spec.options import FEATURE_OMITTED, IGNORED, torchrec_options
from planner.spec.placement import check_cache_ratio

SHARDING_TYPES = (
    *("table_wise", "row_wise", "column_wise", "grid_shard"),
    *("table_row_wise", "table_column_wise", "data_parallel"),
)

ShardingType = StrEnum("ShardingType", {name.upper(): name for name in SHARDING_TYPES})  # type: ignore[misc]

_WAYS_OUT = {
    **dict.fromkeys(["compute_kernels", "cache_params"], "for a cached table, give cache_ratio"),
    **dict.fromkeys(["num_poolings", "batch_sizes"], "fold it into pooling_factors"),
    **dict.fromkeys(["output_dtype", "device_group", "key_value_params"], FEATURE_OMITTED),
    "use_virtual_table": "use hash_ids on the table",
    "bounds_check_mode": "ids are always checked; see hash_ids",
    # The model says these, and they hold for every table.
    **dict.fromkeys(
        ["is_weighted", "feature_names", "enforce_hbm", "stochastic_rounding"], IGNORED
    ),
}


@torchrec_options(
    "compute_kernels min_partition pooling_factors num_poolings batch_sizes is_weighted",
    **_WAYS_OUT,
)
@dataclass(frozen=True, slots=True)
class ParameterConstraints:
    """Limits and hints for one table.

    Attributes:
        sharding_types: The layouts allowed, of "table_wise", "row_wise", "column_wise",
            "grid_shard", "table_row_wise", "table_column_wise" and "data_parallel".
        min_partition: The fewest columns in a column shard.
        pooling_factors: The mean ids a sample for each of the table's features, or one for all.
            They override measured statistics. Without either, 1 is assumed.
        ranks: The only ranks that may hold any of the table. Defaults to all.
        cache_ratio: Put the table behind a cache of this share of its rows, even if it would fit.
    """

    sharding_types: Sequence[str] | None = None
    _: KW_ONLY
    min_partition: int | None = None
    pooling_factors: Sequence[float] | None = None
    ranks: Sequence[int] | None = None
    cache_ratio: float | None = None

    def __post_init__(self) -> None:
        for name in ("sharding_types", "pooling_factors", "ranks"):
            if (value := getattr(self, name)) is not None:
                if isinstance(value, str) or not hasattr(value, "__len__") or not len(value):
                    raise PlannerError(f"{name} must be a list that is not empty, got {value!r}")
                object.__setattr__(self, name, tuple(value))
        for name in self.sharding_types or ():
            if name not in SHARDING_TYPES:
                raise PlannerError(
                    f"the planner has no layout {name!r}; {suggest(name, SHARDING_TYPES)}"
                )
        if self.cache_ratio is not None:
            check_cache_ratio(self.cache_ratio)
            if self.sharding_types == ("data_parallel",):
                raise PlannerError("a data_parallel table cannot be cached; allow another layout")
        if self.min_partition is not None:
            require_count("min_partition", self.min_partition)
        for factor in self.pooling_factors or ():
            if not isinstance(factor, Real) or not 0 <= float(factor) < math.inf:
                raise PlannerError(f"a pooling factor must be finite and at least 0: {factor!r}")
        for rank in self.ranks or ():
            require_count("a pinned rank", rank, least=0)

    def describe(self) -> str:
        """Return the limits as they are written in code, or "" if there are none."""
        limits = {
            name: getattr(self, name) for name in ("sharding_types", "min_partition", "ranks")
        }
        return ", ".join(
            f"{name}={list(value) if isinstance(value, tuple) else value}"
            for name, value in limits.items()
            if value is not None
        )
