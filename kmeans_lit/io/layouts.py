"""Folders that other tools lay out, where the data is not simply every file."""

import fnmatch
import json
import re
from collections import defaultdict
from contextlib import suppress
from itertools import filterfalse
from pathlib import Path

from kmeans_lit.errors import StoreRefusal, UserError
from kmeans_lit.io.remote.store import several_at_a_time

# As the Hugging Face Hub has them: train-00000-of-00004.parquet, perhaps with a checksum before the suffix.
_SPLIT_SHARD = re.compile(r"(?P<split>.+?)-\d{5}-of-(?P<count>\d{5})(-[0-9a-f]+)?\..+")
_USUAL_SPLIT = re.compile(r"(^|[-_.])(train|test|valid(ation)?|val|dev|eval)($|[-_.])")
_PARTITION = re.compile(r"[^._].*=")  # a folder as Spark and Hive write them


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
    """Only its log tells which of a Delta table's rows are live. `base` may be a partition, or hold tables."""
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
