"""Accepting TorchRec's keyword arguments: each is ignored, or refused with the way out."""

import inspect
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, TypeVar

from planner.spec.errors import PlannerError

T = TypeVar("T")
IGNORED = ""
FEATURE_OMITTED = "leave it out"
USE_WIRE_DTYPE = "give DistributedModelParallel wire_dtype=torch.bfloat16 or torch.float16"

# Accepted, since they only choose an implementation. The other kernels choose a kind of memory.
_PLAIN_KERNELS = ("fused", "dense", "quant")


def refuse_options(subject: str, given: Mapping[str, Any], ways_out: Mapping[str, str]) -> None:
    """Raise for the first of TorchRec's options that is set, unless its way out is `IGNORED`."""
    for name, value in given.items():
        way_out = ways_out.get(name, FEATURE_OMITTED)
        if name in ("compute_kernel", "compute_kernels") and value is not None:
            kernels = value if isinstance(value, list | tuple) else [value]
            if any(getattr(each, "value", each) in _PLAIN_KERNELS for each in kernels):
                continue
        if way_out != IGNORED and value is not None and value is not False:
            raise PlannerError(f"{subject} does not support {name}={value!r:.80}; {way_out}")


def torchrec_options(order: str = "", /, **ways_out: str) -> Callable[[T], T]:
    """Let a function or class take TorchRec's keywords, to ignore them or refuse them by name.

    Args:
        order: The names of the arguments that TorchRec takes by position, after the target's own.
    """

    def decorate(target: Any) -> Any:
        function = target.__init__ if isinstance(target, type) else target  # type: ignore[misc]

        parameters = inspect.signature(function).parameters.values()
        own, later = sum(p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters), order.split()

        @wraps(function)
        def checked(*args: Any, **kwargs: Any) -> Any:
            if own < len(args) <= own + len(later):
                args, kwargs = (
                    args[:own],
                    dict(**dict(zip(later, args[own:], strict=False)), **kwargs),
                )
            theirs = {name: kwargs.pop(name) for name in ways_out if name in kwargs}
            refuse_options(target.__name__, theirs, ways_out)
            return function(*args, **kwargs)

        if not isinstance(target, type):
            return checked
        target.__init__ = checked  # type: ignore[misc]
        return target

    return decorate
