"""CSV files whose text a spreadsheet shows, and does not run."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kmeans_lit.tabular.cells import is_number
from kmeans_lit.tabular.table import as_plain, as_typed, is_embedding

# A spreadsheet runs a cell that starts like this, unless it is just a signed number.
FORMULA = r"^(\s*[-+=@]|[\t\r])"
GROUPED_DIGITS = "[0-9]{1,3}([.,' \u00a0\u202f][0-9]{3})+([.,][0-9]+)?"
SIGNED_NUMBER = f"^ *[-+]([0-9]+[.,]?[0-9]*|[.,][0-9]+|{GROUPED_DIGITS})([eE][-+]?[0-9]+)?%? *$"
BYTE_ORDER_MARK = b"\xef\xbb\xbf"  # without it, Excel takes UTF-8 for a local code page
ROWS_PER_WRITE = 1 << 16


def write_table_csv(path: Path, blocks: Iterable[pa.Table]) -> int:
    """Write a line per row. Return how many cells, the header's among them, got an apostrophe."""
    guarded = 0
    with Path(path).open("wb") as file:
        for batch in (batch for block in blocks for batch in block.to_batches(ROWS_PER_WRITE)):
            if not file.tell():
                names, guarded = _fields(pa.array(batch.schema.names, pa.string()))
                file.write(BYTE_ORDER_MARK + ",".join(names.to_pylist()).encode() + b"\n")
            columns, counts = zip(*map(_fields, batch.columns), strict=True)
            lines = pc.binary_join_element_wise(*columns, ",", null_handling="replace")
            file.write(pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "\n")[0].as_buffer())
            file.write(b"\n")
            guarded += sum(counts)
    return guarded


def write_centers_csv(
    path: Path, centers: np.ndarray | list[pa.Array], columns: list[str] | None, cluster_names: list[str | None] | None
) -> None:
    """`centers` is K x D, or a list of columns."""
    theirs: Any = centers if isinstance(centers, list) else centers.T
    k, columns = len(theirs[0]), columns or [f"feature {column}" for column in range(len(theirs))]
    own = {"cluster": pa.array(np.arange(k))}
    if cluster_names is not None:
        own["cluster_name"] = pa.array(cluster_names, pa.string())
    step, names = max(1, 16 * ROWS_PER_WRITE // len(columns)), [*renamed(list(own), columns), *columns]
    spans = (slice(start, start + step) for start in range(0, k, step))
    write_table_csv(path, (pa.table([cells[rows] for cells in (*own.values(), *theirs)], names) for rows in spans))


def renamed(own: list[str], theirs: list[str]) -> list[str]:
    """Prefix our column names until none is also one of the input's, which keep theirs."""
    taken = {name.casefold() for name in theirs}
    while taken.intersection(own):
        own = [f"kmeans_{name}" if name in taken else name for name in own]
    return own


def _fields(cells: pa.Array) -> tuple[pa.Array, int]:
    """Put an apostrophe before formulas, and count them. Quote only where needed, which Arrow's writer cannot."""
    fields, guarded = _printed(cells := as_plain(cells)), 0
    if is_number(cells.type) or _are_plain_numbers(fields):
        return fields, 0
    if pc.any(formula := pc.match_substring_regex(fields, FORMULA)).as_py():
        formula = pc.and_not(formula, pc.match_substring_regex(fields, SIGNED_NUMBER))
        fields, guarded = pc.if_else(formula, pc.binary_join_element_wise("'", fields, ""), fields), formula.true_count
    # Where Excel splits at semicolons, an unquoted one would start a new cell, and perhaps a formula.
    if pc.any(special := pc.match_substring_regex(fields, '[",;\t\r\n]')).as_py():
        quoted = pc.binary_join_element_wise('"', pc.replace_substring(fields, '"', '""'), '"', "")
        fields = pc.if_else(special, quoted, fields)
    return fields, guarded


def _printed(cells: pa.Array) -> pa.Array:
    with suppress(pa.ArrowException):
        if is_embedding(cells.type):
            numbers = pc.binary_join(cells.cast(pa.list_(pa.string())), ", ")
            if numbers.null_count == cells.null_count:  # one null element would blank its whole list
                return pc.binary_join_element_wise("[", numbers, "]", "")
        return cells.cast(pa.string())
    return pa.array(as_typed(cells), pa.string())


def _are_plain_numbers(fields: pa.Array) -> bool:
    """Most columns are, and parsing them is several times quicker than matching patterns."""
    with suppress(pa.ArrowInvalid):
        return all(pc.all(pc.is_finite(some.cast(pa.float64()))).as_py() for some in (fields[:8], fields))
    return False
