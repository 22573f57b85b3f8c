"""Partition specs, the patterns that give them to a model, and the rules that override them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from types import MappingProxyType
from typing import Any, Self

from torch.distributed.tensor import Placement, Replicate, Shard

from planner.spec.errors import suggest
from sharding.dense.meshes import PIPELINE_AXIS, require_axis

Axes = str | Sequence[str] | None


class PartitionSpec(tuple[Axes, ...]):
    """One entry for each dimension of a tensor: `None`, an axis that splits it, or several.

    The dimensions are torch's, so the weight of an `nn.Linear` is `[out, in]`.
    """

    __slots__ = ()

    def __new__(cls, *entries: Axes) -> Self:
        for entry in entries:
            names = entry if isinstance(entry, list | tuple) else [entry] * (entry is not None)
            if not all(isinstance(name, str) for name in names):
                raise TypeError(
                    f"an entry of a PartitionSpec is None, an axis name or a tuple of names, "
                    f"got {entry!r}"
                )
        spec = super().__new__(cls, (tuple(e) if isinstance(e, list) else e for e in entries))
        named = [axis for entry in spec for axis in axis_names(entry)]
        if twice := [axis for axis in named if named.count(axis) > 1]:
            raise ValueError(f"{spec} names the axis {twice[0]!r} twice; an axis splits only once")
        return spec

    def __getnewargs__(self) -> tuple[Any, ...]:
        return tuple(self)

    def __repr__(self) -> str:
        return f"PartitionSpec({', '.join(map(repr, self))})"


def axis_names(entry: Axes) -> tuple[str, ...]:
    """Return the axes of one entry."""
    return (entry,) if isinstance(entry, str) else tuple(entry or ())


def split_dims(spec: PartitionSpec) -> dict[str, int]:
    """Return the dimension that each axis of a spec splits."""
    return {axis: dim for dim, entry in enumerate(spec) for axis in axis_names(entry)}


def placements_of(spec: PartitionSpec, axes: Iterable[str]) -> tuple[Placement, ...]:
    """Return what a spec says of each of a mesh's axes."""
    dims = split_dims(spec)
    return tuple(Shard(dims[axis]) if axis in dims else Replicate() for axis in axes)


def check_length(spec: PartitionSpec, shape: Sequence[int], subject: str) -> None:
    """Raise unless a spec has an entry for each dimension."""
    if len(spec) != len(shape):
        raise ValueError(
            f"{subject} has {len(shape)} dimensions, {list(shape)}, but its {spec} has "
            f"{len(spec)}; give one entry for each, with None where it is not split"
        )


def check_axes(spec: PartitionSpec, axes: Iterable[str], subject: str) -> None:
    """Raise unless a mesh with `axes` can split a tensor by a spec."""
    for axis in split_dims(spec):
        require_axis(axis, axes, f"the {spec} of {subject}")
        if axis == PIPELINE_AXIS:
            raise ValueError(
                f"the {spec} of {subject} names {axis!r}, which splits layers and not tensors; "
                f"use Strategy(pipeline_schedule=...)"
            )


@dataclass(frozen=True, slots=True)
class Specs:
    """Specs by path pattern, where `*` stays within a name and `**` is any number of names.

    A later pattern overrides an earlier one, and so does the right side of `|`.

    Attributes:
        params: A pattern that matches a module stands for its `weight`, and gives its `bias` the
            first entry. Parameters without a spec are replicated.
        outputs: How a module's result is laid out. It never changes the values.
    """

    params: Mapping[str, PartitionSpec] = field(default_factory=dict)
    outputs: Mapping[str, PartitionSpec] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in ("params", "outputs"):
            given = getattr(self, name)
            for pattern, spec in given.items():
                if not isinstance(pattern, str) or not isinstance(spec, tuple | list):
                    raise TypeError(
                        f"{name} maps path patterns to PartitionSpecs, got {pattern!r}: {spec!r}"
                    )
            specs = {pattern: PartitionSpec(*spec) for pattern, spec in given.items()}
            object.__setattr__(self, name, MappingProxyType(specs))

    def __or__(self, other: "Specs") -> "Specs":
        pairs = (self.params, other.params), (self.outputs, other.outputs)
        return Specs(*({p: s for p, s in a.items() if p not in b} | dict(b) for a, b in pairs))

    def __reduce__(self) -> Any:
        return Specs, (dict(self.params), dict(self.outputs))


@dataclass(frozen=True, slots=True)
class MeshRule:
    """The mesh, and specs to override, for the backends whose whole name matches a regex."""

    pattern: str
    mesh: Mapping[str, int] | None = None
    specs: Specs = field(default_factory=Specs)

    def __post_init__(self) -> None:
        if not isinstance(self.specs, Specs):
            raise TypeError(f"a rule's specs must be Specs, got {type(self.specs).__name__}")
        try:
            re.compile(self.pattern)
        except re.error as error:
            raise ValueError(f"the rule {self.pattern!r} is not a regex: {error}") from None


def first_rule(rules: Iterable[MeshRule], backend: str) -> MeshRule | None:
    """Return the first rule that matches all of `backend`."""
    return next((rule for rule in rules if re.fullmatch(rule.pattern, backend)), None)


def find_paths(pattern: str, paths: Iterable[str], kind: str) -> list[str]:
    """Return the paths that match a pattern, or raise if none does."""
    paths, parts = list(paths), _names(pattern)
    if found := [path for path in paths if _matches(parts, _names(path))]:
        return found
    raise ValueError(f"the pattern {pattern!r} matches no {kind}; {suggest(pattern, paths)}")


def _names(path: str) -> list[str]:
    return path.split(".") if path else []


def _matches(pattern: Sequence[str], names: Sequence[str]) -> bool:
    if not pattern:
        return not names
    if pattern[0] == "**":
        return any(_matches(pattern[1:], names[skip:]) for skip in range(len(names) + 1))
    return bool(names) and fnmatchcase(names[0], pattern[0]) and _matches(pattern[1:], names[1:])
