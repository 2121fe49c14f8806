"""Loggers and callbacks from their configs, and what a run tells its trackers and its config.yaml."""

import io
import os
import sys
from typing import Any

import lightning
import numpy as np
from hydra.core.hydra_config import HydraConfig
from hydra.errors import InstantiationException
from hydra.utils import instantiate
from lightning.pytorch.loggers import CSVLogger, Logger, MLFlowLogger, TensorBoardLogger, WandbLogger
from matplotlib.image import imread
from omegaconf import OmegaConf, read_write

from kmeans_lit.config import CONF, CommandConfig, TrainConfig, without_credentials
from kmeans_lit.errors import UserError, require_choice
from kmeans_lit.parallel.distributed import World
from kmeans_lit.report.ranking import SCORES
from kmeans_lit.runs.folder import Folder, writing_to
from kmeans_lit.runs.results.outputs import Stage

CONFIG = "config.yaml"


def build(option: str, config: Any, kind: Any) -> Any:
    """Return the object that a config with a `_target_` describes."""
    try:
        built = instantiate(config, _convert_="all")
    except InstantiationException as error:
        raise UserError(" ".join(str(error).splitlines())) from None
    if not isinstance(built, kind):
        wanted = f"{kind.__name__} (of {kind.__module__})"  # one of pytorch_lightning has the same name
        raise UserError(f"{option} needs a _target_ that gives a {wanted}, not a {type(built).__name__}.")
    return built


def build_group(group: str, kind: type, config: TrainConfig, folder: Folder) -> list[Any]:
    """Return the loggers or the callbacks. They are resolved only now, since logs for a bucket start on a disk."""
    entries = getattr(config, group) or {}
    if isinstance(entries, str):  # an experiment may name one of our files
        require_choice(group, entries, sorted(file.stem for file in (CONF / group).glob("*.yaml")))
        entries = OmegaConf.load(CONF / group / f"{entries}.yaml")
    if HydraConfig.initialized():
        hydra: Any = HydraConfig.get()
        with read_write(hydra):
            hydra.runtime.output_dir = str(folder.local)
    places = {"out": str(folder.path), "paths": {"output_dir": str(folder.local)}}
    node = OmegaConf.select(OmegaConf.merge(config.composed | {"k": config.k, group: entries}, places), group)
    parts = [node] if "_target_" in node else node.values()
    return [build(group, part, kind) for part in parts if part is not None]


def config_file(config: CommandConfig) -> bytes:
    """Return the options that repeat the command in a folder of its own."""
    options = {name: value for name, value in config.composed.items() if name not in ("out", "resume")}
    return OmegaConf.to_yaml(without_credentials(options)).encode()


def write_config(config: CommandConfig, stage: Stage) -> None:
    (stage.folder / CONFIG).write_bytes(config_file(config))


class Record(lightning.Callback):
    """Records the options once the input has been accepted, so that a refused command leaves nothing behind."""

    def __init__(self, folder: Folder, config: TrainConfig) -> None:
        self.folder, self.config, self.done = folder, config, False
        os.environ.setdefault("WANDB_X_DISABLE_META", "true")  # or it records the command line, with any credentials
        _end_wandb_run(1)  # that of an earlier job, which failed

    def on_train_start(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        with World.of(trainer).failing_together(), writing_to(self.folder.path):
            if trainer.is_global_zero and self.config.composed and not self.done:
                self.folder.write(CONFIG, memoryview(config_file(self.config)))
                options = self.config.composed | {"k": self.config.k, "out": str(self.folder.path)}
                for logger in trainer.loggers:
                    logger.log_hyperparams(without_credentials(options))
        self.done = True

    on_fit_end = on_train_start  # a resumed fit may have no step left


def log_results(trainer: lightning.Trainer, summary: dict[str, Any], score: str, folder: Folder) -> None:
    """Give the trackers the final scores and the picture."""
    trackers = [logger for logger in trainer.loggers if not isinstance(logger, CSVLogger)]  # it has a line per epoch
    if not (trackers and trainer.is_global_zero):
        return
    scores = {name: summary[name] for name in SCORES if name != "inertia" and summary.get(name) is not None}
    scores |= {"final_inertia": summary["inertia"]}
    file, step = folder.path / "clusters.png", trainer.global_step
    with folder.keeping_logs():
        for logger in trackers:
            logger.log_metrics(scores, step)
            if isinstance(logger, TensorBoardLogger) and summary.get(score) is not None:
                logger.log_metrics({"hp_metric": summary[score]}, step)  # what its table of options shows
            if file.exists():
                _log_picture(logger, imread(io.BytesIO(file.read_bytes()))[..., :3], step)
            logger.finalize("success")
    _end_wandb_run(0)


def _log_picture(logger: Logger, picture: np.ndarray, step: int) -> None:
    """Lightning's loggers have no common method for this."""
    if isinstance(logger, TensorBoardLogger):
        logger.experiment.add_image("clusters", picture, step, dataformats="HWC")
    elif isinstance(logger, MLFlowLogger):
        logger.experiment.log_image(logger.run_id, picture, "clusters.png")
    elif isinstance(logger, WandbLogger):
        logger.log_image("clusters", [(picture * 255).astype("uint8")])


def _end_wandb_run(status: int) -> None:
    """Lightning leaves it open, and a sweep's next job would go on in it."""
    if wandb := sys.modules.get("wandb"):
        wandb.finish(status)
