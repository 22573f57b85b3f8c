"""Where plans, profiles and checkpoint manifests are stored, and their versioned JSON."""

import json
import os
import re
from collections.abc import Callable
from dataclasses import fields as dataclass_fields
from pathlib import Path
from typing import Any, TypeVar

from planner.spec.errors import PlannerError, format_bytes, require_count

T = TypeVar("T")
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)
MAX_NESTING = 256
# One slash is enough, as `Path` turns "s3://b" into "s3:/b". A scheme of one letter is a Windows
# drive. fsspec chains schemes with "::".
_URL = re.compile(r"(?:\w+::)*[A-Za-z][A-Za-z0-9+._-]+:(?:[/\\]|$)")


def local_path(path: str | os.PathLike[str], error: type[Exception]) -> Path:
    """Return `path` as a `Path`, or raise `error` if it is a URL."""
    name = os.fspath(path)
    if _URL.match(name):
        raise error(
            f"{name!r} is a URL, but this must be a local path; mount the storage, or use a local "
            "path and copy the files. Only `sharding.checkpoint` takes a URL, as a str. If this is "
            "a local name, give its absolute path"
        )
    return Path(name)


def check_size(text: str | bytes, kind: str, max_bytes: int) -> None:
    """Raise if `text` is too long to be a document of this kind."""
    if len(text) > max_bytes:
        raise PlannerError(
            f"this is larger than the limit of {format_bytes(max_bytes)} for a {kind}; check that "
            f"it is the right file"
        )


def load_json(text: str | bytes, **options: Any) -> Any:
    """Return `json.loads(text, **options)`, or raise `ValueError`, as for too deep a nesting."""
    too_deep = ValueError(f"it is nested more than {MAX_NESTING} deep")
    try:
        document = json.loads(text, **options)
    except RecursionError:
        raise too_deep from None
    level: list[Any] = [[document]]
    for _ in range(MAX_NESTING + 1):
        members = (each.values() if isinstance(each, dict) else each for each in level)
        level = [each for own in members for each in own if isinstance(each, (dict, list))]
    if level:
        raise too_deep
    return document


def decode_document(text: str | bytes, kind: str, version: int, build: Callable[[Any], T]) -> T:
    """Return `build(document)` for a document of this kind and at most this version, or raise."""
    try:
        document = load_json(text.removeprefix("\ufeff") if isinstance(text, str) else text)
        if document["format"] != f"shardwise {kind}":
            raise PlannerError(f"the format is {document['format']!r}, not 'shardwise {kind}'")
        require_count(f"the {kind}'s version", document["version"])
        if document["version"] > version:
            raise PlannerError(
                f"the {kind} has format version {document['version']!r}, and this release reads "
                f"up to version {version}; upgrade shardwise"
            )
        return build(document)
    except PlannerError:
        raise
    except _MALFORMED as error:
        problem = f"the field {error} is missing" if isinstance(error, KeyError) else error
        raise PlannerError(f"this is not a {kind} written by to_json(): {problem}") from error


def encode_document(kind: str, version: int, fields: dict[str, Any], **options: Any) -> str:
    """Return the text that `decode_document` reads. `options` go to `json.dumps`."""
    document = {"format": f"shardwise {kind}", "version": version, **fields}
    return json.dumps(document, default=lambda number: number.item(), **options)


def opens_older_pickles(cls: T) -> T:
    """Make a dataclass with slots give its last fields their defaults, if a pickle lacks them."""
    kind: Any = cls
    names = [each.name for each in dataclass_fields(kind)]
    kind.__setstate__ = lambda self, state: self.__init__(**dict(zip(names, state, strict=False)))
    return cls
