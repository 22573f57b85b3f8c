"""One GPU beside TorchRec: `python -m benchmarks.gpu [WORKLOAD ...]`.

The batches are on the GPU already. Eight steps are queued and then awaited, so a side that never
waits hides its launches. `--dry-run` tries the program itself, with tiny tables on CPU.
"""

import argparse
import gc
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from benchmarks.launch import parse_with_workloads, print_table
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
from planner.spec.tables import row_bytes
from sharding.base.streams import synchronize

_Batch = tuple[Tensor, Tensor]
_Step = Callable[[Tensor, Tensor], object]
_SERVED = {
    f"{width}-{name}": (name, DataType[width.upper()])
    for width in ("int8", "int4")
    for name in ("sequence", "multi-hot")
}
_COPIED_BYTES = 2**28
_HEADERS = (
    *("workload", "ids", "side", "TorchRec's over it", "by block", "ms", "GPU busy ms"),
    *("floor ms", "waits", "launches", "scratch MiB"),
)


class Profile(NamedTuple):
    """What an average step does on the GPU. Copies count as launches."""

    kernel_ms: dict[str, float]
    waits: float
    launches: float
    scratch_mib: float


def measure(name: str, blocks: int, device: torch.device) -> Iterator[tuple[list[str], Profile]]:
    """Yield the table's rows for one workload, each with the profile of its steps."""
    shape, width = _SERVED.get(name, (name, None))
    workload = GPU_WORKLOADS[shape]
    if device.type == "cpu":
        workload = replace(workload, rows=tuple(min(n, 100) for n in workload.rows), batch_size=4)
    drawn = {ids: make_batches(workload, ids, rank=0, device=device) for ids in DISTRIBUTIONS}
    first = drawn["uniform"][0]
    steps = _serving_steps(workload, width, first) if width else _training_steps(workload, first)
    byte_s = _seconds_a_byte(device)
    for distribution, batches in drawn.items():
        runs = {side: partial(_time_queued, step, batches) for side, step in steps.items()}
        times = take_turns(runs, blocks)
        floor_ms = 1e3 * byte_s * least_bytes(workload, batches[0], width)
        for side, step in steps.items():
            profile = _profile(step, batches)
            milliseconds = (median_ms(times[side]), sum(profile.kernel_ms.values()), floor_ms)
            cells = [name, distribution, side, *ratio_cells(times["torchrec"], times[side])]
            cells += [f"{each:.3f}" for each in milliseconds]
            cells += [f"{each:.0f}" for each in profile[1:]]
            yield cells, profile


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


def _training_steps(workload: Workload, batch: _Batch) -> dict[str, _Step]:
    device = batch[0].device
    sides = {label: build(workload, device=device) for label, build in BUILDERS.items()}
    copy_into_torchrec(dict(sides["shardwise"].model.named_parameters()), sides["torchrec"].model)
    torch.testing.assert_close(*_outputs(sides, batch), rtol=1e-4, atol=1e-4)
    noise = gradient_noise(workload, device)
    if workload.pooled:
        sides["deferred"] = build_shardwise(workload, device=device, deferred_errors=True)
    steps: dict[str, _Step] = {
        label: partial(side.step, noise=noise) for label, side in sides.items()
    }
    if workload.pooled and device.type == "cuda":
        steps["graph"] = _captured(steps["deferred"], batch)
    return steps


def _serving_steps(workload: Workload, width: DataType, batch: _Batch) -> dict[str, _Step]:
    sides = quantized_sides(workload, DTYPES[width.name], batch[0].device)
    # On CUDA the two quantizers differ by one code, in a few values in a million.
    first, second = _outputs(sides, batch)
    torch.testing.assert_close(
        (first - second).abs().mean(), first.new_zeros(()), rtol=0, atol=1e-4
    )
    return {label: torch.no_grad()(side.forward) for label, side in sides.items()}


def _outputs(sides: Mapping[str, Side], batch: _Batch) -> list[Tensor]:
    return [torch.cat(list(side.by_feature(*batch).values())) for side in sides.values()]


def _captured(step: _Step, batch: _Batch) -> _Step:
    held = [each.clone() for each in batch]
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


def _profile(step: _Step, batches: Sequence[_Batch]) -> Profile:
    device, kernel_ms = batches[0][0].device, defaultdict[str, float](float)
    if device.type != "cuda":
        return Profile(kernel_ms, 0, 0, 0)
    held = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        _time_queued(step, batches)
    events = profile.events()
    waits = sum(each.name in ("cudaStreamSynchronize", "cudaEventSynchronize") for each in events)
    launches = [e for e in events if e.device_type.name == "CUDA" and not e.is_user_annotation]
    for each in launches:
        kernel_ms[each.name] += each.device_time / 1e3 / len(batches)
    scratch_mib = (torch.cuda.max_memory_allocated() - held) / 2**20
    return Profile(kernel_ms, waits / len(batches), len(launches) / len(batches), scratch_mib)


def main() -> None:
    """Run the workloads in turn, and print one table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=11, help="timed blocks a side (default 11)")
    parser.add_argument("--kernels", action="store_true", help="list each step's slowest kernels")
    parser.add_argument("--dry-run", action="store_true", help="tiny tables, on CPU")
    options = parse_with_workloads(parser, [*GPU_WORKLOADS, *_SERVED])
    if not options.dry_run and not torch.cuda.is_available():
        parser.error("there is no GPU; `python -m benchmarks.training` measures the CPU")
    device, backend = ("cpu", "gloo") if options.dry_run else ("cuda:0", "nccl")
    torch.set_num_threads(1)
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    rows = []
    for name in options.workloads:
        for cells, profile in measure(name, options.blocks, torch.device(device)):
            rows.append(cells)
            if options.kernels:
                slowest = Counter(profile.kernel_ms).most_common(12)
                print(*cells[:3], *(f"\n  {ms:7.3f} ms  {kernel[:80]}" for kernel, ms in slowest))
        # The sides hold tens of GiB in reference cycles.
        gc.collect()
    dist.destroy_process_group()
    print_table(_HEADERS, rows)


if __name__ == "__main__":
    main()
