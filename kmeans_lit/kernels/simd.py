"""Vectors of float32 for Numba code, so that the fused kernel can keep its sums in registers.

LLVM splits a vector into as many registers as the CPU needs, so the same code runs on AVX-512, AVX2 and NEON.
Arrays are C-contiguous and addressed flat, with no bounds check.
"""

from typing import Any

from llvmlite import binding, ir
from numba import extending, types
from numba.core import cgutils

# Six vectors of sums and their operands must fit the registers: 32 of 16 floats, or else 128 floats in all.
LANES = 64 if binding.get_host_cpu_features().get("avx512f") else 16
BLOCK = 8  # the lanes of a short vector, which holds a piece of one row

INT, FLOAT = ir.IntType(32), ir.FloatType()
intrinsic: Any = extending.intrinsic  # callers leave out the first argument, which its annotations do not say


class Vector(types.Type):
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(name=f"float32x{lanes}")


@extending.register_model(Vector)
class VectorModel(extending.models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(FLOAT, vector.lanes))


def _address(context: Any, builder: Any, array_type: Any, array: Any, index: Any, pointee: Any) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [index]), pointee.as_pointer())


def _shuffle(builder: Any, first: Any, second: Any, picks: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(INT, len(picks)), picks))


def _splat(builder: Any, scalar: Any, lanes: int) -> Any:
    first_lane = builder.insert_element(ir.VectorType(scalar.type, lanes)(ir.Undefined), scalar, INT(0))
    return _shuffle(builder, first_lane, first_lane, [0] * lanes)


def _makers(lanes: int) -> tuple[Any, Any]:
    @intrinsic
    def load(_: Any, array: Any, index: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            pointer = _address(context, builder, array, args[0], args[1], ir.VectorType(FLOAT, lanes))
            return builder.load(pointer, align=4)

        return Vector(lanes)(array, types.intp), build

    @intrinsic
    def splat(_: Any, scalar: Any) -> Any:
        return Vector(lanes)(types.float32), lambda context, builder, signature, args: _splat(builder, args[0], lanes)

    return load, splat


load, splat = _makers(LANES)
load_block, splat_block = _makers(BLOCK)


@intrinsic
def store(_: Any, array: Any, index: Any, value: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _address(context, builder, array, args[0], args[1], args[2].type), align=4)

    return types.void(array, types.intp, value), build


@intrinsic
def subtract(_: Any, a: Any, b: Any) -> Any:
    return a(a, b), lambda context, builder, signature, args: builder.fsub(*args)


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, addend: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fadd(builder.fmul(args[0], args[1], flags=["contract"]), args[2], flags=["contract"])

    return a(a, b, addend), build


@intrinsic
def if_less(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", args[0], args[1]), args[2], args[3])

    return then(a, b, then, otherwise), build


@intrinsic
def sum_lanes(_: Any, vector: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (sums,) = args
        while (half := sums.type.count // 2) > 0:
            sums = builder.fadd(*(_shuffle(builder, sums, sums, list(range(at, at + half))) for at in (0, half)))
        return builder.extract_element(sums, INT(0))

    return types.float32(vector), build


@intrinsic
def add_weighted(_: Any, totals: Any, index: Any, vector: Any, weight: Any) -> Any:
    """Add `weight` times `vector` to float64 `totals`."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        doubles = ir.VectorType(ir.DoubleType(), vector.lanes)
        pointer = _address(context, builder, totals, args[0], args[1], doubles)
        terms = builder.fmul(
            builder.fpext(args[2], doubles), _splat(builder, args[3], vector.lanes), flags=["contract"]
        )
        builder.store(builder.fadd(builder.load(pointer, align=8), terms, flags=["contract"]), pointer, align=8)

    return types.void(totals, types.intp, vector, types.float64), build


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Ask for a cache line ahead of its use. An index past the end is harmless."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = _address(context, builder, array, args[0], args[1], ir.IntType(8))
        function_type = ir.FunctionType(ir.VoidType(), [pointer.type, INT, INT, INT])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [pointer, INT(0), INT(2), INT(1)])  # to read, into the second-level cache, data

    return types.void(array, types.intp), build


@intrinsic
def transpose_block(_: Any, source: Any, start: Any, stride: Any, target: Any, target_start: Any) -> Any:
    """Copy a square of `source`, whose lines are `stride` apart, turned, to `target`, whose lines are LANES apart."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def line(array_type: Any, array: Any, first: Any, step: Any, number: int) -> Any:
            index = builder.add(first, builder.mul(step, cgutils.intp_t(number)))
            return _address(context, builder, array_type, array, index, ir.VectorType(FLOAT, BLOCK))

        lines = [builder.load(line(source, args[0], args[1], args[2], i), align=4) for i in range(BLOCK)]
        # Swapping the off-diagonal blocks of side 4, 2 and 1 transposes the square.
        for side in (4, 2, 1):
            upper = [BLOCK + j - side if j & side else j for j in range(BLOCK)]
            lower = [BLOCK + j if j & side else j + side for j in range(BLOCK)]
            lines = [
                _shuffle(builder, lines[i & ~side], lines[i | side], lower if i & side else upper) for i in range(BLOCK)
            ]
        for i in range(BLOCK):
            builder.store(lines[i], line(target, args[3], args[4], cgutils.intp_t(LANES), i), align=4)

    return types.void(source, types.intp, types.intp, target, types.intp), build
