"""A command's `out`: files get there whole and durably, and replace only what an earlier command put there."""

import hashlib
import math
import os
import shutil
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import starmap
from pathlib import Path

from kmeans_lit.config import LEDGER
from kmeans_lit.errors import UserError
from kmeans_lit.io.remote import Url

PRIVATE = Path(LEDGER).parent.name  # holds the lock, the ledger and results in the making
LOCK = f"{PRIVATE}/lock"
LOGS = "logs"
JOB_FOLDERS = "k-*"  # of a sweep
_COPYING_SECONDS = 2  # a copy of a folder gets its files in any order


class Folder:
    """A file is ours to replace if the ledger has its name and checksum, which are entered before it is published."""

    def __init__(self, path: Path) -> None:
        self.path, self._ledger, self._staging = path, path / LEDGER, path / PRIVATE / "staging"
        self.local = path  # where Lightning may keep its logs, within `keeping_logs`
        self.protect([])
        self._adopted = ""  # entries that go into the ledger with the first file that is written

    @property
    def has_ledger(self) -> bool:
        return self._ledger.exists()

    @contextmanager
    def keeping_logs(self) -> Iterator[None]:
        """Loggers make their own files, so it is their folder that is as private as the inputs."""
        with removing_if_empty(self.path / LOGS):
            with suppress(FileExistsError):
                mode = self._mode_in(self.path)
                (self.path / LOGS).mkdir(mode | (mode & 0o444) >> 2)  # whoever may read may enter
            yield

    def protect(self, inputs: Iterable[Path]) -> None:
        """Never replace these, even if they are ours, and make no file that is more readable than they are."""
        inputs = list(inputs)
        local = [file.resolve() for file in inputs if not isinstance(file, Url)]
        places = {place for file in local for place in (file, *file.parents)}
        self._inputs = {place: place.stat() for place in places}  # with the folders above, which may shut readers out
        self._remote_inputs = {str(file) for file in inputs if isinstance(file, Url)}

    def adopt(self, names: Iterable[str], last: Path | None = None) -> None:
        """In a folder without a ledger, count these files as ours, unless they changed after the file `last`."""
        until = last.stat().st_mtime + _COPYING_SECONDS if last else math.inf
        for name in names:
            if (file := self.path / name).is_file() and file.stat().st_mtime <= until:
                self._adopted += ledger_line(name, file)

    def present(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if os.path.lexists(self.path / name)]

    def require_free(self, names: Iterable[str]) -> None:
        names = list(names)
        for folder in {(self.path / name).parent for name in names}:
            require_writable(folder)
        for name in self.present(names):
            if reason := self._reason_to_keep(name):
                raise UserError(
                    f"{self.path / name} would be replaced, but {reason}. Move it elsewhere, or choose another out."
                )

    @contextmanager
    def staging(self, leader: bool = True) -> Iterator[Path]:
        """Yield where results are made, so that `out` never holds half of one. The leader clears it away."""
        with ExitStack() as afterwards:
            if leader:
                afterwards.enter_context(removing_if_empty(self._staging))
                afterwards.callback(shutil.rmtree, self._staging, ignore_errors=True)
            yield self._staging

    def stage(self, names: Iterable[str]) -> None:
        """Make the files to write to, so that they have their permissions before they have any content."""
        shutil.rmtree(self._staging, ignore_errors=True)  # left by a killed run
        with writing_to(self.path):
            for name in names:
                self._create(self._staging / name)

    def publish(self, names: Iterable[str]) -> None:
        self._put({name: self._staging / name for name in names})

    def write(self, name: str, contents: memoryview) -> None:
        staged = (self.path / name).with_name(f"{PRIVATE}-writing")  # a subfolder may be a link to another disk
        try:
            staged.unlink(missing_ok=True)
            self._create(staged)
            staged.write_bytes(contents)
            self._put({name: staged})
        finally:
            staged.unlink(missing_ok=True)

    def remove_if_ours(self, name: str) -> None:
        if not self._reason_to_keep(name):
            (self.path / name).unlink()

    def _reason_to_keep(self, name: str) -> str | None:
        if self._is_input(self.path / name):
            return "it is an input of this command"
        return None if self.is_ours(name) else "kmeans_lit did not write it, or it has been changed since"

    def _is_input(self, file: Path) -> bool:
        return file.is_file() and any(os.path.samestat(file.stat(), status) for status in self._inputs.values())

    def is_ours(self, name: str) -> bool:
        file, entries = self.path / name, self._read_ledger() + self._adopted
        return bool(entries) and file.is_file() and not file.is_symlink() and ledger_line(name, file) in entries

    def _read_ledger(self) -> str:
        with suppress(FileNotFoundError, NotADirectoryError):
            return self._ledger.read_text()
        return ""

    def _new_entries(self, staged: dict[str, Path]) -> str:
        adopted, self._adopted = self._adopted, ""
        return adopted + "".join(starmap(ledger_line, staged.items()))

    def _put(self, staged: dict[str, Path]) -> None:
        """Move files into place. The last one shows that all are there, so an older file of its name goes first."""
        self._ledger.touch(self._mode_in(self._ledger.parent))
        with self._ledger.open("a") as ledger:
            ledger.write(self._new_entries(staged))
        for file in (self._ledger, *staged.values()):
            _sync(file)
        *rest, last = staged
        self.require_free(staged)
        if rest:
            (self.path / last).unlink(missing_ok=True)
        for name, file in staged.items():
            (self.path / name).parent.mkdir(exist_ok=True)
            if not _link(file, self.path / name):
                self.require_free([name])
                file.replace(self.path / name)
            _sync((self.path / name).parent)

    def _create(self, file: Path) -> None:
        file.touch(self._mode_in(file.parent), exist_ok=False)

    def _mode_in(self, folder: Path) -> int:
        """Make the folder, and return the widest mode with which a file in it has no reader that an input lacks."""
        folder.mkdir(parents=True, exist_ok=True)
        status, shared = folder.stat(), {folder.resolve(), *folder.resolve().parents}
        group = status.st_gid if status.st_mode & stat.S_ISGID or sys.platform != "linux" else os.getegid()
        guards = self._inputs.keys() - shared  # a folder that is above the file too guards both alike
        mode = min((_mode_like(self._inputs[place], group) for place in guards), default=0o666)
        # A store does not say who may read.
        if self._remote_inputs or (mode == 0o660 and any(map(_has_acl, [folder, *guards]))):
            return 0o600
        return mode


