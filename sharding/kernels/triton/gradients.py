"""The backward pass on the device: sort gradients by row, sum each row's, and store or apply them.

A row's gradients are added in their jobs' order. Where there are many, each whole stretch of 32,
and then of 1,024, counted from the row's first, is summed beforehand by a program of its own. So a
sum depends only on its own terms: not on the grid, the other rows or the rank.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sharding.kernels.jobs import Records, record_type, words_of
from sharding.kernels.triton.build_jobs import DEVICE_JOB
from sharding.kernels.triton.launch import (
    BLOCK,
    Fields,
    Tile,
    kernel,
    launch,
    programs_for,
    tile_for,
)
from sharding.kernels.triton.rows import FP32, find_slots, load_rows, mark_dirty, pointers, within
from sharding.kernels.triton.runs import Runs, find_runs, key_dtype
from sharding.kernels.triton.search import bag_of, owner_of, owner_of_block
from sharding.kernels.triton.update import (
    GROUP,
    ROW_WISE_ADAGRAD,
    adapt,
    advance,
    number,
    store_rows,
    stored_at,
    sum_squares,
)

# What a step makes of a `GROUP`: its rows' runs, their blocks, and the optimizer's numbers.
SPAN = record_type("first_run", "end_run", "first_block", "block_end", "step_size", "noise_key")

_JOB, _GROUP, _SPAN = Fields(DEVICE_JOB), Fields(GROUP), Fields(SPAN)
_SHORT, _LONG = tl.constexpr(32), tl.constexpr(1024)


class Entries(NamedTuple):
    """Gradient rows sorted by key.

    Attributes:
        addresses: Of each entry's FP32 gradient, which counts `factors` times if there are any.
    """

    keys: Tensor
    addresses: Tensor
    factors: Tensor | None
    runs: Runs


class Shape(NamedTuple):
    """The widest row of some groups, and how many of their values can be moved at once."""

    width: int
    vector: int

    @property
    def tile(self) -> Tile:
        # Adam holds five numbers for each of a thread's values, and lone ones an address too.
        return tile_for(self.width, 8 if self.vector > 1 else 4)


def sort_entries(calls: Sequence[tuple[Tensor, int]], end_key: int, *, weighted: bool) -> Entries:
    """Return the entries of some tables of jobs, each with a bound on its number of them."""
    total, first = sum(bound for _, bound in calls) + 1, calls[0][0]
    keys = first.new_empty(total, dtype=key_dtype(end_key))
    addresses, factors = (
        first.new_empty(total),
        first.new_empty(total * weighted, dtype=torch.float32),
    )
    start = 0
    for index, (jobs, bound) in enumerate(calls):
        count = bound + (index + 1 == len(calls))
        parts = keys[start:], addresses[start:], factors[start * weighted :]
        _list(jobs, range(len(jobs)), count, end_key, *parts, GRADIENTS=True, WEIGHTED=weighted)
        start += count
    keys, order = keys.sort(stable=True)
    addresses, own_factors = addresses.index_select(0, order), None
    if weighted:
        own_factors = factors.index_select(0, order)
    return Entries(keys, addresses, own_factors, find_runs(keys))


def list_rows(jobs: Tensor, some: range, bound: int) -> Tensor:
    """Return the row of each entry of some lookup jobs, then -1 up to one more than `bound`."""
    rows = jobs.new_empty(bound + 1)
    _list(jobs, some, bound + 1, -1, rows, rows, rows, GRADIENTS=False, WEIGHTED=False)
    return rows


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
    launch(
        _find_spans,
        1,
        *(groups, count, spans, keys, len(keys), run_of, shape.tile.ROWS),
        *(groups if skip is None else skip, int(skip is not None)),
        SUMMED=entries is None,
        STEPS=steps,
        BLOCK=128,
    )
    return spans


def store_sums(groups: Tensor, spans: Tensor, entries: Entries, shape: Shape, scale: float) -> None:
    """Write each row's scaled sum to its group's `values`, and the row to any `rows`."""
    launch(
        _store_sums,
        programs_for(len(entries.keys) // shape.tile.ROWS + len(spans), spans.device),
        *(
            groups,
            len(spans),
            spans,
            scale,
            *_with_partial_sums(groups, len(spans), entries, shape),
        ),
        WEIGHTED=entries.factors is not None,
        VECTOR=shape.vector,
        warps=1,
        **shape.tile._asdict(),
    )


def apply_sums(
    records: Records,
    groups: Tensor,
    entries: Entries | None,
    shape: Shape,
    scale: float,
    skip: Tensor | None,
) -> None:
    """Step each row, with a launch for each optimizer and type. `groups` is `records`, uploaded."""
    spans = find_spans(groups, entries, shape, steps=True, skip=skip)
    if entries:
        rows, terms = len(entries.keys), _with_partial_sums(groups, len(spans), entries, shape)
    else:
        rows, terms = int(records["end_key"].sum()), (*[groups] * 5, 0, 0)
    for kind, encoding in sorted(set(records[["kind", "encoding"]].tolist())):
        launch(
            _apply_sums,
            programs_for(rows // shape.tile.ROWS + len(spans), spans.device),
            *(groups, len(spans), spans, scale, *terms),
            SUMMED=entries is None,
            WEIGHTED=bool(entries and entries.factors is not None),
            KIND=kind,
            ENCODING=encoding,
            CACHED=bool(records["directory"].any()),
            WIDE=kind == ROW_WISE_ADAGRAD.value and shape.width > shape.tile.COLUMNS,
            VECTOR=shape.vector,
            warps=1,
            **shape.tile._asdict(),
        )


def _list(
    jobs: Tensor, some: range, count: int, last_key: int, *out: Tensor, **flags: bool
) -> None:
    arguments = (jobs, some.start, len(some), count, last_key, *out)
    launch(_list_entries, triton.cdiv(count, BLOCK), *arguments, BLOCK=BLOCK, **flags)


def _with_partial_sums(
    groups: Tensor, count: int, entries: Entries, shape: Shape
) -> tuple[Any, ...]:
    """Sum the stretches of long runs, and return the arguments by which kernels find all terms."""
    keys, addresses, factors, runs = entries
    shorts, longs = len(keys) // _SHORT.value, len(keys) // _LONG.value
    partials = keys.new_empty((shorts + longs + 1, shape.width), dtype=torch.float32)
    terms = (keys, runs.starts, addresses, addresses if factors is None else factors)
    terms_and_sums = (*terms, partials, 4 * shape.width, shorts)
    for stretch, windows in ((_SHORT.value, shorts), (_LONG.value, longs)):
        launch(
            _sum_stretches,
            programs_for(triton.cdiv(windows, shape.tile.ROWS), keys.device),
            *(groups, count, runs.run_of, stretch, windows, shape.width, *terms_and_sums),
            WEIGHTED=factors is not None,
            VECTOR=shape.vector,
            warps=1,
            **shape.tile._asdict(),
        )
    return terms_and_sums


@kernel
def _list_entries(
    jobs: tl.tensor,
    first_job: tl.int64,
    job_count: tl.int64,
    count: tl.int64,
    last_key: tl.int64,
    keys: tl.tensor,
    addresses: tl.tensor,
    factors: tl.tensor,
    GRADIENTS: tl.constexpr,
    WEIGHTED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    jobs += first_job * _JOB.words
    wanted = at + tl.load(jobs + _JOB.entry_end) - tl.load(jobs + _JOB.count)
    job = jobs + owner_of(jobs + _JOB.entry_end, job_count, wanted, _JOB.words) * _JOB.words
    end, entries = tl.load(job + _JOB.entry_end), tl.load(job + _JOB.count)
    live, entry, ids = (
        (wanted < end) & (at < count),
        wanted - (end - entries),
        tl.load(job + _JOB.ids),
    )
    row = tl.load(ids.to(tl.pointer_type(tl.int32)) + entry, live & (ids != 0), 0)
    key = tl.load(job + _JOB.key) + tl.where(ids != 0, row, entry)
    tl.store(keys + at, tl.where(live, key, last_key), at < count)
    if GRADIENTS:
        bags, offsets = (
            tl.load(job + _JOB.bags),
            tl.load(job + _JOB.offsets).to(tl.pointer_type(tl.int32)),
        )
        is_pooled = live & (entries > bags)
        first = tl.load(offsets, is_pooled, 0)
        bag = tl.where(
            is_pooled, bag_of(offsets + 1, bags, first, entries, first + entry, is_pooled), entry
        )
        places = tl.load(job + _JOB.places)
        place = tl.load(places.to(tl.pointer_type(tl.int32)) + bag, live & (places != 0), 0)
        offset = tl.where(places != 0, place, bag) * tl.load(job + _JOB.target_stride)
        tl.store(addresses + at, tl.load(job + _JOB.target) + offset, live)
        if WEIGHTED:
            weights = tl.load(job + _JOB.weights)
            factor = tl.load(
                weights.to(tl.pointer_type(tl.float32)) + entry, live & (weights != 0), 1.0
            )
            tl.store(factors + at, factor, live)


@kernel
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
            step_size, noise_key = advance(group, live & goes_on)
            tl.store(span + _SPAN.step_size, step_size.to(tl.int64, bitcast=True), live)
            tl.store(span + _SPAN.noise_key, noise_key, live)


@triton.jit
def _term(terms: tl.tuple, at: tl.tensor, end: tl.tensor, longest: tl.tensor) -> tl.tuple:
    """Return the address of the sum of the most entries from `at` on, and how many they are."""
    addresses, _, partials, stride, shorts = terms
    left = tl.minimum(end - at, longest)
    taken = tl.where(left >= _LONG, _LONG, tl.where(left >= _SHORT, _SHORT, left > 0))
    # Whole stretches never overlap, so no two begin in the same window.
    partial = (
        partials + tl.where(left >= _LONG, shorts + at // _LONG, at // _SHORT).to(tl.int64) * stride
    )
    return tl.where(taken == 1, tl.load(addresses + at, taken == 1, 0), partial), taken


@triton.jit
def _sum_entries(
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
    longs = tl.where(longest >= _LONG, (end - at) // _LONG, 0)
    shorts = tl.where(longest >= _SHORT, (end - at - longs * _LONG) // _SHORT, 0)
    total = tl.zeros((at.shape[0], COLUMNS), tl.float32)
    address, taken = _term(terms, at, end, longest)
    for _ in range(tl.max(end - at - longs * (_LONG - 1) - shorts * (_SHORT - 1))):
        places = pointers(address + 4 * done, tl.float32, COLUMNS, VECTOR)
        values = tl.load(places, mask & (taken > 0)[:, None], 0.0)
        if WEIGHTED:
            values *= tl.load(terms[1] + at, taken == 1, 1.0)[:, None]
        # The next addresses load while these rows do.
        at += taken
        address, taken = _term(terms, at, end, longest)
        total += values
    return total


@kernel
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
        slot = window.to(tl.int64) + tl.where(stretch == _LONG, shorts, 0)
        for done in range(0, tl.minimum(tl.max(width), widest), COLUMNS):
            mask = tl.arange(0, COLUMNS)[None, :] < (width - done)[:, None]
            end = first + tl.where(live, stretch, 0)
            total = _sum_entries(terms, first, end, stretch // _SHORT, done, mask, WEIGHTED, VECTOR)
            out = terms[2] + slot * stride + 4 * done
            tl.store(pointers(out, tl.float32, COLUMNS, VECTOR), total, mask)


@triton.jit
def _block_runs(
    groups: tl.tensor, count: tl.tensor, spans: tl.tensor, block: tl.tensor, ROWS: tl.constexpr
) -> tl.tuple:
    """Return a block's group and span, its runs, and whether each is the group's."""
    index = owner_of_block(spans + _SPAN.block_end, count, block, _SPAN.words)
    span = spans + index * _SPAN.words
    first = tl.load(span + _SPAN.first_run) + (block - tl.load(span + _SPAN.first_block)) * ROWS
    run = first + tl.arange(0, ROWS)
    return groups + index * _GROUP.words, span, run, run < tl.load(span + _SPAN.end_run)


@kernel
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
        group, span, run, live = _block_runs(groups, count, spans, block, ROWS)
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
            total = _sum_entries(terms, first, end, _LONG, done, mask, WEIGHTED, VECTOR)
            tl.store(pointers(out + 4 * done, tl.float32, COLUMNS, VECTOR), total * scale, mask)


@triton.jit
def _values_and_change(
    group: tl.tensor,
    terms: tl.tuple,
    lanes: tl.tuple,
    weights: tl.tensor,
    scale: tl.tensor,
    done: tl.tensor,
    SUMMED: tl.constexpr,
    WEIGHTED: tl.constexpr,
    ENCODING: tl.constexpr,
    COLUMNS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> tl.tuple:
    """Return some columns of the rows at `weights`, and their gradient with its sign and decay."""
    run, first, end, live = lanes
    width = tl.load(group + _GROUP.width)
    mask = within(live, width - done, COLUMNS, VECTOR)
    values = load_rows(weights, live, width, done, width - done, ENCODING, COLUMNS, VECTOR)
    if SUMMED:
        given = tl.load(group + _GROUP.values) + 4 * (run * width + done)
        change = tl.load(pointers(given, tl.float32, COLUMNS, VECTOR), mask, 0.0)
    else:
        change = _sum_entries(terms, first, end, _LONG, done, mask, WEIGHTED, VECTOR)
    change *= scale * number(group + _GROUP.sign).to(tl.float32)
    decay = number(group + _GROUP.weight_decay).to(tl.float32)
    return values, tl.where(decay != 0, change + decay * values, change)


@kernel
def _apply_sums(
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
    SUMMED: tl.constexpr,
    WEIGHTED: tl.constexpr,
    KIND: tl.constexpr,
    ENCODING: tl.constexpr,
    CACHED: tl.constexpr,
    WIDE: tl.constexpr,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Step the groups that have one optimizer and one encoding."""
    terms = addresses, factors, partials.to(tl.int64), stride, shorts
    blocks = tl.load(spans + (count - 1) * _SPAN.words + _SPAN.block_end)
    for block in range(tl.program_id(0), blocks, tl.num_programs(0)):
        group, span, run, live = _block_runs(groups, count, spans, block, ROWS)
        if SUMMED:
            first, end = run, run
            row = tl.load(tl.load(group + _GROUP.rows).to(tl.pointer_type(tl.int64)) + run, live, 0)
            # These rows come from a user's `.grad`.
            live &= (row >= 0) & (row < tl.load(group + _GROUP.row_count))
        else:
            first, end = tl.load(starts + run, live, 0), tl.load(starts + run + 1, live, 0)
            row = tl.load(keys + first) - tl.load(group + _GROUP.first_key)
        is_own = (tl.load(group + _GROUP.kind) == KIND) & (
            tl.load(group + _GROUP.encoding) == ENCODING
        )
        live &= is_own & (row != tl.load(group + _GROUP.padding_row))
        slot, lanes = row, (run, first, end, live)
        width = tl.where(is_own, tl.load(group + _GROUP.width), 0)
        if CACHED:
            directory = tl.load(group + _GROUP.directory)
            found = find_slots(directory, row, live)
            mark_dirty(directory, found)
            slot = tl.where(directory != 0, found, row)
        row_bytes = width * (4 if ENCODING == FP32 else 2)
        weights = stored_at(group + _GROUP.weight, row, slot, row_bytes, CACHED)

        if KIND == ROW_WISE_ADAGRAD:
            state = stored_at(group + _GROUP.state, row, slot, 4, CACHED).to(
                tl.pointer_type(tl.float32)
            )
            given = tl.load(group + _GROUP.squares)
            sums = tl.load(state, live, 0.0)
            sums += tl.load(given.to(tl.pointer_type(tl.float32)) + run, live & (given != 0), 0.0)
            if WIDE:
                # A row's rate needs all its columns, which take more than one tile.
                squares = tl.zeros((ROWS,), tl.float32)
                for done in range(0, tl.where(given == 0, width, 0), COLUMNS):
                    _, part = _values_and_change(
                        group,
                        terms,
                        lanes,
                        weights,
                        scale,
                        done,
                        SUMMED,
                        WEIGHTED,
                        ENCODING,
                        COLUMNS,
                        VECTOR,
                    )
                    squares += sum_squares(part)
                sums += tl.div_rn(squares, width.to(tl.float32))
        for done in range(0, width, COLUMNS):
            values, change = _values_and_change(
                group,
                terms,
                lanes,
                weights,
                scale,
                done,
                SUMMED,
                WEIGHTED,
                ENCODING,
                COLUMNS,
                VECTOR,
            )
            rate = tl.zeros((ROWS,), tl.float32) + number(span + _SPAN.step_size).to(tl.float32)
            if KIND == ROW_WISE_ADAGRAD:
                if not WIDE:
                    sums += tl.where(
                        given == 0, tl.div_rn(sum_squares(change), width.to(tl.float32)), 0.0
                    )
                rate = tl.div_rn(rate, tl.sqrt_rn(sums) + number(group + _GROUP.eps).to(tl.float32))
            values -= rate[:, None] * adapt(
                group, change, row, slot, live, done, KIND, CACHED, VECTOR
            )
            noise_key = tl.load(span + _SPAN.noise_key)
            store_rows(group, noise_key, values, weights, row, live, done, ENCODING, VECTOR)
        if KIND == ROW_WISE_ADAGRAD:
            # Several threads read each row's sum, and all must have before one writes it.
            tl.debug_barrier()
            tl.store(state, sums, live)
