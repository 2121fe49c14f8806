"""A Hydra multirun that ends in a ranking.

Hydra hands back only what its sweepers expect, a score, and joblib runs the jobs in other processes. So each job
leaves its outcome in a scratch folder, which also takes the folders and files that Hydra insists on making.
"""

import gc
import hashlib
import json
import math
import os
import re
import sys
import traceback
from dataclasses import asdict, dataclass, field
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from hydra._internal.hydra import Hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig

from kmeans_lit.cli.composition import quote, to_options
from kmeans_lit.config import TrainConfig
from kmeans_lit.errors import Interrupted, StoreOutage, UserError, redacted
from kmeans_lit.io.remote import in_full, locate
from kmeans_lit.parallel import lifeline, ranks
from kmeans_lit.report.ranking import JobResult, Ranking, grouped
from kmeans_lit.report.terminal import sweep_text
from kmeans_lit.runs.folder import Folder
from kmeans_lit.runs.folder.bucket import scratch_folder
from kmeans_lit.runs.sweep import publish_sweep, sweep_folder

_SAME_FOR_ALL_JOBS = ("out", "resume", "score", "trainer.devices", "trainer.num_nodes", "trainer.strategy")


class _Abandoned(BaseException):
    """Carries an error past Hydra, which would catch it and start the next job."""


def run_sweep(hydra: Hydra, config: DictConfig, options: TrainConfig, out: Path) -> None:
    """Run the jobs and rank them. `config` and `options` hold the defaults in place of the swept values."""
    # The first option varies slowest, so the jobs on one input follow each other and it is opened once.
    overrides = sorted(config.hydra.overrides.task, key=lambda override: not override.startswith("data"))
    preset = [f"{key}={value}" for key, value in (config.hydra.sweeper.get("params") or {}).items()]
    parser = OverridesParser.create(hydra.config_loader)
    latest = {override.key_or_group: override for override in parser.parse_overrides(preset + overrides)}
    swept = {key: latest[key] for key in sorted(latest) if latest[key].is_sweep_override()}
    _refuse_impossible(config, options, swept)
    # A child starts late, and may see its own sweep's first files.
    folder = sweep_folder(out, options.resume or ranks.is_child())

    with scratch_folder() as scratch:
        task = _Task(out, scratch, list(swept), options.seed, parallel=_launcher(config) != "BasicLauncher")
        overrides += [*config.hydra.overrides.hydra, "hydra.mode=MULTIRUN"]
        overrides.append(f"hydra.sweep.dir={quote(str(scratch))}")
        try:
            hydra.multirun("train", task, overrides)
        except _Abandoned as abandoned:
            raise abandoned.args[0] from None
        # A swept `inf` becomes text, since sweep.json is strict JSON.
        outcomes = [json.loads(path.read_text(), parse_constant=str) for path in scratch.glob("*.json")]
    if ranks.is_main():
        jobs = sorted((JobResult(**outcome["job"]) for outcome in outcomes), key=lambda job: (job.k, job.name))
        _conclude(folder, jobs, options.score, {locate(file) for outcome in outcomes for file in outcome["inputs"]})


