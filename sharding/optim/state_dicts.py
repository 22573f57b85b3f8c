"""Our optimizers' state dicts: by name, fit for DCP, and complete before the first step."""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from sharding.base.torch_compat import is_in_get_state_dict, is_in_torch_save
from sharding.optim.methods import Group, Method, State
from sharding.optim.tables import allocate_state, make_state, state_shapes
from sharding.tables.info import TableInfo, table_info
from sharding.tables.local_shards import with_layout
from sharding.tables.piece_tensor import (
    PieceTensor,
    as_table_tensor,
    can_fill,
    fill_from,
    format_parts,
    restore_placement,
    whole_shape,
)
from sharding.tables.store import store_of

Key = str | int
# Tells a momentum buffer from the zeros that stand in for one before the first step.
_STARTED = "started"


class _StateByName(dict[Key, State]):
    """State by parameter name, which can also be indexed by position, as torch's is."""

    order: Sequence[Key] = ()

    def __missing__(self, key: Key) -> State:
        if (state := self.get(key)) is None:
            raise KeyError(key)
        return state

    def __contains__(self, key: object) -> bool:
        return self.get(key) is not None

    def get(self, key: Any, default: Any = None) -> Any:
        is_position = isinstance(key, int) and 0 <= key < len(self.order)
        return super().get(self.order[key] if is_position else key, default)

    def __reduce__(self) -> Any:
        if is_in_torch_save():
            return OrderedDict, (), None, None, iter(self.items())
        return _by_name, (dict(self), list(self.order))


def _by_name(state: dict[Key, State], order: Sequence[Key]) -> dict[Key, State]:
    """Return `state`, indexed by position too. Pickled state dicts name this function."""
    if list(order) == list(range(len(order))):
        return state
    named = _StateByName(state)
    named.order = order
    return named


def name_parameters(parameters: Mapping[str, Tensor]) -> None:
    """Tell parameters their names, so that an optimizer needs only `model.parameters()`."""
    for name, param in parameters.items():
        param._unsharded_name = name  # type: ignore[attr-defined]


def whole_state(weight: Tensor, value: Any) -> Any:
    """Return an entry of a parameter's state, with its place in the table if that is sharded."""
    info = table_info(weight)
    if not info or not info.placement or not isinstance(value, Tensor) or not value.dim():
        return value
    config = info.config
    if value.shape not in (weight.shape, weight.shape[:1]):
        raise ValueError(
            f"the optimizer keeps state of shape {list(value.shape)} for table {config.name!r}, "
            f"whose piece is {list(weight.shape)}, so its place in the table is unknown; use an "
            f"optimizer from sharding.optim, built after wrapping"
        )
    shape = (config.num_embeddings, config.embedding_dim)[: value.dim()]
    placed = as_table_tensor(value, info.placement.piece, config.embedding_dim, shape)
    return with_layout(placed, info)


def export_state(
    optimizer: Optimizer,
    packed: dict[str, Any],
    method_of: Callable[[Group], Method],
    trains: Callable[[TableInfo], bool],
) -> dict[str, Any]:
    """Return the state dict, given torch's own.

    Args:
        method_of: Returns a parameter group's update rule.
        trains: Says whether the optimizer updates a table that it holds.
    """
    keys, state = _keys(optimizer), {}
    if is_in_get_state_dict():
        keys = list(range(len(keys)))
    for group, numbered in zip(optimizer.param_groups, packed["param_groups"], strict=True):
        method = method_of(group)
        for param, number in zip(group["params"], numbered["params"], strict=True):
            own, info = dict(packed["state"].get(number, {})), table_info(param)
            has_started = bool(own)
            if not own and param.requires_grad and (not info or trains(info)):
                own = make_state(param, method, group) if info else method.start_dense(param, group)
            if "momentum_buffer" in own:
                own[_STARTED] = torch.tensor(has_started, device="cpu")
            if isinstance(own.get("step"), int) or (info and "step" in own):
                # `dcp.load` fills tensors in place, but loses a number kept under an int key.
                own["step"] = torch.tensor(int(own["step"]), device="cpu")
            if own:
                state[keys[number]] = {name: whole_state(param, v) for name, v in own.items()}
        numbered["params"] = [keys[number] for number in numbered["params"]]
        if all(isinstance(key, str) for key in keys):
            # `dcp.load` needs the same keys whether or not the optimizer was given the names.
            numbered.setdefault("param_names", list(numbered["params"]))
    return packed | {"state": _by_name(state, keys)}


