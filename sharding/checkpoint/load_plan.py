"""Pairing a checkpoint's entries with those of a model and its optimizers, before any is loaded."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from planner.spec.errors import suggest
from planner.spec.tables import DataType
from sharding.checkpoint.format import (
    Key,
    Manifest,
    ParamGroupMetadata,
    TensorMetadata,
    decode_value,
    format_layout,
)
from sharding.checkpoint.reader import Checkpoint
from sharding.checkpoint.resizing import Rehash
from sharding.kernels.memory import allocate
from sharding.modules.model_state import ModelState, NamedParamGroup
from sharding.optim.base import TableOptimizer
from sharding.optim.fused import FusedOptimizer
from sharding.optim.state_dicts import whole_state
from sharding.optim.tables import allocate_state, compute_dtype, starting_value
from sharding.tables.boxes import whole_box
from sharding.tables.dynamic.state_dicts import (
    ROW_ENTRIES,
    entry_name,
    header_problem,
    kind_mismatch,
)
from sharding.tables.info import table_info
from sharding.tables.piece_tensor import parts_of, whole_shape


class Problem(NamedTuple):
    """Something that cannot be loaded. `kind` is "missing", "unexpected" or "mismatched"."""

    kind: str
    name: str
    text: str


@dataclass(slots=True)
class LoadPlan:
    """What one rank is going to load.

    Attributes:
        saved_names: The name in the checkpoint behind each present name.
        tensors: Each saved tensor's key, the tensor to fill from it, and any `Rehash` of its rows.
        state_dict: The model's entries, for `load_state_dict` once `tensors` are filled.
        optimizer_states: Each parameter's new state, whose tensors are among `tensors`.
        options: Each parameter group's saved hyperparameters.
        used_names: The saved names that the model has.
        rehashed: The model's dynamic tables that were saved at another capacity, by name.
        used_states: Those whose parameter one of the optimizers holds.
    """

    saved_names: dict[str, str]
    tensors: list[tuple[Key, Tensor, Rehash | None]] = field(default_factory=list)
    state_dict: dict[str, Any] = field(default_factory=dict)
    optimizer_states: list[tuple[Optimizer, Tensor, dict[str, Any]]] = field(default_factory=list)
    options: list[tuple[NamedParamGroup, dict[str, Any]]] = field(default_factory=list)
    used_names: list[str] = field(default_factory=list)
    used_states: list[str] = field(default_factory=list)
    rehashed: dict[str, Rehash] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)


def apply_renames(saved: Iterable[str], rules: Mapping[str, str] | None) -> dict[str, str]:
    """Return the saved name behind each present one.

    Args:
        rules: From a whole name, or from a prefix of whole dotted parts, to what replaces it. The
            empty prefix starts every name. A rule for a whole name comes before any prefix.
    """
    rules = {} if rules is None else rules
    if not isinstance(rules, Mapping) or not all(isinstance(s, str) for s in chain(*rules.items())):
        raise TypeError(f"rename must be a dict from saved names to present ones, got {rules!r}")
    names, sources, used = list(saved), dict[str, str](), set[str]()
    for name in names:
        matches = {name: rules[name]} if name in rules else _by_prefix(name, rules)
        if len(set(matches.values())) > 1:
            options = " but ".join(f"{old!r} makes it {new!r}" for old, new in matches.items())
            raise ValueError(
                f"renaming {name!r} is ambiguous: {options}; use prefixes that do not overlap, or "
                f"rename it by its whole name"
            )
        used.update(matches)
        new = next(iter(matches.values()), name)
        if sources.setdefault(new, name) != name:
            raise ValueError(
                f"renaming is ambiguous: both {sources[new]!r} and {name!r} would become {new!r}; "
                f"rename one of them to something else"
            )
    if unused := [old for old in rules if old not in used]:
        raise ValueError(
            f"rename has a rule for {unused[0]!r}, but no saved name is or starts with that; "
            f"{suggest(unused[0], names)}"
        )
    return sources


def _by_prefix(name: str, rules: Mapping[str, str]) -> dict[str, str]:
    return {
        old: _dotted(new) + name.removeprefix(_dotted(old))
        for old, new in rules.items()
        if name.startswith(_dotted(old))
    }


def _dotted(prefix: str) -> str:
    return f"{prefix.removesuffix('.')}." if prefix else ""


def plan_load(
    checkpoint: Checkpoint,
    state: ModelState,
    rename: Mapping[str, str] | None,
    *,
    needs_state: bool,
    grow: bool,
    quantizes: bool = False,
) -> LoadPlan:
    """Pair the saved entries with the model's. The model and its optimizers do not change.

    Args:
        needs_state: Whether optimizers were asked for, so that a lack of their state is a problem.
        quantizes: Whether float tables may be paired with quantized ones.
    """
    manifest = checkpoint.manifest
    keys = [*manifest.tensors, *manifest.values]
    plan = LoadPlan(apply_renames([key.name for key in keys if not key.state], rename))
    for name, (weight, entry) in state.dynamic_entries.items():
        # Ids and stamps come with their weight, whatever it is renamed from, or not at all.
        plan.saved_names.pop(name, None)
        if (source := plan.saved_names.get(weight)) and _is_dynamic(manifest, source):
            plan.saved_names[name] = entry_name(source, entry)
    spare = plan.saved_names.keys() - state.state_dict.keys()
    # A table that had several names has its optimizer state under the first.
    aliases = manifest.aliases().items()
    first_names = {a.name: b.name for a, b in aliases if not a.state and a.name in manifest.tables}
    sources = {name: first_names.get(saved, saved) for name, saved in plan.saved_names.items()}
    fillers: dict[int, str] = {}
    for name, value in state.state_dict.items():
        if (source := plan.saved_names.get(name)) is None:
            plan.problems.append(_missing(name, value, spare))
            continue
        plan.used_names.append(source)
        first = (
            fillers.setdefault(id(state.variables[name]), name) if name in state.tables else name
        )
        if name in state.dynamic_entries:
            weight, entry = state.dynamic_entries[name]
            if weight in plan.state_dict:
                rehash = plan.rehashed.get(weight) if entry in ROW_ENTRIES else None
                plan.tensors.append((Key(source), value, rehash))
                plan.state_dict[name] = value
        elif sources[first] != sources[name]:
            text = (
                f"{first!r} and {name!r} share a weight here, but are two tables in the checkpoint"
            )
            plan.problems.append(Problem("mismatched", name, text))
        elif problem := _mismatch(checkpoint, source, state, name, grow=grow, quantizes=quantizes):
            plan.problems.append(Problem("mismatched", name, problem))
        elif isinstance(value, Tensor) and Key(source) in manifest.tensors:
            shape = whole_shape(value)
            if _is_dynamic(manifest, source) and manifest.tensors[Key(source)].shape[0] != shape[0]:
                plan.rehashed[name] = Rehash(checkpoint, source, shape[0])
            plan.tensors.append((Key(source), value, plan.rehashed.get(name)))
            plan.state_dict[name] = value
        else:
            plan.state_dict[name] = decode_value(manifest.values[Key(source)])

    entries = defaultdict(list)
    for key in keys:
        if key.state:
            entries[key.name].append(key)
    groups = {name: group for group in manifest.groups for name in group.params}
    for named in state.groups:
        is_optional = isinstance(named.optimizer, FusedOptimizer) and not needs_state
        saved = _plan_group(plan, named, groups, sources, is_optional=is_optional)
        for name in saved:
            source = sources[name]
            if problem := _state_mismatch(checkpoint, named, name, entries[source]):
                plan.problems.append(Problem("mismatched", f"{name}:optimizer", problem))
                continue
            own = _plan_state(manifest, plan, named, name, entries[source])
            plan.optimizer_states.append((named.optimizer, named.params[name], own))
    return plan


def _format_value(value: Any) -> str:
    if not isinstance(value, Tensor):
        return f"a {type(value).__name__}"
    boxes = [part.box for part in parts_of(value)]
    layout = format_layout(value.dtype, whole_shape(value), boxes)
    return layout.replace(" (", " (this rank: ", 1)


def _missing(name: str, value: Any, spare: set[str]) -> Problem:
    # Comparing every missing name with every spare one takes minutes for thousands of tables.
    hint = f"; {suggest(name, spare)}" if 0 < len(spare) <= 64 else ""
    text = f"{name!r}, {_format_value(value)}, is not in the checkpoint{hint}"
    return Problem("missing", name, text)


def _is_dynamic(manifest: Manifest, name: str) -> bool:
    return name in manifest.tables and Key(entry_name(name, "header")) in manifest.tensors


def _dynamic_problem(checkpoint: Checkpoint, name: str) -> str | None:
    """Return what is wrong with a saved dynamic table's other entries, if anything."""
    tensors, header = checkpoint.manifest.tensors, Key(entry_name(name, "header"))
    by_row = [tensors.get(Key(entry_name(name, entry))) for entry in ROW_ENTRIES]
    expected = tensors[Key(name)].shape[:1], torch.int64
    if not all(each and each[:2] == expected for each in by_row) or tensors[header].nbytes > 2**12:
        return "has damaged ids or stamps; use another copy"
    checkpoint.check_files(Key(entry_name(name, entry)) for entry in ROW_ENTRIES)
    return header_problem(checkpoint.read(header, whole_box(tensors[header].shape)))


