"""Steps across a limited link between two network namespaces: `python -m benchmarks.hosts`.

It needs Linux, root and iproute2. The namespaces are joined only to each other.
"""

import argparse
import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.dlrm import POOLED, print_models
from benchmarks.launch import TORCHRUN, parse_with_workloads, print_table, run_agents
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

_LINK, _ADDRESSES = "link0", ("192.0.2.1", "192.0.2.2")


@contextmanager
def two_hosts(mbit: int) -> Iterator[list[list[str]]]:
    """Yield a torchrun command for each of two hosts that last as long as the block."""
    names = [f"shardwise-{os.getpid()}-{host}" for host in range(2)]

    def run(command: str) -> None:
        if (done := subprocess.run(command.split(), capture_output=True, text=True)).returncode:
            raise SystemExit(f"`{command}` failed: {done.stderr.strip()}")

    with ExitStack() as undo:
        for name in names:
            run(f"ip netns add {name}")
            undo.callback(run, f"ip netns delete {name}")
        run(f"ip -n {names[0]} link add {_LINK} type veth peer name {_LINK} netns {names[1]}")
        agents = []
        for host, (name, address) in enumerate(zip(names, _ADDRESSES, strict=True)):
            run(f"ip -n {name} address add {address}/24 dev {_LINK}")
            run(f"ip -n {name} link set {_LINK} up")
            run(f"ip -n {name} link set lo up")
            run(f"tc -n {name} qdisc add dev {_LINK} root tbf rate {mbit}mbit burst 128k limit 16m")
            options = f"--nnodes=2 --node-rank={host} --master-addr={_ADDRESSES[0]}"
            agents.append(["ip", "netns", "exec", name, *TORCHRUN, *options.split()])
        yield agents


def _link_bytes() -> int:
    """Return what has crossed the link, both ways, once both ranks are here. Collective."""
    dist.barrier()
    counters = Path("/sys/class/net", _LINK, "statistics")
    return sum(int((counters / name).read_text()) for name in ("rx_bytes", "tx_bytes"))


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
        before = _link_bytes()
        seconds = time_block(sides[label], batches, noise, steps)
        sizes.append((_link_bytes() - before) / steps)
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
    parser.add_argument("--dlrm", action="store_true", help="time whole DLRM steps instead")
    options, rows = parse_with_workloads(parser, WORKLOADS), []
    if os.geteuid() or not (shutil.which("ip") and shutil.which("tc")):
        parser.error("making network namespaces needs root, and `ip` and `tc` from iproute2")

    def run(target: str, name: str) -> Any:
        with two_hosts(options.mbit) as agents:
            variables = {"GLOO_SOCKET_IFNAME": _LINK}
            return run_agents(agents, target, [name, options.blocks], variables)[0]

    if options.dlrm:
        names = [name for name in options.workloads if name in POOLED]
        print_models({name: run("benchmarks.dlrm:time_models", name) for name in names})
        return
    for name in options.workloads:
        for distribution, (times, sizes) in run("benchmarks.hosts:time_across", name).items():
            row = [name, distribution, *(f"{median_ms(each):.1f}" for each in times.values())]
            row += ratio_cells(times["TorchRec"], times["shardwise"])
            rows.append([*row, *(f"{size / 2**20:.2f}" for size in sizes.values())])
    headers = [*(f"{label} ms" for label in times), "ratio", "by block"]
    print_table(["workload", "ids", *headers, *(f"{label} MiB" for label in sizes)], rows)


if __name__ == "__main__":
    main()
