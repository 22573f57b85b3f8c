"""Which optimizers hold each table, and the warning for a table that none updates."""

import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from sharding.base.torch_compat import version_of
from sharding.tables.info import table_info

_DENSE_STEPS = 2
# Without dense steps to go by, fewer passes than this could be gradient accumulation.
_BACKWARD_PASSES = 256


class _Registry:
    """The live optimizers of one table, numbered in the order in which they came."""

    def __init__(self) -> None:
        self.numbers = weakref.WeakKeyDictionary[Optimizer, int]()
        self.count = 0

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the table is in none of these optimizers.
        return _Registry, ()


def parameters_of(optimizer: Optimizer) -> list[Any]:
    """Return the parameters of all an optimizer's groups, in order."""
    return [param for group in optimizer.param_groups for param in group["params"]]


def is_wrapper(optimizer: Optimizer) -> bool:
    """Whether an optimizer only wraps others, which keep the state and take the steps."""
    return hasattr(optimizer, "_optimizer") or hasattr(optimizer, "optimizers")


def register_optimizer(optimizer: Optimizer) -> None:
    """Record an optimizer on its tables, so that resharding and admission find their state.

    torch does not tell a parameter its optimizers, so call this as one is built, loaded or stepped.
    """
    for param in () if is_wrapper(optimizer) else parameters_of(optimizer):
        if (info := table_info(param)) and (info.placement or info.config.dynamic):
            registry = _registry_of(param)
            if optimizer not in registry.numbers:
                registry.numbers[optimizer] = registry.count
                registry.count += 1


def optimizers_of(weight: Tensor) -> list[Optimizer]:
    """Return the optimizers that this rank knows to hold a table."""
    return list(_registry_of(weight).numbers)


def registered_optimizers(
    weights: Sequence[Tensor], gather: Callable[[Any], list[Any]]
) -> dict[Tensor, list[Optimizer]]:
    """Return each table's optimizers, in the order in which they came. Collective.

    Each rank's garbage collector runs at its own times, so an optimizer that any rank has freed is
    left out on all. That needs the ranks to have registered equally many; otherwise none is.
    """
    registries = list(map(_registry_of, weights))
    live = [dict(registry.numbers) for registry in registries]
    own = [(each.count, set(held.values())) for each, held in zip(registries, live, strict=True)]
    found = {}
    # Ranks whose tables differ are refused by the caller, with a better message.
    for weight, held, *ranks in zip(weights, live, *gather(own), strict=False):
        counts, alive = zip(*ranks, strict=True)
        kept = set.intersection(*alive) if len(set(counts)) == 1 else held.values()
        found[weight] = [optimizer for optimizer, number in held.items() if number in kept]
    return found


def _registry_of(weight: Any) -> _Registry:
    if not hasattr(weight, "_optimizer_registry"):
        weight._optimizer_registry = _Registry()
    return weight._optimizer_registry


class IdleWatch:
    """Looks at a model after each backward pass, until every table has been updated."""

    def __init__(self, tables: Mapping[str, Tensor], dense: Sequence[Tensor]) -> None:
        self._tables, self._dense = dict(tables), dense
        self._first_seen: dict[str, tuple[int, int, int]] = {}
        self._passes = self._dense_steps = 0
        self._dense_version = sum(map(version_of, dense))

    def keeps_watching(self) -> bool:
        """Warn if a table has not changed for too long. Return whether any is left to watch."""
        dense_version = sum(map(version_of, self._dense))
        self._passes += 1
        self._dense_steps += dense_version != self._dense_version
        self._dense_version = dense_version
        idle = []
        for name, weight in list(self._tables.items()):
            if weight.grad is None:
                continue
            now = (version_of(weight), self._passes, self._dense_steps)
            first = self._first_seen.setdefault(name, now)
            if now[0] != first[0]:
                del self._tables[name]
            elif now[1] - first[1] >= _BACKWARD_PASSES or now[2] - first[2] >= _DENSE_STEPS:
                idle.append(name)
                del self._tables[name]
        if idle:
            warnings.warn(
                f"tables {idle} get gradients but no optimizer has updated them, so they are not "
                f"training. Build the optimizer from the wrapped model's parameters(), call "
                f"apply_optimizer_in_backward before wrapping, or set requires_grad to False",
                RuntimeWarning,
                stacklevel=1,
            )
        return bool(self._tables)
