"""Finding the runs of equal keys in sorted keys: bags, distinct ids, and a row's gradients."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sharding.kernels.triton.launch import BLOCK, Kernel, ceil_div

# Few enough for each program to add up the counts of all before it in one load.
_MAX_PROGRAMS = 2048


class Runs(NamedTuple):
    """Runs of equal keys. Keys always end with one above all real ones, so the last is not real.

    Attributes:
        run_of: int32, each key's run.
        starts: int32, where each run begins.
    """

    run_of: Tensor
    starts: Tensor


def find_runs(keys: Tensor, starts: Tensor | None = None) -> Runs:
    """Return the runs of sorted keys, writing where they begin to `starts` if it is given."""
    count = keys.numel()
    stretch = BLOCK * ceil_div(count, BLOCK * _MAX_PROGRAMS)
    programs = ceil_div(count, stretch)
    totals, run_of = (keys.new_empty(size, dtype=torch.int32) for size in (programs, count))
    starts = torch.empty_like(run_of) if starts is None else starts
    _count_runs.launch(programs, keys, count, stretch, totals, BLOCK=BLOCK)
    sizes = {"BLOCK": BLOCK, "PROGRAMS": _MAX_PROGRAMS}
    _list_runs.launch(programs, keys, count, stretch, totals, run_of, starts, **sizes)
    return Runs(run_of, starts)


def key_dtype(limit: int) -> torch.dtype:
    """Return the type of keys up to `limit`. A radix sort takes a pass for each byte."""
    return torch.int32 if limit < 2**31 else torch.int64


@triton.jit
def _opens_run(keys: tl.tensor, at: tl.tensor, count: tl.tensor) -> tl.tensor:
    live = at < count
    return live & (tl.load(keys + at, live, 0) != tl.load(keys + at - 1, live & (at > 0), -1))


@Kernel
def _count_runs(
    keys: tl.tensor, count: tl.int64, stretch: tl.int64, totals: tl.tensor, BLOCK: tl.constexpr
) -> None:
    first = tl.program_id(0).to(tl.int64) * stretch
    opened = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, stretch, BLOCK):
        opened += _opens_run(keys, first + start + tl.arange(0, BLOCK), count).to(tl.int32)
    tl.store(totals + tl.program_id(0), tl.sum(opened))


@Kernel
def _list_runs(
    keys: tl.tensor,
    count: tl.int64,
    stretch: tl.int64,
    totals: tl.tensor,
    run_of: tl.tensor,
    starts: tl.tensor,
    BLOCK: tl.constexpr,
    PROGRAMS: tl.constexpr,
) -> None:
    first = tl.program_id(0).to(tl.int64) * stretch
    earlier = tl.arange(0, PROGRAMS)
    before = tl.sum(tl.load(totals + earlier, earlier < tl.program_id(0), 0))
    for start in range(0, stretch, BLOCK):
        at = first + start + tl.arange(0, BLOCK)
        opens = _opens_run(keys, at, count)
        run = before + tl.cumsum(opens.to(tl.int32)) - 1
        tl.store(run_of + at, run, at < count)
        tl.store(starts + run, at, opens)
        before += tl.sum(opens.to(tl.int32))
