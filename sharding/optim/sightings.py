"""The optimizers that may hold a sharded table's state, so that resharding leaves none behind.

A parameter cannot be asked for its optimizers, so they are noted as they are built or stepped.
"""

import weakref

from torch.optim import Optimizer

_SEEN: "weakref.WeakKeyDictionary[Optimizer, None]" = weakref.WeakKeyDictionary()


def note_optimizer(optimizer: Optimizer) -> None:
    """Remember an optimizer for as long as it lives."""
    _SEEN.setdefault(optimizer)


def noted_optimizers() -> list[Optimizer]:
    """Return the living optimizers, in the order in which they were first noted."""
    return list(_SEEN)
