"""What the CPU and the reference back ends share: counts and jobs on the host."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sharding.kernels import build_jobs
from sharding.kernels.backend import Backend, Call, Download, Parts, Traffic
from sharding.kernels.jobs import JOB, Flags, Ints, Jobs, Records
from sharding.kernels.memory import Buffers
from sharding.kernels.routing import TRAFFIC, Bands, Batch, Matrices, Routed, bag_sizes
from sharding.kernels.updates import Updates


class Kernels(NamedTuple):
    """The kernels that take their counts and jobs from the host.

    Attributes:
        route: Returns a batch sorted into cells, or `None` if an id is out of range.
        gather: Runs jobs, in order.
        scatter_add: Its adjoint: adds each target row, weighted, to its bag's FP32 source rows.
        sum_by_row: Returns the adjoint of one piece's jobs: its sorted rows and their scaled sums.
        sum_and_update: Sums and applies the gradients of pieces, given the bounds of their jobs.
        point_at_slots: Makes each job with a start read slots, which it lists in the last tensor.
    """

    route: Callable[[Bands, Batch, Flags, Buffers], Routed | None]
    gather: Callable[[Jobs], None]
    scatter_add: Callable[[Jobs], None]
    sum_by_row: Callable[[Jobs, float, Buffers], tuple[Tensor, Tensor]]
    sum_and_update: Callable[[Updates, Jobs, Ints, float, Buffers], None]
    point_at_slots: Callable[[Jobs, Ints, Tensor, Tensor], None]


@dataclass(eq=False, kw_only=True)
class HostCall(Call):
    """A call whose counts are on the host.

    Attributes:
        asked_tiles: A `TRAFFIC` record for each tile; `served_tiles` likewise.
        divisors: `[batch size, lookups, 1]` for each of the mean runs.
        adds: Whether a bag of each lookup may have several shares to add up, or none.
        pools: Whether each band is asked for bags.
    """

    routed: Routed
    asked_tiles: Records
    divisors: list[Tensor]
    served_tiles: Records
    adds: Flags
    pools: Flags


class HostJobs(NamedTuple):
    """Jobs, and whether those of each table count."""

    records: Records
    buffers: list[Tensor]
    trained: Flags


class HostBackend(Backend[HostCall, HostJobs]):
    """Builds each call's jobs on the host, for `kernels` to run."""

    kernels: ClassVar[Kernels]

    def route(self, batch: Batch, trained: Flags) -> HostCall | None:
        routing = self.routing
        pools, deduplicated = routing.band_routes(trained, pooled=batch.pooled)
        routed = self.kernels.route(routing.bands, batch, deduplicated, self.buffers)
        if routed is None:
            return None
        tiles = np.zeros(len(routing.asked), TRAFFIC)
        build_jobs.count_requests(routing.asked, tiles, routed.summary, pools)
        asked = self._lay_out(routing.asked, tiles, trained)
        return HostCall(
            batch=batch,
            trained=trained,
            routed=routed,
            asked=asked,
            served=asked,
            asked_tiles=tiles,
            served_tiles=tiles,
            divisors=self._mean_divisors(batch),
            adds=self._shared_bags(batch, routed),
            pools=pools,
        )

    def write_sizes(self, call: HostCall, header: Sequence[int], words: Sequence[int]) -> Tensor:
        message, asked = np.zeros(sum(words), dtype=np.int64), self.routing.asked
        build_jobs.write_sizes(asked, call.asked_tiles, np.array(header), np.array(words), message)
        tensor = torch.from_numpy(message.view(np.uint8))
        return tensor if self.device.type == "cpu" else tensor.to(self.device)

    def read_sizes(
        self, call: HostCall, messages: Tensor, header_words: int, download: Download
    ) -> Callable[[], Ints]:
        wait, served = download(messages), self.routing.served

        def finish() -> Ints:
            words = wait().view(np.int64).reshape(self.routing.world_size - 1, -1)
            call.served_tiles = np.zeros(len(served), TRAFFIC)
            build_jobs.read_sizes(served, call.served_tiles, words, header_words)
            call.served = self._lay_out(served, call.served_tiles, call.trained)
            return words[:, :header_words]

        return finish

    def pack_requests(self, call: HostCall, send_buffer: Parts) -> None:
        jobs, routed = np.zeros(3 * len(call.asked_tiles), JOB), call.routed
        asked = self.routing.asked, call.asked_tiles
        build_jobs.request_jobs(jobs, *asked, routed.summary, send_buffer.places)
        self.kernels.gather(Jobs(jobs, (routed.words, send_buffer.tensors[0])))

    def new_outputs(self, call: HostCall) -> Matrices:
        batch, dims, take = call.batch, self.routing.lookup_dims.tolist(), self.buffers.take
        if batch.pooled:
            outputs = [take((batch.size, sum(dims)), torch.float32)]
        else:
            shapes = zip(batch.lookup_ids.tolist(), dims, strict=True)
            outputs = [take(shape, torch.float32) for shape in shapes]
        return self.routing.locate(outputs, pooled=batch.pooled)

    def build_lookup_jobs(
        self, call: HostCall, tables: Matrices, outputs: Matrices, send_buffer: Parts | None
    ) -> HostJobs:
        routing, routed = self.routing, call.routed
        jobs = np.zeros(len(routing.served) + len(routing.local), JOB)
        memory = [*tables.tensors, routed.words, *outputs.tensors]
        if send_buffer is not None:
            served, buffers = (
                (routing.served, call.served_tiles),
                (call.requests.places, send_buffer.places),
            )
            build_jobs.answer_jobs(jobs, *served, tables.places, routing.weighted, *buffers)
            memory += [*call.requests.tensors, send_buffer.tensors[0]]
        places = routed.summary, outputs.places, tables.places
        build_jobs.own_jobs(jobs, routing.local, *places, call.adds, call.batch.size)
        return self._through_slots(
            call, HostJobs(jobs, memory, call.trained), routing.lookup_sources
        )

    def build_result_jobs(self, call: HostCall, outputs: Matrices, recv_buffer: Parts) -> HostJobs:
        routing, routed = self.routing, call.routed
        jobs, asked = np.zeros(len(routing.remote), JOB), (routing.asked, call.asked_tiles)
        places = routed.summary, outputs.places, recv_buffer.places
        build_jobs.result_jobs(
            jobs, routing.remote, *asked, *places, call.adds, call.batch.size, call.pools
        )
        return HostJobs(jobs, [*recv_buffer.tensors, routed.words, *outputs.tensors], call.trained)

    def build_update_jobs(
        self,
        call: HostCall,
        gradients: Matrices,
        send_buffer: Parts,
        recv_buffer: Parts,
        skipped: int,
    ) -> HostJobs:
        routing, routed = self.routing, call.routed
        jobs, served = np.zeros(routing.update_edges[-1], JOB), (routing.served, call.served_tiles)
        build_jobs.received_jobs(
            jobs, *served, routing.weighted, call.requests.places, recv_buffer.places + skipped
        )
        # An adjoint reads no table.
        tables, adds = np.zeros(len(call.trained), np.int64), call.adds
        build_jobs.own_jobs(jobs, routing.kept, routed.summary, gradients.places, tables, adds, 0)
        if routing.has_replicas:
            asked = (routing.asked, call.asked_tiles)
            build_jobs.own_replica_jobs(jobs, *asked, routed.summary, send_buffer.places + skipped)
        buffers = (
            tensor
            for buffer in (send_buffer, recv_buffer, call.requests)
            for tensor in buffer.tensors
        )
        built = HostJobs(jobs, [routed.words, *gradients.tensors, *buffers], call.trained)
        return self._through_slots(call, built, routing.update_sources)

    def gather(self, jobs: HostJobs) -> None:
        self.kernels.gather(Jobs(jobs.records, jobs.buffers))

    def scatter_add(
        self, call: HostCall, gradients: Matrices, send_buffer: Parts, skipped: int
    ) -> None:
        routing, routed, places = self.routing, call.routed, send_buffer.places + skipped
        jobs, asked = np.zeros(len(routing.returned), JOB), (routing.asked, call.asked_tiles)
        build_jobs.returned_jobs(
            jobs, routing.returned, *asked, routed.summary, gradients.places, call.trained, places
        )
        memory = (send_buffer.whole.zero_(), routed.words, *gradients.tensors)
        self.kernels.scatter_add(Jobs(jobs, memory))
        if routing.has_replicas and routing.world_size > 2:
            jobs = np.zeros(len(routing.asked), JOB)
            build_jobs.replica_jobs(jobs, *asked, places)
            self.kernels.gather(Jobs(jobs, send_buffer.tensors[:1]))

    def divide_means(self, call: HostCall, pooled: Tensor) -> None:
        routing = self.routing
        for (first, count), divisor in zip(routing.mean_runs, call.divisors, strict=False):
            start, dim = int(routing.lookup_columns[first]), int(routing.lookup_dims[first])
            pooled[:, start : start + count * dim].unflatten(1, (count, dim)).div_(divisor)

    def rows_read(self, call: HostCall, jobs: HostJobs, tables: Sequence[int]) -> list[Any]:
        requests, edges = call.requests, self.routing.lookup_edges
        parts = [requests.part(rank) for rank, size in enumerate(requests.sizes) if size]
        sources = [
            (tensor.data_ptr(), tensor.cpu().numpy().reshape(-1).view(np.int32))
            for tensor in (*parts, call.routed.words)
        ]
        fields = [jobs.records[name] for name in ("ids", "count", "first_row")]
        places, found = np.stack(fields, axis=1).tolist(), []
        for table in tables:
            rows = [
                words[(address - start) // 4 :][:count] + np.int64(first_row)
                for address, count, first_row in places[edges[table] : edges[table + 1]]
                for start, words in sources
                if count and 0 <= address - start < words.nbytes
            ]
            found.append(np.concatenate(rows) if rows else None)
        return found

    def use_slots(self, jobs: HostJobs, table: int, found: tuple[Tensor, Tensor]) -> None:
        (slots, places), edges = found, self.routing.lookup_edges
        own = jobs.records[edges[table] : edges[table + 1]]
        own["ids"] = places.data_ptr() + 4 * (own["count"].cumsum() - own["count"])
        own["source"], own["first_row"] = slots.data_ptr(), 0
        jobs.buffers.extend(found)

    def sum_by_row(
        self, jobs: Sequence[HostJobs], tables: Sequence[int], scale: float
    ) -> list[tuple[Tensor, Tensor]]:
        (records, memory), edges = self._merged(jobs)
        return [
            self.kernels.sum_by_row(Jobs(own, memory), scale, self.buffers)
            if len(own := records[edges[table] : edges[table + 1]])
            else self._no_gradient(table)
            for table in tables
        ]

    def sum_and_update(
        self,
        jobs: Sequence[HostJobs],
        updates: Updates,
        scale: float,
        skip: Tensor | None,
    ) -> None:
        merged, edges = self._merged(jobs)
        bounds = np.array([(edges[table], edges[table + 1]) for table in updates.tables])
        self.kernels.sum_and_update(updates, merged, bounds, scale, self.buffers)

    def _through_slots(self, call: HostCall, jobs: HostJobs, sources: Ints) -> HostJobs:
        if call.slots is not None:
            starts, records = call.slots.starts.ravel()[sources], jobs.records
            out = self.buffers.take((int(records["count"][starts >= 0].sum()),), torch.int32)
            self.kernels.point_at_slots(Jobs(records, jobs.buffers), starts, call.slots.rows, out)
            jobs.buffers.append(out)
        return jobs

    def _no_gradient(self, table: int) -> tuple[Tensor, Tensor]:
        """Return what `sum_by_row` does for a table of which this rank holds nothing."""
        sums = torch.empty(
            (0, self.routing.piece_widths[table]), dtype=torch.float32, device=self.device
        )
        return sums.new_empty(0, dtype=torch.int64), sums

    def write_headers(self, send_buffer: Parts, ranks: Sequence[int], header: bytes) -> None:
        if self.device.type != "cpu":
            return super().write_headers(send_buffer, ranks, header)
        for rank in ranks:
            ctypes.memmove(int(send_buffer.places[rank]), header, len(header))

    def read_headers(self, recv_buffer: Parts, ranks: Sequence[int], size: int) -> list[bytes]:
        if self.device.type != "cpu":
            return super().read_headers(recv_buffer, ranks, size)
        return [ctypes.string_at(int(recv_buffer.places[rank]), size) for rank in ranks]

    def _lay_out(self, tiles: Records, counts: Records, trained: Flags) -> Traffic:
        rank_bytes = np.zeros((4, self.routing.world_size), dtype=np.int64)
        build_jobs.lay_out(tiles, counts, trained, self.routing.weighted, rank_bytes)
        return Traffic(*rank_bytes.tolist())

    def _mean_divisors(self, batch: Batch) -> list[Tensor]:
        routing, divisors = self.routing, []
        for first, count in routing.mean_runs if batch.pooled else ():
            paddings = routing.bands.tables["padding"][routing.lookup_table[first : first + count]]
            sizes = [
                bag_sizes(*batch.part(first + offset)[:2], None if padding < 0 else padding)
                for offset, padding in enumerate(paddings.tolist())
            ]
            divisors.append(torch.stack(sizes, dim=1).clamp_(min=1).float()[:, :, None])
        return divisors

    def _shared_bags(self, batch: Batch, routed: Routed) -> Flags:
        """Return for each lookup whether some bag does not come from exactly one band."""
        routing, size, cell_bags = self.routing, batch.size, routed.cell_bags
        lookups, is_banded = len(routing.lookup_table), routing.lookup_is_banded
        if not batch.pooled:
            return np.zeros(lookups, bool)
        if not size or (routing.bands.cells == lookups and cell_bags[-1] == lookups * size):
            return is_banded
        adds = np.bincount(routing.cell_lookup, cell_bags[1:] - cell_bags[:-1]) != size
        if (is_banded & ~adds).any():
            # The count proves that no bag is in two bands only if each is in at least one.
            shortest = batch.lengths.cpu().numpy().reshape(-1, size).min(axis=1)
            pads = routing.bands.tables["padding"][routing.lookup_table] >= 0
            adds |= is_banded & (pads | (shortest[batch.keys] == 0))
        return adds

    def _merged(self, calls: Sequence[HostJobs]) -> tuple[Jobs, list[int]]:
        """Return some calls' update jobs, table by table, and where each table's begin."""
        own_edges = self.routing.update_edges
        if len(calls) == 1:
            return Jobs(calls[0].records, calls[0].buffers), own_edges
        parts, edges = [calls[0].records[:0]], [0]
        for table in range(len(own_edges) - 1):
            span = slice(own_edges[table], own_edges[table + 1])
            own = [call.records[span] for call in calls if call.trained[table]]
            parts += own
            edges.append(edges[-1] + sum(map(len, own)))
        return Jobs(np.concatenate(parts), [b for call in calls for b in call.buffers]), edges
