"""The ranks of a job as one rank sees them, and what all their sharded collections share."""

import math
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from sharding.base.errors import ExchangeError
from sharding.base.streams import SideStream, download, wait_for_event
from sharding.base.torch_compat import abort_together, timeout_of, without_autocast
from sharding.comm.affinity import batch_scheduling
from sharding.comm.failures import close_connections, group_error, report_failure, reported_failure
from sharding.comm.objects import gather, run_and_sync_errors
from sharding.comm.pipes import PipeTransport, open_pipes
from sharding.comm.process_group import (
    LaunchOrder,
    ProcessGroupTransport,
    backends_of,
    duplicate_group,
    host_transport,
)
from sharding.comm.replica_groups import GroupTransport, ReplicaGroups
from sharding.comm.shm import SharedMemoryTransport, map_segments
from sharding.comm.transport import (
    CopyingTransport,
    LocalTransport,
    SingleRankTransport,
    Transport,
    as_bytes,
    exchange_error,
)
from sharding.kernels import is_device_path
from sharding.kernels.jobs import Ints
from sharding.kernels.memory import Buffers, upload

T = TypeVar("T")
# NCCL's watchdog ends the process, so it must fire after our own wait has raised.
_WATCHDOG_MARGIN = timedelta(seconds=30)
# How often a rank that waits for its GPU asks whether another rank has failed.
_WAIT_SLICE_S = 1.0


