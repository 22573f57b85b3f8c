"""Which id each row of a dynamic table's piece belongs to, and the table's count of steps."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sharding.base.torch_compat import is_exporting, version_of
from sharding.kernels.dynamic import (
    ADMISSION_BITS,
    DIGEST_PADDING,
    EXPIRED,
    MAX_COUNT,
    REFUSED,
    Buckets,
    digests_of,
    stamp_of,
)
from sharding.kernels.hashing import step_key
from sharding.kernels.jobs import Ints
from sharding.kernels.memory import allocate, upload
from sharding.kernels.updates import Update
from sharding.tables.configs import DynamicIds, TableConfig
from sharding.tables.store import Store, store_of

# The words of a table's header. No id that was last seen before `OLDEST_STEP` is held.
FORMAT, STEP, OLDEST_STEP, SEED = range(4)
FORMAT_VERSION = 1
_BLOCK_ROWS = 2**20


@dataclass(eq=False, slots=True)
class PendingCall:
    """A call whose rows a backward pass may update. All ranks that hold a row must agree on it.

    Attributes:
        is_open: Tells whether a backward pass can still reach the call.
        slots: Returns the call's slots, or -1, in one of its tables.
        has_stamped: Whether the call has stamped its ids, as a training call does.
        is_delivered: Whether a backward pass has given the tables its gradient.
    """

    is_open: Callable[[], bool]
    slots: Callable[[int], Tensor]
    has_stamped: bool
    is_delivered: bool = False


class _Pin(NamedTuple):
    call: PendingCall
    table: int
    step: int


class DynamicStore(Store):
    """Keeps some whole buckets of a dynamic table. A slot is a row of the weight.

    A step ends once the table has had a gradient, and that has been applied or dropped. Nothing
    reports a dropped gradient, so `settle` looks for one before the step is needed.

    Attributes:
        ids: int64, the id of each row; `stamps`, as `sharding.kernels.dynamic` describes.
        header: int64, the same on every rank. Anything may write to it through a state dict.
        counts: This rank's ids `ADMITTED`, `EVICTED`, `EXPIRED` and `REFUSED` so far.
        is_primary: False where another rank holds the same rows, and counts for them.
        new_slots: Those admitted in this step, unless the table is fused.
        last_pass: The backward pass that last reached an unsharded table.
        training_calls: How many calls could have changed `ids` and `stamps`.
    """

    training_calls = 0

    def __init__(self, config: TableConfig, rows: range, device: torch.device) -> None:
        self.config, self.rules = config, config.dynamic or DynamicIds()
        self.counts, self.is_primary = np.zeros(4, np.int64), True
        self._has_warned = self._has_gradient = False
        self._words = [FORMAT_VERSION, 0, 0, 0]
        with torch.inference_mode(False):
            ids, stamps = (allocate((len(rows),), torch.int64, device).zero_() for _ in range(2))
        self.take_piece(rows, ids, stamps)

    def take_piece(self, rows: range, ids: Tensor, stamps: Tensor) -> None:
        """Hold these rows from now on."""
        with torch.inference_mode(False):
            # An inference tensor has no version, by which to tell that it has been written to.
            self.ids, self.stamps = (t.clone() if t.is_inference() else t for t in (ids, stamps))
            words = self._read_header() if hasattr(self, "header") else self._words
            self.header = torch.tensor(words, device=ids.device)
        self.rows, self._header_version, self._pins = rows, version_of(self.header), list[_Pin]()
        self.new_slots: list[Tensor] = []
        self.last_pass: int | None = None
        self._arrays: tuple[int, tuple[Tensor, Tensor, Tensor]] | None = None

    def reset(self, seed: int) -> None:
        """Empty the piece, and start again from step 0."""
        self.ids.zero_()
        self.stamps.zero_()
        self.load([FORMAT_VERSION, 0, 0, seed])

    def load(self, header: Sequence[int]) -> None:
        """Take a header's words, once `ids` and `stamps` have been given its table's."""
        self._words, self._header_version = list(header), version_of(self.header)
        self._has_gradient, self._pins, self.new_slots = False, [], []
        self._set_step(header[STEP])
        if self.is_primary and not self.stamps.is_meta:
            # They will be counted when their rows are taken, but expired before this load.
            self.counts[EXPIRED] -= self.occupancy()[1]

    def occupancy(self) -> tuple[int, int]:
        """Return how many rows have an id that is held, and how many one that has expired."""
        blocks = self.stamps.split(_BLOCK_ROWS)
        held = int(sum((each >= self.oldest_stamp).sum() for each in blocks))
        return held, int(self.stamps.count_nonzero()) - held

    @property
    def words(self) -> list[int]:
        """The header's, without a read of the device."""
        return list(self._read_header())

    def copy_from(self, other: "DynamicStore") -> None:
        """Take the header of a store that has all of these rows, and its ids for them."""
        own = slice(*(edge - other.rows.start for edge in (self.rows.start, self.rows.stop)))
        self.ids.copy_(other.ids[own])
        self.stamps.copy_(other.stamps[own])
        self.load(other.words)

    def move(self, device: torch.device) -> None:
        """Follow the weight to another device. What comes from `meta` is empty."""
        if device != self.ids.device:
            with torch.inference_mode(False):
                arrays = (self.ids, self.stamps)
                moved = (
                    torch.zeros_like(a, device=device) if a.is_meta else a.to(device)
                    for a in arrays
                )
                self.take_piece(self.rows, *moved)

    @property
    def step(self) -> int:
        """The steps that had ended at the last `settle`."""
        return self._read_header()[STEP]

    @property
    def seed(self) -> int:
        """Keys the first rows and the admissions."""
        return self._read_header()[SEED]

    @property
    def oldest_stamp(self) -> int:
        """The least stamp of an id that is held."""
        return stamp_of(self._read_header()[OLDEST_STEP])

    def traced_oldest_stamp(self, weight: Tensor) -> Tensor:
        """Return what `oldest_stamp` would be after `settle`, in operators that can be exported."""
        oldest, ttl = self.header[OLDEST_STEP], self.rules.ttl_steps
        if ttl and self._has_gradient and weight.grad is None:
            oldest = oldest.maximum(self.header[STEP] + 1 - ttl)
        return (oldest + 1) * stamp_of(0)

    @property
    def version(self) -> tuple[int, int]:
        """Stays the same for as long as no row that a pending call has read can change its id."""
        return self.step, version_of(self.stamps)

    def settle(self, weight: Tensor) -> None:
        if self._has_gradient and weight.grad is None:
            self.end_update()

    def expect_update(self, weight: Tensor) -> None:
        self.settle(weight)
        self._has_gradient = True

    def holds(self, state: Tensor) -> bool:
        return store_of(state).is_direct

    def begin_update(self, update: Update, rows: Any) -> tuple[Update, Any]:
        # A slot depends on the capacity, and stochastic rounding must not.
        return update._replace(first_row=0, slot_rows=self.ids), rows

    def end_update(self) -> None:
        if self._has_gradient:
            self._has_gradient, self.new_slots = False, []
            self._pins = [pin for pin in self._pins if not pin.call.is_delivered]
            self._set_step(self.step + 1)

    def buckets(self, *, admits: bool) -> Buckets:
        """Return the piece as the kernels take it."""
        # Anything may have written to a state dict's views.
        version, arrays = version_of(self.ids) + version_of(self.stamps), self._arrays
        if arrays is None or arrays[0] != version:
            arrays = self._arrays = version, (self.ids.data, self.stamps.data, self._digests())
        _, step, oldest, seed = self._read_header()
        place = self.config.num_embeddings, self.rows.start, stamp_of(oldest)
        if not admits:
            return Buckets(*arrays[1], *place)
        share, self.training_calls = self.rules.admit_probability, self.training_calls + 1
        admission = step_key(seed, step) if share < 1 else 0, math.ceil(share * 2**ADMISSION_BITS)
        return Buckets(*arrays[1], *place, stamp_of(step), seed, *admission)

    def pin(self, call: PendingCall, table: int) -> None:
        """Keep a call's rows from eviction, until its gradient is applied or can no longer come."""
        self._drop_closed_pins()
        self._pins.append(_Pin(call, table, self.step))

    def stamp_pinned(self) -> Callable[[], None] | None:
        """Make pinned rows of earlier steps count as seen in this one; return what undoes it."""
        self._drop_closed_pins()
        older = [p for p in self._pins if not p.call.has_stamped or p.step != self.step]
        if not older:
            return None
        slots = torch.cat([pin.call.slots(pin.table) for pin in older]).long()
        stamps, slots = self.stamps.data, slots[slots >= 0]
        slots = slots[stamps[slots] > 0]
        before = stamps[slots]
        stamps[slots] = pinned = stamp_of(self.step) | (before & MAX_COUNT).clamp(max=MAX_COUNT - 1)

        def undo() -> None:
            # The count of an id that the call has really seen has grown.
            stamps[slots] = before.where(stamps[slots] == pinned, stamps[slots])

        return undo

    def count(self, counts: Ints) -> None:
        """Add a call's counts, and warn the first time that ids find no room."""
        if not self.is_primary:
            return
        self.counts += counts
        if counts[REFUSED] and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"dynamic table {self.config.name!r} has no room for {counts[REFUSED]:,} new ids, "
                f"which read zeros and do not train: every row of their buckets awaits its update. "
                f"Raise num_embeddings, now {self.config.num_embeddings:,}, to twice the distinct "
                f"ids of a step, and make calls that do not train under no_grad() or eval(). "
                f"dynamic_statistics(model) counts them from here on",
                RuntimeWarning,
                stacklevel=1,
            )

    def update_digests(self, rows: Ints) -> None:
        """Take note that only these of the table's rows have been written since `buckets`."""
        if self._arrays is None:
            return
        own = rows[(rows >= self.rows.start) & (rows < self.rows.stop)] - self.rows.start
        arrays = self._arrays[1]
        for block in torch.from_numpy(own).to(self.ids.device).split(_BLOCK_ROWS):
            arrays[2][block] = digests_of(self.ids[block]) * (self.stamps[block] != 0)
        self._arrays = version_of(self.ids) + version_of(self.stamps), arrays

    def _drop_closed_pins(self) -> None:
        if self._pins:
            self._pins = [p for p in self._pins if p.call.is_delivered or p.call.is_open()]

    def _read_header(self) -> list[int]:
        if version_of(self.header) != self._header_version:
            self._words, self._header_version = self.header.tolist(), version_of(self.header)
        return self._words

    def _set_step(self, step: int) -> None:
        words, ttl = self._words, self.rules.ttl_steps or step
        words[STEP], words[OLDEST_STEP] = step, max(words[OLDEST_STEP], step - ttl)
        if not is_exporting():
            self.write_header()

    def write_header(self) -> None:
        """Bring `header` up to date, without a new version and without a wait for the device."""
        words = self._read_header()
        if self.header.is_cpu:
            self.header.numpy()[:] = words
        elif not self.header.is_meta:
            self.header.data.copy_(upload(np.array(words), self.header.device))

    def _digests(self) -> Tensor:
        with torch.inference_mode(False):
            digests = allocate((len(self.ids) + DIGEST_PADDING,), torch.uint8, self.ids.device)
            digests.zero_()
            for start in range(0, len(self.ids), _BLOCK_ROWS):
                own = slice(start, min(start + _BLOCK_ROWS, len(self.ids)))
                digests[own] = digests_of(self.ids[own]) * (self.stamps[own] != 0)
        return digests

    def __getstate__(self) -> dict[str, Any]:
        rebuilt = ("header", "_pins", "_arrays", "new_slots")
        return {n: v for n, v in vars(self).items() if n not in rebuilt} | {"_words": self.words}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.take_piece(self.rows, self.ids, self.stamps)


def dynamic_store(weight: Tensor) -> DynamicStore | None:
    """Return a dynamic table's store with its step settled, or `None` for any other weight."""
    store = getattr(weight, "_store", None)
    if not isinstance(store, DynamicStore):
        return None
    store.settle(weight)
    return store
