"""Hosts made of network namespaces, on a switch that reaches nothing else."""

import argparse
import os
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch.distributed as dist

from benchmarks.launch import TORCHRUN, run_agents

_LINK, _SUBNET = "link0", "192.0.2"


def require_namespaces(parser: argparse.ArgumentParser) -> None:
    """End the program unless it can make network namespaces."""
    if os.geteuid() or not (shutil.which("ip") and shutil.which("tc")):
        parser.error("making network namespaces needs root, and `ip` and `tc` from iproute2")


def launch_on_hosts(
    target: str, *arguments: object, hosts: int, ranks: int, mbit: int
) -> list[Any]:
    """Do `launch` with `ranks` on each of some hosts, which each send at most `mbit` a second."""
    switch, agents = f"shardwise-{os.getpid()}", []

    def run(command: str) -> None:
        if (done := subprocess.run(command.split(), capture_output=True, text=True)).returncode:
            raise SystemExit(f"`{command}` failed: {done.stderr.strip()}")

    with ExitStack() as undo:
        names = [f"{switch}-{host}" for host in range(hosts)]
        for name in (switch, *names):
            run(f"ip netns add {name}")
            undo.callback(run, f"ip netns delete {name}")
        run(f"ip -n {switch} link add bridge0 up type bridge")
        for host, name in enumerate(names):
            run(f"ip -n {name} link add {_LINK} type veth peer name port{host} netns {switch}")
            run(f"ip -n {switch} link set port{host} master bridge0 up")
            run(f"ip -n {name} address add {_SUBNET}.{host + 1}/24 dev {_LINK}")
            run(f"ip -n {name} link set {_LINK} up")
            run(f"ip -n {name} link set lo up")
            run(f"tc -n {name} qdisc add dev {_LINK} root tbf rate {mbit}mbit burst 128k limit 16m")
            options = f"--nnodes={hosts} --nproc-per-node={ranks} --node-rank={host}"
            agent = [*TORCHRUN, *options.split(), f"--master-addr={_SUBNET}.1"]
            agents.append(["ip", "netns", "exec", name, *agent])
        return run_agents(agents, target, arguments, {"GLOO_SOCKET_IFNAME": _LINK})


def link_bytes(*directions: str) -> int:
    """Return this host's "tx" or "rx" bytes so far, once all ranks are here. Collective."""
    dist.barrier()
    counters = Path("/sys/class/net", _LINK, "statistics")
    return sum(int((counters / f"{each}_bytes").read_text()) for each in directions)
