"""Every result file of the two commands, and what writes it."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from kmeans_lit.config import ResultsConfig, without_credentials
from kmeans_lit.core.model import Model
from kmeans_lit.core.params import Hyperparameters
from kmeans_lit.errors import UserError, plain, require_choice, require_whole
from kmeans_lit.io.source import Source
from kmeans_lit.report.csv_files import write_centers_csv
from kmeans_lit.runs.folder import Folder
from kmeans_lit.runs.results import result_table as table
from kmeans_lit.runs.results.descriptions import DESCRIPTIONS, text_column, write_descriptions
from kmeans_lit.runs.results.duplicates import DUPLICATES, duplicates_output
from kmeans_lit.runs.results.label_files import LABELS, NEAREST, label_files, nearest_files
from kmeans_lit.runs.results.outputs import Output, Results, Stage
from kmeans_lit.runs.results.profiling import center_columns, write_picture
from kmeans_lit.runs.results.sampling import SAMPLE, TREE, sample_output, tree_columns, write_tree
from kmeans_lit.runs.results.unique_codes import codes_output
from kmeans_lit.tabular.columns import Kind

MODEL, PORTABLE, CENTERS = "model.ckpt", "model.npz", "centers.npy"
OPTIONAL = [table.CSV, table.PARQUET, DESCRIPTIONS, DUPLICATES, TREE, SAMPLE, *NEAREST]  # and members/
FOR_CLUSTERS = "members", "nearest", "sample", "describe"
VIEW_ROWS = 10_000
SILHOUETTE_WORK = 2**33  # rows x rows x columns


def plan_results(
    config: ResultsConfig, params: Hyperparameters, tree: list[int], source: Source, fitted: bool = True,
    in_sweep: bool = False, recorded: Mapping[str, Any] = {},
) -> Results:  # fmt: skip
    """List all that a command writes beside its summary. `recorded` are the results that a finished run has."""
    labels = Output(list(LABELS), label_files, source=True)
    outputs = [codes_output(config, params, recorded.get("codes.npy")) if params.books else labels]
    if fitted:
        outputs.append(Output([MODEL], write=write_checkpoint, setting=tree or None))
    if fitted and params.books:
        outputs.append(Output(["codebooks.npy"], write=write_codebooks))
    elif fitted:
        outputs += [Output([PORTABLE], write=write_portable_model), Output([CENTERS], write=write_centers)]
        if source.own is not None:
            outputs.append(Output(["centers.csv"], write=write_centers_table))
    if n := config.nearest:
        outputs.append(Output(list(NEAREST), observer=partial(nearest_files, n), optional=True, setting=n))
    if config.duplicates is not None:
        outputs.append(duplicates_output(config.duplicates, config.keep_by, source))
    if tree:
        outputs.append(Output([TREE], write=write_tree, optional=True, setting=tree, source=True, columns=tree_columns))
    if config.sample:
        outputs.append(sample_output(config.sample, params.seed, _source_settings(outputs)))
    outputs += _tables(config, source, outputs, recorded)
    if fitted and not params.books:  # after the tables, which bring the representatives' ids
        outputs.append(Output(["clusters.png", "snapshot.npz"], write=partial(write_picture, in_sweep)))
    if config.describe is not None:  # after the picture, whose profiles it adds to
        column, keys = text_column(config.describe, source), ("text_column", "profiles")
        write = partial(write_descriptions, column)
        outputs.append(Output([DESCRIPTIONS], write=write, optional=True, setting=column, keys=keys))
    return Results(outputs, _asked(config), tree)


def _tables(config: ResultsConfig, source: Source, before: list[Output], recorded: Mapping) -> Iterator[Output]:
    """Yield those that are asked for, and those of a finished run that would disagree with the outputs `before`."""
    added, shown = [output.columns for output in before if output.columns], _source_settings(before)
    kind = table.table_format(config.table, source, bool(added))
    for wanted, names, write, form in (
        (kind == "csv", [table.CSV], table.write_csv, "csv"),
        (kind == "parquet", [table.PARQUET], table.write_parquet, "parquet"),
        (config.members, table.member_names(source.features.shape[0]), table.write_members, kind),
    ):
        columns = table.carried_columns(config.columns, source, form)
        if not (wanted or (shown and names[0] in recorded)):
            continue
        if write is table.write_members or (form == "parquet" and config.columns is not None):
            table.check_types(columns, source)
        setting: Any = None if config.columns is None else columns
        if shown:
            setting = {"columns": columns} | shown
        yield Output(names, write=partial(write, columns, added), optional=True, setting=setting)


def _source_settings(outputs: list[Output]) -> dict[str, Any]:
    """What is made from these outputs is made anew when their settings change."""
    return {output.names[0]: output.setting for output in outputs if output.source and output.setting}


def _asked(config: ResultsConfig) -> dict[str, Any]:
    usual = asdict(ResultsConfig())
    return without_credentials({name: plain(value) for name, value in asdict(config).items() if value != usual[name]})


def with_earlier_results(config: ResultsConfig, recorded: dict[str, Any]) -> ResultsConfig:
    """A finished run keeps the results that it has, and they follow the new ones: its table gains `sampled`, say."""
    earlier = recorded.get("options", {})
    return replace(config, **{name: value for name, value in earlier.items() if name not in _asked(config)})


def remove_earlier(folder: Folder, coming: list[str]) -> list[str]:
    """Remove results that are no longer asked for, which would pass for those of the new centers. Return any note."""
    members = [file.relative_to(folder.path).as_posix() for file in folder.path.glob(table.MEMBERS.format("*"))]
    found = [name for name in [*folder.present(OPTIONAL), *members] if name not in coming]
    for name in found:
        folder.remove_if_ours(name)
    gone = sorted({name.partition("/")[0] for name in set(found).difference(folder.present(found))})
    note = f"Removed {', '.join(gone)} of the earlier fit. For those of this one, resume with their results.* options."
    return [note] if gone else []


def check_results(config: ResultsConfig, params: Hyperparameters, tree: list[int]) -> None:
    """Refuse what is wrong whatever the input, which may take long to open."""
    require_choice("results.table", config.table, ("auto", "csv", "parquet", "none"))
    for name in ("members", "unique"):
        if not isinstance(flag := getattr(config, name), bool):
            raise UserError(f"results.{name} must be true or false, not {flag!r}.")
    if not isinstance(config.columns, str | int | float | list | tuple | None):
        raise UserError(f"results.columns must be all or a list of names, as in [id,url], not {config.columns!r}.")
    if config.nearest is not None and require_whole("results.nearest", config.nearest, 1) > params.k:
        raise UserError(f"results.nearest={config.nearest} is more than the k={params.k} centers. Lower it.")
    if not params.books and (config.unique or config.taken):
        raise UserError("results.unique and results.taken are for codebooks. Give model.levels or model.parts.")
    if config.duplicates is not None and not 0 < config.duplicates <= 1:
        raise UserError(f"results.duplicates is a cosine similarity above 0 and up to 1, not {config.duplicates}.")
    if config.keep_by is not None and config.duplicates is None:
        raise UserError("results.keep_by chooses among near copies, so it needs results.duplicates, such as 0.95.")
    if config.sample is not None:
        require_whole("results.sample", config.sample, 1)
    for_clusters = [f"results.{name}" for name in _asked(config) if name in FOR_CLUSTERS]
    if params.books and (tree or for_clusters):
        raise UserError(f"{'model.tree' if tree else for_clusters[0]} is for clusters, not for codebooks. Remove it.")


def view_size(width: int) -> int:
    """Return how many rows the picture and the silhouette take."""
    return min(VIEW_ROWS, math.isqrt(SILHOUETTE_WORK // width))


def omitted_for(model: Model) -> list[str]:
    """Return the files that are left out, since plain arrays cannot express this model's preparation."""
    kinds = set() if model.preparation is None else {column.kind for column in model.preparation.columns}
    if kinds - {Kind.NUMBER, Kind.COMPRESSED}:
        return [PORTABLE, CENTERS]
    return [PORTABLE] if Kind.COMPRESSED in kinds else []


