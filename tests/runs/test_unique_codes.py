"""Collisions, unique codes, and the commands' other work with codebooks."""

import json
import shutil
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

from kmeans_lit import KMeansModule
from kmeans_lit.cli import main
from kmeans_lit.runs.results import external_sort, unique_codes
from tests.processes import TRAIN, finish
from tests.support import blobs, greedy_codes, train
from tests.test_docs import follow  # noqa: F401

ROWS = np.random.default_rng(0).permutation(np.vstack([blobs(600, 4)[0], np.ones((300, 4))]))
FIT = "train", "k=8", "model.levels=2", "data.path=rows.npy"


@pytest.fixture(autouse=True)
def _beside_the_rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("rows.npy", ROWS)


def summary(out):
    return json.loads(Path(out, "summary.json").read_text())


def counters(codes, taken=()):
    """Count with a dictionary."""
    free, found = Counter(), []
    for *key, counter in np.asarray(taken).tolist():
        free[*key] = max(free[*key], counter + 1)
    for key in map(tuple, codes.tolist()):
        found.append(free[key] if key[0] >= 0 else -1)
        free[key] += 1
    return np.array(found)


@pytest.mark.parametrize(
    ("k", "books", "dtype", "distinct", "expected"),
    [
        (256, 3, np.uint8, 900, np.uint8),
        (256, 3, np.uint8, 2, np.uint16),  # the counter outgrows the codes
        (100, 3, np.int8, 2, np.int16),  # with dropped rows
        (256, 40, np.uint8, 50, np.uint8),  # 320 bits
        (4096, 5, np.int16, 50, np.int16),
    ],
)
def test_counters_are_those_of_a_dictionary(k, books, dtype, distinct, expected, tmp_path, monkeypatch):
    for name, size in {"RUN_BYTES": 2000, "PIECE_BYTES": 1000, "MOST_RUNS": 4}.items():
        monkeypatch.setattr(external_sort, name, size)
    blocks = unique_codes.in_blocks
    monkeypatch.setattr(unique_codes, "in_blocks", lambda matrix: blocks(matrix, 50 * books))
    rng = np.random.default_rng(0)
    kinds = np.zeros((distinct, books), int)  # which differ only in their first and last codes, and may end in zeros
    kinds[1:, 0], kinds[1:, -1] = rng.choice([0, 1, k - 1], distinct - 1), rng.integers(k, size=distinct - 1)
    old, new = kinds[rng.integers(distinct, size=(2, 1000))]
    old[::9] = -1
    if np.dtype(dtype).kind == "i":
        new[::7] = -1
    old = rng.permutation(np.column_stack([old, counters(old)]))[:700]  # some items have been deleted since
    taken = [tmp_path / f"{name}.npy" for name in "abc"]
    for file, lines in zip(taken, [old[:400], np.asfortranarray(old[300:]), old[:0]], strict=True):
        np.save(file, lines)
    np.save("codes.npy", new.astype(dtype))
    stage = SimpleNamespace(folder=tmp_path, model=SimpleNamespace(k=k), summary={}, tracked=lambda _, blocks: blocks)
    unique_codes.count_collisions(True, taken, stage)
    found, right = np.load("codes.npy"), counters(new, old)
    np.testing.assert_array_equal(found, np.column_stack([new, right]))
    assert found.dtype == expected and stage.summary["collisions"] == (right > 0).sum()


def test_codes_stay_unique_over_a_fit_and_two_predictions(start):
    finish(start(TRAIN, *FIT[1:], "results.unique=true", "trainer.devices=2", "data.batch_size=100", "out=day/0"))
    before = Path("day/0/codes.npy").read_bytes()
    predict = "ckpt=day/0/model.ckpt", "data.path=rows.npy", "data.batch_size=70"
    later = "results.taken=day/0/codes.npy", "trainer.devices=2", "out=day/1"
    finish(start(TRAIN.with_name("predict.py"), *predict, *later))
    assert main(["predict", *predict, "results.unique=true", "results.taken=day/*/codes.npy", "out=day/2"]) == 0
    lines = np.vstack([np.load(f"day/{day}/codes.npy") for day in range(3)])
    codes = np.tile(greedy_codes(ROWS, np.load("day/0/codebooks.npy"), "levels")[0], (3, 1))
    np.testing.assert_array_equal(lines, np.column_stack([codes, counters(codes)]))
    assert len(np.unique(lines, axis=0)) == 2700 and Path("day/0/codes.npy").read_bytes() == before
    assert [summary(f"day/{day}")["collisions"] for day in range(3)] == [900 - len(np.unique(codes, axis=0)), 900, 900]


