"""A batch of lists of different lengths."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor

from sharding.base.errors import InputError
from sharding.base.torch_compat import register_container

TENSORS = ("_values", "_weights", "_lengths", "_offsets")


# These are dataclasses because DDP looks inside dataclasses for the tensors of a model's output.
@dataclass(init=False, eq=False)
class JaggedBase:
    """What jagged tensors share, keyed or not."""

    _values: Tensor
    _weights: Tensor | None
    _lengths: Tensor | None
    _offsets: Tensor | None

    def __init__(
        self, values: Tensor, weights: Tensor | None, lengths: Tensor | None, offsets: Tensor | None
    ) -> None:
        if lengths is None and offsets is None:
            raise InputError(f"a {type(self).__name__} needs lengths or offsets")
        self._values, self._weights = values, weights
        self._lengths = None if lengths is None else _as_counts(lengths, values)
        self._offsets = None if offsets is None else _as_counts(offsets, values)

    def values(self) -> Tensor:
        """Return all entries, list after list."""
        return self._values

    def weights(self) -> Tensor:
        """Return one weight an entry, or raise if there are none."""
        if self._weights is None:
            raise ValueError(f"this {type(self).__name__} has no weights; use weights_or_none()")
        return self._weights

    def weights_or_none(self) -> Tensor | None:
        """Return one weight an entry, if there are any."""
        return self._weights

    def lengths(self) -> Tensor:
        """Return each list's length."""
        return self.offsets().diff() if self._lengths is None else self._lengths

    def offsets(self) -> Tensor:
        """Return where each list begins, and then where the last one ends."""
        if self._offsets is not None:
            return self._offsets
        lengths = self.lengths()
        return torch.cat([lengths.new_zeros(1), lengths.cumsum(0, dtype=lengths.dtype)])

    def lengths_or_none(self) -> Tensor | None:
        """Return the lengths if they were given."""
        return self._lengths

    def offsets_or_none(self) -> Tensor | None:
        """Return the offsets if they were given, or have been computed."""
        return self._offsets

    def device(self) -> torch.device:
        """Return the device of the values."""
        return self._values.device

    def to(
        self,
        device: torch.device | str,
        non_blocking: bool = False,
        dtype: torch.dtype | None = None,
    ) -> Self:
        """Return the same batch on `device`, with any weights in `dtype`."""
        moved = self._mapped(lambda each: each.to(device, non_blocking=non_blocking))
        if moved._weights is not None:
            moved._weights = moved._weights.to(dtype)
        return moved

    def pin_memory(self) -> Self:
        """Return the same batch in page-locked memory, as a `DataLoader` asks."""
        return self._mapped(Tensor.pin_memory)

    def record_stream(self, stream: torch.Stream) -> None:
        """Keep the memory from being reused until a CUDA stream has done its work."""
        self._mapped(lambda each: each.record_stream(stream))

    def size_in_bytes(self) -> int:
        """Return the size of the tensors that this holds."""
        held = [each for each in vars(self).values() if isinstance(each, Tensor)]
        return sum(each.numel() * each.element_size() for each in held)

    def _pairs_to_copy(self, source: Any) -> dict[str, tuple[Tensor | None, Tensor | None]]:
        """Return, by name, each tensor that `copy_` fills and its source."""
        pairs = {
            "values": (self._values, source.values()),
            "weights": (self._weights, source.weights_or_none()),
        }
        if self._lengths is not None:
            pairs["lengths"] = self._lengths, source.lengths()
        if self._offsets is not None:
            pairs["offsets"] = self._offsets, source.offsets()
        return pairs

    def _copy_tensors(self, source: Any, non_blocking: bool) -> None:
        pairs = self._pairs_to_copy(source)
        for name, pair in pairs.items():
            own, given = (None if each is None else list(each.shape) for each in pair)
            if own != given:
                raise InputError(
                    f"copy_ needs equal shapes, but the {name} are {own} here and {given} in the "
                    f"source; copy into empty_like(source, device)"
                )
        for target, tensor in pairs.values():
            if target is not None and tensor is not None:
                target.copy_(tensor, non_blocking=non_blocking)

    def _mapped(self, function: Callable[[Tensor], Any]) -> Self:
        mapped = object.__new__(type(self))
        for name, value in vars(self).items():
            setattr(mapped, name, function(value) if isinstance(value, Tensor) else value)
        return mapped


