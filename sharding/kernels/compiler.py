"""How loops are compiled by Numba, and cached on disk."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

try:
    import numba

    from sharding.kernels.disk_cache import enable_disk_cache
except (ImportError, OSError):
    numba = None

_SOURCES = sorted(
    path for name in ("*.py", "cpu/*.py") for path in Path(__file__).parent.glob(name)
)
_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()[:8]


def kernel_choice() -> str:
    """Return `SHARDWISE_KERNELS`. "torch" asks for plain torch and Python everywhere."""
    choice = os.environ.get("SHARDWISE_KERNELS") or "auto"
    if choice not in ("auto", "torch", "triton"):
        raise ValueError(f"SHARDWISE_KERNELS must be 'auto', 'torch' or 'triton', got {choice!r}")
    return choice


def _njit(**options: bool) -> Any:
    if numba is None:
        raise ImportError("the CPU kernels need numba")
    return numba.njit(error_model="numpy", no_cfunc_wrapper=True, **options)


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function that Python calls. It releases the GIL."""
    # Numba's cache notices changes to the function's own file only, but is keyed by its name.
    function.__qualname__ += f"_{_DIGEST}"
    compiled = _njit(nogil=True)(function)
    enable_disk_cache(compiled)
    return compiled


def routine(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function that only kernels call."""
    return _njit(no_cpython_wrapper=True)(function)


def inline(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function into each kernel that calls it."""
    return _njit(no_cpython_wrapper=True, forceinline=True)(function)


def _uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return function


# For the host's bookkeeping, which is also valid Python and runs as that without Numba.
_COMPILES = numba is not None and not numba.config.DISABLE_JIT and kernel_choice() != "torch"
host_kernel = kernel if _COMPILES else _uncompiled
host_routine = routine if _COMPILES else _uncompiled
