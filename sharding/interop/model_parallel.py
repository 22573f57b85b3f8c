"""What a TorchRec program gets for `DistributedModelParallel` under the launcher."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn
from torchrec.distributed import types
from torchrec.distributed.comm import get_local_size
from torchrec.distributed.model_parallel import DefaultDataParallelWrapper
from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.optim.fused import FusedOptimizerModule
from torchrec.optim.keyed import CombinedOptimizer

from planner.spec.discovery import describe_model, find_collections, table_configs
from planner.spec.options import refuse_options
from planner.torchrec import is_torchrec
from sharding.adapters import options
from sharding.comm.objects import gather, run_and_sync_errors
from sharding.interop.fused_optimizer import TorchRecFusedOptimizer
from sharding.parallel import dmp_collection, model_parallel
from sharding.tables.info import table_info
from sharding.tables.local_shards import sharded_view

_SHARDERS = "EmbeddingBagCollectionSharder", "EmbeddingCollectionSharder"


class DistributedModelParallel(model_parallel.DistributedModelParallel, FusedOptimizerModule):
    """shardwise's wrapper, with TorchRec's arguments, defaults, plan and `ShardedTensor`s.

    TorchRec's planner makes the default plan, so that each table's entry in the state dict is of
    the type that the program expects. A collection that the plan leaves out is replicated.
    """

    def __init__(
        self,
        module: nn.Module,
        env: Any = None,
        device: torch.device | None = None,
        plan: Any = None,
        sharders: Sequence[Any] | None = None,
        init_data_parallel: bool = True,
        init_parameters: bool = True,
        data_parallel_wrapper: Any = None,
        model_tracker_configs: Any = None,
    ) -> None:
        group = options.group_of_env(env, None) or dist.group.WORLD
        if group is None:
            raise RuntimeError("call torch.distributed.init_process_group before wrapping a model")
        device = torch.device("cpu" if device is None else device)
        sharders = get_default_sharders() if sharders is None else sharders

        def prepare() -> tuple[Any, list[Any], dict[str, Any]]:
            refuse_options(
                "DistributedModelParallel", {"model_tracker_configs": model_tracker_configs}, {}
            )
            # This names a kind of collection that is not supported, before TorchRec plans for it.
            describe_model(module)
            is_due = plan is None and group.rank() == 0
            chosen = _default_plan(module, sharders, group, device) if is_due else plan
            return chosen, _own_sharders(sharders), _ddp_options(data_parallel_wrapper, device)

        chosen, own_sharders, ddp_options = run_and_sync_errors(group, prepare, "wrapping")
        if plan is None:
            chosen = gather(group, chosen, "wrapping")[0]
        chosen = _covering_plan(chosen, module, group.size())
        super().__init__(module, None, device, chosen, own_sharders, False, process_group=group)
        # Like any new module, even around a model in evaluation mode. The pipelines read this.
        self.training = True
        self._ddp_options |= ddp_options
        self._env = env or types.ShardingEnv.from_process_group(group)
        self.plan, self.sharders, self.init_parameters = chosen, sharders, init_parameters
        self.fused_optimizer = CombinedOptimizer([TorchRecFusedOptimizer(self._fused, group)])
        self._follow_plan(group)
        if init_data_parallel:
            self.init_data_parallel()

    @property
    def fused_optimizer(self) -> Any:
        """TorchRec's `CombinedOptimizer` of the tables that are updated in backward."""
        return self._optim

    @fused_optimizer.setter
    def fused_optimizer(self, optimizer: Any) -> None:
        self._optim = optimizer

    @property
    def _dmp_wrapped_module(self) -> nn.Module:
        """What TorchRec's `get_unwrapped_module` reads, and programs for DDP's methods."""
        return self._data_parallel[0] if self._data_parallel else self.module

    def bare_named_parameters(
        self, prefix: str = "", recurse: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        """Yield what `named_parameters` does."""
        return self.named_parameters(prefix, recurse)

    def load_state_dict(  # type: ignore[override]
        self,
        state_dict: Mapping[str, Any],
        prefix: str = "",
        strict: bool = True,
        *,
        assign: bool = False,
    ) -> Any:
        """Load the entries after `prefix`. As in TorchRec, absent and unknown keys do not raise."""
        if prefix:
            kept = (key for key in state_dict if key.startswith(prefix))
            state_dict = {key.removeprefix(prefix): state_dict[key] for key in kept}
        result = super().load_state_dict(state_dict, False, assign)
        if strict and any(result):
            warnings.warn(f"the state dict was loaded, but had {result}", stacklevel=2)
        return result

    def reshard(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Raise: TorchRec's form of resharding is not supported."""
        raise NotImplementedError(
            "shardwise cannot stand in for TorchRec's reshard; import sharding's own "
            "DistributedModelParallel, whose reshard takes a whole plan"
        )

    def _follow_plan(self, group: dist.ProcessGroup) -> None:
        """Give each table the state-dict entry, and the gradient, that TorchRec would."""
        layouts: dict[Any, str] = {}
        for path, collection in find_collections(self.module).items():
            planned, state = self._plan.plan[_planned_path(self.plan, path)], collection._state
            for shard, config in zip(state.shards, state.configs, strict=True):
                layouts.setdefault(shard, planned[config.name].sharding_type)
        for shard, layout in layouts.items():
            if layout != "data_parallel":
                shard.register_state_dict_post_hook(partial(_use_sharded_tensor, group))
            elif not hasattr(shard.weight, "_in_backward_optimizers"):
                self._fused.dense_tables.append(shard.weight)


class DMPCollection(dmp_collection.DMPCollection, DistributedModelParallel):
    """The same with replica groups. A table's `ShardedTensor` lists the shards of this rank's."""


def _use_sharded_tensor(
    group: dist.ProcessGroup, shard: Any, state_dict: Any, prefix: str, _: Any
) -> None:
    if (piece := state_dict[key := f"{prefix}weight"]) is not shard.weight:
        state_dict[key] = sharded_view(piece, table_info(shard.weight)).as_sharded_tensor(group)
        # For shardwise's own checkpoints.
        state_dict[key]._piece = piece


def _default_plan(
    module: nn.Module, sharders: Sequence[Any], group: dist.ProcessGroup, device: torch.device
) -> Any:
    ranks = group.size()
    topology = Topology(ranks, device.type, local_world_size=get_local_size(ranks))
    # Without its own sharder, a managed-collision collection is planned as the one that it holds.
    plain = [each for each in sharders if "ManagedCollision" not in type(each).__name__]
    return EmbeddingShardingPlanner(topology).plan(module, plain)


def _planned_path(plan: Any, path: str) -> str | None:
    """Return the plan's key for a collection, which may be that of a module around it."""
    return next((key for key in plan.plan if f"{path}.".startswith(f"{key}.".lstrip("."))), None)


def _covering_plan(plan: Any, module: nn.Module, ranks: int) -> Any:
    """Return a plan for just the model's collections. TorchRec ignores a difference."""
    if not is_torchrec(plan, "ShardingPlan"):
        raise TypeError(f"plan must be TorchRec's ShardingPlan, got {type(plan).__name__}")
    modules, replicated = {}, types.ParameterSharding("data_parallel", "dense", list(range(ranks)))
    collections = find_collections(module)
    for path, collection in collections.items():
        key = _planned_path(plan, path)
        is_planned = key is not None and plan.plan[key].keys() <= {
            config.name for config in table_configs(collection)
        }
        if is_planned and plan.plan[key]:
            modules[key] = plan.plan[key]
        else:
            names = (config.name for config in table_configs(collection))
            modules[path] = types.EmbeddingModuleShardingPlan(dict.fromkeys(names, replicated))
    if unused := [key for key, own in plan.plan.items() if modules.get(key) is not own]:
        warnings.warn(
            f"the plan names {unused}, but the model's collections are {list(collections)}, and "
            f"those that it misses are replicated; plan the module that you wrap",
            stacklevel=3,
        )
    return plan if modules == plan.plan else types.ShardingPlan(modules)


def _own_sharders(sharders: Sequence[Any]) -> list[Any]:
    """Return the sharders without what only TorchRec's planner reads, such as their layouts."""
    own = []
    for sharder in sharders:
        name = next((name for name in _SHARDERS if is_torchrec(sharder, name)), None)
        if name is None or not type(sharder).shard.__module__.startswith("torchrec."):
            own.append(sharder)
            continue
        if sharder.qcomm_codecs_registry:
            warnings.warn(
                "shardwise ignores qcomm_codecs_registry, and rounds no result or gradient",
                stacklevel=1,
            )
        own.append(getattr(options, name)(sharder.fused_params))
    return own


def _ddp_options(wrapper: Any, device: torch.device) -> dict[str, Any]:
    """Return the arguments that TorchRec's wrapper of the dense modules would give to DDP."""
    wrapper = wrapper or DefaultDataParallelWrapper()
    if type(wrapper) is not DefaultDataParallelWrapper:
        raise NotImplementedError(
            f"shardwise cannot run the data_parallel_wrapper {type(wrapper).__name__}; use "
            f"DefaultDataParallelWrapper, or init_data_parallel=False and your own"
        )
    refused = {
        "allreduce_comm_precision": wrapper._allreduce_comm_precision,
        "params_to_ignore": wrapper._additional_params_to_ignore or None,
    }
    refuse_options("DefaultDataParallelWrapper", refused, {})
    return {
        "device_ids": None if device.type == "cpu" else [device],
        "static_graph": wrapper._static_graph,
        "find_unused_parameters": wrapper._find_unused_parameters,
        "bucket_cap_mb": wrapper._bucket_cap_mb,
        **wrapper._ddp_kwargs,
    }
