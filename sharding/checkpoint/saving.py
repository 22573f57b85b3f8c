"""Saving a model and its optimizers, in three steps.

1. Snapshot: the ranks agree on what there is to save, and on who writes what.
2. Write: each rank writes its own file.
3. Commit: rank 0 puts the manifest in place.

Only the first step looks at the model, so the others can run in the background.
"""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch.distributed as dist
from torch import nn

from sharding.checkpoint.background import finish_background_save, start_background_save
from sharding.checkpoint.commit import Save, begin_save, commit_save
from sharding.checkpoint.copy_on_write import FrozenModel
from sharding.checkpoint.locations import Location
from sharding.checkpoint.snapshot import WHAT, Snapshot, take_snapshot
from sharding.checkpoint.tracking import track_changes
from sharding.checkpoint.writer import WriteItem, WrittenFile, write_rank_file
from sharding.comm.objects import Ranks, gather, rank_in, run_and_sync_errors, side_group
from sharding.modules.model_state import Optimizers, find_process_group


def save(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizers = None,
    *,
    extras: Any = None,
    incremental: bool = False,
    process_group: dist.ProcessGroup | None = None,
) -> None:
    """Write a checkpoint to a folder or a URL. One that is there stays whole until this one is.

    Collective among the ranks that hold the model. It first waits for any `async_save`.

    Args:
        optimizer: One optimizer or a list. Fused tables' state is saved too, unless it is `False`.
        extras: Small values for `load` to return, such as a step and a scheduler's state dict.
            Each rank may give its own; `None` stands for rank 0's.
        incremental: Of the tables, write only the rows that have changed since this model's last
            save to the folder. The save is a full one if the folder's last was not that, or if
            its increments would outweigh their base.
        process_group: Defaults to that of the model's tables, DDP or DTensors. A model with none
            of them is saved by this process alone.
    """
    group = find_process_group(model, process_group)
    run_and_sync_errors(group, finish_background_save, WHAT)
    snapshot = take_snapshot(path, model, optimizer, extras, group)
    with (
        lock_folder(snapshot.folder, group) as begun,
        track_changes(snapshot, begun, group, incremental=incremental, in_background=False) as own,
    ):
        items = nullcontext([source.item() for source in own.sources])
        commit(own, begun, write(items, begun, group), group)


def async_save(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizers = None,
    *,
    extras: Any = None,
    incremental: bool = False,
    process_group: dist.ProcessGroup | None = None,
) -> Future[None]:
    """Start a `save` of the present state, and return while a thread writes it. Collective.

    Training may go on. A failure is raised on every rank, by the future's `result()` or else by the
    next save. The process does not exit before the save has ended.
    """
    group = find_process_group(model, process_group)
    run_and_sync_errors(group, finish_background_save, WHAT)
    snapshot = take_snapshot(path, model, optimizer, extras, group)
    ranks = side_group(group, "saving in the background")
    with ExitStack() as stack:
        begun = stack.enter_context(lock_folder(snapshot.folder, group))
        own = stack.enter_context(
            track_changes(snapshot, begun, group, incremental=incremental, in_background=True)
        )

        def freeze() -> FrozenModel:
            stack.callback((frozen := FrozenModel(own)).release)
            return frozen

        frozen, cleanup = run_and_sync_errors(group, freeze, WHAT), stack.pop_all()

    def finish() -> None:
        with cleanup:
            commit(own, begun, write(frozen.reading(), begun, ranks), ranks)

    future = start_background_save(finish)
    if frozen.must_wait:
        frozen.wait()
    return future


@contextmanager
def lock_folder(folder: Location, group: Ranks) -> Iterator[Save]:
    """Lock the folder on rank 0, and yield the save on every rank. Collective."""
    with ExitStack() as stack:

        def begin() -> Save | None:
            return stack.enter_context(begin_save(folder)) if rank_in(group) == 0 else None

        begun = run_and_sync_errors(group, begin, WHAT)
        save_id = gather(group, begun.id if begun else "", WHAT)[0]
        yield begun or Save(folder, save_id)


def write(
    items: AbstractContextManager[Sequence[WriteItem]], begun: Save, group: Ranks
) -> list[WrittenFile]:
    """Write and sync this rank's file, and return the files of all ranks. Collective."""

    def write_own() -> WrittenFile | None:
        with items as own:
            return write_rank_file(begun.folder, begun.id, rank_in(group), own) if own else None

    return [f for f in gather(group, run_and_sync_errors(group, write_own, WHAT), WHAT) if f]


def commit(snapshot: Snapshot, begun: Save, files: Sequence[WrittenFile], group: Ranks) -> None:
    """Make the written files the folder's checkpoint. Collective."""

    def commit_on_rank_0() -> None:
        if rank_in(group) == 0:
            commit_save(begun, snapshot.draft, snapshot.aliases, files, snapshot.patched)

    run_and_sync_errors(group, commit_on_rank_0, WHAT)
