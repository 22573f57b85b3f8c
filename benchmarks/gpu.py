"""One GPU beside TorchRec: `python -m benchmarks.gpu [WORKLOAD ...]`.

The batches are on the GPU already. Eight steps are queued and then awaited, so a side that never
waits hides its launches. `--dry-run` tries the program itself, with tiny tables on CPU.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.launch import launch, parse_with_workloads, print_table
from benchmarks.serving import DTYPES, quantized_sides
from benchmarks.sides import (
    BUILDERS,
    Side,
    build_shardwise,
    copy_into_torchrec,
    gradient_noise,
    median_ms,
    ratio_cells,
    take_turns,
)
from benchmarks.workloads import DISTRIBUTIONS, GPU_WORKLOADS, Workload, make_batches
from planner import DataType
from planner.tables import row_bytes
from sharding import full_state_dict
from sharding.streams import synchronize

_Batch = tuple[Tensor, Tensor]
_Step = Callable[[Tensor, Tensor], object]
_SERVED = {
    f"{width}-{name}": (name, DataType[width.upper()])
    for width in ("int8", "int4")
    for name in ("sequence", "multi-hot")
}
_COPIED_BYTES = 2**28


def measure(name: str, blocks: int, device_type: str) -> list[list[str]]:
    """Return the table's rows for one workload."""
    shape, width = _SERVED.get(name, (name, None))
    workload, device, rows = GPU_WORKLOADS[shape], torch.empty(0, device=device_type).device, []
    if device.type == "cpu":
        workload = replace(workload, rows=tuple(min(n, 100) for n in workload.rows), batch_size=4)
    steps = _serving_steps(workload, width, device) if width else _training_steps(workload, device)
    byte_s = _seconds_a_byte(device)
    for distribution in DISTRIBUTIONS:
        batches = [
            (ids.to(device), lengths.to(device))
            for ids, lengths in make_batches(workload, distribution, rank=0)
        ]
        runs = {side: partial(_time_queued, step, batches) for side, step in steps.items()}
        times, floor_ms = (
            take_turns(runs, blocks),
            1e3 * byte_s * least_bytes(workload, batches[0], width),
        )
        for side, step in steps.items():
            ratio = ratio_cells(times["torchrec"], times[side])
            counts = _waits_and_launches(step, batches[0])
            rows.append(
                [
                    name,
                    distribution,
                    side,
                    f"{median_ms(times[side]):.3f}",
                    *ratio,
                    *counts,
                    f"{floor_ms:.3f}",
                ]
            )
    return rows


def least_bytes(workload: Workload, batch: _Batch, width: DataType | None) -> int:
    """Return what a step must move: ids, outputs and each distinct row, and in training more.

    Training also reads the gradients, and reads and writes each distinct row once more.
    """
    ids, lengths = batch
    parts = ids.split(lengths.view(len(workload.rows), -1).sum(1).tolist())
    distinct = sum(len(part.unique()) for part in parts) * row_bytes(
        width or DataType.FP32, workload.dim
    )
    outputs = 4 * workload.dim * (len(lengths) if workload.pooled else len(ids))
    return ids.nbytes + outputs + distinct if width else 2 * (ids.nbytes + outputs) + 3 * distinct


def _training_steps(workload: Workload, device: torch.device) -> dict[str, _Step]:
    sides = {label: build(workload, device=device) for label, build in BUILDERS.items()}
    copy_into_torchrec(full_state_dict(sides["shardwise"].model), sides["torchrec"].model)
    _check_outputs(workload, list(sides.values()), device, 1e-4)
    noise = gradient_noise(workload).to(device)
    if workload.pooled:
        sides["deferred"] = build_shardwise(workload, device=device, deferred_errors=True)
    steps: dict[str, _Step] = {
        label: partial(side.step, noise=noise) for label, side in sides.items()
    }
    if workload.pooled and device.type == "cuda":
        steps["graph"] = _captured(steps["deferred"], workload, device)
    return steps


def _serving_steps(workload: Workload, width: DataType, device: torch.device) -> dict[str, _Step]:
    sides = quantized_sides(workload, DTYPES[width.name], device)
    _check_outputs(workload, list(sides.values()), device, 1e-3)
    return {label: torch.no_grad()(side.forward) for label, side in sides.items()}


def _check_outputs(
    workload: Workload, sides: Sequence[Side], device: torch.device, error: float
) -> None:
    batch = [each.to(device) for each in make_batches(workload, "uniform", rank=0, count=1)[0]]
    torch.testing.assert_close(*(side.by_feature(*batch) for side in sides), rtol=error, atol=error)


def _captured(step: _Step, workload: Workload, device: torch.device) -> _Step:
    held = [each.to(device) for each in make_batches(workload, "uniform", rank=0, count=1)[0]]
    step(*held)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step(*held)

    def replay(*batch: Tensor) -> None:
        for kept, given in zip(held, batch, strict=True):
            kept.copy_(given)
        graph.replay()

    return replay


def _time_queued(step: Callable[..., object], batches: Sequence[_Batch]) -> list[float]:
    synchronize(device := batches[0][0].device)
    start = time.perf_counter()
    for batch in batches:
        step(*batch)
    synchronize(device)
    return [(time.perf_counter() - start) / len(batches)]


def _seconds_a_byte(device: torch.device) -> float:
    """Return the time of a plain copy, for each byte read or written."""
    source, target = torch.zeros((2, _COPIED_BYTES), dtype=torch.uint8, device=device)
    return min(_time_queued(Tensor.copy_, [(target, source)] * 4)[0] for _ in range(3)) / (
        2 * _COPIED_BYTES
    )


def _waits_and_launches(step: _Step, batch: _Batch) -> list[str]:
    """Return a step's waits for the GPU, and its kernels and copies there, by the profiler."""
    activities: Any = torch.profiler.supported_activities()
    with torch.profiler.profile(activities=activities) as profile:
        step(*batch)
        synchronize(batch[0].device)
    events = profile.events()
    waits = sum(each.name in ("cudaStreamSynchronize", "cudaEventSynchronize") for each in events)
    return [
        str(waits),
        str(
            sum(each.device_type.name == "CUDA" and not each.is_user_annotation for each in events)
        ),
    ]


def main() -> None:
    """Run each workload in a process of its own, and print one table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=11, help="timed blocks a side (default 11)")
    parser.add_argument("--dry-run", action="store_true", help="tiny tables, on CPU")
    options = parse_with_workloads(parser, [*GPU_WORKLOADS, *_SERVED])
    if not options.dry_run and not torch.cuda.is_available():
        parser.error("there is no GPU; `python -m benchmarks.training` measures the CPU")
    device, backend = ("cpu", "gloo") if options.dry_run else ("cuda", "nccl")
    run = partial(launch, "benchmarks.gpu:measure", ranks=1, BENCHMARK_BACKEND=backend)
    rows = [row for name in options.workloads for row in run(name, options.blocks, device)[0]]
    print_table(
        [
            "workload",
            "ids",
            "side",
            "ms",
            "TorchRec's over it",
            "by block",
            "waits",
            "launches",
            "floor ms",
        ],
        rows,
    )


if __name__ == "__main__":
    main()
