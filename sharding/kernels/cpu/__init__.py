"""Tuned CPU kernels, compiled by Numba."""

from sharding.kernels.cpu.dynamic import collect, number, resolve, start_rows
from sharding.kernels.cpu.gradients import sum_by_row
from sharding.kernels.cpu.routing import route
from sharding.kernels.cpu.rows import gather, point_at_slots, scatter_add
from sharding.kernels.cpu.scores import decode_rows, rows_above
from sharding.kernels.cpu.weights import fill_uniform, sum_and_update, update
from sharding.kernels.dynamic import DynamicKernels
from sharding.kernels.host import HostBackend, Kernels


class CpuBackend(HostBackend):
    """The default on CPU."""

    name = "Numba"
    kernels = Kernels(route, gather, scatter_add, sum_by_row, sum_and_update, point_at_slots)
    dynamic = DynamicKernels(number, collect, resolve, start_rows)
    update, fill_uniform = staticmethod(update), staticmethod(fill_uniform)
    rows_above, decode_rows = staticmethod(rows_above), staticmethod(decode_rows)
