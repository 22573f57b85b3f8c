"""Partition specs, and matching them to a model's parameters and modules by path pattern."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from glob import escape
from types import MappingProxyType
from typing import Any, Self

from torch import Tensor, nn
from torch.distributed.tensor import Placement, Replicate, Shard

from planner.spec.errors import suggest
from sharding.dense.mesh import BATCH_AXES, PIPELINE_AXIS, require_axis
from sharding.tables.info import table_info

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


def transformer_specs(
    model: nn.Module,
    *,
    feed_forward: str | None = None,
    attention: str | None = None,
    batch_axes: Axes = BATCH_AXES,
    seq_axes: Axes = "seq",
    fsdp_axes: Axes = "fsdp",
    tp_axes: Axes = "model",
) -> Specs:
    """Return tensor-parallel and FSDP specs for a transformer's blocks.

    A block's last `nn.Linear` child is split over `tp_axes` by input feature and the others by
    output feature, so that the layers between them need no collective. Outputs are
    `[batch, length, features]`.

    Args:
        feed_forward: The path pattern of the feed-forward blocks.
        attention: That of the attention blocks, whose heads must divide by the size of `tp_axes`.
    """
    patterns = [pattern for pattern in (feed_forward, attention) if pattern is not None]
    if not patterns:
        raise ValueError("name the blocks by a pattern, as in feed_forward='blocks.*.ffn'")
    modules, params, outputs = dict(model.named_modules()), {}, {}
    for path in (path for each in patterns for path in find_paths(each, modules, "module")):
        children = modules[path].named_children()
        linears = [f"{path}.{n}".lstrip(".") for n, each in children if isinstance(each, nn.Linear)]
        if len(linears) < 2:
            raise ValueError(
                f"{type(modules[path]).__name__} at {path!r} has {len(linears)} nn.Linear among "
                f"its children, and the preset needs at least 2; build its projections from "
                f"nn.Linear, or leave it out"
            )
        for linear in linears:
            axes = (fsdp_axes, tp_axes) if linear == linears[-1] else (tp_axes, fsdp_axes)
            params[escape(linear)] = PartitionSpec(*axes)
            outputs[escape(linear)] = PartitionSpec(batch_axes, seq_axes, tp_axes)
    return Specs(params, outputs)


def axis_names(entry: Axes) -> tuple[str, ...]:
    """Return the axes of one entry."""
    return (entry,) if isinstance(entry, str) else tuple(entry or ())


def split_dims(spec: PartitionSpec) -> dict[str, int]:
    """Return the dimension that each axis of a spec splits."""
    return {axis: dim for dim, entry in enumerate(spec) for axis in axis_names(entry)}


def placements_of(spec: PartitionSpec, axes: Iterable[str]) -> tuple[Placement, ...]:
    """Return a spec as DTensor placements, one for each of a mesh's axes."""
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


