"""Choosing between a full save and an increment, and the rows that an increment writes."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from sharding.checkpoint.commit import Save, has_all_files
from sharding.checkpoint.format import IncrementMetadata, Key
from sharding.checkpoint.snapshot import WHAT, LiveTable, Snapshot, Source
from sharding.comm.objects import gather, run_and_sync_errors
from sharding.optim.torch_optim_checks import watch_steps_of_saved_tables
from sharding.tables.changes import changes_of, stop_tracking, track_rows
from sharding.tables.dynamic.store import dynamic_store
from sharding.tables.info import table_info
from sharding.tables.store import store_of

# Of a rank's tables, this much is kept to notice writes through `.data`.
SAMPLE_BYTES = 2 * 2**20
# Increments are folded in at this share of a full save's bytes. Their rows are scattered, so a byte
# takes twice as long to load or more: at 1, `benchmarks.saves` found loads 3.8 times as slow.
FOLD_RATIO = 0.5
# A patch counts for this much twice, and once more for each rank, all of which parse its index.
PATCH_COST_BYTES = 64 * 2**10
# Fewer increments than this add little to the time that any load takes.
FREE_INCREMENTS = 8
# These bound the manifest, and the indexes that every rank reads.
MAX_INCREMENTS, MAX_PATCHES = 1_000, 2**18


class _Report(NamedTuple):
    """What one rank tells the others.

    Attributes:
        call: Whether the save is incremental, and whether it is in the background.
        parent: From rank 0, the id of the folder's last save, if it has one.
        increments: From rank 0, the folder's, unless its base has other tensors than this save, or
            some of its files are gone.
        overwritten: The tables that may have changed in any row.
    """

    call: tuple[bool, bool]
    parent: str
    increments: Sequence[IncrementMetadata] | None
    overwritten: list[str]


@contextmanager
def track_changes(
    snapshot: Snapshot,
    save: Save,
    group: dist.ProcessGroup | None,
    *,
    incremental: bool,
    in_background: bool,
) -> Iterator[Snapshot]:
    """Yield what to write. Changes count from this save, if the block succeeds. Collective."""
    tables, call = snapshot.tables, (bool(incremental), in_background)
    own = run_and_sync_errors(group, lambda: _report(snapshot, save, call), WHAT)
    reports = gather(group, own, WHAT)
    if differing := [rank for rank, each in enumerate(reports) if each.call != reports[0].call]:
        raise ValueError(
            f"ranks 0 and {differing[0]} save in different ways; call save on all of them or "
            f"async_save on all, with the same incremental="
        )
    parents = {name: f"{reports[0].parent}/{name}" for name in tables}
    # A full save to a folder that has had increments is the base of the next.
    followed = [n for n, table in tables.items() if incremental or _knows(table, parents[n])]
    overwritten = {name for each in reports for name in each.overwritten}

    def begin() -> list[Source] | None:
        _watch(tables, followed, overwritten, in_background=in_background)
        is_known = incremental and all(_knows(table, parents[n]) for n, table in tables.items())
        sources = _changed_sources(snapshot, parents) if is_known else None
        for name in followed:
            track_rows(tables[name].weight).add_baseline(f"{save.id}/{name}", sparing=parents[name])
        return sources

    try:
        sources = run_and_sync_errors(group, begin, WHAT)
        if incremental and _agree_on_increment(snapshot, sources, reports[0].increments, group):
            patched = frozenset(_row_keys(snapshot))
            snapshot = replace(snapshot, sources=sources or [], patched=patched)
        yield snapshot
    except BaseException:
        # It is kept, since a save may be committed and its rank never learn of that.
        for name in followed:
            track_rows(tables[name].weight).demote(f"{save.id}/{name}")
        raise
    else:
        for name in followed:
            track_rows(tables[name].weight).baselines.pop(parents[name], None)
    finally:
        for table in tables.values():
            stop_tracking(table.weight)


def _stamps(table: LiveTable) -> Tensor | None:
    return store.stamps if (store := dynamic_store(table.weight)) else None


def _knows(table: LiveTable, baseline: str) -> bool:
    return (changes := changes_of(table.weight)) is not None and baseline in changes.baselines


def _row_keys(snapshot: Snapshot) -> set[Key]:
    return {key for table in snapshot.tables.values() for key in table.keys}


def _report(snapshot: Snapshot, save: Save, call: tuple[bool, bool]) -> _Report:
    overwritten = [
        name
        for name, table in snapshot.tables.items()
        if (changes := changes_of(table.weight)) and changes.check(table.tensors, _stamps(table))
    ]
    if (previous := save.previous) is None or not previous.saves:
        return _Report(call, "", None, overwritten)
    tensors, keys = snapshot.draft.tensors, _row_keys(snapshot)
    before, now = (
        {p for p in ties.items() if keys.intersection(p)}
        for ties in (previous.aliases(), snapshot.aliases)
    )
    is_same = before == now and all(previous.tensors.get(k, ())[:2] == tensors[k][:2] for k in keys)
    is_same = is_same and call[0] and has_all_files(save.folder, previous)
    return _Report(call, previous.saves[-1], previous.increments if is_same else None, overwritten)


def _watch(
    tables: Mapping[str, LiveTable],
    followed: Sequence[str],
    overwritten: set[str],
    *,
    in_background: bool,
) -> None:
    """Have every write to the tables noticed from now on, where any save needs that."""
    tensors = [tensor for table in tables.values() for tensor in table.tensors.values()]
    stride = sum(each.nbytes for each in tensors if store_of(each).is_direct) // SAMPLE_BYTES + 1
    for name, table in tables.items():
        if not (in_background or name in followed or changes_of(table.weight)):
            continue
        changes, info = track_rows(table.weight), table_info(table.weight)
        if name in overwritten:
            changes.mark_all()
        needs_stamps = name in followed or changes.baselines
        changes.watch(table.tensors, _stamps(table) if needs_stamps else None, stride)
        if not (info and (info.fused or info.is_for_serving)):
            watch_steps_of_saved_tables()


def _changed_sources(snapshot: Snapshot, parents: Mapping[str, str]) -> list[Source]:
    """Return the sources of an increment: the tables' changed rows, and all of the rest."""
    names = {key: name for name, table in snapshot.tables.items() for key in table.keys}

    # Sources of the same rows share one list, which is then written once.
    @cache
    def changed(name: str, first_row: int, count: int) -> Tensor:
        rows = track_rows(snapshot.tables[name].weight).rows_since(parents[name]) - first_row
        return torch.from_numpy(rows[slice(*rows.searchsorted([0, count]))])

    sources = (
        each._replace(rows=changed(names[each.key], each.first_row, len(each.box[0])))
        if each.key in names
        else each
        for each in snapshot.sources
    )
    return [source for source in sources if source.rows is None or len(source.rows)]


