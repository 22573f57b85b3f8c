"""Float tables, in a model or in a checkpoint, as blocks of rows that are ready to be encoded."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from planner.spec.discovery import find_collections
from planner.spec.tables import DataType, row_bytes
from quant.codec import row_bounds
from quant.widths import TableName
from sharding.adopting.collections import own_collection
from sharding.checkpoint.manifest import Key
from sharding.checkpoint.reading import Checkpoint
from sharding.modules.sharded import ShardedCollection
from sharding.modules.tags import Placement, TableTag
from sharding.stages.columns import RowValues, reduce_over_columns
from sharding.state.virtual import plain
from sharding.wrapping.checks import check_collection

# Encoding is quickest while a block's temporaries stay in the cache.
_BLOCK_VALUES = 2**18
_READ_VALUES = 2**23
_EXCHANGED_VALUES = 2**22


class Block(NamedTuple):
    """Some rows of a piece, in FP32, with `row_bounds` of the whole rows."""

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


def tagged_weights(path: str, collection: Any) -> list[tuple[TableTag, Tensor]]:
    """Return a collection's tables, or raise if nothing could take the collection's place."""
    if isinstance(collection, ShardedCollection):
        return list(zip(collection._site.tags, collection._site.weights, strict=True))
    if hasattr(collection, "input_dist"):
        raise ValueError(
            f"collection {path!r} is already sharded and quantized; give the float model"
        )
    collection = own_collection(path, collection)
    check_collection(path, collection)
    return list(zip(collection._tags, collection._weights(), strict=True))


def model_collections(model: Any) -> dict[str, Any]:
    """Return a model's collections by path, or raise if it has none."""
    if not (collections := find_collections(model)):
        raise ValueError(f"the {type(model).__name__} has no embedding collection to quantize")
    # `torch.compile` adds a name that checkpoints, and users, leave out.
    return {
        ".".join(part for part in path.split(".") if part != "_orig_mod"): collection
        for path, collection in collections.items()
    }


def piece_blocks(tag: TableTag, weight: Tensor, packing: int = 1) -> Iterator[Block]:
    """Return a piece's blocks, with the other pieces' columns that share a byte with its own.

    Collective, when it is called and not as it is read, if the table is split by columns.
    """
    weight, placement = weight.detach(), tag.placement
    if placement is None or not placement.splits_columns:
        return _cut(weight, placement.piece.rows.start if placement else 0)
    dim, own = tag.config.embedding_dim, placement.piece.columns
    wanted = placement.piece.widened(packing, dim).columns
    borrowed = sorted(set(wanted) - set(own))
    bounds, extra = _from_other_pieces(tag, placement, weight, packing, borrowed)
    order = torch.tensor(own + borrowed, device=weight.device).argsort()

    def blocks() -> Iterator[Block]:
        for rows in _runs(range(len(weight)), _BLOCK_VALUES // len(wanted)):
            values = plain(weight[rows]).float()
            if borrowed:
                values = torch.cat([values, extra[rows]], dim=1)[:, order]
            yield Block(placement.piece.rows.start + rows.start, values, bounds[rows])

    return blocks()


def stored_blocks(checkpoint: Checkpoint, key: Key, rows: range) -> Iterator[Block]:
    """Yield some rows of a table in a checkpoint."""
    dim, fetch = checkpoint.manifest.tensors[key].shape[1], checkpoint.fetcher(key)
    for run in _runs(rows, _READ_VALUES // dim):
        yield from _cut(fetch((range(run.start, run.stop), range(dim))), run.start)


def _runs(rows: range, size: int) -> Iterator[slice]:
    size = max(size, 1)
    return (slice(start, min(start + size, rows.stop)) for start in rows[::size])


def _cut(weight: Tensor, first_row: int) -> Iterator[Block]:
    for rows in _runs(range(len(weight)), _BLOCK_VALUES // weight.shape[1]):
        values = plain(weight[rows]).float()
        yield Block(first_row + rows.start, values, row_bounds(values))


def _from_other_pieces(
    tag: TableTag, placement: Placement, weight: Tensor, packing: int, borrowed: list[int]
) -> tuple[Tensor, Tensor]:
    """Return the bounds of a piece's whole rows, and their `borrowed` columns. Collective."""
    dim, piece = tag.config.embedding_dim, placement.piece
    edges = {span.start for each in placement.pieces.values() for span in each.cols}
    cut_bytes = {edge // packing for edge in edges if edge % packing}
    shared = [column for column in range(dim) if column // packing in cut_bytes]
    own = {column: place for place, column in enumerate(piece.columns)}
    given = {2 + place: own[column] for place, column in enumerate(shared) if column in own}
    kept = [0, 1, *(2 + shared.index(column) for column in borrowed)]
    found = weight.new_empty(len(weight), len(kept), dtype=torch.float32)
    size = _EXCHANGED_VALUES // ((2 + len(shared)) * placement.peers.world_size)
    for run in _runs(range(tag.config.num_embeddings), size):
        start, stop = (
            min(max(edge - piece.rows.start, 0), len(weight)) for edge in (run.start, run.stop)
        )
        # A column's one holder wins the maximum, like the greatest bound.
        values = found.new_full((stop - start, 2 + len(shared)), -torch.inf)
        for rows in _runs(range(stop - start), _READ_VALUES // dim):
            block = plain(weight[start:stop][rows])
            values[rows, :2] = row_bounds(block)
            values[rows, list(given)] = block[:, list(given.values())].float()
        offer = RowValues(placement, torch.arange(start, stop, device=weight.device), values)
        (total,) = reduce_over_columns([offer], torch.maximum, -torch.inf, "quantizing")
        found[start:stop] = total[:, kept]
    return found[:, :2], found[:, 2:]
