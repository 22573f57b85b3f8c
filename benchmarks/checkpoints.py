"""Time and memory of saving, loading, converting and quantizing checkpoints, beside DCP."""

import argparse
import importlib
import os
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import planner
from benchmarks.launch import drop_from_page_cache, launch, memory_mib, peak_growth_mib, print_table
from sharding import DistributedModelParallel, EmbeddingBagCollection, EmbeddingBagConfig
from sharding.checkpoint import load, save
from sharding.optim import RowWiseAdagrad

TABLES, DIM = 4, 128


def make_plan(gib: float, layout: str) -> tuple[EmbeddingBagCollection, planner.ShardingPlan]:
    """Return tables of `gib` in all, on `meta`, and their plan for two ranks."""
    rows = int(gib * 2**30 / TABLES / DIM / 4)
    configs = [EmbeddingBagConfig(rows, DIM, f"t{index}") for index in range(TABLES)]
    tables = EmbeddingBagCollection(configs, device="meta")
    layouts = {config.name: getattr(planner, layout)() for config in configs}
    module_plan = planner.construct_module_sharding_plan(tables, layouts, world_size=2)
    return tables, planner.ShardingPlan({"": module_plan})


def measure(folder: str, gib: float, rounds: int) -> dict[str, list[tuple[float, float]]]:
    """Return this rank's seconds and extra MiB for each round of each kind of work."""
    results, jobs = defaultdict(list), {}
    for layout in ("row_wise", "column_wise"):
        tables, plan = make_plan(gib, layout)
        model = DistributedModelParallel(tables, plan=plan)
        jobs[layout] = model, RowWiseAdagrad(model.parameters())

    def state(layout: str) -> dict[str, object]:
        return {"model": jobs[layout][0].state_dict(), "optimizer": jobs[layout][1].state_dict()}

    def record(name: str, work: Callable[..., object], *arguments: object) -> None:
        dist.barrier()
        with peak_growth_mib() as growth:
            start = time.perf_counter()
            work(*arguments)
            dist.barrier()
            seconds = time.perf_counter() - start
        results[name].append((seconds, growth[0]))

    sides: dict[str, tuple[Callable[[Path, str], object], ...]] = {
        "DCP": (
            lambda path, layout: dcp.save(state(layout), checkpoint_id=path),
            lambda path, layout: dcp.load(state(layout), checkpoint_id=path),
        ),
        "shardwise": (
            lambda path, layout: save(path, *jobs[layout]),
            lambda path, layout: load(path, *jobs[layout]),
        ),
    }
    for turn in range(rounds):
        for side in sorted(sides, reverse=turn % 2 == 1):
            (write, read), path = sides[side], Path(folder, side)
            if dist.get_rank() == 0:
                shutil.rmtree(path, ignore_errors=True)
                os.sync()
            record(f"save/{side}", write, path, "row_wise")
            for layout, name in (("row_wise", "load"), ("column_wise", "load column-wise")):
                drop_from_page_cache(path)
                record(f"{name}, cold/{side}", read, path, layout)
                record(f"{name}, cached/{side}", read, path, layout)
    return results


def run_command(package: str, *arguments: str) -> tuple[float, float, float]:
    """Return the seconds of `python -m package`, its extra MiB, and the whole process's peak."""
    command = importlib.import_module(f"{package}.__main__").main
    with peak_growth_mib() as growth:
        start = time.perf_counter()
        command(arguments)
    return time.perf_counter() - start, growth[0], memory_mib("VmHWM")


def main() -> None:
    """Run the benchmark in a temporary folder, and print its table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=float, default=4)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", help="on the disk to measure; needs five times --gib")
    options, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        ranks = launch("benchmarks.checkpoints:measure", folder, options.gib, options.rounds)
        for work in dict.fromkeys(name.split("/")[0] for name in ranks[0]):
            names = [f"{work}/{side}" for side in ("DCP", "shardwise")]
            theirs, ours = (statistics.median(s for s, _ in ranks[0][name]) for name in names)
            peaks = (max(mib for rank in ranks for _, mib in rank[name]) for name in names)
            times = (f"{value:.2f}" for value in (theirs, ours, ours / theirs))
            rows.append([work, *times, *(f"{peak:,.0f}" for peak in peaks)])
        plan = Path(folder, "plan.json")
        plan.write_text(make_plan(options.gib, "column_wise")[1].to_json())
        convert, source = ["sharding.checkpoint", "convert"], f"{folder}/shardwise"
        for work, command in {
            "convert to column-wise": [*convert, source, f"{folder}/columns", f"--plan={plan}"],
            "convert to one file": [*convert, source, f"{folder}/whole.safetensors"],
            "quantize to INT4": ["quant", source, f"{folder}/int4", "--dtype=int4"],
        }.items():
            ((seconds, mib, peak),) = launch(
                "benchmarks.checkpoints:run_command", *command, ranks=1
            )
            rows.append([work, "", f"{seconds:.2f}", "", "", f"{mib:,.0f} ({peak:,.0f} in all)"])
    print_table(["Work", "DCP s", "shardwise s", "Ratio", "DCP MiB", "shardwise MiB"], rows)


if __name__ == "__main__":
    main()
