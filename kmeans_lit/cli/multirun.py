"""A Hydra multirun that ends in a ranking.

Hydra hands back only what its sweepers expect, a score, and launchers run the jobs in other processes. So each job
leaves its outcome in a scratch folder, which also takes the folders and files that Hydra insists on making.
"""

import gc
import hashlib
import json
import math
import os
import re
import shutil
import sys
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, field
from importlib import import_module
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any

from filelock import FileLock
from hydra._internal.hydra import Hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.utils import env_override
from omegaconf import DictConfig

from kmeans_lit.cli.composition import require_values, to_options
from kmeans_lit.cli.quoting import quote
from kmeans_lit.config import TrainConfig, without_credentials
from kmeans_lit.errors import Interrupted, StoreOutage, UserError, redacted, require_choice
from kmeans_lit.io.remote import Url, in_full
from kmeans_lit.parallel import lifeline, ranks
from kmeans_lit.report.ranking import CODEBOOK_SCORES, SCORES, JobResult, Ranking, grouped
from kmeans_lit.report.terminal import sweep_text
from kmeans_lit.runs.folder import PRIVATE, Folder
from kmeans_lit.runs.folder.bucket import scratch_folder
from kmeans_lit.runs.folder.lock import locking
from kmeans_lit.runs.sweep import publish_sweep, sweep_folder

MOST_JOBS = 2_000
_ON_THIS_MACHINE = ("BasicLauncher", "JoblibLauncher")
_SAME_FOR_ALL_JOBS = ("out", "resume", "score", "trainer", "trainer.devices", "trainer.num_nodes", "trainer.strategy")


class _Abandoned(BaseException):
    """Carries an error past Hydra, which would catch it and start the next job."""


def run_sweep(hydra: Hydra, primary: str, config: DictConfig, options: TrainConfig, out: Path) -> None:
    """Run the jobs and rank them. `config` and `options` hold the defaults in place of the swept values."""
    # The first option varies slowest, so the jobs on one input follow each other and it is opened once.
    overrides = sorted(config.hydra.overrides.task, key=lambda override: not override.startswith("data"))
    preset = [f"{key}={value}" for key, value in (config.hydra.sweeper.get("params") or {}).items()]
    parser = OverridesParser.create(hydra.config_loader)
    latest = {override.key_or_group: override for override in parser.parse_overrides(preset + overrides)}
    swept = {key: latest[key] for key in sorted(latest) if latest[key].is_sweep_override()}
    launcher, searching = config.hydra.launcher._target_.rpartition(".")[2], "direction" in config.hydra.sweeper
    _refuse_impossible(config, options, swept, launcher)
    if options.model.levels or options.model.parts or {"model.levels", "model.parts"} & swept.keys():
        if options.score == "elbow":  # the default, which codebooks do not have
            options.score = "holdout_inertia" if options.data.holdout else "inertia"
            overrides.append(f"score={options.score}")
        require_choice("With codebooks, score", options.score, CODEBOOK_SCORES)
    # A child starts late, and may see its own sweep's first files.
    folder = sweep_folder(out, options.resume or ranks.is_child())

    if searching:
        overrides.append(f"hydra.sweeper.direction={'maximize' if SCORES[options.score].sign > 0 else 'minimize'}")
    elif launcher == "BasicLauncher" and "max_batch_size" in config.hydra.sweeper:
        overrides.append("hydra.sweeper.max_batch_size=20")  # or it composes all jobs before it starts one
    if launcher != "BasicLauncher":
        _create_mlflow_experiment(config)
    with scratch_folder() if launcher in _ON_THIS_MACHINE else _shared_scratch(out) as scratch:
        task = _Task(out, scratch, list(swept), options.seed, launcher, searching)
        overrides += [*config.hydra.overrides.hydra, "hydra.mode=MULTIRUN", f"hydra.sweep.dir={quote(str(scratch))}"]
        try:
            hydra.multirun(primary, task, overrides)
        except _Abandoned as abandoned:
            raise abandoned.args[0] from None
        # A swept `inf` becomes text, since sweep.json is strict JSON.
        jobs = [JobResult(**json.loads(path.read_text(), parse_constant=str)) for path in scratch.glob("*.json")]
    if ranks.is_main():
        _conclude(folder, sorted(jobs, key=lambda job: (job.k, job.name)), options.score)


