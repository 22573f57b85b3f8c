"""Print the versions, devices and kernels in use: `python -m sharding`."""

import argparse
import platform
import shutil

import torch
import torch.distributed as dist

from planner.errors import format_bytes
from sharding.installation import fbgemm_problem, version_of_package
from sharding.kernels import reference, select_kernels
from sharding.wrapping.planning import device_memory_bytes

_PACKAGES = ("shardwise", "torch", "numpy", "numba", "scipy", "torchrec")


def describe_installation() -> dict[str, str]:
    """Return each fact under its heading."""
    facts = {"python": f"{platform.python_version()} on {platform.platform()}"}
    facts |= {name: version_of_package(name) or "not installed" for name in _PACKAGES}
    builds = {name: version_of_package(name) for name in ("fbgemm-gpu-cpu", "fbgemm-gpu")}
    found = ", ".join(f"{name} {version}" for name, version in builds.items() if version)
    facts["FBGEMM"] = fbgemm_problem() or (
        f"{found}, for TorchRec only" if found else "not installed"
    )
    backends = [b for b in ("gloo", "nccl") if dist.is_available() and dist.is_backend_available(b)]
    facts["backends"] = ", ".join(backends) or "none"
    facts["C++ compiler"] = shutil.which("g++") or shutil.which("clang++") or "none"
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    for device in (torch.device("cpu"), *gpus):
        name = (
            torch.cuda.get_device_name(device)
            if gpus and device in gpus
            else f"{torch.get_num_threads()} threads"
        )
        kernels = "torch" if select_kernels(device) is reference else "Numba"
        facts[str(device)] = (
            f"{name}, {format_bytes(device_memory_bytes(device))}, {kernels} kernels"
        )
    return facts


def main() -> None:
    """Print one fact a line."""
    argparse.ArgumentParser(prog="python -m sharding", description=__doc__).parse_args()
    for heading, fact in describe_installation().items():
        print(f"{heading:14}{fact}")


if __name__ == "__main__":
    main()