@dataclass(init=False, eq=False)
class JaggedTensor(JaggedBase):
    """A batch of lists of different lengths: `values` holds them end to end."""

    def __init__(
        self,
        values: Tensor,
        weights: Tensor | None = None,
        lengths: Tensor | None = None,
        offsets: Tensor | None = None,
    ) -> None:
        super().__init__(values, weights, lengths, offsets)

    def __fx_create_arg__(self, tracer: Any) -> Any:
        parts = (self._values, self._weights, self._lengths, self._offsets)
        return tracer.create_proxy("call_function", type(self), parts, {}).node

    @classmethod
    def from_dense(cls, values: Sequence[Tensor], weights: Sequence[Tensor] | None = None) -> Self:
        """Return the batch of some lists."""
        joined = end_to_end(values)
        lengths = torch.tensor(
            [each.shape[0] for each in values], dtype=torch.int32, device=joined.device
        )
        return cls(joined, None if weights is None else end_to_end(weights), lengths)

    @classmethod
    def from_dense_lengths(
        cls, values: Tensor, lengths: Tensor, weights: Tensor | None = None
    ) -> Self:
        """Return the first `lengths` entries of each row of `values`, `[lists, length, ...]`."""
        kept = torch.arange(values.shape[1], device=values.device) < lengths[:, None]
        return cls(values[kept], None if weights is None else weights[kept], lengths)

    @classmethod
    def empty(
        cls,
        is_weighted: bool = False,
        device: torch.device | str | None = None,
        values_dtype: torch.dtype | None = None,
        weights_dtype: torch.dtype | None = None,
        lengths_dtype: torch.dtype = torch.int32,
    ) -> Self:
        """Return a batch of no lists."""
        weights = torch.empty(0, dtype=weights_dtype, device=device) if is_weighted else None
        values = torch.empty(0, dtype=values_dtype, device=device)
        lengths = values.new_empty(0, dtype=lengths_dtype)
        return cls(values, weights, lengths, lengths.clone())

    @classmethod
    def empty_like(cls, jt: Any, device: torch.device | str | None = None) -> Self:
        """Return a batch of no lists, with the types of `jt`.

        With a `device`, return unfilled tensors of the same shapes there, for `copy_` to fill.
        """
        if device is None:
            parts = jt.values(), jt.weights_or_none(), jt.lengths()
            return cls(*(each if each is None else each.new_empty(0) for each in parts))  # type: ignore[arg-type]
        given = cls(jt.values(), jt.weights_or_none(), jt.lengths_or_none(), jt.offsets_or_none())
        return given._mapped(lambda each: torch.empty_like(each, device=device))

    def copy_(self, jt: Any, non_blocking: bool = False) -> Self:
        """Fill this batch's tensors from a batch of the same shapes, and return this one."""
        self._copy_tensors(jt, non_blocking)
        return self

    def __str__(self) -> str:
        if self._values.is_meta:
            return repr(self)
        lists, weights = as_lists(self)
        text = lists if weights is None else f'"values": {lists},\n    "weights": {weights}'
        return f"JaggedTensor({{\n    {text}\n}})\n"

    def to_dense_weights(self) -> list[Tensor] | None:
        """Return `to_dense` of the weights, if there are any."""
        weights = self._weights
        return None if weights is None else JaggedTensor(weights, offsets=self.offsets()).to_dense()

    def to_padded_dense_weights(
        self, desired_length: int | None = None, padding_value: float = 0.0
    ) -> Tensor | None:
        """Return `to_padded_dense` of the weights, if there are any."""
        if self._weights is None:
            return None
        weights = JaggedTensor(self._weights, None, self._lengths, self._offsets)
        return weights.to_padded_dense(desired_length, padding_value)

    def to_dense(self) -> list[Tensor]:
        """Return the lists one by one."""
        return [self._values[start:stop] for start, stop in pairwise(self.offsets().tolist())]

    def to_padded_dense(
        self, desired_length: int | None = None, padding_value: float = 0.0
    ) -> Tensor:
        """Return `[lists, length, ...]`: each list cut or padded at its end.

        The length defaults to the longest list's.
        """
        lengths, values = self.lengths(), self._values
        width: Any = desired_length
        if width is None:
            # `int` and `len` would fix an exported program to its example's sizes.
            width = torch.cat([lengths, lengths.new_zeros(1)]).max().item()
        steps = torch.arange(width, device=values.device)
        positions = (self.offsets()[:-1, None] + steps).where(
            steps < lengths[:, None], values.shape[0]
        )
        padded = torch.cat([values, values.new_full((1, *values.shape[1:]), padding_value)])
        return padded.index_select(0, positions.flatten()).view(*positions.shape, *values.shape[1:])


register_container(JaggedTensor, TENSORS, lambda _: {})
# A saved program holds its example input as a pickle.
torch.serialization.add_safe_globals([JaggedTensor])


def is_jagged(value: object) -> bool:
    """Whether a value is a jagged tensor, keyed or not, ours or TorchRec's."""
    return hasattr(value, "weights_or_none") and not isinstance(value, type)


def _as_counts(counts: Tensor, values: Tensor) -> Tensor:
    # `torch.tensor([])` and `torch.zeros(n)` are float32, and are how people write "no entries".
    is_float = isinstance(counts, Tensor) and counts.dtype.is_floating_point
    is_empty = is_float and isinstance(values, Tensor) and not values.numel()
    return counts.long() if is_empty else counts


def end_to_end(tensors: Sequence[Tensor]) -> Tensor:
    """Return `torch.cat` of the tensors. Empty ones have no say in its type, so ids stay exact."""
    if any(each.dtype != tensors[0].dtype for each in tensors):
        tensors = [each for each in tensors if each.shape[0]] or tensors
    return torch.cat(list(tensors)) if tensors else torch.zeros(0, dtype=torch.int64)


def select_lists(lengths: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """Return the lengths of the lists at `indices`, and the positions of their entries."""
    selected = lengths.index_select(0, indices)
    shifts = lengths.cumsum(0).index_select(0, indices) - selected.cumsum(0)
    positions = shifts.repeat_interleave(selected)
    return selected, positions + torch.arange(positions.shape[0], device=positions.device)


def as_lists(batch: JaggedTensor) -> tuple[list[Any], list[Any] | None]:
    """Return the values and any weights as nested lists, even if the lengths do not add up."""
    values, weights = [each.tolist() for each in batch.to_dense()], batch.to_dense_weights()
    return values, None if weights is None else [each.tolist() for each in weights]
