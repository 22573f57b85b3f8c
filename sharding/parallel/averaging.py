"""Averaging dense gradients, for DDP and for a dense layout.

An all-reduce adds each value in an order that depends on where it lies in its bucket, and DDP lays
its buckets out anew after the first step. So with three ranks or more, the first step after a
restart would round differently from that step of a job that never stopped. On CPU the gradients
are therefore added in rank order, which moves the same bytes as a ring all-reduce.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from sharding.base.torch_compat import after_backward
from sharding.comm.failures import group_error
from sharding.comm.process_group import host_transport
from sharding.comm.transport import Transport

_WHAT = "averaging dense gradients"
# Bounds the copy that is made for each collective. It is the size of DDP's buckets.
_BUCKET_BYTES = 25 * 2**20


class GradientAverager:
    """Averages gradients over a group: through `hook` under DDP, and otherwise by `average`.

    Args:
        transport: Of the same group, if it has a quicker one than its own collectives.
    """

    def __init__(self, group: dist.ProcessGroup, transport: Transport | None = None) -> None:
        self._group, self._exchange = group, transport or host_transport(group)
        self._adds_in_order = group.size() > 2 or not self._exchange.overlaps
        self._started: list[tuple[Callable[[], Tensor], Future[Tensor]]] = []

    def average(self, gradients: Iterable[Tensor]) -> None:
        """Replace each gradient with the ranks' mean, in place. Collective."""
        for bucket in buckets(gradients):
            flat = torch.cat([each.flatten() for each in bucket]).div_(self._group.size())
            unflatten_into(bucket, self._start_sum(flat)())

    def hook(self, bucket: dist.GradBucket) -> Future[Tensor]:
        """Start to average a bucket, and finish when backward ends. A DDP communication hook."""
        gradients = bucket.buffer().div_(self._group.size())
        if bucket.index() == 0:
            self._started.clear()
        if bucket.is_last():
            # Waiting any sooner could hold up a collective that backward still has to make.
            after_backward(self._finish_buckets)
        result = Future[Tensor]()
        self._started.append((self._start_sum(gradients), result))
        return result

    def _finish_buckets(self) -> None:
        while self._started:
            finish, result = self._started.pop(0)
            result.set_result(finish())

    def _start_sum(self, values: Tensor) -> Callable[[], Tensor]:
        """Start to sum over the ranks; return the function that completes the sum."""
        if values.is_cpu and not values.is_sparse and self._adds_in_order:
            return self._start_ordered_sum(values)
        work = dist.all_reduce(values, group=self._group, async_op=True)

        def finish() -> Tensor:
            try:
                work.wait()
            except RuntimeError as error:
                raise group_error(self._group, _WHAT, error) from error
            return work.get_future().value()[0] if values.is_sparse else values

        return finish

    def _start_ordered_sum(self, flat: Tensor) -> Callable[[], Tensor]:
        """Send each rank its share of `flat`; return the function that completes the sum."""
        ranks = self._group.size()
        shares = flat.tensor_split(ranks)
        own, sizes = shares[self._group.rank()], [share.nbytes for share in shares]
        terms, own_sizes = own.new_empty(ranks, len(own)), [own.nbytes] * ranks
        wait = self._exchange.all_to_all(flat, sizes, terms.view(-1), own_sizes, _WHAT)

        def finish() -> Tensor:
            wait()
            terms.copy_(reduce(torch.add, terms))
            self._exchange.all_to_all(terms.view(-1), own_sizes, flat, sizes, _WHAT)()
            return flat

        return finish


def all_reduce(values: Tensor, group: dist.ProcessGroup, what: str = _WHAT) -> Tensor:
    """Return `values`, summed over the group in place. A failure names `what`. Collective."""
    try:
        dist.all_reduce(values, group=group)
    except RuntimeError as error:
        raise group_error(group, what, error) from error
    return values


def buckets(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """Yield runs of the tensors that are small enough to copy into one buffer."""
    bucket, total = list[Tensor](), 0
    for tensor in tensors:
        if bucket and total + tensor.nbytes > _BUCKET_BYTES:
            yield bucket
            bucket, total = [], 0
        bucket.append(tensor)
        total += tensor.nbytes
    if bucket:
        yield bucket


def unflatten_into(tensors: Sequence[Tensor], flat: Tensor) -> None:
    """Fill the tensors, in order, from the start of `flat`."""
    sizes = [each.numel() for each in tensors]
    for tensor, values in zip(tensors, flat[: sum(sizes)].split(sizes), strict=True):
        tensor.copy_(values.view(tensor.shape))
