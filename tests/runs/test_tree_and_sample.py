"""model.tree and results.sample, through whole jobs."""

import json
import re
import shlex
import shutil
import signal
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.sparse import save_npz
from scipy.spatial.distance import cdist

from kmeans_lit import KMeansModule
from kmeans_lit.cli import main
from kmeans_lit.config import DataConfig, PredictConfig, ResultsConfig
from kmeans_lit.core import tree
from kmeans_lit.errors import UserError
from kmeans_lit.report.figures import write_clusters
from kmeans_lit.runs.jobs import predict
from kmeans_lit.runs.results import profiling, result_table, sampling
from scripts.benchmarks import even_sample
from tests.processes import TRAIN, finish
from tests.runs.test_processes import KILLED
from tests.support import ROOT, topics, train

ROWS = even_sample.long_tail(900, 0, kinds=12, width=8, spread=0.4)[0]
ROWS[800:] = ROWS[:100]
OUT = Path("out")


@pytest.fixture(autouse=True)
def _small_blocks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(profiling, "write_clusters", lambda *_: None)  # most of a small job's time
    monkeypatch.setattr(result_table, "BLOCK_ROWS", 70)
    monkeypatch.setattr(sampling, "BLOCK_ROWS", 128)
    monkeypatch.setattr(tree, "BLOCK", 16)


def run(levels=None, rows=ROWS, out=OUT, resume=False, model=None, seed=0, **asked):
    options = {"k": 30, "seed": seed, "resume": resume, "logger": "none", "results": ResultsConfig(**asked)}
    return train(out, {"path": rows, "missing": "drop"}, {"tree": levels} | (model or {}), **options)


def files(folder=OUT):
    found = [*folder.glob("*.np[yz]"), *folder.glob("*.csv"), *folder.glob("*.parquet"), *folder.glob("members/*")]
    return {file.name: file.read_bytes() for file in found}


def assert_even(table, levels):
    """A cluster gives two rows fewer than one with the same parent only if it has no more."""
    for above, below in pairwise([None, *levels]):
        for _, family in table.groupby(above) if above else [(None, table)]:
            given = family.groupby(below).sampled
            assert ((given.sum() >= given.sum().max() - 1) | given.all()).all()


@pytest.mark.parametrize("levels", [[], [9, 3]])
def test_the_sample_is_even_and_has_no_copy_or_dropped_row(levels):
    rows = ROWS.copy()
    rows[200:400] = np.nan  # which is a whole block
    summary = run(levels, rows, sample=333, duplicates=0.9999)
    table, sample = pd.read_parquet("out/labels.parquet"), np.load("out/sample.npy")
    assert len(sample) == summary["rows_sampled"] == 333 and sample.tolist() == np.flatnonzero(table.sampled).tolist()
    left_out, names = table.index.isin([*range(200, 400), *range(800, 900)]), [f"cluster_{n}" for n in levels]
    assert not table.sampled[left_out].any() and (table[names][200:400] == -1).all(axis=None)
    assert_even(table[~left_out], [*names[::-1], "cluster"])
    for (below, above), count in zip(pairwise(["cluster", *names]), levels, strict=True):
        assert (table.groupby(below)[above].nunique() == 1).all() and set(table[above]) == set(range(-1, count))

    summary = run(rows=rows, resume=True, sample=10**12)
    assert np.load("out/sample.npy").tolist() == np.flatnonzero(~left_out).tolist()
    assert [note for note in summary["notes"] if "sample" in note] == [
        "sample.npy has 600 rows, since there are no more to draw."
    ]


def test_every_row_of_a_cluster_has_the_same_chance(monkeypatch):
    monkeypatch.setattr(sampling, "BLOCK_ROWS", 7)
    monkeypatch.setattr(sampling, "read_back", lambda _, rows: [(np.arange(20) % 2)[rows]])
    model, dataset = SimpleNamespace(k=2, tree={}), SimpleNamespace(shape=(20, 1))
    stage, drawn = SimpleNamespace(model=model, dataset=dataset, folder=Path(), summary={}), np.zeros(20)
    for seed in range(1000):
        sampling.sample_output(5, seed, {}).write(stage)
        drawn[np.load("sample.npy")] += 1
    assert drawn.sum() == 5000 and abs(drawn - 250).max() < 50  # 3.6 deviations
    monkeypatch.setattr(sampling, "MOST_DRAWN_FROM", 20)  # as if there were billions, for which NumPy has no draw
    monkeypatch.setattr(sampling, "BLOCK_ROWS", 4)
    monkeypatch.setattr(sampling, "read_back", lambda _, rows: [np.zeros(200, int)[rows]])
    dataset.shape = 200, 1
    sampling.sample_output(77, 0, {}).write(stage)
    assert len(set(np.load("sample.npy"))) == 77


