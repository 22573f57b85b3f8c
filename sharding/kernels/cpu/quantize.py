"""Quantizing FP32 rows on CPU, to the same bytes as `quant.codec` gives with torch's operators."""

import numpy as np
import torch
from torch import Tensor

from sharding.kernels.compiler import kernel
from sharding.kernels.cpu.pointers import float32_at, int32_at, uint8_at
from sharding.kernels.cpu.simd import store_fp16
from sharding.kernels.cpu.threads import in_parts

_MAGNITUDE, _INFINITY = np.int32(0x7FFFFFFF), np.int32(0x7F800000)


def row_range(rows: Tensor) -> Tensor:
    out = rows.new_empty(len(rows), 2)

    def work(part: int, parts: int) -> None:
        own = len(rows) * part // parts, len(rows) * (part + 1) // parts
        _row_range(rows.data_ptr(), rows.shape[1], *own, out.data_ptr())

    in_parts(work, rows.numel)
    return out


def quantize_rows(rows: Tensor, bounds: Tensor, bits: int) -> Tensor:
    out = rows.new_empty(len(rows), -(-rows.shape[1] * bits // 8) + 4, dtype=torch.uint8)

    def work(part: int, parts: int) -> None:
        own = len(rows) * part // parts, len(rows) * (part + 1) // parts
        codes = np.empty(rows.shape[1] + 3, np.uint8)
        given = rows.data_ptr(), rows.shape[1], *own, bounds.data_ptr(), bits
        _quantize(*given, codes.ctypes.data, out.data_ptr(), out.shape[1])

    in_parts(work, rows.numel)
    return out


@kernel
def _row_range(rows: int, width: int, first: int, stop: int, out: int) -> None:
    for row in range(first, stop):
        values, least, greatest = int32_at(rows + 4 * width * row), _MAGNITUDE, ~_MAGNITUDE
        for column in range(width):
            # As these integers the numbers keep their order, and compare in vector registers.
            key = np.int32(values[column] ^ (values[column] >> 31 & _MAGNITUDE))
            least, greatest = min(least, key), max(greatest, key)
        if greatest > _INFINITY or least < ~_INFINITY:
            least = greatest = _MAGNITUDE
        int32_at(out)[2 * row] = least ^ (least >> 31 & _MAGNITUDE)
        int32_at(out)[2 * row + 1] = greatest ^ (greatest >> 31 & _MAGNITUDE)


@kernel
def _quantize(
    rows: int,
    width: int,
    first: int,
    stop: int,
    bounds: int,
    bits: int,
    scratch: int,
    out: int,
    stride: int,
) -> None:
    steps, zero, one = np.float32((1 << bits) - 1), np.float32(0), np.float32(1)
    for row in range(first, stop):
        values, stored = float32_at(rows + 4 * width * row), out + stride * row
        bias = store_fp16(stored + stride - 2, -float32_at(bounds)[2 * row])
        scale = store_fp16(stored + stride - 4, (float32_at(bounds)[2 * row + 1] - bias) / steps)
        inverse = one / (store_fp16(stored + stride - 4, one) if scale == 0 else scale)
        codes, packed = uint8_at(stored if bits == 8 else scratch), uint8_at(stored)
        for column in range(width):
            code = np.rint((values[column] - bias) * inverse)
            codes[column] = np.int32((code if code < steps else steps) if code > zero else zero)
        if bits == 8:
            continue
        codes[width] = codes[width + 1] = codes[width + 2] = codes[width - 1]
        if bits == 4:
            for byte in range(stride - 4):
                packed[byte] = codes[2 * byte] | codes[2 * byte + 1] << 4
            continue
        for byte in range(stride - 4):
            low = codes[4 * byte] | codes[4 * byte + 1] << 2
            packed[byte] = low | codes[4 * byte + 2] << 4 | codes[4 * byte + 3] << 6
