"""What becomes of a backward pass's gradients once they have reached the rows' owners."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sharding.kernels.jobs import Flags, Jobs
from sharding.modules.tags import TableTag
from sharding.optim.tables import on_slots
from sharding.stages.post import Box

if TYPE_CHECKING:
    from sharding.stages.site import Site


class Contribution(NamedTuple):
    """One call's gradient of one rank's pieces, as jobs sorted by table.

    Attributes:
        edges: Where each table's jobs begin, and then where the last one's end.
        boxes: Those that the jobs read. Once they die, their memory is used again.
    """

    site: "Site"
    jobs: Jobs
    edges: list[int]
    trained: Flags
    defers: bool
    boxes: Sequence[Box]


def deliver(contributions: Sequence[Contribution]) -> None:
    """Update the fused tables once, and add to the other tables' `.grad`. Collective."""
    for optimizer in dict.fromkeys(each.site.optimizer for each in contributions):
        own = [each for each in contributions if each.site.optimizer is optimizer]
        defers = optimizer.is_deferring or all(each.defers for each in own)
        for site in dict.fromkeys(each.site for each in own):
            _deliver_to(site, _merged([each for each in own if each.site is site]), defers)
        optimizer.end_backward(defers=defers)


def _merged(calls: Sequence[Contribution]) -> Contribution:
    if len(calls) == 1:
        return calls[0]
    parts, edges = [calls[0].jobs.records[:0]], [0]
    for table in range(len(calls[0].trained)):
        own = [
            c.jobs.records[c.edges[table] : c.edges[table + 1]] for c in calls if c.trained[table]
        ]
        parts += own
        edges.append(edges[-1] + sum(map(len, own)))
    return calls[0]._replace(
        jobs=Jobs(
            np.concatenate(parts), [buffer for call in calls for buffer in call.jobs.buffers]
        ),
        edges=edges,
        trained=np.any([call.trained for call in calls], axis=0),
    )


def _deliver_to(site: "Site", gradient: Contribution, defers: bool) -> None:
    # The loss is the mean of the ranks' losses, as under DDP.
    scale, buffers, jobs = 1 / site.peers.world_size, site.peers.buffers, gradient.jobs
    edges, optimizer, at_once = gradient.edges, site.optimizer, {}
    for table in gradient.trained.nonzero()[0].tolist():
        weight, tag = site.weights[table], site.tags[table]
        if table in site.cached:
            site.cached[table]._cache.awaits_update = True
        if not defers and optimizer.can_update_at_once(weight, tag):
            at_once[table] = weight, tag
        elif edges[table] < edges[table + 1]:
            own = Jobs(jobs.records[edges[table] : edges[table + 1]], jobs.buffers)
            _add_gradient(weight, tag, *site.kernels.sum_by_row(own, scale, buffers))
        else:
            # An empty gradient keeps optimizers, and their step counts, alike on every rank.
            sums = weight.new_empty((0, weight.shape[1]), dtype=torch.float32)
            _add_gradient(weight, tag, weight.new_empty(0, dtype=torch.int64), sums)
    advanced = optimizer.advance(at_once.values())
    held = {table: update for table, update in zip(at_once, advanced, strict=True) if update}
    if whole := {table: update for table, update in held.items() if table not in site.cached}:
        bounds = np.array([(edges[table], edges[table + 1]) for table in whole])
        site.kernels.sum_and_update(list(whole.values()), jobs, bounds, scale, buffers)
    for table in (table for table in site.cached if table in held):
        own = Jobs(jobs.records[edges[table] : edges[table + 1]], jobs.buffers)
        cache, (rows, sums) = (
            site.cached[table]._cache,
            site.kernels.sum_by_row(own, scale, buffers),
        )
        site.kernels.update(*on_slots(cache, held[table], rows), sums, None)
        cache.end_update()
    torch.autograd.graph.increment_version([site.weights[table] for table in held])


def _add_gradient(weight: Tensor, tag: TableTag, rows: Tensor, sums: Tensor) -> None:
    if tag.placement and tag.config.padding_idx is not None:
        moves = rows != tag.config.padding_idx - tag.placement.piece.rows.start
        rows, sums = rows[moves], sums[moves]
    gradient = torch.sparse_coo_tensor(
        rows[None], sums, weight.shape, is_coalesced=True, check_invariants=False
    )
    if weight.grad is not None:
        gradient = weight.grad + gradient
    weight.grad = gradient.coalesce() if gradient.is_sparse else gradient
