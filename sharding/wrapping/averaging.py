"""Averaging dense gradients in rank order.

An all-reduce adds each value in an order that depends on where it lies in its bucket, and DDP lays
its buckets out anew after the first step. So with three ranks or more, the first step after a
restart would round differently from that step of a job that never stopped.
"""

from collections.abc import Callable
from functools import reduce

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from sharding.comm.process_group import ProcessGroupTransport
from sharding.torch_private import after_backward

_WHAT = "averaging dense gradients"


class RankOrderMean:
    """The state of a DDP communication hook. It moves the bytes that a ring all-reduce does."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group, self._exchange = group, ProcessGroupTransport(group)
        self._started: list[Callable[[], None]] = []

    def hook(self, bucket: dist.GradBucket) -> Future[Tensor]:
        """Send each rank its share of a bucket, and leave the rest until backward ends."""
        gradients = bucket.buffer().div_(self._group.size())
        if bucket.index() == 0:
            self._started.clear()
        if bucket.is_last():
            # Waiting any sooner could hold up a collective that backward still has to make.
            after_backward(self._finish)
        if gradients.is_sparse:
            work = dist.all_reduce(gradients, group=self._group, async_op=True)
            return work.get_future().then(lambda done: done.value()[0])
        ranks, result = self._group.size(), Future[Tensor]()
        shares = gradients.tensor_split(ranks)
        own, sizes = shares[self._group.rank()], [share.nbytes for share in shares]
        terms, own_sizes = own.new_empty(ranks, len(own)), [own.nbytes] * ranks
        wait = self._exchange.all_to_all(gradients, sizes, terms.view(-1), own_sizes, _WHAT)

        def share_sums() -> None:
            wait()
            terms.copy_(reduce(torch.add, terms))
            self._exchange.all_to_all(terms.view(-1), own_sizes, gradients, sizes, _WHAT)()
            result.set_result(gradients)

        self._started.append(share_sums)
        return result

    def _finish(self) -> None:
        while self._started:
            self._started.pop(0)()
