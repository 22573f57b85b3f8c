"""Pairing what a checkpoint has with what a model and its optimizers want. Nothing is changed."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from planner.spec.errors import suggest
from planner.spec.tables import DataType
from sharding.checkpoint.contents import Contents, NamedGroup
from sharding.checkpoint.manifest import Key, Manifest, SavedGroup, Stored, format_layout
from sharding.checkpoint.renaming import apply_renames
from sharding.checkpoint.values import decode_value
from sharding.kernels.memory import allocate
from sharding.modules.tags import tag_of
from sharding.optim.base import TableOptimizer
from sharding.optim.fused import FusedOptimizer
from sharding.optim.state_dicts import whole_state
from sharding.optim.tables import allocate_state, compute_dtype
from sharding.state.pieces import parts_of, whole_shape


class Problem(NamedTuple):
    """Something that cannot be loaded. `kind` is "missing", "unexpected" or "mismatched"."""

    kind: str
    name: str
    text: str


@dataclass(slots=True)
class Match:
    """What one rank is going to load.

    Attributes:
        tensors: Each saved tensor's key, and the tensor that takes it.
        state: The model's entries, for `load_state_dict` once the tensors among them are filled.
        optimizer_states: Each parameter's new state, whose tensors are among `tensors`.
        seen: The saved names that the model has.
        seen_states: Those whose optimizer state one of the optimizers has a place for.
    """

    sources: dict[str, str]
    tensors: list[tuple[Key, Tensor]] = field(default_factory=list)
    state: dict[str, Any] = field(default_factory=dict)
    optimizer_states: list[tuple[NamedGroup, Tensor, dict[str, Any]]] = field(default_factory=list)
    options: list[tuple[NamedGroup, dict[str, Any]]] = field(default_factory=list)
    seen: list[str] = field(default_factory=list)
    seen_states: list[str] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)


def match_contents(
    manifest: Manifest, contents: Contents, rename: Mapping[str, str] | None, *, needs_state: bool
) -> Match:
    """Pair the names, and make room for optimizer state that does not exist yet.

    Args:
        needs_state: Whether optimizers were asked for, so that a lack of their state is a problem.
    """
    keys = [*manifest.tensors, *manifest.values]
    match = Match(apply_renames([key.name for key in keys if not key.state], rename))
    for name, value in contents.state.items():
        if (source := match.sources.get(name)) is None:
            match.problems.append(
                _missing(name, value, match.sources.keys() - contents.state.keys())
            )
            continue
        match.seen.append(source)
        if problem := _mismatch(manifest, source, contents, name):
            match.problems.append(Problem("mismatched", name, problem))
        elif isinstance(value, Tensor) and Key(source) in manifest.tensors:
            match.tensors.append((Key(source), value))
            match.state[name] = value
        else:
            match.state[name] = decode_value(manifest.values[Key(source)])

    entries = defaultdict(list)
    for key in keys:
        if key.state:
            entries[key.name].append(key)
    groups = {name: group for group in manifest.groups for name in group.params}
    for named in contents.groups:
        is_optional = isinstance(named.optimizer, FusedOptimizer) and not needs_state
        saved = _saved_groups(match, named, groups, is_optional=is_optional)
        for name in saved:
            source = match.sources[name]
            state = _new_state(manifest, match, named, name, entries[source])
            match.optimizer_states.append((named, named.params[name], state))
    return match


def _layout(value: Any) -> str:
    if not isinstance(value, Tensor):
        return f"a {type(value).__name__}"
    boxes = [part.box for part in parts_of(value)]
    layout = format_layout(value.dtype, whole_shape(value), boxes)
    return layout.replace(" (", " (this rank: ", 1)


def _missing(name: str, value: Any, spare: set[str]) -> Problem:
    # Comparing every missing name with every spare one takes minutes for thousands of tables.
    hint = f"; {suggest(name, spare)}" if 0 < len(spare) <= 64 else ""
    return Problem("missing", name, f"{name!r}, {_layout(value)}, is not in the checkpoint{hint}")


def _mismatch(manifest: Manifest, source: str, contents: Contents, name: str) -> str | None:
    """Return why a saved entry cannot become the model's, if it cannot."""
    value, stored = contents.state[name], manifest.tensors.get(Key(source))
    saved = f"{stored or 'not a tensor'} in the checkpoint" + f", as {source!r}," * (source != name)
    text = f"{name!r} is {saved} but {_layout(value)} in the model"
    facts, tag = manifest.tables.get(source), contents.tags.get(name)
    if facts and tag and facts.data_type != tag.config.data_type.name:
        floats = [each.name for each in DataType if not each.is_quantized]
        if not {facts.data_type, tag.config.data_type.name} <= set(floats):
            return (
                f"{text}: {facts.data_type} rows do not load into an {tag.config.data_type.name} "
                f"table. Load them into their own type, or convert them with python -m quant"
            )
    if stored is None:
        # A module's extra state may be anything, and the module decides what it takes.
        return None if name.endswith("_extra_state") or not isinstance(value, Tensor) else text
    if not isinstance(value, Tensor) or stored.shape != whole_shape(value):
        return text
    are_floats = stored.dtype.is_floating_point and value.is_floating_point()
    return None if stored.dtype == value.dtype or are_floats else text


