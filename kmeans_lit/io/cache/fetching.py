"""Copy remote inputs into the cache, once for all passes, processes, jobs and runs.

An input has one entry, where a copy is named after its file's version. So only what changes is fetched again.
"""

import hashlib
import os
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path
from threading import Lock

from kmeans_lit.config import DataConfig
from kmeans_lit.errors import UserError
from kmeans_lit.io.cache import MANIFEST, TURNED_OFF, InputRecord, Lease, cache_folder, locked, make_room, open_private
from kmeans_lit.io.changes import digest
from kmeans_lit.io.remote import Url
from kmeans_lit.io.remote.store import PIECE_BYTES, several_at_a_time
from kmeans_lit.progress import progress_bar


def fetched(root: Path, files: list, config: DataConfig, progress: bool = False) -> tuple[list, list[str]]:
    """Return the `files` of the input at `root`, now reading from local copies, or a note if there is no room."""
    if not isinstance(root, Url):
        return files, []
    files, cache = [file.described() for file in files], cache_folder(config)
    names = [digest(_identity(file), file.version) + ".bin" for file in files]
    try:
        if not config.cache_gb:
            raise OSError(TURNED_OFF)
        origin = InputRecord(label := f"copy of {root}", {label: digest(_identity(root))})
        lease = Lease(cache, digest("copy", _identity(root)), origin, keep=names)
        copies = [replace(file, copy=lease.folder / name, lease=lease) for file, name in zip(files, names, strict=True)]
        with locked(lease.folder / "writer"):  # of the processes that ask at once, one fetches and the others wait
            if missing := [file for file in copies if not Path(file).exists()]:
                for unfinished in lease.folder.glob("*.part.bin"):
                    unfinished.unlink()
                make_room(cache, config.cache_gb * 1e9, sum(file.version[0] or 0 for file in missing))
                os.close(open_private(lease.folder / MANIFEST))  # each copy is whole, so any of them is worth keeping
                _download(missing, progress)
        return copies, []
    except OSError as error:
        if error.filename in map(str, files):  # it is gone from the store
            raise
        if any(file.version[0] is None for file in files):
            raise UserError(f"{root} has no known size, so it needs room in {cache}: {error}.") from None
        reason = error.strerror or error
        return files, [f"{root} is not copied to {cache} ({reason}), so it is read from the store as it is needed."]


def _identity(url: Url) -> str:
    """Keep the query, which may choose the file. Drop the password: a weak one could be found from its digest."""
    return re.sub(r"(://[^/:@]*):[^/]*@", r"\1@", url.address)


def _download(files: list[Url], progress: bool) -> None:
    # Many web servers know no ranges, or no size.
    pieces = [
        (file, top) for file in files for top in range(0, 1 if file.is_web else file.version[0] or 1, PIECE_BYTES)
    ]
    left, counting = Counter(file for file, _ in pieces), Lock()

    def fetch(piece: tuple[Url, int]) -> None:
        (file, top), size = piece, piece[0].version[0]
        partial, end, content = Path(file).with_suffix(".part.bin"), size or 0, b""
        with os.fdopen(open_private(partial), "r+b") as target:
            if file.is_web:
                file.download(partial)
            elif size:
                target.seek(top)
                target.write(content := file.read_range(top, end := min(size, top + PIECE_BYTES)))
        with counting:
            left[file] -= 1
            bar.update(end - top)
            if left[file]:
                return
        # S3's ETag of a small file is its MD5, which spares a second request for each.
        if len(content) != size or hashlib.md5(content, usedforsecurity=False).hexdigest() != file.version[1]:
            file.require_unchanged()
        with partial.open("r+b") as target:
            os.fsync(target.fileno())
        partial.rename(file)  # which Windows refuses while it is open

    with progress_bar("Fetching", sum(file.version[0] or 0 for file in files), progress, "bytes") as bar:
        several_at_a_time(fetch, pieces, files[0].at_once)
