"""The exchanges of a retrieval call: its arguments and errors, its queries, and their results."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor

from sharding.base.errors import InputError
from sharding.comm.context import ShardingContext
from sharding.modules.sharded import ShardedCollection

T = TypeVar("T")


class Ranks:
    """The processes that call a collection together, each with its own queries.

    Attributes:
        sizes: Each one's number of queries, after `agree`.
    """

    def __init__(self, collection: Any, what: str) -> None:
        is_shared = isinstance(collection, ShardedCollection) and collection._state.context.others
        self._context: ShardingContext | None = collection._state.context if is_shared else None
        self.rank, self._what = self._context.rank if self._context else 0, what
        self._where = f" in {collection._state.name}" if is_shared else ""
        self.sizes: list[int] = []

    def agree(self, prepare: Callable[[], tuple[T, int, str, Any]]) -> tuple[T, list[Any]]:
        """Check a call's arguments, and raise any rank's error on all.

        Args:
            prepare: Returns its result, the number of queries, a description of the call that must
                be the same on every rank, and a value for the other ranks.
        """

        def describe() -> tuple[T, tuple[int, str, Any]]:
            result, size, call, value = prepare()
            return result, (size, call + self._where, value)

        prepared = self.sync(describe)
        self.sizes, calls, values = map(list, zip(*prepared[1], strict=True))
        if other := next((rank for rank, call in enumerate(calls) if call != calls[0]), 0):
            raise InputError(
                f"rank 0 calls {calls[0]}, but rank {other} calls {calls[other]}; every rank must "
                f"make the same call, with its own queries"
            )
        return prepared[0], values

    def sync(self, action: Callable[[], tuple[T, Any]]) -> tuple[T, list[Any]]:
        """Return an action's first result, and every rank's second. Raise any rank's error."""
        if self._context is None:
            own, shared = action()
            return own, [shared]
        try:
            own, shared = action()
        except Exception as error:
            self._share(None, error)
            raise
        return own, self._share(shared, None)

    def _share(self, value: Any, error: Exception | None) -> list[Any]:
        kind = InputError if isinstance(error, InputError) else RuntimeError
        reports = self.gather((value, error and (kind, str(error))))
        for rank, (_, problem) in enumerate(reports):
            if problem:
                raise problem[0](f"{self._what}, rank {rank}: {problem[1]}") from error
        return [each for each, _ in reports]

    def gather(self, value: T) -> list[T]:
        """Return every rank's picklable value."""
        return self._context.gather(value, self._what) if self._context else [value]

    def join(self, own: Tensor, sizes: Sequence[int] | None = None) -> Tensor:
        """Return all ranks' rows of a tensor, which has one a query unless `sizes` are given."""
        if self._context is None:
            return own
        shapes = [(size, *own.shape[1:]) for size in sizes or self.sizes]
        return torch.cat(self._context.exchange_tensors([own] * len(shapes), shapes, self._what))

    def join_lists(
        self, lengths: Tensor, ids: Tensor, counts: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        """Return all ranks' lists of ids, one a query, given each rank's number of ids."""
        if not any(counts):
            return lengths.new_zeros(sum(self.sizes)), ids
        return self.join(lengths), self.join(ids, counts)

    def to_owners(self, everyones: Tensor) -> Tensor:
        """Send each rank the rows of its queries, and return `[ranks, own queries, ...]`."""
        if self._context is None:
            return everyones[None]
        parts = everyones.split(self.sizes)
        shapes = [parts[self.rank].shape] * len(parts)
        return torch.stack(self._context.exchange_tensors(parts, shapes, self._what))

    def fatal(self) -> Any:
        """Return a block of local work, whose failure must not leave the other ranks waiting."""
        return self._context.fatal(self._what) if self._context else nullcontext()