def _saved_groups(
    match: Match, named: NamedGroup, groups: Mapping[str, SavedGroup], *, is_optional: bool
) -> list[str]:
    """Note a group's saved options, and return the parameters whose state can be loaded."""
    found: dict[str, SavedGroup] = {}
    for name, param in named.params.items():
        source, label = match.sources.get(name, name), f"{name}:optimizer"
        match.seen_states.append(source)
        if name not in match.state:
            continue
        if source not in groups:
            if param.requires_grad and not is_optional:
                text = f"the checkpoint has no optimizer state for {name!r}"
                match.problems.append(Problem("missing", label, text))
        elif groups[source].kind != named.kind:
            text = f"{name!r} has {groups[source].kind} in the checkpoint but {named.kind} here"
            match.problems.append(Problem("mismatched", label, text))
        else:
            found[name] = groups[source]
    names = list(found)
    if other := next(
        (name for name in names if found[name].options != found[names[0]].options), None
    ):
        first, second = (decode_value(found[name].options) for name in (names[0], other))
        option = next(
            (o for o in first | second if repr(first.get(o)) != repr(second.get(o))), None
        )
        if option is not None:
            text = (
                f"{names[0]!r} and {other!r} are in one parameter group here, but were saved with "
                f"{option}={first.get(option)} and {option}={second.get(option)}"
            )
            match.problems.append(Problem("mismatched", f"{other}:{option}", text))
            return names
    if names:
        match.options.append((named, decode_value(found[names[0]].options)))
    return names


def _new_state(
    manifest: Manifest, match: Match, named: NamedGroup, name: str, keys: list[Key]
) -> dict[str, Any]:
    """Return a parameter's state, with tensors to be filled. Those it has are used again."""
    param, state = named.params[name], {}
    present = named.optimizer.state.get(param, {})
    for key in keys:
        if key in manifest.values:
            state[key.state] = decode_value(manifest.values[key])
            continue
        stored, old = manifest.tensors[key], present.get(key.state)
        like = _like(named, param, key, stored, manifest.tensors[Key(key.name)].shape)
        fits = isinstance(old, Tensor) and stored.shape and _kind(old) == _kind(like)
        state[key.state] = old if fits else like
        match.tensors.append((key, whole_state(param, state[key.state])))
    if isinstance(named.optimizer, torch.optim.Adagrad) and isinstance(state.get("step"), int):
        state["step"] = torch.tensor(float(state["step"]), device="cpu")
    return state


def _kind(tensor: Tensor) -> object:
    return type(tensor), tensor.shape, tensor.dtype, tensor.device


def _like(
    named: NamedGroup, param: Tensor, key: Key, stored: Stored, whole: tuple[int, ...]
) -> Tensor:
    """Return an unfilled tensor for one entry of a parameter's state. Until filled it is free."""
    tag, dtype = tag_of(param), stored.dtype
    if key.state == "step" or (not stored.shape and whole):
        is_on_device = named.group.get("fused") or named.group.get("capturable")
        return torch.empty(
            stored.shape, dtype=dtype, device=param.device if is_on_device else "cpu"
        )
    if dtype.is_floating_point:
        is_ours = tag and isinstance(named.optimizer, TableOptimizer)
        dtype = compute_dtype(param) if is_ours else param.dtype
    if tag and stored.shape in (whole, whole[:1]):
        shape = param.shape[: len(stored.shape)]
        if isinstance(named.optimizer, TableOptimizer):
            return allocate_state(param, shape)
        return allocate(shape, dtype, param.device)
    if stored.shape == whole:
        like = torch.empty_like(param, dtype=dtype, requires_grad=False)
        # An optimizer from `shard_optimizer` keeps less of its state than of the parameter.
        place = getattr(named.optimizer, "_place_state", None)
        return like if place is None else place(key.state, param, like)
    return torch.empty(stored.shape, dtype=dtype, device=param.device)
