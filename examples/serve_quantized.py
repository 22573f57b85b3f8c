"""Serve the next-item model from its checkpoint, on any number of ranks, in every width.

    torchrun --standalone --nproc-per-node 2 examples/next_item.py --checkpoint run
    torchrun --standalone --nproc-per-node 3 examples/serve_quantized.py --checkpoint run

A request is one user's history, answered with a score for every item.
"""

import argparse
import json
import time
from collections.abc import Callable, Sequence

import numpy as np
import torch
from next_item import (
    add_id_options,
    build_model,
    evaluate,
    gather,
    item_table,
    load_checkpoint,
    place_in_job,
    read_data,
    run_in_job,
    serve,
    table_bytes,
)
from ratings import Histories, local_path
from rich.console import Console
from rich.table import Table
from torch import Tensor

from quant import quantize_inference_model

WIDTHS = ("fp32", "fp16", "int8", "int4", "int2")
WARM_UP = 10


def latency_ms(
    score: Callable[[Sequence[np.ndarray]], Tensor], data: Histories, requests: int
) -> dict[str, float]:
    """Return the p50 and p99 of all ranks' requests, which they answer at the same time."""
    rank, ranks = place_in_job()
    times_ns = []
    for number in range(WARM_UP + requests):
        history = data.sequences[(number * ranks + rank) % len(data.sequences)][:-1]
        start = time.perf_counter_ns()
        score([history])
        times_ns.append(time.perf_counter_ns() - start)
    everyone = np.concatenate(gather(times_ns[WARM_UP:])) / 1e6
    return {f"p{share}_ms": float(np.percentile(everyone, share)) for share in (50, 99)}


def run(data: Histories, options: argparse.Namespace, device: torch.device) -> None:
    """Load, quantize and serve each width in turn."""
    (rank, ranks), results = place_in_job(), {}
    table = Table("width", "Hit@10", "NDCG@10", "p50 ms", "p99 ms", "table bytes per rank")
    for width in WIDTHS:
        model = build_model(device=device, **item_table(data, options))
        found = load_checkpoint(options.checkpoint, model, False, data)
        model = quantize_inference_model(model, quantization_dtype=width)
        score = serve(model, data.item_ids)
        quality, latency = evaluate(score, data)[0], latency_ms(score, data, options.requests)
        cells = [*(f"{v:.4f}" for v in quality.values()), *(f"{v:.2f}" for v in latency.values())]
        table.add_row(width, *cells, table_bytes(model))
        results[width] = quality | latency
    console = Console(quiet=rank > 0, markup=False, highlight=False)
    console.print(
        f"Trained for {found.extras['step']:,} steps on {len(found.extras_by_rank)} rank(s), "
        f"served on {ranks} on {device.type}:"
    )
    console.print(table)
    if options.json and rank == 0:
        options.json.write_text(json.dumps(results, indent=2) + "\n")


def main() -> None:
    """Read the options and the data, join the job, and run."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("--checkpoint", type=local_path, required=True, metavar="DIR", help="from next_item.py")
    add("--data", type=local_path, metavar="FILE", help="the ratings that it was trained on")
    add("--seed", type=int, default=0, help="the seed that it was trained with")
    add("--requests", type=int, default=300, help="timed requests a rank (default 300)")
    add("--json", type=local_path, metavar="FILE", help="write the metrics here")
    add_id_options(parser)
    options = parser.parse_args()
    if options.requests < 1 or options.seed < 0:
        parser.error("--requests must be at least 1, and --seed at least 0")
    data = read_data(options)
    run_in_job(lambda device: run(data, options, device))


if __name__ == "__main__":
    main()
