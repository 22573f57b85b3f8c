"""A plan as text, and the table printer that all commands share."""

import re
from collections.abc import Iterable, Mapping, Sequence

from rich.cells import cell_len

from planner.spec.errors import format_bytes, printable
from planner.spec.estimate import Estimate
from planner.spec.placement import ModulePlan, TablePlan

_MAX_RANK_CHARACTERS = 24


def format_plan(plan: Mapping[str, ModulePlan], estimate: Estimate | None, summary: str) -> str:
    """Return a line for each table and, where the plan has an estimate, one for each rank."""
    tables = named_tables(plan, estimate)
    why = "why" * any(reason for _, _, reason in tables)
    header = ("table", "shape", "layout", "route", "ranks", "largest shard", why)
    lines = aligned([header, *(_table_row(*each) for each in tables)])
    if estimate:
        header = ("rank", "weights", "state", "buffers", "in all", "capacity", "work a step")
        sizes = (estimate.weight_bytes, estimate.state_bytes, estimate.buffer_bytes)
        figures = (*sizes, estimate.memory_bytes, estimate.capacity_bytes, estimate.rank_seconds)
        ranks = [
            (str(rank), *map(format_bytes, held), format_milliseconds(seconds))
            for rank, (*held, seconds) in enumerate(zip(*figures, strict=True))
        ]
        lines += ["", *aligned([header, *ranks]), "", summary]
        lines += [printable(estimate.caveat)] * bool(estimate.caveat)
        usage = zip(estimate.memory_bytes, estimate.capacity_bytes, strict=True)
        if over := [rank for rank, (size, capacity) in enumerate(usage) if size > capacity]:
            lines.append(
                f"This plan does not fit: it is over the capacity of ranks {_rank_runs(over)}."
            )
    elif summary:
        lines += ["", summary]
    return "\n".join(lines)


def format_replicas(plan: Mapping[str, ModulePlan], replicas: int) -> str:
    """Return the line that says how the ranks form groups."""
    size = next(iter(plan.values())).world_size
    return (
        f"{replicas:,} replica groups of {size:,} rank{'s' * (size > 1)} each hold all tables; "
        f"the ranks shown count within a group."
    )


def format_summary(estimate: Estimate, batch_size: int | None, optimizer: str | None) -> str:
    """Return the plan's time beside the bound, and what it assumed, in two lines."""
    gap = estimate.step_seconds / max(estimate.lower_bound_seconds, 1e-30) - 1
    trains = any(estimate.stage_seconds.get("update", ()))
    return (
        f"Estimated {format_milliseconds(estimate.step_seconds)} a step in the tables, {gap:.1%} "
        f"above the lower bound of {format_milliseconds(estimate.lower_bound_seconds)}.\n"
        f"Assumed: {batch_size} samples a rank, {optimizer if trains else 'inference'}, "
        f"profile {estimate.profile!r}, {format_bytes(estimate.dense_bytes)} of dense parameters, "
        f"{estimate.reserve:.0%} of memory in reserve."
    )


def named_tables(
    plan: Mapping[str, ModulePlan], estimate: Estimate | None
) -> list[tuple[str, TablePlan, str]]:
    """Return each table's full name, placement and reason, with numbers in names in order."""
    reasons = estimate.reasons if estimate else {}
    tables = [
        (f"{path}.{name}" if path else name, table, reasons.get(path, {}).get(name, ""))
        for path, module in plan.items()
        for name, table in module.items()
    ]
    return sorted(tables, key=lambda each: re.sub(r"\d+", lambda n: n[0].zfill(20), each[0]))


def _table_row(name: str, table: TablePlan, reason: str) -> tuple[str, ...]:
    largest = max(table.shards, key=lambda shard: len(shard.rows) * len(shard.cols))
    ranks = _rank_runs(shard.rank for shard in table.shards)
    return (
        name,
        f"{table.num_embeddings:,} x {table.embedding_dim}",
        table.sharding_type
        + (f", {100 * table.cache_ratio:.3g}% cached" if table.cache_ratio else ""),
        "-" if table.is_replicated else table.route,
        ranks if len(ranks) <= _MAX_RANK_CHARACTERS else f"{len(table.pieces())} ranks",
        f"{len(largest.rows):,} x {len(largest.cols)}",
        reason,
    )


def format_milliseconds(seconds: float) -> str:
    """Return a time as the reports show it."""
    return f"{seconds * 1e3:,.2f} ms"


def _rank_runs(ranks: Iterable[int]) -> str:
    held = set(ranks)
    firsts = sorted(rank for rank in held if rank - 1 not in held)
    lasts = sorted(rank for rank in held if rank + 1 not in held)
    return ",".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True))


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return the rows as lines, in columns. Control characters in a cell are shown as escapes."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(_padded, row, widths)).rstrip() for row in cells]


def _padded(text: str, width: int) -> str:
    return text + " " * (width - cell_len(text))
