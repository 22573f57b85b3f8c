"""Offline work on a checkpoint, in bounded memory: checking it, and writing it in another form."""

import os
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from planner import DataType, PlannerError, ShardingPlan
from planner.plan import check_names
from sharding.checkpoint.folder import part_name, publish, replacing, sync_folder
from sharding.checkpoint.manifest import Key, Manifest, Stored
from sharding.checkpoint.reading import Checkpoint
from sharding.checkpoint.saving import name_in_file
from sharding.checkpoint.tensor_files import Chunk, Source, write_tensor_file
from sharding.errors import CheckpointError
from sharding.state.boxes import Box, table_regions, whole_box

# Told the bytes that there are to do, it returns what to tell of each number of bytes done.
Progress = Callable[[int], Callable[[int], object]]


def find_damage(checkpoint: Checkpoint, progress: Progress) -> list[str]:
    """Read every byte, and return a message for each file that is missing or damaged."""
    manifest, chunks = checkpoint.manifest, defaultdict(list)
    originals = list(dict.fromkeys(first_keys(manifest).values()))
    for key in originals:
        for chunk in manifest.tensors[key].chunks:
            chunks[chunk.file].append((chunk.offset, key, chunk))
    advance, damage = progress(sum(manifest.tensors[key].nbytes for key in originals)), []
    for name in manifest.files:
        try:
            checkpoint.check_file(name)
            for _, key, chunk in sorted(chunks[name], key=lambda each: each[0]):
                for block in checkpoint.chunk_blocks(key, chunk, [chunk.box]):
                    advance(block.values.nbytes)
        except CheckpointError as error:
            damage.append(str(error))
    return damage


def first_keys(manifest: Manifest) -> dict[Key, Key]:
    """Return for each tensor the first key that names the same stored values."""
    first: dict[Stored, Key] = {}
    return {key: first.setdefault(stored, key) for key, stored in manifest.tensors.items()}


def write_for_plan(
    checkpoint: Checkpoint, folder: Path, plan: ShardingPlan, progress: Progress
) -> None:
    """Write the checkpoint again, with the files and rectangles that a job under `plan` would."""
    manifest, by_rank = checkpoint.manifest, defaultdict(list)
    _check_plan(manifest, plan)
    for key in dict.fromkeys(first_keys(manifest).values()):
        for box, rank in _planned_boxes(manifest, key, plan).items():
            dtype = manifest.tensors[key].dtype
            by_rank[rank].append(
                (key, Source(name_in_file(key, box), dtype, box, checkpoint.fetcher(key)))
            )
    write_checkpoint(folder, manifest, by_rank, progress)


def write_checkpoint(
    folder: Path,
    outline: Manifest,
    by_rank: Mapping[int, Sequence[tuple[Key, Source]]],
    progress: Progress,
    retyped: Mapping[Key, Stored] = {},
) -> None:
    """Publish a checkpoint like `outline`, with a file of each rank's sources.

    Args:
        retyped: The tensors whose shape or type is not the outline's.
    """
    advance = progress(sum(source.nbytes for own in by_rank.values() for _, source in own))
    files, chunks = {}, defaultdict[Key, list[Chunk]](list)
    with replacing(folder) as token:
        for rank, own in sorted(by_rank.items()):
            name, sources = part_name(token, rank), [source for _, source in own]
            files[name], written = write_tensor_file(folder / name, sources, advance)
            for (key, _), chunk in zip(own, written, strict=True):
                chunks[key].append(chunk)
        tensors = {
            key: retyped.get(first, outline.tensors[key])._replace(chunks=tuple(chunks[first]))
            for key, first in first_keys(outline).items()
        }
        publish(folder, token, replace(outline, files=files, tensors=tensors))


def write_single_file(
    checkpoint: Checkpoint, path: Path, keys: Iterable[Key], progress: Progress
) -> None:
    """Write some of the tensors, whole, to one safetensors file. A rename puts it in place."""
    tensors = checkpoint.manifest.tensors
    if path.resolve() in {
        (checkpoint.folder / name).resolve() for name in checkpoint.manifest.files
    }:
        raise CheckpointError(f"{path} is a part of the checkpoint; write to another file")
    sources = [
        Source(str(key), tensors[key].dtype, whole_box(tensors[key].shape), checkpoint.fetcher(key))
        for key in keys
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        write_tensor_file(draft, sources, progress(sum(source.nbytes for source in sources)))
        os.replace(draft, path)
        sync_folder(path.parent)
    finally:
        draft.unlink(missing_ok=True)


def _check_plan(manifest: Manifest, plan: ShardingPlan) -> None:
    tables = manifest.tables.values()
    check_names("collection", given=list(plan), needed=[facts.collection for facts in tables])
    for path, module in plan.items():
        needed = [facts.table for facts in tables if facts.collection == path]
        check_names("table", given=list(module), needed=needed)
    for name, facts in manifest.tables.items():
        table, rows = plan[facts.collection][facts.table], manifest.tensors[Key(name)].shape[0]
        if (table.num_embeddings, table.embedding_dim) != (rows, facts.dim):
            raise PlannerError(
                f"{name!r} is {rows} x {facts.dim}, but the plan is for {table.num_embeddings} x "
                f"{table.embedding_dim}; plan again for this model"
            )


def _planned_boxes(manifest: Manifest, key: Key, plan: ShardingPlan) -> dict[Box, int]:
    """Return the rank that would write each box of a tensor."""
    shape, facts = manifest.tensors[key].shape, manifest.tables.get(key.name)
    table_shape = manifest.tensors[Key(key.name)].shape if facts else ()
    if not facts or not shape or shape not in (table_shape, table_shape[:1]):
        return {whole_box(shape): 0} if all(shape) else {}
    boxes, packing = dict[Box, int](), DataType[facts.data_type].packing
    for rank, piece in plan[facts.collection][facts.table].pieces().items():
        for box, is_primary in table_regions(piece, facts.dim, shape, packing):
            if is_primary:
                boxes.setdefault(box, rank)
    return boxes
