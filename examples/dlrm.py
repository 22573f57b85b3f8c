"""Train a DLRM on Criteo's click logs, or on generated clicks, beside a logistic regression.

    torchrun --standalone --nproc-per-node 2 examples/dlrm.py [--data train.txt ...]

Files are streamed, so any size will do. Of every ten records, one validates and one is held out.
"""

import argparse
import copy
import math
import time
from itertools import count
from typing import Any

import torch
import torch.nn.functional as F
from click_splits import FEATURES, RECORDS, ClickSplits
from clicks import CATEGORIES, COUNTS
from job import place_in_job, run_in_job, total
from ratings import at_least, local_path
from reporting import Report, add_output_options
from torch import Tensor, nn

from sharding import (
    DistributedModelParallel,
    DynamicIds,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    KeyedJaggedTensor,
)
from sharding.optim import RowWiseAdagrad, apply_optimizer_in_backward

# Each count comes with a flag that says whether it is missing.
NUMBERS = 2 * COUNTS
# Passes in a row that may fail to lower the validation loss.
PATIENCE = 2
MIN_STEPS = 2_000


def make_tables(
    rows: int, dim: int, bound: float, *, dynamic: bool, lr: float, accumulator: float
) -> EmbeddingBagCollection:
    """Return a table for each feature, with first values within `bound`, trained in backward."""
    # Neither kind needs a vocabulary, and so a pass over the data before training.
    options: dict[str, Any] = {"dynamic": DynamicIds()} if dynamic else {"hash_ids": True}
    options |= {"weight_init_min": -bound, "weight_init_max": bound}
    configs = [EmbeddingBagConfig(rows, dim, name, **options) for name in FEATURES]
    tables = EmbeddingBagCollection(configs, device="meta")
    # From an accumulator of 0, a row seen once would take a full step and learn its one label.
    rates = {"lr": lr, "initial_accumulator_value": accumulator}
    apply_optimizer_in_backward(RowWiseAdagrad, tables.parameters(), rates)
    return tables


class LogisticRegression(nn.Module):
    """A weight for each number and for each category."""

    def __init__(self, rows: int, *, dynamic: bool = False, lr: float = 0.1) -> None:
        super().__init__()
        self.weights = make_tables(rows, 1, 0, dynamic=dynamic, lr=lr, accumulator=100)
        self.linear = nn.Linear(NUMBERS, 1)
        nn.init.zeros_(self.linear.weight)
        nn.init.constant_(self.linear.bias, -1)  # About a quarter of the records are clicks.

    def forward(self, numbers: Tensor, categories: KeyedJaggedTensor) -> Tensor:
        """Return each sample's logit."""
        return self.weights(categories).values().sum(1) + self.linear(numbers)[:, 0]

    def dense_optimizers(self) -> list[torch.optim.Optimizer]:
        """Return what trains all but the tables."""
        return [torch.optim.Adagrad(self.linear.parameters(), 0.05, initial_accumulator_value=10)]


class DLRM(nn.Module):
    """Scores a click from the dot products of each pair of features' vectors, and a linear term."""

    def __init__(self, rows: int, dim: int, *, dynamic: bool = False) -> None:
        super().__init__()
        self.first_order = LogisticRegression(rows, dynamic=dynamic, lr=0.05)
        self.tables = make_tables(rows, dim, 0.01, dynamic=dynamic, lr=0.1, accumulator=10)
        self.bottom = nn.Sequential(nn.Linear(NUMBERS, 64), nn.ReLU(), nn.Linear(64, dim))
        # It drops whole features, so that no click is explained by one rare category.
        self.dropout = nn.Dropout1d(0.4)
        pairs = (CATEGORIES + 1) * CATEGORIES // 2
        self.top = nn.Sequential(nn.Linear(dim + pairs, 128), nn.ReLU(), nn.Linear(128, 1))

    def forward(self, numbers: Tensor, categories: KeyedJaggedTensor) -> Tensor:
        """Return each sample's logit."""
        dense = self.bottom(numbers)
        vectors = torch.cat([dense, self.tables(categories).values()], 1)
        vectors = self.dropout(vectors.unflatten(1, (CATEGORIES + 1, -1)))
        first, second = torch.triu_indices(CATEGORIES + 1, CATEGORIES + 1, 1)
        products = (vectors @ vectors.transpose(1, 2))[:, first, second]
        logits = self.top(torch.cat([dense, products], 1))[:, 0]
        return logits + self.first_order(numbers, categories)

    def dense_optimizers(self) -> list[torch.optim.Optimizer]:
        """Return what trains all but the tables."""
        layers = [*self.bottom.parameters(), *self.top.parameters()]
        return [torch.optim.Adam(layers, 1e-3), *self.first_order.dense_optimizers()]


