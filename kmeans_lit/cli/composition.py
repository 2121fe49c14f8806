"""Hydra's composition of conf/ with the command line, and its errors in our users' terms.

Paths and column names are quoted first. Hydra's grammar takes `a=b.csv` and `身高` for errors, `Income (k$)` for a
function call, and `2026_01` for a number.
"""

import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from hydra import initialize_config_dir
from hydra._internal.hydra import Hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException
from yaml import YAMLError

from kmeans_lit.config import PredictConfig, TrainConfig
from kmeans_lit.errors import UserError, redacted

_PACKAGE = Path(__file__).resolve().parents[1]
_CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"  # installed, or a checkout
_SCHEMAS: dict[str, type] = {"train": TrainConfig, "predict": PredictConfig}

_MAY_START_AT_HOME = "out", "ckpt", "model.init", "data.path", "data.label", "data.weight", "data.ids", "data.cache_dir"
_WHOLE_TEXTS = {"out", "ckpt", "data.cache_dir", "data.delimiter", "data.decimal"}  # a comma in these is no sweep
_PATHS = {"data.path", "data.ids", "data.key", "model.init"}
_NAMES_OR_POSITIONS = {"data.label", "data.weight", "data.sheet"}
_LISTS = {"data.columns", "data.categories", "data.log", "data.missing_values", "results.columns"}

_QUOTED_TEXT = r"""'(?:\\.|[^'])*'|"(?:\\.|[^"])*\""""
_TOKEN = re.compile(rf"(?<![^,\[])\s*(?:{_QUOTED_TEXT})|[][(){{}},]")  # a quote counts only where an item starts


@contextmanager
def hydra_for(command: str) -> Iterator[Hydra]:
    """Yield the object behind `hydra.main`, which itself would print a traceback and exit on any error."""
    ConfigStore.instance().store(name=f"{command}_schema", node=_SCHEMAS[command])
    try:
        with initialize_config_dir(str(_CONF), job_name=command, version_base="1.3"):
            hydra = GlobalHydra.instance().hydra
            assert hydra is not None
            yield hydra
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        raise UserError(_explain(error, command)) from error


def to_options(config: DictConfig, command: str) -> Any:
    """Return the command's dataclass, with `~` expanded: most shells leave it alone after `data.path=`."""
    given = OmegaConf.to_container(OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"]))
    try:
        options = OmegaConf.merge(_SCHEMAS[command], given)  # refuses an option that `+` made up
        for key in _MAY_START_AT_HOME:
            value = OmegaConf.select(options, key)
            if isinstance(value, str) and (value == "~" or value.startswith("~/")):
                OmegaConf.update(options, key, str(Path.home()) + value[1:])
        return OmegaConf.to_object(options)
    except OmegaConfBaseException as error:
        raise UserError(_explain(error, command)) from error


def refuse_sweeps(overrides: list[str], command: str) -> None:
    """Refuse several values for an option, outside a sweep. `overrides` are as the user typed them."""
    for override in overrides:
        quoted = quote_override(override)
        if OverridesParser.create().parse_override(quoted).is_sweep_override():
            key, _, value = override.partition("=")
            mend = "To sweep over them, add -m." if command == "train" else f"{command} takes one."
            if quoted != override:
                mend += f" If it is one text, write {_quoted(key, value)}"
            raise UserError(f"{override} gives several values. {mend}")


def _explain(error: Exception, command: str) -> str:
    cause = error.__cause__ or error
    if isinstance(error, OverrideParseException):
        return _explain_syntax(redacted(error.override))
    if isinstance(error, MissingConfigException):
        group, _, name = (error.missing_cfg_file or "").rpartition("/")
        if (group, name) == ("hydra/launcher", "joblib"):
            return "The joblib launcher is an extra. Install it with: pip install hydra-joblib-launcher"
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
        return f"Options take the form name=value, which {override} does not. A file is {_quoted('data.path', key)}"
    return f"Cannot read {override}. If the value is plain text, write {_quoted(key, value)}"


def _explain_unknown(key: str, command: str) -> str:
    common: Any = OmegaConf.load(_CONF / "common.yaml")
    known = _dotted(asdict(_SCHEMAS[command](trainer=dict(common.trainer))))
    leaf = key.rpartition(".")[2]
    close = [name for name in known if name.rpartition(".")[2] == leaf] or get_close_matches(key, known, n=1)
    message = f"There is no option {key}."
    if close:
        message += f" Did you mean {close[0]}?"
    if key.startswith("trainer."):
        return f"{message} To pass it on to Lightning's Trainer, write +{key}=..."
    return f"{message} See --help."


def _dotted(options: dict[str, Any]) -> list[str]:
    return [
        name
        for key, value in options.items()
        for name in ([f"{key}.{inner}" for inner in value] if isinstance(value, dict) else [key])
    ]


def _quoted(key: str, value: str) -> str:
    """Quote twice: for Hydra, and for the shell."""
    return shlex.quote(f"{key}={QuotedString(value, Quote.double).with_quotes()}")


def quote(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def quote_override(override: str) -> str:
    """Return the override with its text values quoted. Sweeps, positions, `null` and users' own quotes stand."""
    key, equals, value = override.partition("=")
    name = key.lstrip("+")
    if not equals or value == "null" or re.fullmatch(rf"{_QUOTED_TEXT}|(choice|range)\(.*\)", value):
        return override
    if name in _WHOLE_TEXTS or (name in _PATHS and _exists(value)):
        return f"{key}={_text(value)}"
    if name in _PATHS:
        return f"{key}={','.join(map(_text, _split(value)))}"
    if name in _NAMES_OR_POSITIONS:
        return f"{key}={_names(value)}"
    if name in _LISTS and (name, value) != ("results.columns", "all"):
        items = _split(value)
        lists = [item[1:-1] for item in items] if all(item[:1] + item[-1:] == "[]" for item in items) else [value]
        return f"{key}={','.join(f'[{_names(names)}]' for names in lists)}"
    return override


def _exists(path: str) -> bool:
    try:
        return Path(path).expanduser().exists()
    except (OSError, RuntimeError):  # too long for a name, as a sweep's list may be; or no such user
        return False


def _split(value: str) -> list[str]:
    """Split at the commas that lie outside quotes and brackets."""
    if redacted(value) != value and value[0] not in "'\"":  # a comma in a credential must not set a part of it free
        return re.split(r",(?=\w+://)", value)
    cuts, depth = [-1], 0
    for token in _TOKEN.finditer(value):
        depth += (token[0] in "[({") - (token[0] in "])}")
        if token[0] == "," and depth <= 0:
            cuts.append(token.start())
    return [value[start + 1 : end].strip() for start, end in zip(cuts, [*cuts[1:], len(value)], strict=True)]


def _names(value: str) -> str:
    return ",".join(item if re.fullmatch("0|-?[1-9][0-9]*", item) else _text(item) for item in _split(value))


def _text(item: str) -> str:
    return item if re.fullmatch(f"null|{_QUOTED_TEXT}", item) else quote(item)
