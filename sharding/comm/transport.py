"""The seam between the stages and the ways of moving bytes, and its forms within one process.

Every exchange is an all-to-all of bytes. `what`, wherever it is an argument, names the caller's
operation in an error.
"""

from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Generic, Self, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from sharding.base.errors import ExchangeError
from sharding.kernels.jobs import Ints
from sharding.kernels.memory import Buffers

T = TypeVar("T")
STAGE_RULE = (
    "Every rank must call the same collections in the same order, and all or none must call "
    "backward; for ranks with different numbers of batches use sharding.pad_batches"
)


class Awaitable(Generic[T]):
    """The result of an asynchronous call. Every rank must wait for these in the same order."""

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


class Lease:
    """One exchange of a send buffer, from `Transport.offer` on.

    Attributes:
        header: int64 words that the other ranks' transports need. They mean nothing to the caller.
    """

    __slots__ = ("__weakref__", "header")

    def __init__(self, header: Sequence[int] = ()) -> None:
        self.header = header


class CommBuffer:
    """Some bytes for each rank, or from each rank. They are valid while this object is alive.

    Attributes:
        tensors: For each rank, the uint8 tensor in which its part lies, from `starts[rank]` on.
        places: The address of each rank's part.
        lease: Where the parts are still in the senders' memory, keeps them from being reused.
    """

    __slots__ = ("lease", "places", "sizes", "starts", "tensors")

    def __init__(
        self, tensors: Sequence[Tensor], starts: list[int], sizes: list[int], places: Ints
    ) -> None:
        self.tensors, self.starts, self.sizes, self.places = tensors, starts, sizes, places
        self.lease: Lease | None = None

    @classmethod
    def within(cls, tensor: Tensor, sizes: list[int]) -> Self:
        """Return the buffer whose parts follow each other from the start of `tensor`."""
        starts, address = [0, *accumulate(sizes[:-1])], tensor.data_ptr()
        return cls([tensor] * len(sizes), starts, sizes, np.array([address + s for s in starts]))

    @classmethod
    def private(cls, buffers: Buffers, sizes: list[int]) -> Self:
        """Return an uninitialised buffer in this process's own memory."""
        return cls.within(buffers.take((sum(sizes),), torch.uint8), sizes)

    @property
    def whole(self) -> Tensor:
        """All parts of a buffer that `within` made."""
        tensor, size = self.tensors[0], sum(self.sizes)
        return tensor if tensor.numel() == size else tensor[:size]

    def part(self, rank: int, size: int | None = None) -> Tensor:
        """Return one rank's part, or its first `size` bytes."""
        start = self.starts[rank]
        return self.tensors[rank][start : start + (self.sizes[rank] if size is None else size)]


class Transport(ABC):
    """Moves bytes among the ranks. A new form needs `all_to_all`, and for broadcasts a `group`.

    For a large payload, fill a `new_buffer` and `send` it, which lets a transport avoid the copy.
    A caller that is about to exchange a header anyway can save a round trip: `offer` the buffer,
    append the lease's words to that header, and give `fetch` the words that come back.

    Attributes:
        group: The process group that carries the messages, if there is one.
        is_stream_ordered: Whether waiting blocks only a CUDA stream, and never the host.
        overlaps: Whether payloads travel while the caller works on. Waiting then needs nothing
            more of the other ranks.
        lease_words: The length of a lease's header.
    """

    group: dist.ProcessGroup | None = None
    is_stream_ordered = overlaps = False
    lease_words = 0

    def __init__(self, buffers: Buffers) -> None:
        self._buffers = buffers

    @abstractmethod
    def all_to_all(
        self, send: Tensor, send_bytes: list[int], recv: Tensor, recv_bytes: list[int], what: str
    ) -> Callable[[], None]:
        """Begin to exchange the bytes of contiguous tensors; return what waits. Collective."""

    def new_buffer(self, sizes: list[int]) -> CommBuffer:
        """Return an uninitialised send buffer with a part of these bytes for each rank."""
        return CommBuffer.private(self._buffers, sizes)

    def send(
        self, buffer: CommBuffer, recv_bytes: list[int], tag: int, what: str
    ) -> Callable[[], CommBuffer]:
        """Begin an exchange; return the function that waits for the received buffer. Collective.

        Args:
            tag: Differs between exchanges that the ranks could confuse.
        """
        return self._copy(buffer, recv_bytes, what)

    def offer(self, buffer: CommBuffer | None, tag: int) -> Lease:
        """Do the first half of `send`. The buffer is `None` if this rank has none yet."""
        return Lease()

    def fetch(
        self, lease: Lease, buffer: CommBuffer, headers: Ints, recv_bytes: list[int], what: str
    ) -> Callable[[], CommBuffer]:
        """Do the second half, given the other ranks' lease headers, one a row. Collective."""
        return self._copy(buffer, recv_bytes, what)

    def withdraw(self, lease: Lease) -> None:  # noqa: B027
        """Take back an offer that no rank will fetch."""

    def _copy(
        self, buffer: CommBuffer, recv_bytes: list[int], what: str
    ) -> Callable[[], CommBuffer]:
        received = CommBuffer.private(self._buffers, recv_bytes)
        wait = self.all_to_all(buffer.whole, buffer.sizes, received.whole, recv_bytes, what)

        def finish() -> CommBuffer:
            wait()
            return received

        return finish


