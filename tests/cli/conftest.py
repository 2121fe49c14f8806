import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from kmeans_lit.cli import main


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cli(capsys):
    """Return a function that runs the command in this process."""

    def run(*arguments):
        status = main(list(arguments))
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run


@pytest.fixture
def failures():
    """By K, the errors that the recorder raises in place of finishing."""
    return {}


@pytest.fixture
def recorded(monkeypatch, failures):
    """Replace the job with a recorder, and return the options that it is called with."""
    calls = []

    def train(options, opened=None):
        calls.append(options)
        if options.k in failures:
            raise failures[options.k]
        Path(options.out).mkdir(parents=True, exist_ok=True)
        Path(options.out, "summary.json").touch()
        summary = {"k": options.k, "rows": options.k, "sizes": [1] * options.k, "seconds": 1.0, "basis": {}}
        return summary | {"outliers": [], "calinski_harabasz": 10.0 * options.k, "silhouette": None}

    monkeypatch.setitem(sys.modules, "kmeans_lit.runs.jobs", SimpleNamespace(train=train, predict=None))
    return calls
