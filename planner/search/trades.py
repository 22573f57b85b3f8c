"""One round of trades between pairs of ranks.

In a trade each of two ranks gives the other a piece, some rows of a piece, or nothing. Rows join
the taker's piece of their table, or else become a new piece, at its price. A round weighs many
trades at once, and makes the best that have no rank or table in common.

Trades lower each stage's soft maximum, which also rewards relieving ranks below the peak.
"""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from planner.cost.workload import Floats, Ints
from planner.search.transfers import NOW, PER_ROW, MovablePieces, Transfers

# Each rank of a pair offers this many of its pieces, whole and in part.
_OFFERED_PIECES = 4
_MIN_PAIRS, _MAX_PAIRS = 48, 1024
# What it counts, in seconds a byte, to go past a rank's memory: far more than any trade gains.
_OVERFLOW_BYTE_S = 1e-6
# A piece's measures: its load in each stage, in temperatures; its memory; every rank's seconds.
_STAGES, _MEMORY, _PRICE = slice(-2), -2, -1


class _SoftPeaks(NamedTuple):
    """The soft maximum of each stage's busiest resource.

    Attributes:
        odds: `[stages, ranks]`: the share that each rank, or its host, has in the soft maximum.
    """

    resources: Ints
    temperature: Floats
    odds: Floats


