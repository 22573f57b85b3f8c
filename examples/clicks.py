"""Clicks in Criteo's form, a label with 13 counts and 26 categories, from text or Parquet."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ratings import DataError, check_number_length, is_comment, read_lines, split_line

COUNTS, CATEGORIES = 13, 26
NAMES = ["label", *(f"I{n + 1}" for n in range(COUNTS)), *(f"C{n + 1}" for n in range(CATEGORIES))]
MISSING = -1
_SEPARATORS = ("\t", ",", ";", "|")
_LINES_BEFORE_DATA, _PARQUET_ROWS = 20, 4096
# What the counts and the categories are called, and the number of the first of each.
_HEADERS = (("i", "c", 1), ("int", "cat", 0), ("integerfeature", "categoricalfeature", 1))
_CATEGORY = re.compile(r"[0-9a-fA-F]{1,8}")
_COUNT = re.compile(r"[-+]?\d+([.,]00?)?")
_GROUPED_COUNT = re.compile(r"(-?\d{1,3}(?:(?:[,\s]\d{3})+|(?:\.\d{3}){2,}))(?:[.,]00?)?")
Record = tuple[int, list[float], list[int]]


class Clicks(NamedTuple):
    """A batch: `[samples]` labels, `[samples, 13]` float counts and `[samples, 26]` categories."""

    labels: np.ndarray
    counts: np.ndarray
    categories: np.ndarray


def read_clicks(paths: Sequence[Path], size: int, wants: Callable[[int], bool]) -> Iterator[Clicks]:
    """Yield batches of the records whose numbers, from 0, are wanted. Only those are parsed.

    An empty count is NaN, and an empty category `MISSING`. A folder stands for its files.
    """
    paths = [file for path in paths for file in _data_files(path)]
    files = (_parquet_records(p) if _is_parquet(p) else _text_records(p) for p in paths)
    rows = (parse() for number, parse in enumerate(chain.from_iterable(files)) if wants(number))
    while batch := list(islice(rows, size)):
        yield Clicks(*map(np.array, zip(*batch, strict=True), (np.int64, np.float64, np.int64)))


def _data_files(path: Path) -> list[Path]:
    """Return the files at a path in order, without Spark's markers and checksums."""
    if not path.is_dir():
        return [] if path.name == "_SUCCESS" else [path]
    named = (each for each in sorted(path.iterdir()) if not each.name.startswith(("_", ".")))
    return [file for each in named for file in _data_files(each)]


