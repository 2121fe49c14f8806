"""Web servers, a proxy and a stand-in for the Hub, all on this machine, and the errors of other stores' packages."""

import ftplib
import gzip
import hashlib
import io
import json
import re
import threading
import time
import zipfile
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote

import fsspec
import numpy as np
import pytest
from huggingface_hub import constants

from kmeans_lit.config import DataConfig
from kmeans_lit.errors import StoreOutage, StoreRefusal, UserError
from kmeans_lit.io import matrix, open_files
from kmeans_lit.io.cache import fetching
from kmeans_lit.io.remote import locate, store
from kmeans_lit.runs.folder.lock import locking

OLD, NEW = np.arange(600.0).reshape(200, 3), -np.arange(600.0).reshape(200, 3)


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def whole(source):
    return source.features.read(np.array([0]), np.array([source.features.shape[0]]))


def read(url, **options):
    return whole(open_files(DataConfig(path=url, **options)))


class Handler(BaseHTTPRequestHandler):
    """Sends what `server.answer(path)` returns: content and headers, or a status and headers."""

    def do_GET(self):
        self.server.asked.append((self.command, self.path, self.headers["Range"]))
        content, headers = self.server.answer(self.path)
        status, content = (content, b"") if isinstance(content, int) else (200, content)
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
            status, content = max(status, 206), content[int(span[1]) : int(span[2]) + 1]
        self.send_response_only(status)
        for name, value in ({"Date": formatdate(usegmt=True), "Content-Length": len(content)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    do_HEAD = do_GET

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.do_GET()


@pytest.fixture
def web(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(store, "PAUSES", [0.001])
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.asked = f"http://127.0.0.1:{server.server_port}", []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def dated(now, age):
    return {"Date": formatdate(now, usegmt=True), "Last-Modified": formatdate(now - age, usegmt=True)}


def test_a_proxy_is_used(web, port, monkeypatch):
    url = f"http://127.0.0.1:{port}/rows.npy"  # where nothing listens
    web.answer = lambda path: (npy(OLD) if path == url else 404, {})
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    for name in ("http_proxy", "HTTP_PROXY"):
        monkeypatch.setenv(name, web.url)
    assert (read(url) == OLD).all()
    web.answer = lambda path: (407, {})
    with pytest.raises(StoreRefusal, match="407"):
        read(url)


@pytest.mark.parametrize("cache_gb", [1, 0])
def test_a_signed_url_is_sent_as_it_is_spelt(web, cache_gb):
    signed = "/a%7Eb%3D/rows.npy?Credential=key%2F2030%2Fs3&Signature=a%2Bb%3D%3d&se=10%3A00"
    answers = {signed: (npy(OLD), {}), "/moved.npy": (302, {"Location": signed})}
    answers["/100%25%20caf%C3%A9.npy"] = npy(OLD), {}
    web.answer = lambda path: answers.get(path, (403, {}))
    for path in (signed, "/moved.npy", "/100% café.npy"):
        assert (read(web.url + path, cache_gb=cache_gb) == OLD).all()


@pytest.mark.parametrize("name", ["rows.csv.gz", "rows.csv"])
def test_content_that_is_sent_packed_is_unpacked_once(web, name):
    np.savetxt(text := io.BytesIO(), OLD, delimiter=",")
    web.answer = lambda path: (gzip.compress(text.getvalue()), {"Content-Encoding": "gzip", "ETag": "1"})
    assert (read(f"{web.url}/{name}") == OLD).all()


@pytest.mark.parametrize("cache_gb", [1, 0])
def test_a_server_may_give_the_present_as_a_files_time(web, cache_gb):
    web.answer = lambda path: (npy(OLD), dated(1e9 + 5 * len(web.asked), age=0))
    assert (read(f"{web.url}/rows.npy", cache_gb=cache_gb) == OLD).all()


@pytest.mark.parametrize("headers", [dated(1e9, 0), dated(1e9, 20), {}, {"Last-Modified": "soon"}])
def test_a_file_that_is_replaced_within_a_second_is_fetched_again(web, headers):
    for rows in (OLD, NEW):
        web.answer = lambda path, rows=rows: (npy(rows), headers)
        assert (read(f"{web.url}/rows.npy") == rows).all()


def test_so_is_one_in_another_store_whose_times_are_whole_seconds(web, monkeypatch):
    system, now = fsspec.filesystem("memory"), int(time.time())
    info = type(system).info
    monkeypatch.setattr(type(system), "info", lambda *given: info(*given) | {"mtime": now})
    for rows in (OLD, NEW):
        system.pipe_file("/seconds.npy", npy(rows))
        assert (read("memory://seconds.npy") == rows).all()


def test_an_old_file_is_fetched_once(web):
    web.answer = lambda path: (npy(OLD), dated(1e9, 3600))
    for _ in range(2):
        assert (read(f"{web.url}/rows.npy") == OLD).all()
    assert [method for method, *_ in web.asked].count("GET") == 1


@pytest.mark.parametrize("ages", [(0, 5), (20, 0), (3600, 0)])
def test_a_change_while_it_is_streamed_stops_the_read(web, ages):
    web.answer = lambda path: (npy(OLD), dated(1e9, ages[0]))
    file = locate(f"{web.url}/rows.npy").described()
    web.answer = lambda path: (npy(NEW), dated(1e9 + 10, ages[1]))
    with pytest.raises(StoreRefusal, match="input changed"):
        file.open().read()


def zipped(rows):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("rows.npy", npy(rows))
    return file.getvalue()


@pytest.mark.parametrize("cache_gb", [1, 0])
def test_an_archive_that_is_replaced_is_read_anew(web, cache_gb):
    url = f"zip://*.npy::{web.url}/all.zip"
    for tag, rows in enumerate([OLD, NEW, NEW[:50]]):
        web.answer = lambda path, tag=tag, rows=rows: (zipped(rows), {"ETag": tag})
        np.testing.assert_array_equal(read(url, cache_gb=cache_gb), rows)
    file = locate(url.replace("*", "rows")).described()
    web.answer = lambda path: (zipped(OLD[:50]), {"ETag": "another"})
    with pytest.raises(StoreRefusal, match="input changed"):
        file.open().read()


@pytest.fixture
def hub(web, monkeypatch):
    """The Hub's own client, and a server with the data set o/n, whose branches are at the last of its `commits`."""
    assert constants.ENDPOINT.startswith("http://127.0.0.1:")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setitem(fsspec.config.conf, "hf", {"endpoint": web.url, "token": "dummy"})
    store._file_system.cache_clear()
    web.commits, web.after_read = [{"0.npy": npy(OLD), "1.npy": npy(OLD)}], lambda: None

    def answer(path):
        asked = re.match(r"(?:/api)?/datasets/o/n(?:/(\w+)/([^/?]+)/?([^?]*))?", path)
        if not asked:
            return 401, {"X-Error-Code": "GatedRepo"}
        if "/paths-info/" in path:  # asked only of what no listing has
            return b"[]", {}
        what, revision, name = asked.groups("main")
        if what == "tree" and name:
            return 404, {"X-Error-Code": "EntryNotFound"}
        number = int(revision) if revision.isdigit() else len(web.commits) - 1
        files = web.commits[number]
        if what == "resolve":
            web.after_read()
            return files[unquote(name)], {}
        tree = [
            {"type": "file", "path": n, "size": len(c), "oid": hashlib.sha1(c).hexdigest()} for n, c in files.items()
        ]
        return json.dumps(tree if what == "tree" else {"id": "o/n", "sha": f"{number:040}"}).encode(), {}

    web.answer = answer
    yield web
    store._file_system.cache_clear()


@pytest.mark.parametrize("cache_gb", [1, 0])
@pytest.mark.parametrize("path", ["o/n", "o/n/*.npy", "o/n/0.npy", "o/n@refs/convert/parquet/0.npy"])
def test_the_hub_is_read_at_one_commit(hub, path, cache_gb, monkeypatch):
    monkeypatch.setattr(fetching, "PIECE_BYTES", 2000)
    monkeypatch.setattr(matrix, "SMALL_BYTES", 0)
    hub.after_read = lambda: hub.commits.append({"0.npy": npy(NEW), "1.npy": npy(NEW)})
    for rows in (OLD, NEW):
        assert (read(f"hf://datasets/{path}", cache_gb=cache_gb).reshape(-1, 200, 3) == rows).all()


def test_a_file_is_read_at_the_commit_of_another_of_its_branch(hub):
    shard = locate("hf://datasets/o/n/0.npy").described()
    hub.commits.append({"1.npy": npy(NEW)})
    assert locate("hf://datasets/o/n@main/1.npy").pinned(shard).read_bytes() == npy(OLD)
    assert locate("hf://datasets/o/n@other/1.npy").pinned(shard).read_bytes() == npy(NEW)


def test_side_files_are_read_at_the_commit_of_the_shards(hub):
    def commit(weight):
        return {"0.npy": npy(weight * OLD), "weights.npy": npy(np.full(200, weight))}

    hub.commits[:], hub.after_read = [commit(2.0)], lambda: hub.commits.append(commit(3.0))
    source = open_files(DataConfig(path="hf://datasets/o/n/0.npy", weight="hf://datasets/o/n/weights.npy"))
    assert (whole(source) == 2 * OLD).all() and (source.weights.read(np.array([0]), np.array([200])) == 2).all()


def test_a_commit_fetches_only_what_it_changed(hub):
    read("hf://datasets/o/n")
    hub.commits.append({"0.npy": npy(OLD), "1.npy": npy(NEW)})
    hub.asked.clear()
    assert (read("hf://datasets/o/n") == np.vstack([OLD, NEW])).all()
    assert [path[-5:] for _, path, _ in hub.asked if "/resolve/" in path] == ["1.npy"]


def test_the_hub_is_asked_for_no_more_than_a_range(hub):
    assert locate("hf://datasets/o/n/0.npy").described().read_range(10, 20) == npy(OLD)[10:20]
    assert [span for *_, span in hub.asked if span] == ["bytes=10-19"]


def test_the_hub_refuses_a_closed_data_set_and_is_no_place_for_results(hub):
    with pytest.raises(UserError, match="only read"), locking(locate("hf://datasets/o/n/run"), sweep=False):
        pass
    assert not hub.asked
    with pytest.raises(StoreRefusal, match="401"):
        read("hf://datasets/o/closed/0.npy")


def error_with(**attributes):
    vars(error := Exception("No")).update(attributes)
    return error


def gcs(status):
    return OSError("Forbidden: b/bucket/o\nNo access") if status == 403 else error_with(code=status)


def azure(status):
    return error_with(status_code=status)


def the_hub(status):
    return error_with(response=SimpleNamespace(status_code=status))


@pytest.mark.parametrize(
    ("error", "refused"),
    [
        *[(kind(status), status in (401, 403)) for kind in (gcs, azure, the_hub) for status in (401, 403, 429, 503)],
        (ftplib.error_perm("530 Login incorrect."), True),
        (OSError("Connection to the Auth server was reset"), False),
    ],
)
def test_a_refusal_is_told_from_an_outage(error, refused, monkeypatch):
    def fail(system, path):
        attempts.append(path)
        raise error

    attempts = []
    monkeypatch.setattr(store, "PAUSES", [0, 0])
    with pytest.raises(StoreRefusal if refused else StoreOutage):
        locate("memory://bucket/rows.npy").ask(fail)
    assert len(attempts) == (1 if refused else 3)


@pytest.mark.parametrize("kind", [gcs, azure, the_hub])
def test_a_folder_is_read_whose_parents_are_closed(web, kind, monkeypatch):
    def guarded(method):
        def ask(system, path, **options):
            if not path.startswith("/closed/team/"):
                raise kind(403)
            return method(system, path, **options)

        return ask

    (system := fsspec.filesystem("memory")).pipe_file("/closed/team/rows/0.npy", npy(OLD))
    for name in ("info", "ls"):
        monkeypatch.setattr(type(system), name, guarded(getattr(type(system), name)))
    assert (read("memory://closed/team/rows") == OLD).all()


def test_credentials_for_one_prefix_of_s3_are_enough(s3, command):
    def policy(request):  # S3 says that a key is absent only to those who may list the whole bucket
        if listed := re.search(r"prefix=([^&]*)", request.query):
            return not listed[1].startswith("team/") and 403
        key = request.path.split("/", 2)[-1]
        absent = request.method in ("GET", "HEAD") and key not in s3.names(s3.bucket)
        return (absent or not key.startswith("team/")) and 403

    for url in ("team/0.npy", "other/0.npy"):
        s3.save(url, OLD)
    s3.fault = policy
    for path in ("team", "team/*.npy", "team/0.npy"):
        assert (read(f"{s3.bucket}/{path}") == OLD).all()
    command("train", "k=2", f"data.path={s3.bucket}/team", f"out={s3.bucket}/team/run")
    assert len(s3.load(f"{s3.bucket}/team/run/labels.npy")) == len(OLD)
    for path, message in [("other", "credentials"), ("other/0.npy", "credentials"), ("team/1.npy", "No such file")]:
        with pytest.raises(UserError, match=message):
            read(f"{s3.bucket}/{path}")
