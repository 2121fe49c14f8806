"""An ordinary training step of the real module, on a simulated CUDA device."""

import pytest
import torch

from kmeans_lit import KMeansDataModule, KMeansModule
from kmeans_lit.core.batch import Batch
from kmeans_lit.lightning.trainer import make_trainer, quiet_lightning
from tests.gpu.cases import gaussian
from tests.gpu.simulated_cuda import CUDA, simulated_cuda

ROWS, CENTERS, *_ = gaussian(400, 3, 4)
METHODS = {
    "MiniBatch": {"init": CENTERS, "relocate": True, "sample_size": 100},
    "Lloyd": {},
    "Refit": {"init": CENTERS, "sample_size": 100},
    "Textbook": {"algorithm": "lloyd", "init": CENTERS},
    "Bounded": {"init": CENTERS, "max_size": 150, "sample_size": 100},
}


@quiet_lightning()
def two_steps_into_a_pass(method, distance, scale):
    module = KMeansModule(4, distance=distance, kernel="torch", **METHODS[method])
    trainer = make_trainer({"max_steps": 2, "enable_progress_bar": False}, [])
    trainer.fit(module, datamodule=KMeansDataModule(ROWS, batch_size=50, scale=scale))
    return module


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("distance", "scale", "dtype"),
    [("euclidean", "none", torch.float16), ("euclidean", "standard", torch.float64), ("cosine", "none", torch.float32)],
)
def test_step_stays_on_the_device_and_waits_once(method, distance, scale, dtype, weighted):
    module, devices = two_steps_into_a_pass(method, distance, scale), {}
    with simulated_cuda() as card:
        module.to(CUDA).fitter.device = CUDA
        for step in (2, 3):  # the first step on a device brings the model there
            batch = Batch(ROWS[:50].to(dtype), torch.ones(50, dtype=torch.float64) if weighted else None)
            batch.last = False
            module.fitter.requests.pending.add("save")
            card.waits.clear()
            module.training_step(module.transfer_batch_to_device(batch, CUDA, 0), step)
    state = module.fitter.model.state
    assert (type(state.method).__name__, state.steps, card.waits) == (method, 4, ["core/step.py:summed"])
    state.convert(lambda name, tensor: devices.setdefault(name, tensor))
    assert {tensor.device for name, tensor in devices.items() if name != "sample_labels"} == {CUDA}
