"""Saving a model and its optimizers, in three steps.

1. Snapshot: the ranks agree on what there is to save, and on who writes what.
2. Write: each rank writes its own file.
3. Commit: rank 0 renames the manifest into place.

Only the first step looks at the model. The others need just the snapshot and a process group.
"""

import json
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from planner.spec.discovery import find_collections, table_weights
from planner.spec.errors import format_bytes
from sharding.base.errors import CheckpointError
from sharding.checkpoint.format import (
    Key,
    Manifest,
    ParamGroupMetadata,
    TableMetadata,
    TensorMetadata,
    check_nesting,
    digest,
    encode_value,
    format_layout,
    raw_bytes,
)
from sharding.checkpoint.locations import Location, locate
from sharding.checkpoint.writer import (
    WriteItem,
    WrittenFile,
    begin_save,
    commit_save,
    write_rank_file,
)
from sharding.comm.objects import gather, gather_distinct, run_and_sync_errors
from sharding.modules.model_state import ModelState, Optimizers, check_tensor, find_process_group
from sharding.optim.state_dicts import whole_state
from sharding.tables.boxes import Box, Part, index_within, tiles, whole_box
from sharding.tables.info import table_info
from sharding.tables.piece_tensor import is_in_parts, parts_of, whole_shape

MAX_EXTRAS_BYTES = 16 * 2**20
_WHAT = "saving a checkpoint"


@dataclass(frozen=True, slots=True)
class Snapshot:
    """One rank's share of a save.

    Attributes:
        draft: The manifest, without files or chunks. It and `aliases` are the same on every rank.
        aliases: For each later name of a tied tensor, its first name.
        items: What this rank writes. They are views of the live tensors, not copies.
    """

    folder: Location
    draft: Manifest
    aliases: Mapping[Key, Key]
    items: Sequence[WriteItem]


@dataclass(frozen=True, slots=True)
class _Metadata:
    """What one rank knows of the checkpoint. It is the same on most ranks.

    Attributes:
        replicated: The tensors that are whole here, each with a digest if all copies should agree.
    """

    tensors: dict[Key, TensorMetadata] = field(default_factory=dict)
    replicated: dict[Key, str | None] = field(default_factory=dict)
    aliases: dict[Key, Key] = field(default_factory=dict)
    values: dict[Key, Any] = field(default_factory=dict)
    tables: dict[str, TableMetadata] = field(default_factory=dict)
    groups: list[ParamGroupMetadata] = field(default_factory=list)
    hashed: list[str] = field(default_factory=list)


def save(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizers = None,
    *,
    extras: Any = None,
    process_group: dist.ProcessGroup | None = None,
) -> None:
    """Write a checkpoint to a folder or a URL. One that is there stays whole until this one is.

    Collective among the ranks that hold the model.

    Args:
        optimizer: One optimizer or a list. Fused tables' state is saved too, unless it is `False`.
        extras: Small values for `load` to return, such as a step and a scheduler's state dict.
            Each rank may give its own; `None` stands for rank 0's.
        process_group: Defaults to that of the model's tables, DDP or DTensors. A model with none
            of them is saved by this process alone.
    """
    group = find_process_group(model, process_group)
    snapshot = take_snapshot(path, model, optimizer, extras, group)
    with lock_folder(snapshot.folder, group) as save_id:
        files = write(snapshot, save_id, group)
        commit(snapshot, save_id, files, group)


def take_snapshot(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizers,
    extras: Any,
    group: dist.ProcessGroup | None,
) -> Snapshot:
    """Return this rank's share of a save, or raise on every rank. Collective; writes nothing."""
    folder, metadata, tensors, shards, own_extras = run_and_sync_errors(
        group,
        lambda: (
            locate(path),
            *_describe(model, optimizer),
            _encode_extras(extras),
        ),
        _WHAT,
    )
    by_rank = _distinct_by_rank(gather_distinct(group, metadata, _WHAT))
    all_shards = gather(group, shards, _WHAT)
    merged = _merge(by_rank)
    writers = _choose_writers(merged, by_rank, all_shards)
    items = [
        _write_item(key, part)
        for key, tensor in tensors.items()
        for part in parts_of(tensor)
        if part.is_primary and key in writers and writers[key].get(part.box) == _rank(group)
    ]
    draft = _draft_manifest(merged, gather_distinct(group, own_extras, _WHAT))
    return Snapshot(folder, draft, merged.aliases, items)


