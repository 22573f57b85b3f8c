"""The weight of a table whose pieces lie on several devices of this one process."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sharding.state.boxes import Part, copy_overlaps, whole_box
from sharding.state.pieces import fill_from
from sharding.torch_private import StoragelessTensor, map_tensors

_aten = torch.ops.aten


class SpreadTensor(StoragelessTensor):
    """Stands for the whole tensor. Loading and saving go piece by piece.

    Any other operation works on a copy joined on CPU, which is written back if it is changed.
    """

    _parts: Callable[[], list[Part]]

    def __new__(cls, shape: Sequence[int], like: Tensor, parts: Callable[[], list[Part]]) -> Any:
        tensor = cls.shell(shape, like)
        tensor._parts = parts
        return tensor

    def __init__(self, *_: Any) -> None:
        pass

    def parts(self) -> list[Part]:
        """Return a view of each box, on whichever device holds it."""
        return self._parts()

    def joined(self) -> Tensor:
        """Return a plain copy, on CPU."""
        whole = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        copy_overlaps([Part(whole_box(self.shape), whole)], self.parts())
        return whole

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"SpreadTensor({self.dtype} {list(self.shape)} in {len(self.parts())} parts)"

    def __getitem__(self, index: Any) -> Tensor:
        return self.joined()[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        whole = self.joined()
        whole[index] = value
        fill_from(self, whole)

    def __iter__(self) -> Any:
        return iter(self.joined())

    def numpy(self, *, force: bool = False) -> Any:
        return self.joined().numpy()

    def tolist(self) -> Any:
        return self.joined().tolist()

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.joined()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.joined().__reduce_ex__(protocol)

    @classmethod
    def run_operator(cls, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        first, name = args[0], operator.overloadpacket
        if name in (_aten.detach, _aten.alias):
            return cls(first.shape, first, first._parts)
        if name is _aten.copy_ and isinstance(first, cls) and args[1].shape == first.shape:
            return fill_from(first, args[1])
        plain_args, plain_kwargs = map_tensors(
            lambda each: each.joined() if isinstance(each, cls) else each, (args, kwargs)
        )
        result = operator(*plain_args, **plain_kwargs)
        if isinstance(first, cls) and name.__name__.endswith("_"):
            return fill_from(first, plain_args[0])
        return result
