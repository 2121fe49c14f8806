"""Make sure that every read of a file sees what the first one saw."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kmeans_lit.errors import StoreError, UserError
from kmeans_lit.io.remote.urls import CHANGED, Url


def stamp(file: Path) -> tuple:
    """Return what any write changes, even one that restores the size and the modification time."""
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


class Snapshot:
    """The state of some files at one moment."""

    def __init__(self, *files: Path) -> None:
        self.files = [file.absolute() for file in files]
        self.stamps = [stamp(file) for file in files]

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Vouch for what is read inside. A change also overrules any error, since it is the likely cause."""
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
        for file, before in zip(self.files, self.stamps, strict=True):
            # A copy of a remote file never changes, and a read from the store checks for itself.
            if not isinstance(file, Url) and (not file.exists() or stamp(file) != before):
                raise UserError(CHANGED.format(file))
