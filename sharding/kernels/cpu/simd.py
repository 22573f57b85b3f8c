"""Vectors, raw pointers and prefetching for the kernels, as LLVM intrinsics.

A `Lanes` value is a fixed number of FP32 numbers that LLVM keeps in whatever vector registers the
processor has. Numba's own loops would keep a bag's running sum in memory.
A function that takes a `Lanes` argument is compiled once for each length.
"""

import platform
from typing import Any

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

_IS_X86 = platform.machine() in ("x86_64", "AMD64")
if config.DISABLE_JIT:
    raise ImportError("NUMBA_DISABLE_JIT is set")
# Without F16C, LLVM converts FP16 by a library function that Numba lacks, and aborts the process.
if _IS_X86 and not binding.get_host_cpu_features()["f16c"]:
    raise ImportError("this processor lacks the F16C instructions")
if _IS_X86 and config.CPU_FEATURES is not None and "+f16c" not in config.CPU_FEATURES:
    raise ImportError("NUMBA_CPU_NAME=generic or NUMBA_CPU_FEATURES leaves out +f16c")

HAS_AVX512 = _IS_X86 and bool(binding.get_host_cpu_features().get("avx512f"))
_F32, _I8, _I32 = ir.FloatType(), ir.IntType(8), ir.IntType(32)


class Lanes(types.Type):
    """The Numba type of a vector of `count` FP32 numbers."""

    def __init__(self, count: int) -> None:
        self.count = count
        super().__init__(f"Lanes({count})")

    def of(self, element: Any) -> Any:
        """Return the LLVM type of a vector as long as this one."""
        return ir.VectorType(element, self.count)


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, lanes.of(_F32))


@intrinsic(prefer_literal=True)
def zeros(_: Any, count: Any) -> Any:
    """Return `count` zeros; `count` is a literal."""
    lanes = Lanes(count.literal_value)
    return lanes(count), lambda *_: ir.Constant(lanes.of(_F32), None)


@intrinsic
def lane_count(_: Any, like: Lanes) -> Any:
    """Return the length of a vector."""
    return types.int64(like), lambda *_: ir.Constant(ir.IntType(64), like.count)


@intrinsic
def splat(_: Any, like: Lanes, value: Any) -> Any:
    """Return a vector as long as `like`, with `value` in every lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = builder.insert_element(ir.Constant(like.of(_F32), None), args[1], _I32(0))
        return builder.shuffle_vector(first, first, ir.Constant(like.of(_I32), None))

    return like(like, types.float32), emit


@intrinsic
def first_lane(_: Any, vector: Lanes) -> Any:
    """Return a vector's first number."""
    return types.float32(vector), lambda c, builder, s, args: builder.extract_element(
        args[0], _I32(0)
    )


@intrinsic
def sum_lanes(_: Any, vector: Lanes) -> Any:
    """Return the sum of a vector whose length is a power of two."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        total, half = args[0], vector.count // 2
        while half:
            halves = (
                ir.Constant(ir.VectorType(_I32, half), list(range(start, start + half)))
                for start in (0, half)
            )
            total = builder.fadd(*(builder.shuffle_vector(total, total, each) for each in halves))
            half //= 2
        return builder.extract_element(total, _I32(0))

    return types.float32(vector), emit


def _loader(element: Any, widen: Any) -> Any:
    @intrinsic
    def load(_: Any, like: Lanes, address: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            pointer = builder.inttoptr(args[1], like.of(element).as_pointer())
            return widen(builder, builder.load(pointer, align=1), like)

        return like(like, types.int64), emit

    return load


def _widen_bf16(builder: Any, bits: Any, like: Lanes) -> Any:
    sixteen = ir.Constant(like.of(_I32), [16] * like.count)
    return builder.bitcast(builder.shl(builder.zext(bits, like.of(_I32)), sixteen), like.of(_F32))


# Each returns as many values as `like` has lanes, read from `address` and widened to FP32.
load_fp32 = _loader(_F32, lambda builder, values, like: values)
load_fp16 = _loader(
    ir.HalfType(), lambda builder, values, like: builder.fpext(values, like.of(_F32))
)
load_bf16 = _loader(ir.IntType(16), _widen_bf16)
load_uint8 = _loader(_I8, lambda builder, values, like: builder.uitofp(values, like.of(_F32)))


def _code_loader(bits: int) -> Any:
    @intrinsic
    def load(_: Any, like: Lanes, row: Any, column: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            first_bit = builder.mul(args[2], args[2].type(bits))
            address = builder.add(args[1], builder.lshr(first_bit, first_bit.type(3)))
            word = ir.IntType(min(max(bits * like.count, 8), 32))
            per_word = min(32 // bits, like.count)
            words = ir.VectorType(word, like.count // per_word)
            packed = builder.load(builder.inttoptr(address, words.as_pointer()), align=1)
            lanes, ints = range(like.count), like.of(_I32)
            codes = builder.shuffle_vector(packed, packed, ints([n // per_word for n in lanes]))
            codes = builder.zext(codes, ints) if word.width < 32 else codes
            shifts = ints([bits * (n % per_word) for n in lanes])
            if like.count == 1:
                skipped = builder.trunc(builder.and_(first_bit, first_bit.type(7)), _I32)
                shifts = builder.insert_element(shifts, skipped, _I32(0))
            codes = builder.and_(builder.lshr(codes, shifts), ints([2**bits - 1] * like.count))
            return builder.sitofp(codes, like.of(_F32))

        return like(like, types.int64, types.int64), emit

    return load


# Each returns a row's codes from a column on. More than one lane must start on a whole byte.
load_uint4, load_uint2 = _code_loader(4), _code_loader(2)


def _storer(element: Any) -> Any:
    @intrinsic
    def store(_: Any, address: Any, vector: Lanes) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            stored = vector.of(element)
            values = args[1] if element is _F32 else builder.fptrunc(args[1], stored)
            builder.store(values, builder.inttoptr(args[0], stored.as_pointer()), align=1)

        return types.void(types.int64, vector), emit

    return store


store_fp32 = _storer(_F32)
store_fp16 = _storer(ir.HalfType())


@intrinsic
def stream_fp32(_: Any, address: Any, vector: Lanes) -> Any:
    """Write whole, aligned cache lines past the cache. `end_streaming` must follow."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = builder.inttoptr(args[0], vector.of(_F32).as_pointer())
        store = builder.store(args[1], pointer, align=64)
        store.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))

    return types.void(types.int64, vector), emit


