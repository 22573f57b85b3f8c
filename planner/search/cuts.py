"""The even cuts that the planner considers for each table."""

from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from itertools import product

import numpy as np

from planner.constraints import SHARDING_TYPES
from planner.cost import work as w
from planner.cost.demand import Demand, Floats, Ints, Records
from planner.cost.loads import Placed, price_pieces
from planner.cost.model import PIECE, CostModel
from planner.errors import PlannerError

# `bands` row ranges times `strips` column ranges, each on a rank of its own. With the pieces
# spread perfectly the cut adds `price` seconds to a step and `total_bytes` to the job; one piece
# puts `size` seconds and `piece_bytes` on its owner.
CUT = np.dtype(
    [(name, np.int64) for name in ("table", "route", "bands", "strips", "on_one_host")]
    + [(name, np.float64) for name in ("price", "size", "piece_bytes", "total_bytes")]
)
# The CPU kernels work on at least four columns at a time.
_LEAST_WIDTH = 4


def list_cuts(model: CostModel, tables: Ints, most_pieces: Ints) -> Records:
    """Return `CUT` records, table by table. Constraints may call for more than `most_pieces`."""
    demands = model.demands
    forms = [
        _allowed(demands.each[table], model, most)
        for table, most in zip(tables.tolist(), most_pieces.tolist(), strict=True)
    ]
    cuts = np.zeros(sum(map(len, forms)), CUT)
    table = cuts["table"] = np.repeat(tables, [len(each) for each in forms])
    route, bands, strips, cuts["on_one_host"] = np.concatenate(forms).T
    cuts["route"], cuts["bands"], cuts["strips"] = route, bands, strips
    rows, width = -(-demands.rows[table] // bands), demands.dim[table] / strips
    work = model.work(
        w.Shapes(table, route, rows, width, 1 / bands, 1 / bands, bands > 1, strips > 1)
    )
    count, copied = np.where(route == w.COPY, model.ranks, bands * strips), route == w.COPY
    cuts["price"], cuts["size"] = count * (model.price @ work), model.size @ work * ~copied
    owned, asked = model.owner[-1] @ work, model.other[-1] @ work
    cuts["piece_bytes"] = owned * np.ceil(width) / width
    cuts["total_bytes"] = count * (owned + (model.ranks - 1) * asked)
    return cuts


def all_cuts(model: CostModel, table: int) -> Records:
    """Return every cut of one table, however fine."""
    return list_cuts(model, np.array([table]), np.array([model.ranks]))


def cut_tables(model: CostModel, cuts: Records) -> list[Placed]:
    """Return each cut's pieces, not yet on ranks. Row ranges get equal work, not equal rows."""
    counts = cuts["bands"] * cuts["strips"]
    starts, each = np.cumsum(counts) - counts, np.repeat(cuts, counts)
    band, strip = np.divmod(np.arange(len(each)) - np.repeat(starts, counts), each["strips"])
    pieces = np.zeros(len(each), PIECE)
    pieces["table"], pieces["route"] = each["table"], each["route"]
    pieces["start"], pieces["stop"] = _part(model.demands.rows[each["table"]], each["bands"], band)
    left, right = _part(model.demands.dim[each["table"]], each["strips"], strip)
    pieces["column"], pieces["width"] = left, right - left
    for index in np.flatnonzero(model.demands.is_skewed[cuts["table"]] & (cuts["bands"] > 1)):
        cut, own = cuts[index], slice(starts[index], starts[index] + counts[index])
        shares = np.full(cut["bands"], 1 / cut["bands"])
        edges = edges_by_work(model, int(cut["table"]), int(cut["route"]), shares)
        pieces["start"][own], pieces["stop"][own] = edges[band[own]], edges[band[own] + 1]
    return price_pieces(model, pieces, counts)


def edges_by_work(model: CostModel, table: int, route: int, shares: Floats) -> Ints:
    """Return the edges of non-empty row ranges that have these shares of a table's work."""
    demands, count = model.demands, len(shares)
    rows, known, wanted = demands.rows[table], demands.each[table].statistics, np.cumsum(shares)
    if known is None:
        edges = wanted * rows
    else:
        # Some of the work follows the ids, and the rest the distinct ids.
        ids, distinct, no = np.array([1.0, 0, 0]), np.array([0.0, 1, 0]), np.zeros(3, dtype=bool)
        number, dim = np.full(3, table), np.full(3, demands.dim[table])
        shapes = w.Shapes(number, np.full(3, route), ids, dim, ids, distinct, no, no)
        sizes = model.size @ model.work(shapes)
        weights = sizes[:2] - sizes[2] + 1e-15
        below = weights @ [known.ids_below, known.distinct_below] / weights.sum()
        edges = np.interp(wanted, below, known.row_edges)
    order = np.arange(1, count + 1)
    spare = np.maximum.accumulate(np.rint(edges).astype(np.int64) - order).clip(0, rows - count)
    return np.concatenate([[0], (spare + order)[:-1], [rows]])


def _part(size: Ints, parts: Ints, index: Ints) -> tuple[Ints, Ints]:
    """Return the ends of one of `parts` ranges that differ by at most one, the longer first."""
    length, longer = np.divmod(size, parts)
    start = index * length + np.minimum(index, longer)
    return start, start + length + (index < longer)


def _allowed(demand: Demand, model: CostModel, most_pieces: int) -> Ints:
    table, limits = demand.table, demand.constraints
    pinned = set(limits.ranks or ())
    ranks = len(pinned) or model.ranks
    host = max(
        Counter(rank // model.host_size for rank in pinned).values(), default=model.host_size
    )
    types = tuple(limits.sharding_types or SHARDING_TYPES) if model.ranks > 1 else ("table_wise",)
    strips = table.dim // (limits.min_partition or _LEAST_WIDTH)
    if limits.sharding_types and not limits.min_partition:
        strips = max(strips, min(table.dim, 2))
    may_copy = ranks == model.ranks and demand.cache_ratio is None
    forms = _forms(
        tuple(name for name in types if name != "data_parallel" or may_copy),
        bands=min(ranks, table.rows),
        strips=max(min(ranks, strips), 1),
        pieces=min(ranks, max(most_pieces, 4)),
        host=host if limits.sharding_types else 0,
        pools=table.pooled and model.ranks > 1,
    )
    if not len(forms):
        raise PlannerError(
            f"table {table.label} must be on every rank to be data_parallel, but is pinned to "
            f"{sorted(pinned)}; drop ranks= or allow another layout"
        )
    return forms


@lru_cache(maxsize=1024)
def _forms(
    types: tuple[str, ...], *, bands: int, strips: int, pieces: int, host: int, pools: bool
) -> Ints:
    """Return (route, bands, strips, on one host), simplest first.

    A layout that the table or the job is too small for stands for the nearest one that is possible.
    """
    by_rows, by_columns = (list(_counts(min(most, pieces))) for most in (bands, strips))
    grids = [(a, b, 0) for a, b in product(by_rows, by_columns) if a * b <= pieces]
    shapes = {
        "table_wise": [(1, 1, 0)],
        "row_wise": [(a, 1, 0) for a in by_rows],
        "column_wise": [(1, b, 0) for b in by_columns],
        "grid_shard": grids or [(by_rows[0], 1, 0)],
        "table_row_wise": [(min(host, bands), 1, 1)] if host else [],
        "table_column_wise": [(1, min(host, strips), 1)] if host else [],
    }
    allowed = {shape for name in types for shape in shapes.get(name, ())}
    forms = [
        (route, *shape)
        for shape in sorted(allowed, key=lambda shape: (shape[0] * shape[1], shape[1], shape[2]))
        for route in (w.ROWS, w.BAGS)[: 1 + pools]
    ]
    forms += [(w.COPY, 1, 1, 0)] * ("data_parallel" in types)
    return np.array(forms, dtype=np.int64).reshape(-1, 4)


def _counts(most: int) -> Iterator[int]:
    """Yield 2 to 8, then steps of about a quarter, ending with `most`."""
    count = 2
    while count < most:
        yield count
        count += 1 << max(count.bit_length() - 3, 0)
    yield most
