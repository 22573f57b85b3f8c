"""Numba's disk cache, made to compile once a host, and again where it would raise."""

import gc
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache, partial
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

from filelock import FileLock, Timeout
from numba.core.caching import FunctionCache
from numba.core.compiler_lock import global_compiler_lock

_FILE_ERRORS = (EOFError, UnpicklingError, OSError)
# Far longer than any kernel takes to compile. The process that claimed it may have been stopped.
_CLAIM_S = 30


def enable_disk_cache(compiled: Any) -> None:
    """Do what `cache=True` does, for one of our kernels.

    Numba has no public way to choose the cache. Catching the errors around each call would miss
    the kernels that other kernels call.
    """
    # With no writable folder, every process compiles for itself.
    with suppress(RuntimeError):
        compiled._cache = _DiskCache(compiled.py_func)
        compiled.compile = partial(_compile, compiled, wait_s=_CLAIM_S)


def compile_unless_claimed(compiled: Any, signature: tuple[Any, ...]) -> None:
    """Compile or load a kernel now, unless another process is doing so."""
    if isinstance(compiled._cache, _DiskCache):
        _compile(compiled, signature, wait_s=0)


def _compile(compiled: Any, signature: Any, *, wait_s: float) -> Any:
    with global_compiler_lock, ExitStack() as stack:
        # Compiling makes so many objects that collecting them meanwhile takes a sixth of the time.
        if gc.isenabled():
            gc.disable()
            stack.callback(gc.enable)
        # The first takes half a second, for which no other process should have to wait.
        compiled.targetctx.refresh()
        try:
            stack.enter_context(FileLock(compiled._cache.lock_path, wait_s))
        except Timeout:
            if not wait_s:
                return None
        except (OSError, NotImplementedError):
            pass  # The folder is read-only, or has no locks.
        return type(compiled).compile(compiled, signature)


class _DiskCache(FunctionCache):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._file_pattern = f"*.{function.__qualname__}-*.nb[ic]"
        self.lock_path = Path(
            self.cache_path, f"{function.__module__}.{function.__qualname__}.lock"
        )

    def load_overload(self, *args: Any) -> Any:
        try:
            return super().load_overload(*args)
        except _FILE_ERRORS:
            # A new index would number the data files anew, so none of the old ones may stay.
            with suppress(OSError):
                for path in Path(self.cache_path).glob(self._file_pattern):
                    path.unlink(missing_ok=True)
            return None

    def save_overload(self, *args: Any) -> None:
        try:
            super().save_overload(*args)
        except _FILE_ERRORS:
            _warn_once()


@cache
def _warn_once() -> None:
    warnings.warn(
        "Numba cannot write its cache files, so each process compiles the CPU kernels again; set "
        "NUMBA_CACHE_DIR to a writable folder with free space",
        RuntimeWarning,
        stacklevel=2,
    )
