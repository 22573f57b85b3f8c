"""Pausing a collection's lookups, in any threads, while its rows are rewritten."""

import math
import threading
from datetime import timedelta


class LookupGate:
    """Each lookup runs inside it. It counts them, so that all ranks can pause at the same one.

    Args:
        is_collective: Whether a lookup waits for the other ranks'.
    """

    def __init__(self, *, is_collective: bool = False) -> None:
        self.is_collective, self._lock = is_collective, threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._started = self._finished = 0
        self._limit = math.inf

    def __enter__(self) -> None:
        with self._lock:
            while self._started >= self._limit:
                self._changed.wait()
            self._started += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._finished += 1
            if self._finished >= self._limit:
                self._changed.notify_all()

    def close(self) -> int:
        """Make further lookups wait, and return how many have started."""
        with self._lock:
            self._limit = self._started
            return self._started

    def open(self, limit: float = math.inf) -> None:
        """Let lookups start, until `limit` have in all."""
        with self._lock:
            self._limit = limit
            self._changed.notify_all()

    def wait(self, timeout: timedelta) -> bool:
        """Wait until all lookups that may start have finished. Return whether they have."""
        with self._lock:
            seconds = timeout.total_seconds()
            return self._changed.wait_for(lambda: self._finished >= self._limit, seconds)