def write_centers(stage: Stage) -> None:
    centers, preparation = stage.model.centers.numpy(), stage.model.preparation
    np.save(stage.folder / CENTERS, centers if preparation is None else np.column_stack(preparation.restore(centers)))


def write_centers_table(stage: Stage) -> None:
    model, path = stage.model, stage.folder / "centers.csv"
    if model.preparation is not None:
        names, cells = zip(*center_columns(model), strict=True)
        write_centers_csv(path, list(map(pa.array, cells)), list(names), model.cluster_names)
        return
    # Where float32 holds them exactly it prints 5.006, and float64 5.00600004196167.
    centers = model.centers.numpy()
    short = centers.astype(np.float32) if abs(centers).max() < np.finfo(np.float32).max else centers
    shortest = short if (short == centers).all() else centers
    write_centers_csv(path, shortest, stage.dataset.source.columns, model.cluster_names)


def write_codebooks(stage: Stage) -> None:
    np.save(stage.folder / "codebooks.npy", stage.model.centers.numpy())


def write_checkpoint(stage: Stage) -> None:
    (stage.folder / MODEL).write_bytes(stage.checkpoint)
    stage.checkpoint = b""  # several times K x D, which the other writers can use


def write_portable_model(stage: Stage) -> None:
    """Write model.npz. Its centers are in the kernel's coordinates, so that a large offset costs no digits."""
    model, scaler = stage.model, stage.model.scaler
    arrays: dict[str, Any] = {
        "centers": model.state.centers.cpu().double().numpy(),
        "mean": scaler.offset.double().numpy(),
        "scale": np.where(scaler.scale > 0, scaler.scale.double(), np.inf),  # a constant column has no effect
        "cosine": scaler.cosine,
    }
    if model.missing == "mean":
        arrays["fill"] = scaler.mean.numpy()
    if model.columns is not None:
        arrays["columns"] = np.array(model.columns, str)
    np.savez(stage.folder / PORTABLE, **arrays)
