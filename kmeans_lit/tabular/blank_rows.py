"""Count the blank rows that a reader passed over, from the gaps between the others."""

import numpy as np

from kmeans_lit.tabular.table import CellBlock, Table


class BlankRows:
    def __init__(self) -> None:
        self.count, self.first = 0, ""
        self.expected: dict[Table, int] = {}

    def add(self, table: Table, block: CellBlock) -> None:
        ends = block.places if block.ends is None else block.ends
        expected = np.append(self.expected.get(table, table.first_place), ends[:-1] + 1)
        gaps = block.places - expected
        if not self.count and gaps.any():
            self.first = table.locate(expected[gaps > 0][0])
        self.count += int(gaps.sum())
        self.expected[table] = ends[-1] + 1

    def notes(self) -> list[str]:
        rows = f"{self.count:,} blank row{'s' * (self.count > 1)}"
        return [f"Skipped {rows} among the data, from {self.first} on."] if self.count else []
