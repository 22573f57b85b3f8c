"""Quantized lookups beside TorchRec's unsharded quantized collections, a whole copy a process."""

import argparse
import copy
import time
from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import planner
import quant
import sharding
from benchmarks.launch import launch, parse_with_workloads, print_table
from benchmarks.sides import Model, Side, ms_cell, planning, ratio_cell
from benchmarks.workloads import WORKLOADS, Workload, make_batches

DTYPES = {"INT8": torch.qint8, "INT4": torch.quint4x2}
Batches = Sequence[tuple[Tensor, Tensor]]


def _plan(workload: Workload, model: Any) -> planner.ShardingPlan:
    """Return the row-wise plan, with the planner's route for each table."""
    options = planning(planner, workload, torch.device("cpu"), sharding_types=["row_wise"])
    return planner.EmbeddingShardingPlanner(**options, training=False).plan(model)


def quantized_sides(
    workload: Workload, dtype: torch.dtype, device: torch.device
) -> dict[str, Side]:
    """Return the same tables as each library's unsharded quantized collection."""
    import torchrec
    from torchrec.inference.modules import quantize_inference_model

    theirs = quantize_inference_model(_filled(torchrec, workload, device), quantization_dtype=dtype)
    ours = quant.quantize_inference_model(
        _filled(sharding, workload, device), quantization_dtype=dtype
    )
    return {
        "torchrec": Side(workload, torchrec, theirs),
        "shardwise": Side(workload, sharding, ours),
    }


def _filled(library: Any, workload: Workload, device: torch.device) -> Any:
    model = Model(library, workload).to_empty(device=device)
    generator = torch.Generator(device).manual_seed(0)
    for weight in model.parameters():
        weight.detach().uniform_(-1, 1, generator=generator)
    return model


def _sides(workload: Workload, dtype: torch.dtype) -> dict[str, Side]:
    """Return the same tables in every form. The float one is there for its bytes on the wire."""
    theirs, unsharded = quantized_sides(workload, dtype, torch.device("cpu")).values()

    def ours() -> Any:
        return copy.deepcopy(unsharded.model)

    plan = _plan(workload, unsharded.model)
    models = {
        "unsharded": unsharded.model,
        "row-wise, 2 processes": sharding.DistributedModelParallel(ours(), plan=plan),
        "row-wise, 1 process": quant.shard_quant_model(ours(), sharding_plan=plan)[0],
        "float": sharding.DistributedModelParallel(Model(sharding, workload), plan=plan),
    }
    sides = {name: Side(workload, sharding, model) for name, model in models.items()}
    return {"TorchRec": theirs, **sides}


def _wire_bytes(side: Side, batches: Batches) -> float:
    """Return the bytes of ids and results that this rank's batch makes travel, on average."""
    total = 0
    for ids, lengths in batches:
        features = sharding.KeyedJaggedTensor(side.workload.names, ids, lengths=lengths)
        asked = side.model.module.tables.input_dist(features).wait().call.asked
        total += sum(asked.request_bytes) + sum(asked.result_bytes)
    return total / len(batches)


def _time_block(side: Side, batches: Batches) -> list[float]:
    dist.barrier()
    seconds = []
    for batch in [*batches] * 2:
        start = time.perf_counter()
        side.forward(*batch)
        seconds.append(time.perf_counter() - start)
    return seconds


@torch.inference_mode()
def _measure(sides: dict[str, Side], batches: Batches, blocks: int) -> dict[str, Any]:
    wire = [_wire_bytes(sides[name], batches) for name in ("row-wise, 2 processes", "float")]
    timed = {name: side for name, side in sides.items() if name != "float"}
    expected = sides["TorchRec"].by_feature(*batches[0])
    for side in timed.values():
        # A bag of 100 rows is summed in a different order on each side.
        torch.testing.assert_close(side.by_feature(*batches[0]), expected, rtol=1e-4, atol=1e-4)
    rounds = [
        {name: _time_block(side, batches) for name, side in timed.items()}
        for _ in range(1 + blocks)
    ]
    return {"wire": wire, "seconds": {name: [r[name] for r in rounds[1:]] for name in timed}}


def measure(name: str, width: str, blocks: int) -> dict[str, Any]:
    """Return, by id distribution, the seconds of each form's calls and the bytes on the wire."""
    workload = WORKLOADS[name]
    sides = _sides(workload, DTYPES[width])
    return {
        ids: _measure(sides, make_batches(workload, ids, rank=dist.get_rank()), blocks)
        for ids in ("power-law", "uniform")
    }


def main() -> None:
    """Run each workload and width on 2 ranks, and print one table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=11, help="timed blocks a form (default 11)")
    parser.add_argument("--launches", type=int, default=1, help="default 1")
    parser.add_argument("--widths", nargs="+", choices=DTYPES, default=list(DTYPES))
    options, rows = parse_with_workloads(parser, WORKLOADS, ["sequence", "multi-hot"]), []
    for name, width in product(options.workloads, options.widths):
        run = partial(launch, "benchmarks.serving:measure", name, width, options.blocks)
        launches = [run()[0] for _ in range(options.launches)]
        for ids, first in launches[0].items():
            own, (theirs, *ours) = [each[ids]["seconds"] for each in launches], first["seconds"]
            wire = " / ".join(f"{size / 2**20:.2f}" for size in first["wire"])
            cells = [ms_cell(own, theirs), *(ratio_cell(own, theirs, form) for form in ours)]
            rows.append([name, width, ids, *cells, wire])
    print_table(["Workload", "Width", "Ids", "TorchRec ms", *ours, "Wire MiB / as float"], rows)


if __name__ == "__main__":
    main()
