"""TorchRec's ways of naming a process group and a fused optimizer, and its global switch."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch.distributed as dist

from planner.spec.options import IGNORED, USE_WIRE_DTYPE, torchrec_options

_options = torchrec_options(qcomm_codecs_registry=USE_WIRE_DTYPE, use_index_dedup=IGNORED)


@_options
@dataclass(frozen=True)
class EmbeddingBagCollectionSharder:
    """Gives every `EmbeddingBagCollection` of a model an optimizer in backward.

    Attributes:
        fused_params: Its "optimizer", by default SGD, and its options, such as "learning_rate".
            What `apply_optimizer_in_backward` has given a table overrides them.
    """

    fused_params: Mapping[str, Any] | None = None


@_options
@dataclass(frozen=True)
class EmbeddingCollectionSharder:
    """As `EmbeddingBagCollectionSharder`, for every `EmbeddingCollection`."""

    fused_params: Mapping[str, Any] | None = None


@dataclass(frozen=True, slots=True)
class ShardingEnv:
    """A process group, as `DistributedModelParallel(env=...)` takes it."""

    world_size: int
    rank: int
    process_group: dist.ProcessGroup | None = None

    @classmethod
    def from_process_group(cls, pg: dist.ProcessGroup) -> Self:
        """Return the environment of a group."""
        return cls(dist.get_world_size(pg), dist.get_rank(pg), pg)


def group_of_env(env: Any, given: dist.ProcessGroup | None) -> dist.ProcessGroup | None:
    """Return the group that `env=` or `process_group=` names."""
    if env is None:
        return given
    if type(env).__name__ != "ShardingEnv":
        raise TypeError(
            f"env must be a plain ShardingEnv, got {type(env).__name__}; give a group as "
            f"process_group=, and a device as device="
        )
    if given not in (None, env.process_group):
        raise ValueError("env and process_group name different groups; give one of them")
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    if env.process_group is None and not env.world_size == ranks == 1:
        raise ValueError(
            f"env has {env.world_size} ranks and no process group; use "
            f"ShardingEnv.from_process_group, or in one process quant.shard_quant_model"
        )
    return env.process_group


def divides_gradients() -> bool:
    """Return what TorchRec's `set_gradient_division` has set, without importing TorchRec."""
    switches = sys.modules.get("torchrec.distributed.comm_ops")
    return switches is None or switches.get_gradient_division()


def get_default_sharders() -> list[EmbeddingBagCollectionSharder | EmbeddingCollectionSharder]:
    """Return a sharder for each kind of collection, with no options. Giving none is the same."""
    return [EmbeddingBagCollectionSharder(), EmbeddingCollectionSharder()]
