"""When and where Gloo's threads run, which on Linux decides what a small exchange costs."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any

_THREADS = "/proc/self/task"


class Escort:
    """Threads that stay on the core of the thread that waits for them.

    Handing work to another core means waking it, or queueing behind another rank: a small step
    took a quarter less time with Gloo's threads on their own rank's core.
    """

    def __init__(self) -> None:
        self.threads: list[int] = []
        self._core = -1

    def follow(self) -> None:
        """Bring the threads to the caller's core. The caller itself stays free to move."""
        if self.threads and (core := _libc().sched_getcpu()) != self._core:
            self._core = core
            for thread in self.threads:
                with suppress(OSError, ValueError):
                    # The number of a thread that has ended may be another process's by now.
                    os.stat(f"{_THREADS}/{thread}")
                    os.sched_setaffinity(thread, [core])


@contextmanager
def patient_threads() -> Iterator[Escort]:
    """Make the threads that start in the block wait for a core, rather than seize one.

    With every core busy, a Gloo thread that interrupts the holder of its lock spins for a whole
    time slice: between bursts of work a small exchange averaged 0.6 ms, and with this 0.15 ms.
    When the block ends, those threads are in the escort that it yields.
    """
    escort = Escort()
    with ExitStack() as undo:
        with suppress(AttributeError, OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                # A thread inherits the policy of the one that starts it.
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                undo.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
                before = _patient_ones()
                undo.callback(lambda: escort.threads.extend(_patient_ones() - before))
        yield escort


def _patient_ones() -> set[int]:
    found = set()
    for thread in map(int, os.listdir(_THREADS)):
        with suppress(ProcessLookupError):
            if os.sched_getscheduler(thread) == os.SCHED_BATCH:
                found.add(thread)
    return found


@cache
def _libc() -> Any:
    # This kind of handle keeps the GIL during a call.
    return ctypes.PyDLL(None)
