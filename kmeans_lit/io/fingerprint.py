"""Identify an input by a sample of its bytes."""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from kmeans_lit.io.changes import Snapshot

SAMPLE_BYTES = 16 << 20
PIECE_BYTES = 64 << 10


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def content_digest(files: Sequence[Path]) -> str:
    """Hash the sizes and evenly spread pieces of the files, which is all of a small input."""
    pieces = max(3, SAMPLE_BYTES // PIECE_BYTES // len(files))
    content = hashlib.sha256()
    for file in files:
        size = file.stat().st_size
        content.update(size.to_bytes(8))
        starts = np.linspace(0, max(0, size - PIECE_BYTES), min(pieces, size // PIECE_BYTES + 1), dtype=np.int64)
        with file.open("rb") as stream:
            for start in starts.tolist():
                stream.seek(start)
                content.update(stream.read(PIECE_BYTES))
    return content.hexdigest()


def files_fingerprint(snapshot: Snapshot, of_rows: Callable[[], str] | None = None) -> str:
    """Identify binary files, or the side files that go with the rows of another fingerprint."""
    with snapshot.reading():
        content = content_digest(snapshot.files)
    return digest(content) if of_rows is None else (rows := of_rows()) and digest(rows, content)
