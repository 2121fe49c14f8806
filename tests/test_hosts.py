"""Forked workers, a container's limits, and other systems as far as Linux can stand in for them."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from kmeans_lit import KMeans
from kmeans_lit.errors import UserError
from kmeans_lit.parallel import host
from tests.processes import PATIENCE, ROOT


def run(folder, script, **variables):
    """Return what the script prints in a new process. A variable that is None is unset."""
    (folder / "script.py").write_text(script)
    given = os.environ | {"PYTHONPATH": str(ROOT)} | variables
    environment = {name: value for name, value in given.items() if value is not None}
    done = subprocess.run(
        [sys.executable, "script.py"], cwd=folder, env=environment, capture_output=True, text=True, timeout=PATIENCE
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


FORKS = """
import multiprocessing, signal
from concurrent.futures import ProcessPoolExecutor
import numba, numpy as np, torch
from scipy.spatial.distance import cdist
from kmeans_lit import KMeans
from kmeans_lit.core.devices import one_blas_thread

def check(count):
    signal.alarm(200)  # so that a worker that hangs is not left behind
    some = rows[:count]
    for fitted in (model, KMeans(min(count, 40), max_iter=2, random_state=0).fit(some)):
        distances = cdist(some, fitted.cluster_centers_)
        assert (fitted.predict(some) == distances.argmin(1)).all()
        assert np.allclose(fitted.transform(some), distances, atol=1e-3)
    return count

torch.set_num_threads(2)
rows = np.random.default_rng(0).normal(size=(40_000, 8)).astype(np.float32)
model = KMeans(40, max_iter=2, random_state=0).fit(rows)
torch.ones(10**6).sum(), numba.threading_layer()  # both have started their threads
with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
    with one_blas_thread():  # as when another thread is in the middle of a small fit
        small = pool.submit(check, 5)
    print(small.result(), pool.submit(check, 40_000).result())
loader = torch.utils.data.DataLoader([5, 40_000], None, num_workers=1, collate_fn=check, multiprocessing_context="fork")
print(*loader, torch.get_num_threads())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks by default")
def test_forked_workers_predict_and_fit_after_their_parent_has(tmp_path):
    assert run(tmp_path, FORKS, OMP_NUM_THREADS="2") == "5 40000\n5 40000 2\n"


QUOTA = """
import os, joblib, threadpoolctl, torch
torch.set_num_threads(2)
joblib.cpu_count = lambda: 1
import kmeans_lit.core.devices, pyarrow, scipy.linalg
pools = [pool["num_threads"] for pool in threadpoolctl.threadpool_info()]
print(torch.get_num_threads(), pyarrow.cpu_count(), max(pools))
"""


def test_every_library_keeps_to_a_containers_cpus(tmp_path):
    assert run(tmp_path, QUOTA, OMP_NUM_THREADS=None) == "1 1 1\n"


def test_a_number_of_threads_that_was_asked_for_stays(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "8")
    monkeypatch.setattr(host.torch, "get_num_threads", lambda: 8)
    monkeypatch.setattr(host.joblib, "cpu_count", lambda: 1)
    monkeypatch.delattr(os, "register_at_fork")
    host.limit_threads()
    assert os.environ["OMP_NUM_THREADS"] == "8"


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/", {"memory.max": 10**7}),
        ("0::/job/step", {"job/memory.max": 10**7, "job/step/memory.max": "max"}),
        ("5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n0::/", {"memory/memory.limit_in_bytes": 10**7}),
        ("4:memory:/a", {"memory/memory.limit_in_bytes": 2**63 - 4096, "memory/a/memory.limit_in_bytes": 10**7}),
    ],
)
def test_a_fit_is_refused_that_the_containers_memory_cannot_hold(own, files, tmp_path, monkeypatch, request):
    for name, content in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(host, "GROUPS", tmp_path)
    monkeypatch.setattr(host, "OWN_GROUPS", tmp_path / "own")
    host.memory_bytes.cache_clear()
    request.addfinalizer(host.memory_bytes.cache_clear)
    with pytest.raises(UserError, match="over the limit here, 100,000"):
        KMeans(101).fit(np.eye(101, 1000))


# The libraries are Linux's builds, so they load first.
WITHOUT_POSIX = """
import contextlib, io, os, signal, sys
import filelock, joblib, lightning, numba, numpy as np, pyarrow, sklearn.cluster, torch
lightning.pytorch.trainer.connectors.signal_connector._IS_WINDOWS = True
signal.valid_signals = lambda: {signal.SIGINT, signal.SIGTERM}
sys.modules.update(fcntl=None, resource=None, pwd=None)
for name in "sysconf preadv pread getuid getegid listxattr fork register_at_fork killpg sched_getaffinity".split():
    delattr(os, name)
for name in "SIGUSR1 SIGALRM SIGKILL alarm pthread_sigmask sigwaitinfo".split():
    delattr(signal, name)

from kmeans_lit import KMeans, KMeansDataModule, KMeansModule, MiniBatchKMeans, Quantizer
from kmeans_lit.cli import main
from kmeans_lit.io import matrix, tables

rows = np.array([[0.0], [2.0], [10.0], [12.0]])
for estimator in (KMeans(2).fit(rows), MiniBatchKMeans(2).partial_fit(rows)):
    print(sorted(estimator.cluster_centers_[:, 0].round().tolist()))
print(sorted(Quantizer(2).fit(rows).codebooks_.flatten().tolist()))
matrix.SMALL_BYTES = tables.SMALL_FILE_BYTES = 0  # so that files are streamed, and cached
np.save("rows.npy", rows), np.savetxt("rows.csv", rows, header="x", comments="")
for data in (torch.utils.data.DataLoader(rows, 4), KMeansDataModule("rows.npy"), KMeansDataModule("rows.csv")):
    (trainer := lightning.Trainer(accelerator="cpu", max_epochs=5, barebones=True)).fit(module := KMeansModule(2), data)
    trainer.save_checkpoint("model.ckpt")
    print(sorted(KMeansModule.load_from_checkpoint("model.ckpt").centers[:, 0].tolist()))
with contextlib.redirect_stderr(io.StringIO()) as said:
    print(main(["train", "out=run"]), said.getvalue().count("\\n"), "WSL" in said.getvalue())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it takes Linux's names away")
def test_without_posix_python_fits_and_the_commands_say_what_they_need(tmp_path):
    said = run(tmp_path, WITHOUT_POSIX, OMP_NUM_THREADS="1")
    assert said == "[1.0, 11.0]\n" * 6 + "1 1 True\n" and not Path(tmp_path, "run").exists()
