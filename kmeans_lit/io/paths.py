"""From `data.path` to the files that it means, also in the folders that Spark, Hive and Hugging Face lay out."""

import fnmatch
import glob
import json
import os
import re
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import chain, filterfalse
from pathlib import Path

from kmeans_lit.config import LEDGER, DataConfig, is_side_file
from kmeans_lit.errors import StoreRefusal, UserError
from kmeans_lit.io.changes import reporting_os_errors, stamp
from kmeans_lit.io.formats import BY_SUFFIX
from kmeans_lit.io.remote import Url, locate
from kmeans_lit.io.remote.store import AT_ONCE, several_at_a_time
from kmeans_lit.wording import listing

# The markers of Spark and Hadoop, the lock files of Office, documentation, and what Hugging Face's `map` leaves.
NOT_A_SHARD = re.compile(
    r"(_|~\$).*|(readme|licen[cs]e)(\.txt)?|.*\.(md|rst)|cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow", re.IGNORECASE
)

# As the Hugging Face Hub has them: train-00000-of-00004.parquet, perhaps with a checksum before the suffix.
_SPLIT_SHARD = re.compile(r"(?P<split>.+?)-\d{5}-of-(?P<count>\d{5})(-[0-9a-f]+)?\..+")
_USUAL_SPLIT = re.compile(r"(^|[-_.])(train|test|valid(ation)?|val|dev|eval)($|[-_.])")
_PARTITION = re.compile(r"[^._].*=")  # a folder as Spark and Hive write them


def find_shards(path: str, beside: Collection[Path]) -> tuple[list[Path], list[str]]:
    """Return the files that `path` means, in natural order, and notes that name what else is there."""
    root = locate(path)
    with suppress(FileNotFoundError):
        root = root.described() if isinstance(root, Url) else root  # or each question would be a request
    if root.is_file():
        return [root], []
    if is_folder := root.is_dir():
        base, pattern, entries = root, Path("*"), list(root.iterdir())
        if saved := saved_dataset(root, entries):
            return saved, []
        entries = _with_partitions(entries)
        if all(entry.suffix.lower() not in BY_SUFFIX.keys() - {".json"} for entry in entries):
            entries += hub_data(entries)
    elif root.exists():
        raise UserError(f"{root} is not a regular file, and the input is read more than once. Save it to a file.")
    else:
        base, pattern, entries = _matches(root)
        if not entries:
            raise UserError(f"No such file or folder: {root}. Check data.path.")

    beside = {file.resolve() for file in beside}
    entries = sorted((entry for entry in entries if entry.resolve() not in beside), key=_natural_order)
    files = [entry for entry in entries if _may_be_shard(entry, entry.relative_to(base), pattern)]
    if pattern.name.startswith("*"):
        near = {folder for file in files for folder in file.parents[:3]}
        results = set().union(*several_at_a_time(_results_in, near, AT_ONCE if isinstance(root, Url) else 1))
        files = [file for file in files if file not in results]
    if is_folder:
        files = [file for file in files if file.suffix.lower() in BY_SUFFIX] or files
        files = [file for file in files if file.parent == root / "data"] or files
    read = {part for file in files for part in (file, *file.parents)}
    others = [f"{entry.relative_to(base)}{'/' if entry.is_dir() else ''}" for entry in entries if entry not in read]
    others.sort(key=lambda name: "/." in f"/{name}")  # a checksum per shard must not crowd out the rest
    notes = [f"Not read as shards: {listing(others, 40)}."] if others else []
    refuse_delta(base.absolute(), [file.absolute() for file in files])
    if not files:
        advice = "For files in subfolders, give data.path a glob: '**/*.npy'."
        if isinstance(root, Url) and root.is_web:
            advice = "It is a web page, perhaps a preview or a login. Give data.path the address of the raw file."
        raise UserError(" ".join([f"{root} holds no data files.", *notes, advice]))
    return files, notes + check_splits(root, files, chosen=not is_folder)


def _matches(root: Path) -> tuple[Path, Path, list[Path]]:
    """Return the folder in which a glob starts, the rest of it, and what that matches."""
    if isinstance(root, Url):
        base = next((parent for parent in root.parents if not glob.has_magic(parent.inside)), root)
        pattern = Path(root.relative_to(base))
        return base, pattern, base.glob(pattern.as_posix()) if glob.has_magic(root.inside) else []
    base = next(parent for parent in root.parents if parent.is_dir())  # which is literal, brackets and all
    pattern = root.relative_to(base)
    closed = {folder for above in pattern.parents for folder in _glob(base, above) if _is_closed(folder)}
    return base, pattern, list(_glob(base, pattern) | closed)  # so that a note names the folders that may hide some


def _glob(folder: Path, pattern: Path) -> set[Path]:
    """Follow links to folders, which `Path.glob` would not. Of several ways to one folder, take the shortest."""
    names = glob.glob(str(pattern), root_dir=folder, recursive=True, include_hidden=True)  # noqa: PTH207
    matches = [folder / name for name in sorted(names, key=lambda name: (len(name), name), reverse=True)]
    return set({(match.parent.resolve(), match.name): match for match in matches}.values())


def _is_closed(folder: Path) -> bool:
    try:
        os.scandir(folder).close()
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


def _with_partitions(entries: list[Path]) -> list[Path]:
    """Return `entries` with each `key=value` folder replaced by its contents."""
    if not (partitions := {entry for entry in entries if is_partition(entry) and entry.is_dir()}):
        return entries
    inside = several_at_a_time(lambda partition: list(partition.iterdir()), partitions)
    return [entry for entry in entries if entry not in partitions] + _with_partitions(list(chain(*inside)))


