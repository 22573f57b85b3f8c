"""Reading boxes of a checkpoint's tensors. No byte is used before its digest has been checked."""

import mmap
import os
import stat
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from planner.spec.errors import format_bytes
from sharding.base.errors import CheckpointError
from sharding.base.files import map_file, remedy
from sharding.checkpoint.format import (
    MANIFEST,
    MAX_MANIFEST_BYTES,
    Chunk,
    Key,
    Manifest,
    digest,
)
from sharding.checkpoint.increments import Increment, Patch, index_name
from sharding.checkpoint.locations import Location, RemotePath, locate
from sharding.kernels.jobs import Ints
from sharding.tables.boxes import (
    Box,
    Part,
    box_shape,
    copy_overlaps,
    format_box,
    index_within,
    intersect,
    put_rows,
    volume,
)

MAX_OPEN_FILES = 128
MAX_OPEN_ATTEMPTS = 5
# A patch's blocks are as many times smaller than the others.
BLOCKS_PER_PATCH_READ = 16
# Called after each step of a long job, with the bytes that the step handled.
Progress = Callable[[int], object]


def ignore_progress(nbytes: int) -> None:
    """The `Progress` that shows nothing."""


def exists(path: str | os.PathLike[str] | Location) -> bool:
    """Whether a save to `path` has ever finished. One that was cut short leaves no checkpoint."""
    return (locate(path) / MANIFEST).exists()


def read_manifest(folder: Location) -> bytes:
    """Return the text of a checkpoint's manifest."""
    try:
        return _read_document(folder / MANIFEST)
    except OSError as error:
        if isinstance(folder, RemotePath) and not isinstance(error, FileNotFoundError):
            raise _read_error(folder / MANIFEST, error) from error
        if not folder.exists():
            problem = "there is no such folder"
        elif not folder.is_dir():
            problem = "it is a file, and a checkpoint is a folder"
        elif (folder / ".metadata").exists():
            problem = "torch.distributed.checkpoint wrote it, so use dcp.load"
        elif isinstance(error, FileNotFoundError):
            problem = f"it has no {MANIFEST}, so no save to it has finished"
        else:
            raise _read_error(folder / MANIFEST, error) from error
        raise CheckpointError(f"cannot open the checkpoint {folder}: {problem}") from error


def _read_document(path: Location) -> bytes:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_MANIFEST_BYTES:
        limit = format_bytes(MAX_MANIFEST_BYTES)
        raise _damage_error(path, f"is not a plain file of at most {limit}")
    return path.read_bytes()


class ChangedRows(NamedTuple):
    """Some rows of a tensor, ascending, and their `values` in a box's further dims."""

    rows: Tensor
    columns: Box
    values: Tensor


