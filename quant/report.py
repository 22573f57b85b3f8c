"""Each table's width, size and error."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from planner.report import aligned
from planner.spec.errors import format_bytes
from planner.spec.tables import DataType
from quant.codec import decode
from quant.float_tables import FloatTable


class TableReport(NamedTuple):
    """One table in one width. Sizes are of the unsharded table.

    Attributes:
        squared_error: Summed over all values; `squared_values` likewise.
    """

    name: str
    rows: int
    dim: int
    data_type: DataType
    nbytes: int
    source_bytes: int
    squared_error: float
    squared_values: float

    @property
    def rms_error(self) -> float:
        """The root mean square of the values' errors."""
        return math.sqrt(self.squared_error / (self.rows * self.dim))

    @property
    def relative_error(self) -> float:
        """The norm of the errors over the norm of the table."""
        return math.sqrt(self.squared_error / self.squared_values) if self.squared_values else 0.0


@dataclass(frozen=True, eq=False)
class QuantReport(Mapping[str, DataType]):
    """Each table's type by name, fit for `per_table_weight_dtype`. Printed, it is a table."""

    tables: tuple[TableReport, ...]

    @cached_property
    def _by_name(self) -> dict[str, DataType]:
        return {table.name: table.data_type for table in self.tables}

    def __getitem__(self, name: str) -> DataType:
        return self._by_name[name]

    def __iter__(self) -> Iterator[str]:
        return (table.name for table in self.tables)

    def __len__(self) -> int:
        return len(self.tables)

    @property
    def nbytes(self) -> int:
        """The size of all tables."""
        return sum(table.nbytes for table in self.tables)

    def __str__(self) -> str:
        rows: list[Sequence[str]] = [
            ("table", "shape", "type", "size", "was", "RMS error", "relative")
        ]
        rows += [
            (
                *(t.name, f"{t.rows:,} x {t.dim}", t.data_type.name),
                *map(format_bytes, (t.nbytes, t.source_bytes)),
                *(f"{t.rms_error:.3g}", f"{t.relative_error:.3%}"),
            )
            for t in self.tables
        ]
        was = sum(table.source_bytes for table in self.tables)
        rows.append(("in all", "", "", format_bytes(self.nbytes), format_bytes(was), "", ""))
        return "\n".join(aligned(rows))


def table_report(
    table: FloatTable, data_type: DataType, error: float, squares: float
) -> TableReport:
    """Return the report of a table in a type, given its squared error and its sum of squares."""
    sizes = table.nbytes(data_type), table.nbytes(table.data_type)
    return TableReport(str(table.name), table.rows, table.dim, data_type, *sizes, error, squares)


def squared_sum(values: Tensor) -> float:
    """Return the sum of squares, free of FP32's overflow and underflow."""
    return float(values.double().square_().sum())


def squared_error(values: Tensor, stored: Tensor, data_type: DataType) -> float:
    """Return the summed squared difference between FP32 rows and what they are stored as."""
    return squared_sum(decode(stored, data_type, values.shape[1]) - values)
