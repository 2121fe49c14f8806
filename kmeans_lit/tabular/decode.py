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

Parsed = tuple[np.ndarray, np.ndarray]  # the rows, and which of their cells could not be read. Those are NaN.


def in_pieces(blocks: Iterable[CellBlock], choice: ColumnChoice) -> Iterator[CellBlock]:
    """Cut the blocks that would decode to far more than they hold, as sparse vectors do."""
    rows = MOST_VALUES // max(1, choice.embedding)
    for block in blocks:
        yield from [block] if len(block) <= rows else (block.part(at, at + rows) for at in range(0, len(block), rows))


class Decoder:
    """Decodes blocks of cells. It numbers new classes and categories as it meets them."""

    def __init__(self, choice: ColumnChoice, classes: Sequence[str] = ()) -> None:
        self.choice, self.classes = choice, ClassCoder(classes)
        self.readings = choice.reading_of
        self.coders = {
            at: CategoryCoder(one.values, one.closed) for at, one in self.readings.items() if one.kind == Kind.CATEGORY
        }

    def decode(self, part: str, table: Table, block: CellBlock, parsed: Parsed | None = None) -> np.ndarray:
        """`parsed` is what `parse` gave for these rows, if it has been called already."""
        choice, columns = self.choice, self.choice.parts[part].columns
        if part == "labels":
            return _encoded(block.columns[columns[0]], self.classes)[:, None]
        rows, bad = parsed or self.parse(part, table, block)
        if not bad.any():
            for column in self.coders if part == "features" else ():
                rows[:, columns.index(column)] = self._categories(table, column, block.columns[column])
            return rows
        index, row = np.argwhere(bad.T)[0]
        place, cell = table.locate(block.places[row], columns[index]), str(block.columns[columns[index]][row].as_py())
        fault, mend, options = _advice(cell, self.readings.get(columns[index], ColumnReading()))
        raise Doubt(f"{place}: {cell[:40]!r} {fault}. {mend}{'' if choice.by_model else options}.", [columns[index]])

    def parse(self, part: str, table: Table, block: CellBlock) -> Parsed:
        """Read the features or the weights, but not yet the categories: a row may still turn out to be a total."""
        columns, width, dtype = self.choice.parts[part]
        if part == "features" and self.choice.embedding:
            return vectors(table, block, columns[0], width, dtype.name), np.zeros((len(block), 1), bool)
        values, bad = np.empty((width, len(block)), dtype), np.zeros((width, len(block)), bool)
        plain = []
        for index, column in enumerate(columns):
            cells, reading = block.columns[column], self.readings.get(column, ColumnReading())
            if reading.kind == Kind.CATEGORY:
                values[index] = np.nan
            elif reading.kind == Kind.DATE:
                values[index], bad[index] = read_dates(cells, reading.form, reading.last_year)
            elif cells.type != pa.string():
                values[index] = to_floats(cells, dtype.name)
            elif reading.kind == Kind.AMOUNT:
                values[index], bad[index] = read_amounts(cells, reading.sign, reading.form)
            elif reading.kind == Kind.TRUTH:
                values[index], bad[index] = read_truths(cells)
            else:
                plain.append(index)
        if plain:  # in one call, since a block of a wide table has few rows
            found = table.notation.read(pa.concat_arrays([block.columns[columns[index]] for index in plain]))
            values[plain], bad[plain] = (array.reshape(len(plain), -1) for array in found)
        return np.ascontiguousarray(values.T), bad.T

    def _categories(self, table: Table, column: int, cells: pa.Array) -> np.ndarray:
        codes = _encoded(cells, self.coders[column])
        if len(self.coders[column].values) > MOST_CATEGORIES:
            raise Doubt(
                f"Column '{table.column_name(column)}' of {table.name} has over {MOST_CATEGORIES:,} different values, "
                "too many for categories. Group them, or take it out of data.categories and data.columns.",
                [column],
            )
        return codes


def read_truths(cells: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return 1 or 0 for each cell, and which are neither that nor missing."""
    cells = pc.ascii_lower(present(cells))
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
