"""A model, its loss and its optimizer as one callable that trains, evaluates or predicts."""

import inspect
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, Literal, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from sharding.comm.objects import gather, run_and_sync_errors
from sharding.comm.transport import exchange_error
from sharding.dense.assembling import assemble, check_job
from sharding.dense.compiling import compiled, usable_backend
from sharding.dense.layouts import layout_of, unwrapped
from sharding.dense.pipeline import Pipeline
from sharding.dense.strategy import Strategy
from sharding.dense.units import reshard
from sharding.errors import InputError
from sharding.model_parallel import DistributedModelParallel
from sharding.modules.eager import mark_jagged
from sharding.modules.tags import tag_of
from sharding.optim import clip_grad_norm_
from sharding.optim.combined import plain_optimizers
from sharding.torch_private import uncompiled
from sharding.wrapping.checks import refuse_differences
from sharding.wrapping.joining import find_group

Mode = Literal["train", "eval", "predict"]
Loss = Callable[[Any, Any], Tensor]
# GradScaler's own values. It cannot serve here: it does not hear of another rank's overflow.
_FIRST_LOSS_SCALE, _STEPS_TO_DOUBLE = 2.0**16, 2000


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
        group: Any = wrapper._peers.object_group if is_wrapped else find_group(None)  # type: ignore[union-attr]
        self._group: dist.ProcessGroup | None = group
        run_and_sync_errors(
            group, lambda: check_job(model, loader, loss, self._optimizers, strategy), "to_static"
        )
        refuse_differences(gather(group, {"the strategy": str(strategy)}, "to_static"), "running")
        assemble(model, self._optimizers, strategy)
        self.layout = layout_of(model)
        self._device = next((each.device for each in model.parameters()), torch.device("cpu"))
        backend = usable_backend(strategy.compile_backend, self._device, group)
        self.is_compiled = backend is not None
        self._forward = compiled(model, backend)
        self._pipeline = None
        if self.layout and strategy.pipeline_schedule:
            self._pipeline = Pipeline(
                self.layout, self._optimizers, strategy, backend, self._autocast
            )
        self.grad_norm: Tensor | None = None
        self.loss_scale = _FIRST_LOSS_SCALE if strategy.mixed_precision == torch.float16 else 1.0
        self._merged = self._finite_steps = 0
        self._enter("predict" if loss is None else "train" if self._optimizers else "eval")

    @property
    def mode(self) -> Mode:
        """What a call does now."""
        return self._mode

    def train(self) -> Self:
        """From now on a call steps, and returns the mean of the ranks' losses."""
        return self._enter("train")

    def eval(self) -> Self:
        """From now on a call returns the mean of the ranks' losses, and changes nothing."""
        return self._enter("eval")

    def predict(self) -> Self:
        """From now on a call takes no labels, and returns the output for this rank's batch."""
        return self._enter("predict")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Return the loss, or the output. Keyword arguments go to the model."""
        inputs = args if self._mode == "predict" else args[:-1]
        self._check_arguments(args, inputs, kwargs)
        if self.model.training != (self._mode == "train"):
            self._enter(self._mode)
        if self.is_compiled:
            mark_jagged((inputs, kwargs))
        if self._mode == "train":
            with torch.enable_grad():
                return self._train(inputs, kwargs, args[-1])
        with torch.no_grad():
            output = self._output(inputs, kwargs)
            reshard(self.model)
            return output if self._mode == "predict" else self._judged(output, args[-1])[1]

    def _enter(self, mode: Mode) -> Self:
        if mode != "predict" and self._loss is None:
            raise ValueError(f"{mode}() needs a loss; give to_static one")
        if mode == "train" and not self._optimizers:
            raise ValueError("train() needs an optimizer; give to_static one")
        self._mode = mode
        # Asking again would undo a choice for one layer, such as frozen batch statistics.
        if self.model.training != (mode == "train"):
            self.model.train(mode == "train")
        return self

    def _check_arguments(self, args: Any, inputs: Any, kwargs: Any) -> None:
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

    def _output(self, inputs: Any, kwargs: Any) -> Any:
        if self._pipeline:
            return self._pipeline.forward(*inputs, *kwargs.values())
        with self._autocast():
            return self._forward(*inputs, **kwargs)

    def _scored(self, output: Any, labels: Any) -> Tensor:
        with self._autocast():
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
                mean = self._mean(self._piped(self._pipeline, batch, labels, weight))
            else:
                loss, mean = self._judged(self._output(inputs, kwargs), labels)
                (loss if weight == 1 else loss.float() * weight).backward()
        self._merged = (self._merged + 1) % merge
        if steps and self._prepare_gradients():
            for optimizer in self._optimizers:
                optimizer.step()
        return mean

    def _piped(self, pipeline: Pipeline, batch: Any, labels: Any, weight: float) -> Tensor:
        try:
            return pipeline.train(batch, labels, self._scored, weight)
        except Exception as error:
            # Unless the batch was refused, some micro-batches have left their gradients.
            self._merged *= isinstance(error, InputError)
            raise

    def _judged(self, output: Any, labels: Any) -> tuple[Tensor, Tensor]:
        """Return this rank's loss and the ranks' mean, or raise on all. Collective."""
        shared, loss, errors = self.layout and self.layout._shared, None, []
        with shared.call(labels) if shared else nullcontext():
            try:
                loss = self._scored(output, labels)
            except Exception as error:
                errors.append(error)
        own = torch.zeros((), device=self._device) if loss is None else loss.detach()
        mean, failures = self._mean(torch.stack([own, own.new_tensor(len(errors))]))
        if failures:
            run_and_sync_errors(self._group, lambda: _raise_any(errors), "computing the loss")
        return loss, mean  # type: ignore[return-value]

    def _prepare_gradients(self) -> bool:
        """Clip and unscale the gradients, and return whether to step. Collective."""
        limit, scale = self._strategy.max_grad_norm, self.loss_scale
        is_scaled = self._strategy.mixed_precision == torch.float16
        if limit is None and not is_scaled:
            return True
        params = [p for p in self.model.parameters() if not (tag := tag_of(p)) or not tag.fused]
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
        self._finite_steps = (self._finite_steps + 1) % _STEPS_TO_DOUBLE
        self.loss_scale = scale if self._finite_steps else scale * 2
        return True

    def _mean(self, loss: Tensor) -> Tensor:
        mean = loss.detach().to(torch.promote_types(loss.dtype, torch.float32), copy=True)
        if self._group is not None:
            try:
                dist.all_reduce(mean.div_(self._group.size()), group=self._group)
            except RuntimeError as error:
                raise exchange_error("averaging the loss", error) from error
        return mean


def _raise_any(errors: Sequence[Exception]) -> None:
    if errors:
        raise errors[0]
