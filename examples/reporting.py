"""What the examples show: progress, tables of metrics, a JSON file and a plot."""

import argparse
import importlib.util
import json
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from job import gather, place_in_job
from ratings import local_path
from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn
from rich.table import Table
from torch import nn

from sharding import dynamic_statistics

T = TypeVar("T")
Metrics = Mapping[str, Mapping[str, float | None]]
# A log file gets a line this often, where a terminal has a bar.
LINE_EVERY_S = 15
MAX_PLOTTED_POINTS = 100


class Report:
    """Prints and writes on rank 0, and does nothing on the others."""

    def __init__(self, options: argparse.Namespace, source: str) -> None:
        quiet = place_in_job()[0] > 0
        self._console = Console(quiet=quiet, markup=False, highlight=False, emoji=False)
        self._options, self._source, self._status = options, source, ""
        self._curves: dict[str, list[tuple[int, float]]] = defaultdict(list)
        self.print(f"Data: {source}")

    def print(self, text: str) -> None:
        """Print text, without any character that a terminal would act on."""
        shown = (each if each.isprintable() or each == "\n" else "?" for each in text)
        self._console.print("".join(shown), soft_wrap=True)

    def progress(self, steps: Iterable[T], what: str, total: int | None = None) -> Iterator[T]:
        """Yield the steps, showing how far they are and the loss that was last recorded."""
        columns, said = (*Progress.get_default_columns(), TimeElapsedColumn()), time.monotonic()
        is_live, self._status = self._console.is_terminal, ""
        with Progress(*columns, console=self._console, transient=True, disable=not is_live) as bar:
            task = bar.add_task(what, total=total)
            for done, step in enumerate(steps, 1):
                yield step
                text = f"{what}: {done:,}" + f" of {total or 0:,}" * bool(total) + self._status
                bar.update(task, advance=1, description=text)
                if not is_live and time.monotonic() > said + LINE_EVERY_S:
                    said = time.monotonic()
                    self.print(text)

    def record_loss(self, curve: str, step: int, loss: float) -> None:
        """Add a point to a curve of the plot."""
        self._status = f", loss {loss:.4f}"
        if vars(self._options).get("plot"):
            self._curves[curve].append((step, loss))

    def print_metrics(self, heading: str, metrics: Metrics, **columns: Mapping[str, str]) -> None:
        """Print a row of metrics for each model, and any further columns of text."""
        names = list(next(iter(metrics.values())))
        table = Table(heading, *(name.replace("_", " ") for name in [*names, *columns]))
        for model, own in metrics.items():
            cells = ("undefined" if own[name] is None else f"{own[name]:.4f}" for name in names)
            table.add_row(model, *cells, *(column.get(model, "") for column in columns.values()))
        self._console.print(table)

    def dynamic_tables(self, model: nn.Module) -> dict[str, Any]:
        """Print the load and the counts of any dynamic tables, and return them. Collective."""
        counts, found = ("size", "capacity", "admitted", "evicted", "refused"), {}
        table = Table("dynamic table", "load", *counts)
        for path, each in dynamic_statistics(model).items():
            own = found[name := path.rpartition(".")[2]] = asdict(each) | {"load": each.load}
            table.add_row(name, f"{each.load:.1%}", *(f"{own[count]:,}" for count in counts))
        if found:
            self._console.print(table)
        return {"dynamic": found} if found else {}

    def write(self, document: Mapping[str, Any], metrics: Metrics) -> None:
        """Write the files that the options ask for."""
        if self._console.quiet:
            return
        if self._options.json:
            self._options.json.write_text(json.dumps(document, indent=2) + "\n")
        if path := vars(self._options).get("plot"):
            self._draw(path, metrics)

    def _draw(self, path: Path, metrics: Metrics) -> None:
        from matplotlib.figure import Figure

        names = list(next(iter(metrics.values())))
        figure = Figure(figsize=(6 + 3 * len(names), 4), layout="constrained")
        losses, *panels = figure.subplots(1, 1 + len(names), width_ratios=[2] + [1] * len(names))
        for curve, points in self._curves.items():
            parts = np.array_split(np.array(points), min(len(points), MAX_PLOTTED_POINTS))
            style = "o--" if len(parts) < 20 else "-"
            losses.plot(*np.transpose([part.mean(0) for part in parts]), style, label=curve)
        losses.set(xlabel="step", ylabel="loss")
        if self._curves:
            losses.legend()
        for panel, name in zip(panels, names, strict=True):
            known = {model: own[name] for model, own in metrics.items() if own[name] is not None}
            labels = [model.replace(" ", "\n") for model in known]
            panel.bar_label(panel.bar(labels, list(known.values())), fmt="%.4f")
            panel.margins(y=0.1)
            panel.set_title(f"held-out {name.replace('_', ' ')}")
        figure.suptitle(self._source, parse_math=False)
        figure.savefig(path)


def table_bytes(collection: nn.Module) -> str:
    """Return the bytes of table that each rank holds, as text. Collective."""
    held = sum(weight.nbytes for weight in collection.parameters())
    return " / ".join(f"{size:,}" for size in gather(held))


def add_output_options(parser: argparse.ArgumentParser, *, plot: bool = True) -> None:
    """Add `--json`, and `--plot`. A file that could not be written is refused before training."""
    parser.add_argument("--json", type=_output_file, metavar="FILE", help="write the metrics here")
    if plot:
        text = "draw the loss and the metrics; needs matplotlib"
        parser.add_argument("--plot", type=_plot_file, metavar="FILE", help=text)


def _output_file(text: str) -> Path:
    if (path := local_path(text)).is_dir():
        raise argparse.ArgumentTypeError(f"it needs a file, but {text!r} is a folder")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot make the folder of {text!r}: {error}") from None
    return path


def _plot_file(text: str) -> Path:
    if local_path(text).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise argparse.ArgumentTypeError(f"{text!r} must end in .png, .svg or .pdf")
    if importlib.util.find_spec("matplotlib") is None:
        raise argparse.ArgumentTypeError("plots need matplotlib; run `pip install matplotlib`")
    return _output_file(text)
