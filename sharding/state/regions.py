"""Which boxes of a table's tensors a piece stands for."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from torch import Tensor

from planner.spec.placement import Piece
from sharding.state.boxes import Box, Part


class Region(NamedTuple):
    """A box that a rank holds. A rank's regions lie side by side along the last dimension."""

    box: Box
    is_primary: bool


def table_regions(
    piece: Piece, dim: int, shape: Sequence[int], packing: int = 1
) -> tuple[Region, ...]:
    """Return a piece's regions of a table of `dim` columns, or of its state, of whole `shape`.

    What belongs to a row as a whole is kept by every piece of that row: a row-wise accumulator, or
    a scale and bias after the columns. The piece with column 0 speaks for it. Likewise a byte of
    `packing` codes is kept by every piece that has one of them, and the first speaks for it.
    """
    leads = piece.cols[0].start == 0
    if len(shape) == 1:
        return (Region((piece.rows,), leads),)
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
    add(-(-dim // packing), shape[1], leads)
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
