"""The store of a quantized table's local shard. Pickled modules name it by this path."""

import torch
from torch import Tensor

from planner.spec.placement import Piece
from planner.spec.tables import SCALE_AND_BIAS_BYTES
from quant.codec import check_bounds, encode, row_bounds, stored_dtype
from sharding.modules.initial import initial_rows
from sharding.stores.memory import MemoryStore


class QuantizedStore(MemoryStore):
    """Packed rows. A column shard keeps the bytes with its codes, and the row's scale and bias.

    So its bytes are always some of the unsharded row's, wherever the columns are cut.
    """

    @property
    def dtype(self) -> torch.dtype:
        return stored_dtype(self.config.data_type)

    def stored_columns(self, piece: Piece) -> list[int]:
        data_type, dim = self.config.data_type, self.config.embedding_dim
        codes = sorted({column // data_type.packing for column in piece.columns})
        end = -(-dim // data_type.packing)
        return [*codes, *range(end, end + SCALE_AND_BIAS_BYTES * data_type.is_quantized)]

    def initial_block(self, key: int, rows: range | Tensor, device: torch.device) -> Tensor:
        config = self.config
        columns = torch.arange(config.embedding_dim, device=device)
        values = initial_rows(config, key, rows, columns)
        bounds = row_bounds(values)
        check_bounds(bounds, config.name, int(rows[0]), config.data_type)
        return encode(values, config.data_type, bounds)[:, self.stored_columns(self.piece)]
