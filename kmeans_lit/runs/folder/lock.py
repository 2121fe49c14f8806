"""Let one command at a time work in a folder.

On a disk these are POSIX record locks: they hold across NFS, end with their process, and do not pass to its forked
workers. A store cannot tell that a process has died, so there the lock is a file that its owner keeps renewing.
So it is on a disk without locks, as Lustre may be.
"""

import errno
import json
import os
import secrets
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, BinaryIO

from kmeans_lit.errors import StoreError, StoreOutage, StoreRefusal, UserError
from kmeans_lit.io.remote import Url
from kmeans_lit.runs.folder import JOB_FOLDERS, LOCK, PRIVATE, removing_if_empty, require_writable, writing_to

try:
    import fcntl
except ImportError:
    raise UserError(
        "The commands need POSIX file locks, permissions and signals, so on Windows run them under WSL. "
        "From Python, KMeansModule and the estimators work without it."
    ) from None

_FOLDER, _JOBS = 0, 1  # the bytes of the lock file which stand for the folder itself, and for those of a sweep's jobs

BUSY = "Another command is working in {}. Wait for it, or choose another out."
RENEW_SECONDS = 5
STALE_SECONDS = 30  # measured by whoever waits, so that no clocks need agree


def locking(out: Path, sweep: bool, in_sweep: bool = False) -> AbstractContextManager:
    """A job that is `in_sweep` takes its own folder, although its sweep holds the one above."""
    return _lock_bucket(out, sweep, in_sweep) if isinstance(out, Url) else _lock_folder(out, sweep, in_sweep)


@contextmanager
def _lock_folder(out: Path, sweep: bool, in_sweep: bool) -> Iterator[None]:
    require_writable(out)
    with removing_if_empty(out / PRIVATE), ExitStack() as held:
        try:
            held.enter_context(_take(out, [_FOLDER, _JOBS] if sweep else [_FOLDER]))
        except NotImplementedError:
            held.enter_context(_lock_bucket(Url("file://", str(out.resolve())), sweep, in_sweep))
        try:
            # A sweep and a run in one of its jobs' folders each lock before they look, so one must see the other.
            if not in_sweep and out.resolve().match(JOB_FOLDERS):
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
    with suppress(OSError, NotImplementedError), (folder / LOCK).open("rb") as file:
        _lock(file, fcntl.LOCK_SH, part, folder)


def _lock(file: BinaryIO, kind: int, part: int, folder: Path) -> None:
    try:
        fcntl.lockf(file, kind | fcntl.LOCK_NB, 1, part)
    except OSError as error:
        file.close()
        if error.errno in (errno.EACCES, errno.EAGAIN):
            raise UserError(BUSY.format(folder)) from None
        raise NotImplementedError("This file system has no locks") from None


@contextmanager
def _lock_bucket(out: Url, sweep: bool, in_sweep: bool) -> Iterator[None]:
    if out.is_web or out.head.startswith("hf:"):  # where each renewal of the lock would be a commit
        raise UserError(f"Cannot write to {out}: the web and the Hub are only read. Give out a folder or a bucket.")
    lock, ended = out / LOCK, threading.Event()
    me = {"machine": _machine(), "process": os.getpid(), "token": secrets.token_hex(8), "sweep": sweep}

    def is_mine() -> bool:
        return _owner(lock).get("token") == me["token"]

    def renew() -> None:
        while not ended.wait(RENEW_SECONDS):
            with suppress(StoreError, OSError):  # the run's own writes report it
                if is_mine():
                    lock.write_text(json.dumps(me | {"renewed": time.time()}))

    abandoned = _require_idle_bucket(out)
    try:
        with suppress(StoreRefusal):  # another was quicker, or the store cannot refuse to replace a file
            lock.write_text(json.dumps(me), new=not abandoned)
        if not _owner(lock):
            lock.write_text(json.dumps(me))
    except FileNotFoundError:
        raise UserError(f"Cannot write to {out}: there is no such bucket. Create it, or choose another out.") from None
    if not is_mine():
        raise UserError(BUSY.format(out))
    (renewer := threading.Thread(target=renew, daemon=True)).start()
    try:
        # A sweep and a run in one of its jobs' folders each lock before they look, so one must see the other.
        with suppress(StoreRefusal):  # the folder above may be closed to this user
            if not in_sweep and fnmatchcase(out.name, JOB_FOLDERS) and _owner(out.parent / LOCK).get("sweep"):
                _require_idle_bucket(out.parent)
        for job in out.glob(JOB_FOLDERS) if sweep else ():
            _require_idle_bucket(job)
        yield
    finally:
        ended.set()
        if not isinstance(sys.exception(), StoreOutage):  # a lock that is left goes stale
            renewer.join()
            with suppress(StoreError):
                if is_mine():
                    lock.unlink()


def _require_idle_bucket(folder: Url) -> bool:
    """Return whether a command that has died left its lock there."""
    first, until = _owner(folder / LOCK), time.monotonic() + STALE_SECONDS
    if first and not _has_died(first):
        print(f"{folder} is locked. Watching for up to {STALE_SECONDS} s whether its command lives.", file=sys.stderr)
    while first and not _has_died(first) and time.monotonic() < until:
        time.sleep(RENEW_SECONDS / 10)
        if not (now := _owner(folder / LOCK)):
            return False
        if now != first:
            raise UserError(BUSY.format(folder))
    return bool(first)


def _owner(lock: Url) -> dict[str, Any]:
    with suppress(FileNotFoundError, json.JSONDecodeError):
        return json.loads(lock.read_text())
    return {}


def _has_died(owner: dict[str, Any]) -> bool:
    try:
        if owner["machine"] == _machine():
            os.kill(owner["process"], 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


def _machine() -> str:
    """Name the set of processes that this one can see. Containers may share a host's name."""
    with suppress(OSError):
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {Path('/proc/self/ns/pid').readlink()}"
    return socket.gethostname()
