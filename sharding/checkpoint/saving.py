"""Saving a model and its optimizers: each rank writes its own part, and rank 0 publishes."""

import json
import os
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from planner.errors import format_bytes
from sharding.checkpoint.contents import Contents, Optimizers, check_tensor, group_of
from sharding.checkpoint.folder import part_name, publish, replacing
from sharding.checkpoint.manifest import (
    Key,
    Manifest,
    SavedGroup,
    Stored,
    TableFacts,
    format_layout,
)
from sharding.checkpoint.tensor_files import (
    Chunk,
    FileFacts,
    Source,
    digest,
    raw_bytes,
    write_tensor_file,
)
from sharding.checkpoint.values import encode_value
from sharding.comm.objects import gather, gather_distinct, run_and_sync_errors
from sharding.errors import CheckpointError
from sharding.modules.tags import tag_of
from sharding.optim.state_dicts import whole_state
from sharding.state.boxes import Box, Part, index_within, tiles, whole_box
from sharding.state.pieces import is_in_parts, parts_of, whole_shape

_WHAT = "saving a checkpoint"
_MOST_EXTRAS_BYTES = 16 * 2**20
Written = tuple[dict[str, FileFacts], list[tuple[Key, Chunk]]]


@dataclass(frozen=True, slots=True)
class _Outline:
    """What one rank knows of the checkpoint. Most ranks' outlines are equal.

    Attributes:
        copies: The tensors that are whole here, each with a digest if all copies should agree.
        aliases: The first name of each tensor that has several.
    """

    shapes: dict[Key, tuple[tuple[int, ...], torch.dtype]]
    copies: dict[Key, str | None]
    aliases: dict[Key, Key]
    values: dict[Key, Any]
    tables: dict[str, TableFacts]
    groups: list[SavedGroup]


def save(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizers = None,
    *,
    extras: Any = None,
    process_group: dist.ProcessGroup | None = None,
) -> None:
    """Write a checkpoint to the folder `path`. One that is there stays whole until this one is.

    Collective among the ranks that hold the model.

    Args:
        optimizer: One optimizer or a list. Fused tables' state is saved too, unless it is `False`.
        extras: Small values for `load` to return, such as a step and a scheduler's state dict.
            Each rank may give its own; `None` stands for rank 0's.
        process_group: Defaults to that of the model's tables, DDP or DTensors. A model with none
            of them is saved by this process alone.
    """
    group = group_of(model, process_group)
    rank = 0 if group is None else group.rank()
    folder, outline, tensors, held, own_extras = run_and_sync_errors(
        group, lambda: (Path(path), *_survey(model, optimizer), _encode_extras(extras)), _WHAT
    )
    outlines, all_held = gather_distinct(group, outline, _WHAT), gather(group, held, _WHAT)
    merged = _merge(outlines)
    writers = _choose_writers(merged, outlines, all_held)
    all_extras = gather_distinct(group, own_extras, _WHAT)

    with ExitStack() as stack:
        token = run_and_sync_errors(
            group, lambda: rank or stack.enter_context(replacing(folder)), _WHAT
        )
        token = str(gather(group, token, _WHAT)[0])
        own = [
            (key, part)
            for key, tensor in tensors.items()
            for part in parts_of(tensor)
            if part.is_primary and key in writers and writers[key].get(part.box) == rank
        ]
        written = run_and_sync_errors(
            group, lambda: _write(folder / part_name(token, rank), own), _WHAT
        )
        everything = gather(group, written, _WHAT)

        def finish() -> None:
            if rank == 0:
                publish(folder, token, _manifest(merged, everything, all_extras))
                stack.close()

        run_and_sync_errors(group, finish, _WHAT)


def _survey(
    model: nn.Module, optimizer: Optimizers
) -> tuple[_Outline, dict[Key, Tensor], dict[Key, list[Box]]]:
    """Return this rank's outline, its tensors, and the boxes that it speaks for."""
    contents = Contents(model, optimizer)
    entries = {Key(name): value for name, value in contents.state.items()}
    for optimizer, _, params in contents.groups:
        for name, param in params.items():
            for entry, value in optimizer.state.get(param, {}).items():
                entries[Key(name, entry)] = whole_state(param, value)
    tensors = {key: value for key, value in entries.items() if isinstance(value, Tensor)}
    outline = _Outline(
        {key: (whole_shape(tensor), tensor.dtype) for key, tensor in tensors.items()},
        {},
        {},
        {key: encode_value(v, repr(str(key))) for key, v in entries.items() if key not in tensors},
        contents.table_facts(),
        [
            SavedGroup(g.kind, encode_value(g.options, f"{g.kind}'s options"), tuple(g.params))
            for g in contents.groups
        ],
    )
    held, first_keys = {}, dict[int, Key]()
    for key, tensor in tensors.items():
        check_tensor(key, tensor)
        variable = contents.variables[key.name]
        tag = tag_of(variable)
        if not key.state and first_keys.setdefault(id(variable), key) != key:
            outline.aliases[key] = first_keys[id(variable)]
        elif tensor.dim() and ((tag and tag.placement) or is_in_parts(tensor)):
            held[key] = [part.box for part in parts_of(tensor) if part.is_primary]
        else:
            must_agree = isinstance(variable, nn.Parameter) and not key.state and not tag
            is_checked = must_agree and dist.is_initialized() and type(tensor) is Tensor
            outline.copies[key] = digest(raw_bytes(tensor)) if is_checked else None
    return outline, tensors, {key: boxes for key, boxes in held.items() if boxes}


