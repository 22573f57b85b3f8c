"""A tensor's layout over a mesh of ranks, as the converter is told it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from operator import index
from typing import Any

import numpy as np

from sharding.state.boxes import Box

_FIELDS = ("process_shape", "process_group", "dims_mapping")


@dataclass(frozen=True, slots=True)
class MeshLayout:
    """The ranks of a mesh in row-major order, and the mesh axis, or -1, that splits each dim."""

    process_shape: tuple[int, ...]
    process_group: tuple[int, ...]
    dims_mapping: tuple[int, ...]

    def __post_init__(self) -> None:
        shape, ranks, mapping = (list(getattr(self, name)) for name in _FIELDS)
        if min(shape, default=1) < 1 or math.prod(shape) != len(ranks):
            raise ValueError(f"process_shape {shape} does not hold the {len(ranks)} ranks {ranks}")
        if len(set(ranks)) < len(ranks):
            raise ValueError(f"process_group {ranks} names a rank twice")
        axes = [axis for axis in mapping if axis != -1]
        if len(set(axes)) < len(axes) or not set(axes) <= set(range(len(shape))):
            raise ValueError(
                f"dims_mapping {mapping} must give each dim -1, or its own axis of the "
                f"{len(shape)} in process_shape {shape}"
            )

    @classmethod
    def read(cls, fields: Any) -> "MeshLayout":
        """Return the layout that a strategy's entry describes. Other fields are ignored."""
        if not isinstance(fields, Mapping) or not all(name in fields for name in _FIELDS):
            raise ValueError(f"a layout must be a dict of {', '.join(_FIELDS)}; got {fields!r}")
        try:
            return cls(*(tuple(map(index, fields[name])) for name in _FIELDS))
        except TypeError:
            raise ValueError(f"a layout's fields must be lists of integers: {fields!r}") from None

    def blocks(self, position: int) -> tuple[int, ...]:
        """Return which block along each dim the rank at this position in the group holds."""
        coordinates = np.unravel_index(position, self.process_shape)
        return tuple(0 if axis == -1 else int(coordinates[axis]) for axis in self.dims_mapping)

    def even_box(self, shape: Sequence[int], position: int) -> Box:
        """Return a rank's box when blocks are `ceil(size / count)` long, as a DTensor's are."""
        box = []
        for size, axis, block in zip(shape, self.dims_mapping, self.blocks(position), strict=True):
            length = size if axis == -1 else -(-size // self.process_shape[axis])
            box.append(range(min(block * length, size), min((block + 1) * length, size)))
        return tuple(box)

    def boxes_of(self, shapes: Sequence[Sequence[int]]) -> list[Box]:
        """Return where pieces of these shapes, one a rank, lie. They may be of any uneven sizes."""
        if len(shapes) != len(self.process_group):
            raise ValueError(
                f"there are {len(shapes)} pieces for the {len(self.process_group)} ranks "
                f"{list(self.process_group)}; give every rank's piece, in that order"
            )
        blocks = [self.blocks(position) for position in range(len(shapes))]
        lengths: list[dict[int, int]] = [{} for _ in self.dims_mapping]
        for rank, shape, own in zip(self.process_group, shapes, blocks, strict=True):
            self.check_dims(shape)
            for dim, (size, block) in enumerate(zip(shape, own, strict=True)):
                if (known := lengths[dim].setdefault(block, size)) != size:
                    raise ValueError(
                        f"rank {rank}'s piece is {list(shape)}, but under dims_mapping "
                        f"{list(self.dims_mapping)} its dim {dim} must be {known}, like another's"
                    )
        spans = [
            [range(*edges) for edges in pairwise(accumulate(each.values(), initial=0))]
            for each in lengths
        ]
        return [tuple(spans[dim][block] for dim, block in enumerate(own)) for own in blocks]

    def check_dims(self, shape: Sequence[int]) -> None:
        """Raise unless the layout is for a tensor with as many dims as `shape`."""
        if len(shape) != len(self.dims_mapping):
            raise ValueError(
                f"dims_mapping {list(self.dims_mapping)} needs an entry for each dim of "
                f"{list(shape)}"
            )
