"""Open table files, and keep their decoded rows in memory, in the cache or, failing that, nowhere."""

from contextlib import ExitStack, suppress
from pathlib import Path

from kmeans_lit.config import DataConfig
from kmeans_lit.errors import UserError
from kmeans_lit.io.fingerprint import content_digest, digest, stamp
from kmeans_lit.io.roles import names_a_column
from kmeans_lit.io.source import Source
from kmeans_lit.io.tables.cache import CacheSink, Entry, cache_folder
from kmeans_lit.io.tables.scan import MemorySink, Overflow, scan
from kmeans_lit.io.tables.table import Table
from kmeans_lit.io.tables.table_source import table_source

SMALL_FILE_BYTES = 16 << 20
SMALL_DECODED_BYTES = 32 << 20


def open_table_files(
    files: list[Path], file_format: str, config: DataConfig, expected: list[str] | None, progress: bool
) -> Source:
    if (config.skip_rows or 0) < 0:
        raise UserError(f"data.skip_rows must be 0 or more, not {config.skip_rows}.")
    stamps = [stamp(file) for file in files]
    tables = [_open_table(file, file_format, config) for file in files]
    if sum(file.stat().st_size for file in files) <= SMALL_FILE_BYTES:
        with suppress(Overflow):
            memory = MemorySink(SMALL_DECODED_BYTES)
            return table_source(tables, scan(tables, config, expected, memory, progress), memory.matrices())

    root, key = cache_folder(config), _cache_key(files, stamps, config, expected)
    with ExitStack() as stack:
        entry, failure = None, None
        try:
            leased = Entry(root, key)
            stack.enter_context(leased.exclusively())
            entry = leased
        except OSError as error:
            failure = error.strerror
        if entry and (cached := entry.load()):
            return table_source(tables, *cached)
        sink = CacheSink(entry, config.cache_gb * 1e9, failure)
        try:
            result = scan(tables, config, expected, sink, progress)
            _check_unchanged(files, stamps)
        except BaseException:
            sink.start(0)  # gives the space back
            raise
        sink.commit(result)
        if entry and (cached := entry.load()):
            return table_source(tables, *cached)
    source = table_source(tables, result, None)
    source.notes.append(
        f"Not cached in {root} ({sink.failure}), so every pass decodes the input again, in file order. "
        "See data.cache_dir and data.cache_gb."
    )
    return source


def _open_table(file: Path, file_format: str, config: DataConfig) -> Table:
    # Each format loads its own library.
    if file_format == "parquet":
        from kmeans_lit.io.tables.parquet import ParquetTable

        return ParquetTable(file)
    if file_format == "xlsx":
        from kmeans_lit.io.tables.excel import SheetTable

        return SheetTable(file, config)
    from kmeans_lit.io.tables.text import TextTable

    return TextTable(file, config)


def _cache_key(files: list[Path], stamps: list[tuple[int, ...]], config: DataConfig, expected: list[str] | None) -> str:
    """Hash all that the rows depend on: the files, the options and the code that reads them."""
    roles = [option if names_a_column(option) else None for option in (config.label, config.weight)]
    dialect = config.encoding, config.delimiter, config.decimal, config.header, config.skip_rows, config.sheet
    code = content_digest(sorted(Path(__file__).parent.glob("*.py")))
    inputs = [file.resolve() for file in files], stamps, content_digest(files)
    return digest(inputs, config.columns, roles, expected, dialect, code)


def _check_unchanged(files: list[Path], stamps: list[tuple[int, ...]]) -> None:
    for file, before in zip(files, stamps, strict=True):
        if stamp(file) != before:
            raise UserError(f"{file} changed while it was being read. Run again once it is complete.")
