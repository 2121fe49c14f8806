import pytest

from kmeans_lit.config import DataConfig, TrainConfig
from kmeans_lit.runs.jobs import train
from tests.gpu.command import run_train

pytest.importorskip("triton")


def test_interpreted_run_finds_the_clusters_of_the_default_kernel(tmp_path):
    interpreted = run_train(tmp_path / "triton", "k=2", "data=two_blobs", "model.kernel=triton", TRITON_INTERPRET="1")
    default = train(TrainConfig(k=2, data=DataConfig("two_blobs"), out=str(tmp_path / "auto")))
    assert sorted(interpreted["sizes"]) == sorted(default["sizes"])
    assert interpreted["inertia"] == pytest.approx(default["inertia"], rel=1e-6)