def _create_mlflow_experiment(config: DictConfig) -> None:
    """Jobs that start at once would each try to create it and its database, and some would fail."""
    with suppress(Exception):  # there is no such logger, the experiment exists, or the jobs will say what is wrong
        logger = config.logger.mlflow
        client = import_module("mlflow").MlflowClient(logger.tracking_uri)
        client.create_experiment(logger.experiment_name, logger.get("artifact_location"))


@contextmanager
def _shared_scratch(out: Path) -> Iterator[Path]:
    """Yield a private folder that other nodes see. After a failure it stays, for its logs and the jobs that go on."""
    scratch = Path(tempfile.mkdtemp(prefix="launcher-", dir="." if isinstance(out, Url) else out / PRIVATE)).absolute()
    try:
        with env_override({"PYTHONPATH": os.pathsep.join(sys.path)}):  # a job must find what this process imports
            yield scratch
    except RuntimeError as error:  # submitit's, for a job that was refused, timed out or was killed
        raise UserError(f"{error}\nThe logs are in {scratch}. Once all jobs have ended, add resume=true.") from None
    shutil.rmtree(scratch, ignore_errors=True)


@dataclass(frozen=True)
class _Task:
    """Hydra's task function. It returns the chosen score."""

    out: Path
    scratch: Path
    swept: list[str]
    split_seed: int
    launcher: str
    searching: bool
    opened: dict[str, Any] = field(default_factory=dict)  # the input of the job before
    sweeper: int = field(default_factory=os.getpid)

    def __call__(self, config: DictConfig) -> float:
        if self.launcher == "JoblibLauncher" and os.getpid() != self.sweeper:
            lifeline.follow(self.sweeper)  # or it would go on writing to a folder that nobody owns
        config.k = config.get("k", TrainConfig.k)  # it names the job, so cannot yield to model.init
        given = OverridesParser.create().parse_overrides(list(HydraConfig.get().overrides.task))
        values = {override.key_or_group: override.value() for override in given}
        values = {"k": config.k} | {key: without_credentials(values[key]) for key in self.swept}
        name = _folder_name(values)
        outcome = self.scratch / f"{name}.json"
        # A search may ask for the same job again, even while it runs.
        with FileLock(f"{outcome}.lock") if self.searching else nullcontext():
            if outcome.exists():
                summary = json.loads(outcome.read_text())["summary"]
            else:
                summary, error = self._train(config, name)
                others = {key: value for key, value in values.items() if key not in ("k", "seed")}
                files = [] if error else self._inputs(name)
                job = JobResult(name, config.k, config.seed, others, summary, error, _input_name(config.data), files)
                if ranks.is_main():
                    outcome.write_text(json.dumps(asdict(job)))
        if (score := summary.get(config.score)) is None:
            return -SCORES[config.score].sign * math.inf if self.searching else math.nan  # Optuna stops at a NaN
        return score

    def _inputs(self, name: str) -> list[str]:
        """Return the files that the report draws on for the job that has just finished."""
        files = [file for data in self.opened.values() for file in data.dataset().source.files]
        return [str(file) for file in (*files, self.out / name / "summary.json")]

    def _train(self, config: DictConfig, name: str) -> tuple[dict[str, Any], str | None]:
        train = import_jobs().train
        try:
            require_values(config)
            options = to_options(config, "train")
            options.out, options.resume = in_full(self.out / name), True  # a scheduler may start a job again
            if options.data.split_seed is None:
                options.data.split_seed = self.split_seed
                if options.data.holdout:
                    options.composed["data"]["split_seed"] = self.split_seed
            if self.launcher != "BasicLauncher":
                options.trainer["enable_progress_bar"] = False  # the jobs' bars would overwrite each other
            outlives_sweep = self.launcher not in _ON_THIS_MACHINE and ranks.is_main()
            with locking(self.out / name, sweep=False, in_sweep=True) if outlives_sweep else nullcontext():
                summary = train(options, self.opened)
            if self.launcher not in _ON_THIS_MACHINE:  # the process ends with this job
                lifeline.leave()
        except StoreOutage as error:  # each further job would wait for the store as long
            raise _Abandoned(error) from None
        except UserError as error:
            return {}, str(error)
        except Exception as error:
            # Other ranks may not share this error, and the next job would find them still in this one.
            if isinstance(error, Interrupted) or ranks.are_several(config.trainer):
                raise _Abandoned(error) from None
            if not isinstance(error, OSError):
                traceback.print_exc()
            return {}, redacted(f"{type(error).__name__}: {error}")
        if ranks.is_main():
            print(f"{name} finished", file=sys.stderr, flush=True)
        return summary, None


