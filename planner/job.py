"""One planning problem: tables, ranks and prices. It translates between plans and the model."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from planner.cost import work as w
from planner.cost.demand import Demand, Demands, Floats, Records
from planner.cost.loads import Loads, Placed, price_pieces
from planner.cost.model import PIECE, STAGES, CostModel
from planner.estimate import Estimate
from planner.placement import Shard, TablePlan
from planner.profiles import Profile
from planner.search.bound import lower_bound_seconds
from planner.search.packing import Packing
from planner.topology import Topology


@dataclass(frozen=True)
class Job:
    """All that a plan depends on.

    Attributes:
        buffer_bytes: What to count for each rank's buffers, or `None` to model them.
    """

    demands: Sequence[Demand]
    topology: Topology
    profile: Profile
    batch_size: int
    reserve: float = 0
    dense_bytes: int = 0
    buffer_bytes: int | None = None

    @cached_property
    def model(self) -> CostModel:
        """The job's prices."""
        demands = Demands(self.demands, self.batch_size, self.topology.world_size)
        counts_buffers = self.buffer_bytes is None
        return CostModel(demands, self.topology, self.profile, counts_buffers=counts_buffers)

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
        """The time that no plan beats."""
        return lower_bound_seconds(self.model, self.room_bytes)

    def pack(self, plans: Sequence[TablePlan]) -> Packing:
        """Return the model's view of a plan for each table."""
        records = [_records(table, plan) for table, plan in enumerate(plans)]
        pieces = np.array([record for own in records for record in own], PIECE)
        return self._priced(self.model, pieces, [len(own) for own in records])

    def reprice(self, packing: Packing, profile: Profile) -> float:
        """Return the time of a plan's step under another profile."""
        model = CostModel(self.model.demands, self.topology, profile)
        pieces = [placed.pieces for placed in packing.tables]
        return self._priced(model, np.concatenate(pieces), list(map(len, pieces))).loads.seconds()

    def unpack(self, packing: Packing) -> list[TablePlan]:
        """Return a plan for each table."""
        return [self._table_plan(placed) for placed in packing.tables]

    def estimate(self, packing: Packing, reasons: Mapping[str, Mapping[str, str]]) -> Estimate:
        """Return the figures of a plan."""
        tables, loads = packing
        demands, ranks = self.model.demands, self.topology.world_size
        pieces = np.concatenate([placed.pieces for placed in tables])
        rows, copied = pieces["stop"] - pieces["start"], pieces["route"] == w.COPY

        def by_rank(line: Floats) -> Floats:
            held = rows * (line[0, pieces["table"]] + line[1, pieces["table"]] * pieces["width"])
            return np.bincount(pieces["rank"], held * ~copied, ranks) + held[copied].sum()

        weights, state = by_rank(demands.held_weights), by_rank(demands.held_state)
        buffers = self.room_bytes - loads.free_bytes - weights - state + self.common_buffer_bytes
        seconds = loads.stage_seconds().sum(axis=0).clip(min=0).round(12).tolist()
        return Estimate(
            step_seconds=loads.seconds(),
            # A hand-written plan may overflow the memory that the bound respects.
            lower_bound_seconds=min(self.bound_s, loads.seconds()),
            stage_seconds=dict(zip(STAGES, map(tuple, seconds), strict=True)),
            weight_bytes=tuple(map(round, weights.tolist())),
            state_bytes=tuple(map(round, state.tolist())),
            buffer_bytes=tuple(map(round, buffers.tolist())),
            dense_bytes=self.dense_bytes,
            capacity_bytes=self.capacity_bytes,
            reserve=self.reserve,
            profile=self.profile.name,
            reasons=reasons,
        )

    def _priced(self, model: CostModel, pieces: Records, counts: list[int]) -> Packing:
        tables, loads = price_pieces(model, pieces, np.array(counts)), Loads(model, self.room_bytes)
        for placed in tables:
            loads.add(placed)
        return Packing(tables, loads)

    def _table_plan(self, placed: Placed) -> TablePlan:
        table, records = self.demands[placed.table].table, placed.pieces.tolist()
        if placed.is_copied:
            whole = range(table.rows), range(table.dim)
            shards = [Shard(rank, *whole) for rank in range(self.topology.world_size)]
        else:
            shards = [
                Shard(rank, range(start, stop), range(column, column + width))
                for _, _, start, stop, column, width, rank in records
            ]
        route, ratio = w.ROUTES[records[0][1]], self.demands[placed.table].cache_ratio
        return TablePlan(table.name, table.rows, table.dim, tuple(shards), route, ratio)


def _records(table: int, plan: TablePlan) -> list[tuple[int, ...]]:
    """Return `PIECE` records. Like the runtime, cut each piece at every row edge of its table."""
    if plan.is_replicated:
        return [(table, w.COPY, 0, plan.num_embeddings, 0, plan.embedding_dim, 0)]
    pieces, route = plan.pieces(), w.ROUTES.index(plan.route)
    edges = sorted({edge for p in pieces.values() for edge in (p.rows.start, p.rows.stop)})
    return [
        (table, route, start, stop, piece.cols[0].start, piece.width, rank)
        for rank, piece in pieces.items()
        for start, stop in pairwise(
            edges[bisect_left(edges, piece.rows.start) : bisect_left(edges, piece.rows.stop) + 1]
        )
    ]
