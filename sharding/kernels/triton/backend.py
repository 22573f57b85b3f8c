"""The Triton back end: a call's counts and jobs stay on the device, and the host waits once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sharding.kernels.backend import Backend, Call, Download, Parts, Slots, Traffic
from sharding.kernels.dynamic import DynamicKernels
from sharding.kernels.jobs import Flags, Ints, Records, words_of
from sharding.kernels.memory import Buffers, upload
from sharding.kernels.reference.dynamic import collect, number, start_rows
from sharding.kernels.reference.weights import fill_uniform
from sharding.kernels.routing import Batch, Matrices, RoutingTable
from sharding.kernels.triton import gather, routing, sizes
from sharding.kernels.triton.apply import Steps, apply_sums
from sharding.kernels.triton.build_jobs import Inputs, build_jobs, point_at_cache
from sharding.kernels.triton.cache import DeviceDirectory
from sharding.kernels.triton.dynamic import point_at_slots, resolve
from sharding.kernels.triton.entries import Entries, list_rows, sort_entries
from sharding.kernels.triton.launch import IS_INTERPRETED, is_aligned
from sharding.kernels.triton.plan import DevicePlan
from sharding.kernels.triton.sums import Shape, find_spans, store_sums
from sharding.kernels.triton.update import GROUP, groups_of
from sharding.kernels.updates import RowGradients, Update, Updates, describe


@dataclass(eq=False, kw_only=True)
class DeviceCall(Call):
    """A call whose counts are on the device.

    Attributes:
        asked_tiles: The `TRAFFIC` of each tile; `served_tiles` likewise.
        trains: `trained`, on the device.
        served_ids: The ids that other ranks have sent. `returned` and `updated` bound the entries
            that backward sorts.
    """

    routed: routing.DeviceRouted
    pools: Flags
    asked_tiles: Tensor
    served_tiles: Tensor
    trains: Any = None
    served_ids: int = 0
    returned: int = 0
    updated: int


@dataclass(slots=True)
class DeviceJobs:
    """A table of jobs on the device, and the tensors that it points into.

    Attributes:
        bound: On the rows that the jobs write, or in backward on their entries.
        aligned: Whether the addresses that the plan does not fix allow 16-byte loads.
    """

    records: Tensor
    bound: int
    aligned: bool
    memory: object
    encodings: Sequence[int] = ()
    cached: bool = False


class TritonBackend(Backend[DeviceCall, DeviceJobs]):
    """The default on CUDA."""

    name = "Triton (interpreted)" if IS_INTERPRETED else "Triton"
    counts_on_device = True
    fill_uniform = staticmethod(fill_uniform)
    directory_type = DeviceDirectory
    dynamic = DynamicKernels(number, collect, resolve, start_rows)

    def __init__(self, table: RoutingTable, device: torch.device, buffers: Buffers) -> None:
        super().__init__(table, device, buffers)
        self._plan = DevicePlan(table, device)
        self._nobody = np.zeros(table.world_size, dtype=np.int64)
        self._steps: tuple[Records, Steps] | None = None

    @staticmethod
    def check_device(device: torch.device) -> None:
        if (device.type == "cuda") == IS_INTERPRETED:
            raise ValueError(
                f"the Triton kernels cannot run on {device} with TRITON_INTERPRET="
                f"{int(IS_INTERPRETED)}: CPU tensors need it set to 1 before Triton is imported, "
                f"and CUDA tensors need it unset. SHARDWISE_KERNELS=torch runs on either"
            )

    def route(self, batch: Batch, trained: Flags) -> DeviceCall:
        pools, deduplicated = self.routing.band_routes(trained, pooled=batch.pooled)
        spare = sizes.summary_words(self.routing.world_size)
        routed, nothing = (
            routing.route(self._plan, batch, deduplicated, spare),
            Traffic([0], [0], [0], [0]),
        )
        return DeviceCall(
            batch=batch,
            trained=trained,
            asked=nothing,
            served=nothing,
            routed=routed,
            pools=pools,
            asked_tiles=routed.counts,
            served_tiles=routed.counts,
            updated=routed.words.shape[1] - 1,
        )

    def write_sizes(self, call: DeviceCall, header: Sequence[int], words: Sequence[int]) -> Tensor:
        starts = np.cumsum(words) - words
        given = upload(np.concatenate([header, starts, call.pools, call.trained]), self.device)
        message, call.trains = given.new_empty(sum(words)), given[-len(call.trained) :]
        call.asked_tiles = sizes.write_sizes(self._plan, call.routed, given, len(header), message)
        return message

    def read_sizes(
        self, call: DeviceCall, messages: Tensor, header_words: int, download: Download
    ) -> Callable[[], Ints]:
        ranks, keys = self.routing.world_size, len(call.batch.names)
        if ranks > 1:
            messages = messages.view(torch.int64).view(ranks - 1, -1)
            call.served_tiles = sizes.read_sizes(
                self._plan, call.routed, call.trains, messages, header_words
            )
        wait = download(call.routed.summary)

        def finish() -> Ints:
            summary = wait().copy()
            call.batch.key_bounds, rest = summary[1 : keys + 2], summary[keys + 2 :]
            call.is_refused = bool(summary[0] != routing.VALID.value)
            if ranks == 1:
                return rest.reshape(0, header_words)
            totals, headers = np.split(rest, [2 * ranks * words_of(sizes.TOTALS)])
            asked, served = totals.view(sizes.TOTALS).reshape(2, ranks)
            call.asked, call.served = _traffic(asked), _traffic(served)
            call.returned, call.served_ids = (
                int(asked["returned"].sum()),
                int(served["updated"].sum()),
            )
            call.updated = int(asked["updated"].sum()) + call.served_ids
            return headers[: (ranks - 1) * header_words].reshape(ranks - 1, header_words)

        return finish

    def defer_check(self, call: DeviceCall, record: Tensor, names: int) -> None:
        call.fault = routing.record_fault(call.batch, call.routed, record, names)

    def pack_requests(self, call: DeviceCall, send_buffer: Parts) -> None:
        sizes.pack_requests(
            self._plan, call.routed, call.asked_tiles, self._plan.upload(send_buffer.places)
        )

    def new_outputs(self, call: DeviceCall) -> Matrices:
        batch, dims = call.batch, self.routing.lookup_dims
        if batch.pooled:
            output = self.buffers.take((batch.size, int(dims.sum())), torch.float32)
            return self.routing.locate([output], pooled=True)
        counts = batch.lookup_ids
        values = self.buffers.take((int(counts @ dims),), torch.float32)
        if call.fault is not None:
            gather.clear_if(call.fault, values)
        parts = zip(values.split((counts * dims).tolist()), dims.tolist(), strict=True)
        # As `.data` they are no views to autograd, so each can be changed in place.
        outputs = [part.view(len(part) // dim, dim).data for part, dim in parts]
        starts = values.data_ptr() + 4 * ((counts * dims).cumsum() - counts * dims)
        return Matrices(outputs, np.stack([starts, 4 * dims]))

    def build_lookup_jobs(
        self, call: DeviceCall, tables: Matrices, outputs: Matrices, send_buffer: Parts | None
    ) -> DeviceJobs:
        buffers = (call.requests, send_buffer, None) if send_buffer else (None, None, None)
        inputs, plan = self._inputs(call, outputs, buffers, 0, tables.places), self._plan
        aligned = is_aligned(tables.places)
        jobs = self._forward_jobs(call, plan.lookup_jobs, inputs, aligned, call.served_ids)
        jobs.encodings = plan.lookup_encodings
        if call.slots is not None:
            bound = plan.max_cell_jobs * call.routed.words.shape[1] + call.served_ids
            self._through_slots(jobs, call.slots, plan.lookup_sources, bound)
        return jobs

    def build_result_jobs(
        self, call: DeviceCall, outputs: Matrices, recv_buffer: Parts
    ) -> DeviceJobs:
        inputs = self._inputs(call, outputs, (None, None, recv_buffer), 0, call.trained)
        jobs = self._forward_jobs(call, self._plan.result_jobs, inputs, True, 0)
        jobs.encodings = self._plan.result_encodings[call.batch.pooled]
        return jobs

    def build_update_jobs(
        self,
        call: DeviceCall,
        gradients: Matrices,
        send_buffer: Parts,
        recv_buffer: Parts,
        skipped: int,
    ) -> DeviceJobs:
        inputs = self._inputs(
            call, gradients, (call.requests, recv_buffer, send_buffer), skipped, call.trained
        )
        jobs = build_jobs(self._plan, self._plan.update_jobs, inputs, block_rows=0, groups=None)
        built = DeviceJobs(jobs, call.updated, is_aligned(gradients.places), gradients)
        if call.slots is not None:
            self._through_slots(built, call.slots, self.routing.update_sources, call.updated)
        return built

    def gather(self, jobs: DeviceJobs) -> None:
        flags = {"aligned": jobs.aligned, "cached": jobs.cached}
        gather.gather(self._plan, jobs.records, jobs.bound, jobs.encodings, **flags)

    def scatter_add(
        self, call: DeviceCall, gradients: Matrices, send_buffer: Parts, skipped: int
    ) -> None:
        plan = self._plan
        if not plan.returned_groups:
            return
        inputs = self._inputs(call, gradients, (None, None, send_buffer), skipped, call.trained)
        groups = plan.returned_jobs.new_empty((plan.returned_groups, words_of(GROUP)))
        jobs = build_jobs(plan, plan.returned_jobs, inputs, block_rows=0, groups=groups)
        end_key, weighted = len(send_buffer.whole) // 4, self.routing.weighted
        entries = sort_entries([(jobs, call.returned)], end_key, weighted=weighted)
        shape = Shape(plan.max_dim, plan.vector if is_aligned(gradients.places) else 1)
        store_sums(groups, find_spans(groups, entries, shape), entries, shape, 1.0)
        if self.routing.has_replicas and self.routing.world_size > 2:
            sizes.copy_to_replicas(
                plan, call.asked_tiles, plan.upload(send_buffer.places + skipped)
            )

    def divide_means(self, call: DeviceCall, pooled: Tensor) -> None:
        if self.routing.mean_runs and call.batch.pooled:
            gather.divide_means(self._plan, call.batch, call.routed, pooled)

    def rows_read(self, call: DeviceCall, jobs: DeviceJobs, tables: Sequence[int]) -> list[Any]:
        table, batch, found = self.routing, call.batch, []
        own = call.routed.words.shape[1] - 1
        ids = np.full(len(batch.keys), own) if batch.key_bounds is None else batch.lookup_ids
        for index in tables:
            # A band may have a job for each of several column ranges.
            cells = table.local["cell"][table.local["table"] == index]
            repeats = int(np.unique(cells, return_counts=True)[1].max(initial=0))
            bound = (
                repeats * min(int(ids[table.lookup_table == index].sum()), own) + call.served_ids
            )
            some = range(table.lookup_edges[index], table.lookup_edges[index + 1])
            found.append(list_rows(jobs.records, some, bound) if some else None)
        return found

    def use_slots(self, jobs: DeviceJobs, table: int, found: Sequence[Tensor]) -> None:
        edges = self.routing.lookup_edges
        point_at_cache(jobs.records[edges[table] : edges[table + 1]], *found)
        jobs.cached, jobs.memory = True, (jobs.memory, found)

    def sum_by_row(
        self, jobs: Sequence[DeviceJobs], tables: Sequence[int], scale: float
    ) -> list[tuple[Tensor, Tensor]]:
        widths = np.array(self.routing.piece_widths)[tables]
        counts = np.zeros(len(tables), np.int64)
        records = self._with_keys(np.zeros(len(tables), GROUP), tables)
        if has_jobs := len(self._plan.update_jobs):
            entries, shape = self._sort(jobs, aligned=True)
            spans = find_spans(self._upload(records), entries, shape)
            # A sparse tensor's size is on the host, so this wait cannot be spared.
            runs = np.array(spans[:, :2].tolist())
            counts = runs[:, 1] - runs[:, 0]
        options: dict[str, Any] = {"device": self.device}
        rows = torch.empty(int(counts.sum()), dtype=torch.int64, **options)
        sums = torch.empty(int(counts @ widths), dtype=torch.float32, **options)
        if has_jobs:
            records["width"], records["stride"] = widths, 4 * widths
            records["rows"] = rows.data_ptr() + 8 * (counts.cumsum() - counts)
            records["values"] = sums.data_ptr() + 4 * ((counts * widths).cumsum() - counts * widths)
            store_sums(self._upload(records), spans, entries, shape, scale)
        parts = zip(
            rows.split(counts.tolist()), sums.split((counts * widths).tolist()), widths, strict=True
        )
        return [(own.data, values.view(len(own), width).data) for own, values, width in parts]

    def sum_and_update(
        self, jobs: Sequence[DeviceJobs], updates: Updates, scale: float, skip: Tensor | None
    ) -> None:
        if self._steps is None or self._steps[0] is not updates.records:
            groups = self._with_keys(groups_of(updates.records), updates.tables)
            self._steps = updates.records, Steps.of(groups)
        steps = self._steps[1]
        entries, shape = self._sort(jobs, aligned=steps.aligned)
        apply_sums(steps, self._upload(steps.groups), entries, shape, scale, skip)

    @staticmethod
    def update(steps: Sequence[tuple[Update, RowGradients]]) -> None:
        groups = groups_of(describe(update for update, _ in steps))
        for group, (_, (rows, values, squares)) in zip(groups, steps, strict=True):
            group["end_key"], group["rows"] = len(rows), rows.data_ptr()
            group["values"] = values.data_ptr()
            group["squares"] = 0 if squares is None else squares.data_ptr()
        own = Steps.of(groups)
        shape = Shape(int(groups["width"].max()), 4 if own.aligned else 1)
        uploaded = upload(groups.view(np.int64), steps[0][0].weight.device)
        apply_sums(own, uploaded, None, shape, 1.0, None)

    def _inputs(
        self,
        call: DeviceCall,
        matrices: Matrices,
        buffers: Sequence[Parts | None],
        skipped: int,
        tables: Ints | Flags,
    ) -> Inputs:
        """Return a stage's inputs. Addresses count from the first, so that they repeat."""
        first, batch, alone = int(matrices.places[0, 0]), call.batch, self.routing.world_size == 1
        places = [
            self._nobody if buffer is None or alone else buffer.places + skipped * (index > 0)
            for index, buffer in enumerate(buffers)
        ]
        given = np.concatenate([matrices.places[0] - first, matrices.places[1], *places, tables])
        return Inputs(
            call.routed,
            call.asked_tiles,
            call.served_tiles,
            self._plan.upload(given),
            first,
            batch.size if batch.pooled else -1,
            batch.bag_weights is not None,
        )

    def _forward_jobs(
        self, call: DeviceCall, templates: Tensor, inputs: Inputs, aligned: bool, answers: int
    ) -> DeviceJobs:
        jobs = build_jobs(
            self._plan,
            templates,
            inputs,
            block_rows=gather.tile_of(self._plan, aligned=aligned).ROWS,
            groups=None,
        )
        own = call.batch.size * len(templates) if call.batch.pooled else call.routed.words.shape[1]
        return DeviceJobs(jobs, own + answers, aligned, None)

    def _through_slots(self, jobs: DeviceJobs, slots: Slots, sources: Ints, entries: int) -> None:
        if len(sources):
            starts = upload(slots.starts.ravel()[sources], self.device)
            jobs.memory = jobs.memory, point_at_slots(jobs.records, starts, slots.rows, entries)

    def _with_keys(self, groups: Records, tables: Sequence[int]) -> Records:
        """Give each table's group the keys of its rows."""
        keys = self._plan.table_keys
        groups["first_key"], groups["end_key"] = keys[:-1][tables], keys[1:][tables]
        return groups

    def _sort(self, jobs: Sequence[DeviceJobs], *, aligned: bool) -> tuple[Entries, Shape]:
        """Return some calls' entries, and their shape."""
        plan, calls = self._plan, [(each.records, each.bound) for each in jobs]
        entries = sort_entries(calls, int(plan.table_keys[-1]), weighted=self.routing.weighted)
        aligned = aligned and all(each.aligned for each in jobs)
        return entries, Shape(plan.max_dim, plan.vector if aligned else 1)

    def _upload(self, records: Records) -> Tensor:
        return self._plan.upload(records.view(np.int64))


def _traffic(totals: Records) -> Traffic:
    return Traffic(
        *(totals[name].tolist() for name in ("request", "result", "gradient", "raw_result"))
    )