class Checkpoint:
    """An open checkpoint: a base, with its increments.

    With up to `MAX_OPEN_FILES` local files, it outlives a save to its folder.

    Args:
        lazily: Read only the manifest for now. It then outlives a save only after `open_all`.

    Attributes:
        identity: A digest that differs between any two saves.
    """

    def __init__(self, path: str | os.PathLike[str] | Location, *, lazily: bool = False) -> None:
        self.folder = locate(path)
        self._files: dict[str, Any] = {}
        self._buffer = torch.empty(0, dtype=torch.uint8, device="cpu")
        # Of the table that was read last, the row numbers of its patches.
        self._rows: tuple[str, dict[Chunk, Tensor]] = "", {}
        # A save may replace the manifest and remove its files before they are open.
        for _ in range(MAX_OPEN_ATTEMPTS):
            self.close()
            text = read_manifest(self.folder)
            self.manifest = Manifest.from_json(text, self.folder / MANIFEST)
            self.identity, self._aliases = digest(text), self.manifest.aliases()
            self._metadata, self._increments = dict(self.manifest.files), dict[int, Increment]()
            if lazily or self.open_all() or not self.is_replaced():
                break

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()

    def close(self) -> None:
        """Close the files."""
        while self._files:
            self._files.popitem()[1].close()

    def is_replaced(self) -> bool:
        """Whether the folder has had another save since this one."""
        return digest(read_manifest(self.folder)) != self.identity

    def file_names(self) -> list[str]:
        """Return the safetensors files of the base and of its increments."""
        for position in range(len(self.manifest.increments)):
            self._increment(position)
        return list(self._metadata)

    def open_all(self) -> bool:
        """Open local files before a save can remove them. Return false if one is gone."""
        try:
            names = self.file_names() if isinstance(self.folder, Path) else []
            for name in names if len(names) <= MAX_OPEN_FILES else ():
                self._open(name)
        except CheckpointError:
            return False
        return True

    def check_files(self, keys: Iterable[Key]) -> None:
        """Raise unless these tensors' files are as large as the manifest says they are."""
        for name in dict.fromkeys(
            c.file for key in keys for c in self.manifest.tensors[key].chunks
        ):
            self._open(name)

    def blocks(self, key: Key, boxes: Sequence[Box]) -> Iterator[Part]:
        """Yield the base's blocks that overlap any of `boxes`. Each overwrites the one before."""
        tensor = self.manifest.tensors[key]
        for chunk in tensor.chunks:
            for number, block in _overlapping(chunk, boxes):
                yield Part(block, self._read_blocks(key, tensor.dtype, chunk, number, block))

    def patches(self, key: Key, boxes: Sequence[Box], first: int = 0) -> Iterator[ChangedRows]:
        """Yield, as `blocks` does, the rows in `boxes` of the increments from the `first` on."""
        dtype = self.manifest.tensors[key].dtype
        for position in range(first, len(self.manifest.increments)):
            for patch, rows, wanted in self._patches_in(position, key, boxes):
                chunk, size = patch.values, patch.values.block_rows
                end = min(wanted.stop + -wanted.stop % size, len(rows))
                for start in range(wanted.start // size * size, end, BLOCKS_PER_PATCH_READ * size):
                    run = range(start, min(start + BLOCKS_PER_PATCH_READ * size, end))
                    box = (run, *chunk.box[1:])
                    values = self._read_blocks(key, dtype, chunk, start // size, box)
                    own = slice(max(wanted.start - start, 0), wanted.stop - start)
                    yield ChangedRows(rows[start : run.stop][own], box[1:], values[own])

    def changed_rows(self, key: Key, box: Box, first: int) -> Tensor | None:
        """Return the rows in a box that `patches` gives, or `None` if some lack a few columns."""
        found = []
        for position in range(first, len(self.manifest.increments)):
            lists, values = [], 0
            for patch, rows, wanted in self._patches_in(position, key, [box]):
                lists.append(rows[wanted.start : wanted.stop].numpy())
                values += len(wanted) * volume((intersect(patch.box, box) or ())[1:])
            found.append(_union(lists))
            if values != len(found[-1]) * volume(box[1:]):
                return None
        return torch.from_numpy(_union(found))

    def fill(self, key: Key, targets: Sequence[Part]) -> None:
        """Copy into each target its box of a tensor, casting to the target's type."""
        for block in self.blocks(key, [target.box for target in targets]):
            copy_overlaps(targets, [block])
        self.apply_increments(key, targets)

    def apply_increments(self, key: Key, targets: Sequence[Part]) -> None:
        """Bring up to date some targets that have the base's values."""
        for box, target, _ in targets:
            for rows, columns, values in self.patches(key, [box]):
                common = intersect(columns, box[1:]) or ()
                values = values[(slice(None), *index_within(common, columns))].to(target.dtype)
                own = target[(slice(None), *index_within(common, box[1:]))]
                put_rows(own, rows - box[0].start, values)

    def read(self, key: Key, box: Box) -> Tensor:
        """Return a box of a tensor, on CPU."""
        values = torch.empty(box_shape(box), dtype=self.manifest.tensors[key].dtype, device="cpu")
        self.fill(key, [Part(box, values)])
        return values

    def mapped_rows(self, key: Key, chunk: Chunk, rows: range) -> Tensor:
        """Return some rows of the base's chunk, unchecked, as a copy-on-write map of its file."""
        dtype, shape = self.manifest.tensors[key].dtype, box_shape((rows, *chunk.box[1:]))
        row_bytes = volume(chunk.box[1:]) * dtype.itemsize
        start = chunk.offset + (rows.start - chunk.box[0].start) * row_bytes
        skipped, file = start % mmap.ALLOCATIONGRANULARITY, self._open(chunk.file).fileno()
        size = skipped + len(rows) * row_bytes
        memory = map_file(file, start - skipped, size, mmap.ACCESS_COPY)
        return torch.frombuffer(memory, dtype=dtype, offset=skipped).view(shape)

    def find_damage(self, progress: Progress = ignore_progress) -> list[str]:
        """Read every byte, and return a message for each file that is missing or damaged."""
        chunks, damage = defaultdict[str, list[Any]](list), []
        for key, tensor in self.manifest.distinct_tensors().items():
            for chunk in tensor.chunks:
                chunks[chunk.file].append((key, tensor.dtype, chunk))
        for position in range(len(self.manifest.increments)):
            try:
                for key, patches in self._increment(position).patches.items():
                    dtype = self.manifest.tensors[key].dtype
                    for each in patches:
                        chunks[each.rows.file].append((key, torch.int64, each.rows))
                        chunks[each.values.file].append((key, dtype, each.values))
            except CheckpointError as error:
                damage.append(str(error))
        for name in self._metadata:
            try:
                self._open(name)
                distinct = {each[2]: each for each in chunks[name]}.values()
                for key, dtype, chunk in sorted(distinct, key=lambda each: each[2].offset):
                    for number, block in _overlapping(chunk, [chunk.box]):
                        progress(self._read_blocks(key, dtype, chunk, number, block).nbytes)
            except CheckpointError as error:
                damage.append(str(error))
        return damage

    def _increment(self, position: int) -> Increment:
        if position not in self._increments:
            path = self.folder / index_name(self.manifest.increments[position].id)
            with _opening(path):
                text = _read_document(path)
            self._increments[position] = Increment.decode(text, path, self.manifest, position)
            for name, file in self._increments[position].files.items():
                if self._metadata.setdefault(name, file) != file:
                    del self._increments[position]
                    raise _damage_error(path, f"disagrees with the manifest about {name}")
        return self._increments[position]

    def _patches_in(
        self, position: int, key: Key, boxes: Sequence[Box]
    ) -> Iterator[tuple[Patch, Tensor, range]]:
        """Yield an increment's patches that meet some boxes, their rows, and which span those."""
        for patch in self._increment(position).patches.get(self._aliases.get(key, key), ()):
            if spans := [common[0] for box in boxes if (common := intersect(box, patch.box))]:
                edges = min(span.start for span in spans), max(span.stop for span in spans)
                rows = self._patch_rows(patch)
                if wanted := range(*rows.numpy().searchsorted(edges).tolist()):
                    yield patch, rows, wanted

    def _patch_rows(self, patch: Patch) -> Tensor:
        if (table := patch.key.name.rpartition(".")[0]) != self._rows[0]:
            self._rows = table, {}
        known, chunk, span = self._rows[1], patch.rows, patch.box[0]
        if chunk not in known:
            known[chunk] = self._read_blocks(patch.key, torch.int64, chunk, 0, chunk.box).clone()
            if (known[chunk].numpy()[1:] <= known[chunk].numpy()[:-1]).any():
                del known[chunk]
                raise _damage_error(self.folder / chunk.file, "has rows that do not ascend")
        if not all(int(row) in span for row in known[chunk].numpy()[[0, -1]]):
            problem = f"has rows outside {format_box(patch.box)} of {str(patch.key)!r}"
            raise _damage_error(self.folder / chunk.file, problem)
        return known[chunk]

    def _open(self, name: str) -> Any:
        """Return a file, or raise if it is missing, or its size or header is wrong."""
        if name in self._files:
            return self._files[name]
        path, expected = self.folder / name, self._metadata[name]
        with _opening(path):
            file = path.open("rb", buffering=0)
        try:
            if (size := file.seek(0, os.SEEK_END)) != expected.nbytes:
                state = "is truncated" if size < expected.nbytes else "is too long"
                raise _damage_error(
                    path, f"{state}: it has {size:,} bytes, not {expected.nbytes:,}"
                )
            header = bytearray(expected.header_bytes)
            if digest(_read_into(file, path, 0, header)) != expected.header_digest:
                raise _damage_error(path, "has a damaged header")
        except CheckpointError:
            file.close()
            raise
        if len(self._files) >= MAX_OPEN_FILES:
            self._files.pop(next(iter(self._files))).close()
        self._files[name] = file
        return file

    def _read_blocks(
        self, key: Key, dtype: torch.dtype, chunk: Chunk, first: int, box: Box
    ) -> Tensor:
        """Return a box that is some whole blocks of a chunk, from the `first` on."""
        size, block_bytes = volume(box) * dtype.itemsize, volume(box[1:]) * dtype.itemsize
        block_bytes *= chunk.block_rows
        file, path = self._open(chunk.file), self.folder / chunk.file
        if len(self._buffer) < size:
            self._buffer = self._buffer.new_empty(size)
        raw = self._buffer[:size]
        data = _read_into(file, path, chunk.offset + first * block_bytes, raw.numpy())
        for number, start in enumerate(range(0, size, block_bytes), first):
            if digest(data[start : start + block_bytes]) != chunk.digests[number]:
                problem = f"is damaged: {format_box(box)} of {str(key)!r} fails its digest"
                raise _damage_error(path, problem)
        return raw.view(dtype).view(box_shape(box))


def _union(lists: Sequence[Ints]) -> Ints:
    """Return the distinct numbers in some ascending lists."""
    if len(lists) == 1:
        return lists[0]
    merged = np.sort(np.concatenate([np.zeros(0, np.int64), *lists]), kind="stable")
    return merged[np.diff(merged, prepend=-1) != 0]


@contextmanager
def _opening(path: Location) -> Iterator[None]:
    """Refuse a file that is not itself in its folder, and name it in the block's errors."""
    try:
        if not _is_plain_file(path):
            raise CheckpointError(
                f"{path} is a link out of the checkpoint's folder, or not a plain file; put the "
                f"file itself there"
            )
        yield
    except FileNotFoundError:
        raise _damage_error(path, "is missing") from None
    except CheckpointError:
        raise
    except OSError as error:
        raise _read_error(path, error) from error
    except RuntimeError as error:
        raise CheckpointError(f"cannot read {path}: {error}") from error


def _overlapping(chunk: Chunk, boxes: Sequence[Box]) -> Iterator[tuple[int, Box]]:
    """Yield the number and the box of each of a chunk's blocks that meets one of `boxes`."""
    shared = [common for box in boxes if (common := intersect(box, chunk.box)) is not None]
    if not chunk.box:
        yield from enumerate(shared[:1])
        return
    rows, size = chunk.box[0], chunk.block_rows
    numbers: set[int] = set()
    for span, *_ in shared:
        numbers.update(range(rows.index(span[0]) // size, rows.index(span[-1]) // size + 1))
    for number in sorted(numbers):
        yield number, (rows[number * size : (number + 1) * size], *chunk.box[1:])


def _is_plain_file(path: Location) -> bool:
    """Whether a file is itself in its folder. Raise `FileNotFoundError` if there is none."""
    is_link = isinstance(path, Path) and path.is_symlink()
    if isinstance(path, Path) and is_link and path.resolve(True).parent != path.parent.resolve():
        return False
    return stat.S_ISREG(path.stat().st_mode)


def _read_into(file: Any, path: Location, offset: int, buffer: Any) -> Any:
    view = memoryview(buffer)
    try:
        file.seek(offset)
        while view and (count := file.readinto(view)):
            view = view[count:]
    except OSError as error:
        raise _read_error(path, error) from error
    if view:
        raise _damage_error(path, "is truncated")
    return buffer


def _read_error(path: object, error: OSError) -> CheckpointError:
    way_out = remedy(error, "use another copy of the checkpoint")
    return CheckpointError(f"cannot read {path}: {error.strerror or error}; {way_out}")


def _damage_error(path: object, problem: str) -> CheckpointError:
    return CheckpointError(f"{path} {problem}; use another copy of the checkpoint, or an older one")
