"""Put large compressed arrays into the cache, where any rows can be read at once."""

from dataclasses import replace

import numpy as np

from kmeans_lit.config import DataConfig
from kmeans_lit.io.changes import Snapshot
from kmeans_lit.io.source import Source
from kmeans_lit.io.tables.scan import Scan, Sink
from kmeans_lit.io.tables.storage import cache_entry, uncached_note
from kmeans_lit.progress import tracked
from kmeans_lit.tabular.column_choice import ColumnChoice
from kmeans_lit.tabular.table import CellBlock

BLOCK_BYTES = 64 << 20


def unpacked(source: Source, snapshot: Snapshot, config: DataConfig, progress: bool) -> Source:
    matrix, entry = source.features, cache_entry(snapshot, config, config.key)
    (rows, width), dtype = matrix.shape, matrix.dtype

    def copy_into(sink: Sink) -> Scan:
        sink.start(choice := ColumnChoice([0], width, dtype.str, None, None, [], [], {}, []), rows)
        step = max(1, BLOCK_BYTES // (width * dtype.itemsize))
        for start in tracked("Unpacking", range(0, rows, step), progress):
            if sink.keeps_rows:
                block = matrix.read(np.array([start]), np.array([min(rows, start + step)]))
                sink.write(0, {"features": np.ascontiguousarray(block)}, CellBlock({}, np.empty(0)))
        return Scan(choice, [rows], [[]], [], [])

    if kept := entry.fill(copy_into)[1]:
        return replace(source, features=kept["features"], seekable=True)
    return replace(source, notes=[*source.notes, uncached_note(entry, source)])
