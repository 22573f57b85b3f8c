"""The row-wise formats: codes of 8, 4 or 2 bits, then an FP16 scale and an FP16 bias.

A value reads back as `code * scale + bias`. Within a byte the earlier column has the low bits. The
bytes equal those of FBGEMM's `FloatToFusedNBitRowwiseQuantizedSBHalf`. A float type is a cast.
"""

import torch
from torch import Tensor, nn

from planner.spec.tables import DataType
from sharding.kernels import select_backend
from sharding.kernels.backend import Quantizer
from sharding.kernels.jobs import ENCODINGS, Ints
from sharding.kernels.reference.rows import decode as decode_bytes
from sharding.tables.configs import FLOAT_DTYPES

_TINY = 1e-37


def stored_dtype(data_type: DataType) -> torch.dtype:
    """Return the type of a table's `weight`."""
    return FLOAT_DTYPES.get(data_type, torch.uint8)


def encode(
    rows: Tensor, data_type: DataType = DataType.INT8, bounds: Tensor | None = None
) -> Tensor:
    """Return float `[rows, width]` as stored. Copies of the last code fill up the last byte.

    Args:
        bounds: `row_bounds` of the whole rows, where `rows` has only some of their columns.
    """
    if not data_type.is_quantized:
        return rows.to(stored_dtype(data_type))
    rows, packing = rows.float(), data_type.packing
    bounds = row_bounds(rows) if bounds is None else bounds
    if quantizer := _quantizer(rows):
        return quantizer.quantize(rows.contiguous(), bounds.float().contiguous(), data_type.bits)
    scale, bias = _scale_and_bias(bounds, data_type)
    scaled = (rows - bias.float()).mul_(scale.float().reciprocal())
    codes = scaled.round_().clamp_(0, 2**data_type.bits - 1).to(torch.uint8)
    if spare := -codes.shape[1] % packing:
        codes = torch.cat([codes, codes[:, -1:].expand(-1, spare)], dim=1)
    packed = codes[:, ::packing]
    for place in range(1, packing):
        packed = packed | codes[:, place::packing] << place * data_type.bits
    # Join bytes: under autocast, `cat` and `stack` refuse the other 16-bit type.
    return torch.cat([packed, scale.view(torch.uint8), bias.view(torch.uint8)], dim=1)


def decode(stored: Tensor, data_type: DataType = DataType.INT8, dim: int | None = None) -> Tensor:
    """Return the FP32 values of stored rows. Without `dim`, those that fill up a byte come too."""
    if not data_type.is_quantized:
        return stored.float()
    return decode_bytes(stored, ENCODINGS[data_type])[:, :dim].contiguous()


def row_bounds(rows: Tensor) -> Tensor:
    """Return FP32 `[rows, 2]`: minus each row's least value, and its greatest.

    With that sign, the bounds of two column ranges combine by their maximum.
    """
    if quantizer := _quantizer(rows):
        bounds = quantizer.row_range(rows.float().contiguous())
        least = bounds[:, 0].neg_()
        least.masked_fill_(least.view(torch.int32) == 0, _TINY)
        return bounds
    bounds = torch.stack([-rows.amin(dim=1).float(), rows.amax(dim=1).float()], dim=1)
    if len(zeros := (bounds[:, 0] == 0).nonzero()[:, 0]):
        # A maximum may pick either zero, so -0.0 stands as a number that FP16 rounds back to it.
        bounds[zeros, 0] = torch.where(rows[zeros].signbit().any(dim=1), _TINY, -0.0).float()
    return bounds


def rows_that_fit(bounds: Tensor, data_type: DataType, output_dtype: torch.dtype) -> Tensor:
    """Return for each row whether it stays finite, as stored and as returned."""
    if not data_type.is_quantized:
        return bounds.to(stored_dtype(data_type)).to(output_dtype).isfinite().all(dim=1)
    scale, bias = (each.float() for each in _scale_and_bias(bounds, data_type))
    greatest = (scale * (2**data_type.bits - 1) + bias).to(output_dtype)
    return greatest.isfinite()[:, 0]


def check_bounds(
    bounds: Tensor,
    table: str,
    rows: int | Ints,
    data_type: DataType,
    output_dtype: torch.dtype = torch.float32,
) -> None:
    """Raise for the first row that is not finite, or that would overflow FP16.

    Args:
        rows: The number of each, or of the first.
    """
    fits = rows_that_fit(bounds, data_type, output_dtype)
    if not fits.all():
        row = int((~fits).nonzero()[0])
        number = rows + row if isinstance(rows, int) else rows[row]
        least, greatest = -float(bounds[row, 0]), float(bounds[row, 1])
        form = f"{data_type.name}{' with an FP16 scale and bias' * data_type.is_quantized}"
        form += f", returned as {output_dtype}," * (output_dtype != torch.float32)
        raise ValueError(
            f"row {number} of table {table!r} runs from {least} to {greatest}, which "
            f"{form} cannot hold; mend or clamp the row"
            + ", or keep the table in FP32"
            * bool(bounds[row].isfinite().all())
        )


def _quantizer(rows: Tensor) -> Quantizer | None:
    has_memory = type(rows) in (Tensor, nn.Parameter) and rows.is_cpu and rows.numel()
    return select_backend(rows.device).quantizer if has_memory else None


def _scale_and_bias(bounds: Tensor, data_type: DataType) -> tuple[Tensor, Tensor]:
    bias = (-bounds[:, :1]).half()
    # CUDA would divide by a Python number as a product with its reciprocal, which rounds otherwise.
    steps = bounds.new_full((1,), 2**data_type.bits - 1)
    scale = ((bounds[:, 1:] - bias.float()) / steps).half()
    return scale.masked_fill_(scale == 0, 1), bias
