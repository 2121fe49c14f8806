"""An `out` in a store. Files are made in a scratch folder on the local disk, and each appears in the store whole."""

import os
import shutil
import socket
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from operator import call
from pathlib import Path
from typing import Any

from kmeans_lit.errors import StoreError, StoreOutage, StoreRefusal, UserError
from kmeans_lit.io.cache import is_idle, locked
from kmeans_lit.io.remote import Url
from kmeans_lit.io.remote.store import several_at_a_time
from kmeans_lit.runs.folder import LOGS, Folder, ledger_line

UPLOADS_AT_ONCE = 4  # a store's package sends the parts of each side by side, and holds them in memory


def folder_at(path: Path) -> Folder:
    return BucketFolder(path) if isinstance(path, Url) else Folder(path)


class BucketFolder(Folder):
    path: Any
    _ledger: Any

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.local = (kept := ExitStack()).enter_context(scratch_folder())
        weakref.finalize(self, kept.close)
        self._staging = self.local / "staging"
        self._staging.mkdir()  # each process has its own
        self._ours: dict[str, tuple] = {}  # versions that are known to be ours, and need not be read back

    @contextmanager
    def keeping_logs(self) -> Iterator[None]:
        """A store cannot append, so the logs go there whole: after each checkpoint, and when training ends."""
        try:
            yield
        except BaseException as error:
            if not isinstance(error, StoreOutage):
                with suppress(StoreError):
                    self._upload_logs()
            raise
        self._upload_logs()

    def present(self, names: Iterable[str]) -> list[str]:
        names, _ = list(names), self._entries  # read before training, for `_put` to compare
        listed = set().union(*several_at_a_time(Url.iterdir, {(self.path / name).parent for name in names}))
        return [name for name in names if self.path / name in listed]

    def write(self, name: str, contents: memoryview) -> None:
        (staged := self.local / "writing").write_bytes(contents)
        self._put({name: staged})
        staged.unlink()
        self._ours[name], _ = several_at_a_time(call, [lambda: (self.path / name).version, self._upload_logs])

    def _is_input(self, file: Path) -> bool:
        return str(file) in self._remote_inputs

    def is_ours(self, name: str) -> bool:
        with suppress(FileNotFoundError):
            file, entries = (self.path / name).described(), self._entries + self._adopted
            listed = file.is_file() and f"  {name}\n" in entries
            if listed and (file.version == self._ours.get(name) or ledger_line(name, file) in entries):
                self._ours[name] = file.version
                return True
        return False

    @cached_property
    def _entries(self) -> str:
        return self._read_ledger()

    def _put(self, staged: dict[str, Path]) -> None:
        ledger, taken = several_at_a_time(call, [self._read_ledger, partial(self.present, staged)])
        if ledger != self._entries:  # this process stood still for so long that it lost the lock
            raise UserError(f"Another command has taken over {self.path}, so this one ends.")
        self.require_free(taken)
        self._entries += self._new_entries(staged)
        self._ledger.write_text(self._entries)
        *rest, last = staged
        if rest and last in taken:
            (self.path / last).unlink()
            taken.remove(last)
        for names in (rest, [last]):
            several_at_a_time(lambda name: self._upload(name, staged[name], name in taken), names, UPLOADS_AT_ONCE)

    def _upload(self, name: str, file: Path, taken: bool) -> None:
        target = self.path / name
        try:
            target.upload(file, new=not taken)
        except StoreRefusal:  # a file has just appeared, perhaps from an attempt whose answer was lost
            self.require_free([name])
            target.upload(file)

    @cached_property
    def _logs(self) -> Url:
        numbers = [folder.name.removeprefix("version_") for folder in (self.path / LOGS).iterdir()]
        return self.path / LOGS / f"version_{max(map(int, filter(str.isdecimal, numbers)), default=-1) + 1}"

    def _upload_logs(self) -> None:
        for version in self.local.glob(f"{LOGS}/version_*"):
            for file in filter(Path.is_file, version.rglob("*")):
                (self._logs / file.relative_to(version)).upload(file)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yield a private folder under TMPDIR, and remove any that a killed command has left there."""
    prefix = f"kmeans-lit-{socket.gethostname()}-"  # nodes that share a TMPDIR may not see each other's locks
    for lease in Path(tempfile.gettempdir()).glob(f"{prefix}????????/lease"):
        with suppress(OSError):
            if lease.parent.lstat().st_uid == os.getuid() and is_idle(lease.parent):
                shutil.rmtree(lease.parent)
    with ExitStack() as held:
        folder = Path(held.enter_context(tempfile.TemporaryDirectory(prefix=prefix, ignore_cleanup_errors=True)))
        with suppress(OSError):  # not every file system has locks
            held.enter_context(locked(folder / "new"))
            (folder / "new").rename(folder / "lease")  # so that it is never seen unlocked
        yield folder
