"""The log-sum-exp of each query's logits over a whole table, and its adjoint.

Each rank scores its share of the rows for all ranks' queries, a block at a time. Forward also sums
the rows by their probabilities, which is a query's gradient. So no autograd node is collective:
the rows' gradients are made when the backward pass ends, by all ranks together.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sharding.base.torch_compat import without_autocast
from sharding.modules.sharded import ShardedCollection
from sharding.retrieval.best_rows import MIN_NORM, Exclusions
from sharding.retrieval.ranks import Ranks
from sharding.retrieval.table import Block, Table, find_ids, join_ids
from sharding.stages.inputs import TableIds
from sharding.stages.table_rows import reduce_rows

# The logit of what does not count. With -inf, a query that has no other id would get NaN.
MASKED = -1e30
BLOCK_LOGITS = {"cpu": 2**20, "cuda": 2**25}
MIN_BLOCK_ROWS, MAX_BLOCK_ROWS = 64, 2**15


def exact_log_sum_exp(
    table: Table, ranks: Ranks, queries: Tensor, masked: Exclusions, *, normalize: bool
) -> Tensor:
    """Return, for each query, the log-sum-exp of the logits of all ids but those masked.

    Args:
        masked: For all ranks' queries.
    """
    softmax = _Softmax(table, ranks, queries.detach(), masked, normalize)
    if not table.trains:
        result = softmax.forward(table.blocks(softmax.block_rows))
    else:
        ids = join_ids([own for _, own in table.own_ids()], table.device)

        def reduce(rows: Tensor) -> tuple[Tensor, Callable[[Tensor | None], Tensor]]:
            own = Block(ids, rows.float())
            return softmax.forward(softmax.cut(own)), lambda given: softmax.adjoint(own, given)

        if isinstance(table.collection, ShardedCollection):
            result = reduce_rows(
                table.collection._state, TableIds(table.number, ids, False), reduce
            )
        else:
            result = _Reduced.apply(table.read(ids, admits=False), reduce)
    if softmax.mean_rows is None:
        return result
    return result + _QueryGradient.apply(queries, softmax.mean_rows)


def refuse_second_derivative() -> None:
    """Raise in a backward pass that builds a graph."""
    if torch.is_grad_enabled():
        raise RuntimeError("softmax_loss has no second derivative; leave out create_graph=True")


class _Softmax:
    """All ranks' queries.

    Attributes:
        mean_rows: After `forward` with gradients on, the gradient of each of this rank's results.
    """

    def __init__(
        self, table: Table, ranks: Ranks, queries: Tensor, masked: Exclusions, normalize: bool
    ) -> None:
        self._ranks, self._normalize, self._needs_means = ranks, normalize, torch.is_grad_enabled()
        with without_autocast():
            self._queries, self._masked = ranks.join(queries), masked
        rows = BLOCK_LOGITS[table.device.type] // max(len(self._queries), 1)
        self.block_rows = min(max(rows, MIN_BLOCK_ROWS), MAX_BLOCK_ROWS)
        self.mean_rows: Tensor | None = None

    def cut(self, rows: Block) -> Iterator[Block]:
        """Yield some rows in blocks."""
        parts = rows.ids.split(self.block_rows), rows.values().split(self.block_rows)
        return map(Block, *parts) if len(rows.ids) else iter(())

    @torch.no_grad()
    def forward(self, blocks: Iterable[Block]) -> Tensor:
        """Return the results of this rank's queries. Collective."""
        queries = self._queries
        peaks, sums = (
            queries.new_full((len(queries), 1), MASKED),
            queries.new_zeros(len(queries), 1),
        )
        means = queries.new_zeros(len(queries), queries.shape[1] * self._needs_means)
        with without_autocast(), self._ranks.fatal():
            for block in blocks:
                logits, rows = self._logits(block, queries)
                earlier, peaks = peaks, peaks.maximum(logits.amax(1, keepdim=True))
                decay, weights = (earlier - peaks).exp(), logits.sub_(peaks).exp_()
                sums = sums * decay + weights.sum(1, keepdim=True)
                if self._needs_means:
                    means = means.mul_(decay).addmm_(weights, rows)
            parts = self._ranks.to_owners(torch.cat([peaks, sums, means], 1))
            peak = parts[..., 0].amax(0)
            totals = (parts[..., 1:] * (parts[..., :1] - peak[:, None]).exp()).sum(0)
            # It is at least 1, unless the table holds nothing.
            total = totals[:, 0].clamp(min=1)
            self.mean_rows = totals[:, 1:] / total[:, None] if self._needs_means else None
            self._results = peak + total.log()
            return self._results.clone()

    @torch.no_grad()
    def adjoint(self, own: Block, gradient: Tensor | None) -> Tensor:
        """Return the gradient of this rank's rows, given that of its results. Collective."""
        gradient = torch.zeros_like(self._results) if gradient is None else gradient
        with without_autocast(), self._ranks.fatal():
            joined = self._ranks.join(torch.stack([self._results, gradient], 1))
            # A loss that was left out counts for nothing, even if it is NaN.
            gradients, is_used = joined[:, 1:], joined[:, 1:] != 0
            queries, results = self._queries.where(is_used, 0), joined[:, :1].where(is_used, 0)
            weighted, found = queries * gradients, torch.empty_like(own.values())
            for block, out in zip(self.cut(own), found.split(self.block_rows), strict=False):
                logits, rows = self._logits(block, queries)
                torch.mm(logits.sub_(results).exp_().T, weighted, out=out)
                if self._normalize:
                    norms = block.values().norm(dim=1, keepdim=True)
                    out -= rows * (out * rows).sum(1, keepdim=True) * (norms >= MIN_NORM)
                    out /= norms.clamp(min=MIN_NORM)
        return found

    def _logits(self, block: Block, queries: Tensor) -> tuple[Tensor, Tensor]:
        """Return a block's logits, with some masked, and the rows that gave them."""
        ids, rows = (each.to(queries.device) for each in (block.ids, block.values()))
        rows = F.normalize(rows, eps=MIN_NORM) if self._normalize else rows
        return mask_logits(queries @ rows.T, ids, self._masked), rows


def mask_logits(logits: Tensor, ids: Tensor, masked: Exclusions) -> Tensor:
    """Mask some pairs of `[queries, ids]` logits in place, and return them. No id may repeat."""
    if not len(ids):
        return logits
    ascending, order = ids.sort()
    places, is_there = find_ids(ascending, masked.ids)
    pairs = is_there.nonzero()[:, 0]
    logits[masked.queries[pairs], order[places[pairs]]] = MASKED
    return logits


class _QueryGradient(torch.autograd.Function):
    """A zero for each query, with a given gradient."""

    @staticmethod
    def forward(ctx: Any, queries: Tensor, gradients: Tensor) -> Tensor:
        ctx.save_for_backward(gradients)
        return queries.new_zeros(len(queries))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        refuse_second_derivative()
        return gradient[:, None] * ctx.saved_tensors[0], None


class _Reduced(torch.autograd.Function):
    """What `reduce_rows` does, for an unsharded table."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, reduce: Any) -> Tensor:
        result, ctx.adjoint = reduce(rows.detach())
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        refuse_second_derivative()
        return ctx.adjoint(gradient), None