def _is_parquet(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(4) == b"PAR1"
    return False


def _parquet_records(path: Path) -> Iterator[Callable[[], Record]]:
    """Yield, for each row, the function that checks it."""
    try:
        import pyarrow.parquet
    except ImportError:
        raise DataError(f"{path} is a Parquet file; run `pip install pyarrow`") from None
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            names = file.schema_arrow.names
            if (columns := _find_columns(names) or _numbered_columns(names)) is None:
                raise DataError(
                    f"{path} must have the columns label, I1 to I13 and C1 to C26 once each, but "
                    f"has {len(names)}, which begin with {names[:3]}"
                )
            batches = file.iter_batches(_PARQUET_ROWS, columns=[names[n] for n in columns])
            rows = (zip(*(each.to_pylist() for each in b.columns), strict=True) for b in batches)
            for number, row in enumerate(chain.from_iterable(rows), 1):
                yield partial(_check_row, path, number, row)
    except (OSError, UnicodeError, pyarrow.ArrowException) as error:
        raise DataError(f"cannot read {path}: {error}") from error


def _check_row(path: Path, number: int, row: Sequence[Any]) -> Record:
    try:
        label, *rest = map(_as_cell, NAMES, row)
        return _record(label if isinstance(label, str) else f"{label:g}", rest)
    except ValueError as error:
        raise DataError(f"{path}, row {number}: {error}; mend or remove the row") from None


def _as_cell(name: str, value: Any) -> str | float:
    if value is None or value != value:
        return ""
    if isinstance(value, str | bytes):
        return (value if isinstance(value, str) else value.decode()).strip()
    if not isinstance(value, int | float | Decimal) or not math.isfinite(value):
        raise ValueError(f"its {name} {str(value)[:40]!r} is neither text nor a finite number")
    return value if isinstance(value, int) else float(value)


def _find_columns(names: Sequence[str]) -> list[int] | None:
    """Return the column of each field, if a header names them all."""
    cells = [re.sub(r"[\W_]", "", name.lower()) for name in names]
    for counts, categories, first in _HEADERS:
        wanted = ["label", *(f"{counts}{first + n}" for n in range(COUNTS))]
        wanted += [f"{categories}{first + n}" for n in range(CATEGORIES)]
        if all(cells.count(name) == 1 for name in wanted):
            return [cells.index(name) for name in wanted]
    return None


def _numbered_columns(names: Sequence[str]) -> list[int] | None:
    """Return each field's column, if they are named as pandas or Spark name those of plain text."""
    for prefix in ("", "_c"):
        wanted = [f"{prefix}{number}" for number in range(len(NAMES))]
        if sorted(name for name in names if not name.startswith("__index")) == sorted(wanted):
            return list(map(names.index, wanted))
    return None


def _text_records(path: Path) -> Iterator[Callable[[], Record]]:
    """Yield, for each line of data, the function that parses it."""
    lines = read_lines(path)
    opening = list(islice(lines, _LINES_BEFORE_DATA))
    start, separator, columns, width = _find_table(path, opening)
    header = opening[start - 1] if start else None  # It comes again in joined files.
    for number, line in enumerate(chain(opening[start:], lines), start + 1):
        if (
            line.strip(f' \r\n"{separator}')
            and not is_comment(line)
            and line.lstrip("\ufeff") != header
        ):
            yield partial(_parse, path, number, line, separator, columns, width)


def _find_table(path: Path, lines: list[str]) -> tuple[int, str, list[int], int]:
    """Return the first line of data, the separator, each field's column and the row's width."""
    for index, line in enumerate(lines):
        separator = max(_SEPARATORS, key=line.count)
        cells = [re.sub(r"[\W_]", "", cell.lower()) for cell in split_line(line, separator)]
        if columns := _find_columns(cells):
            return index + 1, separator, columns, len(cells)
        if len(cells) > 1 and cells[0].isdigit() and line[0] in '01"\t ':
            return index, separator, list(range(len(NAMES))), len(NAMES)
        if sum(map(bool, cells)) > COUNTS and not is_comment(line):
            raise DataError(
                f"{path}, line {index + 1}: a header must name label, I1 to I13 and C1 to C26 "
                f"once each, and a record must begin with its label, 0 or 1"
            )
    raise DataError(
        f"{path} does not look like Criteo's clicks: a line needs a label, 13 integers and 26 hex "
        f"categories, with tabs or commas between them"
    )


def _parse(
    path: Path, number: int, line: str, separator: str, columns: list[int], width: int
) -> Record:
    cells = split_line(line, separator)
    try:
        if len(cells) <= max(columns) or any(cells[width:]):
            raise ValueError(f"it has {len(cells)} fields, not {width} (empty last ones count)")
        if not line.endswith("\n") and 0 < len(cells[-1]) < 8 and columns[-1] == len(cells) - 1:
            raise ValueError("the file ends within its last category")
        label, *rest = (cells[column] for column in columns)
        return _record(label, rest)
    except ValueError as error:
        raise DataError(
            f"{path}, line {number}: {line.strip()[:40]!r} is not a click record, because "
            f"{error}; mend or remove the line"
        ) from None


def _record(label: str, rest: Sequence[str | float]) -> Record:
    if label not in ("0", "1") and not re.fullmatch(r"[01][.,]0+", label):
        raise ValueError(f"its label {label[:40]!r} is not 0 or 1")
    counts = list(map(_count, NAMES[1 : 1 + COUNTS], rest))
    return int(label[0]), counts, list(map(_category, NAMES[1 + COUNTS :], rest[COUNTS:]))


def _count(name: str, text: str | float) -> float:
    if not isinstance(text, str):
        return text
    if not text or text.lower() in ("nan", "na", "null"):
        return math.nan
    check_number_length(name, text)
    if _COUNT.fullmatch(text):
        value = int(text.replace(",", ".").partition(".")[0])
    elif grouped := _GROUPED_COUNT.fullmatch(text):
        value = int(re.sub(r"[^-\d]", "", grouped[1]))
    else:
        raise ValueError(f"its {name} {text!r} is not a plain whole number")
    return int(math.copysign(min(abs(value), 2**53), value))


def _category(name: str, text: str | float) -> int:
    if not isinstance(text, str):
        if isinstance(text, float) and not (text.is_integer() and abs(text) <= 2**53):
            raise ValueError(f"its {name} {text!r} is a float that is not exactly an integer")
        return (int(text) + 2**63) % 2**64 - 2**63
    if _CATEGORY.fullmatch(text):
        return int(text, 16)
    if not text or text.lower() in ("nan", "na", "null"):
        return MISSING
    raise ValueError(
        f"its {name} {text[:40]!r} is not up to 8 hex digits (a spreadsheet may have made it a "
        f"number)"
    )
