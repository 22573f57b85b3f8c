"""One table of any collection, with its whole rows shared out among the ranks that hold them."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, pairwise, zip_longest
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from planner.spec.discovery import find_collections, table_configs, table_weights
from planner.spec.errors import suggest
from planner.spec.placement import Piece
from sharding.base.errors import InputError
from sharding.base.jagged import is_jagged
from sharding.base.torch_compat import uncompiled
from sharding.kernels.jobs import ENCODINGS, FLOAT_ENCODINGS, FP32
from sharding.kernels.reference.rows import decode
from sharding.stages.input_tensors import describe, read_integers
from sharding.stages.inputs import TableIds
from sharding.tables.dynamic.store import dynamic_store
from sharding.tables.info import table_info
from sharding.tables.shard import whole_piece
from sharding.tables.virtual_tensor import plain

MAX_SIZE = 2**24


class Block(NamedTuple):
    """Some whole rows: their int64 ids, and the rows as stored, which must not be written to."""

    ids: Tensor
    stored: Tensor
    encoding: int = FP32
    dim: int | None = None

    def values(self) -> Tensor:
        """Return the rows as FP32 `[ids, dim]`."""
        return decode(self.stored, self.encoding)[:, : self.dim]


class Table:
    """A table that retrieval can score. Each of its rows is in the *share* of exactly one rank.

    Attributes:
        weights: What this process holds, by rank. It may hold several ranks' pieces.
    """

    def __init__(self, collection: Any, name: str) -> None:
        names = [config.name for config in table_configs(collection)]
        if name not in names:
            raise InputError(f"the collection has no table {name!r}; {suggest(name, names)}")
        self.collection, self.number = collection, names.index(name)
        self.config = table_configs(collection)[self.number]
        if self.config.hash_ids:
            raise InputError(
                f"table {name!r} has hash_ids=True, so a row does not say which id it stands for; "
                f"make it dynamic, or give sharding.hash_ids(ids, rows) to a table without hash_ids"
            )
        holders = getattr(collection, "embedding_bags", None) or collection.embeddings
        shards = getattr(holders[name], "shards", None)
        weights = [s.weight for s in shards] if shards else [table_weights(collection)[name]]
        self.device, self.info = weights[0].device, table_info(weights[0])
        if self.info and self.info.replaced:
            raise InputError(
                f"table {name!r} of this collection has been replaced by a sharded one; give the "
                f"collection that stands in its place in the wrapped model, under model.module"
            )
        if weights[0].is_meta:
            raise InputError(
                f"table {name!r} is on the meta device and has no values; wrap the model in "
                f"DistributedModelParallel, or build it on a real device"
            )
        placement = self.info and self.info.placement
        self.weights = dict(enumerate(weights, placement.context.rank if placement else 0))
        self._pieces = placement.pieces if placement else {0: whole_piece(self.config)}
        self._splits_columns = bool(placement and placement.splits_columns)
        self.trains = torch.is_grad_enabled() and weights[0].requires_grad

    def read(self, ids: Tensor, *, admits: bool) -> Tensor:
        """Return some ids' FP32 rows, as a lookup does. Collective."""
        return self.collection._read_table(TableIds(self.number, ids, admits)).float()

    def own_ids(self) -> list[tuple[int, Tensor]]:
        """Return the first row and the ids of each range of this process's shares."""
        shares = _shares(self._pieces)
        own = ((rank, rows) for rank in self.weights for rows in shares.get(rank, ()))
        return [(rows.start, self._ids(rank, rows)[0].to(self.device)) for rank, rows in own]

    def blocks(self, size: int) -> Iterator[Block]:
        """Yield this process's shares, each on its own device. Collective, to its very end."""
        cut = {
            rank: [rows[at : at + size] for rows in own for at in range(0, len(rows), size)]
            for rank, own in _shares(self._pieces).items()
        }
        # Where a row must be fetched from other ranks, all take part in as many lookups.
        for turn in zip_longest(*cut.values()):
            own = [
                (r, rows) for r, rows in zip(cut, turn, strict=True) if rows and r in self.weights
            ]
            if not self._splits_columns:
                yield from (block for each in own if len((block := self._block(*each)).ids))
                continue
            ids = join_ids([self._ids(*each)[0] for each in own], self.device)
            with torch.no_grad():
                values = self.read(ids, admits=False)
            if len(ids):
                yield Block(ids, values)

    def _ids(self, rank: int, rows: range) -> tuple[Tensor, slice, Tensor | None]:
        """Return some rows' ids, their place in the piece, and which of them have an id."""
        weight, first = self.weights[rank], self._pieces[rank].rows.start
        place = slice(rows.start - first, rows.stop - first)
        if (store := dynamic_store(weight)) is None:
            return torch.arange(rows.start, rows.stop, device=weight.device), place, None
        held = (store.stamps[place] >= store.oldest_stamp).nonzero()[:, 0]
        return store.ids[place][held], place, held

    def _block(self, rank: int, rows: range) -> Block:
        ids, place, held = self._ids(rank, rows)
        stored, config = plain(self.weights[rank].detach()[place]), self.config
        stored = stored if held is None else stored.index_select(0, held)
        if config.data_type.is_quantized:
            return Block(ids, stored, ENCODINGS[config.data_type], config.embedding_dim)
        if stored.dtype in FLOAT_ENCODINGS:
            return Block(ids, stored, FLOAT_ENCODINGS[stored.dtype])
        return Block(ids, stored.float())


