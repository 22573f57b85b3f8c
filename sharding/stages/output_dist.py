"""Stage three: send the results back and assemble them. Its adjoint carries the gradients."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sharding.kernels.jobs import JOB, Ints, Jobs
from sharding.stages import schedule
from sharding.stages.exchange import Pending
from sharding.stages.gradients import Contribution
from sharding.stages.input_dist import Requests, Traffic
from sharding.stages.lookup import Results, locate
from sharding.stages.means import divide_means
from sharding.stages.site import Site


def output_dist(site: Site, results: Results) -> Pending[Sequence[Tensor]]:
    """Return the finished outputs, tied to the backward pass if any table trains. Collective."""
    if isinstance(results, Results):
        results.requests.site.refuse_if_retired()
    if not isinstance(results, Results) or results.requests.site is not site:
        raise TypeError(f"output_dist of {site.name} takes the result of its own lookup(...)")
    requests, outputs, matrices, adds, outbox = results
    peers, wiring, asked, routed = site.peers, site.wiring, requests.asked, requests.routed
    trains = torch.is_grad_enabled() and requests.mode.trains
    inbox = peers.buffers.take((sum(asked.result_bytes),), torch.uint8)
    wait = peers.results.start(
        outbox,
        requests.served.result_bytes,
        inbox,
        asked.result_bytes,
        f"output_dist of {site.name}",
    )
    jobs = np.zeros(len(wiring.remote), JOB)
    schedule.result_jobs(
        jobs, wiring.remote, asked.tiles, routed.summary, matrices, inbox.data_ptr(), adds
    )

    def finish() -> Sequence[Tensor]:
        wait()
        site.kernels.read(Jobs(jobs, (inbox, routed.words, *outputs)))
        divide_means(site, outputs[0], requests.divisors)
        if not trains:
            return outputs
        flowing = [True] if requests.batch.pooled else requests.mode.trained[wiring.lookup_table]
        weights = [weight for weight in site.weights if weight.requires_grad]
        return peers.ledger.record(_Adjoint(requests), outputs, flowing, weights)

    return Pending(finish)


class _Box(NamedTuple):
    """A buffer of gradient rows, in which every other rank's part opens with a header."""

    buffer: Tensor
    rank_bytes: list[int]
    header_bytes: int

    @classmethod
    def take(cls, site: Site, traffic: Traffic, header: bytes) -> "_Box":
        extra = len(header) + -len(header) % schedule.ALIGNMENT_BYTES
        sizes = [size + extra for size in traffic.gradient_bytes]
        sizes[site.peers.rank] = 0
        return cls(site.peers.buffers.take((sum(sizes),), torch.uint8), sizes, extra)

    @property
    def place(self) -> tuple[int, int]:
        return self.buffer.data_ptr(), self.header_bytes

    def headers(self, size: int) -> list[Tensor]:
        parts = zip(accumulate(self.rank_bytes, initial=0), self.rank_bytes, strict=False)
        return [self.buffer[start : start + size] for start, length in parts if length and size]


class _Adjoint:
    """Sends one call's output gradients to the ranks that hold its rows."""

    def __init__(self, requests: Requests) -> None:
        self.requests, self.site, self.number = requests, requests.site, requests.number

    def exchange(
        self, gradients: Sequence[Tensor | None] | None, header: bytes
    ) -> tuple[Contribution, list[bytes]]:
        """Return what reaches this rank's pieces, and the other ranks' headers. Collective."""
        requests, site = self.requests, self.site
        site.refuse_if_retired()
        outbox, inbox = (
            _Box.take(site, each, header) for each in (requests.asked, requests.served)
        )
        dense = self._as_matrices(gradients)
        matrices = locate(site, dense, pooled=requests.batch.pooled)
        self._fill(outbox, dense, matrices)
        if parts := outbox.headers(len(header)):
            note = torch.frombuffer(bytearray(header), dtype=torch.uint8).to(site.peers.device)
            for part in parts:
                part.copy_(note)
        what = f"the gradient exchange of {site.name}"
        wait = site.peers.results.start(*outbox[:2], *inbox[:2], what)
        contribution = self._contribution(dense, matrices, outbox, inbox)
        wait()
        parts = inbox.headers(len(header))
        return contribution, list(map(bytes, torch.stack(parts).tolist())) if parts else []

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

    def _fill(self, outbox: _Box, gradients: list[Tensor], matrices: Ints) -> None:
        """Write a gradient row for each result row that this rank received."""
        site, wiring, routed = self.site, self.site.wiring, self.requests.routed
        asked, trained = (wiring.asked, self.requests.asked.tiles), self.requests.mode.trained
        jobs = np.zeros(len(wiring.returned), JOB)
        schedule.returned_jobs(
            jobs, wiring.returned, *asked, routed.summary, matrices, trained, outbox.place
        )
        site.kernels.spread(Jobs(jobs, (outbox.buffer.zero_(), routed.words, *gradients)))
        if wiring.has_replicas and site.peers.world_size > 2:
            jobs = np.zeros(len(wiring.asked), JOB)
            schedule.replica_jobs(jobs, *asked, outbox.place)
            site.kernels.read(Jobs(jobs, (outbox.buffer,)))

    def _contribution(
        self, gradients: list[Tensor], matrices: Ints, outbox: _Box, inbox: _Box
    ) -> Contribution:
        """Return the jobs whose adjoints add up to this call's gradient of this rank's pieces."""
        requests, site, wiring = self.requests, self.site, self.site.wiring
        jobs, routed = np.zeros(len(wiring.update_tables), JOB), requests.routed
        joined = self._join_own_columns(gradients, matrices)
        served = (wiring.served, requests.served.tiles)
        schedule.received_jobs(jobs, *served, site.weighted, requests.inbox.data_ptr(), inbox.place)
        adds = np.zeros(len(site.lookups), bool)
        schedule.own_jobs(jobs, wiring.kept, routed.summary, matrices, site.addresses(), adds)
        if wiring.has_replicas:
            asked = (wiring.asked, requests.asked.tiles)
            schedule.own_replica_jobs(jobs, *asked, routed.summary, outbox.place)
        memory = (outbox.buffer, inbox.buffer, requests.inbox, routed.words, *gradients, *joined)
        mode = requests.mode
        return Contribution(
            site, Jobs(jobs, memory), wiring.update_tables, mode.trained, mode.defers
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
