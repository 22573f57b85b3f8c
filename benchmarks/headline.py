"""The tables' steps and whole models' beside TorchRec's: `python -m benchmarks.headline`."""

import argparse
from importlib.metadata import version
from pathlib import Path
from statistics import median

import numpy as np
from matplotlib.figure import Figure

from benchmarks import dlrm, training
from benchmarks.sides import ratios
from benchmarks.workloads import WORKLOADS


def draw(series: dict[str, list[list[float]]], path: Path) -> None:
    """Draw, for each series, every workload's median ratio and its range over the launches."""
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    axes, places = figure.subplots(), np.arange(len(WORKLOADS))
    for number, (label, found) in enumerate(series.items()):
        middle, low, high = (np.array(list(map(each, found))) for each in (median, min, max))
        own = places + 0.4 * number - 0.2
        axes.barh(own, middle, 0.38, xerr=[middle - low, high - middle], label=label)
        for place, value, end in zip(own, middle, high, strict=True):
            axes.annotate(f" {value:.{1 + (value < 2)}f}", (end, place), va="center")
    axes.axvline(1, color="black", linewidth=0.8, linestyle=":")
    axes.set_yticks(places, list(WORKLOADS))
    axes.invert_yaxis()
    axes.margins(x=0.08)
    axes.set_xlabel(f"TorchRec {version('torchrec')}'s training step over ours, on 2 CPU ranks")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="center right")
    figure.savefig(path, dpi=110)


def main() -> None:
    """Run both benchmarks, print their tables, and draw the ratios for power-law ids."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=5, help="timed blocks a side (default 5)")
    parser.add_argument("--launches", type=int, default=3, help="default 3")
    parser.add_argument("--plot", type=Path, help="a .png or .svg file")
    options = parser.parse_args()
    training.print_steps(tables := training.measure(WORKLOADS, options.blocks, options.launches))
    dlrm.print_models(models := dlrm.measure(WORKLOADS, 2 * options.blocks, options.launches))
    if options.plot:
        alone = [ratios(tables[name, "power-law"], *training.SIDES) for name in WORKLOADS]
        whole = [ratios(models[name], "TorchRec", "shardwise") for name in WORKLOADS]
        draw({"The tables alone": alone, "A whole model": whole}, options.plot)


if __name__ == "__main__":
    main()
