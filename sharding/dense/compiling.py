"""Compiling where that is possible."""

import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from sharding.comm.objects import gather
from sharding.dense.layouts import layout_of
from sharding.torch_private import compile_with_limit

# A model that breaks its graph reaches the same few frames with layers of many kinds, in each mode.
_RECOMPILE_LIMIT = 64


def usable_backend(
    backend: str | None, device: torch.device, group: dist.ProcessGroup | None
) -> str | None:
    """Return `backend`, or warn and return `None` if some rank cannot compile. Collective."""
    if backend != "inductor":
        return backend
    for rank, problem in enumerate(gather(group, _inductor_problem(device), "to_static")):
        if problem:
            warnings.warn(
                f"torch.compile does not work on rank {rank}, so the model runs eagerly; install "
                f"a C++ compiler such as g++, or set Strategy(compile_backend=None). {problem}",
                stacklevel=4,
            )
            return None
    return backend


def compiled(module: nn.Module, backend: str | None) -> Callable[..., Any]:
    """Return what to call in place of `module`."""
    if backend is None:
        return module
    # With sizes as symbols, DTensor fails to compile, or exchanges the wrong number of values.
    has_regions = any(
        getattr(getattr(each, "_region", None), "mesh", None) for each in module.modules()
    )
    is_static = has_regions or any(
        isinstance(p, DTensor) and not layout_of(p) for p in module.parameters()
    )
    dynamic = False if is_static else None
    return compile_with_limit(module, _RECOMPILE_LIMIT, backend=backend, dynamic=dynamic)


@cache
def _inductor_problem(device: torch.device) -> str | None:
    try:
        torch.compile(lambda values: values.sin() + 1)(torch.ones(2, device=device))
    except Exception as error:
        return " ".join(str(error).splitlines()[:2])
    return None
