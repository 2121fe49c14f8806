"""Make points cheaper to multiply: project them into fewer columns, and round them to int8."""

from typing import Any, NamedTuple

import numpy as np

from kmeans_lit.kernels.cpu.fused import products, transpose
from kmeans_lit.kernels.cpu.jit import VALUE_WORK, aligned, borrowing, compiled, spread
from kmeans_lit.kernels.cpu.simd import (
    BLOCK,
    GROUP,
    LANES,
    LARGEST_SIGNED,
    LINE,
    load,
    multiply_add,
    prefetch,
    splat,
    store,
    subtract,
    transpose_block,
)

# The columns of `terms`.
SCALE = 0  # the rounded point is origin + SCALE x codes
NORM = 1  # |SCALE x codes|^2
RADIUS = 2  # at least the distance from the point to the rounded point
OFFSET = 3  # the bits of an int32 that cancels the 128 of the other side's unsigned codes in a dot product
LOST = 4  # |point - origin|^2 - NORM
NO_TERMS, NO_LENGTHS = np.empty((0, 5), np.float32), np.empty(0, np.float32)


class Points(NamedTuple):
    """One side of a product."""

    words: np.ndarray  # float32 points as they are, or their codes, four to a float32's bits
    terms: np.ndarray = NO_TERMS  # of codes
    rests: np.ndarray = NO_LENGTHS  # of points that were projected: the length of what that left out
    lengths: np.ndarray = NO_LENGTHS  # likewise: their whole lengths


def middle(points: np.ndarray) -> np.ndarray:
    """Return the median of a few points. Codes are finest around it, and no outlier moves it."""
    few = np.sort(points[:: 1 + len(points) // 64], axis=0)
    return few[len(few) // 2].copy()


def quantize(points: np.ndarray, origin: np.ndarray, unsigned: bool = False) -> Points:
    """Round each point to int8 on its own scale, with the terms that bound the error of a distance.

    The CPU multiplies `unsigned` codes, which are 128 higher, by signed ones.
    """
    count, width = points.shape
    words, terms = aligned(count, -(-width // 4)), np.empty((count, 5), np.float32)
    spread(_quantize, count, VALUE_WORK * width, points, origin, 128 * unsigned, words.view(np.uint8), terms)
    return Points(words, terms)


@borrowing
def _quantize(
    points: np.ndarray, origin: np.ndarray, shift: int, codes: np.ndarray, terms: np.ndarray, start: int, stop: int
) -> None:
    width = points.shape[1]
    for i in range(start, stop):
        peak = np.int32(0)  # the bits of a float, since a maximum of integers vectorizes
        for d in range(width):
            peak = max(peak, np.float32(abs(points[i, d] - origin[d])).view(np.int32))
        scale = max(np.int32(peak).view(np.float32), np.float32(1e-30)) / np.float32(127 if shift else LARGEST_SIGNED)
        inverse = np.float32(1) / scale
        total = norm = error = lost = np.float32(0)
        for d in range(width):
            value = (points[i, d] - origin[d]) * inverse
            code = np.rint(value)
            codes[i, d] = np.int32(code) + shift
            total += code
            norm += code * code
            error += (value - code) * (value - code)
            lost += (value - code) * (value + code)
        for d in range(width, codes.shape[1]):
            codes[i, d] = shift
        square = np.float64(scale) * scale
        terms[i, SCALE], terms[i, NORM], terms[i, LOST] = scale, square * norm, square * lost
        # The allowance is for the rounding of `value` and of `error`.
        terms[i, RADIUS] = scale * np.sqrt(np.float32(1.01) * error + np.float32(1e-6) * np.float32(width))
        terms[i, OFFSET] = np.int32(-128 * np.int32(total)).view(np.float32)


def pack_basis(basis: np.ndarray) -> np.ndarray:
    """Lay out the m x D `basis` as `products` reads it."""
    count, width = basis.shape
    padded = np.zeros((-(-count // GROUP) * GROUP, width + 1), np.float32)
    padded[:count, :width] = basis
    return padded.reshape(-1, GROUP, width + 1).transpose(0, 2, 1).copy()


def project(points: np.ndarray, origin: np.ndarray, packed: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each point's first `width` - 1 coordinates and the length of its rest, and then its whole length.

    All are measured from the `origin`. `width` is a multiple of BLOCK.
    """
    tiles = -(-len(points) // LANES)
    projected, lengths = aligned(tiles * LANES, width), aligned(tiles * LANES)
    spread(_project, tiles, LANES * points.shape[1] * (width + VALUE_WORK), points, origin, packed, projected, lengths)
    return projected[: len(points)], lengths[: len(points)]


@compiled()
def _project(points: Any, origin: Any, packed: Any, projected: Any, lengths: Any, start: int, stop: int) -> None:
    full, width = points.shape[1], projected.shape[1]
    lines = full + BLOCK + width + GROUP
    spare = np.zeros(lines * LANES + LINE, np.float32)
    skip = -(np.int64(spare.ctypes.data) // 4) % LINE
    scratch = spare[skip : skip + lines * LANES].reshape(lines, LANES)
    tile, turned, stride = (
        scratch[: full + BLOCK],
        scratch[full + BLOCK :],
        LINE * (LANES * full // (LINE * len(packed)) + 1),
    )
    for first in range(start * LANES, stop * LANES, LANES):
        transpose(points, first, min(LANES, len(points) - first), tile)
        whole = inside = splat(0)
        for d in range(full):
            column = subtract(load(tile, d * LANES), splat(origin[d]))
            store(tile, d * LANES, column)
            whole = multiply_add(column, column, whole)
        for group in range(len(packed)):
            coming = (first + LANES) * full + group * stride
            for value in range(coming, coming + stride, LINE):
                prefetch(points, value)
            six = products(tile, packed, group)
            for member in range(GROUP):
                store(turned, (group * GROUP + member) * LANES, six[member])
        for d in range(width - 1):
            inside = multiply_add(load(turned, d * LANES), load(turned, d * LANES), inside)
        store(lengths, first, whole)
        store(turned, (width - 1) * LANES, subtract(whole, inside))
        for lane in range(LANES):
            lengths[np.uintp(first + lane)] = np.sqrt(lengths[np.uintp(first + lane)])
            turned[np.uintp(width - 1), lane] = np.sqrt(abs(turned[np.uintp(width - 1), lane]))
        starts = (0, LANES, 2 * LANES, 3 * LANES, 4 * LANES, 5 * LANES, 6 * LANES, 7 * LANES)
        for lane in range(0, LANES, BLOCK):
            for d in range(0, width, BLOCK):
                transpose_block(turned, starts, d * LANES + lane, projected, (first + lane) * width + d, width)
