"""Turning a call's counts into buffer layouts and jobs. These kernels run on the host.

`routed` is `Routed.summary`, and `matrices` is `Matrices.places`. A send or receive buffer is
the address of each rank's part.
"""

from typing import Any

from sharding.kernels.compiler import host_kernel, host_routine
from sharding.kernels.jobs import BYTES, FP32, Flags, IntMatrix, Ints, JobRecords
from sharding.kernels.routing import (
    ALIGNMENT_BYTES,
    DISTINCT,
    IDS,
    OFFSETS,
    PLACES,
    SLOTS,
    WEIGHTS,
    Deliveries,
    Summary,
    Tiles,
    TrafficRecords,
)

_SPARE = ALIGNMENT_BYTES - 1


@host_kernel
def count_requests(
    tiles: Tiles, traffic: TrafficRecords, routed: Summary, pooling_bands: Flags
) -> None:
    """Count what this rank asks of each of the other ranks' tiles."""
    _, cell_ids, cell_bags, band_distinct = routed
    for index in range(len(tiles)):
        tile, own = tiles[index], traffic[index]
        if pooling_bands[tile.band]:
            own.ids = cell_ids[tile.end_cell] - cell_ids[tile.first_cell]
            own.bags = cell_bags[tile.end_cell] - cell_bags[tile.first_cell]
        else:
            own.ids = band_distinct[tile.band + 1] - band_distinct[tile.band]


@host_kernel
def write_sizes(
    tiles: Tiles, traffic: TrafficRecords, header: Ints, words: Ints, message: Ints
) -> None:
    """Write `words[rank]` for each rank in turn: the header, then ids and bags for each tile."""
    start = index = 0
    for rank in range(len(words)):
        for position in range(min(len(header), words[rank])):
            message[start + position] = header[position]
        while index < len(traffic) and tiles[index].peer == rank:
            position = start + len(header) + 2 * tiles[index].number
            message[position], message[position + 1] = traffic[index].ids, traffic[index].bags
            index += 1
        start += words[rank]


@host_kernel
def read_sizes(
    tiles: Tiles, traffic: TrafficRecords, messages: IntMatrix, header_words: int
) -> None:
    """Read the counts for this rank's tiles from the other ranks' messages, one a row."""
    for index in range(len(tiles)):
        row, position = tiles[index].peer_number, header_words + 2 * tiles[index].number
        traffic[index].ids = messages[row, position]
        traffic[index].bags = messages[row, position + 1]


@host_kernel
def lay_out(
    tiles: Tiles, traffic: TrafficRecords, trained: Flags, weighted: bool, rank_bytes: IntMatrix
) -> None:
    """Place each tile's request, result and gradient in its rank's parts, each on a cache line.

    `rank_bytes`, `[4, ranks]`, gets the sizes of the three parts, and then that of the results
    that are not FP32, which come first.
    """
    for index in range(len(tiles)):
        tile, own = tiles[index], traffic[index]
        own.rows, own.result_stride, words = own.ids, tile.row_bytes, own.ids
        if own.bags:
            own.rows, own.result_stride = own.bags, 4 * tile.width
            words += own.bags + 1 + (own.ids if weighted else 0)
        own.request, own.gradient = rank_bytes[0, tile.peer], rank_bytes[2, tile.peer]
        rank_bytes[0, tile.peer] += (4 * words + _SPARE) & ~_SPARE
        if trained[tile.table]:
            rank_bytes[2, tile.peer] += (own.rows * 4 * tile.width + _SPARE) & ~_SPARE
    for wants_fp32 in range(2):
        for index in range(len(tiles)):
            tile, own = tiles[index], traffic[index]
            if not tile.replicated and (own.bags > 0 or tile.encoding == FP32) == wants_fp32:
                own.result = rank_bytes[1, tile.peer]
                rank_bytes[1, tile.peer] += (own.rows * own.result_stride + _SPARE) & ~_SPARE
                if not wants_fp32:
                    rank_bytes[3, tile.peer] = rank_bytes[1, tile.peer]


