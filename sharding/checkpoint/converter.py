"""Converting the shards of tensors from one mesh layout to another, in memory."""

import math
import operator
import os
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch.distributed as dist
from torch import Tensor

from sharding.checkpoint.format import raw_bytes
from sharding.checkpoint.load_plan import apply_renames
from sharding.tables.boxes import Box, Part, box_shape, copy_overlaps, index_within, intersect

_FIELDS = ("process_shape", "process_group", "dims_mapping")


class Converted(dict[str, Any]):
    """A rank's pieces by name.

    Attributes:
        missing_keys: The names of the new layout that got no values.
        unexpected_keys: The saved names that went unused.
        renamed: The saved name behind each name that had another.
    """

    missing_keys: list[str]
    unexpected_keys: list[str]
    renamed: dict[str, str]


class Converter:
    """Converts between layouts, with no communication and without building any whole tensor.

    A strategy maps each name to `process_shape` (a mesh), `process_group` (its ranks, row-major)
    and `dims_mapping` (for each dim, the mesh axis that splits it, or -1).

    Args:
        tensors: For each name, the arrays or tensors of all ranks, in the old `process_group`'s
            order. Their sizes may be uneven.
    """

    def __init__(
        self,
        tensors: Mapping[str, Sequence[Any]],
        pre_strategy: Mapping[str, Mapping[str, Any]],
        cur_strategy: Mapping[str, Mapping[str, Any]],
    ) -> None:
        given = {"tensors": tensors, "pre_strategy": pre_strategy, "cur_strategy": cur_strategy}
        for name, value in given.items():
            if name != "cur_strategy" and (
                value is None or (isinstance(value, Mapping) and not value)
            ):
                raise ValueError(f"{name} is empty, so there is nothing to convert")
            if not isinstance(value, Mapping):
                raise TypeError(f"{name} must be a dict by tensor name, got {type(value).__name__}")
        self._tensors = dict(tensors)
        self._old = _read_strategy("pre_strategy", pre_strategy)
        self._new = _read_strategy("cur_strategy", cur_strategy)

    def convert(
        self,
        strict: bool = True,
        rank: int | None = None,
        *,
        rename: Mapping[str, str] | None = None,
    ) -> Converted:
        """Return copies of a rank's pieces under the new layout, cut as a DTensor's would be.

        Args:
            strict: Raise unless both layouts and the tensors have the same names. If false, a new
                name takes the one unused old name that differs only in a last `_<number>`, and
                whatever is left is skipped, with a warning.
            rank: Defaults to this process's.
            rename: From old names, or their prefixes, to new ones, as in `load`.
        """
        if rank is None:
            rank = dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))
        saved = list(self._old | self._tensors)
        renamed = apply_renames(saved, rename)
        whole = {
            new: old for new, old in renamed.items() if old in self._old and old in self._tensors
        }
        sources = {name: whole[name] for name in self._new if name in whole}
        if not strict:
            spare = {new: old for new, old in whole.items() if new not in self._new}
            sources |= _match_numbered_names(
                [name for name in self._new if name not in renamed], spare
            )
        result, used = Converted(), set(sources.values())
        result.missing_keys = [name for name in self._new if name not in sources]
        result.unexpected_keys = [name for name in saved if name not in used]
        result.renamed = {new: old for new, old in sources.items() if new != old}
        if problems := self._describe(result):
            if strict:
                raise ValueError(f"{problems}; use rename=, or strict=False to skip them")
            warnings.warn(f"skipped: {problems}", stacklevel=2)
        for name in (name for name in self._new if name in sources):
            old = sources[name]
            try:
                result[name] = _convert(self._tensors[old], self._old[old], self._new[name], rank)
            except (TypeError, ValueError) as error:
                raise type(error)(f"tensor {name!r}: {error}") from None
        return result

    def _describe(self, result: Converted) -> str:
        unused = result.unexpected_keys
        kinds = {
            "have a new layout but no old tensor": result.missing_keys,
            "have an old layout but no pieces": [n for n in unused if n not in self._tensors],
            "have pieces but no old layout": [n for n in unused if n not in self._old],
            "have no new layout": [n for n in unused if n in self._tensors and n in self._old],
        }
        return "; ".join(f"{names} {kind}" for kind, names in kinds.items() if names)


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
            return cls(*(tuple(map(operator.index, fields[name])) for name in _FIELDS))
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


