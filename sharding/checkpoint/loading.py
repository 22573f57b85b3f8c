"""Loading a checkpoint: match the names, check every byte that is needed, and only then copy."""

import os
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sharding.base.errors import CheckpointError
from sharding.checkpoint.background import wait_for_background_save
from sharding.checkpoint.format import (
    Key,
    Manifest,
    decode_value,
)
from sharding.checkpoint.load_plan import LoadPlan, Problem, plan_load
from sharding.checkpoint.locations import RemotePath
from sharding.checkpoint.reader import Checkpoint
from sharding.comm.objects import Ranks, gather, gather_distinct, run_and_sync_errors
from sharding.modules.model_state import ModelState, Optimizers, find_process_group
from sharding.optim.dense_gradients import place_state
from sharding.optim.registry import register_optimizer
from sharding.tables.boxes import Box, Part, format_box, intersect
from sharding.tables.cache.tensor import CachedTensor
from sharding.tables.piece_tensor import parts_of

MAX_PROBLEMS_SHOWN = 10
_WHAT = "loading a checkpoint"


@dataclass(frozen=True, slots=True)
class LoadResult:
    """What `load` found. The lists are the same on every rank, and empty after a strict load.

    Attributes:
        extras: This rank's, if as many ranks saved as are loading, and otherwise rank 0's.
        extras_by_rank: Those of each rank that saved.
        missing_keys: What the model or an optimizer has and the checkpoint lacks.
        unexpected_keys: What the checkpoint has and they lack.
        mismatched_keys: What both have, in shapes or types that do not convert.
    """

    extras: Any
    extras_by_rank: list[Any]
    missing_keys: list[str]
    unexpected_keys: list[str]
    mismatched_keys: list[str]


def load(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizers = None,
    *,
    strict: bool = True,
    rename: Mapping[str, str] | None = None,
    mmap: bool = False,
    grow: bool = False,
    process_group: dist.ProcessGroup | None = None,
) -> LoadResult:
    """Fill a model and its optimizers, in place, under whatever plan and float types they have.

    Collective among the ranks that hold the model. If the checkpoint is damaged or does not fit,
    all of them raise `CheckpointError` and nothing has changed.

    Args:
        optimizer: One optimizer or a list. Fused tables get any state that was saved for them,
            learning rate included, unless it is `False`.
        strict: If false, skip what does not fit, and list it in the result.
        rename: From saved names, or their prefixes, to present ones.
        mmap: Serve a quantized collection's shards from the files, where they are whole rows on
            CPU, and share their memory with other processes. The rest is copied as usual.
        grow: Let a static table load into one with more rows, whose other rows stay as they are
            and get fresh optimizer state. A dynamic table always loads at any capacity.
        process_group: As in `save`.
    """
    group = find_process_group(model, process_group)
    wait_for_background_save()
    needs_state = optimizer is not None and optimizer is not False
    with ExitStack() as stack, torch.no_grad():

        def prepare() -> tuple[Checkpoint, ModelState, LoadPlan]:
            state, checkpoint = ModelState(model, optimizer), stack.enter_context(Checkpoint(path))
            if mmap and isinstance(checkpoint.folder, RemotePath):
                raise CheckpointError(
                    f"mmap=True needs a local folder, not {checkpoint.folder}; download it first"
                )
            plan = plan_load(checkpoint, state, rename, needs_state=needs_state, grow=grow)
            return checkpoint, state, plan

        checkpoint, state, plan = run_and_sync_errors(group, prepare, _WHAT)
        call = checkpoint.identity, bool(strict), needs_state, bool(grow)
        refuse_different_calls(
            gather(group, call, _WHAT), "load different strict, grow or optimizer"
        )
        problems = gather_problems(group, checkpoint.manifest, plan, needs_state=needs_state)
        if problems and strict:
            way_out = "optimizer=False for the weights alone, or strict=False to skip these"
            raise mismatch_error(checkpoint, problems, way_out)
        run_and_sync_errors(group, lambda: _check_values(checkpoint, plan), _WHAT)
        run_and_sync_errors(group, lambda: _apply(checkpoint, state, plan, mmap=mmap), _WHAT)

    warn_of_dropped_ids(group, plan)
    manifest = checkpoint.manifest
    distinct = decode_value(list(manifest.extras))
    by_rank = [distinct[number] for number in manifest.extras_by_rank]
    rank = group.rank() if group is not None and group.size() == len(by_rank) else 0
    kinds = ("missing", "unexpected", "mismatched")
    skipped = ([problem.name for problem in problems if problem.kind == kind] for kind in kinds)
    return LoadResult(by_rank[rank], by_rank, *skipped)


