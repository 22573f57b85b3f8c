"""A planning problem, and the conversions between table plans and the cost model's pieces."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from planner.cost import work as w
from planner.cost.links import Replication
from planner.cost.loads import Loads, PlacedTable, Solution, join_pieces, price_pieces
from planner.cost.model import PIECE, CostModel
from planner.cost.workload import Floats, Records, Workload, WorkloadArrays
from planner.search.lower_bound import lower_bound_seconds
from planner.spec.estimate import Estimate
from planner.spec.placement import Shard, TablePlan
from planner.spec.profiles import Profile
from planner.spec.topology import Topology


@dataclass(frozen=True)
class Problem:
    """All that a plan depends on.

    Attributes:
        topology: Of one replica group, with the least memory that any group has at each rank.
        buffer_bytes: What to count for each rank's buffers, or `None` to model them.
    """

    workloads: Sequence[Workload]
    topology: Topology
    profile: Profile
    batch_size: int
    reserve: float = 0
    dense_bytes: int = 0
    buffer_bytes: int | None = None
    replication: Replication | None = None

    @property
    def replicas(self) -> int:
        """The number of replica groups."""
        return self.replication.groups if self.replication else 1

    @cached_property
    def model(self) -> CostModel:
        """The cost model of these tables on these ranks."""
        ranks, counts_buffers = self.topology.world_size, self.buffer_bytes is None
        arrays = WorkloadArrays(self.workloads, self.batch_size, ranks, self.replicas)
        given = arrays, self.topology, self.profile, self.replication
        return CostModel(*given, counts_buffers=counts_buffers)

    @cached_property
    def capacity_bytes(self) -> tuple[int, ...]:
        """Each rank's memory after the reserve."""
        return tuple(size - round(size * self.reserve) for size in self.topology.memory_bytes)

    @property
    def common_buffer_bytes(self) -> int:
        """The buffers that every rank holds under any plan."""
        return self.model.common_buffer_bytes + (self.buffer_bytes or 0)

    @cached_property
    def room_bytes(self) -> Floats:
        """Each rank's memory for pieces, and for the buffers that they call for."""
        return np.array(self.capacity_bytes, float) - self.dense_bytes - self.common_buffer_bytes

    @cached_property
    def bound_s(self) -> float:
        """The lower bound on the time of a step."""
        return lower_bound_seconds(self.model, self.room_bytes)

    def price(self, plans: Sequence[TablePlan]) -> Solution:
        """Return the pieces and load of a plan for each table."""
        records = [_records(table, plan) for table, plan in enumerate(plans)]
        pieces = np.array([record for own in records for record in own], PIECE)
        return self._priced(self.model, pieces, [len(own) for own in records])

    def reprice(self, solution: Solution, profile: Profile) -> float:
        """Return the time of a plan's step under another profile."""
        model = CostModel(self.model.arrays, self.topology, profile, self.replication)
        pieces = [placed.pieces for placed in solution.tables]
        return self._priced(model, np.concatenate(pieces), list(map(len, pieces))).loads.seconds()

    def table_plans(self, solution: Solution) -> list[TablePlan]:
        """Return a plan for each table."""
        return [self._table_plan(placed) for placed in solution.tables]

    def estimate(self, solution: Solution, reasons: Mapping[str, Mapping[str, str]]) -> Estimate:
        """Return a plan's time and memory, on the ranks of all groups."""
        tables, loads = solution
        arrays, ranks = self.model.arrays, self.topology.world_size
        pieces = join_pieces(tables)
        rows, replicated = pieces["stop"] - pieces["start"], pieces["route"] == w.REPLICATED

        def by_rank(line: Floats) -> Floats:
            held = rows * (line[0, pieces["table"]] + line[1, pieces["table"]] * pieces["width"])
            return np.bincount(pieces["rank"], held * ~replicated, ranks) + held[replicated].sum()

        weights, state = by_rank(arrays.held_weights), by_rank(arrays.held_state)
        buffers = self.room_bytes - loads.free_bytes - weights - state + self.common_buffer_bytes
        seconds = loads.stage_seconds().sum(axis=0).clip(min=0).round(12).tolist()
        replicas, host_size = self.replication or (1, self.topology.host_size)
        stages = zip(self.model.stages, seconds, strict=True)
        return Estimate(
            step_seconds=loads.seconds(),
            # A hand-written plan may overflow the memory that the bound respects.
            lower_bound_seconds=min(self.bound_s, loads.seconds()),
            stage_seconds={stage: tuple(own) * replicas for stage, own in stages},
            weight_bytes=tuple(map(round, weights.tolist())) * replicas,
            state_bytes=tuple(map(round, state.tolist())) * replicas,
            buffer_bytes=tuple(map(round, buffers.tolist())) * replicas,
            dense_bytes=self.dense_bytes,
            capacity_bytes=self.capacity_bytes * replicas,
            reserve=self.reserve,
            profile=self.profile.name,
            reasons=reasons,
            caveat=self.profile.caveat(spans_hosts=host_size < replicas * ranks),
        )

    def _priced(self, model: CostModel, pieces: Records, counts: list[int]) -> Solution:
        tables, loads = price_pieces(model, pieces, np.array(counts)), Loads(model, self.room_bytes)
        for placed in tables:
            loads.add(placed)
        return Solution(tables, loads)

    def _table_plan(self, placed: PlacedTable) -> TablePlan:
        table, records = self.workloads[placed.table].table, placed.pieces.tolist()
        if placed.is_replicated:
            whole = range(table.rows), range(table.dim)
            shards = [Shard(rank, *whole) for rank in range(self.topology.world_size)]
        else:
            shards = [
                Shard(rank, range(start, stop), range(column, column + width))
                for _, _, start, stop, column, width, rank in records
            ]
        route, ratio = w.ROUTES[records[0][1]], self.workloads[placed.table].cache_ratio
        return TablePlan(table.name, table.rows, table.dim, tuple(shards), route, ratio)


def _records(table: int, plan: TablePlan) -> list[tuple[int, ...]]:
    """Return `PIECE` records. Like the runtime, split each piece at every row edge."""
    if plan.is_replicated:
        return [(table, w.REPLICATED, 0, plan.num_embeddings, 0, plan.embedding_dim, 0)]
    pieces, route = plan.pieces(), w.ROUTES.index(plan.route)
    edges = sorted({edge for p in pieces.values() for edge in (p.rows.start, p.rows.stop)})
    return [
        (table, route, start, stop, piece.cols[0].start, piece.width, rank)
        for rank, piece in pieces.items()
        for start, stop in pairwise(
            edges[bisect_left(edges, piece.rows.start) : bisect_left(edges, piece.rows.stop) + 1]
        )
    ]
