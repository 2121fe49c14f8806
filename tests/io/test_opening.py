import hashlib
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from kmeans_lit.checkpoint import format_1
from kmeans_lit.config import DataConfig
from kmeans_lit.io import open_builtin, open_memory
from kmeans_lit.io.formats.delimited import TextTable
from kmeans_lit.io.formats.excel import SheetTable
from kmeans_lit.io.formats.parquet import ParquetTable

FRAME = pd.DataFrame({"name": [f"n{row}" for row in range(300)], "x": np.arange(300) * 7 % 11 + 0.5})


@pytest.mark.parametrize(
    ("name", "reader", "save"),
    [
        ("x.csv", TextTable, FRAME.to_csv),
        ("x.xlsx", SheetTable, FRAME.to_excel),
        ("x.pq", ParquetTable, FRAME.to_parquet),
    ],
)
def test_a_small_table_is_parsed_once(name, reader, save, tmp_path, load, rows, carried, small_blocks, monkeypatch):
    save(tmp_path / name, index=False)
    calls, blocks = [], reader.blocks
    monkeypatch.setattr(reader, "blocks", lambda *args: calls.append(args) or blocks(*args))
    source = pickle.loads(pickle.dumps(load(tmp_path / name)))
    assert rows(source.features)[:, 0].tolist() == FRAME.x.tolist()
    assert carried(source) == {"name": FRAME.name.tolist()} and name in source.locate(299, 0)
    assert len(calls) == 1


def test_a_small_array_is_read_once(tmp_path, load, rows):
    np.save(tmp_path / "x.npy", [[0, 5], [1, 6]])
    np.save(tmp_path / "w.npy", [2, 3])
    source = load(tmp_path / "x.npy", label=0, weight=tmp_path / "w.npy")
    for file in tmp_path.glob("*.npy"):
        file.unlink()
    assert np.hstack([rows(source.labels), rows(source.features), rows(source.weights)]).tolist() == [
        [0, 5, 2],
        [1, 6, 3],
    ]


@pytest.mark.parametrize(
    ("path", "options", "stored"),
    [
        ("x.npy", {}, "c97116f8c25727a2f23e78c1c21d501d"),
        ("x.npy", {"label": 0, "weight": "y.npy"}, "7a0ba249b688e6f0bbdfe4d25a77296b"),
        ("x.csv", {"label": "c", "weight": "b"}, "6cb66bec5e6694f3c81d75471cd14025"),
    ],
)
def test_fingerprints_are_those_of_format_1_checkpoints(path, options, stored, tmp_path, fingerprint, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", np.arange(12, dtype="u1").reshape(4, 3))
    np.save("y.npy", np.arange(4, dtype="u1"))
    Path("x.csv").write_text("a,b,c\n1.5,2,x\n7,3,y\n")
    assert fingerprint(path, **options) == stored


def test_format_1_knows_a_built_in_set_by_its_name_and_rows_in_memory_by_their_values():
    config = DataConfig(name="iris")
    assert format_1.fingerprint(open_builtin(config), config) == "iris"
    expected = hashlib.sha256(FRAME.x[::2].to_numpy().tobytes()).hexdigest()
    assert format_1.fingerprint(open_memory(FRAME, config), config) == expected


def test_a_glob_follows_links_and_passes_over_hidden_folders(tmp_path, load, rows):
    for value, folder in enumerate(["data/a", "elsewhere", "data/.snapshot"]):
        (tmp_path / folder).mkdir(parents=True)
        np.save(tmp_path / folder / "x.npy", [value])
    (tmp_path / "data/b").symlink_to(tmp_path / "elsewhere")
    for pattern in ("*/x.npy", "**/*.npy"):
        source = load(tmp_path / "data" / pattern)
        assert rows(source.features).tolist() == [[0], [1]] and source.notes == ["Not read as shards: .snapshot/x.npy."]
    assert rows(load(tmp_path / "data/.s*/x.npy").features).tolist() == [[2]]


def test_a_glob_reads_a_folder_once_however_many_links_lead_to_it(tmp_path, load, rows):
    for value in range(2):
        (tmp_path / f"v{value}").mkdir()
        np.save(tmp_path / f"v{value}/x.npy", [value])
    (tmp_path / "latest").symlink_to("v1")
    assert rows(load(tmp_path / "*/x.npy").features).tolist() == [[0], [1]]
    (tmp_path / "v0/again").symlink_to(".")
    assert rows(load(tmp_path / "**/*.npy").features).tolist() == [[0], [1]]


def test_a_folder_that_may_not_be_listed_is_named(tmp_path, load, monkeypatch):
    def scandir(path, scandir=os.scandir):
        if str(path).endswith("closed"):
            raise PermissionError
        return scandir(path)

    for folder in ("open", "closed"):
        (tmp_path / folder).mkdir()
        np.save(tmp_path / folder / "x.npy", [1])
    monkeypatch.setattr(os, "scandir", scandir)
    for pattern in ("*/*.npy", "**/*.npy"):
        assert load(tmp_path / pattern).notes == ["Not read as shards: closed/."]
    assert load(tmp_path / "*/x.npy").features.shape == (2, 1)  # a name that is spelt out needs no listing


def test_importing_the_readers_loads_no_heavy_library():
    code = "import sys, kmeans_lit.io; print({'pyarrow', 'openpyxl', 'torch', 'pandas'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
