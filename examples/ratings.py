"""Users' histories: read from a MovieLens ratings file, or generated."""

import argparse
import csv
import gzip
import io
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import chain, islice
from pathlib import Path

import numpy as np

_SEPARATORS = ("::", "\t", ";", ",", "|", " ")
_COLUMN_NAMES = {
    "user": {"userid", "user"},
    "item": {"movieid", "itemid", "movie", "item"},
    "time": {"timestamp", "time"},
}
_LINES_BEFORE_DATA = 20
_LEAST_RATINGS = 3
# Below the csv module's limit on a field.
_MAX_LINE_LENGTH = 2**16
_MAX_NUMBER_LENGTH = 100


class DataError(ValueError):
    """A file cannot be read as data of its kind."""


@dataclass(frozen=True)
class Histories:
    """Each user's items in time order. `item_ids` ascend, and `item_names` go with them."""

    sequences: list[np.ndarray]
    user_ids: list[int]
    item_names: list[str]
    source: str
    item_ids: np.ndarray


def read_histories(path: Path, *, raw_ids: bool = False) -> Histories:
    """Read user, item, rating and time, by header or in that order. Ratings' values are not used.

    Ratings made in the same second are ordered by item id, so the order of lines does not matter.
    Items are numbered from 0, unless they keep their `raw_ids`.
    """
    by_user: dict[int, list[tuple[float, int]]] = defaultdict(list)
    for user, item, time in _read_ratings(path):
        by_user[user].append((time, item))
    users = sorted(user for user, rated in by_user.items() if len(rated) >= _LEAST_RATINGS)
    if not users:
        raise DataError(f"{path} has no user with {_LEAST_RATINGS} or more ratings to learn from")
    ordered = [[item for _, item in sorted(by_user[user])] for user in users]
    items = sorted({item for own in ordered for item in own})
    if raw_ids:
        sequences, ids = [_as_int64(path, own) for own in ordered], _as_int64(path, items)
        items, ids = [items[place] for place in ids.argsort()], np.sort(ids)
        if (ids[1:] == ids[:-1]).any():
            raise DataError(f"{path} has signed and unsigned item ids with the same 64 bits")
    else:
        rows, ids = {item: row for row, item in enumerate(items)}, np.arange(len(items))
        sequences = [np.array([rows[item] for item in own]) for own in ordered]
    source, short = path.name, len(by_user) - len(users)
    source += f" (without {short} users who have under {_LEAST_RATINGS} ratings)" * bool(short)
    titles = _read_titles(path.with_name("movies.csv"))
    names = [titles.get(str(item), f"item {item}") for item in items]
    return Histories(sequences, users, names, source, ids)


def _as_int64(path: Path, items: list[int]) -> np.ndarray:
    """Return signed or unsigned 64-bit ids as int64."""
    if outside := [item for item in items if not -(2**63) <= item < 2**64]:
        raise DataError(
            f"{path} has item id {outside[0]}, which does not fit in 64 bits; number the items"
        )
    return np.array([item % 2**64 for item in items], np.uint64).view(np.int64)


def generate_histories(
    seed: int, users: int = 2000, items: int = 2000, *, raw_ids: bool = False
) -> Histories:
    """Return histories in which an item is mostly followed by one of its own three successors."""
    generator = np.random.default_rng(seed)
    popularity = 1 / np.arange(10, items + 10)
    successors = generator.integers(items, size=(items, 3))
    walks = generator.choice(items, size=(users, 60), p=popularity / popularity.sum())
    for step in range(1, walks.shape[1]):
        follows = successors[walks[:, step - 1], generator.integers(3, size=users)]
        walks[:, step] = np.where(generator.random(users) < 0.7, follows, walks[:, step])
    lengths = generator.integers(10, walks.shape[1], size=users)
    # As in ratings, a user meets an item once.
    sequences = [np.array([*dict.fromkeys(w[:n])]) for w, n in zip(walks, lengths, strict=True)]
    ids = np.sort(generator.integers(-(2**63), 2**63, items)) if raw_ids else np.arange(items)
    names, source = [f"item {item}" for item in ids], "generated histories (not real data)"
    return Histories([ids[each] for each in sequences], list(range(users)), names, source, ids)


def local_path(text: str) -> Path:
    """Return a path given on the command line. `Path` would take a URL for a folder's name."""
    if re.match(r"[\w+.:-]{2,}://", text):
        raise argparse.ArgumentTypeError(
            f"{text!r} is a URL; mount the storage, or use a local path and copy the files"
        )
    return Path(text)


def at_least(least: int) -> Callable[[str], int]:
    """Return what reads a whole number from the command line."""

    def integer(text: str) -> int:
        if not least <= int(text) < 2**63:
            raise argparse.ArgumentTypeError(f"it must be at least {least}, and fit in 63 bits")
        return int(text)

    return integer


