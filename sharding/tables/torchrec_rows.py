"""Turning the rows of TorchRec's quantized tables into ours.

TorchRec saves a table in one of two forms. Joined, `weight` has each row's FP16 scale and bias,
then its codes, then zeros up to the row alignment; a float row is saved as bytes too. Split,
`weight` has only codes, beside `weight_qscale` and `weight_qbias`. Ours end with scale and bias.
"""

import re
import warnings
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

from planner.spec.tables import SCALE_AND_BIAS_BYTES, DataType, row_bytes
from planner.torchrec import is_torchrec
from sharding.base.torch_compat import is_sharded_tensor
from sharding.tables.boxes import Part, box_shape, copy_overlaps, tiles, whole_box
from sharding.tables.configs import FLOAT_DTYPES, TableConfig
from sharding.tables.info import table_info
from sharding.tables.piece_tensor import restore_placement

SPLIT_SUFFIXES = ("_qscale", "_qbias")
# A collection's FBGEMM kernels, whose buffers describe its tables, if they are registered.
KERNELS = "tbes."
# FBGEMM's `SparseType`, by number.
_KERNEL_TYPES = {0: "FP32", 1: "FP16", 2: "INT8", 3: "INT4", 4: "INT2", 5: "BF16"}
_ALIGNMENTS = [2**power for power in range(9)]
# The wrong format nearly always shows in the first block.
_BLOCK_ROWS = 2**14


def convert_state_dict(
    collection: nn.Module, state_dict: MutableMapping[str, Any], prefix: str
) -> None:
    """Replace a quantized collection's entries by ours, if any shows that they are TorchRec's."""
    tables = {
        prefix + name: info.config
        for name, weight in collection.named_parameters()
        if (info := table_info(weight)) and info.is_for_serving and prefix + name in state_dict
    }
    kernels = {k: v for k, v in state_dict.items() if k.startswith(prefix + KERNELS)}
    if not tables or not (kernels or any(_is_theirs(c, k, state_dict) for k, c in tables.items())):
        return
    for key, config in tables.items():
        split = [state_dict.pop(key + end) for end in SPLIT_SUFFIXES if key + end in state_dict]
        try:
            state_dict[key] = convert_rows(config, state_dict[key], split, kernels)
        except ValueError as error:
            raise RuntimeError(f"TorchRec's {key!r} {error}") from None
        state_dict[key]._is_converted = True
    for key in kernels:
        del state_dict[key]


def warn_if_ambiguous(config: TableConfig, key: str, given: Any, metadata: Any) -> None:
    """Warn if nothing shows whether a state dict's quantized rows are ours or TorchRec's."""
    if (
        "data_type" not in metadata
        and not hasattr(given, "_is_converted")
        and _is_bare(config, given)
        and fits_torchrec(config, given)
        and not given.roll(-SCALE_AND_BIAS_BYTES, dims=1).equal(given)
    ):
        warnings.warn(
            f"both ends of the rows of {key!r} could be their scale and bias, and they were read "
            f"in shardwise's format. If TorchRec saved them, the table is now wrong: save it "
            f"again with TorchRec's quant_state_dict_split_scale_bias or register_tbes",
            stacklevel=1,
        )


def convert_rows(
    config: TableConfig, weight: Any, split: list[Any], kernels: Mapping[str, Tensor]
) -> Tensor:
    """Return a whole table in our format, or raise a `ValueError` that lacks only its subject.

    Args:
        split: Its scale and its bias, if it is in that form. Each may be a list, by column shard.
        kernels: Any entries under its collection's `KERNELS`.
    """
    refuse_hashed(config)
    data_type, dim = config.data_type, config.embedding_dim
    if any("index_remapping" in key and value.numel() for key, value in kernels.items()):
        raise ValueError("is in a pruned collection, which is not supported; load the float model")
    if data_type is DataType.BF16:
        raise _mismatch(config, "cannot be BF16")
    rows = _whole(weight, config)
    if rows.dtype != torch.uint8 or rows.dim() != 2 or len(rows) != config.num_embeddings:
        raise _mismatch(config, f"is {rows.dtype} {list(rows.shape)}")
    if split and data_type.is_quantized:
        rows = torch.cat([*_scale_and_bias(split, config), rows], dim=1)
        if rows.shape[1] != row_bytes(data_type, dim):
            raise _mismatch(
                config, f"has {rows.shape[1] - SCALE_AND_BIAS_BYTES} bytes of codes a row"
            )
    elif split:
        raise _mismatch(config, "has a scale and a bias")
    elif kernels and (config.num_embeddings, dim, data_type.name) not in _kernel_tables(kernels):
        listed = ", ".join(f"{r:,} x {d} {t}" for r, d, t in sorted(_kernel_tables(kernels))[:8])
        raise _mismatch(config, f"is one of {listed}")
    if not fits_torchrec(config, rows):
        raise _mismatch(
            config, f"has rows of {rows.shape[1]} bytes of another type or dim, or not finite"
        )
    rows = rows[:, : row_bytes(data_type, dim)]
    if data_type.is_quantized:
        return rows.roll(-SCALE_AND_BIAS_BYTES, dims=1)
    return rows.flatten().clone().view(FLOAT_DTYPES[data_type]).view(-1, dim)


