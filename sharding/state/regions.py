"""Which boxes of a table's tensors a piece stands for."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from planner.placement import Piece
from sharding.state.boxes import Box, Part


class Region(NamedTuple):
    """A box that a rank holds. A rank's regions lie side by side along the last dimension."""

    box: Box
    is_primary: bool


def table_regions(piece: Piece, dim: int, shape: Sequence[int]) -> tuple[Region, ...]:
    """Return a piece's regions of a table of `dim` columns, or of its state, of whole `shape`.

    What belongs to a row as a whole is kept by every piece of that row: a row-wise accumulator, or
    a scale and bias after the columns. The piece with column 0 speaks for it.
    """
    leads = piece.cols[0].start == 0
    if len(shape) == 1:
        return (Region((piece.rows,), leads),)
    regions = tuple(Region((piece.rows, span), True) for span in piece.cols)
    tail = range(dim, shape[1])
    return (*regions, Region((piece.rows, tail), leads)) if tail else regions


def local_shape(regions: Sequence[Region]) -> tuple[int, ...]:
    """Return the shape of the tensor that holds `regions`."""
    return (*map(len, regions[0].box[:-1]), sum(len(region.box[-1]) for region in regions))


def split_parts(local: Tensor, regions: Sequence[Region]) -> list[Part]:
    """Return views of `local` for those of its regions that are not empty."""
    views = local.detach().split([len(region.box[-1]) for region in regions], dim=-1)
    pairs = zip(regions, views, strict=True)
    return [Part(box, view, is_primary) for (box, is_primary), view in pairs if all(box)]
