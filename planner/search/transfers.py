"""The pieces of one collection while they, or some of their rows, pass between ranks."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from planner.cost import work as w
from planner.cost.loads import Loads, PlacedTable, join_pieces, price_pieces
from planner.cost.model import PIECE
from planner.cost.workload import Flags, Floats, Ints, Records
from planner.search.enumerator import allowed_ranks

# What is kept of a piece's work: as it is; with all of its table's rows; and as a line in its
# number of rows, were the table split by rows.
NOW, WHOLE, FIXED, PER_ROW = range(4)
_MAX_NEW_PIECES_A_RANK = 4


class Transfers(NamedTuple):
    """Some rows of pieces, and the ranks that they would go to. The fields have one shape.

    Attributes:
        sibling: The piece of the same table on that rank, which the rows would join, or -1.
    """

    piece: Ints
    rows: Ints
    rank: Ints
    sibling: Ints


class MovablePieces:
    """Some tables' pieces, whose changes are kept in `loads`.

    Attributes:
        pieces: `PIECE` records. One with no rows is a place for a later one. If a table's row
            ranges may have any sizes, they all start at 0 until `placed_tables` lays them out.
        table: Each piece's position among the tables.
        counts: Each table's number of pieces.
        work: `[4, KINDS, pieces]`: see `NOW`.
    """

    def __init__(self, loads: Loads, tables: Sequence[PlacedTable]) -> None:
        self.loads, self.model, arrays = loads, loads.model, loads.model.arrays
        used, spare = join_pieces(tables), _MAX_NEW_PIECES_A_RANK * self.model.ranks
        self.pieces = np.append(used, np.zeros(spare, PIECE))
        self.numbers, table = np.unique(used["table"], return_inverse=True)
        self.table, self.counts = np.pad(table, (0, spare)), np.bincount(table)

        firsts, kind = np.unique(arrays.first_alike[self.numbers], return_inverse=True)
        workloads = [arrays.workloads[first] for first in firsts.tolist()]
        self._may_be_whole = np.array([each.allows("table_wise") for each in workloads])[kind]
        self._is_cuttable = np.array([each.allows("row_wise") for each in workloads])[kind]
        # With measured ids or buckets, it matters where a row range begins.
        self._is_cuttable &= ~(arrays.has_statistics | arrays.dynamic)[self.numbers]
        self._is_cuttable &= np.bincount(table, used["column"]) == 0
        pins = [each.constraints.ranks for each in workloads]
        examples = dict(zip(pins, firsts.tolist(), strict=True))
        self._allowed = np.array([allowed_ranks(self.model, each) for each in examples.values()])
        places = {pin: place for place, pin in enumerate(examples)}
        self._pins = np.array([places[pin] for pin in pins])[kind]

        cut = np.flatnonzero(self._is_cuttable[table])
        self.pieces["stop"][cut] -= self.pieces["start"][cut]
        self.pieces["start"][cut] = 0
        self.work = np.zeros((4, w.KINDS, len(self.pieces)))
        self._price(np.arange(len(used)))

    @property
    def rows(self) -> Ints:
        """Each piece's number of rows."""
        return self.pieces["stop"] - self.pieces["start"]

    def are_allowed(self, transfers: Transfers) -> Flags:
        """Return which transfers keep to their tables' constraints."""
        table, joins = self.table[transfers.piece], transfers.sibling >= 0
        is_all = transfers.rows == self.rows[transfers.piece]
        ends_whole = is_all & joins & (self.counts[table] == 2)
        may_cut = self._is_cuttable[table] & (self._may_be_whole[table] | ~ends_whole)
        may_hold = self._allowed[self._pins[table], transfers.rank]
        return may_hold & (transfers.rows > 0) & (may_cut | (is_all & ~joins))

    def effects(self, transfers: Transfers, lines: Floats) -> tuple[Floats, Floats]:
        """Return about what the givers lose and what the takers gain: `[measures, *transfers]`.

        Args:
            lines: `[4, measures, pieces]`: `work`, in some measures.
        """
        piece, rows, _, sibling = transfers
        now, fixed, per_row = (lines[each].take(piece, axis=1) for each in (NOW, FIXED, PER_ROW))
        left, joins = self.rows[piece] - rows, sibling >= 0
        lost = now - (left > 0) * (fixed + per_row * left)
        gained = np.where(left > 0, fixed + per_row * rows, now)
        other = lines.take(sibling[joins], axis=2)
        ends_whole = (left[joins] == 0) & (self.counts[self.table[piece[joins]]] == 2)
        joined = other[WHOLE] - other[NOW], other[PER_ROW] * rows[joins]
        gained[:, joins] = np.where(ends_whole, *joined)
        return lost, gained

    def apply(self, transfers: Transfers) -> None:
        """Make transfers, each of another table, as far as there are places for new pieces."""
        pieces, held, is_alone = self.pieces, self.rows, transfers.sibling < 0
        moves = is_alone & (transfers.rows == held[transfers.piece])
        is_new, places = is_alone & ~moves, np.flatnonzero(held == 0)
        cuts = ~is_alone | (is_new & (is_new.cumsum() <= len(places)))
        (giver, rows, rank, taker), is_new = (each[cuts] for each in transfers), is_new[cuts]
        new = taker[is_new] = places[: is_new.sum()]
        changed = np.concatenate([transfers.piece[moves], giver, taker])
        before, work = pieces[changed], self.work[NOW][:, changed]

        pieces["rank"][transfers.piece[moves]] = transfers.rank[moves]
        if len(giver):
            pieces[new], self.table[new] = pieces[giver[is_new]], self.table[giver[is_new]]
            pieces["rank"][new], pieces["stop"][new] = rank[is_new], 0
            pieces["stop"][giver] -= rows
            pieces["stop"][taker] += rows
            self.counts[self.table[giver]] += 1 * is_new - (pieces["stop"][giver] == 0)
            self._price(np.append(giver, taker))

        route, rank = (np.append(before[each], pieces[each][changed]) for each in ("route", "rank"))
        base, extra = self.model.loads(np.hstack([-work, self.work[NOW][:, changed]]), route)
        self.loads.base[self.loads.slots_of(self.numbers[0])] += base.sum(axis=0)
        self.loads.add_extra(self.numbers[0], rank, extra)

    def placed_tables(self, pieces: Records) -> list[PlacedTable]:
        """Return the tables of an earlier copy of `pieces`."""
        pieces = pieces[pieces["stop"] > 0]
        pieces = pieces[np.lexsort([pieces[name] for name in ("rank", "column", "start", "table")])]
        table = np.searchsorted(self.numbers, pieces["table"])
        counts, rows = np.bincount(table), pieces["stop"] * self._is_cuttable[table]
        above = rows.cumsum() - rows
        above -= above[counts.cumsum() - counts][table]
        pieces["start"] += above
        pieces["stop"] += above
        return price_pieces(self.model, pieces, counts)

    def _price(self, index: Ints) -> None:
        pieces, arrays = self.pieces[index], self.model.arrays
        table, rows, width = pieces["table"], pieces["stop"] - pieces["start"], pieces["width"]
        height, one, yes = arrays.rows[table], np.ones(len(index)), np.ones(len(index), bool)
        shares = arrays.shares(table, pieces["start"], pieces["stop"])
        # The piece as it is, the whole table, and the piece and half of it as one of several.
        ids, distinct = np.hstack([shares, [one, one], shares, shares / 2])
        tall = np.concatenate([rows, height, rows, rows / 2])
        splits_rows = np.concatenate([rows < height, ~yes, yes, yes])
        table, route, width = np.tile([table, pieces["route"], width], 4)
        splits = splits_rows, width < arrays.dim[table]
        work = self.model.work(w.Shapes(table, route, tall, width, ids, distinct, *splits))
        now, whole, split, half = work.reshape(w.KINDS, 4, -1).swapaxes(0, 1)
        lines = now, whole, 2 * half - split, 2 * (split - half) / np.maximum(rows, 1)
        self.work[..., index] = np.array(lines) * (rows > 0)
