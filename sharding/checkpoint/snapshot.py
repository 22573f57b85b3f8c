"""The first step of a save: the ranks agree on what there is to save, and on who writes what."""

import json
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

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
from sharding.checkpoint.writer import WriteItem
from sharding.comm.objects import gather, gather_distinct, rank_in, run_and_sync_errors
from sharding.modules.model_state import ModelState, Optimizers, check_tensor
from sharding.optim.state_dicts import whole_state
from sharding.tables.boxes import (
    Box,
    Part,
    index_within,
    intersect,
    take_rows,
    tiles,
    volume,
    whole_box,
)
from sharding.tables.cache.tensor import CachedTensor
from sharding.tables.dynamic.state_dicts import ROW_ENTRIES, entry_name
from sharding.tables.info import table_info
from sharding.tables.piece_tensor import is_in_parts, parts_of, whole_shape

MAX_EXTRAS_BYTES = 16 * 2**20
# The copies of a piece share out its rows, but in runs no shorter than this.
MIN_SHARED_ROWS = 2**16
WHAT = "saving a checkpoint"


class Source(NamedTuple):
    """A box that this rank writes, and its values: a view of the live tensor, until it is copied.

    Attributes:
        rows: In an increment, the only rows of `values` that are written, ascending.
        first_row: The row of the rank's piece at which `values` begin.
    """

    key: Key
    box: Box
    values: Tensor
    rows: Tensor | None = None
    first_row: int = 0

    def item(self, read: Callable[[Box], Tensor] | None = None) -> WriteItem:
        """Return it for the writer, to be read from `values` or with another function."""
        rows, read = self.rows, read or self._read
        if rows is None:
            return WriteItem(self.key, self.values.dtype, self.box, read, 1)
        box = (range(len(rows)), *self.box[1:])
        return WriteItem(self.key, self.values.dtype, box, read, 1, (self.box, rows))

    def _read(self, box: Box) -> Tensor:
        if self.rows is None:
            return self.values[index_within(box, self.box)]
        return take_rows(self.values, self.rows[box[0].start : box[0].stop])


class LiveTable(NamedTuple):
    """A table whose changes can be followed by row.

    Attributes:
        tensors: Its weight under "", and its optimizer state with rows, as the optimizer has it.
        keys: Their names in the checkpoint, and those of any ids and stamps.
    """

    tensors: dict[str, Tensor]
    keys: list[Key]
    has_optimizer: bool

    @property
    def weight(self) -> Tensor:
        """The parameter."""
        return self.tensors[""]


@dataclass(frozen=True, slots=True)
class Snapshot:
    """One rank's share of a save.

    Attributes:
        draft: The manifest, without files or chunks. It and `aliases` are the same on every rank.
        aliases: For each later name of a tied tensor, its first name.
        patched: In an increment, the tensors of which only some rows are written.
    """

    folder: Location
    draft: Manifest
    aliases: Mapping[Key, Key]
    sources: Sequence[Source]
    tables: Mapping[str, LiveTable]
    patched: frozenset[Key] | None = None


@dataclass(frozen=True, slots=True)
class _Metadata:
    """What one rank knows of the checkpoint. It is the same on most ranks.

    Attributes:
        replicated: The tensors that are whole here, each with a digest if all copies should agree.
        unsplit: The tensors whose pieces each have one writer: cached ones, and those for serving,
            which a load can then map into memory.
    """

    tensors: dict[Key, TensorMetadata] = field(default_factory=dict)
    replicated: dict[Key, str | None] = field(default_factory=dict)
    aliases: dict[Key, Key] = field(default_factory=dict)
    values: dict[Key, Any] = field(default_factory=dict)
    tables: dict[str, TableMetadata] = field(default_factory=dict)
    groups: list[ParamGroupMetadata] = field(default_factory=list)
    hashed: list[str] = field(default_factory=list)
    unsplit: set[Key] = field(default_factory=set)


def take_snapshot(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizers,
    extras: Any,
    group: dist.ProcessGroup | None,
) -> Snapshot:
    """Return this rank's share of a save, or raise on every rank. Collective; writes nothing."""
    folder, state, metadata, tensors, shards, own_extras = run_and_sync_errors(
        group,
        lambda: (
            locate(path),
            described := ModelState(model, optimizer),
            *_describe(described),
            _encode_extras(extras),
        ),
        WHAT,
    )
    by_rank = _distinct_by_rank(gather_distinct(group, metadata, WHAT))
    all_shards, leaders = zip(*gather(group, (shards, _leaders(state)), WHAT), strict=True)
    merged = _merge(by_rank)
    writers = _choose_writers(merged, by_rank, all_shards, leaders)
    own = {
        key: [box for box, rank in boxes.items() if rank == rank_in(group)]
        for key, boxes in writers.items()
    }
    sources = [
        _source(key, part, box)
        for key, tensor in tensors.items()
        for part in parts_of(tensor)
        for box in own.get(key, ())
        if part.is_primary and (box == part.box or intersect(box, part.box) == box)
    ]
    draft = _draft_manifest(merged, gather_distinct(group, own_extras, WHAT))
    # The working directory may change during a background save.
    folder = folder.absolute() if isinstance(folder, Path) else folder
    return Snapshot(folder, draft, merged.aliases, sources, _live_tables(state, merged.aliases))


