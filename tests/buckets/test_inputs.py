"""Input from a bucket: copied once, or else read by ranges."""

import gc
import io
import pickle
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kmeans_lit import KMeansDataModule, KMeansModule
from kmeans_lit.config import DataConfig
from kmeans_lit.data import loader
from kmeans_lit.errors import StoreError, UserError
from kmeans_lit.io import matrix, open_files, tables
from kmeans_lit.io.cache import fetching
from kmeans_lit.io.formats.parquet import ParquetTable
from kmeans_lit.io.paths import find_shards
from kmeans_lit.io.remote import locate, store
from tests.io.test_formats import WRITERS, X
from tests.support import blobs, stock_trainer

ROWS = blobs(2400, 8, 4, spread=3)[0].astype(np.float32)


def opened(path, **options):
    return open_files(DataConfig(path=path, **options))


def rows_of(source):
    return source.features.read(np.array([0]), np.array([source.features.shape[0]]))


def copies():
    return list(Path("cache/kmeans-lit").glob("*/*.bin"))


def range_lengths(s3):
    spans = (map(int, request.range.removeprefix("bytes=").split("-")) for request in s3.downloads(".parquet"))
    return [last - first for first, last in spans]


@pytest.fixture
def nothing_is_small(monkeypatch):
    monkeypatch.setattr(loader, "KEPT_BYTES", 0)
    monkeypatch.setattr(matrix, "SMALL_BYTES", 0)
    monkeypatch.setattr(tables, "SMALL_FILE_BYTES", 0)


def test_a_listing_of_over_a_thousand_shards(s3):
    urls = [s3.save(f"many/part-{number}.npy", ROWS[number : number + 1]) for number in range(1010)]
    s3.put(f"{s3.bucket}/many/", b"")  # as consoles mark a folder
    s3.put(f"{s3.bucket}/many/_SUCCESS", b"")
    files, notes = find_shards(f"{s3.bucket}/many/", [])
    assert list(map(str, files)) == urls and notes == ["Not read as shards: _SUCCESS."]
    assert len(s3.requests) < 20
    assert (rows_of(opened(f"{s3.bucket}/many/part-100?.npy")) == ROWS[1000:1010]).all()


def test_a_listing_that_fails_loses_no_shard_unsaid(s3):
    for name in ("a/0.npy", "b/0.npy"):
        s3.save(f"rows/{name}", ROWS)
    s3.fault = lambda request: "prefix=rows/b/" in request.query and 500
    with pytest.raises(StoreError, match="rows/b"):
        opened(f"{s3.bucket}/rows/**/*.npy")


def test_a_private_copy_is_fetched_in_pieces_once_and_again_only_where_it_changed(s3, monkeypatch):
    monkeypatch.setattr(fetching, "PIECE_BYTES", 8000)
    for name, shard in zip("ab", np.split(ROWS, 2), strict=True):
        s3.save(f"rows/{name}.npy", shard)
    s3.delay = 0.02
    with ThreadPoolExecutor() as pool:
        assert all((rows_of(source) == ROWS).all() for source in pool.map(opened, [f"{s3.bucket}/rows"] * 2))
    assert len(s3.downloads("a.npy")) == 5 and s3.most_at_once > 2
    assert {stat.S_IMODE(place.stat().st_mode) for place in Path("cache/kmeans-lit").rglob("*")} == {0o600, 0o700}

    gc.collect()  # s3fs's errors for absent files are cycles that hold the earlier sources, and so their leases
    s3.reset()
    s3.save("rows/b.npy", -ROWS[1200:])  # of the same size
    assert (rows_of(opened(f"{s3.bucket}/rows")) == np.r_[ROWS[:1200], -ROWS[1200:]]).all()
    assert not s3.downloads("a.npy") and len(copies()) == 2


def test_a_file_that_changes_while_it_is_fetched_is_not_kept(s3, monkeypatch):
    monkeypatch.setattr(fetching, "PIECE_BYTES", 50_000)
    url = s3.save("rows.npy", ROWS)
    s3.fault = lambda request: request.range == "bytes=0-49999" and s3.save("rows.npy", -ROWS) and None
    with pytest.raises(UserError, match="The input changed"):
        opened(url)
    s3.reset()
    assert (rows_of(opened(url)) == -ROWS).all() and len(copies()) == 1


