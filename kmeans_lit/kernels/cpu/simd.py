"""Vectors of float32 for Numba code, so that the fused kernel can keep its sums in registers.

LLVM splits a vector into as many registers as the CPU needs, so the same code runs on AVX-512, AVX2 and NEON.
Arrays are C-contiguous and addressed flat, with no bounds check. Numba has no float16, so such values come as the
bits of a uint16, and are widened as they are loaded.
"""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils, codegen, config
from torch import Tensor

# What Numba compiles for: the host, unless NUMBA_CPU_FEATURES says otherwise.
_FORCED = config.CPU_FEATURES  # type: ignore[attr-defined]
FEATURES = set((codegen.get_host_cpu_features() if _FORCED is None else _FORCED).split(","))
# Six vectors of sums and their operands must fit the registers: 32 of 16 floats, or else 128 floats in all.
LANES = 64 if "+avx512f" in FEATURES else 16
GROUP = 6  # centers scored at once
HAS_VNNI = ("+avx512vnni" if LANES == 64 else "+avxvnni") in FEATURES
HAS_BYTE_PRODUCTS = ("+avx512bw" if LANES == 64 else "+avx2") in FEATURES
HAS_FLOAT16 = bool(FEATURES & {"+f16c", "+fp-armv8"})
# Without VNNI, the sum of two products must fit 16 bits, so the signed factor has only seven.
LARGEST_SIGNED = 127 if HAS_VNNI else 64
LINE = 16  # floats in a cache line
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


def loadable(rows: Tensor) -> np.ndarray:
    """Return the rows in a type that the loops read. Widening float16 first would take longer than most loops do."""
    if rows.dtype == torch.float16 and HAS_FLOAT16:
        return rows.contiguous().numpy().view(np.uint16)
    return (rows.float() if rows.element_size() <= 2 else rows).contiguous().numpy()


def _address(context: Any, builder: Any, array_type: Any, array: Any, index: Any, pointee: Any) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [index]), pointee.as_pointer())


def _load(context: Any, builder: Any, array_type: Any, array: Any, index: Any, lanes: int) -> Any:
    stored, size = (ir.HalfType(), 2) if array_type.dtype == types.uint16 else (FLOAT, 4)
    pointer = _address(context, builder, array_type, array, index, ir.VectorType(stored, lanes))
    return builder.fpext(builder.load(pointer, align=size), ir.VectorType(FLOAT, lanes))


@intrinsic
def widen(_: Any, value: Any) -> Any:
    """Return one value of a `loadable` array as a float."""
    if value != types.uint16:
        return value(value), lambda context, builder, signature, args: args[0]

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fpext(builder.bitcast(args[0], ir.HalfType()), FLOAT)

    return types.float32(value), build


def _shuffle(builder: Any, first: Any, second: Any, picks: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(INT, len(picks)), picks))


def _splat(builder: Any, scalar: Any, lanes: int) -> Any:
    first_lane = builder.insert_element(ir.VectorType(scalar.type, lanes)(ir.Undefined), scalar, INT(0))
    return _shuffle(builder, first_lane, first_lane, [0] * lanes)


