"""Stage three: send the results back and assemble them. Its adjoint carries the gradients."""

from collections.abc import Sequence
from operator import add

import numpy as np
import torch
from torch import Tensor

from sharding.kernels.jobs import JOB, Ints, Jobs
from sharding.stages import schedule
from sharding.stages.exchange import Pending
from sharding.stages.gradients import Contribution
from sharding.stages.input_dist import Requests
from sharding.stages.lookup import Results, locate
from sharding.stages.means import divide_means
from sharding.stages.narrowing import Sizes, pack_values, send_values
from sharding.stages.post import Box
from sharding.stages.site import Site
from sharding.torch_private import profiled


def output_dist(site: Site, results: Results) -> Pending[Sequence[Tensor]]:
    """Return the finished outputs, tied to the backward pass if any table trains. Collective."""
    if isinstance(results, Results):
        results.requests.site.refuse_if_retired()
    if not isinstance(results, Results) or results.requests.site is not site:
        raise TypeError(f"output_dist of {site.name} takes the result of its own lookup(...)")
    requests, outputs, matrices, adds, outbox = results
    peers, wiring, asked, routed = site.peers, site.wiring, requests.asked, requests.routed
    trains = torch.is_grad_enabled() and requests.mode.trains
    with profiled("shardwise.results"):
        sent, received = (
            Sizes(t.result_bytes, t.raw_result_bytes) for t in (requests.served, asked)
        )
        what = f"output_dist of {site.name}"
        wait = send_values(site, outbox, sent, received, requests.number, what)

    def finish() -> Sequence[Tensor]:
        with profiled("shardwise.results"):
            inbox = wait()
        with profiled("shardwise.assemble"):
            jobs, tiles = np.zeros(len(wiring.remote), JOB), (wiring.asked, asked.tiles)
            schedule.result_jobs(
                jobs, wiring.remote, *tiles, routed.summary, matrices, inbox.places, adds
            )
            site.kernels.read(Jobs(jobs, (*inbox.tensors, routed.words, *outputs)))
            divide_means(site, outputs[0], requests.divisors)
            if not trains:
                return outputs
            trained = requests.mode.trained
            flowing = [True] if requests.batch.pooled else trained[wiring.lookup_table]
            weights = [weight for weight in site.weights if weight.requires_grad]
            return peers.ledger.record(_Adjoint(requests), outputs, flowing, weights)

    return Pending(finish)


