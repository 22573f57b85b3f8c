"""`to_static`: a model, its loss and its optimizers as one compiled callable."""

import inspect
import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache, partial
from typing import Any, Literal, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.utils.data import DistributedSampler

from sharding.base.eager import mark_jagged
from sharding.base.errors import InputError
from sharding.base.pytrees import find_tensors
from sharding.base.torch_compat import compile_with_limit, uncompiled
from sharding.comm.objects import gather, run_and_sync_errors
from sharding.dense.data_parallel import reshard
from sharding.dense.dtensors import as_full_tensor
from sharding.dense.layout import is_parallelized, layout_of, shard_dense, unwrapped
from sharding.dense.mesh import BATCH_AXES, PIPELINE_AXIS, mesh_sizes
from sharding.dense.mixed_operands import MixedOperands
from sharding.dense.pipeline import Pipeline, check_pipeline, raise_first
from sharding.dense.strategy import Strategy
from sharding.dense.tensor_parallel import has_regions
from sharding.dense.zero import is_sharded, replace_stale_parameters, shard_optimizer
from sharding.optim import clip_grad_norm_
from sharding.optim.combined import plain_optimizers
from sharding.optim.registry import parameters_of
from sharding.optim.torch_optim_checks import replacement_of
from sharding.parallel.averaging import all_reduce
from sharding.parallel.checks import refuse_differences
from sharding.parallel.job import find_group
from sharding.parallel.model_parallel import DistributedModelParallel
from sharding.tables.info import table_info

Mode = Literal["train", "eval", "predict"]
Loss = Callable[[Any, Any], Tensor]
# GradScaler's defaults. It cannot be used here, because it misses another rank's overflow.
_INITIAL_LOSS_SCALE, _GROWTH_INTERVAL = 2.0**16, 2000
# A model that breaks its graph reaches the same few frames with layers of many kinds, in each mode.
_RECOMPILE_LIMIT = 64


def to_static(
    model: nn.Module,
    loader: Any = None,
    loss: Loss | None = None,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    strategy: Strategy | None = None,
) -> "DistModel":
    """Return a `DistModel` that runs `model` with its dense part compiled. Collective.

    A model that nothing parallelises yet becomes data parallel over all ranks.

    Args:
        loader: Never read. If it has a `DistributedSampler`, that is checked against the mesh.
        loss: Given `(output, labels)`, returns the mean loss of this rank's batch.
        optimizer: One optimizer or a list, sharded or not.
    """
    return DistModel(model, loader, loss, optimizer, strategy)


