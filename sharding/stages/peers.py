"""The ranks of a job as one rank sees them, and what all their sharded collections share."""

import weakref
from collections.abc import Callable
from datetime import timedelta
from functools import cached_property, partial
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from sharding.kernels import is_device_path
from sharding.kernels.jobs import Ints
from sharding.kernels.memory import Buffers
from sharding.stages.exchange import Exchange, LaunchOrder, as_bytes, failure
from sharding.stages.groups import backends_of, new_twin
from sharding.stages.ledger import Ledger
from sharding.stages.lending import SharedPost
from sharding.stages.post import Post
from sharding.stages.scheduling import patient_threads
from sharding.stages.segments import join_segments
from sharding.stages.sharing import gather, together
from sharding.streams import SideStream, download, wait_for_event
from sharding.torch_private import abort_together, timeout_of

T = TypeVar("T")
# NCCL's watchdog ends the process, so it must fire after our own wait has raised.
_WATCHDOG_MARGIN = timedelta(seconds=30)


class Peers:
    """The process groups of a job's sharded collections.

    The sizes have a group to themselves, so that a rank that is out of step never takes a payload
    for them. On CPU, ids, results and DDP use different groups, and overlap. On GPUs they share
    one, `order` keeps that from overlapping the sizes, and what only hosts read goes through Gloo.

    Attributes:
        object_group: Carries Python objects.
        votes: For the pipeline. In a shared group, a rank that is out of step would take a vote
            for a payload, and Gloo ends the process over a message that is too long.
        id_post: Carries the stages' requests; `result_post`, their results and gradients.
        collections: The name of every collection made so far; its position is its number.
        most_tiles: For each rank, the most tiles that it holds of any one collection.
    """

    def __init__(
        self, parent: dist.ProcessGroup | None, device: torch.device, timeout: timedelta | None
    ) -> None:
        self.device, self.is_device_path = device, is_device_path(device)
        self.rank = 0 if parent is None else parent.rank()
        self.world_size = 1 if parent is None else parent.size()
        self.buffers = Buffers(device)
        self.object_group: dist.ProcessGroup | None = None
        self.dense_group: dist.ProcessGroup | None = None
        self.sizes = self.results = self.votes = Exchange(None, is_stream_ordered=True)
        self.id_post = self.result_post = Post(self.sizes, self.buffers)
        self.order = LaunchOrder()
        self._timeout_s: float | None = None
        if parent is not None:
            join = self._join_devices if self.is_device_path else self._join_hosts
            join(parent, backends_of(parent)[device.type], timeout or timeout_of(parent, device))
        self.ledger = Ledger(spares_reads=self.is_device_path and parent is not None)
        self.collections: list[str] = []
        self.most_tiles = [0] * self.world_size

    def _join_hosts(self, parent: dist.ProcessGroup, backend: str, timeout: timedelta) -> None:
        with patient_threads() as escort:
            groups = [new_twin(parent, backend, timeout) for _ in range(3)]
        with patient_threads():
            self.dense_group = new_twin(parent, backend, timeout)
        self.object_group, shared = groups[0], join_segments(groups[0])
        self.sizes, self.results, self.votes = (
            Exchange(group, escort=escort if shared else None) for group in groups
        )
        self.id_post, self.result_post = (
            SharedPost(exchange, self.buffers, *shared) if shared else Post(exchange, self.buffers)
            for exchange in (self.sizes, self.results)
        )

    def _join_devices(self, parent: dist.ProcessGroup, backend: str, timeout: timedelta) -> None:
        is_nccl, self._timeout_s = backend == "nccl", timeout.total_seconds()
        watchdog = timeout + _WATCHDOG_MARGIN * is_nccl
        self.sizes, self.results = (
            Exchange(
                new_twin(parent, backend, watchdog), is_stream_ordered=is_nccl, order=self.order
            )
            for _ in range(2)
        )
        self.dense_group = self.results.group
        self.id_post = self.result_post = Post(self.results, self.buffers)
        self.object_group = new_twin(parent, "gloo", timeout)
        self.votes = Exchange(new_twin(parent, "gloo", timeout))

    @cached_property
    def side_stream(self) -> SideStream:
        """Where a pipeline copies the next batch, and runs its `input_dist`."""
        return SideStream(self.device)

    def download(self, tensor: Tensor, what: str) -> Callable[[], Ints]:
        """Start copying a tensor to the host; return what waits for it, up to the timeout."""
        return partial(self._within_timeout, download(tensor, self._timeout_s), what)

    def wait_for_exchanges(self, what: str) -> None:
        """Wait, up to the timeout, for any exchange that a read of the device would wait for."""
        if self.world_size > 1 and self.results.is_stream_ordered:
            event = torch.cuda.current_stream(self.device).record_event()
            self._within_timeout(partial(wait_for_event, event, self._timeout_s), what)

    def abort(self) -> None:
        """Stop any collective that a GPU is stuck in. The ranks can exchange nothing after it."""
        groups = [each.group for each in (self.sizes, self.results) if each.group]
        if groups and self.results.is_stream_ordered:
            abort_together(groups, self.device)

    def _within_timeout(self, wait: Callable[[], T], what: str) -> T:
        try:
            return wait()
        except TimeoutError as error:
            self.abort()
            raise failure(what, error) from error

    @property
    def others(self) -> list[int]:
        """Every rank but this one."""
        return [rank for rank in range(self.world_size) if rank != self.rank]

    def gather(self, value: T, what: str) -> list[T]:
        """Return every rank's picklable value. Collective, and too slow for a training step."""
        return gather(self.object_group, value, what)

    def broadcast(self, tensor: Tensor, source: int, what: str) -> None:
        """Overwrite a tensor with that of rank `source`. Collective."""
        if self.results.group is None or not tensor.numel():
            return
        packed = tensor.contiguous()
        try:
            dist.broadcast(as_bytes(packed), group=self.results.group, group_src=source)
        except RuntimeError as error:
            raise failure(what, error) from error
        if packed is not tensor:
            tensor.copy_(packed)

    def together(self, action: Callable[[], T], what: str) -> T:
        """Return a local action's result. If it fails on any rank, raise on all. Collective."""
        return together(self.object_group, action, what)


# Models on one process group share their peers: a backward pass through two of them must make
# its exchanges in one order, and groups made for each model would never be freed.
_SHARED: "weakref.WeakKeyDictionary[dist.ProcessGroup, dict[object, Peers]]" = (
    weakref.WeakKeyDictionary()
)


def find_peers(
    group: dist.ProcessGroup | None, device: torch.device, timeout: timedelta | None
) -> Peers:
    """Return the peers of `group`, where `None` is a world of one. Collective."""
    if group is None or group.size() == 1:
        return Peers(None, device, timeout)
    known = _SHARED.setdefault(group, {})
    key = device, timeout, is_device_path(device)
    if key not in known:
        known[key] = Peers(group, device, timeout)
    return known[key]
