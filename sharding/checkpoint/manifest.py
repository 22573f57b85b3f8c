"""The manifest: all that a checkpoint holds, and where. It is checked when it is built."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from planner.spec.documents import encode_document
from planner.spec.errors import require_count
from planner.spec.tables import DataType
from sharding.checkpoint.tensor_files import DTYPE_NAMES, DTYPES, Chunk, FileFacts, digest
from sharding.checkpoint.values import decode_value
from sharding.errors import CheckpointError
from sharding.state.boxes import Box, format_box, tiles, volume, whole_box

FORMAT = "shardwise checkpoint"
FORMAT_VERSION = 1
_MOST_BOXES_SHOWN = 4


class Key(NamedTuple):
    """A name in the model's state dict, and with `state`, an entry of its optimizer state."""

    name: str
    state: str = ""

    def __str__(self) -> str:
        return f"{self.name}:{self.state}" if self.state else self.name


class Stored(NamedTuple):
    """A whole tensor, and the chunks that tile it."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    chunks: tuple[Chunk, ...]

    @property
    def nbytes(self) -> int:
        """The bytes of the whole tensor."""
        return volume(whole_box(self.shape)) * self.dtype.itemsize

    def __str__(self) -> str:
        return format_layout(self.dtype, self.shape, [chunk.box for chunk in self.chunks])


class TableFacts(NamedTuple):
    """Says that a tensor is a table, and which. `seed` keys its stochastic rounding."""

    collection: str
    table: str
    data_type: str
    dim: int
    seed: int


class SavedGroup(NamedTuple):
    """An optimizer's parameter group. `options` is as `encode_value` gives it."""

    kind: str
    options: Any
    params: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Manifest:
    """A checkpoint's contents. Values and extras are as `encode_value` gives them.

    Attributes:
        values: The entries of the model's and the optimizers' state that are not tensors.
        extras: The distinct extras that the ranks gave.
        extras_by_rank: For each rank that saved, the position of its own in `extras`.
    """

    files: Mapping[str, FileFacts]
    tensors: Mapping[Key, Stored]
    values: Mapping[Key, Any]
    tables: Mapping[str, TableFacts]
    groups: Sequence[SavedGroup]
    extras: Sequence[Any]
    extras_by_rank: Sequence[int]

    def __post_init__(self) -> None:
        for name in self.files:
            if name in ("", ".", "..") or set(name) & set("/\\:\0"):
                raise ValueError(f"it names the file {name!r}, which is not in its own folder")
        for key, stored in self.tensors.items():
            self._check_chunks(key, stored)
        for name, facts in self.tables.items():
            if Key(name) not in self.tensors or facts.data_type not in DataType.__members__:
                raise ValueError(f"it has no tensor of a known type for table {name!r}")
        if not self.extras_by_rank or set(self.extras_by_rank) - set(range(len(self.extras))):
            raise ValueError("some rank's extras are missing")

    def to_json(self) -> str:
        """Return the manifest as versioned JSON, ending with a digest of all the rest."""
        fields = {
            "files": {name: facts._asdict() for name, facts in self.files.items()},
            "tensors": [key._asdict() | _encode_stored(each) for key, each in self.tensors.items()],
            "values": [key._asdict() | {"value": value} for key, value in self.values.items()],
            "tables": {name: facts._asdict() for name, facts in self.tables.items()},
            "groups": [group._asdict() for group in self.groups],
            "extras": self.extras,
            "extras_by_rank": self.extras_by_rank,
        }
        return encode_document("checkpoint", FORMAT_VERSION, fields | {"digest": _digest(fields)})

    @classmethod
    def from_json(cls, text: bytes, where: object) -> "Manifest":
        """Return the manifest in `text`, or raise an error that names `where` it was read."""
        try:
            fields = dict(json.loads(text))
            if fields.pop("format", None) != FORMAT:
                raise ValueError(f"its format is not {FORMAT!r}")
            if (version := fields.pop("version")) != FORMAT_VERSION:
                raise CheckpointError(
                    f"{where} has format version {version!r}, and this release reads version "
                    f"{FORMAT_VERSION}; upgrade shardwise"
                )
            claimed, manifest = fields.pop("digest"), _decode(fields)
            if claimed != _digest(fields):
                raise ValueError("its digest does not match its contents")
        except CheckpointError:
            raise
        except (
            ValueError,
            LookupError,
            TypeError,
            AttributeError,
            ArithmeticError,
            RuntimeError,
        ) as error:
            problem = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
            raise CheckpointError(
                f"{where} is damaged, or is not a shardwise manifest: {problem}; use another copy "
                f"of the checkpoint"
            ) from error
        return manifest

    def _check_chunks(self, key: Key, stored: Stored) -> None:
        if not tiles([chunk.box for chunk in stored.chunks], whole_box(stored.shape)):
            raise ValueError(f"the parts of {str(key)!r} overlap or leave a gap: {stored}")
        for box, file, offset, block_rows, digests in stored.chunks:
            if file not in self.files:
                raise ValueError(f"{str(key)!r} lies in {file!r}, which is not one of its files")
            end, facts = offset + volume(box) * stored.dtype.itemsize, self.files[file]
            blocks = -(-len(box[0]) // block_rows) if box else 1
            if offset < facts.header_bytes or end > facts.nbytes or len(digests) != blocks:
                raise ValueError(f"{format_box(box)} of {str(key)!r} does not fit {file}")


def format_layout(dtype: torch.dtype, shape: Sequence[int], boxes: Sequence[Box]) -> str:
    """Return a tensor's type and shape, and the boxes that it is cut into."""
    whole = f"{str(dtype).removeprefix('torch.')} {list(shape)}"
    if list(boxes) == [whole_box(shape)] or not boxes:
        return whole
    more = len(boxes) - _MOST_BOXES_SHOWN
    shown = ", ".join(map(format_box, boxes[:_MOST_BOXES_SHOWN]))
    return f"{whole} ({shown}{f' and {more} more' * (more > 0)})"


def _digest(fields: Mapping[str, Any]) -> str:
    """Digest the data and not the text, which a change of line endings or indents would spoil."""
    return digest(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode())


def _encode_stored(stored: Stored) -> dict[str, Any]:
    chunks = [
        chunk._asdict() | {"box": [[span.start, span.stop] for span in chunk.box]}
        for chunk in stored.chunks
    ]
    return {"dtype": DTYPE_NAMES[stored.dtype], "shape": stored.shape, "chunks": chunks}


def _decode(fields: Mapping[str, Any]) -> Manifest:
    manifest = Manifest(
        {name: _decode_file(**facts) for name, facts in fields["files"].items()},
        {_decode_key(entry): _decode_stored(entry) for entry in fields["tensors"]},
        {_decode_key(entry): entry["value"] for entry in fields["values"]},
        {name: TableFacts(**facts) for name, facts in fields["tables"].items()},
        [SavedGroup(g["kind"], g["options"], tuple(g["params"])) for g in fields["groups"]],
        fields["extras"],
        fields["extras_by_rank"],
    )
    decode_value([*manifest.values.values(), *manifest.extras])
    for group in manifest.groups:
        dict(decode_value(group.options))
    return manifest


def _decode_key(entry: Mapping[str, Any]) -> Key:
    if not isinstance(entry["name"], str) or not isinstance(entry["state"], str):
        raise TypeError(f"the name {entry['name']!r} is not text")
    return Key(entry["name"], entry["state"])


def _decode_file(nbytes: int, header_bytes: int, header_digest: str) -> FileFacts:
    require_count("a file's size", nbytes)
    require_count("a header's size", header_bytes, most=nbytes)
    return FileFacts(nbytes, header_bytes, header_digest)


def _decode_stored(entry: Mapping[str, Any]) -> Stored:
    shape, chunks = tuple(entry["shape"]), []
    for size in shape:
        require_count("a tensor's size", size, least=0)
    for chunk in entry["chunks"]:
        box = tuple(range(start, stop) for start, stop in chunk["box"])
        require_count("an offset", chunk["offset"])
        require_count("block_rows", chunk["block_rows"])
        if len(box) != len(shape) or not all(box):
            raise ValueError(f"{chunk['box']} is no box of {entry['name']!r}")
        chunks.append(Chunk(**chunk | {"box": box, "digests": tuple(chunk["digests"])}))
    return Stored(shape, DTYPES[entry["dtype"]], tuple(chunks))
