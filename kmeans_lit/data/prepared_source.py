"""An opened input, seen through a preparation."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from kmeans_lit.config import DataConfig
from kmeans_lit.errors import UserError
from kmeans_lit.io.matrix import DerivedMatrix, Matrix, check_width
from kmeans_lit.io.source import Source
from kmeans_lit.tabular.preparation import Column, Kind, Preparation
from kmeans_lit.tabular.readings import AMOUNT, CATEGORY, DATE, NUMBER, TRUTH, CategoryCoder, Reading
from kmeans_lit.tabular.roles import assign_roles, column_name, columns_to_prepare

FLOAT64 = np.dtype(np.float64)


def fitted_readings(preparation: Preparation) -> dict[str, Reading]:
    """Return what makes a reader take a new table as it took the fitted one."""

    def reading(column: Column) -> Reading:
        kind = {Kind.CATEGORY: CATEGORY, Kind.DATE: DATE, Kind.TRUTH: TRUTH}.get(column.kind, AMOUNT)
        values = column.categories[:-1] if kind == CATEGORY else ()
        return Reading(kind, column.sign, column.date_order, values, closed=True, asked=True)

    return {column.name: reading(column) for column in preparation.columns}


def features_of(source: Source, config: DataConfig) -> tuple[list[str], list[Reading]]:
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
    readings = [Reading(CATEGORY if at in categories else NUMBER, asked=True, log=at in logs) for at in places]
    return [column_name(source.columns, at) for at in places], readings


def through(preparation: Preparation, source: Source, places: list[int]) -> tuple[Source, Matrix]:
    """Return the source of the prepared rows, and the readable ones. `places` are those of its columns in `source`."""
    (rows, count), names = source.features.shape, preparation.model_columns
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
    return replace(source, features=features, columns=names, locate=partial(_locate, source.locate, owners)), readable


def _recoder(column: Column, reading: Reading | None) -> Callable[[np.ndarray], np.ndarray]:
    coder = CategoryCoder(column.categories[:-1], closed=True)
    if reading is not None:
        return partial(_look_up, np.array([*coder.encode(reading.values), len(coder.values), np.nan]))
    if not any(name.strip("-")[:1].isdigit() for name in coder.values):
        raise UserError(f"The model's column '{column.name}' holds text, which an array cannot. Give it a table.")
    return partial(_encode, coder)


def _look_up(table: np.ndarray, codes: np.ndarray) -> np.ndarray:
    return table[np.nan_to_num(codes, nan=-1).astype(np.intp)]


def _encode(coder: CategoryCoder, values: np.ndarray) -> np.ndarray:
    found, codes = np.unique(values, return_inverse=True)
    return np.array(coder.encode(found), float)[codes]


def _readable(places: list[int], recoders: dict[int, Callable], stored: np.ndarray) -> np.ndarray:
    rows = stored.take(places, axis=1).astype(np.float64, copy=False)
    for at, recode in recoders.items():
        rows[:, at] = recode(rows[:, at])
    return rows


def _locate(locate: Callable[[int, int | None], str], owners: list[int], row: int, column: int | None) -> str:
    return locate(row, None if column is None else owners[column])
