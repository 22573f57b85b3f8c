"""Improving a plan by local search: resharding one table at a time, and swapping pieces."""

from collections.abc import Iterator

import numpy as np

from planner.cost.loads import Loads, PlacedTable, Solution
from planner.cost.workload import Flags, Floats, Ints, Records
from planner.search.enumerator import all_options, allowed_ranks, balance_rows
from planner.search.partitioner import load_weights, place_options

_MAX_EVEN_OPTIONS = 8
# Each try pairs this many of one busy rank's pieces with this many other pieces and idle ranks.
_OWN, _PARTNERS, _IDLE_RANKS = 6, 64, 8
_MAX_TRIES = 3000
_ONE_HOST_TYPES = {"table_row_wise", "table_column_wise"}


def reshard_tables(solution: Solution, *, tries: int, enough_s: float) -> Solution:
    """Return a plan that is no slower, after trying at most `tries` tables."""
    tables, loads = list(solution.tables), solution.loads.copy()
    seconds, tried = loads.seconds(), np.zeros(len(tables), dtype=bool)
    for _ in range(tries):
        table = _bottleneck_table(tables, loads, tried)
        if seconds <= enough_s or table is None:
            break
        tried[table] = True
        weights = load_weights(loads, loads.extra.mean(axis=1), 0)
        rest_s = seconds - loads.seconds_around(table)
        loads.add(tables[table], -1)
        # An option cannot pay if its price rises by more than all the time that balance could save.
        for placed in _candidates(loads, table, weights, tables[table], seconds - enough_s):
            loads.add(placed)
            found = rest_s + loads.seconds_around(table)
            if found < seconds * (1 - 1e-9) and loads.free_bytes.min() >= 0:
                seconds, tables[table] = found, placed
            loads.add(placed, -1)
        loads.add(tables[table])
    return Solution(tables, loads)


def _bottleneck_table(tables: list[PlacedTable], loads: Loads, tried: Flags) -> int | None:
    """Return the untried table that adds most to the peaks, weighted by their excess."""
    model, scores = loads.model, np.zeros(len(tables))
    if tried.all():
        return None
    pieces = np.concatenate([placed.pieces for placed in tables])
    extra = np.concatenate([placed.extra for placed in tables])
    state = (loads.base[:, None] + loads.extra)[loads.slots[:, :-1]]
    peaks = model.stage_max(state.max(axis=2), axis=1)[:, model.stage]
    is_peak = state >= peaks[..., None] * (1 - 1e-9)
    leads = (state - state.mean(axis=2, keepdims=True)) * is_peak
    own = leads[model.arrays.collection[pieces["table"]], :, pieces["rank"]]
    np.maximum.at(scores, pieces["table"], (own * extra[:, :-1]).sum(axis=1))
    return int(np.where(tried, -1, scores).argmax())


