"""Writing a rank's file of a checkpoint, a few blocks at a time."""

import errno
import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
from torch import Tensor

from planner.spec.errors import format_bytes
from sharding.base.errors import CheckpointError
from sharding.base.files import remedy
from sharding.checkpoint.format import DTYPE_NAMES, Chunk, FileMetadata, Key, digest, raw_bytes
from sharding.checkpoint.increments import Patch
from sharding.checkpoint.locations import Location
from sharding.checkpoint.reader import BLOCKS_PER_PATCH_READ, Progress, ignore_progress
from sharding.tables.boxes import Box, box_shape, volume

BLOCK_BYTES = 4 * 2**20
_HEADER_ALIGNMENT_BYTES = 64


class WriteItem(NamedTuple):
    """A box of a tensor that is to be written, and a function that reads any box within it.

    Attributes:
        blocks_per_read: Reading another checkpoint reads the blocks at both ends twice, so by
            default many are read at once.
        patch: For a patch, the box that it patches and its rows there, counted from the first.
            The rows of `box` are then positions among those.
    """

    key: Key
    dtype: torch.dtype
    box: Box
    read: Callable[[Box], Tensor]
    blocks_per_read: int = 16
    patch: tuple[Box, Tensor] | None = None

    @property
    def nbytes(self) -> int:
        """The bytes that it takes in the file."""
        return volume(self.box) * self.dtype.itemsize


class WrittenFile(NamedTuple):
    """What the manifest needs to know of a file that has been written and synced."""

    name: str
    metadata: FileMetadata
    chunks: list[tuple[Key, Chunk]]
    patches: list[Patch]


def write_rank_file(
    folder: Location,
    save_id: str,
    rank: int,
    items: Sequence[WriteItem],
    progress: Progress = ignore_progress,
) -> WrittenFile:
    """Write one rank's file of a save, with each item under a name like `weight[0:500,0:64]`."""
    named, names, lists = {}, [], dict[int, str]()
    for item in items:
        spans = ",".join(f"{s.start}:{s.stop}" for s in (item.patch[0] if item.patch else item.box))
        names.append(name := f"{item.key}[{spans}]")
        named[name] = item
        if item.patch and id(item.patch[1]) not in lists:
            lists[id(item.patch[1])] = f"{name}:rows"
            named[f"{name}:rows"] = _row_numbers(item.key, *item.patch)
    path = folder / f"part-{save_id}-{rank:05}.safetensors"
    metadata, chunks = write_safetensors(path, named, progress)
    file = WrittenFile(path.name, metadata, [], [])
    for name, item in zip(names, items, strict=True):
        if item.patch:
            rows = chunks[lists[id(item.patch[1])]]
            file.patches.append(Patch(item.key, item.patch[0], rows, chunks[name]))
        else:
            file.chunks.append((item.key, chunks[name]))
    return file


def _row_numbers(key: Key, box: Box, rows: Tensor) -> WriteItem:
    def read(own: Box) -> Tensor:
        return rows[own[0].start : own[0].stop] + box[0].start

    return WriteItem(key, torch.int64, (range(len(rows)),), read, 1)


def write_safetensors(
    path: Location, items: Mapping[str, WriteItem], progress: Progress
) -> tuple[FileMetadata, dict[str, Chunk]]:
    """Write and sync a new safetensors file, and return where each named item lies in it.

    The safetensors library wants every tensor whole and contiguous in memory, which a column shard,
    a table on a GPU and a table that is being converted are not.
    """
    # Wider types first, so that every tensor is aligned with no padding, which the format forbids.
    ordered = sorted(items.items(), key=lambda each: -each[1].dtype.itemsize)
    header = _header(ordered)
    size = len(header) + sum(item.nbytes for _, item in ordered)
    try:
        with new_file(path, size) as file:
            file.write(header)
            chunks = {name: _write_chunk(file, path.name, item, progress) for name, item in ordered}
    except OSError as error:
        raise CheckpointError(
            f"cannot write the {format_bytes(size)} of {path}: {error.strerror or error}; "
            f"{remedy(error, 'write to another place')}"
        ) from error
    return FileMetadata(size, len(header), digest(header)), chunks


def sync_folder(folder: Location) -> None:
    """Make the names in a folder survive a power cut, where the system has a way to."""
    if sys.platform != "win32" and isinstance(folder, Path):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):
                raise
        finally:
            os.close(descriptor)


@contextmanager
def new_file(path: Location, nbytes: int) -> Iterator[BinaryIO]:
    """Yield a file that is to be given `nbytes`, and then make it durable."""
    with path.open("xb") if isinstance(path, Path) else path.create(nbytes) as file:
        yield file
        if isinstance(path, Path):
            file.flush()
            os.fsync(file.fileno())


def _header(named_items: Sequence[tuple[str, WriteItem]]) -> bytes:
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name, item in named_items:
        entries[name] = {
            "dtype": DTYPE_NAMES[item.dtype],
            "shape": box_shape(item.box),
            "data_offsets": [start, start + item.nbytes],
        }
        start += item.nbytes
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % _HEADER_ALIGNMENT_BYTES)
    return len(text).to_bytes(8, "little") + text


def _write_chunk(file: BinaryIO, name: str, item: WriteItem, progress: Progress) -> Chunk:
    offset, digests = file.tell(), []
    row_bytes = volume(item.box[1:]) * item.dtype.itemsize
    # A patch's rows lie far apart in the table, so a reader of a range wants only a few of them.
    shares = BLOCKS_PER_PATCH_READ if item.patch else 1
    block_rows = max(BLOCK_BYTES // shares // max(row_bytes, 1), 1)
    block_bytes = max(block_rows * row_bytes, 1)
    blocks_per_read = item.blocks_per_read * shares if row_bytes <= BLOCK_BYTES // shares else 1
    for box in _split_rows(item.box, block_rows * blocks_per_read):
        raw = raw_bytes(item.read(box))
        for start in range(0, len(raw), block_bytes):
            block = raw[start : start + block_bytes]
            digests.append(digest(block))
            file.write(block)
            progress(len(block))
    return Chunk(item.box, name, offset, block_rows, tuple(digests))


def _split_rows(box: Box, rows: int) -> list[Box]:
    """Cut a box's first dimension into runs of `rows`. A scalar or an empty box is one run."""
    if not box or not all(box):
        return [box]
    return [(box[0][start : start + rows], *box[1:]) for start in range(0, len(box[0]), rows)]