def _agree_on_increment(
    snapshot: Snapshot,
    sources: Sequence[Source] | None,
    earlier: Sequence[IncrementMetadata] | None,
    group: dist.ProcessGroup | None,
) -> bool:
    """Return whether an increment can be written, and need not be folded in. Collective."""
    items = [source.item() for source in sources or ()]
    lists = {id(item.patch[1]): item.patch[1].nbytes for item in items if item.patch}
    nbytes = sum(item.nbytes for item in items) + sum(lists.values())
    patches = sum(item.patch is not None for item in items)
    keys = sorted(_row_keys(snapshot)) if sources is not None else None
    reports = gather(group, (keys, nbytes, patches), WHAT)
    if earlier is None or not keys or any(each[0] != keys for each in reports):
        return False
    nbytes = sum(each[1] for each in reports) + sum(each.nbytes for each in earlier)
    patches = sum(each[2] for each in reports) + sum(each.patches for each in earlier)
    if len(earlier) >= FREE_INCREMENTS:
        nbytes += PATCH_COST_BYTES * (2 + len(reports)) * (patches + len(earlier))
    whole = sum(
        t.nbytes for key, t in snapshot.draft.tensors.items() if key not in snapshot.aliases
    )
    fits = nbytes <= FOLD_RATIO * whole
    return fits and len(earlier) < MAX_INCREMENTS and patches <= MAX_PATCHES
