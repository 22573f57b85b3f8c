"""Improving a plan by giving one table at a time another layout or route."""

from collections.abc import Iterator

import numpy as np

from planner.cost.loads import Loads, PlacedTable, Solution, join_pieces
from planner.cost.workload import Flags, Floats
from planner.search.enumerator import all_options, balance_rows
from planner.search.partitioner import load_weights, place_options

_MAX_EVEN_OPTIONS = 8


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
    pieces = join_pieces(tables)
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