@pytest.mark.parametrize("distance", ["euclidean", "cosine"])
def test_kinds_are_as_even_as_with_the_papers_method(distance):
    rows, kinds = even_sample.long_tail(4000, 1, kinds=40, width=32, spread=0.4, offset=1)
    (theirs, _), (ours, top) = (
        method(rows, distance, 150, [40, 8], 400, 0) for method in (even_sample.paper, even_sample.ours)
    )
    assert even_sample.evenness(kinds[ours]) >= even_sample.evenness(kinds[theirs]) > even_sample.evenness(kinds)
    assert even_sample.largest_share(top) < even_sample.largest_share(kinds) + 0.2


def test_no_cluster_swallows_centers_that_are_all_equally_far_apart():
    torch.manual_seed(0)
    centers = torch.randn(200, 500).double() * torch.linspace(0.9, 1.1, 200)[:, None]
    centers[0] *= 1e6
    labels = tree.build_tree(centers, [11], 0)[11].numpy()
    sizes = np.bincount(labels)
    assert sizes[labels[0]] == 1 and np.sort(sizes)[1] >= 15 and sizes.max() <= 25
    weights = tree._weights(centers - centers.median(0).values, 11).numpy()
    sums = (cdist(centers, centers, "sqeuclidean") * weights @ np.eye(11)[labels])[1:]
    assert (sums[np.arange(199), labels[1:]] <= 1.000001 * np.delete(sums, labels[0], 1).min(1)).all()


def test_centers_that_are_all_the_same_still_get_a_tree():
    levels = tree.build_tree(torch.ones(20, 3), [5, 2], 0)
    assert 0 <= levels[2].min() <= levels[2].max() < 2 and levels[5].max() < 5


def test_a_finished_run_gains_and_changes_them_without_training(monkeypatch):
    run([6], out=Path("whole"), sample=50, duplicates=0.9999, members=True)
    run(members=True, table="csv")
    monkeypatch.setattr(KMeansModule, "training_step", lambda *_: pytest.fail("it trained"))
    run(resume=True, sample=50, table="parquet")
    run([12, 4], resume=True)
    assert_even(pd.read_csv("out/labels.csv"), ["cluster_4", "cluster_12", "cluster"])
    run(6, resume=True)
    summary = run(resume=True, duplicates=0.9999)
    assert files().items() > files(Path("whole")).items()
    assert np.flatnonzero(pd.read_csv("out/labels.csv").sampled).tolist() == np.load("out/sample.npy").tolist()
    stored = KMeansModule.load_from_checkpoint("out/model.ckpt").model.tree
    assert list(stored) == [6] and stored[6].tolist() == np.load("out/tree.npy")[:, 0].tolist()

    monkeypatch.delattr(sampling, "_quotas")
    assert run(resume=True) == run([6], resume=True, sample=50) == summary


def test_predict_and_a_later_fit_have_the_levels():
    run([9, 3], sample=50)
    predict(PredictConfig("out/model.ckpt", "new", data=DataConfig(path="path.npy"), results=ResultsConfig(sample=50)))
    assert files(Path("new")).items() < files().items() and len(files(Path("new"))) == 5
    run(out=Path("later"), model={"init": "out/model.ckpt"})
    assert list(pd.read_parquet("later/labels.parquet"))[2:] == ["cluster_9", "cluster_3"]


def test_more_training_builds_the_tree_anew():
    options = {"data": {"path": ROWS}, "k": 30, "resume": True}
    model = {"algorithm": "lloyd", "init": "random"}
    train(OUT, model=model | {"tree": [5]}, trainer={"max_epochs": 1}, results=ResultsConfig(sample=9), **options)
    train(OUT, model=model | {"tree": [5]}, trainer={"max_epochs": 2}, **options)
    train(Path("whole"), model=model | {"tree": [5]}, trainer={"max_epochs": 2}, **options)
    assert files() == files(Path("whole"))
    train(OUT, model=model, trainer={"max_epochs": 3}, **options)
    assert "tree.npy" not in files() and not KMeansModule.load_from_checkpoint("out/model.ckpt").model.tree


