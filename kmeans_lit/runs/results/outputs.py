"""What a result is, what its writer gets to work with, and which results a command has yet to write."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from kmeans_lit.core.evaluate.labelling import Observer
from kmeans_lit.core.model import Model
from kmeans_lit.data.dataset import Dataset
from kmeans_lit.data.first_read import Drawn
from kmeans_lit.io.source import OwnColumns, Source
from kmeans_lit.parallel.distributed import World
from kmeans_lit.progress import progress_bar
from kmeans_lit.runs.summary import Measures
from kmeans_lit.tabular.choice import EMPTY
from kmeans_lit.tabular.identifiers import IDENTIFIER, SHARED_CODE, naming_rank
from kmeans_lit.tabular.personal import is_personal
from kmeans_lit.tabular.table import as_plain, as_typed
from kmeans_lit.variants.codebooks import books_of

SUMMARY = "summary.json"
Block = TypeVar("Block", bound=Sized)


class RowIds:
    """The identifiers of a few rows, picked up while the input's columns are read for a result table."""

    def __init__(self, own: OwnColumns, column: str, rows: Sequence[int | None]) -> None:
        self.own, self.column, self.rows = own, column, rows
        self._wanted, self._found = np.unique([row for row in rows if row is not None]), dict[int, str]()

    @classmethod
    def of(cls, source: Source, rows: Sequence[int | None]) -> "RowIds | None":
        reasons = {name: source.left_out.get(name, IDENTIFIER) for name in source.own.identifying} if source.own else {}
        names = [name for name, reason in reasons.items() if reason not in ("the label", EMPTY, SHARED_CODE)]
        names = [name for name in names if not is_personal(name)]
        if source.own is None or not names:
            return None
        return cls(source.own, min(names, key=lambda name: naming_rank(name, reasons[name])), rows)

    def watching(self, source: Source) -> Source:
        """Return `source`, whose readers now hand over the identifiers in passing."""
        return replace(source, own=replace(self.own, read=self._read))

    def values(self, tracked: Callable[[Iterable[pa.RecordBatch]], Iterable[pa.RecordBatch]]) -> list[str | None]:
        """Read the column, unless a result has done so, as far as the last of the rows."""
        blocks = iter(tracked(self._read([self.column])))
        while len(self._found) < len(self._wanted) and next(blocks, None) is not None:
            pass
        return [None if row is None else self._found.get(row) or None for row in self.rows]

    def _read(self, names: list[str]) -> Iterator[pa.RecordBatch]:
        top = 0
        for block in self.own.read(names):
            rows = self._wanted[slice(*np.searchsorted(self._wanted, [top, top + len(block)]))]
            if self.column in names and len(rows):
                cells = as_plain(block.column(names.index(self.column))).take(rows - top)
                self._found |= zip(rows.tolist(), as_typed(cells), strict=True)
            top += len(block)
            yield block


@dataclass
class Stage:
    """All that the writer of a result gets to work with."""

    folder: Path  # local, and holding an empty file for each result
    model: Model
    dataset: Dataset
    world: World
    progress: bool
    # These are set once the rows are labelled. `predict` sets only the summary.
    summary: dict[str, Any] = field(default_factory=dict)
    checkpoint: bytes | memoryview = b""
    sample: Drawn | None = None
    measures: Measures | None = None  # not for codebooks
    finished: dict[str, Any] | None = None  # the summary of the finished run that results are added to
    marks: Path | None = None  # that run's duplicate_of.npy, if it still holds
    ids: RowIds | None = None  # of the representatives, where the input has any

    def __post_init__(self) -> None:
        for book in books_of(self.model):
            book.job_rows = self.dataset.shape[0]

    def tracked(self, task: str, blocks: Iterable[Block]) -> Iterator[Block]:
        """Show the leader's progress through the rows."""
        with progress_bar(task, self.dataset.shape[0], self.progress) as bar:
            for block in blocks:
                yield block
                bar.update(len(block))


Columns = Callable[[Stage, slice], dict[str, Any]]  # some rows' cells, as Arrow or NumPy arrays by name


@dataclass(frozen=True)
class Output:
    """Result files that are made together. Outputs are written in order, so each may read those before it."""

    names: list[str]
    observer: Callable[[Stage], Observer] | None = None  # fed in every process, as the rows are labelled
    write: Callable[[Stage], str | None] | None = None  # run by the leader afterwards; may return a note for the user
    optional: bool = False  # whether `results.*` decides that they are written
    setting: Any = None  # the option that their content depends on. Files that were written for another are replaced.
    source: bool = False  # whether other results are made from them
    columns: Columns | None = None  # what the result table gets of them
    keys: tuple[str, ...] = ()  # what `write` puts into `stage.summary`, and a finished run's summary takes over


@dataclass(frozen=True)
class Results:
    """The outputs of one command."""

    outputs: list[Output]
    options: dict[str, Any]  # those that asked for them, if not at their defaults
    tree: list[int]  # the number of clusters in each level above the K
    finished: dict[str, Any] | None = None  # the summary of the finished run that they add to
    kept: frozenset[str] = frozenset()  # the files of that run which stay as they are
    told: Container[str] = ()  # notes that a sweep's earlier jobs have printed

    @property
    def names(self) -> list[str]:
        """All that is to be published, in order. The summary comes last, so it shows that all is there."""
        names = [*(name for output in self.outputs for name in output.names), SUMMARY]
        return [name for name in names if name not in self.kept]

    @property
    def made(self) -> list[Output]:
        """Those to be published, and those that others are made from."""
        return [output for output in self.outputs if output.source or not self.kept.issuperset(output.names)]

    @property
    def staged(self) -> list[str]:
        return [*(name for output in self.made for name in output.names), SUMMARY]

    @property
    def settings(self) -> dict[str, Any]:
        """The summary's record of the results that were asked for, each by its first file, and of the options."""
        asked = {output.names[0]: output.setting for output in self.made if output.optional or output.setting}
        return (self.finished or {}).get("results", {}) | asked | ({"options": self.options} if self.options else {})

    def observers(self, stage: Stage) -> list[Observer]:
        return [output.observer(stage) for output in self.made if output.observer]

    def without(self, names: list[str]) -> "Results":
        return replace(self, outputs=[output for output in self.outputs if output.names[0] not in names])

    def adding_to(self, finished: dict[str, Any] | None, missing: list[str]) -> "Results":
        """Return what is left to write in a `finished` run: what is `missing`, or now has another setting."""
        if finished is None:
            return self
        recorded, kept = finished.get("results", {}), frozenset[str]()
        possible = self.without(finished.get("omitted", []))
        for output in possible.outputs:
            present = set(output.names).difference(missing)
            # Without a setting any content will do, so long as all the files share it.
            whole = output.setting is None and len(present) == len(output.names)
            if whole or output.setting == recorded.get(output.names[0]):
                kept |= present
        left = replace(possible, finished=finished, kept=kept)
        same = left.settings | {"options": None} == recorded | {"options": None}
        return replace(left, kept=kept | {SUMMARY}) if same else left