def refuse_different_calls(calls: Sequence[tuple[object, ...]], what: str) -> None:
    """Raise unless all ranks have the same checkpoint's identity, and then the same arguments."""
    for rank, call in enumerate(calls):
        if call[0] != calls[0][0]:
            raise CheckpointError(
                f"ranks 0 and {rank} opened different checkpoints; give every rank the same "
                f"folder, or load again if another job was saving to it"
            )
        if call != calls[0]:
            raise ValueError(f"ranks 0 and {rank} gave {what} arguments")


def gather_problems(
    group: Ranks, manifest: Manifest, plan: LoadPlan, *, needs_state: bool
) -> list[Problem]:
    """Return every rank's problems, and the saved entries that no rank uses. Collective."""
    reports = gather_distinct(group, (plan.used_names, plan.used_states, plan.problems), _WHAT)
    used_names, used_states, problems = set[str](), set[str](), dict[tuple[str, str], Problem]()
    for names, states, own in {id(report): report for report in reports}.values():
        used_names.update(names)
        used_states.update(states)
        for problem in own:
            problems.setdefault(problem[:2], problem)
    for key in [*manifest.tensors, *manifest.values]:
        if not key.state and key.name not in used_names:
            layout = manifest.tensors.get(key, "a value")
            problem = Problem(
                "unexpected", key.name, f"{key.name!r}, {layout}, is not in the model"
            )
        elif key.state and needs_state and key.name in used_names and key.name not in used_states:
            text = f"the checkpoint has state for {key.name!r}, which no optimizer here holds"
            problem = Problem("unexpected", f"{key.name}:optimizer", text)
        else:
            continue
        problems.setdefault(problem[:2], problem)
    return list(problems.values())


def mismatch_error(
    checkpoint: Checkpoint, problems: Sequence[Problem], way_out: str
) -> CheckpointError:
    """Return the error for a checkpoint that does not fit."""
    lines = [f"  {problem.kind}: {problem.text}" for problem in problems[:MAX_PROBLEMS_SHOWN]]
    if len(problems) > len(lines):
        lines.append(f"  and {len(problems) - len(lines):,} more")
    lines.append(f"Use rename= for tensors whose names have changed, {way_out}.")
    heading = f"the checkpoint {checkpoint.folder} does not fit, and nothing was loaded:"
    return CheckpointError("\n".join([heading, *lines]))


def _check_values(checkpoint: Checkpoint, plan: LoadPlan) -> None:
    """Read all that this rank needs, and raise if it is damaged or would overflow."""
    for key, target, rehash in plan.tensors:
        parts = parts_of(target)
        boxes = rehash.saved_boxes(parts) if rehash else [part.box for part in parts]
        for box, values, _ in checkpoint.blocks(key, boxes):
            refuse_overflow(key, box, values, target.dtype)
        for rows, columns, values in checkpoint.patches(key, boxes):
            if values.dtype != target.dtype:
                box = (range(int(rows[0]), int(rows[-1]) + 1), *columns)
                refuse_overflow(key, box, values, target.dtype)


