"""Each recipe of docs/recipes.md, run as it stands on the page."""

import re
import shlex
from pathlib import Path

import faiss
import numpy as np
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


def test_the_index_finds_the_nearest_rows(follow):
    exec(follow("A faiss IVF index from the centers"), {})
    index, queries = faiss.read_index("vectors.faiss"), VECTORS[::5] + np.float32(2)
    assert [index.invlists.list_size(i) for i in range(64)] == np.bincount(np.load("runs/ivf/labels.npy")).tolist()
    assert np.mean(index.search(queries, 1)[1][:, 0] == brute_force(queries, VECTORS)[0]) > 0.98