def test_a_small_file_takes_one_request_and_is_still_checked(s3):
    s3.save("rows/a.npy", ROWS)
    assert (rows_of(opened(f"{s3.bucket}/rows")) == ROWS).all()
    assert [request.method for request in s3.requests if request.path.endswith("a.npy")] == ["GET"]

    s3.save("rows/b.npy", ROWS)
    s3.fault = lambda request: request.path.endswith("b.npy") and s3.save("rows/b.npy", -ROWS) and None
    with pytest.raises(UserError, match="The input changed"):
        opened(f"{s3.bucket}/rows")


def test_a_copy_in_use_stays_and_an_idle_one_makes_room(s3, nothing_is_small):
    first, second, room = s3.save("a.npy", ROWS), s3.save("b.npy", -ROWS), {"cache_gb": 1.5 * ROWS.nbytes / 1e9}
    held = pickle.loads(pickle.dumps(opened(first, **room)))
    assert "read from the store" in opened(second, **room).notes[0] and (rows_of(held) == ROWS).all()
    del held
    assert not opened(second, **room).notes and len(copies()) == 1


def test_a_cache_that_is_turned_off_is_neither_read_nor_written(s3, nothing_is_small):
    pq.write_table(pa.table({"vector": list(ROWS)}), "rows.parquet")
    s3.put(url := f"{s3.bucket}/rows.parquet", Path("rows.parquet").read_bytes())
    opened(url, cache_gb=0)
    assert not Path("cache").exists()
    opened(url)
    kept, source = copies(), opened(url, cache_gb=0)
    s3.reset()
    assert (rows_of(source) == ROWS).all() and s3.downloads(".parquet")
    assert len(kept) == 2 and copies() == kept and sum("it is turned off" in note for note in source.notes) == 2


@pytest.mark.parametrize(("suffix", "workers"), [("npy", 0), ("npy", 1), ("parquet", 0)])
def test_streaming_by_ranges_gives_the_bits_of_the_local_files(s3, nothing_is_small, suffix, workers):
    Path("rows").mkdir()
    for number, shard in enumerate(np.split(ROWS, 3)):
        if (file := Path(f"rows/{number}.{suffix}")).suffix == ".npy":
            np.save(file, shard)
        else:
            pq.write_table(pa.table({"vector": list(shard)}), file, row_group_size=300)
        s3.put(f"{s3.bucket}/{file}", file.read_bytes())
    np.save("weights.npy", weights := np.arange(len(ROWS)) % 3)

    def fit(path, weight):
        module, options = KMeansModule(4), {"cache_gb": 0, "batch_size": 600, "workers": workers, "weight": weight}
        stock_trainer(max_epochs=2).fit(module, datamodule=KMeansDataModule(path, **options))
        return module.centers

    assert fit(f"{s3.bucket}/rows", s3.save("weights.npy", weights)).equal(fit("rows", "weights.npy"))
    assert not copies() and all(request.range for request in s3.downloads(suffix))


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_is_read_from_a_copy_and_by_ranges(s3, nothing_is_small, name):
    WRITERS[name](Path(name), X)
    s3.put(url := f"{s3.bucket}/{name}", Path(name).read_bytes())
    options = {"dtype": "float32", "width": 9} if name == "x.bin" else {}
    for room in (0, 1):
        np.testing.assert_array_equal(rows_of(pickle.loads(pickle.dumps(opened(url, cache_gb=room, **options)))), X)


def test_a_pass_over_streamed_parquet_fetches_its_bytes_about_once(s3, nothing_is_small):
    rows = np.random.default_rng(0).random((4000, 256), np.float32)
    pq.write_table(pa.table({"vector": list(rows)}), "rows.parquet", row_group_size=1000, use_dictionary=False)
    s3.put(url := f"{s3.bucket}/rows.parquet", Path("rows.parquet").read_bytes())
    source = opened(url, cache_gb=0)
    s3.reset()
    assert (rows_of(source) == rows).all()
    assert len(lengths := range_lengths(s3)) <= 6 and sum(lengths) < 1.2 * rows.nbytes


def test_a_lane_reads_no_further_ahead_than_its_share_of_memory(s3):
    vectors = pa.FixedSizeListArray.from_arrays(np.random.default_rng(0).random(1 << 20, np.float32), 128)
    pq.write_table(pa.table({"v": vectors}), "rows.parquet", data_page_size=1 << 16, use_dictionary=False)
    s3.put(url := f"{s3.bucket}/rows.parquet", Path("rows.parquet").read_bytes())
    blocks = ParquetTable(locate(url).described(), DataConfig()).group_blocks([0], 0, memory := 1 << 19)
    assert pa.concat_arrays([block.columns[0] for block in blocks]).flatten() == vectors.flatten()
    assert memory / 4 < max(range_lengths(s3)) < memory


