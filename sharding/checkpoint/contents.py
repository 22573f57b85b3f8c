"""What a model and its optimizers have to save, and which ranks hold it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from planner.spec.discovery import find_collections
from sharding.checkpoint.manifest import TableFacts
from sharding.checkpoint.tensor_files import DTYPE_NAMES
from sharding.model_parallel import DistributedModelParallel
from sharding.modules.parallel_freq_aware import ParallelFreqAwareEmbeddingBag
from sharding.modules.sharded import ShardedCollection
from sharding.modules.tags import TableTag, tag_of
from sharding.optim.base import TableOptimizer
from sharding.optim.combined import plain_optimizers
from sharding.optim.fused import FusedOptimizer
from sharding.optim.in_backward import own_optimizer
from sharding.state.pieces import is_in_parts
from sharding.torch_private import uncompiled

Optimizers = Optimizer | Sequence[Optimizer] | Literal[False] | None
# These say how a step is computed on some device, or what a group holds, and not what it does.
_NOT_OPTIONS = ("params", "param_names", "optimizer", "foreach", "fused", "capturable")


class NamedGroup(NamedTuple):
    """A parameter group, with the parameters that it really updates by their names."""

    optimizer: Optimizer
    group: dict[str, Any]
    params: dict[str, Tensor]

    @property
    def kind(self) -> str:
        """The optimizer's name. Ours and torch's of one name keep the same state."""
        if isinstance(self.optimizer, TableOptimizer):
            return self.optimizer._method(self.group).name
        name = type(self.optimizer).__name__
        return "AdamW" if name == "Adam" and self.group.get("decoupled_weight_decay") else name

    @property
    def options(self) -> dict[str, Any]:
        """The learning rate and all else that decides a step."""
        return {name: value for name, value in self.group.items() if name not in _NOT_OPTIONS}


class Contents:
    """A model's state dict and its optimizers' groups.

    Attributes:
        state: The state dict, whose tensors have their whole shapes.
        variables: The same, with the model's own parameters and buffers.
    """

    def __init__(self, model: nn.Module, optimizer: Optimizers) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"the model must be an nn.Module, got {type(model).__name__}")
        self.model = _unwrapped(model)
        self.tags: dict[str, TableTag] = {}
        # Listing the parameters tags any table that has been moved or copied.
        list(self.model.parameters())
        self.state, self.variables = self.model.state_dict(), self.model.state_dict(keep_vars=True)
        self._names: dict[int, str] = {}
        for name, value in self.variables.items():
            if isinstance(value, Tensor):
                check_tensor(name, self.state[name])
                self._names.setdefault(id(value), name)
                if tag := tag_of(value):
                    self.tags[name] = tag
        self.groups = [] if optimizer is False else list(self._groups(optimizer))

    def table_facts(self) -> dict[str, TableFacts]:
        """Return the facts of each collection's tables, by its name in the state dict."""
        paths = {
            id(tag_of(weight)): path
            for path, collection in find_collections(self.model).items()
            for weight in collection.parameters()
        }
        return {
            name: TableFacts(paths[id(tag)], c.name, c.data_type.name, c.embedding_dim, tag.key)
            for name, tag in self.tags.items()
            if id(tag) in paths
            for c in [tag.config]
        }

    def _groups(self, given: Optimizer | Sequence[Optimizer] | None) -> Iterator[NamedGroup]:
        listed = plain_optimizers(given)
        seen: set[str] = set()
        for optimizer in dict.fromkeys([*map(_checked, listed), *self._fused_optimizers()]):
            is_fused = isinstance(optimizer, FusedOptimizer)
            for group in optimizer.param_groups:
                own = [
                    p
                    for p in group["params"]
                    if is_fused or not (tag := tag_of(p)) or not tag.fused
                ]
                params = {self._name(optimizer, param): param for param in own}
                if twice := sorted(seen & set(params)):
                    raise ValueError(f"two optimizers hold {twice[0]!r}; give only one of them")
                seen.update(params)
                if params:
                    yield NamedGroup(optimizer, group, params)

    def _fused_optimizers(self) -> Iterator[Optimizer]:
        for collection in find_collections(self.model).values():
            if isinstance(collection, ShardedCollection):
                yield collection._site.optimizer
            else:
                yield from filter(None, map(own_optimizer, collection.parameters()))

    def _name(self, optimizer: Optimizer, param: Tensor) -> str:
        if id(param) not in self._names:
            raise ValueError(
                f"the {type(optimizer).__name__} holds a parameter of shape {list(param.shape)} "
                f"that is not in the model's state dict; build optimizers after wrapping, and "
                f"give a module, such as an nn.ModuleDict, that holds all their parameters"
            )
        return self._names[id(param)]


