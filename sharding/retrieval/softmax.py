"""`softmax_loss`: a target's logit against the log-sum-exp of the other ids', exact or sampled."""

import math
from numbers import Real
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sharding.base.eager import run_eagerly
from sharding.base.errors import InputError
from sharding.base.jagged import JaggedTensor
from sharding.base.torch_compat import without_autocast
from sharding.optim.output_clipping import max_gradient
from sharding.retrieval.best_rows import MIN_NORM, Exclusions
from sharding.retrieval.exact_softmax import (
    exact_log_sum_exp,
    mask_logits,
    refuse_second_derivative,
)
from sharding.retrieval.negatives import Distribution, Draw, draw_held_ids, start_drawing
from sharding.retrieval.ranks import Ranks
from sharding.retrieval.table import (
    Table,
    find_collection,
    read_exclusions,
    read_queries,
    require_size,
)
from sharding.stages.input_tensors import describe, read_integers


def softmax_loss(
    collection: nn.Module,
    table: str,
    queries: Tensor,
    targets: Tensor,
    *,
    negatives: int | None = None,
    temperature: float | Tensor = 1.0,
    normalize: bool = False,
    exclude: JaggedTensor | None = None,
    distribution: Distribution | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Return the mean cross-entropy of this rank's queries, with a table as the output layer.

    It is zero if there are none. The table's gradient joins that of the same step's lookups, in one
    update. Collective.

    Args:
        queries: `[batch, dim]`, of any batch size; `targets`, each one's id.
        negatives: How many ids to draw, with replacement and for all ranks, in place of all rows.
            One that equals a query's target is masked. Each is weighed by one over the times that
            it is expected to be drawn, so the loss estimates the exact one.
        temperature: Divides the logits. It may be a tensor of one value that is trained.
        normalize: Score by cosine, and not by dot product.
        exclude: For each query, ids that do not count against its target, as in `top_k`.
        distribution: What negatives are drawn in proportion to: a weight for each row, or a pair
            of ids and their weights. By default every id that the table holds is as likely. A drawn
            id that a dynamic table does not hold is left out.
        generator: What they are drawn with; by default torch's. Rank 0's counts.
    """
    options = negatives, temperature, bool(normalize), exclude, distribution, generator
    return run_eagerly(_softmax_loss, collection, table, queries, targets, *options)


def _softmax_loss(
    module: nn.Module,
    name: str,
    given: Tensor,
    given_targets: Tensor,
    negatives: int | None,
    temperature: Any,
    normalize: bool,
    exclude: Any,
    distribution: Distribution | None,
    generator: torch.Generator | None,
) -> Tensor:
    collection = find_collection(module, "softmax_loss")
    ranks = Ranks(collection, "softmax_loss")

    def prepare() -> tuple[tuple[Table, Tensor, Tensor, Tensor, Tensor], int, str, Any]:
        queries = read_queries(given, table := Table(collection, name))
        targets, draw = _read_targets(given_targets, len(queries), table), None
        lengths, excluded = read_exclusions(exclude, len(queries), table.device)
        _check_options(table, temperature)
        if negatives is not None:
            require_size("negatives", negatives)
            draw = start_drawing(table, int(negatives), distribution, generator)
        elif distribution is not None:
            raise InputError(
                "the exact softmax draws nothing; give negatives=, or no distribution="
            )
        call = f"softmax_loss of table {name!r} with negatives={negatives}, normalize={normalize}"
        call += " and gradients on" if torch.is_grad_enabled() else " and gradients off"
        call += ", the table frozen" * (torch.is_grad_enabled() and not table.trains)
        shared = None if ranks.rank else draw, len(excluded)
        return (table, queries, targets, lengths, excluded), len(queries), call, shared

    with collection._gate:
        (table, queries, targets, lengths, excluded), shared = ranks.agree(prepare)
        (draw, *_), counts = zip(*shared, strict=True)
        with without_autocast():
            queries = (F.normalize(queries, eps=MIN_NORM) if normalize else queries) / temperature
            queries = queries.float()
        if draw is None:
            rows = table.read(targets, admits=True)
            with without_autocast():
                masked = _masked(ranks.join(targets), *ranks.join_lists(lengths, excluded, counts))
            others = exact_log_sum_exp(table, ranks, queries, masked, normalize=normalize)
        elif table.config.dynamic:
            # The targets may be new, and can then be drawn too. Being drawn is no use of an id.
            rows = table.read(targets, admits=True)
            draw = draw_held_ids(table, ranks, draw).distinct()
            drawn = table.read(draw.ids.to(table.device), admits=False)
        else:
            draw = draw.distinct()
            ids = torch.cat([targets, draw.ids.to(table.device)])
            rows, drawn = table.read(ids, admits=True).split([len(targets), len(draw.ids)])
    with without_autocast():
        if draw is not None:
            drawn = F.normalize(drawn, eps=MIN_NORM) if normalize else drawn
            others = _SampledLogSumExp.apply(
                queries, drawn, draw, _masked(targets, lengths, excluded)
            )
        rows = F.normalize(rows, eps=MIN_NORM) if normalize else rows
        return F.softplus(others - (queries * rows).sum(1)).sum() / max(len(queries), 1)


class _SampledLogSumExp(torch.autograd.Function):
    """Over the negatives. It makes one `[queries, negatives]` matrix, where autograd makes nine."""

    @staticmethod
    def forward(ctx: Any, queries: Tensor, rows: Tensor, draw: Draw, masked: Exclusions) -> Tensor:
        logits = torch.addmm(-draw.log_counts.to(rows), queries, rows.T)
        mask_logits(logits, draw.ids.to(rows.device), masked)
        peaks = logits.amax(1, keepdim=True) if len(rows) else logits.new_zeros(len(logits), 1)
        sums = logits.sub_(peaks).exp_().sum(1, keepdim=True)
        ctx.save_for_backward(queries, rows, logits, sums.clamp(min=1))
        return (peaks + sums.log())[:, 0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        queries, rows, weights, sums = ctx.saved_tensors
        with without_autocast():
            scale = gradient[:, None] / sums
            of_rows = weights.T @ (queries * scale) if ctx.needs_input_grad[1] else None
            return (weights @ rows).mul_(scale), of_rows, None, None


def _masked(targets: Tensor, lengths: Tensor, excluded: Tensor) -> Exclusions:
    """Return the pairs that are no negatives: each query with its target and its excluded ids."""
    queries = torch.arange(len(targets), device=targets.device)
    owners = torch.repeat_interleave(lengths, output_size=len(excluded))
    return Exclusions(torch.cat([queries, owners]), torch.cat([targets, excluded]))


def _read_targets(given: Any, queries: int, table: Table) -> Tensor:
    targets, config = read_integers("targets", given, table.device), table.config
    if len(targets) != queries:
        raise InputError(f"there are {queries} queries, but {len(targets)} targets")
    if not config.dynamic and len(
        bad := ((targets < 0) | (targets >= config.num_embeddings)).nonzero()
    ):
        raise InputError(
            f"query {int(bad[0])} has the target {int(targets[bad[0]])}, outside "
            f"[0, {config.num_embeddings}) of table {config.name!r}; leave out the queries that "
            f"have no target"
        )
    return targets


def _check_options(table: Table, temperature: Any) -> None:
    if isinstance(temperature, Tensor):
        if temperature.shape not in ((), (1,)):
            raise InputError(f"temperature must be one number, got {describe(temperature)}")
        temperature = temperature.item()
    if not isinstance(temperature, Real) or not 0 < float(temperature) < math.inf:
        raise InputError(f"temperature must be a finite number above 0, got {temperature!r}")
    if table.trains and table.info and math.isfinite(max_gradient(table.info)):
        raise InputError(
            f"table {table.config.name!r} has gradient_clipping, which clamps the gradient of each "
            f"output, and a softmax has no output for each row; train the table without it"
        )
