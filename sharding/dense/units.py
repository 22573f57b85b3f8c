"""Handing parameters to `fully_shard`, a layer at a time."""

from collections.abc import Mapping

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import Shard

from sharding.dense.meshes import BATCH_AXES, joined, sizes_of
from sharding.dense.resolving import dense_parameters, is_called


def shard_units(
    model: nn.Module,
    mesh: DeviceMesh,
    axes: tuple[str, ...],
    dims: Mapping[str, int],
    *,
    reshard_after_forward: bool,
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
    done = []
    # The model itself comes last, as `fully_shard` asks.
    for path in sorted(units, key=lambda path: not path):
        unit, own = model.get_submodule(path), {id(params[n]): dims[n] for n in units[path]}
        if not isinstance(unit, FSDPModule):
            fully_shard(
                unit,
                mesh=over,
                reshard_after_forward=reshard_after_forward,
                shard_placement_fn=lambda param, own=own: Shard(own[id(param)]),  # type: ignore[misc]
                ignored_params={param for param in unit.parameters() if id(param) not in own},
            )
            done += units[path]
    return done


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
