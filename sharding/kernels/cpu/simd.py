"""Vectors for the kernels, as LLVM intrinsics.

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

# Of the processor that Numba compiles for, by which its cache is keyed.
_FEATURES = config.CPU_FEATURES or (binding.get_host_cpu_features().flatten() if _IS_X86 else "")
HAS_AVX512 = "+avx512f" in _FEATURES.split(",")
F32, I8, I32, I64 = ir.FloatType(), ir.IntType(8), ir.IntType(32), ir.IntType(64)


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
        super().__init__(manager, lanes, lanes.of(F32))


@intrinsic(prefer_literal=True)
def zeros(_: Any, count: Any) -> Any:
    """Return `count` zeros; `count` is a literal."""
    lanes = Lanes(count.literal_value)
    return lanes(count), lambda *_: ir.Constant(lanes.of(F32), None)


@intrinsic
def lane_count(_: Any, like: Lanes) -> Any:
    """Return the length of a vector."""
    return types.int64(like), lambda *_: ir.Constant(I64, like.count)


@intrinsic
def splat(_: Any, like: Lanes, value: Any) -> Any:
    """Return a vector as long as `like`, with `value` in every lane."""

    return like(like, types.float32), lambda c, b, s, args: emit_splat(b, args[1], like.count)


@intrinsic
def first_lane(_: Any, vector: Lanes) -> Any:
    """Return a vector's first number."""
    return types.float32(vector), lambda c, builder, s, args: builder.extract_element(
        args[0], I32(0)
    )


def emit_splat(builder: Any, value: Any, count: int) -> Any:
    """Emit a vector that has `value` in every lane."""
    first = builder.insert_element(ir.VectorType(value.type, count)(None), value, I32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(I32, count)(None))


def emit_halves(builder: Any, vector: Any) -> list[Any]:
    """Emit the two halves of a vector."""
    half = vector.type.count // 2
    places = (ir.VectorType(I32, half)(list(range(start, start + half))) for start in (0, half))
    return [builder.shuffle_vector(vector, vector, each) for each in places]


def emit_sum(builder: Any, vector: Any) -> Any:
    """Emit the sum of a vector whose length is a power of two."""
    while vector.type.count > 1:
        vector = builder.fadd(*emit_halves(builder, vector))
    return builder.extract_element(vector, I32(0))


def emit_multiply_add(builder: Any, left: Any, right: Any, base: Any) -> Any:
    """Emit `left * right + base`, as one instruction where the processor has it."""
    return builder.fadd(builder.fmul(left, right, flags=("contract",)), base, flags=("contract",))


def emit_load(builder: Any, address: Any, kind: Any) -> Any:
    """Emit a read of any address."""
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)


def emit_store(builder: Any, address: Any, value: Any, align: int = 1) -> Any:
    """Emit a write to any address."""
    return builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=align)


@intrinsic
def sum_lanes(_: Any, vector: Lanes) -> Any:
    """Return the sum of a vector whose length is a power of two."""
    return types.float32(vector), lambda c, builder, s, args: emit_sum(builder, args[0])


@intrinsic
def load_fp32(_: Any, like: Lanes, address: Any) -> Any:
    """Return as many values as `like` has lanes."""
    return like(like, types.int64), lambda c, b, s, args: emit_load(b, args[1], like.of(F32))


@intrinsic
def store_fp32(_: Any, address: Any, vector: Lanes) -> Any:
    """Write a vector."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emit_store(builder, *args)

    return types.void(types.int64, vector), emit


@intrinsic
def store_fp16(_: Any, address: Any, value: Any) -> Any:
    """Write one number as FP16, and return it as written."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        emit_store(builder, args[0], half := builder.fptrunc(args[1], ir.HalfType()))
        return builder.fpext(half, F32)

    return types.float32(types.int64, types.float32), emit


@intrinsic
def end_streaming(_: Any) -> Any:
    """Make what `stream_floats` wrote visible to other threads."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if _IS_X86:
            shape = ir.FunctionType(ir.VoidType(), [])
            builder.call(
                cgutils.get_or_insert_function(builder.module, shape, "llvm.x86.sse.sfence"), []
            )
        else:
            builder.fence("seq_cst")

    return types.void(), emit


def _arithmetic(instruction: str) -> Any:
    @intrinsic
    def apply(_: Any, left: Lanes, right: Lanes) -> Any:
        return left(left, right), lambda c, builder, s, args: getattr(builder, instruction)(*args)

    return apply


add, subtract, multiply, divide = map(_arithmetic, ("fadd", "fsub", "fmul", "fdiv"))


@intrinsic
def multiply_add(_: Any, left: Lanes, right: Lanes, base: Lanes) -> Any:
    """Return `left * right + base`, in one instruction where the processor has it."""
    return left(left, right, base), lambda c, builder, s, args: emit_multiply_add(builder, *args)


@intrinsic
def square_root(_: Any, vector: Lanes) -> Any:
    """Return each lane's square root."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        shape, name = ir.FunctionType(args[0].type, [args[0].type]), f"llvm.sqrt.v{vector.count}f32"
        return builder.call(cgutils.get_or_insert_function(builder.module, shape, name), args)

    return vector(vector), emit


@intrinsic
def lanes_above(_: Any, left: Lanes, right: Lanes) -> Any:
    """Return a bit for each of up to 64 lanes in which `left > right`, the first lane's lowest."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_ordered(">", *args), ir.IntType(left.count))
        return builder.zext(bits, I64)

    return types.uint64(left, right), emit
