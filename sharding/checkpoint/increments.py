"""The stored format of an increment: an index of patches, each with some rows of a tensor.

The manifest says where the base's tables lie, and lists the increments that apply to them in turn.
All else is saved whole each time.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from planner.spec.documents import encode_document
from planner.spec.errors import require_count
from sharding.checkpoint.format import (
    Chunk,
    FileMetadata,
    IncrementMetadata,
    Key,
    Manifest,
    check_chunk,
    check_file_names,
    decode_box,
    decode_file,
    decode_key,
    digest_of_fields,
    encode_box,
    read_document,
)
from sharding.tables.boxes import Box, format_box, intersect, whole_box

INCREMENT_VERSION = 1


class Patch(NamedTuple):
    """New values for some rows of a box of a tensor.

    Attributes:
        rows: Where their int64 numbers are, ascending. A table's tensors share them.
        values: Where they are. Its box counts the rows from 0, and has the columns of `box`.
    """

    key: Key
    box: Box
    rows: Chunk
    values: Chunk


class Increment(NamedTuple):
    """The files that one save wrote, and the patches in them, by tensor."""

    files: Mapping[str, FileMetadata]
    patches: Mapping[Key, list[Patch]]

    def encode(self, save_id: str) -> tuple[bytes, IncrementMetadata]:
        """Return the index, and what the manifest says of it."""
        patches = [patch for own in self.patches.values() for patch in own]
        fields = {
            "files": {name: file._asdict() for name, file in self.files.items()},
            "patches": list(map(_encode_patch, patches)),
        }
        text = f"{encode_document('increment', INCREMENT_VERSION, fields)}\n".encode("ascii")
        nbytes = len(text) + sum(file.nbytes for file in self.files.values())
        return text, IncrementMetadata(save_id, digest_of_fields(fields), nbytes, len(patches))

    @staticmethod
    def decode(text: bytes, path: object, manifest: Manifest, position: int) -> "Increment":
        """Return one of a manifest's increments, without the tensors that it no longer has."""
        build = partial(_decode, manifest, manifest.increments[position])
        return read_document(text, path, "increment", INCREMENT_VERSION, build)


def index_name(save_id: str) -> str:
    """Return the name of an increment's index."""
    return f"increment-{save_id}.json"


def _encode_patch(patch: Patch) -> dict[str, Any]:
    place = {"box": encode_box(patch.box), "count": len(patch.rows.box[0])}
    return patch.key._asdict() | place | {"rows": patch.rows[1:], "values": patch.values[1:]}


def _decode(manifest: Manifest, expected: IncrementMetadata, document: Any) -> Increment:
    if digest_of_fields({name: document[name] for name in ("files", "patches")}) != expected.digest:
        raise ValueError("its digest does not match the manifest's")
    files = {name: decode_file(**each) for name, each in document["files"].items()}
    check_file_names(files)
    patches: dict[Key, list[Patch]] = {}
    for entry in document["patches"]:
        if (tensor := manifest.tensors.get(key := decode_key(entry))) is None:
            continue
        box = decode_box(entry["box"], tensor.shape, key.name)
        if not box or intersect(box, whole_box(tensor.shape)) != box:
            raise ValueError(f"{format_box(box)} is outside {str(key)!r}")
        require_count("a patch's rows", entry["count"], most=len(box[0]))
        counted = range(entry["count"])
        rows = Chunk.checked((counted,), *entry["rows"])
        values = Chunk.checked((counted, *box[1:]), *entry["values"])
        check_chunk(key, rows, 8, files)
        check_chunk(key, values, tensor.dtype.itemsize, files)
        patches.setdefault(key, []).append(Patch(key, box, rows, values))
    return Increment(files, patches)
