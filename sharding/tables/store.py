"""The seam between the stages and optimizers, and the place where a shard's rows are kept."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sharding.kernels.memory import allocate
from sharding.kernels.updates import Update


class Store:
    """Keeps the rows of one shard's weight and optimizer state, and says which slot each is in.

    This form is the device's memory, where a row's slot is its number. Other forms, the caches
    and the dynamic tables, give their tensors a `_store` attribute.

    Attributes:
        is_direct: Whether the kernels read the weight by row, with no call of `resolve`.
        fuses_update: Whether `begin_update` can do without the rows, so that one kernel may sum
            the gradients and apply them.
    """

    is_direct = fuses_update = True

    def resolve(self, weight: Tensor, rows: Any, call: object | None) -> Any:
        """Return the slots of the rows that `Backend.rows_read` gave, for `Backend.use_slots`.

        On the host that is the slots' values and each row's int32 slot. The Triton back end takes
        the values, each row's int64 slot or -1, and the tensor that holds the rows without one.

        Args:
            call: Lives for as long as a backward pass may update these rows, if one may.
        """
        raise NotImplementedError

    def release(self) -> None:
        """End a lookup. The slots that `resolve` returned are no longer valid."""

    def prefetch(self, weight: Tensor, rows: Any) -> None:
        """Start to prepare for a later `resolve` of these rows. It never changes a result."""

    def new_state(
        self, weight: Tensor, shape: Sequence[int], dtype: torch.dtype, start: float | None
    ) -> Tensor:
        """Return a tensor of optimizer state, kept as the weight is, filled with any `start`."""
        values = allocate(tuple(shape), dtype, weight.device)
        return values if start is None else values.fill_(start)

    def is_same(self, first: Tensor, second: Tensor) -> bool:
        """Whether two tensors in this store are the same memory."""
        return first.is_set_to(second)

    def holds(self, state: Tensor) -> bool:
        """Whether a tensor of optimizer state is kept as `new_state` keeps one."""
        return store_of(state) is self

    def expect_update(self, weight: Tensor) -> None:
        """Note that the weight is about to be given a gradient."""

    def settle(self, weight: Tensor) -> None:
        """Note the end of an expected update if the weight has no gradient, as when it is fused."""

    def begin_update(self, update: Update, rows: Any) -> tuple[Update, Any]:
        """Return an update, and its distinct rows, as the kernels take them."""
        return update, rows

    def end_update(self) -> None:
        """End the update that was given rows."""


_MEMORY = Store()


def store_of(tensor: Tensor) -> Store:
    """Return the store of a table's weight, or of its optimizer state."""
    return getattr(tensor, "_store", _MEMORY)
