"""The planner's time, and its distance from the bound: `python -m benchmarks.planning SHAPES`."""

import argparse
import importlib
import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from benchmarks.launch import print_table
from planner import EmbeddingShardingPlanner, Topology, read_tables
from planner.planning import describe_problem
from planner.spec.tables import Table

RANKS = {
    "criteo-kaggle": 8,
    "mlperf-dlrm-dcnv2": 8,
    "nvidia-tiny": 8,
    "nvidia-small": 8,
    "nvidia-medium": 32,
    "nvidia-large": 64,
    "nvidia-jumbo": 128,
    "nvidia-colossal": 512,
}
_GLOBAL_BATCH, _MEMORY_BYTES, _HOST_SIZE = 65_536, 80 * 2**30, 8


def _ours(tables: Sequence[Table], ranks: int, profile: str) -> tuple[float, list[str]]:
    """Return the median seconds of three runs, and a row of figures."""
    topology = Topology(ranks, "cuda", _MEMORY_BYTES, local_world_size=_HOST_SIZE)
    chooser, seconds = (
        EmbeddingShardingPlanner(topology, _GLOBAL_BATCH // ranks, profile=profile),
        [],
    )
    for _ in range(3):
        start = time.perf_counter()
        plan = chooser.plan(tables)
        seconds.append(time.perf_counter() - start)
    plan.check_covers(tables, ranks)
    estimate: Any = plan.estimate
    if max(estimate.memory_bytes) > min(estimate.capacity_bytes):
        raise SystemExit(f"the plan of {len(tables)} tables overflows a rank")
    gap = estimate.step_seconds / estimate.lower_bound_seconds - 1
    fixed_s = describe_problem(chooser, tables).model.fixed_s
    rest = (estimate.step_seconds - fixed_s) / (estimate.lower_bound_seconds - fixed_s) - 1
    row = [f"{len(tables):,}", str(ranks), f"{median(seconds):.2f}", f"{gap:.1%}", f"{rest:.1%}"]
    return median(seconds), row


def _torchrec_seconds(tables: Sequence[Table], ranks: int) -> float:
    import torch
    import torchrec
    from torchrec.distributed import planner
    from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder

    configs = [
        torchrec.EmbeddingBagConfig(
            t.rows,
            t.dim,
            t.name,
            feature_names=[f"{t.name}_{n}" for n, _ in enumerate(t.ids_per_sample)],
        )
        for t in tables
    ]
    model = torch.nn.ModuleDict(
        {"tables": torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))}
    )
    constraints = {
        table.name: planner.ParameterConstraints(
            pooling_factors=list(table.ids_per_sample), compute_kernels=["dense", "fused"]
        )
        for table in tables
    }
    logging.disable(logging.WARNING)
    topology = planner.Topology(ranks, "cuda", _MEMORY_BYTES, local_world_size=_HOST_SIZE)
    start = time.perf_counter()
    chooser = planner.EmbeddingShardingPlanner(
        topology, _GLOBAL_BATCH // ranks, constraints=constraints
    )
    chooser.plan(model, [EmbeddingBagCollectionSharder()])
    return time.perf_counter() - start


def _made_up(count: int, like: Table) -> list[Table]:
    """Return tables that all differ, of about 1 TiB whatever their number."""
    generator = np.random.default_rng(0)
    sizes = 10 ** generator.uniform(-5, 0, count)
    return [
        replace(
            like,
            name=f"t{index}",
            rows=int(3e9 * size / sizes.sum()) + 1,
            dim=int(generator.choice([16, 64, 128])),
            ids_per_sample=(float(generator.pareto(1.2) + 1),),
        )
        for index, size in enumerate(sizes)
    ]


def main() -> None:
    """Plan the published shapes and some made-up ones, and print one table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", type=Path, help=f"a folder with a .json for each of {[*RANKS]}")
    parser.add_argument("--profile", default="a100")
    parser.add_argument(
        "--torchrec", type=int, default=311, metavar="N", help="time it on up to N tables"
    )
    options, rows = parser.parse_args(), []
    importlib.import_module("scipy.optimize")
    for name, ranks in RANKS.items():
        tables = read_tables(options.shapes / f"{name}.json")
        seconds, row = _ours(tables, ranks, options.profile)
        if len(tables) <= options.torchrec:
            theirs = _torchrec_seconds(tables, ranks)
            row += [f"{theirs:.1f}", f"{theirs / seconds:.0f}"]
        rows.append([name, *row])
    for count in (200, 2_000, 20_000):
        rows.append(["made up", *_ours(_made_up(count, tables[0]), 64, options.profile)[1]])
    headers = ["shapes", "tables", "ranks", "seconds", "above the bound", "without fixed time"]
    print_table([*headers, "TorchRec seconds", "ratio"], rows)


if __name__ == "__main__":
    main()
