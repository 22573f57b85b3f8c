"""Admitting ids to dynamic tables: each gets a slot, its first row and fresh optimizer state."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from sharding.kernels.backend import Backend
from sharding.kernels.dynamic import ADMITTED
from sharding.kernels.jobs import Ints
from sharding.kernels.memory import Buffers
from sharding.optim.registry import optimizers_of
from sharding.optim.tables import starting_value
from sharding.tables.dynamic.store import DynamicStore
from sharding.tables.info import TableInfo
from sharding.tables.initial import first_rows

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
            _start_rows(tables[index], *admitted[:, starts[index] : starts[index] + count])
    # Last, since a warning may be set to raise.
    for index in changed:
        tables[index][2].count(counts[index])
    return slots


def reset_state(optimizer: Optimizer, weight: Tensor, slots: Tensor) -> None:
    """Give some rows of a table the state with which an optimizer starts them."""
    groups = optimizer.param_groups
    if len(groups) > 1:
        groups = [group for group in groups if any(each is weight for each in group["params"])]
    for name, value in optimizer.state.get(weight, {}).items():
        if isinstance(value, Tensor) and value.dim() and not value.is_sparse:
            value.data.index_fill_(0, slots, starting_value(name, groups[0]))


def _start_rows(table: Table, slots: Tensor, numbers: Tensor) -> None:
    weight, info, store = table
    values = first_rows(info.config, store.seed, numbers, info.columns.to(weight.device))
    # Through `.data`, since a new version of the weight would look like an optimizer's step.
    weight.data.index_copy_(0, slots, values.to(weight.dtype))
    for optimizer in optimizers_of(weight):
        reset_state(optimizer, weight, slots)
    with torch.inference_mode(False):
        store.new_slots.append(slots.clone())
