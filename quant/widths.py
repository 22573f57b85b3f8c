"""Reading the widths that a caller gives: the names of types, and options by table."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from planner.spec.errors import suggest
from planner.spec.tables import DataType
from planner.torchrec import is_torchrec
from sharding.tables.configs import FLOAT_DTYPES

T = TypeVar("T")
Width = torch.dtype | DataType | str

_BY_DTYPE = {
    **{dtype: data_type for data_type, dtype in FLOAT_DTYPES.items()},
    **dict.fromkeys((torch.qint8, torch.quint8, torch.int8, torch.uint8), DataType.INT8),
    torch.quint4x2: DataType.INT4,
    torch.quint2x4: DataType.INT2,
}


class TableName(NamedTuple):
    """A table's name within its collection, and that collection's path in the model."""

    path: str
    name: str

    def __str__(self) -> str:
        return f"{self.path}.{self.name}" if self.path else self.name


def as_data_type(width: Any) -> DataType:
    """Return the type that a torch dtype, a `DataType` or a name such as "int4" stands for."""
    if isinstance(width, DataType):
        return width
    width = width.name if is_torchrec(width, "DataType") else width
    if isinstance(width, torch.dtype) and width in _BY_DTYPE:
        return _BY_DTYPE[width]
    if isinstance(width, str) and width.upper() in DataType.__members__:
        return DataType[width.upper()]
    raise ValueError(
        f"tables cannot be quantized to {width!r}; use torch.qint8, torch.quint4x2, "
        f"torch.quint2x4, torch.float16, or a DataType or its name"
    )


def by_table(
    what: str, given: Mapping[str, T] | None, tables: Sequence[TableName]
) -> list[T | None]:
    """Return each table's entry of `given`, looked up by path and name, or else by name."""
    given = {} if given is None else given
    if not isinstance(given, Mapping):
        raise TypeError(f"{what} must be a dict by table name, got {type(given).__name__}")
    known = {key for table in tables for key in (str(table), table.name)}
    if unknown := [key for key in given if key not in known]:
        raise ValueError(
            f"{what} names {unknown[0]!r}, which is no table; {suggest(unknown[0], known)}"
        )
    return [given.get(str(table), given.get(table.name)) for table in tables]


def resolve_widths(
    tables: Sequence[TableName], default: Width, per_table: Mapping[str, Width] | None
) -> dict[TableName, DataType]:
    """Return the type that each table is to have."""
    fallback, own = as_data_type(default), by_table("the choice of widths", per_table, tables)
    return {
        table: fallback if width is None else as_data_type(width)
        for table, width in zip(tables, own, strict=True)
    }
