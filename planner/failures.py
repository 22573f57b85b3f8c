"""Why there is no plan, and what would make one possible."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from planner.constraints import ParameterConstraints
from planner.cost import work as w
from planner.errors import PlannerError, format_bytes
from planner.job import Job
from planner.limits import most_ranks
from planner.search.cuts import all_cuts
from planner.search.packing import Packer, Stuck
from planner.search.placing import allowed_ranks
from planner.search.run import can_fit
from planner.search.uneven import splits_rows_freely
from planner.topology import Topology

# Each try at another world size packs every table, so large jobs get a rougher answer.
_MOST_TRIED_TABLES = 4000


def no_room_error(job: Job, stuck: Stuck) -> PlannerError:
    """Return the error for a table that found no room."""
    demand = job.demands[stuck.table]
    table, state = demand.table, f", with {demand.optimizer} state" * demand.table.trained
    need = Packer(job.model, job.room_bytes).least_bytes
    obstacle, ranks = _obstacle(job, stuck.table), _ranks_that_fit(job)
    largest = format_bytes(max(job.topology.memory_bytes))
    most = most_ranks(len(job.model.demands.paths))
    sentences = [
        f"table {table.label} ({table.rows:,} x {table.dim} {table.data_type.name}{state}) "
        f"{_shortage(job, stuck)}",
        f"All tables and their exchanges need at least {format_bytes(need)}, and the ranks have "
        f"{format_bytes(job.room_bytes.sum())} after the reserve of {job.reserve:.0%}, dense "
        f"parameters and outputs",
        f"The constraint in the way is {obstacle}" if obstacle else "No constraint is in the way",
        f"It would fit on {ranks:,} ranks, each new one with {largest}"
        if ranks
        else f"No number of ranks up to {most:,} was found to fit",
        f"You can {'relax the constraint, ' * bool(obstacle)}add memory, or use smaller batches, a "
        f"narrower data type or an optimizer with less state, or offer "
        f"{job.topology.slow_tier_name} for tables behind caches (when wrapping on CPU, "
        f"cache_dir=)",
    ]
    return PlannerError(". ".join(sentences))


def no_base_error(job: Job) -> PlannerError:
    """Return the error for ranks that are full before any table is placed."""
    rank = int(job.room_bytes.argmin())
    return PlannerError(
        f"dense parameters ({format_bytes(job.dense_bytes)}) and buffers for batches of "
        f"{job.batch_size:,} ({format_bytes(job.common_buffer_bytes)}) are needed on every rank "
        f"before any table is placed, but rank {rank} has {format_bytes(job.capacity_bytes[rank])} "
        f"after the reserve of {job.reserve:.0%}. No number of ranks would fit; lower batch_size "
        f"or reserve, or add memory"
    )


def _shortage(job: Job, stuck: Stuck) -> str:
    """Return the bytes that the table needs at the least, and those that are free."""
    model, table = job.model, job.demands[stuck.table].table
    free = np.sort(stuck.loads.free_bytes[allowed_ranks(model, stuck.table)].clip(min=0))[::-1]
    cuts = all_cuts(model, stuck.table)
    finest = cuts[cuts["piece_bytes"].argmin()]
    count = model.ranks if finest["route"] == w.COPY else finest["bands"] * finest["strips"]
    if splits_rows_freely(model, stuck.table) and len(free) > 1:
        need = cuts["total_bytes"].min()
        have = f", but its {len(free):,} ranks have {format_bytes(free.sum())} free between them"
        if need <= free.sum():
            have += (
                f": too little on each for a piece and its buffers, {format_bytes(free[0])} at most"
            )
    elif count == 1:
        need, have = (
            finest["piece_bytes"],
            f" on one rank, but the emptiest has {format_bytes(free[0])} free",
        )
    else:
        return (
            f"needs {format_bytes(finest['piece_bytes'])} on each of {count} ranks, but one has "
            f"only {format_bytes(free[count - 1])} free"
        )
    buffers = need - table.rows * float(model.demands.held_row_bytes(stuck.table, table.dim))
    note = f" ({format_bytes(buffers)} of it buffers)" if buffers > 0.01 * need else ""
    return f"needs {format_bytes(need)}{note}{have}"


def _obstacle(job: Job, table: int) -> str:
    """Return the table's own constraint, or another's if the job would fit without any."""
    if own := job.demands[table].constraints.describe():
        return own
    limited = [demand for demand in job.demands if demand.constraints.describe()]
    freed = replace(
        job, demands=[replace(d, constraints=ParameterConstraints()) for d in job.demands]
    )
    if not limited or not can_fit(freed.model, freed.room_bytes):
        return ""
    largest = max(limited, key=lambda demand: demand.table.rows * demand.table.dim)
    others = f", or one of those on {len(limited) - 1} smaller tables" * (len(limited) > 1)
    return f"{largest.constraints.describe()} on table {largest.table.label}{others}"


def _ranks_that_fit(job: Job) -> int | None:
    """Return the fewest ranks found to have a plan, where new ones are like the largest."""
    topology, memory = job.topology, job.topology.memory_bytes
    unit = 1 if topology.host_size == topology.world_size else topology.host_size
    most = most_ranks(len(job.model.demands.paths)) // unit

    def grown(units: int) -> Job:
        sizes = memory + (max(memory),) * (units * unit - len(memory))
        host_size = None if unit == 1 else unit
        larger = Topology(
            len(sizes), topology.compute_device, sizes, sizes, local_world_size=host_size
        )
        return replace(job, topology=larger)

    def has_the_bytes(units: int) -> bool:
        trial = grown(units)
        return Packer(trial.model, trial.room_bytes).has_the_bytes

    def fits(units: int) -> bool:
        trial = grown(units)
        return can_fit(trial.model, trial.room_bytes)

    tries = _MOST_TRIED_TABLES // len(job.demands)
    enough = _first(has_the_bytes, topology.world_size // unit, most, growth=1, halvings=4 + tries)
    found = enough and _first(fits, enough - 1, most, growth=1 / 16, halvings=tries)
    return found and found * unit


def _first(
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
