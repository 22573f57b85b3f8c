"""The scheduler policy of Gloo's threads, under `SHARDWISE_PIN_THREADS=1`.

On Linux it decides what a small exchange through Gloo costs. Without the variable nothing changes.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_PIN_VARIABLE = "SHARDWISE_PIN_THREADS"


def pins_threads() -> bool:
    """Whether the user has opted in."""
    text = os.environ.get(_PIN_VARIABLE) or "0"
    if text not in ("0", "1"):
        raise ValueError(
            f"{_PIN_VARIABLE} must be 1 to reschedule Gloo's threads, or 0 to leave them, got "
            f"{text!r}"
        )
    return text == "1"


@contextmanager
def batch_scheduling() -> Iterator[None]:
    """Give the threads that start in the block `SCHED_BATCH`, so that they preempt no other.

    With every core busy, a Gloo thread that preempts the holder of its lock spins for a whole time
    slice: between bursts of work a small exchange averaged 0.6 ms, and with this 0.15 ms.

    It does nothing unless the user has opted in and the system allows it.
    """
    is_changed = pins_threads() and _start_batch_policy()
    try:
        yield
    finally:
        if is_changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def _start_batch_policy() -> bool:
    """Switch the calling thread, whose policy new threads inherit. Return whether that worked."""
    with suppress(AttributeError, OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            return True
    return False
