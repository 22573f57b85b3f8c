"""The device mesh: its named axes, and which of its ranks share a batch."""

import math
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
import torch.distributed as dist
import xxhash
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor

from planner.spec.errors import suggest
from sharding.base.eager import run_eagerly
from sharding.base.errors import InputError
from sharding.base.pytrees import find_tensors
from sharding.base.torch_compat import flattened_mesh, timeout_of
from sharding.comm.process_group import default_device_type
from sharding.comm.transport import exchange_error

# Ranks along these axes have different samples. Along all others they have the same.
BATCH_AXES = ("data", "fsdp")
PIPELINE_AXIS = "pipeline"
# A mesh that leaves one of these out has it with size 1, so that specs suit any mesh.
STANDARD_AXES = (*BATCH_AXES, "seq", "model")
# A cache for each job, because every new mesh makes process groups that torch never frees.
_MESHES: "weakref.WeakKeyDictionary[dist.ProcessGroup, dict[object, DeviceMesh]]" = (
    weakref.WeakKeyDictionary()
)


def build_mesh(shape: Mapping[str, int], *, device_type: str | None = None) -> DeviceMesh:
    """Return a mesh of all the job's ranks, with the job's timeout. Collective.

    Args:
        shape: Each axis's size, the last varying fastest. One may be -1, for what is left.
        device_type: Defaults to "cuda" under NCCL, and otherwise to "cpu".
    """
    if not dist.is_initialized():
        raise RuntimeError("a mesh needs ranks; call torch.distributed.init_process_group first")
    sizes = mesh_sizes(shape, dist.get_world_size())
    device_type = device_type or default_device_type(None)
    known, key = _MESHES.setdefault(_world(), {}), (device_type, *sizes.items())
    if key not in known:
        mesh = init_device_mesh(device_type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        known[key] = _with_job_timeout(mesh)
    return known[key]


def mesh_sizes(shape: Mapping[str, int], ranks: int) -> dict[str, int]:
    """Return `shape` with its -1 filled in, or raise if it is not a mesh of `ranks`."""
    if not isinstance(shape, Mapping) or not shape:
        raise TypeError(
            f"a mesh's shape names its axes, as in {{'data': -1, 'model': 2}}, got {shape!r}"
        )
    for axis, size in shape.items():
        if type(size) is not int or not (size > 0 or size == -1) or not isinstance(axis, str):
            raise ValueError(f"mesh axis {axis!r} needs a size of at least 1, or -1, got {size!r}")
    free = [axis for axis, size in shape.items() if size == -1]
    if len(free) > 1:
        raise ValueError(f"only one mesh axis may be -1, but {free} are; give the others sizes")
    fixed = abs(math.prod(shape.values()))
    if ranks % fixed or (not free and fixed != ranks):
        raise ValueError(
            f"the mesh {dict(shape)} needs {'a multiple of ' * bool(free)}{fixed} ranks, but the "
            f"job has {ranks}; change a size, or start that many"
        )
    return {axis: ranks // fixed if size == -1 else size for axis, size in shape.items()}


def sizes_of(mesh: DeviceMesh) -> dict[str, int]:
    """Return the size of each named axis."""
    return dict(zip(mesh.mesh_dim_names or (), mesh.shape, strict=False))


def require_mesh(mesh: object) -> DeviceMesh:
    """Return `mesh`, or raise if it is not one."""
    if not isinstance(mesh, DeviceMesh):
        raise ValueError(f"the mesh must be a DeviceMesh, got {mesh!r}; make one with build_mesh")
    return mesh


def require_axis(axis: str, axes: Iterable[str], subject: str) -> None:
    """Raise unless `axis` is one of a mesh's `axes`, or a standard one."""
    known = list(dict.fromkeys([*axes, *STANDARD_AXES]))
    if axis not in known:
        raise ValueError(
            f"{subject} names the axis {axis!r}, which the mesh lacks; {suggest(axis, known)}"
        )


def submesh(mesh: DeviceMesh, axes: tuple[str, ...]) -> DeviceMesh:
    """Return the ranks along `axes`. The compiler fails if equal meshes are several objects."""
    return _MESHES.setdefault(_world(), {}).setdefault(mesh[axes], mesh[axes])


def flat_submesh(mesh: DeviceMesh, axes: tuple[str, ...]) -> DeviceMesh:
    """Return the ranks along `axes` as one axis. Collective."""
    return mesh[axes] if len(axes) == 1 else _with_job_timeout(flattened_mesh(mesh[axes]))


def _world() -> dist.ProcessGroup:
    return dist.group.WORLD  # type: ignore[return-value]


def _with_job_timeout(mesh: DeviceMesh) -> DeviceMesh:
    for group in mesh.get_all_groups():
        group.set_timeout(timeout_of(_world(), torch.device(mesh.device_type)))
    return mesh


def seed_generators(seed: int, device_type: str) -> None:
    """Seed the CPU's generator, and the current GPU's if the model is on one."""
    torch.default_generator.manual_seed(seed)
    if device_type == "cuda":
        torch.cuda.manual_seed(seed)


class SharedBatch:
    """Checks that ranks which share a batch got equal inputs, and gives them one random seed."""

    def __init__(self, model: nn.Module, mesh: DeviceMesh) -> None:
        self._mesh, self._calls = mesh, list[ExitStack]()
        # A rank's leader is the first of the ranks that share its batch.
        first = mesh.mesh
        for dim, axis in enumerate(mesh.mesh_dim_names or ()):
            first = first if axis in BATCH_AXES else first.narrow(dim, 0, 1)
        pairs = zip(mesh.mesh.flatten(), first.expand_as(mesh.mesh).flatten(), strict=True)
        self._leaders = {int(rank): int(leader) for rank, leader in pairs}
        model.register_forward_pre_hook(
            lambda _, *batch: run_eagerly(self._enter, batch), with_kwargs=True, prepend=True
        )
        model.register_forward_hook(lambda *_: run_eagerly(self._leave), always_call=True)

    @contextmanager
    def call(self, batch: object) -> Iterator[None]:
        """Raise on every rank if the batch differs, or give dropout one stream. Collective."""
        device_type, digest = self._mesh.device_type, xxhash.xxh3_64()
        for tensor in find_tensors(batch):
            if not isinstance(tensor, DTensor) and tensor.layout == torch.strided:
                values = (
                    tensor.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
                )
                digest.update(f"{tensor.shape}".encode())
                digest.update(values.view(torch.uint8).numpy().data)
        seed = int(torch.randint(2**62, (), device="cpu"))
        own = torch.tensor([digest.intdigest() >> 1, seed], device=device_type)
        everyone = [torch.empty_like(own) for _ in self._leaders]
        try:
            dist.all_gather(everyone, own)
        except RuntimeError as error:
            raise exchange_error("comparing the ranks' batches", error) from error
        digests, seeds = torch.stack(everyone).T.tolist()
        for rank, leader in self._leaders.items():
            if digests[rank] != digests[leader]:
                raise InputError(
                    f"ranks {leader} and {rank} work on one batch together, but were given "
                    f"different ones; split the data by the layout's batch_rank and batch_ranks"
                )
        seed, is_cuda = seeds[self._leaders[dist.get_rank()]], device_type == "cuda"
        with torch.random.fork_rng([torch.cuda.current_device()] if is_cuda else []):
            seed_generators(seed, device_type)
            yield

    def _enter(self, batch: object) -> None:
        self._calls.append(ExitStack())
        self._calls[-1].enter_context(self.call(batch))

    def _leave(self) -> None:
        if self._calls:
            self._calls.pop().close()