def train(
    model: Any, name: str, data: ClickSplits, options: argparse.Namespace, report: Report
) -> dict[str, float]:
    """Pass over the data while that lowers the validation loss, and keep the best weights."""
    optimizers, ranks = model.module.dense_optimizers(), place_in_job()[1]
    step, samples, seconds, best_loss, best_epoch, best = 0, 0, 0.0, math.inf, 0, None
    for epoch in count(1):
        start, model = time.perf_counter(), model.train()
        for numbers, categories, labels in report.progress(
            data.batches("training"), f"{name}, pass {epoch}"
        ):
            logits = model(numbers, categories)
            losses = F.binary_cross_entropy_with_logits(logits, labels, reduction="sum")
            # The ranks' losses are averaged. The accumulators' first values are meant for a sum.
            (losses * ranks).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            summed, size = total(
                torch.stack([losses.detach(), losses.new_tensor(len(labels))])
            ).tolist()
            step, samples = step + 1, samples + int(size)
            report.record_loss(f"{name}, training", step, summed / size)
        seconds += time.perf_counter() - start
        if (loss := data.score(model.eval(), "validation")[1]["log_loss"]) is not None:
            report.record_loss(f"{name}, validation", step, loss)
            report.print(f"{name}, pass {epoch}: validation log loss {loss:.4f}")
        if loss is None or loss < best_loss:
            best_loss, best_epoch, best = loss or math.inf, epoch, None
        is_enough = epoch >= options.epochs and (loss is None or step >= options.min_steps)
        if is_enough or epoch - best_epoch == PATIENCE:
            break
        best = best or copy.deepcopy(model.state_dict())
    if best:
        model.load_state_dict(best)
    return {"samples": samples, "samples_per_second": samples / seconds, "best_pass": best_epoch}


def run(options: argparse.Namespace, device: torch.device) -> None:
    """Do the whole job on this rank."""
    data = ClickSplits(options, device)
    report, metrics = Report(options, data.source), {}
    torch.manual_seed(options.seed)
    for name, plain in (
        ("logistic regression", LogisticRegression(options.rows, dynamic=options.dynamic)),
        ("DLRM", DLRM(options.rows, options.dim, dynamic=options.dynamic)),
    ):
        model = DistributedModelParallel(plain, device=device, batch_size=options.batch_size)
        if name == "DLRM":
            report.print(f"\n{model.plan}\n")
        trained = train(model, name, data, options, report)
        held_out, metrics[name] = data.score(model.eval(), "held-out")
    dynamic = report.dynamic_tables(model.get_submodule("tables"))
    samples, rate = trained["samples"], trained["samples_per_second"]
    report.print(f"The DLRM trained on {samples:,} samples, at {rate:,.0f} a second with reading.")
    report.print_metrics(f"on {held_out:,} held-out samples", metrics)
    baseline = {"held_out": held_out, "logistic_regression": metrics["logistic regression"]}
    report.write(trained | metrics["DLRM"] | baseline | dynamic, metrics)


def parse_options(arguments: list[str] | None = None) -> argparse.Namespace:
    """Return the command line's options, or end."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add(
        "--data",
        type=local_path,
        nargs="+",
        metavar="FILE",
        help="Criteo's records, as text or Parquet, or folders of them",
    )
    add("--dynamic", action="store_true", help="give each category its own row, and hash none")
    add_output_options(parser)
    add("--records", type=at_least(1), help=f"to generate (default {RECORDS}, or for --steps)")
    add("--steps", type=at_least(1), help="the most steps of a pass")
    add("--epochs", type=at_least(1), default=1, help="passes, while the validation loss falls")
    text = f"likewise, pass again until this many steps (default {MIN_STEPS}, or 0 with either)"
    add("--min-steps", type=at_least(0), help=text)
    for name, default, least, text in (
        ("batch-size", 256, 1, "samples a rank"),
        ("rows", 100_000, 1, "rows of each table"),
        ("dim", 16, 1, "columns of each table"),
        ("seed", 0, 0, "of the first weights"),
    ):
        add(f"--{name}", type=at_least(least), default=default, help=f"{text} (default {default})")
    # `epochs` stays `None` unless it is given.
    options = parser.parse_args(arguments, argparse.Namespace(epochs=None))
    if absent := [path for path in options.data or () if not path.exists()]:
        raise SystemExit(f"error: cannot read {absent[0]}: there is no such file or folder")
    if options.min_steps is None:
        options.min_steps = 0 if options.steps or options.epochs else MIN_STEPS
    options.epochs = options.epochs or parser.get_default("epochs")
    return options


def main() -> None:
    """Read the options, join the job, and run."""
    options = parse_options()
    run_in_job(lambda device: run(options, device))


if __name__ == "__main__":
    main()
