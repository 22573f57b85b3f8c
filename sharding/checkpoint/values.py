"""Small Python values as JSON, without losing their types and without running code to read them."""

import base64
import math
from collections import Counter, OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sharding.checkpoint.tensor_files import DTYPE_NAMES, DTYPES, raw_bytes

_COLLECTIONS: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, type] = {"dict": dict, "ordered": OrderedDict, "counter": Counter}


def encode_value(value: Any, what: str) -> Any:
    """Return `value` as JSON data. Every JSON object in it is `{kind: contents}`."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSUmM":
        kind = "array" if isinstance(value, np.ndarray) else "number"
        return {kind: [value.dtype.str, list(value.shape), _text(value.tobytes())]}
    if type(value) is float and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, bytes):
        return {"bytes": _text(value)}
    if type(value) in (Tensor, nn.Parameter) and value.dtype in DTYPE_NAMES:
        return {"tensor": [DTYPE_NAMES[value.dtype], list(value.shape), _text(raw_bytes(value))]}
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
    raw = bytearray(base64.b64decode(text))
    if kind == "tensor" and not raw:
        return torch.zeros(0, dtype=DTYPES[dtype], device="cpu").view(shape)
    if kind == "tensor":
        return torch.frombuffer(raw, dtype=DTYPES[dtype]).view(shape).clone()
    array = np.frombuffer(raw, dtype).reshape(shape)
    return {"array": array, "number": array[()]}[kind]


def _text(raw: Any) -> str:
    return base64.b64encode(raw).decode()
