"""A dynamic table's entries in a state dict, beside its `weight`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from sharding.tables.dynamic.store import FORMAT, FORMAT_VERSION, OLDEST_STEP, STEP, DynamicStore
from sharding.tables.piece_tensor import can_fill, fill_from, restore_placement, whole_shape

# These have a value for each row, and are cut as the rows are.
ROW_ENTRIES = ("ids", "stamps")
ENTRIES = (*ROW_ENTRIES, "header")


def entry_name(weight_name: str, entry: str) -> str:
    """Return the name in a state dict of one of a table's `ENTRIES`."""
    return weight_name.removesuffix("weight") + entry


def kind_mismatch(*, is_dynamic: bool, was_dynamic: bool) -> str | None:
    """Return why a saved table's rows mean nothing to a table of the other kind, if it is."""
    if is_dynamic == was_dynamic:
        return None
    then, now = ("dynamic", "static") if was_dynamic else ("static", "dynamic")
    return (
        f"was saved from a {then} table, but this one is {now}, so its ids would read other rows; "
        f"build the table as it was saved"
    )


def header_problem(header: Tensor) -> str | None:
    """Return why a saved header cannot be loaded, if it cannot."""
    is_readable = (header.dim(), header.dtype, header.is_meta) == (1, torch.int64, False)
    words = header.tolist() if is_readable else []
    if words and words[FORMAT] > FORMAT_VERSION:
        return (
            f"is a dynamic table of format {words[FORMAT]}, and this release reads up to "
            f"{FORMAT_VERSION}; upgrade shardwise"
        )
    if len(words) != 4 or words[FORMAT] < 1 or not 0 <= words[OLDEST_STEP] <= words[STEP] < 2**38:
        return "has a damaged header; use another copy"
    return None


def _entries_problem(own: Mapping[str, Tensor], given: Mapping[str, Any]) -> str | None:
    """Return why some entries of a state dict cannot fill a table's `own`, if they cannot."""
    if missing := [name for name in ENTRIES if not isinstance(given.get(name), Tensor)]:
        return f"comes without its {' and '.join(missing)}; load all entries of a dynamic table"
    for name in ROW_ENTRIES:
        saved = restore_placement(given[name])
        if saved.dtype != torch.int64:
            return f"has {name} of {saved.dtype}; leave a state dict's integers as int64"
        if whole_shape(saved) != whole_shape(own[name]):
            return (
                f"has {name} for {list(whole_shape(saved))} rows, but the capacity is "
                f"{whole_shape(own[name])[0]:,}; sharding.checkpoint.load takes any capacity"
            )
        if not can_fill(own[name], saved):
            return f"has another rank's {name}; use full_state_dict(model) or sharding.checkpoint"
    return header_problem(given["header"])


def load_with_ids(
    load_weight: Callable[[], None],
    stores: Sequence[DynamicStore],
    entries: Callable[[], Mapping[str, Tensor]],
    state_dict: Any,
    prefix: str,
    missing: list[str],
    unexpected: list[str],
    errors: list[str],
) -> None:
    """Load a table's weight and, if it has `stores`, their `entries`: all of them or none."""
    given = {name: state_dict.pop(prefix + name) for name in ENTRIES if prefix + name in state_dict}
    has_weight, problem = f"{prefix}weight" in state_dict, None
    if has_weight:
        problem = kind_mismatch(is_dynamic=bool(stores), was_dynamic=bool(given))
        problem = problem or (_entries_problem(entries(), given) if stores else None)
    if problem:
        errors.append(f"{prefix}weight {problem}")
        return
    before = len(errors)
    load_weight()
    if not has_weight:
        missing += [prefix + name for name in entries() if name not in given]
        unexpected += [prefix + name for name in given if not stores]
    elif stores and len(errors) == before:
        # Only now, since `assign=True` may have taken the table to another device.
        header, own = given["header"].tolist(), entries()
        for name in ROW_ENTRIES:
            fill_from(own[name], restore_placement(given[name]))
        for store in stores:
            store.load(header)
