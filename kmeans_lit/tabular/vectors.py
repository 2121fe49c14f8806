"""A column that holds a vector in each cell: as a list, as Spark's struct, or printed as text."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kmeans_lit.errors import UserError
from kmeans_lit.tabular.cells import Notation, holds, to_floats
from kmeans_lit.tabular.census import Doubt
from kmeans_lit.tabular.columns import MISSING
from kmeans_lit.tabular.table import CellBlock, Table, as_plain

# JSON, and what NumPy, torch and Python print.
OPENING = r"^\s*(?:(?:np\.)?array\(|tensor\()?\[[\s\[]*"
CLOSING = r"^[^\]]*\][\s\]]*(?:,[^\[\]]*\)|\))?\s*$"
FIRST_NUMBERS = rf"{OPENING}(?:np\.\w+\()?(?:[-+]?\.?\d[\d.e+-]*|nan|null|None)\)?[,\s]+[-+.\dnN]"
SAMPLE_CELLS = 200
CUT_SHORT = r"\.\.\.|…"


def are_printed_vectors(cells: pa.Array) -> bool:
    """Whether text is vectors. Lists of whole numbers that differ in length are not: they are tags or tokens."""
    if is_text_list(cells.type):
        return _share(cells[:SAMPLE_CELLS].flatten(), r"^\s*[-+]?\d*\.\d+([eE][-+]?\d+)?\s*$") > 0.5
    if cells.type != pa.string() or not holds(cells, b"["):
        return False
    cells = _present(cells).drop_null()
    cells = cells[:: 1 + len(cells) // SAMPLE_CELLS]
    if _share(cells, FIRST_NUMBERS) <= 0.5:
        return False
    counts = _lengths(_split(cells))
    return _share(cells, r"\.") > 0.5 or np.bincount(counts).max() >= 0.9 * len(cells)


def is_text_list(kind: pa.DataType) -> bool:
    return bool(getattr(kind, "value_type", None) in (pa.string(), pa.large_string()))


def lengths(table: Table, block: CellBlock, column: int) -> np.ndarray:
    """Return how many numbers each cell holds, which is 0 for a missing vector."""
    cells = block.columns[column]
    if pa.types.is_struct(cells.type):
        sparse = pc.equal(pc.struct_field(cells, "type"), 0)
        counts = pc.if_else(
            sparse, pc.struct_field(cells, "size"), pc.list_value_length(pc.struct_field(cells, "values"))
        )
        return pc.fill_null(counts, 0).to_numpy()
    return _lengths(_lists(table, block, column))


def vectors(table: Table, block: CellBlock, column: int, length: int, dtype: str) -> np.ndarray:
    """Return a row for each cell, of NaN where it has no vector."""
    is_spark = pa.types.is_struct(block.columns[column].type)
    lists = None if is_spark else _lists(table, block, column)
    counts = lengths(table, block, column) if lists is None else _lengths(lists)
    if len(wrong := np.flatnonzero((counts != length) & (counts > 0))):
        raise Doubt(
            f"{table.locate(block.places[wrong[0]], column)} holds {counts[wrong[0]]} numbers, "
            f"but the first rows hold {length}. All embeddings must have one length.",
            [column],
        )
    if lists is None:
        return _from_spark(table, block, column, counts > 0, length, dtype)
    values = as_plain(lists.flatten())
    numbers, bad = Notation().read(values) if values.type == pa.string() else (to_floats(values, dtype), np.False_)
    if bad.any():
        place = table.locate(block.places[counts > 0][bad.argmax() // length], column)
        raise UserError(f"{place}: {values[bad.argmax()].as_py()[:40]!r} is not a number. Correct the vector.")
    if len(present := numbers.astype(dtype, copy=False).reshape(-1, length)) == len(block):
        return present
    rows = np.full((len(block), length), np.nan, dtype)
    rows[counts > 0] = present
    return rows


def _lists(table: Table, block: CellBlock, column: int) -> pa.Array:
    cells = block.columns[column]
    if pa.types.is_null(cells.type):
        return pa.nulls(len(cells), pa.list_(pa.float32()))
    if cells.type != pa.string():
        return cells
    cells = _present(cells)
    whole = pc.and_(pc.match_substring_regex(cells, OPENING), pc.match_substring_regex(cells, CLOSING))
    if (row := pc.index(pc.match_substring_regex(cells, CUT_SHORT), True).as_py()) >= 0:
        raise UserError(
            f"{table.locate(block.places[row], column)} is a vector that was cut short with '...' when it was printed, "
            "so numbers are lost. Save the table again as Parquet, or with each vector as x.tolist()."
        )
    if (row := pc.index(whole, False).as_py()) >= 0:
        raise Doubt(
            f"{table.locate(block.places[row], column)}: {cells[row].as_py()[:40]!r} is not a whole vector in "
            "brackets. Correct the cell or empty it. A spreadsheet cuts long cells short, so prefer Parquet.",
            [column],
        )
    return _split(cells)


def _split(cells: pa.Array) -> pa.Array:
    cells = pc.replace_substring_regex(cells, OPENING, "", max_replacements=1)
    cells = pc.ascii_rtrim(pc.list_element(pc.split_pattern(cells, "]", max_splits=1), 0), ", \t\r\n")
    if _share(cells, r"\("):
        cells = pc.replace_substring_regex(cells, r"np\.\w+\(([^)]*)\)", r"\1")
    cells = pc.if_else(pc.equal(cells, ""), None, cells)
    return pc.ascii_split_whitespace(pc.replace_substring(cells, ",", " "))


def _from_spark(
    table: Table, block: CellBlock, column: int, present: np.ndarray, length: int, dtype: str
) -> np.ndarray:
    kinds, indices, values = (pc.struct_field(block.columns[column], name) for name in ("type", "indices", "values"))
    sparse, counts = pc.fill_null(pc.equal(kinds, 0), False).to_numpy(zero_copy_only=False), _lengths(values)
    places, numbers = (
        indices.filter(sparse).flatten().to_numpy(zero_copy_only=False),
        to_floats(values.flatten(), dtype),
    )
    if (_lengths(indices) != counts)[sparse].any() or not ((places >= 0) & (places < length)).all():
        raise UserError(f"{table.locate(block.places[0], column)} or a row after it is a damaged sparse vector.")
    rows, listed = np.zeros((len(block), length), dtype), np.repeat(sparse, counts)
    rows[~present], rows[present & ~sparse] = np.nan, numbers[~listed].reshape(-1, length)
    rows[np.repeat(np.flatnonzero(sparse), counts[sparse]), places.astype(int)] = numbers[listed]
    return rows


def _lengths(lists: pa.Array) -> np.ndarray:
    return pc.fill_null(pc.list_value_length(lists), 0).to_numpy()


def _present(cells: pa.Array) -> pa.Array:
    starts = pc.ascii_lower(pc.ascii_trim_whitespace(pc.utf8_slice_codeunits(pc.ascii_ltrim_whitespace(cells), 0, 8)))
    return pc.if_else(pc.is_in(starts, pa.array([*MISSING, "none"])), None, cells)


def _share(cells: pa.Array, pattern: str) -> float:
    return float(pc.mean(pc.match_substring_regex(cells, pattern)).as_py() or 0)
