"""The benchmark's tables and batches."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

# Rows and ids a bag of the 26 tables of MLPerf's DLRM-DCNv2 (github.com/mlcommons/training).
_MOST = 40_000_000
_DLRM_ROWS = (
    *(_MOST, 39_060, 17_295, 7_424, 20_265, 3, 7_122, 1_543, 63, _MOST, 3_067_956, 405_282, 10),
    *(2_209, 11_938, 155, 4, 976, 14, _MOST, _MOST, _MOST, 590_152, 12_973, 108, 36),
)
_DLRM_IDS = (3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1)
_EXPONENT = 1.05


@dataclass(frozen=True)
class Workload:
    """Tables with one feature each. Sequence lengths are uniform in `[1, 2 * mean)`."""

    rows: tuple[int, ...]
    ids_per_sample: tuple[int, ...]
    dim: int
    batch_size: int
    pooled: bool = True

    @cached_property
    def names(self) -> list[str]:
        """The tables' names, which are also their features'."""
        return [f"t{index}" for index in range(len(self.rows))]

    @property
    def block_steps(self) -> int:
        """The steps timed in a row. Short ones are at the mercy of the scheduler, so need more."""
        return 16 if self.batch_size > 64 else 128


_CPU_ROWS, _GPU_ROWS = (tuple(min(n, cap) for n in _DLRM_ROWS) for cap in (500_000, 4_000_000))
_ONE_HOT = Workload(_CPU_ROWS, (1,) * len(_DLRM_ROWS), 64, 2048)
WORKLOADS = {
    "one-hot": _ONE_HOT,
    "multi-hot": Workload(_CPU_ROWS, _DLRM_IDS, 128, 1024),
    "small": replace(_ONE_HOT, batch_size=64),
    "sequence": Workload((1_000_000, 200_000, 20_000, 1_000), (100,) * 4, 64, 256, pooled=False),
}
# Shapes that nothing was tuned on.
MADE_UP = {
    "one-busy-table": Workload((2_000_000, 50_000, 300), (60, 1, 1), 32, 2048),
    "many-narrow": Workload((30_000,) * 120, (1, 2, 5) * 40, 8, 512),
    "wide": Workload((150_000, 80_000, 5_000, 50, 9), (4, 20, 2, 1, 1), 512, 512),
    "one-table": Workload((3_000_000,), (20,), 48, 4096),
    "odd-sizes": Workload((70_001, 9_973, 333, 250_007, 41, 1_201, 7), (3,) * 7, 100, 333),
    "big-batch": Workload((400_000, 40_000) * 4, (1, 4) * 4, 16, 16_384),
    "tiny": Workload((1_000, 100, 10), (2, 1, 1), 16, 8),
    "short-sequences": Workload((100_000, 2_000) * 6, (5,) * 12, 24, 128, pooled=False),
}
ALL_WORKLOADS = WORKLOADS | MADE_UP
GPU_WORKLOADS = {
    "small": Workload(_GPU_ROWS, _ONE_HOT.ids_per_sample, 128, 512),
    "one-hot": Workload(_GPU_ROWS, _ONE_HOT.ids_per_sample, 128, 8192),
    "one-hot-64k": Workload(_GPU_ROWS, _ONE_HOT.ids_per_sample, 128, 65_536),
    "multi-hot": Workload(_GPU_ROWS, _DLRM_IDS, 128, 8192),
    "multi-hot-64k": Workload(_GPU_ROWS, _DLRM_IDS, 128, 65_536),
    "many": Workload((300, 3_000, 30_000, 300_000) * 75, (1, 4, 1, 18, 2) * 60, 64, 4096),
    "sequence": Workload(
        (10_000_000, 1_000_000, 20_000, 1_000), (200,) * 4, 128, 1024, pooled=False
    ),
}
DISTRIBUTIONS = ("power-law", "uniform")


def make_batches(
    workload: Workload,
    distribution: str,
    *,
    rank: int,
    count: int = 8,
    device: torch.device | str = "cpu",
) -> list[tuple[Tensor, Tensor]]:
    """Return batches as (ids, lengths). All ranks share which rows are popular."""
    generator, tensor = np.random.default_rng([1, rank]), partial(torch.as_tensor, device=device)
    parts: list[list[tuple[Tensor, Tensor]]] = [[] for _ in range(count)]
    for table, (rows, mean) in enumerate(zip(workload.rows, workload.ids_per_sample, strict=True)):
        shares = np.arange(1.0, rows + 1) ** (-_EXPONENT if distribution == "power-law" else 0)
        cumulative = tensor(shares.cumsum() / shares.sum())
        scattered = tensor(np.random.default_rng([0, table]).permutation(rows))
        for batch in parts:
            least, most = (mean, mean) if workload.pooled else (1, 2 * mean - 1)
            lengths = generator.integers(least, most + 1, workload.batch_size)
            places = torch.searchsorted(cumulative, tensor(generator.random(lengths.sum())))
            batch.append((scattered[places.clamp(max=rows - 1)], tensor(lengths).int()))
    return [
        (torch.cat([ids for ids, _ in batch]), torch.cat([lengths for _, lengths in batch]))
        for batch in parts
    ]
