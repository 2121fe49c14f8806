"""Whole fits of Parquet that is sorted by cluster, and that no cache holds."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from kmeans_lit.data import first_read, loader
from kmeans_lit.io import tables
from kmeans_lit.runs.training import read_checkpoint
from tests.processes import TRAIN, finish
from tests.support import blobs, train

ROWS = blobs(24_000, 8, 40, spread=2)[0]


@pytest.fixture(autouse=True)
def _large_shards(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tables, "SMALL_FILE_BYTES", 0)
    monkeypatch.setattr(loader, "KEPT_BYTES", 0)
    monkeypatch.setattr(first_read, "REMEMBERED_ROWS", 400)
    Path("rows").mkdir()
    for shard, rows in enumerate(np.split(ROWS, 4)):
        table = pa.table({"v": pa.FixedSizeListArray.from_arrays(rows.ravel(), 8)})
        pq.write_table(table, f"rows/{shard}.parquet", row_group_size=500)


def run(out, cache_gb=0, **options):
    data = {"path": "rows", "cache_gb": cache_gb, "batch_size": 3000}
    return train(Path(out), data, {"sample_size": 400}, k=40, resume=True, **options)


@pytest.mark.usefixtures("max_steps_interrupts")
def test_the_fit_is_as_good_as_a_cached_one_and_resumes_to_the_same_bits():
    assert run("whole")["inertia"] == pytest.approx(run("cached", cache_gb=1)["inertia"], rel=0.005)
    run("out", trainer={"max_steps": 4})
    saved = read_checkpoint(Path("out/model.ckpt"))
    assert saved["KMeansDataModule"]["plan"]["lanes"] == 32
    run("out", trainer={"max_steps": 12})
    run("out", cache_gb=1)  # a stored plan holds wherever the rows come from
    assert Path("out/centers.npy").read_bytes() == Path("whole/centers.npy").read_bytes()


def test_two_processes_give_the_same_fit(start):
    patches = (
        "import kmeans_lit.io.tables as s, kmeans_lit.data.first_read as f\n"
        "s.SMALL_FILE_BYTES, f.REMEMBERED_ROWS = 0, 400\n"
    )
    Path("large.py").write_text(patches + Path(TRAIN).read_text())
    options = "k=40", "data.path=rows", "data.cache_gb=0", "data.batch_size=3000", "model.sample_size=400"
    assert "48 row groups" in finish(start(Path("large.py").absolute(), *options, "trainer.devices=2", "out=two"))
    one, two = run("one"), json.loads(Path("two/summary.json").read_text())
    assert (two["sizes"], two["epochs"]) == (one["sizes"], one["epochs"])
