"""Reading, writing and prefetching raw addresses, as LLVM intrinsics.

An intrinsic costs Numba about a thirtieth of the time that it takes to compile a small function.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from sharding.kernels.cpu.simd import I8, I32, I64, emit_load, emit_splat


def _pointer(element: Any) -> Any:
    @intrinsic
    def at(_: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

        return types.CPointer(element)(types.int64), emit

    return at


# Each turns an address into a pointer that can be indexed, with no checks.
float32_at = _pointer(types.float32)
uint8_at = _pointer(types.uint8)
uint16_at = _pointer(types.uint16)
int32_at = _pointer(types.int32)
int64_at = _pointer(types.int64)


@intrinsic
def copy_bytes(_: Any, target: Any, source: Any, count: Any) -> Any:
    """Copy `count` bytes between addresses."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        to, start = (builder.inttoptr(address, I8.as_pointer()) for address in args[:2])
        cgutils.raw_memcpy(builder, to, start, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), emit


@intrinsic
def fill_bytes(_: Any, target: Any, count: Any, value: Any) -> Any:
    """Set `count` bytes to a value."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        byte = builder.trunc(args[2], I8)
        cgutils.memset(builder, builder.inttoptr(args[0], I8.as_pointer()), args[1], byte)

    return types.void(types.int64, types.int64, types.int64), emit


@intrinsic(prefer_literal=True)
def stack_bytes(_: Any, count: Any) -> Any:
    """Return the address of uninitialised bytes that last for the call; `count` is a literal."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        words = cgutils.alloca_once(builder, I64, size=count.literal_value // 8)
        return builder.ptrtoint(words, I64)

    return types.int64(count), emit


def _emit_unless_null(builder: Any, address: Any, otherwise: Any, read: Any) -> Any:
    before = builder.block
    with builder.if_then(builder.icmp_signed("!=", address, I64(0))):
        found, inside = builder.sext(read(), I64), builder.block
    result = builder.phi(I64)
    result.add_incoming(otherwise, before)
    result.add_incoming(found, inside)
    return result


def _emit_int32(builder: Any, address: Any, position: Any) -> Any:
    return emit_load(builder, builder.add(address, builder.mul(position, I64(4))), I32)


@intrinsic
def pick(_: Any, indices: Any, position: Any) -> Any:
    """Return `indices[position]` of int32 values, where no indices stand for 0, 1, 2 and so on."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _emit_unless_null(builder, args[0], args[1], lambda: _emit_int32(builder, *args))

    return types.int64(types.int64, types.int64), emit


@intrinsic
def bag_start(_: Any, offsets: Any, bag: Any) -> Any:
    """Return a bag's first entry, where no offsets stand for one entry a bag."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def read() -> Any:
            return builder.sub(_emit_int32(builder, *args), emit_load(builder, args[0], I32))

        return _emit_unless_null(builder, args[0], args[1], read)

    return types.int64(types.int64, types.int64), emit


def emit_prefetch(builder: Any, address: Any) -> None:
    """Emit `prefetch`."""
    shape = ir.FunctionType(ir.VoidType(), [I8.as_pointer(), I32, I32, I32])
    function = cgutils.get_or_insert_function(builder.module, shape, "llvm.prefetch.p0")
    builder.call(function, [builder.inttoptr(address, I8.as_pointer()), I32(0), I32(3), I32(1)])


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Start loading the cache line at `address`, which need not be valid."""
    return types.void(types.int64), lambda c, builder, s, args: emit_prefetch(builder, args[0])


@intrinsic
def prefetch_bytes(_: Any, address: Any, count: Any) -> Any:
    """Start loading every cache line of some bytes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        span = builder.and_(args[0], I64(-64)), builder.add(*args), I64(64)
        with cgutils.for_range_slice(builder, *span) as (line, _):
            emit_prefetch(builder, line)

    return types.void(types.int64, types.int64), emit


@intrinsic
def match_bytes(_: Any, address: Any, value: Any) -> Any:
    """Return a bit for each of 64 bytes that has a value, the first byte's lowest."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        found = emit_load(builder, args[0], ir.VectorType(I8, 64))
        wanted = emit_splat(builder, builder.trunc(args[1], I8), 64)
        return builder.bitcast(builder.icmp_unsigned("==", found, wanted), I64)

    return types.uint64(types.int64, types.int64), emit


@intrinsic
def bit_length(_: Any, value: Any) -> Any:
    """Return what `int.bit_length` does, for a value that is not negative."""
    return types.int64(types.int64), lambda c, builder, s, args: builder.sub(
        I64(64), builder.ctlz(args[0], ir.IntType(1)(0))
    )


@intrinsic
def trailing_zeros(_: Any, bits: Any) -> Any:
    """Return the position of the lowest set bit, or 64 if there is none."""
    return types.int64(types.uint64), lambda _, builder, __, args: builder.cttz(
        args[0], ir.IntType(1)(0)
    )
