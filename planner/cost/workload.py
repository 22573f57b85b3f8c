"""Each table's workload in one step: its lookups, and the memory of its rows."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, fields
from operator import attrgetter
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from planner.spec.buckets import BUCKET_ROWS, DYNAMIC_ROW_BYTES
from planner.spec.constraints import ParameterConstraints
from planner.spec.ids import IdStatistics, expected_distinct
from planner.spec.tables import (
    SLOT_BYTES,
    Table,
    needs_row_norms,
    row_bytes,
    state_row_bytes,
    state_tensors,
)

Floats: TypeAlias = NDArray[np.float64]
Ints: TypeAlias = NDArray[np.int64]
Flags: TypeAlias = NDArray[np.bool_]
Records: TypeAlias = NDArray[Any]

# A table's features are priced in at most this many groups, by their ids a sample.
_FEATURE_GROUPS = 4
_ALL_BUT_NAME = attrgetter(*(field.name for field in fields(Table) if field.name != "name"))


@dataclass(frozen=True, slots=True)
class Workload:
    """A table with its optimizer, constraints and id statistics."""

    table: Table
    optimizer: str
    constraints: ParameterConstraints
    statistics: IdStatistics | None
    cache_ratio: float | None = None

    def distinct_among(self, draws: float) -> float:
        """Return the expected distinct ids among `draws`."""
        if self.statistics:
            return self.statistics.distinct_among(draws)
        return expected_distinct(self.table.rows, draws)

    def allows(self, layout: str) -> bool:
        """Whether the table's constraints allow a layout."""
        return layout in (self.constraints.sharding_types or [layout])

    def state_row_bytes(self, width: int) -> int:
        """Return the optimizer state of one row of `width` columns."""
        return state_row_bytes(self.optimizer, width) if self.table.trained else 0


