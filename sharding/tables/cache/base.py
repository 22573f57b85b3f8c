"""What the cache that the host runs and the one that a GPU runs have in common."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sharding.kernels.jobs import Ints
from sharding.tables.cache.tensor import CachedBuffer, CachedTensor, Initial
from sharding.tables.store import Store


@dataclass(frozen=True, slots=True, kw_only=True)
class CacheStatistics:
    """One rank's cache of one table. The counts run from its making.

    Attributes:
        capacity: The slots; `resident` rows are in them, and `pinned` ones await their update.
        hits: The distinct rows of each lookup that were there; `misses`, the others.
        evictions: The rows that lost their slot to another.
        overflows: The rows that found no slot, and spent their step in the overflow buffer.
        bytes_read: From the slow tier, optimizer state included; `bytes_written` likewise.
    """

    capacity: int
    resident: int
    pinned: int
    hits: int = 0
    misses: int = 0
    evictions: int = 0
    overflows: int = 0
    bytes_read: int = 0
    bytes_written: int = 0

    @property
    def hit_rate(self) -> float:
        """The share of hits, or 0 before the first lookup."""
        return self.hits / max(self.hits + self.misses, 1)


class Policy(NamedTuple):
    """Which rows a cache evicts: the least used lately, unless `is_static`.

    Attributes:
        counts: If static, each row's FP32 frequency. Without any, the last rows go first.
    """

    is_static: bool = False
    counts: Any = None


class Cache(Store, ABC):
    """`capacity` slots on a device for a shard's `rows`. A row's weight and state move together.

    Attributes:
        name: What errors call the table.
    """

    is_direct = False

    def __init__(self, name: str, rows: int, capacity: int, device: torch.device) -> None:
        self.name, self.rows, self.capacity, self.device = name, rows, capacity, device
        self.policy = Policy()
        self._buffers: weakref.WeakSet[Any] = weakref.WeakSet()

    def new_state(
        self, weight: Tensor, shape: Sequence[int], dtype: torch.dtype, start: float | None
    ) -> Tensor:
        def initial(rows: Any) -> Tensor:
            return torch.full((len(rows), *shape[1:]), start or 0, dtype=dtype, device="cpu")

        return CachedTensor(self.add_buffer(tuple(shape[1:]), dtype, initial))

    def is_same(self, first: Any, second: Any) -> bool:
        return first.buffer is second.buffer

    @abstractmethod
    def add_buffer(
        self, row_shape: tuple[int, ...], dtype: torch.dtype, initial: Initial | None
    ) -> CachedBuffer:
        """Return one more tensor that moves with the rows, for as long as it lives."""

    @abstractmethod
    def flush(self) -> None:
        """Write every changed row to the slow tier. All stay in the cache."""

    @abstractmethod
    def restart(self, policy: Policy, rows: Ints, scores: Any) -> None:
        """Go on under another policy, with only these rows, scored from every row's `scores`."""

    @abstractmethod
    def changed_rows(self, buffer: Any) -> Iterator[Ints]:
        """Yield, in batches, all rows of a buffer that may differ from their first values."""

    @abstractmethod
    def statistics(self, weight: Tensor) -> CacheStatistics:
        """Return the counts so far. On a GPU it waits for the device."""
