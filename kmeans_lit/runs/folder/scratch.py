"""A command's private folder under TMPDIR. One that a killed command has left goes when the next is made."""

import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from kmeans_lit.io.cache.folder import is_idle, locked


@contextmanager
def scratch_folder() -> Iterator[Path]:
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
