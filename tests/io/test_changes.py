"""An input that changes during a run gives the rows first read, or an error that says so."""

import os
import pickle

import numpy as np
import pandas as pd
import pytest

from kmeans_lit.errors import UserError
from kmeans_lit.io.formats.delimited import TextTable

X = np.random.default_rng(0).integers(100, 999, (60, 3)).astype(float)


def save(path, array):
    frame = pd.DataFrame(array, columns=list("abc")).assign(name=[f"n{value:.0f}" for value in array[:, 0]])
    with path.open("wb") as file:
        if path.suffix == ".npy":
            np.save(file, np.asarray(array, order="F" if path.stem == "fortran" else "C"))
        else:
            {".csv": frame.to_csv, ".pq": frame.to_parquet, ".xlsx": frame.to_excel}[path.suffix](file, index=False)


def rewrite(path):
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # a file system's clock may tick only every 10 ms
        save(path, X[::-1])
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace(path):
    save(other := path.with_stem("other"), X[::-1])
    other.replace(path)


CHANGES = {
    "rewritten": rewrite,
    "replaced": replace,
    "truncated": lambda path: os.truncate(path, 200),
    "moved": lambda path: path.rename(path.with_stem("moved")),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", ["x.npy", "fortran.npy", "x.csv", "x.pq", "x.xlsx"])
def test_every_later_read_is_true_or_refused(name, change, any_size, tmp_path, load, rows, carried):
    save(path := tmp_path / name, X)
    source = load(path, label=1, weight=2, **any_size)
    reads = [lambda part=part: rows(getattr(source, part)).tolist() for part in ("features", "labels", "weights")]
    reads += [lambda: source.locate(59, 0), lambda: source.own and carried(source)]
    first = [read() for read in reads]
    source = pickle.loads(pickle.dumps(source))
    CHANGES[change](path)
    for read, before in 2 * list(zip(reads, first, strict=True)):
        try:
            assert read() == before
        except UserError as error:
            assert "input changed" in str(error) and name in str(error)


def test_rows_already_read_outlive_their_file(tmp_path, load, rows, any_size):
    np.save(tmp_path / "x.npy", np.ones((2**20, 1)))
    batch = rows(load(tmp_path / "x.npy").features)
    os.truncate(tmp_path / "x.npy", 0)
    assert batch.sum() == 2**20


def test_a_file_of_weights_is_watched_too(tmp_path, load, rows, monkeypatch):
    monkeypatch.setattr("kmeans_lit.io.matrix.SMALL_BYTES", 0)
    save(tmp_path / "x.csv", X)
    np.save(tmp_path / "w.npy", X[:, 0])
    source = load(tmp_path / "x.csv", weight=tmp_path / "w.npy")
    np.save(tmp_path / "w.npy", X[:, 1])
    with pytest.raises(UserError, match=r"input changed.*w.npy"):
        rows(source.weights)


def test_a_change_during_the_first_read_is_refused(tmp_path, load, any_size, cache, monkeypatch):
    save(path := tmp_path / "x.csv", X)
    blocks = TextTable.blocks
    monkeypatch.setattr(TextTable, "blocks", lambda *args: rewrite(path) or blocks(*args))
    with pytest.raises(UserError, match="input changed"):
        load(path, **any_size)
    assert not list(cache.rglob("*.bin"))
