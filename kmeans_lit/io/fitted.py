"""A model keeps how its input was read. New input is read the same way, wherever it does not show otherwise."""

from collections.abc import Callable, Sequence
from contextlib import suppress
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
# Or, for features without names, their "positions" among the "stored_width" columns, and whether the fit "skips_data".
Reading = dict[str, Any]
Opener = Callable[[DataConfig], Any]


def open_as_fitted(
    open_all: Opener, open_first: Opener, config: DataConfig, fitted: Reading, expected: Expected, files: Sequence[Path]
) -> Source:
    """Open an input, and record how. `open_first` opens one of its shards, without reading the rows."""
    kept = {name: fitted[name] for name in OPTIONS if name in fitted and name not in _given(config)}
    for unicode in ("utf-8", "utf-16"):  # Python takes the latter only with its mark
        if "encoding" in kept and all(_decodes_as(unicode, file) for file in files):
            config = replace(config, encoding=unicode)
            del kept["encoding"]
    skips_titles = kept.get("skip_rows") and not fitted.get("skips_data")
    if skips_titles and _starts_with_data(open_first, replace(config, **kept)):
        del kept["skip_rows"]
    if kept or fitted.keys() & {"vectors", "positions"}:
        config, kept = _what_suits(open_first, config, kept, fitted, expected)
    source = open_all(config)
    is_plain = source.embedded and config.columns is None and not _given(config)  # which spares it a second opening
    reading = {} if is_plain else _given(config) | source.reading
    if config.skip_rows and "positions" in reading:
        reading["skips_data"] = _starts_with_data(open_first, config)
    told = " ".join(f"data.{name}={value}" for name, value in kept.items())
    notes = [f"Read as the model's input was: {told}."] if kept else []
    return replace(source, reading=reading, notes=source.notes + notes)


def _what_suits(
    open_first: Opener, config: DataConfig, kept: Reading, fitted: Reading, expected: Expected
) -> tuple[DataConfig, Reading]:
    """Return the options to read with, and those of `kept` among them: as many as find the model's columns."""
    chosen = config
    for dropped in ((), ("decimal",), LAYOUT, (*LAYOUT, "decimal")):
        tried = {name: value for name, value in kept.items() if name not in dropped}
        try:
            # Picking columns makes a table of what would pass for word vectors.
            shard = open_first(replace(config, columns=config.columns or fitted.get("positions"), **tried))
            chosen = replace(config, columns=_columns(shard, fitted) if config.columns is None else config.columns)
            if hasattr(shard, "blocks"):  # a table
                strict = any(name in LAYOUT for name in tried)
                features = _features(shard, chosen, fitted, expected, strict)
                shard.missing_values = tried.get("missing_values", config.missing_values)
                if strict and not shard.names and _starts_with_names(shard, features):
                    continue
                if "decimal" in tried and _shows_other_mark(shard, features, tried["decimal"]):
                    del tried["decimal"]
            return replace(chosen, **tried), tried
        except StoreError:
            raise
        except UserError:
            continue
    tried = {name: value for name, value in kept.items() if name not in LAYOUT}  # reading it will say what is wrong
    return replace(chosen, **tried), tried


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


def _starts_with_data(open_first: Opener, config: DataConfig) -> bool:
    with suppress(UserError):
        shard = open_first(replace(config, skip_rows=None, header=None, columns=None, categories=None))
        return getattr(shard, "first_place", 0) == 1 and any(shard.blocks([0]))  # which refuses a ragged line
    return False


def _starts_with_names(table: Any, columns: list[int]) -> bool:
    """Whether the columns all have a word above their numbers, which is then a header that the model's input lacked."""
    from kmeans_lit.tabular.cells import tally

    block = next(table.blocks(columns), None)
    texts = table.readable(block, columns).columns.values() if block else ()
    return bool(texts) and all(tally(cells[:1])[1] and tally(cells[1:])[0] for cells in texts)


def _shows_other_mark(table: Any, columns: list[int], decimal: str) -> bool:
    """Read on until some number shows its decimal mark."""
    from kmeans_lit.tabular.cells import DECIMAL_MARKS, marks_shown

    texts = [column for column in columns if table.types[column] == "string"]
    for block in table.blocks(texts) if texts else ():
        if shown := set().union(*map(marks_shown, table.readable(block, texts).columns.values())):
            return DECIMAL_MARKS[decimal] not in shown
    return False


def _decodes_as(unicode: str, file: Path) -> bool:
    """Text in another encoding hardly ever does, unless it is ASCII. A wider Unicode shows itself by its zeros."""
    from kmeans_lit.io.formats.text import TextFile

    with suppress(UserError), TextFile(file, unicode).text() as text:
        pieces = iter(partial(text.read, 1 << 20), "")
        return "\0" not in next((piece for piece in pieces if "\0" in piece or not piece.isascii()), "")
    return False


def _given(config: DataConfig) -> Reading:
    return {name: value for name in OPTIONS if (value := getattr(config, name)) not in (None, [])}
