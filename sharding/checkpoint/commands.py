"""The work of `python -m sharding.checkpoint`. It streams, and needs no model or process group."""

import os
import reprlib
import secrets
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import rich.progress
from rich.console import Console

from planner import DataType, PlannerError, ShardingPlan
from planner.report import aligned
from planner.spec.documents import local_path
from planner.spec.errors import format_bytes
from planner.spec.placement import check_names
from sharding.base.errors import CheckpointError
from sharding.checkpoint.commit import write_checkpoint
from sharding.checkpoint.format import (
    Key,
    Manifest,
    TensorMetadata,
    decode_value,
    format_layout,
)
from sharding.checkpoint.locations import locate
from sharding.checkpoint.reader import Checkpoint, Progress
from sharding.checkpoint.writer import WriteItem, sync_folder, write_safetensors
from sharding.tables.boxes import Box, table_regions, whole_box
from sharding.tables.dynamic.state_dicts import ROW_ENTRIES


def inspect(checkpoint: Checkpoint) -> None:
    """Print the tensors, optimizers and extras, from the manifest alone."""
    manifest = checkpoint.manifest
    print(f"{checkpoint.folder}: format {manifest.version}, {_summary(manifest)}")
    print(f"save number {manifest.number:,}\n" if manifest.base else "")
    rows = [["name", "type and shape", "size", "stored as"]]
    for key, tensor in manifest.tensors.items():
        layout = format_layout(tensor.dtype, tensor.shape)
        rows.append([str(key), layout, format_bytes(tensor.nbytes), _format_chunks(tensor)])
    rows += [[str(k), reprlib.repr(decode_value(v)), "", ""] for k, v in manifest.values.items()]
    print("\n".join(aligned(rows)), flush=True)
    if manifest.hashed:
        print(f"\nwith hash_ids: {', '.join(manifest.hashed)}")
    for kind, options, params in manifest.groups:
        settings = ", ".join(f"{name}={value}" for name, value in decode_value(options).items())
        print(f"\n{kind} on {len(params):,} parameter(s): {settings}")
    if (extras := decode_value(manifest.extras[manifest.extras_by_rank[0]])) is not None:
        print(f"\nextras{' of rank 0' * (len(manifest.extras) > 1)}: {reprlib.repr(extras)}")


def verify(checkpoint: Checkpoint) -> None:
    """Check every byte. Exit with a line for each file that is missing or damaged."""
    manifest = checkpoint.manifest
    total = _tensor_bytes(manifest) + sum(each.nbytes for each in manifest.increments)
    with progress_bar("verifying", total) as progress:
        damage = checkpoint.find_damage(progress)
    if damage:
        raise SystemExit("\n".join(f"error: {message}" for message in damage))
    print(f"{checkpoint.folder} is whole: {_summary(manifest)}")


def convert_to_plan(checkpoint: Checkpoint, out: str, plan_file: Path) -> None:
    """Write the checkpoint again, with the files and chunks that a job under the plan would."""
    folder, plan_file = locate(out), local_path(plan_file, CheckpointError)
    try:
        plan = ShardingPlan.from_json(plan_file.read_bytes())
    except ValueError as error:
        raise ValueError(f"{plan_file}: {error}") from error
    manifest, items = checkpoint.manifest, defaultdict(list)
    manifest.check_tables()
    _check_plan(manifest, plan)
    checkpoint.check_files(manifest.tensors)
    for key, tensor in manifest.distinct_tensors().items():
        for box, rank in _planned_boxes(manifest, key, plan).items():
            items[rank].append(WriteItem(key, tensor.dtype, box, partial(checkpoint.read, key)))
    with progress_bar("converting", _tensor_bytes(manifest)) as progress:
        write_checkpoint(folder, manifest, manifest.aliases(), items, progress)
    with Checkpoint(folder) as written:
        print(f"wrote {folder}: {_summary(written.manifest)}")


