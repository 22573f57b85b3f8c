"""Which id each row of a dynamic table's piece belongs to, and the table's count of steps."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sharding.base.torch_compat import version_of
from sharding.kernels.dynamic import (
    ADMISSION_BITS,
    DIGEST_PADDING,
    MAX_COUNT,
    REFUSED,
    Buckets,
    digests_of,
    stamp_of,
)
from sharding.kernels.hashing import step_key
from sharding.kernels.jobs import Ints
from sharding.kernels.memory import allocate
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
    reports that moment for every optimizer, so `settle` finds it out before the step is needed.

    Attributes:
        ids: int64, the id of each row; `stamps`, as `sharding.kernels.dynamic` describes.
        header: int64 on CPU, the same on every rank.
        counts: This rank's ids `ADMITTED`, `EVICTED`, `EXPIRED` and `REFUSED` so far.
        is_primary: False where another rank holds the same rows, and counts for them.
        new_slots: Those admitted in this step, unless the table is fused.
    """

    def __init__(self, config: TableConfig, rows: range, device: torch.device) -> None:
        self.config, self.rules = config, config.dynamic or DynamicIds()
        self.counts, self.is_primary = np.zeros(4, np.int64), True
        self._has_warned = self._has_gradient = self._is_applied = False
        with torch.inference_mode(False):
            self.header = torch.tensor([FORMAT_VERSION, 0, 0, 0], device="cpu")
            self.take_piece(
                rows, *(allocate((len(rows),), torch.int64, device).zero_() for _ in "is")
            )

    def take_piece(self, rows: range, ids: Tensor, stamps: Tensor) -> None:
        """Hold these rows from now on."""
        self.rows, self.ids, self.stamps = rows, ids, stamps
        self._words, self._pins = self.header.numpy(), list[_Pin]()
        self.new_slots: list[Tensor] = []
        self._arrays: tuple[int, tuple[Tensor, Tensor, Tensor]] | None = None

    def reset(self, seed: int) -> None:
        """Empty the piece, and start again from step 0."""
        self.load(torch.tensor([FORMAT_VERSION, 0, 0, seed], device="cpu"))
        self.ids.zero_()
        self.stamps.zero_()

    def load(self, header: Tensor) -> None:
        """Take a header, once `ids` and `stamps` have been given its table's."""
        self.header.copy_(header)
        self._has_gradient, self._pins, self.new_slots = False, [], []
        self._expire()
        for stamps in self.stamps.split(_BLOCK_ROWS):
            stamps.masked_fill_(stamps < self.oldest_stamp, 0)

    def copy_from(self, other: "DynamicStore") -> None:
        """Take the header of a store that has all of these rows, and its ids for them."""
        own = slice(*(edge - other.rows.start for edge in (self.rows.start, self.rows.stop)))
        self.ids.copy_(other.ids[own])
        self.stamps.copy_(other.stamps[own])
        self.load(other.header)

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
        return int(self._words[STEP])

    @property
    def seed(self) -> int:
        """Keys the first rows and the admissions."""
        return int(self._words[SEED])

    @property
    def oldest_stamp(self) -> int:
        """The least stamp of an id that is held."""
        return stamp_of(int(self._words[OLDEST_STEP]))

    @property
    def version(self) -> tuple[int, int]:
        """Stays the same for as long as no row that a pending call has read can change its id."""
        return self.step, version_of(self.stamps)

    def settle(self, weight: Tensor) -> None:
        """Count the step if it has ended. Every rank gets the same count, whenever it calls."""
        if self._has_gradient and (self._is_applied or weight.grad is None):
            self._words[STEP] += 1
            self._has_gradient, self.new_slots = False, []
            self._pins = [pin for pin in self._pins if not pin.call.is_delivered]
            self._expire()

    def expect_update(self, weight: Tensor) -> None:
        self.settle(weight)
        self.note_gradient()

    def note_gradient(self) -> None:
        """Let the step end when the weight's gradient has been applied."""
        self._has_gradient, self._is_applied = True, False

    def holds(self, state: Tensor) -> bool:
        return store_of(state).is_direct

    def begin_update(self, update: Update, rows: Any) -> tuple[Update, Any]:
        # A slot depends on the capacity, and stochastic rounding must not.
        return update._replace(first_row=0, slot_rows=self.ids), rows

    def end_update(self) -> None:
        self._is_applied = True

    def buckets(self, *, admits: bool) -> Buckets:
        """Return the piece as the kernels take it."""
        # Anything may have written to a state dict's views.
        version, arrays = version_of(self.ids) + version_of(self.stamps), self._arrays
        if arrays is None or arrays[0] != version:
            arrays = self._arrays = version, (self.ids.data, self.stamps.data, self._digests())
        _, step, oldest, seed = self._words.tolist()
        place = self.config.num_embeddings, self.rows.start, stamp_of(oldest)
        if not admits:
            return Buckets(*arrays[1], *place)
        share = self.rules.admit_probability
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

    def _drop_closed_pins(self) -> None:
        if self._pins:
            self._pins = [p for p in self._pins if p.call.is_delivered or p.call.is_open()]

    def _expire(self) -> None:
        if (ttl := self.rules.ttl_steps) is not None:
            self._words[OLDEST_STEP] = max(int(self._words[OLDEST_STEP]), self.step - ttl)

    def _digests(self) -> Tensor:
        with torch.inference_mode(False):
            digests = allocate((len(self.ids) + DIGEST_PADDING,), torch.uint8, self.ids.device)
            digests.zero_()
            for start in range(0, len(self.ids), _BLOCK_ROWS):
                own = slice(start, min(start + _BLOCK_ROWS, len(self.ids)))
                digests[own] = digests_of(self.ids[own]) * (self.stamps[own] != 0)
        return digests

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(("_words", "_pins", "_arrays", "new_slots"))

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
