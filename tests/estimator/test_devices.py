import pickle
from contextlib import nullcontext
from unittest.mock import Mock

import pytest
import torch
from sklearn.exceptions import ConvergenceWarning
from torch.multiprocessing import ProcessRaisedException

from kmeans_lit import KMeans
from kmeans_lit.core.farthest import too_few_distinct
from kmeans_lit.errors import UserError
from kmeans_lit.gpus import choose_devices
from tests.gpu.simulated_cuda import simulated_cuda
from tests.processes import finish
from tests.support import blobs, brute_force


@pytest.fixture
def machine(monkeypatch):
    def with_gpus(kind, count):
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: kind and torch.device(kind))
        monkeypatch.setattr(torch.accelerator, "device_count", lambda: count)
        monkeypatch.setattr("kmeans_lit.gpus.require_kernels_for", lambda device: None)

    return with_gpus


@pytest.mark.parametrize(
    ("gpus", "accelerator", "devices", "chosen"),
    [
        ((None, 0), "auto", "auto", "cpu"),
        (("cuda", 3), "cpu", "2", "cpu cpu"),
        (("cuda", 3), "gpu", 1, "cuda:0"),
        (("cuda", 3), "cuda", [2], "cuda:2"),
        (("cuda", 3), "gpu", "1,", "cuda:1"),
        (("cuda", 3), "auto", "2, 0", "cuda:2 cuda:0"),
        (("cuda", 2), "gpu", -1, "cuda:0 cuda:1"),
        (("cuda", 1), "auto", "auto", "cuda:0"),
    ],
)
def test_lightnings_ways_to_name_devices(machine, gpus, accelerator, devices, chosen):
    machine(*gpus)
    assert choose_devices(accelerator, devices) == [*map(torch.device, chosen.split())]


@pytest.mark.parametrize(
    ("gpus", "accelerator", "devices"),
    [
        ((None, 0), "gpu", 1),
        (("mps", 1), "cuda", 1),
        ((None, 0), "tpu", 1),
        *(((None, 0), "cpu", devices) for devices in (0, [0], "all")),
        *((("cuda", 2), "gpu", devices) for devices in (0, 3, [2], [0, 0], [])),
    ],
)
def test_devices_that_are_not_there(machine, gpus, accelerator, devices):
    machine(*gpus)
    with pytest.raises(UserError, match=r"accelerator|devices"):
        KMeans(1, accelerator=accelerator, devices=devices).fit([[0]])


@pytest.mark.parametrize("streams", [False, True])
def test_a_fit_on_a_simulated_gpu_is_unpickled_without_it(streams, monkeypatch):
    rows = blobs(300, 3, 3)[0] + 1e6
    on_cpu = KMeans(3, random_state=0).fit(rows).inertia_
    monkeypatch.setattr("kmeans_lit.estimator.inputs.choose_devices", lambda *_: [torch.device("cuda", 0)])
    monkeypatch.setattr(torch.accelerator, "device_index", nullcontext)
    with simulated_cuda():
        model = KMeans(3, sample_size=20, random_state=0).fit(rows)
        if streams:
            assert model.partial_fit(rows).partial_fit(rows)._history.fitter.model.device.type == "cuda"
        stored = pickle.dumps(model)
    model, (labels, squares) = pickle.loads(stored), brute_force(rows, model.cluster_centers_)
    assert b"cuda" not in stored and (model.labels_ == labels).all() and (model.predict(rows) == labels).all()
    assert model.inertia_ == pytest.approx(squares.sum()) == pytest.approx(on_cpu, rel=1e-3)


ONE_DEVICE = """
import pickle, sys
from kmeans_lit import MiniBatchKMeans
rows = [[0], [1], [5]]
model = MiniBatchKMeans(2, accelerator="auto", devices="1").fit(rows).partial_fit(rows)
pickle.loads(pickle.dumps(model)).transform(rows), model._repr_html_()
assert "lightning" not in sys.modules
"""


def test_one_device_needs_no_lightning(start):
    finish(start("-c", ONE_DEVICE, fresh=True))


def test_too_few_distinct_rows_warn_when_another_process_finds_them(monkeypatch):
    failure = ProcessRaisedException(f"Traceback: {too_few_distinct(3, 2, cosine=False)!r}", 0, 0)
    monkeypatch.setattr("kmeans_lit.lightning.spawning.fit_under_trainer", Mock(side_effect=failure))
    with pytest.warns(ConvergenceWarning):
        model = KMeans(3, devices=2).fit([[0], [7]] * 5)
    assert model.inertia_ == 0 and len(set(model.labels_)) == 2
