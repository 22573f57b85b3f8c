"""Running the parts of a kernel on torch's own threads.

A second pool would fight for the cores with OpenMP's, which spins between torch's operators. No
kernel lets its parts share a sum, so results do not depend on the number of threads.
"""

import os
import sys
from collections.abc import Callable

import torch

from sharding.base.torch_compat import openmp_runner

# Handing out work takes about 30 us, in which one thread moves this many values.
_MIN_PART_VALUES = 2**17
# Parts are claimed as threads come free, which evens out parts that cost more than they seem.
_PARTS_PER_THREAD = 2

_run_on_threads = openmp_runner()
# A forked child would wait for OpenMP's threads, which it does not have.
_PARENT_PID = os.getpid()


def _flushes_denormals() -> bool:
    """Whether this thread is under `torch.set_flush_denormal`."""
    return sys.float_info.min / 2 == 0


def in_parts(work: Callable[[int, int], object], values: Callable[[], int]) -> None:
    """Call `work(part, parts)` for each of as many parts as suit about `values()` numbers moved."""
    threads = torch.get_num_threads()
    parts = min(_PARTS_PER_THREAD * threads, values() // _MIN_PART_VALUES) if threads > 1 else 1
    if parts < 2 or _run_on_threads is None or os.getpid() != _PARENT_PID:
        work(0, 1)
        return
    unclaimed, errors = iter(range(parts)), list[BaseException]()
    flushes = _flushes_denormals()

    def claim() -> None:
        if differs := _flushes_denormals() != flushes:
            torch.set_flush_denormal(flushes)
        try:
            for part in unclaimed:
                work(part, parts)
        except BaseException as error:
            errors.append(error)
        if differs:
            torch.set_flush_denormal(not flushes)

    _run_on_threads(claim, threads)
    # A signal can end a thread's turn before it has begun.
    claim()
    if errors:
        raise errors[0]
