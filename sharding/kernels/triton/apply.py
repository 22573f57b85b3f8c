"""The kernel that takes an optimizer step on each row, as it sums the row's gradients."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from sharding.kernels.jobs import Records
from sharding.kernels.triton.entries import Entries
from sharding.kernels.triton.launch import Fields, Kernel, is_aligned, programs_for
from sharding.kernels.triton.rows import FP32, find_slots, load_rows, mark_dirty, pointers, within
from sharding.kernels.triton.sums import (
    LONG,
    SPAN,
    Shape,
    block_runs,
    find_spans,
    sum_entries,
    with_partial_sums,
)
from sharding.kernels.triton.update import (
    GROUP,
    PARTIAL_ROW_WISE_ADAM,
    ROW_WISE_ADAGRAD,
    adapt,
    kept_share,
    moving_average,
    number,
    store_rows,
    stored_at,
    sum_squares,
)
from sharding.kernels.updates import CHANGED, ROW_WISE_KINDS

_GROUP, _SPAN = Fields(GROUP), Fields(SPAN)
_CHANGED = tl.constexpr(CHANGED)


class Steps(NamedTuple):
    """Some `GROUP` records that are about to take a step, and what their launches depend on.

    Attributes:
        kinds: Each pair of an optimizer and an encoding that occurs.
        aligned: Whether their widths and addresses allow 16-byte loads.
    """

    groups: Records
    kinds: list[tuple[int, int]]
    cached: bool
    aligned: bool

    @classmethod
    def of(cls, groups: Records) -> "Steps":
        """Return the steps of some groups."""
        kinds = sorted(set(zip(groups["kind"].tolist(), groups["encoding"].tolist(), strict=True)))
        bits = 4 * groups["width"] | groups["values"] | groups["weight"]
        bits |= groups["state"] | groups["second_state"]
        return cls(groups, kinds, bool(groups["directory"].any()), is_aligned(bits))


def apply_sums(
    steps: Steps,
    groups: Tensor,
    entries: Entries | None,
    shape: Shape,
    scale: float,
    skip: Tensor | None,
) -> None:
    """Step each row, with a launch for each optimizer and type. `groups` is theirs, uploaded."""
    spans, count = find_spans(groups, entries, shape, steps=True, skip=skip), len(steps.groups)
    if entries:
        rows, terms = entries.keys.numel(), with_partial_sums(groups, count, entries, shape)
    else:
        rows, terms = int(steps.groups["end_key"].sum()), (*[groups] * 5, 0, 0)
    for kind, encoding in steps.kinds:
        tile = shape.tile
        _apply_sums.launch(
            programs_for(rows // tile.ROWS + count, spans.device),
            *(groups, count, spans, scale, *terms),
            SUMMED=entries is None,
            WEIGHTED=bool(entries and entries.factors is not None),
            KIND=kind,
            ENCODING=encoding,
            CACHED=steps.cached,
            WIDE=kind in ROW_WISE_KINDS and shape.width > tile.COLUMNS,
            VECTOR=shape.vector,
            warps=1,
            **tile._asdict(),
        )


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
        change = sum_entries(terms, first, end, LONG, done, mask, WEIGHTED, VECTOR)
    change *= scale * number(group + _GROUP.sign).to(tl.float32)
    decay = number(group + _GROUP.weight_decay).to(tl.float32)
    return values, tl.where(decay != 0, change + decay * values, change)


@Kernel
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
    BY_ROW: tl.constexpr = (KIND == ROW_WISE_ADAGRAD) | (KIND == PARTIAL_ROW_WISE_ADAM)
    terms = addresses, factors, partials.to(tl.int64), stride, shorts
    blocks = tl.load(spans + (count - 1) * _SPAN.words + _SPAN.block_end)
    for block in range(tl.program_id(0), blocks, tl.num_programs(0)):
        group, span, run, live = block_runs(groups, count, spans, block, ROWS)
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
        marks = tl.load(group + _GROUP.marks)
        tl.store(marks.to(tl.pointer_type(tl.uint8)) + row, _CHANGED, live & (marks != 0))
        slot, lanes = row, (run, first, end, live)
        width = tl.where(is_own, tl.load(group + _GROUP.width), 0)
        if CACHED:
            directory = tl.load(group + _GROUP.directory)
            found = find_slots(directory, row, live)
            mark_dirty(directory, found)
            slot = tl.where(directory != 0, found, row)
        row_bytes = width * (4 if ENCODING == FP32 else 2)
        weights = stored_at(group + _GROUP.weight, row, slot, row_bytes, CACHED)

        if BY_ROW:
            field = group + (_GROUP.state if KIND == ROW_WISE_ADAGRAD else _GROUP.second_state)
            state = stored_at(field, row, slot, 4, CACHED).to(tl.pointer_type(tl.float32))
            given, before = tl.load(group + _GROUP.squares), tl.load(state, live, 0.0)
            # Adagrad adds the mean square to its state, and Adam needs it by itself.
            sums = before if KIND == ROW_WISE_ADAGRAD else tl.zeros((ROWS,), tl.float32)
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
            if BY_ROW and not WIDE:
                sums += tl.where(
                    given == 0, tl.div_rn(sum_squares(change), width.to(tl.float32)), 0.0
                )
            if KIND == ROW_WISE_ADAGRAD:
                rate = tl.div_rn(rate, tl.sqrt_rn(sums) + number(group + _GROUP.eps).to(tl.float32))
            elif KIND == PARTIAL_ROW_WISE_ADAM:
                root = tl.sqrt_rn(moving_average(before, sums, group + _GROUP.beta2))
                rate = tl.div_rn(rate, root + number(span + _SPAN.scaled_eps).to(tl.float32))
            values *= kept_share(group)
            values -= rate[:, None] * adapt(
                group, change, row, slot, live, done, KIND, CACHED, VECTOR
            )
            noise_key = tl.load(span + _SPAN.noise_key)
            store_rows(group, noise_key, values, weights, row, live, done, ENCODING, VECTOR)
        if KIND == PARTIAL_ROW_WISE_ADAM:
            sums = moving_average(before, sums, group + _GROUP.beta2)
        if BY_ROW:
            # Several threads read each row's sum, and all must have before one writes it.
            tl.debug_barrier()
            tl.store(state, sums, live)
