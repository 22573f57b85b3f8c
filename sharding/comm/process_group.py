"""The transport through a `torch.distributed` process group, and making such groups."""

import os
import secrets
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sharding.base.torch_compat import naming_groups, timeout_of, without_splitting
from sharding.comm.failures import group_error
from sharding.comm.objects import gather
from sharding.comm.transport import Transport, as_bytes
from sharding.kernels.memory import Buffers

# With a core a rank, a small step took 3.3 ms when its exchanges were slept on, 2.3 ms when they
# were polled for 1 ms, and 2.15 ms from 3 ms on.
_POLL_S = 0.003
# With every core busy, sending from rank to rank took 1 ms longer. At 1 Gbit/s these bytes take 2.
_LARGE_BYTES = 2**18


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
        order: Shared with the transports that this one must not overlap.
    """

    group: dist.ProcessGroup
    overlaps = True

    def __init__(
        self,
        group: dist.ProcessGroup,
        buffers: Buffers | None = None,
        *,
        is_stream_ordered: bool = False,
        order: LaunchOrder | None = None,
    ) -> None:
        super().__init__(buffers or Buffers(torch.device("cpu")))
        self.group, self.is_stream_ordered, self.order = group, is_stream_ordered, order

    def all_to_all(
        self, send: Tensor, send_bytes: list[int], recv: Tensor, recv_bytes: list[int], what: str
    ) -> Callable[[], None]:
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


class GlooTransport(ProcessGroupTransport):
    """On CPU, sends large parts from rank to rank, with every receive posted before any send.

    Gloo's all-to-all sends first. A late rank's word that it is ready to receive then waits behind
    its payload, so the two directions of a link take turns.
    """

    def __init__(self, group: dist.ProcessGroup, buffers: Buffers | None = None) -> None:
        super().__init__(group, buffers)
        self._exchanges = 0
        # Gloo stalls on a message whose work has been dropped, as an abandoned call's would be.
        self._pending: deque[tuple[int, dist.Work]] = deque()

    def all_to_all(
        self, send: Tensor, send_bytes: list[int], recv: Tensor, recv_bytes: list[int], what: str
    ) -> Callable[[], None]:
        group, number, own = self.group, self._exchanges, self.group.rank()
        self._exchanges += 1
        least = enumerate(map(min, send_bytes, recv_bytes))
        if not (large := [rank for rank, size in least if size >= _LARGE_BYTES and rank != own]):
            return super().all_to_all(send, send_bytes, recv, recv_bytes, what)
        given, places = as_bytes(send).split(send_bytes), as_bytes(recv).split(recv_bytes)
        sent, kept = (
            [part[:0] if rank == own or rank in large else part for rank, part in enumerate(parts)]
            for parts in (given, places)
        )
        sizes, rest = list(map(len, kept)), torch.cat(kept)
        wait_for_rest = super().all_to_all(torch.cat(sent), list(map(len, sent)), rest, sizes, what)
        try:
            for start, parts in ((group.recv, places), (group.send, given)):
                works = (start([parts[rank]], rank, number % 2**30) for rank in large)
                self._pending += ((number, work) for work in works)
        except RuntimeError as error:
            raise group_error(group, what, error) from error
        places[own].copy_(given[own])

        def wait() -> None:
            try:
                while self._pending and self._pending[0][0] <= number:
                    self._pending.popleft()[1].wait(timeout_of(group, recv.device))
            except RuntimeError as error:
                raise group_error(group, what, error) from error
            wait_for_rest()
            for place, part in zip(kept, rest.split(sizes), strict=True):
                place.copy_(part)

        return wait


def host_transport(group: dist.ProcessGroup, buffers: Buffers | None = None) -> Transport:
    """Return the transport for payloads on CPU."""
    is_gloo = backends_of(group).get("cpu") == "gloo"
    return (GlooTransport if is_gloo else ProcessGroupTransport)(group, buffers)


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
