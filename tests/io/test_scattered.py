"""Reads of many short ranges, which are compiled."""

import numpy as np
import pytest

from kmeans_lit.errors import UserError
from kmeans_lit.io.matrix import FileMatrix, positions

ROWS = np.random.default_rng(0).normal(size=(9000, 3))
STARTS = np.arange(0, 9000, 9)
STOPS = STARTS + STARTS % 5


def test_many_ranges_give_the_rows_of_the_file(tmp_path):
    (path := tmp_path / "rows").write_bytes(b"header" + ROWS.tobytes())
    found = FileMatrix(path, ROWS.shape, ROWS.dtype, offset=6).read(STARTS, STOPS)
    np.testing.assert_array_equal(found, ROWS[positions(STARTS, STOPS)])


def test_a_range_past_the_end_is_noticed(tmp_path):
    (path := tmp_path / "rows").write_bytes(ROWS[:8000].tobytes())
    with pytest.raises(UserError, match="shorter"):
        FileMatrix(path, ROWS.shape, ROWS.dtype).read(STARTS, STOPS)
