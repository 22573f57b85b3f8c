"""Training behind the cache: a whole DLRM step beside the same in memory, and a huge table."""

import argparse
import copy
import ctypes
import mmap
import os
import shutil
import tempfile
import time
from statistics import mean, median
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

import planner
import sharding
from benchmarks.dlrm import DENSE_FEATURES, DLRM
from benchmarks.launch import launch, memory_mib, print_table
from benchmarks.sides import shardwise_model
from benchmarks.workloads import WORKLOADS, Workload, make_batches
from sharding.base.files import map_file
from sharding.optim import RowWiseAdagrad, apply_optimizer_in_backward
from sharding.tables.cache import backing

BLOCK_STEPS = 8


class Trainer:
    """One copy of the job, which goes through the batches in order."""

    def __init__(
        self, model: DLRM, workload: Workload, ratio: float | None, folder: str, pipeline: Any
    ) -> None:
        limits = planner.ParameterConstraints(["table_wise", "row_wise"], cache_ratio=ratio)
        chooser = planner.EmbeddingShardingPlanner(
            batch_size=workload.batch_size, constraints=dict.fromkeys(workload.names, limits)
        )
        plan = chooser.collective_plan(model)
        self.model = sharding.DistributedModelParallel(model, plan=plan, cache_dir=folder)
        self._optimizer = RowWiseAdagrad(self.model.parameters(), lr=0.01)
        self._workload, self.losses = workload, list[float]()
        self._dense = torch.rand(workload.batch_size, DENSE_FEATURES)
        self._pipeline = pipeline(self.model, self._optimizer, custom_model_fwd=self._loss)

    def run(self, batches: list[tuple[Tensor, Tensor]]) -> list[float]:
        """Train on some batches, and return each step's seconds."""
        names = self._workload.names
        stream = ((self._dense, sharding.KeyedJaggedTensor(names, i, None, n)) for i, n in batches)
        dist.barrier()
        marks = [time.perf_counter()]
        for _ in batches:
            self.losses.append(self._pipeline.progress(stream))
            marks.append(time.perf_counter())
        return np.diff(marks).tolist()

    def _loss(self, batch: Any) -> tuple[Tensor, float]:
        loss, _ = self.model(batch)
        return loss, loss.item()


def scratch_files(folder: str) -> list[int]:
    """Return this process's descriptors of files in a folder."""
    links = {int(each.name): each.path for each in os.scandir("/proc/self/fd")}
    return [fd for fd, path in links.items() if os.path.realpath(path).startswith(folder)]


def keep_descriptors() -> None:
    """Keep the mapped scratch files open, so that they can be measured and dropped from memory."""

    def keep_and_map(descriptor: int, *rest: Any) -> Any:
        os.dup(descriptor)
        return map_file(descriptor, *rest)

    vars(backing)["map_file"] = keep_and_map


