"""The planner against the machine: `python -m benchmarks.predictions [WORKLOAD ...]`."""

import argparse
import gc
import sys
from dataclasses import replace
from functools import partial
from itertools import pairwise
from statistics import median
from typing import Any

import numpy as np
import torch.distributed as dist

import planner
import sharding
from benchmarks.launch import launch, memory_mib, parse_with_workloads, print_table
from benchmarks.sides import Side, gradient_noise, shardwise_model, time_block
from benchmarks.workloads import MADE_UP, WORKLOADS, Workload, make_batches
from planner.spec.layouts import Layout
from sharding.calibration import calibrate, measure_ids

CASES = {name: (workload, "power-law") for name, workload in WORKLOADS.items()} | {
    "one-hot-uniform": (WORKLOADS["one-hot"], "uniform"),
    "one-busy-table": (MADE_UP["one-busy-table"], "power-law"),
    "many-narrow": (MADE_UP["many-narrow"], "power-law"),
    "wide": (MADE_UP["wide"], "uniform"),
}
_RANDOM_PLANS, _BLOCK_S, _JOBS_A_TURN = 10, 0.1, 6
# More plans of the largest workload would not fit in memory together.
_RIVALS_AT_ONCE = 3


def time_plans(name: str, blocks: int) -> dict[str, Any]:
    """Return the chosen plan, and each plan's predicted and measured seconds.

    The machine's speed drifts, so the chosen plan takes turns with all that it is compared to: with
    the jobs of a second calibration, which makes the predictions, and then with its rivals.
    """
    workload, distribution = CASES[name]
    batches = make_batches(workload, distribution, rank=dist.get_rank())
    model, noise = shardwise_model(workload), gradient_noise(workload)
    samples = [sharding.KeyedJaggedTensor(workload.names, ids, None, n) for ids, n in batches]
    chooser = partial(
        planner.EmbeddingShardingPlanner,
        batch_size=workload.batch_size,
        statistics=measure_ids(model, samples),
    )
    plan: Any = chooser(profile=calibrate(rounds=2)).collective_plan(model)
    steps = max(len(batches), round(_BLOCK_S / plan.estimate.step_seconds))
    chosen, own = _wrap(workload, plan), list[float]()

    def block(side: Side) -> float:
        return median(time_block(side, batches, noise, 1 + steps)[1:])

    def take_turn(done: int, _: int) -> None:
        own.extend([] if done % _JOBS_A_TURN else [block(chosen)])

    judge, plans = chooser(profile=calibrate(progress=take_turn)), _rivals(workload, model)
    measured, labels = {"chosen": median(own)}, list(plans)
    for first in range(0, len(labels), _RIVALS_AT_ONCE):
        sides = {n: _wrap(workload, plans[n]) for n in labels[first : first + _RIVALS_AT_ONCE]}
        rounds = [(block(chosen), *map(block, sides.values())) for _ in range(1 + blocks)][1:]
        for place, label in enumerate(sides, 1):
            measured[label] = measured["chosen"] * median(each[place] / each[0] for each in rounds)
        sides.clear()
        gc.collect()
    estimates = {
        n: judge.evaluate(model, each).estimate for n, each in (plans | {"chosen": plan}).items()
    }
    predicted = {label: each.step_seconds for label, each in estimates.items() if each}
    built_in: Any = chooser().evaluate(model, plan).estimate
    found = {"predicted": predicted, "measured": measured, "built-in": built_in.step_seconds}
    return found | {"plan": plan.to_json()}


def held_over_predicted(name: str, plan_json: str) -> float:
    """Return this rank's growth in resident memory, from before wrapping, over the estimate."""
    (workload, distribution), plan = CASES[name], planner.ShardingPlan.from_json(plan_json)
    # A small job first, so that the interpreter has loaded its kernels and made its groups.
    small = replace(workload, rows=(9,) * len(workload.rows), batch_size=1)
    time_block(_wrap(small, None), make_batches(small, distribution, rank=0), gradient_noise(small))
    batches = make_batches(workload, distribution, rank=dist.get_rank())
    noise, before = gradient_noise(workload), memory_mib()
    side = _wrap(workload, plan)
    time_block(side, batches, noise)
    predicted = plan.estimate.memory_bytes[dist.get_rank()] if plan.estimate else 0
    return (memory_mib() - before) * 2**20 / predicted


