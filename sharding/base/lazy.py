"""Containers that are waited for when they are first read."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from sharding.base.torch_compat import register_subclass

T = TypeVar("T")


def lazy(kind: Any, wait: Callable[[], T]) -> T:
    """Return an instance of `kind`, which becomes what `wait` returns once it is first read."""
    container: Any = object.__new__(_lazy_subclass(kind))
    object.__setattr__(container, "_wait", wait)
    return container


@cache
def _lazy_subclass(kind: Any) -> type:
    def resolve(self: Any) -> Any:
        own = object.__getattribute__(self, "__dict__")
        own.update(vars(own["_wait"]()))
        del own["_wait"]
        object.__setattr__(self, "__class__", kind)
        return self

    methods = {
        "__getattribute__": lambda self, name: getattr(resolve(self), name),
        "__setattr__": lambda self, name, value: setattr(resolve(self), name, value),
    }
    subclass = type(kind)(f"Lazy{kind.__name__}", (kind,), methods)
    register_subclass(subclass, kind)
    return subclass
