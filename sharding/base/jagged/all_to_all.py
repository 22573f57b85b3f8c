"""The methods by which TorchRec's sharded modules send a `KeyedJaggedTensor` between ranks.

Our own stages use none of them.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from sharding.base.jagged.tensor import select_lists


class AllToAllMethods:
    """A base of `KeyedJaggedTensor`."""

    def dist_labels(self: Any) -> list[str]:
        """Return the name of each tensor to send."""
        strides = ["strides"] * self.variable_stride_per_key()
        return ["lengths", "values", *strides, *["weights"] * (self.weights_or_none() is not None)]

    def dist_tensors(self: Any) -> list[Tensor]:
        """Return the tensors to send."""
        return [
            torch.tensor(self.stride_per_key(), device=self.device())
            if label == "strides"
            else getattr(self, label)()
            for label in self.dist_labels()
        ]

    def dist_splits(self: Any, key_splits: list[int]) -> list[list[int]]:
        """Return how much of each tensor goes to each rank, given how many keys do."""
        spans = list(pairwise(accumulate(key_splits, initial=0)))
        lists, entries = (
            [bounds[stop] - bounds[start] for start, stop in spans]
            for bounds in (self.lengths_offset_per_key(), self.offset_per_key())
        )
        splits = {"lengths": lists, "values": entries, "strides": key_splits, "weights": entries}
        return [splits[label] for label in self.dist_labels()]

    @classmethod
    def dist_init(
        cls: Any,
        keys: Sequence[str],
        tensors: Sequence[Tensor],
        variable_stride_per_key: bool,
        num_workers: int,
        recat: Tensor | None,
        stride_per_rank: Sequence[int] | None,
        stagger: int = 1,
    ) -> Any:
        """Return the batch of all ranks' samples, from the `dist_tensors` that came rank by rank.

        Args:
            recat: The new order of the blocks, each one key of one rank. If the ranks' batch sizes
                differ and the keys' do not, it is the new order of the lists.
            stagger: The number of hosts over which `recat` interleaves the ranks.
        """
        lengths, values, *rest = tensors
        blocks, sizes = rest.pop(0) if variable_stride_per_key else None, stride_per_rank or ()
        weights, shape = rest[0] if rest else None, dict[str, Any](stride=sum(sizes))
        if blocks is not None:
            ranks = torch.arange(num_workers, device="cpu").view(stagger, -1).T.flatten()
            shape = {"stride_per_key_per_rank": blocks.cpu().view(num_workers, len(keys))[ranks].T}
        elif len(set(sizes)) == 1:
            blocks = lengths.new_full((num_workers * len(keys),), sizes[0])
        if recat is not None:
            order = recat if blocks is None else select_lists(blocks, recat)[1]
            lengths, entries = select_lists(lengths, order)
            values, weights = values[entries], None if weights is None else weights[entries]
        return cls(keys, values, weights, lengths, **shape)
