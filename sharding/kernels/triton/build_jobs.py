"""Filling in a stage's jobs on the device, from their templates and a call's counts."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from sharding.kernels import jobs as host
from sharding.kernels import routing
from sharding.kernels.jobs import record_type, words_of
from sharding.kernels.triton import plan as roles
from sharding.kernels.triton.launch import Fields, Kernel
from sharding.kernels.triton.plan import DevicePlan
from sharding.kernels.triton.routing import DeviceRouted
from sharding.kernels.triton.update import GROUP

# A `JOB`, and what lets programs share the jobs out with no two writing to one place.
DEVICE_JOB = record_type(
    "slots",  # In a cached table, the address of each entry's int64 slot in `source`; otherwise 0.
    "backing",  # Where the rows are whose slot is -1.
    *(host.JOB.names or ()),
    "chain",  # If not 0, these many jobs from here pool into every row of the same columns.
    "rows",  # The bags, or for a chain the rows of the output, that its blocks cover.
    "key",  # In backward, the sort key of id 0.
    "first_block",
    "block_end",
    "entry_end",  # The ids of the jobs so far.
)

_JOB, _TEMPLATE, _TRAFFIC = Fields(DEVICE_JOB), Fields(roles.TEMPLATE), Fields(routing.TRAFFIC)
_GROUP = Fields(GROUP)
_REQUEST, _CELL, _RESULT, _REPLICA = map(
    tl.constexpr, (roles.REQUEST, roles.CELL, roles.RESULT, roles.REPLICA)
)
_IDS, _SLOTS, _DISTINCT, _OFFSETS, _PLACES, _WEIGHTS = map(tl.constexpr, range(routing.WORD_ROWS))
_FP32, _BYTES = tl.constexpr(host.FP32), tl.constexpr(host.BYTES)


class Inputs(NamedTuple):
    """What a call gives its jobs.

    Attributes:
        asked: The `TRAFFIC` of the asked tiles; `served` likewise.
        given: Each lookup's offset from `matrices`, and its row stride; each rank's address among
            the requests, among the values that answer them, and among those that answer this
            rank's own; and for each table its address, or in backward whether it trains.
    """

    routed: DeviceRouted
    asked: Tensor
    served: Tensor
    given: Tensor
    matrices: int
    pooled_rows: int  # The batch size of a pooled call, and otherwise -1.
    weighted: bool


def build_jobs(
    plan: DevicePlan, templates: Tensor, inputs: Inputs, *, block_rows: int, groups: Tensor | None
) -> Tensor:
    """Return a `DEVICE_JOB` for each template, and write any `groups` of returned gradients.

    Args:
        block_rows: The bags that a program takes at once, or 0 for jobs of the backward pass.
    """
    table, routed = plan.routing, inputs.routed
    jobs = templates.new_empty((templates.shape[0], words_of(DEVICE_JOB)))
    _build_jobs.launch(
        1,
        *(templates, templates.shape[0], jobs, jobs if groups is None else groups),
        *(routed.words.data_ptr(), routed.words.shape[1], routed.counts, table.bands.cells),
        *(inputs.asked, inputs.served, inputs.given, len(table.lookup_table), table.world_size),
        *(inputs.matrices, inputs.pooled_rows, int(inputs.weighted), int(table.weighted)),
        *(block_rows, int(groups is not None)),
        BLOCK=256,
        warps=8,
    )
    return jobs


def point_at_cache(jobs: Tensor, held: Tensor, slots: Tensor, backing: Tensor) -> None:
    """Make one table's lookup jobs read a cache, given the slot of each of their entries."""
    counts = jobs[:, _JOB.count]
    jobs[:, _JOB.slots] = 8 * (counts.cumsum(0) - counts) + slots.data_ptr()
    jobs[:, _JOB.source].fill_(held.data_ptr())
    jobs[:, _JOB.backing].fill_(backing.data_ptr())


@triton.jit
def _where_each(
    role: tl.tensor, request: tl.tensor, cell: tl.tensor, result: tl.tensor, replica: tl.tensor
) -> tl.tensor:
    return tl.where(
        role == _REQUEST,
        request,
        tl.where(role == _CELL, cell, tl.where(role == _RESULT, result, replica)),
    )