def _encode_extras(extras: Any) -> str:
    text = json.dumps(encode_value(extras, "extras"))
    if len(text) > _MOST_EXTRAS_BYTES:
        raise ValueError(
            f"the extras take {format_bytes(len(text))} as JSON, past the limit of "
            f"{format_bytes(_MOST_EXTRAS_BYTES)}; make large tensors buffers of the model"
        )
    return text


def _distinct(outlines: Sequence[_Outline]) -> list[tuple[int, _Outline]]:
    """Return each distinct outline with the first rank that has it."""
    first: dict[int, tuple[int, _Outline]] = {}
    for rank, outline in enumerate(outlines):
        first.setdefault(id(outline), (rank, outline))
    return list(first.values())


def _merge(outlines: Sequence[_Outline]) -> _Outline:
    """Return all that any rank has. Where they differ the lowest rank wins, as it does in DDP."""
    merged, grouped = _Outline({}, {}, {}, {}, {}, []), set[str]()
    for rank, outline in _distinct(outlines):
        for key, (shape, dtype) in outline.shapes.items():
            if (known := merged.shapes.setdefault(key, (shape, dtype))) != (shape, dtype):
                raise CheckpointError(
                    f"{str(key)!r} is {format_layout(dtype, shape, [])} on rank {rank} but "
                    f"{format_layout(known[1], known[0], [])} on a lower rank; make it a DTensor, "
                    f"or give each rank's its own name"
                )
        if differing := [
            k for k, own in outline.copies.items() if merged.copies.get(k, own) != own
        ]:
            warnings.warn(
                f"parameter {str(differing[0])!r} differs on rank {rank} from its copy on a lower "
                f"rank, and only that copy is saved; put it under DDP, or make it a DTensor",
                RuntimeWarning,
                stacklevel=3,
            )
        for field in ("copies", "aliases", "values", "tables"):
            getattr(merged, field).update(getattr(outline, field) | getattr(merged, field))
        for group in outline.groups:
            if params := tuple(name for name in group.params if name not in grouped):
                merged.groups.append(group._replace(params=params))
                grouped.update(params)
    return merged


def _choose_writers(
    merged: _Outline, outlines: Sequence[_Outline], held: Sequence[Mapping[Key, list[Box]]]
) -> dict[Key, dict[Box, int]]:
    """Return the lowest rank that holds each box of each tensor, or raise if they leave a gap."""
    writers: dict[Key, dict[Box, int]] = {k: {} for k in merged.shapes if k not in merged.aliases}
    for rank, outline in _distinct(outlines):
        for key in writers.keys() & outline.copies.keys():
            writers[key].setdefault(whole_box(merged.shapes[key][0]), rank)
    for rank, own in enumerate(held):
        for key in writers.keys() & own.keys():
            writers[key] = dict.fromkeys(own[key], rank) | writers[key]
    for key, boxes in writers.items():
        shape, dtype = merged.shapes[key]
        if not tiles(list(boxes), whole_box(shape)):
            raise CheckpointError(
                f"the ranks' parts of {str(key)!r} overlap or leave a gap: "
                f"{format_layout(dtype, shape, list(boxes))}; call save on every rank that holds a "
                f"part, with the same optimizers, and give their process_group"
            )
    return writers


def _write(path: Path, parts: Sequence[tuple[Key, Part]]) -> Written:
    def source(key: Key, part: Part) -> Source:
        def fetch(box: Box) -> Tensor:
            return part.values[index_within(box, part.box)]

        return Source(name_in_file(key, part.box), part.values.dtype, part.box, fetch)

    if not parts:
        return {}, []
    facts, chunks = write_tensor_file(path, [source(key, part) for key, part in parts])
    return {path.name: facts}, [(key, chunk) for (key, _), chunk in zip(parts, chunks, strict=True)]


def name_in_file(key: Key, box: Box) -> str:
    """Return the name under which a safetensors file holds a box of a tensor."""
    return f"{key}[{','.join(f'{span.start}:{span.stop}' for span in box)}]"


def _manifest(merged: _Outline, written: Sequence[Written], extras: Sequence[str]) -> Manifest:
    chunks: dict[Key, list[Chunk]] = {key: [] for key in merged.shapes}
    for _, own in written:
        for key, chunk in own:
            chunks[key].append(chunk)
    extras = [extras[0] if text == "null" else text for text in extras]
    numbers = {text: number for number, text in enumerate(dict.fromkeys(extras))}
    return Manifest(
        {name: facts for files, _ in written for name, facts in files.items()},
        {
            key: Stored(*facts, tuple(chunks[merged.aliases.get(key, key)]))
            for key, facts in merged.shapes.items()
        },
        merged.values,
        merged.tables,
        merged.groups,
        [json.loads(text) for text in numbers],
        [numbers[text] for text in extras],
    )
