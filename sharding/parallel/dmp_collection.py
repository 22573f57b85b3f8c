"""TorchRec's wrapper for 2D parallelism, on replica groups."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn

from planner import ShardingPlan
from planner.spec.errors import require_count
from planner.spec.options import refuse_options
from sharding.adapters.options import ShardingEnv
from sharding.adapters.plans import convert_plan
from sharding.comm.objects import run_and_sync_errors
from sharding.parallel.model_parallel import DistributedModelParallel

_WAYS_OUT = {
    "sharding_strategy": "every group holds all tables; to save memory, use larger groups",
    "custom_all_reduce": "no weights are averaged; for narrower gradients use wire_dtype",
    "submodule_configs": "all collections have the same groups",
}


class DMPCollection(DistributedModelParallel):
    """`DistributedModelParallel` with `world_size // sharding_group_size` replica groups.

    Every step adds up the groups' gradients, so `sync()` has nothing left to do, and the results
    are those of a job without replicas. A group is always a run of neighbouring ranks, whatever
    `node_group_size` and `use_inter_host_allreduce` say.

    Args:
        plan: Ours or TorchRec's, for one group.
    """

    def __init__(
        self,
        module: nn.Module,
        device: torch.device,
        plan: Any,
        world_size: int,
        sharding_group_size: int,
        global_pg: dist.ProcessGroup,
        sharding_strategy: Any = None,
        node_group_size: int | None = None,
        sharders: Sequence[Any] | None = None,
        init_data_parallel: bool = True,
        init_parameters: bool = True,
        data_parallel_wrapper: Any = None,
        use_inter_host_allreduce: bool = False,
        custom_all_reduce: Any = None,
        submodule_configs: Any = None,
        rs_awaitable_hook_module: str | None = None,
        use_sharded_relay: bool = False,
    ) -> None:
        env = ShardingEnv.from_process_group(global_pg)

        def check() -> None:
            is_default = getattr(sharding_strategy, "value", "default") == "default"
            given = None if is_default else sharding_strategy, custom_all_reduce, submodule_configs
            refuse_options("DMPCollection", dict(zip(_WAYS_OUT, given, strict=True)), _WAYS_OUT)
            require_count("sharding_group_size", sharding_group_size)
            if world_size != env.world_size or world_size % sharding_group_size:
                raise ValueError(
                    f"global_pg has {env.world_size} ranks, so world_size must be that, and "
                    f"sharding_group_size divide it; got {world_size} and {sharding_group_size}"
                )
            if plan is None:
                raise ValueError(f"DMPCollection needs a plan, for {sharding_group_size} ranks")

        run_and_sync_errors(global_pg, check, "wrapping")
        self._replicas = world_size // sharding_group_size
        options: dict[str, Any] = {"data_parallel_wrapper": data_parallel_wrapper}
        super().__init__(
            module, env, device, plan, sharders, init_data_parallel, init_parameters, **options
        )

    def sync(self, include_optimizer_state: bool = True) -> None:
        """Do nothing: the copies of weights and optimizer state are always equal."""

    def ensure_reduce_scatter_complete(self) -> None:
        """Do nothing: no weights are scattered."""

    def set_all_reduce_hook(self, reduce_hook: Any) -> NoReturn:
        """Raise: no weights are all-reduced."""
        raise NotImplementedError(
            f"DMPCollection does not support set_all_reduce_hook; {_WAYS_OUT['custom_all_reduce']}"
        )

    def _convert_plan(self, plan: Any, model: nn.Module, world_size: int) -> Any:
        own = convert_plan(plan, model, world_size // self._replicas)
        if not isinstance(own, ShardingPlan) or own.replicas == self._replicas:
            return own
        assumed: dict[str, Any] = {"optimizer": own.optimizer, "batch_size": own.batch_size}
        return ShardingPlan(own, replicas=self._replicas, **assumed)
