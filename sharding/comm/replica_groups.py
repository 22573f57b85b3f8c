"""A job's ranks as replica groups, and the transport within one of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from torch import Tensor

from sharding.comm.transport import CommBuffer, Lease, Transport
from sharding.kernels.jobs import Ints

T = TypeVar("T")


@dataclass(frozen=True, slots=True, eq=False)
class ReplicaGroups:
    """Equal runs of neighbouring ranks, as one rank sees them. Each run holds all tables.

    Attributes:
        ranks: Those of this rank's group.
        copies: The rank of each group that holds what this one does.
        ids: Carries requests within the group, and `results` all else. Their sizes list every rank
            of the job.
        across: Connects the `copies`, and its sizes list only those.
    """

    ranks: range
    copies: range
    ids: Transport
    results: Transport
    across: Transport

    @property
    def count(self) -> int:
        """The number of groups."""
        return len(self.copies)


class GroupTransport(Transport):
    """The transport of some neighbouring ranks, for callers that list all the job's ranks.

    The parts for the others must be empty.
    """

    def __init__(self, inner: Transport, ranks: range, world_size: int) -> None:
        self._inner, self._own = inner, slice(ranks.start, ranks.stop)
        self._before, self._after = ranks.start, world_size - ranks.stop
        self.group, self.is_stream_ordered = inner.group, inner.is_stream_ordered
        self.overlaps, self.lease_words = inner.overlaps, inner.lease_words

    def all_to_all(
        self, send: Tensor, send_bytes: list[int], recv: Tensor, recv_bytes: list[int], what: str
    ) -> Callable[[], None]:
        own = self._own
        return self._inner.all_to_all(send, send_bytes[own], recv, recv_bytes[own], what)

    def new_buffer(self, sizes: list[int]) -> CommBuffer:
        return self._widened(self._inner.new_buffer(sizes[self._own]))

    def send(
        self, buffer: CommBuffer, recv_bytes: list[int], tag: int, what: str
    ) -> Callable[[], CommBuffer]:
        wait = self._inner.send(self._narrowed(buffer), recv_bytes[self._own], tag, what)
        return lambda: self._widened(wait())

    def offer(self, buffer: CommBuffer | None, tag: int) -> Lease:
        return self._inner.offer(buffer and self._narrowed(buffer), tag)

    def fetch(
        self, lease: Lease, buffer: CommBuffer, headers: Ints, recv_bytes: list[int], what: str
    ) -> Callable[[], CommBuffer]:
        own, peers = self._own, headers[self._own.start : self._own.stop - 1]
        wait = self._inner.fetch(lease, self._narrowed(buffer), peers, recv_bytes[own], what)
        return lambda: self._widened(wait())

    def withdraw(self, lease: Lease) -> None:
        self._inner.withdraw(lease)

    def _narrowed(self, buffer: CommBuffer) -> CommBuffer:
        own = self._own
        parts = buffer.tensors[own], buffer.starts[own], buffer.sizes[own], buffer.places[own]
        return CommBuffer(*parts)

    def _widened(self, buffer: CommBuffer) -> CommBuffer:
        """Return the buffer with an empty part for each other rank, where the first part begins."""

        def padded(values: Sequence[T], filler: T) -> list[T]:
            return [*[filler] * self._before, *values, *[filler] * self._after]

        places = buffer.places.tolist()
        wide = CommBuffer(
            padded(buffer.tensors, buffer.tensors[0]),
            padded(buffer.starts, buffer.starts[0]),
            padded(buffer.sizes, 0),
            np.array(padded(places, places[0])),
        )
        wide.lease = buffer.lease
        return wide