@contextmanager
def lock_folder(folder: Location, group: dist.ProcessGroup | None) -> Iterator[str]:
    """Lock the folder on rank 0, and yield the save's id on every rank. Collective."""
    with ExitStack() as stack:

        def begin() -> str:
            return stack.enter_context(begin_save(folder)) if _rank(group) == 0 else ""

        yield gather(group, run_and_sync_errors(group, begin, _WHAT), _WHAT)[0]


def write(snapshot: Snapshot, save_id: str, group: dist.ProcessGroup | None) -> list[WrittenFile]:
    """Write and sync this rank's file, and return the files of all ranks. Collective."""

    def write_own() -> WrittenFile | None:
        if not snapshot.items:
            return None
        return write_rank_file(snapshot.folder, save_id, _rank(group), snapshot.items)

    return [
        file for file in gather(group, run_and_sync_errors(group, write_own, _WHAT), _WHAT) if file
    ]


def commit(
    snapshot: Snapshot, save_id: str, files: Sequence[WrittenFile], group: dist.ProcessGroup | None
) -> None:
    """Make the written files the folder's checkpoint. Collective."""

    def commit_on_rank_0() -> None:
        if _rank(group) == 0:
            commit_save(snapshot.folder, save_id, snapshot.draft, snapshot.aliases, files)

    run_and_sync_errors(group, commit_on_rank_0, _WHAT)


def _rank(group: dist.ProcessGroup | None) -> int:
    return 0 if group is None else group.rank()


def _describe(
    model: nn.Module, optimizers: Optimizers
) -> tuple[_Metadata, dict[Key, Tensor], dict[Key, list[Box]]]:
    """Return this rank's metadata, its tensors, and the boxes that it holds of the sharded ones."""
    state = ModelState(model, optimizers)
    hashed = [name for name, info in state.tables.items() if info.config.hash_ids]
    metadata = _Metadata(tables=_describe_tables(state), hashed=hashed)
    entries = {Key(name): value for name, value in state.state_dict.items()}
    for group in state.groups:
        options = encode_value(group.options, f"{group.kind}'s options")
        metadata.groups.append(ParamGroupMetadata(group.kind, options, tuple(group.params)))
        for name, param in group.params.items():
            for entry, value in group.optimizer.state.get(param, {}).items():
                entries[Key(name, entry)] = whole_state(param, value)
    tensors, shards, first_keys = {}, {}, dict[int, Key]()
    for key, value in entries.items():
        if not isinstance(value, Tensor):
            metadata.values[key] = encode_value(value, repr(str(key)))
            continue
        check_tensor(key, value)
        tensors[key] = value
        metadata.tensors[key] = TensorMetadata(whole_shape(value), value.dtype)
        variable = state.variables[key.name]
        info = table_info(variable)
        if not key.state and first_keys.setdefault(id(variable), key) != key:
            metadata.aliases[key] = first_keys[id(variable)]
        elif value.dim() and ((info and info.placement) or is_in_parts(value)):
            shards[key] = [part.box for part in parts_of(value) if part.is_primary]
        else:
            must_agree = isinstance(variable, nn.Parameter) and not key.state and not info
            is_checked = must_agree and dist.is_initialized() and type(value) is Tensor
            metadata.replicated[key] = digest(raw_bytes(value)) if is_checked else None
    return metadata, tensors, {key: boxes for key, boxes in shards.items() if boxes}


def _describe_tables(state: ModelState) -> dict[str, TableMetadata]:
    """Return the tables of the model's collections, by their names in the state dict."""
    users: dict[int, list[tuple[str, str]]] = {}
    for path, collection in find_collections(state.model).items():
        for name, weight in table_weights(collection).items():
            users.setdefault(id(weight), []).append((path, name))
    tables = {}
    for name, info in state.tables.items():
        if own := users.get(id(state.variables[name])):
            # Of the collections that share a weight, the one that this name lies in.
            path, table = next((each for each in own if name.startswith(f"{each[0]}.")), own[0])
            shape = info.config.data_type.name, info.config.embedding_dim
            tables[name] = TableMetadata(path, table, *shape, info.key)
    return tables


