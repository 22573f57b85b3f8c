"""Sending the FP32 values of a buffer as 16 bits each."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from sharding.comm.transport import CommBuffer
from sharding.stages.state import CollectionState


class Sizes(NamedTuple):
    """Each rank's bytes of a buffer, and how many of them, at its start, are not FP32 values."""

    whole: list[int]
    raw: list[int]

    @property
    def narrowed(self) -> list[int]:
        return [(whole + raw) // 2 for whole, raw in zip(*self, strict=True)]


def pack_values(state: CollectionState, sizes: list[int]) -> CommBuffer:
    """Return an uninitialised send buffer for `send_values`."""
    context = state.context
    return (
        CommBuffer.private(context.buffers, sizes)
        if state.wire_dtype
        else context.results.new_buffer(sizes)
    )


def send_values(
    state: CollectionState,
    send_buffer: CommBuffer,
    sent: Sizes,
    received: Sizes,
    tag: int,
    what: str,
) -> Callable[[], CommBuffer]:
    """Begin an exchange in the collection's wire type, and return what waits. Collective."""
    transport, dtype = state.context.results, state.wire_dtype
    if dtype is None:
        return transport.send(send_buffer, received.whole, tag, what)
    narrow = transport.new_buffer(sent.narrowed)
    _convert(send_buffer, torch.float32, narrow, dtype, sent.raw)
    wait = transport.send(narrow, received.narrowed, tag, what)
    if state.routing.has_replicas:
        # This rank's replicas read their gradients in the send buffer, and must match the others.
        _convert(narrow, dtype, send_buffer, torch.float32, sent.raw)

    def finish() -> CommBuffer:
        recv_buffer = CommBuffer.private(state.context.buffers, received.whole)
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
