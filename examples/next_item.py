"""Plan, shard, train, quantize and serve a self-attentive next-item model.

    torchrun --standalone --nproc-per-node 2 examples/next_item.py [--data ratings.csv] [--dynamic]

Each user's last item is held out, and ranked among all items that the user has not yet met.
"""

import argparse
import json
import math
import os
import zlib
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ratings import DataError, Histories, generate_histories, local_path, read_histories
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from torch import Tensor, nn

from planner import EmbeddingShardingPlanner, ParameterConstraints
from quant import quantize_inference_model
from sharding import (
    DistributedModelParallel,
    DynamicIds,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
    checkpoint,
    dynamic_rows,
    dynamic_statistics,
)
from sharding.calibration import measure_topology
from sharding.optim import RowWiseAdagrad, apply_optimizer_in_backward

DIM = 64
WINDOW = 32
GLOBAL_BATCH = 64
NEGATIVES = 512
SERVING_BATCH = 128
TOP = 10
SAVE_EVERY = 100
RAW_ID_ROWS = 32_768


class NextItem(nn.Module):
    """A causal transformer over a user's latest items, in the manner of SASRec.

    Args:
        items: The rows of the item table. `item_options` go to its config.
    """

    def __init__(self, items: int, **item_options: Any) -> None:
        super().__init__()
        bounds: dict[str, Any] = {"weight_init_min": -0.05, "weight_init_max": 0.05}
        tables = [
            EmbeddingConfig(
                items,
                DIM,
                "item",
                feature_names=["history", "candidates"],
                **item_options,
                **bounds,
            ),
            EmbeddingConfig(WINDOW, DIM, "position", **bounds),
        ]
        # On `meta` a table takes no memory until each rank builds its own part.
        self.tables = EmbeddingCollection(tables, device="meta")
        self.norm_in, self.norm_out = nn.LayerNorm(DIM), nn.LayerNorm(DIM)
        self.dropout = nn.Dropout(0.3)
        self.block = nn.TransformerEncoderLayer(
            DIM, 2, 2 * DIM, dropout=0.0, batch_first=True, norm_first=True
        )

    def forward(self, features: KeyedJaggedTensor) -> tuple[Tensor, Tensor]:
        """Return the state after each item of each history, and the candidates' vectors."""
        found = self.tables(features)
        history = found["history"]
        steps = history.to_padded_dense(WINDOW) + found["position"].to_padded_dense(WINDOW)
        mask = nn.Transformer.generate_square_subsequent_mask(WINDOW, device=steps.device)
        states = self.block(self.dropout(self.norm_in(steps)), mask, is_causal=True)
        is_real = torch.arange(WINDOW, device=steps.device) < history.lengths()[:, None]
        return self.norm_out(states[is_real]), found["candidates"].values()


def make_features(windows: Sequence[np.ndarray], candidates: np.ndarray) -> KeyedJaggedTensor:
    """Return the model's input. The candidates are shared, so they ride in the first sample."""
    lengths = [len(window) for window in windows]
    values = np.concatenate([*windows, *map(np.arange, lengths), candidates])
    return KeyedJaggedTensor(
        keys=["history", "position", "candidates"],
        values=torch.from_numpy(values),
        lengths=torch.tensor([*lengths, *lengths, len(candidates)] + [0] * (len(windows) - 1)),
    )


