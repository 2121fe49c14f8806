"""Point out the columns that may not be what they were taken for."""

import pyarrow as pa

from kmeans_lit.tabular.cells import quantity_among
from kmeans_lit.tabular.identifiers import TEXT, counts_rows
from kmeans_lit.tabular.table import CellBlock, Table

FEW_VALUES = 10  # such as 1st, 2nd and 3rd make good categories


def counter_notes(table: Table, sample: CellBlock, features: list[int]) -> list[str]:
    # A counter is at either end of a table, which spares looking at thousands of columns.
    return [
        f"'{table.column_name(column)}' rises by one from row to row. If it is an identifier, omit it by data.columns."
        for column in sorted({*features[:1], *features[-1:]})
        if counts_rows(table.notation.parse_leniently(sample.columns[column]))
    ]


def quantity_notes(table: Table, sample: CellBlock, left_out: dict[int, str], categories: list[int]) -> list[str]:
    fates = {column: "left out as text" for column, reason in left_out.items() if reason == TEXT}
    fates |= {at: "taken for categories" for at in categories if len(sample.columns[at].unique()) > FEW_VALUES}
    return [
        f"'{table.column_name(column)}' is {fate}, but holds values such as {example[:40]!r}. "
        "If it is a measurement, save it as plain numbers, with empty cells for missing ones."
        for column, fate in fates.items()
        if table.types[column] == pa.string() and (example := quantity_among(sample.columns[column]))
    ]
