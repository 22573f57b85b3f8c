"""Any run of a row's columns as one vector, and the intrinsics that read and write it.

A *span* of `size` columns lies in a vector of between `size` and `2 * size` lanes. The vector's
first half has the span's first columns and its second half the last, so the halves may overlap.
Both are read before either is written, so a column that is in both gets one result twice. A row of
any width thus takes whole vector instructions, with no masks and no loop over its last columns.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from sharding.kernels.cpu.pointers import emit_prefetch
from sharding.kernels.cpu.simd import (
    F32,
    HAS_AVX512,
    I8,
    I32,
    I64,
    Lanes,
    emit_halves,
    emit_load,
    emit_multiply_add,
    emit_splat,
    emit_store,
    emit_sum,
)
from sharding.kernels.jobs import BF16, BITS, FP16, FP32, INT8

# A sum of this many lanes takes at most half of the vector registers.
MAX_LANES = 128 if HAS_AVX512 else 64
_INT = types.int64


def lanes_for(width: int) -> int:
    """Return the lanes of the vectors that take rows of this width."""
    return min(max(1 << (width - 1).bit_length(), 2), MAX_LANES)


@intrinsic
def takes_width(_: Any, like: Lanes, width: Any) -> Any:
    """Return whether `lanes_for(width)` is the length of `like`."""
    low = like.count // 2 if like.count > 2 else 0
    high = like.count if like.count < MAX_LANES else 2**62

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.icmp_unsigned("<", builder.sub(args[1], I64(low + 1)), I64(high - low))

    return types.boolean(like, _INT), emit


@intrinsic
def span_size(_: Any, like: Lanes, left: Any) -> Any:
    """Return how many of the columns that are left come next. At least half a vector stays."""
    whole, half = I64(like.count), I64(like.count // 2)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        is_long = builder.icmp_signed(">=", args[1], I64(like.count * 3 // 2))
        is_last = builder.icmp_signed("<=", args[1], whole)
        size = builder.select(is_last, args[1], builder.select(is_long, whole, half))
        return size if like.count == MAX_LANES else args[1]

    return _INT(like, _INT), emit


def _emit_span(builder: Any, like: Lanes, size: Any, read: Callable[[Any, int], Any]) -> Any:
    half = like.count // 2
    halves = read(I64(0), half), read(builder.sub(size, I64(half)), half)
    return builder.shuffle_vector(*halves, like.of(I32)(list(range(like.count))))


def _emit_codes(builder: Any, bits: int, address: Any, skipped: Any, count: int) -> Any:
    """Emit codes of less than a byte. The scale and bias that follow make it safe to read on."""
    per_word = min(32 // bits, count)
    words, ints = ir.VectorType(I32, count // per_word), ir.VectorType(I32, count)
    packed, before = emit_load(builder, address, words), builder.block
    with builder.if_then(builder.icmp_signed("!=", skipped, I32(0)), likely=False):
        later = emit_load(builder, builder.add(address, I64(1)), words)
        down, up = (
            emit_splat(builder, n, words.count) for n in (skipped, builder.sub(I32(8), skipped))
        )
        moved = builder.or_(builder.lshr(packed, down), builder.shl(later, up))
        inside = builder.block
    aligned = builder.phi(words)
    aligned.add_incoming(packed, before)
    aligned.add_incoming(moved, inside)
    codes = builder.shuffle_vector(aligned, aligned, ints([n // per_word for n in range(count)]))
    codes = builder.lshr(codes, ints([bits * (n % per_word) for n in range(count)]))
    return builder.and_(codes, ints([2**bits - 1] * count))


def _emit_values(builder: Any, encoding: int, row: Any, column: Any, count: int) -> Any:
    """Emit some of a stored row's values in FP32, or its codes."""
    floats, ints = ir.VectorType(F32, count), ir.VectorType(I32, count)
    first_bit = builder.mul(column, I64(BITS[encoding]))
    address = builder.add(row, builder.lshr(first_bit, I64(3)))
    if encoding == FP32:
        return emit_load(builder, address, floats)
    if encoding == FP16:
        return builder.fpext(
            emit_load(builder, address, ir.VectorType(ir.HalfType(), count)), floats
        )
    if encoding == BF16:
        bits = emit_load(builder, address, ir.VectorType(ir.IntType(16), count))
        return builder.bitcast(builder.shl(builder.zext(bits, ints), ints([16] * count)), floats)
    if encoding == INT8:
        return builder.uitofp(emit_load(builder, address, ir.VectorType(I8, count)), floats)
    skipped = builder.trunc(builder.and_(first_bit, I64(7)), I32)
    return builder.sitofp(_emit_codes(builder, BITS[encoding], address, skipped, count), floats)