def import_state(
    optimizer: Optimizer, saved: Mapping[str, Any], method_of: Callable[[Group], Method]
) -> tuple[dict[str, Any], dict[Tensor, State]]:
    """Return the state dict for torch to load, and the checked state of the tables."""
    groups = _in_own_order(saved["param_groups"], _keys(optimizer))
    for theirs, ours in zip(groups, optimizer.param_groups, strict=False):
        if "optimizer" in ours and theirs.get("optimizer") not in (None, ours["optimizer"]):
            raise ValueError(
                f"the saved state is of {theirs['optimizer']}, but the tables have "
                f"{ours['optimizer']} in backward; load it into the kind of optimizer that saved it"
            )
    keys = [key for group in groups for key in group["params"]]
    params = [(param, group) for group in optimizer.param_groups for param in group["params"]]
    others, tables = dict(saved["state"]), {}
    for key, (param, group) in zip(keys, params, strict=False):
        if state := others.get(key):
            _refuse_incomplete(
                getattr(param, "_unsharded_name", key), state, param, method_of(group)
            )
    for key, (param, group) in zip(keys, params, strict=False):
        state, info = dict(others.pop(key, None) or {}), table_info(param)
        if info and state:
            # A state dict may also hold plain pieces, and say under "pieces" where each lies.
            place = saved.get("pieces", {}).get(key)
            present = optimizer.state.get(param, {})
            tables[param] = _table_state(param, info, method_of(group), state, place, present)
        elif state and state.pop(_STARTED, True) and state.get("step", 1):
            others[key] = state
    unnamed = [{k: v for k, v in group.items() if k != "param_names"} for group in groups]
    return dict(saved, state=others, param_groups=unnamed), tables


def _refuse_incomplete(key: Key, state: State, param: Tensor, method: Method) -> None:
    """Raise if some of a parameter's state is missing, which torch's flat form marks with `{}`."""
    needed = ["step", *method.state_dims] if method.state_dims or table_info(param) else []
    absent = [name for name, value in state.items() if isinstance(value, dict)]
    if absent := absent or [name for name in needed if state.get(name) is None]:
        raise ValueError(
            f"the saved optimizer state of parameter {key!r} has no {absent}; load a complete "
            f"state dict, into the kind of optimizer that saved it"
        )


def _keys(optimizer: Optimizer) -> list[Key]:
    """Return each parameter's name, or its position if it has none or two have the same."""
    keys: list[Key] = []
    for group in optimizer.param_groups:
        given = group.get("param_names") or [None] * len(group["params"])
        for param, name in zip(group["params"], given, strict=False):
            keys.append(getattr(param, "_unsharded_name", name) or len(keys))
    return keys if len(set(keys)) == len(keys) else list(range(len(keys)))


def _in_own_order(groups: Sequence[dict[str, Any]], own: list[Key]) -> list[dict[str, Any]]:
    """Order saved parameters by name if the names are ours. torch pairs them by position."""
    saved = [key for group in groups for key in group["params"]]
    if saved == own or set(saved) != set(own):
        return list(groups)
    ordered, start = [], 0
    for number, group in enumerate(groups):
        keys = own[start : start + len(group["params"])]
        if strays := [key for key in group["params"] if key not in keys]:
            raise ValueError(
                f"parameter {strays[0]!r} was saved in group {number}, but this optimizer has it "
                f"in another; build the same groups, or use sharding.checkpoint"
            )
        ordered.append(group | {"params": keys})
        start += len(keys)
    return ordered


def _is_same(first: Tensor, second: Tensor) -> bool:
    store = store_of(first)
    return store is store_of(second) and store.is_same(first, second)


def _table_state(
    weight: Tensor, info: TableInfo, method: Method, saved: State, place: str | None, present: State
) -> State:
    state: State = {"step": int(saved["step"])}
    piece = str(info.placement.piece) if info.placement else "all of it"
    for name, shape in state_shapes(weight, method).items():
        given, subject = (
            restore_placement(saved.get(name)),
            f"the saved state of table {info.config.name!r}",
        )
        # After `dcp.load` the values are already in place, and a copy would double the memory.
        is_in_place = name in present and given is not None and _is_same(given, present[name])
        values = present[name] if is_in_place else allocate_state(weight, shape)
        target = whole_state(weight, values)
        if isinstance(given, PieceTensor) and not can_fill(target, given):
            place = format_parts(given)
        if place not in (None, piece):
            raise ValueError(
                f"{subject} is for {place}, but this rank holds {piece}; load it on the same rank "
                f"and plan that saved it, or go through sharding.checkpoint"
            )
        if given is None or whole_shape(given) not in (shape, whole_shape(target)):
            raise ValueError(
                f"{subject} has no {name!r} of shape {list(whole_shape(target))}; load it into "
                f"the kind of optimizer that saved it"
            )
        if whole_shape(given) == whole_shape(target):
            fill_from(target, given)
        else:
            values.copy_(given)
        state[name] = values
    return state
