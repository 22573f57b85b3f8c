"""Background saves beside DCP's, increments, and refreshing: `python -m benchmarks.saves`."""

import argparse
import os
import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from itertools import cycle
from pathlib import Path
from statistics import mean, median
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor

from benchmarks.launch import launch, peak_growth_mib, print_table
from benchmarks.sides import (
    Blocks,
    Side,
    build_shardwise,
    gradient_noise,
    median_ms,
    ratio_cells,
    take_turns,
    time_block,
)
from benchmarks.workloads import DISTRIBUTIONS, WORKLOADS, Workload, make_batches
from quant import quantize_inference_model
from sharding import checkpoint

TABLES, DIM = 4, 128
# The GiB of a model, and the share of its rows that each of its 1,000 increments has.
_CHAINS = ((0.25, 0.01), (0.25, 0.0001))


def _build(gib: float) -> Side:
    rows = int(gib * 2**30 / TABLES / DIM / 4)
    return build_shardwise(
        Workload((rows,) * TABLES, (1,) * TABLES, DIM, 2048), layouts=["row_wise"]
    )


def _seconds(work: Callable[..., object], *arguments: object, **options: object) -> float:
    dist.barrier()
    start = time.perf_counter()
    work(*arguments, **options)
    dist.barrier()
    return time.perf_counter() - start


def _remove(folder: Path) -> None:
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(folder, ignore_errors=True)
        os.sync()
    dist.barrier()


def _sizes(folder: Path) -> dict[str, int]:
    sizes = {each.name: each.stat().st_size for each in folder.iterdir()}
    dist.barrier()
    return sizes


def _touch(side: Side, share: float) -> None:
    """Train on a share of each table's rows, drawn at random."""
    rows = side.workload.rows[0]
    count = round(rows * share / dist.get_world_size())
    # Every rank draws the same rows, and takes its own of them.
    drawn = [torch.randperm(rows).split(count)[dist.get_rank()] for _ in range(TABLES)]
    lengths = torch.ones(TABLES * count, dtype=torch.int64)
    side.step(torch.cat(drawn), lengths, torch.full((TABLES * count * DIM,), 0.1))


def measure_stalls(folder: str, gib: float, rounds: int) -> dict[str, list[list[float]]]:
    """Return for each save the seconds of its call, longest step, lost training and whole; MiB."""
    side, path, results = _build(gib), Path(folder, "run"), defaultdict(list)
    noise, model = gradient_noise(side.workload), side.model
    # DCP's thread must not share a group with training.
    group, optimizer = dist.new_group(), model.fused_optimizer

    def dcp_async_save() -> Any:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        return dcp.async_save(state, checkpoint_id=path, process_group=group)

    def train(batches: Iterator[tuple[Tensor, Tensor]], is_done: Callable[[], bool]) -> list[float]:
        seconds: list[float] = []
        while True:
            start, done = time.perf_counter(), torch.tensor(int(is_done()))
            dist.all_reduce(done, dist.ReduceOp.MIN)
            if done:
                return seconds
            side.step(*next(batches), noise)
            seconds.append(time.perf_counter() - start)

    calls: dict[str, Callable[[], Future[Any] | None]] = {
        "save": partial(checkpoint.save, path, model),
        "dcp.async_save": dcp_async_save,
        "async_save": partial(checkpoint.async_save, path, model),
    }
    for distribution in DISTRIBUTIONS:
        batches = cycle(make_batches(side.workload, distribution, rank=dist.get_rank(), count=1500))
        for name, call in list(calls.items()) * rounds:
            _remove(path)
            usual = mean(train(batches, iter([False] * 300 + [True]).__next__)[100:])
            with peak_growth_mib() as growth:
                dist.barrier()
                start = time.perf_counter()
                future = call()
                in_call = time.perf_counter() - start
                steps = train(batches, future.done) if future else []
                whole = time.perf_counter() - start
            if future:
                future.result()
            row = [in_call, max(steps, default=0), whole - usual * len(steps), whole, growth[0]]
            results[f"{distribution}/{name}"].append(row)
    return results


def measure_increments(folder: str, gib: float, rounds: int) -> dict[str, list[float]]:
    """Return the seconds of each kind of work, and the bytes of saves, with 1% of rows changed."""
    side, path, results = _build(gib), Path(folder, "run"), defaultdict(list)
    serving = {"FP32": _build(gib).model, "INT8": quantize_inference_model(_build(gib).model)}
    torch.manual_seed(0)
    for _ in range(rounds):
        _remove(path)
        results["save"].append(_seconds(checkpoint.save, path, side.model, incremental=True))
        results["save bytes"].append(sum((before := _sizes(path)).values()))
        results["load"].append(_seconds(checkpoint.load, path, serving["FP32"], False))
        for name, model in serving.items():
            results[f"first {name}"].append(_seconds(checkpoint.refresh, path, model))
        for _ in range(3):
            _touch(side, 0.01)
            results["increment"].append(
                _seconds(checkpoint.save, path, side.model, incremental=True)
            )
            before.pop("manifest.json")
            new = sum(size for name, size in _sizes(path).items() if name not in before)
            results["increment bytes"].append(new)
            before = _sizes(path)
            for name, model in serving.items():
                results[f"refresh {name}"].append(_seconds(checkpoint.refresh, path, model))
    return results


