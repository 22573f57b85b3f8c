"""Sending a buffer's FP32 values, as they are or as 16 bits each."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from sharding.comm.transport import CommBuffer, Transport
from sharding.kernels.memory import Buffers


class Sizes(NamedTuple):
    """Each rank's bytes of a buffer, and how many of them, at its start, are not FP32 values."""

    whole: list[int]
    raw: list[int]

    @property
    def narrowed(self) -> list[int]:
        return [(whole + raw) // 2 for whole, raw in zip(*self, strict=True)]


@dataclass(frozen=True, slots=True)
class Wire:
    """A transport for results and gradients, and the 16-bit type, if any, in which they travel.

    Attributes:
        has_copies: Whether this rank reads what it sends, and so must round as the others do.
    """

    transport: Transport
    buffers: Buffers
    dtype: torch.dtype | None
    has_copies: bool

    def new_buffer(self, sizes: list[int]) -> CommBuffer:
        """Return an uninitialised send buffer."""
        if self.dtype:
            return CommBuffer.private(self.buffers, sizes)
        return self.transport.new_buffer(sizes)

    def send(
        self, send_buffer: CommBuffer, sent: Sizes, received: Sizes, tag: int, what: str
    ) -> Callable[[], CommBuffer]:
        """Begin an exchange, and return what waits. Collective."""
        transport, dtype = self.transport, self.dtype
        if dtype is None:
            return transport.send(send_buffer, received.whole, tag, what)
        narrow = transport.new_buffer(sent.narrowed)
        _convert(send_buffer, torch.float32, narrow, dtype, sent.raw)
        wait = transport.send(narrow, received.narrowed, tag, what)
        if self.has_copies:
            _convert(narrow, dtype, send_buffer, torch.float32, sent.raw)

        def finish() -> CommBuffer:
            recv_buffer = CommBuffer.private(self.buffers, received.whole)
            _convert(wait(), dtype, recv_buffer, torch.float32, received.raw)
            return recv_buffer

        return finish


def _convert(
    source: CommBuffer, old: torch.dtype, target: CommBuffer, new: torch.dtype, raw: list[int]
) -> None:
    for rank, kept in enumerate(raw):
        given, made = source.part(rank), target.part(rank)
        if kept:
            made[:kept] = given[:kept]
        if len(given) > kept:
            made[kept:].view(new).copy_(given[kept:].view(old))
