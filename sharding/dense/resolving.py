"""Giving each of a model's parameters and modules its spec. Nothing is changed."""

import math
from collections.abc import Mapping

from torch import Tensor, nn

from sharding.dense.meshes import BATCH_AXES
from sharding.dense.specs import (
    PartitionSpec,
    Specs,
    axis_names,
    check_axes,
    check_length,
    find_paths,
)
from sharding.modules.tags import tag_of


def dense_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return all parameters but the tables, a tied one under each of its names."""
    named = model.named_parameters(remove_duplicate=False)
    return {name: param for name, param in named if not tag_of(param)}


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
        name: _effective(chosen.get(id(param), PartitionSpec(*[None] * param.dim())), sizes)
        for name, param in params.items()
    }


def resolve_outputs(
    model: nn.Module, specs: Specs, sizes: Mapping[str, int]
) -> dict[str, PartitionSpec]:
    """Return the output spec of each module that has one."""
    paths = [path for path, each in model.named_modules() if is_called(each)]
    chosen: dict[str, PartitionSpec] = {}
    for pattern, spec in specs.outputs.items():
        check_axes(spec, sizes, f"the output of {pattern!r}")
        chosen |= dict.fromkeys(find_paths(pattern, paths, "module with a forward"), spec)
    return chosen


def is_called(module: nn.Module) -> bool:
    """Whether a module has a `forward`, as `nn.ModuleList` and its like have not."""
    return type(module).forward is not nn.Module.forward


def _effective(spec: PartitionSpec, sizes: Mapping[str, int]) -> PartitionSpec:
    kept = [tuple(a for a in axis_names(entry) if sizes.get(a, 1) > 1) for entry in spec]
    return PartitionSpec(*(axes[0] if len(axes) == 1 else axes or None for axes in kept))


def uneven_dim(spec: PartitionSpec, param: Tensor, sizes: Mapping[str, int]) -> int | None:
    """Return a dimension that its axes do not divide. Only `fully_shard` pads, and only dim 0."""
    for dim, axes in enumerate(map(axis_names, spec)):
        is_padded = dim == 0 and set(axes) <= set(BATCH_AXES)
        if not is_padded and param.shape[dim] % math.prod(sizes[axis] for axis in axes):
            return dim
    return None


def self_changing(model: nn.Module) -> set[int]:
    """Return the ids of weights that a call changes, which it would do only to a gathered copy."""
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
    changing = self_changing(model)
    closed = {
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
        if id(param) in closed and any(each - set(BATCH_AXES) for each in axes):
            raise ValueError(
                f"{subject} would split one of torch's fused attention or recurrent modules; "
                f"build it from nn.Linear, or split it only over {list(BATCH_AXES)}"
            )
        if any(axes) and id(param) in changing:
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
