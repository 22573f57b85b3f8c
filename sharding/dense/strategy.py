"""How `to_static` is to run a model."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from planner.spec.errors import require_count

SCHEDULES = ("1F1B", "GPipe")


@dataclass(frozen=True, slots=True, kw_only=True)
class Strategy:
    """Every option is off by default, except compiling.

    Attributes:
        sharding_stage: With `sharding_axis`, what `shard_optimizer` is given.
        gradient_merge: The training calls whose gradients make one step.
        average_merged: Whether that step takes their mean, or their sum.
        mixed_precision: `torch.bfloat16`, or `torch.float16` with a loss scale that adapts.
        max_grad_norm: Clips each step's gradients by their global norm.
        pipeline_schedule: "1F1B" or "GPipe", for a model that is an `nn.Sequential`.
        micro_batches: What a pipeline cuts a batch into. Defaults to twice its stages.
        split_points: The children that begin each stage after the first. Defaults to equal
            numbers of children with parameters.
        compile_backend: For `torch.compile`. `None` runs eagerly.
    """

    sharding_stage: int = 0
    sharding_axis: str | None = None
    gradient_merge: int = 1
    average_merged: bool = True
    mixed_precision: torch.dtype | None = None
    max_grad_norm: float | None = None
    pipeline_schedule: str | None = None
    micro_batches: int | None = None
    split_points: Sequence[str] = ()
    compile_backend: str | None = "inductor"

    def __post_init__(self) -> None:
        require_count("sharding_stage", self.sharding_stage, least=0, most=3)
        require_count("gradient_merge", self.gradient_merge)
        if self.micro_batches is not None:
            require_count("micro_batches", self.micro_batches)
        choices = {
            "mixed_precision": (torch.bfloat16, torch.float16),
            "pipeline_schedule": SCHEDULES,
        }
        for name, allowed in choices.items():
            if getattr(self, name) not in (None, *allowed):
                raise ValueError(f"{name} must be one of {allowed}, got {getattr(self, name)!r}")
        if self.max_grad_norm is not None and not self.max_grad_norm > 0:
            raise ValueError(f"max_grad_norm must be above 0, got {self.max_grad_norm}")
        if isinstance(self.split_points, str):
            raise ValueError(f"split_points must be a list, as in [{self.split_points!r}]")
        object.__setattr__(self, "split_points", tuple(self.split_points))
        needs = {
            "sharding_axis": "sharding_stage",
            "micro_batches": "pipeline_schedule",
            "split_points": "pipeline_schedule",
        }
        for name, needed in needs.items():
            if getattr(self, name) and not getattr(self, needed):
                raise ValueError(f"{name} would do nothing without {needed}; set both, or neither")
        if self.pipeline_schedule and self.sharding_stage > 1:
            raise ValueError(
                f"pipeline_schedule cannot be combined with sharding_stage={self.sharding_stage}, "
                f"which would gather the parameters for every micro-batch; use stage 1"
            )
