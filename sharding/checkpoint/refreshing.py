"""Bringing a serving model up to a folder's latest save, while other threads use it.

All that is new is read, checked and converted first. Lookups then pause while it is copied in.
"""

import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from planner.spec.discovery import find_collections, table_weights
from sharding.base.errors import CheckpointError, ExchangeError
from sharding.base.gate import LookupGate
from sharding.base.streams import synchronize
from sharding.base.torch_compat import version_of
from sharding.checkpoint.format import digest, raw_bytes
from sharding.checkpoint.load_plan import LoadPlan, plan_load
from sharding.checkpoint.loading import (
    gather_problems,
    load_seeds,
    mismatch_error,
    refuse_different_calls,
    warn_of_dropped_ids,
)
from sharding.checkpoint.reader import Checkpoint
from sharding.checkpoint.staging import StagedRows, stage_tensor
from sharding.comm.objects import SideGroup, gather, run_and_sync_errors, side_group
from sharding.modules.model_state import ModelState, find_process_group
from sharding.tables.cache.tensor import CachedTensor
from sharding.tables.changes import before_overwriting, count_overwrites
from sharding.tables.dynamic.state_dicts import ROW_ENTRIES
from sharding.tables.piece_tensor import parts_of

MAX_ATTEMPTS = 8
_WHAT = "refreshing from a checkpoint"
# The model's attribute: for each of its tensors, the id of the save that it has, and its signature.
_RECORD = "_refreshed"
_LOCAL_TIMEOUT = timedelta(minutes=30)
_ONE_AT_A_TIME = threading.Lock()


def refresh(
    path: str | os.PathLike[str],
    model: nn.Module,
    *,
    strict: bool = True,
    rename: Mapping[str, str] | None = None,
    process_group: dist.ProcessGroup | None = None,
) -> int:
    """Give a model the weights of a folder's latest save, and return that save's number.

    It reads only the increments that are new to the model, and quantizes float rows for quantized
    tables. Other threads may use the model meanwhile: a call of a collection finds its tables all
    old or all new. Collective among the ranks that hold the model. If the checkpoint is damaged or
    does not fit, all of them raise and nothing has changed.

    Args:
        strict: As in `load`, like `rename` and `process_group`.
    """
    parent = find_process_group(model, process_group)
    with _ONE_AT_A_TIME, torch.inference_mode(False), torch.no_grad():
        # The model's own group may be busy in a thread that serves.
        group, attempts = side_group(parent, "refreshing"), 1
        while True:
            with ExitStack() as stack:

                def open_checkpoint() -> Checkpoint:
                    return stack.enter_context(Checkpoint(path, lazily=True))

                checkpoint = run_and_sync_errors(group, open_checkpoint, _WHAT)
                try:
                    return _refresh(checkpoint, model, group, rename, strict=bool(strict))
                except CheckpointError:
                    # A save may have come between two ranks, or have removed the files.
                    is_replaced = run_and_sync_errors(group, checkpoint.is_replaced, _WHAT)
                    if not any(gather(group, is_replaced, _WHAT)) or attempts == MAX_ATTEMPTS:
                        raise
                    attempts += 1


def _refresh(
    checkpoint: Checkpoint,
    model: nn.Module,
    group: SideGroup | None,
    rename: Mapping[str, str] | None,
    *,
    strict: bool,
) -> int:
    def prepare() -> tuple[ModelState, LoadPlan]:
        state = ModelState(model, False)
        options = {"needs_state": False, "grow": False, "quantizes": True}
        return state, plan_load(checkpoint, state, rename, **options)

    (state, plan), manifest = run_and_sync_errors(group, prepare, _WHAT), checkpoint.manifest
    # A checkpoint of format 1 has no ids.
    saves = manifest.saves or [checkpoint.identity]
    had = _saves_held(state, plan, saves)
    is_current = all(position == len(saves) - 1 for position in had.values())
    calls = gather(group, (checkpoint.identity, strict, is_current and bool(had)), _WHAT)
    refuse_different_calls([call[:2] for call in calls], "refresh different strict")
    if (problems := gather_problems(group, manifest, plan, needs_state=False)) and strict:
        raise mismatch_error(checkpoint, problems, "or strict=False to skip these")
    if all(call[2] for call in calls):
        return manifest.number
    with StagedRows() as staged:
        run_and_sync_errors(group, partial(_stage, checkpoint, state, plan, had, staged), _WHAT)
        with _paused_lookups(state, group):
            run_and_sync_errors(group, partial(_apply, state, plan, staged), _WHAT)
    load_seeds(manifest, state, plan)
    vars(state.model)[_RECORD] = {
        name: (saves[-1], plan.saved_names[name], _signature(state, name)) for name in had
    }
    warn_of_dropped_ids(group, plan)
    return manifest.number


