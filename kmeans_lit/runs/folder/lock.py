"""One command at a time in a folder.

These are POSIX record locks: they hold across NFS, end with their process, and do not pass to its forked workers.
"""

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from kmeans_lit.io.remote.urls import Url
from kmeans_lit.runs.folder.bucket_lock import owning_bucket
from kmeans_lit.runs.folder.local import JOB_FOLDERS, LOCK, PRIVATE, busy, require_writable, tidily, writing_to

_FOLDER, _JOBS = 0, 1  # the bytes of the lock file which stand for the folder itself, and for those of a sweep's jobs


def owning(out: Path, sweep: bool) -> AbstractContextManager:
    return owning_bucket(out, sweep) if isinstance(out, Url) else _owning_folder(out, sweep)


@contextmanager
def _owning_folder(out: Path, sweep: bool) -> Iterator[None]:
    require_writable(out)
    with tidily(out / PRIVATE), _take(out, [_FOLDER, _JOBS] if sweep else [_FOLDER]):
        try:
            # A sweep and a run in one of its jobs' folders each lock before they look, so one must see the other.
            if out.resolve().match(JOB_FOLDERS):
                _require_idle(out.resolve().parent, _JOBS)
            for job in out.glob(JOB_FOLDERS) if sweep else ():
                _require_idle(job, _FOLDER)
            yield
        finally:
            (out / LOCK).unlink(missing_ok=True)


def _take(out: Path, parts: list[int]) -> BinaryIO:
    while True:  # a command that ends removes the file, perhaps just after it was opened here
        with writing_to(out), suppress(FileNotFoundError):
            (out / PRIVATE).mkdir(parents=True, exist_ok=True)
            file = (out / LOCK).open("ab")
            for part in parts:
                _lock(file, fcntl.LOCK_EX, part, out)
            if os.path.samestat(os.fstat(file.fileno()), (out / LOCK).stat()):
                return file


def _require_idle(folder: Path, part: int) -> None:
    with suppress(OSError), (folder / LOCK).open("rb") as file:
        _lock(file, fcntl.LOCK_SH, part, folder)


def _lock(file: BinaryIO, kind: int, part: int, folder: Path) -> None:
    try:
        fcntl.lockf(file, kind | fcntl.LOCK_NB, 1, part)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):  # any other means that the file system has no locks
            file.close()
            raise busy(folder) from None