def _mismatch(
    checkpoint: Checkpoint,
    source: str,
    state: ModelState,
    name: str,
    *,
    grow: bool,
    quantizes: bool,
) -> str | None:
    """Return why a saved entry cannot become the model's, if it cannot."""
    manifest = checkpoint.manifest
    value, stored = state.state_dict[name], manifest.tensors.get(Key(source))
    saved = f"{stored or 'not a tensor'} in the checkpoint" + f", as {source!r}," * (source != name)
    text = f"{name!r} is {saved} but {_format_value(value)} in the model"
    table, info = manifest.tables.get(source), state.tables.get(name)
    shape, dtype = (whole_shape(value), value.dtype) if isinstance(value, Tensor) else ((), None)
    if quantizes and info and info.is_for_serving and stored and stored.dtype.is_floating_point:
        shape, dtype = (shape[0], info.config.embedding_dim), stored.dtype
    elif table and info and table.data_type != info.config.data_type.name:
        floats = [each.name for each in DataType if not each.is_quantized]
        if not {table.data_type, info.config.data_type.name} <= set(floats):
            return (
                f"{text}: {table.data_type} rows do not load into an {info.config.data_type.name} "
                f"table. Load them into their own type, or have refresh or python -m quant "
                f"quantize float ones"
            )
    is_dynamic = bool(info and info.config.dynamic)
    problem = kind_mismatch(is_dynamic=is_dynamic, was_dynamic=_is_dynamic(manifest, source))
    if problem := problem or (
        _dynamic_problem(checkpoint, source) if is_dynamic and stored else None
    ):
        return f"{name!r} {problem}"
    is_hashed = bool(info and info.config.hash_ids)
    if manifest.hashed is not None and (source in manifest.hashed) != is_hashed:
        return (
            f"{name!r} was saved with hash_ids={not is_hashed}, and has hash_ids={is_hashed} in "
            f"the model, so its ids would read other rows. Build the table as it was saved"
        )
    if stored is None:
        # A module's extra state may be anything, and the module decides what it takes.
        return None if name.endswith("_extra_state") or not isinstance(value, Tensor) else text
    if dtype is None:
        return text
    if stored.shape != shape:
        has_same_rows = info and len(stored.shape) == 2 and stored.shape[1:] == shape[1:]
        if not has_same_rows or not (is_dynamic or stored.shape[0] < shape[0]):
            return text
        if is_hashed:
            return f"{text}, and with hash_ids its ids would read other rows"
        if not is_dynamic and not grow:
            return (
                f"{text}; load's grow=True keeps the saved rows, and leaves the others as they are"
            )
    are_floats = stored.dtype.is_floating_point and dtype.is_floating_point
    return None if stored.dtype == dtype or are_floats else text