def test_a_finished_run_gains_the_counter(capsys):
    frame = pd.DataFrame(ROWS.copy(), columns=list("abcd"))
    frame.loc[7, "b"] = np.nan
    frame.to_csv("table.csv", index=False)
    fit = *FIT[:-1], "data.path=table.csv", "data.missing=drop", "out=out", "resume=true"
    assert main([*fit]) == 0
    codes, first = np.load("out/codes.npy"), summary("out")
    assert first["collisions"] == 899 - len(np.unique(np.delete(codes, 7, 0), axis=0))
    assert f"Collisions         {first['collisions']}" in capsys.readouterr().out
    shares = [np.bincount(book[book >= 0]) / 899 for book in codes.T]
    assert first["imbalances"] == pytest.approx([8 * book @ book for book in shares])
    np.save("old.npy", old := np.column_stack([codes, counters(codes)]))
    shutil.copytree("out", "plain")
    for options, taken in ((["results.unique=true"], []), (["results.taken=[old*.npy]"], old), ([], old)):
        if options:
            shutil.copytree("plain", "out", dirs_exist_ok=True)
        Path("out/distances.npy").unlink()
        assert main([*fit, *options]) == 0
        lines = np.column_stack([codes, counters(codes, taken)])
        np.testing.assert_array_equal(np.load("out/codes.npy"), lines)
        np.testing.assert_array_equal(pd.read_csv("out/labels.csv").filter(like="code_").fillna(-1), lines)
        assert summary("out")["collisions"] == (lines[:, -1] > 0).sum()
    np.save("old2.npy", lines)  # which the pattern now finds too
    for options in ([], ["results.taken=out/codes.npy"]):
        assert main([*fit, *options]) == 1
        assert "were made with other results.taken files" in capsys.readouterr().err
    np.testing.assert_array_equal(np.load("out/codes.npy"), lines)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("results.taken=plain.npy", "with results.unique=true"),
        ("results.taken=floats.npy", "3 float64 values a row"),
        ("results.taken=other.npy", "has the code 8"),
        ("results.taken=[plain.npy,lost.npy]", "lost.npy is not a file"),
        ("results.taken=.", "Name the codes.npy"),
        ("results.taken=*/codes.npy", "Check results.taken"),
        ("model.levels=null", "are for codebooks"),
    ],
)
def test_other_files_are_refused_before_the_fit(option, message, capsys):
    for name, lines in {"plain": [[1, 2]], "floats": [[1.0, 2, 0]], "other": [[8, 2, 0]]}.items():
        np.save(name, lines)
    assert main([*FIT, "results.unique=true", option, "out=out"]) == 1
    assert message in capsys.readouterr().err and not Path("out").exists()


@pytest.mark.parametrize("kind", ["levels", "parts"])
def test_cosine_codes_stand_for_the_directions_of_scaled_rows(kind):
    options = f"model.{kind}=2", "model.distance=cosine", "data.scale=standard"
    assert main(["train", "k=8", "data.path=rows.npy", *options, "out=fit"]) == 0
    assert main(["predict", "ckpt=fit/model.ckpt", "data.path=rows.npy", "out=new"]) == 0
    assert main(["train", "model.init=fit/model.ckpt", "data.path=rows.npy", "out=again"]) == 0
    scaled = (ROWS - ROWS.mean(0)) / ROWS.std(0)
    codes, errors = greedy_codes(scaled / np.linalg.norm(scaled, axis=1)[:, None], np.load("fit/codebooks.npy"), kind)
    exported = KMeansModule.load_from_checkpoint("fit/model.ckpt").export()(torch.from_numpy(ROWS))
    for found in (np.load("fit/codes.npy"), np.load("new/codes.npy"), exported):
        np.testing.assert_array_equal(found, codes)
    np.testing.assert_allclose(summary("new")["errors"], errors, rtol=1e-4)
    assert (np.load("again/codes.npy") == codes).mean() > 0.95


def test_a_sweep_compares_codebooks(capsys):
    assert main(["train", "-m", "k=4,8", "model.levels=1,2", "data.path=rows.npy", "out=out"]) == 0
    assert "Best K by Inertia: 8 with model.levels=2" in capsys.readouterr().out
    for job in pd.read_csv("out/sweep.csv").itertuples():
        assert job.collisions == 900 - len(np.unique(np.load(f"out/{job.folder}/codes.npy"), axis=0))
    page = Path("out/report.html").read_text()
    assert "Collisions against K" in page and "The clusters at each K" not in page


def test_the_page_prints_what_it_shows(follow):  # noqa: F811
    rows = blobs(700, 16)[0][np.random.default_rng(0).integers(700, size=900)]
    np.save("items.npy", rows[:800])
    np.save("monday.npy", rows[800:])
    names = follow("codebooks.md")
    assert len(np.unique(np.vstack([np.load(file) for file in Path("ids").glob("*/codes.npy")]), axis=0)) == 900
    np.testing.assert_allclose(names["rows_again"], names["rows"], atol=0.1)


@pytest.mark.parametrize("kind", ["levels", "parts"])
@pytest.mark.usefixtures("max_steps_interrupts")
def test_balance_evens_out_every_codebook_and_resumes(kind):
    data = {"path": np.random.default_rng(0).standard_t(3, (3000, 8)) + 5, "batch_size": 200}

    def imbalances(out, balance, **options):
        train(Path(out).absolute(), data, {kind: 2, "balance": balance, "distance": "cosine"}, k=16, **options)
        return np.array([16 * np.square(np.bincount(book) / 3000).sum() for book in np.load(f"{out}/codes.npy").T])

    assert (imbalances("even", True) - 1 < (imbalances("plain", False) - 1) / 3).all()
    imbalances("cut", True, trainer={"max_steps": 20})
    imbalances("cut", True, resume=True)
    assert Path("cut/codebooks.npy").read_bytes() == Path("even/codebooks.npy").read_bytes()
