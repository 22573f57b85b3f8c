"""The wrapper that shards a model's tables and replicates the rest."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from planner import ShardingPlan
from planner.spec.discovery import find_collections, find_shared_tables
from planner.spec.options import FEATURE_OMITTED, torchrec_options
from planner.spec.tables import optimizer_name
from sharding.adapters.collections import replace_torchrec_collections
from sharding.adapters.installation import warn_of_broken_fbgemm
from sharding.adapters.options import divides_gradients, group_of_env
from sharding.adapters.plans import convert_plan, warn_of_dense_kernels
from sharding.base.eager import run_eagerly
from sharding.base.pytrees import find_tensors
from sharding.base.torch_compat import (
    detach_ddp,
    has_compiled,
    never_a_graph,
    new_ddp,
    only_inlined,
)
from sharding.base.tracing import LeafModule
from sharding.comm.failures import group_error, is_gloo_error
from sharding.modules.freq_aware import lone_bags
from sharding.modules.replacing import replace_modules
from sharding.modules.sharded import ShardedCollection, shard_collection
from sharding.optim.combined import plain_optimizers
from sharding.optim.dense_gradients import allow_dense_gradients, place_state
from sharding.optim.fused import FusedOptimizer
from sharding.optim.registry import IdleWatch
from sharding.optim.state_dicts import name_parameters
from sharding.optim.torch_optim_checks import install_step_checks, watch_steps_of_dynamic_tables
from sharding.parallel import resharding
from sharding.parallel.averaging import GradientAverager
from sharding.parallel.checks import check_model, describe_job, refuse_differences
from sharding.parallel.job import join_job
from sharding.parallel.planning import resolve_plan, state_room_bytes
from sharding.parallel.weights import fill_tables, materialise_dense
from sharding.stages.backward import backward_coordinator
from sharding.stages.lazy_results import lazy_results
from sharding.tables.dynamic.store import dynamic_store
from sharding.tables.info import table_info


@torchrec_options(
    "data_parallel_wrapper model_tracker_configs",
    data_parallel_wrapper="give find_unused_parameters, or init_data_parallel=False",
    model_tracker_configs=FEATURE_OMITTED,
)
class DistributedModelParallel(LeafModule):
    """Shards every collection in `module`, in place, and puts its other parameters under DDP.

    Collective. Parameters keep their unsharded names, and values that rank 0 has are kept. Build
    optimizers after wrapping. Without a process group the world is this one process.

    TorchRec's collections are sharded too, and go on returning TorchRec's containers.

    Args:
        env: A `ShardingEnv`, in place of `process_group`.
        device: Defaults to the current GPU under NCCL, and otherwise to where the model is.
        plan: Defaults to the planner's choice for the running job. It may be TorchRec's.
        sharders: Their `fused_params` give tables an optimizer in backward.
        optimizer: The class, or class name, whose state the plan makes room for.
        batch_size: The samples a rank that the plan assumes. Any batch size still works.
        init_data_parallel: If false, the dense parameters are left for you to parallelise.
        find_unused_parameters: As in DDP. Unused tables and outputs never need it.
        timeout: How long a rank waits for the others, as a `timedelta` or in seconds. Defaults to
            the process group's.
        cache_dir: Where cached tables keep their scratch files, on CPU. Giving it also lets the
            default plan cache the tables that do not fit.
        wire_dtype: `torch.bfloat16` or `torch.float16` halves the FP32 results and gradients that
            pass between ranks. What travels is then rounded, so results depend on the plan.
        deferred_errors: On one GPU, never wait to learn whether a batch is valid, so that a step
            can be captured in a CUDA graph. A bad batch changes no table, and a later call or
            `check_errors` raises its `InputError`. Anywhere else errors are raised at once.
    """

    def __init__(
        self,
        module: nn.Module,
        env: Any = None,
        device: torch.device | str | None = None,
        plan: Any = None,
        sharders: Sequence[Any] | None = None,
        init_data_parallel: bool = True,
        init_parameters: bool = True,
        *,
        optimizer: type | str | None = None,
        batch_size: int | None = None,
        process_group: dist.ProcessGroup | None = None,
        find_unused_parameters: bool = False,
        timeout: timedelta | float | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        wire_dtype: torch.dtype | None = None,
        deferred_errors: bool = False,
    ) -> None:
        super().__init__()
        if not init_parameters:
            raise ValueError("init_parameters=False is not supported; load weights after wrapping")
        warn_of_broken_fbgemm()
        context = self._context = join_job(
            module, group_of_env(env, process_group), device, timeout
        )
        context.users[id(self)] = self
        with ExitStack() as undo:

            def adopt() -> tuple[nn.Module, Any]:
                own = undo.enter_context(replace_torchrec_collections(module, sharders))
                return own, self._convert_plan(plan, own, context.world_size)

            options = {"optimizer": optimizer, "batch_size": batch_size, "cache_dir": cache_dir}
            dense = {
                "init_data_parallel": init_data_parallel,
                "find_unused_parameters": find_unused_parameters,
            }
            own, own_plan = context.run_and_sync_errors(adopt, "wrapping")
            self._shard(own, own_plan, dense, wire_dtype, deferred_errors, **options)
        warn_of_dense_kernels(plan, self.module)
        name_parameters(dict(self.module.named_parameters()))
        self._watch_tables()
        # In a list, so that the model's parameters are not registered a second time.
        self._data_parallel = list[DistributedDataParallel]()
        self._dense_no_sync: Callable[[], Any] = nullcontext
        self._ddp_options: dict[str, Any] = {"find_unused_parameters": find_unused_parameters}
        if init_data_parallel:
            self.init_data_parallel()

    def init_data_parallel(self) -> None:
        """Put the dense parameters under DDP, unless they are, or are on a mesh. Collective."""
        if not self._data_parallel and self._dense_no_sync is nullcontext:
            self._data_parallel = self._replicate()

    def _convert_plan(self, plan: Any, model: nn.Module, world_size: int) -> Any:
        return convert_plan(plan, model, world_size)

    def _shard(
        self,
        module: nn.Module,
        plan: Any,
        dense: Mapping[str, bool],
        wire_dtype: torch.dtype | None,
        deferred_errors: bool,
        **options: Any,
    ) -> None:
        """Agree on the model and its plan, and put sharded collections in it. Collective."""
        context, optimizer, cache_dir = self._context, options["optimizer"], options["cache_dir"]
        narrow = None if wire_dtype is torch.float32 else wire_dtype

        def inspect() -> dict[str, str]:
            if not isinstance(plan, ShardingPlan | None):
                raise TypeError(f"plan must be a ShardingPlan, got {type(plan).__name__}")
            if wire_dtype not in (None, torch.float32, torch.bfloat16, torch.float16):
                raise ValueError(
                    f"wire_dtype must be torch.float32, torch.bfloat16 or torch.float16, got "
                    f"{wire_dtype!r}"
                )
            collections.update(check_model(module))
            if context.others and (lone := lone_bags(module)):
                raise ValueError(
                    f"each rank would train its own copy of the FreqAwareEmbeddingBag at "
                    f"{lone[0]!r}; use ParallelFreqAwareEmbeddingBag, or a collection with a cache"
                )
            is_on_cpu = bool(context.others) and context.device.type == "cpu"
            for name, param in module.named_parameters() if is_on_cpu else ():
                if hasattr(param, "_in_backward_optimizers") and not table_info(param):
                    raise ValueError(
                        f"{name!r} is dense and has an optimizer in backward, which DDP cannot run "
                        f"on CPU; give it to an ordinary optimizer"
                    )
            told = {
                "optimizer": optimizer and optimizer_name(optimizer),
                "cache_dir": cache_dir and "given",
                "wire_dtype": narrow,
            }
            return describe_job(module, collections, plan, **options | told, **dense)

        collections: dict[str, Any] = {}
        refuse_differences(
            context.gather(context.run_and_sync_errors(inspect, "wrapping"), "wrapping")
        )
        self.plan = resolve_plan(module, plan, context, **options)
        context.replica_groups(self.plan.replicas)
        self._fused = self.fused_optimizer = FusedOptimizer()
        shared = {"cache_dir": cache_dir, "wire_dtype": narrow, "deferred_errors": deferred_errors}
        sharded = context.run_and_sync_errors(
            lambda: self._build(module, collections, **shared), "wrapping"
        )
        fill_tables(list(sharded.items()), context)
        for source, replacement in sharded.items():
            replacement._state.register()
            for weight, info in zip(source._weights(), source._infos, strict=True):
                weight.grad, info.replaced = None, True
        self.module = replace_modules(module, sharded).to(context.device)
        self.training = module.training

    @property
    def device(self) -> torch.device:
        """The device of this rank's tables and dense parameters."""
        return self._context.device

    @property
    def _plan(self) -> Any:
        """`plan`, under the name by which TorchRec's programs read it."""
        return self.plan

    def sparse_grad_parameter_names(
        self, destination: list[str] | None = None, prefix: str = ""
    ) -> list[str]:
        """Return the names of the weights outside collections that get sparse gradients."""
        names = [] if destination is None else destination
        for path, module in self.module.named_modules(prefix=prefix):
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
                names.append(f"{path}.weight".lstrip("."))
        return names

    # DDP cannot be traced, so `fullgraph=True` can hold only for the model within.
    @never_a_graph
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Return the model's output. Collective."""
        if isinstance(args, Proxy):
            # TorchRec's pipelines trace the model for its own sharded modules, and must find none.
            root = args.tracer.create_proxy("get_attr", "_leaf", (), {})
            return args.tracer.create_proxy("call_function", _call, (root, args, kwargs), {})
        context = self._context
        with self._begin_forward():
            try:
                output = (self._data_parallel[0] if self._data_parallel else self.module)(
                    *args, **kwargs
                )
            except RuntimeError as error:
                if context.dense_group is None or not is_gloo_error(error):
                    raise
                what = "a collective of DDP or of a dense module, in forward,"
                raise group_error(context.dense_group, what, error) from error
        self._end_forward(output)
        return output

    @only_inlined
    def _begin_forward(self) -> AbstractContextManager[Any]:
        context = self._context
        if self._data_parallel and context.is_device_path:
            # DDP may broadcast, while a pipeline's sizes are on their way.
            run_eagerly(context.order.before, context.dense_group)
        # A compiled part of the model could not take a container that has yet to wait.
        if context.world_size == 1 or torch.compiler.is_compiling() or has_compiled():
            return nullcontext()
        return lazy_results(context).allowed()

    @only_inlined
    def _end_forward(self, output: Any) -> None:
        if torch.is_grad_enabled() and (self._context.world_size > 1 or self._fused.has_deferred):
            # A pass that uses no table must still exchange gradients, and end an accumulation.
            run_eagerly(self._watch_backward, output)

    def _watch_backward(self, output: Any) -> None:
        coordinator = backward_coordinator(self._context)
        coordinator.watch_through(find_tensors(output), self.module, self._fused)

    def check_errors(self) -> None:
        """Wait for the device, and raise the `InputError` of any batch whose error was deferred."""
        for module in self.modules():
            if isinstance(module, ShardedCollection) and module._state.deferred_errors:
                module._state.deferred_errors.check()

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Accumulate gradients: fused tables and DDP wait for the next pass outside the block."""
        # Here even fused tables get a `.grad`, which another optimizer could apply.
        install_step_checks()
        dense = self._data_parallel[0].no_sync if self._data_parallel else self._dense_no_sync
        with dense(), self._fused.deferring():
            yield

    def reshard(
        self, plan: ShardingPlan, optimizer: Optimizer | Sequence[Optimizer] | None = None
    ) -> None:
        """Move the tables and their optimizer state to another plan, between steps. Collective.

        Parameters, optimizers and schedulers stay the same objects. Tables move one at a time; if
        memory runs out, the model works on, and `plan` says which have moved. Under other
        `replicas` they then move back.

        Args:
            optimizer: Needed only for one from outside `sharding.optim` that has not yet stepped.
        """
        context, tables = self._context, list[resharding.LiveTable]()
        registered = resharding.find_optimizers(self.module, context)

        def inspect() -> dict[str, str]:
            tables.extend(resharding.find_tables(self.module, registered, optimizer))
            return resharding.describe_move(tables, plan)

        jobs = context.gather(context.run_and_sync_errors(inspect, "resharding"), "resharding")
        refuse_differences(jobs, "resharding with")
        backward_coordinator(context).forget_closed(
            lambda closed: context.gather(closed, "resharding")
        )
        assumed: dict[str, Any] = {
            name: getattr(plan, name) or getattr(self.plan, name)
            for name in ("optimizer", "batch_size")
        }
        plan = resolve_plan(self.module, plan, context, **assumed)
        room = state_room_bytes(plan.estimate)
        resharding.refuse_cache_changes(tables, plan)
        resharding.refuse_oversized_state(tables, plan, room)
        context.replica_groups(plan.replicas)
        try:
            resharding.move_tables(tables, plan, room, context)
        finally:
            self.plan = resharding.rebuild_routing(self.module, tables, context, **assumed)
            for each in {*plain_optimizers(optimizer)}.union(*registered.values()):
                place_state(each)
        self.plan = plan

    def named_modules(
        self, memo: Any = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Any:
        """Yield the model's modules under their own names, which also names its parameters."""
        return self.module.named_modules(memo, prefix, remove_duplicate)

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        """Yield the parameters. Any that `fully_shard` has replaced learn their names again."""
        name_parameters(dict(self.module.named_parameters()))
        return super().parameters(recurse)

    def _fqn_modifiers(self) -> dict[str, str]:
        """Tell torch's `get_state_dict` that the unsharded names begin within `module`."""
        model = self.module
        return dict.fromkeys([*model._modules, *model._parameters, *model._buffers], "module")

    def get_submodule(self, target: str) -> nn.Module:
        """Return a module by its name in the unwrapped model."""
        return self.module.get_submodule(target)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Return the state under the unsharded names, with this rank's pieces.

        It suits `torch.distributed.checkpoint`. See also `full_state_dict`.
        """
        name_parameters(dict(self.module.named_parameters()))
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Load whole tables, of which each rank keeps its part, or its own `state_dict()`."""
        if assign:
            raise ValueError("assign=True would cut parameters off from their optimizers; omit it")
        return self.module.load_state_dict(state_dict, strict)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        # A module that holds this one looks for the model's tensors under its attribute's name.
        moved = {key: state_dict.pop(key) for key in list(state_dict) if key.startswith(prefix)}
        state_dict.update({f"{prefix}module.{key[len(prefix) :]}": v for key, v in moved.items()})

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Ask first, so that a refusal leaves the dense modules as they were too.
        for module in self.modules():
            if isinstance(module, ShardedCollection):
                module._refuse_conversion(fn)
        return super()._apply(fn, recurse)

    def _build(
        self, model: nn.Module, collections: Mapping[str, Any], **options: Any
    ) -> dict[Any, Any]:
        """Allocate all that this rank will hold, and return each collection's sharded form."""
        room = state_room_bytes(self.plan.estimate)
        options |= {
            "context": self._context,
            "optimizer": self._fused,
            "state_room_bytes": room,
            "replicas": self.plan.replicas,
            "divides_gradients": divides_gradients,
        }
        owners, sharded = find_shared_tables(model), dict[Any, Any]()
        for path, source in collections.items():
            shared = {
                name: getattr(sharded[owner], owner._HOLDERS)[owner_name]
                for (user, name), (owner_path, owner_name) in owners.items()
                if user == path and (owner := collections[owner_path])
            }
            where = {"path": path, "plan": self.plan[path], "shared": shared}
            sharded[source] = shard_collection(source, **where, **options)
        states = [collection._state for collection in sharded.values()]
        self._fused.add_tables(
            [table for state in states for table in zip(state.weights, state.infos, strict=True)]
        )
        materialise_dense(model, self._context.device)
        for state in states:
            state.compile_kernels()
        return sharded

    def _watch_tables(self) -> None:
        """From now on, refuse a wrong optimizer for an unfused table, and warn if it has none."""
        parameters = dict(self.module.named_parameters())
        dense = [param for param in parameters.values() if not table_info(param)]
        unfused = {
            n: p for n, p in parameters.items() if (info := table_info(p)) and not info.fused
        }
        if any(weight.is_floating_point() for weight in unfused.values()):
            install_step_checks()
        if any(dynamic_store(each) for each in unfused.values() if each.is_floating_point()):
            watch_steps_of_dynamic_tables()
        for collection in find_collections(self.module).values():
            if collection._is_torchrec:
                allow_dense_gradients(collection.parameters())
        watched = {name: weight for name, weight in unfused.items() if weight.numel()}
        self._fused.idle_watch = IdleWatch(watched, dense)

    def _hand_over_dense(self, no_sync: Callable[[], Any]) -> None:
        """Drop DDP, for something else that averages the dense gradients."""
        while self._data_parallel:
            detach_ddp(self._data_parallel.pop())
        self._dense_no_sync = no_sync

    def _replicate(self) -> list[DistributedDataParallel]:
        group = self._context.dense_group
        dense = [param for param in self.module.parameters() if not table_info(param)]
        if group is None or not any(param.requires_grad for param in dense):
            for tensor in (*dense, *self.module.buffers()):
                self._context.broadcast(tensor.detach(), 0, "wrapping")
            return []
        names = self.module.named_parameters(remove_duplicate=False)
        replicated = new_ddp(
            self.module,
            [name for name, param in names if table_info(param)],
            process_group=group,
            **self._ddp_options,
        )
        if any(getattr(each, "_is_torchrec", False) for each in self.modules()):
            # From now on each rank keeps its own buffers, such as BatchNorm's, as in TorchRec.
            replicated.broadcast_buffers = False
        # In a static graph's first pass, DDP waits for a hook's result before the hook can finish.
        if not self._context.is_device_path and not replicated.static_graph:
            averager = GradientAverager(group, self._context.dense)
            replicated.register_comm_hook(averager, GradientAverager.hook)
        return [replicated]


def _call(model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return model(*args, **kwargs)
