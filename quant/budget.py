"""Choosing each table's width, for the least error within a number of bytes."""

import heapq
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from planner.spec.tables import DataType
from quant.codec import check_bounds, encode, rows_that_fit
from quant.float_tables import Block, FloatTable, checkpoint_tables, model_tables, tables_group
from quant.report import QuantReport, squared_error, squared_sum, table_report
from quant.widths import Width, as_data_type, by_table
from sharding.checkpoint.reader import Checkpoint, Progress, ignore_progress
from sharding.comm.objects import gather, run_and_sync_errors
from sharding.parallel.checks import refuse_differences

WIDTHS = (DataType.FP16, DataType.INT8, DataType.INT4, DataType.INT2)
_WHAT = "choosing widths"


def choose_widths(
    source: nn.Module | str | os.PathLike[str],
    budget_bytes: float,
    *,
    importance: Mapping[str, float] | None = None,
    widths: Sequence[Width] = WIDTHS,
) -> QuantReport:
    """Return the widths with the least error whose tables, unsharded, take at most the budget.

    The error is the mean squared error of a row, summed over the tables. It is measured on every
    row of `source`, a float model or a checkpoint's folder. On a wrapped model this is collective.

    Args:
        importance: What a table's error is multiplied by, such as its ids a sample. Defaults to 1.
        widths: The types to choose from.
    """
    group = tables_group(source)
    with ExitStack() as stack:

        def find() -> list[FloatTable]:
            if isinstance(source, nn.Module):
                return model_tables(source)
            return list(checkpoint_tables(stack.enter_context(Checkpoint(source))).values())

        tables = run_and_sync_errors(group, find, _WHAT)
        return choose_table_widths(tables, budget_bytes, importance, widths, group)


def choose_table_widths(
    tables: Sequence[FloatTable],
    budget_bytes: float,
    importance: Mapping[str, float] | None,
    widths: Sequence[Width] = WIDTHS,
    group: dist.ProcessGroup | None = None,
    progress: Progress = ignore_progress,
) -> QuantReport:
    """Do the work of `choose_widths`. Its progress is in bytes of FP32 values."""

    def check() -> tuple[list[DataType], list[float]]:
        if not isinstance(budget_bytes, Real) or not 0 <= budget_bytes < math.inf:
            raise ValueError(f"budget_bytes must be a number of bytes, got {budget_bytes!r}")
        given = by_table("importance", importance, [table.name for table in tables])
        factors = [1.0 if factor is None else float(factor) for factor in given]
        if (
            not isinstance(widths, list | tuple)
            or not widths
            or not all(0 <= factor < math.inf for factor in factors)
        ):
            raise ValueError("give a list of widths, and an importance of 0 or more for a table")
        return list(dict.fromkeys(map(as_data_type, widths))), factors

    types, factors = run_and_sync_errors(group, check, _WHAT)
    settings = {
        "budget_bytes": repr(budget_bytes),
        "widths": repr(types),
        "importance": repr(factors),
    }
    refuse_differences(gather(group, settings, _WHAT), "quantizing")
    sizes = np.array([[table.nbytes(each) for each in types] for table in tables])
    _refuse_small_budget(int(sizes.min(axis=1).sum()), budget_bytes)
    sums = np.array(
        [
            run_and_sync_errors(group, partial(_measure, t, t.blocks(), types, progress), _WHAT)
            for t in tables
        ]
    )
    sums = np.sum(gather(group, sums, _WHAT), axis=0)
    errors, fits = sums[:, 1:], np.isfinite(sums[:, 1:])
    for table, own in zip(tables, fits, strict=True):
        if not own.any():
            raise ValueError(f"none of the widths can hold all rows of table '{table.name}'")
    _refuse_small_budget(int(np.where(fits, sizes, sizes.max()).min(axis=1).sum()), budget_bytes)
    weights = np.array([factor / table.rows for factor, table in zip(factors, tables, strict=True)])
    costs = np.where(fits, np.where(fits, errors, 0) * weights[:, None], np.inf)
    chosen = gather(group, cheapest_choice(sizes, costs, int(budget_bytes)), _WHAT)[0]
    return QuantReport(
        tuple(
            table_report(table, types[index], float(own[1 + index]), float(own[0]))
            for table, index, own in zip(tables, chosen, sums, strict=True)
        )
    )


