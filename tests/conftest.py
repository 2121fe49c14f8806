import gc
import math
import os
import random
import socket
import sys
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import settings
from hypothesis.internal.conjecture import providers

from tests.processes import ROOT, Process

# Tests run side by side, so a thread that waits must not spin. OpenMP reads this when torch is imported.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

# No test may reach a real store or a cloud's metadata service, or use the credentials of whoever runs it.
NO_SERVER = socket.socket()  # holds a port on which nothing listens, for the tests that start no server
NO_SERVER.bind(("127.0.0.1", 0))
for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
    del os.environ[name]
os.environ |= {
    "AWS_ACCESS_KEY_ID": "dummy-key",
    "AWS_SECRET_ACCESS_KEY": "dummy-secret",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_ENDPOINT_URL": f"http://127.0.0.1:{NO_SERVER.getsockname()[1]}",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "FSSPEC_CONFIG_DIR": os.devnull,
    "HF_ENDPOINT": f"http://127.0.0.1:{NO_SERVER.getsockname()[1]}",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "NETRC": os.devnull,
    "no_proxy": ",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy")])),
}

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # spares every later collection the objects of torch and Lightning
    # Hypothesis also draws from the constants of all modules imported so far, which depend on the order of the tests.
    constants = providers._get_local_constants()
    providers._get_local_constants = lambda: constants


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """A fit with no `random_state`, and a shuffling DataLoader, draw from the global generators."""
    import torch

    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(int(os.environ.get("TEST_SEED", 0)))


@pytest.fixture(autouse=True)
def _private_cache_and_loopback(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")


@pytest.fixture
def max_steps_interrupts(monkeypatch):
    """Hide `max_steps` from the schedule, so that it ends a fit as unforeseen as a crash would."""
    from kmeans_lit.lightning import module

    budget_of = module.budget_of
    monkeypatch.setattr(module, "budget_of", lambda trainer: replace(budget_of(trainer), steps_left=math.inf))


@pytest.fixture
def port():
    """A port that a server may bind by its number, and that the system meanwhile gives to no other test."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@pytest.fixture
def start(monkeypatch):
    """Return a function that starts Python with some arguments. Whatever is left running is killed afterwards."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    with ExitStack() as running:
        yield lambda *arguments, fresh=False: running.enter_context(Process(arguments, fresh))
