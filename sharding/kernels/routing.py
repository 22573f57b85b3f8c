"""What routing takes and gives: a collection's plan as arrays, a batch, and the requests' layout.

A *lookup* is one feature reading one table. A *band* is a run of a table's rows that no shard
boundary crosses, so one set of ranks holds all of it. A *cell* is one lookup's ids in one band.
Cells are numbered band by band. A *tile* is the part of one rank's piece that lies in one band, and
is the unit of a request. A *delivery* is one lookup's share of one column range of a tile, and is
the unit of the output.

A request with bags is on the bags route: its ids, then its offsets, then any weights, and one FP32
sum a bag comes back. Any other is distinct ids, and their stored rows come back. Either way one
FP32 gradient row is returned for each result row. Both ends derive the layout from the counts.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from planner.spec.placement import Piece
from sharding.kernels.jobs import Flags, Ints, Records, record_type

TABLE = record_type(
    "rows",
    "first_lookup",
    "lookups",
    "first_band",
    "bands",
    "first_cell",
    "padding",  # The id that bags leave out, or -1.
    "hashed",
    "numbered",  # Whether each band's ids are all the numbers from 0 up to some count.
)
_SHARED_FIELDS = ("table", "first_cell", "first_row", "width", "row_bytes", "encoding", "band")
TILE = record_type(
    *_SHARED_FIELDS,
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
    "is_first",  # Whether no local or remote delivery writes these columns before it.
)
# One record a tile. `request`, `result` and `gradient` count from its rank's part of each buffer.
TRAFFIC = record_type("ids", "bags", "rows", "request", "result", "result_stride", "gradient")
TableRecords: TypeAlias = Annotated[Records, TABLE, 1]
Tiles: TypeAlias = Annotated[Records, TILE, 1]
Deliveries: TypeAlias = Annotated[Records, DELIVERY, 1]
TrafficRecords: TypeAlias = Annotated[Records, TRAFFIC, 1]

# Why a device refused a batch, in the order of the checks. `index` is the key, or for an id the
# lookup; `ids` and `keys` count the batch's, and `names` tells one list of keys from another.
BAD_OFFSET, BAD_LENGTH, BAD_TOTAL, BAD_KEY_BOUND, BAD_ID = range(1, 6)
FAULT = record_type("kind", "index", "sample", "found", "ids", "keys", "names")

ALIGNMENT_BYTES = 64
# Ids, offsets and positions travel as int32.
MAX_IDS = 2**31 - 2

# The rows of `Routed.words`.
IDS, SLOTS, DISTINCT, OFFSETS, PLACES, WEIGHTS = range(6)
WORD_ROWS = 6
# The address of each of those rows, with 0 for WEIGHTS if there are none.
Words: TypeAlias = tuple[int, int, int, int, int, int]
Summary: TypeAlias = tuple[Words, Ints, Ints, Ints]


@dataclass(frozen=True, eq=False)
class Bands:
    """A collection's tables (`TABLE` records) and the first row of each of their bands."""

    tables: Records
    first_rows: Ints
    cells: int


@dataclass(frozen=True, kw_only=True, eq=False)
class RoutingTable:
    """One rank's view of one collection's plan: all that a back end knows of a layout.

    Attributes:
        mean_runs: Neighbouring averaged lookups of one dim, as (first lookup, count).
        piece_widths: The columns that this rank holds of each table, or its dim if none;
            `piece_rows`, the rows.
        tile_counts: The tiles that each rank holds.
        asked: The tiles of the other ranks of its replica group, by rank and then by band.
        served: This rank's tiles, once for each of those ranks.
        local: Deliveries from this rank's own tiles.
        remote: Deliveries from `asked` tiles that answer. Replicas do not.
        returned: Deliveries whose gradients are sent: `remote`, and one replica of each band.
        kept: Deliveries whose gradients stay here: for each lookup, the whole width of each of
            this rank's unreplicated tiles.
        split_pieces: This rank's pieces that have several column ranges, by table.
        update_edges: Where each table's jobs begin in the update, and then where the last one's
            end; `lookup_edges`, in the lookup.
    """

    rank: int
    world_size: int
    weighted: bool
    bands: Bands
    band_table: Ints
    band_pools: Flags
    band_is_replicated: Flags
    lookup_table: Ints
    lookup_dims: Ints
    mean_runs: Sequence[tuple[int, int]]
    piece_widths: Sequence[int]
    piece_rows: Sequence[int]
    tile_counts: Sequence[int]
    asked: Records
    served: Records
    local: Records
    remote: Records
    returned: Records
    kept: Records
    split_pieces: Mapping[int, Piece]
    lookup_edges: list[int]
    update_edges: list[int]

    @cached_property
    def lookup_columns(self) -> Ints:
        """Where each lookup's columns begin in a pooled output."""
        return self.lookup_dims.cumsum() - self.lookup_dims

    @cached_property
    def cell_lookup(self) -> Ints:
        """The lookup of each cell."""
        tables = self.bands.tables[["first_lookup", "lookups", "bands"]].tolist()
        return np.concatenate([np.tile(first + np.arange(n), bands) for first, n, bands in tables])

    @cached_property
    def lookup_is_banded(self) -> Flags:
        """Whether each lookup's table has several bands."""
        return self.bands.tables["bands"][self.lookup_table] > 1

    @cached_property
    def band_is_asked(self) -> Flags:
        """Whether another rank holds each band."""
        return np.isin(np.arange(len(self.band_table)), self.asked["band"])

    @cached_property
    def has_replicas(self) -> bool:
        """Whether another rank holds a copy of some table."""
        return bool(self.asked["replicated"].any())

    @cached_property
    def lookup_sources(self) -> Ints:
        """Whose ids of which band each lookup job reads, as an index into `[ranks, bands]`."""
        served, local = self.served, self.local
        sources = np.empty(len(served) + len(local), np.int64)
        sources[served["lookup_slot"]] = served["peer"] * len(self.band_table) + served["band"]
        sources[local["slot"]] = self.rank * len(self.band_table) + local["band"]
        return sources

    @cached_property
    def update_sources(self) -> Ints:
        """The same for the update jobs."""
        served, asked, own = self.served, self.asked, self.rank * len(self.band_table)
        replicas = asked[(asked["replicated"] != 0) & (asked["original"] == np.arange(len(asked)))]
        sources = np.empty(self.update_edges[-1], np.int64)
        sources[served["update_slot"]] = served["peer"] * len(self.band_table) + served["band"]
        sources[self.kept["slot"]] = own + self.kept["band"]
        sources[replicas["update_slot"]] = own + replicas["band"]
        return sources

    def band_routes(self, trained: Flags, *, pooled: bool) -> tuple[Flags, Flags]:
        """Return the bands of a call that are asked for bags, and those asked for distinct rows."""
        pools, wanted = self.band_pools & pooled, self.band_is_asked
        if self.has_replicas:
            # A replica is sent ids only so that it can apply their gradients.
            wanted = wanted & (~self.band_is_replicated | trained[self.band_table])
        return pools, wanted & ~pools

    def locate(self, tensors: Sequence[Tensor], *, pooled: bool) -> "Matrices":
        """Return each lookup's place, in one pooled matrix or in one of its own."""
        if not pooled:
            places = [[t.data_ptr() for t in tensors], [4 * t.stride(0) for t in tensors]]
            return Matrices(tensors, np.array(places))
        matrices = np.empty((2, len(self.lookup_table)), dtype=np.int64)
        matrices[0] = 4 * self.lookup_columns + tensors[0].data_ptr()
        matrices[1] = 4 * tensors[0].stride(0)
        return Matrices(tensors, matrices)


