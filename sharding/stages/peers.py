"""The ranks of a job as one rank sees them, and what all their sharded collections share."""

import weakref
from collections.abc import Callable
from contextlib import nullcontext
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from sharding.kernels.memory import Buffers
from sharding.stages.exchange import Exchange, as_bytes, failure
from sharding.stages.ledger import Ledger
from sharding.stages.lending import SharedPost
from sharding.stages.post import Post
from sharding.stages.scheduling import patient_threads
from sharding.stages.segments import join_segments
from sharding.stages.sharing import gather, together
from sharding.torch_private import group_count, timeout_of

T = TypeVar("T")


class Peers:
    """Process groups for ids, for results and for DDP, so that the three can overlap.

    Attributes:
        votes: For the pipeline. In a shared group, a rank that is out of step would take a vote
            for a payload, and Gloo ends the process over a message that is too long.
        id_post: Carries the stages' requests; `result_post`, their results and gradients.
        collections: The name of every collection made so far; its position is its number.
        most_tiles: For each rank, the most tiles that it holds of any one collection.
    """

    def __init__(
        self, parent: dist.ProcessGroup | None, device: torch.device, timeout: timedelta | None
    ) -> None:
        self.device, self.is_on_cpu = device, device.type == "cpu"
        self.rank = 0 if parent is None else parent.rank()
        self.world_size = 1 if parent is None else parent.size()
        has_gloo = parent is not None and self.is_on_cpu
        patiently = patient_threads if has_gloo else nullcontext
        with patiently() as escort:
            groups = [_twin(parent, device, timeout) for _ in range(3)]
        with patiently():
            self.dense_group = _twin(parent, device, timeout)
        self.buffers = Buffers(device)
        shared = join_segments(groups[0]) if has_gloo and groups[0] else None
        self.ids, self.results, self.votes = (
            Exchange(group, escort=escort if shared else None) for group in groups
        )
        self.id_post, self.result_post = (
            SharedPost(exchange, self.buffers, *shared) if shared else Post(exchange, self.buffers)
            for exchange in (self.ids, self.results)
        )
        self.ledger = Ledger()
        self.collections: list[str] = []
        self.most_tiles = [0] * self.world_size

    @property
    def others(self) -> list[int]:
        """Every rank but this one."""
        return [rank for rank in range(self.world_size) if rank != self.rank]

    def gather(self, value: T, what: str) -> list[T]:
        """Return every rank's picklable value. Collective, and too slow for a training step."""
        return gather(self.ids.group, value, what)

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
        return together(self.ids.group, action, what)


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
    if (device, timeout) not in known:
        known[device, timeout] = Peers(group, device, timeout)
    return known[device, timeout]


def _twin(
    parent: dist.ProcessGroup | None, device: torch.device, timeout: timedelta | None
) -> dist.ProcessGroup | None:
    if parent is None:
        return None
    is_part = parent.size() < dist.get_world_size()
    # torch names a group that only its members make by that count, and would wait for ever.
    if is_part and len(set(counts := gather(parent, group_count(), "wrapping"))) > 1:
        raise ValueError(
            f"ranks {dist.get_process_group_ranks(parent)} are in {counts} process groups, and "
            f"torch lets only ranks in equally many make groups among themselves; split the "
            f"world into groups that do not overlap, and wrap on every one"
        )
    return dist.new_group(
        dist.get_process_group_ranks(parent),
        timeout=timeout or timeout_of(parent, device),
        backend=dist.get_backend(parent),
        use_local_synchronization=is_part,
        sort_ranks=False,
    )
