"""How loops are compiled by Numba, and cached on disk."""

import hashlib
import os
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

import numpy as np

try:
    import numba

    from sharding.kernels.disk_cache import compile_unless_claimed, enable_disk_cache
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


def variants(build: Callable[..., Callable[..., Any]]) -> Callable[..., Any]:
    """Make a kernel of the function that `build` returns, for each set of constants it is given."""

    @cache
    def variant(*constants: int) -> Any:
        function = build(*constants)
        function.__qualname__ = "_".join([build.__name__, *(str(int(n)) for n in constants)])
        return kernel(function)

    return variant


def compile_together(kernels: Iterable[Any]) -> None:
    """Compile or load some kernels, but leave those that another process is busy with.

    So the ranks of a host share out the work. A kernel's annotations must give its types.
    """
    for each in dict.fromkeys(kernels):
        if not getattr(each, "signatures", True):
            hints = [hint for name, hint in each.__annotations__.items() if name != "return"]
            compile_unless_claimed(each, tuple(numba.typeof(_example(hint)) for hint in hints))


def _example(hint: Any) -> Any:
    if get_origin(hint) is tuple:
        return tuple(map(_example, get_args(hint)))
    if get_origin(hint) is Annotated:
        _, dtype, dimensions = get_args(hint)
        return np.empty([0] * dimensions, dtype)
    return hint()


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
