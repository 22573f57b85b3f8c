"""The exchange among ranks that are all in one process, and that one thread runs in turn."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import Tensor

from sharding.kernels.memory import Buffers
from sharding.stages.exchange import Exchange, as_bytes
from sharding.stages.peers import Peers
from sharding.stages.post import Post

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Mailbox(Exchange):
    """Starting posts a rank's messages, and waiting copies those posted to it.

    So a rank may wait only once every rank with something for it has started.
    """

    rank: int
    posted: defaultdict[tuple[int, int], deque[Tensor]] = field(repr=False)

    def start(
        self, outbox: Tensor, out_bytes: list[int], inbox: Tensor, in_bytes: list[int], what: str
    ) -> Callable[[], None]:
        for receiver, message in enumerate(as_bytes(outbox).split(out_bytes)):
            if out_bytes[receiver]:
                self.posted[self.rank, receiver].append(message)

        def wait() -> None:
            for sender, place in enumerate(as_bytes(inbox).split(in_bytes)):
                if in_bytes[sender]:
                    place.copy_(self.posted[sender, self.rank].popleft())

        return wait


class LocalPeers(Peers):
    """One of the ranks in this process. Only rank 0 has a batch, so only it can fail."""

    def gather(self, value: T, what: str) -> list[T]:
        return [value]


def local_peers(devices: Sequence[torch.device], buffers: Sequence[Buffers] = ()) -> list[Peers]:
    """Return a rank on each device, with any `buffers`, joined by mailboxes of their own."""
    posted: defaultdict[tuple[int, int], deque[Tensor]] = defaultdict(deque)
    everyone: list[Peers] = [LocalPeers(None, device, None) for device in devices]
    for rank, peers in enumerate(everyone):
        peers.rank, peers.world_size = rank, len(devices)
        peers.sizes = peers.results = Mailbox(None, rank, posted)
        peers.buffers = buffers[rank] if buffers else peers.buffers
        peers.id_post = peers.result_post = Post(peers.sizes, peers.buffers)
        peers.most_tiles = [0] * len(devices)
    return everyone
