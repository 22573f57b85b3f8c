"""Handing parameters to `fully_shard`, a layer at a time."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import Shard

from sharding.dense.meshes import BATCH_AXES, joined, sizes_of
from sharding.dense.resolving import dense_parameters, is_called
from sharding.torch_private import map_tensors


def shard_units(
    model: nn.Module,
    mesh: DeviceMesh,
    axes: tuple[str, ...],
    dims: Mapping[str, int],
) -> list[str]:
    """Split the named parameters' `dims` over the batch `axes`, and return those that now are.

    Collective. A layer that `fully_shard` already holds cannot take more parameters.
    """
    params, units = dense_parameters(model), dict[str, list[str]]()
    names: dict[int, list[str]] = {}
    for name in dims:
        names.setdefault(id(params[name]), []).append(name)
    for tied in names.values():
        layers = {_layer(model, name) for name in tied}
        units.setdefault(layers.pop() if len(layers) == 1 else "", []).extend(tied)
    others = tuple(a for a, size in sizes_of(mesh).items() if a in BATCH_AXES and size > 1)
    others = tuple(axis for axis in others if axis not in axes)
    over = mesh[(*others, *axes)] if others else joined(mesh, axes)
    for path, own_names in units.items():
        if len(dtypes := {params[name].dtype for name in own_names}) > 1:
            raise ValueError(
                f"fully_shard needs one type in a layer, but {path or 'the model'!r} has "
                f"{sorted(map(str, dtypes))}; use one, with mixed_precision for the other"
            )
    done = []
    # The model itself comes last, as `fully_shard` asks.
    for path in sorted(units, key=lambda path: not path):
        unit, own = model.get_submodule(path), {id(params[n]): dims[n] for n in units[path]}
        if not isinstance(unit, FSDPModule):
            unit.register_forward_hook(_copy_outputs)
            fully_shard(
                unit,
                mesh=over,
                reshard_after_forward=True,
                shard_placement_fn=lambda param, own=own: Shard(own[id(param)]),  # type: ignore[misc]
                ignored_params={param for param in unit.parameters() if id(param) not in own},
            )
            done += units[path]
    return done


def _copy_outputs(_: nn.Module, __: Any, output: Any) -> Any:
    """Changing a view in place would drop the hook by which its layer gathers for backward."""
    return map_tensors(lambda each: each.clone() if each.requires_grad else each, output)


def reshard(model: nn.Module) -> None:
    """Free the parameters that `fully_shard` has gathered, so that the model shows its own."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def _layer(model: nn.Module, name: str) -> str:
    """Return the outermost member of a list of layers that holds a parameter, else the model.

    A smaller unit could be read without being called, as `nn.MultiheadAttention` reads its own.
    """
    module, names = model, name.split(".")[:-1]
    for depth, child in enumerate(names):
        is_list = isinstance(module, nn.ModuleList | nn.Sequential)
        module = module.get_submodule(child)
        is_layer = is_called(module) and not isinstance(module, nn.Sequential)
        if is_list and is_layer:
            return ".".join(names[: depth + 1])
    return ""
