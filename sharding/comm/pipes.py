"""Short messages among the ranks of one host, through a pipe from each to each.

An exchange takes about 20 us, and one through Gloo's sockets and threads 250 us or more. The system
orders each message after its sender's writes to shared memory, and closes a dead rank's pipes.
"""

import logging
import os
import select
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from io import FileIO
from itertools import accumulate

import torch
import torch.distributed as dist
from torch import Tensor

from sharding.base.torch_compat import timeout_of
from sharding.comm.failures import group_error
from sharding.comm.objects import gather
from sharding.comm.transport import Transport, as_bytes, out_of_step_error

# A message opens with its length, or with `_CLOSING` if its sender has failed. Closing the pipe
# would not tell, while a forked child such as a data loader's worker has it open too.
_PREFIX_BYTES = 8
_CLOSING = b"\xff" * _PREFIX_BYTES
_PIPE_BYTES = 2**16
# Longer than most steps' imbalance, so that a rank seldom sleeps and has to be woken.
_POLL_S = 0.03


class _Peer:
    """The pipes to and from one other rank. Neither end ever blocks."""

    def __init__(self, rank: int, reader: FileIO, writer: FileIO) -> None:
        self.rank, self.reader, self.writer = rank, reader, writer
        self.unread, self.unsent, self.sent_bytes = bytearray(), bytearray(), 0

    def post(self, message: bytes) -> int:
        """Start to send a message, and return what `sent_bytes` is once it has left."""
        self.unsent += len(message).to_bytes(_PREFIX_BYTES, "little") + message
        self.flush()
        return self.sent_bytes + len(self.unsent)

    def flush(self) -> None:
        if self.unsent and (count := self.writer.write(self.unsent)):
            self.sent_bytes += count
            del self.unsent[:count]

    def take(self) -> bytes | None:
        """Return the next message, if all of it has come."""
        while True:
            end = _PREFIX_BYTES + int.from_bytes(self.unread[:_PREFIX_BYTES], "little")
            if len(self.unread) >= end:
                message = bytes(self.unread[_PREFIX_BYTES:end])
                del self.unread[:end]
                return message
            if self.unread.startswith(_CLOSING) or (more := self.reader.read(_PIPE_BYTES)) == b"":
                raise ConnectionError(f"rank {self.rank} has closed its connection")
            if more is None:
                return None
            self.unread += more


