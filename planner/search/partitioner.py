"""Initial plans: choose each table's sharding option, then place tables greedily, largest first."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from planner.cost import work as w
from planner.cost.loads import Loads, PlacedTable, Solution
from planner.cost.model import CostModel
from planner.cost.workload import Flags, Floats, Ints, Records
from planner.search.enumerator import (
    all_options,
    allowed_ranks,
    balance_rows,
    build_pieces,
    enumerate_options,
    fit_columns,
)

# Limits on a piece's size, in mean loads of a rank, each with the penalty on any excess. Small
# pieces balance well but cost more.
_SIZE_LIMITS = [(limit, 1e3) for limit in (1.02, 0.7, 0.5, 0.33, 1.4, 0.2)]
_SIZE_LIMITS += [(1, 1), (1, 0.4), (1, 0)]
# Placing takes time in proportion to tables x (ranks + 512), so the largest jobs get fewer tries.
_MAX_PLACED_CELLS = 24_000_000
# The shares of the spare memory that replicated tables may take, tried in turn.
_REPLICA_BUDGETS = (0.97, 0.85, 0.6, 0.3)


class NoRoom(NamedTuple):
    """The table that found no room, and the load of those placed and of the others' buffers."""

    table: int
    loads: Loads


class GreedyPartitioner:
    """Builds the initial plans of one problem.

    Attributes:
        options: Every table's sharding options that are worth trying first.
    """

    def __init__(self, model: CostModel, room_bytes: Floats) -> None:
        self.model, self.room_bytes = model, room_bytes
        tables, collection = np.arange(len(model.arrays)), model.arrays.collection
        options = self._enumerate(np.ones_like(tables))
        cheapest = options[self._best(options["price"], options["route"] != w.REPLICATED)]
        # A rank's mean load from each table's collection, which has its own exchanges to wait for.
        total_s = np.bincount(collection, cheapest["pieces"] * cheapest["size"])
        self._mean_s = total_s[collection] / model.ranks + 1e-30
        by_work = cheapest["size"] / self._mean_s / min(limit for limit, _ in _SIZE_LIMITS)
        by_memory = cheapest["piece_bytes"] / max(float(np.median(room_bytes)), 1)
        splits = np.ceil(np.maximum(1.5 * by_work, 2 * by_memory)).clip(max=model.ranks)
        if (max_pieces := cheapest["pieces"] * splits).max() > 4:
            self._enumerate(max_pieces.astype(np.int64))

    def fast_solutions(self) -> Iterator[Solution]:
        """Yield the plans that fit, among those chosen for speed."""
        options, fitted = self.options, dict[bytes, bool]()
        no_norms = (options["col_parts"] == 1) | ~self.model.arrays.needs_norms[options["table"]]
        max_tries = max(_MAX_PLACED_CELLS // (len(self._starts) * (self.model.ranks + 512)), 2)
        for allowed, (limit, penalty) in product((no_norms, np.ones_like(no_norms)), _SIZE_LIMITS):
            for chosen in self._proposals(limit, penalty, allowed):
                if (key := chosen.tobytes()) not in fitted:
                    if len(fitted) >= max_tries:
                        return
                    solution = self._place(options[chosen])
                    fitted[key] = isinstance(solution, Solution)
                    yield from [solution] if isinstance(solution, Solution) else []
                if fitted[key]:
                    break

    def compact_solution(self) -> Solution | NoRoom:
        """Return a plan chosen to fit, however slow, or else the table that found no room."""
        options, fits = self.options, self.options["piece_bytes"] <= self.room_bytes.max()
        smallest = options[self._best(options["total_bytes"], fits)]
        finest = options[self._best(options["piece_bytes"], options["route"] == w.ROWS)]
        # The emptiest rank first leaves room for wide tables; the fullest first, for large ones.
        first = self._place(smallest, memory_weight=1e6)
        if isinstance(first, NoRoom) and self.has_enough_memory:
            for chosen, memory_weight in ((smallest, -1e6), (finest, 1e6)):
                if isinstance(other := self._place(chosen, memory_weight=memory_weight), Solution):
                    return other
        return first

    @property
    def min_bytes(self) -> float:
        """The memory of all tables and their buffers, each under its smallest option."""
        return float(np.minimum.reduceat(self.options["total_bytes"], self._starts).sum())

    @property
    def has_enough_memory(self) -> bool:
        """Whether the ranks together have `min_bytes`. Without them no plan can fit."""
        return bool(self.min_bytes <= self.room_bytes.sum())

    def _enumerate(self, max_pieces: Ints) -> Records:
        self.options = enumerate_options(self.model, np.arange(len(max_pieces)), max_pieces)
        self._starts = np.flatnonzero(np.diff(self.options["table"], prepend=-1))
        return self.options

    def _best(self, values: Floats, *preferences: Flags) -> Ints:
        """Return each table's option of least value. Preferences count first, in their order."""
        keys = [values, *(~each for each in reversed(preferences)), self.options["table"]]
        return np.lexsort(keys)[self._starts]

    def _proposals(self, limit: float, penalty: float, allowed: Flags) -> Iterator[Ints]:
        """Yield an option for every table: first replicating all tables that gain, then fewer."""
        options, room = self.options, self.room_bytes
        is_replica = options["route"] == w.REPLICATED
        fits = options["piece_bytes"] <= 0.97 * np.median(room)
        excess = (options["size"] - limit * self._mean_s[options["table"]]).clip(min=0)
        prices = np.where(fits, options["price"] + penalty * excess, 1e9 + options["piece_bytes"])
        sharded = self._best(prices, ~is_replica, fits, allowed)
        replica = self._best(prices, is_replica)
        saved_s = options["price"][sharded] - options["price"][replica]
        gain = np.where(is_replica[replica], saved_s, 0)
        cost = (options["total_bytes"][replica] - options["total_bytes"][sharded]).clip(min=1)
        order = np.flatnonzero(gain > 1e-15)
        order = order[np.argsort(-gain[order] / cost[order], kind="stable")]
        spare = min(room.sum() - options["total_bytes"][sharded].sum(), room.min() * len(room))
        for budget in _REPLICA_BUDGETS:
            chosen, left = sharded.copy(), budget * spare
            for table, size in zip(order.tolist(), cost[order].tolist(), strict=True):
                if size <= left:
                    chosen[table], left = replica[table], left - size
            yield chosen

    def _place(self, options: Records, memory_weight: float | None = None) -> Solution | NoRoom:
        model, tables = self.model, build_pieces(self.model, options)
        loads, workloads = Loads(model, self.room_bytes), model.arrays.workloads
        mean = np.zeros_like(loads.base)
        for index, placed in enumerate(tables):
            loads.add_base(placed)
            mean[loads.slots_of(index)] += placed.extra.sum(axis=0) * model.reach
        fullness = float(options["total_bytes"].sum() / max(self.room_bytes.sum(), 1))
        weights = load_weights(loads, mean, memory_weight or min(fullness, 1) ** 4)
        memory_share = options["piece_bytes"] / max(self.room_bytes.max(), 1)
        work_share = options["size"] / self._mean_s.max() * (memory_weight is None)
        # Tables with few places to go come first, and those that can fill any gap last.
        is_pinned = np.array([each.constraints.ranks is not None for each in workloads])
        goes_last = [each.allows("row_wise") and memory_weight is not None for each in workloads]
        keys = [-np.maximum(work_share, memory_share), np.array(goes_last), ~is_pinned]
        for table in np.lexsort([*keys, options["route"] != w.REPLICATED]).tolist():
            found = _assign_ranks(loads, tables[table], options[table], weights)
            loads.add_base(tables[table], -1)
            found = found or self._place_otherwise(loads, table, weights)
            if found is None:
                return NoRoom(table, loads)
            tables[table] = found
            loads.add(found)
        return Solution(tables, loads)

    def _place_otherwise(self, loads: Loads, table: int, weights: Floats) -> PlacedTable | None:
        """Return the cheapest way found to place a table whose chosen option has no room."""
        options, found = all_options(self.model, table), list[PlacedTable]()
        free = np.sort(loads.free_bytes)[::-1]
        fits = options["piece_bytes"] <= free[options["pieces"] - 1]
        even = options[fits & ((options["route"] != w.REPLICATED) | (len(options) == 1))]
        for option in even[np.argsort(even["price"], kind="stable")][:8, None]:
            if found := list(place_options(loads, option, weights)):
                break
        found = found + balance_rows(loads, table, weights, [2]) or fit_columns(loads, table)
        return min(found, key=lambda placed: _mean_seconds(loads, placed), default=None)


def _mean_seconds(loads: Loads, placed: PlacedTable) -> float:
    mean = placed.base + placed.extra.sum(axis=0) * loads.model.reach
    return float(loads.model.stage_max(mean[:-1]).sum())


def load_weights(loads: Loads, mean_extra: Floats, memory_weight: float) -> Floats:
    """Return a weight for each slot, such that a small weighted sum of squared loads is good.

    The closer a resource is to being its stage's busiest, the more it counts.

    Args:
        mean_extra: `[slots]`: the mean over ranks of `loads.extra`, once every table is placed.
        memory_weight: How much a mean rank's memory counts, against its own work in all stages.
    """
    shape, stage = loads.slots.shape, loads.model.stage
    means, scale = (loads.base + mean_extra).reshape(shape), np.abs(mean_extra).reshape(shape)
    busiest = loads.model.stage_max(means[:, :-1], axis=1)[:, stage]
    weights = np.zeros(shape)
    weights[:, :-1] = (means[:, :-1] / (busiest + 1e-30)) ** 2
    seconds = float((weights * scale).sum()) + 1e-30
    weights[0, -1] = memory_weight * seconds / (scale[0, -1] + 1)
    return np.divide(weights, scale, out=np.zeros(shape), where=scale > 0).ravel()


def place_options(loads: Loads, options: Records, weights: Floats) -> Iterator[PlacedTable]:
    """Yield each option that has room, on the idlest ranks. Their table is not in `loads`."""
    tables = build_pieces(loads.model, options) if len(options) else []
    for option, placed in zip(options, tables, strict=True):
        loads.add_base(placed)
        found = _assign_ranks(loads, placed, option, weights)
        loads.add_base(placed, -1)
        if found:
            yield found


def _assign_ranks(
    loads: Loads, placed: PlacedTable, option: Records, weights: Floats
) -> PlacedTable | None:
    """Return the pieces on the idlest ranks that have room, or `None`. Their base is in `loads`."""
    model, slots, free = loads.model, loads.slots_of(placed.table), loads.free_bytes
    if placed.is_replicated:
        return placed if free.min() >= 0 else None
    size, state = model.host_size, loads.extra[slots]
    state[-1] = -free
    # A rank whose request buffers overflow can fit only by owning a piece, which saves them.
    is_short = free < 0
    free = np.where(allowed_ranks(model, placed.table), free, -np.inf)
    slopes, ranks = placed.extra * weights[slots], [0] * len(placed.pieces)
    if option["on_one_host"]:
        fits = free >= placed.extra[:, -1].max()
        scores = (slopes[0] @ state).reshape(-1, size).sum(axis=1)
        scores[fits.reshape(-1, size).sum(axis=1) < len(ranks)] = np.inf
        free[np.arange(model.ranks) // size != scores.argmin()] = -np.inf
    for piece in np.argsort(-placed.extra[:, -1], kind="stable").tolist():
        scores = np.where(free >= placed.extra[piece, -1], slopes[piece] @ state, np.inf)
        rank = ranks[piece] = int(scores.argmin())
        if scores[rank] == np.inf:
            return None
        free[rank], is_short[rank] = -np.inf, False
        if size < model.ranks and len(ranks) > 1:
            host = slice(rank - rank % size, rank - rank % size + size)
            state[:, host] += (placed.extra[piece] * model.on_host)[:, None]
    if is_short.any():
        return None
    # Equal pieces read best in rank order.
    return placed.on(sorted(ranks) if (placed.extra == placed.extra[0]).all() else ranks)
