"""A model's state dict and its optimizers' parameter groups, as checkpoints save and load them."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from planner.spec.discovery import find_collections
from planner.torchrec import is_torchrec
from sharding.base.torch_compat import is_sharded_tensor, uncompiled
from sharding.comm.context import ShardingContext
from sharding.modules.sharded import ShardedCollection
from sharding.optim.base import TableOptimizer
from sharding.optim.combined import plain_optimizers, walk_optimizers
from sharding.optim.fused import FusedOptimizer
from sharding.optim.in_backward import own_optimizer
from sharding.optim.warmup import WarmupOptimizer
from sharding.optim.wrappers import OptimizerWrapper
from sharding.tables.dynamic.state_dicts import ENTRIES, entry_name
from sharding.tables.info import TableInfo, table_info
from sharding.tables.piece_tensor import is_in_parts
from sharding.tables.shard import LocalShard

Optimizers = Optimizer | Sequence[Optimizer] | Literal[False] | None
# The types that a checkpoint can hold, under their names in safetensors.
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
# These keys of a parameter group list its parameters or choose a kernel. No result depends on them.
_NOT_OPTIONS = ("params", "param_names", "optimizer", "foreach", "fused", "capturable")
# Saved among a group's options: each warmup's count of steps, by the option that it sets.
_WARMUP_STEPS = "warmup_steps"


class NamedParamGroup(NamedTuple):
    """A parameter group. `params` has, by name, the parameters that its optimizer updates."""

    optimizer: Optimizer
    group: dict[str, Any]
    params: dict[str, Tensor]
    warmups: Sequence[WarmupOptimizer] = ()

    @property
    def kind(self) -> str:
        """The optimizer's name. Ours and torch's of the same name keep the same state."""
        if isinstance(self.optimizer, TableOptimizer):
            return self.optimizer._method(self.group).name
        name = type(self.optimizer).__name__
        return "AdamW" if name == "Adam" and self.group.get("decoupled_weight_decay") else name

    @property
    def options(self) -> dict[str, Any]:
        """The learning rate and the other hyperparameters."""
        own = {name: value for name, value in self.group.items() if name not in _NOT_OPTIONS}
        steps = {each._lr_param: each._step() for each in self.warmups}
        return own | {_WARMUP_STEPS: steps} if steps else own

    def load_options(self, options: Mapping[str, Any]) -> None:
        """Take saved `options`. A warmup that has no count among them keeps its own."""
        for name, value in options.items():
            old = self.group.get(name)
            if isinstance(old, Tensor) and isinstance(value, Tensor):
                value = value.to(old.device)
            self.group[name] = value
        steps = self.group.pop(_WARMUP_STEPS, {})
        for each in self.warmups:
            each._set_step(steps.get(each._lr_param, each._step()))


class ModelState:
    """A model's state dict and its optimizers' parameter groups.

    Attributes:
        model: The model, outside any wrapper.
        state_dict: Its state dict, in which a shard knows its place in the whole tensor.
        variables: The same entries, as the model's own parameters and buffers.
        tables: The entries that are embedding tables.
        dynamic_entries: The other entries of dynamic tables: each one's weight, and its kind.
    """

    def __init__(self, model: nn.Module, optimizer: Optimizers) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"the model must be an nn.Module, got {type(model).__name__}")
        self.model = _unwrap(model)
        # Listing the parameters gives its info back to any table that was moved or copied.
        list(self.model.parameters())
        self.state_dict = self.model.state_dict()
        for name, value in self.state_dict.items():
            if is_sharded_tensor(value):
                self.state_dict[name] = getattr(value, "_piece", value)
        self.variables = self.model.state_dict(keep_vars=True)
        self.tables: dict[str, TableInfo] = {}
        self._names: dict[int, str] = {}
        for name, value in self.variables.items():
            if isinstance(value, Tensor):
                check_tensor(name, self.state_dict[name])
                self._names.setdefault(id(value), name)
                if info := table_info(value):
                    self.tables[name] = info
        self.dynamic_entries = {
            entry_name(name, entry): (name, entry)
            for name, info in self.tables.items()
            for entry in (ENTRIES if info.config.dynamic else ())
        }
        self.groups = [] if optimizer is False else list(self._param_groups(optimizer))

    def shards_of(self, table: str) -> Sequence[Any]:
        """Return the `LocalShard`s that this process has of one of `tables`, if it has any."""
        return self._shards.get(id(self.variables[table]), ())

    @cached_property
    def _shards(self) -> dict[int, Sequence[Any]]:
        # Not by name: a wrapper inside the model leaves its own level out of the state dict.
        return {
            id(each.weight): [each] if isinstance(each, LocalShard) else vars(each)["shards"]
            for each in self.model.modules()
            if isinstance(each, LocalShard)
            or ("shards" in vars(each) and "weight" in each._parameters)
        }

    def load_dense(self, entries: Mapping[str, Any]) -> None:
        """Pass to `load_state_dict` the entries that are not tables, which are filled in place.

        A dense entry may be a copy of the module's own, or have a hook that must see the load.
        """
        for name, (weight, entry) in self.dynamic_entries.items():
            for shard in self.shards_of(weight) if entry == "header" and name in entries else ():
                shard.dynamic.load(entries[name].tolist())
        in_place = self.tables.keys() | self.dynamic_entries.keys()
        dense: Any = OrderedDict((n, v) for n, v in entries.items() if n not in in_place)
        dense._metadata = getattr(self.state_dict, "_metadata", None)
        self.model.load_state_dict(dense, strict=False)

    def _param_groups(
        self, given: Optimizer | Sequence[Optimizer] | None
    ) -> Iterator[NamedParamGroup]:
        listed, warmups = plain_optimizers(given), _find_warmups(given)
        seen: set[str] = set()
        for optimizer in dict.fromkeys([*map(_check_optimizer, listed), *self._fused_optimizers()]):
            is_fused = isinstance(optimizer, FusedOptimizer)
            for group in optimizer.param_groups:
                own = [
                    p
                    for p in group["params"]
                    if is_fused or not (info := table_info(p)) or not info.fused
                ]
                params = {self._name(optimizer, param): param for param in own}
                if twice := sorted(seen & set(params)):
                    raise ValueError(f"two optimizers hold {twice[0]!r}; give only one of them")
                seen.update(params)
                if params:
                    own_warmups = [w for w in warmups if any(g is group for g in w.param_groups)]
                    yield NamedParamGroup(optimizer, group, params, own_warmups)

    def _fused_optimizers(self) -> Iterator[Optimizer]:
        for collection in find_collections(self.model).values():
            if isinstance(collection, ShardedCollection):
                yield collection._state.optimizer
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


def _find_warmups(given: Any) -> list[WarmupOptimizer]:
    """Return the warmups among some optimizers, or raise for another wrapper's state."""
    warmups = []
    for each in walk_optimizers(given):
        if isinstance(each, WarmupOptimizer):
            warmups.append(each)
        elif isinstance(each, OptimizerWrapper) or is_torchrec(each, "OptimizerWrapper"):
            kind = type(each).__name__
            if kind not in ("OptimizerWrapper", "GradientClippingOptimizer"):
                raise TypeError(
                    f"a checkpoint would lose what this {kind} keeps; give the optimizer that it "
                    f"wraps, or use WarmupOptimizer from sharding.optim"
                )
    return warmups