def _plan_group(
    plan: LoadPlan,
    named: NamedParamGroup,
    groups: Mapping[str, ParamGroupMetadata],
    sources: Mapping[str, str],
    *,
    is_optional: bool,
) -> list[str]:
    """Return the parameters of a group whose saved optimizer state can be loaded."""
    found: dict[str, ParamGroupMetadata] = {}
    for name, param in named.params.items():
        source, label = sources.get(name, name), f"{name}:optimizer"
        plan.used_states.append(source)
        if name not in plan.state_dict:
            continue
        if source not in groups:
            if param.requires_grad and not is_optional:
                text = f"the checkpoint has no optimizer state for {name!r}"
                plan.problems.append(Problem("missing", label, text))
        elif groups[source].kind != named.kind:
            text = f"{name!r} has {groups[source].kind} in the checkpoint but {named.kind} here"
            plan.problems.append(Problem("mismatched", label, text))
        else:
            found[name] = groups[source]
    if found:
        _plan_options(plan, named, found)
    return list(found)


def _plan_options(
    plan: LoadPlan, named: NamedParamGroup, saved: Mapping[str, ParamGroupMetadata]
) -> None:
    """Plan to load a group's options, unless its parameters were saved with different ones."""
    name = next(iter(saved))
    other = next((n for n in saved if saved[n].options != saved[name].options), name)
    first, second = decode_value(saved[name].options), decode_value(saved[other].options)
    for option in first | second:
        if repr(first.get(option)) != repr(second.get(option)):
            text = (
                f"{name!r} and {other!r} are in one parameter group here, but were saved with "
                f"{option}={first.get(option)} and {option}={second.get(option)}"
            )
            plan.problems.append(Problem("mismatched", f"{other}:{option}", text))
            return
    plan.options.append((named, first))


