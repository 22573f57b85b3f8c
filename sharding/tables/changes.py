"""Which rows of a table's piece have changed, for incremental and background saves.

Each row has a byte of marks, and an update sets all its bits. A save that increments may follow
is a *baseline*: it owns one bit, and clears it. Other writes do not say which rows they change, so
all count as changed. They show in a tensor's version or, through `.data`, in a sample of its rows.
"""

import threading
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from sharding.base.torch_compat import version_of
from sharding.kernels.jobs import Ints
from sharding.kernels.memory import allocate
from sharding.kernels.updates import CHANGED
from sharding.tables.store import store_of

# Cleared whenever the samples are taken. The other bits are the baselines'.
_SAMPLED = 1
_BASELINE_BITS = frozenset(1 << place for place in range(1, 8))


class Snapshot(Protocol):
    """A background save that is still reading a piece."""

    def preserve(self, rows: Ints) -> None:
        """Copy those of some distinct rows that it has yet to read."""

    def wait(self) -> None:
        """Wait until it has done with the piece."""


@dataclass(slots=True)
class _Watched:
    """A tensor with the piece's rows, as the last save or update left it."""

    tensor: "weakref.ref[Tensor]"
    version: tuple[int, int]
    sample: Tensor | None


class RowChanges:
    """The marks of one piece. A background save's thread may call `find_other_writes`.

    Attributes:
        marks: uint8 `[rows]`, on the weight's device.
        baselines: Each one's bit. The first is the next to be dropped.
        has_other_writes: Whether any row may have changed without its mark, until `mark_all`.
    """

    def __init__(self, weight: Tensor) -> None:
        self.marks = _new_marks(weight)
        self.baselines: dict[str, int] = {}
        self.snapshot: Snapshot | None = None
        self.has_other_writes = self._is_updating = False
        self._watched: dict[str, _Watched] = {}
        self._stamps: Tensor | None = None
        self._stride, self._lock = 1, threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the table has been saved nowhere.
        return bool, ()

    def before_rows(self, rows: Tensor) -> None:
        """Call before changing some distinct rows."""
        if snapshot := self.snapshot:
            snapshot.preserve(rows.cpu().numpy())
        self.marks.index_fill_(0, rows.to(self.marks.device), CHANGED)

    def before_all(self) -> None:
        """Call before changing any rows at all. It waits for a background save."""
        if snapshot := self.snapshot:
            snapshot.wait()
        self.has_other_writes = True

    def begin_update(self, weight: Tensor, rows: Tensor | None) -> None:
        """Call before an optimizer's step on some distinct rows, or else on any."""
        if rows is None or len(weight) != len(self.marks):
            self.before_all()
        else:
            self.before_rows(rows)
        with self._lock:
            self._check_versions()
            self._is_updating = True

    def end_update(self) -> None:
        """Call after that step. The versions that it has left are no sign of another write."""
        with self._lock:
            for each, tensor in self._live() if self._is_updating else ():
                each.version = _version(tensor)
            self._is_updating = False

    def count_fused_update(self) -> None:
        """Call for a step whose kernel sets the marks. It adds one to the weight's version."""
        if (weight := self._watched.get("")) and weight.sample is not None:
            weight.version = weight.version[0], weight.version[1] + 1

    def find_other_writes(self) -> bool:
        """Look for changes that have left no marks, and return `has_other_writes`."""
        with self._lock:
            if not self._is_updating:
                self._check_versions()
            for each, tensor in self._live():
                if each.sample is None or self.has_other_writes:
                    continue
                now = _sample(tensor, self._stride)
                # Read after the rows, since an update that is under way has marked them first.
                is_unmarked = self.marks[:: self._stride].cpu() & _SAMPLED == 0
                fits = now.shape == each.sample.shape and len(now) == len(is_unmarked)
                if not fits or not torch.equal(now[is_unmarked], each.sample[is_unmarked]):
                    self.has_other_writes = True
        return self.has_other_writes

    def check(self, tensors: Mapping[str, Tensor], stamps: Tensor | None) -> bool:
        """Bring the marks up to date between steps, and return `has_other_writes`.

        Args:
            tensors: The weight under "", and any of its optimizer state, by name.
            stamps: A dynamic table's. Lookups change them, so they are compared with a copy.
        """
        weight, self._is_updating = tensors[""], False
        if (len(weight), weight.device) != (len(self.marks), self.marks.device):
            self.marks, self.has_other_writes = _new_marks(weight), True
        elif stamps is not None and self._stamps is not None:
            self.marks.masked_fill_(stamps != self._stamps, CHANGED)
        known = self._watched
        if any(known[name].tensor() is not tensors[name] for name in known.keys() & tensors.keys()):
            self.has_other_writes = True
        return self.find_other_writes() or (bool(self.baselines) and is_replayed(weight))

    def watch(
        self, tensors: Mapping[str, Tensor], stamps: Tensor | None, stride: int | None = None
    ) -> None:
        """After `check`, remember these tensors and the earlier ones, and every `stride`-th row."""
        self._stride = stride or self._stride
        earlier = {name: each.tensor() for name, each in self._watched.items()}
        with torch.inference_mode(False):
            self._stamps = None if stamps is None else stamps.clone()
            for name, tensor in (earlier | dict(tensors)).items():
                if tensor is not None:
                    sample = _sample(tensor, self._stride) if store_of(tensor).is_direct else None
                    self._watched[name] = _Watched(weakref.ref(tensor), _version(tensor), sample)
        self.marks &= CHANGED ^ _SAMPLED

    def mark_all(self) -> None:
        """Count every row as changed."""
        self.marks.fill_(CHANGED)
        self.has_other_writes = False

    def rows_since(self, baseline: str) -> Ints:
        """Return the rows that have changed since a baseline, ascending."""
        return np.flatnonzero((self.marks & self.baselines[baseline]).bool().cpu().numpy())

    def add_baseline(self, name: str, *, sparing: str) -> None:
        """Count changes from now on. If no bit is free, the first other baseline is dropped."""
        if sparing in self.baselines:
            self.baselines[sparing] = self.baselines.pop(sparing)
        if len(self.baselines) == len(_BASELINE_BITS):
            del self.baselines[next(iter(self.baselines))]
        bit = self.baselines[name] = min(_BASELINE_BITS - set(self.baselines.values()))
        self.marks &= CHANGED ^ bit

    def demote(self, name: str) -> None:
        """Make a baseline the next to be dropped."""
        if name in self.baselines:
            self.baselines = {name: self.baselines[name]} | self.baselines

    def _live(self) -> list[tuple[_Watched, Tensor]]:
        return [(w, t) for w in self._watched.values() if (t := w.tensor()) is not None]

    def _check_versions(self) -> None:
        if any(_version(tensor) != each.version for each, tensor in self._live()):
            self.has_other_writes = True