def test_a_checkpoint_of_later_training_has_no_tree_of_earlier_centers():
    options = {"data": {"path": ROWS}, "k": 30, "model": {"algorithm": "lloyd", "init": "random", "tree": [5]}}
    train(OUT, trainer={"max_epochs": 1}, **options)
    shutil.rmtree("out/checkpoints")  # so that it goes on from model.ckpt
    train(OUT, trainer={"max_epochs": 2}, resume=True, **options)
    (later,) = OUT.glob("checkpoints/*.ckpt")
    assert not KMeansModule.load_from_checkpoint(later).model.tree
    assert list(KMeansModule.load_from_checkpoint("out/model.ckpt").model.tree) == [5]


def test_too_many_centers_are_refused_before_the_input_is_opened():
    with pytest.raises(UserError, match="at most 131,072, not 1,000,000"):
        train(OUT, {"path": "absent.npy"}, {"tree": [1000]}, k=10**6)


def test_sparse_rows_and_another_seed():
    rows, truth = topics()
    save_npz("topics.npz", rows)
    for seed in (0, 1):
        run([5], "topics.npz", Path(str(seed)), model={"distance": "cosine"}, seed=seed, sample=50)
        assert np.bincount(truth[np.load(f"{seed}/sample.npy")]).tolist() == [10] * 5
    assert len(np.intersect1d(np.load("0/sample.npy"), np.load("1/sample.npy"))) < 20


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"levels": [30]}, "fewer clusters than the one before"),
        ({"levels": [4, 8]}, "fewer clusters than the one before"),
        ({"levels": [8, 0]}, "whole number"),
        ({"levels": "8,4"}, "whole number"),
        ({"levels": True}, "whole number"),
        ({"sample": 0}, "results.sample must be a whole number"),
        ({"levels": [4], "model": {"levels": 2}}, "not for codebooks"),
        ({"sample": 4, "model": {"parts": 2}}, "not for codebooks"),
    ],
)
def test_mistakes_are_refused_before_the_input_is_opened(options, message):
    with pytest.raises(UserError, match=message):
        run(rows="absent.npy", **options)


def save_corpus(path):
    rows, kinds = even_sample.long_tail(900, 0, kinds=12, width=16, spread=0.5)
    rows[800:] = rows[:100]
    texts = [f"about topic{kind} and little else, number {row}" for row, kind in enumerate(kinds)]
    table = {"id": [f"doc-{row}" for row in range(900)], "text": texts, "quality": np.arange(900) % 7}
    pd.DataFrame(table | {"embedding": list(rows)}, index=np.arange(900)[::-1]).to_parquet(path)


def test_two_processes_and_a_killed_run_give_the_same_files(start):
    save_corpus("corpus.parquet")
    options = [
        "data.path=corpus.parquet", "k=30", "model.distance=cosine", "model.tree=[9,3]", "results.duplicates=0.999",
        "results.keep_by=quality", "results.sample=200", "results.describe=text", "results.members=true",
    ]  # fmt: skip
    finish(start(TRAIN, *options, "out=one"))
    finish(start(TRAIN, *options, "out=two", "trainer.devices=2"))
    finish(killed := start("-c", KILLED, "os.link", "sample.npy", ".", "train", *options, "out=out"), succeeds=False)
    assert killed.returncode == -signal.SIGKILL
    finish(start(TRAIN, *options, "out=out", "resume=true"))
    one, two = files(Path("one")), files(Path("two"))
    assert len(np.load("one/sample.npy")) == 200 and files() == one
    assert {name for name in one if one[name] != two[name]} <= {"snapshot.npz"}  # whose sums differ in the last bit
    summaries = [json.loads(Path(out, "summary.json").read_bytes()) for out in ("one", "two", "out")]
    assert summaries[0]["notes"] == summaries[1]["notes"] == summaries[2]["notes"]


def test_the_commands_of_the_manual(monkeypatch):
    monkeypatch.setattr(profiling, "write_clusters", write_clusters)
    save_corpus("docs.parquet")
    blocks = re.findall(r"```(bash|python)\n(.*?)```", (ROOT / "docs/curation.md").read_text(), re.DOTALL)
    names = {}
    for language, block in blocks:
        if language == "python":
            exec(block, names)
            assert list(names["subset"].id) == list(pd.read_parquet("runs/docs/labels.parquet").query("sampled").id)
        else:
            assert main(shlex.split(block)[1:]) == 0
    table = pd.read_parquet("runs/docs/labels.parquet")
    assert len(names["subset"]) == min(500, table.duplicate_of.isna().sum()) > 200
    assert table.sampled.sum() == 200 and table.duplicate_of[table.sampled].isna().all() and "cluster_10" in table
