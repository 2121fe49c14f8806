"""Hydra's composition of conf/ with the command line, and its errors in our users' terms."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import make_dataclass, replace
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any, cast

from hydra import initialize_config_dir
from hydra._internal.hydra import Hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.utils import get_object
from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException
from yaml import YAMLError

from kmeans_lit.cli.quoting import for_shell, quote_override
from kmeans_lit.config import CONF, PredictConfig, TrainConfig, names_a_checkpoint
from kmeans_lit.errors import UserError, redacted

_SCHEMAS: dict[str, type] = {"train": TrainConfig, "predict": PredictConfig}
_MAY_START_AT_HOME = "out", "ckpt", "model.init", "data.path", "data.label", "data.weight", "data.ids", "data.cache_dir"
_FOR_ANY_ROWS = "ids", "label", "weight", "holdout", "split_seed", "scale", "missing", "batch_size"  # of data.*
_OF_THE_TEMPLATE = "paths", "tags", "task_name"  # lightning-hydra-template's configs refer to these
_EXTRAS = {"joblib": "parallel", "submitit_slurm": "slurm", "submitit_local": "slurm", "optuna": "optuna"}


@contextmanager
def hydra_for(command: str) -> Iterator[Hydra]:
    """Yield the object behind `hydra.main`, which itself would print a traceback and exit on any error."""
    ConfigStore.instance().store(name=f"{command}_schema", node=_open_schema(command))
    try:
        with initialize_config_dir(str(CONF), job_name=command, version_base="1.3"):
            hydra = GlobalHydra.instance().hydra
            assert hydra is not None
            yield hydra
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        raise UserError(_explain(error, command)) from error
    except ValueError as error:
        if not str(error).startswith("Config group override"):  # which has no class of its own
            raise
        raise UserError("A group such as data or trainer takes a name, as in data=iris. Or leave it out.") from error


def _open_schema(command: str) -> DictConfig:
    """`data` and `model` take a user's keys too. Defaults come later, so that what was given can be told from them."""
    sections = [(name, Any, MISSING) for name in ("data", "model", *_OF_THE_TEMPLATE)]
    schema = OmegaConf.structured(make_dataclass("Options", sections, bases=(_SCHEMAS[command],)))
    for name in ("data", "model"):
        schema[name] = {}
        OmegaConf.set_struct(schema[name], False)
    if command == "train":
        schema.k, schema.logger = MISSING, None
    return schema


@cache
def _defaults(command: str) -> Any:
    return OmegaConf.to_container(OmegaConf.structured(_SCHEMAS[command]))


def store_primary(command: str, file: Path) -> str:
    """Make a user's file the primary config, and return its name. Its sections stand in for our groups' defaults."""
    store, primary = ConfigStore.instance(), OmegaConf.create(file.read_bytes().decode(errors="replace"))
    if not isinstance(primary, DictConfig):
        raise UserError(f"{file} must hold options by name, as in `k: 4`.")
    if "defaults" not in primary:
        primary.merge_with(OmegaConf.load(CONF / f"{command}.yaml"))
        for choice in filter(OmegaConf.is_dict, primary.defaults):
            (group,) = choice
            if OmegaConf.is_dict(primary.get(group)):
                store.store(group=group, name="saved", node=primary.pop(group))
                choice[group] = "saved"
    store.store(name="primary", node=primary)
    return "primary"


def to_options(config: DictConfig, command: str) -> Any:
    """Return the command's dataclass."""
    defaults, written = _defaults(command), cast(dict, OmegaConf.to_container(config))
    given = {name: value for name, value in written.items() if name != "hydra" and value != MISSING}
    if not isinstance(given.get("model", {}), dict):
        raise UserError("model holds options, as in model.distance=cosine, and takes no value itself.")
    whole = OmegaConf.merge(defaults, given)
    composed: Any = OmegaConf.to_container(whole)
    late = {name: composed[name] for name in ("logger", "callbacks") if name in defaults}  # see `build_group`
    try:
        values = {name: _resolved(whole[name]) for name in composed if name not in (*late, *_OF_THE_TEMPLATE)}
        encoder, datamodule = values.get("model", {}).pop("encoder", None), None
        if "_target_" in values["data"]:
            composed["data"] = given["data"]
            datamodule = {key: values["data"].pop(key) for key in _taken_by_target(values["data"], given["data"])}
        options = _typed({key: value for key, value in values.items() if value != {}}, command)
    except OmegaConfBaseException as error:
        raise UserError(_explain(error, command)) from error
    if command == "predict" or names_a_checkpoint(options.model.init):
        composed = given  # the defaults yield to the earlier model's options
    if "seed" in composed:
        composed["seed"] = options.seed  # one such as ${now:%S} would not repeat the run
    return replace(options, composed=composed, datamodule=datamodule, encoder=encoder, **late)


