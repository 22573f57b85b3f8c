"""Dense gradients for TorchRec's tables, where one of torch's optimizers needs them.

TorchRec's unsharded and replicated tables have dense gradients, so its programs give them to any
optimizer. Here each rank's piece gets one, and the result is the unsharded model's in every layout.
"""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from sharding.optim.state_dicts import whole_state
from sharding.tables.info import table_info
from sharding.tables.store import store_of

# torch's optimizers that treat each value alone, and so step a piece as they would the whole.
_ELEMENTWISE = "Adadelta Adagrad Adam Adamax AdamW ASGD NAdam RAdam RMSprop Rprop SGD"


def allow_dense_gradients(weights: Iterable[Any]) -> None:
    """Mark tables for `densify`. Cached and 16-bit ones are left out."""
    for weight in weights:
        weight._allows_dense_gradient = store_of(weight).is_direct and weight.itemsize > 2


def densify(optimizer: Optimizer, group: Mapping[str, Any], weight: Tensor) -> bool:
    """Make a table's gradient dense if it may be and the optimizer needs that. Say if it is."""
    info, name = table_info(weight), type(optimizer).__name__
    if not getattr(weight, "_allows_dense_gradient", False) or weight.grad is None:
        return False
    assert info is not None and info.placement is not None
    is_plain = not group.get("momentum") and not group.get("weight_decay")
    takes_sparse = name == "SparseAdam" or (name in ("SGD", "Adagrad") and is_plain)
    is_whole = info.placement.replicated or not info.placement.context.others
    if not is_whole and _is_elementwise(optimizer):
        if "_state_placer" not in vars(optimizer):
            vars(optimizer)["_state_placer"] = optimizer.register_step_post_hook(place_state)
            if not takes_sparse:
                warnings.warn(
                    f"torch.optim.{name} steps every row of sharded tables, such as "
                    f"{info.config.name!r}, and keeps state for each; for a large table, "
                    f"apply_optimizer_in_backward is far faster",
                    stacklevel=1,
                )
    elif not is_whole:
        return False
    if not takes_sparse:
        weight.grad = weight.grad.to_dense()
    return not weight.grad.is_sparse


def place_state(optimizer: Optimizer, *_: Any) -> None:
    """Tell the tables' state where it lies. DCP would take plain tensors for replicas."""
    for weight, state in optimizer.state.items() if _is_elementwise(optimizer) else ():
        if getattr(weight, "_allows_dense_gradient", False):
            for name, value in state.items():
                if type(value) is Tensor and not value.is_sparse:
                    state[name] = whole_state(weight, value)


def _is_elementwise(optimizer: Optimizer) -> bool:
    kind = type(optimizer)
    return kind.__module__.startswith("torch.optim.") and kind.__name__ in _ELEMENTWISE.split()
