"""Files of raw numbers: .npy, the vector formats of search benchmarks, and those without a header."""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from kmeans_lit.config import DataConfig
from kmeans_lit.errors import UserError, require_whole
from kmeans_lit.io.formats import CROP, damaged, parsing, suffix_of
from kmeans_lit.io.matrix import DerivedMatrix, FileMatrix, Matrix, positions
from kmeans_lit.io.source import Source

VECS_DTYPES = {".fvecs": "<f4", ".bvecs": "u1", ".ivecs": "<i4"}
COUNTED_DTYPES = {".fbin": "<f4", ".f16bin": "<f2", ".u8bin": "u1", ".i8bin": "i1", ".ibin": "<i4"}
PAGE_VALUES = 512
PAGES_AT_ONCE = 1024


def matrix_shape(name: str, shape: tuple[int, ...]) -> tuple[int, int]:
    """Return rows and columns, where a vector is one column."""
    if len(shape) not in (1, 2):
        raise UserError(f"{name} has shape {shape}, not rows x columns. Flatten each point: x.reshape(len(x), -1).")
    return shape[0], shape[1] if len(shape) == 2 else 1


def check_real(name: str, dtype: np.dtype) -> None:
    if dtype.kind not in "biuf":
        raise UserError(f"{name} holds {dtype.name} values, not real numbers. Convert them to a float or integer type.")


def require_bytes(path: Path, needed: int) -> None:
    if (size := path.stat().st_size) < needed:
        raise UserError(f"{path} is truncated: it has {size:,} of {needed:,} bytes. Copy or write it again.")


def refuse_objects(name: str, dtype: np.dtype) -> None:
    if dtype.hasobject:
        raise UserError(f"{name} holds pickled objects, which are never loaded. Save an array of numbers or strings.")


def laid_out(stored: Callable[[tuple[int, int]], Matrix], shape: tuple[int, int], by_column: bool) -> Matrix:
    """Return an array in C or Fortran order. `stored` gives its values, one after another, in any shape."""
    if by_column and min(shape) > 1:
        return FortranMatrix(cells := stored((shape[0] * shape[1], 1)), shape, cells.dtype)
    return stored(shape)


class NpyHeader(NamedTuple):
    shape: tuple[int, ...]
    by_column: bool
    dtype: np.dtype
    length: int


def read_npy_header(name: str, file: IO[bytes]) -> NpyHeader:
    with parsing(name, "a .npy file"):
        major, _ = np.lib.format.read_magic(file)
        read_header = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        return NpyHeader(*read_header(file), file.tell())


def open_npy(path: Path, config: DataConfig) -> Source:
    with path.open("rb") as file:
        stored_shape, by_column, dtype, offset = read_npy_header(str(path), file)
    refuse_objects(str(path), dtype)
    shape = matrix_shape(str(path), stored_shape)
    require_bytes(path, needed := offset + shape[0] * shape[1] * dtype.itemsize)
    if spare := path.stat().st_size - needed:
        raise UserError(f"{path} has {spare:,} bytes after its array. Save each array to a file of its own.")
    return Source(laid_out(lambda form: FileMatrix(path.absolute(), form, dtype, offset), shape, by_column))


def open_counted(path: Path, config: DataConfig) -> Source:
    """Open a file that starts with its numbers of rows and columns, as DiskANN and the Big ANN benchmarks write."""
    dtype = np.dtype(COUNTED_DTYPES[suffix_of(path)])
    require_bytes(path, 8)
    with path.open("rb") as file:
        rows, width = struct.unpack("<II", file.read(8))
    if crop := CROP.search(path.name):  # its header may still be that of the whole set
        rows = min(rows, int(crop[1]))
    if (size := path.stat().st_size) != (needed := 8 + rows * width * dtype.itemsize):
        raise UserError(
            f"{path} is truncated or is not a {path.suffix} file: it has {size:,} bytes, and its header's {rows:,} x "
            f"{width:,} numbers take {needed:,}. Copy it again or, if it was cut on purpose, correct its first 4 bytes."
        )
    return Source(FileMatrix(path.absolute(), (rows, width), dtype, 8))


