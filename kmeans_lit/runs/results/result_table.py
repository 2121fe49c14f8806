"""The input's own columns beside each row's cluster and distance: labels.csv, labels.parquet and members/."""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from kmeans_lit.errors import UserError
from kmeans_lit.io.source import Source
from kmeans_lit.report.csv_files import renamed, write_table_csv
from kmeans_lit.runs.results.external_sort import gathered, sorted_by
from kmeans_lit.runs.results.label_files import read_back
from kmeans_lit.runs.results.outputs import Columns, Stage
from kmeans_lit.tabular.roles import find_columns
from kmeans_lit.tabular.table import as_plain, with_types
from kmeans_lit.wording import counted

CSV, PARQUET, MEMBERS = "labels.csv", "labels.parquet", "members/part-{}.parquet"
BLOCK_ROWS = 2**16
PART_ROWS = 2**20
ROW_GROUP_BYTES = 2**24
WITHOUT_VIEWS = {pa.string_view(): pa.string(), pa.binary_view(): pa.binary()}


def table_format(option: str, source: Source, has_added: bool) -> str:
    if option != "auto":
        return option
    if source.own is None:
        return "parquet" if has_added else "none"
    return "parquet" if source.own.typed else "csv"


def own_column(option: str, given: Any, source: Source) -> str:
    """Return the name of the input's column that an option means."""
    if source.own is None:
        raise UserError(f"{option} needs a column. This input has none: add one, as in data.ids=lines.txt {option}=id.")
    (place,) = find_columns(option, [given], source.own.names, len(source.own.names))
    return source.own.names[place]


def carried_columns(option: Any, source: Source, table: str) -> list[str]:
    """Return the input's columns that `results.columns` asks for."""
    names, identifying = ([], []) if source.own is None else (source.own.names, source.own.identifying)
    if option is None or option == "all":
        return list(names if option or table == "csv" else identifying)
    given = [option] if np.isscalar(option) else option
    wanted = [str(name) if str(name) in names else own_column("results.columns", name, source) for name in given]
    if len(set(wanted)) < len(wanted):
        raise UserError("results.columns must name each column only once.")
    return wanted


def check_types(columns: list[str], source: Source) -> None:
    """Refuse a column that Parquet has no type for, such as one of JSON's empty objects."""
    import pyarrow.parquet as pq

    if source.own is not None and source.own.typed and columns:
        first = pa.table(next(source.own.read(columns))[:1])
        for name in columns:
            try:
                pq.write_table(_sortable(first.select([name])).take([0]), pa.MockOutputStream())
            except pa.ArrowException:
                raise UserError(
                    f"results.columns: Parquet cannot take '{name}', of the type {first[name].type}. Leave it out."
                ) from None


def member_names(rows: int) -> list[str]:
    parts = math.ceil(rows / PART_ROWS)
    return [MEMBERS.format(str(part).zfill(max(5, len(str(parts))))) for part in range(parts)]


def write_csv(carried: list[str], added: list[Columns], stage: Stage) -> str | None:
    if guarded := write_table_csv(stage.folder / CSV, stage.tracked(f"Writing {CSV}", _blocks(carried, added, stage))):
        return (
            f"{CSV} has an apostrophe before {counted(guarded, 'cell')} that a spreadsheet would run as a formula. "
            "For the exact text, set results.table=parquet."
        )
    return None


def write_parquet(carried: list[str], added: list[Columns], stage: Stage) -> None:
    blocks = map(_writable, _blocks(carried, added, stage))
    _write_parquet(stage.folder / PARQUET, stage.tracked(f"Writing {PARQUET}", blocks))


def write_members(carried: list[str], added: list[Columns], stage: Stage) -> None:
    cluster, distance = renamed(["cluster", "distance"], carried)

    def key(rows: pa.Table) -> np.ndarray:
        """NumPy orders complex numbers by their real part, and then by the imaginary."""
        keys = rows[cluster].to_numpy().astype(complex)
        keys.imag = rows[distance].fill_null(0).to_numpy()
        return keys

    watch, names = partial(stage.tracked, "Sorting members"), member_names(stage.dataset.shape[0])
    blocks = (_sortable(block) for block in _blocks(carried, added, stage, numbered=True))
    ordered = stage.tracked("Writing members", sorted_by(key, watch(blocks), stage.folder, watch))
    for part, pieces in groupby(_by_part(ordered), lambda piece: piece[0]):
        _write_parquet(stage.folder / names[part], (rows for _, rows in pieces))


def _blocks(carried: list[str], added: list[Columns], stage: Stage, numbered: bool = False) -> Iterator[pa.Table]:
    """Yield the input's `carried` columns, ours, and those `added` by other results. A dropped row has cluster -1."""
    own, total, top = stage.dataset.source.own, stage.dataset.shape[0], 0
    names = None if stage.model.cluster_names is None else pa.array(stage.model.cluster_names, pa.string())
    for theirs in own.read(carried) if own and carried else [None] * math.ceil(total / BLOCK_ROWS):
        stop = min(top + BLOCK_ROWS, total) if theirs is None else top + len(theirs)
        if not top < stop <= total:  # the reader is about to say that the input has grown
            continue
        labels, distances = read_back(stage, slice(top, stop))
        dropped, ours = np.isnan(distances), {"cluster": labels}
        if labels.ndim > 1:
            ours = {f"code_{book}": pa.array(codes, mask=dropped) for book, codes in enumerate(labels.T)}
        if names is not None:
            ours["cluster_name"] = names.take(pa.array(labels, mask=dropped))
        ours["distance"] = pa.array(distances, mask=dropped)
        for cells_of in added:
            ours |= cells_of(stage, slice(top, stop))
        if numbered:
            ours["row"] = np.arange(top, stop)
        cells = [] if theirs is None else theirs.columns
        yield pa.table([*cells, *ours.values()], [*carried, *renamed(list(ours), carried)])
        top = stop


def _writable(block: pa.Table) -> pa.Table:
    """Arrow cannot write a dictionary of string views, in which polars keeps categories. Parquet has no views."""
    return block.cast(pa.schema(field.with_type(with_types(field.type, WITHOUT_VIEWS)) for field in block.schema))


def _sortable(block: pa.Table) -> pa.Table:
    """Arrow cannot reorder string views, nor always join the dictionaries of several blocks."""
    (batch,) = block.to_batches()
    columns = [as_plain(cells) if pa.types.is_dictionary(cells.type) else cells for cells in batch.columns]
    return _writable(pa.table(columns, block.column_names))


def _by_part(blocks: Iterable[pa.Table]) -> Iterator[tuple[int, pa.Table]]:
    top = 0
    for block in blocks:
        while len(block):
            piece = block[: PART_ROWS - top % PART_ROWS]
            yield top // PART_ROWS, piece
            top, block = top + len(piece), block[len(piece) :]


def _write_parquet(path: Path, blocks: Iterable[pa.Table]) -> None:
    import pyarrow.parquet as pq

    first = next(blocks := iter(blocks))
    with path.open("wb") as file, pq.ParquetWriter(file, first.schema, write_page_checksum=True) as writer:
        for group in gathered(chain([first], blocks), ROW_GROUP_BYTES):
            writer.write_table(group)
