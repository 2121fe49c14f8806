"""From `data.path` to the files it means."""

import glob
import os
import re
from collections.abc import Collection, Iterator
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

from fsspec.implementations.local import LocalFileSystem

from kmeans_lit.config import LEDGER
from kmeans_lit.errors import UserError
from kmeans_lit.io.formats import BY_SUFFIX

# The markers of Spark and Hadoop, the lock files of Office, and documentation.
NOT_A_SHARD = re.compile(r"(_|~\$).*|(readme|licen[cs]e)(\.txt)?|.*\.(md|rst)", re.IGNORECASE)


def find_shards(path: str, side_files: Collection[Path]) -> tuple[list[Path], list[str]]:
    """Return the files that `path` means, in natural order, and a note that names what else is there."""
    root = Path(path).expanduser()
    if root.is_file():
        return [root], []
    if root.is_dir():
        base, pattern, entries = root, Path("*"), list(_folder_entries(root))
    elif root.exists():
        raise UserError(f"{root} is not a regular file, and the input is read more than once. Save it to a file.")
    else:
        base = next(parent for parent in root.parents if parent.is_dir())
        pattern = root.relative_to(base)
        if not (entries := _glob(base, pattern)):
            raise UserError(f"No such file or folder: {root}. Check data.path.")

    side_files = {file.resolve() for file in side_files}
    entries = sorted((entry for entry in entries if entry.resolve() not in side_files), key=_natural_order)
    files = [entry for entry in entries if _may_be_shard(entry, entry.relative_to(base), pattern)]
    if pattern.name.startswith("*"):
        results = cache(_results_in)
        files = [file for file in files if not any(file in results(folder) for folder in file.parents[:3])]
    if root.is_dir():
        files = [file for file in files if file.suffix.lower() in BY_SUFFIX] or files
    read = {part for file in files for part in (file, *file.parents)}
    others = [str(entry.relative_to(base)) + "/" * entry.is_dir() for entry in entries if entry not in read]
    others.sort(key=lambda name: "/." in f"/{name}")  # a checksum per shard must not crowd out the rest
    notes = [f"Not read as shards: {listing(others, 40)}."] if others else []
    if not files:
        advice = "For files in subfolders, give data.path a glob: '**/*.npy'."
        raise UserError(" ".join([f"{root} holds no data files.", *notes, advice]))
    return files, notes


def listing(names: list[str], most: int = 12) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


class _FileSystem(LocalFileSystem):
    """Lets no glob miss shards unawares: it enters links to folders, and records the folders it may not list."""

    cachable = False

    def __init__(self) -> None:
        super().__init__()
        self.closed: list[str] = []

    def info(self, path: Any, **options: Any) -> dict[str, Any]:
        is_folder = os.path.isdir(path)  # noqa: PTH112 (false, not an error, for a link that may not be followed)
        return super().info(path, **options) | ({"type": "directory"} if is_folder else {})

    def ls(self, path: str, detail: bool = False, **options: Any) -> list:
        try:
            return super().ls(path, detail, **options)
        except PermissionError:
            self.closed.append(path)
            raise


def _glob(folder: Path, pattern: Path) -> list[Path]:
    """Return the matches, and the folders that may hide some. `folder` is literal, brackets and all."""
    top, system = folder.resolve(), _FileSystem()
    matches = map(Path, {*system.glob(str(glob.escape(str(top)) / pattern)), *system.closed})
    return [folder / match.relative_to(top) for match in matches if match.is_relative_to(top)]


def _folder_entries(folder: Path) -> Iterator[Path]:
    for entry in folder.iterdir():
        if re.match(r"[^._].*=", entry.name) and entry.is_dir():  # a partition, as Spark and Hive write them
            yield from _folder_entries(entry)
        else:
            yield entry


def _may_be_shard(entry: Path, name: Path, pattern: Path) -> bool:
    """Hidden names and those of `NOT_A_SHARD` count only where the pattern spells out their start."""
    dotted = [part for part in pattern.parts if part.startswith(".")]
    if any(part.startswith(".") and not any(fnmatchcase(part, given) for given in dotted) for part in name.parts):
        return False
    if pattern.name.startswith("*") and NOT_A_SHARD.fullmatch(name.name):
        return False
    return entry.is_file() or not entry.exists()  # a broken link is a lost shard, and gets its error


def _results_in(folder: Path) -> set[Path]:
    """Return what our own commands have written there, which may lie among the shards."""
    if not os.path.isfile(folder / LEDGER):  # noqa: PTH113 (false, not an error, in a folder that may not be entered)
        return set()
    names = (line.partition("  ")[2] for line in (folder / LEDGER).read_text().splitlines())
    return {*map(folder.joinpath, names), *folder.glob("logs/version_*/*")}


def _natural_order(path: Path) -> tuple[list[int | str], str]:
    parts = re.split(r"(\d+)", str(path))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], str(path)
