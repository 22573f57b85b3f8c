"""Where tables are placed: the rectangles that tile each table, and the ranks that hold them."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Literal

from planner.spec.buckets import BUCKET_ROWS, MAX_PIECE_ROWS, NOT_CACHED, nearest_edge
from planner.spec.errors import PlannerError, require_count, suggest
from planner.spec.tables import Table

Route = Literal["rows", "bags"]


def format_range(span: range) -> str:
    """Return a range in half-open notation."""
    return f"[{span.start}, {span.stop})"


@dataclass(frozen=True, slots=True)
class Shard:
    """A non-empty rectangle of a table, and the rank that holds it."""

    rank: int
    rows: range
    cols: range

    def __post_init__(self) -> None:
        require_count("a shard's rank", self.rank, least=0)
        for name, span in (("rows", self.rows), ("cols", self.cols)):
            if not isinstance(span, range) or span.step != 1 or not 0 <= span.start < span.stop:
                raise PlannerError(
                    f"a shard's {name} must be range(start, stop) with 0 <= start < stop, got "
                    f"{span!r}; leave out the shard of a rank that holds nothing"
                )


@dataclass(frozen=True, slots=True)
class Piece:
    """All that one rank holds of a table: a row range, and column ranges stored side by side."""

    rows: range
    cols: tuple[range, ...]

    def __str__(self) -> str:
        columns = " + ".join(map(format_range, self.cols))
        return f"rows {format_range(self.rows)} x columns {columns}" if self.rows else "no rows"

    @property
    def width(self) -> int:
        """The number of columns held."""
        return sum(map(len, self.cols))

    @property
    def columns(self) -> list[int]:
        """The table column of each stored column."""
        return [column for span in self.cols for column in span]

    def widened(self, packing: int, dim: int) -> "Piece":
        """Return the piece with the columns that share a byte with its own, `packing` a byte."""
        spans = (
            range(span.start - span.start % packing, min(span.stop + -span.stop % packing, dim))
            for span in self.cols
        )
        return Piece(self.rows, _joined(spans))


@dataclass(frozen=True, slots=True)
class TablePlan:
    """Shards that tile a table exactly (or each copy all of it), and how its results travel.

    Attributes:
        cache_ratio: The share of each piece's rows that is on the device, if the table is cached.
    """

    name: str
    num_embeddings: int
    embedding_dim: int
    shards: tuple[Shard, ...]
    route: Route = "rows"
    cache_ratio: float | None = None

    def __post_init__(self) -> None:
        if self.cache_ratio is not None:
            check_cache_ratio(self.cache_ratio)
            object.__setattr__(self, "cache_ratio", float(self.cache_ratio))
            if self.is_replicated:
                raise self._error(
                    "a replicated table cannot be cached; split it, or drop the cache"
                )
        if self.route not in ("rows", "bags"):
            raise self._error(f"the route must be 'rows' or 'bags', got {self.route!r}")
        held: dict[int, range] = {}
        for shard in self.shards:
            if shard.rows.stop > self.num_embeddings or shard.cols.stop > self.embedding_dim:
                raise self._error(
                    f"rank {shard.rank}'s rows {format_range(shard.rows)} x columns "
                    f"{format_range(shard.cols)} reach outside its {self.num_embeddings} x "
                    f"{self.embedding_dim}"
                )
            held.setdefault(shard.rank, shard.rows)
        if not self.is_replicated:
            self._check_tiling()
        elif self.route != "rows":
            raise self._error("a replicated table sends no results; leave its route at 'rows'")
        for shard in self.shards:
            if held[shard.rank] != shard.rows:
                raise self._error(
                    f"rank {shard.rank} is given rows {format_range(held[shard.rank])} and "
                    f"{format_range(shard.rows)}, but a rank holds one row range of a table; "
                    f"join them or give one to another rank"
                )

    @property
    def is_replicated(self) -> bool:
        """Whether several ranks each hold the whole table."""
        whole = (range(self.num_embeddings), range(self.embedding_dim))
        return (
            len(self.shards) > 1
            and all((shard.rows, shard.cols) == whole for shard in self.shards)
            and len({shard.rank for shard in self.shards}) == len(self.shards)
        )

    @property
    def sharding_type(self) -> str:
        """The layout's name, for reports. The runtime reads only the rectangles."""
        if self.is_replicated:
            return "data_parallel"
        splits_rows = any(len(shard.rows) < self.num_embeddings for shard in self.shards)
        if any(len(shard.cols) < self.embedding_dim for shard in self.shards):
            return "grid_shard" if splits_rows else "column_wise"
        return "row_wise" if splits_rows else "table_wise"

    def pieces(self) -> dict[int, Piece]:
        """Return what each rank holds, in rank order, without the ranks that hold nothing."""
        by_rank: dict[int, list[Shard]] = {}
        for shard in sorted(self.shards, key=lambda s: (s.rank, s.cols.start)):
            by_rank.setdefault(shard.rank, []).append(shard)
        return {
            rank: Piece(shards[0].rows, _joined(shard.cols for shard in shards))
            for rank, shards in by_rank.items()
        }

    def _check_tiling(self) -> None:
        """Rectangles tile a table exactly if their signed corners cancel out with the table's."""
        corners: Counter[tuple[int, int]] = Counter()
        boxes = [(shard.rows, shard.cols, 1) for shard in self.shards]
        for rows, cols, sign in [
            *boxes,
            (range(self.num_embeddings), range(self.embedding_dim), -1),
        ]:
            corners[rows.start, cols.start] += sign
            corners[rows.stop, cols.stop] += sign
            corners[rows.start, cols.stop] -= sign
            corners[rows.stop, cols.start] -= sign
        if wrong := [column for (_, column), count in corners.items() if count]:
            left = min(wrong)
            self._check_strip(left, min(column for _, column in corners if column > left))

    def _check_strip(self, left: int, right: int) -> None:
        """Raise unless the shards between two column edges chain from row 0 to the end."""
        strip = sorted((s.rows.start, s.rows.stop, s.rank) for s in self.shards if left in s.cols)
        reached, holder = 0, -1
        for start, stop, rank in [*strip, (self.num_embeddings, self.num_embeddings, -1)]:
            if start > reached:
                raise self._error(
                    f"the shards leave a gap: no rank holds rows [{reached}, {start}) x "
                    f"columns [{left}, {right}); extend a shard to cover it"
                )
            if start < reached:
                raise self._error(
                    f"the shards of ranks {holder} and {rank} overlap in rows [{start}, "
                    f"{min(reached, stop)}) x columns [{left}, {right}); shrink one of them"
                )
            reached, holder = stop, rank

    def _error(self, problem: str) -> PlannerError:
        return PlannerError(f"table {self.name!r}: {problem}")


