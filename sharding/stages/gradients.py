"""What becomes of a backward pass's gradients once they have reached the rows' owners."""

from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sharding.comm.transport import CommBuffer
from sharding.kernels.backend import Call
from sharding.modules.tags import TableTag

if TYPE_CHECKING:
    from sharding.stages.site import Site


class Contribution(NamedTuple):
    """One call's gradient of one rank's pieces, as the back end's update jobs.

    Attributes:
        buffers: Those that the jobs read. Once they die, their memory is used again.
    """

    site: "Site"
    call: Call
    jobs: Any
    defers: bool
    buffers: Sequence[CommBuffer]


def deliver(contributions: Sequence[Contribution]) -> None:
    """Update the fused tables once, and add to the other tables' `.grad`. Collective."""
    # With deferred errors, one refused batch stops the pass, as its error would have.
    faults = [each.call.fault for each in contributions if each.call.fault is not None]
    skip = torch.cat(faults).amax(0, True) if len(faults) > 1 else next(iter(faults), None)
    for optimizer in dict.fromkeys(each.site.optimizer for each in contributions):
        own = [each for each in contributions if each.site.optimizer is optimizer]
        defers = optimizer.is_deferring or all(each.defers for each in own)
        for site in dict.fromkeys(each.site for each in own):
            _deliver_to(site, [each for each in own if each.site is site], defers, skip)
        optimizer.end_backward(defers=defers)


def _deliver_to(
    site: "Site", calls: Sequence[Contribution], defers: bool, skip: Tensor | None
) -> None:
    # The loss is the mean of the ranks' losses, as under DDP.
    scale, jobs = 1 / site.peers.world_size, [each.jobs for each in calls]
    trained = reduce(or_, [each.call.trained for each in calls])
    for table, store in site.indirect.items():
        if trained[table]:
            store.expect_update()
    has_gradient = np.array([weight.grad is not None for weight in site.weights])
    is_kept = trained if defers else trained & (has_gradient | ~site.fuses_update)
    if (kept := is_kept.nonzero()[0].tolist()) and (skip is None or not skip.item()):
        site.peers.wait_for_exchanges(f"the gradient exchange of {site.name}")
        # An empty gradient keeps optimizers, and their step counts, alike on every rank.
        for table, summed in zip(kept, site.backend.sum_by_row(jobs, kept, scale), strict=True):
            _add_gradient(site.weights[table], site.tags[table], *summed)
    updates = site.fused_update((trained & ~is_kept).nonzero()[0].tolist()).advance()
    if updates.tables:
        site.backend.sum_and_update(jobs, updates, scale, skip)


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
