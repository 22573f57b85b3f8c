"""Train a DLRM on Criteo's click logs, or on generated clicks.

    torchrun --standalone --nproc-per-node 2 examples/dlrm.py [--data train.txt ...]

Files are streamed, so any size will do. Every tenth record is held out.
"""

import argparse
import json
import time
from collections.abc import Iterator
from itertools import islice

import torch
import torch.distributed as dist
import torch.nn.functional as F
from clicks import CATEGORIES, COUNTS, NAMES, Clicks, generate_clicks, read_clicks
from next_item import describe_dynamic_tables, place_in_job, print_dynamic_tables, run_in_job
from ratings import DataError, local_path
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn
from torch import Tensor, nn

from sharding import (
    DistributedModelParallel,
    DynamicIds,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    ExchangeError,
    KeyedJaggedTensor,
    pad_batches,
)
from sharding.optim import RowWiseAdagrad, apply_optimizer_in_backward, in_backward_optimizer_filter

FEATURES = NAMES[-CATEGORIES:]
HELD_OUT_EVERY = 10
GENERATED_STEPS = 300
# AUC is computed from a histogram of logits, so that its memory does not grow with the data.
BINS, MOST_LOGIT = 2**16, 16.0
Batch = tuple[Tensor, KeyedJaggedTensor, Tensor]


class DLRM(nn.Module):
    """Scores a click from the dot products of each pair of features' vectors."""

    def __init__(self, rows: int, dim: int, *, dynamic: bool = False) -> None:
        super().__init__()
        bounds = {"weight_init_min": -0.01, "weight_init_max": 0.01}
        # Neither needs a vocabulary, and so a pass over the data before training.
        ids = {"dynamic": DynamicIds()} if dynamic else {"hash_ids": True}
        tables = [EmbeddingBagConfig(rows, dim, name, **ids, **bounds) for name in FEATURES]  # type: ignore[arg-type]
        self.tables = EmbeddingBagCollection(tables, device="meta")
        self.bottom = nn.Sequential(nn.Linear(COUNTS, 64), nn.ReLU(), nn.Linear(64, dim), nn.ReLU())
        pairs = (CATEGORIES + 1) * CATEGORIES // 2
        self.top = nn.Sequential(nn.Linear(dim + pairs, 128), nn.ReLU(), nn.Linear(128, 1))

    def forward(self, counts: Tensor, categories: KeyedJaggedTensor) -> Tensor:
        """Return each sample's logit."""
        dense = self.bottom(counts)
        vectors = torch.cat([dense, self.tables(categories).values()], 1).unflatten(
            1, (CATEGORIES + 1, -1)
        )
        first, second = torch.triu_indices(CATEGORIES + 1, CATEGORIES + 1, 1)
        products = (vectors @ vectors.transpose(1, 2))[:, first, second]
        return self.top(torch.cat([dense, products], 1))[:, 0]


def as_batch(clicks: Clicks, device: torch.device) -> Batch:
    """Return the model's two inputs, and the labels."""
    labels, counts, categories = (torch.from_numpy(each).to(device) for each in clicks)
    ids = categories.T.flatten()
    features = KeyedJaggedTensor(FEATURES, ids, lengths=torch.ones_like(ids))
    return counts.sign() * counts.abs().float().log1p(), features, labels.float()


