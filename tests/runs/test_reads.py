"""How often a whole job reads its input."""

import numpy as np
import pandas as pd
import pytest

from kmeans_lit.data import batch_plan, loader
from kmeans_lit.io import matrix, tables
from kmeans_lit.io.formats.delimited import TextTable
from kmeans_lit.runs.results import plan as results
from tests.support import blobs, train

ROWS, K, SAMPLE = blobs(5000, 4, spread=4)[0], 3, 50


@pytest.fixture
def reads(monkeypatch):
    """Return a list that gets the share of the rows that each read of a file takes."""
    shares, read, blocks = [], matrix.FileMatrix.read, TextTable.blocks

    def read_rows(file, starts, stops, out=None):
        if file.path.name == "path.npy":
            shares.append((stops - starts).sum() / len(ROWS))
        return read(file, starts, stops, out)

    monkeypatch.setattr(matrix.FileMatrix, "read", read_rows)
    monkeypatch.setattr(TextTable, "blocks", lambda *arguments: shares.append(1) or blocks(*arguments))
    monkeypatch.setattr(batch_plan, "BATCH_BYTES", 16_000)
    monkeypatch.setattr(results, "VIEW_ROWS", SAMPLE)
    return shares


def run(folder, kind, algorithm="minibatch"):
    pd.DataFrame(ROWS).add_prefix("x").assign(name="a").to_csv(folder / "rows.csv", index=False)
    data = {"path": folder / "rows.csv" if kind == "csv" else ROWS}
    return train(folder / "out", data, {"algorithm": algorithm, "sample_size": SAMPLE}, k=K)


@pytest.mark.parametrize("kind", ["npy", "csv"])
def test_a_small_input_is_read_once(tmp_path, reads, kind):
    run(tmp_path, kind)
    assert reads == [1]


@pytest.mark.parametrize("algorithm", ["minibatch", "lloyd"])
def test_a_large_array_is_read_once_an_epoch_and_three_times_more(tmp_path, reads, monkeypatch, algorithm):
    monkeypatch.setattr(matrix, "SMALL_BYTES", 0)
    monkeypatch.setattr(loader, "KEPT_BYTES", 0)
    epochs = run(tmp_path, "npy", algorithm)["epochs"]
    assert np.sum(reads) == pytest.approx(epochs + 3 + (2 * SAMPLE + K) / len(ROWS))


def test_a_large_table_is_parsed_for_the_cache_and_for_labels_csv(tmp_path, reads, monkeypatch):
    monkeypatch.setattr(tables, "SMALL_FILE_BYTES", 0)
    run(tmp_path, "csv")
    assert reads == [1, 1]
