"""Turn a block of a table into features, class codes and weights."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kmeans_lit.errors import UserError
from kmeans_lit.io.classes import ClassCoder
from kmeans_lit.io.tables.cells import BadCell, is_number_like
from kmeans_lit.io.tables.plan import Plan
from kmeans_lit.io.tables.table import Block, Table


def part_layouts(plan: Plan) -> dict[str, tuple[int, np.dtype]]:
    """Return the width and type of each matrix that the plan yields, by its name in a `Source`."""
    layouts = {"features": (plan.embedding or len(plan.features), np.dtype(plan.dtype))}
    if plan.label is not None:
        layouts["labels"] = 1, np.dtype(np.int32)
    if plan.weight is not None:
        layouts["weights"] = 1, np.dtype(np.float64)
    return layouts


def decode(part: str, table: Table, block: Block, plan: Plan, coder: ClassCoder) -> np.ndarray:
    if part == "labels" and plan.label is not None:
        labels = block.columns[plan.label]
        values = pc.unique(labels)
        return coder.encode(values.to_pylist())[pc.index_in(labels, values).to_numpy()][:, None]
    if part == "weights" and plan.weight is not None:
        return _numbers(table, block, [plan.weight], "float64")
    return _embeddings(table, block, plan) if plan.embedding else _numbers(table, block, plan.features, plan.dtype)


def _numbers(table: Table, block: Block, columns: list[int], dtype: str) -> np.ndarray:
    by_column = np.empty((len(columns), len(block)), dtype)
    texts = []
    for index, column in enumerate(columns):
        if table.types[column] == pa.string():
            texts.append(index)
        else:
            by_column[index] = _floats(block.columns[column], dtype)
    if texts:  # in one call, since a wide table has few rows to a block
        cells = pa.concat_arrays([block.columns[columns[index]] for index in texts])
        try:
            by_column[texts] = table.notation.parse(cells).reshape(len(texts), -1)
        except BadCell as bad:
            index, row = divmod(bad.index, len(block))
            raise _not_a_number(
                table.locate(block.places[row], columns[texts[index]]), cells[bad.index].as_py()
            ) from None
    return np.ascontiguousarray(by_column.T)


def _embeddings(table: Table, block: Block, plan: Plan) -> np.ndarray:
    lists = block.columns[plan.features[0]]
    lengths = pc.fill_null(pc.list_value_length(lists), 0).to_numpy()
    if len(wrong := np.flatnonzero((lengths != plan.embedding) & (lengths > 0))):
        raise UserError(
            f"{table.locate(block.places[wrong[0]], plan.features[0])} holds {lengths[wrong[0]]} numbers, "
            f"but the first rows hold {plan.embedding}. All embeddings must have one length."
        )
    present = _floats(lists.flatten(), plan.dtype).reshape(-1, plan.embedding)
    if len(present) == len(block):
        return present
    rows = np.full((len(block), plan.embedding), np.nan, plan.dtype)
    rows[lengths > 0] = present
    return rows


def _floats(cells: pa.Array, dtype: str) -> np.ndarray:
    return cells.cast(dtype, safe=False).to_numpy(zero_copy_only=False)


def _not_a_number(place: str, cell: str) -> UserError:
    mend = "Correct the cell or empty it, or leave the column out with data.columns."
    if is_number_like(cell) and re.fullmatch(r"[-+\d.,'\s]+", cell):
        mend = "Correct it, or name the decimal mark with data.decimal=point or comma, which also allows thousands."
    elif is_number_like(cell):
        mend = "Save the column as plain numbers, or leave it out with data.columns."
    return UserError(f"{place}: {cell[:40]!r} is not a number. {mend}")
