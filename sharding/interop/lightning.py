"""A Lightning strategy that shards a module's tables."""

import inspect
import io
import math
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import (
    OnExceptionCheckpoint,
    StochasticWeightAveraging,
    WeightAveraging,
)
from lightning.pytorch.overrides.distributed import prepare_for_backward
from lightning.pytorch.plugins import MixedPrecision, Precision, TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn
from torch.optim import Optimizer

import sharding.checkpoint
from planner.spec.discovery import find_collections
from sharding.adapters.plans import convert_plan
from sharding.base.errors import CheckpointError
from sharding.checkpoint.locations import locate
from sharding.comm.objects import gather, run_and_sync_errors
from sharding.modules.sharded import ShardedCollection
from sharding.optim import clip_grad_norm_, clip_grad_value_
from sharding.parallel.batches import _emptied
from sharding.parallel.model_parallel import DistributedModelParallel
from sharding.tables.info import table_info

__all__ = ["ShardwiseStrategy"]

_SET_BY_TRAINER = ("env", "device", "process_group", "init_data_parallel")
# The module's attribute that holds its `_Wrapping`.
_WRAPPING = "_shardwise_wrapping"
# The key of Lightning's own state in a checkpoint's extras.
_LIGHTNING = "lightning"
# The key, in what `load_checkpoint` returns, of the folder that holds the tensors.
_FOLDER = "shardwise_folder"


class _Wrapping(NamedTuple):
    """A module's wrapper and its arguments. The module stays sharded after its trainer has gone."""

    model: DistributedModelParallel
    plan: Any
    options: Mapping[str, Any]


class _Precision(Precision):
    """Clips the gradients as those of the unsharded model."""

    def clip_grad_by_norm(self, optimizer: Optimizer, clip_val: float) -> None:
        clip_grad_norm_(self.main_params(optimizer), clip_val)

    def clip_grad_by_value(self, optimizer: Optimizer, clip_val: float) -> None:
        clip_grad_value_(self.main_params(optimizer), clip_val)


class _MixedPrecision(_Precision, MixedPrecision):
    def clip_gradients(self, *args: Any, **kwargs: Any) -> None:
        # Lightning's refuses any optimizer that can undo a loss scale, even with no scale in use.
        Precision.clip_gradients(self, *args, **kwargs)


