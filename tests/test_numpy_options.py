"""Options that come out of NumPy, as from a grid search, mean what Python's do and leave a checkpoint that loads."""

import numpy as np
import pandas as pd
import pytest
import torch

from kmeans_lit import KMeans, KMeansDataModule, KMeansModule, MiniBatchKMeans, Quantizer
from kmeans_lit.errors import UserError
from tests.support import blobs, stock_trainer

ROWS, CLASSES = blobs(120, 4, 3)
FRAME = pd.DataFrame(ROWS, columns=list("abcd")).assign(kind=CLASSES, tier=CLASSES % 2, w=1.0, spend=np.exp(CLASSES))
SHARED = {"init": "random", "kernel": "torch", "sample_size": 100, "routing": "off", "tol": 2**-10}
ESTIMATORS = SHARED | {"n_clusters": 3, "max_iter": 5, "random_state": 1, "batch_size": 60, "devices": 1}


def from_numpy(options):
    def convert(value):
        return list(np.array(value)) if isinstance(value, list) else np.array(value)[()]

    return {name: np.float32(value) if isinstance(value, float) else convert(value) for name, value in options.items()}


def saved_and_loaded(trainer, path):
    trainer.save_checkpoint(path)
    torch.load(path, weights_only=True)
    return KMeansModule.load_from_checkpoint(path)


@pytest.mark.parametrize(
    ("model", "data"),
    [
        ({"distance": "cosine", "relocate": True, "routing": False}, {"columns": [0, 1], "label": 4, "weight": 6}),
        ({"algorithm": "lloyd"}, {"columns": ["a", "tier", "spend"], "categories": ["tier"], "log": "spend"}),
        ({"min_size": 10, "max_size": 60}, {"label": "kind", "weight": "w", "scale": "standard", "missing": "mean"}),
        ({"levels": 2}, {"holdout": 0.25, "split_seed": 3, "header": True, "delimiter": ",", "encoding": "utf-8"}),
        ({"parts": 2}, {"skip_rows": 0, "decimal": "point", "summary_rows": "keep", "cache_gb": 0.5, "workers": 0}),
    ],
)
def test_the_module_and_the_datamodule(model, data, tmp_path):
    FRAME.to_csv(tmp_path / "rows.csv", index=False)
    model = SHARED | {"k": 3, "seed": 1} | model
    data = {"path": str(tmp_path / "rows.csv"), "batch_size": 40, "columns": list("abcd")} | data
    centers = []
    for convert in (dict, from_numpy):
        (trainer := stock_trainer(max_epochs=2)).fit(KMeansModule(**convert(model)), KMeansDataModule(**convert(data)))
        centers.append(saved_and_loaded(trainer, tmp_path / "model.ckpt").centers)
    assert torch.equal(*centers)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (KMeans, {"distance": "cosine", "algorithm": "lloyd", "n_init": 2, "copy_x": False, "relocate": False}),
        (KMeans, {"min_size": 10, "max_size": 60, "accelerator": "cpu", "n_init": "auto", "verbose": 0}),
        (MiniBatchKMeans, {"compute_labels": True, "init_size": 50, "reassignment_ratio": 0.0}),
        (Quantizer, {"levels": 2}),
    ],
)
def test_the_estimators(kind, options, tmp_path):
    expected = kind(**ESTIMATORS | options).fit(ROWS).module_.centers
    (trainer := stock_trainer()).strategy.connect(kind(**from_numpy(ESTIMATORS | options)).fit(ROWS).module_)
    assert torch.equal(saved_and_loaded(trainer, tmp_path / "model.ckpt").centers, expected)


def test_too_many_levels_are_refused_before_any_work():
    with pytest.raises(UserError, match="at most 256, not 100,000"):
        KMeansModule(4, levels=100_000)
    with pytest.raises(UserError, match="at most 256"):
        Quantizer(4, levels=100_000).fit(ROWS)
