"""Rows of numbers that can be read by position, wherever they are stored."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from kmeans_lit.errors import UserError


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
        if self.array.flags.c_contiguous:  # `take` is much faster on narrow rows, but copies any other array whole
            return self.array.take(positions(starts, stops), axis=0)
        return self.array[positions(starts, stops)]


@dataclass(frozen=True)
class FileMatrix:
    """Rows stored one after another in a binary file. Mapping the file instead would count as resident memory."""

    path: Path
    shape: tuple[int, int]
    dtype: np.dtype
    offset: int = 0

    def read(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        rows = np.empty((int((stops - starts).sum()), self.shape[1]), self.dtype)
        row_bytes = self.shape[1] * self.dtype.itemsize
        unfilled = rows.reshape(-1).view(np.uint8).data
        with self.path.open("rb", buffering=0) as file:
            for start, stop in zip((starts * row_bytes).tolist(), (stops * row_bytes).tolist(), strict=True):
                while start < stop:  # one call moves at most 2 GB
                    got = os.preadv(file.fileno(), [unfilled[: stop - start]], self.offset + start)
                    if not got:
                        raise UserError(f"{self.path} became shorter while it was being read.")
                    start, unfilled = start + got, unfilled[got:]
        return rows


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
