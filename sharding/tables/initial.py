"""A table's first values. They depend on its key, never on how it is cut."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from sharding.base.torch_compat import without_autocast
from sharding.kernels import select_backend
from sharding.kernels.hashing import derive_key
from sharding.tables.configs import TableConfig, init_range

# A custom initialiser's values depend on the block size, so this must never change.
_BLOCK_VALUES = 2**20


def row_blocks(config: TableConfig, rows: range) -> Iterator[range]:
    """Cut `rows` at the table's fixed block boundaries, which bound temporary memory."""
    size = block_rows(config)
    for start in range(rows.start - rows.start % size, rows.stop, size):
        if block := range(max(start, rows.start), min(start + size, rows.stop)):
            yield block


def initial_rows(config: TableConfig, key: int, rows: range | Tensor, columns: Tensor) -> Tensor:
    """Return FP32 values on the device of the int64 `columns`.

    Args:
        rows: One of `row_blocks`, or if the table has no `init_fn`, any int64 rows.
    """
    device = columns.device
    ids = torch.arange(rows.start, rows.stop, device=device) if isinstance(rows, range) else rows
    if config.init_fn is None:
        values = torch.empty(len(ids), len(columns), dtype=torch.float32, device=device)
        fill = select_backend(device).fill_uniform
        fill(values, key, ids, columns, config.embedding_dim, init_range(config))
    else:
        index, start = divmod(int(rows[0]), block_rows(config))
        values = _custom_block(config, key, index)[start : start + len(ids)].to(device)[:, columns]
    if config.padding_idx is not None:
        values[ids == config.padding_idx] = 0
    return values


def custom_rows(config: TableConfig, hashes: Iterable[int]) -> Tensor:
    """Return the rows that a dynamic table's `init_fn` gives new ids, from a hash of each."""
    return torch.cat(_custom_blocks(config, 1, (each & 2**63 - 1 for each in hashes)))


def block_rows(config: TableConfig) -> int:
    """Return the rows in each of a table's fixed blocks."""
    return max(_BLOCK_VALUES // config.embedding_dim, 1)


def _custom_block(config: TableConfig, key: int, index: int) -> Tensor:
    size = block_rows(config)
    rows = min(size, config.num_embeddings - index * size)
    return _custom_blocks(config, rows, [derive_key(key, "block", index)])[0]


def _custom_blocks(config: TableConfig, rows: int, seeds: Iterable[int]) -> list[Tensor]:
    shape, blocks = (rows, config.embedding_dim), []
    with (
        torch.no_grad(),
        torch.random.fork_rng(devices=[]),
        torch.device("cpu"),
        without_autocast(),
    ):
        for seed in seeds:
            blocks.append(block := torch.full(shape, torch.nan, dtype=torch.float32))
            torch.default_generator.manual_seed(seed)
            if config.init_fn is not None:
                config.init_fn(block)
            if block.isnan().any():
                raise ValueError(
                    f"the init_fn of table {config.name!r} left values unset or NaN in a block of "
                    f"shape {list(shape)}; it must fill its argument in place, as "
                    f"nn.init.normal_ does"
                )
    return blocks