def refuse_hashed(config: TableConfig) -> None:
    """Raise if a table hashes its ids or is dynamic, as none of TorchRec's own is."""
    if config.dynamic:
        raise ValueError(
            "has no ids that a dynamic table could take; load it into TorchRec's unsharded "
            "managed-collision model and wrap that, or build the table without dynamic"
        )
    if config.hash_ids:
        raise ValueError(
            "has id i in row i, but the table has hash_ids=True and would read other rows; build "
            "it without hash_ids"
        )


def fits_torchrec(config: TableConfig, rows: Tensor) -> bool:
    """Whether uint8 `[rows, bytes]` could be a table in TorchRec's joined form."""
    size = row_bytes(config.data_type, config.embedding_dim)
    if rows.shape[1] not in (size + -size % each for each in _ALIGNMENTS) or rows[:, size:].any():
        return False
    return not config.data_type.is_quantized or _is_scale_and_bias(rows[:, :SCALE_AND_BIAS_BYTES])


def fits_ours(config: TableConfig, rows: Tensor) -> bool:
    """Whether uint8 `[rows, bytes]` could be one of our quantized tables."""
    return (
        config.data_type.is_quantized
        and rows.shape[1] == row_bytes(config.data_type, config.embedding_dim)
        and _is_scale_and_bias(rows[:, -SCALE_AND_BIAS_BYTES:])
    )


def _is_theirs(config: TableConfig, key: str, state_dict: Mapping[str, Any]) -> bool:
    given = restore_placement(state_dict[key])
    if is_torchrec(given) or key + SPLIT_SUFFIXES[0] in state_dict:
        return True
    return _is_bare(config, given) and fits_torchrec(config, given) and not fits_ours(config, given)


def _is_bare(config: TableConfig, given: Any) -> bool:
    """Whether an entry is a plain tensor of bytes, with all of a quantized table's rows."""
    return (
        config.data_type.is_quantized
        and type(given) in (Tensor, nn.Parameter)
        and (given.dtype, given.shape[:-1]) == (torch.uint8, (config.num_embeddings,))
        and not given.is_meta
    )


def _is_scale_and_bias(columns: Tensor) -> bool:
    """Whether four bytes of each row could be those. Codes pass in about half of the rows."""
    for block in columns.split(_BLOCK_ROWS):
        scale, bias = block.flatten().clone().view(torch.float16).view(-1, 2).float().unbind(1)
        # A scale is negative only where the bias, rounded to FP16, has passed the row's maximum.
        if not (scale.isfinite() & bias.isfinite() & (scale >= -bias.abs() / 1024)).all():
            return False
    return True


def _kernel_tables(kernels: Mapping[str, Tensor]) -> set[tuple[int, int, str]]:
    """Return the rows, dim and type of the tables that the kernels hold. They keep no names."""
    tables: set[tuple[int, int, str]] = set()
    for key, numbers in kernels.items():
        if found := re.fullmatch(r"(.*)weights_tys", key):
            rows, ends = (kernels[found[1] + name] for name in ("rows_per_table", "D_offsets"))
            types = [_KERNEL_TYPES.get(number, "of another type") for number in numbers.tolist()]
            tables.update(zip(rows.tolist(), ends.diff().tolist(), types, strict=True))
    return tables


def _scale_and_bias(split: list[Any], config: TableConfig) -> list[Tensor]:
    """Return the bytes of each, `[rows, 2]`."""
    if len(split) < len(SPLIT_SUFFIXES):
        raise ValueError("lacks its weight_qscale or its weight_qbias; save all of the state dict")
    found = []
    for given in split:
        first, *rest = (_whole(v, config) for v in (given if isinstance(given, list) else [given]))
        if (first.dtype, first.shape) != (torch.float16, (config.num_embeddings, 1)):
            raise _mismatch(config, f"has a scale or bias of {first.dtype} {list(first.shape)}")
        if not all(first.equal(other) for other in rest):
            raise ValueError(
                "has another scale or bias for each column shard, and a row here has one; load "
                "the float model, and quantize that"
            )
        found.append(first.flatten().clone().view(torch.uint8).view(-1, 2))
    return found


def _whole(value: Any, config: TableConfig) -> Tensor:
    """Return a plain CPU tensor for a `UInt4Tensor`, or a `ShardedTensor` that is all here."""
    if not is_sharded_tensor(value):
        if is_torchrec(value, "UIntXTensor") and config.data_type.packing != value.N:
            raise _mismatch(config, f"is INT{8 // value.N}")
        return getattr(value, "elem", value).detach().cpu()
    parts = []
    for shard in value.local_shards():
        values, (row, column) = _whole(shard.tensor, config), shard.metadata.shard_offsets
        column //= getattr(shard.tensor, "N", 1)
        box = range(row, row + len(values)), range(column, column + values.shape[1])
        parts.append(Part(box, values))
    whole = whole_box([config.num_embeddings, max((p.box[1].stop for p in parts), default=0)])
    if not parts or not tiles([part.box for part in parts], whole):
        raise _mismatch(config, "has shards in this process that are not the whole table")
    joined = parts[0].values.new_empty(box_shape(whole))
    copy_overlaps([Part(whole, joined)], parts)
    return joined


def _mismatch(config: TableConfig, problem: str) -> ValueError:
    return ValueError(
        f"{problem}, but the table is {config.num_embeddings:,} x {config.embedding_dim} "
        f"{config.data_type.name}; build and quantize both the same way"
    )
