"""Boxes within a tensor of any number of dimensions, and copying between those that overlap."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import product
from typing import Any, NamedTuple

from planner.spec.placement import format_range

Box = tuple[range, ...]


class Part(NamedTuple):
    """A box of a tensor, and the array or tensor that holds its values.

    Attributes:
        is_primary: False where the values are a copy, and another rank speaks for them.
    """

    box: Box
    values: Any
    is_primary: bool = True


def whole_box(shape: Sequence[int]) -> Box:
    """Return the box that is all of a tensor."""
    return tuple(map(range, shape))


def box_shape(box: Box) -> tuple[int, ...]:
    """Return the shape of a box's values."""
    return tuple(map(len, box))


def volume(box: Box) -> int:
    """Return the number of values in a box."""
    return math.prod(map(len, box))


def format_box(box: Box) -> str:
    """Return a box in half-open notation."""
    if len(box) == 2:
        return f"rows {format_range(box[0])} x columns {format_range(box[1])}"
    return "rows " * (len(box) == 1) + " x ".join(map(format_range, box)) or "the value"


def intersect(first: Box, second: Box) -> Box | None:
    """Return the box that lies in both, or `None` if they share no value."""
    common = tuple(
        range(max(a.start, b.start), min(a.stop, b.stop))
        for a, b in zip(first, second, strict=True)
    )
    return common if all(common) else None


def index_within(inner: Box, outer: Box) -> tuple[Any, ...]:
    """Return the index that picks `inner` from the values of `outer`, as a view."""
    pairs = zip(inner, outer, strict=True)
    return (*(slice(a.start - b.start, a.stop - b.start) for a, b in pairs), ...)


def copy_overlaps(targets: Iterable[Part], sources: Sequence[Part]) -> None:
    """Copy into each target whatever the sources have of its box."""
    for target, source in product(targets, sources):
        if (common := intersect(target.box, source.box)) is not None:
            values = source.values[index_within(common, source.box)]
            target.values[index_within(common, target.box)] = values


def tiles(boxes: Sequence[Box], whole: Box) -> bool:
    """Whether every value of `whole` lies in exactly one of `boxes`, and they hold no others."""
    # A box is a signed sum of the orthants at its corners, so two sets of boxes cover each value
    # equally often exactly when their corners cancel. That needs no comparison of pairs.
    boxes = [box for box in boxes if all(box)]
    if not all(whole):
        return not boxes
    cut = [axis for axis, span in enumerate(whole) if any(box[axis] != span for box in boxes)]
    corners: Counter[tuple[int, ...]] = Counter()
    for box, sign in [(whole, -1), *((box, 1) for box in boxes)]:
        for ends in product((False, True), repeat=len(cut)):
            spans = zip((box[axis] for axis in cut), ends, strict=True)
            corner = tuple(span.stop if end else span.start for span, end in spans)
            corners[corner] += sign * (-1) ** sum(ends)
    return not any(corners.values())
