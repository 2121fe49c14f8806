"""The typed options of the two commands. Hydra composes them; docs/reference/options.md explains them."""

import os
import re
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path
from typing import Any

from kmeans_lit.errors import redacted

URL_SCHEME = re.compile(r"(\w+::)*[A-Za-z][A-Za-z0-9+.-]*://")
LEDGER = ".kmeans-lit/written"  # in `out`: a line of checksum and name for each file that a command put there
_PACKAGE = Path(__file__).resolve().parent
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"  # installed, or a checkout
_SECRET_NAME = re.compile(
    r"(?i)(api|access|account|private).?key|(token|auth|authorization|pwd|dsn)$|pass(w|phrase)|secret|credential|cookie"
)
# In "name=value": a long random text under a name like `key`, a connection string, or an HTTP header.
_SECRET_ENTRY = re.compile(r"(?i)^[^=]*key=.*[a-z0-9]{20}|[\s;=](password|pwd|\w+key|secret)\s*=|bearer \S")
_NO_OPTION = {"omegaconf_ignore": True}


@dataclass
class DataConfig:
    name: str = "blobs"  # the built-in set, used while `path` is unset
    path: str | None = None
    key: str | None = None  # the array to read from a file that holds several
    dtype: str | None = None  # with `width`, reads a headerless binary file
    width: int | None = None
    ids: Any = None  # a .npy or text file with an identifier per row
    columns: Any = None  # a list of names or positions
    label: Any = None  # a name, a position or a .npy file
    weight: Any = None  # likewise
    holdout: float = 0.0
    split_seed: int | None = None  # the run's seed when unset
    scale: str = "none"
    categories: Any = None  # the columns to treat as categories: a list of names or positions
    log: Any = None  # likewise, those to take a logarithm of
    missing: str = "error"
    missing_values: list[str] = field(default_factory=list)  # more cells that mean missing
    batch_size: int | None = None
    workers: int = 0
    encoding: str | None = None  # UTF-8, or the model's
    delimiter: str | None = None
    decimal: str | None = None
    date_order: str | None = None  # dmy or mdy, for dates like 01/02/2024
    last_year: int | None = None  # the latest that a year of two digits may stand for
    first_index: int | None = None  # of a libsvm file's columns: 0 or 1
    header: bool | None = None
    skip_rows: int | None = None
    sheet: Any = None  # a name or a position
    summary_rows: str | None = None  # what becomes of a row that may be a total: ask, or as for the model
    cache_dir: str | None = None
    cache_gb: float = 50.0


@dataclass
class FitConfig:
    algorithm: str = "minibatch"
    init: str = "k-means++"
    distance: str = "euclidean"
    tol: float | None = None
    kernel: str = "auto"
    sample_size: int | None = None
    relocate: Any = "auto"  # or true or false
    routing: Any = "auto"  # or off
    balance: bool = False
    min_size: int | None = None
    max_size: int | None = None
    levels: int | None = None
    parts: int | None = None


@dataclass
class ModelConfig(FitConfig):
    """A command's `model.*` options: those of the fit, and what is built on its centers."""

    tree: Any = None  # a list: the number of clusters in each level above the K


@dataclass
class ResultsConfig:
    table: str = "auto"  # csv, parquet or none
    columns: Any = None  # of the input, to carry into the table: a list of names, or all
    members: bool = False
    nearest: int | None = None
    unique: bool = False  # with codebooks, a last column that tells equal codes apart
    taken: Any = None  # the codes.npy of earlier runs: a file, a glob or a list
    duplicates: float | None = None  # the cosine similarity from which a row is a near copy
    keep_by: Any = None  # a column
    sample: int | None = None
    describe: Any = None  # a column


@dataclass
class CheckpointConfig:
    every_steps: int | None = None
    every_seconds: float = 60.0


@dataclass(kw_only=True)
class CommandConfig:
    """What Hydra's composition yields besides the typed options."""

    composed: dict[str, Any] = field(default_factory=dict, metadata=_NO_OPTION)  # with `${...}` left as it is
    datamodule: dict[str, Any] | None = field(default=None, metadata=_NO_OPTION)  # `data`, if it has a `_target_`
    encoder: dict[str, Any] | None = field(default=None, metadata=_NO_OPTION)  # `model.encoder`

    def gives(self, key: str) -> bool:
        """Whether a command that goes on from an earlier model was given this option, be it at its default."""
        section, _, name = key.rpartition(".")
        return name in (self.composed.get(section, {}) if section else self.composed)


@dataclass
class TrainConfig(CommandConfig):
    k: int = 4
    seed: int = 0
    out: str | None = None
    resume: bool = False
    score: str = "elbow"  # what a sweep ranks by, and what the task function returns
    logger: Any = "csv"  # entries with a `_target_`, or the name of a file in conf/logger
    callbacks: Any = None  # likewise
    data: DataConfig = field(default_factory=DataConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    results: ResultsConfig = field(default_factory=ResultsConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    trainer: dict[str, Any] = field(default_factory=dict)  # keyword arguments of lightning.Trainer


@dataclass
class PredictConfig(CommandConfig):
    ckpt: str | None = None
    out: str | None = None
    kernel: str = "auto"
    data: DataConfig = field(default_factory=DataConfig)
    results: ResultsConfig = field(default_factory=ResultsConfig)
    trainer: dict[str, Any] = field(default_factory=dict)


def is_url(value: Any) -> bool:
    return isinstance(value, str) and bool(URL_SCHEME.match(value))


def is_side_file(option: Any) -> bool:
    named = isinstance(option, str) and option.lower().endswith(".npy")
    return named or is_url(option) or isinstance(option, os.PathLike)


def names_a_checkpoint(option: Any) -> bool:
    return isinstance(option, str | os.PathLike) and bool(re.search(r"\.ckpt($|\?)", str(option), re.IGNORECASE))


def names_a_column(option: Any) -> bool:
    return isinstance(option, str | Integral) and not is_side_file(option)


def without_credentials(value: Any, name: str = "") -> Any:
    """A secret becomes `???`, which Hydra asks for again. An interpolation such as `${oc.env:KEY}` only names one."""
    secret = bool(_SECRET_NAME.search(name))
    if isinstance(value, dict):
        return {key: without_credentials(item, name if secret else str(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [without_credentials(item, name) for item in value]
    if type(value) not in (str, int) or re.fullmatch(r"\$\{[^,]*\}", str(value)):
        return value
    value = redacted(value) if isinstance(value, str) else value
    return "???" if secret or _SECRET_ENTRY.search(f"{name}={value}") else value