def train(
    model: DistributedModelParallel, data: Histories, options: argparse.Namespace, console: Console
) -> None:
    """Train on random windows, ranking each next item against a sample of all items."""
    rank, ranks = place_in_job()
    steps, items = options.steps or (2000 if options.data else 600), data.item_ids
    known = [sequence[:-1] for sequence in data.sequences]
    # Between sampling users and sampling ratings, so that the keenest users do not drown the rest.
    shares = np.sqrt([len(sequence) - 1 for sequence in known])
    dense = [param for name, param in model.named_parameters() if not name.startswith("tables.")]
    optimizers = [torch.optim.Adam(dense, lr=2e-3), model.fused_optimizer]
    is_dynamic = bool(dynamic_statistics(model))
    done, generator = 0, np.random.default_rng([options.seed, rank])
    if options.checkpoint and checkpoint.exists(options.checkpoint):
        done, generator = resume(options.checkpoint, model, optimizers, data, options.seed)
        if done > steps:
            raise DataError(f"{options.checkpoint} is at step {done:,}; raise --steps to that")
        console.print(f"Resumed at step {done:,} of {steps:,} from {options.checkpoint}")
    # The checkpoint restores each group's first rate, so the step is all that a schedule needs.
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(
            each, lambda step: (1 + math.cos(math.pi * step / steps)) / 2, last_epoch=done - 1
        )
        for each in optimizers
    ]
    with Progress(console=console) as progress:
        task = progress.add_task("training", total=steps, completed=done)
        for step in range(done + 1, steps + 1):
            windows = []
            for user in generator.choice(
                len(known), max(GLOBAL_BATCH // ranks, 1), p=shares / shares.sum()
            ):
                start = generator.integers(max(len(known[user]) - WINDOW, 1))
                windows.append(known[user][start : start + WINDOW + 1])
            targets = np.concatenate([window[1:] for window in windows])
            if is_dynamic and (step <= SAVE_EVERY or step == done + 1 or step % SAVE_EVERY == 1):
                # No vocabulary is needed: the table knows which items have come so far.
                items = dynamic_rows(model, "item")[0].numpy() if step > 1 else targets
            candidates = np.concatenate([targets, generator.choice(items, size=NEGATIVES)])
            states, vectors = model(make_features([window[:-1] for window in windows], candidates))
            right = (states * vectors[: len(targets)]).sum(dim=1, keepdim=True)
            scores = torch.cat([right, states @ vectors[len(targets) :].T], dim=1)
            loss = -F.log_softmax(scores, dim=1)[:, 0].mean()
            loss.backward()
            for optimizer, schedule in zip(optimizers, schedules, strict=True):
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
            progress.update(task, advance=1, description=f"training, loss {loss.item():.2f}")
            if options.checkpoint and (step % SAVE_EVERY == 0 or step == steps):
                random = {"numpy": generator.bit_generator.state, "torch": torch.get_rng_state()}
                extras = {"step": step, "data": fingerprint(data), **random}
                checkpoint.save(options.checkpoint, model, optimizers, extras=extras)


def fingerprint(data: Histories) -> int:
    """Return a number that tells one set of histories from another."""
    return zlib.crc32(np.concatenate(data.sequences).astype("<i8").tobytes())


def load_checkpoint(path: Path, model: nn.Module, optimizers: Any, data: Histories) -> Any:
    """Return what `checkpoint.load` does, or raise if the model learned from other histories."""
    found = checkpoint.load(path, model, optimizers)
    if not isinstance(found.extras, dict) or found.extras.get("data") != fingerprint(data):
        raise DataError(f"{path} was trained on other histories; give the same --data and --seed")
    return found


def resume(
    path: Path,
    model: nn.Module,
    optimizers: Sequence[torch.optim.Optimizer],
    data: Histories,
    seed: int,
) -> tuple[int, np.random.Generator]:
    """Load a checkpoint from any number of ranks. Return its step, and this rank's generator."""
    rank, ranks = place_in_job()
    found = load_checkpoint(path, model, optimizers, data)
    step = found.extras["step"]
    generator = np.random.default_rng([seed, rank, step])
    if len(found.extras_by_rank) == ranks:
        generator.bit_generator.state = found.extras["numpy"]
        torch.set_rng_state(found.extras["torch"])
    return step, generator


def serve(
    model: DistributedModelParallel, items: np.ndarray
) -> Callable[[Sequence[np.ndarray]], Tensor]:
    """Return a function from histories to every item's score, `[histories, items]`. Collective."""

    @torch.inference_mode()
    def score(histories: Sequence[np.ndarray]) -> Tensor:
        # A rank whose users have run out still has to answer the other ranks' lookups.
        windows = [history[-WINDOW:] for history in histories] or [np.zeros(0, dtype=np.int64)]
        states, vectors = model.eval()(make_features(windows, items))
        ends = np.cumsum([len(window) for window in windows])[: len(histories)]
        return (states[ends - 1] @ vectors.T).cpu()

    return score


def evaluate(
    score: Callable[[Sequence[np.ndarray]], Tensor], data: Histories
) -> tuple[dict[str, float], list[int]]:
    """Return Hit@10 and NDCG@10 over all users, and the best items for this rank's first user."""
    rank, ranks = place_in_job()
    places: list[int] = []
    shown: list[int] = []
    for start in range(0, len(data.sequences), SERVING_BATCH * ranks):
        sequences = data.sequences[start : start + SERVING_BATCH * ranks][rank::ranks]
        for sequence, scores in zip(
            sequences, score([s[:-1] for s in sequences]).numpy(), strict=True
        ):
            scores, seen = scores.copy(), np.searchsorted(data.item_ids, sequence)
            scores[np.setdiff1d(seen[:-1], seen[-1:])] = -np.inf
            # Ties count against the held-out item.
            places.append(int((~(scores < scores[seen[-1]])).sum()))
            shown = shown or np.argsort(-scores, kind="stable")[:TOP].tolist()
    everyone = np.concatenate(gather(places))
    gains = np.where(everyone <= TOP, 1 / np.log2(everyone + 1), 0)
    return {"hit@10": float((everyone <= TOP).mean()), "ndcg@10": float(gains.mean())}, shown


def place_in_job() -> tuple[int, int]:
    """Return this process's rank and the number of ranks."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def gather(value: list[int]) -> list[list[int]]:
    """Return every rank's value."""
    values = [value] * place_in_job()[1]
    if dist.is_initialized():
        dist.all_gather_object(values, value)
    return values


def table_bytes(model: DistributedModelParallel) -> str:
    """Return the bytes of table that each rank holds, as text."""
    held = sum(weight.nbytes for weight in model.get_submodule("tables").parameters())
    return " / ".join(f"{size:,}" for (size,) in gather([held]))


def describe_dynamic_tables(model: DistributedModelParallel) -> dict[str, dict[str, float]]:
    """Return the load and the counts of each dynamic table. Collective."""
    found = dynamic_statistics(model).items()
    return {name.rpartition(".")[2]: asdict(each) | {"load": each.load} for name, each in found}


def print_dynamic_tables(tables: dict[str, dict[str, float]], console: Console) -> None:
    """Print what `describe_dynamic_tables` returns, if there is anything."""
    counts = ("size", "capacity", "admitted", "evicted", "refused")
    table = Table("dynamic table", "load", *counts)
    for name, each in tables.items():
        table.add_row(name, f"{each['load']:.1%}", *(f"{each[count]:,}" for count in counts))
    if tables:
        console.print(table)


def item_table(data: Histories, options: argparse.Namespace) -> dict[str, Any]:
    """Return the arguments of `NextItem` that the options ask for."""
    if not has_raw_ids(options):
        return {"items": len(data.item_ids)}
    kind = {"dynamic": DynamicIds()} if options.dynamic else {"hash_ids": True}
    return {"items": options.rows or RAW_ID_ROWS, **kind}


def has_raw_ids(options: argparse.Namespace) -> bool:
    """Whether the options have, and set, one of those of `add_id_options`."""
    return any(vars(options).get(name) for name in ("dynamic", "hashed"))


def build_model(items: int, device: torch.device, **item_options: Any) -> DistributedModelParallel:
    """Plan and shard the model."""
    model, ranks = NextItem(items, **item_options), place_in_job()[1]
    apply_optimizer_in_backward(RowWiseAdagrad, model.tables.parameters(), {"lr": 0.03})
    batch_size = max(GLOBAL_BATCH // ranks, 1)
    planner = EmbeddingShardingPlanner(
        topology=measure_topology(device),
        batch_size=batch_size,
        constraints={
            # This table would fit on every rank. It is split because a real one would not.
            "item": ParameterConstraints(
                sharding_types=["row_wise", "column_wise"],
                pooling_factors=[WINDOW, WINDOW + NEGATIVES / batch_size],
            ),
            "position": ParameterConstraints(pooling_factors=[WINDOW]),
        },
    )
    return DistributedModelParallel(model, device=device, plan=planner.collective_plan(model))


def run(data: Histories, options: argparse.Namespace, device: torch.device) -> None:
    """Do the whole job on this rank."""
    rank, ranks = place_in_job()
    console, items = Console(quiet=rank > 0, markup=False, highlight=False), len(data.item_names)
    ratings = sum(map(len, data.sequences))
    console.print(
        f"Data: {data.source}: {len(data.sequences):,} users, {items:,} items, {ratings:,} events"
    )
    torch.manual_seed(options.seed)
    model = build_model(device=device, **item_table(data, options))
    console.print(f"\nPlan for {ranks} rank(s) on {device.type}:\n{model.plan}\n", soft_wrap=True)
    train(model, data, options, console)
    dynamic = describe_dynamic_tables(model)
    print_dynamic_tables(dynamic, console)

    known = np.searchsorted(data.item_ids, np.concatenate([s[:-1] for s in data.sequences]))
    counts = np.bincount(known, minlength=items)
    popularity = torch.tensor(counts - np.arange(items) / items)
    results = {"popularity": evaluate(lambda users: popularity.expand(len(users), -1), data)[0]}
    results["float"], sizes = (
        evaluate(serve(model, data.item_ids), data)[0],
        ["", table_bytes(model)],
    )
    model = quantize_inference_model(model, quantization_dtype=torch.qint8)
    results["int8"], best = evaluate(serve(model, data.item_ids), data)
    sizes.append(table_bytes(model))

    table = Table("model", "Hit@10", "NDCG@10", "table bytes per rank")
    for (name, metrics), size in zip(results.items(), sizes, strict=True):
        table.add_row(name, *(f"{value:.4f}" for value in metrics.values()), size)
    console.print(table)
    *_, latest, held_out = (
        data.item_names[n] for n in data.item_ids.searchsorted(data.sequences[0])
    )
    console.print(f"\nINT8 recommendations for user {data.user_ids[0]}, after {latest}:")
    for place, item in enumerate(best, 1):
        console.print(f"{place:3}. {data.item_names[item]}")
    console.print(f"The held-out item was {held_out}.")
    if options.json and rank == 0:
        options.json.write_text(
            json.dumps(results | ({"dynamic": dynamic} if dynamic else {}), indent=2) + "\n"
        )


def main() -> None:
    """Read the options and the data, join the job, and run."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--data", type=local_path, metavar="FILE", help="MovieLens ratings")
    parser.add_argument("--json", type=local_path, metavar="FILE", help="write the metrics here")
    parser.add_argument(
        "--steps", type=int, help="training steps (default 2000, or 600 without --data)"
    )
    parser.add_argument(
        "--checkpoint",
        type=local_path,
        metavar="DIR",
        help=f"save every {SAVE_EVERY} steps, and resume",
    )
    parser.add_argument("--seed", type=int, default=0)
    add_id_options(parser)
    options = parser.parse_args()
    if (options.steps is not None and options.steps < 1) or options.seed < 0:
        parser.error("--steps must be at least 1, and --seed at least 0")
    data = read_data(options)
    run_in_job(lambda device: run(data, options, device))


def add_id_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that give the model raw item ids, in place of numbers from a vocabulary."""
    kinds = parser.add_mutually_exclusive_group()
    kinds.add_argument("--dynamic", action="store_true", help="give each raw item id its own row")
    kinds.add_argument("--hashed", action="store_true", help="hash raw item ids onto shared rows")
    parser.add_argument("--rows", type=int, help=f"item rows under either (default {RAW_ID_ROWS})")


def read_data(options: argparse.Namespace) -> Histories:
    """Return the histories, having made sure that the metrics can be written, or end."""
    raw_ids = has_raw_ids(options)
    if (rows := getattr(options, "rows", None)) is not None and (rows < 1 or not raw_ids):
        raise SystemExit("error: --rows must be at least 1, and needs --dynamic or --hashed")
    try:
        if options.data:
            data = read_histories(options.data, raw_ids=raw_ids)
        else:
            data = generate_histories(options.seed, raw_ids=raw_ids)
        if options.json:
            options.json.parent.mkdir(parents=True, exist_ok=True)
            if options.json.is_dir():
                raise IsADirectoryError(f"--json needs a file, but {options.json} is a folder")
    except (DataError, OSError) as error:
        raise SystemExit(f"error: {error}") from None
    return data


def run_in_job(work: Callable[[torch.device], None]) -> None:
    """Join the job that `torchrun` started, if it did, and do some work on this rank's device."""
    has_gpus = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if has_gpus else "cpu")
    if has_gpus:
        torch.cuda.set_device(device)
    if "RANK" in os.environ:
        dist.init_process_group("nccl" if has_gpus else "gloo")
    try:
        work(device)
    except (checkpoint.CheckpointError, DataError) as error:
        raise SystemExit(f"error: {error}") from None
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


if __name__ == "__main__":
    main()
