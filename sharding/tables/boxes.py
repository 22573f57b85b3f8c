"""Boxes within a tensor: which of them a table's piece holds, and copying where they overlap."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise, product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from planner.spec.placement import Piece, format_range

Box = tuple[range, ...]


class Part(NamedTuple):
    """A box of a tensor, and the array or tensor that holds its values.

    Attributes:
        is_primary: False where the values are a copy, and another rank saves and sends them.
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


def take_rows(source: Tensor, rows: Tensor) -> Tensor:
    """Return a copy of some rows of a tensor, on CPU."""
    if type(source) is not Tensor:
        return source[rows].cpu()
    return source.index_select(0, rows.to(source.device)).cpu()


def put_rows(target: Tensor, rows: Tensor, values: Tensor) -> None:
    """Give some distinct rows of a tensor new values of its type."""
    if type(target) is Tensor and target.is_cpu and target[:1].is_contiguous():
        # NumPy moves whole rows, and torch a value at a time and only in some types.
        row_bytes(target)[rows.numpy()] = row_bytes(values.contiguous())
        torch.autograd.graph.increment_version(target)
    else:
        target[rows.to(target.device)] = values.to(target.device)


def row_bytes(values: Tensor) -> Any:
    """Return a CPU tensor whose rows are contiguous as a uint8 array, `[rows, bytes]`."""
    shape = len(values), math.prod(values.shape[1:])
    return values.as_strided(shape, (values.stride(0), 1)).view(torch.uint8).numpy()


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


class Region(NamedTuple):
    """A box that a rank holds. A rank's regions lie side by side along the last dimension."""

    box: Box
    is_primary: bool


def table_regions(
    piece: Piece, dim: int, shape: Sequence[int], packing: int = 1
) -> tuple[Region, ...]:
    """Return a piece's regions of a table of `dim` columns, or of its state, of whole `shape`.

    What belongs to a row as a whole is kept by every piece of that row: a row-wise accumulator, or
    a scale and bias after the columns. The piece with column 0 has the primary copy. Likewise a
    byte of `packing` codes is kept by every piece that has one of them, and the first is primary.
    """
    has_column_0 = piece.cols[0].start == 0
    if len(shape) == 1:
        return (Region((piece.rows,), has_column_0),)
    spans: list[tuple[range, bool]] = []

    def add(start: int, stop: int, is_primary: bool) -> None:
        last, was_primary = spans[-1] if spans else (range(0), None)
        if (start := max(start, last.stop)) < stop:
            if (last.stop, was_primary) == (start, is_primary):
                start = spans.pop()[0].start
            spans.append((range(start, stop), is_primary))

    for span in piece.cols:
        first = -(-span.start // packing)
        add(span.start // packing, first, is_primary=False)
        add(first, -(-span.stop // packing), is_primary=True)
    add(-(-dim // packing), shape[1], has_column_0)
    return tuple(Region((piece.rows, span), is_primary) for span, is_primary in spans)


def local_shape(regions: Sequence[Region]) -> tuple[int, ...]:
    """Return the shape of the tensor that holds `regions`."""
    return (*map(len, regions[0].box[:-1]), sum(len(region.box[-1]) for region in regions))


def split_parts(local: Tensor, regions: Sequence[Region]) -> list[Part]:
    """Return views of `local` for those of its regions that are not empty."""
    edges = pairwise(accumulate((len(region.box[-1]) for region in regions), initial=0))
    views = [local.detach()[..., start:stop] for start, stop in edges]
    pairs = zip(regions, views, strict=True)
    return [Part(box, view, is_primary) for (box, is_primary), view in pairs if all(box)]
