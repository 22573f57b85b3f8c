"""The private functions and process-wide hooks that the library uses. Its test notices a change.

Other modules use only the private names that torch defines for subclasses and parameters, such as
`_load_from_state_dict`, `_parameters`, `_metadata` and `_in_backward_optimizers`.

It imports nothing else of the library. docs/speed.md lists the hooks that a user could notice.
"""

import ctypes
import inspect
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import fields
from datetime import timedelta
from functools import cache
from itertools import islice
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._library.effects import EffectType
from torch.autograd.graph import GradientEdge
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils._pytree import (
    SUPPORTED_NODES,
    GetAttrKey,
    MappingKey,
    register_pytree_node,
    tree_flatten,
    tree_map_only,
)
from torch.utils.data.dataloader import _BaseDataLoaderIter

F = TypeVar("F", bound=Callable[..., Any])

# Whether the compiler can list an object's attributes, DTensor can merge a split dimension into the
# one before it, and pipeline stages can send integers. torch 2.11 can do none of these.
_TRACES_VARS = MERGES_SPLIT_DIMS = PIPES_INTEGERS = torch.__version__ >= "2.13"
_HAS_EXPORT_FLAG = hasattr(torch.compiler, "_is_exporting_flag")
_FRAMES: Any = torch._C._dynamo.eval_frame

# For `is_called_by`: where `dcp.load` compares sizes, and the two ways that `async_save` copies.
DCP_PLANNER = "torch.distributed.checkpoint.default_planner"
DCP_STAGER = "torch.distributed.checkpoint._state_dict_stager"
DCP_COPIER = "torch.distributed._state_dict_utils"
# For `is_called_within`: where `async_save` pickles a state dict for another process.
DCP_SENDER = "torch.distributed.checkpoint._async_process_executor"
_REPLICATE = "init", "torch.distributed._composable.replicate"
_DISTRIBUTE_MODULE = "distribute_module", "torch.distributed.tensor._api"


def after_backward(callback: Callable[[], None]) -> None:
    """Run `callback` when the backward pass in progress ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def backward_id() -> int | None:
    """Return a number for the backward pass in progress, or `None` outside one."""
    number = torch._C._current_graph_task_id()
    return None if number < 0 else number


def backward_retains_graph() -> bool:
    """Whether the backward pass in progress was called with `retain_graph=True`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def backward_reaches(leaf: GradientEdge) -> bool:
    """Whether the backward pass in progress fills a leaf's `.grad`, if the leaf is in its graph."""
    try:
        return torch._C._will_engine_execute_node(leaf.node)
    except RuntimeError:
        # `torch.autograd.grad` wants the gradient itself, and fills nothing.
        return False


def gradient_hooks(tensor: Tensor) -> list[Callable[..., Any]]:
    """Return the hooks that run before and after a parameter's gradient is stored."""
    before, after = tensor._backward_hooks or {}, tensor._post_accumulate_grad_hooks or {}
    return [*before.values(), *after.values()]


def count_gradient_hooks(tensors: Iterable[Tensor]) -> list[int]:
    """Return the length of each one's `gradient_hooks`, quickly."""
    return [
        len(each._backward_hooks or ()) + len(each._post_accumulate_grad_hooks or ())
        for each in tensors
    ]


