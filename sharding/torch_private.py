"""Every private PyTorch hook that the library uses. Its test fails when one of them changes."""

import ctypes
import inspect
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import fields
from datetime import timedelta
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import (
    GetAttrKey,
    MappingKey,
    register_pytree_node,
    tree_flatten,
    tree_map_only,
)
from torch.utils.data.dataloader import _BaseDataLoaderIter

from sharding.state.boxes import Box, Part, box_shape

# Whether the compiler can list an object's attributes, DTensor can merge a split dimension into the
# one before it, and pipeline stages can send integers. torch 2.11 can do none of these.
_TRACES_VARS = MERGES_SPLIT_DIMS = PIPES_INTEGERS = torch.__version__ >= "2.13"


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


def count_gradient_hooks(tensor: Tensor) -> int:
    """Return the length of `gradient_hooks`, quickly."""
    return len(tensor._backward_hooks or ()) + len(tensor._post_accumulate_grad_hooks or ())


def under_activation_checkpoint() -> bool:
    """Whether this call will be run again during backward, or is being run again now."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    packs_for_checkpoint = hooks is not None and hooks[0].__module__ == "torch.utils.checkpoint"
    return packs_for_checkpoint or backward_id() is not None


def profiled(name: str) -> AbstractContextManager[Any]:
    """Return a range for `torch.profiler`. Unlike `record_function`, it is free when none runs."""
    return torch._C._profiler._RecordFunctionFast(name)


def openmp_parallel() -> Callable[..., Any] | None:
    """Return `GOMP_parallel` of the OpenMP runtime that torch has loaded, if it has one."""
    return getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


def sparing_compiler(method: Callable[..., Any]) -> Callable[..., Any]:
    """Return a method of torch's optimizers, which no longer imports the compiler to hide from it.

    That import takes a second and 70 MiB.
    """
    return method if "torch._dynamo" in sys.modules else getattr(method, "__wrapped__", method)


def batches_yielded(iterator: object) -> int:
    """Return the batches of a `DataLoader`'s iterator in this epoch, or 0 for any other."""
    return iterator._num_yielded if isinstance(iterator, _BaseDataLoaderIter) else 0


def group_count() -> int:
    """Return the number of process groups that this rank is in."""
    return len(dist.distributed_c10d._world.pg_names)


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


def version_of(tensor: Tensor) -> int:
    """Return a count that grows whenever `tensor` is changed in place."""
    return tensor._version


def hide_from_ddp(module: nn.Module, names: Iterable[str]) -> None:
    """Make DDP leave alone the named parameters, and any that were hidden before."""
    hidden = [*getattr(module, "_ddp_params_and_buffers_to_ignore", ()), *names]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, hidden)


def detach_ddp(wrapper: DistributedDataParallel) -> None:
    """Take DDP's hooks off the parameters of its model."""
    wrapper._remove_autograd_hooks()


def flattened_mesh(mesh: Any) -> Any:
    """Return a `DeviceMesh` of the same ranks, on one axis. Collective."""
    return mesh._flatten()


def mark_any_length(tensor: Tensor) -> None:
    """Make `torch.compile` serve every length of a tensor with one graph, 0 and 1 included."""
    torch._dynamo.decorators.mark_unbacked(tensor, 0)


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
    return torch.compiler._is_exporting_flag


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


def register_mapping(kind: type) -> None:
    """Let torch look inside a subclass of `dict`, as it does inside a `dict`."""
    register_pytree_node(
        kind,
        lambda mapping: (list(mapping.values()), list(mapping)),
        lambda values, keys: kind(zip(keys, values, strict=True)),
        serialized_type_name=f"sharding.{kind.__name__}",
        flatten_with_keys_fn=lambda m: ([(MappingKey(k), v) for k, v in m.items()], list(m)),
    )


def dtensor_boxes(tensor: Any) -> list[Box]:
    """Return what this rank holds of a DTensor, as `torch.distributed.checkpoint` sees it."""
    if tensor.device_mesh.get_coordinate() is None:
        return []
    return [
        tuple(range(a, a + size) for a, size in zip(chunk.offsets, chunk.sizes, strict=True))
        for chunk in tensor.__create_chunk_list__()
    ]


def _serves_dcp(module: str) -> bool:
    """Whether the function that asks was called by a module of `torch.distributed`.

    That is how one state dict can be what torch's checkpointing needs, and stay local to others.
    """
    caller = sys._getframe(1).f_back
    return caller is not None and caller.f_globals.get("__name__") == f"torch.distributed.{module}"


