"""The stored format: the manifest, and the JSON encoding of values that are not tensors.

A checkpoint is a folder with a manifest and one safetensors file for each rank that wrote. The
manifest cuts each tensor into chunks, says where they lie, and has a digest for each block of rows.
"""

import base64
import json
import math
import re
import reprlib
import sys
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from planner.spec.documents import decode_document, encode_document
from planner.spec.errors import PlannerError, format_bytes, require_count
from planner.spec.tables import DataType, row_bytes
from sharding.base.errors import CheckpointError
from sharding.comm.transport import as_bytes
from sharding.modules.model_state import DTYPES
from sharding.tables.boxes import Box, format_box, tiles, volume, whole_box
from sharding.tables.virtual_tensor import plain

T = TypeVar("T")
MANIFEST = "manifest.json"
FORMAT = "shardwise checkpoint"
FORMAT_VERSION = 2
MAX_BOXES_SHOWN = 4
MAX_MANIFEST_BYTES = 2**31
# Of a value's JSON, in which a dict takes three levels.
MAX_VALUE_NESTING = 200
MAX_DIMS = 64
MAX_TENSOR_VALUES = 2**56
# Checking that boxes tile a tensor takes twice as long with each dim that they cut.
MAX_CUT_DIMS = 8
_ARRAY_TYPE = re.compile(r"[<>|][biufcSUmM]\d+(\[\w+\])?")
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_COLLECTIONS: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, type] = {"dict": dict, "ordered": OrderedDict, "counter": Counter}


class Key(NamedTuple):
    """A name in the model's state dict, and with `state`, an entry of its optimizer state."""

    name: str
    state: str = ""

    def __str__(self) -> str:
        return f"{self.name}:{self.state}" if self.state else self.name


class Chunk(NamedTuple):
    """Where a box of a tensor is stored, row after row, and a digest of every `block_rows` rows."""

    box: Box
    file: str
    offset: int
    block_rows: int
    digests: tuple[str, ...]

    @classmethod
    def checked(cls, box: Box, file: str, offset: int, block_rows: int, digests: Any) -> "Chunk":
        """Return the chunk with these stored fields, or raise if one is of the wrong kind."""
        require_count("an offset", offset)
        require_count("block_rows", block_rows)
        return cls(box, file, offset, block_rows, tuple(_list_of(digests, str)))


class TensorMetadata(NamedTuple):
    """A whole tensor's shape and type, and the chunks that tile it."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    chunks: tuple[Chunk, ...] = ()

    @property
    def nbytes(self) -> int:
        """The bytes of the whole tensor."""
        return volume(whole_box(self.shape)) * self.dtype.itemsize

    def __str__(self) -> str:
        return format_layout(self.dtype, self.shape, [chunk.box for chunk in self.chunks])


class FileMetadata(NamedTuple):
    """A file's size, and the size and digest of its safetensors header."""

    nbytes: int
    header_bytes: int
    header_digest: str


class TableMetadata(NamedTuple):
    """The embedding table that a tensor holds. `seed` keys its stochastic rounding."""

    collection: str
    table: str
    data_type: str
    dim: int
    seed: int


class ParamGroupMetadata(NamedTuple):
    """An optimizer's parameter group. `options` is as `encode_value` gives it."""

    kind: str
    options: Any
    params: tuple[str, ...]


class IncrementMetadata(NamedTuple):
    """An incremental save: its id, its index's digest, and the bytes and patches that it wrote."""

    id: str
    digest: str
    nbytes: int
    patches: int