@host_kernel
def request_jobs(
    jobs: JobRecords, tiles: Tiles, traffic: TrafficRecords, routed: Summary, send_buffer: Ints
) -> None:
    """Write the three jobs a tile that copy the routed ids into the requests' buffer."""
    words, cell_ids, cell_bags, band_distinct = routed
    for index in range(len(tiles)):
        tile, own = tiles[index], traffic[index]
        start, first_id = send_buffer[tile.peer] + own.request, cell_ids[tile.first_cell]
        if not own.bags:
            _copy(jobs[3 * index], start, words[DISTINCT] + 4 * band_distinct[tile.band], own.ids)
            continue
        offsets = words[OFFSETS] + 4 * cell_bags[tile.first_cell]
        _copy(jobs[3 * index], start, words[IDS] + 4 * first_id, own.ids)
        _copy(jobs[3 * index + 1], start + 4 * own.ids, offsets, own.bags + 1)
        if words[WEIGHTS]:
            start += 4 * (own.ids + own.bags + 1)
            _copy(jobs[3 * index + 2], start, words[WEIGHTS] + 4 * first_id, own.ids)


@host_kernel
def answer_jobs(
    jobs: JobRecords,
    tiles: Tiles,
    traffic: TrafficRecords,
    tables: Ints,
    weighted: bool,
    recv_buffer: Ints,
    send_buffer: Ints,
) -> None:
    """Write the jobs that answer the other ranks' requests from the pieces at `tables`."""
    for index in range(len(tiles)):
        tile, own = tiles[index], traffic[index]
        if tile.replicated:
            continue
        job = jobs[tile.lookup_slot]
        _read_request(job, tile, own, weighted, recv_buffer)
        job.source, job.source_stride, job.encoding = (
            tables[tile.table],
            tile.row_bytes,
            tile.encoding,
        )
        job.target, job.target_stride = send_buffer[tile.peer] + own.result, own.result_stride
        if not own.bags:
            job.encoding, job.width = BYTES, tile.row_bytes


@host_kernel
def own_jobs(
    jobs: JobRecords,
    deliveries: Deliveries,
    routed: Summary,
    matrices: IntMatrix,
    tables: Ints,
    adds: Flags,
    size: int,
) -> None:
    """Write the jobs between this rank's own pieces and its outputs."""
    for delivery in deliveries:
        job = jobs[delivery.slot]
        _read_cell(job, delivery, routed, matrices)
        job.source, job.source_stride = tables[delivery.table], delivery.row_bytes
        job.first_row = delivery.first_row
        job.add = adds[delivery.lookup] * (1 - delivery.is_first)
        job.target_rows = adds[delivery.lookup] * delivery.is_first * size


@host_kernel
def result_jobs(
    jobs: JobRecords,
    deliveries: Deliveries,
    tiles: Tiles,
    traffic: TrafficRecords,
    routed: Summary,
    matrices: IntMatrix,
    recv_buffer: Ints,
    adds: Flags,
    size: int,
    pooling_bands: Flags,
) -> None:
    """Write the jobs that assemble the other ranks' results into the outputs."""
    for index in range(len(deliveries)):
        job, delivery = jobs[index], deliveries[index]
        tile, own = tiles[delivery.tile], traffic[delivery.tile]
        job.source, job.source_stride = recv_buffer[tile.peer] + own.result, own.result_stride
        job.add = adds[delivery.lookup] * (1 - delivery.is_first)
        job.target_rows = adds[delivery.lookup] * delivery.is_first * size
        # By its route, even with no bags: only jobs of one encoding are sure to run in order.
        _read_result(job, delivery, pooling_bands[delivery.band], routed, matrices)


@host_kernel
def returned_jobs(
    jobs: JobRecords,
    deliveries: Deliveries,
    tiles: Tiles,
    traffic: TrafficRecords,
    routed: Summary,
    matrices: IntMatrix,
    trained: Flags,
    send_buffer: Ints,
) -> None:
    """Write the jobs whose adjoints fill the gradients' send buffer."""
    for index in range(len(deliveries)):
        job, delivery = jobs[index], deliveries[index]
        tile, own = tiles[delivery.tile], traffic[delivery.tile]
        if trained[delivery.table]:
            job.source, job.source_stride = send_buffer[tile.peer] + own.gradient, 4 * tile.width
            _read_result(job, delivery, own.bags > 0, routed, matrices)


@host_kernel
def replica_jobs(
    jobs: JobRecords, tiles: Tiles, traffic: TrafficRecords, send_buffer: Ints
) -> None:
    """Write the jobs that copy one replica's gradient rows to the parts for the other replicas."""
    for index in range(len(tiles)):
        tile, own, original = tiles[index], traffic[index], tiles[index].original
        if original != index:
            source = send_buffer[tiles[original].peer] + traffic[original].gradient
            _copy(jobs[index], send_buffer[tile.peer] + own.gradient, source, own.rows * tile.width)