class SingleRankTransport(Transport):
    """For a world of one, where every buffer is empty and nothing is exchanged."""

    is_stream_ordered = True

    @cached_property
    def _empty(self) -> CommBuffer:
        return CommBuffer.private(self._buffers, [0])

    def all_to_all(
        self, send: Tensor, send_bytes: list[int], recv: Tensor, recv_bytes: list[int], what: str
    ) -> Callable[[], None]:
        return lambda: None

    def new_buffer(self, sizes: list[int]) -> CommBuffer:
        return self._empty

    def _copy(
        self, buffer: CommBuffer, recv_bytes: list[int], what: str
    ) -> Callable[[], CommBuffer]:
        return lambda: buffer


class LocalTransport(Transport):
    """Connects ranks that are all in one process, and that one thread runs in turn.

    Starting an exchange queues a rank's messages, and waiting copies those queued for it. So a rank
    may wait only once every rank with something for it has started.

    Args:
        queues: The messages by sender and receiver. All the ranks share it.
    """

    def __init__(
        self, buffers: Buffers, rank: int, queues: defaultdict[tuple[int, int], deque[Tensor]]
    ) -> None:
        super().__init__(buffers)
        self._rank, self._queues = rank, queues

    def all_to_all(
        self, send: Tensor, send_bytes: list[int], recv: Tensor, recv_bytes: list[int], what: str
    ) -> Callable[[], None]:
        for receiver, message in enumerate(as_bytes(send).split(send_bytes)):
            if send_bytes[receiver]:
                self._queues[self._rank, receiver].append(message)

        def wait() -> None:
            for sender, place in enumerate(as_bytes(recv).split(recv_bytes)):
                if recv_bytes[sender]:
                    place.copy_(self._queues[sender, self._rank].popleft())

        return wait


class CopyingTransport(Transport):
    """Exchanges tensors by copying them into another transport's buffers, and out again."""

    def __init__(self, inner: Transport, rank: int) -> None:
        self._inner, self._rank, self.group = inner, rank, inner.group

    def all_to_all(
        self, send: Tensor, send_bytes: list[int], recv: Tensor, recv_bytes: list[int], what: str
    ) -> Callable[[], None]:
        given, places = as_bytes(send).split(send_bytes), as_bytes(recv).split(recv_bytes)
        own, sent, received = self._rank, list(send_bytes), list(recv_bytes)
        sent[own] = received[own] = 0
        buffer, others = self._inner.new_buffer(sent), [n for n in range(len(sent)) if n != own]
        for rank in others:
            buffer.part(rank).copy_(given[rank])
        wait = self._inner.send(buffer, received, 0, what)
        places[own].copy_(given[own])

        def finish() -> None:
            found = wait()
            for rank in others:
                places[rank].copy_(found.part(rank))

        return finish


def as_bytes(tensor: Tensor) -> Tensor:
    """Return a flat uint8 view of a contiguous tensor. Gloo refuses some other types."""
    if tensor.dtype is torch.uint8 and tensor.dim() == 1:
        return tensor
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def exchange_error(what: str, error: Exception, rule: str = STAGE_RULE) -> ExchangeError:
    """Return the error for a collective that did not complete."""
    return ExchangeError(
        f"{what} failed: a rank has died, or did not arrive within the timeout. {rule}. "
        f"The cause: {error}"
    )


def out_of_step_error(what: str, rank: int, other: int) -> ExchangeError:
    """Return the error for a message that belongs to another exchange."""
    return ExchangeError(
        f"{what} failed: ranks {rank} and {other} are in different exchanges. {STAGE_RULE}"
    )
