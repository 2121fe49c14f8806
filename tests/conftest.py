import gc
import os
import sys
from contextlib import ExitStack

import pytest
from hypothesis import settings

from tests.processes import ROOT, Process

# Tests run side by side, so a thread that waits must not spin. OpenMP reads this when torch is imported.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # spares every later collection the objects of torch and Lightning


@pytest.fixture(autouse=True)
def _private_cache_and_loopback(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")


@pytest.fixture
def start(monkeypatch):
    """Return a function that starts Python with some arguments. Whatever is left running is killed afterwards."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    with ExitStack() as running:
        yield lambda *arguments, fresh=False: running.enter_context(Process(arguments, fresh))