class ShardwiseStrategy(DDPStrategy):
    """Runs a `LightningModule` under `DistributedModelParallel`, which `trainer.model` then is.

    The module is sharded in place, after `configure_model` and before `configure_optimizers`.
    A checkpoint is a folder that `sharding.checkpoint` writes, and it resumes under any plan.

    Args:
        plan: A plan, or a function that every rank calls with the module to get one.
        process_group_backend: As in Lightning's `DDPStrategy`.
        timeout: How long a rank waits for the others.
        options: The other arguments of `DistributedModelParallel`.
    """

    strategy_name = "shardwise"

    def __init__(
        self,
        plan: Any = None,
        *,
        process_group_backend: str | None = None,
        timeout: timedelta | None = None,
        **options: Any,
    ) -> None:
        known = inspect.signature(DistributedModelParallel).parameters.keys() - _SET_BY_TRAINER
        if unknown := sorted(options.keys() - known):
            raise TypeError(
                f"ShardwiseStrategy has no argument {unknown[0]!r}; it takes those of "
                f"DistributedModelParallel, except {', '.join(_SET_BY_TRAINER)}"
            )
        super().__init__(process_group_backend=process_group_backend, timeout=timeout)
        self._plan = plan
        self._options: dict[str, Any] = options | {"timeout": timeout}
        # For each batch to predict, how many steps on an empty one follow it.
        self._empty_steps: Iterator[int] = iter(())

    @property
    def precision_plugin(self) -> Precision:
        """The trainer's precision, with the clipping of `sharding.optim`."""
        return self._precision_plugin or _Precision()

    @precision_plugin.setter
    def precision_plugin(self, plugin: Precision | None) -> None:
        self._precision_plugin = None if plugin is None else _with_clipping(plugin)

    def _configure_launcher(self) -> None:
        # One process needs none, and Lightning would refuse this one in a notebook.
        if self.world_size > 1:
            super()._configure_launcher()

    def setup_distributed(self) -> None:
        """Join the job's process group. One process needs none."""
        if self.world_size > 1:
            super().setup_distributed()
        if dist.is_initialized() and dist.get_world_size() != self.world_size:
            raise ValueError(
                f"the process group has {dist.get_world_size()} ranks, but the trainer has "
                f"{self.world_size}; set the trainer's devices and num_nodes to match"
            )

    def setup(self, trainer: Trainer) -> None:
        """Shard the module unless it is sharded, and build its optimizers. Collective."""
        self.accelerator.setup(trainer)
        self._refuse_plugins_and_callbacks(trainer)
        model = self._shard()
        self.model_to_device()
        # Which dense parameters train may have changed since the last run.
        model._hand_over_dense(nullcontext)
        model.init_data_parallel()
        if trainer.state.fn == "fit":
            if trainer.gradient_clip_val:
                _refuse_clipping_fused_tables(model)
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()

    def teardown(self) -> None:
        """End the run. The module and its optimizers stay on their device: tables cannot move."""
        self.cluster_environment.teardown()
        self.precision_plugin.teardown()
        self.accelerator.teardown()

    def _shard(self) -> DistributedModelParallel:
        """Return the module's wrapper, under this strategy's plan. Collective."""
        module = self.lightning_module
        earlier, collections = getattr(module, _WRAPPING, None), find_collections(module).values()
        if earlier and all(isinstance(each, ShardedCollection) for each in collections):
            model = earlier.model
            _refuse_other_options(earlier.options, self._options)
            if self._plan is not None and self._plan is not earlier.plan:
                module.zero_grad()
                model.reshard(convert_plan(self._plan_for(module), module, self.world_size))
        else:
            if earlier:
                earlier.model._hand_over_dense(nullcontext)
            if self._layer_sync:
                self._layer_sync.apply(module)
            model = DistributedModelParallel(
                module,
                device=self.root_device,
                plan=self._plan_for(module),
                init_data_parallel=False,
                **self._options,
            )
        setattr(module, _WRAPPING, _Wrapping(model, self._plan, self._options))
        self.model = model
        return model

    def _plan_for(self, module: LightningModule) -> Any:
        return self._plan(module) if callable(self._plan) else self._plan

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        """Accumulate gradients, those of fused tables too."""
        with self.model.no_sync():
            yield

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        """Run the module's `training_step`. Collective."""
        if self.lightning_module.automatic_optimization:
            return super().training_step(*args, **kwargs)
        # Backward runs within the step, so `pre_backward` does what the wrapper would do after it.
        with self.precision_plugin.train_step_context():
            return self.lightning_module.training_step(*args, **kwargs)

    def pre_backward(self, closure_loss: Tensor) -> None:
        """Under manual optimization, make the coming pass exchange its gradients."""
        if not self.lightning_module.automatic_optimization:
            for replicated in self.model._data_parallel:
                prepare_for_backward(replicated, closure_loss)
            self.model._watch_backward(closure_loss)

    def on_train_start(self) -> None:
        """Raise if the ranks have different numbers of batches. Collective."""
        batches = self.lightning_module.trainer.num_training_batches
        _refuse_uneven("training", _gather_counts([batches]))

    def on_validation_start(self) -> None:
        """Raise if the ranks have different numbers of batches. Collective."""
        _refuse_uneven("validation", _gather_counts(self.lightning_module.trainer.num_val_batches))

    def on_test_start(self) -> None:
        """Raise if the ranks have different numbers of batches. Collective."""
        _refuse_uneven("test", _gather_counts(self.lightning_module.trainer.num_test_batches))

    def on_predict_start(self) -> None:
        """Find the batches after which this rank has to wait for others. Collective."""
        steps, loaders = [], _gather_counts(self.lightning_module.trainer.num_predict_batches)
        for number, counts in enumerate(loaders):
            if min(counts) == 0:
                _refuse_uneven("prediction", [counts])
            if max(counts) == math.inf:
                # Nothing tells where this loader ends, and so where the next begins.
                _refuse_uneven("prediction", loaders[number:])
                break
            if own := int(counts[self.global_rank]):
                steps += [0] * (own - 1) + [int(max(counts)) - own]
        self._empty_steps = iter(steps)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        """Run the module's `predict_step`. Collective.

        Lightning repeats no sample here, so ranks may have different numbers of batches. One that
        has run out still serves the others' lookups, in steps on an empty batch.
        """
        predictions = super().predict_step(*args, **kwargs)
        for _ in range(next(self._empty_steps, 0)):
            super().predict_step(_emptied(args[0]), *args[1:], **kwargs)
        return predictions

    def lightning_module_state_dict(self) -> dict[str, Any]:
        """Return nothing: `save_checkpoint` writes each rank's pieces from where they are."""
        return {}

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """Return nothing, as for the module."""
        return {}

    def save_checkpoint(
        self,
        checkpoint: dict[str, Any],
        filepath: str | os.PathLike[str],
        storage_options: Any = None,
    ) -> None:
        """Write the module, its optimizers and rank 0's `checkpoint` to a folder. Collective."""

        def serialise() -> dict[str, bytes] | None:
            if storage_options is not None:
                raise TypeError("storage_options is not supported; configure fsspec instead")
            _refuse_edited_state(checkpoint, "on_save_checkpoint")
            if not self.is_global_zero:
                return None
            torch.save(checkpoint, buffer := io.BytesIO())
            return {_LIGHTNING: buffer.getvalue()}

        # A name may hold a metric, which can differ from rank to rank.
        folder = self.broadcast(os.fspath(filepath))
        extras = run_and_sync_errors(_world(), serialise, "saving a checkpoint")
        optimizers: Any = self._real_optimizers() if "optimizer_states" in checkpoint else False
        sharding.checkpoint.save(folder, self.model, optimizers, extras=extras)

    def load_checkpoint(
        self, checkpoint_path: str | os.PathLike[str], weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Return Lightning's own state from a folder, or all of an ordinary file. Collective."""
        path = self.broadcast(os.fspath(checkpoint_path))
        if not self.broadcast(locate(path).is_dir()):
            read_file = super().load_checkpoint
            return run_and_sync_errors(
                _world(), lambda: read_file(path, weights_only), "loading a checkpoint"
            )
        # An empty module takes no tensor, so this reads only the manifest.
        extras = sharding.checkpoint.load(
            path, nn.Module(), False, strict=False, process_group=_world()
        ).extras
        if not isinstance(extras, dict) or _LIGHTNING not in extras:
            raise CheckpointError(
                f"the checkpoint {path} was not saved by a trainer, and has none of its state; "
                f"call sharding.checkpoint.load on the module in on_fit_start"
            )
        saved = io.BytesIO(extras[_LIGHTNING])
        return torch.load(saved, "cpu", weights_only=weights_only) | {_FOLDER: path}

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        """Shard the module, which Lightning has yet to ask for, and load it. Collective."""
        model = self._shard()
        if _FOLDER in checkpoint:
            _refuse_edited_state(checkpoint, "on_load_checkpoint")
            sharding.checkpoint.load(checkpoint[_FOLDER], model, False, strict=strict)
        else:
            model.load_state_dict(checkpoint["state_dict"], strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        """Load the optimizers, the fused one too. Collective."""
        if _FOLDER not in checkpoint:
            raise CheckpointError(
                "fit cannot resume from a file that another strategy saved, because it lacks the "
                "fused tables' state; load its weights into the module, and fit with no ckpt_path"
            )
        strict, optimizers = self.lightning_module.strict_loading, self._real_optimizers()
        found = sharding.checkpoint.load(checkpoint[_FOLDER], self.model, optimizers, strict=strict)
        if skipped := [*found.missing_keys, *found.unexpected_keys, *found.mismatched_keys]:
            warnings.warn(f"strict_loading is off, and {skipped} were not loaded", stacklevel=1)

    def _real_optimizers(self) -> list[Optimizer]:
        # Where `configure_optimizers` returns none, Lightning makes one that has no groups.
        return [each for each in self.optimizers if each.param_groups]

    def _refuse_plugins_and_callbacks(self, trainer: Trainer) -> None:
        if type(self.checkpoint_io) is not TorchCheckpointIO:
            raise ValueError(
                f"the plugin {type(self.checkpoint_io).__name__} would not be used, because "
                f"ShardwiseStrategy saves through sharding.checkpoint; leave it out"
            )
        for each in trainer.callbacks:
            if isinstance(each, StochasticWeightAveraging | WeightAveraging):
                raise ValueError(
                    f"{type(each).__name__} averages into a copy of the unsharded module, which "
                    f"the sharded tables do not fit; average the dense layers yourself"
                )
            saves_on_exception = isinstance(each, OnExceptionCheckpoint) or getattr(
                each, "save_on_exception", False
            )
            if saves_on_exception and self.world_size > 1:
                raise ValueError(
                    f"{type(each).__name__} would save on the one rank that raised, but a save "
                    f"needs all {self.world_size}; use ModelCheckpoint(every_n_train_steps=...)"
                )


def _world() -> dist.ProcessGroup | None:
    return dist.group.WORLD if dist.is_initialized() else None


def _with_clipping(plugin: Precision) -> Precision:
    """Return the precision plugin that stands for one of Lightning's, or raise."""
    if type(plugin) in (Precision, _Precision):
        return _Precision()
    if type(plugin) in (MixedPrecision, _MixedPrecision) and plugin.precision == "bf16-mixed":
        return _MixedPrecision(plugin.precision, plugin.device)
    raise ValueError(
        f"ShardwiseStrategy does not support precision {plugin.precision!r} with the plugin "
        f"{type(plugin).__name__}; use precision='32-true' or 'bf16-mixed', and for 16-bit tables "
        f"set data_type in their configs"
    )


def _refuse_clipping_fused_tables(model: nn.Module) -> None:
    for param in model.parameters():
        if (info := table_info(param)) and info.fused and param.requires_grad:
            raise ValueError(
                f"table {info.config.name!r} is updated in backward, before gradient_clip_val "
                f"could clip it; give it to an ordinary optimizer, or leave out gradient_clip_val "
                f"and clip the other parameters in configure_gradient_clipping"
            )


def _refuse_other_options(earlier: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    for name in sorted({*earlier, *given}):
        if earlier.get(name) != given.get(name):
            raise ValueError(
                f"the module was sharded with {name}={earlier.get(name)!r}, and this strategy has "
                f"{name}={given.get(name)!r}; give the same, or build the module again"
            )


def _gather_counts(own: Sequence[float]) -> list[list[float]]:
    """Return each loader's number of batches on every rank, infinite if unknown. Collective."""
    by_rank = gather(_world(), own, "counting the batches")
    return [list(counts) for counts in zip(*by_rank, strict=True)]


def _refuse_uneven(stage: str, loaders: Sequence[list[float]]) -> None:
    for counts in loaders:
        if len(set(counts)) > 1:
            raise ValueError(
                f"the ranks have {counts} {stage} batches, but every lookup needs all the ranks; "
                f"give them equally many, as DistributedSampler does"
            )


def _refuse_edited_state(checkpoint: Mapping[str, Any], hook: str) -> None:
    if names := list(checkpoint.get("state_dict", ())):
        raise ValueError(
            f"{hook} put {names[0]!r} in the checkpoint's state_dict, which would be ignored: the "
            f"tensors go between the module and the files directly. Use another key"
        )
