"""The scheduler policy and CPU affinity of Gloo's threads, under `SHARDWISE_PIN_THREADS=1`.

On Linux they decide what a small exchange costs. Without the variable nothing is changed.
"""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_PIN_VARIABLE = "SHARDWISE_PIN_THREADS"
_THREADS = "/proc/self/task"


class ThreadPinner:
    """Keeps some threads on the core of the thread that waits for them.

    Handing work to another core means waking it, or queueing behind another rank: a small step
    took a quarter less time with Gloo's threads on their own rank's core.
    """

    def __init__(self) -> None:
        self.threads: list[int] = []
        self._core = -1
        # This kind of handle keeps the GIL during a call.
        self._current_core = ctypes.PyDLL(None).sched_getcpu

    def pin_to_current_core(self) -> None:
        """Move the threads to the caller's core. The caller itself stays free to move."""
        if (core := self._current_core()) != self._core:
            self._core = core
            for thread in self.threads:
                with suppress(OSError, ValueError):
                    # The number of a thread that has ended may be another process's by now.
                    os.stat(f"{_THREADS}/{thread}")
                    os.sched_setaffinity(thread, [core])


def pins_threads() -> bool:
    """Whether the user has opted in."""
    text = os.environ.get(_PIN_VARIABLE) or "0"
    if text not in ("0", "1"):
        raise ValueError(
            f"{_PIN_VARIABLE} must be 1 to pin Gloo's threads, or 0 to leave them, got {text!r}"
        )
    return text == "1"


@contextmanager
def batch_scheduling() -> Iterator[ThreadPinner | None]:
    """Give the threads that start in the block `SCHED_BATCH`, so that they preempt no other.

    With every core busy, a Gloo thread that preempts the holder of its lock spins for a whole time
    slice: between bursts of work a small exchange averaged 0.6 ms, and with this 0.15 ms.

    Yield a pinner that has those threads once the block ends. Yield `None`, and do nothing, unless
    the user has opted in and the system allows it.
    """
    if not pins_threads() or not _start_batch_policy():
        yield None
        return
    try:
        before, pinner = _batch_threads(), ThreadPinner()
        yield pinner
        pinner.threads += _batch_threads() - before
    finally:
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def _start_batch_policy() -> bool:
    """Switch the calling thread, whose policy new threads inherit. Return whether that worked."""
    with suppress(AttributeError, OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER and os.path.isdir(_THREADS):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            return True
    return False


def _batch_threads() -> set[int]:
    found = set()
    for thread in map(int, os.listdir(_THREADS)):
        with suppress(ProcessLookupError):
            if os.sched_getscheduler(thread) == os.SCHED_BATCH:
                found.add(thread)
    return found
