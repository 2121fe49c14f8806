"""`results.describe`: each cluster's telling words and its representative's text, from one read of a column."""

from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kmeans_lit.errors import UserError
from kmeans_lit.io.source import Source
from kmeans_lit.progress import progress_bar
from kmeans_lit.report.csv_files import write_table_csv
from kmeans_lit.runs.results.external_sort import sorted_by
from kmeans_lit.runs.results.label_files import read_back
from kmeans_lit.runs.results.outputs import Stage
from kmeans_lit.runs.results.profiling import name_representatives
from kmeans_lit.runs.results.result_table import own_column
from kmeans_lit.tabular.table import as_plain, plain_type

DESCRIPTIONS = "descriptions.csv"
TEXT_TYPES = pa.string(), pa.binary(), pa.large_binary()
SAMPLED, FEWEST, MOST = 100_000, 100, 1_000  # texts in all, and of a cluster
START_BYTES = 3_000  # about as much of a text as an encoder reads
QUOTED = 200  # characters


def text_column(option: Any, source: Source) -> str:
    """Return the name of the column that `results.describe` means."""
    name = own_column("results.describe", option, source)
    assert source.own is not None
    if (kind := plain_type(next(source.own.read([name]))[name].type)) not in TEXT_TYPES:
        raise UserError(f"results.describe needs a column of text, but '{name}' holds {kind}.")
    return name


def write_descriptions(column: str, stage: Stage) -> None:
    """The sampled texts are sorted on disk, so that only one cluster's are in memory at a time."""
    from kmeans_lit.report.words import Corpus, telling_words  # slow to import

    summary, corpus, quotes, candidates = stage.summary, Corpus(), dict[int, str](), {}
    sample = _sample(column, stage, corpus.add, quotes)
    blocks = sorted_by(lambda block: block["cluster"].to_numpy(), sample, stage.folder)
    rows = (row for block in blocks for row in zip(*block.to_pydict().values(), strict=True))
    with progress_bar("Describing", stage.model.k, stage.progress, "clusters") as bar:
        for cluster, members in groupby(rows, lambda row: row[0]):
            _, texts, terms = zip(*members, strict=True)
            candidates[cluster] = corpus.candidates(texts, terms)
            bar.update()
    words = telling_words(candidates)
    profiles = {profile["cluster"]: profile for profile in (stage.finished or summary).get("profiles", [])}
    lines = []
    for cluster in np.flatnonzero(summary["sizes"]).tolist():
        own, text = words.get(cluster, []), quotes.get(cluster, "")
        description = ": ".join(filter(None, [", ".join(own), text and f"“{text}”"]))
        profiles.setdefault(cluster, {"cluster": cluster}).update(description=description, words=own, text=text)
        lines.append({"cluster": cluster, "rows": summary["sizes"][cluster], "words": ", ".join(own), "text": text})
    summary |= {"text_column": column, "profiles": [profiles[cluster] for cluster in sorted(profiles)]}
    name_representatives(stage)  # `predict` draws no picture, which would have
    write_table_csv(stage.folder / DESCRIPTIONS, [pa.Table.from_pylist(lines)])


def _sample(column: str, stage: Stage, terms_of: Callable[[str], str], quotes: dict[int, str]) -> Iterator[pa.Table]:
    """Yield the starts of about as many texts of each cluster. Put the representatives' into `quotes`."""
    source, top, generator = stage.dataset.source, 0, np.random.default_rng(0)
    assert source.own is not None
    chances = np.clip(SAMPLED // stage.model.k, FEWEST, MOST) / np.maximum(stage.summary["sizes"], 1)
    representatives = np.array(stage.summary["representatives"], float)
    for block in stage.tracked("Reading texts", source.own.read([column])):
        rows, top = np.arange(top, top + len(block)), top + len(block)
        labels = read_back(stage, rows)[0]
        chosen = (generator.random(len(rows)) < chances[labels]) | (rows == representatives[labels])
        if source.weights is not None:
            chosen &= source.weights.read(rows[:1], rows[-1:] + 1)[:, 0] > 0
        starts = pc.binary_slice(as_plain(block[column]).filter(chosen).cast(pa.large_binary()), 0, START_BYTES)
        found = []
        for row, cluster, start in zip(rows[chosen], labels[chosen].tolist(), starts.to_pylist(), strict=True):
            if cluster >= 0 and (text := " ".join((start or b"").decode(errors="ignore").split())):
                found.append({"cluster": cluster, "text": text, "terms": terms_of(text)})
                if row == representatives[cluster]:
                    quotes[cluster] = text[:QUOTED] + "…" * (len(text) > QUOTED)
        if found:
            yield pa.Table.from_pylist(found)