def check_tensor(name: object, tensor: Tensor) -> None:
    """Raise unless a checkpoint can hold, and fill, this kind of tensor."""
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise ValueError(
            f"{str(name)!r} is lazy or on the meta device, and has no memory; wrap the model, call "
            f"to_empty(device=...), or run a lazy module once"
        )
    is_plain = type(tensor) in (Tensor, nn.Parameter) or is_in_parts(tensor)
    if not is_plain or tensor.layout != torch.strided or tensor.dtype not in DTYPE_NAMES:
        raise TypeError(
            f"{str(name)!r} is a {type(tensor).__name__} of {tensor.dtype} and {tensor.layout}, "
            f"which a checkpoint cannot hold; keep it as a dense tensor of a safetensors type"
        )


def group_of(model: Any, given: dist.ProcessGroup | None) -> dist.ProcessGroup | None:
    """Return the ranks that save or load `model` together. `None` is this process alone."""
    if given is not None:
        if dist.get_rank(given) < 0:
            raise ValueError(f"rank {dist.get_rank()} is not in the process_group that it gave")
        return given
    if not isinstance(model, nn.Module):
        return None
    groups = [each for each in _groups_within(model) if each is not None]
    if any(hasattr(each, "device_mesh") for each in (*model.parameters(), *model.buffers())):
        groups.append(dist.group.WORLD)
    return max(groups, key=dist.get_world_size, default=None)


def _groups_within(module: nn.Module) -> Iterator[Any]:
    if isinstance(module, DistributedModelParallel | ParallelFreqAwareEmbeddingBag):
        yield module._peers.object_group
    elif isinstance(module, ShardedCollection):
        yield module._site.peers.object_group
    elif isinstance(module, DistributedDataParallel):
        yield module.process_group
    elif hasattr(module, "unshard") or getattr(
        getattr(module, "_dense_layout", None), "mesh", None
    ):
        # After a forward pass, `fully_shard` may still show plain parameters.
        yield dist.group.WORLD
    for child in module.children():
        yield from _groups_within(child)


def _unwrapped(model: nn.Module) -> nn.Module:
    """Return the model within DDP and `torch.compile`, whose prefixes are no part of its names."""
    model = uncompiled(model)
    if isinstance(model, DistributedDataParallel | DistributedModelParallel):
        return _unwrapped(model.module)
    return model


def _checked(optimizer: Any) -> Optimizer:
    kind = type(optimizer)
    if not isinstance(optimizer, Optimizer):
        way_out = "its state_dict() in extras=" if hasattr(optimizer, "state_dict") else "extras="
        if isinstance(optimizer, Mapping):
            way_out = "a list of them, and other values in extras="
        raise TypeError(
            f"the optimizer must be a torch optimizer, got {kind.__name__}; give {way_out}"
        )
    if not isinstance(optimizer, TableOptimizer) and kind.state_dict is not Optimizer.state_dict:
        raise TypeError(
            f"{kind.__name__} has a state_dict() of its own, so some of its state may be out of "
            f"sight; give the optimizer that it wraps, or its state_dict() in extras="
        )
    for owner, state in optimizer.state.items():
        if not isinstance(owner, Tensor) or not all(n and isinstance(n, str) for n in state):
            raise TypeError(
                f"{kind.__name__} keeps state that is not a parameter's, by name, and it would be "
                f"lost; give its state_dict() in extras="
            )
    return optimizer
