"""Every private PyTorch hook that the library uses. Its test fails when one of them changes."""

from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

from sharding.state.boxes import Box, Part, box_shape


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


def backward_reaches(leaf: Tensor) -> bool:
    """Whether the backward pass in progress fills `leaf.grad`, if `leaf` is in its graph."""
    try:
        return torch._C._will_engine_execute_node(get_gradient_edge(leaf).node)
    except RuntimeError:
        # `torch.autograd.grad` wants the gradient itself, and fills nothing.
        return False


def gradient_hooks(tensor: Tensor) -> list[Callable[..., Any]]:
    """Return the hooks that run before and after a parameter's gradient is stored."""
    before, after = tensor._backward_hooks or {}, tensor._post_accumulate_grad_hooks or {}
    return [*before.values(), *after.values()]


def under_activation_checkpoint() -> bool:
    """Whether this call will be run again during backward, or is being run again now."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    packs_for_checkpoint = hooks is not None and hooks[0].__module__ == "torch.utils.checkpoint"
    return packs_for_checkpoint or backward_id() is not None


def version_of(tensor: Tensor) -> int:
    """Return a count that grows whenever `tensor` is changed in place."""
    return tensor._version


def hide_from_ddp(module: nn.Module, names: Iterable[str]) -> None:
    """Make DDP leave alone the named parameters, and any that were hidden before."""
    hidden = [*getattr(module, "_ddp_params_and_buffers_to_ignore", ()), *names]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, hidden)


def timeout_of(group: dist.ProcessGroup, device: torch.device) -> timedelta:
    """Return the timeout that a process group was made with."""
    backend: Any = group._get_backend(device)
    return backend.options._timeout


def uncompiled(module: nn.Module) -> nn.Module:
    """Return the module that `torch.compile` was given, or `module` itself."""
    inner = module._modules.get("_orig_mod")
    return module if inner is None else inner


def map_tensors(function: Callable[[Tensor], Any], nest: Any) -> Any:
    """Return a nest of lists, tuples and dicts with `function` applied to each tensor."""
    return tree_map_only(Tensor, function, nest)


def dtensor_boxes(tensor: Any) -> list[Box]:
    """Return what this rank holds of a DTensor, as `torch.distributed.checkpoint` sees it."""
    if tensor.device_mesh.get_coordinate() is None:
        return []
    return [
        tuple(range(a, a + size) for a, size in zip(chunk.offsets, chunk.sizes, strict=True))
        for chunk in tensor.__create_chunk_list__()
    ]


class BoxedTensor(Tensor):
    """A tensor without storage, whose `parts` `torch.distributed.checkpoint` saves and loads."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def shell(cls, shape: Sequence[int], like: Tensor) -> Any:
        """Return an instance with a shape, and the type and device of `like`."""
        return Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)

    def parts(self) -> list[Part]:
        """Return a view of each box that this rank holds."""
        raise NotImplementedError

    @classmethod
    def run_operator(cls, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Return the result of one of torch's operators on such tensors."""
        raise NotImplementedError

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return cls.run_operator(func, args, kwargs or {})

    def __create_write_items__(self, fqn: str, _: object) -> list[Any]:
        from torch.distributed.checkpoint import metadata, planner

        properties, items = metadata.TensorProperties(dtype=self.dtype), []
        for part, chunk in zip(self.parts(), self.__create_chunk_list__(), strict=True):
            if part.is_primary:
                index = metadata.MetadataIndex(fqn, chunk.offsets)
                data = planner.TensorWriteData(chunk, properties, self.shape)
                items.append(planner.WriteItem(index, planner.WriteItemType.SHARD, None, data))
        return items

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        return [
            ChunkStorageMetadata(_corner(part.box), torch.Size(box_shape(part.box)))
            for part in self.parts()
        ]

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        return next(part.values for part in self.parts() if _corner(part.box) == index.offset)


def _corner(box: Box) -> torch.Size:
    return torch.Size([span.start for span in box])
