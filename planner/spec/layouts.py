"""Layouts: functions that cut a table into rectangles, for hand-written plans.

Every layout but `data_parallel` takes `route`: "rows" sends each distinct row once, and "bags"
pools at the owner, which pays for long bags. With `cache_ratio`, only that share of each piece's
rows is on its device. A rank whose share would be empty holds nothing.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

from planner.spec.discovery import describe_tables, is_collection, is_managed
from planner.spec.errors import PlannerError, require_count
from planner.spec.options import torchrec_options
from planner.spec.placement import ModulePlan, Route, Shard, TablePlan, check_names
from planner.spec.tables import Table
from planner.spec.topology import Topology, running_topology


@dataclass(frozen=True, slots=True)
class Layout:
    """A rule for sharding a table, which `place` applies to a table and a topology."""

    cut: Callable[[Table, Topology], Sequence[Shard]]
    route: Route = "rows"
    cache_ratio: float | None = None

    def place(self, table: Table, topology: Topology) -> TablePlan:
        """Return the checked placement of `table`."""
        try:
            shards = tuple(self.cut(table, topology))
        except PlannerError as error:
            raise PlannerError(f"table {table.label}: {error}") from None
        return TablePlan(table.name, table.rows, table.dim, shards, self.route, self.cache_ratio)


_KERNEL = {"compute_kernel": "for a cached table, give cache_ratio"}
_ONE_DEVICE = "all shards are on the job's devices; for host memory give cache_ratio"


@torchrec_options("device compute_kernel", device=_ONE_DEVICE, **_KERNEL)
def table_wise(rank: int, *, route: Route = "rows", cache_ratio: float | None = None) -> Layout:
    """Put the whole table on one rank."""
    return Layout(
        lambda table, _: [Shard(rank, range(table.rows), range(table.dim))], route, cache_ratio
    )


@torchrec_options(
    "sizes_placement compute_kernel num_buckets",
    sizes_placement="give sizes",
    num_buckets="give sizes",
    **_KERNEL,
)
def row_wise(
    *,
    ranks: Sequence[int] | None = None,
    sizes: Sequence[int] | None = None,
    route: Route = "rows",
    cache_ratio: float | None = None,
) -> Layout:
    """Give each of `ranks` (default: all) a block of rows: `sizes`, or `ceil(rows / ranks)`.

    A dynamic table's blocks are whole buckets.
    """

    def cut(table: Table, topology: Topology) -> list[Shard]:
        return _cut_rows(table, range(table.dim), _holders(ranks, sizes, topology), sizes)

    return Layout(cut, route, cache_ratio)


@torchrec_options("compute_kernel device_types", device_types=_ONE_DEVICE, **_KERNEL)
def column_wise(
    ranks: Sequence[int] | None = None,
    size_per_rank: Sequence[int] | None = None,
    *,
    route: Route = "rows",
    cache_ratio: float | None = None,
) -> Layout:
    """Give each of `ranks` (default: all) a block of columns. A rank may be named twice.

    Without `size_per_rank` the widths differ by at most one, the wider ones first.
    """

    def cut(table: Table, topology: Topology) -> list[Shard]:
        holders = _holders(ranks, size_per_rank, topology)
        return _cut_columns(table.rows, table.dim, holders, size_per_rank)

    return Layout(cut, route, cache_ratio)


def data_parallel() -> Layout:
    """Put a copy of the table on every rank."""
    return Layout(
        lambda table, topology: [
            Shard(rank, range(table.rows), range(table.dim)) for rank in range(topology.world_size)
        ]
    )


def table_row_wise(
    host_index: int, *, route: Route = "rows", cache_ratio: float | None = None
) -> Layout:
    """Split the rows over the ranks of one host."""
    return grid_shard([host_index], route=route, cache_ratio=cache_ratio)


def table_column_wise(
    host_index: int, *, route: Route = "rows", cache_ratio: float | None = None
) -> Layout:
    """Split the columns over the ranks of one host."""
    return Layout(
        lambda table, topology: _cut_columns(table.rows, table.dim, topology.ranks_of(host_index)),
        route,
        cache_ratio,
    )


def grid_shard(
    host_indexes: Sequence[int], *, route: Route = "rows", cache_ratio: float | None = None
) -> Layout:
    """Split the columns over hosts, and each host's columns by rows over its ranks."""

    def cut(table: Table, topology: Topology) -> list[Shard]:
        return [
            shard
            for strip in _cut_columns(table.rows, table.dim, host_indexes)
            for shard in _cut_rows(table, strip.cols, topology.ranks_of(strip.rank))
        ]

    return Layout(cut, route, cache_ratio)


