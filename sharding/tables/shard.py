"""A piece of a table, held in the device's memory."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from planner.spec.placement import Piece
from sharding.base.torch_compat import ignored_by_wrapping_ddp
from sharding.kernels.jobs import Ints
from sharding.kernels.memory import allocate
from sharding.tables.changes import before_overwriting
from sharding.tables.configs import FLOAT_DTYPES, TableConfig
from sharding.tables.dynamic.state_dicts import ENTRIES, ROW_ENTRIES, kind_mismatch, load_with_ids
from sharding.tables.dynamic.store import DynamicStore, dynamic_store
from sharding.tables.info import table_info
from sharding.tables.initial import custom_rows, initial_rows, row_blocks
from sharding.tables.local_shards import with_layout
from sharding.tables.piece_tensor import (
    BoxedTensor,
    PieceTensor,
    as_table_tensor,
    can_fill,
    fill_from,
    format_parts,
    restore_placement,
)
from sharding.tables.torchrec_rows import warn_if_ambiguous

_FRAMEWORKS = (
    "Under Lightning use sharding.interop.lightning.ShardwiseStrategy, and under Accelerate use "
    "sharding.interop.accelerate.ShardwiseAccelerator"
)


class LocalShard(nn.Module):
    """One piece of a float table. Its `weight` is `[rows, columns held]`.

    Another row format overrides `dtype`, `stored_columns`, `initial_block` and `encode_rows`.

    Attributes:
        dynamic: The store of a dynamic table, whose `ENTRIES` are attributes of the shard too.
    """

    dynamic: DynamicStore | None = None

    def __init__(self, config: TableConfig, piece: Piece, device: torch.device) -> None:
        super().__init__()
        self.config, self.piece = config, piece
        self.shape = (len(piece.rows), len(self.stored_columns(piece)))
        self.weight = nn.Parameter(allocate(self.shape, self.dtype, device), requires_grad=False)
        if config.dynamic:
            self.dynamic = DynamicStore(config, piece.rows, device)
            self._follow_weight()

    @property
    def dtype(self) -> torch.dtype:
        """The type of `weight`."""
        return FLOAT_DTYPES[self.config.data_type]

    @property
    def whole_shape(self) -> tuple[int, int]:
        """The shape of the unsharded `weight`."""
        return self.config.num_embeddings, len(self.stored_columns(whole_piece(self.config)))

    def stored_columns(self, piece: Piece) -> list[int]:
        """Return the columns of the unsharded `weight` that a piece keeps."""
        return piece.columns

    def initial_block(self, key: int, rows: range | Tensor, device: torch.device) -> Tensor:
        """Return the first values of some of this piece's rows."""
        columns = torch.tensor(self.piece.columns, device=device)
        return initial_rows(self.config, key, rows, columns)

    def encode_rows(self, values: Tensor, rows: Ints, output_dtype: torch.dtype) -> Tensor:
        """Return some whole float rows of a serving table as stored, or raise if they cannot be."""
        raise NotImplementedError

    def initialise(self, key: int) -> None:
        """Give the piece its first values, building no more of the table than it holds."""
        before_overwriting(self.weight)
        if self.dynamic:
            if self.config.init_fn:
                # So that a faulty one is refused now, and not in the middle of a step.
                custom_rows(self.config, [key])
            self.dynamic.reset(key)
            # Through `.data`, or wrapping would warn of values that were set on `meta`.
            self.weight.data.zero_()
            return
        for rows in row_blocks(self.config, self.piece.rows):
            self.rows(rows).copy_(self.initial_block(key, rows, self.weight.device))

    def rows(self, rows: range) -> Tensor:
        """Return a view of whichever of the table's `rows` this piece holds."""
        start, stop = (max(edge - self.piece.rows.start, 0) for edge in (rows.start, rows.stop))
        return self.weight.detach()[start:stop]

    def write(self, rows: range, block: Tensor) -> None:
        """Keep this piece's part of `block`, which is `rows` of the unsharded `weight`."""
        target, skipped = self.rows(rows), max(self.piece.rows.start - rows.start, 0)
        block = block[skipped : skipped + len(target)]
        if self.shape[1] < block.shape[1]:
            block = block[:, self.stored_columns(self.piece)]
        target.copy_(block)

    def take_piece(self, piece: Piece, values: Tensor) -> None:
        """Hold another piece from now on. `weight` stays the same object."""
        self.piece, self.shape = piece, (len(values), values.shape[1])
        self.weight.data = values

    def whole_weight(self) -> Tensor:
        """Return `weight` as a tensor that knows its place in the table, sharing its memory."""
        dim, packing = self.config.embedding_dim, self.config.data_type.packing
        placed = as_table_tensor(self.weight.detach(), self.piece, dim, self.whole_shape, packing)
        return with_layout(placed, table_info(self.weight))

    def dynamic_entries(self) -> dict[str, Tensor]:
        """Return a dynamic table's other entries in a state dict, placed as `whole_weight` is."""
        if (store := self.dynamic) is None:
            return {}
        store.settle(self.weight)
        store.write_header()
        place = self.piece, self.config.embedding_dim, self.whole_shape[:1]
        placed = {n: as_table_tensor(getattr(store, n).detach(), *place) for n in ROW_ENTRIES}
        info = table_info(self.weight)
        return {n: with_layout(each, info) for n, each in placed.items()} | {
            "header": store.header.detach()
        }

    def __getattr__(self, name: str) -> Any:
        if name in ENTRIES and self.dynamic:
            return getattr(self.dynamic, name)
        return super().__getattr__(name)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._follow_weight()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._follow_weight()

    def _follow_weight(self) -> None:
        """Keep a dynamic table's store with its weight. A shared weight brings its own."""
        if self.dynamic:
            weight: Any = self.weight
            self.dynamic = weight._store = dynamic_store(weight) or self.dynamic
            self.dynamic.move(weight.device)

    def named_modules(self, memo: Any = None, prefix: str = "", *args: Any, **kwargs: Any) -> Any:
        """Yield the modules, unless to a DDP that would give every rank the piece of rank 0."""
        ignored, entry = ignored_by_wrapping_ddp(f"{prefix}.weight".lstrip("."), self.weight)
        info = None if ignored is None or entry in ignored else table_info(self.weight)
        if ignored is not None and info and self.dynamic and not info.placement:
            raise TypeError(
                f"under DDP each rank would give the rows of dynamic table {self.config.name!r} to "
                f"other ids; use DistributedModelParallel, with data_parallel() for a copy on "
                f"every rank"
            )
        if ignored is not None and info and info.placement:
            if info.placement.context.others and not info.placement.replicated:
                raise TypeError(
                    f"DDP or distribute_module would overwrite every rank's piece of table "
                    f"{self.config.name!r} with rank 0's. DistributedModelParallel already "
                    f"averages the dense gradients, so leave out DDP, or wrap only modules that "
                    f"hold no table. {_FRAMEWORKS}"
                )
            if info.fused:
                warnings.warn(
                    f"this DDP's no_sync() does not defer the fused update of table "
                    f"{self.config.name!r}, so the table would not accumulate gradients; use "
                    f"DistributedModelParallel's. {_FRAMEWORKS}",
                    stacklevel=1,
                )
            # DDP would replace the table's sparse gradient with zeros.
            ignored.add(entry)
        return super().named_modules(memo, prefix, *args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Tensor) and hasattr(value, "device_mesh"):
            raise TypeError(
                f"table {self.config.name!r} is sharded by its plan, and cannot become a DTensor; "
                f"use sharding.dense, or give the tables to fully_shard as ignored_params"
            )
        super().__setattr__(name, value)
        if name == "weight":
            self._follow_weight()

    def extra_repr(self) -> str:
        return f"{self.config.data_type.name}, {self.piece}"

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[f"{prefix}weight"] = self.weight if keep_vars else self.whole_weight()
        for name, entry in self.dynamic_entries().items():
            destination[prefix + name] = getattr(self, name) if keep_vars else entry
        if hasattr(destination, "_metadata"):
            destination._metadata[prefix[:-1]]["piece"] = str(self.piece)
            destination._metadata[prefix[:-1]].update(row_metadata(self.config))

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, metadata: Any, *rest: Any
    ) -> None:
        if f"{prefix}weight" in state_dict:
            before_overwriting(self.weight)
        load_weight = partial(self._load_weight, state_dict, prefix, metadata, *rest)
        stores = [self.dynamic] if self.dynamic else []
        load_with_ids(load_weight, stores, self.dynamic_entries, state_dict, prefix, *rest[-3:])

    def _load_weight(self, state_dict: Any, prefix: str, metadata: Any, *rest: Any) -> None:
        """Load the whole table, or a piece that is known to have this one's values."""
        key, errors, own = f"{prefix}weight", rest[-1], self.whole_weight()
        given, info = restore_placement(state_dict.get(key)), table_info(self.weight)
        warn_if_ambiguous(self.config, key, given, metadata)
        if not isinstance(given, Tensor):
            super()._load_from_state_dict(state_dict, prefix, {}, *rest)
        elif problem := type_mismatch(self.config, given, metadata):
            errors.append(f"{key} {problem}")
        elif (
            metadata.get("assign_to_params_buffers")
            and given.dtype == self.dtype
            and not (info and info.placement)
            and not any(isinstance(each, BoxedTensor) for each in (own, given))
        ):
            super()._load_from_state_dict(state_dict, prefix, metadata, *rest)
        elif can_fill(own, given):
            fill_from(own, given)
        elif not isinstance(given, PieceTensor) and metadata.get("piece") == str(self.piece):
            super()._load_from_state_dict(state_dict, prefix, {}, *rest)
        else:
            place = metadata.get("piece", "place unknown")
            place = format_parts(given) if isinstance(given, PieceTensor) else place
            errors.append(
                f"{key} has shape {list(given.shape)} ({place}), which is neither the whole "
                f"table, {list(self.whole_shape)}, nor this rank's {self.piece}; load "
                f"full_state_dict(model), or go through sharding.checkpoint"
            )