class ShardingContext:
    """The ranks that share some tables, and the transports among them.

    The sizes never share a group with the results, so that a rank that is out of step does not take
    a payload for them. On CPU, ids, results and DDP use different groups, and overlap. On GPUs they
    share one, `order` keeps that from overlapping the sizes, and what only hosts read uses Gloo.

    Attributes:
        sizes: Carries each call's header and counts; `ids`, its requests; `results`, its results
            and gradients, and any other tensors.
        votes: For the pipeline. In a shared group, a rank that is out of step would take a vote
            for a payload, and Gloo ends the process over a message that is too long.
        object_group: Carries Python objects; `dense_group`, DDP's collectives.
        dense: On CPU, carries DDP's gradients over that group.
        collections: The name of every collection made so far; its position is its number.
        max_tiles: For each rank, the most tiles that it holds of any one collection.
        lease_words: What the sizes leave for the header of any transport's lease.
        made: The process groups that were made for this context, which torch keeps alive.
        users: The live objects, by id, that may still use the groups.
        has_failed: Whether this rank has ended the exchanges.
    """

    sizes: Transport
    ids: Transport
    results: Transport
    votes: Transport
    dense: Transport

    def __init__(
        self, parent: dist.ProcessGroup | None, device: torch.device, timeout: timedelta | None
    ) -> None:
        self.device, self.is_device_path = device, is_device_path(device)
        self.rank = 0 if parent is None else parent.rank()
        self.world_size = 1 if parent is None else parent.size()
        self.buffers = Buffers(device)
        self.object_group: dist.ProcessGroup | None = None
        self.dense_group: dist.ProcessGroup | None = None
        self.sizes = self.ids = self.results = SingleRankTransport(self.buffers)
        self.votes = self.dense = self.sizes
        self._pipes: list[PipeTransport] = []
        self.order = LaunchOrder()
        self._timeout_s = math.inf
        self._slice_s: float | None = None
        self.made: list[weakref.ref[dist.ProcessGroup]] = []
        self._replica_groups: dict[int, ReplicaGroups] = {}
        if parent is not None:
            self._backend = backends_of(parent)[device.type]
            self._timeout = timeout or timeout_of(parent, device)
            (self._connect_devices if self.is_device_path else self._connect_hosts)(parent)
        self.lease_words = self.ids.lease_words
        self.collections: list[str] = []
        self.max_tiles = [0] * self.world_size
        self.users = weakref.WeakValueDictionary[int, Any]()
        self.has_failed = False
        self._state: dict[object, Any] = {}

    def _connect_hosts(self, parent: dist.ProcessGroup) -> None:
        with batch_scheduling():
            ids, results, votes, dense = (self._new_group(parent) for _ in range(4))
        self.object_group, self.dense_group = ids, dense
        (self.ids, self.results, self.dense, self.votes), pipes = self._host_transports(
            [ids, results, dense, votes]
        )
        self.sizes = self.ids
        if pipes:
            # The ids' headers go with the sizes, and a vote is no longer than a header.
            self.sizes, self.votes = pipes[0], pipes[-1]
            self.dense = CopyingTransport(self.dense, self.rank)

    def _connect_devices(self, parent: dist.ProcessGroup) -> None:
        self._timeout_s = self._timeout.total_seconds()
        self._slice_s = min(self._timeout_s, _WAIT_SLICE_S)
        self.sizes, self.results = (self._device_transport(parent) for _ in range(2))
        self.ids, self.dense_group = self.results, self.results.group
        self.object_group = self._new_group(parent, backend="gloo")
        self.votes = ProcessGroupTransport(self._new_group(parent, backend="gloo"))

    def _new_group(
        self, parent: dist.ProcessGroup, members: range | None = None, backend: str | None = None
    ) -> dist.ProcessGroup:
        backend = backend or self._backend
        timeout = self._timeout + _WATCHDOG_MARGIN * (self.is_device_path and backend == "nccl")
        group = duplicate_group(parent, backend, timeout, members)
        self.made.append(weakref.ref(group))
        return group

    def _host_transports(
        self, groups: Sequence[dist.ProcessGroup]
    ) -> tuple[list[Transport], list[PipeTransport]]:
        """Return a transport for each group of the same ranks, and any pipes. Collective."""
        if (shared := map_segments(groups[0])) and (pipes := open_pipes(groups)):
            self._pipes += pipes
            return [SharedMemoryTransport(self.buffers, *shared, each) for each in pipes], pipes
        return [host_transport(group, self.buffers) for group in groups], []

    def _device_transport(
        self, parent: dist.ProcessGroup, members: range | None = None
    ) -> Transport:
        group, is_nccl = self._new_group(parent, members), self._backend == "nccl"
        return ProcessGroupTransport(
            group, self.buffers, is_stream_ordered=is_nccl, order=self.order
        )

    def replica_groups(self, count: int) -> ReplicaGroups:
        """Return the ranks as `count` groups. Collective, the first time for each count above 1."""
        if count not in self._replica_groups:
            size = self.world_size // count
            first, place = self.rank - self.rank % size, self.rank % size
            ranks, copies = range(first, first + size), range(place, self.world_size, size)
            within = [self.ids, self.results]
            if count > 1:
                within = [
                    GroupTransport(t, ranks, self.world_size) for t in self._connect(ranks, 2)
                ]
                # Groups differ in whether they share memory, and all send sizes to each other.
                words = self.gather(within[0].lease_words, "wrapping")
                self.lease_words = max(self.lease_words, *words)
            self._replica_groups[count] = ReplicaGroups(
                ranks, copies, within[0], within[1], self._connect(copies, 1)[0]
            )
        return self._replica_groups[count]

    def _connect(self, members: range, count: int) -> list[Transport]:
        """Return transports among some ranks. Collective: each rank names its own, as many."""
        if len(members) == 1 or (parent := self.object_group) is None:
            return [SingleRankTransport(self.buffers)] * count
        if self.is_device_path:
            return [self._device_transport(parent, members)] * count
        with batch_scheduling():
            groups = [self._new_group(parent, members) for _ in range(count)]
        return self._host_transports(groups)[0]

    def state(self, build: Callable[["ShardingContext"], T]) -> T:
        """Return what a higher layer keeps for this context. `build` makes it on first use."""
        if build not in self._state:
            self._state[build] = build(self)
        return self._state[build]

    @property
    def others(self) -> list[int]:
        """Every rank but this one."""
        return [rank for rank in range(self.world_size) if rank != self.rank]

    @property
    def groups(self) -> list[dist.ProcessGroup]:
        """The process groups that were made for this context."""
        return list(filter(None, (each() for each in self.made)))

    @property
    def has_replica_groups(self) -> bool:
        """Whether some exchanges may involve only some of the ranks."""
        return max(self._replica_groups, default=1) > 1

    @cached_property
    def side_stream(self) -> SideStream:
        """Where a pipeline copies the next batch, and runs its `input_dist`."""
        return SideStream(self.device)

    def download(self, tensor: Tensor, what: str) -> Callable[[], Ints]:
        """Start copying a tensor to the host; return what waits for it, up to the timeout."""
        return partial(self._within_timeout, download(tensor, self._slice_s), what)

    def wait_for_exchanges(self, what: str) -> None:
        """Wait, up to the timeout, for any exchange that a read of the device would wait for."""
        if self.world_size > 1 and self.results.is_stream_ordered:
            event = torch.cuda.current_stream(self.device).record_event()
            self._within_timeout(partial(wait_for_event, event, self._slice_s), what)

    def abort(self) -> None:
        """Stop any collective that a GPU is stuck in. The ranks can exchange nothing after it."""
        split = (t for each in self._replica_groups.values() for t in (each.results, each.across))
        groups = list(dict.fromkeys(t.group for t in (self.sizes, self.results, *split) if t.group))
        if groups and self.results.is_stream_ordered:
            self.has_failed = True
            abort_together(groups, self.device)

    def disconnect(self) -> None:
        """End all exchanges, and make those that other ranks wait in fail at once."""
        self.has_failed = True
        for each in self._pipes:
            each.close()
        close_connections(self.groups)

    def fatal(self, what: str) -> "_Fatal":
        """Return a block of local work, whose failure ends every rank's exchanges at once."""
        return _Fatal(self, what)

    def _within_timeout(self, wait: Callable[[], T], what: str) -> T:
        start = time.monotonic()
        while True:
            with suppress(TimeoutError):
                return wait()
            error = self.object_group and reported_failure(self.object_group)
            if error or time.monotonic() - start >= self._timeout_s:
                self.abort()
                late = TimeoutError(f"the device did not finish within {self._timeout_s:g} s")
                raise error or exchange_error(what, late)

    def exchange_tensors(
        self,
        tensors: Sequence[Tensor],
        shapes: Sequence[Sequence[int]],
        what: str,
        transport: Transport | None = None,
    ) -> list[Tensor]:
        """Send each rank its tensor, and return the one from each. Collective.

        Args:
            tensors: One for each rank, all of one type. This rank's own is returned as it is.
            shapes: Of the tensor that comes from each rank.
            transport: A replica group's, if the tensors for all other ranks are empty.
        """
        own = tensors[self.rank]
        sent = [each.flatten() for each in tensors]
        counts = [math.prod(shape) for shape in shapes]
        sent[self.rank], counts[self.rank] = own.new_empty(0), 0
        received = own.new_empty(sum(counts))
        parts = received.split(counts)
        send_bytes, recv_bytes = ([each.nbytes for each in side] for side in (sent, parts))
        with without_autocast():
            joined = torch.cat(sent)
        (transport or self.results).all_to_all(joined, send_bytes, received, recv_bytes, what)()
        return [
            own if rank == self.rank else part.view(shapes[rank]) for rank, part in enumerate(parts)
        ]

    def share_bytes(self, own: bytes, what: str) -> Callable[[], Callable[[], list[bytes]]]:
        """Begin to send as many bytes to every other rank. Collective.

        Return what waits. That returns what reads the others' bytes, which waits for a device too.
        """
        words = np.frombuffer(own + bytes(-len(own) % 8), np.int64)
        sent = upload(np.tile(words, (self.world_size - 1, 1)), self.device)
        sizes = [words.nbytes * (rank != self.rank) for rank in range(self.world_size)]
        wait = self.results.all_to_all(sent, sizes, received := torch.empty_like(sent), sizes, what)

        def read() -> list[bytes]:
            self.wait_for_exchanges(what)
            return [row.tobytes()[: len(own)] for row in received.cpu().numpy()]

        def finish() -> Callable[[], list[bytes]]:
            wait()
            return read

        return finish

    def broadcast(self, tensor: Tensor, source: int, what: str) -> None:
        """Overwrite a tensor with that of rank `source`. Collective."""
        if self.world_size == 1 or not tensor.numel():
            return
        if self.results.group is None:
            raise RuntimeError(f"{what} needs a process group, and these ranks have none")
        packed = tensor.contiguous()
        try:
            dist.broadcast(as_bytes(packed), group=self.results.group, group_src=source)
        except RuntimeError as error:
            raise group_error(self.results.group, what, error) from error
        if packed is not tensor:
            tensor.copy_(packed)

    def gather(self, value: T, what: str) -> list[T]:
        """Return every rank's picklable value. Collective, and too slow for a training step."""
        return gather(self.object_group, value, what)

    def run_and_sync_errors(self, action: Callable[[], T], what: str) -> T:
        """Return a local action's result. If it fails on any rank, raise on all. Collective."""
        return run_and_sync_errors(self.object_group, action, what)


