"""Counting a call's requests, and laying out its buffers, on the device."""

import triton
import triton.language as tl
from torch import Tensor

from sharding.kernels import jobs, routing
from sharding.kernels.jobs import record_type, words_of
from sharding.kernels.triton.launch import BLOCK, Fields, Kernel, programs_for
from sharding.kernels.triton.plan import DevicePlan
from sharding.kernels.triton.routing import VALID, DeviceRouted

# One record for each rank asked, and then one for each rank served. After `Traffic`'s fields come
# the entries to sort in backward: for the gradients that are returned, and for the update.
TOTALS = record_type("request", "result", "gradient", "raw_result", "returned", "updated")

_TILE, _TRAFFIC, _TOTALS = Fields(routing.TILE), Fields(routing.TRAFFIC), Fields(TOTALS)
_ALIGNMENT, _FP32 = tl.constexpr(routing.ALIGNMENT_BYTES), tl.constexpr(jobs.FP32)
_IDS, _DISTINCT, _OFFSETS, _WEIGHTS = map(
    tl.constexpr, (routing.IDS, routing.DISTINCT, routing.OFFSETS, routing.WEIGHTS)
)
MAX_HEADER_WORDS = 8
_TILES = 128
# The programs that share the copying of one request.
_COPIERS = 32


def write_sizes(
    plan: DevicePlan, routed: DeviceRouted, given: Tensor, header_words: int, message: Tensor
) -> Tensor:
    """Fill the sizes message and the summary's totals, and return the asked tiles' traffic.

    Args:
        given: The header, where each rank's message begins, whether each band is asked for bags,
            and whether each table trains.
    """
    table = plan.routing
    traffic = message.new_empty((len(table.asked), words_of(routing.TRAFFIC)))
    starts, pools = header_words, header_words + table.world_size
    _count_asked.launch(
        table.world_size,
        *(plan.asked, plan.asked_edges, plan.asked_spans, traffic, table.rank, int(table.weighted)),
        *(routed.counts, table.bands.cells, plan.kept_cells, len(table.kept)),
        *(
            given,
            header_words,
            given[starts:],
            given[pools:],
            given[pools + len(table.band_table) :],
        ),
        *(routed.summary, message, _totals_of(plan, routed)),
        BLOCK=_TILES,
    )
    return traffic


def read_sizes(
    plan: DevicePlan, routed: DeviceRouted, trained: Tensor, messages: Tensor, header_words: int
) -> Tensor:
    """Fill the rest of the summary from the others' messages; return the served tiles' traffic."""
    table = plan.routing
    traffic = messages.new_empty((len(table.served), words_of(routing.TRAFFIC)))
    totals = _totals_of(plan, routed)[table.world_size * words_of(TOTALS) :]
    _count_served.launch(
        table.world_size,
        *(plan.served, plan.served_edges, traffic, table.rank, int(table.weighted), trained),
        *(
            messages,
            messages.shape[1],
            header_words,
            totals,
            totals[table.world_size * words_of(TOTALS) :],
        ),
        BLOCK=_TILES,
    )
    return traffic


def summary_words(world_size: int) -> int:
    """Return what the sizes add to a summary: the totals, and the other ranks' headers."""
    return (world_size > 1) * (
        2 * world_size * words_of(TOTALS) + (world_size - 1) * MAX_HEADER_WORDS
    )


def _totals_of(plan: DevicePlan, routed: DeviceRouted) -> Tensor:
    """Return the part of a summary that the sizes fill."""
    return routed.summary[-summary_words(plan.routing.world_size) :]


def pack_requests(plan: DevicePlan, routed: DeviceRouted, traffic: Tensor, places: Tensor) -> None:
    """Copy each asked tile's ids, offsets and weights to its rank's address in `places`."""
    table, words = plan.routing, routed.words
    if count := len(table.asked):
        _pack_requests.launch(
            programs_for(count * _COPIERS, plan.device),
            *(plan.asked, count, traffic, words, words.shape[1], routed.counts, table.bands.cells),
            *(int(table.weighted), places),
            COPIERS=_COPIERS,
            BLOCK=BLOCK,
        )


def copy_to_replicas(plan: DevicePlan, traffic: Tensor, places: Tensor) -> None:
    """Copy one replica's gradient rows to the parts for the other replicas."""
    count = len(plan.routing.asked)
    programs, sizes = programs_for(count * _COPIERS, plan.device), {"BLOCK": BLOCK}
    _copy_to_replicas.launch(
        programs, plan.asked, count, traffic, places, COPIERS=_COPIERS, **sizes
    )


@triton.jit
def _after(sizes: tl.tensor, before: tl.tensor) -> tl.tuple:
    """Return where each of some sizes begins, on a cache line, and where the last one ends."""
    aligned = (sizes + (_ALIGNMENT - 1)) & -_ALIGNMENT
    return before + tl.cumsum(aligned) - aligned, before + tl.sum(aligned)