class WorkloadArrays:
    """All tables' workloads, as arrays with one entry a table.

    Attributes:
        ids: The ids that one rank looks up; `distinct` of them differ.
        touched: The distinct ids of one group's `world_size` ranks; `updated`, of all `replicas`.
        group_bags: `[groups, tables]`: one rank's non-empty bags, of `group_lengths` ids each.
        outputs: The vectors that one rank gets back.
        stored: `[2, tables]`: a row's bytes are `stored[0] + stored[1] * width`; likewise `state`.
            That is exact but for a column shard that ends within a byte of INT4 or INT2 codes.
        held: Likewise, the device memory of a row: `held_weights` and `held_state`, which for a
            cached table are only a share of the above. A dynamic table's ids and stamps count as
            weights.
        table_bytes: The device memory of the whole table, with its optimizer state.
        unfused: Whether the gradient is stored before it is applied, under any layout.
        needs_norms: Whether the optimizer needs the norm of each whole row.
        first_alike: The first table that differs from this one in nothing but its name. Tables that
            have the same one are a *class*, and the search does their common work once.
    """

    def __init__(
        self, workloads: Sequence[Workload], batch_size: int, world_size: int, replicas: int = 1
    ) -> None:
        self.workloads, self.batch_size, self.replicas = workloads, batch_size, replicas
        tables = [workload.table for workload in workloads]
        self.paths = list(dict.fromkeys(table.path for table in tables))
        numbers = {path: number for number, path in enumerate(self.paths)}
        self.collection = np.array([numbers[table.path] for table in tables])
        self.rows, self.dim, self.pooled, self.weighted, self.trained = (
            np.array([getattr(table, name) for table in tables])
            for name in ("rows", "dim", "pooled", "weighted", "trained")
        )
        self.dynamic = np.array([table.dynamic for table in tables])
        self.row_units = np.array([table.row_units for table in tables])
        self.features = np.array([len(table.ids_per_sample) for table in tables])
        self.ids = batch_size * np.array([float(sum(table.ids_per_sample)) for table in tables])
        self.distinct, self.touched = self._distinct_ids(1), self._distinct_ids(world_size)
        self.updated = self._distinct_ids(replicas * world_size) if replicas > 1 else self.touched
        self.outputs = np.where(self.pooled, batch_size * self.features, self.ids)
        slopes = np.array([table.data_type.bits / 8 for table in tables])
        whole = np.array([row_bytes(table.data_type, table.dim) for table in tables])
        self.stored = np.stack([whole - slopes * self.dim, slopes])
        at_0, at_1 = (np.array([d.state_row_bytes(w) for d in workloads], float) for w in (0, 1))
        self.state = np.stack([at_0, at_1 - at_0])
        ratios = np.array([workload.cache_ratio or np.nan for workload in workloads])
        # A step's rows that find no slot take as much room in the overflow buffer.
        shares = np.nan_to_num(np.maximum(ratios, self.updated / self.rows), nan=1)
        self.held_weights = shares * (self.stored + np.outer([SLOT_BYTES, 0], ratios > 0))
        # One bit a row says whether it has been written, for the weight and each tensor of state.
        tensors = [1 + state_tensors(d.optimizer) * d.table.trained for d in workloads]
        self.held_weights[0] += (ratios > 0) * np.array(tensors) / 8
        self.held_weights[0] += DYNAMIC_ROW_BYTES * self.dynamic
        self.held_state = shares * self.state
        self.held = self.held_weights + self.held_state
        self.table_bytes = self.rows * (self.held[0] + self.held[1] * self.dim)
        self.unfused = self.trained & [table.fused_optimizer is None for table in tables]
        self.needs_norms = self.trained & [needs_row_norms(d.optimizer) for d in workloads]
        self.has_statistics = np.array([workload.statistics is not None for workload in workloads])
        firsts: dict[Hashable, int] = {}
        self.first_alike = np.array(
            [firsts.setdefault(_class_of(each), n) for n, each in enumerate(workloads)]
        )
        self._group_features(tables)

    def __len__(self) -> int:
        return len(self.workloads)

    def held_row_bytes(self, table: Ints | int, width: Floats | Ints | int) -> Floats:
        """Return the device memory of weights and optimizer state for a row of `width` columns."""
        fixed, per_column = self.held[:, table]
        return fixed + per_column * width

    def unit_edges(self, table: Ints | int, unit: Ints) -> Ints:
        """Return what `Table.unit_edge` does, for many."""
        rows = np.where(self.dynamic[table], BUCKET_ROWS, 1) * unit
        return np.where(unit < self.row_units[table], rows, self.rows[table])

    def shares(self, table: Ints, start: Ints, stop: Ints) -> Floats:
        """Return `[2, ranges]`: each row range's share of its table's ids, and of the distinct."""
        shares = np.tile((stop - start) / self.rows[table], (2, 1))
        for index in np.flatnonzero(self.has_statistics[table] & (shares[0] < 1)).tolist():
            if known := self.workloads[table[index]].statistics:
                for kind, below in enumerate((known.ids_below, known.distinct_below)):
                    low, high = np.interp([start[index], stop[index]], known.row_edges, below)
                    shares[kind, index] = high - low
        return shares

    def _distinct_ids(self, ranks: int) -> Floats:
        pairs = zip(self.workloads, (ranks * self.ids).tolist(), strict=True)
        return np.array([workload.distinct_among(draws) for workload, draws in pairs])

    def _group_features(self, tables: Sequence[Table]) -> None:
        groups = min(int(self.features.max()), _FEATURE_GROUPS)
        self.group_bags = np.zeros((groups, len(tables)))
        self.group_lengths = np.ones((groups, len(tables)))
        for index, table in enumerate(tables):
            means = sorted(table.ids_per_sample) if table.pooled else []
            for group in range(groups):
                own = means[group * len(means) // groups : (group + 1) * len(means) // groups]
                if bags := sum(min(mean, 1) for mean in own):
                    self.group_bags[group, index] = self.batch_size * bags
                    self.group_lengths[group, index] = sum(own) / bags
        # A sequence is priced as bags of one id.
        self.group_bags[0] += self.ids * ~self.pooled


def _class_of(workload: Workload) -> Hashable:
    """Return what the tables of a class have in common. One with measured ids is alone in its."""
    table, limits = workload.table, workload.constraints
    if workload.statistics:
        return table.path, table.name
    return _ALL_BUT_NAME(table), workload.optimizer, limits, workload.cache_ratio
