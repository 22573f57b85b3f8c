"""The forward pass on the device: pool rows into their targets, and finish the outputs.

One program adds up an output row, in the order of its jobs and then of their ids, so sums need no
atomics.
"""

from collections.abc import Iterable
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from sharding.kernels.routing import Batch
from sharding.kernels.triton.build_jobs import DEVICE_JOB
from sharding.kernels.triton.launch import (
    BLOCK,
    Fields,
    Kernel,
    Tile,
    ceil_div,
    programs_for,
    tile_for,
)
from sharding.kernels.triton.plan import DevicePlan
from sharding.kernels.triton.routing import DeviceRouted
from sharding.kernels.triton.rows import BYTES, load_rows, pointers, within
from sharding.kernels.triton.search import count_up_to, owner_of_block

_JOB = Fields(DEVICE_JOB)


def tile_of(plan: DevicePlan, *, aligned: bool) -> Tile:
    """Return the tile of a plan's jobs: four vectors, or eight lone values, for each thread."""
    return tile_for(plan.max_dim, 16 if aligned and plan.vector > 1 else 8)


def gather(
    plan: DevicePlan,
    jobs: Tensor,
    rows: int,
    encodings: Iterable[int],
    *,
    aligned: bool,
    cached: bool,
) -> None:
    """Run jobs that write at most about `rows` rows, with a launch for each of their encodings.

    Args:
        aligned: Whether the tables that they read are.
    """
    tile = tile_of(plan, aligned=aligned)
    given = programs_for(rows // tile.ROWS + jobs.shape[0], plan.device), jobs, jobs.shape[0]
    shared: dict[str, Any] = {"CACHED": cached, "ROWS": tile.ROWS, "warps": 1}
    for encoding in encodings:
        if encoding == BYTES.value:
            unit, columns = plan.row_unit if aligned else 1, max(tile.COLUMNS // 2, 16)
            _copy_rows.launch(*given, UNIT=unit, COLUMNS=columns, **shared)
        else:
            form = {"ENCODING": encoding, "VECTOR": plan.vector if aligned else 1}
            weighted = plan.routing.weighted
            _gather.launch(*given, WEIGHTED=weighted, COLUMNS=tile.COLUMNS, **form, **shared)


def divide_means(plan: DevicePlan, batch: Batch, routed: DeviceRouted, pooled: Tensor) -> None:
    """Divide each averaged column of a contiguous pooled matrix by its bag's size."""
    padded = routed.padded
    _divide_means.launch(
        programs_for(ceil_div(pooled.numel(), 4 * BLOCK), plan.device),
        *(pooled, *pooled.shape, plan.mean_columns, routed.keys, batch.lengths),
        batch.lengths if padded is None else padded,
        PADDED=padded is not None,
        BLOCK=4 * BLOCK,
    )


def clear_if(flag: Tensor, values: Tensor) -> None:
    """Fill a flat tensor with zeros if a number on the device is not 0."""
    programs = min(programs_for(ceil_div(len(values), BLOCK), values.device), 1024)
    _clear_if.launch(programs, flag, values, len(values), BLOCK=BLOCK)


@triton.jit
def _pick(indices: tl.tensor, at: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Return `indices[at]`, where an address of 0 stands for 0, 1, 2 and so on."""
    picked = tl.load(indices.to(tl.pointer_type(tl.int32)) + at, live & (indices != 0), 0)
    return tl.where(indices != 0, picked, at)


@triton.jit
def _addresses(
    job: tl.tensor, entry: tl.tensor, live: tl.tensor, CACHED: tl.constexpr
) -> tl.tensor:
    """Return where the source row of each of some entries of a job begins, or 0 for an id of -1."""
    own = _pick(tl.load(job + _JOB.ids), entry, live)
    row = tl.load(job + _JOB.first_row) + own
    source = tl.load(job + _JOB.source)
    if CACHED:
        slots = tl.load(job + _JOB.slots)
        slot = tl.load(slots.to(tl.pointer_type(tl.int64)) + entry, live & (slots != 0), -1)
        source = tl.where((slot < 0) & (slots != 0), tl.load(job + _JOB.backing), source)
        row = tl.where(slot < 0, row, slot)
    return tl.where(own < 0, 0, source + row * tl.load(job + _JOB.source_stride))


@triton.jit
def _add_bags(
    total: tl.tensor,
    job: tl.tensor,
    bag: tl.tensor,
    live: tl.tensor,
    done: tl.tensor,
    left: tl.tensor,
    ENCODING: tl.constexpr,
    WEIGHTED: tl.constexpr,
    CACHED: tl.constexpr,
    VECTOR: tl.constexpr,
) -> tl.tensor:
    """Add to `total` some bags of one job, in the columns after the first `done`."""
    offsets = tl.load(job + _JOB.offsets).to(tl.pointer_type(tl.int32))
    has_offsets = tl.load(job + _JOB.count) > tl.load(job + _JOB.bags)
    first = tl.load(offsets, has_offsets, 0)
    entry = tl.where(has_offsets, tl.load(offsets + bag, live & has_offsets, 0) - first, bag)
    end = tl.where(
        has_offsets, tl.load(offsets + bag + 1, live & has_offsets, 0) - first, bag + live
    )
    weights, stride = tl.load(job + _JOB.weights), tl.load(job + _JOB.source_stride)
    column = tl.load(job + _JOB.column) + done
    coming = _addresses(job, entry, entry < end, CACHED)
    for _ in range(tl.max(end - entry)):
        rows = coming
        # The next ids load while these rows do.
        coming = _addresses(job, entry + 1, entry + 1 < end, CACHED)
        values = load_rows(
            rows,
            (entry < end) & (rows != 0),
            stride,
            column,
            left,
            ENCODING,
            total.shape[1],
            VECTOR,
        )
        if WEIGHTED:
            factors = weights.to(tl.pointer_type(tl.float32)) + entry
            values *= tl.load(factors, (entry < end) & (weights != 0), 1.0)[:, None]
        total += values
        entry += 1
    return total


@triton.jit
def _block_lanes(
    jobs: tl.tensor, count: tl.tensor, block: tl.tensor, ROWS: tl.constexpr
) -> tl.tuple:
    """Return a block's job, and its lanes: the output's rows in a chain, and otherwise bags."""
    job = jobs + owner_of_block(jobs + _JOB.block_end, count, block, _JOB.words) * _JOB.words
    first = (block - tl.load(job + _JOB.first_block)) * ROWS
    return job, (first.to(tl.int32) + tl.arange(0, ROWS))


@Kernel
def _gather(
    jobs: tl.tensor,
    job_count: tl.int64,
    ENCODING: tl.constexpr,
    WEIGHTED: tl.constexpr,
    CACHED: tl.constexpr,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Run the jobs whose rows have one encoding."""
    blocks = tl.load(jobs + (job_count - 1) * _JOB.words + _JOB.block_end)
    for block in range(tl.program_id(0), blocks, tl.num_programs(0)):
        head, lane = _block_lanes(jobs, job_count, block, ROWS)
        rows, chain = (
            tl.load(head + _JOB.rows).to(tl.int32),
            tl.load(head + _JOB.chain).to(tl.int32),
        )
        width = tl.where(tl.load(head + _JOB.encoding) == ENCODING, tl.load(head + _JOB.width), 0)
        live = (lane >= 0) & (lane < rows)
        place = _pick(tl.where(chain > 0, 0, tl.load(head + _JOB.places)), lane, live)
        targets = tl.load(head + _JOB.target) + place * tl.load(head + _JOB.target_stride)
        for done in range(0, width.to(tl.int32), COLUMNS):
            out, left = pointers(targets + 4 * done, tl.float32, COLUMNS, VECTOR), width - done
            adds = tl.load(head + _JOB.add) != 0
            total = tl.load(out, within(live & adds, left, COLUMNS, VECTOR), 0.0)
            # Negative zero is the one start that leaves a lone row's bits as they are.
            total *= tl.where(chain > 0, 1.0, -1.0)
            for link in range(tl.maximum(chain, 1)):
                job = head + link * _JOB.words
                bag, found = _find_bags(job, lane, live, rows)
                total = _add_bags(
                    total, job, bag, found, done, left, ENCODING, WEIGHTED, CACHED, VECTOR
                )
            tl.store(out, total, within(live, left, COLUMNS, VECTOR))


@triton.jit
def _find_bags(job: tl.tensor, lane: tl.tensor, live: tl.tensor, rows: tl.tensor) -> tl.tuple:
    """Return the bag that a job has for each lane, and whether it has one."""
    bags = tl.load(job + _JOB.bags).to(tl.int32)
    places = tl.load(job + _JOB.places).to(tl.pointer_type(tl.int32))
    # Places ascend without repeats, so a row's bag is not far before it.
    searches = live & (bags < rows) & (bags > 0)
    low = tl.where(searches, tl.maximum(lane - (rows - bags), 0), lane)
    bag = count_up_to(
        places, lane - 1, low, tl.where(searches, tl.minimum(lane, bags - 1), lane), 1
    )
    return bag, live & ((bags == rows) | (tl.load(places + bag, searches, -1) == lane))


@Kernel
def _copy_rows(
    jobs: tl.tensor,
    job_count: tl.int64,
    CACHED: tl.constexpr,
    UNIT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Run the jobs that copy rows as they are stored."""
    KIND: tl.constexpr = tl.int32 if UNIT == 4 else tl.int8
    blocks = tl.load(jobs + (job_count - 1) * _JOB.words + _JOB.block_end)
    for block in range(tl.program_id(0), blocks, tl.num_programs(0)):
        job, lane = _block_lanes(jobs, job_count, block, ROWS)
        width = tl.where(tl.load(job + _JOB.encoding) == BYTES, tl.load(job + _JOB.width), 0)
        live = (lane >= 0) & (lane < tl.load(job + _JOB.rows)) & (width > 0)
        sources = _addresses(job, lane, live, CACHED)
        targets = tl.load(job + _JOB.target) + lane * tl.load(job + _JOB.target_stride)
        for done in range(0, width, UNIT * COLUMNS):
            fits = within(live, (width - done) // UNIT, COLUMNS, 1)
            stored = tl.load(
                pointers(sources + done, KIND, COLUMNS, 1), fits & (sources != 0)[:, None], 0
            )
            tl.store(pointers(targets + done, KIND, COLUMNS, 1), stored, fits)


@Kernel
def _divide_means(
    pooled: tl.tensor,
    size: tl.int64,
    width: tl.int64,
    column_lookups: tl.tensor,
    keys: tl.tensor,
    lengths: tl.tensor,
    padded: tl.tensor,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    count, stride = size.to(tl.int64) * width, tl.num_programs(0).to(tl.int64) * BLOCK
    for start in range(tl.program_id(0).to(tl.int64) * BLOCK, count, stride):
        # The long division is made once a block.
        lanes, first_sample = tl.arange(0, BLOCK), start // width
        column = (start - first_sample * width).to(tl.int32) + lanes
        sample = first_sample + column // width.to(tl.int32)
        lookup = tl.load(column_lookups + column % width.to(tl.int32))
        live = (sample < size) & (lookup >= 0)
        ids = tl.load(lengths + tl.load(keys + lookup, live, 0) * size + sample, live, 1)
        if PADDED:
            ids -= tl.load(padded + lookup * size + sample, live, 0)
        sums = tl.load(pooled + start + lanes, live, 0.0)
        tl.store(pooled + start + lanes, tl.div_rn(sums, tl.maximum(ids, 1).to(tl.float32)), live)


@Kernel
def _clear_if(flag: tl.tensor, values: tl.tensor, count: tl.int64, BLOCK: tl.constexpr) -> None:
    end, stride = tl.where(tl.load(flag) != 0, count, 0), tl.num_programs(0).to(tl.int64) * BLOCK
    for start in range(tl.program_id(0).to(tl.int64) * BLOCK, end, stride):
        at = start + tl.arange(0, BLOCK).to(tl.int64)
        tl.store(values + at, 0.0, at < count)