def under_activation_checkpoint() -> bool:
    """Whether this call will be run again during backward, or is being run again now."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    packs_for_checkpoint = hooks is not None and hooks[0].__module__ == "torch.utils.checkpoint"
    return packs_for_checkpoint or backward_id() is not None


def profiled(name: str) -> AbstractContextManager[Any]:
    """Return a range for `torch.profiler`. Unlike `record_function`, it is free when none runs."""
    return torch._C._profiler._RecordFunctionFast(name)


def openmp_runner() -> Callable[[Callable[[], None], int], None] | None:
    """Return what calls a task on each of so many of torch's OpenMP threads, if torch has any.

    torch's own `parallel_for` is C++ only, and a second pool would compete for the cores with these
    threads, which spin between operators. No library is loaded that torch has not loaded.
    """
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if parallel is None:
        return None
    call = ctypes.CFUNCTYPE(None, ctypes.py_object)(lambda task: task())
    return lambda task, threads: parallel(
        call, ctypes.py_object(task), ctypes.c_uint(threads), ctypes.c_uint(0)
    )


@cache
def before_every_optimizer_step(hook: Callable[..., None]) -> None:
    """Call `hook` before each step of every optimizer in the process. Asking again does nothing.

    A parameter is not told which optimizers hold it, so nothing narrower can refuse a wrong one.
    """
    register_optimizer_step_pre_hook(hook)


@cache
def after_every_optimizer_step(hook: Callable[..., None]) -> None:
    """Likewise after each step. A closure has run only by then."""
    register_optimizer_step_post_hook(hook)


def step_hooks(optimizer: torch.optim.Optimizer) -> list[Callable[..., Any]]:
    """Return all that runs before and after an optimizer's step, global hooks included."""
    module = sys.modules[register_optimizer_step_pre_hook.__module__]
    shared = module._global_optimizer_pre_hooks, module._global_optimizer_post_hooks
    own = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    return [hook for hooks in (*shared, *own) for hook in hooks.values()]


def before_threads_end(action: Callable[[], None]) -> None:
    """Call `action` at exit, while thread pools still take work, as an upload's may need to.

    This one is Python's own: `atexit` runs only after the pools have been shut down.
    """
    threading._register_atexit(action)  # type: ignore[attr-defined]


def without_dynamo_import(method: Callable[..., Any]) -> Callable[..., Any]:
    """Return a method of `Optimizer` that does not import the compiler only to disable it.

    That import takes a second and 70 MiB. torch's class is not changed, and once the compiler has
    been imported this is the method as it is.
    """
    return method if "torch._dynamo" in sys.modules else getattr(method, "__wrapped__", method)


def is_sole_reference(holder: object, name: str) -> bool:
    """Whether nothing else refers to the value of an attribute.

    It is for values that allow no weak reference, such as a `zip` of data loaders, whose workers
    would otherwise live for as long as the holder.
    """
    lone = SimpleNamespace(**{name: object()})
    return sys.getrefcount(getattr(holder, name)) == sys.getrefcount(getattr(lone, name))


def batches_yielded(iterator: object) -> int:
    """Return the batches of a `DataLoader`'s iterator in this epoch, or 0 for any other."""
    return iterator._num_yielded if isinstance(iterator, _BaseDataLoaderIter) else 0


@contextmanager
def naming_groups(name: str) -> Iterator[None]:
    """Make `new_group` use this name, and leave the count by which torch names later groups.

    torch names a group that only its members make by counts that can differ among them, and 2.14
    advances the count, so that the next group of the whole world waits for ever.
    """
    c10d: Any = dist.distributed_c10d
    own, c10d._process_group_name = c10d._process_group_name, lambda *_, **__: name
    try:
        yield
    finally:
        c10d._process_group_name = own


@contextmanager
def without_splitting() -> Iterator[None]:
    """Make `new_group` build a communicator of its own.

    After `init_process_group(device_id=...)` it would split the world's, and wait for every rank.
    """
    world: Any = dist.group.WORLD
    device, world.bound_device_id = world.bound_device_id, None
    try:
        yield
    finally:
        world.bound_device_id = device


def abort_together(groups: Sequence[dist.ProcessGroup], device: torch.device) -> None:
    """Abort NCCL groups as one. Aborted in turn, one may wait for a kernel of the next."""
    backend: Any = groups[0]._get_backend(device)
    backend._group_start()
    for group in groups:
        group.abort()
    backend._group_end()


def without_autocast() -> AbstractContextManager[Any]:
    """Return the context in which no device autocasts. Unlike `torch.autocast`, it is free."""
    return torch._C._DisableAutocast()


