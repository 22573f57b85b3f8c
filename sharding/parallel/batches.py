"""Finishing an epoch when the ranks have different numbers of batches."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from itertools import islice
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from sharding.base.jagged import is_jagged
from sharding.comm.objects import gather
from sharding.comm.process_group import default_device_type
from sharding.comm.transport import exchange_error
from sharding.stages.variable_batch import is_variable

T = TypeVar("T")
_JAGGED_NAMES = ("JaggedTensor", "KeyedJaggedTensor")


def pad_batches(
    batches: Iterable[T], *, empty: T | None = None, process_group: dist.ProcessGroup | None = None
) -> Iterator[T]:
    """Yield this rank's batches, then empty ones until every rank has run out. Collective.

    An empty batch adds nothing to any gradient, but still counts in the mean over ranks.

    Args:
        empty: The batch of no samples. Defaults to the last batch (another rank's, if this one has
            none) with every tensor and jagged tensor in it cut to zero samples.
    """
    if not dist.is_available() or not dist.is_initialized():
        yield from batches
        return
    device = torch.device(default_device_type(process_group))
    rank, ranks = dist.get_rank(process_group), dist.get_world_size(process_group)
    remaining, last, can_pad = iter(batches), list[T](), empty is not None
    while True:
        error = None
        try:
            fetched = list(islice(remaining, 1))
        except Exception as raised:
            fetched, error = [], raised
        last = fetched or last
        # A rank's flag is larger the lower the rank, so that the maximum names the first.
        flags = torch.tensor([bool(fetched), error is not None, not (fetched or can_pad)])
        flags = (flags * (ranks - rank)).to(device)
        try:
            dist.all_reduce(flags, dist.ReduceOp.MAX, group=process_group)
        except RuntimeError as cause:
            raise exchange_error("pad_batches", cause) from cause
        has_batch, has_failed, needs_model = flags.tolist()
        texts = (
            gather(process_group or dist.group.WORLD, str(error), "pad_batches")
            if has_failed
            else []
        )
        if error is not None:
            raise error
        if has_failed:
            failed = ranks - has_failed
            raise RuntimeError(f"rank {failed} failed to load its next batch: {texts[failed]}")
        if not has_batch:
            return
        if needs_model:
            model, can_pad = _shared_model(last, process_group), True
            last = last or [_emptied(model, device)]
        yield fetched[0] if fetched else _emptied(last[0]) if empty is None else empty


def _shared_model(last: list[Any], group: dist.ProcessGroup | None) -> Any:
    """Return some rank's latest batch, emptied. If any rank's cannot be, raise on all."""
    try:
        own: Any = [_emptied(batch, torch.device("cpu")) for batch in last]
    except TypeError as error:
        own = str(error)
    everyone = [own] * dist.get_world_size(group)
    dist.all_gather_object(everyone, own, group=group)
    for each in everyone:
        if isinstance(each, str):
            raise TypeError(each)
    return next(each[0] for each in everyone if each)


def _emptied(value: Any, device: torch.device | None = None) -> Any:
    """Return a batch with the structure of `value` and no samples."""
    if isinstance(value, Tensor):
        return (value[:0] if value.dim() else value).detach().to(device, copy=True)
    if is_jagged(value):
        parts = _emptied((value.values(), value.weights_or_none(), value.lengths()), device)
        keys = [value.keys()] if hasattr(value, "keys") else []
        kinds = type(value).__mro__
        options = _emptied_strides(value, device) if is_variable(value) else {}
        # A subclass may take other arguments.
        return next(k for k in kinds if k.__name__ in _JAGGED_NAMES)(*keys, *parts, **options)
    if isinstance(value, Mapping):
        return {key: _emptied(part, device) for key, part in value.items()}
    if isinstance(value, list | tuple):
        parts = [_emptied(part, device) for part in value]
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    if is_dataclass(value) and not isinstance(value, type):
        emptied = copy.copy(value)
        for field in fields(value):
            object.__setattr__(emptied, field.name, _emptied(getattr(value, field.name), device))
        return emptied
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(
        f"pad_batches cannot make an empty {type(value).__name__}; "
        f"pass a batch of no samples as empty="
    )


def _emptied_strides(features: Any, device: torch.device | None) -> dict[str, Any]:
    """Return the arguments with which an empty batch still has strides and inverse indices."""
    options: dict[str, Any] = {}
    if features.variable_stride_per_key():
        strides = features.stride_per_key_per_rank()
        options["stride_per_key_per_rank"] = [[0] * len(each) for each in strides]
    if inverse := features.inverse_indices_or_none():
        options["inverse_indices"] = inverse[0], inverse[1][..., :0].to(device, copy=True)
    return options
