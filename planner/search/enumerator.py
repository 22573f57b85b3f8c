"""The ways to shard one table.

A *sharding option* is a grid of row ranges and column ranges, with a route. It is even, except
that its last row range may be short. Others are built on request, to match the ranks' load and
free memory.
"""

from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from itertools import product

import numpy as np

from planner.cost import work as w
from planner.cost.loads import Loads, PlacedTable, price_pieces
from planner.cost.model import PIECE, CostModel
from planner.cost.workload import Flags, Floats, Ints, Records, Workload
from planner.search.stage_groups import GROUPS, group_sizes
from planner.spec.constraints import SHARDING_TYPES
from planner.spec.errors import PlannerError

# `row_parts` row ranges times `col_parts` column ranges make `pieces`, each on a rank of its own.
# The last row range is `last` times as large as the others. Spread perfectly, they add `price`
# seconds to a step and `total_bytes` to the job. The first puts `size` seconds and `piece_bytes` on
# its owner; `sizes` has the seconds by group of stages.
SHARDING_OPTION = np.dtype(
    [(n, np.int64) for n in ("table", "route", "row_parts", "col_parts", "pieces", "on_one_host")]
    + [(n, np.float64) for n in ("last", "price", "size", "piece_bytes", "total_bytes")]
    + [("sizes", np.float64, GROUPS)]
)
# The CPU kernels work on at least four columns at a time.
_MIN_WIDTH = 4
# The short ranges of two or three tables together are as large as a full one.
_SHORT_RANGES, _MAX_PARTS_WITH_SHORT = (1 / 2, 1 / 3), 8


def enumerate_options(model: CostModel, tables: Ints, max_pieces: Ints) -> Records:
    """Return the tables' options, in order. Constraints may call for more than `max_pieces`."""
    arrays = model.arrays
    grids = [
        _allowed_grids(arrays.workloads[table], model, most)
        for table, most in zip(tables.tolist(), max_pieces.tolist(), strict=True)
    ]
    options = np.zeros(sum(map(len, grids)), SHARDING_OPTION)
    options["table"] = np.repeat(tables, [len(each) for each in grids])
    route, row_parts, col_parts, options["on_one_host"] = np.concatenate(grids).T
    options["route"], options["row_parts"], options["col_parts"] = route, row_parts, col_parts
    options["pieces"] = row_parts * col_parts
    options["last"] = 1
    return _priced(model, options)


def with_short_ranges(model: CostModel, options: Records, tables: Ints) -> Records:
    """Return the even options, and for some tables also row-wise ones with a short last range."""
    parts = options["row_parts"]
    by_rows = (
        (parts > 1)
        & (parts <= _MAX_PARTS_WITH_SHORT)
        & (options["col_parts"] == 1)
        & (options["on_one_host"] == 0)
    )
    short = options[by_rows & np.isin(options["table"], tables)].repeat(len(_SHORT_RANGES))
    short["last"] = np.resize(_SHORT_RANGES, len(short))
    both = np.concatenate([options, _priced(model, short)])
    return both[np.argsort(both["table"], kind="stable")]


def _priced(model: CostModel, options: Records) -> Records:
    """Return the options with their prices, sizes and bytes filled in."""
    arrays, table, route = model.arrays, options["table"], options["route"]
    row_parts, col_parts, replicated = (
        options["row_parts"],
        options["col_parts"],
        route == w.REPLICATED,
    )

    def work_at(where: Flags | slice, ranges: Floats) -> Floats:
        own, share = table[where], 1 / ranges
        shape = np.ceil(arrays.rows[own] / ranges), arrays.dim[own] / col_parts[where], share, share
        return model.work(w.Shapes(own, route[where], *shape, ranges > 1, col_parts[where] > 1))

    ranges, is_short = row_parts - 1 + options["last"], options["last"] < 1
    work, width = work_at(slice(None), ranges), arrays.dim[table] / col_parts
    total = np.where(replicated, model.ranks, options["pieces"]) * work
    if is_short.any():
        total[:, is_short] += (
            work_at(is_short, (ranges / options["last"])[is_short]) - work[:, is_short]
        )
    options["price"] = model.price @ total
    options["sizes"] = (group_sizes(model) @ work * ~replicated).T
    options["size"] = options["sizes"].sum(axis=1)
    options["piece_bytes"] = model.owner[-1] @ work * np.ceil(width) / width
    options["total_bytes"] = (model.owner[-1] + (model.ranks - 1) * model.other[-1]) @ total
    return options


