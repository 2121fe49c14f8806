"""From labels as they were typed to class codes."""

import unicodedata
from collections.abc import Iterable, Mapping
from functools import partial

import numpy as np

from kmeans_lit.errors import UserError
from kmeans_lit.io.matrix import DerivedMatrix, Matrix
from kmeans_lit.progress import progress_bar

# In lower case. Features share these spellings.
MISSING = ("", "na", "n/a", "nan", "null", "#n/a", "<na>", "\\n")
MAX_CLASSES = 50_000
CELLS_PER_READ = 1 << 20


def class_name(value: object) -> str:
    """Return the class that a label stands for, or the empty string for none."""
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    if isinstance(value, float | np.floating) and value.is_integer():
        value = int(value)  # one missing label turns a column of integers into floats
    name = "" if value is None else unicodedata.normalize("NFC", str(value).strip())
    return "" if name.lower() in MISSING else name


def unlabelled_note(spellings: Mapping[str, int]) -> list[str]:
    """`spellings` counts the labels, such as NA, that are taken for none although they might be a class."""
    rows, names = sum(spellings.values()), " or ".join(map(repr, sorted(spellings)[:4]))
    note = f"{rows:,} row{'s have' if rows > 1 else ' has'} the label {names}, which counts as no label."
    return [f"{note} If it is a class, give it another name."] if rows else []


class ClassCoder:
    """Numbers the classes in the order it meets them."""

    def __init__(self, classes: Iterable[str] = ()) -> None:
        self.codes = {name: code for code, name in enumerate(classes)}

    def encode(self, values: Iterable[object]) -> np.ndarray:
        codes = [self.codes.setdefault(name, len(self.codes)) if name else -1 for name in map(class_name, values)]
        _check_count(len(self.codes))
        return np.array(codes, np.int32)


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
            _check_count(len(values))
            bar.update(len(block))
    coder = ClassCoder()
    look_up = partial(_look_up, values, coder.encode(values))
    return DerivedMatrix(labels, look_up, labels.shape, np.dtype(np.int32)), list(coder.codes)


def _check_count(classes: int) -> None:
    if classes > MAX_CLASSES:
        raise UserError(f"data.label has over {MAX_CLASSES:,} different values. Name a column of classes, not of ids.")


def _look_up(sorted_values: np.ndarray, codes: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return codes[np.searchsorted(sorted_values, labels)]
