"""`shard_dense`: laying a model's dense layers out on a mesh."""

import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from types import MappingProxyType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from planner.report import aligned
from sharding.base.torch_compat import uncompiled
from sharding.comm.objects import gather, run_and_sync_errors
from sharding.comm.process_group import backends_of, default_device_type
from sharding.comm.transport import as_bytes
from sharding.dense.data_parallel import GradientSync, fully_shard_layers, reshard
from sharding.dense.dtensors import copy_shard, local_shard, redistribute_gradients, set_tensor
from sharding.dense.mesh import (
    BATCH_AXES,
    PIPELINE_AXIS,
    SharedBatch,
    build_mesh,
    flat_submesh,
    mesh_sizes,
    sizes_of,
    submesh,
)
from sharding.dense.specs import (
    MeshRule,
    PartitionSpec,
    Specs,
    axis_names,
    check_splits,
    dense_parameters,
    first_rule,
    max_norm_weight_ids,
    placements_of,
    resolve_outputs,
    resolve_params,
    split_dims,
    uneven_dim,
)
from sharding.dense.tensor_parallel import install_regions
from sharding.optim.output_clipping import max_gradient
from sharding.optim.state_dicts import name_parameters
from sharding.optim.torch_optim_checks import install_step_checks, mark_replaced
from sharding.parallel.checks import refuse_differences
from sharding.parallel.job import find_group
from sharding.parallel.model_parallel import DistributedModelParallel
from sharding.parallel.weights import materialise_dense
from sharding.tables.info import table_info

_WHAT = "laying out the dense layers"


def shard_dense(
    model: nn.Module,
    mesh: DeviceMesh | Mapping[str, int],
    specs: Specs | None = None,
    *,
    rules: Sequence[MeshRule] = (),
    backend: str | None = None,
) -> "DenseLayout":
    """Split and replicate a model's dense parameters, in place, from rank 0's values. Collective.

    Wrap a model that has tables first; this then takes the place of its DDP. Build optimizers
    afterwards. Gradients are those of the mean of the ranks' losses.

    Args:
        mesh: A mesh of all ranks, or a shape for `build_mesh`. Ranks along `data` and `fsdp` take
            different batches, and ranks along any other axis the same.
        rules: The first that matches `backend` replaces the mesh and overrides specs.
        backend: Any name for the hardware. Defaults to the process group's, such as "gloo".
    """
    group = find_group(None)
    backend_name = backend or (
        "" if group is None else backends_of(group)[default_device_type(group)]
    )

    def resolve() -> tuple[Any, ...]:
        if not isinstance(specs, Specs | None):
            raise TypeError(f"specs must be Specs(params=..., outputs=...), got {specs!r}")
        if not all(isinstance(rule, MeshRule) for rule in rules):
            raise TypeError(f"rules must be a list of MeshRules, got {rules!r}")
        ranks = 1 if group is None else group.size()
        _check_model(model, ranks)
        rule, module = first_rule(rules, backend_name), unwrapped(model)
        shape = rule.mesh if rule and rule.mesh else mesh
        sizes = mesh_sizes(sizes_of(shape) if isinstance(shape, DeviceMesh) else shape, ranks)
        _check_clipping(model, sizes)
        for other in rules:
            # A rule for other hardware should not wait until then to show its mistakes.
            axes = dict.fromkeys([*sizes, *(other.mesh or ())], 1)
            resolve_params(module, other.specs, axes), resolve_outputs(module, other.specs, axes)
        chosen = (specs or Specs()) | (rule.specs if rule else Specs())
        params = resolve_params(module, chosen, sizes)
        check_splits(module, params, sizes)
        return rule, shape, sizes, params, resolve_outputs(module, chosen, sizes)

    rule, shape, sizes, params, outputs = run_and_sync_errors(group, resolve, _WHAT)
    settings = {"the mesh": str(sizes), "the list of parameters": str(list(params))}
    settings |= {f"the output of {path!r}": str(spec) for path, spec in outputs.items()}
    for name, tensor in (*dense_parameters(model).items(), *model.named_buffers()):
        layout = f"{tensor.dtype} {list(tensor.shape)}" + ", trained" * tensor.requires_grad
        settings[f"tensor {name!r}"] = f"{layout}, {params.get(name, 'a buffer')}"
    refuse_differences(gather(group, settings, _WHAT), "laying out")
    if backend and rules and not rule:
        patterns = [each.pattern for each in rules]
        warnings.warn(f"none of the rules {patterns} matches the backend {backend!r}", stacklevel=2)
    if group is not None and not isinstance(shape, DeviceMesh):
        device_type = model.device.type if isinstance(model, DistributedModelParallel) else None
        shape = build_mesh(sizes, device_type=device_type)
    return DenseLayout(model, None if group is None else shape, sizes, rule, params, outputs)