def refuse_overflow(key: Key, box: Box, values: Tensor, dtype: torch.dtype) -> None:
    """Raise if some saved values, which lie in `box`, are too large for a float type."""
    if values.dtype == dtype or torch.finfo(values.dtype).max <= torch.finfo(dtype).max:
        return
    values, largest = values.float() if values.itemsize == 1 else values, torch.finfo(dtype).max
    if max(map(abs, torch.aminmax(values))) <= largest:
        return
    overflows = values.isfinite() & ~values.to(dtype).float().isfinite()
    if overflows.any():
        raise CheckpointError(
            f"{str(key)!r} holds {values[overflows][0].item()} in {format_box(box)}, but {dtype} "
            f"ends at {largest}, and nothing was loaded; load it into a wider type"
        )


def _apply(checkpoint: Checkpoint, state: ModelState, plan: LoadPlan, *, mmap: bool) -> None:
    tables = {id(plan.state_dict[n]): n for n in state.tables if mmap and n in plan.state_dict}
    try:
        for key, target, rehash in plan.tensors:
            if rehash:
                rehash.fill(key, parts_of(target))
            elif name := tables.get(id(target)):
                checkpoint.fill(key, _map_shards(checkpoint, key, state, name, target))
            else:
                checkpoint.fill(key, parts_of(target))
        state.load_dense(plan.state_dict)
    except Exception as error:
        raise CheckpointError(
            f"the model is now partly loaded, so load it again: {error}"
        ) from error
    load_seeds(checkpoint.manifest, state, plan)
    for optimizer, param, own in plan.optimizer_states:
        register_optimizer(optimizer)
        optimizer.state.pop(param, None)
        if own:
            optimizer.state[param] = own
    for optimizer in dict.fromkeys(each for each, _, _ in plan.optimizer_states):
        place_state(optimizer)
    for named, options in plan.options:
        named.load_options(options)


def load_seeds(manifest: Manifest, state: ModelState, plan: LoadPlan) -> None:
    """Give the loaded tables the seeds of their stochastic rounding."""
    for name, info in state.tables.items():
        if name in plan.state_dict and plan.saved_names[name] in manifest.tables:
            info.key = manifest.tables[plan.saved_names[name]].seed


def _map_shards(
    checkpoint: Checkpoint, key: Key, state: ModelState, name: str, target: Tensor
) -> list[Part]:
    """Memory-map a quantized table's shards that lie whole in a file. Return the other parts."""
    shards = state.shards_of(name)
    if not shards or not state.tables[name].is_for_serving:
        return parts_of(target)
    stored, left = checkpoint.manifest.tensors[key], []
    for shard in shards:
        box = (shard.piece.rows, range(stored.shape[1]))
        chunk = next((each for each in stored.chunks if intersect(each.box, box) == box), None)
        weight = shard.weight
        if (
            chunk
            and weight.is_cpu
            and not isinstance(weight, CachedTensor)
            and (weight.dtype, weight.shape[1]) == (stored.dtype, len(box[1]))
        ):
            weight.data = checkpoint.mapped_rows(key, chunk, box[0])
            checkpoint.apply_increments(key, parts_of(shard.whole_weight()))
        else:
            left += parts_of(shard.whole_weight())
    return left


def warn_of_dropped_ids(group: Ranks, plan: LoadPlan) -> None:
    """Warn on every rank of each dynamic table that has lost ids. Collective."""
    own = {name: (each.capacity, each.dropped) for name, each in plan.rehashed.items()}
    merged: dict[tuple[str, int], dict[range, int]] = defaultdict(dict)
    for report in gather(group, own, _WHAT):
        for name, (capacity, pieces) in report.items():
            merged[name, capacity] |= pieces
    for (name, capacity), pieces in merged.items():
        if dropped := sum(pieces.values()):
            warnings.warn(
                f"{name!r} has dropped {dropped:,} ids, the least recently used of buckets that "
                f"are full at a capacity of {capacity:,}; a multiple of the saved one keeps all",
                stacklevel=3,
            )