@dataclass(frozen=True, slots=True)
class Manifest:
    """A checkpoint's contents. Values and extras are as `encode_value` gives them.

    A draft, which a save starts from, has no files or chunks yet. So a manifest is checked when it
    is written or read, and not when it is built.

    Attributes:
        values: The entries of the model's and the optimizers' state that are not tensors.
        extras: The distinct extras that the ranks gave.
        extras_by_rank: For each rank that saved, the position of its own in `extras`.
        hashed: The names of the tables that hash their ids. Format 1 does not say, and has `None`.
        number: Counts the saves to the folder.
        base: The id of the full save that the tables' chunks are from, if it has one.
        increments: The later saves, whose patches apply to those chunks in turn.
    """

    files: Mapping[str, FileMetadata]
    tensors: Mapping[Key, TensorMetadata]
    values: Mapping[Key, Any]
    tables: Mapping[str, TableMetadata]
    groups: Sequence[ParamGroupMetadata]
    extras: Sequence[Any]
    extras_by_rank: Sequence[int]
    hashed: Sequence[str] | None
    number: int = 1
    base: str = ""
    increments: Sequence[IncrementMetadata] = ()

    @property
    def saves(self) -> list[str]:
        """The ids of the base and of its increments."""
        return [self.base, *(each.id for each in self.increments)] if self.base else []

    @property
    def version(self) -> int:
        """The format. What is converted from format 1 stays in it, and so claims no more."""
        return 1 if self.hashed is None else FORMAT_VERSION

    def aliases(self) -> dict[Key, Key]:
        """Return the first key of each tensor that is stored under several, by its later keys."""
        first: dict[TensorMetadata, Key] = {}
        for key, tensor in self.tensors.items():
            first.setdefault(tensor, key)
        return {key: first[tensor] for key, tensor in self.tensors.items() if first[tensor] != key}

    def distinct_tensors(self) -> dict[Key, TensorMetadata]:
        """Return each stored tensor once, under its first key."""
        aliases = self.aliases()
        return {key: tensor for key, tensor in self.tensors.items() if key not in aliases}

    def check_tables(self) -> None:
        """Raise unless each table's tensor has its rows. A load needs only the model's shapes."""
        for name, table in self.tables.items():
            tensor, data_type = self.tensors[Key(name)], DataType[table.data_type]
            if data_type.is_quantized:
                columns, is_typed = row_bytes(data_type, table.dim), tensor.dtype == torch.uint8
            else:
                columns, is_typed = table.dim, tensor.dtype.is_floating_point
            if not is_typed or tensor.shape[1:] != (columns,) or not tensor.shape[0]:
                raise CheckpointError(
                    f"{name!r} is {tensor}, which is no {data_type.name} table of {table.dim} "
                    f"columns; save the model again, with weights that match its configs"
                )

    def to_json(self) -> str:
        """Return the manifest as versioned JSON, ending with a digest of all the rest."""
        self._check()
        fields: dict[str, Any] = {
            "files": {name: file._asdict() for name, file in self.files.items()},
            "tensors": [key._asdict() | _encode_tensor(each) for key, each in self.tensors.items()],
            "values": [key._asdict() | {"value": value} for key, value in self.values.items()],
            "tables": {name: table._asdict() for name, table in self.tables.items()},
            "groups": [group._asdict() for group in self.groups],
            "extras": self.extras,
            "extras_by_rank": self.extras_by_rank,
        }
        if self.hashed is not None:
            fields |= {"hashed": self.hashed, "number": self.number, "base": self.base}
            fields["increments"] = self.increments
        text = encode_document(
            "checkpoint", self.version, fields | {"digest": digest_of_fields(fields)}
        )
        if len(text) >= MAX_MANIFEST_BYTES:
            raise CheckpointError(
                f"the manifest would take {format_bytes(len(text))}, past the limit of "
                f"{format_bytes(MAX_MANIFEST_BYTES)}; give smaller extras, or save in parts"
            )
        return text

    @staticmethod
    def from_json(text: bytes, path: object) -> "Manifest":
        """Return the manifest in `text`, or raise an error that names the `path` it came from."""
        return read_document(text, path, "checkpoint", FORMAT_VERSION, _decode_manifest)

    def _check(self) -> None:
        check_file_names([*self.files, *self.saves])
        if self.increments and not self.base:
            raise ValueError("its increments have no base")
        for key, tensor in self.tensors.items():
            self._check_chunks(key, tensor)
        self._check_offsets()
        for value in (*self.values.values(), *self.extras, *(g.options for g in self.groups)):
            check_nesting(value, "a value")
        for name, table in self.tables.items():
            if Key(name) not in self.tensors or table.data_type not in DataType.__members__:
                raise ValueError(f"it has no tensor of a known type for table {name!r}")
        if not self.extras_by_rank or set(self.extras_by_rank) - set(range(len(self.extras))):
            raise ValueError("some rank's extras are missing")

    def _check_chunks(self, key: Key, tensor: TensorMetadata) -> None:
        whole = whole_box(tensor.shape)
        cut = {
            axis for c in tensor.chunks for axis, span in enumerate(c.box) if span != whole[axis]
        }
        if len(cut) > MAX_CUT_DIMS:
            raise ValueError(f"{str(key)!r} is cut along {len(cut)} dims, past {MAX_CUT_DIMS}")
        if not tiles([chunk.box for chunk in tensor.chunks], whole):
            raise ValueError(f"the parts of {str(key)!r} overlap or leave a gap: {tensor}")
        for chunk in tensor.chunks:
            check_chunk(key, chunk, tensor.dtype.itemsize, self.files)

    def _check_offsets(self) -> None:
        """Raise if chunks share bytes, so that no tensor is larger than the files."""
        spans = sorted(
            (chunk.file, chunk.offset, volume(chunk.box) * tensor.dtype.itemsize, str(key))
            for key, tensor in self.distinct_tensors().items()
            for chunk in tensor.chunks
        )
        for (file, start, size, key), (other_file, other_start, _, other) in pairwise(spans):
            if file == other_file and start + size > other_start:
                raise ValueError(f"{key!r} and {other!r} share bytes of {file}")


