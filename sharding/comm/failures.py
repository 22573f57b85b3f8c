"""Ending every rank's wait when one rank fails between two exchanges, and telling them why.

The rank leaves its error in each group's store, and closes its connections. The others' collectives
then fail at once, and they look in the store.
"""

import json
from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from sharding.base.errors import CacheError
from sharding.comm.transport import STAGE_RULE, exchange_error

_KEY = "shardwise/failure"
# What the other ranks raise: the first of these that the error is, or else the last.
_KINDS = (CacheError, MemoryError, torch.OutOfMemoryError, RuntimeError)
_GLOO_MARKS = ("gloo/transport", "timeout caused pair closure")
_UNUSED_TAG = 2**31 - 1


def report_failure(
    groups: Iterable[dist.ProcessGroup], rank: int, what: str, error: Exception
) -> None:
    """Leave the error that the other ranks raise once their connections are closed."""
    kind = next((n for n, each in enumerate(_KINDS) if isinstance(error, each)), -1)
    cause = str(error) if isinstance(error, CacheError) else repr(error)
    for group in groups:
        with suppress(RuntimeError):
            report = json.dumps([kind, f"{what} failed on rank {rank}: {cause}"])
            group.get_group_store().compare_set(_KEY, "", report)


def close_connections(groups: Iterable[dist.ProcessGroup]) -> None:
    """Make the other ranks' collectives on those of some groups that use Gloo fail at once."""
    for group in (each for each in groups if dist.get_backend(each) == "gloo"):
        for peer in set(range(group.size())) - {group.rank()}:
            # Gloo has no abort, but closes a group's connections when a receive times out.
            with suppress(RuntimeError):
                never = group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG)
                never.wait(timedelta(milliseconds=1))


def reported_failure(group: dist.ProcessGroup) -> Exception | None:
    """Return the error that a rank of the group has reported, if one has."""
    # The store may have gone with the rank that served it.
    with suppress(RuntimeError):
        if (store := group.get_group_store()).check([_KEY]):
            kind, message = json.loads(store.get(_KEY))
            return _KINDS[kind](message)
    return None


def is_gloo_error(error: Exception) -> bool:
    """Whether an error is that of a Gloo collective, which has no class of its own."""
    return type(error) is RuntimeError and any(each in str(error) for each in _GLOO_MARKS)


def group_error(
    group: dist.ProcessGroup, what: str, error: Exception, rule: str = STAGE_RULE
) -> Exception:
    """Return the error for a collective that did not complete."""
    # After a timeout the store's host may be the one that hangs, and a report would have come.
    reported = None if "Timed out" in str(error) else reported_failure(group)
    return reported or exchange_error(what, error, rule)
