"""Compiled against eager steps of tables under a transformer: `python -m benchmarks.dense`."""

import argparse
import sys
import time
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
from rich.console import Console

from benchmarks.launch import launch, print_table

CASES: dict[str, tuple[dict[str, int], int]] = {
    "data=2": ({"data": 2}, 0),
    "data=2, stage 1": ({"data": 2}, 1),
    "fsdp=2": ({"fsdp": 2}, 0),
    "model=2": ({"model": 2}, 0),
    "pipeline=2": ({"pipeline": 2}, 0),
}
_STEPS_A_BLOCK = 8


def time_both(case: str, dim: int, blocks: int) -> dict[str, Any]:
    """Return each side's first step and later blocks of steps, in seconds. They take turns."""
    sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
    import hybrid_parallel as example

    from sharding.dense import Strategy

    (mesh, stage), device, data = CASES[case], torch.device("cpu"), example.generate_histories(0)
    schedule, sides, first = "1F1B" if "pipeline" in mesh else None, {}, {}
    for side, backend in (("eager", None), ("compiled", "inductor")):
        torch.manual_seed(0)
        strategy = Strategy(
            sharding_stage=stage, pipeline_schedule=schedule, compile_backend=backend
        )
        started = time.perf_counter()
        static, layout, _ = example.build(len(data.item_names), mesh, strategy, device, dim)
        batches = [example.make_batch(data, n + 1, layout, device) for n in range(_STEPS_A_BLOCK)]
        sides[side] = static, static(*batches[0])
        first[side] = time.perf_counter() - started
    if not sides["compiled"][0].is_compiled:
        raise SystemExit("this benchmark needs a C++ compiler")
    torch.testing.assert_close(sides["eager"][1], sides["compiled"][1])

    def step_seconds(static: Any, batch: Any) -> float:
        dist.barrier()
        started = time.perf_counter()
        static(*batch)
        return time.perf_counter() - started

    rounds = [
        {
            side: median(step_seconds(static, b) for b in batches)
            for side, (static, _) in sides.items()
        }
        for _ in range(1 + blocks)
    ]
    return {"first": first, "blocks": rounds[1:]}


def main() -> None:
    """Run the cases and print one table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dim", type=int, default=64, help="the model's width (default 64)")
    parser.add_argument("--blocks", type=int, default=9, help="timed blocks a side (default 9)")
    options, rows = parser.parse_args(), []
    for case in CASES:
        with Console().status(case):
            found = launch("benchmarks.dense:time_both", case, options.dim, options.blocks)[0]
        eager, compiled = (
            median(b[side] for b in found["blocks"]) for side in ("eager", "compiled")
        )
        ratios = [block["eager"] / block["compiled"] for block in found["blocks"]]
        times = f"{1e3 * eager:.1f}", f"{1e3 * compiled:.1f}", f"{eager / compiled:.2f}"
        spread, first = f"{min(ratios):.2f}-{max(ratios):.2f}", f"{found['first']['compiled']:.0f}"
        rows.append([case, *times, spread, first])
    print_table(["mesh", "eager ms", "compiled ms", "ratio", "by block", "s to compile"], rows)


if __name__ == "__main__":
    main()