def _resolved(value: Any) -> Any:
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value


def require_values(config: DictConfig) -> None:
    """Refuse a job with a `???` that a default would fill in, such as the built-in rows for a path."""
    for section in ("data", "model"):
        for name in config[section]:
            if OmegaConf.is_missing(config[section], name):
                raise UserError(f"The config asks for a value of {section}.{name}. Give it as {section}.{name}=...")


def _taken_by_target(data: dict[str, Any], given: dict[str, Any]) -> list[str]:
    """Return the keys that are for a user's DataModule. Options of ours that it does not take stay ours."""
    try:
        parameters = inspect.signature(get_object(data["_target_"])).parameters
    except (ImportError, TypeError, ValueError) as error:
        raise UserError(f"Cannot import data._target_={data['_target_']}: {error.__cause__ or error}") from None
    takes_all = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    return [key for key in given if takes_all or key in parameters or key not in _FOR_ANY_ROWS]


def _typed(values: dict[str, Any], command: str) -> Any:
    """Check the values against the dataclass, and expand `~`: most shells leave it alone after `data.path=`."""
    options = OmegaConf.merge(_SCHEMAS[command], values)
    for key in _MAY_START_AT_HOME:
        value = OmegaConf.select(options, key)
        if isinstance(value, str) and (value == "~" or value.startswith("~/")):
            OmegaConf.update(options, key, str(Path.home()) + value[1:])
    return OmegaConf.to_object(options)


def refuse_sweeps(overrides: list[str], command: str) -> None:
    """Refuse several values for an option, outside a sweep. `overrides` are as the user typed them."""
    for override in overrides:
        quoted = quote_override(override)
        if OverridesParser.create().parse_override(quoted).is_sweep_override():
            key, _, value = override.partition("=")
            mend = "To sweep over them, add -m." if command == "train" else f"{command} takes one."
            if quoted != override:
                mend += f" If it is one text, write {for_shell(key, value)}"
            raise UserError(f"{override} gives several values. {mend}")


def _explain(error: Exception, command: str) -> str:
    cause = error.__cause__ or error
    if isinstance(error, OverrideParseException):
        return _explain_syntax(redacted(error.override))
    if isinstance(error, MissingConfigException):
        group, _, name = (error.missing_cfg_file or "").rpartition("/")
        if group.startswith("hydra/") and name in _EXTRAS:
            return f"{group}={name} is an extra. Install it with: pip install 'kmeans-lit[{_EXTRAS[name]}]'"
        if error.options:
            mend = " For a file of your own, use data.path=." if group == "data" else ""
            return f"There is no {group}={name}. Choose from: {', '.join(error.options)}.{mend}"
    if isinstance(cause, ConfigAttributeError | ConfigKeyError):
        return _explain_unknown(str(cause.full_key), command)
    if isinstance(cause, OmegaConfBaseException):
        return f"Bad value for {cause.full_key or 'an option'}: {str(cause).splitlines()[0]}"
    return str(error).partition("\nConfig search path")[0].strip()


def _explain_syntax(override: str) -> str:
    key, equals, value = override.partition("=")
    if not equals:
        return f"Options take the form name=value, which {override} does not. A file is {for_shell('data.path', key)}"
    return f"Cannot read {override}. If the value is plain text, write {for_shell(key, value)}"


def _explain_unknown(key: str, command: str) -> str:
    common: Any = OmegaConf.load(CONF / "common.yaml")
    known = []
    for name, value in (_defaults(command) | {"trainer": dict(common.trainer)}).items():
        known += [f"{name}.{inner}" for inner in value] if isinstance(value, dict) else [name]
    leaf = key.rpartition(".")[2]
    close = [name for name in known if name.rpartition(".")[2] == leaf] or get_close_matches(key, known, n=1)
    message = f"There is no option {key}."
    if close:
        message += f" Did you mean {close[0]}?"
    if key.startswith("trainer."):
        return f"{message} To pass it on to Lightning's Trainer, write +{key}=..."
    return f"{message} See --help."
