"""Loading a checkpoint: match the names, check every byte that is needed, and only then copy."""

import os
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sharding.checkpoint.contents import Contents, Optimizers, group_of
from sharding.checkpoint.manifest import Key, Manifest
from sharding.checkpoint.mapping import map_pieces
from sharding.checkpoint.matching import Match, Problem, match_contents
from sharding.checkpoint.reading import Checkpoint
from sharding.checkpoint.values import decode_value
from sharding.comm.objects import gather, gather_distinct, run_and_sync_errors
from sharding.errors import CheckpointError
from sharding.optim.registry import register_optimizer
from sharding.state.boxes import Part, format_box
from sharding.state.pieces import parts_of

_WHAT = "loading a checkpoint"
_MOST_PROBLEMS_SHOWN = 10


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
        mmap: Serve a quantized collection's pieces from the files, where they are whole rows on
            CPU, and share their memory with other processes. The rest is copied as usual.
        process_group: As in `save`.
    """
    group = group_of(model, process_group)
    asks_for_state = optimizer is not None and optimizer is not False
    with ExitStack() as stack, torch.no_grad():

        def prepare() -> tuple[Checkpoint, Contents, Match]:
            contents, checkpoint = Contents(model, optimizer), stack.enter_context(Checkpoint(path))
            match = match_contents(
                checkpoint.manifest, contents, rename, needs_state=asks_for_state
            )
            return checkpoint, contents, match

        checkpoint, contents, match = run_and_sync_errors(group, prepare, _WHAT)
        _refuse_differences(
            gather(group, (checkpoint.identity, bool(strict), asks_for_state), _WHAT)
        )
        problems = _all_problems(group, checkpoint.manifest, match, asks_for_state=asks_for_state)
        if problems and strict:
            raise _misfit(checkpoint, problems)
        run_and_sync_errors(group, lambda: _check_values(checkpoint, match), _WHAT)
        run_and_sync_errors(group, lambda: _apply(checkpoint, contents, match, mmap=mmap), _WHAT)

    manifest = checkpoint.manifest
    distinct = decode_value(list(manifest.extras))
    by_rank = [distinct[number] for number in manifest.extras_by_rank]
    rank = group.rank() if group is not None and group.size() == len(by_rank) else 0
    kinds = ("missing", "unexpected", "mismatched")
    skipped = ([problem.name for problem in problems if problem.kind == kind] for kind in kinds)
    return LoadResult(by_rank[rank], by_rank, *skipped)


def _refuse_differences(calls: Sequence[tuple[str, bool, bool]]) -> None:
    for rank, call in enumerate(calls):
        if call[0] != calls[0][0]:
            raise CheckpointError(
                f"ranks 0 and {rank} opened different checkpoints; give every rank the same "
                f"folder, or load again if another job was saving to it"
            )
        if call != calls[0]:
            raise ValueError(
                f"ranks 0 and {rank} gave load different strict or optimizer arguments"
            )


def _all_problems(
    group: dist.ProcessGroup | None, manifest: Manifest, match: Match, *, asks_for_state: bool
) -> list[Problem]:
    """Return every rank's problems, and what no rank wants. Collective."""
    reports = gather_distinct(group, (match.seen, match.seen_states, match.problems), _WHAT)
    seen, seen_states, problems = set[str](), set[str](), dict[tuple[str, str], Problem]()
    for names, states, own in {id(report): report for report in reports}.values():
        seen.update(names)
        seen_states.update(states)
        for problem in own:
            problems.setdefault(problem[:2], problem)
    for key in [*manifest.tensors, *manifest.values]:
        if not key.state and key.name not in seen:
            layout = manifest.tensors.get(key, "a value")
            problem = Problem(
                "unexpected", key.name, f"{key.name!r}, {layout}, is not in the model"
            )
        elif key.state and asks_for_state and key.name in seen and key.name not in seen_states:
            text = f"the checkpoint has state for {key.name!r}, which no optimizer here holds"
            problem = Problem("unexpected", f"{key.name}:optimizer", text)
        else:
            continue
        problems.setdefault(problem[:2], problem)
    return list(problems.values())


def _misfit(checkpoint: Checkpoint, problems: Sequence[Problem]) -> CheckpointError:
    lines = [f"  {problem.kind}: {problem.text}" for problem in problems[:_MOST_PROBLEMS_SHOWN]]
    if len(problems) > len(lines):
        lines.append(f"  and {len(problems) - len(lines):,} more")
    lines.append(
        "Use rename= for tensors whose names have changed, optimizer=False for the weights alone, "
        "or strict=False to skip these."
    )
    heading = f"the checkpoint {checkpoint.folder} does not fit, and nothing was loaded:"
    return CheckpointError("\n".join([heading, *lines]))


def _check_values(checkpoint: Checkpoint, match: Match) -> None:
    """Read all that this rank needs, and raise if it is damaged or would overflow."""
    for key, target in match.tensors:
        stored = checkpoint.manifest.tensors[key].dtype
        narrows = stored != target.dtype and torch.finfo(stored).max > torch.finfo(target.dtype).max
        for block in checkpoint.blocks(key, [part.box for part in parts_of(target)]):
            if narrows:
                _refuse_overflow(key, block, target)


def _refuse_overflow(key: Key, block: Part, target: Tensor) -> None:
    values, largest = block.values, torch.finfo(target.dtype).max
    values = values.float() if values.itemsize == 1 else values
    if max(map(abs, torch.aminmax(values))) <= largest:
        return
    overflows = values.isfinite() & ~values.to(target.dtype).float().isfinite()
    if overflows.any():
        raise CheckpointError(
            f"{str(key)!r} holds {values[overflows][0].item()} in {format_box(block.box)}, but "
            f"{target.dtype} ends at {largest}, and nothing was loaded; load it into a wider type"
        )


def _apply(checkpoint: Checkpoint, contents: Contents, match: Match, *, mmap: bool) -> None:
    tables = {id(match.state[n]): n for n in contents.tags if mmap and n in match.state}
    try:
        for key, target in match.tensors:
            if name := tables.get(id(target)):
                checkpoint.fill(key, map_pieces(checkpoint, key, contents, name, target))
            else:
                checkpoint.fill(key, parts_of(target))
        # The tables are in place. The rest may be copies, or have hooks that must see a load.
        state: Any = OrderedDict((n, v) for n, v in match.state.items() if n not in contents.tags)
        state._metadata = getattr(contents.state, "_metadata", None)
        contents.model.load_state_dict(state, strict=False)
    except Exception as error:
        raise CheckpointError(
            f"the model is now partly loaded, so load it again: {error}"
        ) from error
    for name, tag in contents.tags.items():
        if name in match.state and (facts := checkpoint.manifest.tables.get(match.sources[name])):
            tag.key = facts.seed
    for named, param, own in match.optimizer_states:
        register_optimizer(named.optimizer)
        named.optimizer.state.pop(param, None)
        if own:
            named.optimizer.state[param] = own
    for named, options in match.options:
        for name, value in options.items():
            old = named.group.get(name)
            are_tensors = isinstance(old, Tensor) and isinstance(value, Tensor)
            named.group[name] = value.to(old.device) if are_tensors else value  # type: ignore[union-attr]