def _emit_row(builder: Any, like: Lanes, encoding: int, *args: Any) -> Any:
    row, stride, column, size = args

    def read(first: Any, count: int) -> Any:
        return _emit_values(builder, encoding, row, builder.add(column, first), count)

    values = _emit_span(builder, like, size, read)
    if encoding < INT8:
        return values
    pair = _emit_values(builder, FP16, builder.add(row, builder.sub(stride, I64(4))), I64(0), 2)
    scale, bias = (
        emit_splat(builder, builder.extract_element(pair, I32(n)), like.count) for n in (0, 1)
    )
    # A code times an FP16 scale is exact in FP32, so fusing the sum changes no bit.
    return emit_multiply_add(builder, values, scale, bias)


@intrinsic(prefer_literal=True)
def load_row(
    _: Any, like: Lanes, encoding: Any, row: Any, stride: Any, column: Any, size: Any
) -> Any:
    """Return a span of a stored row in FP32. A literal `encoding` compiles only its own code."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if isinstance(encoding, types.IntegerLiteral):
            return _emit_row(builder, like, encoding.literal_value, *args[2:])
        result = cgutils.alloca_once(builder, like.of(F32))
        for each in range(len(BITS)):
            with builder.if_then(builder.icmp_signed("==", args[1], I64(each))):
                builder.store(_emit_row(builder, like, each, *args[2:]), result)
        return builder.load(result)

    return like(like, encoding, _INT, _INT, _INT, _INT), emit


@intrinsic(prefer_literal=True)
def prefetch_row(_: Any, like: Lanes, encoding: Any, row: Any, column: Any, size: Any) -> Any:
    """Start loading a span of a stored row, and any scale that follows; `encoding` is a literal."""
    bits, scale = BITS[encoding.literal_value], 4 * (encoding.literal_value >= INT8)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        first, count = (builder.lshr(builder.mul(n, I64(bits)), I64(3)) for n in args[3:])
        start, last = builder.add(args[2], first), builder.add(count, I64(scale - 1))
        for offset in map(I64, range(0, bits * like.count // 8 + scale, 64)):
            within = builder.select(builder.icmp_signed("<", offset, last), offset, last)
            emit_prefetch(builder, builder.add(start, within))
        emit_prefetch(builder, builder.add(start, last))

    return types.void(like, encoding, _INT, _INT, _INT), emit


@intrinsic
def load_floats(_: Any, like: Lanes, address: Any, size: Any) -> Any:
    """Return a span of FP32 values."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _emit_row(builder, like, FP32, args[1], None, I64(0), args[2])

    return like(like, _INT, _INT), emit


def _storer(*, streams: bool) -> Any:
    @intrinsic
    def store(_: Any, address: Any, vector: Lanes, size: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            gap = builder.mul(builder.sub(args[2], I64(vector.count // 2)), I64(4))
            places = args[0], builder.add(args[0], gap)
            for place, half in zip(places, emit_halves(builder, args[1]), strict=True):
                stored = emit_store(
                    builder, place, half, min(2 * vector.count, 64) if streams else 1
                )
                if streams:
                    stored.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))

        return types.void(_INT, vector, _INT), emit

    return store


# Each writes a span as FP32. The second writes whole, aligned cache lines past the cache, and
# `end_streaming` must follow it.
store_floats, stream_floats = _storer(streams=False), _storer(streams=True)


@intrinsic
def sum_squares(_: Any, vector: Lanes, size: Any) -> Any:
    """Return the sum of the squares of a span's columns, each counted once."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        head, tail = emit_halves(builder, args[0])
        count = head.type.count
        repeats = emit_splat(
            builder, builder.trunc(builder.sub(I64(2 * count), args[1]), I32), count
        )
        is_new = builder.icmp_signed(">=", repeats.type(list(range(count))), repeats)
        tail = builder.select(is_new, tail, tail.type(None))
        return emit_sum(builder, emit_multiply_add(builder, tail, tail, builder.fmul(head, head)))

    return types.float32(vector, _INT), emit
