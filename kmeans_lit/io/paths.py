"""From `data.path` to the files it means."""

import glob
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fsspec.implementations.local import LocalFileSystem

from kmeans_lit.errors import UserError
from kmeans_lit.io.formats import BY_SUFFIX

NOT_A_SHARD = re.compile(r"[._]|~\$|readme|licen[cs]e", re.IGNORECASE)


def find_shards(path: str, side_files: Collection[Path]) -> tuple[list[Path], list[str]]:
    """Return the files that `path` means, in natural order, and notes on what was passed over."""
    root = Path(path).expanduser()
    if root.is_file():
        return [root], []
    if root.is_dir():
        entries = list(_folder_entries(root))
    elif root.exists():
        raise UserError(f"{root} is not a regular file, and the input is read more than once. Save it to a file.")
    else:
        base = next(parent for parent in root.parents if parent.is_dir())
        if not (entries := _glob(base, str(root.relative_to(base)))):
            raise UserError(f"No such file or folder: {root}. Check data.path.")

    side_files = {file.resolve() for file in side_files}
    entries = sorted((entry for entry in entries if entry.resolve() not in side_files), key=_natural_order)
    files = [entry for entry in entries if not entry.is_dir()]
    if root.is_dir():
        files = [file for file in files if file.suffix.lower() in BY_SUFFIX] or files
    if not files:
        raise UserError(f"{root} holds no data files. For files in subfolders, give data.path a glob: '**/*.npy'.")
    others = sorted(entry.name for entry in set(entries) - set(files))
    return files, [f"Not read as shards: {listing(others)}."] if others else []


def listing(names: list[str], most: int = 12) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


@contextmanager
def reporting_os_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot read {error.filename or 'the input'}: {error.strerror or error}.") from error


class _FileSystem(LocalFileSystem):
    def info(self, path: Any, **options: Any) -> dict[str, Any]:
        """Have a link to a folder entered, or a glob would miss the shards behind it."""
        return super().info(path, **options) | ({"type": "directory"} if Path(path).is_dir() else {})


def _folder_entries(folder: Path) -> Iterator[Path]:
    for entry in _glob(folder, "*"):
        if "=" in entry.name and entry.is_dir():  # a partition, as Spark and Hive write them
            yield from _folder_entries(entry)
        else:
            yield entry


def _glob(folder: Path, pattern: str) -> list[Path]:
    """`folder` is literal, brackets and all. No wildcard stands for the dot of a hidden name."""
    top = folder.resolve()
    names = [Path(match).relative_to(top) for match in _FileSystem().glob(str(Path(glob.escape(str(top)), pattern)))]
    if "/." not in f"/{pattern}":
        names = [name for name in names if "/." not in f"/{name}"]
    any_name = Path(pattern).name.startswith("*")
    return [folder / name for name in names if not (any_name and NOT_A_SHARD.match(name.name))]


def _natural_order(path: Path) -> tuple[list[int | str], str]:
    parts = re.split(r"(\d+)", str(path))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], str(path)
