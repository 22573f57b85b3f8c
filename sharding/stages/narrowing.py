"""Sending the FP32 values of a box as 16 bits each."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from sharding.stages.post import Box
from sharding.stages.site import Site


class Sizes(NamedTuple):
    """Each rank's bytes of a box, and how many of them, at its start, are not FP32 values."""

    whole: list[int]
    raw: list[int]

    @property
    def narrowed(self) -> list[int]:
        return [(whole + raw) // 2 for whole, raw in zip(*self, strict=True)]


def pack_values(site: Site, sizes: list[int]) -> Box:
    """Return an uninitialised outbox for `send_values`."""
    peers = site.peers
    return Box.private(peers.buffers, sizes) if site.wire_dtype else peers.result_post.pack(sizes)


def send_values(
    site: Site, outbox: Box, sent: Sizes, received: Sizes, tag: int, what: str
) -> Callable[[], Box]:
    """Begin an exchange in the site's wire type; return the function that waits. Collective."""
    post, dtype = site.peers.result_post, site.wire_dtype
    if dtype is None:
        return post.send(outbox, received.whole, tag, what)
    narrow = post.pack(sent.narrowed)
    _convert(outbox, torch.float32, narrow, dtype, sent.raw)
    wait = post.send(narrow, received.narrowed, tag, what)
    if site.routing.has_replicas:
        # This rank's replicas take their gradients from the outbox, and must get what others do.
        _convert(narrow, dtype, outbox, torch.float32, sent.raw)

    def finish() -> Box:
        inbox = Box.private(site.peers.buffers, received.whole)
        _convert(wait(), dtype, inbox, torch.float32, received.raw)
        return inbox

    return finish


def _convert(source: Box, old: torch.dtype, target: Box, new: torch.dtype, raw: list[int]) -> None:
    for rank, kept in enumerate(raw):
        given, made = source.part(rank), target.part(rank)
        if kept:
            made[:kept] = given[:kept]
        if len(given) > kept:
            made[kept:].view(new).copy_(given[kept:].view(old))
