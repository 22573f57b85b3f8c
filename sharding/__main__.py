"""Print the versions, devices and kernels in use: `python -m sharding`."""

import argparse
import os
import platform
import shutil

import torch
import torch.distributed as dist

from planner.arguments import one_line_errors
from planner.spec.errors import format_bytes
from sharding.adapters.installation import fbgemm_problem, version_of_package
from sharding.check import run_check
from sharding.kernels import is_device_path, select_backend
from sharding.parallel.planning import device_memory_bytes

_PACKAGES = ("shardwise", "torch", "numpy", "numba", "triton", "scipy", "torchrec")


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
        # Triton runs on CPU only in its interpreter, which a host with GPUs has no use for.
        is_unused = bool(gpus) and device.type == "cpu" and is_device_path(device)
        kernels = "no" if is_unused else select_backend(device).name
        facts[str(device)] = (
            f"{name}, {format_bytes(device_memory_bytes(device))}, {kernels} kernels"
        )
    return facts


def main() -> None:
    """Print one fact a line, and with `--check` the verdict."""
    parser = argparse.ArgumentParser(prog="python -m sharding", description=__doc__)
    parser.add_argument(
        "--check",
        action="store_true",
        help="also train and serve a small model under every layout, and compare it with plain "
        "PyTorch; run it under torchrun to check several ranks",
    )
    options = parser.parse_args()
    with one_line_errors(ValueError):
        facts = describe_installation()
    for heading, fact in facts.items() if os.environ.get("RANK", "0") == "0" else ():
        print(f"{heading:14}{fact}", flush=True)
    if options.check and not run_check():
        raise SystemExit(1)


if __name__ == "__main__":
    main()
