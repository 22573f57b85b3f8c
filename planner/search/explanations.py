"""Explanations for users: why each table has its layout, or why no plan fits."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from planner.cost import work as w
from planner.cost.loads import Solution
from planner.search.enumerator import all_options, allowed_ranks
from planner.search.partitioner import GreedyPartitioner, NoRoom
from planner.search.problem import Problem
from planner.search.solver import can_fit
from planner.spec.constraints import ParameterConstraints
from planner.spec.errors import PlannerError, format_bytes
from planner.spec.topology import Topology, max_ranks

# Each try at another world size places every table, so large jobs get a rougher answer.
_MAX_TRIED_TABLES = 4000


def explain_plan(problem: Problem, solution: Solution) -> dict[str, dict[str, str]]:
    """Return a few words on each table's layout and route, by collection path and table name."""
    model, tables = problem.model, solution.tables
    pieces = np.concatenate([placed.pieces for placed in tables])

    def by_table(values: np.ndarray) -> list[float]:
        return np.bincount(pieces["table"], values).tolist()

    sent = []
    for route in (w.ROWS, w.BAGS):
        rerouted = pieces.copy()
        rerouted["route"] = route
        exchanged = model.work_of(rerouted)[w.ID_BYTES : w.GRADIENT_BYTES + 1]
        sent.append(by_table(exchanged.sum(axis=0)))
    sizes = by_table(model.size @ model.work_of(pieces) * (pieces["route"] != w.REPLICATED))
    mean_s, reasons = sum(sizes) / model.ranks + 1e-30, dict[str, dict[str, str]]()
    for number, (workload, placed) in enumerate(zip(problem.workloads, tables, strict=True)):
        table, load = workload.table, f"{sizes[number] / mean_s:.0%} of a rank's work"
        held = model.arrays.table_bytes[number]
        if model.ranks == 1:
            parts = ["there is one rank"]
        elif placed.is_replicated:
            parts = [f"a copy takes {format_bytes(held)}, and no results travel"]
        elif len(placed.pieces) == 1:
            parts = [f"fits one rank, with {load}"]
        elif held > problem.room_bytes.max():
            parts = [f"{format_bytes(held)} fits no rank"]
        elif sizes[number] > mean_s:
            parts = [f"too busy for one rank, with {load}"]
        elif held > solution.loads.free_bytes.max() + placed.extra[:, -1].max():
            parts = [f"no rank has {format_bytes(held)} left"]
        else:
            parts = [f"evens out the ranks, with {load}"]
        if workload.cache_ratio and not workload.constraints.cache_ratio:
            parts.insert(0, "the tables do not all fit uncached")
        if limits := workload.constraints.describe():
            parts = [limits] if workload.constraints.sharding_types else [limits, *parts]
        if table.pooled and model.ranks > 1 and not placed.is_replicated:
            as_rows, as_bags = (format_bytes(route[number]) for route in sent)
            parts.append(f"a rank exchanges {as_rows} as rows, {as_bags} as bags")
        reasons.setdefault(table.path, {})[table.name] = "; ".join(parts)
    return reasons


def no_room_error(problem: Problem, no_room: NoRoom) -> PlannerError:
    """Return the error for a table that found no room."""
    workload = problem.workloads[no_room.table]
    table, state = workload.table, f", with {workload.optimizer} state" * workload.table.trained
    need = GreedyPartitioner(problem.model, problem.room_bytes).min_bytes
    blocking, ranks = _blocking_constraint(problem, no_room.table), _ranks_that_fit(problem)
    largest = format_bytes(max(problem.topology.memory_bytes))
    most = max_ranks(len(problem.model.arrays.paths))
    room, slow_tier = format_bytes(problem.room_bytes.sum()), problem.topology.slow_tier_name
    sentences = [
        f"table {table.label} ({table.rows:,} x {table.dim} {table.data_type.name}{state}) "
        f"{_shortage(problem, no_room)}",
        f"All tables and their exchanges need at least {format_bytes(need)}, and the ranks have "
        f"{room} after the reserve of {problem.reserve:.0%}, dense parameters and outputs",
        f"The constraint in the way is {blocking}" if blocking else "No constraint is in the way",
        f"It would fit on {ranks:,} ranks, each new one with {largest}"
        if ranks
        else f"No number of ranks up to {most:,} was found to fit",
        f"You can {'relax the constraint, ' * bool(blocking)}add memory, or use smaller batches, a "
        f"narrower data type or an optimizer with less state, or offer {slow_tier} for tables "
        f"behind caches (when wrapping on CPU, cache_dir=)",
    ]
    return PlannerError(". ".join(sentences))


