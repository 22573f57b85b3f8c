"""Drawing a sampled softmax's negatives. Rank 0's draw is every rank's."""

import math
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from sharding.base.errors import InputError
from sharding.retrieval.ranks import Ranks
from sharding.retrieval.table import Table, find_ids, join_ids
from sharding.stages.input_tensors import describe, read_integers

Distribution: TypeAlias = Tensor | tuple[Tensor, Tensor]
_CPU = torch.device("cpu")


class Draw(NamedTuple):
    """Negatives, on CPU.

    Attributes:
        log_counts: For each, the log of the number of times that it is expected among them.
        is_pending: Whether `ids` are only random numbers, to choose among a dynamic table's.
    """

    ids: Tensor
    log_counts: Tensor
    is_pending: bool = False

    def distinct(self) -> "Draw":
        """Return each id once, weighed as all its draws together."""
        ids, numbers, times = self.ids.unique(return_inverse=True, return_counts=True)
        logs = self.log_counts.new_empty(len(ids)).index_copy_(0, numbers, self.log_counts)
        return Draw(ids, logs - times.float().log())

    def __reduce__(self) -> tuple[Any, ...]:
        # Arrays are pickled several times as fast as tensors.
        return _from_arrays, (self.ids.numpy(), self.log_counts.numpy(), self.is_pending)


def start_drawing(
    table: Table, count: int, distribution: Distribution | None, generator: torch.Generator | None
) -> Draw:
    """Draw as much as can be without the other ranks, or raise for a bad distribution."""
    if not isinstance(generator, torch.Generator | None):
        raise InputError(f"generator must be a torch.Generator, got {describe(generator)}")
    device = generator.device if generator else _CPU
    numbers = torch.randint(2**62, (count,), generator=generator, device=device).cpu()
    if distribution is None:
        if table.config.dynamic:
            return Draw(numbers, torch.zeros(0, device=_CPU), is_pending=True)
        return _uniform(numbers % table.config.num_embeddings, table.config.num_embeddings)
    ids, weights = _read_distribution(distribution, table)
    bounds = weights.cumsum(0, dtype=torch.float64)
    if not (weights.min() >= 0 and 0 < bounds[-1] < math.inf):
        raise InputError(
            f"the distribution's weights must be finite, at least 0 and not all 0, but run from "
            f"{weights.min().item():g} to {weights.max().item():g}"
        )
    # Few enough bits that no point rounds up to the total.
    points = (numbers >> 12).to(bounds) * 2.0**-50 * bounds[-1]
    places = torch.searchsorted(bounds, points, right=True)
    drawn = places if ids is None else ids[places]
    chances = weights[places].double() if ids is None else _total_weights(drawn, ids, weights)
    return Draw(drawn.cpu(), (chances * count / bounds[-1]).log().float().cpu())


def draw_held_ids(table: Table, ranks: Ranks, draw: Draw) -> Draw:
    """Finish a draw from the ids that a dynamic table holds, in its rows' order. Collective.

    Of a draw from a distribution, only the ids that it holds are kept.
    """
    own = {first: ids for first, ids in table.own_ids() if len(ids)}
    if not draw.is_pending:
        held = join_ids(list(own.values()), table.device)
        found = _total_weights(draw.ids.to(table.device), held, torch.ones_like(held)).cpu()
        is_held = torch.from_numpy(np.any(ranks.gather(found.numpy() > 0), axis=0))
        return Draw(draw.ids[is_held], draw.log_counts[is_held])
    counts = ranks.gather({first: len(ids) for first, ids in own.items()})
    ranges = sorted(each for found in counts for each in found.items())
    if not (total := sum(count for _, count in ranges)):
        return _uniform(draw.ids[:0], 1)
    places, ids, start = draw.ids % total, torch.zeros_like(draw.ids), 0
    for first, count in ranges:
        if first in own:
            is_here = (places >= start) & (places < start + count)
            ids[is_here] = own[first][places[is_here] - start].cpu()
        start += count
    return _uniform(torch.from_numpy(np.sum(ranks.gather(ids.numpy()), axis=0)), total)


def _total_weights(drawn: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """Return, in FP64, the sum of the weights that each drawn id has among `ids`."""
    distinct, numbers = drawn.unique(return_inverse=True)
    places, is_drawn = find_ids(distinct, ids)
    same = is_drawn.nonzero()[:, 0]
    totals = distinct.new_zeros(len(distinct), dtype=torch.float64)
    return totals.index_put_((places[same],), weights[same].double(), accumulate=True)[numbers]


def _uniform(ids: Tensor, total: int) -> Draw:
    return Draw(
        ids, torch.full(ids.shape, len(ids) / total, dtype=torch.float32, device=_CPU).log()
    )


def _from_arrays(ids: np.ndarray, log_counts: np.ndarray, is_pending: bool) -> Draw:
    return Draw(torch.from_numpy(ids), torch.from_numpy(log_counts), is_pending)


def _read_distribution(distribution: Any, table: Table) -> tuple[Tensor | None, Tensor]:
    is_pair = isinstance(distribution, tuple | list) and len(distribution) == 2
    config, (ids, weights) = table.config, distribution if is_pair else (None, distribution)
    if not isinstance(weights, Tensor) or weights.dim() != 1 or not len(weights):
        raise InputError(f"the distribution needs a 1-D tensor of weights, got {describe(weights)}")
    if ids is None and config.dynamic:
        raise InputError(
            f"table {config.name!r} is dynamic, so its distribution must be a pair (ids, weights)"
        )
    if ids is not None:
        ids = read_integers("the distribution's ids", ids, weights.device)
        if (
            not config.dynamic
            and len(ids)
            and not 0 <= ids.min() <= ids.max() < config.num_embeddings
        ):
            raise InputError(
                f"the distribution's ids run from {int(ids.min())} to {int(ids.max())}, outside "
                f"[0, {config.num_embeddings}) of table {config.name!r}"
            )
    if len(weights) != (count := config.num_embeddings if ids is None else len(ids)):
        raise InputError(
            f"the distribution has {len(weights):,} weights, but must have one for each of "
            f"{count:,} ids of table {config.name!r}"
        )
    return ids, weights.detach()
