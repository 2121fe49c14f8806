"""From labels as they were typed to class codes."""

import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from kmeans_lit.errors import UserError
from kmeans_lit.io.limits import check_classes
from kmeans_lit.io.matrix import Matrix
from kmeans_lit.progress import progress_bar

# In lower case. Features share these spellings.
MISSING = ("", "na", "n/a", "nan", "null", "#n/a", "<na>", "\\n")
CELLS_PER_READ = 1 << 20


def class_name(value: object) -> str:
    """Return the class that a label stands for, or the empty string for none."""
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    if isinstance(value, float | np.floating) and value.is_integer():
        value = int(value)  # one missing label turns a column of integers into floats
    name = "" if value is None else unicodedata.normalize("NFC", str(value).strip())
    return "" if name.lower() in MISSING else name


class ClassCoder:
    """Numbers the classes in the order it meets them."""

    def __init__(self, classes: Iterable[str] = ()) -> None:
        self.codes = {name: code for code, name in enumerate(classes)}

    def encode(self, values: Iterable[object]) -> np.ndarray:
        codes = [self.codes.setdefault(name, len(self.codes)) if name else -1 for name in map(class_name, values)]
        check_classes(len(self.codes))
        return np.array(codes, np.int32)


@dataclass(frozen=True)
class CodedMatrix:
    """The class codes of stored labels, looked up as they are read."""

    labels: Matrix
    values: np.ndarray  # sorted
    codes: np.ndarray

    @property
    def shape(self) -> tuple[int, int]:
        return self.labels.shape

    @property
    def dtype(self) -> np.dtype:
        return self.codes.dtype

    def read(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        return self.codes[np.searchsorted(self.values, self.labels.read(starts, stops))]


def encode_labels(labels: Matrix, stored_width: int, progress: bool) -> tuple[Matrix, list[str]]:
    """Return the codes and the classes of one column, which is stored in rows of `stored_width` cells."""
    if labels.dtype.kind not in "biufSU":
        raise UserError(f"data.label holds {labels.dtype.name} values. Give numbers or strings.")
    rows, step = labels.shape[0], max(1, CELLS_PER_READ // stored_width)
    values = np.empty(0, labels.dtype)
    with progress_bar("Reading labels", rows, progress) as bar:
        for start in range(0, rows, step):
            block = labels.read(np.array([start]), np.array([min(rows, start + step)]))
            values = np.union1d(values, block)
            check_classes(len(values))
            bar.update(len(block))
    coder = ClassCoder()
    return CodedMatrix(labels, values, coder.encode(values)), list(coder.codes)
