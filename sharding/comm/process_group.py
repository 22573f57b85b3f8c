"""The transport through a `torch.distributed` process group, and making such groups."""

import os
import secrets
import time
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sharding.base.torch_compat import naming_groups, without_splitting
from sharding.comm.affinity import ThreadPinner
from sharding.comm.failures import group_error
from sharding.comm.objects import gather
from sharding.comm.transport import Transport, as_bytes
from sharding.kernels.memory import Buffers

# With a core a rank, a small step took 3.3 ms when its exchanges were slept on, 2.3 ms when they
# were polled for 1 ms, and 2.15 ms from 3 ms on.
_POLL_S = 0.003


class LaunchOrder:
    """Makes the collectives of several NCCL groups run one after the other, as they were issued.

    If two overlap, the GPUs may start them in different orders, and wait for each other for ever.
    """

    def __init__(self) -> None:
        self._latest: tuple[dist.ProcessGroup, dist.Work] | None = None

    def before(self, group: dist.ProcessGroup | None) -> None:
        """Make the current stream wait for any other group's latest collective."""
        if self._latest and self._latest[0] is not group:
            self._latest[1].wait()

    def after(self, group: dist.ProcessGroup, work: dist.Work) -> None:
        """Record a collective that has been issued."""
        self._latest = group, work


class ProcessGroupTransport(Transport):
    """All-to-all over one process group.

    Args:
        buffers: Where `new_buffer` and `send` take memory. The default is on CPU.
        pinner: Has the group's threads, if its messages are too short to be worth another core.
        order: Shared with the transports that this one must not overlap.
    """

    group: dist.ProcessGroup

    def __init__(
        self,
        group: dist.ProcessGroup,
        buffers: Buffers | None = None,
        *,
        pinner: ThreadPinner | None = None,
        is_stream_ordered: bool = False,
        order: LaunchOrder | None = None,
    ) -> None:
        super().__init__(buffers or Buffers(torch.device("cpu")))
        self.group, self.is_stream_ordered, self.order = group, is_stream_ordered, order
        self._pinner = pinner

    def all_to_all(
        self, send: Tensor, send_bytes: list[int], recv: Tensor, recv_bytes: list[int], what: str
    ) -> Callable[[], None]:
        if self._pinner:
            self._pinner.pin_to_current_core()
        try:
            if self.order:
                self.order.before(self.group)
            work = dist.all_to_all_single(
                as_bytes(recv), as_bytes(send), recv_bytes, send_bytes, self.group, async_op=True
            )
        except RuntimeError as error:
            raise group_error(self.group, what, error) from error
        if self.order:
            self.order.after(self.group, work)

        def wait() -> None:
            if recv.is_cpu:
                _poll(work)
            try:
                work.wait()
            except RuntimeError as error:
                raise group_error(self.group, what, error) from error

        return wait


def _poll(work: dist.Work) -> None:
    """Wait a little while without sleeping, offering the core to Gloo's threads."""
    if hasattr(os, "sched_yield"):
        deadline = time.perf_counter() + _POLL_S
        while not work.is_completed() and time.perf_counter() < deadline:
            os.sched_yield()


def backends_of(group: dist.ProcessGroup | None) -> dict[str, str]:
    """Return the back end for each type of device, however the group's was spelt, or left out."""
    return dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))


def default_device_type(group: dist.ProcessGroup | None) -> str:
    """Return "cuda" if the group has NCCL, and otherwise "cpu". `None` is all the job's ranks."""
    return "cuda" if backends_of(group).get("cuda") == "nccl" else "cpu"


def duplicate_group(
    parent: dist.ProcessGroup, backend: str, timeout: timedelta, members: range | None = None
) -> dist.ProcessGroup:
    """Return another group of the parent's ranks, in their order. Only they call it. Collective.

    Args:
        members: The parent's ranks in this one's group, if the parent is split into several.
    """
    ranks = dist.get_process_group_ranks(parent)
    ranks = [ranks[member] for member in members] if members else ranks
    is_part = len(ranks) < dist.get_world_size()
    # The versions of torch that lack this option make no unsorted group with `new_group`.
    order: dict[str, Any] = {} if ranks == sorted(ranks) else {"sort_ranks": False}
    with ExitStack() as stack:
        if is_part:
            name = gather(parent, secrets.token_hex(16), "wrapping")[0]
            stack.enter_context(naming_groups(f"{name}{ranks[0]}"))
            stack.enter_context(without_splitting())
        return dist.new_group(ranks, timeout, backend, use_local_synchronization=is_part, **order)
