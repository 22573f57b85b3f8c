"""A collection's plan as arrays: all that the stages know of a layout.

A *tile* is the part of one rank's piece that lies in one band, and is the unit of a request.
A *delivery* is one lookup's share of one column range of a tile, and is the unit of the output.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from planner.placement import Piece
from planner.plan import ModulePlan
from planner.tables import row_bytes
from sharding.kernels.jobs import ENCODINGS, Ints, Records, record_type
from sharding.kernels.routing import TABLE, Bands
from sharding.modules.configs import Lookup, TableConfig

_SHARED_FIELDS = ("table", "first_cell", "first_row", "width", "row_bytes", "encoding")
TILE = record_type(
    *_SHARED_FIELDS,
    "band",
    "end_cell",
    "replicated",
    "peer",  # The rank at the other end.
    "peer_number",  # Its position among the other ranks.
    "number",  # The tile's position among its holder's.
    "original",  # The tile whose gradient rows this one is sent: itself, except among replicas.
    "lookup_slot",  # Its job's position in the lookup.
    "update_slot",  # Its job's position in the update.
)
DELIVERY = record_type(
    *_SHARED_FIELDS,
    "tile",
    "lookup",
    "cell",
    "column",  # Within the piece.
    "out_column",  # Within the table.
    "slot",  # Its job's position in the lookup or the update.
)
# Ids travel as int32, counted from their band's first row.
_MOST_BAND_ROWS = 2**31 - 1


class _Tile(NamedTuple):
    fields: dict[str, int]
    piece: Piece
    stored: Piece  # With the other pieces' columns that share its bytes.
    lookups: Sequence[int]


class Wiring:
    """One rank's view of one collection's plan.

    Attributes:
        lookup_cell: Each lookup's cell in the first band of its table.
        asked: The tiles of the other ranks, by rank and then by band.
        served: This rank's tiles, once for each other rank.
        local: Deliveries from this rank's own tiles.
        remote: Deliveries from `asked` tiles that answer. Replicas do not.
        returned: Deliveries whose gradients are sent: `remote`, and one replica of each band.
        kept: Deliveries whose gradients stay here: for each lookup, the whole width of each of
            this rank's unreplicated tiles.
        split_pieces: This rank's pieces that have several column ranges, by table.
        update_edges: Where each table's jobs begin in the update, and then where the last one's
            end; `lookup_edges`, in the lookup.
    """

    def __init__(
        self, configs: Sequence[TableConfig], lookups: Sequence[Lookup], plan: ModulePlan, rank: int
    ) -> None:
        self.lookup_table = np.array([lookup.table for lookup in lookups], dtype=np.int64)
        self.lookup_dims = np.array([config.embedding_dim for config in configs])[self.lookup_table]
        self.lookup_columns = self.lookup_dims.cumsum() - self.lookup_dims
        held = self._cut_into_bands(configs, plan)
        read = self.bands.tables[self.lookup_table]
        self.lookup_is_banded = read["bands"] > 1
        self.lookup_cell = read["first_cell"] + np.arange(len(lookups)) - read["first_lookup"]
        self.tile_counts = [len(tiles) for tiles in held]

        peers = [peer for peer in range(plan.world_size) if peer != rank]
        asked = _facing(peers, [held[peer] for peer in peers])
        served = _facing(peers, [held[rank]] * len(peers))
        originals: dict[int, int] = {}
        for index, (fields, *_) in enumerate(asked):
            is_replica = fields["replicated"]
            fields["original"] = (
                originals.setdefault(fields["band"], index) if is_replica else index
            )
        self.asked, self.served = (
            _records(TILE, [t.fields for t in each]) for each in (asked, served)
        )
        self.band_is_asked = np.isin(np.arange(len(self.band_table)), self.asked["band"])
        self.has_replicas = bool(originals)

        answering = [(n, tile) for n, tile in enumerate(asked) if not tile.fields["replicated"]]
        own = [tile for tile in held[rank] if not tile.fields["replicated"]]
        self.local = _deliveries(list(enumerate(held[rank])))
        self.remote = _deliveries(answering)
        self.returned = _deliveries([*answering, *((n, asked[n]) for n in originals.values())])
        self.kept = _deliveries([(0, _joined(tile)) for tile in own])
        self.split_pieces = {t.fields["table"]: t.piece for t in own if len(t.piece.cols) > 1}
        self._order_jobs(rank, np.array(list(originals.values()), dtype=np.int64))

    def _cut_into_bands(
        self, configs: Sequence[TableConfig], plan: ModulePlan
    ) -> list[list[_Tile]]:
        """Set the attributes that describe bands, and return each rank's tiles."""
        held: list[list[_Tile]] = [[] for _ in range(plan.world_size)]
        plans = [plan[config.name] for config in configs]
        tables, first_rows, cells = [], list[int](), 0
        for index, (config, table) in enumerate(zip(configs, plans, strict=True)):
            pieces, rows = table.pieces(), config.num_embeddings
            lookups = np.flatnonzero(self.lookup_table == index).tolist()
            edges = {rows, *range(0, rows, _MOST_BAND_ROWS)}
            edges.update(edge for p in pieces.values() for edge in (p.rows.start, p.rows.stop))
            padding = -1 if config.padding_idx is None else config.padding_idx
            numbering = (lookups[0], len(lookups), len(first_rows), len(edges) - 1, cells)
            tables.append((rows, *numbering, padding, config.hash_ids))
            shared = {"table": index, "encoding": ENCODINGS[config.data_type]}
            shared["replicated"] = table.is_replicated
            for start, _ in pairwise(sorted(edges)):
                band = {
                    "band": len(first_rows),
                    "first_cell": cells,
                    "end_cell": cells + len(lookups),
                }
                for holder, piece in pieces.items():
                    if start in piece.rows:
                        stored = piece.widened(config.data_type.packing, config.embedding_dim)
                        fields = {
                            "number": len(held[holder]),
                            "first_row": start - piece.rows.start,
                            "width": stored.width,
                            "row_bytes": row_bytes(config.data_type, stored.width),
                        }
                        held[holder].append(_Tile(shared | band | fields, piece, stored, lookups))
                first_rows.append(start)
                cells += len(lookups)
        self.bands = Bands(
            np.array(tables, dtype=TABLE), np.array(first_rows, dtype=np.int64), cells
        )
        self.band_table = np.repeat(np.arange(len(tables)), self.bands.tables["bands"])
        self.band_pools = np.array([table.route == "bags" for table in plans])[self.band_table]
        self.band_is_replicated = np.array([table.is_replicated for table in plans])[
            self.band_table
        ]
        return held

    def _order_jobs(self, rank: int, originals: Ints) -> None:
        """Give every job its slot: table by table, and within a table by the rank that asks.

        Rows that several ranks want are then read while still in cache, and every replica adds up
        the ranks' gradients in the same order.
        """

        def slots(*own_tables: Ints) -> tuple[list[int], list[Ints]]:
            parts = [self.served["table"], *own_tables]
            tables = np.concatenate(parts)
            askers = np.append(self.served["peer"], np.full(len(tables) - len(self.served), rank))
            order = np.lexsort((askers, tables))
            edges = np.searchsorted(tables[order], np.arange(len(self.bands.tables) + 1)).tolist()
            return edges, np.split(order.argsort(), np.cumsum([len(p) for p in parts[:-1]]))

        self.lookup_edges, parts = slots(self.local["table"])
        self.served["lookup_slot"], self.local["slot"] = parts
        self.update_edges, parts = slots(self.kept["table"], self.asked["table"][originals])
        self.served["update_slot"], self.kept["slot"], self.asked["update_slot"][originals] = parts