def _is_called_within(module: str) -> bool:
    frames = islice(traceback.walk_stack(sys._getframe(1)), 8)
    return any(frame.f_globals.get("__name__") == module for frame, _ in frames)


def wants_positions() -> bool:
    """Whether `get_state_dict` is asking for an optimizer's state, which it names by itself."""
    return _is_called_within("torch.distributed.checkpoint.state_dict")


def is_saving() -> bool:
    """Whether `torch.save` is pickling, for a file that may be read without this library."""
    return _is_called_within("torch.serialization")


def is_being_wrapped_by_ddp() -> bool:
    """Whether DDP is looking over a model, other than at `DistributedModelParallel`'s request."""
    frames = traceback.walk_stack(sys._getframe(1))
    for frame, _ in frames:
        if frame.f_code is DistributedDataParallel.__init__.__code__:
            return next(frames)[0].f_globals.get("__name__") != "sharding.model_parallel"
    return False


class BoxedTensor(Tensor):
    """A tensor whose `parts` `torch.distributed.checkpoint` saves and loads."""

    whole_shape: tuple[int, ...]

    def parts(self) -> list[Part]:
        """Return a view of each box that this process holds."""
        raise NotImplementedError

    def dcp_parts(self) -> list[Part]:
        """Return the parts as DCP is to move them."""
        return self.parts()

    def size(self, dim: Any = None) -> Any:
        if _serves_dcp("checkpoint.default_planner"):
            return torch.Size(self.whole_shape)
        return self.shape if dim is None else self.shape[dim]

    def __create_write_items__(self, fqn: str, _: object) -> list[Any]:
        from torch.distributed.checkpoint import metadata, planner

        properties, items = metadata.TensorProperties(dtype=self.dtype), []
        for part, chunk in zip(self.dcp_parts(), self.__create_chunk_list__(), strict=True):
            if part.is_primary:
                index = metadata.MetadataIndex(fqn, chunk.offsets)
                data = planner.TensorWriteData(chunk, properties, torch.Size(self.whole_shape))
                items.append(planner.WriteItem(index, planner.WriteItemType.SHARD, None, data))
        return items

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        return [
            ChunkStorageMetadata(_corner(part.box), torch.Size(box_shape(part.box)))
            for part in self.dcp_parts()
        ]

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        return next(part.values for part in self.dcp_parts() if _corner(part.box) == index.offset)


class LocalTensor(BoxedTensor):
    """Has the shape and the storage of its parts, except where torch's checkpointing looks."""

    def placed_like(self, values: Tensor) -> Tensor:
        """Return `values` as a tensor whose parts lie where this one's do."""
        placed = values.as_subclass(type(self))
        vars(placed).update(vars(self))
        return placed

    def keeps_places(self, name: str, others: Sequence[Any]) -> bool:
        """Whether a function of this tensor and others leaves every value where it is."""
        raise NotImplementedError

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
            own = next((each for each in args if isinstance(each, cls)), None)
            if own is None or type(result) is not Tensor:
                return result
            # The two ways in which `dcp.async_save` makes its copy.
            if name == "new_empty" and _serves_dcp("checkpoint._state_dict_stager"):
                return own.placed_like(result)
            if name == "copy_" and _serves_dcp("_state_dict_utils"):
                result.__class__ = cls
                vars(result).update(vars(own))
            elif result.shape == own.shape and own.keeps_places(name, args):
                return own.placed_like(result)
        return result


class StoragelessTensor(BoxedTensor):
    """Has a shape and no storage. `run_operator` does all that is asked of it."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def shell(cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Any:
        """Return an instance that has yet to be told where its values are."""
        with torch.inference_mode(False):
            tensor: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        tensor.whole_shape = tuple(shape)
        return tensor

    def new_empty(self, *args: Any, **kwargs: Any) -> Tensor:
        # `dcp.async_save` begins its copy so, and for a tensor without storage that is all it does.
        if _serves_dcp("checkpoint._state_dict_stager"):
            return self.to("cpu", copy=True)
        return super().new_empty(*args, **kwargs)

    @classmethod
    def run_operator(cls, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Return the result of one of torch's operators on such tensors."""
        raise NotImplementedError

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return cls.run_operator(func, args, kwargs or {})


def _corner(box: Box) -> torch.Size:
    return torch.Size([span.start for span in box])
