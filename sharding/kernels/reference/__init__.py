"""Plain torch kernels for any device, which the others are tested against."""

from sharding.kernels.dynamic import DynamicKernels
from sharding.kernels.host import HostBackend, Kernels
from sharding.kernels.reference.dynamic import collect, number, resolve, start_rows
from sharding.kernels.reference.routing import route
from sharding.kernels.reference.rows import gather, point_at_slots, scatter_add, sum_by_row
from sharding.kernels.reference.weights import fill_uniform, sum_and_update, update


class ReferenceBackend(HostBackend):
    """Used under `SHARDWISE_KERNELS=torch`, and where the tuned kernels cannot load."""

    name = "torch"
    kernels = Kernels(route, gather, scatter_add, sum_by_row, sum_and_update, point_at_slots)
    dynamic = DynamicKernels(number, collect, resolve, start_rows)
    update, fill_uniform = staticmethod(update), staticmethod(fill_uniform)
