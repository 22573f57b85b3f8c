"""The fused optimizer under the launcher: TorchRec's class, with its names for the state."""

from collections.abc import Iterator, MutableMapping
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torchrec.optim.fused import FusedOptimizer

from sharding.optim.keyed_view import FusedView
from sharding.tables.info import table_info
from sharding.tables.local_shards import sharded_view

_STATE_NAMES = {"sum": "momentum1", "exp_avg": "momentum1"}


class TorchRecFusedOptimizer(FusedView, FusedOptimizer):
    """Shows each table's state as `<table>.momentum1` and the like, in `ShardedTensor`s."""

    def __init__(self, optimizer: Any, group: dist.ProcessGroup) -> None:
        super().__init__(optimizer)
        self._group = group

    @property
    def state(self) -> Any:  # type: ignore[override]
        """Each table's state."""
        own = super().state
        return {
            weight: _TableState(weight, own[weight], options, self._group)
            for options in self.param_groups
            for weight in options["params"]
            # As in TorchRec, a rank lists only its own tables. Every rank counts the steps.
            if weight in own and (weight.numel() or _reads_step(options))
        }

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        """The groups that hold a table."""
        return [group for group in self._optimizer.param_groups if group["params"]]


def _reads_step(options: dict[str, Any]) -> bool:
    """Whether the update depends on the count of steps, which TorchRec does not save."""
    return "betas" in options or bool(options.get("lr_decay"))


class _TableState(MutableMapping[str, Any]):
    def __init__(
        self, weight: Tensor, state: Any, options: dict[str, Any], group: dist.ProcessGroup
    ) -> None:
        info: Any = table_info(weight)
        self._info, self._state, self._group = info, state, group
        self._names = {
            f"{info.config.name}.{_STATE_NAMES.get(name, name)}": name
            for name in state
            if name != "step" or _reads_step(options)
        }

    def __getitem__(self, name: str) -> Any:
        value, placement = self._state[self._names[name]], self._info.placement
        if self._names[name] == "step":
            return int(value)
        # Column shards each keep a copy of a row's one number, which no `ShardedTensor` can show.
        if placement.replicated or (value.dim() == 1 and placement.splits_columns):
            return value
        return sharded_view(value, self._info).as_sharded_tensor(self._group)

    def __setitem__(self, name: str, count: Any) -> None:
        self._state[self._names[name]] = int(count)

    def __delitem__(self, name: str) -> None:
        raise TypeError("a fused table's state cannot be deleted")

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
