"""Memory that the ranks of one host can all read.

A segment is a Linux memory file. It has no name in any folder, so it goes with the last process
that maps it, however that ends, and a small `/dev/shm` does not limit it.
"""

import mmap
import os
import secrets
import weakref
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from sharding.stages.sharing import gather, together

LIMIT_VARIABLE = "SHARDWISE_SHARED_MIB"
_DEFAULT_MIB = 1024


class _Card(NamedTuple):
    """Where another process finds a segment, and the random name by which it knows it."""

    path: str
    name: str
    network: str


class Segment:
    """This rank's segment. Only the blocks in use take up memory."""

    def __init__(self, size: int) -> None:
        file = os.memfd_create(f"shardwise-{secrets.token_hex(16)}")
        weakref.finalize(self, os.close, file)
        os.ftruncate(file, size)
        self._file, self._map = file, mmap.mmap(file, size)
        self._blocks: list[tuple[int, int, weakref.ref[NDArray[np.uint8]]]] = []
        self.tensor = torch.frombuffer(self._map, dtype=torch.uint8)
        path = f"/proc/{os.getpid()}/fd/{file}"
        self.card = _Card(path, os.readlink(path), os.readlink("/proc/self/ns/net"))

    def allocate(self, size: int) -> NDArray[np.uint8]:
        """Return a block, which is in use until the array dies, or raise `MemoryError`."""
        self.give_back()
        size, start, index = size + -size % mmap.PAGESIZE, 0, 0
        while index < len(self._blocks) and self._blocks[index][0] - start < size:
            start, index = self._blocks[index][1], index + 1
        if start + size > len(self._map):
            raise MemoryError(f"its {len(self._map) >> 20} MiB are used up")
        try:
            # Touching a page that the system cannot supply would be a bus error.
            os.posix_fallocate(self._file, start, size)
        except OSError as error:
            raise MemoryError(error.strerror) from error
        block = np.frombuffer(self._map, np.uint8, size, start)
        self._blocks.insert(index, (start, start + size, weakref.ref(block)))
        return block

    def give_back(self) -> None:
        """Return the memory of dead blocks. A finalizer would do it in forked children too."""
        for entry in [entry for entry in self._blocks if entry[2]() is None]:
            self._blocks = [other for other in self._blocks if other is not entry]
            with suppress(OSError):
                self._map.madvise(mmap.MADV_REMOVE, entry[0], entry[1] - entry[0])


def join_segments(group: dist.ProcessGroup) -> tuple[Segment, list[Tensor]] | None:
    """Return this rank's segment and every rank's bytes, or on all ranks `None`. Collective.

    Ranks in different network namespaces count as being on different hosts.
    """
    size, own, tensors = together(group, _limit_bytes, "wrapping"), None, None
    if size and hasattr(os, "memfd_create"):
        with suppress(OSError, OverflowError):
            own = Segment(size)
    cards = gather(group, own and own.card, "wrapping")
    if own and all(card and card.network == own.card.network for card in cards):
        with suppress(OSError):
            tensors = [own.tensor if card == own.card else _open(card) for card in cards if card]
    is_joined = all(gather(group, tensors is not None, "wrapping"))
    return (own, tensors) if is_joined and own and tensors else None


def _open(card: _Card) -> Tensor:
    # On another host, the same path leads to some other process's file.
    if os.readlink(card.path) != card.name:
        raise FileNotFoundError(card.path)
    with open(card.path, "r+b", buffering=0) as file:
        return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)


def _limit_bytes() -> int:
    text = os.environ.get(LIMIT_VARIABLE) or str(_DEFAULT_MIB)
    if not text.isdecimal():
        raise ValueError(
            f"{LIMIT_VARIABLE} must be a whole number of MiB, or 0 to share no memory, got {text!r}"
        )
    return int(text) * 2**20
