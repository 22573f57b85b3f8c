"""Planning again for a running job."""

import os
from collections.abc import Mapping
from typing import Any, Literal

import torch

from planner import (
    EmbeddingShardingPlanner,
    IdStatistics,
    ParameterConstraints,
    Profile,
    ReplanResult,
    ShardingPlan,
    Topology,
)
from planner.spec.topology import running_topology
from sharding.base.torch_compat import uncompiled
from sharding.parallel.model_parallel import DistributedModelParallel
from sharding.parallel.planning import device_memory_bytes


def replan(
    model: DistributedModelParallel,
    statistics: Mapping[str, IdStatistics] | None,
    *,
    steps: float,
    batch_size: int | None = None,
    profile: Profile | str | os.PathLike[str] | None = None,
    constraints: Mapping[str, ParameterConstraints] | None = None,
    replicas: Literal["auto"] | None = None,
) -> ReplanResult:
    """Return whether a wrapped model should `reshard`, and to what, the same on every rank.

    Collective, and rank 0's arguments count. Memory and the optimizer are the present plan's.

    Args:
        statistics: From `measure_ids`, on recent batches.
        steps: How many more will run on such ids.
        batch_size: Defaults to what the present plan assumed.
        replicas: "auto" also tries other numbers of replica groups.
    """
    wrapper: Any = uncompiled(model)
    if not isinstance(getattr(wrapper, "plan", None), ShardingPlan):
        raise TypeError(
            f"replan takes sharding's DistributedModelParallel, got {type(wrapper).__name__}; "
            f"without a running job, call EmbeddingShardingPlanner.replan"
        )
    context, plan = wrapper._context, wrapper.plan

    def decide() -> ReplanResult | None:
        if context.rank:
            return None
        if replicas not in (None, "auto"):
            raise ValueError(f"replicas must be None or 'auto', got {replicas!r}")
        topology = running_topology(context.device.type, context.world_size)
        planner = EmbeddingShardingPlanner(
            _with_capacity(topology, plan, context.device),
            plan.batch_size if batch_size is None else batch_size,
            constraints=constraints,
            statistics=statistics,
            profile=profile,
            optimizer=plan.optimizer,
            reserve=0,
            replicas=replicas or 1,
        )
        return planner.replan(wrapper.module, plan, steps=steps)

    return context.gather(context.run_and_sync_errors(decide, "replanning"), "replanning")[0]


def _with_capacity(topology: Topology, plan: ShardingPlan, device: torch.device) -> Topology:
    """Return the ranks with the plan's capacity, where the machine has that much.

    A hand-written plan lets each CPU rank have its whole host. It may keep what it holds now.
    """
    if (estimate := plan.estimate) is None:
        return topology
    sharers = topology.host_size if device.type == "cpu" else 1
    share = round((1 - estimate.reserve) * device_memory_bytes(device) / sharers)
    ranks = zip(estimate.capacity_bytes, estimate.memory_bytes, strict=True)
    return topology.with_memory([min(capacity, max(share, held)) for capacity, held in ranks])
