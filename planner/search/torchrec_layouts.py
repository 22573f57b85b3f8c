"""The search for `runtime="torchrec"`: layouts that TorchRec runs, and trains correctly.

They are few, so each table in turn takes the best one, given where the others are.
"""

from collections.abc import Iterator

import numpy as np

from planner.cost import work as w
from planner.cost.loads import Loads, PlacedTable, Solution, price_pieces
from planner.cost.model import PIECE
from planner.cost.workload import Workload
from planner.search.problem import Problem
from planner.spec.errors import PlannerError, format_bytes
from planner.spec.tables import needs_row_norms

# FBGEMM's training kernels take only such widths.
COLUMN_MULTIPLE = 4
_PASSES, _RANKS_TRIED = 3, 3
_Record = tuple[int, ...]


def search_for_torchrec(problem: Problem) -> Solution:
    """Return a placement of every table, or raise if the last one to be placed does not fit."""
    loads, placed = Loads(problem.model, problem.room_bytes), dict[int, PlacedTable]()
    order = np.argsort(-problem.model.arrays.table_bytes, kind="stable").tolist()
    for table in order * _PASSES:
        if table in placed:
            loads.add(placed[table], -1)
        options = list(_layouts(problem, table, loads))
        if not options:
            workload = problem.workloads[table]
            raise PlannerError(
                f"TorchRec has no layout for table {workload.table.label} of dim "
                f"{workload.table.dim} with {workload.constraints.describe() or 'no constraints'}; "
                f"it needs no cache_ratio, and whole tables, even rows over all ranks or equal "
                f"columns, {COLUMN_MULTIPLE} at a time"
            )
        pieces = np.array([record for option in options for record in option], PIECE)
        priced = price_pieces(problem.model, pieces, np.array([len(each) for each in options]))
        kept = [placed[table]] if table in placed else []
        placed[table] = min([*kept, *priced], key=lambda each: _cost(loads, each))
        loads.add(placed[table])
    if (lack := -loads.free_bytes.min()) > 0:
        rank = int(loads.free_bytes.argmin())
        largest = next(
            t for t in order if placed[t].is_replicated or rank in placed[t].pieces["rank"]
        )
        raise PlannerError(
            f"within TorchRec's layouts rank {rank} lacks {format_bytes(lack)}, and its largest "
            f"table is {problem.workloads[largest].table.label}; add memory or ranks, or name more "
            f"sharding_types for that table"
        )
    return Solution([placed[table] for table in range(len(order))], loads)


def _cost(loads: Loads, placed: PlacedTable) -> tuple[float, ...]:
    loads.add(placed)
    overflow, seconds = -loads.free_bytes.clip(max=0).sum(), loads.seconds_around(placed.table)
    busy = np.square(loads.stage_seconds().sum(axis=(0, 1))).sum()
    loads.add(placed, -1)
    return round(overflow), round(seconds, 9), busy


def _safe_types(problem: Problem, workload: Workload) -> list[str]:
    """Return the layouts allowed by default. docs/torchrec.md says why the others are not."""
    table = workload.table
    has_norms = table.trained and needs_row_norms(workload.optimizer)
    needs_equal_batches = table.pooled and problem.topology.compute_device == "cpu"
    return [
        "table_wise",
        *["row_wise"] * (not needs_equal_batches),
        *["column_wise"] * (not has_norms),
    ]


def _layouts(problem: Problem, number: int, loads: Loads) -> Iterator[list[_Record]]:
    workload, world = problem.workloads[number], problem.topology.world_size
    table, limits = workload.table, workload.constraints
    if table.dim % COLUMN_MULTIPLE or workload.cache_ratio:
        return
    kinds = limits.sharding_types or _safe_types(problem, workload)
    route = w.BAGS if table.pooled else w.ROWS
    allowed = np.array(sorted(set(limits.ranks or range(world))))
    busy = loads.stage_seconds().sum(axis=(0, 1))
    orders = [
        allowed[np.argsort(key[allowed], kind="stable")].tolist()
        for key in (busy, -loads.free_bytes)
    ]
    block = -(-table.rows // world)
    # On CPU, TorchRec fails on a rank that gets none of a table's rows.
    fills_ranks = block * (world - 1) < table.rows
    if "table_wise" in kinds or world == 1 or ("row_wise" in kinds and not fills_ranks):
        for rank in dict.fromkeys(rank for order in orders for rank in order[:_RANKS_TRIED]):
            yield [(number, route, 0, table.rows, 0, table.dim, rank)]
    if "row_wise" in kinds and len(allowed) == world and fills_ranks:
        starts = enumerate(range(0, table.rows, block))
        yield [(number, route, a, min(a + block, table.rows), 0, table.dim, r) for r, a in starts]
    if "data_parallel" in kinds and len(allowed) == world > 1:
        yield [(number, w.REPLICATED, 0, table.rows, 0, table.dim, 0)]
    for count in range(2, len(allowed) + 1) if "column_wise" in kinds else ():
        width = table.dim // count
        if not table.dim % (count * COLUMN_MULTIPLE) and width >= (limits.min_partition or 1):
            for order in orders:
                ranks = enumerate(sorted(order[:count]))
                yield [(number, route, 0, table.rows, n * width, width, r) for n, r in ranks]