def cached_share(folder: str) -> float:
    """Return the share of the scratch files' blocks that the operating system has in memory."""
    held = stored = 0
    for descriptor in scratch_files(folder):
        status = os.fstat(descriptor)
        if status.st_size:
            view = np.frombuffer(mmap.mmap(descriptor, 0, prot=mmap.PROT_READ), np.uint8)
            pages = np.zeros(-(-status.st_size // mmap.PAGESIZE), np.uint8)
            arguments = (view.ctypes.data, status.st_size, pages.ctypes.data)
            ctypes.CDLL(None).mincore(*map(ctypes.c_size_t, arguments))
            held += min(int((pages & 1).sum()) * mmap.PAGESIZE, 512 * status.st_blocks)
            stored += 512 * status.st_blocks
    return held / max(stored, 1)


def make_cold(folder: str) -> None:
    """Drop the scratch files from the operating system's memory."""
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if folder in line]
    for start, stop in ([int(edge, 16) for edge in span] for span in spans):
        ctypes.CDLL(None).madvise(*map(ctypes.c_size_t, (start, stop - start, mmap.MADV_DONTNEED)))
    for descriptor in scratch_files(folder):
        os.fsync(descriptor)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def time_dlrm(folder: str, warm_steps: int, blocks: int) -> dict[str, Any]:
    """Return the step seconds of three copies, in turns, warm and then cold. No batch repeats."""
    keep_descriptors()
    workload, trainers = WORKLOADS["one-hot"], []
    model, count = (
        DLRM(workload, shardwise_model(workload)),
        warm_steps + (blocks + 3) * BLOCK_STEPS,
    )
    plain, early = sharding.TrainPipelineBase, sharding.TrainPipelineSparseDist
    for ratio, pipeline in ((None, plain), (0.01, plain), (0.01, early)):
        torch.manual_seed(dist.get_rank())
        trainers.append(Trainer(copy.deepcopy(model), workload, ratio, folder, pipeline))
    batches = make_batches(workload, "power-law", rank=dist.get_rank(), count=count)

    def block(steps: int) -> list[list[float]]:
        own = [batches.pop() for _ in range(steps)]
        return [trainer.run(own) for trainer in trainers]

    def counts() -> Any:
        found = [each.statistics() for each in sharding.find_caches(trainers[1].model).values()]
        return np.sum([(each.hits, each.misses) for each in found], axis=0)

    first, before = block(warm_steps), counts()
    warm, share = [block(BLOCK_STEPS) for _ in range(blocks)], cached_share(folder)
    hits, misses = (counts() - before).tolist()
    cold, cold_share = [], 0.0
    for _ in range(3):
        make_cold(folder)
        cold_share = cached_share(folder)
        cold.append(block(BLOCK_STEPS))
    return {
        "first steps": ([first], None),
        "warm": (warm, share),
        "first step after dropping": ([[side[:1] for side in each] for each in cold], cold_share),
        f"{BLOCK_STEPS} steps after dropping": (cold, None),
        "hit rate": hits / (hits + misses),
        "loss difference": float(np.abs(np.diff([t.losses for t in trainers], axis=0)).max()),
    }


def train_huge_table(folder: str, gib: float, written_gib: float) -> dict[str, float]:
    """Update distinct rows until `written_gib` of them have been, then train on scattered ids."""
    keep_descriptors()
    dim, step_rows = 128, 2**15
    rows = int(gib * 2**30 / 4 / dim)
    source = sharding.EmbeddingCollection([sharding.EmbeddingConfig(rows, dim, "t")], "meta")
    apply_optimizer_in_backward(RowWiseAdagrad, source.parameters(), {"lr": 0.5})
    layouts, start = {"t": planner.row_wise(cache_ratio=0.01)}, time.perf_counter()
    plan = planner.ShardingPlan({"": planner.construct_module_sharding_plan(source, layouts)})
    model = sharding.DistributedModelParallel(source, plan=plan, cache_dir=folder)
    found = {"seconds to open": time.perf_counter() - start}

    def look_up(ids: Tensor) -> Tensor:
        lengths = torch.tensor([len(ids)])
        return model(sharding.KeyedJaggedTensor(["t"], ids, lengths=lengths))["t"].values()

    filled = -(-int(written_gib * 2**30 / 4 / dim) // step_rows) * step_rows
    sample, start = torch.randint(filled, (10_000,)), time.perf_counter()
    before = look_up(sample).detach().clone()
    for first in range(0, filled, step_rows):
        look_up(torch.arange(first, first + step_rows)).sum().backward()
    (cache,) = sharding.find_caches(model).values()
    cache.flush()
    found["seconds to update the rows once"] = time.perf_counter() - start
    found["GiB of distinct rows updated"] = filled * 4 * dim / 2**30
    found["GiB on disk"] = sum(os.fstat(fd).st_blocks for fd in scratch_files(folder)) / 2**21
    torch.testing.assert_close(look_up(sample).detach(), before - 0.5)

    generator, seconds = np.random.default_rng(0), []
    for _ in range(100):
        # Log-uniform places follow a power law, and the product scatters them over the rows.
        places = np.exp(generator.random(step_rows) * np.log(rows)).astype(np.int64)
        start = time.perf_counter()
        look_up(torch.from_numpy(places * 2_654_435_761 % rows)).sum().backward()
        seconds.append(time.perf_counter() - start)
    found[f"ms a step of {step_rows:,} power-law ids"] = 1e3 * median(seconds)
    found["peak MiB of the process"] = memory_mib("VmHWM")
    return found | {"% of the file in the system's cache": 100 * cached_share(folder)}


def main() -> None:
    """Run one of the two benchmarks in a temporary folder, and print its table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("which", choices=["dlrm", "huge"])
    parser.add_argument("--folder", help="on the disk to measure")
    parser.add_argument("--blocks", type=int, default=15, help="timed blocks of the DLRM")
    parser.add_argument("--gib", type=float, default=40, help="the huge table's size")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as made:
        folder = os.path.realpath(made)
        if options.which == "huge":
            if (free := shutil.disk_usage(folder).free / 2**30) < 1.1 * options.gib:
                raise SystemExit(f"{folder} has {free:.0f} GiB free; give another --folder")
            sizes = options.gib, 0.76 * options.gib
            (found,) = launch("benchmarks.cache:train_huge_table", folder, *sizes, ranks=1)
            print_table(["", ""], [[name, f"{value:,.1f}"] for name, value in found.items()])
            return
        found, rows = launch("benchmarks.cache:time_dlrm", folder, 40, options.blocks)[0], []
    notes = {name: found.pop(name) for name in ("hit rate", "loss difference")}
    for name, (blocks, share) in found.items():
        plain, cached, early = (mean(s for block in blocks for s in block[n]) for n in range(3))
        ratios = [mean(block[0]) / mean(block[1]) for block in blocks]
        cells = [f"{1e3 * plain:.0f}", f"{1e3 * cached:.0f}", f"{plain / cached:.2f}"]
        spread = f"{min(ratios):.2f}-{max(ratios):.2f}"
        cells += spread, f"{1e3 * early:.0f}", f"{cached / early:.2f}"
        rows.append([name, *cells, "" if share is None else f"{share:.0%}"])
    headers = ["In memory ms", "Cached ms", "Ratio", "By block", "Pipelined ms", "Its gain"]
    print_table(["Steps", *headers, "File cached"], rows)
    print(", ".join(f"{name} {value:.3g}" for name, value in notes.items()))


if __name__ == "__main__":
    main()
