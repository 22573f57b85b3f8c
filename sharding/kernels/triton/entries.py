"""Listing the ids of some jobs, and for backward sorting them by row with their gradients."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from sharding.kernels.triton.build_jobs import DEVICE_JOB
from sharding.kernels.triton.launch import BLOCK, Fields, Kernel, ceil_div
from sharding.kernels.triton.runs import Runs, find_runs, key_dtype
from sharding.kernels.triton.search import bag_of, owner_of

_JOB = Fields(DEVICE_JOB)


class Entries(NamedTuple):
    """Gradient rows sorted by key.

    Attributes:
        addresses: Of each entry's FP32 gradient, which counts `factors` times if there are any.
    """

    keys: Tensor
    addresses: Tensor
    factors: Tensor | None
    runs: Runs


def sort_entries(calls: Sequence[tuple[Tensor, int]], end_key: int, *, weighted: bool) -> Entries:
    """Return the entries of some tables of jobs, each with a bound on its number of them."""
    total, first = sum(bound for _, bound in calls) + 1, calls[0][0]
    keys = first.new_empty(total, dtype=key_dtype(end_key))
    addresses = first.new_empty(total)
    factors = first.new_empty(total, dtype=torch.float32) if weighted else addresses
    start = 0
    for index, (jobs, bound) in enumerate(calls):
        count = bound + (index + 1 == len(calls))
        parts = [each[start:] if start else each for each in (keys, addresses, factors)]
        _list(jobs, range(jobs.shape[0]), count, end_key, *parts, GRADIENTS=True, WEIGHTED=weighted)
        start += count
    keys, order = keys.sort(stable=True)
    own_factors = factors.index_select(0, order) if weighted else None
    return Entries(keys, addresses.index_select(0, order), own_factors, find_runs(keys))


def list_rows(jobs: Tensor, some: range, bound: int) -> Tensor:
    """Return the row of each entry of some lookup jobs, then -1 up to one more than `bound`."""
    rows = jobs.new_empty(bound + 1)
    _list(jobs, some, bound + 1, -1, rows, rows, rows, GRADIENTS=False, WEIGHTED=False)
    return rows


def _list(
    jobs: Tensor, some: range, count: int, last_key: int, *out: Tensor, **flags: bool
) -> None:
    arguments = (jobs, some.start, len(some), count, last_key, *out)
    _list_entries.launch(ceil_div(count, BLOCK), *arguments, BLOCK=BLOCK, **flags)


@Kernel
def _list_entries(
    jobs: tl.tensor,
    first_job: tl.int64,
    job_count: tl.int64,
    count: tl.int64,
    last_key: tl.int64,
    keys: tl.tensor,
    addresses: tl.tensor,
    factors: tl.tensor,
    GRADIENTS: tl.constexpr,
    WEIGHTED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    jobs += first_job * _JOB.words
    wanted = at + tl.load(jobs + _JOB.entry_end) - tl.load(jobs + _JOB.count)
    job = jobs + owner_of(jobs + _JOB.entry_end, job_count, wanted, _JOB.words) * _JOB.words
    end, entries = tl.load(job + _JOB.entry_end), tl.load(job + _JOB.count)
    live, entry, ids = (
        (wanted < end) & (at < count),
        wanted - (end - entries),
        tl.load(job + _JOB.ids),
    )
    row = tl.load(ids.to(tl.pointer_type(tl.int32)) + entry, live & (ids != 0), 0)
    key = tl.load(job + _JOB.key) + tl.where(ids != 0, row, entry)
    tl.store(keys + at, tl.where(live & (row >= 0), key, last_key), at < count)
    if GRADIENTS:
        bags, offsets = (
            tl.load(job + _JOB.bags),
            tl.load(job + _JOB.offsets).to(tl.pointer_type(tl.int32)),
        )
        is_pooled = live & (entries > bags)
        first = tl.load(offsets, is_pooled, 0)
        bag = tl.where(
            is_pooled, bag_of(offsets + 1, bags, first, entries, first + entry, is_pooled), entry
        )
        places = tl.load(job + _JOB.places)
        place = tl.load(places.to(tl.pointer_type(tl.int32)) + bag, live & (places != 0), 0)
        offset = tl.where(places != 0, place, bag) * tl.load(job + _JOB.target_stride)
        tl.store(addresses + at, tl.load(job + _JOB.target) + offset, live)
        if WEIGHTED:
            weights = tl.load(job + _JOB.weights)
            factor = tl.load(
                weights.to(tl.pointer_type(tl.float32)) + entry, live & (weights != 0), 1.0
            )
            tl.store(factors + at, factor, live)
