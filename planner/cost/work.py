"""The cost formulas: the work that one piece of a table causes in each stage of a step.

The lower bound relies on two things. Every kind of work is concave in the piece's share of the ids
and in its width, apart from the surcharges for being split at all. And all but `NORM_BYTES` grow
with both.
"""

from typing import NamedTuple

import numpy as np

from planner.cost.workload import Flags, Floats, Ints, WorkloadArrays
from planner.spec.placement import Route
from planner.spec.profiles import Profile

# How a piece's results travel. A replicated table serves only its own rank, but gets the gradients
# of all in its group.
ROWS, BAGS, REPLICATED = range(3)
ROUTES: tuple[Route, ...] = ("rows", "bags", "rows")

(
    OWNER_ROUTE_S,
    REQUESTER_ROUTE_S,
    LOOKUP_S,
    ASSEMBLE_S,  # On each requesting rank; forward and backward.
    UPDATE_S,
    ID_BYTES,  # From each requesting rank.
    RESULT_BYTES,
    GRADIENT_BYTES,
    NORM_BYTES,  # To the holders of the rows' other columns, and as many back.
    SHARES_NORMS,
    REPLICA_BYTES,  # To the piece's copy in each other group, and as many back.
    HELD_BYTES,  # Weights and optimizer state.
    OWNER_BUFFER_BYTES,
    REQUESTER_BUFFER_BYTES,
) = range(14)
KINDS = 14

# Buffers are taken an eighth larger than needed, so that the next batch fits too.
BUFFER_SLACK = 1.125
# Grouping gradients by row keeps eight 8-byte words for each, of all fused tables at once.
_SORTED_ID_BYTES = 64


class Shapes(NamedTuple):
    """Pieces as the model sees them. The fields broadcast against each other.

    Attributes:
        id_share: The piece's share of its table's ids; `distinct_share`, of the distinct ones.
    """

    table: Ints
    route: Ints
    rows: Floats | Ints
    width: Floats | Ints
    id_share: Floats
    distinct_share: Floats
    splits_rows: Flags
    splits_columns: Flags