def dense_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return all parameters but the tables, a tied one under each of its names."""
    named = model.named_parameters(remove_duplicate=False)
    return {name: param for name, param in named if not table_info(param)}


def resolve_params(
    model: nn.Module, specs: Specs, sizes: Mapping[str, int]
) -> dict[str, PartitionSpec]:
    """Return the spec of every dense parameter, without the axes of size 1."""
    params, chosen = dense_parameters(model), dict[int, PartitionSpec]()
    owners = {n.rpartition(".")[0]: n for n in params if n.rpartition(".")[2] == "weight"}
    for pattern, spec in specs.params.items():
        check_axes(spec, sizes, repr(pattern))
        for path in find_paths(pattern, [*owners, *params], "dense parameter, or module with one"):
            name = owners.get(path, path)
            check_length(spec, params[name].shape, f"parameter {name!r}")
            chosen[id(params[name])] = spec
            bias = params.get(f"{path}.bias".lstrip("."))
            if bias is not None and path in owners and bias.shape == params[name].shape[:1]:
                chosen[id(bias)] = PartitionSpec(*spec[:1])
    return {
        name: _without_unit_axes(chosen.get(id(param), PartitionSpec(*[None] * param.dim())), sizes)
        for name, param in params.items()
    }


def resolve_outputs(
    model: nn.Module, specs: Specs, sizes: Mapping[str, int]
) -> dict[str, PartitionSpec]:
    """Return the output spec of each module that has one."""
    paths = [path for path, each in model.named_modules() if has_forward(each)]
    chosen: dict[str, PartitionSpec] = {}
    for pattern, spec in specs.outputs.items():
        check_axes(spec, sizes, f"the output of {pattern!r}")
        chosen |= dict.fromkeys(find_paths(pattern, paths, "module with a forward"), spec)
    return chosen


def has_forward(module: nn.Module) -> bool:
    """Whether a module has a `forward`, as `nn.ModuleList` and its like have not."""
    return type(module).forward is not nn.Module.forward


def _without_unit_axes(spec: PartitionSpec, sizes: Mapping[str, int]) -> PartitionSpec:
    kept = [tuple(a for a in axis_names(entry) if sizes.get(a, 1) > 1) for entry in spec]
    return PartitionSpec(*(axes[0] if len(axes) == 1 else axes or None for axes in kept))


def uneven_dim(spec: PartitionSpec, param: Tensor, sizes: Mapping[str, int]) -> int | None:
    """Return a dimension that its axes do not divide. Only `fully_shard` pads, and only dim 0."""
    for dim, axes in enumerate(map(axis_names, spec)):
        is_padded = dim == 0 and set(axes) <= set(BATCH_AXES)
        if not is_padded and param.shape[dim] % math.prod(sizes[axis] for axis in axes):
            return dim
    return None


def max_norm_weight_ids(model: nn.Module) -> set[int]:
    """Return the ids of `max_norm` weights. If split, only a gathered copy would be changed."""
    return {
        id(each.weight)
        for each in model.modules()
        if isinstance(each, nn.Embedding | nn.EmbeddingBag) and each.max_norm
    }


def check_splits(
    model: nn.Module, specs: Mapping[str, PartitionSpec], sizes: Mapping[str, int]
) -> None:
    """Raise for a parameter that cannot be split as its spec says."""
    params, over_batch = dense_parameters(model), dict[frozenset[str], str]()
    renormalized = max_norm_weight_ids(model)
    fused = {
        id(param)
        for module in model.modules()
        if isinstance(module, nn.MultiheadAttention | nn.RNNBase)
        for param in module.parameters()
    }
    for name, spec in specs.items():
        param, subject = params[name], f"the {spec} of parameter {name!r}"
        if (dim := uneven_dim(spec, param, sizes)) is not None:
            ways = math.prod(sizes[axis] for axis in axis_names(spec[dim]))
            raise ValueError(
                f"{subject} splits {param.shape[dim]} values {ways} ways in dimension {dim}, which "
                f"is uneven; change the size or the mesh, or split another dimension"
            )
        axes = [set(axis_names(entry)) for entry in spec]
        if id(param) in fused and any(each - set(BATCH_AXES) for each in axes):
            raise ValueError(
                f"{subject} would split one of torch's fused attention or recurrent modules; "
                f"build it from nn.Linear, or split it only over {list(BATCH_AXES)}"
            )
        if any(axes) and id(param) in renormalized:
            raise ValueError(f"{subject} would lose the effect of max_norm; leave it unsplit")
        batch = [frozenset(own) for each in axes if (own := each & set(BATCH_AXES))]
        if len(batch) > 1:
            raise ValueError(f"{subject} has {BATCH_AXES} in two entries; put them in one")
        over_batch |= dict.fromkeys(batch, name)
    if len(over_batch) > 1:
        (a, first), (b, second), *_ = over_batch.items()
        raise ValueError(
            f"parameter {first!r} is split over {sorted(a)} but {second!r} over {sorted(b)}; "
            f"name the same batch axes in every spec that has any"
        )
