"""How a table is described, and which features read it."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from planner.spec.buckets import MAX_CAPACITY
from planner.spec.errors import require_count
from planner.spec.options import FEATURE_OMITTED, refuse_options
from planner.spec.tables import DataType, PoolingType
from planner.torchrec import is_torchrec

FLOAT_DTYPES = {
    DataType.FP32: torch.float32,
    DataType.FP16: torch.float16,
    DataType.BF16: torch.bfloat16,
}
_REFUSED = {
    "num_embeddings_post_pruning": FEATURE_OMITTED,
    "use_virtual_table": "use dynamic=DynamicIds() in shardwise's config",
    "total_num_buckets": FEATURE_OMITTED,
    "virtual_table_eviction_policy": "use dynamic=DynamicIds(ttl_steps=...) in shardwise's config",
    "enable_embedding_update": FEATURE_OMITTED,
    "stash_weights": FEATURE_OMITTED,
}


# The default range of a dynamic table's first rows, which must not depend on its capacity.
_DYNAMIC_BOUND = 0.01


@dataclass(frozen=True, slots=True)
class DynamicIds:
    """Makes a table give each int64 id a row of its own. `num_embeddings` is then the capacity.

    Attributes:
        admit_probability: The chance that an id gets a row, in each step that sees it without one.
        ttl_steps: An id is dropped once this many steps have not seen it.
    """

    admit_probability: float = 1.0
    ttl_steps: int | None = None

    def __post_init__(self) -> None:
        share = self.admit_probability
        if isinstance(share, bool) or not isinstance(share, Real) or not 0 < float(share) <= 1:
            raise ValueError(f"admit_probability must be above 0 and at most 1, got {share!r}")
        object.__setattr__(self, "admit_probability", float(share))
        if self.ttl_steps is not None:
            require_count("ttl_steps", self.ttl_steps)
            object.__setattr__(self, "ttl_steps", int(self.ttl_steps))


@dataclass
class TableConfig:
    """The fields that sequence and pooled tables share.

    Attributes:
        feature_names: The keys that read the table. Defaults to the table's name.
        weight_init_max: With `weight_init_min`, the range of the default, uniform values.
            Defaults to plus and minus `sqrt(1 / num_embeddings)`, or 0.01 if `dynamic`.
        init_fn: Fills an FP32 CPU block of whole rows in place, such as `nn.init.normal_`. It
            runs on fixed, separately seeded blocks, so its values do not depend on the plan.
            In a dynamic table each new row is a block.
        padding_idx: A row that starts at zero and never trains. Bags leave it out.
        hash_ids: Hash any int64 id into range, where it would otherwise be an error.
        dynamic: Give any int64 id a row of its own, up to `num_embeddings` of them.
        need_pos: With `input_dim`, a hint for TorchRec's own modules. Both are kept and have no
            effect. The fields after them are TorchRec's too, and are refused if set.
    """

    num_embeddings: int
    embedding_dim: int
    name: str = ""
    data_type: DataType = DataType.FP32
    feature_names: list[str] = field(default_factory=list)
    weight_init_max: float | None = None
    weight_init_min: float | None = None
    _: KW_ONLY
    init_fn: Callable[[Tensor], Any] | None = None
    padding_idx: int | None = None
    hash_ids: bool = False
    dynamic: DynamicIds | None = None
    need_pos: bool = field(default=False, repr=False)
    input_dim: int | None = field(default=None, repr=False)
    num_embeddings_post_pruning: None = field(default=None, repr=False)
    total_num_buckets: None = field(default=None, repr=False)
    use_virtual_table: bool = field(default=False, repr=False)
    virtual_table_eviction_policy: None = field(default=None, repr=False)
    enable_embedding_update: bool = field(default=False, repr=False)
    stash_weights: bool = field(default=False, repr=False)

    def __post_init__(self) -> None:
        table = f"table {self.name!r}"
        refuse_options(table, {name: getattr(self, name) for name in _REFUSED}, _REFUSED)
        require_count(f"{table}: num_embeddings", self.num_embeddings)
        require_count(f"{table}: embedding_dim", self.embedding_dim)
        self.num_embeddings, self.embedding_dim = int(self.num_embeddings), int(self.embedding_dim)
        for name, choices in (("data_type", DataType), ("pooling", PoolingType)):
            if is_torchrec(given := getattr(self, name, None), choices.__name__):
                if given.name not in choices.__members__:  # type: ignore[union-attr]
                    raise ValueError(f"{table} does not support {name}={given.name}")  # type: ignore[union-attr]
                setattr(self, name, choices[given.name])  # type: ignore[union-attr]
        if not isinstance(self.data_type, DataType):
            raise ValueError(f"{table}: data_type must be a DataType, got {self.data_type!r}")
        if isinstance(self.feature_names, str):
            raise ValueError(
                f"{table}: feature_names must be a list, as in [{self.feature_names!r}]"
            )
        if self.dynamic is not None:
            self._check_dynamic(table)
        low, high = init_range(self)
        if not low <= high:
            raise ValueError(
                f"{table}: the initial values would run from {low} down to {high}; set both "
                f"weight_init_min and weight_init_max"
            )
        if self.padding_idx is not None:
            if not -self.num_embeddings <= self.padding_idx < self.num_embeddings:
                raise ValueError(
                    f"{table}: padding_idx {self.padding_idx} is outside its "
                    f"{self.num_embeddings} rows"
                )
            if self.hash_ids:
                raise ValueError(
                    f"{table}: with hash_ids, real ids would hash to padding_idx and be dropped; "
                    f"leave padding out of the jagged input instead"
                )
            self.padding_idx %= self.num_embeddings

    def _check_dynamic(self, table: str) -> None:
        if not isinstance(self.dynamic, DynamicIds):
            raise ValueError(
                f"{table}: dynamic must be DynamicIds(...) or None, got {self.dynamic!r}"
            )
        require_count(f"{table}: the capacity", self.num_embeddings, most=MAX_CAPACITY)
        if self.hash_ids:
            raise ValueError(
                f"{table}: hash_ids shares rows, and dynamic gives each id its own; choose one"
            )
        if self.padding_idx is not None:
            raise ValueError(
                f"{table}: a dynamic table takes every int64 as an id, so it has no padding_idx; "
                f"leave padding out of the jagged input instead"
            )

    def get_weight_init_min(self) -> float:
        """Return the lower end of the default values."""
        return init_range(self)[0]

    def get_weight_init_max(self) -> float:
        """Return the upper end of the default values."""
        return init_range(self)[1]

    def num_features(self) -> int:
        """Return how many features are listed."""
        return len(self.feature_names)


@dataclass
class EmbeddingConfig(TableConfig):
    """A table of an `EmbeddingCollection`, which returns a row for each id."""


@dataclass
class EmbeddingBagConfig(TableConfig):
    """A table of an `EmbeddingBagCollection`, which returns the sum or mean of each bag."""

    _: KW_ONLY
    pooling: PoolingType = PoolingType.SUM

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.pooling, PoolingType):
            raise ValueError(
                f"table {self.name!r}: pooling must be PoolingType.SUM or PoolingType.MEAN, "
                f"got {self.pooling!r}"
            )


class FeatureBinding(NamedTuple):
    """One feature reading one table, and the key of the result."""

    table: int
    feature: str
    key: str


def init_range(config: TableConfig) -> tuple[float, float]:
    """Return the range of a table's default values."""
    bound = _DYNAMIC_BOUND if config.dynamic else math.sqrt(1 / config.num_embeddings)
    low, high = config.weight_init_min, config.weight_init_max
    return -bound if low is None else float(low), bound if high is None else float(high)