def from_shards(
    shards: Sequence[Shard], *, route: Route = "rows", cache_ratio: float | None = None
) -> Layout:
    """Use hand-written rectangles. They must tile the table, with one row range a rank."""
    return Layout(lambda table, topology: shards, route, cache_ratio)


def construct_module_sharding_plan(
    module: Any,
    per_param_sharding: Mapping[str, Layout],
    sharder: Any = None,
    local_size: int | None = None,
    world_size: int | None = None,
    device_type: str | None = None,
) -> ModulePlan:
    """Return the plan of one collection, given a layout for each of its tables.

    Args:
        sharder: Ignored; accepted as in TorchRec.
        local_size: The ranks a host, for the two-level layouts. Defaults to the running job's.
        world_size: Defaults to the running job's.
        device_type: "cpu" or "cuda". The rectangles are the same on both.
    """
    if not is_collection(module) and not is_managed(module):
        raise PlannerError(
            f"expected an embedding collection, got {type(module).__name__}; pass the collection "
            f"itself, and put the result in a ShardingPlan under its module path"
        )
    topology = running_topology(device_type or "cpu", world_size, local_size)
    tables = describe_tables(module)
    check_names("table", given=list(per_param_sharding), needed=[table.name for table in tables])
    for name, layout in per_param_sharding.items():
        if not isinstance(layout, Layout):
            raise PlannerError(
                f"table {name!r} needs a layout such as row_wise() or from_shards([...]), "
                f"got {layout!r}"
            )
    placed = tuple(per_param_sharding[table.name].place(table, topology) for table in tables)
    plan = ModulePlan(placed, topology.world_size)
    plan.check_covers(tables)
    return plan


def _holders(
    ranks: Sequence[int] | None, sizes: Sequence[int] | None, topology: Topology
) -> Sequence[int]:
    if ranks is None:
        return range(topology.world_size if sizes is None else len(sizes))
    if sizes is not None and len(sizes) != len(ranks):
        raise PlannerError(f"{len(ranks)} ranks were given {len(sizes)} sizes; give one size each")
    return ranks


def _cut_rows(
    table: Table, cols: range, ranks: Sequence[int], sizes: Sequence[int] | None = None
) -> list[Shard]:
    require_count("the number of ranks", len(ranks))
    if sizes is None:
        block = -(-table.row_units // len(ranks))
        edges = (table.unit_edge(i * block) for i in range(len(ranks) + 1))
        sizes = [stop - start for start, stop in pairwise(edges)]
    return [Shard(rank, rows, cols) for rank, rows in _blocks(ranks, sizes)]


def even_columns(rows: int, dim: int, world_size: int) -> tuple[Shard, ...]:
    """Return the shards that `column_wise()` gives a table of this shape."""
    return tuple(_cut_columns(rows, dim, range(world_size)))


def _cut_columns(
    rows: int, dim: int, ranks: Sequence[int], sizes: Sequence[int] | None = None
) -> list[Shard]:
    require_count("the number of ranks", len(ranks))
    if sizes is None:
        width, wider = divmod(dim, len(ranks))
        sizes = [width + (i < wider) for i in range(len(ranks))]
    return [Shard(rank, range(rows), cols) for rank, cols in _blocks(ranks, sizes)]


def _blocks(ranks: Sequence[int], sizes: Sequence[int]) -> list[tuple[int, range]]:
    for size in sizes:
        require_count("a size", size, least=0)
    edges = pairwise(accumulate(sizes, initial=0))
    return [(rank, range(a, b)) for rank, (a, b) in zip(ranks, edges, strict=True) if a < b]
