"""Refusing the uses of torch's own optimizers that would go wrong on a sharded table."""

from functools import cache
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from sharding.modules.tags import tag_of
from sharding.optim.sightings import note_optimizer
from sharding.stores.handles import cache_of


@cache
def watch_stock_optimizers() -> None:
    """From now on, check every step of an optimizer from `torch.optim`. There is no other hook."""
    register_optimizer_step_pre_hook(_check_step)


def _check_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    note_optimizer(optimizer)
    kind = type(optimizer)
    if not kind.__module__.startswith("torch.optim."):
        return
    for group in optimizer.param_groups:
        for param in group["params"]:
            tag = tag_of(param)
            if not tag or not (tag.placement or cache_of(param)) or param.grad is None:
                continue
            if param.itemsize == 2:
                problem = "it would keep its state in 16 bits, and round small steps away"
            elif group.get("momentum"):
                problem = "momentum would move rows that were not looked up"
            elif group.get("weight_decay"):
                problem = "its weight_decay does not take sparse gradients"
            else:
                continue
            raise ValueError(
                f"torch.optim.{kind.__name__} cannot train table {tag.config.name!r}: {problem}; "
                f"give the tables to an optimizer from sharding.optim"
            )