def _candidates(
    loads: Loads, table: int, weights: Floats, current: PlacedTable, gap_s: float
) -> Iterator[PlacedTable]:
    model, options, count = loads.model, all_options(loads.model, table), len(current.pieces)
    price = float((model.price @ model.work_of(current.pieces)).sum())
    price *= model.ranks if current.is_replicated else 1
    near = options[options["price"] <= price + gap_s]
    order = np.lexsort([near["price"], np.abs(np.log(near["pieces"] / count)) // 0.7])
    yield from place_options(loads, near[order[:_MAX_EVEN_OPTIONS]], weights)
    counts = sorted({max(count, 2), count + 1, 2 * count + 1})
    yield from balance_rows(loads, table, weights, counts)


def swap_pieces(solution: Solution, *, enough_s: float) -> Solution:
    """Return a plan with the same pieces that is no slower. It stops at a step of `enough_s`."""
    tables, loads = list(solution.tables), solution.loads.copy()
    arrays, spare_s = loads.model.arrays, loads.seconds() - enough_s
    for collection in np.flatnonzero(np.bincount(arrays.collection) > 1).tolist():
        movable = [
            table
            for table in np.flatnonzero(arrays.collection == collection).tolist()
            if not tables[table].is_replicated
            and _ONE_HOST_TYPES.isdisjoint(arrays.workloads[table].constraints.sharding_types or ())
        ]
        if movable:
            pieces = np.concatenate([tables[table].pieces for table in movable])
            extra = np.concatenate([tables[table].extra for table in movable])
            own_s = loads.seconds_around(movable[0])
            ranks = _Swapper(loads, pieces, extra).run(own_s - spare_s)
            spare_s -= own_s - loads.seconds_around(movable[0])
            ends = np.cumsum([len(tables[table].pieces) for table in movable])
            for table, own in zip(movable, np.split(ranks, ends[:-1]), strict=True):
                tables[table] = tables[table].on(own)
    return Solution(tables, loads)


class _Swapper:
    """Lowers each stage's soft maximum, which also rewards relieving ranks below the peak."""

    def __init__(self, loads: Loads, pieces: Records, extra: Floats) -> None:
        self.loads, self.model, self.slots = loads, loads.model, loads.slots_of(pieces["table"][0])
        self.table, self.rank, self.extra = pieces["table"], pieces["rank"].copy(), extra
        self.held = set(zip(self.table.tolist(), self.rank.tolist(), strict=True))
        self.generator = np.random.default_rng(0)

    def run(self, enough_s: float) -> Ints:
        """Return each piece's rank in the best plan seen, and leave `loads` at that plan."""
        loads, failures = self.loads, 0
        best = loads.seconds_around(self.table[0]), self.rank.copy(), loads.extra[self.slots]
        patience = 12 + self.model.ranks // 4
        for attempt in range(min(16 + len(self.rank), _MAX_TRIES)):
            if best[0] <= enough_s or failures > patience:
                break
            if attempt % (8 + self.model.ranks // 4) == 0:
                temperature = self._temperature()
            failures = 0 if self._try(temperature) else failures + 1
            seconds = np.inf if failures else loads.seconds_around(self.table[0])
            if seconds < best[0] * (1 - 1e-9):
                best = seconds, self.rank.copy(), loads.extra[self.slots]
        loads.extra[self.slots] = best[2]
        return best[1]

    def _state(self) -> Floats:
        return self.loads.base[self.slots[:-1], None] + self.loads.extra[self.slots[:-1]]

    def _temperature(self) -> Floats:
        """Return each stage's softmax temperature, which grows with its peak less its mean."""
        state = self._state()
        gaps = self.model.stage_max(state.max(axis=1)) - self.model.stage_max(state.mean(axis=1))
        return np.maximum(gaps, gaps.sum() / 16 + 1e-15) / (1 + np.log(self.model.ranks))

    def _try(self, temperature: Floats) -> bool:
        """Make the best move or swap for one busy rank, if any gains. Return whether one did."""
        model, loads, state = self.model, self.loads, self._state()
        starts, on_host, scale = model.stage_starts, model.on_host[:-1], temperature[model.stage]
        state = (state - model.stage_max(state.max(axis=1))[model.stage, None]) / scale[:, None]
        soft = np.exp(state)
        sums = np.add.reduceat(soft.sum(axis=1) / np.where(on_host, model.host_size, 1), starts)
        pressure = (scale / sums[model.stage]) @ soft
        odds = (pressure - pressure.min() + 1e-30).cumsum()
        busy = int(np.searchsorted(odds, self.generator.random() * odds[-1]))
        own = self.generator.permutation(np.flatnonzero(self.rank == busy))[:_OWN]
        partners = np.arange(len(self.rank))
        if len(partners) > _PARTNERS:
            partners = self.generator.integers(len(partners), size=_PARTNERS)
        if not len(own):
            return False

        # A move is a swap with nothing, either way.
        idle, nothing = (
            np.argsort(pressure)[:_IDLE_RANKS],
            np.zeros((_IDLE_RANKS, len(model.reach))),
        )
        ranks = np.append(self.rank[partners], idle)
        given = np.concatenate([self.extra[own], nothing[:1]])
        change = given[:, None] - np.concatenate([self.extra[partners], nothing[: len(idle)]])
        same_host = ranks // model.host_size == busy // model.host_size
        steps = (change[..., :-1] * ~(same_host[:, None] & on_host) / scale).clip(-300, 300)
        growth = np.exp(steps)
        grown = soft[:, busy] * (1 / growth - 1) + soft[:, ranks].T * (growth - 1)
        ratios = 1 + np.add.reduceat(grown, starts, axis=2) / sums
        gains = -np.log(ratios.clip(min=1e-12)) @ temperature
        free = loads.free_bytes
        overflows = (change[..., -1] > free[ranks]) | (-change[..., -1] > free[busy])
        gains[overflows | (ranks == busy)] = 0
        for index in np.argsort(-gains, axis=None, kind="stable")[:16].tolist():
            first, second = divmod(index, len(ranks))
            if gains[first, second] <= 1e-4 * temperature.sum():
                break
            moves = [(int(piece), int(ranks[second])) for piece in own[first : first + 1]]
            moves += [(int(piece), busy) for piece in partners[second : second + 1]]
            if all(self._may_move(*move) for move in moves):
                for piece, rank in moves:
                    self._move(piece, rank)
                return True
        return False

    def _may_move(self, piece: int, rank: int) -> bool:
        table = int(self.table[piece])
        return (table, rank) not in self.held and bool(allowed_ranks(self.model, table)[rank])

    def _move(self, piece: int, rank: int) -> None:
        table, old = int(self.table[piece]), int(self.rank[piece])
        self.loads.add_extra(table, np.array([old, rank]), np.outer([-1, 1], self.extra[piece]))
        self.held.remove((table, old))
        self.held.add((table, rank))
        self.rank[piece] = rank
