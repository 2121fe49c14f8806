"""An opened input: what every reader returns, and all that training knows about files."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kmeans_lit.io.matrix import Matrix
from kmeans_lit.tabular.columns import ColumnReading

if TYPE_CHECKING:
    import pyarrow as pa


def locate_in_array(row: int, column: int | None) -> str:
    return f"row {row}" if column is None else f"row {row}, column {column}"


def locate_among(locate: Callable[[int, int | None], str], columns: list[int], row: int, feature: int | None) -> str:
    """`locate` for features that were made from the given `columns` of another source."""
    return locate(row, None if feature is None else columns[feature])


@dataclass(frozen=True)
class OwnColumns:
    """The input's columns as they are stored, which a table of results may carry beside the labels."""

    names: list[str]  # in the input's order, features among them
    identifying: list[str]  # those that are identifiers, and the label's
    typed: bool  # false for text and sheets, whose cells all come as strings
    # Yields the named columns, at least one, for all N rows in order: in blocks of bounded size and of one schema.
    read: Callable[[list[str]], Iterator["pa.RecordBatch"]]


@dataclass(frozen=True)
class Source:
    """N rows of D features. A missing value is NaN. Everything here pickles.

    A later read gives the rows first read, or raises a `UserError` which says that the input changed.
    """

    features: Matrix
    # The features' names, where the input names them.
    columns: list[str] | None = None
    # N x 1 integers that index `classes`, or -1 where a row has no label.
    labels: Matrix | None = None
    classes: list[str] = field(default_factory=list)
    # N x 1 numbers, not yet checked.
    weights: Matrix | None = None
    # The columns that are not features, each with the reason.
    left_out: dict[str, str] = field(default_factory=dict)
    # The left-out columns that data.scale=auto would use.
    preparable: list[str] = field(default_factory=list)
    # How each feature of a table was read, unless all are plain numbers and nothing is to be prepared.
    readings: list[ColumnReading] = field(default_factory=list)
    # Whether the features are one column of vectors.
    embedded: bool = False
    # How it was read, in plain values that a model keeps: see `fitted`.
    reading: dict[str, Any] = field(default_factory=dict)
    # What else the reader decided and the user should hear, such as a skipped title.
    notes: list[str] = field(default_factory=list)
    # The stored columns, which only tables and arrays with `data.ids` have.
    own: OwnColumns | None = None
    # Names the file, line and column of a row and a feature, for an error message. It may be slow.
    locate: Callable[[int, int | None], str] = locate_in_array
    # False where reading backwards means decoding from the start, so that batches must come in order.
    seekable: bool = True
    # The sizes of Parquet's row groups, if the rows are not cached and batches can be mixed from several groups.
    groups: tuple[int, ...] = ()
    # Every file that is read, those of labels and weights included, by its absolute path.
    files: list[Path] = field(default_factory=list)