def test_a_stream_reads_shards_side_by_side_and_notices_a_change_or_a_failure(s3, nothing_is_small):
    urls = [s3.save(f"rows/{number}.npy", shard) for number, shard in enumerate(np.split(ROWS, 4))]
    features = pickle.loads(pickle.dumps(opened(f"{s3.bucket}/rows", cache_gb=0))).features
    s3.reset()
    s3.delay, starts = 0.05, np.arange(0, len(ROWS), 7)
    assert (features.read(starts, starts + 1) == ROWS[::7]).all()
    assert len(s3.downloads(".npy")) == 4 and s3.most_at_once > 1

    s3.reset()
    for change in (
        lambda: s3.save("rows/1.npy", -ROWS[:600]),
        lambda: s3.put(urls[1], b"-"),
        lambda: s3.delete(urls[1]),
    ):
        change()
        with pytest.raises(UserError, match=f"The input changed while it was in use: {urls[1]}"):
            features.read(starts, starts + 1)

    s3.fault = lambda request: len(s3.downloads("0.npy")) > 1 and 500  # after the format is known
    s3.requests.clear()
    with pytest.raises(StoreError, match="keeps failing"):  # and is not taken for a truncated file
        opened(urls[0], cache_gb=0)


def test_a_store_that_fails_under_a_loader_worker_gets_a_short_message(s3, nothing_is_small, command):
    url = s3.save("rows.npy", ROWS)
    s3.fault = lambda request: any(Path().glob("out/checkpoints/*.ckpt")) and 500
    options = ["data.cache_gb=0", "data.workers=1", "data.batch_size=100", "checkpoint.every_steps=1"]
    error = command("train", f"data.path={url}", "out=out", *options, succeeds=False).partition("Error: ")[2]
    assert error.startswith("The store keeps failing") and error.count("\n") == 1


def test_messages_name_the_url_and_not_its_copy(s3):
    s3.put(url := f"{s3.bucket}/cut.npy", s3.get(s3.save("rows.npy", ROWS))[:-1])
    with pytest.raises(UserError, match=f"{url} is truncated"):
        opened(url)
    for absent in (f"{s3.bucket}/absent.npy", f"{s3.bucket}/absent/*.npy", "s3://absent/*.npy", "s3://absent"):
        with pytest.raises(UserError, match="No such file or folder: s3://"):
            opened(absent)
    with pytest.raises(UserError, match=f"Cannot read {s3.bucket}/labels.npy"):
        opened(f"{s3.bucket}/rows.npy", label=f"{s3.bucket}/labels.npy")


CONTENT = np.random.default_rng(0).bytes(3000)


@given(st.lists(st.integers(0, len(CONTENT)), max_size=40))
def test_ranges_are_merged_and_split_without_losing_a_byte(cuts):
    firsts, ends, asked = sorted(cuts)[:-1:2], sorted(cuts)[1::2], []
    lengths = [end - first for first, end in zip(firsts, ends, strict=True)]
    out = memoryview(bytearray(sum(lengths)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store, "PIECE_BYTES", 500), patch.setattr(store, "GAP_BYTES", 50)
        store.read_ranges(lambda a, b: asked.append(b - a) or CONTENT[a:b], firsts, lengths, out, 4)
    assert out == b"".join(CONTENT[first:end] for first, end in zip(firsts, ends, strict=True))
    assert max(asked, default=0) <= 500 and sum(asked) <= len(out) + 50 * len(firsts)


@given(st.lists(st.tuples(st.none() | st.integers(0, 3100), st.integers(-1, 900)), max_size=20))
def test_a_stream_reads_as_a_file_does(moves):
    def fill(firsts, lengths, out):
        out[:] = CONTENT[firsts[0] : firsts[0] + lengths[0]]

    stream, file = store.RangeStream(len(CONTENT), fill), io.BytesIO(CONTENT)
    with pytest.MonkeyPatch.context() as patch:
        for name, size in {"FIRST_BYTES": 16, "AHEAD_BYTES": 256, "HELD_BYTES": 512}.items():
            patch.setattr(store, name, size)
        for place, length in moves:
            assert place is None or stream.seek(place) == file.seek(place)
            assert stream.read(length) == file.read(length) and stream.tell() == file.tell()
            assert sum(len(kept) for kept, _ in stream.held.values()) <= 512