def row_metadata(config: TableConfig) -> dict[str, Any]:
    """Return what a state dict's metadata says of a table's rows. `type_mismatch` checks it."""
    hashed_rows = config.num_embeddings if config.hash_ids else None
    return {"data_type": config.data_type.name, "hashed_rows": hashed_rows}


def record_hashing(
    config: TableConfig, holder: nn.Module, state_dict: Any, prefix: str, metadata: Any
) -> None:
    """The state-dict hook of an unsharded float table."""
    metadata["hashed_rows"] = row_metadata(config)["hashed_rows"]


def check_hashing(
    config: TableConfig, holder: Any, state_dict: Any, prefix: str, metadata: Any, *rest: Any
) -> None:
    """The hook with which an unsharded float table refuses rows that other ids would read."""
    problem = kind_mismatch(is_dynamic=False, was_dynamic=f"{prefix}ids" in state_dict)
    problem = problem or _hash_mismatch(config, metadata)
    if (key := f"{prefix}weight") not in state_dict:
        return
    before_overwriting(holder.weight)
    if problem:
        rest[-1].append(f"{key} {problem}")
        state_dict[key] = holder.weight


def _hash_mismatch(config: TableConfig, metadata: Mapping[str, Any]) -> str | None:
    hashed_rows = row_metadata(config)["hashed_rows"]
    if (saved_rows := metadata.get("hashed_rows", hashed_rows)) != hashed_rows:
        then, now = (
            f"hash_ids=True over {rows:,} rows" if rows else "hash_ids=False"
            for rows in (saved_rows, hashed_rows)
        )
        return (
            f"was saved with {then}, but the table has {now}, so its ids would read other rows; "
            f"build the table as it was saved"
        )
    return None


def type_mismatch(config: TableConfig, given: Tensor, metadata: Mapping[str, Any]) -> str | None:
    """Return why a state dict's tensor has not this table's kind of rows, if it has not."""
    if problem := _hash_mismatch(config, metadata):
        return problem
    own, saved = config.data_type, metadata.get("data_type")
    if given.is_floating_point() == own.is_quantized:
        saved = given.dtype
    # Rows of one or two columns take as many bytes in one quantized type as in another.
    elif not own.is_quantized or saved in (None, own.name):
        return None
    return f"is {saved}, but the table is stored as {own.name}; quantize both the same way"


def whole_piece(config: TableConfig) -> Piece:
    """Return the piece that is all of a table."""
    return Piece(range(config.num_embeddings), (range(config.embedding_dim),))