def _refuse_small_budget(least_bytes: int, budget_bytes: float) -> None:
    if least_bytes > budget_bytes:
        raise ValueError(
            f"the tables take {least_bytes:,} bytes at their narrowest, "
            f"but the budget is {int(budget_bytes):,}; raise it, or shrink the tables"
        )


def _measure(
    table: FloatTable,
    blocks: Iterator[Block],
    types: Sequence[DataType],
    progress: Progress,
) -> list[float]:
    """Return the sum of squares, then each type's squared error; infinite where it overflows."""
    sums = [0.0] * (1 + len(types))
    for first_row, values, bounds in blocks:
        sums[0] += squared_sum(values)
        fits = [bool(rows_that_fit(bounds, each, torch.float32).all()) for each in types]
        if not any(fits):
            check_bounds(bounds, table.name.name, first_row, types[0])
        for index, each in enumerate(types):
            stored = encode(values, each, bounds)
            sums[1 + index] += squared_error(values, stored, each) if fits[index] else math.inf
        progress(values.nbytes)
    return sums


def cheapest_choice(sizes: Any, costs: Any, room: int) -> list[int]:
    """Return a column for each row, for the least cost within `room`: a multiple-choice knapsack.

    An infinite cost bars an option, and the smallest options must fit. The solver's tolerances are
    relative, and costs span many powers of ten. So a greedy choice sets the scale first, and a last
    greedy pass spends what the solver leaves.
    """
    rows = np.arange(len(sizes))
    smallest = np.where(np.isfinite(costs), sizes, sizes.max() + 1).argmin(axis=1)
    best = _improve_greedily(sizes, costs, room, smallest)
    solved = _solve_milp(sizes, costs - costs.min(axis=1, keepdims=True), room, best)
    if solved is not None and sizes[rows, solved].sum() <= room:
        solved = _improve_greedily(sizes, costs, room, solved)
        best = min(best, solved, key=lambda each: costs[rows, each].sum())
    return best.tolist()


def _improve_greedily(sizes: Any, costs: Any, room: int, start: Any) -> Any:
    """Keep making the change that fits and saves the most cost a byte."""
    chosen, free = start.copy(), room - sizes[np.arange(len(sizes)), start].sum()
    changes: list[tuple[float, int, Any, Any]] = []

    def push_changes(row: int) -> None:
        old = chosen[row]
        for new in np.flatnonzero(costs[row] < costs[row, old]):
            growth = max(sizes[row, new] - sizes[row, old], 0.5)
            heapq.heappush(changes, ((costs[row, new] - costs[row, old]) / growth, row, old, new))

    for row in range(len(sizes)):
        push_changes(row)
    while changes:
        _, row, old, new = heapq.heappop(changes)
        if chosen[row] == old and (growth := sizes[row, new] - sizes[row, old]) <= free:
            chosen[row], free = new, free - growth
            push_changes(row)
    return chosen


def _solve_milp(sizes: Any, costs: Any, room: int, known: Any) -> Any:
    """Return the integer program's answer, if it has one that could beat the `known` choice."""
    from scipy import optimize, sparse

    count, options = sizes.shape
    if not (ceiling := costs[np.arange(count), known].sum()):
        return None
    allowed, least = costs <= ceiling, sizes.min(axis=1, keepdims=True)
    # Half a byte of slack admits an exact fit, and nothing larger.
    spare = room - least.sum() + 0.5
    result = optimize.milp(
        np.where(allowed, 1e6 * costs / ceiling, 0).ravel(),
        integrality=1,
        bounds=optimize.Bounds(0, (allowed & (sizes - least <= spare)).ravel()),
        constraints=[
            optimize.LinearConstraint(sparse.kron(sparse.eye(count), np.ones((1, options))), 1, 1),
            optimize.LinearConstraint(1e6 * (sizes - least).reshape(1, -1) / spare, ub=1e6),
        ],
        options={"mip_rel_gap": 1e-6, "node_limit": 2000},
    )
    return None if result.x is None else result.x.reshape(count, options).argmax(axis=1)
