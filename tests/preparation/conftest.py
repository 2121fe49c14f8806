import numpy as np
import pytest

from kmeans_lit.config import DataConfig
from kmeans_lit.data.preparing import open_dataset


@pytest.fixture
def opened(tmp_path):
    """Open a frame, an array, or text as a CSV file. Returns the dataset and its readable rows."""

    def open_(data, model=None, name="table.csv", **options):
        if isinstance(data, str):
            (tmp_path / name).write_text(data)
            data, options = None, options | {"path": str(tmp_path / name)}
        dataset = open_dataset(data, DataConfig(**{"scale": "auto"} | options), model)
        return dataset, dataset.readable.read(np.array([0]), np.array([dataset.shape[0]]))

    return open_


@pytest.fixture(params=["small", "cached", "uncached"])
def any_size(request, monkeypatch):
    """Treat a small table as one of each size, in many blocks. Gives the options to open it with."""
    monkeypatch.setattr("kmeans_lit.io.formats.delimited.BLOCK_BYTES", 2048)
    if request.param != "small":
        monkeypatch.setattr("kmeans_lit.io.tables.SMALL_FILE_BYTES", 0)
    return {"cache_gb": 0} if request.param == "uncached" else {}
