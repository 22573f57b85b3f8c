"""Reading each of some iterators one batch ahead, without changing what they yield."""

import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from planner.torchrec import is_torchrec
from sharding.base.pytrees import find_tensors, moved
from sharding.base.streams import SideStream
from sharding.base.torch_compat import batches_yielded, is_sole_reference, version_of
from sharding.comm.transport import as_bytes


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


class Snapshot:
    """Tells whether tensors have changed: on a GPU by their versions, so as not to wait for it."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._seen = [
            (
                each,
                version_of(each)
                if each.is_cuda and not each.is_inference()
                else _bytes(each).clone(),
            )
            for each in tensors
        ]

    def matches(self, tensors: Iterable[Tensor]) -> bool:
        """Whether these are still the same tensors, with the same values."""
        return list(map(id, tensors)) == [id(each) for each, _ in self._seen] and all(
            _bytes(each).equal(seen) if isinstance(seen, Tensor) else version_of(each) == seen
            for each, seen in self._seen
        )


class ReadAhead:
    """Keeps the next batch of each iterator, on a device, for as long as the iterator lives.

    Batches are copied on `stream`, which the caller must join before it uses the coming one.
    """

    def __init__(self, device: torch.device, stream: SideStream) -> None:
        self._device, self._stream = device, stream
        self._wait_for_copy: Callable[[], None] = lambda: None
        self._kept: dict[int, _Kept] = {}
        # The key of the last step's iterator, if that had another batch.
        self._last_key: int | None = None
        self._lost_batches = 0

    def clear(self) -> None:
        """Forget the batches that were read ahead."""
        self._kept.clear()
        self._last_key = None

    def take(self, batches: Iterator[Any]) -> tuple[Any, Any]:
        """Return what `next` would, and the batch after it or `None`."""
        key, kept = id(batches), self._kept
        own = kept.pop(key, None)
        self._drop_abandoned()
        self._count_lost(is_lost=own is None and self._last_key not in (None, *kept))
        # With persistent workers, `iter(loader)` rewinds the same iterator.
        is_next = own and own.yielded <= batches_yielded(batches)
        batch, error = own.fetched if own and is_next else self._fetch(batches)
        if error is not None:
            raise error
        self._stream.join()
        before, coming = Snapshot(find_tensors(batch)), self._fetch(batches)
        if not before.matches(find_tensors(batch)):
            raise RuntimeError(
                "the iterator wrote its next batch over the last, which the pipeline still needs; "
                "yield new tensors, in a new container, for each batch"
            )
        try:
            owner: object = weakref.ref(batches, lambda _: kept.pop(key, None))
        except TypeError:
            owner = batches
        kept[key] = _Kept(owner, batches_yielded(batches), coming)
        self._last_key = key if coming.error is None else None
        return batch, coming.batch

    def _count_lost(self, *, is_lost: bool) -> None:
        """Warn once two steps in a row have each lost the batch that was read ahead."""
        self._lost_batches = self._lost_batches + 1 if is_lost else 0
        if self._lost_batches == 2:
            warnings.warn(
                "progress gets a new iterator at each step, and the batch that it reads ahead of "
                "each is lost with that iterator; make the iterator once, outside the loop",
                stacklevel=1,
            )

    def _fetch(self, batches: Iterator[Any]) -> _Fetched:
        # The iterator may write its next batch to the pinned memory that the last is copied from.
        self._wait_for_copy()
        try:
            batch = next(batches)
            with self._stream.running():
                # TorchRec always calls `to`, so its batches may also convert themselves there.
                if is_torchrec(batch, "Pipelineable"):
                    placed = batch.to(self._device, non_blocking=self._device.type != "cpu")
                else:
                    placed = moved(batch, self._device)
            self._wait_for_copy = self._stream.mark()
            return _Fetched(placed, None)
        except StopIteration:
            return _Fetched(None, StopIteration())
        except Exception as error:
            return _Fetched(None, error)

    def _drop_abandoned(self) -> None:
        """Let go of the iterators that nothing else holds, and so of their workers."""
        for key, each in list(self._kept.items()):
            if not isinstance(each.owner, weakref.ref) and is_sole_reference(each, "owner"):
                self._kept.pop(key, None)


class QueuedReadAhead(ReadAhead):
    """Reads two batches ahead into one queue, from whichever iterators, as TorchRec does."""

    def __init__(self, device: torch.device, stream: SideStream) -> None:
        super().__init__(device, stream)
        self._queue: deque[Any] = deque()
        self._exhausted: object = None

    def clear(self) -> None:
        """Forget the batches that were read ahead."""
        self._queue.clear()
        self._exhausted = None

    def take(self, batches: Iterator[Any]) -> tuple[Any, Any]:
        """Return the oldest batch, and the one after it or `None`."""
        for _ in range(1 if self._queue else 3):
            if batches is not self._exhausted:
                batch, error = self._fetch(batches)
                self._exhausted = batches if isinstance(error, StopIteration) else None
                if error is None:
                    self._queue.append(batch)
                elif self._exhausted is None:
                    raise error
        if not self._queue:
            raise StopIteration
        self._stream.join()
        return self._queue.popleft(), self._queue[0] if self._queue else None


def _bytes(tensor: Tensor) -> Tensor:
    """Return what holds a tensor's values, in a form in which NaN equals NaN."""
    values = tensor.detach()
    if values.layout is not torch.strided or values.is_nested:
        values = (values.coalesce() if values.is_sparse else values).values()
    return as_bytes(values.contiguous())
