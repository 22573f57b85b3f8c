"""The one collective beneath every stage: an all-to-all of bytes."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from sharding.errors import ExchangeError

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


@dataclass(frozen=True, slots=True)
class Exchange:
    """All-to-all over one process group. A world of one has no group, and nothing to exchange."""

    group: dist.ProcessGroup | None

    def start(
        self, outbox: Tensor, out_bytes: list[int], inbox: Tensor, in_bytes: list[int], what: str
    ) -> Callable[[], None]:
        """Begin to exchange the bytes of contiguous tensors; return the function that waits."""
        if self.group is None:
            return lambda: None
        try:
            work = dist.all_to_all_single(
                as_bytes(inbox),
                as_bytes(outbox),
                in_bytes,
                out_bytes,
                group=self.group,
                async_op=True,
            )
        except RuntimeError as error:
            raise failure(what, error) from error

        def wait() -> None:
            if inbox.is_cpu:
                _poll(work)
            try:
                work.wait()
            except RuntimeError as error:
                raise failure(what, error) from error

        return wait


@contextmanager
def patient_threads() -> Iterator[None]:
    """Make the threads that start in the block wait for a core, rather than seize one.

    With every core busy, a Gloo thread that interrupts the holder of its lock spins for a whole
    time slice: between bursts of work a small exchange averaged 0.6 ms, and with this 0.15 ms.
    """
    with ExitStack() as undo:
        with suppress(AttributeError, OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                # A thread inherits the policy of the one that starts it.
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                undo.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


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
