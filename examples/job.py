"""Joining the job that `torchrun` started, and the little that the examples share among ranks."""

import os
from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist
from ratings import DataError
from torch import Tensor

from sharding import CheckpointError

T = TypeVar("T")


def run_in_job(work: Callable[[torch.device], None]) -> None:
    """Join the job that `torchrun` started, if it did, and do some work on this rank's device."""
    has_gpus = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if has_gpus else "cpu")
    if has_gpus:
        torch.cuda.set_device(device)
    if "RANK" in os.environ:
        dist.init_process_group("nccl" if has_gpus else "gloo")
    try:
        work(device)
        if dist.is_initialized():
            # A process that ends while Gloo's threads still free a collective's tensors aborts.
            dist.barrier()
    except (CheckpointError, DataError) as error:
        raise SystemExit(f"error: {error}") from None
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


def place_in_job() -> tuple[int, int]:
    """Return this process's rank and the number of ranks."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def gather(value: T) -> list[T]:
    """Return every rank's value. Collective."""
    values = [value] * place_in_job()[1]
    if dist.is_initialized():
        dist.all_gather_object(values, value)
    return values


def total(values: Tensor) -> Tensor:
    """Return the sum over all ranks. Collective."""
    if dist.is_initialized():
        dist.all_reduce(values)
    return values