def _makers(lanes: int) -> tuple[Any, Any]:
    @intrinsic
    def load(_: Any, array: Any, index: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return _load(context, builder, array, args[0], args[1], lanes)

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
def add(_: Any, a: Any, b: Any) -> Any:
    return a(a, b), lambda context, builder, signature, args: builder.fadd(*args)


@intrinsic
def multiply(_: Any, a: Any, b: Any) -> Any:
    return a(a, b), lambda context, builder, signature, args: builder.fmul(*args)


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
def transpose_block(_: Any, source: Any, starts: Any, shift: Any, target: Any, target_start: Any, stride: Any) -> Any:
    """Copy the BLOCK lines of `source` at `starts` + `shift`, turned, to `target`, whose lines are `stride` apart."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        firsts = cgutils.unpack_tuple(builder, args[1])
        lines = [_load(context, builder, source, args[0], builder.add(first, args[2]), BLOCK) for first in firsts]
        # Swapping the off-diagonal blocks of side 4, 2 and 1 transposes the square.
        for side in (4, 2, 1):
            upper = [BLOCK + j - side if j & side else j for j in range(BLOCK)]
            lower = [BLOCK + j if j & side else j + side for j in range(BLOCK)]
            lines = [
                _shuffle(builder, lines[i & ~side], lines[i | side], lower if i & side else upper) for i in range(BLOCK)
            ]
        for i in range(BLOCK):
            start = builder.add(args[4], builder.mul(args[5], cgutils.intp_t(i)))
            builder.store(lines[i], _address(context, builder, target, args[3], start, lines[i].type), align=4)

    return types.void(source, types.UniTuple(types.intp, BLOCK), types.intp, target, types.intp, types.intp), build


@intrinsic
def call(_: Any, address: Any) -> Any:
    """Call the C function at `address`, which takes and returns nothing."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.call(builder.inttoptr(args[0], ir.FunctionType(ir.VoidType(), []).as_pointer()), [])

    return types.void(types.intp), build


# The rest read the bits of a lane as an int32, or as four bytes.
INTS, FLOATS = ir.VectorType(INT, LANES), ir.VectorType(FLOAT, LANES)


def _dot_register(builder: Any, sums: Any, unsigned: Any, signed: Any) -> Any:
    size = sums.type.count

    def instruction(name: str, result: Any, *operands: Any) -> Any:
        function_type = ir.FunctionType(result, [operand.type for operand in operands])
        return builder.call(cgutils.get_or_insert_function(builder.module, function_type, f"llvm.x86.{name}"), operands)

    if HAS_VNNI:
        return instruction(f"avx512.vpdpbusd.{32 * size}", sums.type, sums, unsigned, signed)
    names = ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512") if size == 16 else ("avx2.pmadd.ub.sw", "avx2.pmadd.wd")
    as_bytes, shorts = ir.VectorType(ir.IntType(8), 4 * size), ir.VectorType(ir.IntType(16), 2 * size)
    pairs = instruction(names[0], shorts, builder.bitcast(unsigned, as_bytes), builder.bitcast(signed, as_bytes))
    return builder.add(sums, instruction(names[1], sums.type, pairs, shorts([1] * 2 * size)))


@intrinsic
def dot_bytes(_: Any, sums: Any, unsigned: Any, signed: Any) -> Any:
    """Add to each int32 of `sums` the dot product of four unsigned and four signed bytes. Needs HAS_BYTE_PRODUCTS."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        size = 16 if LANES == 64 else 8  # LLVM does not split these instructions by itself
        operands = [builder.bitcast(arg, INTS) for arg in args]
        parts = [
            _dot_register(builder, *(_shuffle(builder, x, x, list(range(at, at + size))) for x in operands))
            for at in range(0, LANES, size)
        ]
        while len(parts) > 1:
            both = list(range(2 * parts[0].type.count))
            parts = [_shuffle(builder, parts[i], parts[i + 1], both) for i in range(0, len(parts), 2)]
        return builder.bitcast(parts[0], FLOATS)

    return sums(sums, unsigned, signed), build


@intrinsic
def from_int(_: Any, a: Any) -> Any:
    return a(a), lambda context, builder, signature, args: builder.sitofp(builder.bitcast(args[0], INTS), FLOATS)


@intrinsic
def tag(_: Any, vector: Any, kept: Any, added: Any) -> Any:
    """Keep the bits of `kept` in each lane, and set those of `added`."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.and_(builder.bitcast(args[0], INTS), _splat(builder, args[1], LANES))
        return builder.bitcast(builder.or_(bits, _splat(builder, args[2], LANES)), FLOATS)

    return vector(vector, types.int32, types.int32), build


@intrinsic
def sort_two(_: Any, a: Any, b: Any) -> Any:
    """Return the lesser and the greater as int32, which orders floats without a sign and puts NaN last."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        x, y = (builder.bitcast(arg, INTS) for arg in args)
        ends = [builder.bitcast(builder.select(builder.icmp_signed(test, x, y), x, y), FLOATS) for test in "<>"]
        return context.make_tuple(builder, signature.return_type, ends)

    return types.UniTuple(a, 2)(a, b), build
