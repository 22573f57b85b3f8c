"""Choosing each table's width, for the least error within a number of bytes."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from numbers import Real

import numpy as np
import torch
from torch import Tensor, nn

from planner.tables import DataType
from quant.codec import check_bounds, encode, rows_that_fit
from quant.knapsack import cheapest_choice
from quant.quantize import tables_group
from quant.report import QuantReport, squared_error, squared_sum, table_report
from quant.sources import Block, FloatTable, model_collections, piece_blocks, tagged_weights
from quant.stored import stored_tables
from quant.widths import TableName, Width, as_data_type, by_table
from sharding.checkpoint.reading import Checkpoint
from sharding.comm.objects import gather, run_and_sync_errors
from sharding.modules.tags import TableTag
from sharding.wrapping.checks import refuse_differences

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
                return _model_tables(source)
            return list(stored_tables(stack.enter_context(Checkpoint(source))).values())

        tables = run_and_sync_errors(group, find, _WHAT)
        return choose_among(tables, budget_bytes, importance, widths, group, lambda _: None)


def choose_among(
    tables: Sequence[FloatTable],
    budget_bytes: float,
    importance: Mapping[str, float] | None,
    widths: Sequence[Width],
    group: "torch.distributed.ProcessGroup | None",
    advance: Callable[[int], object],
) -> QuantReport:
    """Do the work of `choose_widths`. `advance` is told each number of values measured."""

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
    facts = {"budget_bytes": repr(budget_bytes), "widths": repr(types), "importance": repr(factors)}
    refuse_differences(gather(group, facts, _WHAT), "quantizing")
    sizes = np.array([[table.nbytes(each) for each in types] for table in tables])
    _refuse_small_budget(int(sizes.min(axis=1).sum()), budget_bytes)
    sums = np.array(
        [
            run_and_sync_errors(group, partial(_measure, t, t.blocks(), types, advance), _WHAT)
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
    advance: Callable[[int], object],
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
        advance(values.numel())
    return sums


def _model_tables(model: nn.Module) -> list[FloatTable]:
    tables = []
    for path, collection in model_collections(model).items():
        for tag, weight in tagged_weights(path, collection):
            config, name = tag.config, TableName(path, tag.config.name)
            if tag.is_for_serving or weight.is_meta:
                state = "on the meta device" if weight.is_meta else "already quantized"
                raise ValueError(f"table '{name}' is {state}; give the trained float model")
            shape = config.num_embeddings, config.embedding_dim
            tables.append(FloatTable(name, *shape, config.data_type, partial(_share, tag, weight)))
    return tables


def _share(tag: TableTag, weight: Tensor) -> Iterator[Block]:
    """Return the blocks that this rank counts. Of replicas, rank 0's stands for all."""
    is_copy = tag.placement and tag.placement.replicated and tag.placement.peers.rank
    return iter(()) if is_copy else piece_blocks(tag, weight)
