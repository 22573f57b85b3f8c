"""The work that one piece of a table causes in a step, as the runtime's stages do it.

The lower bound relies on two things. Every kind of work is concave in the piece's share of the ids
and in its width, apart from the surcharges for being split at all. And all but `NORM_BYTES` grow
with both.
"""

from typing import NamedTuple

import numpy as np

from planner.cost.demand import Demands, Flags, Floats, Ints
from planner.placement import Route
from planner.profiles import Profile

# How a piece's results travel. A copy answers only its own rank, but gets everyone's gradients.
ROWS, BAGS, COPY = range(3)
ROUTES: tuple[Route, ...] = ("rows", "bags", "rows")

(
    OWNER_ROUTE_S,
    ASKER_ROUTE_S,
    LOOKUP_S,
    ASSEMBLE_S,  # On each asker; forward and backward.
    UPDATE_S,
    ID_BYTES,  # From each asker.
    RESULT_BYTES,
    GRADIENT_BYTES,
    NORM_BYTES,  # To the holders of the rows' other columns, and as many back.
    SHARES_NORMS,
    HELD_BYTES,  # Weights and optimizer state.
    OWNER_BUFFER_BYTES,
    ASKER_BUFFER_BYTES,
) = range(13)
KINDS = 13

# Buffers are taken an eighth larger than needed, so that the next batch fits too.
BUFFER_SLACK = 1.125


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


def piece_work(demands: Demands, shapes: Shapes, profile: Profile, world_size: int) -> Floats:
    """Return `[KINDS, pieces]`."""
    table, route, rows, width, id_share, distinct_share, splits_rows, splits_columns = shapes
    peers, dim, trained = world_size - 1, demands.dim[table], demands.trained[table]
    hot, cold, buffer = profile.hot_byte_s, profile.cold_byte_s, profile.buffer_byte_s
    pools, is_copy = route == BAGS, route == COPY
    stored, vector = demands.stored[0, table] + demands.stored[1, table] * width, 4 * width
    held = stored + demands.state[0, table] + demands.state[1, table] * width

    # What one rank asks of the piece, and what travels for it.
    ids, distinct = id_share * demands.ids[table], distinct_share * demands.distinct[table]
    touched = distinct_share * demands.touched[table]
    missed = (1 - id_share) ** demands.group_lengths[:, table]
    bags = (demands.group_bags[:, table] * (1 - missed)).sum(axis=0)
    sent, results = np.where(pools, ids, distinct), np.where(pools, bags, distinct)
    entries, result_row = np.where(pools, bags, ids), np.where(pools, vector, stored)
    id_bytes = 4 * (sent + pools * (bags + ids * demands.weighted[table])) * (trained | ~is_copy)
    result_bytes, gradient_bytes = results * result_row * ~is_copy, results * vector * trained

    # What is done once a table is shared out among its pieces, by area.
    columns = width / dim
    area = id_share * columns / np.where(is_copy, world_size, 1)
    shares_norms = splits_columns & demands.needs_norms[table]
    keeps_gradient = shares_norms | demands.unfused[table]
    # Routing over several row ranges takes two passes, and their partial sums start from zeros.
    zeroing_s = demands.pooled[table] * demands.outputs[table] * 8 * dim * buffer
    route_s = area * (
        demands.ids[table] * (profile.route_id_s + splits_rows * profile.split_id_s)
        + demands.outputs[table] * profile.route_bag_s * (1 + splits_rows)
        + splits_rows * zeroing_s
        + keeps_gradient * profile.gradient_s
    )
    repeats_s = area * demands.ids[table] * profile.repeat_id_s * ~pools
    repeats_s *= (trained | ~is_copy) & (peers > 0)

    jobs_s = demands.features[table] * profile.job_s
    pool_s = ids * (profile.pool_id_s + stored * hot) + bags * vector * buffer
    answer_s = np.where(pools, pool_s, distinct * (profile.pool_id_s + stored * buffer))
    lookup_s = pool_s + jobs_s + peers * (answer_s + profile.job_s) * ~is_copy
    lookup_s += np.where(is_copy, distinct, touched) * stored * cold

    def asker_s(row: Floats | Ints) -> Floats:
        return entries * (profile.pool_id_s + row * hot) + bags * vector * buffer + jobs_s

    # The gradient rows are zeroed, then added to. They are made once for all copies.
    assemble_s = (asker_s(result_row) + result_bytes * buffer) * ~is_copy
    assemble_s += trained * asker_s(vector) / np.where(is_copy, max(peers, 1), 1)
    assemble_s += 2 * gradient_bytes * buffer

    summed = np.where(is_copy, distinct, ids) + peers * sent
    update_s = trained * (
        summed * (profile.sort_id_s + vector * hot)
        + (np.where(is_copy, distinct, bags) + peers * results) * vector * buffer
        + touched * (profile.update_row_s + 2 * held * cold + keeps_gradient * 3 * vector * buffer)
        + jobs_s
        + peers * profile.job_s
    )
    # Gradients reuse the buffers that the results came in.
    wire_bytes = np.ceil(
        BUFFER_SLACK * (id_bytes + np.where(trained, gradient_bytes, result_bytes))
    )
    work = (
        route_s + repeats_s * (splits_columns | is_copy),
        route_s + repeats_s + profile.job_s * (trained | ~is_copy),
        lookup_s,
        assemble_s,
        update_s,
        id_bytes,
        result_bytes,
        gradient_bytes,
        shares_norms * 4 * touched * (1 / columns - 1),
        shares_norms,
        rows * demands.held_row_bytes(table, width),
        peers * wire_bytes + np.ceil(keeps_gradient * touched * vector),
        wire_bytes,
    )
    return np.array(np.broadcast_arrays(*work), dtype=np.float64)
