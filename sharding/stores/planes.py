"""One tensor of a cached piece, its weight or some optimizer state, across the two tiers."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from sharding.kernels.jobs import Ints
from sharding.kernels.memory import allocate
from sharding.kernels.slots import list_unset, set_bits
from sharding.stores.backing import Bytes

if TYPE_CHECKING:
    from sharding.stores.cache import RowCache


class Plane:
    """A row is in its slot if it has one, else in the backing if ever written, else as it began.

    Args:
        row_shape: `(width,)`, or `()` for one number a row.
        initial: Returns the first values of any rows, on CPU.

    Attributes:
        slots: The cache's rows, and then the overflow buffer's.
        whole_blocks: If first values come only in blocks, returns the blocks that hold some rows.
            They are written to the backing, so that each is made once.
    """

    def __init__(
        self,
        cache: "RowCache",
        row_shape: tuple[int, ...],
        dtype: torch.dtype,
        initial: Callable[[Any], Tensor],
    ) -> None:
        self.cache, self.row_shape, self.dtype, self.initial = cache, row_shape, dtype, initial
        self.row_bytes = dtype.itemsize * (row_shape[0] if row_shape else 1)
        self.whole_blocks: Callable[[Ints], list[range]] | None = None
        self._row_type = np.dtype((np.void, self.row_bytes))
        self._allocate(cache.room)
        self._backing = cache.open_backing(self.row_bytes)
        self._written = np.zeros(-(-cache.rows // 8), dtype=np.uint8)

    def __deepcopy__(self, memo: Any) -> "Plane":
        # `dcp.async_save` copies a tensor's attributes along with its values.
        return self

    def start_from(
        self, initial: Callable[[Any], Tensor], whole_blocks: Callable[[Ints], list[range]] | None
    ) -> None:
        """Have each row get its first values when it is first wanted."""
        self.initial, self.whole_blocks = initial, whole_blocks

    def add_sparse(self, change: Tensor, **options: Any) -> None:
        """Add a coalesced sparse tensor, as one of torch's own optimizers does, to the slots."""
        places = self.cache.slots_to_change(change.indices()[0])
        indices, shape = torch.cat([places[None], change.indices()[1:]]), self.slots.shape
        moved = torch.sparse_coo_tensor(indices, change.values(), shape, check_invariants=False)
        self.slots.add_(moved, **options)
        self.cache.end_update()

    def resize(self, room: int, kept: tuple[slice, ...]) -> None:
        """Hold `room` slots from now on, keeping the values of some."""
        old = self.slots
        self._allocate(room)
        for span in kept:
            self.slots[span] = old[span]

    def load(self, rows: Ints, places: Ints) -> int:
        """Fill slots from the backing. Return the bytes read."""
        values, count = self._stored(rows)
        self._put(places, values)
        return count * self.row_bytes

    def store(self, rows: Ints, places: Ints) -> int:
        """Write slots to the backing. Return the bytes written."""
        self._keep(rows, self._get(places))
        return len(rows) * self.row_bytes

    def read(self, rows: Ints) -> Tensor:
        """Return some rows, on CPU, without admitting them."""
        with self.cache.working("reading", changes=False):
            places, values = self.cache.directory.find(rows), self._stored(rows)[0]
            if (held := places >= 0).any():
                values[held] = self._get(places[held].astype(np.int64))
            return self._typed(values)

    def write(self, rows: Ints, values: Tensor) -> None:
        """Change some distinct rows, in both tiers."""
        raw = self._raw(values.detach().to("cpu", self.dtype))
        with self.cache.working("writing"):
            self._keep(rows, raw)
            places = self.cache.directory.find(rows)
            if (held := places >= 0).any():
                self._put(places[held].astype(np.int64), raw[held])

    def written_rows(self, octets: int) -> Iterator[Ints]:
        """Yield the rows that the backing has, up to eight times `octets` at once."""
        for start in range(0, len(self._written), octets):
            if (bits := self._written[start : start + octets]).any():
                yield 8 * start + np.flatnonzero(np.unpackbits(bits, bitorder="little"))

    def _stored(self, rows: Ints) -> tuple[Bytes, int]:
        """Return rows as the slow tier has them, and how many of them it really has."""
        fresh = list_unset(self._written, rows)
        if (count := len(rows) - len(fresh)) == len(rows):
            return self._backing.read(rows), count
        values, is_written = (
            np.empty((len(rows), self.row_bytes), np.uint8),
            np.ones(len(rows), bool),
        )
        is_written[fresh] = False
        self._whole_rows(values)[is_written] = self._whole_rows(
            self._backing.read(rows[is_written])
        )
        if self.whole_blocks is None:
            made = self._raw(self.initial(torch.from_numpy(rows[fresh])))
            self._whole_rows(values)[fresh] = self._whole_rows(made)
            return values, count
        for block in self.whole_blocks(rows[fresh]):
            made, every = self._raw(self.initial(block)), np.arange(block.start, block.stop)
            own = fresh[(rows[fresh] >= block.start) & (rows[fresh] < block.stop)]
            values[own], unwritten = made[rows[own] - block.start], list_unset(self._written, every)
            if len(own) < len(block):
                self._keep(every[unwritten], made[unwritten])
        return values, count

    def _keep(self, rows: Ints, values: Bytes) -> None:
        self._backing.write(rows, values)
        set_bits(self._written, rows)

    def _allocate(self, room: int) -> None:
        with torch.inference_mode(False):
            self.slots = allocate((room, *self.row_shape), self.dtype, self.cache.device)
        # NumPy moves whole rows, several times as fast as torch moves their values.
        self._host_slots = self._raw(self.slots) if self.slots.is_cpu else None

    def _get(self, places: Ints) -> Bytes:
        if self._host_slots is not None:
            return self._host_slots.take(places, axis=0)
        return self._raw(self.slots.index_select(0, self._index(places)).cpu())

    def _put(self, places: Ints, values: Bytes) -> None:
        if self._host_slots is not None:
            self._whole_rows(self._host_slots)[places] = self._whole_rows(values)
        else:
            self.slots[self._index(places)] = self._typed(values).to(self.slots.device)

    def _whole_rows(self, values: Bytes) -> Any:
        return values.view(self._row_type)[:, 0]

    def _index(self, places: Ints) -> Tensor:
        return torch.from_numpy(places).to(self.slots.device)

    def _raw(self, values: Tensor) -> Bytes:
        flat = values.contiguous().as_strided((values.numel(),), (1,))
        return flat.view(torch.uint8).numpy().reshape(len(values), self.row_bytes)

    def _typed(self, raw: Bytes) -> Tensor:
        if not len(raw):
            return torch.empty((0, *self.row_shape), dtype=self.dtype, device="cpu")
        return torch.from_numpy(raw).view(self.dtype).view(len(raw), *self.row_shape)
