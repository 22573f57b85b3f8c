"""Writing safetensors files a few blocks at a time, with a digest of each block.

The safetensors library wants every tensor whole and contiguous in memory, which a column shard, a
table on a GPU and a table that is being converted are not.
"""

import json
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor

from planner.errors import format_bytes
from sharding.comm.transport import as_bytes
from sharding.errors import CheckpointError
from sharding.state.boxes import Box, box_shape, volume
from sharding.state.virtual import plain

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

BLOCK_BYTES = 4 * 2**20
# A source that is itself stored in blocks reads those at both ends of a fetch twice.
_BLOCKS_A_FETCH = 16
_HEADER_ALIGNMENT_BYTES = 64


class Source(NamedTuple):
    """One tensor of a file: a box of some whole tensor, and how to get any box within it."""

    name: str
    dtype: torch.dtype
    box: Box
    fetch: Callable[[Box], Tensor]

    @property
    def nbytes(self) -> int:
        """The bytes that it takes in the file."""
        return volume(self.box) * self.dtype.itemsize


class Chunk(NamedTuple):
    """Where a box's values lie, row after row, and a digest of every `block_rows` of them."""

    box: Box
    file: str
    offset: int
    block_rows: int
    digests: tuple[str, ...]


class FileFacts(NamedTuple):
    """What tells a whole file from a damaged one, apart from its chunks' digests."""

    nbytes: int
    header_bytes: int
    header_digest: str


def digest(raw: Any) -> str:
    """Return the 64-bit XXH3 of some bytes, in hex. It is several times as fast as CRC-32."""
    return xxhash.xxh3_64_hexdigest(raw)


def raw_bytes(tensor: Tensor) -> Any:
    """Return a tensor's bytes in row-major order, without copying a contiguous CPU tensor."""
    return as_bytes(plain(tensor).detach().resolve_conj().resolve_neg().contiguous().cpu()).numpy()


def cut_rows(box: Box, rows: int) -> list[Box]:
    """Cut a box along its first dimension into runs of `rows`. A scalar is one run."""
    if not box:
        return [box]
    return [(box[0][start : start + rows], *box[1:]) for start in range(0, len(box[0]), rows)]


def write_tensor_file(
    path: Path, sources: Sequence[Source], advance: Callable[[int], object] = lambda _: None
) -> tuple[FileFacts, list[Chunk]]:
    """Write and sync a new file. Return its facts, and each source's chunk.

    Args:
        advance: Told each number of bytes written.
    """
    # Wider types first, so that every tensor is aligned with no padding, which the format forbids.
    order = sorted(range(len(sources)), key=lambda index: -sources[index].dtype.itemsize)
    header = _header([sources[index] for index in order])
    size, chunks = len(header) + sum(source.nbytes for source in sources), {}
    try:
        with path.open("xb") as file:
            file.write(header)
            for index in order:
                source, offset = sources[index], file.tell()
                row_bytes = math.prod(box_shape(source.box[1:])) * source.dtype.itemsize
                block_rows = max(BLOCK_BYTES // max(row_bytes, 1), 1)
                digests = []
                for box in cut_rows(source.box, block_rows * _blocks_a_fetch(row_bytes)):
                    raw, step = raw_bytes(source.fetch(box)), max(block_rows * row_bytes, 1)
                    for start in range(0, len(raw), step):
                        digests.append(digest(raw[start : start + step]))
                        advance(file.write(raw[start : start + step]))
                chunks[index] = Chunk(source.box, path.name, offset, block_rows, tuple(digests))
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise CheckpointError(
            f"cannot write the {format_bytes(size)} of {path}: {error.strerror or error}; free "
            f"some space, or write to another place"
        ) from error
    facts = FileFacts(size, len(header), digest(header))
    return facts, [chunks[index] for index in range(len(sources))]


def _blocks_a_fetch(row_bytes: int) -> int:
    return _BLOCKS_A_FETCH if row_bytes <= BLOCK_BYTES else 1


def _header(sources: Sequence[Source]) -> bytes:
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    start = 0
    for source in sources:
        entries[source.name] = {
            "dtype": DTYPE_NAMES[source.dtype],
            "shape": box_shape(source.box),
            "data_offsets": [start, start + source.nbytes],
        }
        start += source.nbytes
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % _HEADER_ALIGNMENT_BYTES)
    return len(text).to_bytes(8, "little") + text
