"""Rows of numbers that can be read by position, wherever they are stored."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from io import FileIO
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from kmeans_lit.errors import UserError
from kmeans_lit.io.changes import FileStamps
from kmeans_lit.io.remote import Url
from kmeans_lit.io.remote.store import several_at_a_time

LONG_RANGE = 2**10  # values; ranges this long are copied whole, and shorter ones row by row
MANY_RANGES = 512  # of a file, in one read
STREAMED_AT_ONCE = 16  # shards
SMALL_BYTES = 2**28  # binary files of this size in all are read once, on opening


class Matrix(Protocol):
    """N x D numbers. A matrix pickles, and may be read from a thread or a forked worker."""

    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def read(self, starts: np.ndarray, stops: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """Return the rows of the given ranges, which ascend and do not overlap. The caller only reads the result.

        `out` is a contiguous buffer like the result, which a matrix fills and returns where that saves a copy.
        """
        ...


def nonzeros_of(matrix: Matrix) -> int | None:
    """Return the entries that a sparse matrix stores, or None for a dense one. Sparse rows are read as CSR arrays."""
    return getattr(matrix, "nonzeros", None)


def positions(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Return the position of every row in the given ranges."""
    lengths = stops - starts
    return np.repeat(stops - np.cumsum(lengths), lengths) + np.arange(lengths.sum())


def in_blocks(matrix: Matrix, cells: int = 1 << 20) -> Iterator[np.ndarray]:
    """Yield all rows in order, about `cells` values at a time."""
    rows, step = matrix.shape[0], max(1, cells // matrix.shape[1])
    for start in range(0, rows, step):
        yield matrix.read(np.array([start]), np.array([min(rows, start + step)]))


class ArrayMatrix:
    """Rows in memory."""

    def __init__(self, array: np.ndarray) -> None:
        self.array, self.dtype = array, array.dtype
        self.shape: tuple[int, int] = array.shape
        self._gathers_in_threads = array.flags.carray and array.dtype in (np.float16, np.float32, np.float64)

    def read(self, starts: np.ndarray, stops: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        if len(starts) == 1 and out is None:
            return self.array[starts[0] : stops[0]]
        if self._gathers_in_threads and (stops - starts).sum() * self.shape[1] >= LONG_RANGE**2:
            import torch

            places = torch.from_numpy(positions(starts, stops))
            out = np.empty((len(places), self.shape[1]), self.dtype) if out is None else out
            torch.index_select(torch.from_numpy(self.array), 0, places, out=torch.from_numpy(out))
            return out
        if len(starts) and (stops[0] - starts[0]) * self.array.shape[1] >= LONG_RANGE:
            return np.concatenate([self.array[start:stop] for start, stop in zip(starts, stops, strict=True)], out=out)
        if self.array.flags.c_contiguous:  # `take` is much faster on narrow rows, but copies any other array whole
            return self.array.take(positions(starts, stops), axis=0, out=out, mode="clip")  # "raise" copies twice
        return self.array[positions(starts, stops)]


class FileMatrix:
    """Rows stored one after another in a file. It is not mapped, since truncating a mapped file kills the process."""

    def __init__(self, path: Path, shape: tuple[int, int], dtype: np.dtype, offset: int = 0, lease: Any = None) -> None:
        self.path, self.shape, self.dtype, self.offset = path, shape, dtype, offset
        self.stamps, self.lease = FileStamps(path), lease  # which keeps a file in the cache

    def read(self, starts: np.ndarray, stops: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        row_bytes = self.shape[1] * self.dtype.itemsize
        firsts, lengths = self.offset + starts * row_bytes, (stops - starts) * row_bytes
        rows = np.empty(((stops - starts).sum(), self.shape[1]), self.dtype) if out is None else out
        unfilled = rows.reshape(-1).view(np.uint8).data
        if isinstance(self.path, Url) and self.path.copy is None:
            self.path.read_ranges(firsts.tolist(), lengths.tolist(), unfilled)
            return rows
        with self.stamps.reading(), self.path.open("rb", buffering=0) as file:
            done = 0
            if len(firsts) >= MANY_RANGES and os.name == "posix" and isinstance(file, FileIO):
                from kmeans_lit.io.scattered import read_whole_ranges

                done = read_whole_ranges(file.fileno(), firsts, lengths, rows.ctypes.data)
            unfilled = unfilled[lengths[:done].sum() :]
            for first, length in zip(firsts[done:].tolist(), lengths[done:].tolist(), strict=True):
                file.seek(first)
                while length:  # one call moves at most 2 GB
                    if not (got := file.readinto(unfilled[:length])):
                        raise UserError(f"{self.path} became shorter while it was being read.")
                    length, unfilled = length - got, unfilled[got:]
        return rows


@dataclass(frozen=True)
class DerivedMatrix:
    """The rows of another matrix, converted as they are read."""

    stored: Matrix
    convert: Callable[[np.ndarray], np.ndarray]
    shape: tuple[int, int]
    dtype: np.dtype

    def read(self, starts: np.ndarray, stops: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        return self.convert(self.stored.read(starts, stops))


def loaded_if_small(matrix: Matrix) -> Matrix:
    if not 0 < matrix.shape[0] * matrix.shape[1] * matrix.dtype.itemsize <= SMALL_BYTES:
        return matrix
    return ArrayMatrix(np.ascontiguousarray(matrix.read(np.array([0]), np.array([matrix.shape[0]]))))


class StackedMatrix:
    """Shards of equal width, one below another."""

    def __init__(self, shards: Sequence[Matrix], streamed: bool = False) -> None:
        """Shards that are `streamed` from a store are read side by side, since each mostly waits."""
        self.shards, self.at_once = shards, STREAMED_AT_ONCE if streamed else 1
        self.edges = np.cumsum([0, *(shard.shape[0] for shard in shards)])
        self.shape = int(self.edges[-1]), shards[0].shape[1]
        self.dtype = np.result_type(*{shard.dtype for shard in shards})

    def read(self, starts: np.ndarray, stops: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        rows = np.empty(((stops - starts).sum(), self.shape[1]), self.dtype) if out is None else out
        unfilled, reads = rows, []
        for shard, inside in self.by_shard(starts, stops):
            part, unfilled = np.split(unfilled, [(inside[1] - inside[0]).sum()])
            reads.append((shard, inside, part))
        several_at_a_time(self._fill, reads, self.at_once)
        return rows

    def by_shard(self, starts: np.ndarray, stops: np.ndarray) -> Iterator[tuple[Matrix, tuple[np.ndarray, np.ndarray]]]:
        """Yield the shards that the ranges touch, each with its own part of them."""
        firsts = np.searchsorted(stops, self.edges[:-1], side="right")
        lasts = np.searchsorted(starts, self.edges[1:])
        for number in np.flatnonzero(firsts < lasts).tolist():
            (top, bottom), ranges = self.edges[number : number + 2], slice(firsts[number], lasts[number])
            yield self.shards[number], (starts[ranges].clip(top) - top, stops[ranges].clip(0, bottom) - top)

    def _fill(self, read: tuple[Matrix, tuple[np.ndarray, np.ndarray], np.ndarray]) -> None:
        shard, inside, part = read
        if (found := shard.read(*inside, part if shard.dtype == self.dtype else None)) is not part:
            part[:] = found