def time_tracking(folder: str, name: str, blocks: int) -> Blocks:
    """Return the steps' seconds of a model whose changes are tracked, and of two others."""
    workload = WORKLOADS[name]
    sides = {label: build_shardwise(workload) for label in ("plain", "tracked", "saved")}
    batches = make_batches(workload, "uniform", rank=dist.get_rank())
    noise = gradient_noise(workload)
    checkpoint.async_save(Path(folder, "run"), sides["saved"].model).result()
    checkpoint.save(Path(folder, "run"), sides["tracked"].model, incremental=True)
    return take_turns({k: partial(time_block, v, batches, noise) for k, v in sides.items()}, blocks)


def measure_chain(folder: str, gib: float, share: float) -> dict[str, Any]:
    """Save 1,000 increments. Return the most bytes and load time, over those of a full save."""
    side, serving, fresh = (_build(gib) for _ in range(3))
    path, earlier, full = (Path(folder, name) for name in ("run", "earlier", "full"))
    checkpoint.save(full, side.model)
    checkpoint.save(path, side.model, incremental=True)
    sizes, slowdowns, folds = [sum(_sizes(path).values())], list[float](), 0

    def slowdown(source: Path) -> float:
        pairs = [[_seconds(checkpoint.load, p, fresh.model) for p in (full, source)] for _ in "abc"]
        return median(slow / fast for fast, slow in pairs)

    torch.manual_seed(0)
    for _ in range(1000):
        # A load is slowest just before a fold, which is known only afterwards.
        if dist.get_rank() == 0:
            shutil.rmtree(earlier, ignore_errors=True)
            shutil.copytree(path, earlier, copy_function=os.link)
        _touch(side, share)
        checkpoint.save(path, side.model, incremental=True)
        checkpoint.refresh(path, serving.model)
        sizes.append(sum(_sizes(path).values()))
        if sizes[-1] < sizes[-2]:
            slowdowns += [slowdown(earlier)] if folds % 8 == 0 else []
            folds += 1
    slowdowns.append(slowdown(path))
    pairs = zip(serving.model.parameters(), fresh.model.parameters(), strict=True)
    return {
        "folds": folds,
        "ratios": [sizes[-1] / sizes[0], max(sizes) / sizes[0], slowdowns[-1], max(slowdowns)],
        "is_equal": all(torch.equal(*pair) for pair in pairs),
    }


def _report_stalls(options: argparse.Namespace, folder: str) -> None:
    rows = []
    for count in (2, 1):
        arguments = "benchmarks.saves:measure_stalls", folder, options.gib, options.rounds
        for name, own in (ranks := launch(*arguments, ranks=count))[0].items():
            times = (
                median(max(r[name][i][k] for r in ranks) for i in range(len(own))) for k in range(4)
            )
            mib = sum(max(each[-1] for each in rank[name]) for rank in ranks)
            rows.append([str(count), *name.split("/"), *(f"{s:.3f}" for s in times), f"{mib:,.0f}"])
    columns = ["call s", "longest step s", "training lost s", "until saved s", "MiB"]
    print_table(["ranks", "ids", "call", *columns], rows)


def _report_increments(options: argparse.Namespace, folder: str) -> None:
    found = launch("benchmarks.saves:measure_increments", folder, options.gib, options.rounds)[0]
    rows = []
    for label, unit, part, whole in (
        ("save, MiB", 2**20, "increment bytes", "save bytes"),
        ("save, s", 1, "increment", "save"),
        ("FP32 refresh beside load, s", 1, "refresh FP32", "load"),
        ("FP32 refresh beside the first, s", 1, "refresh FP32", "first FP32"),
        ("INT8 refresh beside the first, s", 1, "refresh INT8", "first INT8"),
    ):
        over, under = (median(found[name]) / unit for name in (part, whole))
        rows.append([label, f"{under:,.3f}", f"{over:,.3f}", f"{over / under:.3f}"])
    print_table(["work", "full", "1% of rows", "ratio"], rows)


def _report_tracking(options: argparse.Namespace, folder: str) -> None:
    rows = []
    for name in WORKLOADS:
        times = launch("benchmarks.saves:time_tracking", folder, name, options.blocks)[0]
        ratios = (ratio_cells(times[label], times["plain"])[0] for label in ("tracked", "saved"))
        rows.append([name, f"{median_ms(times['plain']):.2f}", *ratios])
    print_table(["workload", "step ms", "tracked", "after a save with no increments"], rows)


def _report_chains(_: argparse.Namespace, folder: str) -> None:
    rows = []
    for gib, share in _CHAINS:
        ranks = launch("benchmarks.saves:measure_chain", f"{folder}/{share}", gib, share)
        ratios = (f"{ratio:.2f}" for ratio in ranks[0]["ratios"])
        is_equal = all(rank["is_equal"] for rank in ranks)
        rows.append([str(gib), f"{share:.2%}", str(ranks[0]["folds"]), *ratios, str(is_equal)])
    columns = ["bytes at the end", "most bytes", "load at the end", "slowest load"]
    print_table(["GiB", "rows each", "folds", *columns, "refreshed equals loaded"], rows)


def main() -> None:
    """Run each part in a temporary folder, and print its table."""
    parts = {
        "stalls": _report_stalls,
        "increments": _report_increments,
        "tracking": _report_tracking,
        "chains": _report_chains,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=list(parts), help="run one part")
    parser.add_argument("--gib", type=float, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--blocks", type=int, default=21, help="timed blocks a side (default 21)")
    parser.add_argument("--folder", help="on the disk to measure; needs twice --gib")
    options = parser.parse_args()
    for name in [options.only] if options.only else parts:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            parts[name](options, folder)


if __name__ == "__main__":
    main()
