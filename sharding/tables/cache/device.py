"""The cache on a GPU: slots on the device, over rows in pinned host memory.

The device decides what to admit and copies the rows itself, so the host never waits for it. A row
that finds no slot is read and updated in host memory.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sharding.base.streams import SideStream, synchronize
from sharding.kernels.jobs import Ints
from sharding.kernels.memory import allocate, allocate_pinned
from sharding.kernels.updates import CacheView, Update
from sharding.tables.cache.base import Cache, CacheStatistics, Policy
from sharding.tables.cache.directory import AGEING_IDS
from sharding.tables.cache.tensor import CachedBuffer, Initial, WholeBlocks


class DeviceBuffer(CachedBuffer):
    """A row is in its slot if it has one, else in `backing`."""

    cache: "DeviceCache"

    def __init__(
        self, cache: "DeviceCache", row_shape: tuple[int, ...], dtype: torch.dtype
    ) -> None:
        super().__init__(cache, row_shape, dtype)
        with torch.inference_mode(False):
            self.slots = allocate((cache.capacity, *row_shape), dtype, cache.device)
            self.backing = allocate_pinned((cache.rows, *row_shape), dtype, cache.device)

    def start_from(self, initial: Initial, whole_blocks: WholeBlocks) -> None:
        """Give every row its first values now, since no kernel could ask for them later."""
        self.cache.wait()
        start, rows = 0, self.cache.rows
        while start < rows:
            block = range(start, min(start + self.block_rows, rows))
            block = whole_blocks(np.array([start]))[0] if whole_blocks else block
            self.backing[block.start : block.stop], start = initial(block), block.stop
        self.cache.directory.move(self.cache.directory.fill(), self.slots, self.backing)

    def read(self, rows: Ints) -> Tensor:
        ids, held, slots = self._find(rows)
        values = self.backing[ids]
        values[held] = self.slots[slots].cpu()
        return values

    def read_flushed(self, rows: Ints) -> Tensor:
        return self.backing[torch.from_numpy(rows)]

    def write(self, rows: Ints, values: Tensor) -> None:
        (ids, held, slots), values = self._find(rows), values.detach().to("cpu", self.dtype)
        self.backing[ids] = values
        self.slots[slots] = values[held].to(self.slots.device)

    def add_sparse(self, change: Tensor, **options: Any) -> None:
        rows, places = change.indices()[0].unique(return_inverse=True)
        ids, indices = rows.cpu().numpy(), torch.cat([places[None], change.indices()[1:]])
        values = self.read(ids).to(change.device)
        own = torch.sparse_coo_tensor(
            indices, change.values(), values.shape, check_invariants=False
        )
        self.write(ids, values.add_(own, **options))

    def _find(self, rows: Ints) -> tuple[Tensor, Tensor, Tensor]:
        """Return the rows as a tensor, whether each has a slot, and those slots."""
        self.cache.wait()
        ids = torch.from_numpy(np.ascontiguousarray(rows))
        slots = self.cache.directory.find(ids.to(self.slots.device))
        return ids, (slots >= 0).cpu(), slots[slots >= 0]


class DeviceCache(Cache):
    """The cache for kernels that find a row's slot by themselves. No row is ever pinned.

    Args:
        directory_type: The back end's.
    """

    def __init__(
        self, name: str, rows: int, capacity: int, device: torch.device, directory_type: Any
    ) -> None:
        super().__init__(name, rows, capacity, device)
        self.directory = directory_type(capacity, rows, device)
        self._side, self._in_flight = SideStream(device), list[Tensor]()
        self._scores: Tensor | None = None
        self._lookups = self._unaged = 0

    def add_buffer(
        self, row_shape: tuple[int, ...], dtype: torch.dtype, initial: Initial | None
    ) -> DeviceBuffer:
        buffer = DeviceBuffer(self, row_shape, dtype)
        if initial is not None:
            buffer.start_from(initial, None)
        self._buffers.add(buffer)
        return buffer

    def resolve(self, weight: Any, rows: Tensor, call: object | None) -> Any:
        """Admit rows, of which any may be -1; return the slots, each row's, and the backing."""
        self._join()
        self._lookups += 1
        self._admit(rows, range(self._lookups, self._lookups + 1), self._scores, is_use=True)
        self._unaged += len(rows) * (not self.policy.is_static)
        if self._unaged >= AGEING_IDS * self.capacity:
            self._unaged = 0
            self.directory.age()
        return weight.buffer.slots, self.directory.find(rows), weight.buffer.backing

    def begin_update(self, update: Update, rows: Any) -> tuple[Update, Any]:
        """Return an update of the slots. The rows stay, since the kernels look them up."""
        self._join()
        handles: list[Any] = [update.weight, *update.state]
        buffers = [each.buffer for each in handles]
        weight, *state = (buffer.slots for buffer in buffers)
        backing = tuple(buffer.backing.data_ptr() for buffer in buffers)
        view = CacheView(self.directory.address, self.rows, backing)
        return update._replace(weight=weight, state=tuple(state), cache=view), rows

    def prefetch(self, weight: Tensor, rows: Tensor) -> None:
        """Admit rows on a side stream, sparing those of the latest lookup and those prefetched."""
        self._in_flight.append(rows)
        with self._side.running():
            self._admit(rows, range(self._lookups, self._lookups + 2), self._scores, is_use=False)

    def flush(self) -> None:
        self._join()
        self._move(self.directory.flush())
        self.wait()

    def restart(self, policy: Policy, rows: Ints, scores: Any) -> None:
        """Go on under another policy, with only those of these rows that find a slot."""
        self.flush()
        self.directory.clear()
        self.policy, self._scores = policy, self._pinned(policy.counts)
        if len(rows):
            first = self._scores if policy.is_static else self._pinned(scores)
            ids = torch.from_numpy(np.append(rows, -1)).to(self.device)
            self._admit(ids, range(self._lookups, self._lookups + 1), first, is_use=False)
            self.wait()

    def changed_rows(self, buffer: DeviceBuffer) -> Iterator[Ints]:
        return (np.arange(*block.indices(self.rows)) for block in buffer.blocks(self.rows))

    def statistics(self, weight: Tensor) -> CacheStatistics:
        self._join()
        counts, row_bytes = self.directory.counts(), sum(p.row_bytes for p in self._buffers)
        return CacheStatistics(
            **{name: counts[name] for name in ("resident", "hits", "misses", "evictions")},
            capacity=self.capacity,
            pinned=0,
            overflows=counts["misses"] - counts["filled"],
            bytes_read=counts["admitted"] * row_bytes,
            bytes_written=counts["written_back"] * row_bytes,
        )

    def wait(self) -> None:
        """Wait until no kernel can touch the host's rows."""
        self._join()
        synchronize(self.device)

    def _join(self) -> None:
        if self._in_flight:
            self._side.join()
            self._in_flight.clear()

    def _admit(self, rows: Tensor, stamps: range, scores: Tensor | None, *, is_use: bool) -> None:
        options = {"scores": 0 if scores is None else scores.data_ptr(), "is_use": is_use}
        self._move(self.directory.admit(rows, stamps, by_row=self.policy.is_static, **options))

    def _move(self, moves: Any) -> None:
        for buffer in list(self._buffers):
            self.directory.move(moves, buffer.slots, buffer.backing)

    def _pinned(self, counts: Any) -> Tensor | None:
        if counts is None:
            return None
        return allocate_pinned((self.rows,), torch.float32, self.device).copy_(
            torch.from_numpy(counts)
        )
