"""Reading the rows that are new to a model, and holding them as it stores them until all are in."""

import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from planner.spec.buckets import BUCKET_ROWS
from sharding.base.errors import CheckpointError
from sharding.base.files import remedy
from sharding.checkpoint.format import Key, raw_bytes
from sharding.checkpoint.loading import refuse_overflow
from sharding.checkpoint.reader import Checkpoint
from sharding.checkpoint.resizing import Rehash
from sharding.kernels.jobs import Ints
from sharding.tables.boxes import (
    Box,
    Part,
    box_shape,
    index_within,
    intersect,
    put_rows,
    row_bytes,
    take_rows,
    volume,
)
from sharding.tables.cache.backing import scratch_folder
from sharding.tables.cache.tensor import CachedTensor
from sharding.tables.piece_tensor import parts_of
from sharding.tables.virtual_tensor import plain

# Beyond this much, new rows wait in a scratch file.
STAGED_BYTES = 256 * 2**20
# The values that are read at once, and converted at once, which is quickest within the cache.
READ_VALUES, _ENCODED_VALUES = 2**23, 2**18
_REHASHED_ROWS = 256 * BUCKET_ROWS
# Takes whole float rows and their numbers, and returns them as a quantized table stores them.
Encoder = Callable[[Tensor, Ints], Tensor]


class StagedRows:
    """Rows that are to be copied into some tensors' parts.

    Attributes:
        devices: Those of the parts.
    """

    def __init__(self) -> None:
        self._entries: list[tuple[str, Part, list[Tensor]]] = []
        self._room_bytes = STAGED_BYTES
        self._file: Any = None
        self.devices: set[torch.device] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._file:
            self._file.close()

    def add(self, name: str, part: Part, rows: Tensor, values: Tensor) -> None:
        """Keep the values of some rows of a part. Its `name` comes back from `apply`."""
        self.devices.add(part.values.device)
        tensors = [rows, values.contiguous()]
        self._room_bytes -= rows.nbytes + values.nbytes
        if self._room_bytes < 0:
            self._spill(tensors)
            tensors = [each.to("meta") for each in tensors]
        self._entries.append((name, part, tensors))

    def apply(self) -> Iterator[tuple[str, Ints]]:
        """Copy the rows in, and yield each batch's name and its rows in the whole tensor."""
        if self._file:
            self._file.seek(0)
        for name, part, tensors in self._entries:
            rows, values = (self._read_back(each) if each.is_meta else each for each in tensors)
            put_rows(part.values, rows, values)
            yield name, rows.numpy() + part.box[0].start

    def _spill(self, tensors: list[Tensor]) -> None:
        folder = scratch_folder(None)
        try:
            self._file = self._file or tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
            self._file.writelines(map(raw_bytes, tensors))
            self._file.flush()
        except OSError as error:
            raise CheckpointError(
                f"cannot keep the new rows in a scratch file in {folder}, and nothing was loaded: "
                f"{error.strerror or error}; {remedy(error, 'set SHARDWISE_CACHE_DIR')}"
            ) from error

    def _read_back(self, like: Tensor) -> Tensor:
        values = torch.empty_like(like, device="cpu")
        self._file.readinto(raw_bytes(values))
        return values