def read_lines(path: Path) -> Iterator[str]:
    """Yield a file's lines, or raise `DataError`."""
    try:
        with _open_text(path) as file:
            for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE_LENGTH + 1), ""), 1):
                if len(line) > _MAX_LINE_LENGTH:
                    raise DataError(
                        f"{path}, line {number}: it is longer than {_MAX_LINE_LENGTH:,} "
                        f"characters; the file needs one record a line"
                    )
                yield line
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"cannot read {path}: {error}") from error


def _open_text(path: Path) -> io.TextIOWrapper:
    """Return a file's text, whether it is gzipped, UTF-8 or UTF-16."""
    with path.open("rb") as file:
        is_gzip = file.read(2) == b"\x1f\x8b"
    raw = gzip.open(path) if is_gzip else path.open("rb")  # noqa: SIM115
    is_wide = raw.read(2) in (b"\xff\xfe", b"\xfe\xff")
    raw.seek(0)
    return io.TextIOWrapper(raw, "utf-16" if is_wide else "utf-8-sig", errors="replace")


def _read_ratings(path: Path) -> Iterator[tuple[int, int, float]]:
    lines = read_lines(path)
    opening = list(islice(lines, _LINES_BEFORE_DATA))
    start, separator, columns = _find_table(path, opening)
    width = None
    for number, line in enumerate(chain(opening[start:], lines), start + 1):
        cells = split_line(line, separator)
        if not any(cells) or is_comment(line):
            continue
        width = width or len(cells)
        try:
            if len(cells) <= max(columns) or any(cells[width:]):
                raise ValueError(f"it has {len(cells)} fields")
            user, item, time = (cells[column] for column in columns)
            sign = -1 if re.match(r"-\d", item) else 1
            yield _whole("user", user), sign * _whole("item", item[sign < 0 :]), _seconds(time)
        except ValueError as error:
            raise DataError(
                f"{path}, line {number}: {line.strip()[:80]!r} is not a rating, because "
                f"{error}; mend or remove the line"
            ) from None


def _find_table(path: Path, lines: list[str]) -> tuple[int, str, list[int]]:
    """Return the first line of data, the separator, and the user, item and time columns."""
    for index, line in enumerate(lines):
        for separator in _SEPARATORS:
            cells = split_line(line, separator)
            names = [re.sub("[^a-z]", "", cell.lower()) for cell in cells]
            found = [[i for i, n in enumerate(names) if n in own] for own in _COLUMN_NAMES.values()]
            if all(len(columns) == 1 for columns in found):
                return index + 1, separator, [columns[0] for columns in found]
            if len(cells) == 4 and cells[0].isdigit() and cells[1].removeprefix("-").isdigit():
                if any(len(split_line(earlier, separator)) == 4 for earlier in lines[:index]):
                    break  # That may be a header with other names, in another order.
                return index, separator, [0, 1, 3]
    raise DataError(
        f"{path} does not look like MovieLens ratings: it needs a header that names userId, "
        f"movieId and timestamp once each, or no header and the columns user, item, rating, time"
    )


def split_line(line: str, separator: str) -> list[str]:
    """Return a line's cells, without quotes and padding."""
    if '"' in line and len(separator) == 1:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    else:
        cells = line.split(None if separator == " " else separator)
    return [cell.strip() for cell in cells]


def is_comment(line: str) -> bool:
    """Whether a line begins with a "#" that is not a spreadsheet's error, such as "#DIV/0!"."""
    return line.startswith("#") and not re.match("#[A-Z]+[/!?]", line)


def check_number_length(name: str, text: str) -> None:
    """Raise `ValueError` if a cell is too long to be a number."""
    if len(text) > _MAX_NUMBER_LENGTH:
        raise ValueError(f"its {name} is longer than {_MAX_NUMBER_LENGTH} characters")


def _whole(name: str, text: str) -> int:
    check_number_length(name, text)
    # "1.000" is left out on purpose: it is one thousand in half the world.
    if text.isdecimal() or re.fullmatch(r"\d+[.,]00?", text):
        return int(text) if text.isdecimal() else int(re.split("[.,]", text)[0])
    if re.fullmatch(r"\d{1,3}(,\d{3})+|\d{1,3}(\s\d{3})+|\d{1,3}(\.\d{3}){2,}", text):
        return int(re.sub(r"\D", "", text))
    raise ValueError(f"its {name} {text!r} is not a plain whole number")


def _seconds(text: str) -> float:
    check_number_length("time", text)
    if re.fullmatch(r"\d+(\.\d+)?", text):
        return float(text)
    if not re.match(r"\d{4}-\d\d-\d\d", text):
        return _whole("time (seconds, or a date like 2001-12-31 23:59:59)", text)
    moment = datetime.fromisoformat(text)
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _read_titles(path: Path) -> dict[str, str]:
    """Return titles by movie id if the data set's `movies.csv` is there. They are only printed."""
    if not path.is_file():
        return {}
    rows = (split_line(line, ",") for line in read_lines(path))
    return {cells[0]: cells[1] for cells in rows if len(cells) > 1}