def is_mean(config: TableConfig) -> bool:
    """Whether a table's bags are averaged."""
    return isinstance(config, EmbeddingBagConfig) and config.pooling is PoolingType.MEAN


def checked_copies(tables: Sequence[Any], kind: type[TableConfig]) -> tuple[Any, ...]:
    """Return a collection's own copies of its configs, with their features filled in."""
    if not tables:
        raise ValueError("a collection needs at least one table")
    tables = [_own_config(c, kind) if is_torchrec(c, kind.__name__) else c for c in tables]
    for config in tables:
        if not isinstance(config, kind):
            raise TypeError(f"this collection takes {kind.__name__}s, got {type(config).__name__}")
        if not isinstance(config.name, str) or not config.name or "." in config.name:
            raise ValueError(f"a table needs a name without dots, got name={config.name!r}")
        _refuse_repeats(config.feature_names, f"table {config.name!r} lists feature")
    _refuse_repeats([config.name for config in tables], "the collection has table")
    return tuple(replace(c, feature_names=list(c.feature_names) or [c.name]) for c in tables)


def _own_config(theirs: Any, kind: type[TableConfig]) -> TableConfig:
    given, table = dict(vars(theirs)), f"table {theirs.name!r}"
    own = {each.name: given.pop(each.name) for each in fields(kind) if each.name in given}
    refuse_options(table, given, {})
    init = own["init_fn"]
    if getattr(init, "func", None) is torch.nn.init.uniform_ and set(init.keywords) == {"a", "b"}:
        # TorchRec's default, which ours matches without building whole rows.
        own |= {
            "init_fn": None,
            "weight_init_min": init.keywords["a"],
            "weight_init_max": init.keywords["b"],
        }
    return kind(**own)


def list_lookups(tables: Sequence[TableConfig]) -> tuple[FeatureBinding, ...]:
    """Return the lookups, table by table. A feature of several tables gets `feature@table` keys."""
    readers = Counter(feature for config in tables for feature in config.feature_names)
    lookups = tuple(
        FeatureBinding(
            index, feature, feature if readers[feature] == 1 else f"{feature}@{config.name}"
        )
        for index, config in enumerate(tables)
        for feature in config.feature_names
    )
    _refuse_repeats([lookup.key for lookup in lookups], "the collection has output")
    return lookups


def _refuse_repeats(names: Sequence[str], subject: str) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"{subject} {name!r} {count} times; names must differ")
