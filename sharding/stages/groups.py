"""Reading a process group's back ends, and making more groups of the same ranks."""

from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from sharding.stages.sharing import gather
from sharding.torch_private import group_count, without_splitting


def backends_of(group: dist.ProcessGroup | None) -> dict[str, str]:
    """Return the back end for each type of device, however the group's was spelt, or left out."""
    return dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))


def default_device_type(group: dist.ProcessGroup | None) -> str:
    """Return "cuda" if the group has NCCL, and otherwise "cpu". `None` is all the job's ranks."""
    return "cuda" if backends_of(group).get("cuda") == "nccl" else "cpu"


def on_device(device: torch.device) -> AbstractContextManager[Any]:
    """Return the context in which NCCL carries Python objects through `device`."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def new_twin(parent: dist.ProcessGroup, backend: str, timeout: timedelta) -> dist.ProcessGroup:
    """Return another group of the parent's ranks, in their order. Only they call it. Collective."""
    ranks, is_part = dist.get_process_group_ranks(parent), parent.size() < dist.get_world_size()
    # torch names a group that only its members make by that count, and would wait for ever.
    if is_part and len(set(counts := gather(parent, group_count(), "wrapping"))) > 1:
        raise ValueError(
            f"ranks {ranks} are in {counts} process groups, and torch lets only ranks in equally "
            f"many make groups among themselves; split the world into groups that do not overlap, "
            f"and wrap on every one"
        )
    # The versions of torch that lack this option make no unsorted group with `new_group`.
    order: dict[str, Any] = {} if ranks == sorted(ranks) else {"sort_ranks": False}
    with without_splitting() if is_part else nullcontext():
        return dist.new_group(ranks, timeout, backend, use_local_synchronization=is_part, **order)
