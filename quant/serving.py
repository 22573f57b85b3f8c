"""Sharding a quantized model over the devices of one process."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar, cast

import torch
from torch import nn

from planner import EmbeddingShardingPlanner, ParameterConstraints, ShardingPlan, Topology
from planner.spec.constraints import SHARDING_TYPES
from planner.spec.discovery import describe_model
from planner.spec.errors import require_count
from planner.spec.options import IGNORED, torchrec_options
from planner.torchrec import is_torchrec
from quant.local import LocalEmbeddingBagCollection, LocalEmbeddingCollection
from quant.modules import QuantCollection
from sharding.adapters.plans import convert_plan
from sharding.modules.replacing import replace_modules
from sharding.parallel.checks import check_model
from sharding.parallel.planning import device_memory_bytes, refuse_overflow
from sharding.parallel.weights import materialise_dense

Model = TypeVar("Model", bound=nn.Module)
# Only the first device has a batch, so a copy of a table on any other would never be read.
_NOT_REPLICATED = tuple(name for name in SHARDING_TYPES if name != "data_parallel")


@torchrec_options(
    "sharding_device sharders device_memory_size constraints ddr_cap sharding_plan",
    sharding_device=IGNORED,
    sharders=IGNORED,
    ddr_cap="give device_memory_size",
)
def shard_quant_model(
    model: Model,
    world_size: int | None = None,
    compute_device: str | None = None,
    *,
    sharding_plan: ShardingPlan | None = None,
    constraints: Mapping[str, ParameterConstraints] | None = None,
    device_memory_size: int | None = None,
    batch_size: int | None = None,
) -> tuple[Model, ShardingPlan]:
    """Shard a quantized model's tables, in place, with no process group. Return it and its plan.

    Rank `r` is `cuda:r`, or a part of this host's memory. Dense modules and results are on rank
    0's device. Any number of threads may call the collections at once.

    Args:
        world_size: Defaults to the plan's, or to 1.
        compute_device: "cpu" or "cuda". Defaults to where the model is.
        sharding_plan: Defaults to the planner's choice, which the later arguments steer.
        device_memory_size: Each rank's bytes. Defaults to what its device has.
    """
    sharding_plan = convert_plan(sharding_plan, model, world_size)
    if not isinstance(sharding_plan, ShardingPlan | None):
        raise TypeError(f"sharding_plan must be a ShardingPlan, got {type(sharding_plan).__name__}")
    has_planner_options = constraints or device_memory_size or batch_size is not None
    if sharding_plan is not None and has_planner_options:
        raise ValueError(
            "constraints, device_memory_size and batch_size are for the planner; give them or "
            "sharding_plan, not both"
        )
    if sharding_plan is not None and sharding_plan.replicas > 1:
        raise ValueError(
            f"the plan has replicas={sharding_plan.replicas}, but one process reads only one copy; "
            f"plan without replicas, or serve on several ranks with DistributedModelParallel"
        )
    collections = _quantized_collections(model)
    if world_size is None:
        world_size = max((each.world_size for each in (sharding_plan or {}).values()), default=1)
    devices = _find_devices(model, world_size, compute_device)
    memory, tables = [device_memory_bytes(device) for device in devices], describe_model(model)
    ranks_per_memory = world_size if devices[0].type == "cpu" else 1
    if sharding_plan is None:
        shares = [size // ranks_per_memory for size in memory]
        caps = shares if device_memory_size is None else device_memory_size
        plan = EmbeddingShardingPlanner(
            Topology(world_size, devices[0].type).with_memory(caps),
            batch_size,
            constraints=_without_replication([(t.key, t.name) for t in tables], constraints or {}),
            training=False,
        ).plan(model)
    else:
        sharding_plan.check_covers(tables, world_size)
        refuse_overflow(sharding_plan, tables, memory, ranks_per_memory)
        plan = sharding_plan
    if cached := [t.label for t in tables if plan[t.path][t.name].cache_ratio]:
        raise ValueError(
            f"table {cached[0]} is cached, and threads cannot share a cache; use "
            f"DistributedModelParallel, or load the tables with mmap=True"
        )
    sharded: dict[nn.Module, nn.Module] = {}
    for path, source in collections.items():
        pooled = hasattr(source, "is_weighted")
        kind = LocalEmbeddingBagCollection if pooled else LocalEmbeddingCollection
        sharded[source] = kind(source, path, plan[path], devices)
    materialise_dense(model, devices[0])
    return cast(Model, replace_modules(model, sharded).to(devices[0])), plan


def _quantized_collections(model: nn.Module) -> dict[str, QuantCollection]:
    found = {}
    for path, collection in check_model(model).items():
        if not isinstance(collection, QuantCollection):
            raise ValueError(
                f"{type(collection).__name__} at {path!r} is not quantized; call "
                f"quantize_inference_model first"
            )
        found[path] = collection
    if not found:
        raise ValueError(f"the {type(model).__name__} has no embedding collection to shard")
    return found


def _find_devices(model: nn.Module, world_size: int, kind: str | None) -> list[torch.device]:
    require_count("world_size", world_size)
    if kind is None:
        kind = next((p.device.type for p in model.parameters() if not p.is_meta), "cpu")
    if str(kind) == "cpu":
        return [torch.device("cpu")] * world_size
    if str(kind) != "cuda":
        raise ValueError(f"compute_device must be 'cpu' or 'cuda', got {kind!r}")
    if world_size > torch.cuda.device_count():
        raise ValueError(
            f"world_size is {world_size}, but this process sees {torch.cuda.device_count()} GPUs; "
            f"lower it, or use compute_device='cpu'"
        )
    return [torch.device("cuda", index) for index in range(world_size)]


def _without_replication(
    tables: list[tuple[str, str]], given: Mapping[str, ParameterConstraints]
) -> dict[str, ParameterConstraints]:
    """Return the constraints, with replication ruled out wherever they name no layouts."""
    constraints = dict(given)
    given = {n: ParameterConstraints(**vars(c)) if is_torchrec(c) else c for n, c in given.items()}
    for key, name in tables:
        own = given.get(key, given.get(name, ParameterConstraints()))
        if isinstance(own, ParameterConstraints) and own.sharding_types is None:
            constraints[key] = replace(own, sharding_types=_NOT_REPLICATED)
    return constraints
