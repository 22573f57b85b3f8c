"""What `replan` predicts, and what `reshard` then does: `python -m benchmarks.replanning`.

A job is planned for one id a bag, and then gets longer bags in the tables of one rank.
"""

import time
from dataclasses import replace
from statistics import median
from typing import Any

import torch.distributed as dist

import sharding
from benchmarks.launch import launch, print_table
from benchmarks.sides import Side, gradient_noise, shardwise_model, time_block
from benchmarks.workloads import Workload, make_batches
from sharding.calibration import measure_ids, replan

_BEFORE = Workload((500_000,) * 8, (1,) * 8, 64, 2048)


def follow(steps: int) -> list[str]:
    """Return a row: the advice for a job with so many steps left, and what following it does."""
    model = sharding.DistributedModelParallel(shardwise_model(_BEFORE), batch_size=2048)
    busy = [model.plan["tables"][name].shards[0].rank == 0 for name in _BEFORE.names]
    after = replace(_BEFORE, ids_per_sample=tuple(20 if each else 1 for each in busy))
    side, noise = Side(after, sharding, model), gradient_noise(after)
    batches = make_batches(after, "power-law", rank=dist.get_rank())

    def step_ms() -> str:
        time_block(side, batches, noise)
        return f"{1e3 * median(time_block(side, batches, noise, 48)):.1f}"

    before_ms = step_ms()
    advice = replan(model, measure_ids(model, [side.features(*b) for b in batches]), steps=steps)
    start = time.perf_counter()
    model.reshard(advice.plan)
    move_s = time.perf_counter() - start
    own: Any = advice.plan.estimate
    return [
        f"{steps:,}",
        "reshard" if advice.should_reshard else "stay",
        f"{advice.moved_bytes * advice.should_reshard / 2**20:.0f}",
        f"{move_s:.2f} ({advice.move_seconds * advice.should_reshard:.2f})",
        f"{before_ms} ({1e3 * advice.step_seconds:.1f})",
        f"{step_ms()} ({1e3 * own.step_seconds:.1f})",
    ]


def main() -> None:
    """Print one table, with the predictions in brackets."""
    rows = [launch("benchmarks.replanning:follow", steps)[0] for steps in (0, 10, 100_000)]
    print_table(["steps left", "advice", "MiB moved", "move s", "ms before", "ms after"], rows)


if __name__ == "__main__":
    main()
