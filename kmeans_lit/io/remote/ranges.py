"""Read parts of a remote file. A request's wait costs as much as many bytes, so requests are few and side by side."""

import io
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from kmeans_lit.io.remote.store import several_at_a_time

PIECE_BYTES = 8 << 20  # the most that one request asks for
GAP_BYTES = 256 << 10  # ranges that are nearer than this share a request
FIRST_BYTES, AHEAD_BYTES = 64 << 10, 64 << 20  # how far a stream reads ahead at first, and at most
HELD_BYTES = 128 << 20

Part = tuple[int, int, int]  # where it starts and ends in the file, and where it goes in the result


def read_ranges(
    read: Callable[[int, int], bytes], firsts: list[int], lengths: list[int], out: memoryview, at_once: int
) -> None:
    """Fill `out` with the ranges, which ascend. `read` makes one request."""

    def fill(parts: list[Part]) -> None:
        top = parts[0][0]
        found = memoryview(read(top, parts[-1][1]))
        for first, end, place in parts:
            out[place : place + end - first] = found[first - top : end - top]

    several_at_a_time(fill, _requests(firsts, lengths), at_once)


def _requests(firsts: list[int], lengths: list[int]) -> Iterator[list[Part]]:
    parts: list[Part] = []
    place = 0
    for start, length in zip(firsts, lengths, strict=True):
        for first in range(start, start + length, PIECE_BYTES):
            end = min(first + PIECE_BYTES, start + length)
            if parts and (first - parts[-1][1] > GAP_BYTES or end - parts[0][0] > PIECE_BYTES):
                yield parts
                parts = []
            parts.append((first, end, place))
            place += end - first
    if parts:
        yield parts


class _Fetched(NamedTuple):
    kept: memoryview  # the end of what was fetched, or all of it
    length: int


class RangeStream(io.RawIOBase):
    """A file to read and seek in. It reads ever further ahead wherever reading goes on, as in a table's columns."""

    def __init__(self, size: int, fill: Callable[[list[int], list[int], memoryview], None], ahead: int = 0) -> None:
        self.size, self.fill, self.ahead, self.place = size, fill, ahead or AHEAD_BYTES, 0
        self.held: dict[int, _Fetched] = {}  # by where they end, oldest first

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (place := offset + (0, self.place, self.size)[whence]) < 0:
            raise OSError("The file is shorter than its format allows")
        self.place = place
        return place

    def readall(self) -> bytes:
        return self.read(max(0, self.size - self.place)) or b""

    def readinto(self, buffer: Any) -> int:
        unfilled, top = memoryview(buffer).cast("B")[: max(0, self.size - self.place)], self.place
        while unfilled:
            holding = (end for end, (kept, _) in self.held.items() if 0 < end - self.place <= len(kept))
            kept, length = self.held[end := next(holding, None) or self._fetch(len(unfilled))]
            found = kept[self.place - end :][: len(unfilled)]
            unfilled[: len(found)] = found
            unfilled, self.place = unfilled[len(found) :], self.place + len(found)
            if end - self.place <= FIRST_BYTES and len(kept) > 4 * FIRST_BYTES:  # the caller has its own copy now
                self.held[end] = _Fetched(memoryview(bytes(kept[-FIRST_BYTES:])), length)
        return self.place - top

    def _fetch(self, wanted: int) -> int:
        """Take a little more than is `wanted`, since a buffered reader asks for the last bytes apart."""
        before = self.held.pop(self.place).length if self.place in self.held else 0
        length = min(max(wanted + FIRST_BYTES, min(2 * before, self.ahead)), AHEAD_BYTES, self.size - self.place)
        while sum(len(kept) for kept, _ in self.held.values()) + length > HELD_BYTES:
            del self.held[next(iter(self.held))]
        self.fill([self.place], [length], found := memoryview(bytearray(length)))
        self.held[self.place + length] = _Fetched(found, length)
        return self.place + length