def _facing(peers: Sequence[int], tiles: Sequence[Sequence[_Tile]]) -> list[_Tile]:
    """Return each peer's tiles in turn, marked with that peer."""
    return [
        tile._replace(fields=tile.fields | {"peer": peer, "peer_number": number})
        for number, peer in enumerate(peers)
        for tile in tiles[number]
    ]


def _deliveries(tiles: Sequence[tuple[int, _Tile]]) -> Records:
    rows = []
    for number, (fields, piece, stored, lookups) in tiles:
        for span in piece.cols:
            column = sum(len(range(own.start, min(own.stop, span.start))) for own in stored.cols)
            place = {"tile": number, "column": column, "out_column": span.start, "width": len(span)}
            for offset, lookup in enumerate(lookups):
                rows.append(
                    fields | place | {"lookup": lookup, "cell": fields["first_cell"] + offset}
                )
    return _records(DELIVERY, rows)


def _records(kind: np.dtype, rows: Sequence[Mapping[str, int]]) -> Records:
    return np.array([tuple(row.get(name, 0) for name in kind.names or ()) for row in rows], kind)


def _joined(tile: _Tile) -> _Tile:
    """Return the tile as one column range. Several ranges are copied side by side, from 0."""
    piece = Piece(tile.piece.rows, (range(tile.piece.width),))
    return tile if len(tile.piece.cols) == 1 else tile._replace(piece=piece, stored=piece)