def check_tensor(name: object, tensor: Tensor) -> None:
    """Raise unless a checkpoint can save and load this kind of tensor."""
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise ValueError(
            f"{str(name)!r} is lazy or on the meta device, and has no memory; wrap the model, call "
            f"to_empty(device=...), or run a lazy module once"
        )
    is_plain = type(tensor) in (Tensor, nn.Parameter) or is_in_parts(tensor)
    if not is_plain or tensor.layout != torch.strided or tensor.dtype not in DTYPES.values():
        raise TypeError(
            f"{str(name)!r} is a {type(tensor).__name__} of {tensor.dtype} and {tensor.layout}, "
            f"which a checkpoint cannot hold; keep it as a dense tensor of a safetensors type"
        )


def find_process_group(model: Any, given: dist.ProcessGroup | None) -> dist.ProcessGroup | None:
    """Return the ranks that save or load `model` together. `None` is this process alone."""
    if given is not None:
        if dist.get_rank(given) < 0:
            raise ValueError(f"rank {dist.get_rank()} is not in the process_group that it gave")
        return given
    if not isinstance(model, nn.Module):
        return None
    groups = [each for each in _process_groups(model) if each is not None]
    if any(hasattr(each, "device_mesh") for each in (*model.parameters(), *model.buffers())):
        groups.append(dist.group.WORLD)
    return max(groups, key=dist.get_world_size, default=None)


def _process_groups(module: nn.Module) -> Iterator[Any]:
    dense_mesh = getattr(getattr(module, "_dense_layout", None), "mesh", None)
    if context := _peers_of(module):
        yield context.object_group
    elif isinstance(module, ShardedCollection):
        yield module._state.context.object_group
    elif isinstance(module, DistributedDataParallel):
        yield module.process_group
    elif hasattr(module, "unshard") or dense_mesh:
        # After a forward pass, `fully_shard` may still show plain parameters.
        yield dist.group.WORLD
    for child in module.children():
        yield from _process_groups(child)


def _peers_of(module: nn.Module) -> ShardingContext | None:
    """Return the ranks of a `DistributedModelParallel` or a `ParallelFreqAwareEmbeddingBag`."""
    return next((each for each in vars(module).values() if isinstance(each, ShardingContext)), None)


def _unwrap(model: nn.Module) -> nn.Module:
    """Return the model inside its parallel wrappers and `torch.compile`, which prefix its names."""
    model = uncompiled(model)
    is_wrapper = isinstance(model, DistributedDataParallel) or _peers_of(model) is not None
    inner = model._modules.get("module")
    return _unwrap(inner) if is_wrapper and inner is not None else model


def _check_optimizer(optimizer: Any) -> Optimizer:
    kind = getattr(type(optimizer), "_plain_class", type(optimizer))
    if not isinstance(optimizer, Optimizer):
        way_out = "its state_dict() in extras=" if hasattr(optimizer, "state_dict") else "extras="
        if isinstance(optimizer, Mapping):
            way_out = "a list of them, and other values in extras="
        raise TypeError(
            f"the optimizer must be a torch optimizer, got {kind.__name__}; give {way_out}"
        )
    if not isinstance(optimizer, TableOptimizer) and kind.state_dict is not Optimizer.state_dict:
        raise TypeError(
            f"{kind.__name__} has a state_dict() of its own, so some of its state may not be "
            f"saved; give the optimizer that it wraps, or its state_dict() in extras="
        )
    for owner, state in optimizer.state.items():
        if not isinstance(owner, Tensor) or not all(n and isinstance(n, str) for n in state):
            raise TypeError(
                f"{kind.__name__} keeps state that is not a parameter's, by name, and it would be "
                f"lost; give its state_dict() in extras="
            )
    return optimizer
