"""Open an input as a fit or a model needs it: with a preparation that is learnt from it, or with the model's."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from kmeans_lit.config import DataConfig
from kmeans_lit.core.init.start import SAMPLE_BYTES
from kmeans_lit.core.model import Model
from kmeans_lit.data.dataset import Dataset
from kmeans_lit.data.first_read import draw_sample, surveyed
from kmeans_lit.errors import UserError
from kmeans_lit.io.matrix import DerivedMatrix
from kmeans_lit.io.source import Source, locate_among
from kmeans_lit.parallel.distributed import World
from kmeans_lit.tabular.columns import CategoryCoder, ColumnReading, Kind
from kmeans_lit.tabular.preparation import Preparation, PreparedColumn, learn
from kmeans_lit.tabular.roles import assign_roles, check_width, column_name, columns_to_prepare
from kmeans_lit.wording import listing

SAMPLE_ROWS = 2**16
LEAST_DEVIATION = 0.3  # that of a flag set in a tenth of the rows. By its own, a rarer one would take a cluster.

FLOAT64 = np.dtype(np.float64)
_nan_as_zero = partial(np.nan_to_num, posinf=np.inf, neginf=-np.inf)


def open_dataset(data: Any, config: DataConfig, model: Model | None = None, progress: bool = False) -> Dataset:
    """Each process learns the same preparation by itself, since the model's columns are needed before they meet."""
    if model is None:
        dataset = Dataset.open(data, config, progress=progress)
        asked = config.scale == "auto" or config.categories is not None or config.log is not None
        return _with_learnt(dataset, progress) if asked else dataset
    preparation = model.preparation  # with one, a row of words may be data, as it is with data.categories
    plain = replace(config, scale="none", categories=None if preparation is None else [], log=None)
    expected = model.columns if preparation is None else _fitted_readings(preparation)
    dataset = replace(Dataset.open(data, plain, expected, progress, model.reading), config=config)
    if preparation is None:
        return dataset
    if (width := len(preparation.columns)) != dataset.shape[1]:
        raise UserError(f"The model has {width} columns, but this input has {dataset.shape[1]}.")
    return _prepared(dataset, preparation, list(range(width)))


def surveyed_for(dataset: Dataset, model: Model | None, world: World, progress: bool, **options: Any) -> Dataset:
    """Survey the dataset. The columns of a category share one deviation, so that their variances add up to 1."""
    if model is not None and model.origin is not None:
        dataset = dataset.as_fitted(model.origin)
    dataset = surveyed(dataset, world, progress, **options)
    assert dataset.survey is not None
    deviation = dataset.survey.deviation.clone()
    preparation = dataset.preparation or Preparation(())
    for column, span in zip(preparation.columns, preparation.spans, strict=True):
        if (column.categories or column.flag) and deviation[span].any():
            gap = 2**0.5 if column.kind == Kind.CATEGORY else 1  # between two of its values
            deviation[span] = deviation[span].norm().clamp(min=gap * LEAST_DEVIATION)
    return replace(dataset, survey=replace(dataset.survey, deviation=deviation))


def scaled_as_origin(dataset: Dataset, model: Model) -> Dataset:
    """A fit that has an origin keeps its scaling, and its stand-ins for missing values."""
    if (origin := model.origin) is None or (survey := dataset.survey) is None:
        return dataset
    scaler, dataset = origin.scaler, dataset.as_fitted(origin)
    survey = replace(survey, mean=scaler.mean, columns=origin.columns or survey.columns, missing=dataset.config.missing)
    deviation = scaler.deviation if scaler.standardized else survey.deviation
    return replace(dataset, survey=replace(survey, deviation=deviation, standardize=scaler.standardized))