def changes_of(holder: Any) -> RowChanges | None:
    """Return the marks of a table's weight, or of its cache, if a save needs any."""
    return getattr(holder, "_row_changes", None) or None


def track_rows(weight: Tensor) -> RowChanges:
    """Return a weight's marks, which are kept from now on."""
    changes = changes_of(weight) or RowChanges(weight)
    _attach(weight, changes)
    return changes


def stop_tracking(weight: Tensor) -> None:
    """Drop a weight's marks, unless an increment may need them."""
    if (changes := changes_of(weight)) and not changes.baselines:
        _attach(weight, None)


def tracked(weights: Iterable[Tensor]) -> dict[int, RowChanges]:
    """Return the marks, by position, of those of some weights that have any."""
    return {n: changes for n, changes in enumerate(map(changes_of, weights)) if changes}


def before_overwriting(weight: Tensor) -> None:
    """Call before changing a table other than by an update."""
    vars(weight)["_overwrites"] = count_overwrites(weight) + 1
    if changes := changes_of(weight):
        changes.before_all()


def count_overwrites(weight: Tensor) -> int:
    """Return how often a table has been loaded or reset. An inference tensor has no version."""
    return vars(weight).get("_overwrites", 0)


def mark_replayed(weight: Any) -> None:
    """Note that a CUDA graph updates a weight, and so changes rows without a word."""
    weight._is_replayed = True


def is_replayed(weight: Tensor) -> bool:
    """Whether a CUDA graph may update a weight."""
    return hasattr(weight, "_is_replayed")


def _attach(weight: Tensor, changes: RowChanges | None) -> None:
    store = store_of(weight)
    # All writes to a cached table go through its cache, which does not know the weight.
    for holder in (weight,) if store.is_direct else (weight, store):
        vars(holder)["_row_changes"] = changes


def _new_marks(weight: Tensor) -> Tensor:
    with torch.inference_mode(False):
        return allocate((len(weight),), torch.uint8, weight.device).zero_()


def _version(tensor: Tensor) -> tuple[int, int]:
    return (tensor.data_ptr(), version_of(tensor)) if store_of(tensor).is_direct else (0, 0)


def _sample(tensor: Tensor, stride: int) -> Tensor:
    """Return a copy of some rows on CPU, as integers, so that a NaN equals itself."""
    rows = tensor.detach().as_subclass(Tensor)[::stride].to("cpu", copy=True).contiguous()
    return rows.view(getattr(torch, f"int{8 * rows.itemsize}"))
