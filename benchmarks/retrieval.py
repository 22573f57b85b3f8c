"""`top_k` beside FAISS's exact inner-product index: `python -m benchmarks.retrieval`."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from benchmarks.launch import launch, peak_growth_mib, print_table
from benchmarks.sides import take_turns
from planner import ShardingPlan, column_wise, construct_module_sharding_plan, row_wise
from quant import quantize_inference_model
from sharding import DistributedModelParallel, EmbeddingCollection, EmbeddingConfig, full_state_dict
from sharding.retrieval import softmax_loss, top_k

DIM, K = 64, 100


def _build(rows: int, layout: Any) -> Any:
    torch.manual_seed(0)
    config = EmbeddingConfig(rows, DIM, "item", init_fn=torch.nn.init.normal_)
    tables = EmbeddingCollection([config], device="meta")
    plan = ShardingPlan({"": construct_module_sharding_plan(tables, {"item": layout})})
    return DistributedModelParallel(tables, plan=plan)


def _timed(work: Callable[[], object]) -> list[float]:
    dist.barrier()
    start = time.perf_counter()
    work()
    dist.barrier()
    return [time.perf_counter() - start]


def _faiss_searches(model: Any, queries: Tensor) -> dict[str, Callable[[], np.ndarray]]:
    """Return FAISS's two ways to use the cores. Each gives all queries' ids on rank 0."""
    import faiss

    # By default one thread uses no matrix product for so few queries, and takes 13 times as long.
    faiss.cvar.distance_compute_blas_threshold = 1
    whole, half, rank = faiss.IndexFlatIP(DIM), faiss.IndexFlatIP(DIM), dist.get_rank()
    rows = full_state_dict(model)["embeddings.item.weight"]
    first = len(rows) // 2 * rank
    half.add(rows[first : first + len(rows) // 2].numpy())
    whole.add(rows[: len(rows) * (rank == 0)].numpy())

    def with_two_threads() -> np.ndarray:
        faiss.omp_set_num_threads(2)
        ids = whole.search(queries.numpy(), K)[1]
        faiss.omp_set_num_threads(1)
        return ids

    def in_two_processes() -> np.ndarray:
        scores, ids = half.search(queries.numpy(), K)
        found: list[Any] = [None, None]
        dist.all_gather_object(found, (scores, ids + first))
        scores, ids = map(np.stack, zip(*found, strict=True))
        return faiss.merge_knn_results(scores, ids, keep_max=True)[1]

    return {"FAISS, 2 threads": with_two_threads, "FAISS, 2 processes": in_two_processes}


def measure(rows: int, count: int, rounds: int) -> dict[str, dict[str, float]]:
    """Return each search's median seconds, its memory, and its share of the first one's ids."""
    queries = torch.randn(count, DIM, generator=torch.Generator().manual_seed(1))
    own = queries.tensor_split(2)[dist.get_rank()]
    models = {
        "FP32": _build(rows, row_wise()),
        "INT8": quantize_inference_model(_build(rows, row_wise())),
        "FP32, column-wise": _build(rows, column_wise()),
    }

    def search(model: Any) -> np.ndarray:
        return top_k(model, "item", own, K)[1].numpy()

    searches: dict[str, Callable[[], Any]] = {n: partial(search, m) for n, m in models.items()}
    searches |= _faiss_searches(models["FP32"], queries)
    results, expected = {}, None
    for name, each in searches.items():
        each()  # It loads the kernels.
        with peak_growth_mib() as growth:
            found = each()[: len(own)]
        expected = found if expected is None else expected
        shared = sum(len(np.intersect1d(*pair)) for pair in zip(found, expected, strict=True))
        results[name] = {"mib": growth[0], "same": shared / max(expected.size, 1)}
    for name, times in take_turns(
        {n: partial(_timed, s) for n, s in searches.items()}, rounds
    ).items():
        results[name]["seconds"] = median(each for (each,) in times)
    return results


def measure_softmax(rows: int, count: int, negatives: int | None) -> list[float]:
    """Return the median seconds of a loss and its backward pass, and the MiB that they take."""
    model, queries = _build(rows, row_wise()), torch.randn(count // 2, DIM, requires_grad=True)
    targets = torch.randint(rows, (count // 2,))

    def step() -> None:
        softmax_loss(model, "item", queries / 8, targets, negatives=negatives).backward()
        model.zero_grad()

    softmax_loss(model, "item", queries[:1], targets[:1], negatives=1).backward()
    model.zero_grad()
    with peak_growth_mib() as growth:
        times = [_timed(step)[0] for _ in range(8)]
    return [median(times[1:]), growth[0]]


def main() -> None:
    """Print a table for the searches, and one for the losses."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=5_000_000, help="an even number")
    parser.add_argument("--queries", type=int, default=256, help="on both ranks together")
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()
    ranks = launch("benchmarks.retrieval:measure", options.rows, options.queries, options.rounds)
    peer = min(each["seconds"] for name, each in ranks[0].items() if "FAISS" in name)
    rows = []
    for name, each in ranks[0].items():
        times = f"{each['seconds']:.3f}", f"{peer / each['seconds']:.2f}"
        mib = sum(rank[name]["mib"] for rank in ranks)
        rows.append([name, *times, f"{mib:,.0f}", f"{each['same']:.2%}"])
    print_table(["search", "s", "FAISS's best over it", "MiB", "ids as in FP32"], rows)
    rows = []
    for negatives in (1024, None):
        own = launch("benchmarks.retrieval:measure_softmax", 200_000, 2048, negatives)
        rows.append([str(negatives), f"{own[0][0] * 1e3:,.1f}", f"{own[0][1] + own[1][1]:,.0f}"])
    print_table(["negatives", "ms", "MiB"], rows)


if __name__ == "__main__":
    main()
