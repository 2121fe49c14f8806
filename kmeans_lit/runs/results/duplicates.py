"""`results.duplicates`: duplicate_of.npy, and the table's column `duplicate_of`."""

import shutil
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from tempfile import TemporaryFile
from typing import IO, Any

import numpy as np
import pyarrow as pa

from kmeans_lit.errors import UserError
from kmeans_lit.io.matrix import in_blocks, nonzeros_of
from kmeans_lit.io.source import Source
from kmeans_lit.progress import progress_bar
from kmeans_lit.runs.results.copy_search import CopySearch
from kmeans_lit.runs.results.external_sort import sorted_by
from kmeans_lit.runs.results.label_files import write_header
from kmeans_lit.runs.results.outputs import Output, RowIds, Stage
from kmeans_lit.runs.results.record_file import RecordFile
from kmeans_lit.runs.results.result_table import own_column
from kmeans_lit.tabular.cells import Notation, stated_notation
from kmeans_lit.tabular.columns import numbers_among
from kmeans_lit.tabular.dates import read_dates
from kmeans_lit.tabular.table import as_plain, as_typed, side_by_side
from kmeans_lit.wording import counted

DUPLICATES = "duplicate_of.npy"
IDS = "duplicate_of.arrow"  # a scratch file, with the id of the row that each row copies
BLOCK_ROWS = 2**16


def duplicates_output(threshold: float, column: Any, source: Source) -> Output:
    if nonzeros_of(source.features) is not None or source.readings or source.features.shape[1] < 2:
        raise UserError(
            "results.duplicates compares dense vectors by their cosine. It is not for sparse rows, a single column, or "
            "a table whose columns are prepared, as flags are. Name the vectors in data.columns, or leave it out."
        )
    keep_by = None if column is None else own_column("results.keep_by", column, source)
    if keep_by is not None:
        next(_ranks(source, keep_by))  # a wrong column is refused before the fit
    write, setting = partial(_write, threshold, keep_by), [threshold, keep_by]
    return Output(
        [DUPLICATES], write=write, optional=True, setting=setting, source=True, columns=_column, keys=("duplicates",)
    )


def _ranks(source: Source, column: str) -> Iterator[np.ndarray]:
    """Yield keys that put the column's highest number or latest date first, and missing values last."""
    assert source.own is not None
    notation = stated_notation(source.reading.get("decimal")) or Notation()
    missing = [value.strip().lower() for value in source.reading.get("missing_values", [])]
    spellings = {"false": "0", "true": "1"} | dict.fromkeys(missing, "")
    for block in source.own.read([column]):
        texts = as_typed(as_plain(block.column(0)))
        cells = pa.array([spellings.get(text.strip().lower(), text) for text in texts])
        values, bad = (Notation() if source.own.typed else notation).read(cells)
        if bad.any():
            values, undated = read_dates(cells, "")
            if undated.any():
                raise UserError(
                    f"results.keep_by takes numbers, or dates like 2024-01-31, and {column!r} holds "
                    f"{texts[np.argmax(bad & undated)][:40]!r}. If that means no value, list it in data.missing_values."
                )
        yield np.where(np.isnan(values) | np.isin(values, numbers_among(missing)), np.inf, -values)


def _write(threshold: float, keep_by: str | None, stage: Stage) -> str:
    with (stage.folder / DUPLICATES).open("wb") as file:
        if stage.finished and stage.marks:
            with stage.marks.open("rb") as earlier:
                shutil.copyfileobj(earlier, file)
            copies = stage.finished["duplicates"]
        else:
            copies = _search(threshold, keep_by, stage, file)
    stage.summary["duplicates"] = copies
    note = f"{DUPLICATES} marks {copies:,} of {counted(stage.dataset.shape[0], 'row')} as near copies."
    if (own := stage.dataset.source.own) and own.identifying and not _write_ids(stage, copies):
        note += " No column identifies every kept row, so duplicate_of holds row numbers."
    return note


