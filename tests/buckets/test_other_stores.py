"""URLs that are not S3's, and the credentials that they may hold."""

import base64
import ftplib
import sys
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import fsspec
import numpy as np
import pytest

from kmeans_lit.errors import UserError, redacted
from kmeans_lit.io import tables
from kmeans_lit.io.remote import in_full, locate, store
from tests.support import blobs, brute_force

ROWS, CLASSES = blobs(300, 3, 3)
LOGIN, QUERY = "lovelace:SECRET1", "?sig=SECRET2,SECRET3&se=2030"


class Handler(SimpleHTTPRequestHandler):
    """Knows no ranges, and guards what is called private."""

    def send_head(self):
        admitted = self.headers["Authorization"] == f"Basic {base64.b64encode(LOGIN.encode()).decode()}"
        if "private" in self.path and not (admitted and self.path.endswith(QUERY)):
            return self.send_error(403)
        return self.send_error(503) if "broken" in self.path else super().send_head()

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(store, "PAUSES", [0.001])


@pytest.fixture
def host(tmp_path):
    Path("www/shards").mkdir(parents=True)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path / "www")) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def test_no_credential_is_printed_or_written(host, command, monkeypatch):
    monkeypatch.setattr(tables, "SMALL_FILE_BYTES", 0)  # so that the decoded rows are cached too
    np.savetxt("www/private.csv", ROWS, delimiter=",", header="a,b,c", comments="")
    arrays = {"data.label": CLASSES, "data.ids": np.arange(300), "model.init": ROWS[::100]}
    for name, array in arrays.items():
        np.save(f"www/private-{name}.npy", array)
    url = f"http://{LOGIN}@{host}/{{}}{QUERY}".format
    sides = [f"{name}={url(f'private-{name}.npy')}" for name in arrays]
    swept = "data.path=" + ",".join(map(url, ["private.csv", "absent.csv"]))

    said = command("train", "-m", "k=3", swept, *sides, "out=sweep", succeeds=False)
    assert "1 of 2 jobs failed" in said and f"No such file or folder: http://{host}/absent.csv" in said
    said += command("train", *sides, "--cfg", "job")
    said += command("train", swept, succeeds=False)
    said += command("train", url("private.csv"), succeeds=False)
    for path, cause in [(url("private.csv") + "0", "403"), (url("broken.csv"), "503")]:
        said += (last := command("train", f"data.path={path}", succeeds=False))
        assert cause in last
    assert "SECRET" not in said and "lovelace" not in said
    assert len(list(Path("sweep").glob("*/model.ckpt"))) == 1 and len(list(Path("cache").glob("*/*/origin.json"))) == 4
    for file in Path().rglob("*"):
        assert "secret" not in str(file).lower() and not (file.is_file() and b"SECRET" in file.read_bytes()), file


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("sftp://ada:p@ss/w?rd@host:22/a.npy", "sftp://host:22/a.npy"),
        ("https://TOKEN@host/a.npy?TOKEN", "https://host/a.npy"),
        ("https://host/a.npy?name=UTF-8''a&sig=x", "https://host/a.npy"),
        ("az://container/a.npy?sv=1&sig=x%2F", "az://container/a.npy"),
        ("zip://a.npy::https://ada:pass@host/b.zip?sig=x", "zip://a.npy::https://host/b.zip"),
        ("s3://bucket/part-?/lang=en/*.npy", None),
        ("http://host:9000/a@b.npy", None),
        ("hf://datasets/owner/name@main/data", None),
        ("abfss://container@account.dfs.core.windows.net/a.npy", None),
    ],
)
def test_what_counts_as_a_credential(url, shown):
    assert redacted(url) == (shown or url)
    assert redacted(f"Cannot read '{url}' now.") == f"Cannot read '{shown or url}' now."


def test_a_web_page_in_place_of_a_file_is_named(host, command):
    Path("www/rows.html").write_text("<html>Sign in</html>")
    assert "raw file" in command("train", f"data.path=http://{host}/rows.html", succeeds=False)


def test_other_stores_give_the_same_labels(host, command):
    np.save("rows.npy", ROWS)
    with zipfile.ZipFile("www/all.zip", "w") as archive:
        for number, shard in enumerate(np.split(ROWS, 2)):
            np.save(file := Path(f"www/shards/{number}.npy"), shard)
            archive.write(file, f"inner/{file.name}")
            fsspec.filesystem("memory").pipe_file(f"/{host}/rows/{file.name}", file.read_bytes())
    out = locate(f"memory://{host}/run")
    command("train", "k=3", f"data.path=memory://{host}/rows", f"out={out}")
    labels = brute_force(ROWS, np.load((out / "centers.npy").open()))[0]
    paths = [f"http://{host}/shards/", f"HTTP://{host}/shards/*.npy", Path("rows.npy").absolute().as_uri()]
    for number, path in enumerate([*paths, f"zip://inner/*.npy::file://{Path('www/all.zip').absolute()}"]):
        command("predict", f"ckpt={out}/model.ckpt", f"data.path={path}", f"out={number}")
        assert (np.load(f"{number}/labels.npy") == labels).all()


def test_out_may_be_in_a_store_whose_download_does_not_tell_that_a_file_is_absent(tmp_path, command, monkeypatch):
    def get_file(system, path, target):  # as fsspec's for FTP
        if not system.exists(path):
            raise ftplib.error_perm("550 No such file or directory.")
        Path(target).write_bytes(system.cat_file(path))

    monkeypatch.setattr(fsspec.get_filesystem_class("memory"), "get_file", get_file)
    np.save("rows.npy", ROWS)
    command("train", "k=3", "data.path=rows.npy", f"out=memory://{tmp_path.name}/run")


@pytest.mark.parametrize(
    ("scheme", "package"),
    [("s3", "s3fs"), ("gs", "gcsfs"), ("az", "adlfs"), ("hf", "huggingface_hub")],
)
def test_a_missing_package_gets_its_line(scheme, package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, scheme, raising=False)
    with pytest.raises(UserError, match=f"pip install {package}$"):
        locate(f"{scheme}://bucket/rows.npy")


def test_local_names_stay_local_and_a_url_keeps_what_it_needs():
    assert [locate(name) for name in ("a::b", "12:30/a", "file:///a b")] == list(map(Path, ["a::b", "12:30/a", "/a b"]))
    assert in_full(locate(f"https://{LOGIN}@host/a/{QUERY}") / "b") == f"https://{LOGIN}@host/a/b{QUERY}"
