"""Whole runs on a real GPU."""

from itertools import count

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

from kmeans_lit import KMeans, KMeansModule
from kmeans_lit.config import DataConfig, ModelConfig, TrainConfig
from kmeans_lit.data import loader
from kmeans_lit.errors import UserError
from kmeans_lit.kernels import _triton_obstacle
from kmeans_lit.runs.jobs import train
from tests.gpu.cases import gaussian
from tests.gpu.command import run_train

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["torch", "triton"])
def kernel(request, device):
    if request.param == "triton" and (obstacle := _triton_obstacle(device)):
        pytest.skip(f"this kernel {obstacle}")
    return request.param


@pytest.fixture
def rows_file(tmp_path):
    rows, centers, *_ = gaussian(4000, 8, 5)
    np.save(tmp_path / "rows.npy", (rows + 3 * centers.repeat(800, 1)).numpy())
    return tmp_path / "rows.npy"


@pytest.fixture
def fit(tmp_path, rows_file, device):
    """Return a function that runs a job of 4 steps a pass, or resumes the one in `out`, and returns its folder."""
    folders = (tmp_path / f"run{number}" for number in count())

    def fit(kernel, algorithm="minibatch", out=None, accelerator=device.type, **trainer):
        out = out or next(folders)
        data = DataConfig(path=str(rows_file), batch_size=1000)
        model = ModelConfig(algorithm, kernel=kernel, sample_size=100)  # too few rows to finish the fit on
        trainer |= {"accelerator": accelerator, "max_epochs": 4, "enable_progress_bar": False}
        train(TrainConfig(k=5, out=str(out), resume=True, data=data, model=model, trainer=trainer))
        return out

    return fit


def assert_same_clusters(one, other, tolerance=0.0):
    np.testing.assert_allclose(np.load(one / "centers.npy"), np.load(other / "centers.npy"), rtol=0, atol=tolerance)
    np.testing.assert_array_equal(np.load(one / "labels.npy"), np.load(other / "labels.npy"))


def test_headline_command_finds_the_clusters_of_the_cpu(tmp_path, device):
    found = run_train(tmp_path / "gpu", "k=4", f"trainer.accelerator={'gpu' if device.type == 'cuda' else 'cpu'}")
    expected = train(TrainConfig(k=4, out=str(tmp_path / "cpu")))
    assert sorted(found["sizes"]) == sorted(expected["sizes"])
    assert found["inertia"] == pytest.approx(expected["inertia"], rel=1e-6)


@pytest.mark.parametrize("algorithm", ["minibatch", "lloyd"])
@pytest.mark.usefixtures("max_steps_interrupts")
def test_resumed_run_has_the_bits_of_an_unbroken_one(fit, kernel, algorithm):
    stopped = fit(kernel, algorithm, max_steps=3)
    assert_same_clusters(fit(kernel, algorithm, out=stopped), fit(kernel, algorithm))


def test_streamed_run_has_the_bits_of_one_kept_on_the_device(fit, kernel, monkeypatch):
    kept = fit(kernel)
    monkeypatch.setattr(loader, "KEPT_SHARE", 0)
    monkeypatch.setattr(loader, "KEPT_BYTES", 0)
    assert_same_clusters(fit(kernel), kept)


def test_mixed_precision_changes_nothing(fit, kernel):
    assert_same_clusters(fit(kernel, precision="bf16-mixed"), fit(kernel))


@pytest.mark.parametrize("direction", [1, -1], ids=["to the CPU", "from the CPU"])
def test_run_goes_on_on_another_device(fit, device, direction):
    first, second = [device.type, "cpu"][::direction]
    stopped = fit("auto", "lloyd", accelerator=first, max_steps=3)
    moved = fit("auto", "lloyd", out=stopped, accelerator=second)
    assert_same_clusters(moved, fit("auto", "lloyd", accelerator=first), tolerance=1e-5)


def test_saved_model_labels_alike_on_either_device(fit, rows_file, device):
    out, rows = fit("auto"), torch.from_numpy(np.load(rows_file))
    for place in (device, torch.device("cpu")):
        labels = KMeansModule.load_from_checkpoint(out / "model.ckpt", map_location=place)(rows)
        assert labels.device == place
        np.testing.assert_array_equal(labels.cpu(), np.load(out / "labels.npy"))


def test_two_devices_agree_with_one(fit, rows_file, tmp_path, device, kernel):
    if device.type == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    options = f"data.path={rows_file}", "data.batch_size=1000", "model.sample_size=100", f"model.kernel={kernel}"
    trainer = f"trainer.accelerator={device.type}", "trainer.devices=2", "trainer.max_epochs=4"
    run_train(tmp_path / "two", "k=5", *options, *trainer)
    assert_same_clusters(tmp_path / "two", fit(kernel), tolerance=1e-5)


@pytest.mark.parametrize("distance", ["euclidean", "cosine"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_the_estimator_on_a_tensor_of_the_device(rows_file, device, dtype, distance):
    rows = torch.from_numpy(np.load(rows_file)).to(device, dtype)
    copies = rows[[0] * 20].float().cpu()  # so that clusters are left empty
    model = KMeans(20, init=copies, max_iter=1, distance=distance).fit(rows)
    true = cdist(rows.cpu().double(), model.cluster_centers_, distance)
    assert len(set(model.labels_)) == 20
    for labels in (model.labels_, model.predict(rows), model.predict(rows.cpu())):
        np.testing.assert_array_equal(labels, true.argmin(1))
    np.testing.assert_allclose(model.transform(rows), true, rtol=1e-6, atol=1e-12)
    np.testing.assert_array_equal(model.nearest(rows, 3)[0], true.argsort(1)[:, :3])


def test_a_batch_too_large_for_the_card_gets_one_line(device):
    if device.type != "cuda":
        pytest.skip("the CPU's memory is checked in another way")
    rows = torch.randn(2**20, 64, device=device)
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved(device) + rows.nbytes // 8
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info(device)[1], device)
    try:
        with pytest.raises(UserError, match=r"ran out of memory. Lower batch_size"):
            KMeans(8, batch_size=len(rows)).fit(rows)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, device)