def _state_mismatch(
    checkpoint: Checkpoint, named: NamedParamGroup, name: str, keys: list[Key]
) -> str | None:
    """Return why some saved optimizer state cannot become a parameter's, if it cannot."""
    manifest, param = checkpoint.manifest, named.params[name]
    info, whole = table_info(param), manifest.tensors.get(Key(keys[0].name)) if keys else None
    for key in keys:
        if (stored := manifest.tensors.get(key)) is None:
            step = manifest.values[key] if key.state == "step" else None
            if isinstance(step, int) and not 0 <= step < 2**63:
                return f"{str(key)!r} is no count of steps"
            continue
        if whole is None:
            return f"{str(key)!r} is the state of something that is not a tensor"
        is_by_row = stored.shape in (whole.shape, whole.shape[:1]) and key.state != "step"
        if stored.shape and not is_by_row:
            # No shape in the model bounds this one, and it is about to be allocated.
            checkpoint.check_files([key])
        is_ours = isinstance(named.optimizer, TableOptimizer)
        needs_rows = info and (info.placement or is_ours)
        if (
            needs_rows
            and stored.shape
            and not (is_by_row and (stored.dtype.is_floating_point or not is_ours))
        ):
            return f"{str(key)!r} is {stored}, which is no state for a table of {list(whole.shape)}"
    return None


def _plan_state(
    manifest: Manifest, plan: LoadPlan, named: NamedParamGroup, name: str, keys: list[Key]
) -> dict[str, Any]:
    """Return a parameter's state, with tensors to be filled. Those it has are used again."""
    param, state = named.params[name], {}
    present = named.optimizer.state.get(param, {})
    for key in keys:
        if key in manifest.values:
            state[key.state] = decode_value(manifest.values[key])
            continue
        stored, old = manifest.tensors[key], present.get(key.state)
        whole = manifest.tensors[Key(key.name)].shape
        like = _empty_state(named, param, key, stored, whole)
        fits = isinstance(old, Tensor) and stored.shape and _signature(old) == _signature(like)
        is_resized = stored.shape in (whole, whole[:1]) and whole != whole_shape(
            plan.state_dict[name]
        )
        rehash = plan.rehashed.get(name) if is_resized else None
        if is_resized and not rehash:
            like, fits = _state_of_new_rows(manifest, named, param, key, like), False
        state[key.state] = old if fits else like
        plan.tensors.append((key, whole_state(param, state[key.state]), rehash))
    if isinstance(named.optimizer, torch.optim.Adagrad) and isinstance(state.get("step"), int):
        state["step"] = torch.tensor(float(state["step"]), device="cpu")
    return state


def _state_of_new_rows(
    manifest: Manifest, named: NamedParamGroup, param: Tensor, key: Key, like: Tensor
) -> Tensor:
    """Return a tensor of state as its optimizer starts it, for a table that has grown."""
    options = decode_value(
        next(each for each in manifest.groups if key.name in each.params).options
    )
    start = starting_value(key.state, options)
    is_ours = isinstance(named.optimizer, TableOptimizer)
    return allocate_state(param, like.shape, start) if is_ours else like.fill_(start)


def _signature(tensor: Tensor) -> object:
    return type(tensor), tensor.shape, tensor.dtype, tensor.device


def _empty_state(
    named: NamedParamGroup, param: Tensor, key: Key, stored: TensorMetadata, whole: tuple[int, ...]
) -> Tensor:
    """Return an uninitialised tensor for one entry of a parameter's optimizer state."""
    info, dtype = table_info(param), stored.dtype
    if key.state == "step" or (not stored.shape and whole):
        is_on_device = named.group.get("fused") or named.group.get("capturable")
        return torch.empty(
            stored.shape, dtype=dtype, device=param.device if is_on_device else "cpu"
        )
    if dtype.is_floating_point:
        is_ours = info and isinstance(named.optimizer, TableOptimizer)
        dtype = compute_dtype(param) if is_ours else param.dtype
    if info and stored.shape in (whole, whole[:1]):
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
