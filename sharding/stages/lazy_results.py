"""Letting a model go on with its dense layers while its collections' results travel."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sharding.comm.context import ShardingContext
from sharding.comm.transport import Awaitable


class LazyResults:
    """The calls on some ranks whose results may not have been waited for.

    Attributes:
        started: `None` where a call must wait before it returns.
    """

    def __init__(self, _: ShardingContext) -> None:
        self.started: list[Awaitable[Any]] | None = None

    @contextmanager
    def allowed(self) -> Iterator[None]:
        """Let calls in the block return at once, and wait for them all when it ends."""
        outer, self.started = self.started, []
        try:
            yield
            for each in self.started or ():
                each.wait()
        finally:
            self.started = outer


def lazy_results(context: ShardingContext) -> LazyResults:
    """Return the one of these ranks."""
    return context.state(LazyResults)
