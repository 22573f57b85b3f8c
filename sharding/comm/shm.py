"""Shared-memory transport: ranks on one host read each other's send buffers in place.

Only headers pass between them, through pipes, and all waiting is for them. A header says where its
sender's buffer is, and which of the earlier exchanges the sender may still read. A block is used
again only when no rank lists its exchange.
"""

import ctypes
import logging
import mmap
import os
import secrets
import socket
import sys
import weakref
from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress
from operator import add
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from sharding.comm.objects import gather, run_and_sync_errors
from sharding.comm.pipes import PipeTransport
from sharding.comm.process_group import host_transport
from sharding.comm.transport import CommBuffer, Lease, Transport, out_of_step_error
from sharding.kernels.jobs import Ints
from sharding.kernels.memory import POOLED_BYTES, Buffers

_MIB_VARIABLE = "SHARDWISE_SHARED_MIB"
_DEFAULT_MIB = 1024

# A header: its tag, the numbers of the exchanges in use, then where each rank's part begins and the
# last ends. The numbers ascend, and the last stands for all later ones too.
_HELD = 32
_TAG, _EDGES = 0, 1 + _HELD
_NOT_SHARED = -1
_MFD_CLOEXEC = 1


class _Address(NamedTuple):
    """Where another process finds a segment, and the random name that identifies it."""

    path: str
    name: str
    network: str


def _memory_file(name: str) -> int:
    """Return a new descriptor. conda-forge's Python is built without `os.memfd_create`."""
    create = sys.platform == "linux" and getattr(
        ctypes.CDLL(None, use_errno=True), "memfd_create", None
    )
    if not create:
        raise OSError("it needs Linux, and a C library with memfd_create")
    if (file := create(name.encode(), _MFD_CLOEXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), "memfd_create")
    return file


class Segment:
    """This rank's shared memory. Only the blocks in use take up memory.

    It is a Linux memory file. That has no name in any folder, so it goes with the last process that
    maps it, however that ends, and a small `/dev/shm` does not limit it.
    """

    def __init__(self, size: int) -> None:
        file = _memory_file(f"shardwise-{secrets.token_hex(16)}")
        weakref.finalize(self, os.close, file)
        os.ftruncate(file, size)
        self._file, self._map = file, mmap.mmap(file, size)
        self._blocks: list[tuple[int, int, weakref.ref[NDArray[np.uint8]]]] = []
        self.tensor = torch.frombuffer(self._map, dtype=torch.uint8)
        path = f"/proc/{os.getpid()}/fd/{file}"
        self.address = _Address(path, os.readlink(path), os.readlink("/proc/self/ns/net"))

    def allocate(self, size: int) -> NDArray[np.uint8]:
        """Return a block, which is in use until the array dies, or raise `MemoryError`."""
        self.free_dead_blocks()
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

    def free_dead_blocks(self) -> None:
        """Release the memory of dead blocks. A finalizer would do it in forked children too."""
        for entry in [entry for entry in self._blocks if entry[2]() is None]:
            self._blocks = [other for other in self._blocks if other is not entry]
            with suppress(OSError):
                self._map.madvise(mmap.MADV_REMOVE, entry[0], entry[1] - entry[0])


def map_segments(group: dist.ProcessGroup) -> tuple[Segment, list[Tensor]] | None:
    """Return this rank's segment and every rank's bytes, or on all ranks `None`. Collective.

    Ranks in different network namespaces count as being on different hosts.
    """
    size = run_and_sync_errors(group, _limit_bytes, "wrapping")
    own, tensors, problem = None, None, None
    try:
        own = Segment(size) if size else None
    except (OSError, OverflowError) as error:
        problem = f"rank {group.rank()} cannot make shared memory: {error}"
    addresses = gather(group, own and own.address, "wrapping")
    if own and all(each and each.network == own.address.network for each in addresses):
        try:
            tensors = [own.tensor if a == own.address else _open(a) for a in addresses if a]
        except OSError as error:
            problem = f"rank {group.rank()} cannot open another's shared memory: {error!r}"
    reports = gather(group, (tensors is not None, problem, socket.gethostname()), "wrapping")
    are_mapped, problems, hosts = zip(*reports, strict=True)
    if group.rank() == 0 and any(problems) and len(set(hosts)) == 1:
        logging.getLogger("sharding").warning(
            f"{next(filter(None, problems))}. So the ranks on this host take the slower way "
            f"through the process group; {_MIB_VARIABLE}=0 silences this"
        )
    return (own, tensors) if all(are_mapped) and own and tensors else None


def _open(address: _Address) -> Tensor:
    # On another host, the same path leads to some other process's file.
    if os.readlink(address.path) != address.name:
        raise FileNotFoundError(address.path)
    with open(address.path, "r+b", buffering=0) as file:
        return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)


