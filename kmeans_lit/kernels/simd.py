"""A vector of float32 for Numba code, so that the fused kernel can keep its sums in registers.

LLVM splits a vector into as many registers as the CPU needs, so the same code runs on AVX-512, AVX2 and NEON.
Arrays are C-contiguous and addressed flat, with no bounds check.
"""

from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

# Six vectors of sums and their operands must fit the registers: 32 of 16 floats, or else 128 floats in all.
LANES = 64 if binding.get_host_cpu_features().get("avx512f") else 16
BLOCK = 8  # the side of a square that `transpose_block` turns

INT = ir.IntType(32)
FLOATS = ir.VectorType(ir.FloatType(), LANES)


class VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name=f"float32x{LANES}")


@register_model(VectorType)
class VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOATS)


vector = VectorType()


def _address(context: Any, builder: Any, array_type: Any, array: Any, index: Any, pointee: Any) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [index]), pointee.as_pointer())


def _shuffle(builder: Any, first: Any, second: Any, picks: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(INT, len(picks)), picks))


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, array, *args, FLOATS), align=4)

    return vector(array, types.intp), build


@intrinsic
def store(_: Any, array: Any, index: Any, value: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _address(context, builder, array, args[0], args[1], FLOATS), align=4)

    return types.void(array, types.intp, vector), build


@intrinsic
def splat(_: Any, scalar: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first_lane = builder.insert_element(FLOATS(ir.Undefined), args[0], INT(0))
        return _shuffle(builder, first_lane, first_lane, [0] * LANES)

    return vector(types.float32), build


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, addend: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fadd(builder.fmul(args[0], args[1], flags=["contract"]), args[2], flags=["contract"])

    return vector(vector, vector, vector), build


@intrinsic
def if_less(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", args[0], args[1]), args[2], args[3])

    return vector(vector, vector, vector, vector), build


@intrinsic
def transpose_block(_: Any, source: Any, start: Any, stride: Any, target: Any, target_start: Any) -> Any:
    """Copy a square of `source`, whose lines are `stride` apart, turned, to `target`, whose lines are LANES apart."""
    line_type = ir.VectorType(ir.FloatType(), BLOCK)

    # Swapping the off-diagonal blocks of side 1, 2 and 4 transposes the square.
    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def line(array_type: Any, array: Any, first: Any, step: Any, number: int) -> Any:
            index = builder.add(first, builder.mul(step, cgutils.intp_t(number)))
            return _address(context, builder, array_type, array, index, line_type)

        lines = [builder.load(line(source, args[0], args[1], args[2], i), align=4) for i in range(BLOCK)]
        for side in (4, 2, 1):
            upper = [BLOCK + j - side if j & side else j for j in range(BLOCK)]
            lower = [BLOCK + j if j & side else j + side for j in range(BLOCK)]
            lines = [
                _shuffle(builder, lines[i & ~side], lines[i | side], lower if i & side else upper) for i in range(BLOCK)
            ]
        for i in range(BLOCK):
            builder.store(lines[i], line(target, args[3], args[4], cgutils.intp_t(LANES), i), align=4)

    return types.void(source, types.intp, types.intp, target, types.intp), build