def _signature(state: ModelState, name: str) -> list[int]:
    """Return numbers that change whenever a tensor is written to, other than through `.data`."""
    weight = state.dynamic_entries.get(name, (name,))[0]
    numbers: list[Any] = [
        version_of(state.variables[name]),
        count_overwrites(state.variables[weight]),
    ]
    for _, values, _ in parts_of(state.state_dict[name]):
        if isinstance(values, CachedTensor):
            numbers += id(values.buffer), values.buffer.writes
        else:
            numbers += values.data_ptr(), version_of(values)
            if weight not in state.tables and state.variables[name].is_inference():
                numbers.append(digest(raw_bytes(values)))
    # A training call changes a dynamic table's ids, stamps and rows without a new version.
    shards = state.shards_of(weight) if weight in state.tables else ()
    return numbers + [shard.dynamic.training_calls for shard in shards if shard.dynamic]


def _saves_held(state: ModelState, plan: LoadPlan, saves: Sequence[str]) -> dict[str, int | None]:
    """Return, for each tensor to be filled, the position of the save that it still equals."""
    positions = {save: position for position, save in enumerate(saves)}
    record, held = vars(state.model).get(_RECORD, {}), dict[str, int | None]()
    for name, value in plan.state_dict.items():
        if isinstance(value, Tensor) and value is state.state_dict[name]:
            save, *rest = record.get(name, (None,))
            is_same = rest == [plan.saved_names[name], _signature(state, name)]
            held[name] = positions.get(save) if is_same else None
    return held


def _stage(
    checkpoint: Checkpoint,
    state: ModelState,
    plan: LoadPlan,
    had: Mapping[str, int | None],
    staged: StagedRows,
) -> None:
    manifest, names = checkpoint.manifest, {id(plan.state_dict[name]): name for name in had}
    if None in had.values():
        checkpoint.open_all()
    for key, target, rehash in plan.tensors:
        name, encode = names[id(target)], None
        stored = manifest.tensors[key]
        shards = state.shards_of(name) if name in state.tables else ()
        if shards and state.tables[name].is_for_serving and stored.dtype.is_floating_point:
            encode = partial(shards[0].encode_rows, output_dtype=_output_dtype(state, name))
        is_in_base = all(manifest.base in chunk.file for chunk in stored.chunks)
        first = had[name] if is_in_base and not rehash else None
        stage_tensor(checkpoint, key, target, first, rehash, encode, partial(staged.add, name))
        for shard in shards:
            if shard.dynamic:
                # So that only the digests of the new ids are made while lookups wait.
                shard.dynamic.buckets(admits=False)


def _output_dtype(state: ModelState, table: str) -> torch.dtype:
    weight, collections = state.variables[table], find_collections(state.model).values()
    owners = (c for c in collections if any(w is weight for w in table_weights(c).values()))
    return next(owners).output_dtype()


@contextmanager
def _paused_lookups(state: ModelState, group: SideGroup | None) -> Iterator[None]:
    """Hold back the model's lookups, on all ranks after the same ones. Collective."""
    found = ((name, vars(each).get("_gate")) for name, each in state.model.named_modules())
    gates = {name: gate for name, gate in found if isinstance(gate, LookupGate)}
    shared = {name: gate for name, gate in gates.items() if gate.is_collective}
    timeout = group.timeout if group else _LOCAL_TIMEOUT
    try:
        # A rank that has begun a call waits in it for the others, which must be able to get there.
        ranks = gather(group, {name: gate.close() for name, gate in shared.items()}, _WHAT)
        for name, gate in shared.items():
            gate.open(max(each.get(name, 0) for each in ranks))
        for name, gate in (shared | gates).items():
            if not gate.is_collective:
                gate.close()
            if not gate.wait(timeout):
                raise ExchangeError(
                    f"{_WHAT} failed: a lookup of collection {name!r} did not end within the "
                    f"timeout. Every rank must call the same collections"
                )
        yield
    finally:
        for gate in gates.values():
            gate.open()


def _apply(state: ModelState, plan: LoadPlan, staged: StagedRows) -> None:
    vars(state.model).pop(_RECORD, None)
    for name in state.tables.keys() & plan.state_dict.keys():
        before_overwriting(state.variables[name])
    # Lookups on any stream must have ended before the first write, and begin after the last.
    for device in staged.devices:
        synchronize(device)
    try:
        # The model may have been built in this mode, and can then be written to only in it.
        with torch.inference_mode():
            for name, rows in staged.apply():
                weight, entry = state.dynamic_entries.get(name, ("", ""))
                for shard in state.shards_of(weight) if entry in ROW_ENTRIES else ():
                    shard.dynamic.update_digests(rows)
            state.load_dense(plan.state_dict)
    except Exception as error:
        raise CheckpointError(
            f"the model is now partly refreshed, so refresh it again: {error}"
        ) from error
    for device in staged.devices:
        synchronize(device)
