"""Input errors that the device records, for a later call to raise. Only a world of one has them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from sharding.base.errors import InputError
from sharding.base.streams import is_capturing, synchronize
from sharding.kernels.backend import Backend, Call
from sharding.kernels.jobs import words_of
from sharding.kernels.routing import BAD_ID, BAD_LENGTH, BAD_OFFSET, BAD_TOTAL, FAULT, Batch
from sharding.stages.inputs import TableIds, id_error, length_error, offset_error, total_error
from sharding.stages.variable_batch import expansion_of
from sharding.tables.configs import FeatureBinding, TableConfig


class DeferredErrors:
    """One collection's first unreported fault, in host memory that the device writes to."""

    def __init__(
        self,
        backend: Backend[Any, Any],
        configs: Sequence[TableConfig],
        lookups: Sequence[FeatureBinding],
    ) -> None:
        self.backend, self._configs, self._lookups = backend, configs, lookups
        is_pinned = backend.device.type == "cuda"
        with torch.inference_mode(False):
            words = torch.zeros(words_of(FAULT), dtype=torch.int64, device="cpu")
            self._words = words.pin_memory() if is_pinned else words
        self._fault = self._words.numpy().view(FAULT)
        self._names: Sequence[str] = ()

    def begin(self, batch: Batch, features: Any) -> None:
        """Raise an earlier batch's error. Give a sequence batch its sizes, if the host has them."""
        capturing = is_capturing(self.backend.device)
        if self._fault[0].kind and not capturing:
            self.check()
        if batch.pooled:
            return
        counts: list[int] | None
        if len(batch.names) == 1:
            counts = [len(batch.values)]
        elif isinstance(features, TableIds):
            counts = features.length_per_key(self._lookups)
        else:
            counts = features.length_per_key_or_none()
        if batch.weights is not None:
            # torch's operators pool these rows, and need lengths that are known to be valid.
            counts = None
        if counts is None and capturing:
            raise RuntimeError(
                "a CUDA graph cannot wait to learn how many rows each feature returns; give the "
                "KeyedJaggedTensor its length_per_key, and no weights that need a gradient"
            )
        if counts is None:
            return
        if (len(counts), sum(counts)) != (len(batch.names), len(batch.values)) or min(counts) < 0:
            raise InputError(
                f"length_per_key is {list(counts)}, but there are {len(batch.names)} keys and "
                f"{len(batch.values)} values; give each key's number of values, or leave it out"
            )
        batch.key_bounds = np.cumsum([0, *counts])

    def takes(self, call: Call) -> bool:
        """Have the device record the call's fault, unless the host must wait for its sizes."""
        if not call.batch.pooled and call.batch.key_bounds is None:
            return False
        if expansion_of(call.batch):
            # torch's operators expand the results, and need indices that are known to be valid.
            return False
        self._names = call.batch.names
        self.backend.defer_check(call, self._words, _digest(self._names))
        return True

    def check(self) -> None:
        """Wait for the device, and raise the error of the first batch that it has refused."""
        synchronize(self.backend.device)
        fault = self._fault.copy()[0]
        self._fault[0] = 0
        if fault.kind:
            raise InputError(
                f"an earlier batch was refused, and changed no table: {self._error(fault)}"
            )

    def _error(self, fault: Any) -> InputError:
        names = self._names
        if fault.names != _digest(names):
            names = [f"key {position}" for position in range(fault.keys)]
        if fault.kind == BAD_OFFSET:
            return offset_error(names, fault.found)
        if fault.kind == BAD_LENGTH:
            return length_error(names[fault.index], fault.found, fault.sample, fault.ids)
        if fault.kind == BAD_TOTAL:
            return total_error(names, fault.found, fault.ids)
        if fault.kind == BAD_ID:
            lookup = self._lookups[fault.index]
            return id_error(lookup, self._configs[lookup.table], fault.found, fault.sample)
        return InputError(
            f"length_per_key differs from the lengths at feature {names[fault.index]!r}, which add "
            f"up to {fault.found}; give each key's number of values, or leave it out"
        )


def _digest(names: Sequence[str]) -> int:
    return hash(tuple(names)) % 2**31
