"""The cost model's predictions for many GPUs: `python -m benchmarks.projections SHAPES`.

Nothing is timed. It plans the published shapes on 8 to 1,024 A100s with and without replicas, and
sets its steps beside those that NVIDIA has published for distributed-embeddings.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.launch import print_table
from planner import EmbeddingShardingPlanner, Topology, read_tables
from planner.planning import describe_problem
from planner.search.solver import can_fit
from planner.spec.tables import Table

SHAPES = (
    *("criteo-kaggle", "mlperf-dlrm-dcnv2", "nvidia-tiny", "nvidia-small"),
    *("nvidia-medium", "nvidia-large", "nvidia-jumbo", "nvidia-colossal"),
)
RANKS = tuple(2**power for power in range(3, 11))
BATCH_SIZE = 1024
# Milliseconds for a whole training step on DGX A100s, with Adagrad and a global batch of 65,536,
# from examples/benchmarks/synthetic_models/README.md of NVIDIA-Merlin/distributed-embeddings.
PUBLISHED = {
    "nvidia-tiny": {1: 24.433, 8: 5.537, 16: 4.867},
    "nvidia-small": {1: 67.355, 8: 17.203, 16: 12.461, 32: 11.839},
    "nvidia-medium": {8: 63.393, 16: 46.636, 32: 37.732, 128: 27.329},
    "nvidia-large": {32: 67.57, 128: 37.934},
    "nvidia-jumbo": {128: 124.3},
}
# By number of ranks: the step's milliseconds, and the replicas.
Curve = dict[int, tuple[float, int]]


def best_step(
    tables: Sequence[Table], ranks: int, counts: Sequence[int], **options: Any
) -> tuple[float, int] | None:
    """Return the milliseconds and replicas of the fastest of some arrangements, if any fits."""
    topology = Topology(ranks, "cuda", 80 * 2**30, local_world_size=min(ranks, 8))
    planners = [EmbeddingShardingPlanner(topology, replicas=n, **options) for n in counts]
    problems = [(describe_problem(each, tables), each) for each in planners]
    fitting = [
        (problem.bound_s, problem.replicas, each)
        for problem, each in problems
        if problem.room_bytes.min() >= 0 and can_fit(problem.model, problem.room_bytes)
    ]
    best = None
    for bound_s, replicas, planner in sorted(fitting):
        if best is None or 1e3 * bound_s < best[0]:
            estimate: Any = planner.plan(tables).estimate
            best = min(filter(None, [best, (1e3 * estimate.step_seconds, replicas)]))
    return best


def curves(tables: Sequence[Table]) -> tuple[Curve, Curve]:
    """Return the steps without replicas, and with the best number of them above one."""
    flat, grouped = Curve(), Curve()
    for ranks in RANKS:
        several = [2**power for power in range(1, ranks.bit_length())]
        for curve, counts in ((flat, [1]), (grouped, several)):
            if found := best_step(tables, ranks, counts, batch_size=BATCH_SIZE):
                curve[ranks] = found
    return flat, grouped


def draw(results: dict[str, tuple[Curve, Curve]], path: Path) -> None:
    """Draw a panel for each shape."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 6), layout="constrained")
    panels = figure.subplots(2, 4, sharex=True).ravel()
    for panel, (name, (flat, grouped)) in zip(panels, results.items(), strict=True):
        for curve, label, style in ((flat, "no replicas", "o-"), (grouped, "replicas", "s--")):
            panel.plot(list(curve), [ms for ms, _ in curve.values()], style, label=label)
        for ranks, (ms, replicas) in grouped.items():
            above = {"xytext": (0, 6), "textcoords": "offset points", "ha": "center"}
            panel.annotate(f"{replicas}", (ranks, ms), fontsize="x-small", color="C1", **above)
        panel.set_xscale("log", base=2)
        panel.set_xticks(RANKS, map(str, RANKS), fontsize="x-small")
        panel.set_ylim(0, 1.15 * panel.get_ylim()[1])
        panel.set_title(name, fontsize="medium")
    panels[0].legend(loc="lower right")
    figure.supxlabel("A100 GPUs, 8 a host. Each square is labelled with its number of replicas")
    figure.supylabel("predicted ms a step, in the tables")
    figure.suptitle(
        f"Predictions of the cost model, not measurements; {BATCH_SIZE:,} samples a GPU"
    )
    figure.savefig(path, dpi=100)


def main() -> None:
    """Print the predictions, and the comparison with the published figures."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", type=Path, help=f"a folder with a .json for each of {SHAPES}")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="also draw the predictions")
    options = parser.parse_args()
    tables = {name: read_tables(options.shapes / f"{name}.json") for name in SHAPES}
    rows = []
    for name, steps in PUBLISHED.items():
        for ranks, theirs in steps.items():
            given = {"batch_size": 65_536 // ranks, "optimizer": "Adagrad", "reserve": 0.05}
            ours = best_step(tables[name], ranks, [1], **given)
            cells = [f"{ours[0]:.1f}", f"{ours[0] / theirs:.2f}"] if ours else ["does not fit"]
            rows.append([name, str(ranks), f"{theirs:.1f}", *cells])
    print_table(["shapes", "GPUs", "published ms", "predicted ms", "ratio"], rows)

    results, rows = {name: curves(own) for name, own in tables.items()}, []
    for name, (flat, grouped) in results.items():
        rows.append([name, *(f"{flat[n][0]:.1f}" if n in flat else "" for n in RANKS)])
        rows.append(
            ["", *("{:.1f} ({})".format(*grouped[n]) if n in grouped else "" for n in RANKS)]
        )
    print_table(["ms without replicas, and with (how many)", *map(str, RANKS)], rows)
    if options.plot:
        draw(results, options.plot)


if __name__ == "__main__":
    main()
