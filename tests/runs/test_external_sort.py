"""The sort behind members/, against NumPy's in memory."""

from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kmeans_lit.runs.results import external_sort


def key(rows):
    return rows["key"].to_numpy()


def shrink(patch, run, piece, runs):
    for name, value in {"RUN_BYTES": run, "PIECE_BYTES": piece, "MOST_RUNS": runs}.items():
        patch.setattr(external_sort, name, value)


@given(st.integers(0, 999), st.integers(1, 400), st.sampled_from([1, 2, 1000]), st.integers(2, 5))
def test_it_is_stable_however_the_keys_are_spread(seed, rows, values, runs):
    rng = np.random.default_rng(seed)
    keys = rng.integers(0, values, rows)
    table = pa.table(
        {"key": keys, "text": [f"{row}" + "x" * rng.choice([0, 300], p=[0.95, 0.05]) for row in range(rows)]}
    )
    with pytest.MonkeyPatch.context() as patch, TemporaryDirectory() as scratch:
        shrink(patch, 600, 200, runs)
        blocks = external_sort.sorted_by(key, (table[top : top + 7] for top in range(0, rows, 7)), scratch)
        assert pa.concat_tables(blocks).equals(table.take(keys.argsort(kind="stable")))


@pytest.mark.parametrize("values", [1, 10**9])
def test_memory_stays_flat_and_no_file_is_left(tmp_path, monkeypatch, values):
    shrink(monkeypatch, 2**16, 2**13, 8)
    rng, before, peak = np.random.default_rng(0), pa.total_allocated_bytes(), 0
    blocks = (pa.table({"key": rng.integers(0, values, 1000), "text": ["x" * 20] * 1000}) for _ in range(200))
    for block in external_sort.sorted_by(key, blocks, tmp_path):
        peak = max(peak, block.nbytes, pa.total_allocated_bytes() - before)
    assert 0 < peak < 2**19 and not list(tmp_path.iterdir())  # of 6 MB