def all_options(model: CostModel, table: int) -> Records:
    """Return every option of one table, however many pieces it has."""
    return enumerate_options(model, np.array([table]), np.array([model.ranks]))


def build_pieces(model: CostModel, options: Records) -> list[PlacedTable]:
    """Return each option's pieces, not yet on ranks. Row ranges get equal work, not equal rows."""
    arrays, counts = model.arrays, options["pieces"]
    starts, each = np.cumsum(counts) - counts, np.repeat(options, counts)
    position = np.arange(len(each)) - np.repeat(starts, counts)
    row_part, col_part = np.divmod(position, each["col_parts"])
    pieces = np.zeros(len(each), PIECE)
    pieces["table"], pieces["route"] = each["table"], each["route"]
    units = _part(arrays.row_units[each["table"]], each["row_parts"], row_part)
    pieces["start"], pieces["stop"] = (arrays.unit_edges(each["table"], own) for own in units)
    left, right = _part(arrays.dim[each["table"]], each["col_parts"], col_part)
    pieces["column"], pieces["width"] = left, right - left
    is_uneven = arrays.has_statistics[options["table"]] & (options["row_parts"] > 1)
    for index in np.flatnonzero(is_uneven | (options["last"] < 1)):
        option, own = options[index], slice(starts[index], starts[index] + counts[index])
        shares = np.append(np.ones(option["row_parts"] - 1), option["last"])
        shares /= shares.sum()
        edges = edges_by_work(model, int(option["table"]), int(option["route"]), shares)
        pieces["start"][own], pieces["stop"][own] = edges[row_part[own]], edges[row_part[own] + 1]
    return price_pieces(model, pieces, counts)


def edges_by_work(model: CostModel, table: int, route: int, shares: Floats) -> Ints:
    """Return the edges of non-empty row ranges that have these shares of a table's work."""
    arrays, count = model.arrays, len(shares)
    rows, known, wanted = arrays.rows[table], arrays.workloads[table].statistics, np.cumsum(shares)
    if known is None:
        edges = wanted * rows
    else:
        # Some of the work follows the ids, and the rest the distinct ids.
        ids, distinct, no = np.array([1.0, 0, 0]), np.array([0.0, 1, 0]), np.zeros(3, dtype=bool)
        number, dim = np.full(3, table), np.full(3, arrays.dim[table])
        shapes = w.Shapes(number, np.full(3, route), ids, dim, ids, distinct, no, no)
        sizes = model.size @ model.work(shapes)
        weights = sizes[:2] - sizes[2] + 1e-15
        below = weights @ [known.ids_below, known.distinct_below] / weights.sum()
        edges = np.interp(wanted, below, known.row_edges)
    order, units = np.arange(1, count + 1), arrays.row_units[table]
    nearest = np.rint(edges * (units / rows)).astype(np.int64)
    spare = np.maximum.accumulate(nearest - order).clip(0, units - count)
    return arrays.unit_edges(table, np.concatenate([[0], (spare + order)[:-1], [units]]))


def _part(size: Ints, parts: Ints, index: Ints) -> tuple[Ints, Ints]:
    """Return the ends of one of `parts` ranges that differ by at most one, the longer first."""
    length, longer = np.divmod(size, parts)
    start = index * length + np.minimum(index, longer)
    return start, start + length + (index < longer)


