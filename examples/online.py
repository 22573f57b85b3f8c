"""Train on a stream and save increments, while another process serves INT8 and refreshes.

    torchrun --standalone --nproc-per-node 2 examples/online.py [--checkpoint s3://bucket/run]

The clicks are generated. New items keep arriving, so a model that is not refreshed gets worse.
"""

import argparse
import copy
import json
import multiprocessing
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from pathlib import Path

import fsspec
import numpy as np
import torch
import torch.nn.functional as F
from job import place_in_job, run_in_job
from reporting import add_output_options
from torch import Tensor, nn

from quant import quantize_inference_model
from sharding import (
    DistributedModelParallel,
    DynamicIds,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    KeyedJaggedTensor,
    checkpoint,
)
from sharding.optim import RowWiseAdagrad, apply_optimizer_in_backward

USERS, ITEM_ROWS, DIM, BATCH = 1_000_000, 16_384, 16, 256
# The items on show at one time, and how many of them each step replaces.
SHOWN, NEW_ITEMS = 2_000, 4
POLL_S = 0.02


class ClickModel(nn.Module):
    """Scores a click. Its buffers are saved with it, and tell a server which model it has."""

    step: Tensor
    trained_at: Tensor
    is_last: Tensor

    def __init__(self) -> None:
        super().__init__()
        tables = [
            EmbeddingBagConfig(USERS, DIM, "user"),
            EmbeddingBagConfig(ITEM_ROWS, DIM, "item", dynamic=DynamicIds()),
        ]
        self.tables = EmbeddingBagCollection(tables, device="meta")
        self.head = nn.Linear(2 * DIM, 1)
        for name in ("step", "trained_at", "is_last"):
            self.register_buffer(name, torch.zeros((), dtype=torch.float64))

    def forward(self, features: KeyedJaggedTensor) -> Tensor:
        """Return each sample's logit."""
        return self.head(self.tables(features).values())[:, 0]


def clicks_at(step: int, generator: np.random.Generator) -> tuple[KeyedJaggedTensor, Tensor]:
    """Return a batch of the stream, and its labels. An item's id decides how well it is liked."""
    users = generator.zipf(1.1, BATCH) % USERS
    serials = step * NEW_ITEMS + generator.integers(SHOWN, size=BATCH)
    items = serials * -0x61C8864680B583EB  # Scattered over 64 bits.
    logits = 6 * (items / 2**64) + users % 3 - 1
    labels = generator.random(BATCH) < 1 / (1 + np.exp(-logits))
    ids = torch.from_numpy(np.concatenate([users, items]))
    features = KeyedJaggedTensor(["user", "item"], ids, lengths=torch.ones_like(ids))
    return features, torch.from_numpy(labels).float()


def train(options: argparse.Namespace, device: torch.device) -> None:
    """Train from the folder's last save, and save the changed rows every so many steps."""
    torch.manual_seed(0)
    plain, path, rank = ClickModel(), options.checkpoint, place_in_job()[0]
    apply_optimizer_in_backward(RowWiseAdagrad, plain.tables.parameters(), {"lr": 0.1})
    model = DistributedModelParallel(plain, device=device, batch_size=BATCH)
    optimizer = torch.optim.Adam(plain.head.parameters(), 1e-2)
    if checkpoint.exists(path):
        checkpoint.load(path, model, optimizer)
    first = int(plain.step)
    generator, last = np.random.default_rng([first, rank]), first + options.steps
    saving, sizes = None, file_sizes(path)
    with ExitStack() as stack:
        for step in range(first + 1, last + 1):
            features, labels = clicks_at(step, generator)
            F.binary_cross_entropy_with_logits(model(features), labels.to(device)).backward()
            optimizer.step()
            optimizer.zero_grad()
            if (step - first) % options.save_every and step < last:
                continue
            if saving:
                saving.result()
                sizes = report_save(path, int(plain.step), sizes)
            plain.step.fill_(step)
            plain.trained_at.fill_(time.time())
            plain.is_last.fill_(step == last)
            is_first = saving is None
            saving = checkpoint.async_save(path, model, optimizer, incremental=True)
            if is_first and rank == 0 and options.role == "both":
                saving.result()
                stack.enter_context(server_process(options))
        if saving:
            saving.result()
            report_save(path, last, sizes)


