"""A piece of a table behind a cache."""

import math
import os
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from planner.spec.placement import Piece, cache_rows
from sharding.kernels import select_backend
from sharding.kernels.jobs import Ints
from sharding.tables.cache.backing import scratch_folder
from sharding.tables.cache.base import Cache, CacheStatistics, Policy
from sharding.tables.cache.device import DeviceCache
from sharding.tables.cache.host import HostCache
from sharding.tables.cache.tensor import CachedTensor
from sharding.tables.changes import before_overwriting
from sharding.tables.initial import block_rows
from sharding.tables.shard import LocalShard

STRATEGIES = ("lfu", "dataset")


class CachedShard(LocalShard):
    """Keeps a share of its rows on the device. Its `weight` is a handle without storage.

    Args:
        form: The same piece on `meta`, which says what a row is and how it begins.
        name: What errors call the table.
    """

    def __init__(
        self,
        form: LocalShard,
        name: str,
        device: torch.device,
        cache_ratio: float,
        cache_dir: str | os.PathLike[str] | None,
    ) -> None:
        if "_parameters" not in vars(self):
            nn.Module.__init__(self)
        self.config, self.piece, self.shape = form.config, form.piece, form.shape
        # In a tuple, so that its weight on `meta` is not one of the model's.
        self._form = (form,)
        sizes = name, self.shape[0], cache_rows(self.shape[0], cache_ratio), device
        self._cache: Cache
        if directory_type := select_backend(device).directory_type:
            self._cache = DeviceCache(*sizes, directory_type)
        else:
            self._cache = HostCache(
                *sizes, scratch_folder(cache_dir) if device.type == "cpu" else None
            )
        self._weight_buffer: Any = self._cache.add_buffer(self.shape[1:], form.dtype, None)
        self.weight = nn.Parameter(CachedTensor(self._weight_buffer), requires_grad=False)

    @property
    def dtype(self) -> torch.dtype:
        return self._form[0].dtype

    def stored_columns(self, piece: Piece) -> list[int]:
        return self._form[0].stored_columns(piece)

    def encode_rows(self, values: Tensor, rows: Ints, output_dtype: torch.dtype) -> Tensor:
        return self._form[0].encode_rows(values, rows, output_dtype)

    def initialise(self, key: int) -> None:
        """Give the piece its first values: on CPU, each row when it is first wanted."""
        before_overwriting(self.weight)
        blocks = partial(_blocks_of, self.piece.rows, block_rows(self.config))
        initial = partial(_initial, self._form[0], key)
        self._weight_buffer.start_from(initial, None if self.config.init_fn is None else blocks)

    def statistics(self) -> CacheStatistics:
        """Return this rank's hits, evictions and bytes moved."""
        return self._cache.statistics(self.weight)

    def flush(self) -> None:
        """Write the changed rows to the slow tier, and keep them. No read or save needs it."""
        self._cache.flush()

    def warm_up(
        self, ids_freq_mapping: Any, warmup_ratio: float = 0.7, evict_strategy: str = "lfu"
    ) -> None:
        """Start the cache again, with a share of it filled by the most frequent rows.

        Args:
            ids_freq_mapping: How often each id of the whole table occurs, or `None`.
            evict_strategy: "lfu" evicts the rows used least of late, starting from these counts.
                "dataset" evicts those with the lowest counts, and among equals the highest ids.
        """
        strategy = str(getattr(evict_strategy, "name", evict_strategy)).lower()
        if strategy not in STRATEGIES:
            raise ValueError(f"evict_strategy must be 'lfu' or 'dataset', got {evict_strategy!r}")
        if not isinstance(warmup_ratio, Real) or not 0 <= warmup_ratio <= 1:
            raise ValueError(f"warmup_ratio must be from 0 to 1, got {warmup_ratio!r}")
        counts, is_static = self._own_counts(ids_freq_mapping), strategy == "dataset"
        wanted = 0 if counts is None else math.ceil(round(self._cache.capacity * warmup_ratio, 6))
        policy = Policy(is_static, counts if is_static else None)
        self._cache.restart(policy, _most_frequent(counts, wanted), counts)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self._cache.capacity:,} rows cached"

    def _own_counts(self, given: Any) -> Any:
        if given is None:
            return None
        counts = np.asarray(given.detach().cpu().float() if isinstance(given, Tensor) else given)
        rows = self.config.num_embeddings
        if counts.shape != (rows,) or counts.dtype.kind not in "iuf" or not counts.min() >= 0:
            raise ValueError(
                f"ids_freq_mapping of {self._cache.name} needs a count of 0 or more for each of "
                f"its {rows:,} ids, got {counts.dtype} of shape {list(counts.shape)}"
            )
        return counts[self.piece.rows.start : self.piece.rows.stop].astype(np.float32)


def find_caches(model: nn.Module) -> dict[str, CachedShard]:
    """Return this rank's cache of each cached table, by the module name of its `weight`.

    Each has `statistics()`, `warm_up(...)` and `flush()`, none of which is collective.
    """
    return {name: each for name, each in model.named_modules() if isinstance(each, CachedShard)}


def _initial(form: LocalShard, key: int, rows: range | Tensor) -> Tensor:
    first = form.piece.rows.start
    rows = range(rows.start + first, rows.stop + first) if isinstance(rows, range) else rows + first
    return form.initial_block(key, rows, torch.device("cpu")).to(form.dtype)


def _blocks_of(held: range, size: int, rows: Ints) -> list[range]:
    """Return, counted within the piece, its share of each block that has one of `rows`."""
    starts = np.unique((rows + held.start) // size) * size - held.start
    return [range(max(start, 0), min(start + size, len(held))) for start in starts.tolist()]


def _most_frequent(counts: Any, wanted: int) -> Ints:
    """Return the rows with the highest counts, and among equals the first, in order."""
    if not wanted:
        return np.zeros(0, dtype=np.int64)
    least = np.partition(counts, -wanted)[-wanted]
    above = np.flatnonzero(counts > least)
    return np.sort(np.append(above, np.flatnonzero(counts == least)[: wanted - len(above)]))
