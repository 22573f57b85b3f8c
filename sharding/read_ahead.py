"""Reading each of some iterators one batch ahead, without changing what they yield."""

import sys
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sharding.stages.exchange import as_bytes
from sharding.structures import find_tensors, moved
from sharding.torch_private import batches_yielded


class _Fetched(NamedTuple):
    """A batch, or what the iterator raised in its place."""

    batch: Any
    error: Exception | None


class _Kept(NamedTuple):
    """An iterator's next batch.

    Attributes:
        owner: A weak reference to the iterator, or the iterator if it allows none.
        yielded: The count of a `DataLoader`'s batches, which falls when it starts a new epoch.
    """

    owner: object
    yielded: int
    fetched: _Fetched


class ReadAhead:
    """Keeps the next batch of each iterator, on a device, for as long as the iterator lives."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._kept: dict[int, _Kept] = {}

    def clear(self) -> None:
        """Forget the batches that were read ahead."""
        self._kept.clear()

    def take(self, batches: Iterator[Any]) -> tuple[Any, Any]:
        """Return what `next` would, and the batch after it or `None`."""
        key, kept = id(batches), self._kept
        own = kept.pop(key, None)
        self._drop_abandoned()
        # With persistent workers, `iter(loader)` rewinds the same iterator.
        is_next = own and own.yielded <= batches_yielded(batches)
        batch, error = own.fetched if own and is_next else self._fetch(batches)
        if error is not None:
            raise error
        copies = [(each, _bytes(each).clone()) for each in find_tensors(batch)]
        coming = self._fetch(batches)
        remaining = set(map(id, find_tensors(batch)))
        if not all(id(each) in remaining and _bytes(each).equal(copy) for each, copy in copies):
            raise RuntimeError(
                "the iterator wrote its next batch over the last, which the pipeline still needs; "
                "yield new tensors, in a new container, for each batch"
            )
        try:
            owner: object = weakref.ref(batches, lambda _: kept.pop(key, None))
        except TypeError:
            owner = batches
        kept[key] = _Kept(owner, batches_yielded(batches), coming)
        return batch, coming.batch

    def _fetch(self, batches: Iterator[Any]) -> _Fetched:
        try:
            return _Fetched(moved(next(batches), self._device), None)
        except StopIteration:
            return _Fetched(None, StopIteration())
        except Exception as error:
            return _Fetched(None, error)

    def _drop_abandoned(self) -> None:
        """Let go of the iterators that nothing else holds, and so of their workers."""
        lone = _Kept(object(), 0, _Fetched(None, None))
        for key, each in list(self._kept.items()):
            is_strong = not isinstance(each.owner, weakref.ref)
            if is_strong and sys.getrefcount(each.owner) == sys.getrefcount(lone.owner):
                self._kept.pop(key, None)


def _bytes(tensor: Tensor) -> Tensor:
    """Return what holds a tensor's values, in a form in which NaN equals NaN."""
    values = tensor.detach()
    if values.layout is not torch.strided or values.is_nested:
        values = (values.coalesce() if values.is_sparse else values).values()
    return as_bytes(values.contiguous())