def find_collection(module: Any, what: str) -> Any:
    """Return the collection that a module is, or that it alone wraps."""
    found = find_collections(uncompiled(module)) if isinstance(module, nn.Module) else {}
    if len(found) != 1:
        has = f", which has the collections {list(found)}" * bool(found)
        raise TypeError(f"{what} takes one collection, got a {type(module).__name__}{has}")
    if not hasattr(collection := next(iter(found.values())), "_read_table"):
        raise TypeError(
            f"{what} cannot read TorchRec's own {type(collection).__name__}; wrap the model in "
            f"DistributedModelParallel, and give the collection that then stands in its place"
        )
    return collection


def read_queries(queries: Any, table: Table) -> Tensor:
    """Return `[batch, dim]` queries in FP32 on the table's device, or raise."""
    dim = table.config.embedding_dim
    if (
        not isinstance(queries, Tensor)
        or not queries.is_floating_point()
        or queries.shape[1:] != (dim,)
    ):
        raise InputError(
            f"table {table.config.name!r} has dim {dim}, so queries must be a float tensor of "
            f"shape [batch, {dim}], got {describe(queries)}"
        )
    return queries.to(table.device, torch.float32)


def read_exclusions(exclude: Any, queries: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return each query's number of excluded ids, and all of those."""
    if exclude is None:
        lengths = torch.zeros(queries, dtype=torch.int64, device=device)
        return lengths, lengths[:0]
    if not is_jagged(exclude) or hasattr(exclude, "keys"):
        raise InputError(
            f"exclude must be a JaggedTensor with a list of ids for each query, such as "
            f"features['history'], got a {type(exclude).__name__}"
        )
    lengths = read_integers("exclude's lengths", exclude.lengths(), device)
    ids = read_integers("exclude's values", exclude.values(), device)
    if len(lengths) != queries:
        raise InputError(f"exclude has {len(lengths)} lists, but there are {queries} queries")
    if ((lengths < 0) | (lengths > len(ids))).any() or lengths.sum() != len(ids):
        raise InputError(
            f"exclude has {len(ids)} values, so its lengths must be at least 0 and add up to that, "
            f"but their sum is {int(lengths.sum())}"
        )
    if (offsets := exclude.offsets_or_none()) is not None and len(offsets) and offsets[0]:
        raise InputError(f"exclude's offsets begin at {int(offsets[0])}, not at 0")
    return lengths, ids


def require_size(name: str, value: Any) -> None:
    """Raise unless a value is a number of ids that a query may have."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not 0 < int(value) <= MAX_SIZE:
        raise InputError(f"{name} must be an integer from 1 to {MAX_SIZE:,}, got {value!r}")


def join_ids(parts: Sequence[Tensor], device: torch.device) -> Tensor:
    """Return any number of tensors of ids as one."""
    nothing = torch.zeros(0, dtype=torch.int64, device=device)
    return torch.cat([nothing, *(part.to(device) for part in parts)])


def find_ids(ascending: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Return each id's place among at least one ascending ids, and whether it is there."""
    places = torch.searchsorted(ascending, ids).clamp_(max=len(ascending) - 1)
    return places, ascending.index_select(0, places) == ids


def _shares(pieces: Mapping[int, Piece]) -> dict[int, list[range]]:
    """Return each rank's rows. Ranks that hold the same ones, or columns of them, split them."""
    shares: dict[int, list[range]] = {rank: [] for rank in sorted(pieces)}
    edges = sorted(set(chain.from_iterable((p.rows.start, p.rows.stop) for p in pieces.values())))
    for start, stop in pairwise(edges):
        holders = [rank for rank in shares if start in pieces[rank].rows]
        cuts = [start + (stop - start) * n // len(holders) for n in range(len(holders) + 1)]
        for rank, cut in zip(holders, pairwise(cuts), strict=True):
            shares[rank].append(range(*cut))
    return shares
