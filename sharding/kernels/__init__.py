"""The kernels: tuned ones for CPU, and plain torch ones that are the reference and run anywhere."""

import warnings
from collections.abc import Sequence
from functools import cache
from typing import Protocol

import torch
from torch import Tensor

from sharding.kernels import reference
from sharding.kernels.compiler import wants_reference
from sharding.kernels.jobs import Flags, Ints, Jobs
from sharding.kernels.memory import Buffers
from sharding.kernels.routing import Bands, Batch, Routed
from sharding.kernels.updates import Update


class Kernels(Protocol):
    """What a set of kernels provides."""

    def route(
        self, bands: Bands, batch: Batch, deduplicated: Flags, buffers: Buffers
    ) -> Routed | None:
        """Return the batch sorted into cells, or `None` if an id is out of range."""

    def read(self, jobs: Jobs) -> None:
        """Run the jobs, in order."""

    def spread(self, jobs: Jobs) -> None:
        """Run `read`'s adjoint: add each target row, weighted, to its bag's FP32 source rows."""

    def sum_by_row(self, jobs: Jobs, scale: float, buffers: Buffers) -> tuple[Tensor, Tensor]:
        """Return the adjoint of one piece's jobs: its sorted rows and their scaled sums."""

    def update(
        self, update: Update, rows: Tensor, gradients: Tensor, mean_squares: Tensor | None
    ) -> None:
        """Apply summed gradients to distinct rows.

        Row-wise Adagrad takes each row's mean square from `mean_squares` if given, because a
        column shard cannot know it.
        """

    def sum_and_update(
        self, updates: Sequence[Update], jobs: Jobs, bounds: Ints, scale: float, buffers: Buffers
    ) -> None:
        """Do `sum_by_row` and `update` for each piece; piece `i` has the jobs in `bounds[i]`."""

    def fill_uniform(
        self,
        out: Tensor,
        key: int,
        rows: Tensor,
        columns: Tensor,
        dim: int,
        span: tuple[float, float],
    ) -> None:
        """Fill contiguous FP32 `out` with the hashed values of these int64 rows, within `span`."""


def select_kernels(device: torch.device) -> Kernels:
    """Return the kernels for `device`. The choice is fixed, never timed."""
    return reference if wants_reference() or device.type != "cpu" else _cpu_kernels()


@cache
def _cpu_kernels() -> Kernels:
    try:
        from sharding.kernels import cpu
    except (ImportError, OSError) as error:
        warnings.warn(
            f"the tuned CPU kernels cannot load ({error}), so the slower torch kernels are used; "
            f"check `pip install numba`, or set SHARDWISE_KERNELS=torch to silence this",
            RuntimeWarning,
            stacklevel=2,
        )
        return reference
    return cpu
