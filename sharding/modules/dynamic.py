"""Looking ids up in an unsharded dynamic table."""

import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sharding.base.torch_compat import backward_id, is_exporting
from sharding.kernels import select_backend
from sharding.kernels.dynamic import stamp_of
from sharding.kernels.memory import Buffers
from sharding.kernels.reference.dynamic import find_slots
from sharding.optim.admission import Table, resolve_ids
from sharding.optim.torch_optim_checks import watch_steps_of_dynamic_tables
from sharding.tables.dynamic.store import DynamicStore, PendingCall


def find_rows(table: Table, ids: Tensor, *, admits: bool) -> Tensor:
    """Return each id's row, or -1. A call must give all its ids of a table at once."""
    weight, _, store = table
    capacity, shape = store.config.num_embeddings, (len(store.ids), store.config.embedding_dim)
    if admits and (weight.shape, weight.device) != (shape, store.ids.device):
        raise ValueError(
            f"the weight of dynamic table {store.config.name!r} is {list(weight.shape)} on "
            f"{weight.device}, but its ids need {list(shape)} on {store.ids.device}; "
            f"sharding.checkpoint.load takes a table to another capacity"
        )
    if is_exporting():
        return find_slots(ids, store.ids, store.stamps, capacity, store.traced_oldest_stamp(weight))
    distinct, places, counts = ids.unique(return_inverse=True, return_counts=True)
    given = torch.stack([distinct, counts], dim=1), _one_span(distinct), Buffers(weight.device)
    return resolve_ids(select_backend(weight.device), [table], [admits], *given).long()[places]


def read_trained_rows(table: Table, ids: Tensor, slots: Tensor, *, has_stamped: bool) -> Tensor:
    """Return the rows in some slots, and keep them from eviction until they are updated."""
    weight, info, store = table
    if not info.fused:
        watch_steps_of_dynamic_tables()
    rows = _TrainedRows.apply(weight, store, ids, slots)
    node = weakref.ref(rows.grad_fn)
    rows.grad_fn.pending = PendingCall(lambda: node() is not None, lambda _: slots, has_stamped)
    store.pin(rows.grad_fn.pending, 0)
    return rows


def _one_span(ids: Tensor) -> Any:
    return np.array([[0, 0, len(ids)]])


class _TrainedRows(torch.autograd.Function):
    """Rows in FP32 at least, and zeros for a slot of -1, with a sparse gradient."""

    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, store: DynamicStore, ids: Tensor, slots: Tensor
    ) -> Tensor:
        ctx.save_for_backward(ids, slots)
        ctx.weight, ctx.store, ctx.version = weight, store, store.version
        rows = weight.index_select(0, slots.clamp(min=0)).masked_fill_(slots[:, None] < 0, 0)
        return rows.to(torch.promote_types(rows.dtype, torch.float32))

    @staticmethod
    def backward(ctx: Any, gradients: Tensor) -> tuple[Tensor, None, None, None]:
        (ids, slots), weight, store = ctx.saved_tensors, ctx.weight, ctx.store
        if ctx.version != store.version:
            # An id that has expired since may still have its row.
            capacity = store.config.num_embeddings
            slots = find_slots(ids, store.ids, store.stamps, capacity, stamp_of(0)).where(
                slots >= 0, -1
            )
        # Other calls' nodes may come in this pass, before the weight has its gradient.
        if store.last_pass != backward_id():
            store.expect_update(weight)
        store.last_pass, ctx.pending.is_delivered = backward_id(), True
        moves = slots >= 0
        sparse = torch.sparse_coo_tensor(
            slots[moves][None], gradients[moves], weight.shape, check_invariants=False
        )
        return sparse, None, None, None
