"""A scanned table as a `Source`."""

from collections.abc import Sequence

import numpy as np

from kmeans_lit.io.matrix import Matrix
from kmeans_lit.io.source import OwnColumns, Source
from kmeans_lit.io.tables.decoding_matrix import DecodingMatrix
from kmeans_lit.io.tables.scan import Scan
from kmeans_lit.io.tables.shards import Shards
from kmeans_lit.tabular.table import CellBlock, Table

LEAST_GROUPS = 6  # in effect, since one may be most of the rows. With fewer, no batch is like all the rows.


def table_source(
    tables: Sequence[Table], scan: Scan, kept: dict[str, Matrix] | None, cells: dict[int, list[CellBlock]] | None = None
) -> Source:
    """`kept` holds the decoded rows, and `cells` all columns as stored. Without them, each is read when needed."""
    shards, choice, first = Shards(tables, scan, cells), scan.choice, tables[0]
    parts = {part: (kept or {}).get(part) or DecodingMatrix(shards, part) for part in choice.parts}
    named = not choice.embedding and any((first.names or [])[: len(first.types) - first.added])
    names, sizes = first.column_names, np.diff(shards.edges).astype(float)
    mixes = kept is None and all(table.mixes_cheaply(choice.features) for table in tables)
    return Source(
        features=parts["features"],
        columns=list(map(first.column_name, choice.features)) if named else None,
        labels=parts.get("labels"),
        classes=scan.classes,
        weights=parts.get("weights"),
        left_out=choice.left_out,
        preparable=choice.preparable,
        readings=choice.readings,
        embedded=bool(choice.embedding),
        notes=list(scan.notes),
        own=OwnColumns(names, [names[column] for column in choice.identifying], first.typed, shards.read_own),
        locate=shards.locate,
        seekable=kept is not None,
        groups=tuple(map(int, sizes[sizes > 0])) if mixes and sizes.sum() ** 2 >= LEAST_GROUPS * sizes @ sizes else (),
    )
