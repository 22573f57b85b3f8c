"""The time of a step, given the work of each piece.

A step is a chain of stages, and each exchange makes all ranks wait for the slowest. So a plan costs
the sum, over stages, of the stage's busiest *resource*: a rank's processor, a rank's port in one
direction, or a host's link in one direction. Memory is counted as one more resource.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from planner.cost import work as w
from planner.cost.workload import Floats, Ints, Records, WorkloadArrays
from planner.spec.profiles import Profile
from planner.spec.topology import Topology

STAGES = ("route", "ids", "lookup", "results", "assemble", "gradients", "norms", "update")
# One record a piece. A replicated table has one record.
PIECE = np.dtype(
    [(name, np.int64) for name in ("table", "route", "start", "stop", "column", "width", "rank")]
)
# Routing keeps six 4-byte words an id.
_ROUTED_ID_BYTES = 24


class _Resource(NamedTuple):
    """What each kind of work costs a resource of the piece's owner, and of any other."""

    stage: str
    owner: Mapping[int, float]
    other: Mapping[int, float]
    on_host: bool = False


class CostModel:
    """What each kind of work costs each resource, for one problem. The last resource is memory.

    Attributes:
        owner: `[resources, KINDS]`: what work costs the owner, or its host; `other`, the rest.
        stage: Each resource's position in `STAGES`.
        price: `[KINDS]`: what work adds to a step if it is spread perfectly over the ranks.
        size: `[KINDS]`: the part of `price` that falls on the owning rank alone.
        norms_s: The fixed cost of the norms' exchange, paid once if any piece needs it.
        fixed_s: Latency and Python's work, which no plan changes.
        common_buffer_bytes: Outputs and routed ids, which every rank holds under any plan.
    """

    def __init__(
        self,
        arrays: WorkloadArrays,
        topology: Topology,
        profile: Profile,
        *,
        counts_buffers: bool = True,
    ) -> None:
        self.arrays, self.topology, self.profile = arrays, topology, profile
        self.ranks, self.host_size = topology.world_size, topology.host_size
        resources = [*self._resources(), _memory(counts_buffers)]
        self.owner, self.other = np.zeros((2, len(resources), w.KINDS))
        for index, (_, owner, other, _) in enumerate(resources):
            self.owner[index, list(owner)] = list(owner.values())
            self.other[index, list(other)] = list(other.values())
        self.stage = np.array([STAGES.index(resource.stage) for resource in resources[:-1]])
        self.stage_starts = np.flatnonzero(np.diff(self.stage, prepend=-1))
        self.on_host = np.array([resource.on_host for resource in resources])
        # The share of all ranks that a resource of the owner stands for.
        self.reach = np.where(self.on_host, self.host_size, 1) / self.ranks

        latency_s = (profile.exchange_s + (self.ranks - 1) * profile.peer_s) * (self.ranks > 1)
        self.norms_s = latency_s + profile.backward_s
        calls, backward = len(arrays.paths), len(np.unique(arrays.collection[arrays.trained]))
        self.fixed_s = (
            (3 * calls + backward) * latency_s
            + calls * profile.call_s
            + backward * profile.backward_s
            + float(len(arrays) + arrays.trained.sum()) * profile.table_s
        )
        per_table = _ROUTED_ID_BYTES * arrays.ids + 4 * arrays.dim * arrays.outputs
        self.common_buffer_bytes = round(w.BUFFER_SLACK * per_table.sum()) * counts_buffers
        self.price, self.size = self._summary_prices()

    def work(self, shapes: w.Shapes) -> Floats:
        """Return the work of pieces of these shapes, `[KINDS, pieces]`."""
        return w.piece_work(self.arrays, shapes, self.profile, self.ranks)

    def work_of(self, pieces: Records) -> Floats:
        """Return the work of `PIECE` records, `[KINDS, pieces]`."""
        table, rows, width = pieces["table"], pieces["stop"] - pieces["start"], pieces["width"]
        ids, distinct = self.arrays.shares(table, pieces["start"], pieces["stop"])
        splits = rows < self.arrays.rows[table], width < self.arrays.dim[table]
        return self.work(w.Shapes(table, pieces["route"], rows, width, ids, distinct, *splits))

    def loads(self, work: Floats, route: Ints) -> tuple[Floats, Floats]:
        """Return what each piece costs every rank, and its owner besides: `[pieces, resources]`."""
        base, extra = work.T @ self.other.T, work.T @ (self.owner - self.other).T
        replicated = route == w.REPLICATED
        base[replicated] = self.ranks * base[replicated] + extra[replicated] * np.rint(
            self.ranks * self.reach
        )
        extra[replicated] = 0
        return base, extra

    def stage_max(self, values: Floats, axis: int = 0) -> Floats:
        """Return the largest of each stage's values, given one for each resource but memory."""
        return np.maximum.reduceat(values, self.stage_starts, axis=axis)

    def _resources(self) -> Iterator[_Resource]:
        peers = self.ranks - 1
        yield _Resource("route", {w.OWNER_ROUTE_S: 1}, {w.REQUESTER_ROUTE_S: 1})
        yield from self._exchange("ids", w.ID_BYTES)
        yield _Resource("lookup", {w.LOOKUP_S: 1}, {})
        yield from self._exchange("results", w.RESULT_BYTES)
        yield _Resource("assemble", {}, {w.ASSEMBLE_S: 1})
        yield from self._exchange("gradients", w.GRADIENT_BYTES)
        port_s = self.profile.port_byte_s * (1 + self.profile.duplex)
        yield _Resource("norms", {w.NORM_BYTES: port_s}, {})
        if remote := self.ranks - self.host_size:
            # The other columns are taken to be on ranks picked at random.
            link_s = self.profile.link_byte_s * remote / peers
            yield _Resource("norms", {w.NORM_BYTES: link_s}, {}, on_host=True)
        yield _Resource("update", {w.UPDATE_S: 1}, {})

    def _exchange(self, stage: str, kind: int) -> Iterator[_Resource]:
        """Yield the direction in which the owner carries everyone's bytes, then the opposite."""
        port_s, duplex, peers = self.profile.port_byte_s, self.profile.duplex, self.ranks - 1
        yield _Resource(stage, {kind: peers * port_s}, {kind: duplex * port_s})
        yield _Resource(stage, {kind: duplex * peers * port_s}, {kind: port_s})
        if remote := self.ranks - self.host_size:
            link_s = self.profile.link_byte_s
            yield _Resource(stage, {kind: remote * link_s}, {}, on_host=True)
            yield _Resource(stage, {}, {kind: self.host_size * link_s}, on_host=True)

    def _summary_prices(self) -> tuple[Floats, Floats]:
        """Return `price` and `size`, from the mean load of each stage's costliest resource."""
        extra = self.owner - self.other
        mean = self.other + extra * self.reach[:, None]
        price, size = np.zeros((2, w.KINDS))
        for stage, name in enumerate(STAGES):
            own = np.flatnonzero(self.stage == stage)
            totals = mean[own].sum(axis=1)
            costliest = own[np.argmax(totals >= totals.max() * (1 - 1e-9))]
            price += mean[costliest]
            if name != "norms" and not self.on_host[costliest] and (extra[costliest] >= 0).all():
                size += extra[costliest]
        return price, size


def _memory(counts_buffers: bool) -> _Resource:
    owner = {w.HELD_BYTES: 1, w.OWNER_BUFFER_BYTES: int(counts_buffers)}
    return _Resource("memory", owner, {w.REQUESTER_BUFFER_BYTES: int(counts_buffers)})
