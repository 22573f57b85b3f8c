"""Summing each row's sorted gradients.

A row's gradients are added in their jobs' order. Where there are many, each whole stretch of 32,
and then of 1,024, counted from the row's first, is summed beforehand by a program of its own. So a
sum depends only on its own terms: not on the grid, the other rows or the rank.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sharding.kernels.jobs import record_type, words_of
from sharding.kernels.triton.entries import Entries
from sharding.kernels.triton.launch import Fields, Kernel, Tile, ceil_div, programs_for, tile_for
from sharding.kernels.triton.rows import pointers, within
from sharding.kernels.triton.search import owner_of, owner_of_block
from sharding.kernels.triton.update import (
    GROUP,
    advance,
)

# What a step makes of a `GROUP`: its rows' runs, their blocks, and the optimizer's numbers.
SPAN = record_type(
    "first_run", "end_run", "first_block", "block_end", "step_size", "noise_key", "scaled_eps"
)

_GROUP, _SPAN = Fields(GROUP), Fields(SPAN)
_SHORT, LONG = tl.constexpr(32), tl.constexpr(1024)


class Shape(NamedTuple):
    """The widest row of some groups, and how many of their values can be moved at once."""

    width: int
    vector: int

    @property
    def tile(self) -> Tile:
        # Adam holds five numbers for each of a thread's values, and lone ones an address too.
        return tile_for(self.width, 8 if self.vector > 1 else 4)


def find_spans(
    groups: Tensor,
    entries: Entries | None,
    shape: Shape,
    *,
    steps: bool = False,
    skip: Tensor | None = None,
) -> Tensor:
    """Return a `SPAN` for each group. Without entries, its gradients are summed already.

    Args:
        steps: Whether the groups are about to take an optimizer step, unless `skip` is set.
    """
    count = groups.numel() // words_of(GROUP)
    spans = groups.new_empty((count, words_of(SPAN)))
    keys, run_of = (entries.keys, entries.runs.run_of) if entries else (groups, groups)
    _find_spans.launch(
        1,
        *(groups, count, spans, keys, keys.numel(), run_of, shape.tile.ROWS),
        *(groups if skip is None else skip, int(skip is not None)),
        SUMMED=entries is None,
        STEPS=steps,
        BLOCK=128,
    )
    return spans


def store_sums(groups: Tensor, spans: Tensor, entries: Entries, shape: Shape, scale: float) -> None:
    """Write each row's scaled sum to its group's `values`, and the row to any `rows`."""
    _store_sums.launch(
        programs_for(len(entries.keys) // shape.tile.ROWS + len(spans), spans.device),
        *(
            groups,
            len(spans),
            spans,
            scale,
            *with_partial_sums(groups, len(spans), entries, shape),
        ),
        WEIGHTED=entries.factors is not None,
        VECTOR=shape.vector,
        warps=1,
        **shape.tile._asdict(),
    )


def with_partial_sums(
    groups: Tensor, count: int, entries: Entries, shape: Shape
) -> tuple[Any, ...]:
    """Sum the stretches of long runs, and return the arguments by which kernels find all terms."""
    keys, addresses, factors, runs = entries
    shorts, longs = keys.numel() // _SHORT.value, keys.numel() // LONG.value
    partials = keys.new_empty((shorts + longs + 1, shape.width), dtype=torch.float32)
    terms = (keys, runs.starts, addresses, addresses if factors is None else factors)
    terms_and_sums = (*terms, partials, 4 * shape.width, shorts)
    tile = shape.tile
    for stretch, windows in ((_SHORT.value, shorts), (LONG.value, longs)):
        _sum_stretches.launch(
            programs_for(ceil_div(windows, tile.ROWS), keys.device),
            *(groups, count, runs.run_of, stretch, windows, shape.width, *terms_and_sums),
            WEIGHTED=factors is not None,
            VECTOR=shape.vector,
            warps=1,
            **tile._asdict(),
        )
    return terms_and_sums


@Kernel
def _find_spans(
    groups: tl.tensor,
    count: tl.int64,
    spans: tl.tensor,
    keys: tl.tensor,
    key_count: tl.int64,
    run_of: tl.tensor,
    block_rows: tl.int64,
    skip: tl.tensor,
    has_skip: tl.int64,
    SUMMED: tl.constexpr,
    STEPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    goes_on, before = tl.load(skip, has_skip != 0, 0) == 0, tl.full((), 0, tl.int64)
    for start in range(0, count, BLOCK):
        index = start + tl.arange(0, BLOCK).to(tl.int64)
        live, span = index < count, spans + index * _SPAN.words
        group = groups + tl.minimum(index, count - 1) * _GROUP.words
        first, end = tl.load(group + _GROUP.first_key), tl.load(group + _GROUP.end_key)
        if not SUMMED:
            first = tl.load(run_of + owner_of(keys, key_count, first - 1, 1)).to(tl.int64)
            end = tl.load(run_of + owner_of(keys, key_count, end - 1, 1)).to(tl.int64)
        blocks = tl.where(live & goes_on, tl.cdiv(end - first, block_rows), 0)
        block_end = before + tl.cumsum(blocks)
        before += tl.sum(blocks)
        tl.store(span + _SPAN.first_run, first, live)
        tl.store(span + _SPAN.end_run, end, live)
        tl.store(span + _SPAN.first_block, block_end - blocks, live)
        tl.store(span + _SPAN.block_end, block_end, live)
        if STEPS:
            step_size, noise_key, eps = advance(group, live & goes_on)
            tl.store(span + _SPAN.step_size, step_size.to(tl.int64, bitcast=True), live)
            tl.store(span + _SPAN.noise_key, noise_key, live)
            tl.store(span + _SPAN.scaled_eps, eps.to(tl.int64, bitcast=True), live)


@triton.jit
def _term(terms: tl.tuple, at: tl.tensor, end: tl.tensor, longest: tl.tensor) -> tl.tuple:
    """Return the address of the sum of the most entries from `at` on, and how many they are."""
    addresses, _, partials, stride, shorts = terms
    left = tl.minimum(end - at, longest)
    taken = tl.where(left >= LONG, LONG, tl.where(left >= _SHORT, _SHORT, left > 0))
    # Whole stretches never overlap, so no two begin in the same window.
    partial = (
        partials + tl.where(left >= LONG, shorts + at // LONG, at // _SHORT).to(tl.int64) * stride
    )
    return tl.where(taken == 1, tl.load(addresses + at, taken == 1, 0), partial), taken


@triton.jit
def sum_entries(
    terms: tl.tuple,
    at: tl.tensor,
    end: tl.tensor,
    longest: tl.tensor,
    done: tl.tensor,
    mask: tl.tensor,
    WEIGHTED: tl.constexpr,
    VECTOR: tl.constexpr,
) -> tl.tensor:
    """Return the sum of each lane's entries, of which one term covers at most `longest`."""
    COLUMNS: tl.constexpr = mask.shape[1]
    longs = tl.where(longest >= LONG, (end - at) // LONG, 0)
    shorts = tl.where(longest >= _SHORT, (end - at - longs * LONG) // _SHORT, 0)
    total = tl.zeros((at.shape[0], COLUMNS), tl.float32)
    address, taken = _term(terms, at, end, longest)
    for _ in range(tl.max(end - at - longs * (LONG - 1) - shorts * (_SHORT - 1))):
        places = pointers(address + 4 * done, tl.float32, COLUMNS, VECTOR)
        values = tl.load(places, mask & (taken > 0)[:, None], 0.0)
        if WEIGHTED:
            values *= tl.load(terms[1] + at, taken == 1, 1.0)[:, None]
        # The next addresses load while these rows do.
        at += taken
        address, taken = _term(terms, at, end, longest)
        total += values
    return total


@Kernel
def _sum_stretches(
    groups: tl.tensor,
    group_count: tl.int64,
    run_of: tl.tensor,
    stretch: tl.int32,
    windows: tl.int64,
    widest: tl.int32,
    keys: tl.tensor,
    starts: tl.tensor,
    addresses: tl.tensor,
    factors: tl.tensor,
    partials: tl.tensor,
    stride: tl.int64,
    shorts: tl.int32,
    WEIGHTED: tl.constexpr,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Sum the whole stretch, if there is one, that begins in each window of `stretch` entries."""
    terms = addresses, factors, partials.to(tl.int64), stride, shorts
    for start in range(tl.program_id(0) * ROWS, windows, tl.num_programs(0) * ROWS):
        window = (start + tl.arange(0, ROWS)).to(tl.int32)
        last = tl.where(window < windows, (window + 1) * stretch - 1, 0)
        key = tl.load(keys + last)
        group = (
            groups
            + owner_of(groups + _GROUP.end_key, group_count, key, _GROUP.words) * _GROUP.words
        )
        live = (window < windows) & (key >= tl.load(group + _GROUP.first_key))
        live &= key < tl.load(group + _GROUP.end_key)
        run = tl.load(run_of + last)
        first = tl.load(starts + run)
        first += (last - first) // stretch * stretch
        live &= stretch <= tl.load(starts + run + 1, live, 0) - first
        width = tl.where(live, tl.load(group + _GROUP.width), 0).to(tl.int32) // VECTOR * VECTOR
        slot = window.to(tl.int64) + tl.where(stretch == LONG, shorts, 0)
        for done in range(0, tl.minimum(tl.max(width), widest), COLUMNS):
            mask = tl.arange(0, COLUMNS)[None, :] < (width - done)[:, None]
            end = first + tl.where(live, stretch, 0)
            total = sum_entries(terms, first, end, stretch // _SHORT, done, mask, WEIGHTED, VECTOR)
            out = terms[2] + slot * stride + 4 * done
            tl.store(pointers(out, tl.float32, COLUMNS, VECTOR), total, mask)


@triton.jit
def block_runs(
    groups: tl.tensor, count: tl.tensor, spans: tl.tensor, block: tl.tensor, ROWS: tl.constexpr
) -> tl.tuple:
    """Return a block's group and span, its runs, and whether each is the group's."""
    index = owner_of_block(spans + _SPAN.block_end, count, block, _SPAN.words)
    span = spans + index * _SPAN.words
    first = tl.load(span + _SPAN.first_run) + (block - tl.load(span + _SPAN.first_block)) * ROWS
    run = first + tl.arange(0, ROWS)
    return groups + index * _GROUP.words, span, run, run < tl.load(span + _SPAN.end_run)


@Kernel
def _store_sums(
    groups: tl.tensor,
    count: tl.int64,
    spans: tl.tensor,
    scale: tl.float32,
    keys: tl.tensor,
    starts: tl.tensor,
    addresses: tl.tensor,
    factors: tl.tensor,
    partials: tl.tensor,
    stride: tl.int64,
    shorts: tl.int32,
    WEIGHTED: tl.constexpr,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    terms = addresses, factors, partials.to(tl.int64), stride, shorts
    blocks = tl.load(spans + (count - 1) * _SPAN.words + _SPAN.block_end)
    for block in range(tl.program_id(0), blocks, tl.num_programs(0)):
        group, span, run, live = block_runs(groups, count, spans, block, ROWS)
        first, end = tl.load(starts + run, live, 0), tl.load(starts + run + 1, live, 0)
        row, place = (
            tl.load(keys + first) - tl.load(group + _GROUP.first_key),
            run - tl.load(span + _SPAN.first_run),
        )
        rows, width = tl.load(group + _GROUP.rows), tl.load(group + _GROUP.width)
        tl.store(rows.to(tl.pointer_type(tl.int64)) + place, row, live & (rows != 0))
        out = tl.load(group + _GROUP.values) + tl.where(rows != 0, place, row) * tl.load(
            group + _GROUP.stride
        )
        for done in range(0, width, COLUMNS):
            mask = within(live, width - done, COLUMNS, VECTOR)
            total = sum_entries(terms, first, end, LONG, done, mask, WEIGHTED, VECTOR)
            tl.store(pointers(out + 4 * done, tl.float32, COLUMNS, VECTOR), total * scale, mask)