def serve(options: argparse.Namespace, ready: Connection | None = None) -> None:
    """Answer requests in one thread and refresh in another, until the trainer's last save."""
    path, stop, refreshes_s = options.checkpoint, threading.Event(), []
    model = quantize_inference_model(ClickModel(), quantization_dtype=torch.qint8)
    model = model.to_empty(device="cpu").eval()
    while not checkpoint.exists(path):
        time.sleep(POLL_S)
    version = checkpoint.refresh(path, model)
    never_refreshed = copy.deepcopy(model)
    answer(model, never_refreshed, np.random.default_rng(0))  # It compiles the kernels.
    if ready:
        ready.send(None)

    def answer_requests() -> list[tuple[float, ...]]:
        generator, found = np.random.default_rng(0), list[tuple[float, ...]]()
        while not found or not stop.wait(POLL_S):
            found.append(answer(model, never_refreshed, generator))
        return found

    with ThreadPoolExecutor(1) as pool:
        requests = pool.submit(answer_requests)
        try:
            while not model.is_last and not requests.done():
                start, known = time.perf_counter(), version
                if (version := checkpoint.refresh(path, model)) == known:
                    time.sleep(POLL_S)
                else:
                    refreshes_s.append(time.perf_counter() - start)
        finally:
            stop.set()
    report_serving(np.array(requests.result()), refreshes_s, version, options.json)


@torch.inference_mode()
def answer(
    model: ClickModel, other: ClickModel, generator: np.random.Generator
) -> tuple[float, ...]:
    """Score new clicks. Return the age of the model in seconds, and both models' log loss."""
    features, labels = clicks_at(int(model.step) + 1, generator)
    losses = [F.binary_cross_entropy_with_logits(m(features), labels) for m in (model, other)]
    return time.time() - float(model.trained_at), *map(float, losses)


@contextmanager
def server_process(options: argparse.Namespace) -> Iterator[None]:
    """Start a server, and wait until it answers. After the block, wait for its report."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    server = context.Process(target=serve, args=(options, theirs), daemon=True)
    server.start()
    theirs.close()
    ours.recv()
    yield
    server.join()
    if server.exitcode:
        raise SystemExit(f"error: the server ended with status {server.exitcode}")


def file_sizes(path: str) -> dict[str, int]:
    """Return the bytes of each file of a checkpoint."""
    system, folder = fsspec.url_to_fs(path)
    system.invalidate_cache()
    files = system.ls(folder, detail=True) if checkpoint.exists(path) else []
    return {Path(each["name"]).name: each["size"] for each in files}


def report_save(path: str, step: int, before: dict[str, int]) -> dict[str, int]:
    """Print on rank 0 what the last save wrote, and return the folder's files."""
    if place_in_job()[0] > 0:
        return before
    sizes = file_sizes(path)
    new = {n: size for n, size in sizes.items() if n not in before or n == "manifest.json"}
    kind = "increment" if any(name.startswith("increment-") for name in new) else "full save"
    written, held = sum(new.values()), sum(sizes.values())
    print(f"step {step:>7,}: {kind} of {written:>11,} bytes; the folder has {held:,}", flush=True)
    return sizes


def report_serving(
    requests: np.ndarray, refreshes_s: list[float], version: int, file: Path | None
) -> None:
    """Print how stale the answers were, and what refreshing has gained."""
    p50_s, p99_s = np.percentile(requests[:, 0], [50, 99])
    loss, stale_loss = requests[:, 1:].mean(0)
    print(f"\nServed {len(requests):,} requests in INT8, up to save {version}.")
    if refreshes_s:
        print(f"{len(refreshes_s)} refreshes: p50 {np.median(refreshes_s) * 1e3:.0f} ms.")
    print(f"Staleness, from the training step to the answer: p50 {p50_s:.2f} s, p99 {p99_s:.2f} s.")
    print(f"Log loss: {loss:.3f}, and {stale_loss:.3f} without refreshing.")
    if file:
        metrics = {"version": version, "refreshes": len(refreshes_s)}
        metrics |= {"staleness_p50_s": p50_s, "staleness_p99_s": p99_s}
        metrics |= {"log_loss": loss, "log_loss_without_refreshing": stale_loss}
        file.write_text(json.dumps(metrics, indent=2) + "\n")


def main() -> None:
    """Read the options, and train or serve."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("--checkpoint", default="online-run", metavar="DIR", help="or a URL (default online-run)")
    add("--role", choices=["both", "train", "serve"], default="both", help="default both")
    add("--steps", type=int, default=3000, help="further steps to train (default 3000)")
    add("--save-every", type=int, default=150, help="steps between saves (default 150)")
    add_output_options(parser, plot=False)
    options = parser.parse_args()
    if options.steps < 1 or options.save_every < 1:
        parser.error("--steps and --save-every must be at least 1")
    if options.role != "serve":
        return run_in_job(lambda device: train(options, device))
    try:
        serve(options)
    except checkpoint.CheckpointError as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    main()