def require_writable(folder: Path) -> None:
    if isinstance(folder, Url):  # only a write can tell, and the lock's comes first
        return
    nearest = next(place for place in (folder, *folder.absolute().parents) if os.path.lexists(place))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise UserError(f"Cannot write to {folder}: {nearest} is not a writable folder. Choose another out.")


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Name the folder and the cause when the disk is full or refuses."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write to {folder}: {error.strerror or error}. Free space or choose another out."
        ) from None


@contextmanager
def removing_if_empty(folder: Path) -> Iterator[None]:
    """Remove `folder`, and those above it, if the block made them and left them empty."""
    absent = [place for place in (folder.resolve(), *folder.resolve().parents) if not place.exists()]
    try:
        yield
    finally:
        for place in absent:
            with suppress(OSError):
                place.rmdir()


def _mode_like(status: os.stat_result, group: int) -> int:
    """Return the widest mode with which a file of `group` has no reader that the file or folder of `status` lacks."""
    for_group, for_all = (stat.S_IXGRP, stat.S_IXOTH) if stat.S_ISDIR(status.st_mode) else (stat.S_IRGRP, stat.S_IROTH)
    if status.st_mode & for_group and status.st_mode & for_all:
        return 0o666
    return 0o660 if status.st_mode & for_group and status.st_gid == group else 0o600


def _has_acl(place: Path) -> bool:
    """With an access control list, the group's bits are those of the users that it names."""
    with suppress(OSError):
        return sys.platform == "linux" and any("acl" in name for name in os.listxattr(place))
    return False


def ledger_line(name: str, file: Path) -> str:
    with file.open("rb") as contents:
        return f"{hashlib.file_digest(contents, 'sha256').hexdigest()}  {name}\n"


def _link(source: Path, target: Path) -> bool:
    """Try a hard link, which unlike a rename cannot replace a file that has just appeared."""
    with suppress(OSError):
        target.hardlink_to(source)
        return True
    return False


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