def _read_strategy(what: str, strategy: Mapping[str, Any]) -> dict[str, MeshLayout]:
    layouts = {}
    for name, fields in strategy.items():
        try:
            layouts[name] = MeshLayout.read(fields)
        except ValueError as error:
            raise ValueError(f"{what}[{name!r}]: {error}") from None
    return layouts


def _match_numbered_names(wanted: Sequence[str], spare: Mapping[str, str]) -> dict[str, str]:
    """Pair names that differ only in a last `_<number>`, or raise if there is a choice."""
    stems: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, names in enumerate((wanted, spare)):
        for name in names:
            stem, _, suffix = name.rpartition("_")
            # `user_emb.weight` is not a later `user_bias.weight`, nor `fc.w_ih` a later `fc.w_hh`.
            if stem and suffix.isdigit():
                stems[stem][side].append(name)
    pairs: dict[str, str] = {}
    for new, old in stems.values():
        if new and old and len(new) + len(old) > 2:
            raise ValueError(f"matching {new} with {old} is ambiguous; pair them with rename=")
        pairs |= {name: spare[source] for name, source in zip(new, old, strict=False)}
    return pairs


def _convert(pieces: Sequence[Any], old: MeshLayout, new: MeshLayout, rank: int) -> Any:
    pieces = _check_pieces(pieces)
    boxes = old.boxes_of([piece.shape for piece in pieces])
    shape = [max(box[dim].stop for box in boxes) for dim in range(len(old.dims_mapping))]
    new.check_dims(shape)
    if rank not in new.process_group and max(new.dims_mapping, default=-1) >= 0:
        raise ValueError(
            f"rank {rank} is not in the new process_group {list(new.process_group)}; give rank="
        )
    position = new.process_group.index(rank) if rank in new.process_group else 0
    box = boxes[position] if new == old else new.even_box(shape, position)
    first = pieces[0]
    values: Any
    if isinstance(first, Tensor):
        values = first.new_empty(box_shape(box))
    else:
        values = np.empty(box_shape(box), first.dtype)
    copy_overlaps([Part(box, values)], _distinct_parts(pieces, boxes, old, box))
    return values


def _check_pieces(pieces: Any) -> list[Any]:
    kinds = (np.ndarray | np.generic, Tensor)
    if not isinstance(pieces, list | tuple) or not any(
        all(isinstance(piece, kind) for piece in pieces) for kind in kinds
    ):
        raise TypeError("its pieces must be a list of NumPy arrays, or a list of tensors")
    if len(dtypes := {str(piece.dtype) for piece in pieces}) > 1:
        raise ValueError(f"its pieces have different types: {sorted(dtypes)}")
    return [piece.detach() if isinstance(piece, Tensor) else np.asarray(piece) for piece in pieces]


def _distinct_parts(
    pieces: Sequence[Any], boxes: Sequence[Box], old: MeshLayout, wanted: Box
) -> list[Part]:
    """Return one piece for each box that meets `wanted`, or raise if its copies differ there."""
    first: dict[Box, int] = {}
    for position, (piece, box) in enumerate(zip(pieces, boxes, strict=True)):
        common = intersect(box, wanted)
        if common is None or first.setdefault(box, position) == position:
            continue
        pair = (each[index_within(common, box)] for each in (piece, pieces[first[box]]))
        if not np.array_equal(*(_bytes(each) for each in pair)):
            ranks = old.process_group
            raise ValueError(
                f"ranks {ranks[first[box]]} and {ranks[position]} should hold copies under "
                f"dims_mapping {list(old.dims_mapping)}, but their values differ; check the layout"
            )
    return [Part(box, pieces[position]) for box, position in first.items()]


def _bytes(values: Any) -> Any:
    if isinstance(values, Tensor):
        return raw_bytes(values)
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8)