def read_document(
    text: bytes, path: object, kind: str, version: int, build: Callable[[Any], T]
) -> T:
    """Return what `decode_document` does, or raise an error that names the file."""
    try:
        return decode_document(text, kind, version, build)
    except (PlannerError, ArithmeticError, RuntimeError) as error:
        cause = error.__cause__ or error
        problem = f"{cause} is missing or unknown" if isinstance(cause, KeyError) else cause
        raise CheckpointError(
            f"cannot read {path}: {problem}. If it is damaged, or is not a shardwise manifest, "
            f"use another copy of the checkpoint"
        ) from error


def check_file_names(names: Iterable[str]) -> None:
    """Raise if a name would lead out of the folder."""
    for name in names:
        if name in ("", ".", "..") or set(name) & set("/\\:") or not name.isprintable():
            raise ValueError(f"it names the file {name!r}, which is not in its own folder")


def check_chunk(key: Key, chunk: Chunk, itemsize: int, files: Mapping[str, FileMetadata]) -> None:
    """Raise unless a chunk lies within one of `files`, and has a digest for each block."""
    box, file, offset, block_rows, digests = chunk
    if file not in files:
        raise ValueError(f"{str(key)!r} lies in {file!r}, which is not one of its files")
    end, blocks = offset + volume(box) * itemsize, -(-len(box[0]) // block_rows) if box else 1
    if offset < files[file].header_bytes or end > files[file].nbytes or len(digests) != blocks:
        raise ValueError(f"{format_box(box)} of {str(key)!r} does not fit {file}")


def check_nesting(data: Any, what: str) -> None:
    """Raise if what `encode_value` gave is nested too deep to be read back."""
    level = [data]
    for _ in range(MAX_VALUE_NESTING + 1):
        containers = (each for each in level if isinstance(each, list | dict))
        level = [v for c in containers for v in (c.values() if isinstance(c, dict) else c)]
        if not level:
            return
    raise ValueError(
        f"{what} is nested past the limit of {MAX_VALUE_NESTING} levels of JSON, of which a dict "
        f"takes three; flatten it"
    )


def format_layout(dtype: torch.dtype, shape: Sequence[int], boxes: Sequence[Box] = ()) -> str:
    """Return a tensor's type and shape, and the boxes that it is cut into."""
    whole = f"{str(dtype).removeprefix('torch.')} {list(shape)}"
    if list(boxes) == [whole_box(shape)] or not boxes:
        return whole
    more = len(boxes) - MAX_BOXES_SHOWN
    shown = ", ".join(map(format_box, boxes[:MAX_BOXES_SHOWN]))
    return f"{whole} ({shown}{f' and {more} more' * (more > 0)})"


def digest(raw: Any) -> str:
    """Return the 64-bit XXH3 of some bytes, in hex. It is several times as fast as CRC-32."""
    return xxhash.xxh3_64_hexdigest(raw)


def raw_bytes(tensor: Tensor) -> Any:
    """Return a tensor's bytes in row-major order, without copying a contiguous CPU tensor."""
    return as_bytes(plain(tensor).detach().resolve_conj().resolve_neg().contiguous().cpu()).numpy()


def encode_value(value: Any, what: str) -> Any:
    """Return `value` as JSON data, from which its types come back without running stored code.

    Every JSON object in the result is `{kind: contents}`. An error calls the value `what`.
    """
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSUmM":
        kind = "array" if isinstance(value, np.ndarray) else "number"
        return {kind: [value.dtype.str, list(value.shape), _base64(value.tobytes())]}
    if type(value) is float and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, bytes):
        return {"bytes": _base64(value)}
    if type(value) in (Tensor, nn.Parameter) and value.dtype in DTYPE_NAMES:
        return {"tensor": [DTYPE_NAMES[value.dtype], list(value.shape), _base64(raw_bytes(value))]}
    if isinstance(value, Mapping):
        kind = next((name for name, each in _MAPPINGS.items() if type(value) is each), "dict")
        pairs = value.items()
        return {
            kind: [[encode_value(k, what), encode_value(v, f"{what}[{k!r}]")] for k, v in pairs]
        }
    if isinstance(value, list | tuple | set | frozenset):
        items = [encode_value(item, f"{what}[{index}]") for index, item in enumerate(value)]
        kinds = [name for name, each in _COLLECTIONS.items() if isinstance(value, each)]
        return {kinds[0]: items} if kinds else items
    way_out = "its state_dict()" if hasattr(value, "state_dict") else "it in those terms"
    raise TypeError(
        f"{what} is a {type(value).__name__}, but a checkpoint holds only numbers, strings, bytes, "
        f"arrays, dense tensors, and lists, tuples, sets and dicts of them; give {way_out}"
    )


