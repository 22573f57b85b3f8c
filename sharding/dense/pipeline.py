"""Running a sequential model's stages under `torch.distributed.pipelining`.

Tables need every rank in step, so all ranks run the children up to the last table, once, on the
whole batch. The schedule then passes around row numbers, by which the first stage reads that
result and the last reads the labels.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.optim import Optimizer

from sharding.comm.objects import gather, run_and_sync_errors
from sharding.comm.transport import as_bytes
from sharding.dense.compiling import compiled
from sharding.dense.layouts import DenseLayout
from sharding.dense.meshes import PIPELINE_AXIS
from sharding.dense.regions import share_border
from sharding.dense.replicas import seed_generators
from sharding.dense.staging import Elsewhere, cut_stages
from sharding.dense.strategy import Strategy
from sharding.errors import InputError
from sharding.sparse.jagged import is_jagged
from sharding.torch_private import PIPES_INTEGERS, flatten_nest, map_tensors

_WHAT = "running the pipeline"


@dataclass(slots=True)
class _Program:
    """The schedule for training, or for running forward, and the shapes that it keeps.

    Attributes:
        filler: One sample of the first batch, which pads a shorter one.
        trained: What needs a gradient on each rank, which decides what the stages send back.
        nests: What each stage takes, and then what the last returns, as empty tensors.
    """

    rows: int
    filler: list[Tensor]
    trained: list[list[bool]]
    nests: list[Any] = field(default_factory=list)
    schedule: Any = None


class Pipeline:
    """This rank's stage. The model loses the other stages' layers, and so do the optimizers."""

    def __init__(
        self,
        layout: DenseLayout,
        optimizers: Sequence[Optimizer],
        strategy: Strategy,
        backend: str | None,
        autocast: Callable[[], AbstractContextManager[Any]],
    ) -> None:
        self._layout, self._autocast, model = layout, autocast, layout._module
        self._group = layout.mesh.get_group(PIPELINE_AXIS)  # type: ignore[union-attr]
        self._stage, self._last = self._group.rank(), self._group.size() - 1
        self._schedule = Schedule1F1B if strategy.pipeline_schedule == "1F1B" else ScheduleGPipe
        self._micro_batches = strategy.micro_batches or 2 * self._group.size()
        front, cuts = cut_stages(model, self._group.size(), strategy.split_points)
        front_layers, self._layers = (
            share_border(model, nn.Sequential(*map(model.get_submodule, names)))
            for names in (front, cuts[self._stage])
        )
        self._front, self._run = compiled(front_layers, backend), compiled(self._layers, backend)
        if any(
            getattr(each, "running_mean", None) is not None and each.training
            for each in self._layers.modules()
        ):
            warnings.warn(
                "a pipeline stage normalises by each micro-batch's statistics, padding included, "
                "so the result differs from one process's; use LayerNorm",
                stacklevel=4,
            )
        self._device = next(self._layers.parameters()).device
        for stage, names in enumerate(cuts):
            for name in names if stage != self._stage else ():
                model.add_module(name, Elsewhere(stage, self._group))
        for param in self._layers.parameters():
            param._stage_group = self._group  # type: ignore[attr-defined]
        for optimizer in optimizers:
            _keep_only(optimizer, {id(param) for param in model.parameters()})
        layout._note_parameters()
        self._programs: dict[bool, _Program] = {}
        self._inputs: list[Tensor] = []
        self._errors: list[Exception] = []
        self._score: Callable[[Any, Tensor], Tensor] | None = None

    def forward(self, batch: Any) -> Any:
        """Return the model's output on every rank. Collective."""
        with self._started(batch, None) as (program, results):
            rows = torch.arange(program.rows, device=self._device)
            outputs = program.schedule.step(*[rows][: self._stage == 0])
            run_and_sync_errors(dist.group.WORLD, self._raise_any, _WHAT)
        tensors, rebuild = _flat(program.nests[-1])
        outputs = outputs or [each.new_empty(program.rows, *each.shape[1:]) for each in tensors]
        return rebuild([self._from(self._last, each[: len(results[0])]) for each in outputs])

    def train(
        self, batch: Any, labels: Any, loss: Callable[[Any, Any], Tensor], weight: float
    ) -> Tensor:
        """Add `weight` times the loss's gradients, and return the loss. Collective."""
        is_first_call, losses = True not in self._programs, list[Tensor]()

        def score(outputs: Sequence[Tensor], rows: Tensor) -> Tensor:
            real = rows[rows < count]
            nothing = sum(each[:0].sum() for each in outputs)
            if len(real):
                try:
                    output = _flat(program.nests[-1])[1]([each[: len(real)] for each in outputs])
                    losses.append(
                        loss(output, map_tensors(lambda t: t[real], labels)) * (len(real) / count)
                    )
                    return losses[-1].float() * weight
                except Exception as error:
                    # The other stages are waiting for this one's gradients.
                    self._errors.append(error)
            return nothing.clone()  # type: ignore[union-attr]

        def total() -> Tensor:
            self._raise_any()
            summed = sum(
                (each.detach().float() for each in losses), torch.zeros((), device=self._device)
            )
            if outputs and count:
                output = _flat(program.nests[-1])[1]([each[:count].detach() for each in outputs])
                _compare_losses(summed, loss(output, labels))
            return summed

        with self._started(batch, labels) as (program, results), self._layout.no_sync():
            count, self._score = len(results[0]), score
            rows = torch.arange(program.rows, device=self._device)
            outputs = program.schedule.step(
                *[rows][: self._stage == 0], target=rows, return_outputs=is_first_call
            )
            mean = self._from(self._last, run_and_sync_errors(dist.group.WORLD, total, _WHAT))
            trained = [
                (r, x) for r, x in zip(results, self._inputs, strict=True) if r.requires_grad
            ]
            gradients = [
                self._from(0, torch.zeros_like(r) if x.grad is None else x.grad[:count])
                for r, x in trained
            ]
            if trained:
                torch.autograd.backward([result for result, _ in trained], gradients)
        if self._layout._mean:
            self._layout._mean.average()
        return mean

    @contextmanager
    def _started(self, batch: Any, labels: Any) -> Iterator[tuple[_Program, list[Tensor]]]:
        """Run the children that all ranks have, and leave their result for the first stage."""
        trains = torch.is_grad_enabled()
        with self._layout._shared.call((batch, labels)):  # type: ignore[union-attr]
            with self._autocast():
                nest = self._front(batch)
            known = self._programs.get(trains)
            results = run_and_sync_errors(
                dist.group.WORLD, lambda: _checked(nest, labels, known), _WHAT
            )
            # The stages must not all draw the same dropout masks.
            seeds = torch.randint(2**62, (self._last + 1,), device="cpu")
            seed_generators(int(seeds[self._stage]), self._device.type)
            own = [each.requires_grad for each in (*results, *self._layers.parameters())]
            trained = gather(dist.group.WORLD, own, _WHAT) if trains else []
            if known is None or known.trained != trained:
                self._programs[trains] = self._build(nest, known, trained)
            program = self._programs[trains]
            padding = program.rows - len(results[0])
            self._inputs = [
                torch.cat(
                    [each.detach(), filler.expand(padding, *filler.shape[1:])]
                ).requires_grad_(each.requires_grad)
                for each, filler in zip(results, program.filler, strict=True)
            ]
            try:
                yield program, results
            finally:
                self._inputs, self._errors, self._score = [], [], None

    def _build(self, nest: Any, known: _Program | None, trained: list[list[bool]]) -> _Program:
        """Learn the shapes from a real micro-batch. torch would try uninitialised values."""
        (tensors, rebuild), trains = _flat(nest), bool(trained)
        size = -(-(known.rows if known else len(tensors[0])) // self._micro_batches)
        filler = known.filler if known else [each[:1].detach().clone() for each in tensors]
        program = _Program(size * self._micro_batches, filler, trained)
        sample = rebuild(
            [
                _sendable(one.expand(size, *one.shape[1:])).requires_grad_(each.requires_grad)
                for one, each in zip(filler, tensors, strict=True)
            ]
        )
        buffers = [(buffer, buffer.clone()) for buffer in self._layers.buffers()]

        def try_stage(stage: int, sample: Any) -> Any:
            if stage != self._stage:
                return None
            with self._autocast():
                output = self._layers(map_tensors(lambda t: t.to(self._device, copy=True), sample))
            _require_batched(output, size, f"the output of pipeline stage {stage}")
            return map_tensors(_sendable, output)

        samples = [sample]
        for stage in range(self._last + 1):
            own = run_and_sync_errors(
                dist.group.WORLD, partial(try_stage, stage, samples[-1]), _WHAT
            )
            samples.append(gather(self._group, own, _WHAT)[stage])
        for buffer, values in buffers:
            buffer.detach().copy_(values)
        program.nests = map_tensors(lambda each: _sendable(each[:0]).to(self._device), samples)
        takes, gives = (
            tuple(
                t.detach().to(self._device).requires_grad_(t.requires_grad) for t in _flat(each)[0]
            )
            for each in samples[self._stage : self._stage + 2]
        )
        takes = takes if self._stage else (torch.arange(size, device=self._device),)
        run = self._run_stage if PIPES_INTEGERS else self._run_stage_on_floats
        if not PIPES_INTEGERS:
            takes = tuple(map(_as_float, takes)) if self._stage else takes
            gives = tuple(map(_as_float, gives)) if self._stage < self._last else gives
        module = _Stage(lambda *tensors: run(program, tensors))
        stage_count = self._last + 1
        own = PipelineStage(
            module, self._stage, stage_count, self._device, takes, gives, group=self._group
        )
        schedule = self._schedule if trains else ScheduleGPipe
        score = (lambda *args: self._score(*args)) if trains else None  # type: ignore[misc]
        program.schedule = schedule(own, self._micro_batches, score, scale_grads=False)
        return program

    def _run_stage(self, program: _Program, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        # A layer may work in place, and the schedule keeps what it has received.
        own = [t.clone() for t in tensors] if self._stage else [t[tensors[0]] for t in self._inputs]
        try:
            with self._autocast():
                output = self._run(_flat(program.nests[self._stage])[1](own))
        except Exception as error:
            # The other stages are waiting, so they get zeros now and the error later.
            self._errors.append(error)
            nothing = sum(each[:0].sum() for each in own)
            return tuple(
                (
                    t.new_zeros(len(own[0]), *t.shape[1:]).requires_grad_(t.requires_grad) + nothing
                ).to(t.dtype)
                for t in _flat(program.nests[self._stage + 1])[0]
            )
        return tuple(each.contiguous() for each in _flat(output)[0])

    def _run_stage_on_floats(
        self, program: _Program, tensors: Sequence[Tensor]
    ) -> tuple[Tensor, ...]:
        """Do `_run_stage` for a torch that wants a gradient for all that a stage receives."""
        own = tensors
        if self._stage:
            kinds = zip(tensors, _flat(program.nests[self._stage])[0], strict=True)
            own = [
                t if like.is_floating_point() else t.detach().view(torch.int64).to(like.dtype)
                for t, like in kinds
            ]
        nothing = sum(each[:0].sum().float() for each in tensors if each.requires_grad)
        outputs = [
            (t + nothing).to(t.dtype) if t.is_floating_point() else t
            for t in self._run_stage(program, own)
        ]
        return tuple(map(_as_float, outputs) if self._stage < self._last else outputs)

    def _raise_any(self) -> None:
        if self._errors:
            raise self._errors[0]

    def _from(self, stage: int, tensor: Tensor) -> Tensor:
        """Return the values that `tensor` has on one stage. Collective."""
        values = tensor.detach().contiguous()
        if values.numel():
            dist.broadcast(as_bytes(values), group=self._group, group_src=stage)
        return values


class _Stage(nn.Module):
    def __init__(self, forward: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = forward


def _flat(nest: Any) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    return flatten_nest(nest, is_jagged)


def _as_float(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_floating_point() else tensor.long().view(torch.float64)


def _sendable(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().contiguous().clone().requires_grad_(tensor.requires_grad)


def _require_batched(nest: Any, count: int | None, subject: str) -> list[Tensor]:
    """Return a nest's tensors, or raise unless each has a row for each sample."""
    tensors = _flat(nest)[0]
    for each in tensors or [nest]:
        is_batched = isinstance(each, Tensor) and each.dim()
        if not is_batched or len(each) != (len(tensors[0]) if count is None else count):
            found = (
                f"a tensor of shape {list(each.shape)}"
                if is_batched
                else f"a {type(each).__name__}"
            )
            raise InputError(
                f"{subject} must be tensors with a row for each sample, but has {found}; pad "
                f"jagged values to a fixed length, with to_padded_dense(length)"
            )
    return tensors


def _checked(nest: Any, labels: Any, program: _Program | None) -> list[Tensor]:
    tensors = _require_batched(nest, None, "a pipeline's input")
    if labels is not None:
        _require_batched(labels, len(tensors[0]), "a pipeline's labels")
    if program is None:
        if not len(tensors[0]):
            raise InputError("a pipeline takes its shapes from the first batch, which is empty")
        return tensors
    then, now = ([(t.dtype, list(t.shape[1:])) for t in each] for each in (program.filler, tensors))
    if then != now or len(tensors[0]) > program.rows:
        raise InputError(
            f"a pipeline keeps its first shapes, up to {program.rows} samples of {then}, but got "
            f"{len(tensors[0])} of {now}; pad to a fixed length, and begin with a full batch"
        )
    return tensors


def _compare_losses(merged: Tensor, whole: Tensor) -> None:
    if not torch.allclose(merged, whole.float(), rtol=2e-2, atol=1e-6, equal_nan=True):
        warnings.warn(
            f"the mean of the micro-batches' losses is {float(merged):.6g}, but the whole batch's "
            f"loss is {float(whole):.6g}; a pipeline needs a loss that is a mean over samples",
            stacklevel=1,
        )


def _keep_only(optimizer: Optimizer, kept: set[int]) -> None:
    for group in optimizer.param_groups:
        stays = [id(param) in kept for param in group["params"]]
        for param in group["params"]:
            if id(param) not in kept:
                optimizer.state.pop(param, None)
        for key in group.keys() & {"params", "param_names"}:
            group[key] = [each for each, stay in zip(group[key], stays, strict=True) if stay]
