"""The one collective beneath every stage: an all-to-all of bytes."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from sharding.errors import ExchangeError
from sharding.stages.scheduling import Escort

T = TypeVar("T")
# With a core a rank, a small step took 3.3 ms when its exchanges were slept on, 2.3 ms when they
# were polled for 1 ms, and 2.15 ms from 3 ms on.
_POLL_S = 0.003
STAGE_RULE = (
    "Every rank must call the same collections in the same order, and all or none must call "
    "backward; for ranks with different numbers of batches use sharding.pad_batches"
)


class Pending(Generic[T]):
    """A result on its way. Every rank must wait for its pending results in the same order."""

    def __init__(self, finish: Callable[[], T]) -> None:
        self._finish: Callable[[], T] | None = finish
        self._result: list[T] = []

    def wait(self) -> T:
        """Return the result, or raise the call's error. Waiting again returns the same result."""
        if self._finish is not None:
            finish, self._finish = self._finish, None
            self._result.append(finish())
        if not self._result:
            raise RuntimeError("this call has already failed; make a new one")
        return self._result[0]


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
        """Note a collective that has been issued."""
        self._latest = group, work


@dataclass(frozen=True, slots=True)
class Exchange:
    """All-to-all over one process group. A world of one has no group, and nothing to exchange.

    Attributes:
        escort: The group's threads, if its messages are too short to be worth another core.
        is_stream_ordered: Whether waiting holds up only a CUDA stream, and never the host.
        order: Shared with the exchanges that this one must not overlap.
    """

    group: dist.ProcessGroup | None
    escort: Escort | None = field(default=None, kw_only=True)
    is_stream_ordered: bool = field(default=False, kw_only=True)
    order: LaunchOrder | None = field(default=None, kw_only=True)

    def start(
        self, outbox: Tensor, out_bytes: list[int], inbox: Tensor, in_bytes: list[int], what: str
    ) -> Callable[[], None]:
        """Begin to exchange the bytes of contiguous tensors; return the function that waits."""
        if self.group is None:
            return lambda: None
        if self.escort:
            self.escort.follow()
        try:
            if self.order:
                self.order.before(self.group)
            work = self.group.alltoall_base(as_bytes(inbox), as_bytes(outbox), in_bytes, out_bytes)
        except RuntimeError as error:
            raise failure(what, error) from error
        if self.order:
            self.order.after(self.group, work)

        def wait() -> None:
            if inbox.is_cpu:
                _poll(work)
            try:
                work.wait()
            except RuntimeError as error:
                raise failure(what, error) from error

        return wait


def _poll(work: dist.Work) -> None:
    """Wait a little while without sleeping, offering the core to Gloo's threads."""
    if hasattr(os, "sched_yield"):
        deadline = time.perf_counter() + _POLL_S
        while not work.is_completed() and time.perf_counter() < deadline:
            os.sched_yield()


def as_bytes(tensor: Tensor) -> Tensor:
    """Return a flat uint8 view of a contiguous tensor. Gloo refuses some other types."""
    if tensor.dtype is torch.uint8 and tensor.dim() == 1:
        return tensor
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def failure(what: str, error: Exception, rule: str = STAGE_RULE) -> ExchangeError:
    """Return the error for a collective that did not complete."""
    return ExchangeError(
        f"{what} failed: a rank has died, or did not arrive within the timeout. {rule}. "
        f"The cause: {error}"
    )
