"""Jobs in plain torch. Every address is turned back into a view of the tensor that holds it."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from sharding.kernels.jobs import BF16, BITS, BYTES, FP16, FP32, Ints, Jobs
from sharding.kernels.memory import Buffers

_DTYPES = {FP32: torch.float32, FP16: torch.float16, BF16: torch.bfloat16}


def decode(rows: Tensor, encoding: int) -> Tensor:
    """Return FP32 values for uint8 `[rows, bytes]`, with any that pad a row's last byte."""
    if encoding in _DTYPES:
        return rows.view(_DTYPES[encoding]).float()
    codes, bits = rows[:, :-4], BITS[encoding]
    if bits < 8:
        shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=rows.device)
        codes = (codes[:, :, None] >> shifts & 2**bits - 1).flatten(1)
    tail = rows[:, -4:].clone(memory_format=torch.contiguous_format)
    scale, bias = tail.flatten().view(torch.float16).view(-1, 2).float().unbind(1)
    return codes.float().mul_(scale[:, None]).add_(bias[:, None])


def gather(jobs: Jobs) -> None:
    for job in _each(jobs, "target_rows"):
        job.target(torch.float32)[: job.target_rows] = 0
    for job in _each(jobs):
        ids, bags, weights = job.entries()
        stored = job.source(torch.uint8, job.width if job.encoding == BYTES else job.source_stride)
        if ids is None:
            rows = stored[: job.bags]
        else:
            rows = stored.index_select(0, ids.clamp(min=0)).mul_((ids >= 0)[:, None])
        if job.encoding == BYTES:
            job.target(torch.uint8)[: job.bags] = rows
            continue
        values = decode(rows, job.encoding)[:, job.column : job.column + job.width]
        if weights is not None:
            values = values * weights[:, None]
        if bags is not None:
            values = values.new_zeros(job.bags, job.width).index_add_(0, bags, values)
        target, places = job.target(torch.float32), job.places()
        if job.add:
            target.index_add_(0, places, values)
        else:
            target.index_copy_(0, places, values)


def scatter_add(jobs: Jobs) -> None:
    for job in _each(jobs):
        ids, gradients = job.adjoint()
        job.source(torch.float32, job.width, job.column).index_add_(0, ids, gradients)


def sum_by_row(jobs: Jobs, scale: float, buffers: Buffers) -> tuple[Tensor, Tensor]:
    width, device = int(jobs.records["width"][0]), jobs.buffers[0].device
    ids = [torch.empty(0, dtype=torch.int64, device=device)]
    gradients = [torch.empty(0, width, dtype=torch.float32, device=device)]
    for job in _each(jobs):
        job_ids, job_gradients = job.adjoint()
        ids.append(job_ids + job.first_row)
        gradients.append(job_gradients)
    rows, slots = torch.cat(ids).unique(return_inverse=True)
    sums = buffers.take((len(rows), width), torch.float32).zero_()
    if device.type == "cpu":
        sums.index_add_(0, slots, torch.cat(gradients))
    else:
        # On CUDA only this form sums in a fixed order, which keeps replicas equal.
        sums.index_put_((slots,), torch.cat(gradients), accumulate=True)
    skipped = int((rows[:1] < 0).sum())
    return rows[skipped:], sums[skipped:].mul_(scale)


def point_at_slots(jobs: Jobs, starts: Ints, slots: Tensor, out: Tensor) -> None:
    memory, records, done = _Memory(jobs.buffers), jobs.records, 0
    for index in ((starts >= 0) & (records["count"] > 0)).nonzero()[0]:
        job, count = records[index], int(records[index].count)
        numbers = memory.vector(int(job.ids), count, torch.int32)
        out[done : done + count] = slots[starts[index] :].index_select(0, numbers)
        job.ids, done = out.data_ptr() + 4 * done, done + count


class _Memory:
    """Finds the storage behind an address."""

    def __init__(self, buffers: Sequence[Tensor]) -> None:
        storages = [buffer.untyped_storage() for buffer in buffers if buffer.numel()]
        self._storages = sorted(storages, key=lambda s: (s.data_ptr(), s.nbytes()))
        self._starts = [storage.data_ptr() for storage in self._storages]

    def matrix(self, address: int, stride: int, width: int, dtype: torch.dtype) -> Tensor:
        """Return every whole row from `address` to the end of its storage."""
        storage = self._storages[bisect_right(self._starts, address) - 1]
        start, size = address - storage.data_ptr(), dtype.itemsize
        rows = (storage.nbytes() - start - width * size) // stride + 1 if stride else 1
        view = torch.empty(0, dtype=dtype, device=storage.device)
        return view.set_(storage, start // size, (rows, width), (stride // size, 1))

    def vector(self, address: int, count: int, dtype: torch.dtype) -> Tensor:
        return self.matrix(address, 4 * count, count, dtype)[0]


class _Job:
    """One job's fields as attributes, and its operands as tensors."""

    def __init__(self, fields: dict[str, int], memory: _Memory) -> None:
        self._fields, self._memory = fields, memory

    def __getattr__(self, name: str) -> Any:
        return self._fields[name]

    def source(self, dtype: torch.dtype, width: int, column: int = 0) -> Tensor:
        row = self._fields["source"] + self.first_row * self.source_stride
        return self._memory.matrix(row + column * dtype.itemsize, self.source_stride, width, dtype)

    def target(self, dtype: torch.dtype) -> Tensor:
        return self._memory.matrix(self._fields["target"], self.target_stride, self.width, dtype)

    def places(self) -> Tensor:
        if not self._fields["places"]:
            return torch.arange(self.bags, device=self.target(torch.uint8).device)
        return self._memory.vector(self._fields["places"], self.bags, torch.int32).long()

    def entries(self) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """Return each entry's id, bag and weight, where the job has them."""
        vector = self._memory.vector
        ids = vector(self.ids, self.count, torch.int32).long() if self.ids else None
        weights = vector(self.weights, self.count, torch.float32) if self.weights else None
        if self.count == self.bags:
            return ids, None, weights
        lengths = vector(self.offsets, self.bags + 1, torch.int32).diff().long()
        return ids, torch.repeat_interleave(lengths, output_size=self.count), weights

    def adjoint(self) -> tuple[Tensor, Tensor]:
        """Return each entry's id, and the gradient that reaches it."""
        (ids, bags, weights), places = self.entries(), self.places()
        rows = places if bags is None else places[bags]
        # With a stride of zero, one row stands for all of them.
        gradients = self.target(torch.float32).index_select(0, rows * (self.target_stride > 0))
        if ids is None:
            ids = torch.arange(self.bags, device=places.device)
        return ids, gradients if weights is None else gradients * weights[:, None]


def _each(jobs: Jobs, having: str = "bags") -> Iterator[_Job]:
    memory, records = _Memory(jobs.buffers), jobs.records
    for values in records[records[having] > 0].tolist():
        yield _Job(dict(zip(records.dtype.names or (), values, strict=True)), memory)