def piece_work(arrays: WorkloadArrays, shapes: Shapes, profile: Profile, world_size: int) -> Floats:
    """Return `[KINDS, pieces]`."""
    table, route, rows, width, id_share, distinct_share, splits_rows, splits_columns = shapes
    peers, dim, trained = world_size - 1, arrays.dim[table], arrays.trained[table]
    hot, cold, buffer = profile.hot_byte_s, profile.cold_byte_s, profile.buffer_byte_s
    pools, replicated = route == BAGS, route == REPLICATED
    stored, vector = arrays.stored[0, table] + arrays.stored[1, table] * width, 4 * width
    held = stored + arrays.state[0, table] + arrays.state[1, table] * width

    # One rank's lookups in the piece, and the bytes exchanged for them.
    ids, distinct = id_share * arrays.ids[table], distinct_share * arrays.distinct[table]
    touched, updated = (distinct_share * each[table] for each in (arrays.touched, arrays.updated))
    copies = arrays.replicas - 1
    missed = (1 - id_share) ** arrays.group_lengths[:, table]
    bags = (arrays.group_bags[:, table] * (1 - missed)).sum(axis=0)
    sent, results = np.where(pools, ids, distinct), np.where(pools, bags, distinct)
    entries, result_row = np.where(pools, bags, ids), np.where(pools, vector, stored)
    # A dynamic table's distinct ids travel too, each as an int64 with an int64 count.
    dynamic = arrays.dynamic[table]
    id_words = sent + pools * (bags + ids * arrays.weighted[table]) + 4 * distinct * dynamic
    id_bytes = 4 * id_words * (trained | ~replicated)
    result_bytes, gradient_bytes = results * result_row * ~replicated, results * vector * trained

    # Work that is done once per table is divided among its pieces, by area.
    columns = width / dim
    area = id_share * columns / np.where(replicated, world_size, 1)
    shares_norms = splits_columns & arrays.needs_norms[table]
    keeps_gradient = shares_norms | arrays.unfused[table]
    # Routing over several row ranges takes two passes, and their partial sums are added up.
    adding_s = arrays.pooled[table] * arrays.outputs[table] * 8 * dim * buffer
    route_s = area * (
        arrays.ids[table] * (profile.route_id_s + splits_rows * profile.split_id_s)
        + arrays.ids[table] * profile.repeat_id_s * dynamic
        + arrays.outputs[table] * profile.route_bag_s * (1 + splits_rows)
        + splits_rows * adding_s
        + keeps_gradient * profile.gradient_s
    )
    repeats_s = area * arrays.ids[table] * profile.repeat_id_s * ~pools
    repeats_s *= (trained | ~replicated) & (peers > 0)

    jobs_s = arrays.features[table] * profile.job_s
    pool_s = ids * (profile.lookup_id_s + stored * hot) + bags * vector * buffer
    answer_s = np.where(pools, pool_s, distinct * (profile.lookup_id_s + stored * buffer))
    lookup_s = pool_s + jobs_s + peers * (answer_s + profile.job_s) * ~replicated
    lookup_s += np.where(replicated, distinct, touched) * stored * cold
    # Finding an id reads three cache lines: its bucket's digests, the id and its stamp.
    asked = arrays.replicas * world_size * distinct
    lookup_s += dynamic * (asked * profile.pool_id_s + updated * 3 * 64 * cold)

    def requester_s(row: Floats | Ints) -> Floats:
        return entries * (profile.pool_id_s + row * hot) + bags * vector * buffer + jobs_s

    # The gradient rows are zeroed, then added to. They are made once for all replicas.
    assemble_s = (requester_s(result_row) + result_bytes * buffer) * ~replicated
    assemble_s += trained * requester_s(vector) / np.where(replicated, max(peers, 1), 1)
    assemble_s += 2 * gradient_bytes * buffer

    summed = np.where(replicated, distinct, ids) + peers * sent
    update_s = trained * (
        summed * (profile.sort_id_s + vector * hot)
        + (np.where(replicated, distinct, bags) + peers * results) * vector * buffer
        + updated * (profile.update_row_s + 2 * held * cold + keeps_gradient * 3 * vector * buffer)
        # The rows' norms are taken, and exchanged, by torch's operators.
        + updated * shares_norms * (profile.update_row_s + 9 * vector * buffer)
        + jobs_s
        + peers * profile.job_s
    )
    replica_bytes = replica_buffer_bytes = np.zeros(())
    if copies:
        # The group's sums are stored, routed like ids, copied for each other group, and sorted.
        row_s = profile.route_id_s + profile.repeat_id_s + profile.pool_id_s + 2 * vector * buffer
        row_s = row_s + (copies + 1) * (profile.sort_id_s + vector * buffer)
        row_s = row_s + copies * 2 * vector * buffer
        update_s = update_s + trained * (touched * row_s + (2 * copies + 1) * profile.job_s)
        update_s += trained * profile.table_s * 4
        replica_bytes = trained * (touched * (vector + 4) + dynamic * 16 * world_size * distinct)
        replica_buffer_bytes = np.ceil(BUFFER_SLACK * (2 * copies + 1) * replica_bytes)
    # Gradients reuse the buffers that the results came in.
    wire_bytes = np.ceil(
        BUFFER_SLACK * (id_bytes + np.where(trained, gradient_bytes, result_bytes))
    )
    update_bytes = np.where(
        keeps_gradient, updated * vector, trained * summed * BUFFER_SLACK * _SORTED_ID_BYTES
    )
    work = (
        route_s + repeats_s * (splits_columns | replicated),
        route_s + repeats_s + profile.job_s * (trained | ~replicated),
        lookup_s,
        assemble_s,
        update_s,
        id_bytes,
        result_bytes,
        gradient_bytes,
        shares_norms * 4 * updated * (1 / columns - 1),
        shares_norms,
        replica_bytes,
        rows * arrays.held_row_bytes(table, width),
        peers * wire_bytes + np.ceil(update_bytes) + replica_buffer_bytes,
        wire_bytes,
    )
    return np.array(np.broadcast_arrays(*work), dtype=np.float64)
