"""Tuned CPU kernels, compiled by Numba."""

from collections.abc import Iterator, Mapping
from typing import Any

from sharding.kernels import build_jobs
from sharding.kernels.backend import Quantizer
from sharding.kernels.compiler import compile_together
from sharding.kernels.cpu.dynamic import collect, number, resolve, start_rows
from sharding.kernels.cpu.gradients import sort_entries, sum_by_row, sum_kernel
from sharding.kernels.cpu.quantize import quantize_rows, row_range
from sharding.kernels.cpu.routing import drop_repeats, route, routing_kernels
from sharding.kernels.cpu.rows import (
    gather,
    gather_kernel,
    point_at_slots,
    scatter_add,
    scatter_kernel,
)
from sharding.kernels.cpu.scores import decode_rows, rows_above
from sharding.kernels.cpu.weights import (
    fill_kernel,
    fill_uniform,
    sum_and_update,
    update,
    update_kernel,
)
from sharding.kernels.dynamic import DynamicKernels
from sharding.kernels.host import HostBackend, Kernels
from sharding.kernels.jobs import BYTES, FP32


class CpuBackend(HostBackend):
    """The default on CPU."""

    name = "Numba"
    kernels = Kernels(route, gather, scatter_add, sum_by_row, sum_and_update, point_at_slots)
    dynamic = DynamicKernels(number, collect, resolve, start_rows)
    update, fill_uniform = staticmethod(update), staticmethod(fill_uniform)
    rows_above, decode_rows = staticmethod(rows_above), staticmethod(decode_rows)
    quantizer = Quantizer(row_range, quantize_rows)

    def compile(self, kinds: Mapping[int, int | None], *, pooled: bool) -> None:
        if self.routing.world_size > 1:
            compile_together(self._kernels_of_a_step(kinds, pooled=pooled))

    def _kernels_of_a_step(self, kinds: Mapping[int, int | None], *, pooled: bool) -> Iterator[Any]:
        """Yield them with the slowest first, so that the ranks finish together."""
        routing, fields = self.routing, ["table", "encoding", "width"]
        for table, encoding, width in routing.served[fields].tolist():
            if table in kinds:
                kind = kinds[table]
                yield sum_kernel(width) if kind is None else update_kernel(kind, encoding, width)
                yield sort_entries
        for _, encoding, width in routing.local[fields].tolist():
            yield gather_kernel(encoding, width)
        for band, encoding, width in routing.remote[["band", *fields[1:]]].tolist():
            yield gather_kernel(FP32 if pooled and routing.band_pools[band] else encoding, width)
        yield from (each for each, _ in routing_kernels(routing.bands, pooled))
        for table, _, width in routing.returned[fields].tolist():
            if table in kinds:
                yield scatter_kernel(width)
        yield from (drop_repeats, gather_kernel(BYTES, 1), *build_jobs.FORWARD)
        if kinds:
            yield from (*build_jobs.BACKWARD, fill_kernel)