def decode_value(data: Any) -> Any:
    """Return the value that `encode_value` was given. Tensors come back on CPU."""
    if isinstance(data, list):
        return [decode_value(item) for item in data]
    if not isinstance(data, dict):
        return data
    ((kind, contents),) = data.items()
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](decode_value(contents))
    if kind in _MAPPINGS:
        return _MAPPINGS[kind](dict(decode_value(contents)))
    if kind == "float":
        return float(contents)
    if kind == "bytes":
        return base64.b64decode(contents)
    dtype, shape, text = contents
    shape, raw = _decode_shape(shape), bytearray(base64.b64decode(text))
    if kind == "tensor" and not raw:
        return torch.zeros(0, dtype=DTYPES[dtype], device="cpu").view(shape)
    if kind == "tensor":
        return torch.frombuffer(raw, dtype=DTYPES[dtype]).view(shape).clone()
    if not _ARRAY_TYPE.fullmatch(dtype):
        raise ValueError(f"{reprlib.repr(dtype)} is no type of an array")
    array = np.frombuffer(raw, dtype).reshape(shape)
    if dtype[1] == "U" and (np.frombuffer(raw, f"{dtype[0]}u4") > sys.maxunicode).any():
        raise ValueError("an array of text is not Unicode")
    return {"array": array, "number": array[()]}[kind]


def _base64(raw: Any) -> str:
    return base64.b64encode(raw).decode()


def digest_of_fields(fields: Mapping[str, Any]) -> str:
    """Digest the data and not the text, which a change of line endings or indents would spoil."""
    return digest(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode())


def encode_box(box: Box) -> list[list[int]]:
    """Return a box as JSON data."""
    return [[span.start, span.stop] for span in box]


def decode_box(spans: Any, shape: Sequence[int], name: str) -> Box:
    """Return the box that `encode_box` was given, or raise if it is empty or has other dims."""
    box = tuple(range(start, stop) for start, stop in spans)
    if len(box) != len(shape) or not all(box):
        raise ValueError(f"{spans} is no box of {name!r}")
    return box


