"""The cached bag, split by columns over the ranks."""

import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor

from planner.spec.layouts import even_columns
from planner.spec.placement import TablePlan
from sharding.base.eager import run_eagerly
from sharding.base.errors import InputError
from sharding.base.torch_compat import without_autocast
from sharding.base.tracing import find_tracer
from sharding.comm.context import ShardingContext
from sharding.modules.freq_aware import FreqAwareEmbeddingBag
from sharding.parallel.checks import refuse_differences
from sharding.parallel.job import join_job
from sharding.parallel.weights import send_table
from sharding.tables.configs import EmbeddingBagConfig
from sharding.tables.info import Placement, place_table

_WHAT = "ParallelFreqAwareEmbeddingBag"


class ParallelFreqAwareEmbeddingBag(FreqAwareEmbeddingBag):
    """Each rank caches its own columns of every row. Building and calling it are collective.

    Rank 0's weight and seed win. The other arguments are `FreqAwareEmbeddingBag`'s.
    """

    def __init__(
        self, *args: Any, process_group: dist.ProcessGroup | None = None, **options: Any
    ) -> None:
        self._group = process_group
        super().__init__(*args, **options)

    def forward(
        self,
        input: Tensor,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
        shape_hook: Callable[[Tensor], Tensor] | None = None,
        scatter_dim: int = 0,
        gather_dim: int = -1,
    ) -> Tensor:
        """Return this rank's share of the global batch, which every rank must be given.

        `shape_hook` gets `[bags, this rank's columns]`. Its result is cut along `scatter_dim`, the
        early ranks getting any extra, and the ranks' cuts are joined along `gather_dim`. Gradients
        are those of the mean of the ranks' losses, and every rank's loss must use the result.
        """
        inputs = (input, offsets, per_sample_weights)
        if tracer := find_tracer(*inputs):
            return self._record_call(tracer, *inputs, shape_hook, scatter_dim, gather_dim)
        return run_eagerly(self._gated, self._forward, inputs, shape_hook, scatter_dim, gather_dim)

    def _forward(self, inputs: Any, hook: Any, scatter_dim: int, gather_dim: int) -> Tensor:
        context = self._context

        def pool() -> tuple[Tensor, tuple[Any, ...]]:
            ids, offsets, weights = inputs
            if weights is not None and weights.requires_grad:
                weights = _SummedGradient.apply(weights, context)
            pooled = self._pool(ids, offsets, weights)
            pooled = pooled if hook is None else hook(pooled)
            dims = [range(pooled.dim())[dim] for dim in (scatter_dim, gather_dim)]
            if dims[0] == dims[1]:
                raise InputError(f"scatter_dim and gather_dim are both dimension {dims[0]}")
            whole = [size for dim, size in enumerate(pooled.shape) if dim != dims[1]]
            ids_and_weights = zip(inputs, (torch.int64, torch.int64, torch.float32), strict=True)
            digests = [each is not None and _digest(each, dtype) for each, dtype in ids_and_weights]
            return pooled, (digests, dims, whole, pooled.requires_grad)

        pooled, call = context.run_and_sync_errors(pool, _WHAT)
        calls = context.gather((call, pooled.shape[gather_dim]), _WHAT)
        if strays := [rank for rank, (own, _) in enumerate(calls) if own != calls[0][0]]:
            raise InputError(
                f"ranks 0 and {strays[0]} called {_WHAT} with different ids, offsets, weights, "
                f"shapes or gradient modes; give every rank the whole global batch"
            )
        return _ScatterGather.apply(pooled, context, *call[1], [width for _, width in calls])

    def _pool(self, input: Tensor, offsets: Tensor | None, weights: Tensor | None) -> Tensor:
        if self._states:
            return super()._pool(input, offsets, weights)
        bags = self._as_features(input, offsets, weights).stride()
        return _NoColumns.apply(self.weight, weights, bags)

    def _place(
        self, config: EmbeddingBagConfig, device: torch.device, key: int
    ) -> tuple[Placement, int]:
        context = self._context = join_job(torch.nn.Module(), self._group, device, None)
        jobs = context.gather(({"the table": repr(config)}, key), _WHAT)
        refuse_differences([settings for settings, _ in jobs], "building")
        shape = config.num_embeddings, config.embedding_dim
        plan = TablePlan(config.name, *shape, even_columns(*shape, context.world_size))
        return place_table(plan, context, (sys.maxsize,) * context.world_size), jobs[0][1]

    def _fill(self, source: Tensor | None) -> None:
        if self._context.gather(source is not None, _WHAT)[0]:
            send_table(source, self, self._context)

    def _on_every_rank(self, action: Callable[[], None]) -> None:
        self._context.run_and_sync_errors(action, _WHAT)


class _ScatterGather(torch.autograd.Function):
    """Cuts each rank's values along one dimension, and joins the ranks' cuts along another."""

    @staticmethod
    def forward(
        ctx: Any,
        values: Tensor,
        context: ShardingContext,
        scatter: int,
        gather: int,
        widths: list[int],
    ) -> Tensor:
        cuts = values.tensor_split(context.world_size, scatter)
        ctx.back = context, gather, scatter, widths, [cut.shape for cut in cuts]
        own = cuts[context.rank].shape
        shapes = [(*own[:gather], width, *own[gather + 1 :]) for width in widths]
        with without_autocast():
            return torch.cat(context.exchange_tensors(cuts, shapes, _WHAT), gather)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        context, gather, scatter, widths, shapes = ctx.back
        cuts = context.exchange_tensors(gradient.split(widths, gather), shapes, _WHAT)
        with without_autocast():
            return torch.cat(cuts, scatter) / context.world_size, None, None, None, None


class _SummedGradient(torch.autograd.Function):
    """Per-id weights meet every rank's columns, so their gradient is the sum of all ranks'."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, context: ShardingContext) -> Tensor:
        ctx.context = context
        return weights.view_as(weights)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        ranks = ctx.context.world_size
        terms = ctx.context.exchange_tensors([gradient] * ranks, [gradient.shape] * ranks, _WHAT)
        return torch.stack(terms).sum(dim=0), None


class _NoColumns(torch.autograd.Function):
    """The result of a rank that holds nothing. Its empty gradient keeps optimizers in step."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, weights: Tensor | None, bags: int) -> Tensor:
        ctx.table, ctx.zeros = table, None if weights is None else torch.zeros_like(weights)
        return table.new_empty(bags, 0)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor | None, None]:
        if ctx.table.requires_grad:
            empty = torch.empty(ctx.table.shape, dtype=torch.float32, device=gradient.device)
            ctx.table.grad = empty.to_sparse(1)
        return None, ctx.zeros, None


def _digest(values: Tensor, dtype: torch.dtype) -> int:
    return xxhash.xxh3_64_intdigest(values.detach().to("cpu", dtype).numpy().tobytes())
