"""What the routing kernel takes and gives.

A *lookup* is one feature reading one table. A *band* is a run of a table's rows that no shard
boundary crosses, so one set of ranks holds all of it. A *cell* is one lookup's ids in one band.
Cells are numbered band by band.
"""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from sharding.kernels.jobs import Ints, Records, record_type

TABLE = record_type(
    "rows",
    "first_lookup",
    "lookups",
    "first_band",
    "bands",
    "first_cell",
    "padding",  # The id that bags leave out, or -1.
    "hashed",
)

# The rows of `Routed.words`.
IDS, SLOTS, DISTINCT, OFFSETS, PLACES, WEIGHTS = range(6)
WORD_ROWS = 6


@dataclass(frozen=True, slots=True)
class Bands:
    """A collection's tables (`TABLE` records) and the first row of each of their bands."""

    tables: Records
    first_rows: Ints
    cells: int


@dataclass(frozen=True, slots=True)
class Batch:
    """One call's input, with lengths already known to add up.

    Attributes:
        values: int64 ids, key after key.
        lengths: int64, `[keys * size]`.
        weights: float32, one an id.
        keys: For each lookup, the position of its key.
        key_bounds: `[keys + 1]`, where each key's ids begin and end.
        pooled: Whether ids form bags. If not, each id is a bag of its own.
    """

    values: Tensor
    lengths: Tensor
    weights: Tensor | None
    size: int
    keys: Ints
    key_bounds: Ints
    pooled: bool

    @property
    def lookup_ids(self) -> Ints:
        """The number of ids of each lookup."""
        return (self.key_bounds[1:] - self.key_bounds[:-1])[self.keys]

    def part(self, lookup: int) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return one lookup's ids, lengths and weights."""
        key = int(self.keys[lookup])
        entries = slice(*self.key_bounds[key : key + 2].tolist())
        weights = None if self.weights is None else self.weights[entries]
        return self.values[entries], self.lengths[key * self.size : (key + 1) * self.size], weights


@dataclass(frozen=True)
class Routed:
    """A batch sorted into cells.

    Attributes:
        words: int32, `[WORD_ROWS, ids + 1]`. IDS count from their band's first row, in the
            batch's order within a cell, with WEIGHTS beside them. OFFSETS bound the non-empty
            bags, and PLACES gives each one's output row. For a band whose repeats are dropped,
            DISTINCT lists its ids once, and SLOTS gives each id's position in that list.
        cell_ids: `[cells + 1]`, where each cell begins in IDS.
        cell_bags: `[cells + 1]`, where each cell begins in OFFSETS and PLACES.
        band_distinct: `[bands + 1]`, where each band begins in DISTINCT.
    """

    words: Tensor
    cell_ids: Ints
    cell_bags: Ints
    band_distinct: Ints
    weighted: bool

    @cached_property
    def summary(self) -> tuple[int, int, Ints, Ints, Ints, bool]:
        """The same, with the address and row stride of `words` in place of the tensor."""
        where = self.words.data_ptr(), 4 * self.words.shape[1]
        return *where, self.cell_ids, self.cell_bags, self.band_distinct, self.weighted
