"""The estimator's way to several processes: a Trainer that runs no script again, and says nothing."""

import atexit
import signal
from typing import Any

import lightning
from lightning.fabric.utilities.distributed import _destroy_dist_connection
from lightning.pytorch.plugins.environments import LightningEnvironment

from kmeans_lit.core.model import Model
from kmeans_lit.core.params import Hyperparameters
from kmeans_lit.data.dataset import Dataset
from kmeans_lit.lightning.datamodule import KMeansDataModule
from kmeans_lit.lightning.module import KMeansModule
from kmeans_lit.lightning.trainer import make_trainer, quiet_lightning


@quiet_lightning()
def fit_under_trainer(params: Hyperparameters, dataset: Dataset, passes: int, accelerator: str, devices: Any) -> Model:
    options = {"accelerator": accelerator, "devices": devices, "max_epochs": passes, "enable_progress_bar": False}
    alone = LightningEnvironment()  # even under SLURM
    trainer = make_trainer(options, [_QuietWhenSpawned()], alone, strategy="ddp_spawn")
    module = KMeansModule(**vars(params))
    module.fills_empty_clusters = False  # the estimator's own labelling shows them
    try:
        trainer.fit(module, KMeansDataModule(dataset.source, batch_size=dataset.config.batch_size))
    except SystemExit as stop:  # Lightning's answer to Ctrl-C, and to SIGTERM, for which it reports success
        raise (SystemExit(128 + signal.SIGTERM) if trainer.received_sigterm else KeyboardInterrupt) from stop
    return module.model


class _QuietWhenSpawned(lightning.Callback):
    """A spawned process unpickles its Trainer before it runs any hook, and by then Lightning has begun to talk."""

    def __reduce__(self) -> tuple:
        return _Spawned, ()


class _Spawned(lightning.Callback):
    def __init__(self) -> None:
        self.quiet = quiet_lightning()  # lasts as long as the callback holds it
        self.quiet.__enter__()

    def on_exception(self, *_: Any) -> None:
        atexit.unregister(_destroy_dist_connection)  # NCCL would wait for the others, which are waiting for this one
