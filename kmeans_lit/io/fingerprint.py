"""Identify an input by a sample of its bytes."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from kmeans_lit.io.remote.store import AT_ONCE, several_at_a_time
from kmeans_lit.io.remote.urls import is_streamed

SAMPLE_BYTES = 16 << 20
PIECE_BYTES = 64 << 10


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def content_digest(files: Sequence[Path]) -> str:
    """Hash the sizes and evenly spread pieces of the files, which is all of a small input."""
    pieces = max(3, SAMPLE_BYTES // PIECE_BYTES // len(files))
    content, at_once = hashlib.sha256(), AT_ONCE if is_streamed(files[0]) else 1
    places = [(file, start) for file in files for start in _starts(file.stat().st_size, pieces)]
    for first in range(0, len(places), AT_ONCE):
        for piece in several_at_a_time(_piece, places[first : first + AT_ONCE], at_once):
            content.update(piece)
    return content.hexdigest()


def _starts(size: int, pieces: int) -> list[int | None]:
    """None stands for the size itself."""
    starts = np.linspace(0, max(0, size - PIECE_BYTES), min(pieces, size // PIECE_BYTES + 1), dtype=np.int64)
    return [None, *starts.tolist()]


def _piece(place: tuple[Path, int | None]) -> bytes:
    file, start = place
    if start is None:
        return file.stat().st_size.to_bytes(8)
    with file.open("rb") as stream:
        stream.seek(start)
        return stream.read(PIECE_BYTES)
