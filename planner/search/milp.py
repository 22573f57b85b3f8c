"""Small jobs, solved as a mixed-integer program over every sharding option, by HiGHS."""

import numpy as np

from planner.cost import work as w
from planner.cost.loads import Loads, Solution
from planner.cost.model import CostModel
from planner.cost.workload import Floats, Ints, Records
from planner.search.enumerator import allowed_ranks, build_pieces

_MAX_NODES = 300


def count_choices(model: CostModel, options: Records) -> int:
    """Return about how many yes-or-no variables `solve_exactly` would have."""
    return int(options["pieces"].sum()) * model.ranks


def solve_exactly(
    model: CostModel, options: Records, room_bytes: Floats, unit_s: float
) -> Solution | None:
    """Return the best plan found within the node limit, or `None`. `unit_s` is a typical step."""
    # Importing SciPy takes longer than most plans do.
    from scipy.optimize import Bounds, LinearConstraint, milp

    loads, ranks, tables = Loads(model, room_bytes), model.ranks, build_pieces(model, options)
    slots, stages = loads.slots.size, len(model.stage_starts)
    # The variables: whether each option is chosen; whether each of its pieces is on each rank; the
    # time of each stage of each collection; and whether norms are exchanged.
    counts = [len(placed.pieces) * (not placed.is_replicated) for placed in tables]
    starts = len(options) + ranks * np.cumsum([0, *counts])
    first_time, size = int(starts[-1]), int(starts[-1]) + len(loads.slots) * stages + 1
    load, most = np.zeros((slots, ranks, size)), np.ones(size)
    once, at_most = [np.zeros(size) for _ in range(len(model.arrays))], []
    linked: list[Floats] = []
    for number, placed in enumerate(tables):
        own = loads.slots_of(placed.table)
        places = np.arange(starts[number], starts[number + 1]).reshape(-1, ranks)
        once[placed.table][number], load[own, :, number] = 1, placed.base[:, None]
        most[places] = allowed_ranks(model, placed.table)
        for piece, variables in enumerate(places):
            linked.append(_row(size, variables, number))
            for rank, variable in enumerate(variables):
                load[own, :, variable] = loads.spread(np.array([rank]), placed.extra[[piece]])
        if len(places) > 1:
            at_most += [_row(size, places[:, rank], number) for rank in range(ranks)]
        if options["on_one_host"][number]:
            hosts = places.reshape(len(places), -1, model.host_size).swapaxes(0, 1)
            linked += [_row(size, piece, host[0]) for host in hosts for piece in host[1:]]
        if placed.shares_norms:
            at_most.append(_row(size, number, size - 1))

    timed, memory = load[loads.slots[:, :-1]] / unit_s, load[loads.slots[0, -1]]
    timed[1:, loads.slots[-1, :-1] == loads.slots[0, :-1]] = 0
    for (collection, resource), _ in np.ndenumerate(loads.slots[:, :-1]):
        stage_time = first_time + collection * stages + model.stage[resource]
        timed[collection, resource, :, stage_time] = -1
    cost, unit_bytes = np.zeros(size), max(room_bytes.max(), 1)
    cost[first_time:], cost[-1], most[first_time:-1] = 1, model.norms_s / unit_s, np.inf
    result = milp(
        cost,
        integrality=np.arange(size) < first_time,
        bounds=Bounds(0, most),
        constraints=[
            LinearConstraint(np.array(once), 1, 1),
            LinearConstraint(np.array(linked).reshape(-1, size), 0, 0),
            LinearConstraint(np.vstack([timed.reshape(-1, size), *at_most]), ub=0),
            LinearConstraint(memory / unit_bytes, ub=room_bytes / unit_bytes),
        ],
        options={"node_limit": _MAX_NODES, "mip_rel_gap": 1e-6},
    )
    if result.x is None:
        return None
    chosen = []
    for number in np.flatnonzero(result.x[: len(options)] > 0.5).tolist():
        places = result.x[starts[number] : starts[number + 1]].reshape(-1, ranks)
        replicated = options["route"][number] == w.REPLICATED
        chosen.append(tables[number] if replicated else tables[number].on(places.argmax(axis=1)))
        loads.add(chosen[-1])
    # The solver's tolerances may let a few bytes too many through.
    return Solution(chosen, loads) if loads.free_bytes.min() >= 0 else None


def _row(size: int, plus: Ints | int, minus: Ints | int) -> Floats:
    row = np.zeros(size)
    row[plus], row[minus] = 1, -1
    return row
