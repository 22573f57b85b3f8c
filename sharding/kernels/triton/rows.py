"""Device functions that find a stored row, and read it as FP32."""

import triton
import triton.language as tl

from sharding.kernels import jobs
from sharding.kernels.jobs import record_type
from sharding.kernels.triton.launch import Fields

# A device cache. `tags` is the address of each slot's int64 row, or -1; `dirty`, of a byte a slot.
DIRECTORY = record_type("tags", "dirty", "capacity", "sets")
# The slots of a set, whose tags fill one cache line.
WAYS = tl.constexpr(16)

FP32, FP16, BF16, INT8, INT4, INT2, BYTES = map(
    tl.constexpr, (jobs.FP32, jobs.FP16, jobs.BF16, jobs.INT8, jobs.INT4, jobs.INT2, jobs.BYTES)
)
_DIRECTORY = Fields(DIRECTORY)
_GOLDEN = tl.constexpr(0x9E3779B9)


@triton.jit
def set_of(row: tl.tensor, sets: tl.tensor) -> tl.tensor:
    """Return the set of a cache in which each int64 row may lie."""
    return (
        (((row ^ (row >> 30)) & 0x7FFFFFFF) * tl.full((), _GOLDEN, tl.int64)) & 0xFFFFFFFF
    ) * sets >> 32


@triton.jit
def find_slots(directory: tl.tensor, row: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Return each row's slot in the cache whose `DIRECTORY` is at an address, if any, or -1."""
    record, live = directory.to(tl.pointer_type(tl.int64)), live & (directory != 0)
    tags = tl.load(record + _DIRECTORY.tags, directory != 0, 0).to(tl.pointer_type(tl.int64))
    first = set_of(row, tl.load(record + _DIRECTORY.sets, directory != 0, 0)) * WAYS
    ways = tl.arange(0, WAYS)[None, :]
    holds = tl.load(tags + first[:, None] + ways, live[:, None], -1) == row[:, None]
    way = tl.max(tl.where(holds & live[:, None], ways, -1), 1)
    return tl.where(way >= 0, first + way, -1)


@triton.jit
def mark_dirty(directory: tl.tensor, slot: tl.tensor) -> None:
    """Note that some slots, of which any may be -1, have changed."""
    dirty = tl.load(directory.to(tl.pointer_type(tl.int64)) + _DIRECTORY.dirty, directory != 0, 0)
    tl.store(dirty.to(tl.pointer_type(tl.int8)) + slot, 1, slot >= 0)


@triton.jit
def pointers(
    rows: tl.tensor, KIND: tl.constexpr, COLUMNS: tl.constexpr, VECTOR: tl.constexpr
) -> tl.tensor:
    """Return `[rows, COLUMNS]` pointers from addresses that are multiples of `VECTOR` elements."""
    block = rows.to(tl.pointer_type(KIND))[:, None] + tl.arange(0, COLUMNS)[None, :]
    BYTES: tl.constexpr = VECTOR * KIND.primitive_bitwidth // 8
    return tl.multiple_of(block, [KIND.primitive_bitwidth // 8, BYTES])


@triton.jit
def within(
    live: tl.tensor, left: tl.tensor, COLUMNS: tl.constexpr, VECTOR: tl.constexpr
) -> tl.tensor:
    """Return the mask of the live rows' first `left` columns, a multiple of `VECTOR`."""
    return live[:, None] & (tl.arange(0, COLUMNS) < left.to(tl.int32) // VECTOR * VECTOR)[None, :]


@triton.jit
def load_rows(
    rows: tl.tensor,
    live: tl.tensor,
    stride: tl.tensor,
    column: tl.tensor,
    left: tl.tensor,
    ENCODING: tl.constexpr,
    COLUMNS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> tl.tensor:
    """Return `left` values from `column` on of the rows at some addresses. Other rows give 0."""
    mask = within(live, left, COLUMNS, VECTOR)
    if ENCODING == FP32:
        values = tl.load(pointers(rows + 4 * column, tl.float32, COLUMNS, VECTOR), mask, 0.0)
    elif ENCODING == FP16:
        values = tl.load(pointers(rows + 2 * column, tl.float16, COLUMNS, VECTOR), mask, 0.0)
    elif ENCODING == BF16:
        bits = tl.load(pointers(rows + 2 * column, tl.uint16, COLUMNS, VECTOR), mask, 0)
        values = (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        BITS: tl.constexpr = 8 // 2 ** (ENCODING - INT8)
        scale = _load_half(rows + stride - 4, live, VECTOR * BITS >= 16)[:, None]
        bias = _load_half(rows + stride - 2, live, VECTOR * BITS >= 16)[:, None]
        if BITS == 8:
            codes = tl.load(pointers(rows + column, tl.uint8, COLUMNS, VECTOR), mask, 0)
        elif VECTOR == 4:
            # Four codes are one load.
            WORD: tl.constexpr = tl.uint16 if BITS == 4 else tl.uint8
            places = pointers(rows + column * BITS // 8, WORD, COLUMNS // 4, 1)
            words = tl.load(places, within(live, left // 4, COLUMNS // 4, 1), 0).to(tl.int32)
            codes = words[:, :, None] >> (tl.arange(0, 4) * BITS)[None, None, :]
            codes = tl.reshape(codes, (rows.shape[0], COLUMNS)) & (2**BITS - 1)
        else:
            bit = (column.to(tl.int32) + tl.arange(0, COLUMNS))[None, :] * BITS
            codes = tl.load(rows.to(tl.pointer_type(tl.uint8))[:, None] + (bit >> 3), mask, 0)
            codes = (codes.to(tl.int32) >> (bit & 7)) & (2**BITS - 1)
        values = codes.to(tl.float32) * scale + bias
    return values.to(tl.float32)


@triton.jit
def _load_half(address: tl.tensor, live: tl.tensor, IS_EVEN: tl.constexpr) -> tl.tensor:
    if IS_EVEN:
        half = tl.load(address.to(tl.pointer_type(tl.float16)), live, 0.0)
    else:
        octets = address.to(tl.pointer_type(tl.uint8))
        bits = tl.load(octets, live, 0).to(tl.uint16) | (
            tl.load(octets + 1, live, 0).to(tl.uint16) << 8
        )
        half = bits.to(tl.float16, bitcast=True)
    return half.to(tl.float32)