def _may_be_shard(entry: Path, name: Path, pattern: Path) -> bool:
    """Hidden names, folders such as _temporary, and `NOT_A_SHARD` are shards only if the pattern names their start."""
    hidden = [part for part in name.parts if part.startswith(".")]
    hidden += [part for part in name.parts[:-1] if part.startswith("_") and "=" not in part]
    if any(not any(given[0] == part[0] and fnmatchcase(part, given) for given in pattern.parts) for part in hidden):
        return False
    if pattern.name.startswith("*") and NOT_A_SHARD.fullmatch(name.name):
        return False
    return entry.is_file() or not entry.exists()  # a broken link is a lost shard, and gets its error


def _results_in(folder: Path) -> set[Path]:
    """Return what our own commands have written there, which may lie among the shards."""
    with suppress(PermissionError, StoreRefusal):  # a folder above the input may be closed
        if (folder / LEDGER).is_file():
            names = (line.partition("  ")[2] for line in (folder / LEDGER).read_text().splitlines())
            return {*(folder / name for name in names), *folder.glob("logs/version_*/*")}
    return set()


def _natural_order(path: Path) -> tuple[list[int | str], str]:
    parts = re.split(r"(\d+)", str(path))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], str(path)


def side_files(config: DataConfig) -> list[Path]:
    """Return the files of the labels, the weights and the ids, in that order."""
    return value_files(config) + ([locate(config.ids)] if isinstance(config.ids, str | os.PathLike) else [])


def value_files(config: DataConfig) -> list[Path]:
    """Return the files of the labels and the weights."""
    return [locate(option) for option in (config.label, config.weight) if is_side_file(option)]


def is_partition(folder: Path) -> bool:
    return bool(_PARTITION.match(folder.name))


def saved_dataset(folder: Path, entries: list[Path]) -> list[Path] | None:
    """Return the files of a folder from Hugging Face's `save_to_disk`, in order. It may hold cached results too."""
    by_name = {entry.name: entry for entry in entries}
    if splits := _listed(by_name.get("dataset_dict.json"), "splits"):
        if len(splits) > 1:
            raise _which_split(folder, splits, f"{folder}/{splits[0]}")
        return saved_dataset(folder / splits[0], list((folder / splits[0]).iterdir()))
    if not (names := [file["filename"] for file in _listed(by_name.get("state.json"), "_data_files")]):
        # The cache of `load_dataset` has its splits side by side, as name-train.arrow and name-test.arrow.
        splits = _listed(by_name.get("dataset_info.json"), "splits")
        if len(splits := [split for split in splits if fnmatch.filter(by_name, f"*-{split}*.arrow")]) > 1:
            raise _which_split(folder, splits, f"'{folder}/*-{splits[0]}*.arrow'")
        return None
    if lost := [name for name in names if name not in by_name]:
        raise UserError(f"{folder} lacks {lost[0]}, which its state.json lists. Copy or save the data set again.")
    return [by_name[name] for name in names]


def hub_data(entries: list[Path]) -> list[Path]:
    """Return what is in the data/ of a data set from the Hub."""
    inside = [file for entry in entries if entry.name == "data" and entry.is_dir() for file in entry.iterdir()]
    return inside if any(_SPLIT_SHARD.fullmatch(file.name) for file in inside) else []


def check_splits(folder: Path, files: list[Path], chosen: bool) -> list[str]:
    """Refuse to mix splits that the user has not `chosen` by a glob. Return a note on each that is incomplete."""
    splits = defaultdict(list)
    for file in files:
        if named := _SPLIT_SHARD.fullmatch(file.name):
            splits[named["split"], int(named["count"])].append(file)
    names = sorted({name for name, _ in splits}, key=lambda name: (name != "train", name))
    if not chosen and len(names) > 1 and (files[0].parent.name == "data" or any(map(_USUAL_SPLIT.search, names))):
        raise _which_split(folder, names, f"'{files[0].parent}/{names[0]}-*'")
    return [
        f"Only {len(found):,} of the {count:,} shards of {name} are read."
        for (name, count), found in splits.items()
        if len(found) < count
    ]


def refuse_delta(base: Path, files: list[Path]) -> None:
    """Refuse a Delta table at, above or below `base`, since only its log tells which of its rows are live."""
    tables = {base, *(next(filterfalse(is_partition, file.parents)) for file in files)}
    for table, is_delta in zip(tables, several_at_a_time(_has_delta_log, tables), strict=True):
        if is_delta:
            raise UserError(
                f"{table} is a Delta table, whose files also hold rows that were deleted or replaced. Export its live "
                "rows as plain Parquet, as with pyarrow.dataset.write_dataset(deltalake.DeltaTable(TABLE)"
                ".to_pyarrow_dataset(), FOLDER, format='parquet'), and give data.path that folder."
            )


def _has_delta_log(folder: Path) -> bool:
    with suppress(PermissionError, StoreRefusal):
        return (folder / "_delta_log").is_dir()
    return False


def _listed(file: Path | None, key: str) -> list:
    try:
        content = json.loads(file.read_bytes()) if file else {}
    except (json.JSONDecodeError, UnicodeError):
        raise UserError(f"{file} is damaged. Copy or save the data set again, or give data.path a glob.") from None
    return (content.get(key) or []) if isinstance(content, dict) else []


def _which_split(folder: Path, splits: list[str], example: str) -> UserError:
    return UserError(f"{folder} holds the splits {', '.join(splits)}. Choose one, as in data.path={example}.")


def input_stamps(config: DataConfig) -> list[tuple]:
    """Return values that change when any file of the input does, without reading the files."""
    if not config.path:
        return []
    with reporting_os_errors():
        beside = side_files(config)
        return [stamp(file) for file in (*find_shards(config.path, beside)[0], *beside)]
