"""Initial plans: the pieces of each table's sharding option are placed greedily, largest first."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from planner.cost import work as w
from planner.cost.loads import Loads, PlacedTable, Solution
from planner.cost.model import CostModel
from planner.cost.workload import Floats, Ints, Records
from planner.search.enumerator import (
    all_options,
    allowed_ranks,
    balance_rows,
    build_pieces,
    fit_columns,
)
from planner.search.proposals import Proposer

# Fewer equal tables are placed faster one by one.
_MIN_DEALT = 4


class NoRoom(NamedTuple):
    """The table that found no room, and the load of those placed and of the others' buffers."""

    table: int
    loads: Loads


class GreedyPartitioner:
    """Builds the initial plans of one problem."""

    def __init__(self, model: CostModel, room_bytes: Floats) -> None:
        self.model, self.room_bytes, self.proposer = model, room_bytes, Proposer(model, room_bytes)

    def fast_solutions(self, tries: int) -> Iterator[Solution]:
        """Yield the plans that fit, among the first `tries` that are chosen for speed."""
        fitted = dict[bytes, bool]()
        for choices in self.proposer.proposals():
            for choice in choices:
                if (key := choice.tobytes()) not in fitted:
                    solution = self._place(self.proposer.chosen(choice))
                    fitted[key] = isinstance(solution, Solution)
                    yield from [solution] if isinstance(solution, Solution) else []
                    if len(fitted) >= tries:
                        return
                if fitted[key]:
                    break

    def compact_solution(self) -> Solution | NoRoom:
        """Return a plan chosen to fit, however slow, or else the table that found no room."""
        options = self.proposer.options
        smallest = self.proposer.least(
            "total_bytes", options["piece_bytes"] <= self.room_bytes.max()
        )
        finest = self.proposer.least("piece_bytes", options["route"] == w.ROWS)
        # The emptiest rank first leaves room for wide tables; the fullest first, for large ones.
        first = self._place(smallest, memory_weight=1e6)
        if isinstance(first, NoRoom) and self.has_enough_memory:
            for chosen, memory_weight in ((smallest, -1e6), (finest, 1e6)):
                if isinstance(other := self._place(chosen, memory_weight=memory_weight), Solution):
                    return other
        return first

    @property
    def has_enough_memory(self) -> bool:
        """Whether the ranks together have the least memory needed. Without it no plan can fit."""
        return bool(self.proposer.min_bytes <= self.room_bytes.sum())

    def _place(self, options: Records, memory_weight: float | None = None) -> Solution | NoRoom:
        model, tables = self.model, build_pieces(self.model, options)
        loads, replaced = Loads(model, self.room_bytes), set[int]()
        # Tables of one class and option have the same pieces, and are placed together.
        key = np.c_[model.arrays.first_alike, options["route"], options["pieces"]]
        order = np.lexsort(key.T)
        runs = np.split(order, np.flatnonzero(np.diff(key[order], axis=0).any(axis=1)) + 1)
        mean = np.zeros_like(loads.base)
        for first, count in ((each[0], len(each)) for each in runs):
            loads.add_base(tables[first], count)
            mean[loads.slots_of(first)] += count * tables[first].extra.sum(axis=0) * model.reach
        fullness = float(options["total_bytes"].sum() / max(self.room_bytes.sum(), 1))
        weights = load_weights(loads, mean, memory_weight or min(fullness, 1) ** 4)
        for run, part in self._in_order(options, runs, for_speed=memory_weight is None):
            are_whole = len(run) >= _MIN_DEALT and options["pieces"][run[0]] == 1
            dealt = _deal(loads, tables[run[0]], len(run), weights) if are_whole else []
            for table, rank in zip(run, dealt, strict=False):
                tables[table].pieces["rank"] = rank
            for table in run[len(dealt) :]:
                if table in replaced:
                    continue
                placed, done = tables[table], slice(part.start or 0)
                if found := _assign_ranks(loads, placed, options[table], weights, part):
                    loads.add_extra(table, found.pieces["rank"][part], found.extra[part])
                else:
                    loads.add_base(placed, -1)
                    loads.add_extra(table, placed.pieces["rank"][done], -placed.extra[done])
                    if not (found := self._place_otherwise(loads, table, weights)):
                        return NoRoom(table, loads)
                    loads.add(found)
                    replaced.add(table)
                tables[table] = found
        return Solution(tables, loads)

    def _in_order(
        self, options: Records, runs: list[Ints], *, for_speed: bool
    ) -> Iterator[tuple[list[int], slice]]:
        """Yield runs of equal tables and which of their pieces to place, the largest first."""
        options = options[[run[0] for run in runs]]
        workloads = [self.model.arrays.workloads[table] for table in options["table"].tolist()]
        size = options["piece_bytes"] / max(self.room_bytes.max(), 1)
        if for_speed:
            size = np.maximum(
                size, (options["sizes"] / self.proposer.means.max(axis=0)).max(axis=1)
            )
        # Tables with few places to go come first, and those that can fill any gap last.
        is_pinned = np.array([each.constraints.ranks is not None for each in workloads])
        goes_last = np.array([not for_speed and each.allows("row_wise") for each in workloads])
        # A short range has a turn of its own, so that it takes no rank from a larger piece.
        has_short = options["last"] < 1
        turns = np.append(np.arange(len(runs)), np.flatnonzero(has_short))
        size = np.append(size, (size * options["last"])[has_short])
        keys = goes_last[turns], ~is_pinned[turns], options["route"][turns] != w.REPLICATED
        for turn in np.lexsort([-size, *keys]).tolist():
            part = slice(-1, None) if turn >= len(runs) else slice(-1 if has_short[turn] else None)
            yield runs[turns[turn]].tolist(), part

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
    loads: Loads, placed: PlacedTable, option: Records, weights: Floats, part: slice = slice(None)
) -> PlacedTable | None:
    """Return the table with a `part` of its pieces on the idlest ranks that have room, or `None`.

    Its base is in `loads`, and so are the pieces before that part.
    """
    model, slots, free = loads.model, loads.slots_of(placed.table), loads.free_bytes
    if placed.is_replicated:
        return placed if free.min() >= 0 else None
    size, state = model.host_size, loads.extra[slots]
    state[-1] = -free
    # A rank whose request buffers overflow can fit only by owning a piece, which saves them.
    is_short = free < 0
    free = np.where(allowed_ranks(model, placed.table), free, -np.inf)
    slopes, ranks = placed.extra * weights[slots], placed.pieces["rank"].tolist()
    pieces = np.arange(len(ranks))[part]
    free[ranks[: pieces[0]]] = -np.inf
    if option["on_one_host"]:
        fits = free >= placed.extra[:, -1].max()
        scores = (slopes[0] @ state).reshape(-1, size).sum(axis=1)
        scores[fits.reshape(-1, size).sum(axis=1) < len(ranks)] = np.inf
        free[np.arange(model.ranks) // size != scores.argmin()] = -np.inf
    for piece in pieces[np.argsort(-placed.extra[part, -1], kind="stable")].tolist():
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
    if (placed.extra[part] == placed.extra[pieces[0]]).all():
        ranks[part] = sorted(ranks[part])
    return placed.on(ranks)


def _deal(loads: Loads, placed: PlacedTable, count: int, weights: Floats) -> list[int]:
    """Add up to `count` equal one-piece tables, whose base is in `loads`; return their ranks.

    They go about where `_assign_ranks` would put them. A rank's score rises by the same step with
    each one it takes, so the lowest scores of all ranks can be listed at once.
    """
    model, slots, free = loads.model, loads.slots_of(placed.table), loads.free_bytes
    if placed.is_replicated or free.min() < 0:
        return []
    extra, state = placed.extra[0], loads.extra[slots]
    state[-1] = -free
    slope, turns = extra * weights[slots], np.arange(min(count, 8 + 4 * count // model.ranks))
    scores = (slope @ state)[:, None] + turns * (slope * extra)[~model.on_host].sum()
    fits = ((turns + 1) * extra[-1] <= free[:, None]) & allowed_ranks(model, placed.table)[:, None]
    scores = np.where(fits, scores, np.inf).reshape(-1, model.host_size * len(turns))
    on_host = scores.argsort(axis=1, kind="stable").argsort(axis=1)
    scores = (scores + on_host * (slope * extra)[model.on_host].sum()).ravel()
    ranks = np.sort(scores.argsort(kind="stable")[: min(count, fits.sum())]) // len(turns)
    loads.add_extra(placed.table, ranks, np.tile(extra, (len(ranks), 1)))
    return ranks.tolist()