def version_of(tensor: Tensor) -> int:
    """Return a count that grows whenever `tensor` is changed in place; 0 for an inference one."""
    return 0 if tensor.is_inference() else tensor._version


def gradient_rows(gradient: Tensor) -> Tensor:
    """Return the distinct rows of a sparse gradient. `indices()` would have its values summed."""
    rows = gradient._indices()[0]
    return rows if gradient.is_coalesced() and gradient.sparse_dim() == 1 else rows.unique()


def new_ddp(module: nn.Module, ignored: Iterable[str], **options: Any) -> DistributedDataParallel:
    """Return DDP over all but the named parameters, and any that it was told to ignore before."""
    names = [*getattr(module, "_ddp_params_and_buffers_to_ignore", ()), *ignored]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, names)
    return _DataParallel(module, **options)


def detach_ddp(wrapper: DistributedDataParallel) -> None:
    """Take DDP's hooks off the parameters of its model."""
    wrapper._remove_autograd_hooks()


def flattened_mesh(mesh: Any) -> Any:
    """Return a `DeviceMesh` of the same ranks, on one axis. Collective."""
    return mesh._flatten()


def mark_any_length(tensor: Tensor) -> None:
    """Make `torch.compile` serve every length of a tensor with one graph, 0 and 1 included."""
    torch._dynamo.decorators.mark_unbacked(tensor, 0)


def only_inlined(function: F) -> F:
    """Let `torch.compile` trace through a function, but never start a graph in it or below it.

    After a graph break it would compile a mode's `__torch_function__` for one tensor method, with
    no guard on which, and then run that graph for the next method too.
    """
    return _skip_frames(function, below=True)


def never_a_graph(function: F) -> F:
    """Do `only_inlined`, but let the functions that it calls start graphs."""
    return _skip_frames(function, below=False)


def _skip_frames(function: F, *, below: bool) -> F:
    skip, default = _FRAMES._FrameAction.SKIP, _FRAMES._FrameAction.DEFAULT
    strategy = _FRAMES._FrameExecStrategy(skip, skip if below else default)
    _FRAMES.set_code_exec_strategy(function.__code__, strategy)
    return function


class _DataParallel(DistributedDataParallel):
    """Under `fullgraph=True`, lets the compiler see only the model: it fails on DDP's own code."""

    _compiler: Any = None

    @never_a_graph
    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return super().forward(*inputs, **kwargs)
        compiler = _FRAMES.get_eval_frame_callback()
        backend = getattr(compiler, "_torchdynamo_orig_backend", None)
        if not getattr(backend, "_one_graph", False):
            return super().forward(*inputs, **kwargs)
        _FRAMES.set_eval_frame(None)
        try:
            self._compiler = compiler
            return super().forward(*inputs, **kwargs)
        finally:
            self._compiler = None
            _FRAMES.set_eval_frame(compiler)

    @never_a_graph
    def _run_ddp_forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if self._compiler is None:
            return super()._run_ddp_forward(*inputs, **kwargs)
        # DDP's own would have the graph split at its buckets, which loses the operators' order.
        _FRAMES.set_eval_frame(self._compiler)
        try:
            return self.module(*inputs, **kwargs)
        finally:
            _FRAMES.set_eval_frame(None)


@cache
def show_assignments_to_modes() -> None:
    """Make the compiler pass `tensor[index] = value` to torch function modes, which 2.16 omits."""
    from torch._dynamo.variables import builder, tensor, torch_function

    kind: Any = tensor.TensorVariable
    if own := vars(kind).get("mp_ass_subscript_impl"):

        def assign(self: Any, tx: Any, *rest: Any) -> Any:
            args: Any = (self, *rest)
            if rest[-1] is None or not torch_function.can_dispatch_torch_function(tx, args, {}):
                return own(self, tx, *rest)
            method = builder.SourcelessBuilder.create(tx, Tensor.__setitem__)
            return torch_function.dispatch_torch_function(tx, method, args, {})

        kind.mp_ass_subscript_impl = assign


