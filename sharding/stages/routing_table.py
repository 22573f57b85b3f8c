"""Turning a collection's plan into a `RoutingTable`. `sharding.kernels.routing` has the terms."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from planner.spec.placement import ModulePlan, Piece, TablePlan
from planner.spec.tables import row_bytes
from sharding.kernels.dynamic import BAND_NUMBERS
from sharding.kernels.jobs import ENCODINGS, Ints, Records
from sharding.kernels.routing import DELIVERY, TABLE, TILE, Bands, RoutingTable
from sharding.tables.configs import FeatureBinding, TableConfig, is_mean

# Ids travel as int32, counted from their band's first row.
_MAX_BAND_ROWS = 2**31 - 1


class _Tile(NamedTuple):
    fields: dict[str, int]
    piece: Piece
    stored: Piece  # With the other pieces' columns that share its bytes.
    lookups: Sequence[int]
    # The piece's columns, cut at all ranks' edges so that deliveries coincide or are disjoint.
    spans: Sequence[range]


def build_routing_table(
    configs: Sequence[TableConfig],
    lookups: Sequence[FeatureBinding],
    plan: ModulePlan,
    rank: int,
    *,
    weighted: bool,
    replicas: int = 1,
) -> RoutingTable:
    """Return one rank's view of a collection's plan. It asks and serves only its replica group."""
    plans = [plan[config.name] for config in configs]
    lookup_table = np.array([lookup.table for lookup in lookups], dtype=np.int64)
    bands, held = _cut_into_bands(configs, plans, lookup_table, plan.world_size)
    band_table = np.repeat(np.arange(len(configs)), bands.tables["bands"])

    held, start = held * replicas, rank - rank % plan.world_size
    peers = [peer for peer in range(start, start + plan.world_size) if peer != rank]
    asked = _facing(rank, peers, [held[peer] for peer in peers])
    originals: dict[int, int] = {}
    for index, (fields, *_) in enumerate(asked):
        is_replica = fields["replicated"]
        fields["original"] = originals.setdefault(fields["band"], index) if is_replica else index
    answering = [(n, tile) for n, tile in enumerate(asked) if not tile.fields["replicated"]]
    own = [tile for tile in held[rank] if not tile.fields["replicated"]]
    widths = {tile.fields["table"]: tile.piece.width for tile in held[rank]}
    rows = {tile.fields["table"]: len(tile.piece.rows) for tile in held[rank]}

    asked_tiles = _records(TILE, [tile.fields for tile in asked])
    served = _records(
        TILE, [tile.fields for tile in _facing(rank, peers, [held[rank]] * len(peers))]
    )
    local, remote = _deliveries(list(enumerate(held[rank]))), _deliveries(answering)
    places = np.concatenate([np.c_[each["lookup"], each["out_column"]] for each in (local, remote)])
    is_first = np.isin(np.arange(len(places)), np.unique(places, return_index=True, axis=0)[1])
    local["is_first"], remote["is_first"] = np.split(is_first, [len(local)])
    kept = _deliveries([(0, _joined(tile)) for tile in own])
    firsts = np.array(list(originals.values()), dtype=np.int64)
    lookup_edges, slots = _order_jobs(rank, len(configs), served, local["table"])
    served["lookup_slot"], local["slot"] = slots
    own_tables = kept["table"], asked_tiles["table"][firsts]
    update_edges, slots = _order_jobs(rank, len(configs), served, *own_tables)
    served["update_slot"], kept["slot"], asked_tiles["update_slot"][firsts] = slots

    return RoutingTable(
        rank=rank,
        world_size=len(held),
        weighted=weighted,
        bands=bands,
        band_table=band_table,
        band_pools=np.array([table.route == "bags" for table in plans])[band_table],
        band_is_replicated=np.array([table.is_replicated for table in plans])[band_table],
        lookup_table=lookup_table,
        lookup_dims=np.array([config.embedding_dim for config in configs])[lookup_table],
        mean_runs=_mean_runs(configs, lookups),
        piece_widths=[widths.get(n, config.embedding_dim) for n, config in enumerate(configs)],
        piece_rows=[rows.get(n, 0) for n in range(len(configs))],
        tile_counts=[len(tiles) for tiles in held],
        asked=asked_tiles,
        served=served,
        local=local,
        remote=remote,
        returned=_deliveries([*answering, *((n, asked[n]) for n in originals.values())]),
        kept=kept,
        split_pieces={t.fields["table"]: t.piece for t in own if len(t.piece.cols) > 1},
        lookup_edges=lookup_edges,
        update_edges=update_edges,
    )


def row_edges(table: TablePlan) -> list[int]:
    """Return where each of a table's bands begins, and then where the last ends."""
    edges = {edge for shard in table.shards for edge in (shard.rows.start, shard.rows.stop)}
    return sorted(edges.union(range(0, table.num_embeddings, _MAX_BAND_ROWS)))


