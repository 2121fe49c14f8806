"""tree.npy, and sample.npy: rows drawn as evenly over the tree as its clusters' sizes allow."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from kmeans_lit.runs.results.duplicates import DUPLICATES, read_marks
from kmeans_lit.runs.results.label_files import read_back, write_header
from kmeans_lit.runs.results.outputs import Output, Stage
from kmeans_lit.wording import counted

TREE, SAMPLE = "tree.npy", "sample.npy"
BLOCK_ROWS = 2**16  # a seed's sample depends on it
MOST_DRAWN_FROM = 10**9  # NumPy's limit for a hypergeometric draw


def sample_output(wanted: int, seed: int, earlier: dict[str, Any]) -> Output:
    """`earlier` has the settings of the tree and of the near copies, by file, where those are asked for."""
    write, setting = partial(_write_sample, wanted, seed, DUPLICATES in earlier), {"rows": wanted} | earlier
    return Output(
        [SAMPLE], write=write, optional=True, setting=setting, source=True, columns=_sampled, keys=("rows_sampled",)
    )


def write_tree(stage: Stage) -> None:
    np.save(stage.folder / TREE, np.column_stack(list(stage.model.tree.values())))


def tree_columns(stage: Stage, rows: slice) -> dict[str, Any]:
    labels = read_back(stage, rows)[0]
    padded = {count: np.append(level, -1).astype(labels.dtype) for count, level in stage.model.tree.items()}
    return {f"cluster_{count}": level[labels] for count, level in padded.items()}  # a dropped row's -1 stays so


def _write_sample(wanted: int, seed: int, has_copies: bool, stage: Stage) -> str:
    """Of a cluster's rows `left`, `due` are still to be drawn. A block gets its share by a hypergeometric draw."""
    k, rng = stage.model.k, np.random.default_rng(seed)
    left = sum((np.bincount(labels, minlength=k) for _, labels in _candidates(stage, has_copies)), np.zeros(k, int))
    total = stage.summary["rows_sampled"] = min(wanted, int(left.sum()))
    due = _quotas(left, [level.numpy() for level in stage.model.tree.values()], total, rng)
    with (stage.folder / SAMPLE).open("wb") as file:
        write_header(file, np.dtype("<i8"), (total,))
        for rows, labels in _candidates(stage, has_copies):
            here, scale = np.bincount(labels, minlength=k), left // MOST_DRAWN_FROM + 1
            drawn = rng.hypergeometric(due // scale, (left - due) // scale, here)
            left, due = left - here, due - drawn
            order = np.lexsort([rng.random(len(rows)), labels])
            ranks = np.arange(len(rows)) - np.repeat(here.cumsum() - here, here)
            file.write(np.sort(rows[order[ranks < np.repeat(drawn, here)]]).astype("<i8").tobytes())
    return f"{SAMPLE} has {counted(total, 'row')}" + (", since there are no more to draw." if total < wanted else ".")


def _sampled(stage: Stage, rows: slice) -> dict[str, Any]:
    sample, sampled = np.load(stage.folder / SAMPLE, mmap_mode="r"), np.zeros(rows.stop - rows.start, bool)
    first, last = sample.searchsorted([rows.start, rows.stop])
    sampled[sample[first:last] - rows.start] = True
    return {"sampled": sampled}


def _candidates(stage: Stage, has_copies: bool) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the numbers and the labels of the rows that are neither dropped nor copies."""
    for top in range(0, stage.dataset.shape[0], BLOCK_ROWS):
        labels = read_back(stage, rows := slice(top, top + BLOCK_ROWS))[0]
        kept = labels >= 0
        if has_copies:
            kept &= read_marks(stage, rows) < 0
        yield top + np.flatnonzero(kept), labels[kept]


def _quotas(sizes: np.ndarray, levels: list[np.ndarray], total: int, rng: np.random.Generator) -> np.ndarray:
    """Share out `total` from the top level down to the K clusters. A level has an entry for each of the K."""
    above, quotas = np.zeros(len(sizes), int), np.array([total])
    for level in [*reversed(levels), np.arange(len(sizes))]:
        rows = np.bincount(level, sizes).astype(int)
        parents, shares = np.zeros_like(rows), np.zeros_like(rows)
        parents[level] = above
        for parent in np.flatnonzero(quotas):
            shares[parents == parent] = _even_shares(rows[parents == parent], quotas[parent], rng)
        above, quotas = level, shares
    return quotas


def _even_shares(sizes: np.ndarray, total: int, rng: np.random.Generator) -> np.ndarray:
    """Small clusters give all their rows, and the others equally many. Lots decide who gives one more."""
    ascending = np.sort(sizes)
    # For each number of smallest clusters that give all, what is left for each of the others.
    most = ((total - (ascending.cumsum() - ascending)) // np.arange(len(sizes), 0, -1)).max()
    shares = np.minimum(sizes, most)
    shares[rng.choice(np.flatnonzero(sizes > most), total - shares.sum(), replace=False)] += 1
    return shares
