"""The time of a step, given the work of each piece.

A step is a chain of stages, and each exchange makes all ranks wait for the slowest. So a plan costs
the sum, over stages, of the stage's busiest *resource*: a rank's processor, a rank's port in one
direction, or a host's link in one direction. Memory is counted as one more resource.

With replicas the model is of one group, since all groups do the same work at the same time.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from planner.cost import work as w
from planner.cost.links import Links, Replication
from planner.cost.workload import Floats, Ints, Records, WorkloadArrays
from planner.spec.profiles import Profile
from planner.spec.topology import Topology

STAGES = (
    *("route", "ids", "lookup", "results", "assemble", "gradients", "norms", "update"),
    "replicas",  # Only where there are several groups.
)
# One record a piece. A replicated table has one record.
PIECE = np.dtype(
    [(name, np.int64) for name in ("table", "route", "start", "stop", "column", "width", "rank")]
)
# Routing keeps six 4-byte words an id.
_ROUTED_ID_BYTES = 24
# The Triton back end's launches, as `tests/sharding/kernels/triton/test_launch.py` counts them: of
# a call and of its backward pass, alone and with other ranks; and to sum gradients over replicas.
_CALL_LAUNCHES, _BACKWARD_LAUNCHES, _REPLICA_LAUNCHES = (11, 27), (12, 26), 41


class _Resource(NamedTuple):
    """What each kind of work costs a resource of the piece's owner, and of any other."""

    stage: str
    owner: Mapping[int, float]
    other: Mapping[int, float]
    on_host: bool = False


class CostModel:
    """What each kind of work costs each resource, for one problem. The last resource is memory.

    Args:
        topology: Of one replica group.

    Attributes:
        stages: Those of `STAGES` that a step has.
        owner: `[resources, KINDS]`: what work costs the owner, or its host; `other`, the rest.
        stage: Each resource's position in `STAGES`.
        price: `[KINDS]`: what work adds to a step if it is spread perfectly over the ranks.
        size: `[KINDS]`: the part of `price` that falls on the owning rank alone.
        norms_s: The fixed cost of the norms' exchange, paid once if any piece needs it.
        fixed_s: Latency, launches, waits and Python's work, which no placement changes.
        common_buffer_bytes: Outputs and routed ids, which every rank holds under any plan.
    """

    def __init__(
        self,
        arrays: WorkloadArrays,
        topology: Topology,
        profile: Profile,
        replication: Replication | None = None,
        *,
        counts_buffers: bool = True,
    ) -> None:
        self.arrays, self.topology, self.profile = arrays, topology, profile
        self.ranks, self.host_size = topology.world_size, topology.host_size
        groups, sharers = replication or (1, self.host_size)
        self._group = Links(profile, self.ranks, self.host_size, sharers)
        self._job = Links(profile, groups * self.ranks, sharers, sharers)
        self._copies = Links(profile, groups, min(max(sharers // self.ranks, 1), groups), sharers)
        self.stages = STAGES if groups > 1 else STAGES[:-1]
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

        self.norms_s = self._group.latency_s + profile.backward_s + 2 * profile.wait_s
        self.fixed_s = self._fixed_seconds()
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

    def _fixed_seconds(self) -> float:
        arrays, profile, has_peers = self.arrays, self.profile, self._job.ranks > 1
        job_s, group_s = self._job.latency_s, self._group.latency_s
        # The sizes go to every rank of the job, and ids, results and gradients within the group.
        call_s = job_s + 2 * group_s + profile.call_s + profile.wait_s
        call_s += _CALL_LAUNCHES[has_peers] * profile.launch_s
        backward_s = group_s + profile.backward_s + _BACKWARD_LAUNCHES[has_peers] * profile.launch_s
        if self._copies.ranks > 1:
            # All ranks agree on the calls used. Copies exchange sizes, rows and their gradients.
            backward_s += job_s + 3 * self._copies.latency_s + profile.call_s + 2 * profile.wait_s
            backward_s += _REPLICA_LAUNCHES * profile.launch_s
        trained = len(np.unique(arrays.collection[arrays.trained]))
        tables_s = float(len(arrays) + arrays.trained.sum()) * profile.table_s
        return len(arrays.paths) * call_s + trained * backward_s + tables_s

    def _resources(self) -> Iterator[_Resource]:
        group, both_ways = self._group, 1 + self.profile.duplex
        yield _Resource("route", {w.OWNER_ROUTE_S: 1}, {w.REQUESTER_ROUTE_S: 1})
        yield from self._exchange("ids", w.ID_BYTES)
        yield _Resource("lookup", {w.LOOKUP_S: 1}, {})
        yield from self._exchange("results", w.RESULT_BYTES)
        yield _Resource("assemble", {}, {w.ASSEMBLE_S: 1})
        yield from self._exchange("gradients", w.GRADIENT_BYTES)
        yield _Resource("norms", {w.NORM_BYTES: group.byte_s * both_ways}, {})
        if group.remote:
            # The other columns are taken to be on ranks picked at random.
            link_s = group.host_byte_s * group.remote / (self.ranks - 1)
            yield _Resource("norms", {w.NORM_BYTES: link_s}, {}, on_host=True)
        yield _Resource("update", {w.UPDATE_S: 1}, {})
        if (copies := self._copies).ranks > 1:
            yield _Resource("replicas", {w.REPLICA_BYTES: copies.peers_byte_s * both_ways}, {})
            if copies.remote:
                load = {w.REPLICA_BYTES: copies.remote * group.host_byte_s}
                # A group on one host loads that host's link wherever a piece is.
                is_spread = bool(group.remote)
                yield _Resource("replicas", load, {} if is_spread else load, on_host=is_spread)

    def _exchange(self, stage: str, kind: int) -> Iterator[_Resource]:
        """Yield the direction in which the owner carries everyone's bytes, then the opposite."""
        group, duplex = self._group, self.profile.duplex
        yield _Resource(stage, {kind: group.peers_byte_s}, {kind: duplex * group.byte_s})
        yield _Resource(stage, {kind: duplex * group.peers_byte_s}, {kind: group.byte_s})
        if group.remote:
            yield _Resource(stage, {kind: group.remote * group.host_byte_s}, {}, on_host=True)
            yield _Resource(stage, {}, {kind: group.local * group.host_byte_s}, on_host=True)

    def _summary_prices(self) -> tuple[Floats, Floats]:
        """Return `price` and `size`, from the mean load of each stage's costliest resource."""
        extra = self.owner - self.other
        mean = self.other + extra * self.reach[:, None]
        price, size = np.zeros((2, w.KINDS))
        for stage, name in enumerate(self.stages):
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
