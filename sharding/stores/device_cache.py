"""The cache on a GPU: slots on the device, over rows in pinned host memory.

The device decides what to admit and copies the rows itself, so the host never waits for it. A row
that finds no slot is read and updated in host memory.
"""

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sharding.kernels.jobs import Ints
from sharding.kernels.memory import allocate, allocate_pinned
from sharding.kernels.updates import CacheView, Update
from sharding.stores.cache import CacheStatistics, Policy
from sharding.stores.directory import AGEING_IDS
from sharding.streams import SideStream, synchronize

_BLOCK_BYTES = 32 * 2**20


class DevicePlane:
    """One tensor of a cached piece. A row is in its slot if it has one, else in `backing`."""

    def __init__(
        self, cache: "DeviceCache", row_shape: tuple[int, ...], dtype: torch.dtype
    ) -> None:
        self.cache, self.row_shape, self.dtype = cache, row_shape, dtype
        self.row_bytes = dtype.itemsize * math.prod(row_shape)
        with torch.inference_mode(False):
            self.slots = allocate((cache.capacity, *row_shape), dtype, cache.device)
            self.backing = allocate_pinned((cache.rows, *row_shape), dtype, cache.device)

    def __deepcopy__(self, memo: Any) -> "DevicePlane":
        # `dcp.async_save` copies a tensor's attributes along with its values.
        return self

    def start_from(
        self, initial: Callable[[Any], Tensor], whole_blocks: Callable[[Ints], list[range]] | None
    ) -> None:
        """Give every row its first values now, since no kernel could ask for them later."""
        self.cache.wait()
        rows, step = self.cache.rows, max(_BLOCK_BYTES // self.row_bytes, 1)
        start = 0
        while start < rows:
            block = range(start, min(start + step, rows))
            block = whole_blocks(np.array([start]))[0] if whole_blocks else block
            self.backing[block.start : block.stop], start = initial(block), block.stop
        self.cache.directory.move(self.cache.directory.fill(), self.slots, self.backing)

    def read(self, rows: Ints) -> Tensor:
        """Return some rows, on CPU, without admitting them."""
        ids, held, slots = self._find(rows)
        values = self.backing[ids]
        values[held] = self.slots[slots].cpu()
        return values

    def write(self, rows: Ints, values: Tensor) -> None:
        """Change some distinct rows, in both tiers."""
        (ids, held, slots), values = self._find(rows), values.detach().to("cpu", self.dtype)
        self.backing[ids] = values
        self.slots[slots] = values[held].to(self.slots.device)

    def add_sparse(self, change: Tensor, **options: Any) -> None:
        """Add a coalesced sparse tensor, as one of torch's own optimizers does."""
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


class DeviceCache:
    """What `RowCache` is for kernels that find a row's slot by themselves.

    Args:
        directory_type: The back end's.
    """

    is_found_by_kernels = True

    def __init__(
        self, name: str, rows: int, capacity: int, device: torch.device, directory_type: Any
    ) -> None:
        self.name, self.rows, self.capacity, self.device = name, rows, capacity, device
        self.directory = directory_type(capacity, rows, device)
        self.policy, self.awaits_update = Policy(), False
        self._planes: weakref.WeakSet[DevicePlane] = weakref.WeakSet()
        self._side, self._in_flight = SideStream(device), list[Tensor]()
        self._scores: Tensor | None = None
        self._lookups = self._unaged = 0

    def add_plane(
        self,
        row_shape: tuple[int, ...],
        dtype: torch.dtype,
        initial: Callable[[Any], Tensor] | None,
    ) -> DevicePlane:
        """Return one more tensor that travels with the rows, for as long as it lives."""
        plane = DevicePlane(self, row_shape, dtype)
        if initial is not None:
            plane.start_from(initial, None)
        self._planes.add(plane)
        return plane

    def look_up(self, plane: DevicePlane, rows: Tensor, holder: object | None) -> Any:
        """Admit rows, of which any may be -1; return the slots, each row's, and the backing."""
        self._join()
        self._lookups += 1
        self._admit(rows, range(self._lookups, self._lookups + 1), self._scores, is_use=True)
        self._unaged += len(rows) * (not self.policy.is_static)
        if self._unaged >= AGEING_IDS * self.capacity:
            self._unaged = 0
            self.directory.age()
        return plane.slots, self.directory.find(rows), plane.backing

    def end_lookup(self) -> None:
        """Do nothing: no row is pinned."""

    def begin_update(
        self, update: Update, planes: Sequence[DevicePlane], rows: Any
    ) -> tuple[Update, Any]:
        """Return an update of handles as one of slots. Its rows stay the piece's."""
        self._join()
        weight, *state = (plane.slots for plane in planes)
        backing = tuple(plane.backing.data_ptr() for plane in planes)
        view = CacheView(self.directory.address, self.rows, backing)
        return update._replace(weight=weight, state=tuple(state), cache=view), rows

    def end_update(self) -> None:
        """Do nothing: no row is pinned."""

    def prefetch(self, rows: Tensor, *, in_background: bool) -> None:
        """Admit rows on a side stream, sparing those of the latest lookup and those prefetched."""
        self._in_flight.append(rows)
        with self._side.running():
            self._admit(rows, range(self._lookups, self._lookups + 2), self._scores, is_use=False)

    def flush(self) -> None:
        """Write every changed row to host memory. All stay in the cache."""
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

    def changed_rows(self, plane: DevicePlane) -> Iterator[Ints]:
        """Yield, in batches, all rows of a plane that may differ from their first values."""
        step = max(_BLOCK_BYTES // plane.row_bytes, 1)
        for start in range(0, self.rows, step):
            yield np.arange(start, min(start + step, self.rows))

    def statistics(self) -> CacheStatistics:
        """Return the counts so far. It waits for the device."""
        self._join()
        counts, row_bytes = self.directory.counts(), sum(p.row_bytes for p in self._planes)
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
        for plane in list(self._planes):
            self.directory.move(moves, plane.slots, plane.backing)

    def _pinned(self, counts: Any) -> Tensor | None:
        if counts is None:
            return None
        return allocate_pinned((self.rows,), torch.float32, self.device).copy_(
            torch.from_numpy(counts)
        )
