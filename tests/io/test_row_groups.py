"""What decoding Parquet costs where no cache holds it, and where it is wide."""

import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from kmeans_lit.config import DataConfig
from kmeans_lit.data import first_read
from kmeans_lit.data.batch_plan import BatchPlan
from kmeans_lit.data.dataset import Dataset
from kmeans_lit.io.formats import parquet
from kmeans_lit.io.matrix import positions
from kmeans_lit.parallel.distributed import World

pytestmark = pytest.mark.parametrize("any_size", ["uncached"], indirect=True)
X = np.random.default_rng(0).random((4000, 3), np.float32)


@pytest.fixture
def decoded(tmp_path, monkeypatch):
    """Write 40 row groups. Return a list that gets the columns of each one that is decoded."""
    for shard, rows in enumerate(np.split(X, 4)):
        table = pa.table({"kind": ["a", "b"] * 500, "v": list(rows)})
        pq.write_table(table, tmp_path / f"{shard}.parquet", row_group_size=100)
    calls, blocks = [], parquet.ParquetTable.group_blocks
    monkeypatch.setattr(parquet, "MAX_ROWS_PER_BLOCK", 16)
    monkeypatch.setattr(
        parquet.ParquetTable, "group_blocks", lambda *args: calls.append(list(args[1])) or blocks(*args)
    )
    return calls


def test_opening_decodes_one_group_and_the_labels(decoded, any_size, tmp_path, load, fingerprint):
    source = load(tmp_path, **any_size)
    assert decoded == [[0, 1]] and source.groups == (100,) * 40 and not source.seekable
    assert fingerprint(tmp_path, **any_size) == fingerprint(tmp_path)
    decoded.clear()
    assert load(tmp_path, label="kind", **any_size).classes == ["a", "b"] and decoded == [[0, 1]] + [[0]] * 40


@pytest.mark.parametrize("processes", [1, 3])
def test_a_shuffled_pass_decodes_each_group_once(processes, decoded, any_size, tmp_path, load):
    source = load(tmp_path, **any_size)
    plan = BatchPlan.choose(4000, 3, 5, 300, True, False, 0, processes, source.groups)
    decoded.clear()
    for rank in range(processes):
        for step in range(len(plan)):
            ranges = plan.ranges(step, World(rank, processes))
            np.testing.assert_array_equal(source.features.read(*ranges), X[positions(*ranges)])
    assert len(decoded) == 40


@pytest.mark.parametrize(("seed", "passes"), [(3, 1), (4, 2)])
def test_the_sample_is_the_cached_one_and_costs_a_pass_at_most(seed, passes, decoded, any_size, tmp_path, monkeypatch):
    monkeypatch.setattr(first_read, "REMEMBERED_ROWS", 500)
    monkeypatch.setattr(first_read, "CHUNK_CELLS", 3000)
    samples = []
    for options in ({}, any_size):
        dataset = Dataset.open(None, DataConfig(path=str(tmp_path), holdout=0.3, split_seed=3, **options))
        decoded.clear()
        samples.append(first_read.draw_sample(first_read.surveyed(dataset, World()), World(), seed, False, 500)[0])
    assert torch.equal(*samples) and len(samples[0]) == 500 and len(decoded) == 40 * passes


def peak_of(blocks):
    """Return the most bytes that Arrow and Python hold between two steps."""
    before, peak = pa.total_allocated_bytes(), 0
    tracemalloc.start()
    try:
        for _ in blocks:
            peak = max(peak, pa.total_allocated_bytes() - before + tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    return peak


def test_memory_does_not_grow_with_the_groups(any_size, tmp_path, load):
    peaks, values = [], np.random.default_rng(0).random(3000 * 32, np.float32)
    for groups in (40, 160):
        table = pa.table({"v": pa.chunked_array([pa.FixedSizeListArray.from_arrays(values, 32)] * groups)})
        pq.write_table(table, path := tmp_path / f"{groups}.parquet", row_group_size=3000, use_dictionary=False)
        source = load(path, **any_size)
        plan = BatchPlan.choose(*source.features.shape, 5, 20_000, True, False, 0, 1, source.groups)
        peaks.append(peak_of(source.features.read(*plan.ranges(step, World())) for step in range(len(plan))))
    assert peaks[1] < 1.2 * peaks[0]


def test_a_lane_on_a_disk_holds_no_bytes_ahead(any_size, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "MAX_ROWS_PER_BLOCK", 100)
    vectors = pa.FixedSizeListArray.from_arrays(np.random.default_rng(0).random(1 << 19, np.float32), 128)
    pq.write_table(pa.table({"v": vectors}), path := tmp_path / "x.pq", data_page_size=1 << 16, use_dictionary=False)
    assert peak_of(parquet.ParquetTable(path, DataConfig()).group_blocks([0], 0, 8 << 20)) < path.stat().st_size / 2


def test_many_columns_are_decoded_a_few_at_a_time(any_size, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "MAX_ROWS_PER_BLOCK", 1000)
    monkeypatch.setattr(parquet, "SLAB_BYTES", 4 << 20)
    values = np.random.default_rng(0).random(9000, np.float32)
    pq.write_table(pa.table({f"x{at}": values[at : at + 8000] for at in range(768)}), tmp_path / "x.parquet")
    table, firsts = parquet.ParquetTable(tmp_path / "x.parquet", DataConfig()), []
    blocks = table.group_blocks(range(768), 0, 1 << 20)
    peak = peak_of(firsts.append([cells[0].as_py() for cells in block.columns.values()]) for block in blocks)
    assert firsts == [values[top : top + 768].tolist() for top in range(0, 8000, 1000)]
    assert peak < 768 * 8000 * 4 / 2
