"""Explanations for users: why each table has its layout, or why no plan fits."""

from dataclasses import replace

import numpy as np

from planner.cost import work as w
from planner.cost.loads import Solution, join_pieces
from planner.search.enumerator import all_options, allowed_ranks
from planner.search.partitioner import NoRoom
from planner.search.problem import Problem
from planner.search.proposals import Proposer
from planner.search.solver import can_fit
from planner.spec.constraints import ParameterConstraints
from planner.spec.errors import PlannerError, format_bytes
from planner.spec.topology import max_ranks


def explain_plan(problem: Problem, solution: Solution) -> dict[str, dict[str, str]]:
    """Return a few words on each table's layout and route, by collection path and table name."""
    model, tables = problem.model, solution.tables
    pieces = join_pieces(tables)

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
            parts = ["each group is one rank" if model.arrays.replicas > 1 else "there is one rank"]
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


def no_room_error(problem: Problem, no_room: NoRoom, ranks: int | None) -> PlannerError:
    """Return the error for a table that found no room, in a job that would fit on `ranks`."""
    workload = problem.workloads[no_room.table]
    table, state = workload.table, f", with {workload.optimizer} state" * workload.table.trained
    need = Proposer(problem.model, problem.room_bytes).min_bytes
    blocking = _blocking_constraint(problem, no_room.table)
    room, topology = format_bytes(problem.room_bytes.sum()), problem.topology
    offer = (
        f", or offer {topology.slow_tier_name} for tables behind caches (when wrapping on CPU, "
        f"cache_dir=)"
    )
    sentences = [
        f"table {table.label} ({table.rows:,} x {table.dim} {table.data_type.name}{state}) "
        f"{_shortage(problem, no_room)}",
        f"All tables and their exchanges need at least {format_bytes(need)}, and the ranks have "
        f"{room} after the reserve of {problem.reserve:.0%}, dense parameters and outputs",
        f"The constraint in the way is {blocking}" if blocking else "No constraint is in the way",
        describe_ranks(problem, ranks),
        f"You can {'relax the constraint, ' * bool(blocking)}add memory, or use smaller batches, a "
        f"narrower data type or an optimizer with less state"
        f"{offer * (topology.slow_tier_bytes is None)}",
    ]
    return PlannerError(". ".join(sentences))


def describe_ranks(problem: Problem, ranks: int | None) -> str:
    """Return the sentence that gives the result of `ranks_that_fit`."""
    if ranks is None:
        most = max_ranks(len(problem.model.arrays.paths))
        return f"No number of ranks up to {most:,} was found to fit"
    topology = problem.topology
    sizes = format_bytes(max(topology.memory_bytes))
    if slow := topology.slow_tier_bytes:
        sizes += f" and a {topology.slow_tier_name} of {format_bytes(max(slow))}"
    return f"It would fit on {ranks:,} ranks, each new one with {sizes}"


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