class _Fatal:
    """A class rather than a generator, since a step enters it several times."""

    def __init__(self, context: ShardingContext, what: str) -> None:
        self._context, self._what = context, what

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception) and not isinstance(error, ExchangeError):
            error.add_note(f"This happened in {self._what}, on rank {self._context.rank}.")
            report_failure(self._context.groups, self._context.rank, self._what, error)
            self._context.disconnect()
        elif isinstance(error, ExchangeError) and self._context.has_replica_groups:
            # The exchange may have had only some ranks, and the others now wait for this one.
            self._context.disconnect()


def local_contexts(
    devices: Sequence[torch.device], buffers: Sequence[Buffers] = ()
) -> list[ShardingContext]:
    """Return a rank on each device of this process, with any `buffers`, on a new transport.

    Only rank 0 has a batch, so only it can fail, and objects are not exchanged.
    """
    queues: defaultdict[tuple[int, int], deque[Tensor]] = defaultdict(deque)
    contexts = [ShardingContext(None, device, None) for device in devices]
    for rank, context in enumerate(contexts):
        context.rank, context.world_size = rank, len(devices)
        context.buffers = buffers[rank] if buffers else context.buffers
        context.sizes = context.ids = context.results = LocalTransport(
            context.buffers, rank, queues
        )
        context.max_tiles = [0] * len(devices)
    return contexts