def stage_tensor(
    checkpoint: Checkpoint,
    key: Key,
    target: Tensor,
    first: int | None,
    rehash: Rehash | None,
    encode: Encoder | None,
    keep: Callable[[Part, Tensor, Tensor], None],
) -> None:
    """Give `keep` the rows of the target's parts that differ in the checkpoint.

    Args:
        first: If the target equals the checkpoint up to an increment, that one's position.
    """
    shape, by_rows = checkpoint.manifest.tensors[key].shape, defaultdict(list)
    if not shape:
        value = checkpoint.read(key, ())
        refuse_overflow(key, (), value, target.dtype)
        for part in parts_of(target):
            rows = torch.zeros(1, dtype=torch.int64, device="cpu")
            keep(Part((range(1),), part.values[None]), rows, value[None].to(target.dtype))
        return
    for part in parts_of(target):
        by_rows[part.box[0]].append(part)
    for span, parts in by_rows.items():
        # A row's scale depends on all its columns.
        ends = zip(*(part.box[1:] for part in parts), strict=True)
        columns = (range(shape[1]),) if encode else tuple(map(_hull, ends))
        changed = None if first is None else checkpoint.changed_rows(key, (span, *columns), first)
        if first is None or changed is None:
            batches = _all_rows(checkpoint, key, (span, *columns), rehash)
        else:
            batches = _patched_rows(checkpoint, key, changed, columns, first)
        for rows, values in batches:
            if encode:
                values = _encoded(values, rows, encode)
            else:
                box = (range(int(rows[0]), int(rows[-1]) + 1), *columns)
                refuse_overflow(key, box, values, target.dtype)
            held = (range(values.shape[1]),) if encode else columns
            for part in parts:
                own = values[(slice(None), *index_within(part.box[1:], held))].to(target.dtype)
                found = rows - span.start, own.contiguous()
                # A cache serves one thread, so it cannot be read until lookups have paused.
                if changed is None and not isinstance(part.values, CachedTensor):
                    found = _differing(part.values, *found)
                if len(found[0]):
                    keep(part, *found)


def _hull(spans: tuple[range, ...]) -> range:
    return range(min(span.start for span in spans), max(span.stop for span in spans))


def _all_rows(
    checkpoint: Checkpoint, key: Key, box: Box, rehash: Rehash | None
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield runs of a box's rows, with their values."""
    span, size = box[0], max(READ_VALUES // volume(box[1:]), 1)
    dtype, starts = checkpoint.manifest.tensors[key].dtype, span[::size]
    if rehash:
        # It takes whole buckets, the same for each tensor. The last is longer than the others.
        starts = span[: max(len(span) - BUCKET_ROWS, 0) + 1 : _REHASHED_ROWS]
    for start, stop in pairwise([*starts, span.stop]):
        own = (range(start, stop), *box[1:])
        part = Part(own, torch.empty(box_shape(own), dtype=dtype, device="cpu"))
        (rehash or checkpoint).fill(key, [part])
        yield torch.arange(start, stop, device="cpu"), part.values


def _patched_rows(
    checkpoint: Checkpoint, key: Key, changed: Tensor, columns: Box, first: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield batches of the rows that the increments from the `first` on have changed."""
    dtype = checkpoint.manifest.tensors[key].dtype
    for rows in changed.split(max(READ_VALUES // volume(columns), 1)) if len(changed) else ():
        values = torch.empty((len(rows), *box_shape(columns)), dtype=dtype, device="cpu")
        box = (range(int(rows[0]), int(rows[-1]) + 1), *columns)
        for patch in checkpoint.patches(key, [box], first):
            common = intersect(patch.columns, columns) or ()
            put_rows(
                values[(slice(None), *index_within(common, columns))],
                torch.from_numpy(rows.numpy().searchsorted(patch.rows.numpy())),
                patch.values[(slice(None), *index_within(common, patch.columns))],
            )
        yield rows, values


def _encoded(values: Tensor, rows: Tensor, encode: Encoder) -> Tensor:
    size = max(_ENCODED_VALUES // values.shape[1], 1)
    pairs = zip(values.split(size), rows.split(size), strict=True)
    return torch.cat([encode(block, own.numpy()) for block, own in pairs])


def _differing(target: Tensor, rows: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Return those of a run of rows that the target does not have already, bit for bit."""
    present = plain(target[int(rows[0]) : int(rows[-1]) + 1]).cpu().contiguous()
    word = f"u{np.gcd(values[0].nbytes, 8)}"
    differs = (row_bytes(present).view(word) != row_bytes(values).view(word)).any(axis=1)
    if differs.all():
        return rows, values
    own = torch.from_numpy(np.flatnonzero(differs))
    return rows[own], take_rows(values, own)