class DistModel:
    """Call it with the model's arguments and then, unless it is predicting, the labels.

    It starts out training if it has a loss and an optimizer, evaluating if it has only a loss, and
    otherwise predicting. Every call is collective. See `to_static` for the arguments.

    Attributes:
        model: The model, for `sharding.checkpoint` and `full_state_dict`.
        layout: The model's `DenseLayout`, if it has one.
        is_compiled: False if the strategy says so, or if there is no C++ compiler.
        grad_norm: The last step's gradient norm, if the strategy clips.
        loss_scale: 1, unless the strategy asks for FP16.
    """

    def __init__(
        self,
        model: nn.Module,
        loader: Any = None,
        loss: Loss | None = None,
        optimizer: Optimizer | Sequence[Optimizer] | None = None,
        strategy: Strategy | None = None,
    ) -> None:
        self.model, self._loss = model, loss
        self._strategy = strategy = Strategy() if strategy is None else strategy
        self._optimizers = plain_optimizers(optimizer)
        wrapper = uncompiled(model) if isinstance(model, nn.Module) else None
        is_wrapped = isinstance(wrapper, DistributedModelParallel)
        group: Any = wrapper._context.object_group if is_wrapped else find_group(None)  # type: ignore[union-attr]
        self._group: dist.ProcessGroup | None = group
        run_and_sync_errors(
            group,
            lambda: _check_arguments(model, loader, loss, self._optimizers, strategy),
            "to_static",
        )
        refuse_differences(gather(group, {"the strategy": str(strategy)}, "to_static"), "running")
        _parallelize(model, self._optimizers, strategy)
        self.layout = layout_of(model)
        self._device = next((each.device for each in model.parameters()), torch.device("cpu"))
        backend = _usable_backend(strategy.compile_backend, self._device, group)
        self.is_compiled = backend is not None
        compile_module = partial(_compile, backend=backend)
        self._forward = compile_module(model)
        self._pipeline = None
        if self.layout and strategy.pipeline_schedule:
            self._pipeline = Pipeline(
                self.layout, self._optimizers, strategy, compile_module, self._autocast
            )
        self.grad_norm: Tensor | None = None
        self.loss_scale = _INITIAL_LOSS_SCALE if strategy.mixed_precision == torch.float16 else 1.0
        self._merged = self._finite_steps = 0
        self._set_mode("predict" if loss is None else "train" if self._optimizers else "eval")

    @property
    def mode(self) -> Mode:
        """What a call does now."""
        return self._mode

    def train(self) -> Self:
        """From now on a call steps, and returns the mean of the ranks' losses."""
        return self._set_mode("train")

    def eval(self) -> Self:
        """From now on a call returns the mean of the ranks' losses, and changes nothing."""
        return self._set_mode("eval")

    def predict(self) -> Self:
        """From now on a call takes no labels, and returns the output for this rank's batch."""
        return self._set_mode("predict")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Return the loss, or the output. Keyword arguments go to the model."""
        inputs = args if self._mode == "predict" else args[:-1]
        self._check_call(args, inputs, kwargs)
        if self.model.training != (self._mode == "train"):
            self._set_mode(self._mode)
        if self.is_compiled:
            mark_jagged((inputs, kwargs))
        if self._mode == "train":
            with torch.enable_grad():
                return self._train(inputs, kwargs, args[-1])
        with torch.no_grad():
            output = self._output(inputs, kwargs)
            reshard(self.model)
            return output if self._mode == "predict" else self._loss_and_mean(output, args[-1])[1]

    def _set_mode(self, mode: Mode) -> Self:
        if mode != "predict" and self._loss is None:
            raise ValueError(f"{mode}() needs a loss; give to_static one")
        if mode == "train" and not self._optimizers:
            raise ValueError("train() needs an optimizer; give to_static one")
        self._mode = mode
        # Asking again would undo a choice for one layer, such as frozen batch statistics.
        if self.model.training != (mode == "train"):
            self.model.train(mode == "train")
        return self

    def _check_call(self, args: Any, inputs: Any, kwargs: Any) -> None:
        module = unwrapped(self.model)
        try:
            inspect.signature(type(module).forward).bind(module, *inputs, **kwargs)
            if not args and self._mode != "predict":
                raise TypeError("the labels are missing")
        except TypeError as error:
            labels = "and no labels" if self._mode == "predict" else "and then the labels"
            raise ValueError(
                f"after {self._mode}() a call takes the arguments of {type(module).__name__} "
                f"{labels}, but {len(args)} were given: {error}"
            ) from None

    def _autocast(self) -> Any:
        dtype = self._strategy.mixed_precision
        return nullcontext() if dtype is None else torch.autocast(self._device.type, dtype)

    def _without_autocast(self) -> Any:
        return torch.autocast(self._device.type, enabled=False)

    def _output(self, inputs: Any, kwargs: Any) -> Any:
        if self._pipeline:
            return self._pipeline.forward(*inputs, *kwargs.values())
        with self._autocast():
            return self._forward(*inputs, **kwargs)

    def _compute_loss(self, output: Any, labels: Any) -> Tensor:
        # Plain labels meet the full output: DTensor's own mean losses are wrong on uneven shards.
        is_split = any(isinstance(each, DTensor) for each in find_tensors(output))
        gathering = MixedOperands(lambda t, _: as_full_tensor(t), as_full_tensor)
        with self._autocast(), gathering if is_split else nullcontext():
            loss = self._loss(output, labels)  # type: ignore[misc]
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise ValueError(f"the loss must be a tensor of one value, got {found}; take its mean")
        return (loss.full_tensor() if isinstance(loss, DTensor) else loss).reshape(())

    def _train(self, inputs: Any, kwargs: Any, labels: Any) -> Tensor:
        merge = self._strategy.gradient_merge
        weight = self.loss_scale / (merge if self._strategy.average_merged else 1)
        if not self._merged:
            reshard(self.model)
            self.model.zero_grad()
        steps = self._merged + 1 == merge
        no_sync = getattr(
            self.model, "no_sync", self.layout.no_sync if self.layout else nullcontext
        )
        with nullcontext() if steps else no_sync():
            if self._pipeline:
                batch = inputs[0] if inputs else kwargs["input"]
                mean = self._mean_over_ranks(
                    self._train_pipeline(self._pipeline, batch, labels, weight)
                )
            else:
                loss, mean = self._loss_and_mean(self._output(inputs, kwargs), labels)
                with self._without_autocast():
                    (loss if weight == 1 else loss.float() * weight).backward()
        self._merged = (self._merged + 1) % merge
        with self._without_autocast():
            if steps and self._prepare_gradients():
                for optimizer in self._optimizers:
                    optimizer.step()
        # A caller's autocast block would go on using its casts of the old weights.
        torch.clear_autocast_cache()
        return mean

    def _train_pipeline(self, pipeline: Pipeline, batch: Any, labels: Any, weight: float) -> Tensor:
        try:
            return pipeline.train(batch, labels, self._compute_loss, weight)
        except Exception as error:
            # Unless the batch was refused, some micro-batches have left their gradients.
            self._merged *= isinstance(error, InputError)
            raise

    def _loss_and_mean(self, output: Any, labels: Any) -> tuple[Tensor, Tensor]:
        """Return this rank's loss and the ranks' mean, or raise on all. Collective."""
        shared, loss, errors = self.layout and self.layout._shared_batch, None, []
        with shared.call(labels) if shared else nullcontext():
            try:
                loss = self._compute_loss(output, labels)
            except Exception as error:
                errors.append(error)
        own = torch.zeros((), device=self._device) if loss is None else loss.detach()
        with self._without_autocast():
            mean, failures = self._mean_over_ranks(torch.stack([own, own.new_tensor(len(errors))]))
        if failures:
            run_and_sync_errors(self._group, lambda: raise_first(errors), "computing the loss")
        return loss, mean  # type: ignore[return-value]

    def _prepare_gradients(self) -> bool:
        """Clip and unscale the gradients, and return whether to step. Collective."""
        limit, scale = self._strategy.max_grad_norm, self.loss_scale
        is_scaled = self._strategy.mixed_precision == torch.float16
        if limit is None and not is_scaled:
            return True
        params = [
            p for p in self.model.parameters() if not (info := table_info(p)) or not info.fused
        ]
        norm = clip_grad_norm_(params, (limit or math.inf) * scale) / scale
        self.grad_norm = norm if limit else None
        if not is_scaled:
            return True
        if not norm.isfinite():
            self.loss_scale, self._finite_steps = scale / 2, 0
            return False
        for param in params:
            if param.grad is not None:
                param.grad.div_(scale)
        self._finite_steps = (self._finite_steps + 1) % _GROWTH_INTERVAL
        self.loss_scale = scale if self._finite_steps else scale * 2
        return True

    def _mean_over_ranks(self, loss: Tensor) -> Tensor:
        mean = loss.detach().to(torch.promote_types(loss.dtype, torch.float32), copy=True)
        if self._group is not None:
            all_reduce(mean.div_(self._group.size()), self._group, "averaging the loss")
        return mean


def _check_arguments(
    model: nn.Module, loader: Any, loss: Any, optimizers: Sequence[Any], strategy: Strategy
) -> None:
    """Raise for what `to_static` cannot run. Nothing is changed."""
    arguments = [("model", model, nn.Module), ("strategy", strategy, Strategy)]
    for name, value, kind in (*arguments, *(("optimizer", each, Optimizer) for each in optimizers)):
        if not isinstance(value, kind):
            raise TypeError(f"the {name} must be a {kind.__name__}, got {type(value).__name__}")
    if (loss is not None and not callable(loss)) or callable(loader):
        raise TypeError("to_static takes (model, loader, loss, ...), and the loss is a function")
    own = {id(param) for param in model.parameters()}
    for optimizer in optimizers:
        if strategy.sharding_stage and is_sharded(optimizer):
            raise ValueError(
                "sharding_stage is set, but the optimizer is already sharded; drop one"
            )
        for param in parameters_of(optimizer):
            if id(replacement_of(param)) not in own:
                raise ValueError(
                    f"the {type(optimizer).__name__} holds a parameter of shape "
                    f"{list(param.shape)} that is not the model's; build it after wrapping"
                )
    fused = [
        info
        for p in model.parameters()
        if p.requires_grad and (info := table_info(p)) and info.fused
    ]
    is_fp16 = strategy.mixed_precision == torch.float16
    if fused and optimizers and (is_fp16 or strategy.max_grad_norm):
        raise ValueError(
            f"{'mixed_precision=float16' if is_fp16 else 'max_grad_norm'} cannot be combined with "
            f"table {fused[0].config.name!r}, which is updated in backward; give the table to the "
            f"optimizer, or drop the option"
        )
    sizes = _mesh_shape(model, strategy)
    check_pipeline(model, strategy, sizes)
    _check_sampler(model, loader, sizes)


def _parallelize(model: nn.Module, optimizers: Sequence[Optimizer], strategy: Strategy) -> None:
    """Lay the model out if it needs that, and shard the optimizers. Collective."""
    if not layout_of(model) and (sizes := _mesh_shape(model, strategy)):
        shard_dense(model, sizes)
    for optimizer in optimizers:
        replace_stale_parameters(optimizer)
        if strategy.sharding_stage:
            shard_optimizer(optimizer, stage=strategy.sharding_stage, axis=strategy.sharding_axis)


def _mesh_shape(model: nn.Module, strategy: Strategy) -> dict[str, int]:
    """Return the mesh that the model has or is to get. It is empty if the model needs none."""
    if layout := layout_of(model):
        return layout._sizes
    ranks, wrapper = dist.get_world_size() if dist.is_initialized() else 1, uncompiled(model)
    if ranks == 1 or is_parallelized(model):
        return {}
    axis = strategy.sharding_axis if strategy.sharding_axis in BATCH_AXES else "data"
    if strategy.pipeline_schedule:
        stages = len(strategy.split_points) + 1 if strategy.split_points else ranks
        return mesh_sizes({PIPELINE_AXIS: stages, axis: -1}, ranks)
    keeps_wrapping = isinstance(wrapper, DistributedModelParallel) and (
        (wrapper._data_parallel and not strategy.sharding_stage) or wrapper._context.world_size == 1
    )
    return {} if keeps_wrapping else {axis: ranks}


def _check_sampler(model: nn.Module, loader: Any, sizes: dict[str, int]) -> None:
    sampler, layout = getattr(loader, "sampler", None), layout_of(model)
    if not isinstance(sampler, DistributedSampler) or not sizes:
        return
    ranks = sizes.get("data", 1) * sizes.get("fsdp", 1)
    rank = layout.batch_rank if layout else dist.get_rank() % ranks
    if (sampler.num_replicas, sampler.rank) != (ranks, rank):
        raise ValueError(
            f"the loader's sampler takes part {sampler.rank} of {sampler.num_replicas}, but on the "
            f"mesh {sizes} this rank needs part {rank} of {ranks}; give it num_replicas={ranks} "
            f"and rank={rank}"
        )


def _usable_backend(
    backend: str | None, device: torch.device, group: dist.ProcessGroup | None
) -> str | None:
    """Return `backend`, or warn and return `None` if some rank cannot compile. Collective."""
    if backend != "inductor":
        return backend
    for rank, problem in enumerate(gather(group, _inductor_problem(device), "to_static")):
        if problem:
            warnings.warn(
                f"torch.compile does not work on rank {rank}, so the model runs eagerly; install "
                f"a C++ compiler such as g++, or set Strategy(compile_backend=None). {problem}",
                stacklevel=4,
            )
            return None
    return backend


def _compile(module: nn.Module, backend: str | None) -> Callable[..., Any]:
    """Return what to call in place of `module`."""
    if backend is None:
        return module
    # With sizes as symbols, DTensor fails to compile, or exchanges the wrong number of values.
    is_static = has_regions(module) or any(
        isinstance(p, DTensor) and not layout_of(p) for p in module.parameters()
    )
    dynamic = False if is_static else None
    return compile_with_limit(module, _RECOMPILE_LIMIT, backend=backend, dynamic=dynamic)


@cache
def _inductor_problem(device: torch.device) -> str | None:
    try:
        torch.compile(lambda values: values.sin() + 1)(torch.ones(2, device=device))
    except Exception as error:
        return " ".join(str(error).splitlines()[:2])
    return None
