"""Rows of numbers that can be read by position, wherever they are stored."""

import mmap
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from kmeans_lit.errors import UserError

LONG_RANGE = 2**10  # values; ranges this long are copied whole, and shorter ones row by row
MAPPED_BYTES = 2**22  # a range this long is mapped, which spares a copy


class Matrix(Protocol):
    """N x D numbers. A matrix pickles, and may be read from a thread or a forked worker."""

    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def read(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """Return the rows of the given ranges, which ascend and do not overlap. The caller only reads the result."""
        ...


def positions(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Return the position of every row in the given ranges."""
    lengths = stops - starts
    return np.repeat(stops - np.cumsum(lengths), lengths) + np.arange(lengths.sum())


@dataclass(frozen=True)
class ArrayMatrix:
    """Rows in memory."""

    array: np.ndarray

    @property
    def shape(self) -> tuple[int, int]:
        return self.array.shape[0], self.array.shape[1]

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    def read(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        if len(starts) == 1:
            return self.array[starts[0] : stops[0]]
        if len(starts) and (stops[0] - starts[0]) * self.array.shape[1] >= LONG_RANGE:
            return np.concatenate([self.array[start:stop] for start, stop in zip(starts, stops, strict=True)])
        if self.array.flags.c_contiguous:  # `take` is much faster on narrow rows, but copies any other array whole
            return self.array.take(positions(starts, stops), axis=0)
        return self.array[positions(starts, stops)]


@dataclass(frozen=True)
class FileMatrix:
    """Rows stored one after another in a binary file. Mapping all of it would count as resident memory."""

    path: Path
    shape: tuple[int, int]
    dtype: np.dtype
    offset: int = 0

    def read(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        row_bytes = self.shape[1] * self.dtype.itemsize
        firsts, lengths = (self.offset + starts * row_bytes).tolist(), ((stops - starts) * row_bytes).tolist()
        with self.path.open("rb", buffering=0) as file:
            if firsts and os.fstat(file.fileno()).st_size < firsts[-1] + lengths[-1]:
                raise self._shrunk()
            if len(firsts) == 1 and lengths[0] >= MAPPED_BYTES and firsts[0] % self.dtype.alignment == 0:
                contents = _mapped(file.fileno(), firsts[0], lengths[0])
            else:
                contents = self._gathered(file.fileno(), firsts, lengths)
        return contents.view(self.dtype).reshape(-1, self.shape[1])

    def _gathered(self, descriptor: int, firsts: list[int], lengths: list[int]) -> np.ndarray:
        contents = np.empty(sum(lengths), np.uint8)
        unfilled = contents.data
        for first, length in zip(firsts, lengths, strict=True):
            while length:  # one call moves at most 2 GB
                if not (got := os.preadv(descriptor, [unfilled[:length]], first)):
                    raise self._shrunk()
                first, length, unfilled = first + got, length - got, unfilled[got:]
        return contents

    def _shrunk(self) -> UserError:
        return UserError(f"{self.path} became shorter while it was being read.")


def _mapped(descriptor: int, first: int, length: int) -> np.ndarray:
    skip = first % mmap.ALLOCATIONGRANULARITY
    window = mmap.mmap(descriptor, skip + length, access=mmap.ACCESS_COPY, offset=first - skip)
    window.madvise(mmap.MADV_WILLNEED)  # the disk starts now, while the batch before is computed
    return np.frombuffer(window, np.uint8, offset=skip)


class StackedMatrix:
    """Shards of equal width, one below another."""

    def __init__(self, shards: Sequence[Matrix]) -> None:
        self.shards = shards
        self.edges = np.cumsum([0, *(shard.shape[0] for shard in shards)])
        self.shape = int(self.edges[-1]), shards[0].shape[1]
        self.dtype = np.result_type(*{shard.dtype for shard in shards})

    def read(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        firsts = np.searchsorted(stops, self.edges[:-1], side="right")
        lasts = np.searchsorted(starts, self.edges[1:])
        parts = []
        for shard in np.flatnonzero(firsts < lasts).tolist():
            top, bottom = self.edges[shard : shard + 2]
            ranges = slice(firsts[shard], lasts[shard])
            parts.append(self.shards[shard].read(starts[ranges].clip(top) - top, stops[ranges].clip(0, bottom) - top))
        if len(parts) == 1:
            return parts[0].astype(self.dtype, copy=False)
        return np.concatenate(parts or [np.empty((0, self.shape[1]), self.dtype)], dtype=self.dtype)