def _leaders(state: ModelState) -> dict[str, int]:
    """Return, for each table in several replica groups, the first of its wrapper's ranks."""
    return {
        name: dist.get_global_rank(group, 0)
        for name, info in state.tables.items()
        if info.placement
        and info.placement.groups.count > 1
        and (group := info.placement.context.object_group)
    }


def _source(key: Key, part: Part, box: Box) -> Source:
    if box == part.box:
        return Source(key, box, part.values)
    values = part.values[index_within(box, part.box)]
    return Source(key, box, values, None, box[0].start - part.box[0].start)


def _live_tables(state: ModelState, aliases: Mapping[Key, Key]) -> dict[str, LiveTable]:
    tables = {}
    optimizers = {name: group.optimizer for group in state.groups for name in group.params}
    for name in state.tables:
        weight, own = state.variables[name], {}
        if Key(name) in aliases or type(weight) not in (nn.Parameter, CachedTensor):
            continue
        for entry, value in (
            optimizers[name].state.get(weight, {}).items() if name in optimizers else ()
        ):
            if isinstance(value, Tensor) and value.shape in (weight.shape, weight.shape[:1]):
                own[entry] = value
        keys = [Key(name, entry) for entry in ("", *own)]
        if state.tables[name].config.dynamic:
            keys += [Key(entry_name(name, entry)) for entry in ROW_ENTRIES]
        tables[name] = LiveTable({"": weight} | own, keys, name in optimizers)
    return tables


def _describe(state: ModelState) -> tuple[_Metadata, dict[Key, Tensor], dict[Key, list[Box]]]:
    """Return this rank's metadata, its tensors, and the boxes that it holds of the sharded ones."""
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
            if info and info.placement and (info.placement.cache_ratio or info.is_for_serving):
                metadata.unsplit.add(key)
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
                stacklevel=5,
            )
        for name in ("replicated", "aliases", "values", "tables"):
            getattr(merged, name).update(getattr(own, name) | getattr(merged, name))
        merged.hashed.extend(own.hashed)
        merged.unsplit.update(own.unsplit)
        for group in own.groups:
            if params := tuple(name for name in group.params if name not in grouped):
                merged.groups.append(group._replace(params=params))
                grouped.update(params)
    return merged


def _choose_writers(
    merged: _Metadata,
    by_rank: Mapping[int, _Metadata],
    shards: Sequence[Mapping[Key, list[Box]]],
    leaders: Sequence[Mapping[str, int]],
) -> dict[Key, dict[Box, int]]:
    """Return the rank that writes each box of each tensor, or raise if they leave a gap.

    That is the lowest that holds it, except that replica groups share out their tables.
    """
    writers: dict[Key, dict[Box, int]] = {k: {} for k in merged.tensors if k not in merged.aliases}
    for rank, metadata in by_rank.items():
        for key in writers.keys() & metadata.replicated.keys():
            writers[key].setdefault(whole_box(merged.tensors[key].shape), rank)
    holders: dict[Key, dict[Box, list[int]]] = {key: {} for key in writers}
    for rank, own in enumerate(shards):
        for key in writers.keys() & own.keys():
            writers[key] = dict.fromkeys(own[key], rank) | writers[key]
            for box in own[key] if key.name in leaders[rank] else ():
                # Another wrapper's table of the same name is no copy.
                if leaders[rank][key.name] == leaders[writers[key][box]].get(key.name):
                    holders[key].setdefault(box, []).append(rank)
    written = [0] * len(shards)
    for key, boxes in writers.items():
        shape, dtype, _ = merged.tensors[key]
        if not tiles(list(boxes), whole_box(shape)):
            raise CheckpointError(
                f"the ranks' parts of {str(key)!r} overlap or leave a gap: "
                f"{format_layout(dtype, shape, list(boxes))}; call save on every rank that holds a "
                f"part, with the same optimizers, and give their process_group"
            )
        for box, ranks in holders[key].items():
            del boxes[box]
            for share in _row_shares(box, 1 if key in merged.unsplit else len(ranks)):
                rank = boxes[share] = min(ranks, key=written.__getitem__)
                written[rank] += volume(share) * dtype.itemsize
    return writers


def _row_shares(box: Box, most: int) -> list[Box]:
    rows, count = box[0], max(min(most, len(box[0]) // MIN_SHARED_ROWS), 1)
    edges = (len(rows) * share // count for share in range(count + 1))
    return [(rows[start:stop], *box[1:]) for start, stop in pairwise(edges)]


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
