import pytest

from kmeans_lit.config import TrainConfig
from kmeans_lit.runs.jobs import train
from tests.gpu.command import run_train

pytest.importorskip("triton")


def test_interpreted_run_finds_the_clusters_of_the_default_kernel(tmp_path):
    interpreted = run_train(tmp_path / "triton", "k=4", "model.kernel=triton", TRITON_INTERPRET="1")
    default = train(TrainConfig(k=4, out=str(tmp_path / "auto")))
    assert sorted(interpreted["sizes"]) == sorted(default["sizes"])
    assert interpreted["inertia"] == pytest.approx(default["inertia"], rel=1e-6)
