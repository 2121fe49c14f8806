"""Turn a block of a table into features, class codes and weights."""

import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kmeans_lit.tabular.cells import is_filled, is_number_like, present, read_amounts, sign_among, to_floats
from kmeans_lit.tabular.census import Doubt
from kmeans_lit.tabular.choice import ColumnChoice
from kmeans_lit.tabular.columns import MOST_CATEGORIES, CategoryCoder, ClassCoder, ColumnReading, Kind
from kmeans_lit.tabular.dates import ORDERS, read_dates
from kmeans_lit.tabular.table import CellBlock, Table
from kmeans_lit.tabular.vectors import vectors

MOST_VALUES = 1 << 23
MEND = "If it means no value, list it in data.missing_values. Otherwise correct the cell or empty it"
LEAVE_OUT = ", or leave the column out with data.columns"


def in_pieces(blocks: Iterable[CellBlock], choice: ColumnChoice) -> Iterator[CellBlock]:
    """Cut the blocks that would decode to far more than they hold, as sparse vectors do."""
    rows = MOST_VALUES // max(1, choice.embedding)
    for block in blocks:
        yield from [block] if len(block) <= rows else (block.part(at, at + rows) for at in range(0, len(block), rows))


class Decoder:
    """Decodes blocks of cells. It numbers new classes and categories as it meets them."""

    def __init__(self, choice: ColumnChoice, classes: Sequence[str] = ()) -> None:
        self.choice, self.classes = choice, ClassCoder(classes)
        self.readings = dict(zip(choice.features, choice.readings, strict=False))
        self.coders = {
            at: CategoryCoder(one.values, one.closed) for at, one in self.readings.items() if one.kind == Kind.CATEGORY
        }

    def decode(self, part: str, table: Table, block: CellBlock, numbers: np.ndarray | None = None) -> np.ndarray:
        """`numbers` are the features of `choice.summable`, if they have been decoded already."""
        choice, (columns, _, dtype) = self.choice, self.choice.parts[part]
        if part == "labels":
            return _encoded(block.columns[columns[0]], self.classes)[:, None]
        if numbers is not None and choice.summable is choice:
            return numbers
        if part == "features" and choice.embedding:
            return vectors(table, block, choice.features[0], choice.embedding, choice.dtype)
        known = {} if numbers is None else dict(zip(choice.summable.features, numbers.T, strict=True))
        by_column, texts = np.empty((len(columns), len(block)), dtype), []
        for index, column in enumerate(columns):
            reading, is_text = self.readings.get(column, ColumnReading()), table.types[column] == pa.string()
            if column in known:
                by_column[index] = known[column]
            elif reading.kind in (Kind.DATE, Kind.CATEGORY) or (is_text and reading.kind != Kind.NUMBER):
                by_column[index] = self._read(table, block, column, reading)
            elif is_text:
                texts.append(index)
            else:
                by_column[index] = to_floats(block.columns[column], dtype.name)
        if texts:
            by_column[texts] = self._read_plain(table, block, [columns[index] for index in texts])
        return np.ascontiguousarray(by_column.T)

    def numbers_leniently(self, table: Table, block: CellBlock) -> np.ndarray:
        """Return features that are all numbers or amounts in text, with NaN for any other cell."""
        readings = [(block.columns[at], self.readings.get(at, ColumnReading())) for at in self.choice.features]
        columns = [
            read_amounts(cells, one.sign, one.form)[0] if one.kind == Kind.AMOUNT else table.notation.numbers(cells)
            for cells, one in readings
        ]
        return np.stack(columns, 1)

    def _read(self, table: Table, block: CellBlock, column: int, reading: ColumnReading) -> np.ndarray:
        cells = block.columns[column]
        if reading.kind == Kind.CATEGORY:
            codes = _encoded(cells, self.coders[column])
            if len(self.coders[column].values) <= MOST_CATEGORIES:
                return codes
            raise Doubt(
                f"Column '{table.column_name(column)}' of {table.name} has over {MOST_CATEGORIES:,} different values, "
                "too many for categories. Group them, or take it out of data.categories and data.columns.",
                [column],
            )
        if reading.kind == Kind.AMOUNT:
            values, bad = read_amounts(cells, reading.sign, reading.form)
        elif reading.kind == Kind.DATE:
            values, bad = read_dates(cells, reading.form, reading.last_year)
        else:
            values, bad = read_truths(cells)
        if bad.any():
            raise self._bad_cell(table, block, column, int(bad.argmax()))
        return values

    def _read_plain(self, table: Table, block: CellBlock, columns: list[int]) -> np.ndarray:
        """Parse all columns in one call, since a block of a wide table has few rows."""
        values, bad = table.notation.read(pa.concat_arrays([block.columns[column] for column in columns]))
        if bad.any():
            index, row = divmod(int(bad.argmax()), len(block))
            raise self._bad_cell(table, block, columns[index], row)
        return values.reshape(len(columns), -1)

    def _bad_cell(self, table: Table, block: CellBlock, column: int, row: int) -> Doubt:
        place, cell = table.locate(block.places[row], column), str(block.columns[column][row].as_py())
        fault, mend, options = _advice(cell, self.readings.get(column, ColumnReading()))
        return Doubt(f"{place}: {cell[:40]!r} {fault}. {mend}{'' if self.choice.by_model else options}.", [column])


def read_truths(cells: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return 1 or 0 for each cell, and which are neither that nor missing."""
    cells = pc.ascii_lower(present(cells.cast(pa.string())))
    places = pc.index_in(cells, pa.array(["false", "true", "0", "1", "0.0", "1.0", "no", "yes"]))
    values = places.to_numpy(zero_copy_only=False) % 2.0
    return values, np.isnan(values) & is_filled(cells)


def _encoded(cells: pa.Array, coder: ClassCoder | CategoryCoder) -> np.ndarray:
    """Look up each distinct value once."""
    values = pc.unique(cells)
    places = np.zeros(len(cells), int) if pa.types.is_null(cells.type) else pc.index_in(cells, values).to_numpy()
    return np.asarray(coder.encode(values.to_pylist()))[places]


def _advice(cell: str, reading: ColumnReading) -> tuple[str, str, str]:
    """Return what is wrong with a cell, how to mend it, and the options that do so too unless a model rules them."""
    if reading.kind == Kind.TRUTH:
        return "is neither true nor false", MEND, LEAVE_OUT
    if reading.kind == Kind.DATE:
        fault = f"is not a date in the order {ORDERS[reading.form]}" if reading.form else "is not a date"
        mend = "Write it as 2024-01-31, list it in data.missing_values, or empty it"
        return fault, mend, ", or name the column in data.categories, or omit it by data.columns"
    if reading.kind == Kind.AMOUNT:
        if not (sign := sign_among(pa.array([cell]))) and not is_number_like(cell):
            return "is not a number", MEND, f"{LEAVE_OUT}. For a column of categories, see data.categories"
        if sign != reading.sign and (sign or reading.sign == "%"):
            fault = f"is not in {reading.sign} like the others" if reading.sign else "has a sign that the others lack"
            return fault, "Write the whole column in one unit", ""
        return f"is not a number with a decimal {'point' if reading.form == '.' else 'comma'}", MEND, LEAVE_OUT
    if not is_number_like(cell):
        return "is not a number", MEND, LEAVE_OUT
    if re.fullmatch(r"[-+\d.,'\s]+", cell):
        mend = "Correct it, or name the decimal mark with data.decimal=point or comma, which also allows thousands"
        return "is not a number", mend, ""
    options = ", fit with data.scale=auto, or leave it out with data.columns"
    return "is not a number", "Save the column as plain numbers", options