def compile_with_limit(module: nn.Module, recompile_limit: int, **options: Any) -> Any:
    """Return what `torch.compile` does with this option, which torch 2.11 has only as a setting."""
    if "recompile_limit" in inspect.signature(torch.compile).parameters:
        options["recompile_limit"] = recompile_limit
        return torch.compile(module, **options)
    compiled: Any = torch.compile(module, **options)
    compiled.forward = torch._dynamo.config.patch(recompile_limit=recompile_limit)(compiled.forward)
    return compiled


def timeout_of(group: dist.ProcessGroup, device: torch.device) -> timedelta:
    """Return the timeout that a process group was made with."""
    backend: Any = group._get_backend(device)
    return backend.options._timeout


def is_exporting() -> bool:
    """Whether `torch.export` is running. In torch 2.11 the public call says so of `compile` too."""
    return torch.compiler._is_exporting_flag if _HAS_EXPORT_FLAG else torch.compiler.is_exporting()


def is_compiling_full_graph() -> bool:
    """Whether `torch.compile` is tracing with `fullgraph=True`. Call it only while one traces."""
    tracers = sys.modules.get("torch._dynamo.symbolic_convert")
    tracer = tracers and getattr(tracers.tls, "current_tx", None)
    return bool(tracer and tracer.one_graph and not is_exporting())


# What `torch.compiler.assume_constant_result` does, which would import the compiler.
vars(is_compiling_full_graph)["_dynamo_marked_constant"] = True


def keep_in_order(operator: Any) -> None:
    """Make the compiler keep every call of a custom operator, in order among such calls."""
    operator.register_effect(EffectType.ORDERED)


@contextmanager
def recording_gradients(*, enabled: bool) -> Iterator[None]:
    """Let autograd work within a custom operator, which otherwise runs below it."""
    keys, exclude = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with ExitStack() as stack:
        if not torch.is_inference_mode_enabled():
            for key in (keys.AutogradFunctionality, keys.ADInplaceOrView):
                stack.enter_context(exclude(key, False))
        stack.enter_context(torch.set_grad_enabled(enabled))
        yield


def has_compiled() -> bool:
    """Whether this process has given anything to `torch.compile`, even if it has not yet run."""
    return bool(getattr(sys.modules.get("torch._dynamo.eval_frame"), "cached_backends", None))


def is_fx_tracing() -> bool:
    """Whether a `torch.fx` tracer is running, other than for `torch.compile` or `torch.export`."""
    return not torch.compiler.is_compiling() and torch.fx._symbolic_trace.is_fx_symbolic_tracing()


def has_forward_hooks(module: nn.Module) -> bool:
    """Whether a module has hooks of its own before or after `forward`."""
    return bool(module._forward_pre_hooks or module._forward_hooks)


def record_check(condition: Tensor, message: str) -> None:
    """Raise unless a one-element tensor is true, also in a program that is being exported."""
    torch._assert_async(condition, message)


def uncompiled(module: nn.Module) -> nn.Module:
    """Return the module that `torch.compile` was given, or `module` itself."""
    inner = module._modules.get("_orig_mod")
    return module if inner is None else inner


def map_tensors(function: Callable[[Tensor], Any], nest: Any) -> Any:
    """Return a nest of lists, tuples and dicts with `function` applied to each tensor."""
    return tree_map_only(Tensor, function, nest)


def flatten_nest(
    nest: Any, is_leaf: Callable[[Any], bool]
) -> tuple[list[Any], Callable[[Any], Any]]:
    """Return a nest's leaves, with all that `is_leaf` accepts, and what builds it anew."""
    leaves, structure = tree_flatten(nest, is_leaf=is_leaf)
    return leaves, structure.unflatten