def open_raw(path: Path, config: DataConfig) -> Source:
    if config.dtype is None or config.width is None:
        raise UserError(
            f"If {path} is binary with no header, give both data.dtype and data.width, such as data.dtype=float32 "
            "data.width=768. Otherwise give it its format's ending, such as .fbin or .pt."
        )
    width, bfloat = require_whole("data.width", config.width, 1), str(config.dtype) == "bfloat16"
    try:
        dtype = np.dtype("<u2" if bfloat else config.dtype)
    except (TypeError, ValueError, SyntaxError):
        dtype = np.dtype(object)
    if dtype.kind not in "biuf" or config.dtype in ("float", "int"):  # C and NumPy differ on their sizes
        raise UserError(f"data.dtype must be such as float32, float16, bfloat16, uint8 or >f8, not {config.dtype!r}.")
    rows, spare = divmod(size := path.stat().st_size, width * dtype.itemsize)
    if spare:
        raise UserError(
            f"{path} has {size:,} bytes, which are not whole rows of {width:,} {config.dtype} numbers. "
            "Check data.dtype and data.width, and that it is not truncated and has no header."
        )
    matrix = FileMatrix(path.absolute(), (rows, width), dtype)
    return Source(DerivedMatrix(matrix, _from_bfloat16, matrix.shape, np.dtype(np.float32)) if bfloat else matrix)


def _from_bfloat16(bits: np.ndarray) -> np.ndarray:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def open_vecs(path: Path, config: DataConfig) -> Source:
    dtype = np.dtype(VECS_DTYPES[path.suffix.lower()])
    with path.open("rb") as file:
        width = int.from_bytes(file.read(4), "little", signed=True)
    size, row_bytes = path.stat().st_size, 4 + width * dtype.itemsize
    if width < 1 or size % row_bytes:
        raise damaged(path, f"a {path.suffix} file", f"{size:,} bytes are not whole rows of {width:,} numbers")
    rows = size // row_bytes
    records = FileMatrix(path.absolute(), (rows, row_bytes // dtype.itemsize), dtype)
    matrix = DerivedMatrix(records, partial(_without_lengths, path), (rows, width), dtype)
    matrix.read(np.array([rows - 1]), np.array([rows]))  # a change of width on the way shows in the last row
    return Source(matrix)


def _without_lengths(path: Path, records: np.ndarray) -> np.ndarray:
    """Each record starts with its length, as an int32."""
    lengths, rows = np.hsplit(records, [4 // records.itemsize])
    if (lengths.view("<i4") != rows.shape[1]).any():
        raise damaged(path, f"a {path.suffix} file", f"it mixes widths: the first row has {rows.shape[1]} numbers")
    return rows


@dataclass(frozen=True)
class FortranMatrix:
    """Columns stored one after another. A system call per cell would be too slow, so they are read by the page."""

    cells: Matrix
    shape: tuple[int, int]
    dtype: np.dtype

    def read(self, starts: np.ndarray, stops: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        wanted, height = positions(starts, stops), self.shape[0]
        rows = np.empty((len(wanted), self.shape[1]), self.dtype, order="F")
        gaps = np.diff(wanted, prepend=wanted[:1])
        cuts = np.flatnonzero(np.diff(np.cumsum(gaps.clip(0, PAGE_VALUES)) // (PAGES_AT_ONCE * PAGE_VALUES))) + 1
        for part, target in zip(np.split(wanted, cuts), np.split(rows, cuts), strict=True):
            apart = np.diff(part, prepend=-np.inf, append=np.inf) > PAGE_VALUES
            firsts, ends = part[apart[:-1]], part[apart[1:]] + 1
            picks = np.searchsorted(positions(firsts, ends), part)
            for column in range(self.shape[1]):
                target[:, column] = self.cells.read(firsts + column * height, ends + column * height)[picks, 0]
        return rows
