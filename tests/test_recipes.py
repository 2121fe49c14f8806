"""Each recipe of docs/recipes.md, run as it stands on the page."""

import re
import shlex
from pathlib import Path

import faiss
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.processes import TRAIN, finish
from tests.support import ROOT, blobs, brute_force

RECIPES = dict(section.split("\n", 1) for section in (ROOT / "docs/recipes.md").read_text().split("\n## ")[1:])
VECTORS = blobs(1500, 16, 40, spread=3)[0].astype("f4")


@pytest.fixture
def follow(start, tmp_path, monkeypatch):
    """Return a function that runs a recipe's command, with any further options, and returns its program."""
    monkeypatch.chdir(tmp_path)
    np.save("vectors.npy", VECTORS)

    def run(title, *options):
        blocks = dict(re.findall(r"```(\w+)\n(.*?)```", RECIPES[title], re.DOTALL))
        words = shlex.split(blocks["bash"])
        assert words[:2] == ["kmeans-lit", "train"]
        finish(start(TRAIN, *words[2:], *options))
        return blocks["python"]

    return run


def test_every_recipe_has_a_test():
    assert all(f'"{title}"' in Path(__file__).read_text() for title in RECIPES)


def test_deduplication_keeps_one_of_each_document(follow):
    rng = np.random.default_rng(0)
    documents = rng.permutation(np.r_[0:1000, 0:200, 0:50])
    vectors = rng.standard_normal((1000, 32))[documents] + rng.normal(0, 1e-5, (len(documents), 32))
    ids = [f"={document}/{row}" for row, document in enumerate(documents)]
    corpus = pa.table({"id": ids, "text": ["some words"] * len(ids), "embedding": list(vectors.astype("f4"))})
    Path("corpus").mkdir()
    for shard in range(2):
        pq.write_table(corpus[700 * shard : 700 * (shard + 1)], f"corpus/{shard}.parquet")
    exec(follow("Semantic deduplication from Parquet"), {})
    kept = pq.read_table("keep.parquet")["id"].to_pylist()
    assert set(kept) <= set(ids) and sorted(documents[[ids.index(name) for name in kept]]) == list(range(1000))


def test_the_index_finds_the_nearest_rows(follow):
    exec(follow("A faiss IVF index from the centers"), {})
    index, queries = faiss.read_index("vectors.faiss"), VECTORS[::5] + np.float32(2)
    assert [index.invlists.list_size(i) for i in range(64)] == np.bincount(np.load("runs/ivf/labels.npy")).tolist()
    assert np.mean(index.search(queries, 1)[1][:, 0] == brute_force(queries, VECTORS)[0]) > 0.98