@dataclass(frozen=True)
class _Task:
    """Hydra's task function. It returns the chosen score, or NaN where there is none."""

    out: Path
    scratch: Path
    swept: list[str]
    split_seed: int
    parallel: bool
    opened: dict[str, Any] = field(default_factory=dict)  # the input of the job before
    sweeper: int = field(default_factory=os.getpid)

    def __call__(self, config: DictConfig) -> float:
        if os.getpid() != self.sweeper:  # a worker of joblib's would go on writing to a folder that nobody owns
            lifeline.follow(self.sweeper)
        given = OverridesParser.create().parse_overrides(list(HydraConfig.get().overrides.task))
        values = {override.key_or_group: override.value() for override in given}
        values = {"k": config.k} | {key: _shown(values[key]) for key in self.swept}
        name = _folder_name(values)
        outcome = self.scratch / f"{name}.json"
        if not outcome.exists():  # an optimizing sweeper may ask for the same job again
            summary, error = self._train(config, name)
            others = {key: value for key, value in values.items() if key not in ("k", "seed")}
            job = JobResult(name, config.k, config.seed, others, summary, error)
            outcome.write_text(json.dumps({"job": asdict(job), "inputs": [] if error else self._inputs(name)}))
        score = json.loads(outcome.read_text())["job"]["summary"].get(config.score)
        return math.nan if score is None else score

    def _inputs(self, name: str) -> list[str]:
        """Return the files that the report draws on for the job that has just finished."""
        files = [file for data in self.opened.values() for file in data.dataset().source.files]
        return [str(file) for file in (*files, self.out / name / "summary.json")]

    def _train(self, config: DictConfig, name: str) -> tuple[dict[str, Any], str | None]:
        train = import_jobs().train
        try:
            options = to_options(config, "train")
            options.out = in_full(self.out / name)
            if options.data.split_seed is None:
                options.data.split_seed = self.split_seed
            if self.parallel:
                options.trainer["enable_progress_bar"] = False  # the jobs' bars would overwrite each other
            summary = train(options, self.opened)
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


def _shown(value: Any) -> Any:
    return redacted(value) if isinstance(value, str) else value


def _folder_name(values: dict[str, Any]) -> str:
    """Name a job by its values alone, so that a resumed sweep finds it in any order and in a wider range."""
    parts = []
    for key, value in values.items():
        text = re.sub(r"[^a-z0-9.+-]+", "-", str(value).lower())[-24:].strip("-.")
        if text != str(value):
            text += "-" + hashlib.sha256(ascii(value).encode()).hexdigest()[:6]
        parts.append(f"{key}-{text}")
    return "_".join(parts)


def _launcher(config: DictConfig) -> str:
    return config.hydra.launcher._target_.rpartition(".")[2]


def _refuse_impossible(config: DictConfig, options: TrainConfig, swept: dict[str, Override]) -> None:
    several = ranks.are_several(options.trainer)
    if options.model.levels or options.model.parts or {"model.levels", "model.parts"} & swept.keys():
        raise UserError("A sweep ranks clusterings, and codebooks have none of its scores. Train each by itself.")
    for key, override in swept.items():
        if key in _SAME_FOR_ALL_JOBS or (several and key == "trainer.accelerator"):
            raise UserError(f"{key} must be the same for all jobs of a sweep. Run one sweep for each value.")
        if several and getattr(override.value(), "shuffle", False):
            raise UserError(f"Each process would shuffle {key} its own way. Leave out shuffle().")
        if override.is_discrete_sweep():
            values = list(map(redacted, override.sweep_string_iterator()))  # as the jobs are named
            if not values or len(set(values)) < len(values):
                raise UserError(f"{override.input_line} must give at least one value, and none of them twice.")
    if _launcher(config) not in ("BasicLauncher", "JoblibLauncher"):
        raise UserError("Sweeps run under Hydra's basic and joblib launchers only. Leave out hydra/launcher=.")
    if several and _launcher(config) != "BasicLauncher":
        raise UserError("The joblib launcher gives each job one process. Leave it out, or set trainer.devices=1.")
    if several and not config.hydra.sweeper._target_.endswith(".BasicSweeper"):
        raise UserError("Each process would draw other trials from this sweeper. Set trainer.devices=1.")


def _conclude(folder: Folder, jobs: list[JobResult], score: str, inputs: set[Path]) -> None:
    failed = [job for job in jobs if job.error]
    if len(failed) < len(jobs):
        ranking = Ranking(jobs, score)
        publish_sweep(folder, ranking, inputs)
        print(f"\n{sweep_text(folder.path, ranking)}", flush=True)
    if failed:
        causes = [
            f"  {', '.join(job.name for job in alike)}: {alike[0].error}"
            for alike in grouped(failed, lambda job: job.error)
        ]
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