def _encode_extras(extras: Any) -> str:
    check_nesting(data := encode_value(extras, "extras"), "extras")
    text = json.dumps(data)
    if len(text) > MAX_EXTRAS_BYTES:
        raise ValueError(
            f"the extras take {format_bytes(len(text))} as JSON, past the limit of "
            f"{format_bytes(MAX_EXTRAS_BYTES)}; make large tensors buffers of the model"
        )
    return text


def _distinct_by_rank(gathered: Sequence[_Metadata]) -> dict[int, _Metadata]:
    """Return each distinct result of `gather_distinct` under the lowest rank that has it."""
    lowest: dict[int, int] = {}
    for rank, metadata in enumerate(gathered):
        lowest.setdefault(id(metadata), rank)
    return {rank: gathered[rank] for rank in lowest.values()}


def _merge(by_rank: Mapping[int, _Metadata]) -> _Metadata:
    """Return all that any rank has. Where they differ the lowest rank wins, as it does in DDP."""
    merged, grouped = _Metadata(), set[str]()
    for rank, own in by_rank.items():
        for key, tensor in own.tensors.items():
            if (known := merged.tensors.setdefault(key, tensor)) != tensor:
                raise CheckpointError(
                    f"{str(key)!r} is {tensor} on rank {rank} but {known} on a lower rank; make it "
                    f"a DTensor, or give each rank's its own name"
                )
        if differing := [k for k, v in own.replicated.items() if merged.replicated.get(k, v) != v]:
            warnings.warn(
                f"parameter {str(differing[0])!r} differs on rank {rank} from its copy on a lower "
                f"rank, and only that copy is saved; put it under DDP, or make it a DTensor",
                RuntimeWarning,
                stacklevel=4,
            )
        for name in ("replicated", "aliases", "values", "tables"):
            getattr(merged, name).update(getattr(own, name) | getattr(merged, name))
        merged.hashed.extend(own.hashed)
        for group in own.groups:
            if params := tuple(name for name in group.params if name not in grouped):
                merged.groups.append(group._replace(params=params))
                grouped.update(params)
    return merged


def _choose_writers(
    merged: _Metadata, by_rank: Mapping[int, _Metadata], shards: Sequence[Mapping[Key, list[Box]]]
) -> dict[Key, dict[Box, int]]:
    """Return the lowest rank that holds each box of each tensor, or raise if they leave a gap."""
    writers: dict[Key, dict[Box, int]] = {k: {} for k in merged.tensors if k not in merged.aliases}
    for rank, metadata in by_rank.items():
        for key in writers.keys() & metadata.replicated.keys():
            writers[key].setdefault(whole_box(merged.tensors[key].shape), rank)
    for rank, own in enumerate(shards):
        for key in writers.keys() & own.keys():
            writers[key] = dict.fromkeys(own[key], rank) | writers[key]
    for key, boxes in writers.items():
        shape, dtype, _ = merged.tensors[key]
        if not tiles(list(boxes), whole_box(shape)):
            raise CheckpointError(
                f"the ranks' parts of {str(key)!r} overlap or leave a gap: "
                f"{format_layout(dtype, shape, list(boxes))}; call save on every rank that holds a "
                f"part, with the same optimizers, and give their process_group"
            )
    return writers


def _write_item(key: Key, part: Part) -> WriteItem:
    def read(box: Box) -> Tensor:
        return part.values[index_within(box, part.box)]

    return WriteItem(key, part.values.dtype, part.box, read)


def _draft_manifest(merged: _Metadata, extras_by_rank: Sequence[str]) -> Manifest:
    texts = [extras_by_rank[0] if text == "null" else text for text in extras_by_rank]
    positions = {text: position for position, text in enumerate(dict.fromkeys(texts))}
    return Manifest(
        files={},
        tensors=merged.tensors,
        values=merged.values,
        tables=merged.tables,
        groups=merged.groups,
        extras=[json.loads(text) for text in positions],
        extras_by_rank=[positions[text] for text in texts],
        hashed=sorted(set(merged.hashed)),
    )