def _cut_into_bands(
    configs: Sequence[TableConfig], plans: Sequence[TablePlan], lookup_table: Ints, ranks: int
) -> tuple[Bands, list[list[_Tile]]]:
    """Return the bands, and each rank's tiles."""
    held: list[list[_Tile]] = [[] for _ in range(ranks)]
    tables, first_rows, cells = [], list[int](), 0
    for index, (config, table) in enumerate(zip(configs, plans, strict=True)):
        pieces = table.pieces()
        lookups = np.flatnonzero(lookup_table == index).tolist()
        edges = row_edges(table)
        # A dynamic table's ids are routed as numbers, of which every band has its own.
        rows = (len(edges) - 1) * BAND_NUMBERS if config.dynamic else config.num_embeddings
        cuts = {
            edge for p in pieces.values() for span in p.cols for edge in (span.start, span.stop)
        }
        segments = [range(*pair) for pair in pairwise(sorted(cuts))]
        padding = -1 if config.padding_idx is None else config.padding_idx
        numbering = (lookups[0], len(lookups), len(first_rows), len(edges) - 1, cells)
        tables.append((rows, *numbering, padding, config.hash_ids, bool(config.dynamic)))
        shared = {"table": index, "encoding": ENCODINGS[config.data_type]}
        shared["replicated"] = table.is_replicated
        for place, start in enumerate(edges[:-1]):
            band = {"band": len(first_rows), "first_cell": cells, "end_cell": cells + len(lookups)}
            for holder, piece in pieces.items():
                if start in piece.rows:
                    stored = piece.widened(config.data_type.packing, config.embedding_dim)
                    fields = {
                        "number": len(held[holder]),
                        "first_row": 0 if config.dynamic else start - piece.rows.start,
                        "width": stored.width,
                        "row_bytes": row_bytes(config.data_type, stored.width),
                    }
                    spans = [each for span in piece.cols for each in segments if each[0] in span]
                    held[holder].append(
                        _Tile(shared | band | fields, piece, stored, lookups, spans)
                    )
            first_rows.append(place * BAND_NUMBERS if config.dynamic else start)
            cells += len(lookups)
    return Bands(np.array(tables, dtype=TABLE), np.array(first_rows, dtype=np.int64), cells), held


def _order_jobs(
    rank: int, count: int, served: Records, *own_tables: Ints
) -> tuple[list[int], list[Ints]]:
    """Return where each table's jobs begin, and the slots of the served jobs and of each own kind.

    Jobs go table by table, and within a table by the rank that asks. Rows that several ranks want
    are then read while still in cache, and every replica adds up the gradients in the same order.
    """
    parts = [served["table"], *own_tables]
    tables = np.concatenate(parts)
    askers = np.append(served["peer"], np.full(len(tables) - len(served), rank))
    order = np.lexsort((askers, tables))
    edges = np.searchsorted(tables[order], np.arange(count + 1)).tolist()
    return edges, np.split(order.argsort(), np.cumsum([len(part) for part in parts[:-1]]))


def _facing(rank: int, peers: Sequence[int], tiles: Sequence[Sequence[_Tile]]) -> list[_Tile]:
    """Return each peer's tiles in turn, marked with that peer."""
    return [
        tile._replace(fields=tile.fields | {"peer": peer, "peer_number": peer - (peer > rank)})
        for peer, own in zip(peers, tiles, strict=True)
        for tile in own
    ]


def _deliveries(tiles: Sequence[tuple[int, _Tile]]) -> Records:
    rows = []
    for number, (fields, _, stored, lookups, spans) in tiles:
        for span in spans:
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
    if len(tile.piece.cols) == 1:
        return tile._replace(spans=tile.piece.cols)
    piece = Piece(tile.piece.rows, (range(tile.piece.width),))
    return tile._replace(piece=piece, stored=piece, spans=piece.cols)


def _mean_runs(
    configs: Sequence[TableConfig], lookups: Sequence[FeatureBinding]
) -> list[tuple[int, int]]:
    runs: list[tuple[int, int]] = []
    dims = [configs[lookup.table].embedding_dim for lookup in lookups]
    for index, lookup in enumerate(lookups):
        if not is_mean(configs[lookup.table]):
            continue
        if runs and sum(runs[-1]) == index and dims[index - 1] == dims[index]:
            runs[-1] = (runs[-1][0], runs[-1][1] + 1)
        else:
            runs.append((index, 1))
    return runs
