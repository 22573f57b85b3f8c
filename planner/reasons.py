"""Why a plan is as it is."""

import numpy as np

from planner.cost import work as w
from planner.errors import format_bytes
from planner.job import Job
from planner.search.packing import Packing


def explain_plan(job: Job, packing: Packing) -> dict[str, dict[str, str]]:
    """Return a few words on each table's layout and route, by collection path and table name."""
    model, tables = job.model, packing.tables
    pieces = np.concatenate([placed.pieces for placed in tables])

    def by_table(values: np.ndarray) -> list[float]:
        return np.bincount(pieces["table"], values).tolist()

    sent = []
    for route in (w.ROWS, w.BAGS):
        rerouted = pieces.copy()
        rerouted["route"] = route
        sent.append(
            by_table(model.work_of(rerouted)[w.ID_BYTES : w.GRADIENT_BYTES + 1].sum(axis=0))
        )
    sizes = by_table(model.size @ model.work_of(pieces) * (pieces["route"] != w.COPY))
    mean_s, reasons = sum(sizes) / model.ranks + 1e-30, dict[str, dict[str, str]]()
    for number, (demand, placed) in enumerate(zip(job.demands, tables, strict=True)):
        table, load = demand.table, f"{sizes[number] / mean_s:.0%} of a rank's work"
        held = table.rows * float(model.demands.held_row_bytes(number, table.dim))
        if model.ranks == 1:
            parts = ["there is one rank"]
        elif placed.is_copied:
            parts = [f"a copy takes {format_bytes(held)}, and no results travel"]
        elif len(placed.pieces) == 1:
            parts = [f"fits one rank, with {load}"]
        elif held > job.room_bytes.max():
            parts = [f"{format_bytes(held)} fits no rank"]
        elif sizes[number] > mean_s:
            parts = [f"too busy for one rank, with {load}"]
        elif held > packing.loads.free_bytes.max() + placed.extra[:, -1].max():
            parts = [f"no rank has {format_bytes(held)} left"]
        else:
            parts = [f"evens out the ranks, with {load}"]
        if demand.cache_ratio and not demand.constraints.cache_ratio:
            parts.insert(0, "the tables do not all fit uncached")
        if limits := demand.constraints.describe():
            parts = [limits] if demand.constraints.sharding_types else [limits, *parts]
        if table.pooled and model.ranks > 1 and not placed.is_copied:
            as_rows, as_bags = (format_bytes(route[number]) for route in sent)
            parts.append(f"a rank exchanges {as_rows} as rows, {as_bags} as bags")
        reasons.setdefault(table.path, {})[table.name] = "; ".join(parts)
    return reasons