def _limit_bytes() -> int:
    text = os.environ.get(_MIB_VARIABLE) or str(_DEFAULT_MIB)
    if not text.isdecimal():
        raise ValueError(
            f"{_MIB_VARIABLE} must be a whole number of MiB, or 0 to share no memory, got {text!r}"
        )
    return int(text) * 2**20


class SharedMemoryTransport(Transport):
    """Sends buffers without a copy. If any rank's does not fit, all use the process group.

    Args:
        segment: With `mapped`, what `map_segments` returned.
    """

    def __init__(
        self,
        buffers: Buffers,
        segment: Segment,
        mapped: Sequence[Tensor],
        headers: PipeTransport,
    ) -> None:
        super().__init__(buffers)
        self._headers, self.group = headers, (group := headers.group)
        self._overflow = host_transport(group, buffers)
        self._segment, self._mapped = segment, mapped
        self._blocks = Buffers(segment.tensor.device, segment.allocate)
        self._addresses = [tensor.data_ptr() for tensor in mapped]
        self._rank, ranks = group.rank(), range(len(mapped))
        self._others = [rank for rank in ranks if rank != self._rank]
        self.lease_words = _EDGES + len(mapped) + 1
        self._exchanges, self._has_warned = 0, False
        # By the number of the exchange: those that this rank reads, and that others may read.
        self._leases: dict[int, weakref.ref[Lease]] = {}
        self._offered: dict[int, CommBuffer] = {}

    def all_to_all(
        self, send: Tensor, send_bytes: list[int], recv: Tensor, recv_bytes: list[int], what: str
    ) -> Callable[[], None]:
        return self._overflow.all_to_all(send, send_bytes, recv, recv_bytes, what)

    def new_buffer(self, sizes: list[int]) -> CommBuffer:
        self._segment.free_dead_blocks()
        try:
            block = self._blocks.take((max(sum(sizes), POOLED_BYTES),), torch.uint8)
        except MemoryError as error:
            if not self._has_warned:
                self._has_warned = True
                logging.getLogger("sharding").warning(
                    f"rank {self._rank} has no room for {sum(sizes) / 2**20:.1f} MiB in shared "
                    f"memory ({error}), so such exchanges take the slower way through the process "
                    f"group; {_MIB_VARIABLE} sets the limit"
                )
            return super().new_buffer(sizes)
        return CommBuffer.within(block, sizes)

    def send(
        self, buffer: CommBuffer, recv_bytes: list[int], tag: int, what: str
    ) -> Callable[[], CommBuffer]:
        lease = self.offer(buffer, tag)
        wait = self._headers.exchange(
            [array("q", lease.header).tobytes()] * len(self._others), what
        )

        def finish() -> CommBuffer:
            headers = np.frombuffer(b"".join(wait()), np.int64).reshape(-1, self.lease_words)
            return self.fetch(lease, buffer, headers, recv_bytes, what)()

        return finish

    def offer(self, buffer: CommBuffer | None, tag: int) -> Lease:
        number = self._exchanges = self._exchanges + 1
        self._leases = {n: lease for n, lease in self._leases.items() if lease() is not None}
        held = [*self._leases, *[number] * _HELD][:_HELD]
        start = buffer.tensors[0].data_ptr() - self._addresses[self._rank] if buffer else -1
        if buffer and 0 <= start < self._segment.tensor.numel():
            edges = [start + each for each in (*buffer.starts, sum(buffer.sizes))]
            self._offered[number] = buffer
        else:
            edges = [_NOT_SHARED] * (len(self._mapped) + 1)
        lease = Lease([tag, *held, *edges])
        self._leases[number] = weakref.ref(lease)
        return lease

    def fetch(
        self, lease: Lease, buffer: CommBuffer, headers: Ints, recv_bytes: list[int], what: str
    ) -> Callable[[], CommBuffer]:
        starts, held, fits = [0] * len(recv_bytes), set[int](), lease.header[_EDGES] != _NOT_SHARED
        first_unlisted = self._exchanges
        for rank, header in zip(self._others, headers.tolist(), strict=True):
            start, stop = header[_EDGES + self._rank : _EDGES + self._rank + 2]
            fits &= start != _NOT_SHARED
            if header[_TAG] != lease.header[_TAG] or (fits and stop - start != recv_bytes[rank]):
                raise out_of_step_error(what, self._rank, rank)
            starts[rank], first_unlisted = start, min(first_unlisted, header[_HELD])
            held.update(header[1:_EDGES])
        self._offered = {
            n: each for n, each in self._offered.items() if n >= first_unlisted or n in held
        }
        if not fits:
            return self._overflow.fetch(lease, buffer, headers, recv_bytes, what)
        places = np.array(list(map(add, self._addresses, starts)))
        received = CommBuffer(self._mapped, starts, recv_bytes, places)
        received.lease = lease
        return lambda: received

    def withdraw(self, lease: Lease) -> None:
        self._offered = {
            number: buffer
            for number, buffer in self._offered.items()
            if number not in self._leases or self._leases[number]() is not lease
        }
