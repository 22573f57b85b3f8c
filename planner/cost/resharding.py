"""What it costs `reshard` to move one table."""

from typing import NamedTuple

import numpy as np

from planner.cost.links import Links
from planner.cost.workload import Floats, Ints, WorkloadArrays
from planner.spec.placement import TablePlan
from planner.spec.profiles import Profile
from planner.spec.topology import Topology

# The collectives by which the ranks agree on each table's move, and what filling its new memory
# costs in passes over it. On CPU, page faults made that 1.2 ns a byte.
_ROUND_TRIPS, _MEMORY_PASSES = 8, 16


class Move(NamedTuple):
    """The bytes that pass between ranks, and the time that training stops for."""

    nbytes: float = 0
    seconds: float = 0


class Held(NamedTuple):
    """A table's plan, in each of some replica groups."""

    plan: TablePlan
    replicas: int

    def boxes(self, world_size: int) -> Ints:
        """Return `[5, shards]`: each one's rank in the job, and the ends of its ranges."""
        shards = self.plan.shards
        own = np.array(
            [(s.rank, s.rows.start, s.rows.stop, s.cols.start, s.cols.stop) for s in shards]
        )
        boxes = np.tile(own.T, self.replicas)
        boxes[0] += np.repeat(range(0, world_size, world_size // self.replicas), len(shards))
        return boxes


def shared_bytes(arrays: WorkloadArrays, table: int, old: Ints, new: Ints) -> Floats:
    """Return `[old boxes, new boxes]`: the weights and state that each pair has in common."""
    rows, columns = (
        (np.minimum.outer(old[at + 1], new[at + 1]) - np.maximum.outer(old[at], new[at])).clip(0)
        for at in (1, 3)
    )
    # What belongs to a whole row is spread over its columns.
    return rows * columns * (arrays.table_bytes[table] / arrays.rows[table] / arrays.dim[table])


def move_cost(
    arrays: WorkloadArrays, table: int, old: Held, new: Held, job: Topology, profile: Profile
) -> Move:
    """Return the cost of a move. A rank gets what it lacks from the ranks of its former group."""
    ranks, size = job.world_size, job.host_size
    if old.replicas == new.replicas and old.plan.pieces() == new.plan.pieces():
        return Move()
    before, after = old.boxes(ranks), new.boxes(ranks)
    senders, receivers = np.broadcast_arrays(before[0][:, None], after[0])
    group = 1 if old.plan.is_replicated else ranks // old.replicas
    taken = shared_bytes(arrays, table, before, after) * (senders // group == receivers // group)
    moved = taken * (senders != receivers)
    crossing = moved * (senders // size != receivers // size)

    def busiest(values: Floats, unit: int) -> tuple[float, float]:
        sent, received = (
            np.bincount(own.ravel() // unit, values.ravel()) for own in (senders, receivers)
        )
        return sent.max(), received.max()

    # A move goes through the process group, and so on CPU through sockets even within a host.
    uses_sockets = profile.compute_device == "cpu" or crossing.any()
    byte_s = profile.network_byte_s if uses_sockets else profile.port_byte_s
    less, more = sorted(busiest(moved, 1))
    wire_s = max(
        (more + profile.duplex * less) * byte_s, max(busiest(crossing, size)) * profile.link_byte_s
    )
    memory_s = busiest(taken, 1)[1] * _MEMORY_PASSES * profile.cold_byte_s
    latency_s = _ROUND_TRIPS * Links(profile, ranks, size, size).latency_s
    return Move(float(moved.sum()), float(wire_s + memory_s + latency_s))
