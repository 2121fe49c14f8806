"""A Parquet file, read a few pages at a time however large its row groups are."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from kmeans_lit.config import DataConfig
from kmeans_lit.errors import UserError
from kmeans_lit.io.changes import FileStamps
from kmeans_lit.io.formats import parsing
from kmeans_lit.io.remote import is_streamed
from kmeans_lit.tabular.table import MEMORY_BYTES, CellBlock, Table, side_by_side

MAX_ROWS_PER_BLOCK = 1 << 16
MOST_CELLS, LEAST_CELLS = 1 << 20, 1 << 18  # in a block of a few columns
BLOCK_BYTES = 16 << 20
LEAST_READ_BYTES, MOST_READ_BYTES = 64 << 10, 32 << 20
COLUMN_BYTES = 3 << 20  # a page, its unpacked copy and a dictionary, which decoding holds of every column
SLAB_BYTES = 32 << 20
SPOOLED_GROUP_BYTES = 1 << 28  # many open groups of wide rows, each above this size, would fill TMPDIR
FOOTER_BYTES = 16 << 20  # of all the footers that are kept

_footers: WeakKeyDictionary["ParquetTable", pq.FileMetaData] = WeakKeyDictionary()


class _Chunk(NamedTuple):
    """One column of a row group, with all its nested parts."""

    values: int = 0
    packed: int = 0
    unpacked: int = 0
    held: int = 0  # bytes, while it is decoded


class ParquetTable(Table):
    def __init__(self, path: Path, config: DataConfig) -> None:
        self.name, self.path, self.unchanged = str(path), path.absolute(), FileStamps(path).reading
        with self._open() as file:
            self.take_schema(file.schema_arrow)
            groups = [file.metadata.row_group(group) for group in range(file.num_row_groups)]
            self.groups = [group.num_rows for group in groups]
            self.rows, self.largest_group = sum(self.groups), max((g.total_byte_size for g in groups), default=0)

    def mixes_cheaply(self, columns: Sequence[int]) -> bool:
        return len(columns) * COLUMN_BYTES <= SLAB_BYTES or self.largest_group <= SPOOLED_GROUP_BYTES

    def blocks(self, columns: Sequence[int]) -> Iterator[CellBlock]:
        for group in range(len(self.groups or [])):
            yield from self.group_blocks(columns, group, MEMORY_BYTES)

    def group_blocks(self, columns: Sequence[int], group: int, memory: int) -> Iterator[CellBlock]:
        assert self.groups is not None
        if not (rows := self.groups[group]):
            return
        row, footer = sum(self.groups[:group]), self._footer()
        chunks = self._chunks(footer.row_group(group), columns)
        whole = _Chunk(*map(sum, zip(*chunks.values(), strict=True)))
        cells = max(min(MOST_CELLS, max(LEAST_CELLS, memory // 32)), 1024 * min(len(columns), 1024))
        size = max(1, min(MAX_ROWS_PER_BLOCK, rows * cells // whole.values, rows * BLOCK_BYTES // whole.unpacked))
        slabs = [list(chunks)] if whole.held <= memory else _slabs(chunks)

        # Only a store's requests are worth reading ahead for. A disk gives a page at a time.
        budget = min(MOST_READ_BYTES, memory // 2) if is_streamed(self.path) else 0

        def batches(names: list[str]) -> Iterator[pa.RecordBatch]:
            # Unless it has a buffer size, Arrow loads each column of a row group whole, in a few large reads.
            at_once = sum(chunks[name].packed for name in names) <= budget
            buffer = 0 if at_once else max(LEAST_READ_BYTES, budget // len(names))
            with self._open(budget or -1, metadata=footer, pre_buffer=at_once, buffer_size=buffer) as file:
                for batch in file.iter_batches(size, [group], names, use_threads=False):
                    yield batch.select(names)

        streams = [batches(slab) for slab in slabs]
        for parts in side_by_side(streams if len(streams) == 1 else spooled(streams, memory)):
            found = dict(zip(columns, (cells for part in parts for cells in part.columns), strict=True))
            yield CellBlock(found, np.arange(row, row := row + len(parts[0])))

    def _footer(self) -> pq.FileMetaData:
        """Those last read are kept. Parsing a file's footer again for each row group would take quadratic time."""
        if (footer := _footers.get(self)) is None:
            with self._open() as file:
                footer = file.metadata
            if len(_footers) * footer.serialized_size > FOOTER_BYTES:  # shards are much alike
                _footers.clear()
            _footers[self] = footer
        return footer

    def _chunks(self, group: pq.RowGroupMetaData, columns: Sequence[int]) -> dict[str, _Chunk]:
        chunks, names = {self.stored_names[column]: _Chunk() for column in columns}, set(self.stored_names)
        for leaf in map(group.column, range(group.num_columns)):
            name = leaf.path_in_schema
            while name not in names and "." in name:
                name = name.rpartition(".")[0]
            if name in chunks:
                unpacked = max(1, leaf.total_uncompressed_size)
                more = max(1, leaf.num_values), leaf.total_compressed_size, unpacked, min(COLUMN_BYTES, 3 * unpacked)
                chunks[name] = _Chunk(*map(sum, zip(chunks[name], more, strict=True)))
        return chunks

    @contextmanager
    def _open(self, buffering: int = -1, **options: object) -> Iterator[pq.ParquetFile]:
        with self.path.open("rb", buffering) as stream, parsing(self.name, "a Parquet file"):
            yield pq.ParquetFile(stream, page_checksum_verification=True, **options)


def _slabs(chunks: dict[str, _Chunk]) -> list[list[str]]:
    """Divide the columns into those that are decoded together."""
    slabs: dict[int, list[str]] = {}
    for name, held in zip(chunks, np.cumsum([chunk.held for chunk in chunks.values()]), strict=True):
        slabs.setdefault(held // SLAB_BYTES, []).append(name)
    return list(slabs.values())


def spooled(streams: list[Iterator[pa.RecordBatch]], memory: int) -> list[Iterator[pa.RecordBatch]]:
    """Run the streams one after another, into a temporary file where they outgrow `memory`, and return replays."""
    file = _Spool(memory)
    return [_replay(file, [_save(file, batch) for batch in stream]) for stream in streams]


class _Spool(tempfile.SpooledTemporaryFile):
    def __del__(self) -> None:  # it lives as long as any replay
        self.close()


def _save(file: IO[bytes], batch: pa.RecordBatch) -> tuple[int, int]:
    with pa.ipc.new_stream(packed := pa.BufferOutputStream(), batch.schema) as writer:
        writer.write_batch(batch)
    try:
        return file.tell(), file.write(packed.getvalue())
    except OSError as error:
        raise UserError(
            f"Cannot write to {tempfile.gettempdir()} ({error.strerror}), where a row group of many columns is "
            "unpacked. Set TMPDIR to a folder with room for it, or save the rows as one column of lists."
        ) from error


def _replay(file: IO[bytes], places: list[tuple[int, int]]) -> Iterator[pa.RecordBatch]:
    for offset, length in places:
        file.seek(offset)
        yield pa.ipc.open_stream(file.read(length)).read_next_batch()