def _input_name(data: DictConfig) -> str:
    return redacted(data.get("_target_") or str(data.get("path") or f"the built-in set {data.get('name', 'blobs')}"))


def _folder_name(values: dict[str, Any]) -> str:
    """Name a job by its values alone, so that a resumed sweep finds it in any order and in a wider range."""
    parts = []
    for key, value in values.items():
        text = re.sub(r"[^a-z0-9.+-]+", "-", str(value).lower())[-24:].strip("-.")
        if text != str(value):
            text += "-" + hashlib.sha256(ascii(value).encode()).hexdigest()[:6]
        parts.append(f"{key}-{text}")
    return "_".join(parts)


def _refuse_impossible(config: DictConfig, options: TrainConfig, swept: dict[str, Override], launcher: str) -> None:
    several = ranks.are_several(options.trainer)
    jobs, grid = 1, config.hydra.sweeper._target_.endswith(".BasicSweeper")
    for key, override in swept.items():
        if key in _SAME_FOR_ALL_JOBS or (several and key == "trainer.accelerator"):
            raise UserError(f"{key} must be the same for all jobs of a sweep. Run one sweep for each value.")
        if several and getattr(override.value(), "shuffle", False):
            raise UserError(f"Each process would shuffle {key} its own way. Leave out shuffle().")
        if grid and override.is_discrete_sweep():
            values = list(map(redacted, islice(override.sweep_string_iterator(), MOST_JOBS + 1)))  # as jobs are named
            if (jobs := jobs * len(values)) > MOST_JOBS:
                raise UserError(f"{override.input_line} makes a sweep of over {MOST_JOBS:,} jobs. Give fewer values.")
            if not values or len(set(values)) < len(values):
                raise UserError(f"{override.input_line} must give at least one value, and none of them twice.")
    tasks = config.hydra.launcher.tasks_per_node * config.hydra.launcher.nodes if launcher == "SlurmLauncher" else 1
    if several and launcher != "BasicLauncher" and tasks == 1:
        raise UserError(
            "This launcher gives each job one process. Set trainer.devices=1, or take submitit_slurm with "
            "hydra.launcher.tasks_per_node equal to trainer.devices."
        )
    if several and not grid:
        raise UserError("Each process would draw other trials from this sweeper. Set trainer.devices=1.")


def _conclude(folder: Folder, jobs: list[JobResult], score: str) -> None:
    failed = [job for job in jobs if job.error]
    if len(failed) < len(jobs):
        ranking = Ranking(jobs, score)
        publish_sweep(folder, ranking)
        print(f"\n{sweep_text(folder.path, ranking)}", flush=True)
    if failed:
        by_cause = grouped(failed, lambda job: job.error)
        causes = [f"  {', '.join(job.name for job in alike)}: {cause}" for cause, alike in by_cause.items()]
        raise UserError("\n".join([f"{len(failed)} of {len(jobs)} jobs failed.", *causes]))


def import_jobs() -> ModuleType:
    """Import the jobs, and with them torch and Lightning, which takes seconds.

    It is quicker if the garbage collector does not walk their objects, as they load and again at exit.
    """
    first = "lightning" not in sys.modules
    gc.disable()
    try:
        return import_module("kmeans_lit.runs.jobs")
    finally:
        if first:
            gc.freeze()
        gc.enable()
