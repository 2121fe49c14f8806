"""An opened input: what every reader returns, and all that training knows about files."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from kmeans_lit.io.matrix import Matrix


def locate_in_array(row: int, column: int | None) -> str:
    return f"row {row}" if column is None else f"row {row}, column {column}"


@dataclass(frozen=True)
class Source:
    """N rows of D features. A missing value is NaN. Everything here pickles.

    A later read gives the rows first read, or raises a `UserError` which says that the input changed.
    """

    features: Matrix
    # Gives what format 1 checkpoints know their input by, and may read the files for it. Empty for rows in memory.
    fingerprint: Callable[[], str] = str
    # The features' names, where the input names them.
    columns: list[str] | None = None
    # N x 1 integers that index `classes`, or -1 where a row has no label.
    labels: Matrix | None = None
    classes: list[str] = field(default_factory=list)
    # N x 1 numbers, not yet checked.
    weights: Matrix | None = None
    # The columns that are not features, each with the reason.
    left_out: dict[str, str] = field(default_factory=dict)
    # What else the reader decided and the user should hear, such as a skipped title.
    notes: list[str] = field(default_factory=list)
    # For a table: yields blocks of its identifier and text columns as typed, N rows in all (none, if it has no
    # such column). None for other input.
    carried: Callable[[], Iterator[dict[str, list[str]]]] | None = None
    # Names the file, line and column of a row and a feature, for an error message. It may be slow.
    locate: Callable[[int, int | None], str] = locate_in_array
    # False where reading backwards means decoding from the start, so that batches must come in order.
    seekable: bool = True
    # Every file that is read, those of labels and weights included, by its absolute path.
    files: list[Path] = field(default_factory=list)
