"""Steps across a limited link between two network namespaces: `python -m benchmarks.hosts`.

It needs Linux, root and iproute2. The namespaces are joined only to each other.
"""

import argparse
from functools import partial
from statistics import median
from typing import Any

import torch
import torch.distributed as dist

from benchmarks import dlrm
from benchmarks.launch import parse_with_workloads, print_table
from benchmarks.namespaces import launch_on_hosts, link_bytes, require_namespaces
from benchmarks.sides import (
    build_shardwise,
    build_torchrec,
    gradient_noise,
    median_ms,
    ratio_cells,
    take_turns,
    time_block,
)
from benchmarks.workloads import DISTRIBUTIONS, WORKLOADS, make_batches


def time_across(name: str, blocks: int) -> dict[str, Any]:
    """Return, by id distribution and side, the step seconds and the link's bytes a step."""
    workload, found = WORKLOADS[name], {}
    sides = {
        "TorchRec": build_torchrec(workload),
        "shardwise": build_shardwise(workload),
        "BF16 wire": build_shardwise(workload, wire_dtype=torch.bfloat16),
    }
    noise, steps = gradient_noise(workload), workload.block_steps // 2

    def block(label: str, batches: Any, sizes: list[float]) -> list[float]:
        before = link_bytes("rx", "tx")
        seconds = time_block(sides[label], batches, noise, steps)
        sizes.append((link_bytes("rx", "tx") - before) / steps)
        return seconds

    for distribution in DISTRIBUTIONS:
        batches = make_batches(workload, distribution, rank=dist.get_rank())
        sizes: dict[str, list[float]] = {label: [] for label in sides}
        times = take_turns({n: partial(block, n, batches, sizes[n]) for n in sides}, blocks)
        found[distribution] = times, {label: median(each) for label, each in sizes.items()}
    return found


def main() -> None:
    """Run the workloads and print one table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mbit", type=int, default=1000, help="the link, each way (default 1000)")
    parser.add_argument("--blocks", type=int, default=3, help="timed blocks a side (default 3)")
    parser.add_argument("--dlrm", action="store_true", help="time whole models' steps instead")
    options, rows = parse_with_workloads(parser, WORKLOADS), []
    require_namespaces(parser)

    run = partial(launch_on_hosts, hosts=2, ranks=1, mbit=options.mbit)
    if options.dlrm:
        dlrm.print_models(dlrm.measure(options.workloads, options.blocks, 1, run))
        return
    for name in options.workloads:
        found = run("benchmarks.hosts:time_across", name, options.blocks)[0]
        for distribution, (times, sizes) in found.items():
            row = [name, distribution, *(f"{median_ms(each):.1f}" for each in times.values())]
            row += ratio_cells(times["TorchRec"], times["shardwise"])
            rows.append([*row, *(f"{size / 2**20:.2f}" for size in sizes.values())])
    headers = [*(f"{label} ms" for label in times), "ratio", "by block"]
    print_table(["workload", "ids", *headers, *(f"{label} MiB" for label in sizes)], rows)


if __name__ == "__main__":
    main()
