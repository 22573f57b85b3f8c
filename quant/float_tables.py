"""Reading the float tables of a model or a checkpoint, as blocks of rows to be quantized."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from planner.spec.discovery import find_collections
from planner.spec.tables import DataType, row_bytes
from quant.codec import row_bounds
from quant.widths import TableName
from sharding.adapters.collections import convert_collection
from sharding.checkpoint.format import Key
from sharding.checkpoint.reader import Checkpoint
from sharding.modules.sharded import ShardedCollection
from sharding.parallel.checks import check_collection
from sharding.tables.columns import RowValues, reduce_over_columns
from sharding.tables.info import Placement, TableInfo
from sharding.tables.virtual_tensor import plain

# Encoding is quickest while a block's temporaries stay in the cache.
_BLOCK_VALUES = 2**18
_READ_VALUES = 2**23
_EXCHANGED_VALUES = 2**22


class Block(NamedTuple):
    """Some rows of a local shard, in FP32, with the `row_bounds` of the whole rows."""

    first_row: int
    values: Tensor
    bounds: Tensor


class FloatTable(NamedTuple):
    """A table that could be quantized. `blocks` yields this process's share of it."""

    name: TableName
    rows: int
    dim: int
    data_type: DataType
    blocks: Callable[[], Iterator[Block]]

    def nbytes(self, data_type: DataType) -> int:
        """Return the size of the unsharded table in some type."""
        return self.rows * row_bytes(data_type, self.dim)


def model_tables(model: nn.Module) -> list[FloatTable]:
    """Return a model's tables, or raise if one has no float values."""
    tables = []
    for path, collection in model_collections(model).items():
        for info, weight in table_weights(path, collection):
            config, name = info.config, TableName(path, info.config.name)
            if info.is_for_serving or weight.is_meta:
                state = "on the meta device" if weight.is_meta else "already quantized"
                raise ValueError(f"table '{name}' is {state}; give the trained float model")
            shape = config.num_embeddings, config.embedding_dim
            blocks = partial(_primary_blocks, info, weight)
            tables.append(FloatTable(name, *shape, config.data_type, blocks))
    return tables


def checkpoint_tables(checkpoint: Checkpoint) -> dict[Key, FloatTable]:
    """Return a checkpoint's tables, each under the first of its names."""
    manifest, aliases, tables = checkpoint.manifest, checkpoint.manifest.aliases(), {}
    manifest.check_tables()
    checkpoint.check_files(key for key in manifest.tensors if not key.state)
    for name, saved in manifest.tables.items():
        key, data_type = aliases.get(Key(name), Key(name)), DataType[saved.data_type]
        label = TableName(saved.collection, saved.table)
        if data_type.is_quantized:
            raise ValueError(
                f"table '{label}' of {checkpoint.folder} is already {data_type.name}; give the "
                f"checkpoint of the float model"
            )
        rows, dim = manifest.tensors[key].shape
        blocks = partial(checkpoint_blocks, checkpoint, key, range(rows))
        tables[key] = FloatTable(label, rows, dim, data_type, blocks)
    if not tables:
        raise ValueError(f"{checkpoint.folder} has no table of an embedding collection to quantize")
    return tables


def tables_group(model: Any) -> dist.ProcessGroup | None:
    """Return the process group over which a model's tables are sharded, if they are."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    sharded = next((each for each in modules if isinstance(each, ShardedCollection)), None)
    return None if sharded is None else sharded._state.context.object_group


def table_weights(path: str, collection: Any) -> list[tuple[TableInfo, Tensor]]:
    """Return a collection's tables, or raise if the collection cannot be replaced."""
    if isinstance(collection, ShardedCollection):
        # A shared table's info has the config of the first collection.
        own = zip(collection._state.infos, collection._state.configs, strict=True)
        infos = [replace(info, config=config) for info, config in own]
        return list(zip(infos, collection._state.weights, strict=True))
    if hasattr(collection, "input_dist"):
        raise ValueError(
            f"collection {path!r} is already sharded and quantized; give the float model"
        )
    collection = convert_collection(path, collection)
    check_collection(path, collection)
    return list(zip(collection._infos, collection._weights(), strict=True))


