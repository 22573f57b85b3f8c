"""Serve the next-item model from its checkpoint, on any number of ranks, in every width.

    torchrun --standalone --nproc-per-node 2 examples/next_item.py --checkpoint run
    torchrun --standalone --nproc-per-node 3 examples/serve_quantized.py --checkpoint run

A request is one user's history, answered with the ten best items that are not in it.
"""

import argparse
import time
from functools import partial

import numpy as np
import torch
from histories import Recommender, Task, add_data_options, read_data
from job import gather, place_in_job, run_in_job
from next_item import build_model, recommend
from ratings import Histories, at_least, local_path
from reporting import Report, add_output_options, table_bytes

from quant import quantize_inference_model

WIDTHS = ("fp32", "fp16", "int8", "int4", "int2")
WARM_UP = 10


def latency_ms(serve: Recommender, task: Task, requests: int) -> dict[str, float]:
    """Return the p50 and p99 of all ranks' requests, which they answer at the same time."""
    (rank, ranks), times_ns = place_in_job(), []
    for number in range(WARM_UP + requests):
        history, start = task.history(number * ranks + rank), time.perf_counter_ns()
        serve([history], [history])
        times_ns.append(time.perf_counter_ns() - start)
    everyone = np.concatenate(gather(times_ns[WARM_UP:])) / 1e6
    return {f"p{share}_ms": float(np.percentile(everyone, share)) for share in (50, 99)}


def run(data: Histories, options: argparse.Namespace, device: torch.device) -> None:
    """Load, quantize and serve each width in turn."""
    task, metrics, sizes = Task(data, options), {}, {}
    report = Report(options, str(task))
    for width in WIDTHS:
        model = build_model(task.rows, device, dynamic=options.dynamic)
        found = task.load(options.checkpoint, model, False)
        model = quantize_inference_model(model, quantization_dtype=width)
        serve, sizes[width] = partial(recommend, model), table_bytes(model.module.tables)
        metrics[width] = task.evaluate(serve)[0] | latency_ms(serve, task, options.requests)
    report.print(
        f"Trained for {found.extras['step']:,} steps on {len(found.extras_by_rank)} rank(s), "
        f"served on {place_in_job()[1]} on {device.type}:"
    )
    report.print_metrics("width", metrics, table_bytes_per_rank=sizes)
    report.write(metrics, metrics)


def parse_options(arguments: list[str] | None = None) -> argparse.Namespace:
    """Return the command line's options, or end."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("--checkpoint", type=local_path, required=True, metavar="DIR", help="from next_item.py")
    add_data_options(parser)
    add("--requests", type=at_least(1), default=300, help="timed requests a rank (default 300)")
    add_output_options(parser, plot=False)
    return parser.parse_args(arguments)


def main() -> None:
    """Read the options and the data, join the job, and run."""
    data = read_data(options := parse_options())
    run_in_job(partial(run, data, options))


if __name__ == "__main__":
    main()
