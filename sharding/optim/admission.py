"""Admitting ids to dynamic tables: each gets a slot, its first row and fresh optimizer state."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from sharding.kernels.backend import Backend
from sharding.kernels.dynamic import ADMITTED, NewRows
from sharding.kernels.jobs import Ints
from sharding.kernels.memory import Buffers
from sharding.optim.registry import optimizers_of
from sharding.optim.tables import starting_value
from sharding.tables.changes import changes_of
from sharding.tables.configs import init_range
from sharding.tables.dynamic.store import DynamicStore
from sharding.tables.info import TableInfo
from sharding.tables.initial import custom_rows

Table = tuple[Tensor, TableInfo, DynamicStore]


def resolve_ids(
    backend: type[Backend[Any, Any]],
    tables: Sequence[Table],
    admits: Sequence[bool],
    distinct: Tensor,
    spans: Ints,
    buffers: Buffers,
) -> Tensor:
    """Return the slots of some ids, as `DynamicKernels.resolve` takes and gives them."""
    pieces, pinned = [], []
    for (weight, _, store), is_training in zip(tables, admits, strict=True):
        store.settle(weight)
        pieces.append(store.buckets(admits=is_training))
        if is_training and (undo := store.stamp_pinned()):
            pinned.append(undo)
    slots, counts, admitted, starts = backend.dynamic.resolve(pieces, distinct, spans, buffers)
    for undo in pinned:
        undo()
    changed = np.flatnonzero(counts.any(axis=1)).tolist()
    for index in changed:
        if count := counts[index, ADMITTED]:
            _start_rows(backend, tables[index], admitted[:, starts[index] : starts[index] + count])
    # Last, since a warning may be set to raise.
    for index in changed:
        tables[index][2].count(counts[index])
    return slots


def starting_state(optimizer: Optimizer, weight: Tensor) -> list[tuple[Tensor, float]]:
    """Return an optimizer's tensors with a table's rows, and the value that each starts from."""
    groups = optimizer.param_groups
    if len(groups) > 1:
        groups = [group for group in groups if any(each is weight for each in group["params"])]
    return [
        (value.data, starting_value(name, groups[0]))
        for name, value in optimizer.state.get(weight, {}).items()
        if isinstance(value, Tensor) and not value.is_sparse
        if (value.shape[:1], value.device) == (weight.shape[:1], weight.device)
    ]


def _start_rows(backend: type[Backend[Any, Any]], table: Table, admitted: Tensor) -> None:
    weight, info, store = table
    config, columns = info.config, info.columns.to(weight.device)
    state = [
        each for optimizer in optimizers_of(weight) for each in starting_state(optimizer, weight)
    ]
    if changes := changes_of(weight):
        changes.before_rows(admitted[0])
    # Through `.data`, since a new version of the weight would look like an optimizer's step.
    rows = weight.data, store.seed, columns, config.embedding_dim, init_range(config)
    backend.dynamic.start_rows(NewRows(admitted, *rows, state))
    if config.init_fn:
        values = custom_rows(config, admitted[1].tolist()).to(weight)[:, columns]
        weight.data.index_copy_(0, admitted[0], values)
    if not info.fused:
        store.new_slots.append(admitted[0].clone())