def _wrap(workload: Workload, plan: planner.ShardingPlan | None) -> Side:
    model = sharding.DistributedModelParallel(shardwise_model(workload), plan=plan)
    return Side(workload, sharding, model)


def _rivals(workload: Workload, model: Any) -> dict[str, planner.ShardingPlan]:
    """Return three uniform plans, balanced and routed with care, and some random ones."""
    ranks, generator = dist.get_world_size(), np.random.default_rng(0)
    order = np.argsort(workload.ids_per_sample, kind="stable")[::-1].tolist()
    ids, owners = np.zeros(ranks), {}
    for table in order:
        owners[table] = int(ids.argmin())
        ids[owners[table]] += workload.ids_per_sample[table] + 1
    routes: list[Any] = [
        "bags" if workload.pooled and mean > 4 else "rows" for mean in workload.ids_per_sample
    ]
    layouts = {
        "table-wise": [planner.table_wise(owners[t], route=r) for t, r in enumerate(routes)],
        "row-wise": [planner.row_wise(route=route) for route in routes],
        "column-wise": [planner.column_wise(route=route) for route in routes],
    }
    for number in range(_RANDOM_PLANS):
        layouts[f"random {number}"] = [
            _random_layout(workload, n, generator) for n in workload.rows
        ]
    construct = planner.construct_module_sharding_plan
    return {
        label: planner.ShardingPlan(
            {"tables": construct(model.tables, dict(zip(workload.names, own, strict=True)))}
        )
        for label, own in layouts.items()
    }


def _random_layout(workload: Workload, rows: int, generator: np.random.Generator) -> Layout:
    ranks = dist.get_world_size()
    route: Any = generator.choice(["rows", "bags"][: 1 + workload.pooled]).item()
    edges = [0, *sorted(generator.integers(rows + 1, size=ranks - 1).tolist()), rows]
    choices = [
        planner.table_wise(int(generator.integers(ranks)), route=route),
        planner.row_wise(sizes=[b - a for a, b in pairwise(edges)], route=route),
        planner.column_wise(route=route),
        planner.data_parallel(),
    ]
    return choices[generator.choice(len(choices), p=[0.4, 0.2, 0.2, 0.2])]


def main() -> None:
    """Run the workloads and print one table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=5, help="timed blocks a plan (default 5)")
    options, rows = parse_with_workloads(parser, CASES), []
    for name in options.workloads:
        result = launch("benchmarks.predictions:time_plans", name, options.blocks)[0]
        held = launch("benchmarks.predictions:held_over_predicted", name, result["plan"])
        predicted, measured = result["predicted"], result["measured"]
        errors = {label: predicted[label] / measured[label] - 1 for label in measured}
        rival = min(list(measured)[1:], key=measured.__getitem__)
        speedup = measured["chosen"] / measured[rival]
        row = [name, *(f"{1e3 * each['chosen']:.1f}" for each in (predicted, measured))]
        row += [
            f"{errors['chosen']:+.0%}",
            f"{result['built-in'] / measured['chosen']:.2f}",
            str(sum(abs(error) <= 0.2 for error in errors.values())),
            f"{min(errors.values()):+.0%} to {max(errors.values()):+.0%}",
        ]
        row += [f"{speedup:.2f} ({rival})", ", ".join(f"{1 / each - 1:+.0%}" for each in held)]
        rows.append(row)
        print(*row, sep=" | ", file=sys.stderr, flush=True)
    headers = [
        "workload",
        "predicted ms",
        "measured ms",
        "error",
        "built-in / measured",
        "of 14 plans, within 20%",
        "errors",
    ]
    print_table([*headers, "chosen / fastest rival", "memory error by rank"], rows)


if __name__ == "__main__":
    main()
