"""Reading a call's input in operators that `torch.export` can record, id checks included."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from sharding.errors import InputError
from sharding.kernels.routing import Batch
from sharding.modules.configs import Lookup, TableConfig
from sharding.modules.inputs import key_positions
from sharding.torch_private import record_check


@dataclass(slots=True, kw_only=True)
class _TracedBatch(Batch):
    """A batch whose sizes are symbols."""

    parts: Sequence[tuple[Tensor, Tensor, Tensor | None]]

    def part(self, lookup: int) -> tuple[Tensor, Tensor, Tensor | None]:
        return self.parts[self.keys[lookup]]


def trace_batch(
    features: Any,
    tables: Sequence[TableConfig],
    lookups: Sequence[Lookup],
    *,
    pooled: bool,
    weighted: bool,
) -> Batch:
    """Return the input, for any batch size and numbers of ids. Bad data raises when it is run."""
    keys: Any = key_positions(features, lookups)
    count, values = len(features.keys()), features.values()
    if values.is_floating_point():
        raise InputError(f"values must be a 1-D int32 or int64 tensor, got {values.dtype}")
    values, lengths = values.long(), features.lengths().long()
    by_key = lengths.view(count, features.stride())
    totals = by_key.sum(dim=1)
    record_check(
        (lengths >= 0).all() & (totals.sum() == values.shape[0]),
        "the lengths must be at least 0, and add up to the number of values",
    )
    if (offsets := features.offsets_or_none()) is not None:
        record_check(offsets[0] == 0, "the offsets must begin at 0")
    sizes = totals.tolist()
    weights = features.weights().float() if weighted else None
    split_weights = [None] * count if weights is None else weights.split(sizes)
    parts = list(zip(values.split(sizes), by_key.unbind(), split_weights, strict=True))
    for lookup, key in zip(lookups, keys, strict=True):
        config, ids = tables[lookup.table], parts[key][0]
        if not config.hash_ids:
            record_check(
                ((ids >= 0) & (ids < config.num_embeddings)).all(),
                f"feature '{lookup.feature}' has an id outside [0, {config.num_embeddings}) of "
                f"table '{config.name}'",
            )
    size, names = by_key.shape[1], features.keys()
    return _TracedBatch(values, lengths, weights, size, names, keys, pooled, parts=parts)