def convert_to_file(checkpoint: Checkpoint, out: str, *, with_optimizer: bool) -> None:
    """Write the tensors, whole, to one safetensors file. A rename puts it in place."""
    manifest, path = checkpoint.manifest, local_path(out, CheckpointError)
    parts = (checkpoint.folder / name for name in checkpoint.file_names())
    if path.resolve() in {each.resolve() for each in parts if isinstance(each, Path)}:
        raise CheckpointError(f"{path} is a part of the checkpoint; write to another file")
    items = [
        WriteItem(key, tensor.dtype, whole_box(tensor.shape), partial(checkpoint.read, key))
        for key, tensor in manifest.tensors.items()
        if with_optimizer or not key.state
    ]
    checkpoint.check_files(item.key for item in items)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f"{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        with progress_bar("converting", sum(item.nbytes for item in items)) as progress:
            write_safetensors(temporary, {str(item.key): item for item in items}, progress)
        os.replace(temporary, path)
        sync_folder(path.parent)
    finally:
        temporary.unlink(missing_ok=True)
    print(f"wrote {path}: {len(items):,} tensors, {format_bytes(path.stat().st_size)}")
    left_out = [str(key) for key in manifest.values if not key.state]
    if manifest.groups:
        left_out.append("optimizer " + ("options and steps" if with_optimizer else "state"))
    left_out += ["extras"] * (manifest.extras != [None])
    left_out += [f"hash_ids=True of {name}" for name in manifest.hashed or ()]
    if left_out:
        print(f"left out: {', '.join(left_out)}")


@contextmanager
def progress_bar(label: str, total_bytes: int) -> Iterator[Progress]:
    """Show the bytes done, the speed and the time left, on standard error."""
    with rich.progress.Progress(
        *rich.progress.Progress.get_default_columns(),
        rich.progress.DownloadColumn(binary_units=True),
        rich.progress.TransferSpeedColumn(),
        console=Console(stderr=True),
    ) as bar:
        yield partial(bar.advance, bar.add_task(label, total=total_bytes))


def _tensor_bytes(manifest: Manifest) -> int:
    return sum(tensor.nbytes for tensor in manifest.distinct_tensors().values())


def _summary(manifest: Manifest) -> str:
    increments = manifest.increments
    files = [f for name, f in manifest.files.items() if not increments or manifest.base in name]
    size = format_bytes(sum(file.nbytes for file in files))
    text = f"{len(manifest.tensors):,} tensors, {size} in {len(files):,} file(s)"
    if increments:
        size = format_bytes(sum(each.nbytes for each in increments))
        text += f", and {size} in {len(increments):,} increment(s)"
    return text


def _format_chunks(tensor: TensorMetadata) -> str:
    if len(tensor.chunks) <= 1:
        return "whole"
    axes = [
        ("rows", "columns")[axis] if len(tensor.shape) <= 2 else f"dim {axis}"
        for axis, size in enumerate(tensor.shape)
        if any(len(chunk.box[axis]) < size for chunk in tensor.chunks)
    ]
    return f"{len(tensor.chunks):,} parts, by {' and '.join(axes)}"


def _check_plan(manifest: Manifest, plan: ShardingPlan) -> None:
    tables = manifest.tables.values()
    check_names("collection", given=list(plan), needed=[saved.collection for saved in tables])
    for path, module in plan.items():
        needed = [saved.table for saved in tables if saved.collection == path]
        check_names("table", given=list(module), needed=needed)
    for name, saved in manifest.tables.items():
        table, rows = plan[saved.collection][saved.table], manifest.tensors[Key(name)].shape[0]
        if (table.num_embeddings, table.embedding_dim) != (rows, saved.dim):
            raise PlannerError(
                f"{name!r} is {rows} x {saved.dim}, but the plan is for {table.num_embeddings} x "
                f"{table.embedding_dim}; plan again for this model"
            )


def _planned_boxes(manifest: Manifest, key: Key, plan: ShardingPlan) -> dict[Box, int]:
    """Return the rank that would write each box of a tensor."""
    owner, _, entry = key.name.rpartition(".")
    name = f"{owner}.weight" if entry in ROW_ENTRIES else key.name
    shape, saved = manifest.tensors[key].shape, manifest.tables.get(name)
    table_shape = manifest.tensors[Key(name)].shape if saved else ()
    if not saved or not shape or shape not in (table_shape, table_shape[:1]):
        return {whole_box(shape): 0} if all(shape) else {}
    boxes, packing = dict[Box, int](), DataType[saved.data_type].packing
    for rank, piece in plan[saved.collection][saved.table].pieces().items():
        for box, is_primary in table_regions(piece, saved.dim, shape, packing):
            if is_primary:
                boxes.setdefault(box, rank)
    return boxes
