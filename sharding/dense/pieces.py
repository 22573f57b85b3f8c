"""Cutting replicated tensors into the ranks' pieces, and joining many of them in one exchange.

DTensor does the same a tensor at a time, which made a step of 37 small parameters 89 ms.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from sharding.comm.transport import as_bytes, exchange_error

T = TypeVar("T")
# Bounds the copy that is made for each exchange. It is the size of DDP's buckets.
_BUCKET_BYTES = 25 * 2**20


class Cut(NamedTuple):
    """A dimension that is split over a group, as `Shard` splits it."""

    group: dist.ProcessGroup
    dim: int

    def piece(self, tensor: Tensor, rank: int | None = None) -> Tensor:
        """Return a view of a rank's piece, by default this rank's."""
        length, rank = tensor.shape[self.dim], self.group.rank() if rank is None else rank
        most = -(-length // self.group.size())
        start = min(rank * most, length)
        return tensor.narrow(self.dim, start, min(most, length - start))


def local_values(tensor: Tensor) -> Tensor:
    """Return what this rank holds of a DTensor, or all of a plain tensor."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def buckets(sized: Iterable[tuple[T, int]]) -> Iterator[list[T]]:
    """Yield runs of the items, given with their bytes, that are small enough to copy."""
    bucket, total = list[T](), 0
    for item, size in sized:
        if bucket and total + size > _BUCKET_BYTES:
            yield bucket
            bucket, total = [], 0
        bucket.append(item)
        total += size
    if bucket:
        yield bucket


def share_pieces(tensors: Sequence[tuple[Tensor, Cut]]) -> None:
    """Give each tensor the other ranks' values of their pieces. Collective."""
    for group, dtype in dict.fromkeys((cut.group, tensor.dtype) for tensor, cut in tensors):
        own = [(t, cut) for t, cut in tensors if cut.group is group and t.dtype == dtype]
        for bucket in buckets((each, each[0].nbytes) for each in own):
            _share(bucket, group)


def _share(tensors: Sequence[tuple[Tensor, Cut]], group: dist.ProcessGroup) -> None:
    by_rank = [[cut.piece(t, rank) for t, cut in tensors] for rank in range(group.size())]
    # The first rank's pieces are the largest.
    rows = tensors[0][0].new_zeros(group.size() + 1, sum(each.numel() for each in by_rank[0]))
    own = torch.cat([each.flatten() for each in by_rank[group.rank()]])
    rows[-1, : len(own)] = own
    try:
        dist.all_gather([as_bytes(row) for row in rows[:-1]], as_bytes(rows[-1]), group=group)
    except RuntimeError as error:
        raise exchange_error("sharing the stepped parameters", error) from error
    for row, pieces in zip(rows, by_rank, strict=False):
        sizes = [each.numel() for each in pieces]
        for piece, values in zip(pieces, row[: sum(sizes)].split(sizes), strict=True):
            piece.copy_(values.view(piece.shape))
