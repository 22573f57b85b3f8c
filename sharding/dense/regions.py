"""Running the layers that are split over axes whose ranks share a batch.

Their results are DTensors, so model code sees whole shapes and any operator gives the unsplit
result. A split layer's parent is the border: it returns plain tensors again.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, is_dataclass
from types import MethodType
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from sharding.dense.lifting import Lifting
from sharding.dense.operators import lifted, lowered, summed
from sharding.dense.resolving import is_called
from sharding.dense.specs import PartitionSpec, check_length, placements_of
from sharding.torch_private import flatten_nest


def enclose(
    model: nn.Module,
    mesh: DeviceMesh | None,
    split: Iterable[str],
    outputs: Mapping[str, PartitionSpec],
) -> None:
    """Make the modules at the `split` paths, and those with output specs, compute on `mesh`."""
    inner = {*split, *outputs}
    borders = {_caller(model, path) for path in inner} if mesh is not None else set()
    # A module may have several paths. Its spec is under the first.
    for path in sorted(inner | borders, key=lambda path: (path not in outputs, path)):
        module = model.get_submodule(path)
        is_border = path in borders and (not path or path not in inner)
        if not hasattr(module, "_region"):
            _install(module, _Region(path, mesh, outputs.get(path), is_border))


def share_border(model: nn.Module, part: nn.Module) -> nn.Module:
    """Return a module that runs some of a model's children, as a border if the model is one."""
    if isinstance(region := getattr(model, "_region", None), _Region):
        _install(part, _Region("", region.mesh, None, is_border=True))
    return part


def _caller(model: nn.Module, path: str) -> str:
    path = path.rpartition(".")[0]
    return _caller(model, path) if path and not is_called(model.get_submodule(path)) else path


@dataclass(frozen=True, slots=True)
class _Region:
    path: str
    mesh: DeviceMesh | None
    spec: PartitionSpec | None
    is_border: bool


def _install(module: Any, region: _Region) -> None:
    # With one function for all modules, the compiler makes one graph for equal blocks.
    module._region, module._plain_forward = region, module.forward
    module.forward = MethodType(_forward, module)


def _forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    region: _Region = module._region
    if region.mesh is None:
        output = module._plain_forward(*args, **kwargs)
    else:
        with Lifting(region.mesh):
            output = module._plain_forward(*args, **kwargs)
    if region.spec is not None:
        output = _laid_out(output, region, region.spec)
    elif isinstance(output, DTensor):
        output = summed(output)
    return _plain(output) if region.is_border else output


def _plain(value: Any) -> Any:
    """Return a nest, which may hold dataclasses, with whole plain tensors of its own."""
    if isinstance(value, Tensor):
        return lowered(value).clone() if isinstance(value, DTensor) else value
    if is_dataclass(value) and not isinstance(value, type):
        for field in fields(value):
            object.__setattr__(value, field.name, _plain(getattr(value, field.name, None)))
        return value
    leaves, rebuild = flatten_nest(value, is_dataclass)
    return value if len(leaves) == 1 and leaves[0] is value else rebuild(list(map(_plain, leaves)))


def _laid_out(output: Any, region: _Region, spec: PartitionSpec) -> Tensor:
    if not isinstance(output, Tensor):
        raise TypeError(
            f"the output of {region.path!r} is a {type(output).__name__}, but {spec} is for one "
            f"tensor; give it to the layer that computes that tensor"
        )
    if output.dim() != len(spec):
        check_length(spec, output.shape, f"the output of {region.path!r}")
    if region.mesh is None:
        return output
    placements = placements_of(spec, region.mesh.mesh_dim_names or ())
    return lifted(output, region.mesh).redistribute(placements=placements)