class DenseLayout:
    """What `shard_dense` has made of a model. Print it for each parameter's spec and local shape.

    Attributes:
        mesh: `None` without a process group.
        rule: The rule that matched, if any.
        batch_ranks: How many different batches the job takes in a step.
        batch_rank: Which of them this rank takes.
    """

    def __init__(
        self,
        model: nn.Module,
        mesh: DeviceMesh | None,
        sizes: Mapping[str, int],
        rule: MeshRule | None,
        specs: Mapping[str, PartitionSpec],
        outputs: Mapping[str, PartitionSpec],
    ) -> None:
        self.mesh, self.rule = mesh, rule
        self._wrapper, self._module = uncompiled(model), unwrapped(model)
        self._sizes, self._specs = dict(sizes), dict(specs)
        self._gradient_sync: GradientSync | None = None
        self._shared_batch: SharedBatch | None = None
        split_axes = [axis for axis, size in sizes.items() if size > 1]
        self._batch_axes = tuple(axis for axis in split_axes if axis in BATCH_AXES)
        self.batch_rank, self.batch_ranks = 0, math.prod(sizes[a] for a in self._batch_axes)
        self._broadcast_weights()
        if mesh is None:
            install_regions(self._module, None, (), outputs)
        else:
            for axis in self._batch_axes:
                self.batch_rank = self.batch_rank * sizes[axis] + mesh.get_local_rank(axis)
            self._parallelize(mesh, tuple(a for a in split_axes if a not in BATCH_AXES), outputs)
        self._module._dense_layout = self  # type: ignore[assignment]
        self._refresh_parameters()

    @property
    def specs(self) -> Mapping[str, PartitionSpec]:
        """Each dense parameter's spec, without the axes of size 1."""
        return MappingProxyType(self._specs)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Accumulate gradients. The replicated ones are averaged by the next pass outside."""
        with self._gradient_sync.paused() if self._gradient_sync else nullcontext():
            yield

    def __str__(self) -> str:
        reshard(self._module)
        rows = [("parameter", "shape", "spec", "local shape")]
        for name, param in self._module.named_parameters():
            if name in self._specs:
                spec = str(self._specs[name]).removeprefix("PartitionSpec").replace("'", "")
                rows.append(
                    (name, str(list(param.shape)), spec, str(list(local_shard(param).shape)))
                )
        heading = "mesh " + " x ".join(f"{axis}={size}" for axis, size in self._sizes.items())
        heading += f", by the rule {self.rule.pattern!r}" if self.rule else ""
        return "\n".join([heading, *aligned(rows)])

    def _broadcast_weights(self) -> None:
        """Give every rank the values of rank 0, on the mesh's device."""
        group, module = find_group(None), self._module
        if isinstance(self._wrapper, DistributedModelParallel):
            self._wrapper._hand_over_dense(self.no_sync)
        else:
            real = (param.device for param in module.parameters() if not param.is_meta)
            device = torch.device(self.mesh.device_type if self.mesh else next(real, "cpu"))
            run_and_sync_errors(group, lambda: materialise_dense(module, device), _WHAT)
            module.to(device)
        for tensor in (*module.parameters(), *module.buffers()):
            if group is not None and not table_info(tensor) and tensor.numel():
                values = tensor.detach().contiguous()
                dist.broadcast(as_bytes(values), 0)
                tensor.detach().copy_(values)

    def _parallelize(
        self, mesh: DeviceMesh, shared_axes: tuple[str, ...], outputs: Mapping[str, PartitionSpec]
    ) -> None:
        module, made, split = self._module, dict[int, nn.Parameter](), []
        axes = tuple(axis for axis in shared_axes if axis != PIPELINE_AXIS)
        for name, param in dense_parameters(module).items():
            if set(axes) & split_dims(self._specs[name]).keys():
                if id(param) not in made:
                    made[id(param)] = _split_parameter(
                        param, submesh(mesh, axes), self._specs[name]
                    )
                    mark_replaced(param, made[id(param)])
                set_tensor(module, name, made[id(param)])
                split.append(name.rpartition(".")[0])
        install_regions(module, submesh(mesh, axes) if axes else None, split, outputs)
        module.register_load_state_dict_pre_hook(_split_state_dict)
        module.register_forward_hook(_reshard_after_error, always_call=True)
        if shared_axes:
            self._shared_batch = SharedBatch(module, mesh)
        if self._batch_axes:
            params = [p for p in module.parameters() if not table_info(p) and p.is_floating_point()]
            self._gradient_sync = GradientSync(
                module, params, flat_submesh(mesh, self._batch_axes).get_group()
            )
        splits = {name: split_dims(spec) for name, spec in self._specs.items()}
        over = tuple(a for a in self._batch_axes if any(a in own for own in splits.values()))
        if over:
            dims = {name: own[over[0]] for name, own in splits.items() if over[0] in own}
            self._fully_shard(mesh, over, dims)

    def _split_parameters(self, params: Iterable[Tensor], axis: str) -> None:
        """Split over a batch axis those of `params` that can be, as stage 2 or 3 asks."""
        wanted = {id(param) for param in params} - max_norm_weight_ids(self._module)
        specs: dict[str, PartitionSpec] = {}
        for name, param in dense_parameters(self._module).items():
            spec = self._specs[name]
            if id(param) not in wanted or set(BATCH_AXES) & split_dims(spec).keys():
                continue
            for dim in sorted(range(len(spec)), key=lambda dim: spec[dim] is not None):
                entry = axis if spec[dim] is None else (axis, *axis_names(spec[dim]))
                further = PartitionSpec(*spec[:dim], entry, *spec[dim + 1 :])
                if uneven_dim(further, param, self._sizes) is None:
                    specs[name] = further
                    break
        if self.mesh is not None and specs:
            dims = {name: split_dims(spec)[axis] for name, spec in specs.items()}
            done = self._fully_shard(self.mesh, (axis,), dims)
            self._specs |= {name: specs[name] for name in done}
            self._refresh_parameters()

    def _fully_shard(
        self, mesh: DeviceMesh, axes: tuple[str, ...], dims: Mapping[str, int]
    ) -> list[str]:
        before = dense_parameters(self._module)
        done = fully_shard_layers(self._module, mesh, axes, dims)
        for name in done:
            param = self._module.get_parameter(name)
            mark_replaced(before[name], param)
            if self._gradient_sync and param.is_floating_point():
                self._gradient_sync.track_sharded(name, param)
        return done

    def _refresh_parameters(self) -> None:
        """Update all that refers to parameters, after some were replaced or left this rank."""
        params = dense_parameters(self._module)
        for param in params.values():
            param._dense_layout = self  # type: ignore[attr-defined]
        name_parameters(dict(self._module.named_parameters()))
        if self._gradient_sync:
            present = {id(param) for param in params.values()}
            self._gradient_sync.params = [
                param for param in self._gradient_sync.params if id(param) in present
            ]
        if isinstance(self._wrapper, DistributedModelParallel):
            self._wrapper._watch_tables()
        install_step_checks()

    def __getstate__(self) -> Any:
        raise TypeError(
            "a model on a mesh cannot be copied or pickled, because it belongs to a process "
            "group; save full_state_dict(model), or copy the model before shard_dense"
        )


