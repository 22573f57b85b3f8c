"""The best rows so far for each of some queries, as blocks of a table go by.

A matrix product rounds differently with the shapes that a plan gives it. So it only finds the rows
that could be among the best, given a bound on its error. Those few are scored again in FP64.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sharding.kernels import select_backend
from sharding.kernels.backend import Queries
from sharding.retrieval.table import Block, find_ids

# No score or norm of smaller values overflows FP32.
MAX_VALUE = 1e15
# What `F.normalize` divides by, at least.
MIN_NORM = 1e-12
# The rows whose greatest score is looked at first.
GROUP_ROWS = 32
_RESCORED_VALUES = 2**19
# If more of a block's pairs pass the floors, a matrix product first finds the block's own best.
_PAIRS_PER_FOUND = 16


class Exclusions(NamedTuple):
    """Pairs of a query and an id that it must not be given."""

    queries: Tensor
    ids: Tensor


class BestRows:
    """Keeps `k` ids and scores for each query: best first, and among equals the lower id first."""

    def __init__(self, queries: Tensor, k: int, excluded: Exclusions, *, normalize: bool) -> None:
        count, dim = queries.shape
        self._exact = F.normalize(queries.double(), eps=MIN_NORM) if normalize else queries.double()
        values, self._k, self._normalize = self._exact.float().T.contiguous(), k, normalize
        errors = values.abs().sum(0) * _relative_error(dim, queries.device)
        self._queries = Queries(values, errors, MIN_NORM * normalize, MAX_VALUE / 2)
        self._backend = select_backend(queries.device)
        self._excluded_ids, numbers = excluded.ids.unique(return_inverse=True)
        self._excluded = (numbers * count + excluded.queries).sort().values
        self._needed = k + excluded.queries.bincount(minlength=count)
        self._most_needed = int(self._needed.max())
        self.scores = queries.new_full((count, 0), -math.inf)
        self.ids = excluded.ids.new_empty(count, 0)
        self._floors = queries.new_full((count,), -math.inf)
        self._last_ids = excluded.ids.new_zeros(count)
        self._found: list[tuple[Tensor, Tensor, Tensor]] = []
        self._found_count = 0

    def add_by_kernel(self, block: Block) -> bool:
        """Look through some rows, if the back end's kernel can. It returns whether it did."""
        most = len(block.ids) * len(self._floors) // _PAIRS_PER_FOUND
        found = self._backend.rows_above(
            block.stored, block.encoding, self._queries, self._floors_for(block), most
        )
        if found is not None:
            stored = block.stored, block.encoding, self._exact.shape[1]
            self._rescore(block.ids, *found, partial(self._backend.decode_rows, *stored))
        return found is not None

    def add_by_product(self, block: Block, largest: float, scratch: Tensor) -> None:
        """Look through some rows, none of whose values is beyond `largest`.

        Args:
            scratch: Has room for their scores, with the rows rounded up to whole groups.
        """
        values, count = block.values(), len(self._floors)
        if self._normalize:
            values, largest = F.normalize(values, eps=MIN_NORM), min(largest / MIN_NORM, 1)
        scores = scratch[: -(-len(values) // GROUP_ROWS) * GROUP_ROWS * count].view(-1, count)
        torch.mm(values, self._queries.values, out=scores[: len(values)])
        scores[len(values) :] = -math.inf
        errors, groups = self._queries.errors * largest, scores.view(-1, GROUP_ROWS, count)
        floors = self._floors_for(block) - errors
        group, query = ((peaks := groups.amax(1)) > floors).nonzero(as_tuple=True)
        if 2 * len(group) > peaks.numel() and len(values) > 2 * self._most_needed:
            # Little has been seen yet, so the block's own best rows say more.
            best = scores.T.topk(self._most_needed).values.gather(1, self._needed[:, None] - 1)
            floors = floors.maximum(_just_below(best[:, 0] - 2 * errors))
        pair, place = (groups[group, :, query] > floors[query, None]).nonzero(as_tuple=True)
        rows, read = group[pair] * GROUP_ROWS + place, partial(block.values().index_select, 0)
        self._rescore(block.ids, query[pair], rows, read)

    def finish(self) -> tuple[Tensor, Tensor]:
        """Return the scores and the ids, `[queries, k]`. An empty place has the score -inf."""
        self._merge()
        return keep_best(self.scores, self.ids, self._k)

    def _floors_for(self, block: Block) -> Tensor:
        """Return the score that a row of a block must be above, for each query."""
        # Only a lower id wins a tie. That spares a query of zeros from rescoring every row.
        return self._floors.where(block.ids.min() > self._last_ids, _just_below(self._floors))

    def _rescore(
        self, ids: Tensor, all_queries: Tensor, all_rows: Tensor, read: Callable[[Tensor], Tensor]
    ) -> None:
        size = max(_RESCORED_VALUES // self._exact.shape[1], 1)
        for start in range(0, len(all_rows), size):
            queries, rows = all_queries[start : start + size], all_rows[start : start + size]
            values = read(rows).double()
            scores = self._exact.index_select(0, queries).mul_(values).sum(1)
            if self._normalize:
                scores /= values.square().sum(1).sqrt().clamp(min=MIN_NORM)
            self._found.append((queries, ids.index_select(0, rows), scores.float()))
            self._found_count += len(rows)
            if self._found_count >= self._k * len(self._floors):
                self._merge()

    def _merge(self) -> None:
        if not self._found_count:
            return
        queries, ids, scores = map(torch.cat, zip(*self._found, strict=True))
        self._found, self._found_count, count = [], 0, len(self._floors)
        if len(self._excluded):
            numbers, is_known = find_ids(self._excluded_ids, ids)
            is_excluded = is_known & find_ids(self._excluded, numbers * count + queries)[1]
            scores = scores.masked_fill(is_excluded, -math.inf)
        queries, order = queries.sort()
        counts = queries.bincount(minlength=count)
        places = (
            torch.arange(len(order), device=order.device) - (counts.cumsum(0) - counts)[queries]
        )
        ids, scores, width = ids[order], scores[order], max(self._k, GROUP_ROWS) * 2
        # In turns, so that one query with many rows does not widen all the others.
        for start in range(0, most := int(counts.max()), width):
            own = ((places >= start) & (places < start + width)).nonzero()[:, 0]
            kept, index = self.ids.shape[1], (queries[own], places[own] - start)
            new = 0, min(width, most - start)
            wider = F.pad(self.scores, new, value=-math.inf), F.pad(self.ids, new)
            wider[0][:, kept:][index], wider[1][:, kept:][index] = scores[own], ids[own]
            self.scores, self.ids = keep_best(*wider, self._k)
        self._floors, self._last_ids = self.scores[:, -1].clone(), self.ids[:, -1].clone()


def keep_best(scores: Tensor, ids: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return each query's best `k` in order, filled up with the score -inf and the id -1."""
    if (missing := k - ids.shape[1]) > 0:
        scores, ids = F.pad(scores, (0, missing), value=-math.inf), F.pad(ids, (0, missing))
    best, order = scores.topk(min(k + 1, ids.shape[1]))
    if len(tied := ((best[:, 1:] == best[:, :-1]) & (best[:, 1:] > -math.inf)).any(1).nonzero()):
        by_id = ids[tied[:, 0]].argsort(1)
        ranks = scores[tied[:, 0]].gather(1, by_id).argsort(dim=1, descending=True, stable=True)
        order[tied[:, 0]] = by_id.gather(1, ranks[:, : order.shape[1]])
    # Adding zero turns -0.0 into it.
    best = best[:, :k] + 0.0
    return best, ids.gather(1, order[:, :k]).masked_fill_(best == -math.inf, -1)


def _just_below(values: Tensor) -> Tensor:
    return values.nextafter(values.new_full((), -math.inf))


def _relative_error(dim: int, device: torch.device) -> float:
    """Bound a score's error, over the sum of its terms' sizes, with the norms' rounding."""
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    # A user may have let FP32 products round their inputs to TF32 or BF16.
    is_narrow = backend.matmul.fp32_precision not in ("none", "ieee")
    return (dim + 8) * 2.0**-23 + is_narrow * 2.0**-6
