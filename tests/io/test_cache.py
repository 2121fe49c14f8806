import gc
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kmeans_lit.checkpoint.format_1 import fingerprint
from kmeans_lit.config import DataConfig
from kmeans_lit.errors import UserError
from kmeans_lit.io import tables

X = np.random.default_rng(0).integers(100, 999, (300, 2))
TEXT = "a,b,kind\n" + "".join(f"{a},{b},k{a % 3}\n" for a, b in X)
ROOM_FOR_TWO = 2.5 * X.size * 8 / 1e9


@pytest.fixture
def scans(monkeypatch, small_blocks):
    """Treat every table as large, and list the times that one is decoded."""
    calls, scan = [], tables.scan
    monkeypatch.setattr(tables, "SMALL_FILE_BYTES", 0)
    monkeypatch.setattr(tables, "scan", lambda *args: calls.append(args[0]) or scan(*args))
    return calls


@pytest.fixture
def files(tmp_path):
    paths = [tmp_path / f"{name}.csv" for name in "abc"]
    for path in paths:
        path.write_text(TEXT)
    return paths


def test_a_small_table_leaves_no_cache(files, load, cache):
    assert load(files[0]).seekable and not cache.exists()


def test_a_small_file_of_many_rows_goes_to_the_cache(files, load, rows, cache, monkeypatch):
    monkeypatch.setattr(tables, "SMALL_DECODED_BYTES", 100)
    assert rows(load(files[0]).features).tolist() == X.tolist() and cache.exists()


def test_many_openers_decode_once_into_private_files(files, load, rows, scans, cache):
    with ThreadPoolExecutor(4) as pool:
        sources = list(pool.map(lambda _: load(files[0], label="kind"), range(4)))
    assert len(scans) == 1
    for source in pickle.loads(pickle.dumps(sources)):
        assert rows(source.features).tolist() == X.tolist()
        assert [source.classes[code] for code in rows(source.labels)[:, 0]] == [f"k{a % 3}" for a in X[:, 0]]
    assert all(path.stat().st_mode & 0o077 == 0 for path in [cache, *cache.rglob("*")])


def test_the_cache_is_never_stale(files, load, rows, scans):
    load(files[0])
    assert rows(load(files[0], columns=["b"]).features).tolist() == X[:, 1:].tolist()
    before = files[0].stat()
    files[0].write_text(TEXT.replace(str(X[0, 0]), "000", 1))
    os.utime(files[0], ns=(before.st_atime_ns, before.st_mtime_ns))
    assert rows(load(files[0]).features)[0, 0] == 0


@pytest.mark.parametrize("name", ["manifest.json", "features.bin"])
def test_a_half_written_entry_is_decoded_again(name, files, load, rows, scans, cache):
    load(files[0])
    os.truncate(next(cache.rglob(name)), 40)
    assert rows(load(files[0]).features).tolist() == X.tolist() and len(scans) == 2


def test_an_input_has_one_entry_until_it_is_deleted(files, load, scans, cache, tmp_path):
    for time in range(5):
        os.utime(files[0], (time, time))
        load(files[0])
    load(files[0], columns=["a"])
    load(files[1])
    assert len(list(cache.glob("rows-*"))) == 2
    files[0].unlink()
    np.save(tmp_path / "x.npy", X)
    load(tmp_path / "x.npy")
    load(files[1])
    assert len(list(cache.glob("rows-*"))) == 1 and len(scans) == 7


def test_a_folder_that_gains_a_shard_has_one_entry(files, load, scans, cache, tmp_path):
    load(tmp_path)
    (tmp_path / "d.csv").write_text(TEXT)
    assert load(tmp_path).features.shape == (1200, 2) and len(list(cache.glob("rows-*"))) == 1


def test_an_outdated_entry_stays_while_it_is_in_use(files, load, rows, scans):
    source = load(files[0])
    files[0].write_text(TEXT + "1,2,k\n")
    load(files[0])
    assert rows(source.features).tolist() == X.tolist()


@pytest.mark.parametrize("size", [-1, float("nan")])
def test_a_negative_cap_is_refused(size, files, load):
    with pytest.raises(UserError, match=r"data.cache_gb must be 0 or more"):
        load(files[0], cache_gb=size)


def test_a_failed_read_leaves_no_rows(files, load, scans, cache):
    files[0].write_text(TEXT + "oops,1,k\n")
    with pytest.raises(UserError, match="line 302"):
        load(files[0])
    assert not list(cache.rglob("*.bin"))


def test_eviction_spares_what_is_in_use(files, load, rows, scans, cache):
    first, second = (load(path, cache_gb=ROOM_FOR_TWO) for path in files[:2])
    assert not load(files[2], cache_gb=ROOM_FOR_TWO).seekable
    del second
    gc.collect()
    assert load(files[2], cache_gb=ROOM_FOR_TWO).seekable
    assert len(list(cache.rglob("*.bin"))) == 2
    assert rows(first.features).tolist() == X.tolist()


@pytest.mark.parametrize("obstacle", ["cap", "folder", "space"])
def test_without_a_cache_rows_are_decoded_as_read(obstacle, files, load, rows, scans, cache, monkeypatch):
    cached = load(files[0], label="kind", weight="b", cache_dir=str(cache.parent / "other"))
    if obstacle == "space":
        monkeypatch.setattr("kmeans_lit.io.cache.SPARE_DISK_BYTES", 1 << 60)
    options = {"cap": {"cache_gb": 1e-6}, "folder": {"cache_dir": str(files[1] / "below a file")}, "space": {}}
    source = pickle.loads(pickle.dumps(load(files[0], label="kind", weight="b", **options[obstacle])))
    assert not source.seekable and "data.cache_dir" in source.notes[0] and not list(cache.rglob("*.bin"))
    roles = DataConfig(label="kind", weight="b")
    assert fingerprint(source, roles) == fingerprint(cached, roles)
    for part in ("features", "labels", "weights"):
        np.testing.assert_array_equal(rows(getattr(source, part)), rows(getattr(cached, part)), strict=True)


def test_any_ranges_in_any_order_without_a_cache(files, load, scans, tmp_path):
    matrix, whole = load(tmp_path, cache_gb=0).features, np.tile(X, (3, 1))

    @settings(max_examples=30, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(st.sets(st.integers(0, len(whole)), min_size=2))
    def check(edges):
        starts, stops = np.array(sorted(edges)[: len(edges) // 2 * 2]).reshape(-1, 2).T
        expected = np.concatenate([whole[start:stop] for start, stop in zip(starts, stops, strict=True)])
        np.testing.assert_array_equal(matrix.read(starts, stops), expected)

    check()