@host_kernel
def received_jobs(
    jobs: JobRecords,
    tiles: Tiles,
    traffic: TrafficRecords,
    weighted: bool,
    requests: Ints,
    recv_buffer: Ints,
) -> None:
    """Write the jobs whose adjoints are the other ranks' gradients of this rank's pieces."""
    for index in range(len(tiles)):
        tile, job = tiles[index], jobs[tiles[index].update_slot]
        _read_request(job, tile, traffic[index], weighted, requests)
        job.target, job.target_stride = (
            recv_buffer[tile.peer] + traffic[index].gradient,
            4 * tile.width,
        )


@host_kernel
def own_replica_jobs(
    jobs: JobRecords, tiles: Tiles, traffic: TrafficRecords, routed: Summary, send_buffer: Ints
) -> None:
    """Write the jobs whose adjoints are this rank's own gradients of its replicas.

    Replicas stay equal only if all add the same numbers in the same order, so this rank's copy
    takes the very rows that the others are sent.
    """
    for index in range(len(tiles)):
        tile, own = tiles[index], traffic[index]
        if tile.replicated and tile.original == index:
            job = jobs[tile.update_slot]
            job.ids, job.count, job.bags = (
                routed[0][DISTINCT] + 4 * routed[3][tile.band],
                own.ids,
                own.ids,
            )
            job.first_row, job.width = tile.first_row, tile.width
            job.target, job.target_stride = send_buffer[tile.peer] + own.gradient, 4 * tile.width


FORWARD = (
    *(result_jobs, own_jobs, answer_jobs, request_jobs),
    *(lay_out, count_requests, write_sizes, read_sizes),
)
BACKWARD = returned_jobs, received_jobs


@host_routine
def _copy(job: Any, target: int, source: int, words: int) -> None:
    job.source, job.target, job.encoding, job.width = source, target, BYTES, 4 * words
    job.count = job.bags = min(words, 1)


@host_routine
def _read_request(job: Any, tile: Any, traffic: Any, weighted: bool, recv_buffer: Ints) -> None:
    """Point a job at the bags of one request."""
    job.first_row, job.width, job.count, job.bags = (
        tile.first_row,
        tile.width,
        traffic.ids,
        traffic.rows,
    )
    job.ids = recv_buffer[tile.peer] + traffic.request
    job.offsets = job.ids + 4 * traffic.ids
    if weighted and traffic.bags:
        job.weights = job.offsets + 4 * (traffic.bags + 1)


@host_routine
def _read_cell(job: Any, delivery: Any, routed: Summary, matrices: IntMatrix) -> None:
    """Point a job at the bags of one cell, and at their columns of the output."""
    words, cell_ids, cell_bags, _ = routed
    first_id, first_bag = cell_ids[delivery.cell], cell_bags[delivery.cell]
    job.encoding, job.column, job.width = delivery.encoding, delivery.column, delivery.width
    job.ids, job.count = words[IDS] + 4 * first_id, cell_ids[delivery.cell + 1] - first_id
    job.offsets, job.bags = (
        words[OFFSETS] + 4 * first_bag,
        cell_bags[delivery.cell + 1] - first_bag,
    )
    job.weights = words[WEIGHTS] and words[WEIGHTS] + 4 * first_id
    job.places = words[PLACES] + 4 * first_bag
    job.target = matrices[0, delivery.lookup] + 4 * delivery.out_column
    job.target_stride = matrices[1, delivery.lookup]


@host_routine
def _read_result(
    job: Any, delivery: Any, is_pooled: bool, routed: Summary, matrices: IntMatrix
) -> None:
    """Like `_read_cell`, for a job whose source is a tile's result rows."""
    words, cell_ids, cell_bags, _ = routed
    _read_cell(job, delivery, routed, matrices)
    if is_pooled:
        # The bags are already pooled, and this cell's follow those of the band's earlier cells.
        job.source += job.source_stride * (
            cell_bags[delivery.cell] - cell_bags[delivery.first_cell]
        )
        job.encoding, job.ids, job.weights, job.count = FP32, 0, 0, job.bags
    else:
        job.ids = words[SLOTS] + 4 * cell_ids[delivery.cell]
