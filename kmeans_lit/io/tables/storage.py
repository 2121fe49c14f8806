"""Open tables, and keep their decoded rows in memory, in the cache or, failing that, nowhere."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from kmeans_lit.config import DataConfig
from kmeans_lit.errors import UserError, require_choice
from kmeans_lit.io.cache.decoded import Entry
from kmeans_lit.io.cache.folder import Origin, cache_folder
from kmeans_lit.io.changes import Snapshot
from kmeans_lit.io.fingerprint import content_digest, digest
from kmeans_lit.io.remote.urls import for_each
from kmeans_lit.io.source import Source
from kmeans_lit.io.tables.in_place import NotInPlace, PlaceSink
from kmeans_lit.io.tables.partitions import partition_values, with_partitions
from kmeans_lit.io.tables.scan import MemorySink, Scan, Sink, scan
from kmeans_lit.io.tables.table_source import table_source
from kmeans_lit.tabular.cells import stated_notation
from kmeans_lit.tabular.readings import Expected
from kmeans_lit.tabular.roles import names_a_column
from kmeans_lit.tabular.summary_rows import ANSWERS
from kmeans_lit.tabular.table import Table

SMALL_FILE_BYTES = 16 << 20
SMALL_DECODED_BYTES = 64 << 20
SMALL_CELL_BYTES = 128 << 20


def open_frame(table: Table, config: DataConfig, expected: Expected) -> Source:
    memory, table.notation = MemorySink(), stated_notation(config.decimal) or table.notation
    return table_source([table], scan([table], config, expected, memory, progress=False), memory.matrices())


def open_table_files(
    files: list[Path], reader: Callable[..., Table], config: DataConfig, expected: Expected, progress: bool
) -> Source:
    if (config.skip_rows or 0) < 0:
        raise UserError(f"data.skip_rows must be 0 or more, not {config.skip_rows}.")
    require_choice("data.summary_rows", config.summary_rows, ANSWERS)
    snapshot = Snapshot(*files)
    tables, partitions = _open_shards(files, reader, config)
    if sum(file.stat().st_size for file in files) <= SMALL_FILE_BYTES:
        with suppress(MemoryError):
            memory = MemorySink(SMALL_DECODED_BYTES, SMALL_CELL_BYTES)
            result = scan(tables, config, expected, memory, progress)
            return table_source(tables, result, memory.matrices(), memory.cells)

    def scan_into(sink: Sink) -> Scan:
        with snapshot.reading():  # or the cache might keep a mix of two versions
            return scan(tables, config, expected, sink, progress)

    if tables[0].may_lie_raw:
        with suppress(NotInPlace):
            return table_source(tables, scan_into(places := PlaceSink(tables)), places.matrices())

    roles = [option if names_a_column(option) else None for option in (config.label, config.weight)]
    dialect = config.encoding, config.delimiter, config.decimal, config.header, config.skip_rows, config.sheet
    chosen = config.columns, roles, expected, config.scale == "auto", config.categories, config.log, config.date_order
    entry = cache_entry(snapshot, config, chosen, dialect, config.summary_rows, partitions)
    result, kept = entry.fill(scan_into)
    source = table_source(tables, result, kept)
    if not source.seekable:
        source.notes.append(uncached_note(entry, source))
    return source


def cache_entry(snapshot: Snapshot, config: DataConfig, *options: object) -> Entry:
    """Its key hashes all that the rows depend on: the files, the `options` and the code that reads them."""
    files = [file.resolve() for file in snapshot.files]
    package = Path(__file__).parents[2]
    code = content_digest(sorted(file for part in ("io", "tabular") for file in (package / part).rglob("*.py")))
    key = digest(files, snapshot.stamps, content_digest(snapshot.files), options, code)
    stamps = dict(zip(map(str, files), snapshot.stamps, strict=True))
    origin = Origin(str(Path(config.path or "").expanduser().resolve()), stamps)
    return Entry(cache_folder(config), key, origin, config.cache_gb * 1e9)


def uncached_note(entry: Entry, source: Source) -> str:
    order = f"by its {len(source.groups):,} row groups" if source.groups else "in file order"
    return (
        f"Not cached in {entry.root} ({entry.failure}), so every pass decodes the input again, {order}. "
        "See data.cache_dir and data.cache_gb."
    )


def _open_shards(files: list[Path], reader: Callable[..., Table], config: DataConfig) -> tuple[list[Table], list]:
    """Return the shards, and what their folders' names say of each."""
    opened = dict(zip(files, for_each(files, lambda file: reader(file, config)), strict=True))
    # A writer that had no rows often did not know the columns' types either.
    opened = {file: table for file, table in opened.items() if table.rows != 0 or not table.typed} or opened
    tables, partitions = list(opened.values()), [partition_values(file, config.path or "") for file in opened]
    if len(set(map(type, tables))) == 1:
        tables[0].unite(tables)
    return with_partitions(tables, partitions), partitions