def _with_learnt(dataset: Dataset, progress: bool) -> Dataset:
    source, config = dataset.source, dataset.config
    if dataset.nonzeros is not None:
        raise UserError("data.scale=auto, data.categories and data.log are for dense rows, and these are sparse.")
    names, readings = _features_of(source, config)
    # The sample keeps its gaps. Any that the fit does not accept, also among the weights, are for the survey to refuse.
    weights = source.weights and DerivedMatrix(source.weights, _nan_as_zero, source.weights.shape, source.weights.dtype)
    lenient = Dataset(replace(source, weights=weights), replace(config, missing="mean"))
    rows, masses, _ = draw_sample(lenient, World(), 0, progress, min(SAMPLE_ROWS, SAMPLE_BYTES // (8 * len(names))))
    if not len(rows):  # the survey explains
        return dataset
    guesses = config.scale == "auto" and not (isinstance(config.log, list | tuple) and not config.log)
    preparation, left_out = learn(
        names, readings, rows.double().numpy(), masses.numpy(), guesses, config.missing == "drop"
    )
    if not preparation.columns:
        reasons = listing([f"{name!r} ({reason})" for name, reason in (source.left_out | left_out).items()])
        raise UserError(f"No column is left to cluster: {reasons}. Name the features in data.columns.")
    plain = all(one.kind == Kind.NUMBER and not one.flag for one in preparation.columns)
    if source.columns is None and not source.readings and plain:
        return dataset
    dataset = replace(dataset, source=replace(source, left_out=source.left_out | left_out))
    return _prepared(dataset, preparation, [at for at, name in enumerate(names) if name not in left_out])


def _fitted_readings(preparation: Preparation) -> dict[str, ColumnReading]:
    """Return the readings with which a new table is read as the fitted one was."""

    def reading(column: PreparedColumn) -> ColumnReading:
        kind = Kind.AMOUNT if column.shown_as == Kind.NUMBER else column.kind
        values = column.categories[:-1] if kind == Kind.CATEGORY else ()
        return ColumnReading(kind, column.sign, column.date_order, values, closed=True, asked=True)

    return {column.name: reading(column) for column in preparation.columns}


def _features_of(source: Source, config: DataConfig) -> tuple[list[str], list[ColumnReading]]:
    """Return the features' names and readings. A table has had them chosen, and plain numbers follow the options."""
    count = source.features.shape[1]
    if source.readings:
        return [reading.name for reading in source.readings], source.readings
    if source.columns is not None or source.embedded:  # all that the options can name are the features
        config, width = replace(config, columns=None, label=None, weight=None), count
    else:
        width = count + len(source.left_out)
    roles = assign_roles(config, source.columns, width, None)
    categories, logs = columns_to_prepare(config, source.columns, width, roles)
    places = roles.features or [column for column in range(width) if column not in roles.reserved]
    readings = [
        ColumnReading(Kind.CATEGORY if at in categories else Kind.NUMBER, asked=True, log=at in logs) for at in places
    ]
    return [column_name(source.columns, at) for at in places], readings


def _prepared(dataset: Dataset, preparation: Preparation, places: list[int]) -> Dataset:
    """Return the dataset as seen through a preparation, whose columns are at these `places` in the source."""
    source, (rows, count), names = dataset.source, dataset.shape, preparation.model_columns
    check_width("The prepared table", len(names))
    readable = source.features
    recoders = {
        at: _recoder(column, source.readings[place] if source.readings else None)
        for at, (column, place) in enumerate(zip(preparation.columns, places, strict=True))
        if column.kind == Kind.CATEGORY
    }
    if recoders or len(places) < count:
        readable = DerivedMatrix(readable, partial(_readable, places, recoders), (rows, len(places)), FLOAT64)
    features = readable
    if preparation.changes_rows:
        features = DerivedMatrix(readable, preparation.prepare, (rows, len(names)), FLOAT64)
    owners = [places[at] for at in preparation.owners]
    source = replace(source, features=features, columns=names, locate=partial(locate_among, source.locate, owners))
    return replace(dataset, source=source, preparation=preparation, unprepared=readable)


def _recoder(column: PreparedColumn, reading: ColumnReading | None) -> Callable[[np.ndarray], np.ndarray]:
    coder = CategoryCoder(column.categories[:-1], closed=True)
    if reading is not None:
        return partial(_recode, np.array([*coder.encode(reading.values), len(coder.values), np.nan]))
    if not any(name.strip("-")[:1].isdigit() for name in coder.values):
        raise UserError(f"The model's column '{column.name}' holds text, which an array cannot. Give it a table.")
    return partial(_encode, coder)


def _recode(table: np.ndarray, codes: np.ndarray) -> np.ndarray:
    return table[np.nan_to_num(codes, nan=-1).astype(np.intp)]


def _encode(coder: CategoryCoder, values: np.ndarray) -> np.ndarray:
    found, codes = np.unique(values, return_inverse=True)
    return np.array(coder.encode(found), float)[codes]


def _readable(places: list[int], recoders: dict[int, Callable], stored: np.ndarray) -> np.ndarray:
    rows = stored.take(places, axis=1).astype(np.float64, copy=False)
    for at, recode in recoders.items():
        rows[:, at] = recode(rows[:, at])
    return rows