def _encode_tensor(tensor: TensorMetadata) -> dict[str, Any]:
    chunks = [chunk._asdict() | {"box": encode_box(chunk.box)} for chunk in tensor.chunks]
    return {"dtype": DTYPE_NAMES[tensor.dtype], "shape": tensor.shape, "chunks": chunks}


def _decode_manifest(document: Mapping[str, Any]) -> Manifest:
    fields = {k: v for k, v in document.items() if k not in ("format", "version", "digest")}
    manifest = Manifest(
        {name: decode_file(**each) for name, each in fields["files"].items()},
        {decode_key(entry): _decode_tensor(entry) for entry in fields["tensors"]},
        {decode_key(entry): entry["value"] for entry in fields["values"]},
        {name: _decode_table(**each) for name, each in fields["tables"].items()},
        [_decode_group(**each) for each in fields["groups"]],
        _typed(fields["extras"], list),
        _list_of(fields["extras_by_rank"], int),
        _list_of(fields["hashed"], str) if "hashed" in fields else None,
        fields.get("number", 1),
        _typed(fields.get("base", ""), str),
        [_decode_increment(*each) for each in _typed(fields.get("increments", []), list)],
    )
    require_count("the save's number", manifest.number, most=2**63 - 1)
    if manifest.version != document["version"]:
        raise ValueError(f"its fields are not those of format {document['version']}")
    if len({*manifest.tensors, *manifest.values}) < len(fields["tensors"]) + len(fields["values"]):
        raise ValueError("it has a name twice")
    manifest._check()
    decode_value([*manifest.values.values(), *manifest.extras])
    for group in manifest.groups:
        if "params" in _list_of(list(_typed(decode_value(group.options), dict)), str):
            raise ValueError("an optimizer's options would replace its parameters")
    if document["digest"] != digest_of_fields(fields):
        raise ValueError("its digest does not match its contents")
    return manifest


def _typed(value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"{reprlib.repr(value)} is no {kind.__name__}")
    return value


def _list_of(values: Any, kind: type) -> list[Any]:
    return [_typed(each, kind) for each in _typed(values, list)]


def decode_key(entry: Mapping[str, Any]) -> Key:
    """Return the key of a stored entry."""
    return Key(_typed(entry["name"], str), _typed(entry["state"], str))


def _decode_table(
    collection: str, table: str, data_type: str, dim: int, seed: int
) -> TableMetadata:
    _list_of([collection, table, data_type], str)
    require_count("a table's dim", dim)
    require_count("a table's seed", seed, least=0, most=2**63 - 1)
    return TableMetadata(collection, table, data_type, dim, seed)


def _decode_increment(save_id: str, digest: str, nbytes: int, patches: int) -> IncrementMetadata:
    require_count("an increment's size", nbytes)
    require_count("an increment's patches", patches, least=0)
    return IncrementMetadata(_typed(save_id, str), _typed(digest, str), nbytes, patches)


def _decode_group(kind: str, options: Any, params: list[str]) -> ParamGroupMetadata:
    return ParamGroupMetadata(_typed(kind, str), options, tuple(_list_of(params, str)))


def _decode_shape(shape: Any) -> tuple[int, ...]:
    require_count("a tensor's number of dims", len(_typed(shape, list)), least=0, most=MAX_DIMS)
    for size in shape:
        require_count("a tensor's size", size, least=0, most=MAX_TENSOR_VALUES)
    require_count("a tensor's size", math.prod(filter(None, shape)), most=MAX_TENSOR_VALUES)
    return tuple(shape)


def decode_file(nbytes: int, header_bytes: int, header_digest: str) -> FileMetadata:
    """Return a file's stored fields, checked."""
    require_count("a file's size", nbytes, most=2**63 - 1)
    require_count("a header's size", header_bytes, most=nbytes)
    return FileMetadata(nbytes, header_bytes, header_digest)


def _decode_tensor(entry: Mapping[str, Any]) -> TensorMetadata:
    shape, chunks = _decode_shape(entry["shape"]), []
    for chunk in entry["chunks"]:
        chunks.append(
            Chunk.checked(**chunk | {"box": decode_box(chunk["box"], shape, entry["name"])})
        )
    return TensorMetadata(shape, DTYPES[entry["dtype"]], tuple(chunks))
