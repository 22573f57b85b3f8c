"""The versioned JSON in which plans, profiles and checkpoint manifests are stored."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

from planner.spec.errors import PlannerError, require_count

T = TypeVar("T")
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)


def decode_document(text: str | bytes, kind: str, version: int, build: Callable[[Any], T]) -> T:
    """Return `build(document)` for a document of this kind and at most this version, or raise."""
    try:
        document = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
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