def fixed_memory_error(problem: Problem) -> PlannerError:
    """Return the error for ranks that are full before any table is placed."""
    rank = int(problem.room_bytes.argmin())
    return PlannerError(
        f"dense parameters ({format_bytes(problem.dense_bytes)}) and buffers for batches of "
        f"{problem.batch_size:,} ({format_bytes(problem.common_buffer_bytes)}) are needed on every "
        f"rank before any table is placed, but rank {rank} has "
        f"{format_bytes(problem.capacity_bytes[rank])} after the reserve of {problem.reserve:.0%}. "
        f"No number of ranks would fit; lower batch_size or reserve, or add memory"
    )


def _shortage(problem: Problem, no_room: NoRoom) -> str:
    """Return the bytes that the table needs at the least, and those that are free."""
    model, workload = problem.model, problem.workloads[no_room.table]
    free = np.sort(no_room.loads.free_bytes[allowed_ranks(model, no_room.table)].clip(min=0))[::-1]
    options = all_options(model, no_room.table)
    finest = options[options["piece_bytes"].argmin()]
    count = model.ranks if finest["route"] == w.REPLICATED else finest["pieces"]
    if workload.allows("row_wise") and len(free) > 1:
        need = options["total_bytes"].min()
        have = f", but its {len(free):,} ranks have {format_bytes(free.sum())} free between them"
        if need <= free.sum():
            have += (
                f": too little on each for a piece and its buffers, {format_bytes(free[0])} at most"
            )
    elif count == 1:
        need = finest["piece_bytes"]
        have = f" on one rank, but the emptiest has {format_bytes(free[0])} free"
    else:
        return (
            f"needs {format_bytes(finest['piece_bytes'])} on each of {count} ranks, but one has "
            f"only {format_bytes(free[count - 1])} free"
        )
    buffers = need - model.arrays.table_bytes[no_room.table]
    note = f" ({format_bytes(buffers)} of it buffers)" if buffers > 0.01 * need else ""
    return f"needs {format_bytes(need)}{note}{have}"


def _blocking_constraint(problem: Problem, table: int) -> str:
    """Return the table's own constraint, or another's if the job would fit without any."""
    if own := problem.workloads[table].constraints.describe():
        return own
    limited = [workload for workload in problem.workloads if workload.constraints.describe()]
    unlimited = [replace(each, constraints=ParameterConstraints()) for each in problem.workloads]
    freed = replace(problem, workloads=unlimited)
    if not limited or not can_fit(freed.model, freed.room_bytes):
        return ""
    largest = max(limited, key=lambda workload: workload.table.rows * workload.table.dim)
    others = f", or one of those on {len(limited) - 1} smaller tables" * (len(limited) > 1)
    return f"{largest.constraints.describe()} on table {largest.table.label}{others}"


def _ranks_that_fit(problem: Problem) -> int | None:
    """Return the fewest ranks found to have a plan, where new ones are like the largest."""
    topology, memory = problem.topology, problem.topology.memory_bytes
    unit = 1 if topology.host_size == topology.world_size else topology.host_size
    most = max_ranks(len(problem.model.arrays.paths)) // unit

    def grown(units: int) -> Problem:
        sizes = memory + (max(memory),) * (units * unit - len(memory))
        host_size = None if unit == 1 else unit
        larger = Topology(len(sizes), topology.compute_device, local_world_size=host_size)
        return replace(problem, topology=larger.with_memory(sizes))

    def has_enough_memory(units: int) -> bool:
        trial = grown(units)
        return GreedyPartitioner(trial.model, trial.room_bytes).has_enough_memory

    def fits(units: int) -> bool:
        trial = grown(units)
        return can_fit(trial.model, trial.room_bytes)

    tries = _MAX_TRIED_TABLES // len(problem.workloads)
    enough = _smallest_passing(
        has_enough_memory, topology.world_size // unit, most, growth=1, halvings=4 + tries
    )
    found = enough and _smallest_passing(fits, enough - 1, most, growth=1 / 16, halvings=tries)
    return found and found * unit


def _smallest_passing(
    holds: Callable[[int], bool], low: int, most: int, *, growth: float, halvings: int
) -> int | None:
    """Return a small number above `low` that `holds`: by ever longer steps, then by halving."""
    step = 1 + int(low * growth)
    while low < most and not holds(min(low + step, most)):
        low, step = low + step, 4 * step
    if low >= most:
        return None
    high = min(low + step, most)
    for _ in range(halvings):
        if high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if holds(middle) else (middle, high)
    return high