class PipeTransport(Transport):
    """For headers and sizes. It fails as its group would: at its timeout, or if a rank has gone."""

    group: dist.ProcessGroup

    def __init__(self, group: dist.ProcessGroup, peers: Sequence[_Peer]) -> None:
        self.group, self._peers = group, peers
        # For each exchange that has begun, oldest first, the messages that have come.
        self._pending: deque[list[bytes]] = deque()
        self._failure: OSError | None = None
        for file in (end for peer in peers for end in (peer.reader, peer.writer)):
            weakref.finalize(self, file.close).atexit = False

    def exchange(self, messages: Sequence[bytes], what: str) -> Callable[[], list[bytes]]:
        """Send each other rank its message; return what waits for theirs. Collective."""
        if self._failure:
            raise group_error(self.group, what, self._failure)
        marks = list(map(_Peer.post, self._peers, messages))
        self._pending.append(received := list[bytes]())

        def wait() -> list[bytes]:
            try:
                self._wait(received, marks)
            except OSError as error:
                self.close(error)
                raise group_error(self.group, what, error) from error
            return received

        return wait

    def all_to_all(
        self, send: Tensor, send_bytes: list[int], recv: Tensor, recv_bytes: list[int], what: str
    ) -> Callable[[], None]:
        """The part of this rank itself must be empty."""
        sent, edges = as_bytes(send).numpy().tobytes(), [0, *accumulate(send_bytes)]
        wait = self.exchange([sent[edges[p.rank] : edges[p.rank + 1]] for p in self._peers], what)

        def finish() -> None:
            messages = wait()
            for peer, message in zip(self._peers, messages, strict=True):
                if len(message) != recv_bytes[peer.rank]:
                    raise out_of_step_error(what, self.group.rank(), peer.rank)
            as_bytes(recv).numpy().data[:] = b"".join(messages)

        return finish

    def close(self, cause: OSError | None = None) -> None:
        """Make every exchange fail from now on, here and on the other ranks."""
        self._failure = self._failure or cause or ConnectionError("this rank has failed before")
        for peer in self._peers:
            if not peer.writer.closed:
                peer.unsent += _CLOSING
                peer.flush()
                peer.writer.close()

    def _wait(self, received: list[bytes], marks: Sequence[int]) -> None:
        if self._failure:
            raise self._failure
        peers, start = self._peers, time.perf_counter()
        while True:
            while len(received) < len(peers):
                oldest = self._pending[0]
                if (message := peers[len(oldest)].take()) is None:
                    break
                oldest.append(message)
                if len(oldest) == len(peers):
                    self._pending.popleft()
            behind = [p for p, mark in zip(peers, marks, strict=True) if p.sent_bytes < mark]
            awaited = peers[len(self._pending[0])] if len(received) < len(peers) else None
            if not awaited and not behind:
                return
            if (waited := time.perf_counter() - start) < _POLL_S:
                os.sched_yield()
            else:
                self._sleep(awaited, behind, waited)
            for peer in behind:
                peer.flush()

    def _sleep(self, awaited: _Peer | None, behind: Sequence[_Peer], waited_s: float) -> None:
        timeout_s = timeout_of(self.group, torch.device("cpu")).total_seconds()
        poller = select.poll()
        for peer in behind:
            poller.register(peer.writer, select.POLLOUT)
            poller.register(peer.reader, 0)
        if awaited:
            poller.register(awaited.reader, select.POLLIN)
        # The system takes at most 2**31 ms.
        events = dict(poller.poll(1e3 * min(max(timeout_s - waited_s, 0), 2**20)))
        if not events and waited_s >= timeout_s:
            late = (awaited or behind[0]).rank
            raise TimeoutError(f"Timed out after {timeout_s:g} s of waiting for rank {late}")
        for peer in behind:
            if events.get(peer.reader.fileno(), 0) & select.POLLHUP:
                raise ConnectionError(f"rank {peer.rank} has closed its connection")


def open_pipes(groups: Sequence[dist.ProcessGroup]) -> list[PipeTransport] | None:
    """Return a transport for each group of the same host's ranks, or on all `None`. Collective."""
    group, count = groups[0], len(groups)
    rank, others = group.rank(), [n for n in range(group.size()) if n != group.rank()]
    readers: dict[tuple[int, int], FileIO] = {}
    spare, problem = list[FileIO](), None
    try:
        for key in ((channel, sender) for channel in range(count) for sender in others):
            reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
            readers[key] = FileIO(reader)
            spare.append(FileIO(writer, "w"))
    except OSError as error:
        problem = f"rank {rank} cannot make pipes: {error}"
    own = {key: f"/proc/{os.getpid()}/fd/{each.fileno()}" for key, each in readers.items()}
    paths, writers = gather(group, own, "wrapping"), dict[tuple[int, int], FileIO]()
    try:
        for channel, receiver in readers:
            # As a reader too, so that writing to a dead rank sends this one no signal.
            with suppress(KeyError):
                file = os.open(paths[receiver][channel, rank], os.O_RDWR | os.O_NONBLOCK)
                writers[channel, receiver] = FileIO(file, "w")
    except OSError as error:
        problem = f"rank {rank} cannot open another's pipes: {error}"
    problems = list(filter(None, gather(group, problem, "wrapping")))
    for each in (*spare, *readers.values(), *writers.values()) if problems else spare:
        each.close()
    if problems and rank == 0:
        logging.getLogger("sharding").warning(
            f"{problems[0]}. So the ranks on this host take the slower way through the process "
            f"group; raise `ulimit -n`, or set SHARDWISE_SHARED_MIB=0 to silence this"
        )
    if problems:
        return None
    return [
        PipeTransport(each, [_Peer(n, readers[channel, n], writers[channel, n]) for n in others])
        for channel, each in enumerate(groups)
    ]