def written_arguments(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Return the tensors that one of torch's operators changes."""
    written: list[Any] = []
    for place, argument in enumerate(operator._schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            value = args[place] if place < len(args) else kwargs.get(argument.name)
            written += value if isinstance(value, list | tuple) else [value]
    return written


def register_container(
    kind: type, tensors: Sequence[str], describe: Callable[[Any], dict[str, Any]]
) -> None:
    """Let `torch.export` take and return a dataclass, as its tensor attributes that are not `None`.

    Args:
        describe: Returns the other attributes, as JSON data.
    """
    kind_fields = {field.name for field in fields(kind)}

    def flatten_with_keys(value: Any) -> tuple[list[Any], Any]:
        present = [name for name in tensors if getattr(value, name) is not None]
        # Attributes that a user has added come along.
        own = vars(value) if _TRACES_VARS or not torch.compiler.is_dynamo_compiling() else {}
        added = {name: field for name, field in own.items() if name not in kind_fields}
        present += [name for name, field in added.items() if isinstance(field, Tensor)]
        others = {name: field for name, field in added.items() if name not in present}
        children = [(GetAttrKey(name), getattr(value, name)) for name in present]
        return children, [present, others | describe(value)]

    def flatten(value: Any) -> tuple[list[Any], Any]:
        children, context = flatten_with_keys(value)
        return [child for _, child in children], context

    def unflatten(children: Iterable[Any], context: Any) -> Any:
        value: Any = object.__new__(kind)
        found = dict(zip(context[0], children, strict=True))
        for name, field in (dict.fromkeys(tensors) | found | context[1]).items():
            setattr(value, name, field)
        return value

    register_pytree_node(
        kind,
        flatten,
        unflatten,
        serialized_type_name=f"sharding.{kind.__name__}",
        flatten_with_keys_fn=flatten_with_keys,
    )


def register_subclass(subclass: type, kind: type) -> None:
    """Let torch look inside a subclass of a container, and build it again as the container."""
    if node := SUPPORTED_NODES.get(kind):
        register_pytree_node(
            subclass,
            node.flatten_fn,
            node.unflatten_fn,
            serialized_type_name=f"{kind.__module__}.{subclass.__name__}",
            flatten_with_keys_fn=node.flatten_with_keys_fn,
        )


def register_mapping(kind: type) -> None:
    """Let torch look inside a subclass of `dict`, as it does inside a `dict`."""
    register_pytree_node(
        kind,
        lambda mapping: (list(mapping.values()), list(mapping)),
        lambda values, keys: kind(zip(keys, values, strict=True)),
        serialized_type_name=f"sharding.{kind.__name__}",
        flatten_with_keys_fn=lambda m: ([(MappingKey(k), v) for k, v in m.items()], list(m)),
    )


def dtensor_boxes(tensor: Any) -> list[tuple[range, ...]]:
    """Return what this rank holds of a DTensor, as `torch.distributed.checkpoint` sees it."""
    if tensor.device_mesh.get_coordinate() is None:
        return []
    return [
        tuple(range(a, a + size) for a, size in zip(chunk.offsets, chunk.sizes, strict=True))
        for chunk in tensor.__create_chunk_list__()
    ]


def is_sharded_tensor(value: object) -> bool:
    """Whether a value is a `ShardedTensor`, whose module this does not import."""
    return any(kind.__name__ == "ShardedTensorBase" for kind in type(value).__mro__)


def _shard_metadata(box: Sequence[range], placement: str) -> Any:
    from torch.distributed._shard.metadata import ShardMetadata

    return ShardMetadata([span.start for span in box], list(map(len, box)), placement)


def new_shard(values: Tensor, box: Sequence[range], placement: str) -> Any:
    """Return what `ShardedTensor.local_shards` lists. `placement` is such as "rank:0/cpu"."""
    from torch.distributed._shard.sharded_tensor import Shard

    return Shard(values, _shard_metadata(box, placement))


def new_sharded_metadata(
    boxes: Iterable[tuple[Sequence[range], str]], shape: Sequence[int], dtype: torch.dtype
) -> Any:
    """Return what `ShardedTensor.metadata` does, for boxes and their placements."""
    from torch.distributed._shard.sharded_tensor import ShardedTensorMetadata, TensorProperties

    shards = [_shard_metadata(*each) for each in boxes]
    return ShardedTensorMetadata(shards, torch.Size(shape), TensorProperties(dtype=dtype))


def new_sharded_tensor(shards: list[Any], metadata: Any, group: dist.ProcessGroup) -> Tensor:
    """Return a `ShardedTensor`, with no collective.

    torch's own constructors refuse a shard that is not contiguous, as a view of some columns is.
    """
    from torch.distributed._shard.sharded_tensor import ShardedTensor
    from torch.distributed._shard.sharding_spec import EnumerableShardingSpec

    tensor = ShardedTensor.__new__(
        ShardedTensor,
        EnumerableShardingSpec(metadata.shards_metadata),
        metadata.size,
        dtype=metadata.tensor_properties.dtype,
        layout=torch.strided,
        pin_memory=False,
        requires_grad=False,
    )
    tensor._local_shards = shards
    tensor._prepare_init(process_group=group)
    tensor._post_init()
    return tensor


# The two ways in which torch's `clip_grad_norm_` takes a gradient's norm.
NORMS = torch.linalg.vector_norm, torch._foreach_norm
# As a subclass's `__torch_function__`, leaves all operations to its `__torch_dispatch__`.
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl


def without_torch_function() -> AbstractContextManager[Any]:
    """Return the context in which tensor subclasses act as plain tensors."""
    return torch._C.DisableTorchFunctionSubclass()


def storageless_tensor(
    kind: type[Tensor], shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Any:
    """Return an instance of a tensor subclass that has a shape and no storage."""
    with torch.inference_mode(False):
        return Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)


# The functions from here on read the call stack, and change nothing. A state dict's entry has the
# local shape, yet DCP needs it to have the whole one, and drops a subclass when it stages a copy.
# Before 2.14 torch has no interface for that, and it has none for the other three questions.


def is_called_by(module: str) -> bool:
    """Whether the function that asks was called from a module, such as one of the `DCP_*`."""
    caller = sys._getframe(1).f_back
    return caller is not None and caller.f_globals.get("__name__") == module


def is_called_within(module: str) -> bool:
    """Whether one of the few nearest callers is in one of torch's modules."""
    frames = islice(traceback.walk_stack(sys._getframe(1)), 8)
    return any(frame.f_globals.get("__name__") == module for frame, _ in frames)


def locals_of_caller(module: str) -> dict[str, Any]:
    """Return the variables of the nearest caller in a module, if there is one nearby."""
    frames = islice(traceback.walk_stack(sys._getframe(1)), 16 * (module in sys.modules))
    return next((f.f_locals for f, _ in frames if f.f_globals.get("__name__") == module), {})


def is_in_get_state_dict() -> bool:
    """Whether torch's `get_state_dict` is asking. It needs an optimizer's state by position."""
    return is_called_within("torch.distributed.checkpoint.state_dict")


def is_in_torch_save() -> bool:
    """Whether `torch.save` is pickling, for a file that may be read without this library."""
    return is_called_within("torch.serialization")


def ignored_by_wrapping_ddp(name: str, param: Tensor | None) -> tuple[set[Any] | None, Any]:
    """Return what DDP ignores, if the user is building one, and a parameter's entry for that set.

    DDP lists names, and the composable `replicate` parameters; `distribute_module` also broadcasts,
    and ignores nothing. They call only `named_modules` on a submodule in time for a refusal.
    """
    frame: Any = None if torch.compiler.is_compiling() else sys._getframe(1)
    while frame and frame.f_code is not DistributedDataParallel.__init__.__code__:
        caller = frame.f_code.co_name, frame.f_globals.get("__name__")
        if caller == _REPLICATE:
            return frame.f_locals.get("ignored_params"), param
        if caller == _DISTRIBUTE_MODULE:
            return set(), name
        frame = frame.f_back
    if frame is None or frame.f_back.f_code is new_ddp.__code__:
        return None, name
    return frame.f_locals["self"].parameters_to_ignore, name