class Matrices(NamedTuple):
    """Some tensors, and where the kernels find them.

    Attributes:
        places: For tables, the address of each. For a call's FP32 outputs or their gradients,
            `[2, lookups]`: the address and the row stride of each lookup's.
    """

    tensors: Sequence[Tensor]
    places: Ints


@dataclass(slots=True)
class Batch:
    """One call's input, whose shapes and types have been checked.

    Attributes:
        values: int64 ids, key after key.
        lengths: int64, `[keys * size]`.
        weights: float32, one an id.
        names: The input's keys.
        keys: For each lookup, the position of its key.
        pooled: Whether ids form bags. If not, each id is a bag of its own.
        offsets: The input's own, if it has any.
        key_bounds: `[keys + 1]`, where each key's ids begin and end, once the host knows.
    """

    values: Tensor
    lengths: Tensor
    weights: Tensor | None
    size: int
    names: Sequence[str]
    keys: Ints
    pooled: bool
    offsets: Tensor | None = None
    key_bounds: Any = None

    @property
    def lookup_ids(self) -> Ints:
        """The number of ids of each lookup."""
        return (self.key_bounds[1:] - self.key_bounds[:-1])[self.keys]

    @property
    def bag_weights(self) -> Tensor | None:
        """The weights that the kernels apply. Rows that are not pooled are never weighted."""
        return self.weights if self.pooled else None

    def part(self, lookup: int) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return one lookup's ids, lengths and weights."""
        key = int(self.keys[lookup])
        entries = slice(*self.key_bounds[key : key + 2].tolist())
        weights = None if self.weights is None else self.weights[entries]
        return self.values[entries], self.lengths[key * self.size : (key + 1) * self.size], weights


@dataclass(slots=True)
class Routed:
    """A batch sorted into cells, with its counts on the host.

    Attributes:
        words: int32, `[WORD_ROWS, ids + 1]`. IDS count from their band's first row, in the
            batch's order within a cell, with WEIGHTS beside them. OFFSETS bound the non-empty
            bags, and PLACES gives each one's output row. For a band whose repeats are dropped,
            DISTINCT lists its ids once, and SLOTS gives each id's position in that list.
        cell_ids: `[cells + 1]`, where each cell begins in IDS.
        cell_bags: `[cells + 1]`, where each cell begins in OFFSETS and PLACES.
        band_distinct: `[bands + 1]`, where each band begins in DISTINCT.
        summary: The same, with addresses in place of the tensor.
    """

    words: Tensor
    cell_ids: Ints
    cell_bags: Ints
    band_distinct: Ints
    weighted: bool
    summary: Summary = field(init=False)

    def __post_init__(self) -> None:
        start, stride = self.words.data_ptr(), 4 * self.words.shape[1]
        *rows, weights = range(start, start + WORD_ROWS * stride, stride)
        words: Any = *rows, weights * self.weighted
        self.summary = words, self.cell_ids, self.cell_bags, self.band_distinct


def bag_sizes(ids: Tensor, lengths: Tensor, padding: int | None) -> Tensor:
    """Return how many ids of each bag count: all but the padding id."""
    if padding is None:
        return lengths
    bags = torch.repeat_interleave(lengths, output_size=ids.shape[0])
    return torch.zeros_like(lengths).index_add_(0, bags, (ids != padding).long())
