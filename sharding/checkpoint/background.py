"""The thread that finishes a save. A process has one at a time, and waits for it at exit."""

import importlib
import os
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache

from sharding.base.torch_compat import before_threads_end


class BackgroundSave(Future[None]):
    """Runs some work in a thread, and knows whether anyone has learnt how that ended."""

    def __init__(self, work: Callable[[], None]) -> None:
        super().__init__()
        self.is_reported, self._work, self._process = False, [work], os.getpid()
        self._thread = threading.Thread(target=self._run, name="shardwise-save", daemon=False)
        self.set_running_or_notify_cancel()

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.is_reported = True
        return error

    def wait(self) -> None:
        """Wait until the work has ended. A forked process has no such thread, and does not wait."""
        if os.getpid() == self._process:
            super().exception()
        else:
            self.is_reported = True

    def _run(self) -> None:
        try:
            self._work.pop()()
        except BaseException as error:
            self.set_exception(error)
        else:
            self.set_result(None)


_SAVES: list[BackgroundSave] = []


def start_background_save(work: Callable[[], None]) -> Future[None]:
    """Start some work in a thread, and return its future."""
    _finish_at_exit()
    future = BackgroundSave(work)
    future._thread.start()
    _SAVES.append(future)
    return future


def wait_for_background_save() -> None:
    """Wait for the process's background save, if it has one."""
    for future in list(_SAVES):
        future.wait()


def finish_background_save() -> None:
    """Wait likewise, and raise the save's error unless its future has."""
    while _SAVES:
        future = _SAVES[0]
        future.wait()
        _SAVES[:] = [each for each in _SAVES if each is not future]
        if not future.is_reported and (error := future.exception()):
            error.add_note("This was the last async_save. The present save has not been made.")
            raise error


@cache
def _finish_at_exit() -> None:
    def finish() -> None:
        wait_for_background_save()
        for future in _SAVES:
            if not future.is_reported and (error := future.exception()):
                print("The last async_save failed, and has saved nothing:", file=sys.stderr)
                traceback.print_exception(error)

    # The pools' own hook is registered as they are imported, and must come after this one.
    importlib.import_module("concurrent.futures.thread")
    before_threads_end(finish)
