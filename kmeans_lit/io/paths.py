"""From `data.path` to the files it means."""

import glob
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from kmeans_lit.errors import UserError

FORMATS = {
    **dict.fromkeys([".csv", ".tsv", ".tab", ".txt", ".data", ".dat", ".gz"], "text"),
    **dict.fromkeys([".fvecs", ".bvecs", ".ivecs"], "vecs"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".xlsx", ".xlsm"], "xlsx"),
    ".npy": "npy",
}
SIGNATURES = {b"\x93NUM": "npy", b"PAR1": "parquet"}
UNREAD_SUFFIXES = re.compile(
    r"\.(npz|pt|pth|ckpt|safetensors|pkl|pickle|h5|hdf5|h5ad|mat|xls|ods|jsonl?|arrow|feather|zip|tar|bz2|xz|zst)(\.gz)?$"
    r"|\.(npy|[fbi]vecs|xlsx)\.gz$",
    re.IGNORECASE,
)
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
    elif not (entries := _matches(root)):
        raise UserError(f"No such file or folder: {root}. Check data.path.")

    side_files = {file.resolve() for file in side_files}
    entries = sorted((entry for entry in entries if entry.resolve() not in side_files), key=_natural_order)
    files = [entry for entry in entries if not entry.is_dir()]
    if root.is_dir():
        files = [file for file in files if file.suffix.lower() in FORMATS] or files
    if not files:
        raise UserError(f"{root} holds no data files. For files in subfolders, give data.path a glob: '**/*.npy'.")
    others = sorted(entry.name for entry in set(entries) - set(files))
    return files, [f"Not read as shards: {listing(others)}."] if others else []


def common_format(files: list[Path]) -> str:
    examples = {_format(file): file for file in reversed(files)}
    if len(examples) > 1:
        raise UserError(
            f"The shards are of different formats: {listing([str(file) for file in examples.values()])}. "
            f"Choose one with a glob, such as data.path='{files[0].parent}/*{files[0].suffix}'."
        )
    return next(iter(examples))


def listing(names: list[str], most: int = 12) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


@contextmanager
def reporting_os_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot read {error.filename or 'the input'}: {error.strerror or error}.") from error


def _folder_entries(folder: Path) -> Iterator[Path]:
    for entry in folder.iterdir():
        if NOT_A_SHARD.match(entry.name):
            continue
        if "=" in entry.name and entry.is_dir():  # a partition, as Spark and Hive write them
            yield from _folder_entries(entry)
        else:
            yield entry


def _matches(pattern: Path) -> list[Path]:
    # The part that exists is literal, brackets and all.
    base = next(parent for parent in pattern.parents if parent.is_dir())
    names = glob.glob(str(pattern.relative_to(base)), root_dir=base, recursive=True)  # noqa: PTH207 (skips hidden files)
    any_name = pattern.name.startswith("*")
    return [base / name for name in names if not (any_name and NOT_A_SHARD.match(Path(name).name))]


def _natural_order(path: Path) -> tuple[list[int | str], str]:
    parts = re.split(r"(\d+)", str(path))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], str(path)


def _format(file: Path) -> str:
    if unread := UNREAD_SUFFIXES.search(file.name):
        raise UserError(f"{file}: {unread[0]} files are not read. Save the rows as .npy, Parquet, CSV or .xlsx.")
    with file.open("rb") as stream:
        return SIGNATURES.get(stream.read(4)) or FORMATS.get(file.suffix.lower(), "text")
