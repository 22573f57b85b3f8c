"""A plan as a picture. It needs matplotlib, which is imported only to draw."""

import importlib.util
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from planner.report import named_tables
from planner.spec.errors import PlannerError
from planner.spec.estimate import Estimate
from planner.spec.placement import ModulePlan, TablePlan

_SUFFIXES = (".png", ".svg", ".pdf")
_LAYOUTS = ("table_wise", "row_wise", "column_wise", "grid_shard", "data_parallel")
_MAX_LABELS = 64
_MAX_PIXEL_ROWS = 2048


def check_plot_path(path: Path) -> None:
    """Raise if a plot could not be drawn into this file."""
    if path.suffix.lower() not in _SUFFIXES:
        raise PlannerError(f"cannot tell what to draw into {path}; end it in one of {_SUFFIXES}")
    if importlib.util.find_spec("matplotlib") is None:
        raise PlannerError("plots need matplotlib; run `pip install matplotlib`")


def draw_plan(
    plan: Mapping[str, ModulePlan], estimate: Estimate | None, summary: str, path: Path
) -> None:
    """Draw where the tables are and, if the plan has an estimate, each rank's memory and time."""
    check_plot_path(path)
    if not plan:
        raise PlannerError("the plan has no tables to draw")
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    tables, ranks = named_tables(plan, estimate), next(iter(plan.values())).world_size
    heights = [0.8 + 0.15 * min(len(tables), _MAX_LABELS), *[2.2, 2.2] * bool(estimate)]
    figure = Figure(figsize=(13, sum(heights) + 1), layout="constrained")
    panels = figure.subplots(len(heights), sharex=True, height_ratios=heights, squeeze=False)[:, 0]
    _draw_tables(figure, panels[0], tables, ranks)
    if estimate:
        unit, size = ("GiB", 2**30) if max(estimate.memory_bytes) >= 2**30 else ("MiB", 2**20)
        memory = {
            "weights": estimate.weight_bytes,
            "optimizer state": estimate.state_bytes,
            "buffers": estimate.buffer_bytes,
            "dense": [estimate.dense_bytes] * len(estimate.weight_bytes),
        }
        # A capacity far above the bars would flatten them.
        if min(estimate.capacity_bytes) < 4 * max(estimate.memory_bytes):
            capacity = np.array(estimate.capacity_bytes) / size
            edges = np.arange(len(capacity) + 1) - 0.5
            panels[1].stairs(capacity, edges, baseline=None, color="black", label="capacity")
        _draw_stack(panels[1], memory, 1 / size, f"memory, {unit}")
        _draw_stack(panels[2], estimate.stage_seconds, 1e3, "work a step, ms")
        figure.suptitle(summary, fontsize="medium", parse_math=False)
    panels[-1].set_xlabel("rank")
    panels[-1].xaxis.set_major_locator(MaxNLocator(16, integer=True, min_n_ticks=1))
    figure.savefig(path, dpi=120)


def _draw_tables(
    figure: Any, panel: Any, tables: Sequence[tuple[str, TablePlan, str]], ranks: int
) -> None:
    from matplotlib import colormaps
    from matplotlib.patches import Patch

    colours = colormaps["Dark2"](range(len(_LAYOUTS)))[:, :3]
    rows = min(len(tables), _MAX_PIXEL_ROWS)
    pixels = np.ones((rows, ranks, 3), dtype=np.float32)
    for index, (_, table, _) in enumerate(tables):
        holders = [shard.rank for shard in table.shards]
        pixels[index * rows // len(tables), holders] = colours[_LAYOUTS.index(table.sharding_type)]
    extent = (-0.5, ranks - 0.5, len(tables) - 0.5, -0.5)
    panel.imshow(pixels, aspect="auto", interpolation="nearest", extent=extent)
    if len(tables) <= _MAX_LABELS:
        style = {"fontsize": "x-small", "parse_math": False}
        panel.set_yticks(range(len(tables)), [name[-40:] for name, _, _ in tables], **style)
        reasons = [f"{table.route}: {why.split(';')[0]}"[:64] for _, table, why in tables]
        panel.secondary_yaxis("right").set_yticks(range(len(tables)), reasons, **style)
    else:
        panel.set_ylabel("table")
    used = {table.sharding_type for _, table, _ in tables}
    keys = [Patch(color=c, label=n) for n, c in zip(_LAYOUTS, colours, strict=True) if n in used]
    panel.legend(handles=keys, loc="lower left", bbox_to_anchor=(0, 1), ncols=5, frameon=False)


def _draw_stack(panel: Any, parts: Mapping[str, Sequence[float]], scale: float, label: str) -> None:
    top = np.zeros(len(next(iter(parts.values()))))
    for name, values in parts.items():
        if any(values):
            bottom, top = top, top + scale * np.array(values, dtype=np.float64)
            panel.stairs(top, np.arange(len(top) + 1) - 0.5, baseline=bottom, fill=True, label=name)
    panel.set_ylabel(label)
    panel.set_ylim(bottom=0)
    panel.legend(loc="center left", bbox_to_anchor=(1, 0.5), fontsize="small", reverse=True)