@dataclass(frozen=True, slots=True)
class ModulePlan(Mapping[str, TablePlan]):
    """The placement of one collection's tables, by table name."""

    tables: tuple[TablePlan, ...]
    world_size: int
    _by_name: Mapping[str, TablePlan] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_by_name", {table.name: table for table in self.tables})
        require_count("world_size", self.world_size)
        for table in self.tables:
            ranks = sorted({shard.rank for shard in table.shards})
            if ranks[-1] >= self.world_size:
                raise PlannerError(
                    f"table {table.name!r} is placed on rank {ranks[-1]}, but a world of "
                    f"{self.world_size} has ranks 0 to {self.world_size - 1}"
                )
            if table.is_replicated and len(ranks) != self.world_size:
                raise PlannerError(
                    f"table {table.name!r} has whole copies that overlap on ranks {ranks} of "
                    f"{self.world_size}; keep one copy, or one on every rank (data_parallel)"
                )

    def __getitem__(self, name: str) -> TablePlan:
        if name not in self._by_name:
            raise KeyError(f"the plan has no table {name!r}; {suggest(name, self)}")
        return self._by_name[name]

    def __iter__(self) -> Iterator[str]:
        return (table.name for table in self.tables)

    def __len__(self) -> int:
        return len(self.tables)

    def check_covers(self, tables: Sequence[Table]) -> None:
        """Raise unless this plan places exactly `tables`, at their shapes."""
        check_names("table", given=list(self), needed=[table.name for table in tables])
        for table in tables:
            plan = self[table.name]
            if (plan.num_embeddings, plan.embedding_dim) != (table.rows, table.dim):
                raise PlannerError(
                    f"table {table.label} is {table.rows} x {table.dim}, but the plan is for "
                    f"{plan.num_embeddings} x {plan.embedding_dim}; plan again for this model"
                )
            if plan.route == "bags" and not table.pooled:
                raise PlannerError(
                    f"table {table.label} returns sequences, so it has no bags to pool; "
                    f"use route='rows'"
                )
            if table.dynamic:
                _check_dynamic(table, plan)


def _check_dynamic(table: Table, plan: TablePlan) -> None:
    subject = f"table {table.label} is dynamic"
    if plan.cache_ratio is not None:
        raise PlannerError(f"{subject}, and {NOT_CACHED}")
    for shard in plan.shards:
        if (edge := nearest_edge(table.rows, shard.rows.start)) != shard.rows.start:
            raise PlannerError(
                f"{subject}, so it is cut only between buckets: at multiples of {BUCKET_ROWS} that "
                f"leave at least {BUCKET_ROWS} rows. Rank {shard.rank}'s rows begin at "
                f"{shard.rows.start:,}; cut at {edge:,}, or use row_wise() without sizes"
            )
        if len(shard.rows) > MAX_PIECE_ROWS:
            raise PlannerError(
                f"{subject}, and rank {shard.rank} would hold {len(shard.rows):,} of its rows, "
                f"past the limit of {MAX_PIECE_ROWS:,}; split it by rows over more ranks"
            )


def check_names(kind: str, *, given: Sequence[str], needed: Sequence[str]) -> None:
    """Raise unless a plan names exactly the tables, or collections, that the model has."""
    if unknown := sorted(set(given) - set(needed)):
        raise PlannerError(
            f"the plan names {kind} {unknown[0]!r}, which the model lacks; "
            f"{suggest(unknown[0], needed)}"
        )
    if missing := sorted(set(needed) - set(given)):
        raise PlannerError(f"the plan leaves out {kind} {missing[0]!r}; give every {kind} a place")


def check_cache_ratio(ratio: object) -> None:
    """Raise unless `ratio` is a share of a table's rows."""
    if isinstance(ratio, bool) or not isinstance(ratio, Real) or not 0 < float(ratio) <= 1:
        raise PlannerError(f"cache_ratio must be above 0 and at most 1, got {ratio!r}")


def cache_rows(rows: int, ratio: float | None) -> int:
    """Return how many of a piece's rows are on its device: all, or the ratio's and at least one."""
    return rows if ratio is None else min(max(int(round(rows * ratio, 6)), 1), rows)


def _joined(spans: Iterable[range]) -> tuple[range, ...]:
    joined: list[range] = []
    for span in spans:
        if joined and joined[-1].stop >= span.start:
            joined[-1] = range(joined[-1].start, span.stop)
        else:
            joined.append(span)
    return tuple(joined)
