"""Finding the context of a process group, and destroying the groups that no model uses.

Models on one process group share a context: a backward pass through two of them must make its
exchanges in one order. Each rank's garbage collector runs at its own times, so groups are destroyed
only where the ranks can agree on it, which is when they are about to make new ones.
"""

import secrets
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from sharding.comm.context import ShardingContext
from sharding.comm.objects import gather
from sharding.kernels import is_device_path


class _Made(NamedTuple):
    """A context, and its groups, which torch keeps until they are destroyed."""

    world_size: int
    context: "weakref.ref[ShardingContext]"
    groups: list["weakref.ref[dist.ProcessGroup]"]


_CONTEXTS: "weakref.WeakKeyDictionary[dist.ProcessGroup, dict[object, ShardingContext]]" = (
    weakref.WeakKeyDictionary()
)
# By a name that all the context's ranks share.
_MADE: dict[str, _Made] = {}


def context_for(
    group: dist.ProcessGroup | None,
    device: torch.device,
    timeout: timedelta | None,
    tidy: Callable[[ShardingContext, Callable[[Any], list[Any]]], None],
) -> ShardingContext:
    """Return the context of `group`, where `None` is a world of one. Collective.

    Args:
        tidy: Makes a context let go of finished work, given a function that gathers. Collective.
    """
    if group is None or group.size() == 1:
        return ShardingContext(None, device, timeout)
    known = _CONTEXTS.setdefault(group, {})
    key = device, timeout, is_device_path(device)
    if all(gather(group, key in known and not known[key].has_failed, "wrapping")):
        return known[key]
    for context in known.values():
        tidy(context, lambda own: gather(group, own, "wrapping"))
    known.pop(key, None)
    name = _destroy_unused(group)
    context = known[key] = ShardingContext(group, device, timeout)
    _MADE[name] = _Made(group.size(), weakref.ref(context), context.made)
    return context


def _destroy_unused(parent: dist.ProcessGroup) -> str:
    """Destroy the groups that all their ranks have done with; return a new name. Collective."""
    own = [name for name, made in _MADE.items() if not getattr(made.context(), "users", None)]
    reports = gather(parent, (secrets.token_hex(16), own), "wrapping")
    for name, count in Counter(name for _, unused in reports for name in unused).items():
        if name in _MADE and count == _MADE[name].world_size:
            _, context, groups = _MADE.pop(name)
            for known in _CONTEXTS.values():
                for key in [key for key, each in known.items() if each is context()]:
                    del known[key]
            for group in filter(None, (each() for each in groups)):
                # Destroying the world has destroyed its groups too.
                with suppress(ValueError):
                    dist.destroy_process_group(group)
    return reports[0][0]
