"""The weight of a table whose pieces lie on several devices of this one process."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sharding.state.boxes import Part, copy_overlaps, whole_box
from sharding.state.pieces import fill_from
from sharding.state.virtual import VirtualTensor


class SpreadTensor(VirtualTensor):
    """Stands for the whole tensor. Loading and saving go piece by piece."""

    _parts: Callable[[], list[Part]]

    def __new__(cls, shape: Sequence[int], like: Tensor, parts: Callable[[], list[Part]]) -> Any:
        tensor = cls.shell(shape, like.dtype, like.device)
        tensor._parts = parts
        return tensor

    def parts(self) -> list[Part]:
        """Return a view of each box, on whichever device holds it."""
        return self._parts()

    def joined(self) -> Tensor:
        whole = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        copy_overlaps([Part(whole_box(self.shape), whole)], self.parts())
        return whole

    def assign(self, values: Tensor) -> None:
        fill_from(self, values)

    def twin(self) -> Any:
        return SpreadTensor(self.shape, self, self._parts)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"SpreadTensor({self.dtype} {list(self.shape)} in {len(self.parts())} parts)"
