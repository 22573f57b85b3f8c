"""What the planner knows of a table: its shape, its type and the bytes that it takes."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from enum import Enum

from planner.spec.buckets import bucket_count, bucket_edge
from planner.spec.errors import PlannerError, require_count, suggest


class DataType(Enum):
    """How a table's rows are stored."""

    FP32 = "FP32"
    FP16 = "FP16"
    BF16 = "BF16"
    INT8 = "INT8"
    INT4 = "INT4"
    INT2 = "INT2"

    @property
    def bits(self) -> int:
        """The bits of one value."""
        return int(self.name.lstrip("BFINPT"))

    @property
    def packing(self) -> int:
        """How many values share one element of the stored tensor."""
        return max(8 // self.bits, 1)

    @property
    def is_quantized(self) -> bool:
        """Whether a row is integer codes followed by a scale and a bias."""
        return self.name.startswith("INT")


class PoolingType(Enum):
    """How a bag's rows become one vector."""

    SUM = "SUM"
    MEAN = "MEAN"


SCALE_AND_BIAS_BYTES = 4
# What a cache keeps about each of its slots.
SLOT_BYTES = 56
DEFAULT_OPTIMIZER = "RowWiseAdagrad"
MAX_TABLES = 20_000
# Sizes are priced in floating point, which counts exactly up to 2**53.
MAX_ROWS, MAX_COLUMNS, MAX_IDS_PER_SAMPLE = 10**15, 10**6, 10**9

# FP32 numbers of state for each (weight, row).
_STATE_NUMBERS = {
    "SGD": (0, 0),
    "RowWiseAdagrad": (0, 1),
    "Adagrad": (1, 0),
    "Adam": (2, 0),
    "PartialRowWiseAdam": (1, 1),
}
_OPTIMIZER_NAMES = {name.lower(): name for name in _STATE_NUMBERS}
_OPTIMIZER_NAMES |= {"sparseadam": "Adam", "adamw": "Adam"}


def row_bytes(data_type: DataType, width: int) -> int:
    """Return the bytes of one stored row of `width` columns."""
    return -(-width * data_type.bits // 8) + SCALE_AND_BIAS_BYTES * data_type.is_quantized


def state_row_bytes(optimizer: str, width: int) -> int:
    """Return the bytes of optimizer state for one row of `width` columns."""
    per_weight, per_row = _STATE_NUMBERS[optimizer]
    return 4 * (per_weight * width + per_row)


def state_tensors(optimizer: str) -> int:
    """Return how many tensors of state an optimizer keeps for a table."""
    return sum(_STATE_NUMBERS[optimizer])


def needs_row_norms(optimizer: str) -> bool:
    """Whether an optimizer keeps state for each row, which all of the row's columns feed."""
    return _STATE_NUMBERS[optimizer][1] > 0


def optimizer_name(optimizer: type | str) -> str:
    """Return the name under which plans record an optimizer, given its class or its name."""
    if not isinstance(optimizer, type | str):
        raise PlannerError(
            f"optimizer must be a class such as RowWiseAdagrad, or its name; "
            f"got a {type(optimizer).__name__} object"
        )
    names = [optimizer] if isinstance(optimizer, str) else [c.__name__ for c in optimizer.__mro__]
    for name in names:
        if known := _OPTIMIZER_NAMES.get(name.lower().replace("_", "")):
            return known
    raise PlannerError(
        f"the state size of optimizer {names[0]!r} is unknown; {suggest(names[0], _STATE_NUMBERS)}"
    )


@dataclass(frozen=True, slots=True)
class Table:
    """One embedding table, without its weights. `ids_per_sample` has a mean for each feature."""

    path: str
    name: str
    rows: int
    dim: int
    data_type: DataType
    ids_per_sample: tuple[float, ...]
    pooled: bool
    weighted: bool
    trained: bool
    fused_optimizer: str | None
    dynamic: bool = False

    @property
    def key(self) -> str:
        """The table's name with its collection's path, which tells it from namesakes."""
        return f"{self.path}.{self.name}" if self.path else self.name

    @property
    def label(self) -> str:
        """The table's name as messages give it, with its collection."""
        return f"{self.name!r} of {self.path!r}" if self.path else repr(self.name)

    @property
    def row_units(self) -> int:
        """What a plan may not cut: the table's rows, or if it is dynamic its buckets."""
        return bucket_count(self.rows) if self.dynamic else self.rows

    def unit_edge(self, unit: int) -> int:
        """Return the first row of one of the `row_units`, or past the last one the rows."""
        return bucket_edge(self.rows, unit) if self.dynamic else min(unit, self.rows)

    def check_limits(self) -> None:
        """Raise if the table is too large for the planner."""
        require_count(f"the rows of table {self.label}", self.rows, most=MAX_ROWS)
        require_count(f"the dim of table {self.label}", self.dim, most=MAX_COLUMNS)
        if sum(self.ids_per_sample) > MAX_IDS_PER_SAMPLE:
            raise PlannerError(
                f"table {self.label} has {sum(self.ids_per_sample):.3g} ids a sample, and the most "
                f"is {MAX_IDS_PER_SAMPLE:,}"
            )


def _restore(table: Table, state: Sequence[object]) -> None:
    """Unpickle a table. Those of earlier releases end before `dynamic`."""
    for field, value in zip(fields(table), [*state, False], strict=False):
        object.__setattr__(table, field.name, value)


# In early releases of Python 3.11, `dataclass` would replace a method of this name.
Table.__setstate__ = _restore  # type: ignore[attr-defined]
