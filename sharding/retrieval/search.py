"""`top_k`: each rank scores its share of the rows for all ranks' queries."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from sharding.base.eager import run_eagerly
from sharding.base.errors import InputError
from sharding.base.jagged import JaggedTensor
from sharding.base.torch_compat import without_autocast
from sharding.retrieval.best_rows import GROUP_ROWS, MAX_VALUE, BestRows, Exclusions, keep_best
from sharding.retrieval.ranks import Ranks
from sharding.retrieval.table import (
    Block,
    Table,
    find_collection,
    read_exclusions,
    read_queries,
    require_size,
)

# The queries of one matrix product, and its most rows and scores on a CPU and on a GPU.
BLOCK_QUERIES = 256
BLOCK_ROWS, BLOCK_SCORES = {"cpu": 2**13, "cuda": 2**17}, {"cpu": 2**21, "cuda": 2**25}


def top_k(
    collection: nn.Module,
    table: str,
    queries: Tensor,
    k: int,
    *,
    exclude: JaggedTensor | None = None,
    normalize: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return the scores and the ids of each query's best rows, FP32 and int64 `[batch, k]`.

    They are exact, best first, and among equals the lower id comes first. The `padding_idx` is left
    out. If too few rows remain, the rest has the score -inf and the id -1. Collective.

    Args:
        queries: This rank's, `[batch, dim]`, of any batch size. They get no gradient.
        exclude: For each query, the ids to leave out. Those that the table lacks are ignored.
        normalize: Score by cosine, and not by dot product.
    """
    return run_eagerly(_top_k, collection, table, queries, k, exclude, bool(normalize))


def _top_k(
    module: nn.Module, name: str, given: Tensor, k: int, exclude: Any, normalize: bool
) -> tuple[Tensor, Tensor]:
    collection = find_collection(module, "top_k")
    ranks = Ranks(collection, "top_k")

    def prepare() -> tuple[tuple[Table, Tensor, Tensor, Tensor], int, str, int]:
        require_size("k", k)
        queries = read_queries(given, table := Table(collection, name))
        if len(bad := (~(queries.abs() <= MAX_VALUE).all(1)).nonzero()):
            raise _range_error(f"query {int(bad[0])}", queries[bad[0]])
        lengths, ids = read_exclusions(exclude, len(queries), table.device)
        call = f"top_k of table {name!r} with k={k} and normalize={normalize}"
        return (table, queries, lengths, ids), len(queries), call, len(ids)

    with torch.no_grad(), without_autocast(), collection._gate:
        (table, queries, lengths, ids), counts = ranks.agree(prepare)
        kept = min(int(k), table.config.num_embeddings)
        if not sum(ranks.sizes):
            return queries.new_empty(0, k), ids.new_empty(0, k)
        with ranks.fatal():
            lengths, ids = ranks.join_lists(lengths, ids, counts)
            search = _Search(table, ranks.join(queries), kept, lengths, ids, normalize)
            size = BLOCK_SCORES[table.device.type] // min(sum(ranks.sizes), BLOCK_QUERIES)
            for block in table.blocks(min(size, BLOCK_ROWS[table.device.type])):
                search.add(block)
        best, _ = ranks.sync(lambda: (search.finish(), None))
        scores, ids = (ranks.to_owners(each).transpose(0, 1).flatten(1) for each in best)
        return keep_best(scores, ids, int(k))


class _Search:
    """All ranks' queries against this process's rows, on the devices that those are on."""

    def __init__(
        self, table: Table, queries: Tensor, k: int, lengths: Tensor, ids: Tensor, normalize: bool
    ) -> None:
        self._table, self._k, self._normalize = table, k, normalize
        lengths_by_part = lengths.split(BLOCK_QUERIES)
        parts = queries.split(BLOCK_QUERIES), lengths_by_part
        self._parts = list(
            zip(*parts, ids.split([int(n.sum()) for n in lengths_by_part]), strict=True)
        )
        self._best: dict[torch.device, list[BestRows]] = {}
        self._scratch: dict[torch.device, Tensor] = {}
        self._error: InputError | None = None
        self._best_on(table.device)

    def add(self, block: Block) -> None:
        """Look through a block. After a bad row, the ranks must still go on to the end together."""
        device, room = block.ids.device, (len(block.ids) + GROUP_ROWS) * len(self._parts[0][0])
        if self._error or not (
            left := [b for b in self._best_on(device) if not b.add_by_kernel(block)]
        ):
            return
        block = Block(block.ids, block.values())
        least, greatest = map(float, block.stored.aminmax())
        if not -MAX_VALUE <= least <= greatest <= MAX_VALUE:
            self._error = self._row_error(block)
            return
        if len(self._scratch.get(device, ())) < room:
            self._scratch[device] = block.stored.new_empty(room)
        for best in left:
            best.add_by_product(block, max(-least, greatest), self._scratch[device])

    def finish(self) -> tuple[Tensor, Tensor]:
        """Return each query's best scores and ids."""
        if self._error:
            raise self._error
        found = []
        for parts in self._best.values():
            own = zip(*(best.finish() for best in parts), strict=True)
            found.append([torch.cat(each).to(self._table.device) for each in own])
        scores, ids = (torch.cat(each, 1) for each in zip(*found, strict=True))
        return keep_best(scores, ids, self._k) if len(found) > 1 else (scores, ids)

    def _best_on(self, device: torch.device) -> list[BestRows]:
        if device not in self._best:
            self._best[device] = [self._new(*(t.to(device) for t in part)) for part in self._parts]
        return self._best[device]

    def _new(self, queries: Tensor, lengths: Tensor, ids: Tensor) -> BestRows:
        owners = torch.repeat_interleave(lengths, output_size=len(ids))
        if (padding := self._table.config.padding_idx) is not None:
            owners = torch.cat([owners, torch.arange(len(queries), device=ids.device)])
            ids = torch.cat([ids, ids.new_full((len(queries),), padding)])
        return BestRows(queries, self._k, Exclusions(owners, ids), normalize=self._normalize)

    def _row_error(self, block: Block) -> InputError:
        row = int((~(block.values().abs() <= MAX_VALUE).all(1)).nonzero()[0])
        what = f"the row of id {int(block.ids[row])} of table {self._table.config.name!r}"
        return _range_error(what, block.values()[row])


def _range_error(what: str, values: Tensor) -> InputError:
    value = float(values[~(values.abs() <= MAX_VALUE)][0])
    advice = "scale it down" if math.isfinite(value) else "look for where the model has diverged"
    return InputError(
        f"{what} has the value {value:g}, and only those within ±{MAX_VALUE:g} can be ranked; "
        f"{advice}"
    )
