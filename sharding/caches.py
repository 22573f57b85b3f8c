"""Finding a model's caches."""

from torch import nn

from sharding.stores.cached import CachedStore


def find_caches(model: nn.Module) -> dict[str, CachedStore]:
    """Return this rank's cache of each cached table, by the module name of its `weight`.

    Each has `statistics()`, `warm_up(...)` and `flush()`, none of which is collective.
    """
    return {name: each for name, each in model.named_modules() if isinstance(each, CachedStore)}
