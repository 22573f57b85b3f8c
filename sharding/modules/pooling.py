"""Pooling in plain, differentiable torch."""

import torch
from torch import Tensor

from sharding.kernels.routing import bag_sizes
from sharding.modules.configs import TableConfig, is_mean


def pool_rows(
    config: TableConfig, rows: Tensor, ids: Tensor, lengths: Tensor, weights: Tensor | None
) -> Tensor:
    """Return each bag's sum or mean, `[bags, dim]`, from each id's row. An empty bag gives 0."""
    if config.padding_idx is not None:
        rows = rows.where((ids != config.padding_idx)[:, None], 0)
    if weights is not None:
        rows = rows * weights[:, None]
    bags = torch.repeat_interleave(lengths, output_size=ids.shape[0])
    sums = rows.new_zeros(lengths.shape[0], rows.shape[1])
    # On CUDA only the first form sums in a fixed order.
    sums = sums.index_put((bags,), rows, True) if rows.is_cuda else sums.index_add(0, bags, rows)
    if not is_mean(config):
        return sums
    return sums / bag_sizes(ids, lengths, config.padding_idx).clamp(min=1)[:, None]