@triton.jit
def _lay_out(
    tiles: tl.tensor,
    traffic: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    trained: tl.tensor,
    weighted: tl.tensor,
    totals: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Place one rank's tiles, whose ids and bags are counted, as `build_jobs.lay_out` does."""
    requests = tl.full((), 0, tl.int64)
    gradients, results, raw_results = requests, requests, requests
    for wants_fp32 in tl.static_range(2):
        raw_results = results
        for first in range(start, stop, BLOCK):
            index = first + tl.arange(0, BLOCK).to(tl.int64)
            live, tile, own = (
                index < stop,
                tiles + index * _TILE.words,
                traffic + index * _TRAFFIC.words,
            )
            ids, bags = tl.load(own + _TRAFFIC.ids, live, 0), tl.load(own + _TRAFFIC.bags, live, 0)
            rows, width = tl.where(bags > 0, bags, ids), tl.load(tile + _TILE.width, live, 0)
            stride = tl.where(bags > 0, 4 * width, tl.load(tile + _TILE.row_bytes, live, 0))
            is_fp32 = (bags > 0) | (tl.load(tile + _TILE.encoding, live, 0) == _FP32)
            is_placed = live & (is_fp32 if wants_fp32 else ~is_fp32)
            answers = is_placed & (tl.load(tile + _TILE.replicated, live, 0) == 0)
            place, results = _after(tl.where(answers, rows * stride, 0), results)
            tl.store(own + _TRAFFIC.result, place, is_placed)
            if wants_fp32:
                words = ids + tl.where(bags > 0, bags + 1 + ids * weighted, 0)
                place, requests = _after(4 * words, requests)
                tl.store(own + _TRAFFIC.request, place, live)
                trains = tl.load(trained + tl.load(tile + _TILE.table, live, 0))
                place, gradients = _after(4 * rows * width * trains, gradients)
                tl.store(own + _TRAFFIC.gradient, place, live)
                tl.store(own + _TRAFFIC.rows, rows, live)
                tl.store(own + _TRAFFIC.result_stride, stride, live)
    tl.store(totals + _TOTALS.request, requests)
    tl.store(totals + _TOTALS.result, results)
    tl.store(totals + _TOTALS.gradient, gradients)
    tl.store(totals + _TOTALS.raw_result, raw_results)


@Kernel
def _count_asked(
    tiles: tl.tensor,
    edges: tl.tensor,
    spans: tl.tensor,
    traffic: tl.tensor,
    rank: tl.int64,
    weighted: tl.int64,
    cell_ids: tl.tensor,
    cells: tl.int64,
    kept_cells: tl.tensor,
    kept_count: tl.int64,
    header: tl.tensor,
    header_words: tl.int64,
    starts: tl.tensor,
    pools: tl.tensor,
    trained: tl.tensor,
    status: tl.tensor,
    message: tl.tensor,
    totals: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    peer, lanes = tl.program_id(0), tl.arange(0, BLOCK).to(tl.int64)
    cell_bags, band_distinct = cell_ids + cells + 1, cell_ids + 2 * (cells + 1)
    start, stop = tl.load(edges + peer), tl.load(edges + peer + 1)
    message += tl.load(starts + peer)
    is_word = (lanes < header_words) & (peer != rank)
    is_refusal = (lanes == 0) & (tl.load(status) != VALID)
    tl.store(message + lanes, tl.where(is_refusal, 1, tl.load(header + lanes, is_word, 0)), is_word)
    returned, updated = lanes * 0, lanes * 0
    for first in range(start, stop, BLOCK):
        index = first + lanes
        live, tile = index < stop, tiles + index * _TILE.words
        band = tl.load(tile + _TILE.band, live, 0)
        cell, end_cell = (
            tl.load(tile + _TILE.first_cell, live, 0),
            tl.load(tile + _TILE.end_cell, live, 0),
        )
        entries, is_pooled = (
            tl.load(cell_ids + end_cell) - tl.load(cell_ids + cell),
            tl.load(pools + band) != 0,
        )
        distinct = tl.load(band_distinct + band + 1) - tl.load(band_distinct + band)
        ids = tl.where(is_pooled, entries, distinct)
        bags = tl.where(is_pooled, tl.load(cell_bags + end_cell) - tl.load(cell_bags + cell), 0)
        tl.store(traffic + index * _TRAFFIC.words + _TRAFFIC.ids, ids, live)
        tl.store(traffic + index * _TRAFFIC.words + _TRAFFIC.bags, bags, live)
        tl.store(message + header_words + 2 * (index - start), ids, live)
        tl.store(message + header_words + 2 * (index - start) + 1, bags, live)
        own_spans = tl.load(spans + index, live, 0)
        returned += own_spans * tl.where(is_pooled, bags, entries)
        updated += tl.where(own_spans > 0, tl.load(tile + _TILE.replicated, live, 0) * ids, 0)
    for first in range(0, tl.where(peer == rank, kept_count, 0), BLOCK):
        live = first + lanes < kept_count
        cell = tl.load(kept_cells + first + lanes, live, 0)
        updated += tl.where(live, tl.load(cell_ids + cell + 1) - tl.load(cell_ids + cell), 0)
    totals += peer * _TOTALS.words
    tl.store(totals + _TOTALS.returned, tl.sum(returned))
    tl.store(totals + _TOTALS.updated, tl.sum(updated))
    tl.debug_barrier()
    _lay_out(tiles, traffic, start, stop, trained, weighted, totals, BLOCK)


@Kernel
def _count_served(
    tiles: tl.tensor,
    edges: tl.tensor,
    traffic: tl.tensor,
    rank: tl.int64,
    weighted: tl.int64,
    trained: tl.tensor,
    messages: tl.tensor,
    message_words: tl.int64,
    header_words: tl.int64,
    totals: tl.tensor,
    headers: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    peer, lanes = tl.program_id(0), tl.arange(0, BLOCK).to(tl.int64)
    start, stop = tl.load(edges + peer), tl.load(edges + peer + 1)
    number = peer.to(tl.int64) - (peer > rank)
    message, is_word = messages + number * message_words, (lanes < header_words) & (peer != rank)
    tl.store(headers + number * header_words + lanes, tl.load(message + lanes, is_word, 0), is_word)
    updated = lanes * 0
    for first in range(start, stop, BLOCK):
        index = first + lanes
        live, counts = index < stop, message + header_words + 2 * (index - start)
        ids = tl.load(counts, live, 0)
        tl.store(traffic + index * _TRAFFIC.words + _TRAFFIC.ids, ids, live)
        tl.store(
            traffic + index * _TRAFFIC.words + _TRAFFIC.bags, tl.load(counts + 1, live, 0), live
        )
        updated += ids
    totals += peer * _TOTALS.words
    tl.store(totals + _TOTALS.returned, 0)
    tl.store(totals + _TOTALS.updated, tl.sum(updated))
    tl.debug_barrier()
    _lay_out(tiles, traffic, start, stop, trained, weighted, totals, BLOCK)


@triton.jit
def _copy_words(
    target: tl.tensor,
    source: tl.tensor,
    count: tl.tensor,
    copier: tl.tensor,
    COPIERS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    for start in range(copier * BLOCK, count, COPIERS * BLOCK):
        at = start + tl.arange(0, BLOCK).to(tl.int64)
        tl.store(target + at, tl.load(source + at, at < count), at < count)


@Kernel
def _pack_requests(
    tiles: tl.tensor,
    count: tl.int64,
    traffic: tl.tensor,
    words: tl.tensor,
    columns: tl.int64,
    cell_ids: tl.tensor,
    cells: tl.int64,
    weighted: tl.int64,
    places: tl.tensor,
    COPIERS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    stride = columns.to(tl.int64)
    for block in range(tl.program_id(0), count * COPIERS, tl.num_programs(0)):
        index = block // COPIERS
        copier = block - index * COPIERS
        tile, own = tiles + index * _TILE.words, traffic + index * _TRAFFIC.words
        ids, bags = tl.load(own + _TRAFFIC.ids), tl.load(own + _TRAFFIC.bags)
        if copier * BLOCK <= ids:
            address = tl.load(places + tl.load(tile + _TILE.peer)) + tl.load(own + _TRAFFIC.request)
            target, cell = address.to(tl.pointer_type(tl.int32)), tl.load(tile + _TILE.first_cell)
            if bags > 0:
                entries = words + tl.load(cell_ids + cell)
                offsets = words + _OFFSETS * stride + tl.load(cell_ids + cells + 1 + cell)
                _copy_words(target, entries + _IDS * stride, ids, copier, COPIERS, BLOCK)
                _copy_words(target + ids, offsets, bags + 1, copier, COPIERS, BLOCK)
                weights, end = entries + _WEIGHTS * stride, target + ids + bags + 1
                _copy_words(end, weights, ids * weighted, copier, COPIERS, BLOCK)
            else:
                first = tl.load(cell_ids + 2 * (cells + 1) + tl.load(tile + _TILE.band))
                _copy_words(target, words + _DISTINCT * stride + first, ids, copier, COPIERS, BLOCK)


@Kernel
def _copy_to_replicas(
    tiles: tl.tensor,
    count: tl.int64,
    traffic: tl.tensor,
    places: tl.tensor,
    COPIERS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    for block in range(tl.program_id(0), count * COPIERS, tl.num_programs(0)):
        index = block // COPIERS
        tile, own = tiles + index * _TILE.words, traffic + index * _TRAFFIC.words
        original = tl.load(tile + _TILE.original)
        if original != index:
            target = tl.load(places + tl.load(tile + _TILE.peer)) + tl.load(own + _TRAFFIC.gradient)
            source = tl.load(places + tl.load(tiles + original * _TILE.words + _TILE.peer))
            source += tl.load(traffic + original * _TRAFFIC.words + _TRAFFIC.gradient)
            _copy_words(
                target.to(tl.pointer_type(tl.int32)),
                source.to(tl.pointer_type(tl.int32)),
                tl.load(own + _TRAFFIC.rows) * tl.load(tile + _TILE.width),
                block - index * COPIERS,
                COPIERS,
                BLOCK,
            )
