"""`python -m sharding --check`: whether this machine trains and serves as plain PyTorch does."""

import os
import time
from datetime import timedelta

import torch
import torch.distributed as dist

from sharding.check.cases import list_cases
from sharding.comm.objects import gather
from sharding.kernels import select_backend

# Far longer than the slowest rank takes to compile its kernels.
_TIMEOUT = timedelta(minutes=5)


def run_check() -> bool:
    """Run every case, on the ranks that `torchrun` started if it did. Return whether all passed."""
    gpus, local_ranks = torch.cuda.device_count(), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if 0 < gpus < local_ranks:
        raise SystemExit(
            f"error: this host has {local_ranks} ranks and {gpus} GPUs; start at most {gpus}, or "
            f"set CUDA_VISIBLE_DEVICES= to check the CPU"
        )
    device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if gpus else "cpu")
    if gpus:
        torch.cuda.set_device(device)
    if "RANK" not in os.environ:
        return _run_cases(device, None, "1 rank")
    dist.init_process_group(backend := "nccl" if gpus else "gloo", timeout=_TIMEOUT)
    ranks = dist.get_world_size()
    passed = _run_cases(device, dist.group.WORLD, f"{ranks} rank{'s' * (ranks > 1)} over {backend}")
    dist.destroy_process_group()
    return passed


def _run_cases(device: torch.device, group: dist.ProcessGroup | None, ranks: str) -> bool:
    rank, start, failed = 0 if group is None else group.rank(), time.monotonic(), []

    def say(text: str) -> None:
        if rank == 0:
            print(text, flush=True)

    kernels = " and ".join(sorted(set(gather(group, select_backend(device).name, "the check"))))
    where = f"{ranks} on {device.type}, with the {kernels} kernels"
    say(f"\nChecking {where}. The first cases also compile them.")
    for name, case in (cases := list_cases(device)).items():
        try:
            own = case()
        except Exception:
            # The other ranks may be inside a collective, so this one cannot tell them.
            print(f"\nFAILED: rank {rank} raised in {name!r}, on {where}.", flush=True)
            raise
        everyone = enumerate(gather(group, own, "the check"))
        problems = [f"on rank {number}, {each[0]}" for number, each in everyone if each]
        say(
            f"  {'FAILED' if problems else 'ok':8}{name}"
            + "".join(f"\n{'':10}{p}" for p in problems)
        )
        failed += [name] * bool(problems)
    took = f"{where}, in {time.monotonic() - start:.0f} s"
    if not failed:
        say(f"\nPASSED: all {len(cases)} cases equal plain PyTorch. {took}.")
        return True
    say(
        f"\nFAILED: {len(failed)} of {len(cases)} cases differ from plain PyTorch. {took}. Do not "
        f"train with this set-up; SHARDWISE_KERNELS=torch shows whether the kernels are the cause."
    )
    return False