@Kernel
def _build_jobs(
    templates: tl.tensor,
    job_count: tl.int64,
    jobs: tl.tensor,
    groups: tl.tensor,
    words: tl.int64,
    columns: tl.int64,
    cell_ids: tl.tensor,
    cells: tl.int64,
    asked: tl.tensor,
    served: tl.tensor,
    given: tl.tensor,
    lookups: tl.int64,
    ranks: tl.int64,
    matrices: tl.int64,
    pooled_rows: tl.int64,
    own_weights: tl.int64,
    request_weights: tl.int64,
    block_rows: tl.int64,
    has_groups: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    cell_bags, band_distinct = cell_ids + cells + 1, cell_ids + 2 * (cells + 1)
    requests = given + 2 * lookups
    answers, results, tables = requests + ranks, requests + 2 * ranks, requests + 3 * ranks
    is_backward, word_row = block_rows == 0, 4 * columns.to(tl.int64)
    blocks_before = tl.full((), 0, tl.int64)
    entries_before = blocks_before
    for start in range(0, job_count, BLOCK):
        index = start + tl.arange(0, BLOCK).to(tl.int64)
        live, job = index < job_count, jobs + index * _JOB.words
        template = templates + tl.minimum(index, job_count - 1) * _TEMPLATE.words
        role, peer = tl.load(template + _TEMPLATE.role), tl.load(template + _TEMPLATE.peer)
        is_request, is_result, has_tile = role == _REQUEST, role == _RESULT, role != _CELL
        table = tl.load(tables + tl.load(template + _TEMPLATE.table))
        runs = tl.where(is_backward, table, tl.load(template + _TEMPLATE.answers)) != 0

        tile = tl.load(template + _TEMPLATE.tile) * _TRAFFIC.words
        traffic = tl.where(is_request, served + tile, asked + tile)
        tile_ids = tl.load(traffic + _TRAFFIC.ids, has_tile, 0)
        tile_rows = tl.load(traffic + _TRAFFIC.rows, has_tile, 0)
        has_bags = tl.load(traffic + _TRAFFIC.bags, has_tile, 0) > 0
        values = tl.load(tl.where(is_request, answers + peer, results + peer))
        values += tl.load(
            traffic + tl.where(is_backward, _TRAFFIC.gradient, _TRAFFIC.result), has_tile, 0
        )
        values_stride = tl.load(traffic + _TRAFFIC.result_stride, has_tile, 0)
        values_stride = tl.where(
            is_backward, 4 * tl.load(template + _TEMPLATE.tile_width), values_stride
        )
        row_bytes = tl.load(template + _TEMPLATE.row_bytes)
        tl.store(job + _JOB.slots, 0, live)
        tl.store(job + _JOB.backing, 0, live)
        tl.store(job + _JOB.source, tl.where(is_result, values, table), live)
        tl.store(job + _JOB.source_stride, tl.where(is_result, values_stride, row_bytes), live)

        has_cell, lookup = is_result | (role == _CELL), tl.load(template + _TEMPLATE.lookup)
        target = matrices + tl.load(given + lookup) + 4 * tl.load(template + _TEMPLATE.out_column)
        tl.store(job + _JOB.target, tl.where(has_cell, target, values), live)
        target_stride = tl.where(has_cell, tl.load(given + lookups + lookup), values_stride)
        tl.store(job + _JOB.target_stride, target_stride, live)

        # Sums come as FP32, and distinct rows as they are stored.
        is_summed = (tl.load(template + _TEMPLATE.pools) != 0) & (pooled_rows >= 0)
        encoding, width = (
            tl.load(template + _TEMPLATE.encoding),
            tl.load(template + _TEMPLATE.width),
        )
        copies = is_request & ~has_bags & (encoding != _FP32) & ~is_backward
        column = tl.load(template + _TEMPLATE.column)
        tl.store(
            job + _JOB.encoding,
            tl.where(copies, _BYTES, tl.where(is_summed, _FP32, encoding)),
            live,
        )
        tl.store(job + _JOB.width, tl.where(copies, row_bytes, width), live)
        tl.store(job + _JOB.column, column, live)

        cell = tl.load(template + _TEMPLATE.cell)
        first_id, first_bag = tl.load(cell_ids + cell), tl.load(cell_bags + cell)
        own_bags = tl.load(cell_bags + cell + 1) - first_bag
        own_ids = tl.where(is_summed, own_bags, tl.load(cell_ids + cell + 1) - first_id)
        count = tl.where(runs, tl.where(has_cell, own_ids, tile_ids), 0)
        bags = tl.where(runs, tl.where(has_cell, own_bags, tile_rows), 0)
        tl.store(job + _JOB.count, count, live)
        tl.store(job + _JOB.bags, bags, live)

        request = tl.load(requests + peer) + tl.load(traffic + _TRAFFIC.request, has_tile, 0)
        listed, entries = (
            tl.load(band_distinct + tl.load(template + _TEMPLATE.band)),
            words + 4 * first_id,
        )
        slots = tl.where(is_summed, 0, entries + _SLOTS * word_row)
        distinct = words + _DISTINCT * word_row + 4 * listed
        tl.store(
            job + _JOB.ids,
            _where_each(role, request, entries + _IDS * word_row, slots, distinct),
            live,
        )
        offsets = tl.where(
            has_cell, words + _OFFSETS * word_row + 4 * first_bag, request + 4 * tile_ids
        )
        tl.store(job + _JOB.offsets, offsets, live)
        weights = tl.where(
            is_request & has_bags & (request_weights != 0), offsets + 4 * (tile_rows + 1), 0
        )
        weights = tl.where(
            has_cell & ~is_summed & (own_weights != 0), entries + _WEIGHTS * word_row, weights
        )
        tl.store(job + _JOB.weights, weights, live)
        tl.store(
            job + _JOB.places,
            tl.where(has_cell, words + _PLACES * word_row + 4 * first_bag, 0),
            live,
        )

        # A cell's sums follow those of its band's earlier cells, and slots count over all bands.
        earlier = first_bag - tl.load(cell_bags + tl.load(template + _TEMPLATE.first_cell))
        first_row = tl.load(template + _TEMPLATE.first_row)
        first_row = tl.where(is_result, tl.where(is_summed, earlier, -listed), first_row)
        tl.store(job + _JOB.first_row, first_row, live)
        # Returned gradients are keyed by their place in the send buffer, a column range at a time.
        first_key = (values - tl.load(results)) // 4 + column * tile_rows * runs
        first_key = tl.where(is_result, first_key, tl.load(template + _TEMPLATE.key))
        tl.store(job + _JOB.key, first_key + first_row, live)
        number = tl.load(template + _TEMPLATE.group)
        group, leads = groups + number * _GROUP.words, live & (has_groups != 0) & (number >= 0)
        tl.store(group + _GROUP.first_key, first_key, leads)
        tl.store(group + _GROUP.end_key, first_key + tile_rows * runs, leads)
        tl.store(group + _GROUP.width, width, leads)
        tl.store(group + _GROUP.values, values + 4 * column, leads)
        tl.store(group + _GROUP.stride, values_stride, leads)
        tl.store(group + _GROUP.rows, 0, leads)

        is_chained = has_cell & (pooled_rows >= 0)
        chain = tl.where(is_chained, tl.load(template + _TEMPLATE.chain), 0)
        rows = tl.where(is_chained, tl.where(chain > 0, pooled_rows, 0), bags)
        tl.store(job + _JOB.chain, chain, live)
        tl.store(job + _JOB.rows, rows, live)
        tl.store(job + _JOB.add, tl.where(is_chained, tl.load(template + _TEMPLATE.add), 0), live)
        blocks = tl.where(live, tl.cdiv(rows, tl.maximum(block_rows, 1)), 0)
        block_end, count = blocks_before + tl.cumsum(blocks), tl.where(live, count, 0)
        tl.store(job + _JOB.first_block, block_end - blocks, live)
        tl.store(job + _JOB.block_end, block_end, live)
        tl.store(job + _JOB.entry_end, entries_before + tl.cumsum(count), live)
        blocks_before += tl.sum(blocks)
        entries_before += tl.sum(count)