def model_collections(model: Any) -> dict[str, Any]:
    """Return a model's collections by path, or raise if it has none."""
    if not (collections := find_collections(model)):
        raise ValueError(f"the {type(model).__name__} has no embedding collection to quantize")
    # `torch.compile` adds a name that checkpoints, and users, leave out.
    return {
        ".".join(part for part in path.split(".") if part != "_orig_mod"): collection
        for path, collection in collections.items()
    }


def shard_blocks(info: TableInfo, weight: Tensor, packing: int = 1) -> Iterator[Block]:
    """Return a local shard's blocks, with other shards' columns that share a byte with its own.

    If the table is split by columns, the call is collective. Reading the blocks is not.
    """
    weight, placement = weight.detach(), info.placement
    if placement is None or not placement.splits_columns:
        return _split_into_blocks(weight, placement.piece.rows.start if placement else 0)
    dim, own = info.config.embedding_dim, placement.piece.columns
    wanted = placement.piece.widened(packing, dim).columns
    borrowed = sorted(set(wanted) - set(own))
    bounds, extra = _exchange_row_bounds(info, placement, weight, packing, borrowed)
    order = torch.tensor(own + borrowed, device=weight.device).argsort()

    def blocks() -> Iterator[Block]:
        for rows in _row_slices(range(len(weight)), _BLOCK_VALUES // len(wanted)):
            values = plain(weight[rows]).float()
            if borrowed:
                values = torch.cat([values, extra[rows]], dim=1)[:, order]
            yield Block(placement.piece.rows.start + rows.start, values, bounds[rows])

    return blocks()


def checkpoint_blocks(checkpoint: Checkpoint, key: Key, rows: range) -> Iterator[Block]:
    """Yield some rows of a table in a checkpoint."""
    dim = checkpoint.manifest.tensors[key].shape[1]
    for run in _row_slices(rows, _READ_VALUES // dim):
        values = checkpoint.read(key, (range(run.start, run.stop), range(dim)))
        yield from _split_into_blocks(values, run.start)


def _primary_blocks(info: TableInfo, weight: Tensor) -> Iterator[Block]:
    """Return the blocks that this rank counts. Of a piece's copies, the first counts."""
    blocks = shard_blocks(info, weight)
    return iter(()) if info.placement and info.placement.is_copy else blocks


def _row_slices(rows: range, size: int) -> Iterator[slice]:
    size = max(size, 1)
    return (slice(start, min(start + size, rows.stop)) for start in rows[::size])


def _split_into_blocks(weight: Tensor, first_row: int) -> Iterator[Block]:
    for rows in _row_slices(range(len(weight)), _BLOCK_VALUES // weight.shape[1]):
        values = plain(weight[rows]).float()
        yield Block(first_row + rows.start, values, row_bounds(values))


def _exchange_row_bounds(
    info: TableInfo, placement: Placement, weight: Tensor, packing: int, borrowed: list[int]
) -> tuple[Tensor, Tensor]:
    """Return the bounds of a shard's whole rows, and their `borrowed` columns. Collective."""
    dim, piece = info.config.embedding_dim, placement.piece
    edges = {span.start for each in placement.pieces.values() for span in each.cols}
    cut_bytes = {edge // packing for edge in edges if edge % packing}
    shared = [column for column in range(dim) if column // packing in cut_bytes]
    own = {column: place for place, column in enumerate(piece.columns)}
    given = {2 + place: own[column] for place, column in enumerate(shared) if column in own}
    kept = [0, 1, *(2 + shared.index(column) for column in borrowed)]
    found = weight.new_empty(len(weight), len(kept), dtype=torch.float32)
    size = _EXCHANGED_VALUES // ((2 + len(shared)) * placement.context.world_size)
    for run in _row_slices(range(info.config.num_embeddings), size):
        start, stop = (
            min(max(edge - piece.rows.start, 0), len(weight)) for edge in (run.start, run.stop)
        )
        # One maximum serves both: only a column's holder gives it more than -inf.
        values = found.new_full((stop - start, 2 + len(shared)), -torch.inf)
        for rows in _row_slices(range(stop - start), _READ_VALUES // dim):
            block = plain(weight[start:stop][rows])
            values[rows, :2] = row_bounds(block)
            values[rows, list(given)] = block[:, list(given.values())].float()
        own_values = RowValues(placement, torch.arange(start, stop, device=weight.device), values)
        (total,) = reduce_over_columns([own_values], torch.maximum, -torch.inf, "quantizing")
        found[start:stop] = total[:, kept]
    return found[:, :2], found[:, 2:]
