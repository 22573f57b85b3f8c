"""Optimizers for tables and dense parameters alike, at `step()` or fused into backward."""

from sharding.optim.clipping import clip_grad_norm_, clip_grad_value_
from sharding.optim.combined import (
    CombinedOptimizer,
    in_backward_optimizer_filter,
)
from sharding.optim.in_backward import apply_optimizer_in_backward
from sharding.optim.keyed import KeyedOptimizer
from sharding.optim.named import KeyedOptimizerWrapper
from sharding.optim.optimizers import SGD, Adagrad, Adam, PartialRowWiseAdam, RowWiseAdagrad
from sharding.optim.warmup import WarmupOptimizer, WarmupPolicy, WarmupStage
from sharding.optim.wrappers import GradientClipping, GradientClippingOptimizer, OptimizerWrapper

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "CombinedOptimizer",
    "GradientClipping",
    "GradientClippingOptimizer",
    "KeyedOptimizer",
    "KeyedOptimizerWrapper",
    "OptimizerWrapper",
    "PartialRowWiseAdam",
    "RowWiseAdagrad",
    "WarmupOptimizer",
    "WarmupPolicy",
    "WarmupStage",
    "apply_optimizer_in_backward",
    "clip_grad_norm_",
    "clip_grad_value_",
    "in_backward_optimizer_filter",
]