def layout_of(value: object) -> DenseLayout | None:
    """Return the layout of a model or a parameter that `shard_dense` has been given."""
    return getattr(
        unwrapped(value) if isinstance(value, nn.Module) else value, "_dense_layout", None
    )


def unwrapped(model: nn.Module) -> nn.Module:
    """Return the module within `torch.compile` and `DistributedModelParallel`."""
    model = uncompiled(model)
    return unwrapped(model.module) if isinstance(model, DistributedModelParallel) else model


def _reshard_after_error(model: nn.Module, _: Any, output: Any) -> None:
    if output is None:
        # The call has failed, and `fully_shard`'s own hook has not run.
        reshard(model)


def _split_state_dict(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Let a state dict of full tensors load into split parameters."""
    reshard(model)
    for name, param in dense_parameters(model).items():
        value: Any = state.get(prefix + name)
        is_full = isinstance(value, Tensor) and not isinstance(value, DTensor)
        if is_full and isinstance(param, DTensor) and value.shape == param.shape:
            state[prefix + name] = copy_shard(value, param.device_mesh, param.placements)


def is_parallelized(model: nn.Module) -> bool:
    """Whether any of a model is under DDP of the user's own, `fully_shard` or DTensor."""
    modules = uncompiled(model).modules()
    return any(isinstance(each, FSDPModule | DistributedDataParallel) for each in modules) or any(
        isinstance(param, DTensor) for param in model.parameters()
    )


def _split_parameter(param: nn.Parameter, mesh: DeviceMesh, spec: PartitionSpec) -> nn.Parameter:
    placements = placements_of(spec, mesh.mesh_dim_names or ())
    result = nn.Parameter(copy_shard(param, mesh, placements), param.requires_grad)
    # Along an axis that splits the input but not the parameter, the gradient is a partial sum.
    redistribute_gradients(result, placements)
    return result


def _check_model(model: nn.Module, ranks: int) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be an nn.Module, got {type(model).__name__}")
    if is_parallelized(model) or any(map(layout_of, model.modules())):
        raise ValueError(
            "the model is already on a mesh, or under DDP or fully_shard; lay it out only once"
        )
    wrapper = uncompiled(model)
    is_wrapped = isinstance(wrapper, DistributedModelParallel)
    if isinstance(wrapper, DistributedModelParallel) and wrapper._context.world_size != ranks:
        raise ValueError(
            f"the tables are on {wrapper._context.world_size} ranks, but a mesh has all {ranks}; "
            f"wrap the model without process_group="
        )
    for name, param in model.named_parameters():
        if table_info(param) and not is_wrapped and ranks > 1:
            raise ValueError(
                f"{name!r} is a table, which a plan places; wrap the model in "
                f"DistributedModelParallel first, and pass the wrapper"
            )
    for path, module in model.named_modules():
        is_sparse = isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
        if is_sparse and not table_info(module.weight) and ranks > 1:
            raise ValueError(
                f"{type(module).__name__} at {path!r} has sparse gradients, which dense layers "
                f"cannot share; make it a collection's table, or set sparse=False"
            )


def _check_clipping(model: nn.Module, sizes: Mapping[str, int]) -> None:
    """Raise if several ranks would each clamp their share of one sample's gradient."""
    shared = [axis for axis, size in sizes.items() if size > 1 and axis not in BATCH_AXES]
    for param in model.parameters() if shared else ():
        if (info := table_info(param)) and math.isfinite(max_gradient(info)):
            raise ValueError(
                f"table {info.config.name!r} has gradient_clipping, but the {sizes[shared[0]]} "
                f"ranks along {shared[0]!r} share a batch, which would change the bound; use only "
                f"the axes {list(BATCH_AXES)}, or an ordinary optimizer and clip_grad_value_"
            )
