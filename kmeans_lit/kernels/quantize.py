"""Points rounded to int8, with what it takes to bound the error of a distance between two of them."""

from typing import NamedTuple

import numpy as np

from kmeans_lit.kernels.jit import VALUE_WORK, aligned, borrowing, spread

# The columns of `terms`.
SCALE = 0  # the rounded point is origin + SCALE x codes
NORM = 1  # |SCALE x codes|^2
RADIUS = 2  # at least the distance from the point to the rounded point
OFFSET = 3  # the bits of an int32 that cancels the 128 of the other side's unsigned codes in a dot product
LOST = 4  # |point - origin|^2 - NORM
NO_TERMS = np.empty((0, 5), np.float32)


class Points(NamedTuple):
    """One side of a product: float32 points as they are, with NO_TERMS, or their codes, four to a float32's bits."""

    words: np.ndarray
    terms: np.ndarray


def middle(points: np.ndarray) -> np.ndarray:
    """Return the median of a few points. Codes are finest around it, and no outlier moves it."""
    few = np.sort(points[:: 1 + len(points) // 64], axis=0)
    return few[len(few) // 2].copy()


def quantize(points: np.ndarray, origin: np.ndarray, unsigned: bool = False) -> Points:
    """Round each point on its own scale. The CPU multiplies `unsigned` codes, which are 128 higher, by signed ones."""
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
        scale = max(np.int32(peak).view(np.float32), np.float32(1e-30)) / np.float32(127)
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