class _Adjoint:
    """Sends one call's output gradients to the ranks that hold its rows."""

    def __init__(self, requests: Requests) -> None:
        self.requests, self.site, self.number = requests, requests.site, requests.number

    def exchange(
        self, gradients: Sequence[Tensor | None] | None, header: bytes
    ) -> tuple[Contribution, list[bytes]]:
        """Return what reaches this rank's pieces, and the other ranks' headers. Collective."""
        requests, site, others = self.requests, self.site, self.site.peers.others
        site.refuse_if_retired()
        with profiled("shardwise.spread"):
            # Every other rank's part opens with the header.
            skipped = len(header) + -len(header) % schedule.ALIGNMENT_BYTES
            raw = [skipped * (rank != site.peers.rank) for rank in range(site.peers.world_size)]
            sent, received = (
                Sizes(list(map(add, raw, traffic.gradient_bytes)), raw)
                for traffic in (requests.asked, requests.served)
            )
            outbox, dense = pack_values(site, sent.whole), self._as_matrices(gradients)
            matrices = locate(site, dense, pooled=requests.batch.pooled)
            if others:
                self._fill(outbox, skipped, dense, matrices)
        with profiled("shardwise.gradients"):
            outbox.write_headers(others, header)
            what = f"the gradient exchange of {site.name}"
            inbox = send_values(site, outbox, sent, received, -self.number, what)()
            headers = inbox.read_headers(others, len(header))
        with profiled("shardwise.update"):
            return self._contribution(dense, matrices, outbox, inbox, skipped), headers

    def _as_matrices(self, gradients: Sequence[Tensor | None] | None) -> list[Tensor]:
        """Return FP32 gradients with contiguous rows. Equal rows (zeros, say) are stored once."""
        site, dims = self.site, self.site.wiring.lookup_dims.tolist()
        dims = [sum(dims)] if self.requests.batch.pooled else dims
        matrices = []
        for gradient, dim in zip(gradients or [None] * len(dims), dims, strict=True):
            if gradient is None:
                zeros = torch.zeros(dim, dtype=torch.float32, device=site.peers.device)
                gradient = zeros.expand(2, dim)
            elif gradient.stride(0) == 0 and len(gradient) and not self.requests.divisors:
                gradient = gradient[0].contiguous().expand(2, dim)
            elif gradient.stride(1) != 1 or gradient.stride(0) < dim or self.requests.divisors:
                gradient = site.peers.buffers.take(gradient.shape, torch.float32).copy_(gradient)
                divide_means(site, gradient, self.requests.divisors)
            matrices.append(gradient)
        return matrices

    def _fill(self, outbox: Box, skipped: int, gradients: list[Tensor], matrices: Ints) -> None:
        """Write a gradient row for each result row that this rank received."""
        site, wiring, routed = self.site, self.site.wiring, self.requests.routed
        asked, trained = (wiring.asked, self.requests.asked.tiles), self.requests.mode.trained
        jobs, places = np.zeros(len(wiring.returned), JOB), outbox.places + skipped
        schedule.returned_jobs(
            jobs, wiring.returned, *asked, routed.summary, matrices, trained, places
        )
        site.kernels.spread(Jobs(jobs, (outbox.whole.zero_(), routed.words, *gradients)))
        if wiring.has_replicas and site.peers.world_size > 2:
            jobs = np.zeros(len(wiring.asked), JOB)
            schedule.replica_jobs(jobs, *asked, places)
            site.kernels.read(Jobs(jobs, outbox.tensors[:1]))

    def _contribution(
        self, gradients: list[Tensor], matrices: Ints, outbox: Box, inbox: Box, skipped: int
    ) -> Contribution:
        """Return the jobs whose adjoints add up to this call's gradient of this rank's pieces."""
        requests, site, wiring = self.requests, self.site, self.site.wiring
        jobs, routed = np.zeros(wiring.update_edges[-1], JOB), requests.routed
        joined = self._join_own_columns(gradients, matrices)
        served = (wiring.served, requests.served.tiles)
        schedule.received_jobs(
            jobs, *served, site.weighted, requests.inbox.places, inbox.places + skipped
        )
        adds = np.zeros(len(site.lookups), bool)
        schedule.own_jobs(jobs, wiring.kept, routed.summary, matrices, site.addresses(), adds)
        if wiring.has_replicas:
            asked = (wiring.asked, requests.asked.tiles)
            schedule.own_replica_jobs(jobs, *asked, routed.summary, outbox.places + skipped)
        boxes = (outbox, inbox, requests.inbox)
        memory = [routed.words, *gradients, *joined, *(t for box in boxes for t in box.tensors)]
        mode = requests.mode
        return Contribution(
            site, Jobs(jobs, memory), wiring.update_edges, mode.trained, mode.defers, boxes
        )

    def _join_own_columns(self, gradients: list[Tensor], matrices: Ints) -> list[Tensor]:
        """Copy side by side the columns of each piece with several ranges, and point there."""
        wiring, pooled, copies = self.site.wiring, self.requests.batch.pooled, []
        for table, piece in wiring.split_pieces.items():
            for lookup in np.flatnonzero(wiring.lookup_table == table).tolist():
                whole = (
                    gradients[0][:, wiring.lookup_columns[lookup] :]
                    if pooled
                    else gradients[lookup]
                )
                copies.append(torch.cat([whole[:, c.start : c.stop] for c in piece.cols], dim=1))
                matrices[:, lookup] = copies[-1].data_ptr(), 4 * piece.width * (whole.stride(0) > 0)
        return copies
