"""Pooling in plain, differentiable torch."""

import torch
from torch import Tensor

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
    sums = rows.new_zeros(lengths.shape[0], rows.shape[1]).index_add(0, bags, rows)
    return sums / bag_sizes(config, ids, lengths).clamp(min=1)[:, None] if is_mean(config) else sums


def bag_sizes(config: TableConfig, ids: Tensor, lengths: Tensor) -> Tensor:
    """Return how many ids of each bag count: all but `padding_idx`."""
    if config.padding_idx is None:
        return lengths
    bags = torch.repeat_interleave(lengths, output_size=ids.shape[0])
    return torch.zeros_like(lengths).index_add_(0, bags, (ids != config.padding_idx).long())
