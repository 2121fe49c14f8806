"""Notice that files have changed: by their stamps while they are read, and by a sample of their bytes between runs."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from kmeans_lit.errors import StoreError, UserError
from kmeans_lit.io.remote import CHANGED, Url

SAMPLE_BYTES = 16 << 20
PIECE_BYTES = 64 << 10


def stamp(file: Path) -> tuple:
    """Return values that every write changes, even one that restores the size and the modification time."""
    if isinstance(file, Url):
        return file.version
    status = file.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@contextmanager
def reporting_os_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot read {error.filename or 'the input'}: {error.strerror or error}.") from error


def _store_error_behind(error: BaseException | None) -> StoreError | None:
    return error if error is None or isinstance(error, StoreError) else _store_error_behind(error.__context__)


class FileStamps:
    """The stamps of some files at one moment, against which later reads are checked."""

    def __init__(self, *files: Path) -> None:
        self.files = [file.absolute() for file in files]
        self.values = [stamp(file) for file in files]

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Raise after the block if a file has changed. That replaces any other error, since it is the likely cause."""
        with reporting_os_errors():
            try:
                yield
            except Exception as error:
                if failure := _store_error_behind(error):  # which a reader may have taken for damage
                    raise failure from None
                self._check()
                raise
            self._check()

    def _check(self) -> None:
        for file, before in zip(self.files, self.values, strict=True):
            # A copy of a remote file never changes, and a read from the store checks for itself.
            if not isinstance(file, Url) and (not file.exists() or stamp(file) != before):
                raise UserError(CHANGED.format(file))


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
