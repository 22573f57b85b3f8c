"""An `Accelerator` whose `prepare` shards a model's tables."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NoReturn

import torch.distributed as dist
from accelerate import Accelerator, DistributedDataParallelKwargs, DistributedType
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.weak import WeakIdKeyDictionary

from planner.spec.discovery import find_collections
from planner.spec.errors import PlannerError
from planner.spec.tables import optimizer_name
from sharding import checkpoint, optim
from sharding.base.pytrees import find_tensors
from sharding.base.torch_compat import uncompiled
from sharding.interop.optimizers import replace_parameters
from sharding.optim.combined import plain_optimizers
from sharding.optim.registry import parameters_of
from sharding.optim.torch_optim_checks import install_step_checks
from sharding.parallel.model_parallel import DistributedModelParallel
from sharding.parallel.weights import full_state_dict
from sharding.tables.info import table_info
from sharding.tables.piece_tensor import whole_shape

__all__ = ["ShardwiseAccelerator"]

_DISTRIBUTED_TYPES = (DistributedType.NO, DistributedType.MULTI_CPU, DistributedType.MULTI_GPU)
# The key, in a checkpoint's extras, of the count of passes that `accumulate` goes by.
_STEP = "accelerate_step"


class ShardwiseAccelerator(Accelerator):
    """Puts each model that has a collection under `DistributedModelParallel`, in place of DDP.

    It takes the arguments of `Accelerator`.
    """

    step: int
    _models: list[nn.Module]
    _optimizers: list[AcceleratedOptimizer]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.mixed_precision not in ("no", "bf16"):
            raise ValueError(
                f"ShardwiseAccelerator does not support mixed_precision="
                f"{self.mixed_precision!r}; use 'no' or 'bf16'"
            )
        if self.distributed_type not in _DISTRIBUTED_TYPES or self.parallelism_config:
            given = "parallelism_config" if self.parallelism_config else self.distributed_type.name
            raise ValueError(
                f"ShardwiseAccelerator does not support {given}; launch on plain CPUs or GPUs, and "
                f"split dense layers with sharding.dense"
            )
        self._sharded: list[DistributedModelParallel] = []
        # Weak, so that an unsharded table is freed once no optimizer holds it.
        self._replacements = WeakIdKeyDictionary()

    def prepare(self, *args: Any, device_placement: Any = None, **options: Any) -> Any:
        """Return the prepared objects, as `Accelerator` does. Collective.

        An optimizer that was built from an unsharded model gets the sharded tables in their place.

        Args:
            options: The arguments of `DistributedModelParallel`, such as `plan`.
        """
        unsharded = [each for each in args if self._needs_sharding(each)]
        if options and not unsharded:
            raise ValueError(
                f"prepare got {min(options)}=, but no model whose tables are still to be sharded; "
                f"give it to the call that shards the model"
            )
        optimizers = [each for each in args if isinstance(each, Optimizer)]
        wrappers = {id(each): self._shard(each, optimizers, options) for each in unsharded}
        args = tuple(wrappers.get(id(each), each) for each in args)
        return super().prepare(*args, device_placement=device_placement)

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        """Return the prepared model. Collective."""
        if self._needs_sharding(model):
            model = self._shard(model, [], {})
        if (wrapper := self._wrapper_of(model)) is None:
            return super().prepare_model(model, device_placement, evaluation_mode)
        self._refuse_other_world()
        if wrapper not in self._sharded:
            self._sharded.append(wrapper)
        # In this mode Accelerate adds autocast, and no DDP.
        if super().prepare_model(wrapper.module, False, evaluation_mode=True) is not wrapper.module:
            # It has compiled the model, but the wrapper's DDP holds the original.
            wrapper.module.compile(**self.state.dynamo_plugin.to_kwargs())
        return model if uncompiled(model) is wrapper else wrapper

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: Any = None) -> Optimizer:
        """Return the prepared optimizer."""
        replace_parameters(_unwrap_optimizer(optimizer), self._replacements)
        if any(table_info(param) for param in parameters_of(optimizer)):
            # The state is on the device, and Accelerate would copy it through a state dict.
            device_placement = False
        return super().prepare_optimizer(optimizer, device_placement)

    def prepare_data_loader(self, data_loader: DataLoader[Any], *args: Any, **kwargs: Any) -> Any:
        """Return the prepared loader. For an iterable dataset, `dispatch_batches` must be set."""
        # By default rank 0 would fail on its first jagged batch, while the others wait for it.
        if isinstance(data_loader.dataset, IterableDataset) and self.dispatch_batches is None:
            raise ValueError(
                f"Accelerate would cut the batches of {type(data_loader.dataset).__name__} on "
                f"rank 0, which it cannot do to a jagged tensor; build the accelerator with "
                f"dataloader_config=DataLoaderConfiguration(dispatch_batches=False), or with True "
                f"if the batches hold only plain tensors"
            )
        return super().prepare_data_loader(data_loader, *args, **kwargs)

    def _needs_sharding(self, model: Any) -> bool:
        is_module = isinstance(model, nn.Module)
        return is_module and bool(find_collections(model)) and self._wrapper_of(model) is None

    def _wrapper_of(self, model: nn.Module) -> DistributedModelParallel | None:
        if isinstance(inner := uncompiled(model), DistributedModelParallel):
            return inner
        return next((each for each in self._sharded if each.module is model), None)

    def _shard(
        self, model: nn.Module, optimizers: list[Optimizer], options: Mapping[str, Any]
    ) -> DistributedModelParallel:
        """Wrap a model, and note which parameters have taken the place of which. Collective."""
        self._refuse_other_world()
        defaults = {"device": self.device} | _ddp_options(self.ddp_handler)
        if options.get("plan") is None:
            defaults["optimizer"] = _planned_optimizer(model, [*optimizers, *self._optimizers])
        before = dict(model.named_parameters())
        wrapper = DistributedModelParallel(model, **defaults | dict(options))
        for name, param in wrapper.named_parameters():
            if param is not before[name]:
                self._replacements[before[name]] = param
        for each in self._optimizers:
            replace_parameters(each.optimizer, self._replacements)
        return wrapper

    def _refuse_other_world(self) -> None:
        ranks = dist.get_world_size() if dist.is_initialized() else os.environ.get("WORLD_SIZE", 1)
        if int(ranks) != self.num_processes:
            raise ValueError(
                f"the job has {ranks} ranks, but the accelerator has {self.num_processes}, so all "
                f"would read the same batches; on CPU, build it with cpu=True"
            )

    @contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        """Accumulate a model's gradients, those of fused tables too."""
        wrapper = self._wrapper_of(model)
        with super().no_sync(model) if wrapper is None else wrapper.no_sync():
            yield

    @contextmanager
    def accumulate(self, *models: nn.Module) -> Iterator[None]:
        """Run one pass of an accumulation. Fused tables are updated when the optimizers are."""
        with super().accumulate(*models), ExitStack() as stack:
            # Accelerate may leave out `no_sync`, since for DDP that changes only the speed.
            for model in () if self.sync_gradients else self._sharded:
                install_step_checks()
                stack.enter_context(model.fused_optimizer.deferring())
            yield

    def trigger_sync_in_backward(self, model: nn.Module) -> Any:
        """As in `Accelerator`, but refused for a sharded model."""
        if self._wrapper_of(model) is not None:
            _refuse("trigger_sync_in_backward", "run the last forward pass outside no_sync")
        return super().trigger_sync_in_backward(model)

    def join_uneven_inputs(self, joinables: Any, even_batches: bool | None = None) -> Any:
        """As in `Accelerator`, but refused once a model is sharded."""
        if self._sharded:
            _refuse("join_uneven_inputs", "loop over sharding.pad_batches(loader)")
        return super().join_uneven_inputs(joinables, even_batches)

    def clip_grad_norm_(
        self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2
    ) -> Tensor:
        """Clip by the norm of the unsharded model's gradients, and return it. Collective."""
        return optim.clip_grad_norm_(parameters, max_norm, norm_type)

    def clip_grad_value_(self, parameters: Iterable[Tensor], clip_value: float) -> None:
        """Clamp each value of the gradients. Every rank must call it."""
        optim.clip_grad_value_(parameters, clip_value)

    def unwrap_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        """Return the model inside its wrappers. Its tables stay sharded."""
        wrapper = self._wrapper_of(model)
        return super().unwrap_model(model if wrapper is None else wrapper.module, *args, **kwargs)

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Any]:
        """Return the state dict, with whole tables, on every rank. Collective."""
        wrapper = self._wrapper_of(model)
        return (
            super().get_state_dict(model, unwrap) if wrapper is None else full_state_dict(wrapper)
        )

    def save(self, obj: Any, f: Any, safe_serialization: bool = False) -> None:
        """Write an object from the main process, unless it holds only a piece of a table."""
        for tensor in find_tensors(obj):
            shape = whole_shape(tensor)
            if (info := table_info(tensor)) and info.placement:
                shape = (info.config.num_embeddings, info.config.embedding_dim)
            if shape != tuple(tensor.shape):
                raise ValueError(
                    f"this would save only one rank's {list(tensor.shape)} of a table of "
                    f"{list(shape)}; call save_state, save_model or get_state_dict on every rank"
                )
        super().save(obj, f, safe_serialization)

    def save_state(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> Any:
        """Save as `Accelerator` does, but the models and optimizers as a checkpoint. Collective."""
        if not self._sharded:
            return super().save_state(output_dir, *args, **kwargs)
        with self._taking_over() as (model, optimizers):
            folder = super().save_state(output_dir, *args, **kwargs)
        checkpoint.save(folder, model, optimizers, extras={_STEP: self.step})
        return folder

    def load_state(self, input_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        """Load what `save_state` wrote, under any plan or number of ranks. Collective."""
        if not self._sharded:
            return super().load_state(input_dir, *args, **kwargs)
        strict = kwargs.pop("strict", True)
        with self._taking_over() as (model, optimizers):

            def load(_: Any, folder: str) -> None:
                extras = checkpoint.load(folder, model, optimizers, strict=strict).extras
                # Accelerate keeps this in a file for each rank, which a new rank would not find.
                if isinstance(extras, dict):
                    self.step = extras.get(_STEP, self.step)

            with self.register_load_state_pre_hook(load):
                return super().load_state(input_dir, *args, **kwargs)

    @contextmanager
    def _taking_over(self) -> Iterator[tuple[nn.Module, list[Optimizer]]]:
        """Yield the models, as one, and the optimizers. Meanwhile Accelerate knows of none."""
        models, optimizers = self._models, self._optimizers
        bare = [self.unwrap_model(each, keep_torch_compile=False) for each in models]
        self._models, self._optimizers = [], []
        try:
            yield (
                bare[0] if len(bare) == 1 else nn.ModuleList(bare),
                [each.optimizer for each in optimizers],
            )
        finally:
            self._models, self._optimizers = models, optimizers

    def free_memory(self, *objects: Any) -> Any:
        """Let go of all that has been prepared."""
        self._sharded, self._replacements = [], WeakIdKeyDictionary()
        return super().free_memory(*objects)


def _refuse(method: str, way_out: str) -> NoReturn:
    raise NotImplementedError(f"{method} does not work with sharded tables; {way_out}")


def _unwrap_optimizer(optimizer: Optimizer) -> Optimizer:
    return optimizer.optimizer if isinstance(optimizer, AcceleratedOptimizer) else optimizer


def _planned_optimizer(model: nn.Module, optimizers: list[Optimizer]) -> str | None:
    """Return the name of the optimizer that holds the model's tables, if the planner knows it."""
    tables = {
        weight
        for collection in find_collections(model).values()
        for weight in collection.parameters()
        if not hasattr(weight, "_optimizer_classes")
    }
    for each in plain_optimizers(list(map(_unwrap_optimizer, optimizers))):
        if tables.intersection(parameters_of(each)):
            with suppress(PlannerError):
                return optimizer_name(type(each))
    return None


def _ddp_options(handler: DistributedDataParallelKwargs | None) -> dict[str, Any]:
    """Return the wrapper's arguments for the accelerator's DDP options, or raise."""
    default = vars(DistributedDataParallelKwargs())
    given = {k: v for k, v in (vars(handler) if handler else {}).items() if v != default[k]}
    if others := sorted(given.keys() - {"find_unused_parameters"}):
        raise ValueError(
            f"a sharded model does not support DistributedDataParallelKwargs({others[0]}=...); "
            f"give only find_unused_parameters"
        )
    return given
