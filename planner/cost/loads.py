"""The load that the pieces placed so far put on every rank."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from planner.cost import work as w
from planner.cost.model import PIECE, STAGES, CostModel
from planner.cost.workload import Floats, Ints, Records


@dataclass(frozen=True, slots=True)
class PlacedTable:
    """One table's `PIECE` records, and what they cost.

    Attributes:
        base: `[resources]`: the load that they put on every rank.
        extra: `[pieces, resources]`: what each puts on its owner besides.
    """

    pieces: Records
    base: Floats
    extra: Floats
    shares_norms: bool

    @property
    def table(self) -> int:
        """The table's number."""
        return int(self.pieces["table"][0])

    @property
    def is_replicated(self) -> bool:
        """Whether every rank holds the whole table."""
        return bool(self.pieces["route"][0] == w.REPLICATED)

    def on(self, ranks: Ints | list[int]) -> "PlacedTable":
        """Return the same pieces on other ranks."""
        pieces = self.pieces.copy()
        pieces["rank"] = ranks
        return PlacedTable(pieces, self.base, self.extra, self.shares_norms)


def join_pieces(tables: Sequence[PlacedTable]) -> Records:
    """Return a copy of all the tables' `PIECE` records, in order."""
    # `np.concatenate` compares the fields of each array's type, which takes twenty times as long.
    return np.frombuffer(bytearray().join(each.pieces.tobytes() for each in tables), PIECE)


def price_pieces(model: CostModel, pieces: Records, counts: Ints) -> list[PlacedTable]:
    """Return consecutive runs of `counts` pieces, each with its cost."""
    work, starts = model.work_of(pieces), np.cumsum(counts) - counts
    base, extra = model.loads(work, pieces["route"])
    bases, norms = np.add.reduceat(base, starts), np.maximum.reduceat(work[w.SHARES_NORMS], starts)
    spans = zip(starts.tolist(), (starts + counts).tolist(), bases, norms.tolist(), strict=True)
    return [PlacedTable(pieces[a:b], own, extra[a:b], bool(shares)) for a, b, own, shares in spans]


class Loads:
    """Seconds and bytes on every resource of every rank. A host's are repeated for its ranks.

    Each collection has its own exchanges, and so its own *slots*, one a resource. All share those
    of memory, and of the update that ends the backward pass.

    Attributes:
        slots: `[collections, resources]`.
        base: `[slots]`: the load on every rank.
        extra: `[slots, ranks]`: each rank's load besides.
    """

    def __init__(self, model: CostModel, room_bytes: Floats) -> None:
        self.model, self.room_bytes = model, room_bytes
        resources, collections = len(model.on_host), len(model.arrays.paths)
        self.slots = np.arange(collections * resources).reshape(collections, resources)
        shared = np.append(model.stage >= STAGES.index("norms"), True)
        self.slots[:, shared] = self.slots[0, shared]
        self.base = np.zeros(self.slots.size)
        self.extra = np.zeros((self.slots.size, model.ranks))
        self.norm_sharers = 0
        self._memory = resources - 1

    def copy(self) -> "Loads":
        """Return an independent copy."""
        twin = copy.copy(self)
        twin.base, twin.extra = self.base.copy(), self.extra.copy()
        return twin

    def slots_of(self, table: int) -> Ints:
        """Return the slot of each resource that a table loads."""
        return self.slots[self.model.arrays.collection[table]]

    @property
    def free_bytes(self) -> Floats:
        """Each rank's memory that is left, which is negative if it overflows."""
        return self.room_bytes - self.base[self._memory] - self.extra[self._memory]

    def add(self, placed: PlacedTable, sign: int = 1) -> None:
        """Add a table's whole load, or with a sign of -1 take it away."""
        self.add_base(placed, sign)
        self.add_extra(placed.table, placed.pieces["rank"], sign * placed.extra)

    def add_all(self, tables: Sequence[PlacedTable], sign: int = 1) -> None:
        """Do what `add` does, for many tables of one collection."""
        table, extra = tables[0].table, np.concatenate([placed.extra for placed in tables])
        self.base[self.slots_of(table)] += sign * np.sum([placed.base for placed in tables], axis=0)
        self.norm_sharers += sign * sum(placed.shares_norms for placed in tables)
        self.add_extra(table, join_pieces(tables)["rank"], sign * extra)

    def add_base(self, placed: PlacedTable, times: int = 1) -> None:
        """Add the part of a table's load that does not depend on its ranks."""
        self.base[self.slots_of(placed.table)] += times * placed.base
        self.norm_sharers += times * placed.shares_norms

    def add_extra(self, table: int, ranks: Ints, extra: Floats) -> None:
        """Add `[pieces, resources]` to the pieces' owners."""
        slots, size, on_host = self.slots_of(table), self.model.host_size, self.model.on_host
        if len(ranks) > 4:
            self.extra[slots] += self.spread(ranks, extra)
            return
        for rank, own in zip(ranks.tolist(), extra, strict=True):
            first = rank - rank % size
            self.extra[slots, rank] += own * ~on_host
            self.extra[slots[on_host], first : first + size] += own[on_host, None]

    def spread(self, ranks: Ints, extra: Floats) -> Floats:
        """Return `[resources, ranks]` for `extra`, `[pieces, resources]`, on these owners."""
        model, size = self.model, self.model.host_size
        cells = ranks[:, None] + model.ranks * np.arange(extra.shape[1])
        sums = np.bincount(cells.ravel(), extra.ravel(), model.ranks * extra.shape[1])
        spread = sums.astype(np.float64, copy=False).reshape(-1, model.ranks)
        if size < model.ranks:
            hosts = spread[model.on_host].reshape(-1, model.ranks // size, size)
            spread[model.on_host] = hosts.sum(axis=2).repeat(size, axis=1)
        return spread

    def stage_seconds(self) -> Floats:
        """Return `[collections, stages, ranks]`: the time of each rank's busiest resource."""
        loads = (self.base[:, None] + self.extra).reshape(*self.slots.shape, -1)
        return self.model.stage_max(loads[:, :-1], axis=1)

    def seconds(self) -> float:
        """Return the time of a step."""
        peaks = (self.base + self.extra.max(axis=1)).reshape(self.slots.shape)
        return self._step_seconds(peaks) + self.model.fixed_s

    def seconds_around(self, table: int) -> float:
        """Return the time of the stages that a table takes part in."""
        slots = self.slots_of(table)
        return self._step_seconds((self.base[slots] + self.extra[slots].max(axis=1))[None])

    def _step_seconds(self, peaks: Floats) -> float:
        stages = self.model.stage_max(peaks[:, :-1], axis=1)
        return float(stages.sum()) + self.model.norms_s * (self.norm_sharers > 0)


class Solution(NamedTuple):
    """Every table's pieces, by table number, and their load."""

    tables: list[PlacedTable]
    loads: Loads

    def seconds(self) -> float:
        """Return the time of a step."""
        return self.loads.seconds()
