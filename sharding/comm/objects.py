"""Collectives on Python objects and errors. Too slow for a training step."""

import hashlib
import pickle
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import torch
import torch.distributed as dist

from sharding.base.torch_compat import timeout_of
from sharding.comm.failures import group_error
from sharding.comm.transport import exchange_error

T = TypeVar("T")
_RULE = "Every rank must make this call, in the same order"


class SideGroup:
    """A group's ranks, on Gloo connections of their own, for a thread beside the group's user.

    `torch.distributed` does not know of it, so it outlives `destroy_process_group`. Making one is
    collective, but sends nothing through the group.
    """

    def __init__(self, parent: dist.ProcessGroup, purpose: str) -> None:
        store, prefix = parent.get_group_store(), f"shardwise/{purpose}"
        store = dist.PrefixStore(f"{prefix}/{store.add(f'{prefix}/{parent.rank()}', 1)}", store)
        device = torch.device(dist.get_backend_config(parent).partition(":")[0])
        self.timeout, self.has_failed = timeout_of(parent, device), False
        try:
            self._gloo: Any = dist.ProcessGroupGloo(
                store, parent.rank(), parent.size(), self.timeout
            )
        except RuntimeError as error:
            raise exchange_error(purpose, error, _RULE) from error

    def rank(self) -> int:
        """Return this process's rank."""
        return self._gloo.rank()

    def size(self) -> int:
        """Return the number of ranks."""
        return self._gloo.size()

    def gather(self, value: Any, what: str) -> list[Any]:
        """Return every rank's picklable value."""
        own = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        try:
            sizes = self._all_gather(own.new_tensor([len(own)], dtype=torch.int64))
            padded = own.new_zeros(int(sizes.max()))
            padded[: len(own)] = own
            # Unpickling stops at a value's end.
            return [pickle.loads(each) for each in self._all_gather(padded).numpy()]
        except RuntimeError as error:
            self.has_failed = True
            raise exchange_error(what, error, _RULE) from error

    def _all_gather(self, own: torch.Tensor) -> torch.Tensor:
        gathered = own.new_empty(self.size(), len(own))
        self._gloo.allgather([list(gathered)], [own]).wait()
        return gathered


Ranks: TypeAlias = dist.ProcessGroup | SideGroup | None
_SIDE_GROUPS = weakref.WeakKeyDictionary[dist.ProcessGroup, dict[str, SideGroup]]()


def side_group(parent: dist.ProcessGroup | None, purpose: str) -> SideGroup | None:
    """Return the one side group for a purpose, or `None` in a world of one. Collective."""
    if parent is None or parent.size() == 1:
        return None
    known = _SIDE_GROUPS.setdefault(parent, {})
    if purpose not in known or known[purpose].has_failed:
        known[purpose] = SideGroup(parent, purpose)
    return known[purpose]


def rank_in(group: Ranks) -> int:
    """Return this process's rank, where no group is a world of one."""
    return 0 if group is None else group.rank()


def gather(group: Ranks, value: T, what: str) -> list[T]:
    """Return every rank's picklable value, where no group is a world of one. Collective."""
    if group is None or group.size() == 1:
        return [value]
    if isinstance(group, SideGroup):
        return group.gather(value, what)
    values: list[Any] = [None] * group.size()
    try:
        dist.all_gather_object(values, value, group=group)
    except RuntimeError as error:
        raise group_error(group, what, error, _RULE) from error
    return values


def gather_distinct(group: Ranks, value: T, what: str) -> list[T]:
    """Return what `gather` would, sending only once a value that several ranks have."""
    digests = gather(group, hashlib.blake2b(pickle.dumps(value)).digest(), what)
    senders = {digest: rank for rank, digest in reversed(list(enumerate(digests)))}
    rank = rank_in(group)
    sent: list[Any] = gather(group, value if senders[digests[rank]] == rank else None, what)
    return [sent[senders[digest]] for digest in digests]


def run_and_sync_errors(group: Ranks, action: Callable[[], T], what: str) -> T:
    """Return a local action's result. If it fails on any rank, raise on all. Collective."""
    try:
        result = action()
    except Exception as error:
        if all(gather(group, (_sendable_type(error), str(error)), what)):
            raise
        rank = rank_in(group)
        raise _sendable_type(error)(f"{what} failed on rank {rank}: {error}") from error
    for rank, report in enumerate(gather(group, None, what)):
        if report is not None:
            raise report[0](f"{what} failed on rank {rank}: {report[1]}")
    return result


def _sendable_type(error: Exception) -> type[Exception]:
    """Return the nearest type of `error` that every rank can unpickle and build from a message."""
    for kind in type(error).__mro__:
        is_ours = kind.__module__ in ("planner.spec.errors", "sharding.base.errors")
        if is_ours or kind in (ValueError, TypeError, MemoryError):
            return kind
    return RuntimeError
