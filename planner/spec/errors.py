"""The planner's error, and the wording that its messages share."""

import difflib
import math
from collections.abc import Iterable


class PlannerError(ValueError):
    """A plan is invalid, or no plan meets the constraints."""


def format_bytes(count: float) -> str:
    """Return a size as people read it: exact below a mebibyte, rounded above."""
    for unit, size in (("PiB", 2**50), ("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20)):
        if count >= size:
            return f"{count / size:,.1f} {unit}"
    return f"{round(count):,} B"


def suggest(name: str, known: Iterable[str]) -> str:
    """Return the end of a message about an unknown name: the nearest name, or the choices."""
    names = sorted(known)
    if nearest := difflib.get_close_matches(str(name), names, n=1):
        return f"did you mean {nearest[0]!r}?"
    more = f" and {len(names) - 8} more" if len(names) > 8 else ""
    return f"the choices are {names[:8]}{more}"


def require_count(name: str, value: object, *, least: int = 1, most: float = math.inf) -> None:
    """Raise unless `value` is an integer from `least` to `most`."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < least:
        raise PlannerError(f"{name} must be an integer of at least {least}, got {value!r}")
    if value.__index__() > most:
        raise PlannerError(f"{name} is past the limit of {most:,}: {value.__index__():,}")


def printable(text: str) -> str:
    """Return text with its control characters shown as escapes."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
