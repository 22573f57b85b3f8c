"""Keeping copies alike: of parameters along the batch axes, and of batches along the others."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from sharding.comm.transport import as_bytes, exchange_error
from sharding.dense.meshes import BATCH_AXES
from sharding.dense.pieces import buckets, local_values
from sharding.errors import InputError
from sharding.modules.eager import run_eagerly
from sharding.structures import find_tensors
from sharding.torch_private import after_backward, backward_id


class GradientMean:
    """Averages gradients over a group when backward ends. DDP would, but refuses DTensors.

    Attributes:
        params: Those that are averaged. One that only some ranks use gets zeros from the others.
    """

    def __init__(
        self, model: nn.Module, params: Sequence[Tensor], group: dist.ProcessGroup
    ) -> None:
        self.params, self._group = list(params), group
        self._is_deferring, self._pass = False, backward_id()
        self._model, self._reached = weakref.ref(model), dict[str, bool]()
        for param in self.params:
            _after_gradient(param, self._watch)
        # A rank whose loss uses none of the parameters must still take part.
        model.register_forward_hook(lambda _, __, output: run_eagerly(self._watch_output, output))

    def watch_split(self, params: Mapping[str, Tensor]) -> None:
        """Raise if only some ranks use one of these. `fully_shard` would mix up the gradients."""
        for name, param in params.items():
            self._reached[name] = False
            _after_gradient(param, lambda _, name=name: self._reached.update({name: True}))

    @contextmanager
    def deferring(self) -> Iterator[None]:
        """Leave gradients as this rank's own, for the next pass outside the block to average."""
        before, self._is_deferring = self._is_deferring, True
        try:
            yield
        finally:
            self._is_deferring = before

    @torch.no_grad()
    def average(self) -> None:
        """Average now. What has been averaged before stays as it is. Collective."""
        if self._is_deferring:
            return
        self._share_buffers()
        if not self.params:
            return
        has_gradient = [param.grad is not None for param in self.params]
        used = self._sum(
            torch.tensor(has_gradient, dtype=torch.int32, device=self.params[0].device)
        )
        gradients = []
        for param, users in zip(self.params, used.tolist(), strict=True):
            if users:
                param.grad = torch.zeros_like(param) if param.grad is None else param.grad
                gradients.append(local_values(param.grad))
        for bucket in buckets((each, each.nbytes) for each in gradients):
            self._average_bucket(bucket)

    def _share_buffers(self) -> None:
        """Give all ranks the first one's buffers, such as batch statistics, as DDP does."""
        buffers = [each.data for each in self._model().buffers() if each.numel()]  # type: ignore[union-attr]
        for bucket in buckets((each, each.nbytes) for each in buffers):
            packed = torch.cat([as_bytes(each.contiguous()) for each in bucket])
            dist.broadcast(packed, group=self._group, group_src=0)
            for each, part in zip(bucket, packed.split([b.nbytes for b in bucket]), strict=True):
                each.copy_(part.clone().view(each.dtype).view(each.shape))

    def _refuse_uneven_use(self) -> None:
        reached, self._reached = self._reached, dict.fromkeys(self._reached, False)
        device = next(self._model().parameters()).device  # type: ignore[union-attr]
        users = self._sum(torch.tensor(list(reached.values()), dtype=torch.int32, device=device))
        for name, count in zip(reached, users.tolist(), strict=True):
            if 0 < count < self._group.size():
                raise RuntimeError(
                    f"only {count} of {self._group.size()} ranks used {name!r}, which is split "
                    f"over them, so the gradients are wrong; use it on all, even with no samples"
                )

    def _average_bucket(self, gradients: Sequence[Tensor]) -> None:
        mean = self._sum(torch.cat([each.flatten() for each in gradients]).div_(self._group.size()))
        for gradient, part in zip(
            gradients, mean.split([g.numel() for g in gradients]), strict=True
        ):
            gradient.copy_(part.view(gradient.shape))

    def _sum(self, values: Tensor) -> Tensor:
        try:
            dist.all_reduce(values, group=self._group)
        except RuntimeError as error:
            raise exchange_error("averaging dense gradients", error) from error
        return values

    def _watch_output(self, output: object) -> None:
        for tensor in find_tensors(output):
            if tensor.grad_fn is not None:
                tensor.register_hook(self._watch)

    def _watch(self, _: Tensor) -> None:
        if self._pass != backward_id():
            self._pass = backward_id()
            after_backward(self.average)
            if self._reached:
                # It must come after all that backward has queued, `fully_shard`'s last step too.
                after_backward(lambda: after_backward(self._refuse_uneven_use))


def _after_gradient(param: Tensor, hook: Callable[..., None]) -> None:
    trains = param.requires_grad
    param.requires_grad_().register_post_accumulate_grad_hook(hook)
    param.requires_grad_(trains)


def seed_generators(seed: int, device_type: str) -> None:
    """Seed the CPU's generator, and the current GPU's if the model is on one."""
    torch.default_generator.manual_seed(seed)
    if device_type == "cuda":
        torch.cuda.manual_seed(seed)


class SharedBatch:
    """Checks that the ranks which share a batch were given the same, and seeds them alike."""

    def __init__(self, model: nn.Module, mesh: DeviceMesh) -> None:
        self._mesh, self._calls = mesh, list[ExitStack]()
        first = mesh.mesh
        for dim, axis in enumerate(mesh.mesh_dim_names or ()):
            first = first if axis in BATCH_AXES else first.narrow(dim, 0, 1)
        pairs = zip(mesh.mesh.flatten(), first.expand_as(mesh.mesh).flatten(), strict=True)
        self._leaders = {int(rank): int(leader) for rank, leader in pairs}
        model.register_forward_pre_hook(self._begin, with_kwargs=True, prepend=True)
        model.register_forward_hook(self._end, always_call=True)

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

    def _begin(self, _: nn.Module, args: Any, kwargs: Any) -> None:
        run_eagerly(self._enter, (args, kwargs))

    def _enter(self, batch: object) -> None:
        self._calls.append(ExitStack())
        self._calls[-1].enter_context(self.call(batch))

    def _end(self, *_: Any) -> None:
        run_eagerly(self._leave)

    def _leave(self) -> None:
        if self._calls:
            self._calls.pop().close()
