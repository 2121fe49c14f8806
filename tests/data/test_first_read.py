"""The first read: what it finds in any number of threads, and when a resume may do without it."""

import hashlib
import json
import os
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

from kmeans_lit import KMeansDataModule, KMeansModule
from kmeans_lit.core import stats
from kmeans_lit.data import first_read
from kmeans_lit.errors import UserError
from kmeans_lit.io import matrix
from tests.support import blobs, stock_trainer

ROWS, WEIGHTS = blobs(3000, 4, 5)[0] + 100, np.arange(3000.0) % 3


@pytest.fixture(autouse=True)
def _in_chunks_of_100_rows(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(first_read, "CHUNK_CELLS", 1000)
    monkeypatch.setattr(matrix, "SMALL_BYTES", 0)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "u1"])
def test_threads_find_the_same_moments_and_digest(dtype, monkeypatch):
    np.save("rows.npy", rows := ROWS.astype(dtype))
    found = []
    for threads in (1, 3):
        monkeypatch.setattr("kmeans_lit.data.dataset.Dataset.readers", threads)
        found.append(KMeansDataModule("rows.npy", weight=WEIGHTS).dataset(checked=True))
    checksums = [zlib.crc32(part[top : top + 100]) for top in range(0, 3000, 100) for part in (rows, WEIGHTS)]
    digest = hashlib.sha256(json.dumps([3000, 4, checksums, []]).encode()).hexdigest()[:32]
    mean = np.average(rows.astype(float), 0, WEIGHTS)
    assert found[0].digest == found[1].digest == digest
    assert torch.equal(found[0].survey.deviation, found[1].survey.deviation)
    np.testing.assert_allclose(found[1].survey.mean, mean, rtol=1e-14)
    np.testing.assert_allclose(found[1].survey.deviation ** 2, np.average((rows - mean) ** 2, 0, WEIGHTS), rtol=1e-12)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.uint8], ids=str)
def test_the_compiled_moments_of_a_large_input(dtype, monkeypatch):
    monkeypatch.setattr(stats, "COMPILED_CELLS", 0)
    monkeypatch.setattr(stats, "TILE_CELLS", 100)
    rows = torch.from_numpy(ROWS).to(dtype)[:, 1:]
    mean, deviation = stats.Moments.of(rows).mean_and_deviation(len(rows))
    np.testing.assert_allclose(mean, rows.double().numpy().mean(0), rtol=1e-13)
    np.testing.assert_allclose(deviation, rows.double().numpy().std(0), rtol=1e-12)


@pytest.mark.parametrize("weight", [None, np.arange(3000.0) % 50])  # which leaves the faulty rows out of the fit
def test_threads_name_the_first_of_several_faults(weight, monkeypatch):
    rows = ROWS.copy()
    rows[[150, 250, 2900], 2] = np.inf
    monkeypatch.setattr("kmeans_lit.data.dataset.Dataset.readers", 3)
    with pytest.raises(UserError, match="row 150, column 2"):
        KMeansDataModule(rows, weight=weight).dataset(checked=True)


def fit(steps, resume=None, **options):
    module, trainer = KMeansModule(5, sample_size=50), stock_trainer(max_steps=steps, limit_val_batches=0)
    trainer.fit(module, KMeansDataModule("rows.npy", batch_size=300, **options), ckpt_path=resume)
    trainer.save_checkpoint(f"{steps}.ckpt")
    return module.centers


@pytest.mark.parametrize("change", [None, "touched", "weights in memory", "options"])
def test_a_resume_checks_the_rows_again_only_if_something_may_have_changed(change, monkeypatch):
    np.save("rows.npy", ROWS)
    options = {"weight": WEIGHTS} if change == "weights in memory" else {}
    fit(2, **options)
    if change == "touched":
        np.save("rows.npy", ROWS)
    options |= {"missing": "drop"} if change == "options" else {}
    counts, read = [], matrix.FileMatrix.read
    monkeypatch.setattr(matrix.FileMatrix, "read", lambda *given: counts.append(len(rows := read(*given))) or rows)
    monkeypatch.setattr(KMeansModule, "fills_empty_clusters", False)
    fit(3, "2.ckpt", **options)
    assert sum(counts) < len(ROWS) / 2 if change is None else sum(counts) > len(ROWS)


def test_a_change_that_keeps_the_size_and_the_time_is_still_refused():
    np.save("rows.npy", ROWS)
    fit(2)
    before = Path("rows.npy").stat()
    np.save("rows.npy", ROWS[::-1])
    os.utime("rows.npy", ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(UserError, match="other data"):
        fit(3, "2.ckpt")
