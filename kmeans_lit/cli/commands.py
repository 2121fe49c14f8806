"""From a command line to one job or a sweep, in the right folder."""

import os
import re
import secrets
import shlex
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import datetime
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import env_override
from hydra.types import RunMode
from omegaconf import OmegaConf

from kmeans_lit.cli.composition import hydra_for, refuse_sweeps, require_values, store_primary, to_options
from kmeans_lit.cli.multirun import import_jobs, run_sweep
from kmeans_lit.cli.quoting import quote, quote_override
from kmeans_lit.config import PredictConfig, TrainConfig, is_url, without_credentials
from kmeans_lit.errors import Interrupted, UserError, redacted, require_choice
from kmeans_lit.io.remote import in_full, locate
from kmeans_lit.parallel import ranks
from kmeans_lit.report.ranking import SCORES
from kmeans_lit.report.terminal import run_text
from kmeans_lit.runs.folder.lock import locking
from kmeans_lit.runs.sweep import SWEEP


def run_command(arguments: Namespace) -> None:
    command = arguments.command
    with hydra_for(command) as hydra:
        primary = _primary(arguments)
        config = hydra.compose_config(primary, _overrides(arguments), RunMode.MULTIRUN)
        HydraConfig.instance().set_config(config)
        sweeping = command == "train" and (arguments.multirun or config.hydra.mode == RunMode.MULTIRUN)
        if not sweeping:
            refuse_sweeps(arguments.overrides, command)
        options = to_options(config, command)
        if arguments.cfg:
            own = {} if arguments.cfg == "job" else {"hydra": OmegaConf.to_container(config.hydra)}
            shown = own if arguments.cfg == "hydra" else own | options.composed
            print(OmegaConf.to_yaml(without_credentials(shown)), end="")
            return
        if not sweeping:
            require_values(config)
        # The names of Hydra's folders may hold the defaults of these, as in runs/${k}.
        config.merge_with({key: options.composed[key] for key in ("k", "data", "model") if key in options.composed})
        options.out = options.out or (config.hydra.sweep if sweeping else config.hydra.run).dir
        if isinstance(options, TrainConfig):
            require_choice("score", options.score, SCORES)
            if options.resume and not options.out:
                raise UserError("resume=true needs the folder to go on in. Add out=FOLDER.")
        with _folder(options) as out, locking(out, sweeping) if ranks.is_main() else nullcontext():
            if sweeping:
                run_sweep(hydra, primary, config, options, out)
            else:
                _run_once(options, out)


def _primary(arguments: Namespace) -> str:
    if not (arguments.config_path or arguments.config_name):
        return arguments.command
    folder, name = locate(arguments.config_path or arguments.config_dir or "."), arguments.config_name or "config"
    return store_primary(arguments.command, folder / f"{name.removesuffix('.yaml')}.yaml")


def _overrides(arguments: Namespace) -> list[str]:
    """Return the overrides for Hydra, and let it find the user's configs and the code that they name."""
    # Hydra's own guide to experiments writes the plus, which a group in the defaults list would refuse.
    overrides = [quote_override(re.sub(r"^\+(?=experiment=)", "", override)) for override in arguments.overrides]
    overrides = [re.sub(r"^(logger|callbacks)=null$", r"\1=none", override) for override in overrides]
    folders = [Path(one).absolute() for one in (arguments.config_path, arguments.config_dir) if one and not is_url(one)]
    if folders:
        overrides.append(f"hydra.searchpath=[{','.join(quote(folder.as_posix()) for folder in folders)}]")
    if folders or any("_target_" in override for override in overrides):
        sys.path += [str(place) for place in (Path.cwd(), *folders) if str(place) not in sys.path]
    return overrides


@contextmanager
def _folder(options: TrainConfig | PredictConfig) -> Iterator[Path]:
    """Yield the command's folder, the same on all ranks. Nothing is created."""
    if ranks.is_child():
        out = os.environ[ranks.OUT_VARIABLE]
    else:
        fresh = f"runs/{datetime.now():%Y-%m-%d_%H-%M-%S}_{secrets.token_hex(2)}"  # two may start in one second
        out = options.out or ranks.agree_on_folder(fresh, options.trainer)
    try:
        with env_override({ranks.OUT_VARIABLE: out}):
            yield locate(out)
    except (Interrupted, KeyboardInterrupt) as stop:
        if isinstance(options, TrainConfig):
            stop.add_note(f"To go on, run the same command with out={shlex.quote(redacted(out))} resume=true")
        raise


def _run_once(options: TrainConfig | PredictConfig, out: Path) -> None:
    if (out / SWEEP).exists():
        raise UserError(f"{out} holds a sweep. Add -m and resume=true to go on with it, or choose another out.")
    jobs = import_jobs()  # last, so that a refusal does not wait for it
    options.out = in_full(out)
    summary = jobs.train(options) if isinstance(options, TrainConfig) else jobs.predict(options)
    if ranks.is_main():
        print(f"\n{run_text(out, summary)}")