@intrinsic
def end_streaming(_: Any) -> Any:
    """Make what `stream_fp32` wrote visible to other threads."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if _IS_X86:
            shape = ir.FunctionType(ir.VoidType(), [])
            builder.call(
                cgutils.get_or_insert_function(builder.module, shape, "llvm.x86.sse.sfence"), []
            )
        else:
            builder.fence("seq_cst")

    return types.void(), emit


@intrinsic
def add(_: Any, left: Lanes, right: Lanes) -> Any:
    """Return `left + right`."""
    return left(left, right), lambda c, builder, s, args: builder.fadd(*args)


@intrinsic
def multiply(_: Any, left: Lanes, right: Lanes) -> Any:
    """Return `left * right`."""
    return left(left, right), lambda c, builder, s, args: builder.fmul(*args)


@intrinsic
def multiply_add(_: Any, left: Lanes, right: Lanes, base: Lanes) -> Any:
    """Return `left * right + base`, in one instruction where the processor has it."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        product = builder.fmul(args[0], args[1], flags=("contract",))
        return builder.fadd(product, args[2], flags=("contract",))

    return left(left, right, base), emit


@intrinsic
def lanes_above(_: Any, left: Lanes, right: Lanes) -> Any:
    """Return a bit for each of up to 64 lanes in which `left > right`, the first lane's lowest."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_ordered(">", *args), ir.IntType(left.count))
        return builder.zext(bits, ir.IntType(64))

    return types.uint64(left, right), emit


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
        to, start = (builder.inttoptr(address, _I8.as_pointer()) for address in args[:2])
        cgutils.raw_memcpy(builder, to, start, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), emit


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Start loading the cache line at `address`, which need not be valid."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        shape = ir.FunctionType(ir.VoidType(), [_I8.as_pointer(), _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, shape, "llvm.prefetch.p0")
        pointer = builder.inttoptr(args[0], _I8.as_pointer())
        builder.call(function, [pointer, _I32(0), _I32(3), _I32(1)])

    return types.void(types.int64), emit


@intrinsic
def clear_bytes(_: Any, target: Any, count: Any) -> Any:
    """Set `count` bytes to 0."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        cgutils.memset(builder, builder.inttoptr(args[0], _I8.as_pointer()), args[1], 0)

    return types.void(types.int64, types.int64), emit


@intrinsic
def match_bytes(_: Any, address: Any, value: Any) -> Any:
    """Return a bit for each of 64 bytes that has a value, the first byte's lowest."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.VectorType(_I8, 64)
        found = builder.load(builder.inttoptr(args[0], kind.as_pointer()), align=1)
        one = builder.insert_element(kind(None), builder.trunc(args[1], _I8), _I32(0))
        wanted = builder.shuffle_vector(one, one, ir.VectorType(_I32, 64)(None))
        return builder.bitcast(builder.icmp_unsigned("==", found, wanted), ir.IntType(64))

    return types.uint64(types.int64, types.int64), emit


@intrinsic
def trailing_zeros(_: Any, bits: Any) -> Any:
    """Return the position of the lowest set bit, or 64 if there is none."""
    return types.int64(types.uint64), lambda _, builder, __, args: builder.cttz(
        args[0], ir.IntType(1)(0)
    )
