"""A model keeps how its input was read. New input is read the same way, wherever it does not show otherwise."""

import codecs
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from kmeans_lit.config import DataConfig
from kmeans_lit.errors import StoreError, UserError
from kmeans_lit.io.source import Source
from kmeans_lit.tabular.columns import Expected
from kmeans_lit.tabular.roles import assign_roles

LAYOUT = ("key", "dtype", "width", "first_index", "sheet", "delimiter", "header", "skip_rows")
OPTIONS = (*LAYOUT, "decimal", "encoding", "missing_values", "summary_rows", "last_year")

# Those of the options that were used. Also, for a column of vectors, "vectors": its name, and then those of any others.
# Or, for features without names, their "positions" among the "stored_width" columns.
Reading = dict[str, Any]


def with_reading(source: Source, config: DataConfig, kept: Reading) -> Source:
    """Record the options that `source` was opened with, and tell those that were `kept` from a model."""
    told = " ".join(f"data.{name}={value}" for name, value in kept.items())
    notes = [f"Read as the model's input was: {told}."] if kept else []
    is_plain = source.embedded and config.columns is None and not _given(config)  # and then needs no second look
    return replace(source, reading={} if is_plain else _given(config) | source.reading, notes=source.notes + notes)


def as_fitted(
    config: DataConfig, fitted: Reading | None, expected: Expected, open_first: Callable[[DataConfig], Any],
    files: Sequence[Path] = (),
) -> tuple[DataConfig, Reading]:  # fmt: skip
    """Return the options to read with, and those among them that are the model's. `open_first` opens one shard."""
    if not fitted:
        return config, {}
    kept = {name: fitted[name] for name in OPTIONS if name in fitted and name not in _given(config)}
    if "encoding" in kept and all(map(_is_utf8, files)):
        del kept["encoding"]
    for dropped in ((), ("decimal",), LAYOUT, (*LAYOUT, "decimal")):
        tried = {name: value for name, value in kept.items() if name not in dropped}
        try:
            shard = open_first(replace(config, **tried))
            chosen = replace(config, columns=_columns(shard, fitted) if config.columns is None else config.columns)
            if hasattr(shard, "blocks"):  # a table
                features = _features(shard, chosen, fitted, expected, strict=any(name in LAYOUT for name in tried))
                if "decimal" in tried and _shows_other_mark(shard, features, tried["decimal"]):
                    del tried["decimal"]
            return replace(chosen, **tried), tried
        except StoreError:
            raise
        except UserError:
            continue
    tried = {name: value for name, value in kept.items() if name not in LAYOUT}  # reading it will say what is wrong
    return replace(config, **tried), tried


def _columns(shard: Any, fitted: Reading) -> list | None:
    """Return the model's features, if only data.columns can find them."""
    if names := getattr(shard, "names", None):
        return fitted["vectors"][:1] if set(fitted.get("vectors", ())) & set(names) else None
    width = shard.features.shape[1] if isinstance(shard, Source) else len(getattr(shard, "types", ()))
    return fitted["positions"] if width == fitted.get("stored_width") else None


def _features(table: Any, config: DataConfig, fitted: Reading, expected: Expected, strict: bool) -> list[int]:
    """Return the columns that may hold the model's numbers. Raise if they are not there, or `strict` and not found."""
    named = table.names and not fitted.keys() & {"positions", "vectors"}
    features = assign_roles(config, table.names, len(table.types), expected if named else None).features
    if "positions" in fitted and len(table.types) == fitted["stored_width"]:
        features = features or fitted["positions"]
    if features is None and (strict or len(table.types) < len(fitted.get("positions") or expected or ())):
        raise UserError(f"{table.name} is not laid out as the model's input was.")
    if features and isinstance(expected, dict):
        return [column for column, reading in zip(features, expected.values(), strict=False) if reading.is_numeric]
    return features or list(range(len(table.types)))


def _shows_other_mark(table: Any, columns: list[int], decimal: str) -> bool:
    """Read on until some number shows its decimal mark."""
    from kmeans_lit.tabular.cells import DECIMAL_MARKS, marks_shown

    texts = [column for column in columns if table.types[column] == "string"]
    for block in table.blocks(texts) if texts else ():
        if shown := set().union(*map(marks_shown, table.readable(block, texts).columns.values())):
            return DECIMAL_MARKS[decimal] not in shown
    return False


def _is_utf8(file: Path) -> bool:
    """Text in another encoding hardly ever is, unless both give the same. UTF-16 shows itself by its zeros."""
    from kmeans_lit.io.formats.text import TextFile

    with TextFile(file, None).binary() as stream:
        try:
            return not any(
                "\0" in text for text in codecs.iterdecode(iter(partial(stream.read, 1 << 20), b""), "utf-8")
            )
        except UnicodeError:
            return False


def _given(config: DataConfig) -> Reading:
    return {name: value for name in OPTIONS if (value := getattr(config, name)) not in (None, [])}