def _search(threshold: float, keep_by: str | None, stage: Stage, file: IO[bytes]) -> int:
    """Write the marks to `file`, and return the number of copies."""
    total, width = stage.dataset.readable.shape
    write_header(file, np.dtype("<i8"), (total,))
    header = file.tell()
    file.writelines(np.full(min(BLOCK_ROWS, total - top), -1, "<i8").data for top in range(0, total, BLOCK_ROWS))
    with TemporaryFile(dir=stage.folder) as scratch:
        records = RecordFile(scratch, np.result_type(stage.dataset.readable.dtype, np.float16), width)
        keyed = _comparable(stage, records, keep_by)
        count = records.move(0, (block for _, block in (records.sort(keyed, stage.folder) if keep_by else keyed)))

        def settle(rows: np.ndarray, originals: np.ndarray) -> None:
            bar.update(len(rows))
            for row, original in zip(rows[originals >= 0].tolist(), originals[originals >= 0].tolist(), strict=True):
                file.seek(header + 8 * row)
                file.write(original.to_bytes(8, "little"))

        with progress_bar("Finding near copies", count, stage.progress) as bar:
            return count - CopySearch(records, count, threshold, stage.model, stage.folder, settle).thin(0, count)


def _comparable(stage: Stage, records: RecordFile, keep_by: str | None) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the ranks and the records of the rows that have a direction."""
    source, top = stage.dataset.source, 0
    streams = [stage.tracked("Reading vectors", in_blocks(stage.dataset.readable))]
    for vectors, *ranks in side_by_side([*streams, _ranks(source, keep_by)] if keep_by else streams):
        block = np.zeros(len(vectors), records.kind)
        block["row"], block["vector"], top = np.arange(top, top + len(block)), vectors, top + len(block)
        if keep_by and keep_by in (names := source.columns or []):  # it says which copy is better, not what is one
            block["vector"][:, names.index(keep_by)] = 0
        directed = block["vector"].any(1) & np.isfinite(block["vector"]).all(1)
        if directed.any():
            yield (ranks[0] if ranks else block["row"])[directed], block[directed]


def _write_ids(stage: Stage, copies: int) -> bool:
    """Sort the rows by their originals, give them those rows' ids, and sort them back. Return whether all got one."""
    if (ids := RowIds.of(stage.dataset.source, [])) is None:
        return False
    tops = range(0, stage.dataset.shape[0], BLOCK_ROWS)
    blocks = ((top, read_marks(stage, slice(top, top + BLOCK_ROWS))) for top in tops)
    links = (pa.table({"row": top + np.arange(len(originals)), "of": originals}) for top, originals in blocks)
    ordered = sorted_by(lambda rows: rows["of"].to_numpy(), links, stage.folder)
    named = _with_ids(ordered, (as_plain(block.column(0)) for block in ids.own.read([ids.column])))
    first = next(named := sorted_by(lambda rows: rows["row"].to_numpy(), named, stage.folder))
    (path := stage.folder / IDS).touch(0o600)
    with path.open("wb") as file, pa.ipc.new_file(file, first.schema) as writer:
        for block in chain([first], named):
            writer.write_table(block.combine_chunks())
            copies -= sum(map(bool, as_typed(block["id"].drop_null())))
    if copies:  # some are left without an id, and would pass for kept
        path.unlink()
    return not copies


def _with_ids(links: Iterable[pa.Table], ids: Iterator[pa.Array]) -> Iterator[pa.Table]:
    top, cells = 0, next(ids)
    for block in links:
        while len(block):
            originals = block["of"].to_numpy()
            if len(here := originals[: originals.searchsorted(top + len(cells))]):
                found = cells.take(pa.array(here - top, mask=here < 0))
                yield pa.table({"row": block["row"][: len(here)], "id": found})
            if len(block := block[len(here) :]):
                top, cells = top + len(cells), next(ids)


def _column(stage: Stage, rows: slice) -> dict[str, pa.Array]:
    if not (stage.folder / IDS).exists():
        return {"duplicate_of": pa.array(originals := read_marks(stage, rows), mask=originals < 0)}
    with pa.memory_map(str(stage.folder / IDS)) as file:
        return {"duplicate_of": pa.concat_arrays(pa.ipc.open_file(file).read_all()["id"][rows].chunks)}


def read_marks(stage: Stage, rows: slice) -> np.ndarray:
    return np.array(np.load(stage.folder / DUPLICATES, mmap_mode="r")[rows])