def trade(pieces: MovablePieces, generator: Generator, *, softness: float, piece_s: float) -> bool:
    """Make a round of trades, and return whether any gained.

    Args:
        softness: About how far the soft maxima may be above the peaks, in peaks less means.
        piece_s: What a new piece must gain beyond its price.
    """
    model, peaks = pieces.model, _soft_peaks(pieces, softness)
    own = model.owner - model.other
    stages = own[peaks.resources] / peaks.temperature[:, None]
    lines = np.vstack([stages, own[-1], model.other[peaks.resources].sum(axis=0)]) @ pieces.work
    lines[:PER_ROW, _PRICE] += piece_s
    ranks, offers = _offers(pieces, peaks, lines, generator)
    changes = _changes(pieces, peaks, lines, ranks, offers).reshape(-1, ranks.shape[1])
    best = changes.min(axis=0)
    pairs = np.argsort(best, kind="stable")[: (best < -1e-5 * peaks.temperature.sum()).sum()]
    count = offers.piece.shape[1]
    chosen = np.array(np.divmod(changes[:, pairs].argmin(axis=0), count + 1))
    given = pieces.table[offers.piece[[[0], [1]], chosen % count, pairs]]
    # Trades on one host would each count on all the room that its link has.
    unit = model.host_size if model.on_host[peaks.resources].any() else 1
    made = _disjoint(ranks[:, pairs] // unit, np.where(chosen < count, given, -1))
    if made:
        chosen, pairs = chosen[:, made], pairs[made]
        side, index = np.nonzero(chosen < count)
        pieces.apply(Transfers(*(each[side, chosen[side, index], pairs[index]] for each in offers)))
    return bool(made)


def _soft_peaks(pieces: MovablePieces, softness: float) -> _SoftPeaks:
    model, loads = pieces.model, pieces.loads
    slots = loads.slots_of(pieces.numbers[0])[:-1]
    extra = loads.extra[slots]
    tops = extra.max(axis=1)
    peaks = loads.base[slots] + tops
    resources = np.lexsort([-peaks, model.stage])[model.stage_starts]
    resources = resources[peaks[resources] > 0]
    below = tops[resources, None] - extra[resources]
    gaps = below.mean(axis=1)
    temperature = np.maximum(gaps, gaps.sum() / 16 + 1e-15) * softness / (1 + np.log(model.ranks))
    odds = np.exp(-below / temperature[:, None])
    sharers = np.where(model.on_host[resources], model.host_size, 1)
    return _SoftPeaks(resources, temperature, odds * (sharers / odds.sum(axis=1))[:, None] + 1e-30)


def _offers(
    pieces: MovablePieces, peaks: _SoftPeaks, lines: Floats, generator: Generator
) -> tuple[Ints, Transfers]:
    """Return pairs of ranks, `[2, pairs]`, and what each might give: `[2, offers, pairs]`."""
    world, counts, rows = pieces.model.ranks, pieces.counts, pieces.rows
    pairs, live = min(max(world // 2, _MIN_PAIRS), _MAX_PAIRS), np.flatnonzero(rows)
    keys = pieces.pieces["rank"][live] * len(counts) + pieces.table[live]
    order = keys.argsort()
    live, keys = live[order], keys[order]
    rank, table = np.divmod(keys, len(counts))

    # A pair begins with a piece that weighs on a peak. Its table's other ranks take rows for free.
    weights = peaks.temperature @ (lines[NOW, _STAGES].take(live, 1) * peaks.odds.take(rank, 1))
    weights = (np.sqrt(np.abs(weights)) + 1e-30).cumsum()
    first = np.searchsorted(weights, generator.random(pairs) * weights[-1])
    within = (counts.cumsum() - counts)[table[first]] + generator.integers(counts[table[first]])
    second = rank[table.argsort(kind="stable")[within]]
    anyone = (rank[first] + generator.integers(1, world, pairs)) % world
    is_sibling = (second != rank[first]) & (generator.random(pairs) < 0.6)
    ranks = np.array([rank[first], np.where(is_sibling, second, anyone)])

    held = np.bincount(rank, minlength=world)
    start, held = (held.cumsum() - held)[ranks][:, None], held[ranks][:, None]
    turn = np.array([first - start[0, 0], generator.integers(2**30, size=pairs)])[:, None]
    turn = turn + np.arange(_OFFERED_PIECES)[:, None] * np.maximum(held // _OFFERED_PIECES, 1)
    place = np.minimum(start + turn % np.maximum(held, 1), len(live) - 1)
    piece, taker = live[place], np.broadcast_to(ranks[::-1, None], place.shape)
    wanted = taker * len(counts) + table[place]
    found = np.minimum(np.searchsorted(keys, wanted), len(live) - 1)
    sibling, whole = np.where(keys[found] == wanted, live[found], -1), rows[piece] * (held > 0)
    part = _parts(whole, lines[PER_ROW, _STAGES].take(piece, axis=1), peaks, ranks, generator)
    both = (piece, piece), (whole, part), (taker, taker), (sibling, sibling)
    return ranks, Transfers(*(np.concatenate(each, axis=1) for each in both))


def _parts(
    rows: Ints, slopes: Floats, peaks: _SoftPeaks, ranks: Ints, generator: Generator
) -> Ints:
    """Return some of each piece's rows: mostly about as many as would level its pair of ranks."""
    odds = peaks.odds[:, ranks[:, None]]
    weights = peaks.temperature[:, None, None, None] * (odds + odds[:, ::-1]) * slopes
    # Each stage has its own answer, and counts by its curvature.
    level = (weights * np.log(odds / odds[:, ::-1])).sum(axis=0)
    level /= 2 * (weights * slopes).sum(axis=0) + 1e-200
    # Other amounts pay only with something in return.
    chance, amount = generator.random((2, *rows.shape))
    is_level = (level > 0) & (level < rows) & (chance < 0.7)
    part = np.where(is_level, level * 0.6 * (1 + amount), rows * amount**2)
    return np.minimum(part.astype(np.int64), rows)


def _changes(
    pieces: MovablePieces, peaks: _SoftPeaks, lines: Floats, ranks: Ints, offers: Transfers
) -> Floats:
    """Return the seconds that trades add: `[first's offers, second's offers, pairs]`.

    Each rank's last offer is one more, of nothing.
    """
    model, loads, (_, count, pairs) = pieces.model, pieces.loads, offers.piece.shape
    # These are the largest arrays of a round, and single precision halves its time.
    lost, gained = np.zeros((2, lines.shape[1], 2, count + 1, pairs), np.float32)
    lost[:, :, :-1], gained[:, :, :-1] = pieces.effects(offers, lines)
    odds = peaks.odds[:, ranks].astype(np.float32)
    odds[model.on_host[peaks.resources]] *= np.not_equal(*ranks // model.host_size)

    def after(before: Floats, measures: slice | int) -> tuple[Floats, Floats]:
        """Return some measures of both ranks after each trade."""
        out, into = lost[measures], gained[measures]
        first = (before[..., 0, None, :] - out[..., 0, :, :])[..., None, :] + into[..., 1:, :, :]
        second = (before[..., 1, None, :] + into[..., 0, :, :])[..., None, :] - out[..., 1:, :, :]
        return first, second

    first, second = (
        np.exp(each.clip(-40, 80, out=each), out=each)
        for each in after(np.log(odds + 1e-30), _STAGES)
    )
    first += second
    first += np.maximum(1 - odds.sum(axis=1), 1e-6)[:, None, None]
    changes: Floats = np.tensordot(
        peaks.temperature.astype(np.float32), np.log(first, out=first), 1
    )

    # New pieces add to every rank's buffers, so some room is kept for those.
    room = loads.free_bytes - 0.02 * loads.base[loads.slots[0, -1]]
    overflow = np.add(
        *(np.maximum(each, 0) for each in after(-room[ranks].astype(np.float32), _MEMORY))
    )
    changes += _OVERFLOW_BYTE_S * (overflow - overflow[-1, -1])
    price = gained[_PRICE] - lost[_PRICE]
    price[:, :-1][~pieces.are_allowed(offers)] = np.inf
    changes += price[0, :, None] + price[1]
    table = pieces.table[offers.piece]
    changes[:-1, :-1][table[0, :, None] == table[1]] = changes[-1, -1] = np.inf
    return changes


def _disjoint(owners: Ints, tables: Ints) -> list[int]:
    """Return the pairs that share no owner or table with an earlier one that is returned."""
    busy, changed, found = set[int](), set[int](), []
    for index, (pair, given) in enumerate(zip(owners.T.tolist(), tables.T.tolist(), strict=True)):
        if busy.isdisjoint(pair) and changed.isdisjoint(given):
            busy.update(pair)
            changed.update(table for table in given if table >= 0)
            found.append(index)
    return found