def batches(
    options: argparse.Namespace, device: torch.device, *, epoch: int | None
) -> Iterator[Batch]:
    """Yield this rank's batches of an epoch, or the held-out ones, until all ranks run out."""
    rank, ranks = place_in_job()

    def wants(number: int) -> bool:
        tens, place = divmod(number, HELD_OUT_EVERY)
        return (place == HELD_OUT_EVERY - 1) == (epoch is None) and tens % ranks == rank

    steps = options.steps or (None if options.data else GENERATED_STEPS)
    steps = -(-steps // (HELD_OUT_EVERY - 1)) if steps and epoch is None else steps
    clicks: Iterator[Clicks]
    if options.data:
        clicks = islice(read_clicks(options.data, options.batch_size, wants), steps)
    else:
        clicks = generate_clicks([int(epoch is None), rank], options.batch_size, steps or 0)
    try:
        yield from pad_batches(as_batch(each, device) for each in clicks)
    except ExchangeError:
        raise
    except RuntimeError as error:
        # Another rank has met a bad line.
        raise DataError(str(error)) from None


def total(values: Tensor) -> Tensor:
    """Return the sum over all ranks. Collective."""
    if dist.is_initialized():
        dist.all_reduce(values)
    return values


def train(
    model: DistributedModelParallel, options: argparse.Namespace, console: Console
) -> tuple[int, float]:
    """Return the samples that all ranks trained on, and how many a second after the first step."""
    optimizer = torch.optim.Adam(
        dict(in_backward_optimizer_filter(model.named_parameters())).values(), 3e-3
    )
    samples, first, started = 0, 0, time.perf_counter()
    columns = SpinnerColumn(), "{task.description}", TimeElapsedColumn()
    with Progress(*columns, console=console) as progress:
        task = progress.add_task("starting")
        for epoch in range(options.epochs):
            for step, (counts, features, labels) in enumerate(
                batches(options, model.device, epoch=epoch)
            ):
                losses = F.binary_cross_entropy_with_logits(
                    model(counts, features), labels, reduction="sum"
                )
                # Every sample counts alike, also in the short or empty batches that end an epoch.
                (losses / options.batch_size).backward()
                optimizer.step()
                optimizer.zero_grad()
                summed, count = total(
                    torch.stack([losses.detach(), losses.new_tensor(len(labels))])
                )
                samples += int(count)
                if not first:
                    first, started = samples, time.perf_counter()
                text = f"epoch {epoch + 1}, {samples:,} samples, loss {summed / count:.4f}"
                progress.update(task, description=text)
                if step % 1000 == 999 and not console.is_terminal:
                    console.print(text)
    if not samples:
        raise DataError(f"{', '.join(map(str, options.data))} has no records to train on")
    return samples, (samples - first) / (time.perf_counter() - started)


@torch.no_grad()
def evaluate(
    model: DistributedModelParallel, options: argparse.Namespace
) -> tuple[int, float | None]:
    """Return the number of held-out samples, and their AUC if they have both labels."""
    histogram = torch.zeros(2 * BINS, dtype=torch.int64, device=model.device)
    for counts, features, labels in batches(options, model.device, epoch=None):
        shares = model(counts, features) / (2 * MOST_LOGIT) + 0.5
        bins = (shares * BINS).long().clamp(0, BINS - 1) + BINS * labels.long()
        histogram += bins.bincount(minlength=2 * BINS)
    others, clicks = total(histogram).double().view(2, BINS)
    pairs, wins = others.sum() * clicks.sum(), (clicks * (others.cumsum(0) - others / 2)).sum()
    return int(histogram.sum()), float(wins / pairs) if pairs else None


def run(options: argparse.Namespace, device: torch.device) -> None:
    """Do the whole job on this rank."""
    console = Console(quiet=place_in_job()[0] > 0, markup=False, highlight=False, soft_wrap=True)
    source = (
        ", ".join(path.name for path in options.data or ()) or "generated clicks (not real data)"
    )
    torch.manual_seed(0)
    plain = DLRM(options.rows, options.dim, dynamic=vars(options).get("dynamic", False))
    apply_optimizer_in_backward(RowWiseAdagrad, plain.tables.parameters(), {"lr": 0.03})
    model = DistributedModelParallel(plain, device=device, batch_size=options.batch_size)
    console.print(f"Data: {source}\n\n{model.plan}\n")
    samples, rate = train(model, options, console)
    held_out, auc = evaluate(model.eval(), options)
    print_dynamic_tables(dynamic := describe_dynamic_tables(model), console)
    console.print(f"Trained on {samples:,} samples, at {rate:,.0f} a second with reading.")
    result = "needs both labels" if auc is None else f"{auc:.4f}"
    console.print(f"AUC on {held_out:,} held-out samples: {result}")
    if options.json and not console.quiet:
        metrics = {"samples": samples, "samples_per_second": rate, "held_out": held_out, "auc": auc}
        options.json.write_text(
            json.dumps(metrics | ({"dynamic": dynamic} if dynamic else {}), indent=2) + "\n"
        )


def main() -> None:
    """Read the options, join the job, and run."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "--data", type=local_path, nargs="+", metavar="FILE", help="Criteo's records"
    )
    parser.add_argument("--json", type=local_path, metavar="FILE", help="write the metrics here")
    parser.add_argument(
        "--dynamic",
        action="store_true",
        help="give each category its own row, where it is otherwise hashed",
    )
    sizes = {
        "steps": (None, f"steps an epoch (default: all the data, or {GENERATED_STEPS})"),
        "epochs": (1, "passes over the data"),
        "batch-size": (256, "samples a rank"),
        "rows": (100_000, "rows of each table"),
        "dim": (16, "columns of each table"),
    }
    for name, (default, text) in sizes.items():
        parser.add_argument(
            f"--{name}",
            type=int,
            default=default,
            help=text + f" (default {default})" * bool(default),
        )
    options = parser.parse_args()
    for name in sizes:
        if (value := getattr(options, name.replace("-", "_"))) is not None and value < 1:
            parser.error(f"--{name} must be at least 1")
    if absent := [path for path in options.data or () if not path.is_file()]:
        raise SystemExit(f"error: cannot read {absent[0]}: it is not a file")
    if options.json and (options.json.is_dir() or not options.json.parent.is_dir()):
        raise SystemExit(f"error: --json needs a file in a folder that exists, got {options.json}")
    run_in_job(lambda device: run(options, device))


if __name__ == "__main__":
    main()
