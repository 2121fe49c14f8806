import numpy as np
import pytest

from kmeans_lit.checkpoint import format_1
from kmeans_lit.config import DataConfig
from kmeans_lit.io import open_files
from kmeans_lit.tabular.table import as_typed


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))
    return tmp_path / ".cache" / "kmeans-lit"


@pytest.fixture
def rows():
    """Read a whole matrix."""
    return lambda matrix: matrix.read(np.array([0]), np.array([matrix.shape[0]]))


@pytest.fixture
def load():
    return lambda path, expected=None, **options: open_files(DataConfig(path=str(path), **options), expected=expected)


@pytest.fixture
def fingerprint(load):
    """Open an input, and return what a checkpoint of format 1 knows it by."""
    return lambda path, **options: format_1.fingerprint(load(path, **options), DataConfig(**options))


@pytest.fixture
def load_text(tmp_path, load):
    def write_and_load(text, **options):
        content = text if isinstance(text, bytes) else text.encode()
        path = tmp_path / ("table.csv.gz" if content.startswith(b"\x1f\x8b") else "table.csv")
        path.write_bytes(content)
        return load(path, **options)

    return write_and_load


@pytest.fixture
def carried():
    """Read the columns that are left out for what they hold, and the label."""

    def gather(source):
        unread = ("empty", "the weight", "not in data.columns", "not a feature of the model", "beside the embedding")
        names = [name for name, reason in source.left_out.items() if reason not in unread]
        blocks = source.own.read(names) if names else []
        blocks = [{name: as_typed(block[name]) for name in names} for block in blocks]
        return {name: [cell for block in blocks for cell in block[name]] for name in (blocks[0] if blocks else [])}

    return gather


@pytest.fixture(params=["small", "large", "uncached"])
def any_size(request, monkeypatch):
    """Treat a small input as one of each size. Gives the options to open it with."""
    if request.param != "small":
        monkeypatch.setattr("kmeans_lit.io.matrix.SMALL_BYTES", 0)
        monkeypatch.setattr("kmeans_lit.io.tables.SMALL_FILE_BYTES", 0)
    return {"cache_gb": 0} if request.param == "uncached" else {}


@pytest.fixture
def small_blocks(monkeypatch):
    """Make a few hundred lines span many blocks."""
    monkeypatch.setattr("kmeans_lit.io.formats.delimited.BLOCK_BYTES", 512)
