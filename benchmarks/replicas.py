"""Replica groups across network namespaces: `python -m benchmarks.replicas [--bytes]`.

It times the planner's plan for each number of replicas on two hosts of two ranks. `--bytes` instead
counts what 4 and 8 hosts of one rank send, beside the cost model's count. It needs Linux, root and
iproute2.
"""

import argparse
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch.distributed as dist

import sharding
from benchmarks.launch import parse_with_workloads, print_table
from benchmarks.namespaces import launch_on_hosts, link_bytes, require_namespaces
from benchmarks.sides import (
    Side,
    gradient_noise,
    median_ms,
    shardwise_model,
    take_turns,
    time_block,
)
from benchmarks.workloads import WORKLOADS, Workload, make_batches
from planner import EmbeddingShardingPlanner, Profile, ShardingPlan
from planner.cost import work as w
from planner.planning import describe_problem
from sharding.calibration import calibrate, measure_ids

_ROWS = tuple(min(rows, 100_000) for rows in WORKLOADS["one-hot"].rows)
CASES = {
    # A group's ranks want the same few rows, so their sums are far smaller than their results.
    "small-tables": (Workload((2_000,) * 16, (4,) * 16, 64, 2048), "power-law"),
    # Each long bag's sum is one row, and its gradient many.
    "long-bags": (Workload((100_000,) * 8, (32,) * 8, 64, 512), "uniform"),
    "one-hot": (replace(WORKLOADS["one-hot"], rows=_ROWS), "power-law"),
    "sequence": (Workload((100_000, 20_000, 1_000), (50,) * 3, 64, 256, False), "power-law"),
}
_STEPS = 8


class _Job:
    """One workload on the running ranks."""

    def __init__(self, name: str, profile: Profile | None) -> None:
        self.workload, distribution = CASES[name]
        self.batches = make_batches(self.workload, distribution, rank=dist.get_rank())
        self.model, self.noise = shardwise_model(self.workload), gradient_noise(self.workload)
        names = self.workload.names
        samples = [sharding.KeyedJaggedTensor(names, ids, None, n) for ids, n in self.batches]
        statistics, size = measure_ids(self.model, samples), self.workload.batch_size
        self.planner = partial(
            EmbeddingShardingPlanner, batch_size=size, statistics=statistics, profile=profile
        )

    def plan(self, replicas: Any) -> Any:
        """Return the planner's plan. Collective."""
        return self.planner(replicas=replicas).collective_plan(self.model)

    def block(self, plan: ShardingPlan) -> Any:
        """Return what times a block of steps under a plan. Collective."""
        model = sharding.DistributedModelParallel(shardwise_model(self.workload), plan=plan)
        side = Side(self.workload, sharding, model)
        return partial(time_block, side, self.batches, self.noise, _STEPS)

    def predicted_bytes(self, plan: ShardingPlan) -> float:
        """Return what all ranks send each other in a step, under the cost model."""
        problem = describe_problem(self.planner(replicas=plan.replicas), self.model)
        tables = problem.price([plan["tables"][each.table.name] for each in problem.workloads])
        pieces, ranks = np.concatenate([each.pieces for each in tables.tables]), problem.model.ranks
        work = problem.model.work_of(pieces)
        sent = (ranks - 1) * work[[w.ID_BYTES, w.RESULT_BYTES, w.GRADIENT_BYTES]].sum(axis=0)
        sent += work[w.NORM_BYTES] + (plan.replicas - 1) * work[w.REPLICA_BYTES]
        return plan.replicas * float(sent @ np.where(pieces["route"] == w.REPLICATED, ranks, 1))


def _counts() -> list[int]:
    ranks = dist.get_world_size()
    return [count for count in range(1, ranks + 1) if not ranks % count]


def time_replicas(names: list[str], blocks: int) -> list[list[str]]:
    """Return a row for each workload: each arrangement's measured and predicted time."""
    profile, rows = calibrate(rounds=1, scale=0.1), []
    for name in names:
        job = _Job(name, profile)
        plans = {str(count): job.plan(count) for count in _counts()}
        times = take_turns({count: job.block(plan) for count, plan in plans.items()}, blocks)
        cells = [
            f"{median_ms(times[count]):.1f} ({1e3 * plan.estimate.step_seconds:.1f})"
            for count, plan in plans.items()
        ]
        fastest = min(times, key=lambda count: median_ms(times[count]))
        rows.append([name, *cells, fastest, str(job.plan("auto").replicas)])
    return rows


def count_bytes(names: list[str]) -> list[tuple[str, int, float, float]]:
    """Return for each workload and number of replicas this rank's bytes a step, and the model's."""
    found = []
    for name in names:
        job = _Job(name, None)
        for count in _counts():
            block = job.block(plan := job.plan(count))
            before = link_bytes("tx")
            block()
            found.append(
                (name, count, (link_bytes("tx") - before) / _STEPS, job.predicted_bytes(plan))
            )
    return found


def main() -> None:
    """Run the workloads and print one table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bytes", action="store_true", help="count bytes instead of timing")
    parser.add_argument("--mbit", type=int, default=1000, help="each host's link (default 1000)")
    parser.add_argument("--blocks", type=int, default=5, help="timed blocks a plan (default 5)")
    options = parse_with_workloads(parser, CASES)
    require_namespaces(parser)
    run = partial(launch_on_hosts, mbit=options.mbit)
    if not options.bytes:
        given = "benchmarks.replicas:time_replicas", options.workloads, options.blocks
        headers = [f"replicas={count}: ms (predicted)" for count in (1, 2, 4)]
        print_table(["workload", *headers, "fastest", "auto"], run(*given, hosts=2, ranks=2)[0])
        return
    rows = []
    for hosts in (4, 8):
        by_rank = run("benchmarks.replicas:count_bytes", options.workloads, hosts=hosts, ranks=1)
        for case in zip(*by_rank, strict=True):
            (name, count, _, predicted), sent = case[0], sum(each[2] for each in case)
            sizes = [f"{size / 2**20:.2f}" for size in (sent, predicted)]
            rows.append([name, str(hosts), str(count), *sizes, f"{predicted / sent - 1:+.1%}"])
    print_table(["workload", "ranks", "replicas", "counted MiB", "predicted MiB", "error"], rows)


if __name__ == "__main__":
    main()