def _allowed_grids(workload: Workload, model: CostModel, max_pieces: int) -> Ints:
    table, limits = workload.table, workload.constraints
    pinned = set(limits.ranks or ())
    ranks = len(pinned) or model.ranks
    host = max(
        Counter(rank // model.host_size for rank in pinned).values(), default=model.host_size
    )
    types = tuple(limits.sharding_types or SHARDING_TYPES) if model.ranks > 1 else ("table_wise",)
    col_parts = table.dim // (limits.min_partition or _MIN_WIDTH)
    if limits.sharding_types and not limits.min_partition:
        col_parts = max(col_parts, min(table.dim, 2))
    may_replicate = ranks == model.ranks and workload.cache_ratio is None
    grids = _grids(
        tuple(name for name in types if name != "data_parallel" or may_replicate),
        row_parts=min(ranks, table.row_units),
        col_parts=max(min(ranks, col_parts), 1),
        pieces=min(ranks, max(max_pieces, 4)),
        host=host if limits.sharding_types else 0,
        pools=table.pooled and model.ranks > 1,
    )
    if not len(grids):
        raise PlannerError(
            f"table {table.label} must be on every rank to be data_parallel, but is pinned to "
            f"{sorted(pinned)}; drop ranks= or allow another layout"
        )
    return grids


@lru_cache(maxsize=1024)
def _grids(
    types: tuple[str, ...], *, row_parts: int, col_parts: int, pieces: int, host: int, pools: bool
) -> Ints:
    """Return (route, row parts, column parts, on one host), simplest first.

    Where the table or the job is too small for a layout, the nearest possible one is used.
    """
    by_rows, by_columns = (list(_counts(min(most, pieces))) for most in (row_parts, col_parts))
    two_way = [(a, b, 0) for a, b in product(by_rows, by_columns) if a * b <= pieces]
    shapes = {
        "table_wise": [(1, 1, 0)],
        "row_wise": [(a, 1, 0) for a in by_rows],
        "column_wise": [(1, b, 0) for b in by_columns],
        "grid_shard": two_way or [(by_rows[0], 1, 0)],
        "table_row_wise": [(min(host, row_parts), 1, 1)] if host else [],
        "table_column_wise": [(1, min(host, col_parts), 1)] if host else [],
    }
    allowed = {shape for name in types for shape in shapes.get(name, ())}
    grids = [
        (route, *shape)
        for shape in sorted(allowed, key=lambda shape: (shape[0] * shape[1], shape[1], shape[2]))
        for route in (w.ROWS, w.BAGS)[: 1 + pools]
    ]
    grids += [(w.REPLICATED, 1, 1, 0)] * ("data_parallel" in types)
    return np.array(grids, dtype=np.int64).reshape(-1, 4)


def _counts(most: int) -> Iterator[int]:
    """Yield 2 to 8, then steps of about a quarter, ending with `most`."""
    count = 2
    while count < most:
        yield count
        count += 1 << max(count.bit_length() - 3, 0)
    yield most


def allowed_ranks(model: CostModel, table: int) -> Flags:
    """Return which ranks may hold a piece of a table."""
    pinned = model.arrays.workloads[table].constraints.ranks
    return np.ones(model.ranks, bool) if pinned is None else np.isin(range(model.ranks), pinned)


def balance_rows(loads: Loads, table: int, weights: Floats, counts: list[int]) -> list[PlacedTable]:
    """Return a table in row ranges that balance the load, for each route and count of ranks."""
    allowed = _ranks_for(loads, table, "row_wise")
    found = (
        _balance_rows(loads, whole, weights, count, allowed)
        for whole in (_unsplit(loads.model, table) if allowed.any() else ())
        for count in counts
    )
    # A table that stays whole is one of the even options, if its constraints allow that.
    return [placed for placed in found if placed and len(placed.pieces) > 1]


def fit_columns(loads: Loads, table: int) -> list[PlacedTable]:
    """Return a table in column ranges as wide as the emptiest ranks can take, on each route."""
    arrays, allowed, found = loads.model.arrays, _ranks_for(loads, table, "column_wise"), []
    rows, dim = arrays.rows[table], arrays.dim[table]
    least = arrays.workloads[table].constraints.min_partition or 1
    fixed, per_column = rows * arrays.held[:, table]
    for whole in _unsplit(loads.model, table) if allowed.any() else ():
        buffers = whole.base[-1] + max(whole.extra[0, -1] - fixed - per_column * dim, 0)
        room = ((loads.free_bytes - fixed - buffers) // per_column).clip(0, dim - least) * allowed
        ranks = _ranks_with_room(-room, room * (room >= least), dim, 2)
        if ranks is not None and least * len(ranks) <= dim:
            pieces = np.repeat(whole.pieces, len(ranks))
            widths = _add_remainder(np.full(len(ranks), least), room[ranks], dim)
            pieces["rank"], pieces["width"] = ranks, widths
            pieces["column"] = widths.cumsum() - widths
            found.append(_if_it_fits(loads, pieces))
    return [placed for placed in found if placed]


def _ranks_for(loads: Loads, table: int, layout: str) -> Flags:
    """Return the ranks over which a table may be spread in a layout, or in its one-host form."""
    model, workload = loads.model, loads.model.arrays.workloads[table]
    allowed = allowed_ranks(model, table)
    if workload.allows(layout):
        return allowed
    emptiest = (loads.free_bytes * allowed).reshape(-1, model.host_size).sum(axis=1).argmax()
    on_host = np.arange(model.ranks) // model.host_size == emptiest
    return allowed & on_host & workload.allows(f"table_{layout}")


def _unsplit(model: CostModel, table: int) -> list[PlacedTable]:
    """Return the table in one piece, on each of its routes."""
    options = np.zeros(1 + (bool(model.arrays.pooled[table]) and model.ranks > 1), SHARDING_OPTION)
    options["table"], options["route"] = table, (w.ROWS, w.BAGS)[: len(options)]
    options["row_parts"] = options["col_parts"] = options["pieces"] = options["last"] = 1
    return build_pieces(model, options)


def _balance_rows(
    loads: Loads, whole: PlacedTable, weights: Floats, count: int, allowed: Flags
) -> PlacedTable | None:
    """Return a table in uneven row ranges that balance the load, or `None` if it cannot fit.

    It takes `count` ranks, or as many more as memory calls for. `whole` is the table in one piece,
    of which nothing is in `loads`.
    """
    model, table, slots = loads.model, whole.table, loads.slots_of(whole.table)
    rows, units = int(model.arrays.rows[table]), int(model.arrays.row_units[table])
    row_bytes = float(model.arrays.held_row_bytes(table, model.arrays.dim[table]))
    buffers = max(whole.extra[0, -1] - rows * row_bytes, 0)
    slope = whole.extra[0] * weights[slots]
    slope[-1] = 0
    levels = slope @ loads.extra[slots] / (slope @ whole.extra[0] + 1e-300)
    free = (loads.free_bytes - whole.base[-1]) * allowed
    # The owner's buffers follow its share of the ids, which may be its share of the rows, or all.
    for room in (
        (free - 2 * (buffers > 0)) / (row_bytes + buffers / rows),
        (free - buffers) / row_bytes,
    ):
        room = np.floor(room).clip(0, rows)
        ranks = _ranks_with_room(levels, room, rows, min(count, units))
        if ranks is None or len(ranks) > units:
            return None
        shares = _water_fill(levels[ranks], room[ranks] / rows)
        ranks, shares = ranks[shares > 0], shares[shares > 0]
        sizes = np.diff(edges_by_work(model, table, int(whole.pieces["route"][0]), shares))
        if (sizes > room[ranks]).any():
            fitting = np.floor(room[ranks] * (units / rows))
            counts = np.minimum(np.floor(shares * units), fitting).astype(np.int64)
            ends = np.append(0, _add_remainder(counts, fitting, units).cumsum()[:-1])
            sizes = np.diff(model.arrays.unit_edges(table, ends), append=rows)
        ranks, sizes = ranks[sizes > 0], sizes[sizes > 0]
        pieces = np.repeat(whole.pieces, len(sizes))
        pieces["rank"], pieces["stop"] = ranks, np.cumsum(sizes)
        pieces["start"] = pieces["stop"] - sizes
        if placed := _if_it_fits(loads, pieces):
            return placed
    return None


def _if_it_fits(loads: Loads, pieces: Records) -> PlacedTable | None:
    (placed,) = price_pieces(loads.model, pieces, np.array([len(pieces)]))
    taken = placed.base[-1] + loads.spread(pieces["rank"], placed.extra)[-1]
    return placed if (taken <= loads.free_bytes).all() else None


def _ranks_with_room(levels: Floats, room: Floats, rows: int, count: int) -> Ints | None:
    """Return the `count` idlest ranks if they can hold `rows`, or else enough of the emptiest."""
    idlest = np.argsort(np.where(room > 0, levels, np.inf), kind="stable")[: min(count, rows)]
    if room[idlest].sum() >= rows:
        return np.sort(idlest)
    emptiest = np.argsort(-room, kind="stable")
    needed = int(np.searchsorted(room[emptiest].cumsum(), rows)) + 1
    return None if needed > len(room) else np.sort(emptiest[: max(needed, min(count, rows))])


def _water_fill(levels: Floats, most: Floats) -> Floats:
    """Return shares that add up to 1, each at most `most`, that raise the lowest levels first."""
    levels = (levels - levels.min()).clip(max=1e6)
    marks = np.concatenate([levels, levels + most])
    order = np.argsort(marks, kind="stable")
    filling = np.repeat([1, -1], len(levels))[order].cumsum()
    poured = np.append(0, (filling[:-1] * np.diff(marks[order])).cumsum())
    return (np.interp(1, poured, marks[order]) - levels).clip(0, most)


def _add_remainder(sizes: Ints, room: Floats, rows: int) -> Ints:
    """Return `sizes`, with the rows that rounding left over given to whoever has room."""
    spare = room.astype(np.int64) - sizes
    return sizes + np.diff(np.minimum(spare.cumsum(), rows - sizes.sum()), prepend=0)
