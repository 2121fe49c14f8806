import io
import itertools

import numpy as np
import pytest
import s3fs

from kmeans_lit.cli import main
from kmeans_lit.io.remote import store
from tests.s3_server import S3Server

NUMBERS = itertools.count()


@pytest.fixture(scope="session")
def _server():
    server = S3Server()
    yield server
    server.close()


@pytest.fixture
def s3(_server, monkeypatch, tmp_path):
    """The server, with a new `bucket`. The client repeats no request by itself, so that ours are what is tested."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", _server.url)
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(store, "PAUSES", [0.001] * len(store.PAUSES))
    monkeypatch.chdir(tmp_path)
    if not (number := next(NUMBERS)):  # an earlier client has no endpoint
        s3fs.S3FileSystem.clear_instance_cache()
        store._file_system.cache_clear()

    def save(name, array):
        np.save(file := io.BytesIO(), array)
        _server.put(url := f"{_server.bucket}/{name}", file.getvalue())
        return url

    _server.reset()
    _server.make_bucket(f"bucket-{number}")
    _server.bucket, _server.save = f"s3://bucket-{number}", save
    _server.load = lambda url: np.load(io.BytesIO(_server.get(url)))
    _server.downloads = lambda end: [one for one in _server.requests if one.method == "GET" and one.path.endswith(end)]
    return _server


@pytest.fixture
def command(capsys):
    """Return a function that runs a command in this process, and returns all that it printed."""

    def run(*arguments, succeeds=True):
        status, output = main(list(arguments)), "".join(capsys.readouterr())
        assert (status == 0) == succeeds, output
        return output

    return run
