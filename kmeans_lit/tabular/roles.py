"""Which columns the options name as features, label and weight."""

import unicodedata
from dataclasses import dataclass
from typing import Any

import numpy as np

from kmeans_lit.config import DataConfig, names_a_column
from kmeans_lit.errors import UserError
from kmeans_lit.tabular.columns import Expected
from kmeans_lit.wording import listing

MAX_COLUMNS = 65_536


@dataclass(frozen=True)
class Roles:  # checkpoint/format_1.py hashes its repr, so its names must stay
    features: list[int] | None  # None leaves the choice to the reader
    label: int | None
    weight: int | None

    @property
    def reserved(self) -> dict[int, str]:
        """The columns that can never be features, with the reason."""
        reasons = [(self.weight, "the weight"), (self.label, "the label")]
        return {column: reason for column, reason in reasons if column is not None}


def column_name(names: list[str] | None, column: int) -> str:
    return (names and names[column]) or f"column {column}"


def assign_roles(config: DataConfig, names: list[str] | None, width: int, expected: Expected) -> Roles:
    finder = _Finder(names, width)
    label = finder.find("data.label", config.label) if names_a_column(config.label) else None
    weight = finder.find("data.weight", config.weight) if names_a_column(config.weight) else None
    features = None
    if config.columns is not None:
        features = find_columns("data.columns", config.columns, names, width)
        if not features or len(set(features)) < len(features):
            raise UserError("data.columns must name at least one column, and each only once.")
    if expected and names:
        features = _match_model(finder, list(expected), features)
    roles = Roles(features, label, weight)
    for column, role in roles.reserved.items():
        if column in (features or []):
            raise UserError(
                f"'{column_name(names, column)}' is {role}, so it cannot be a feature too. "
                "Change data.columns, data.label or data.weight."
            )
    return roles


def find_columns(option: str, given: Any, names: list[str] | None, width: int) -> list[int]:
    """Return the positions of the columns that an option lists."""
    if given is None:
        return []
    finder = _Finder(names, width)
    return [finder.find(option, column) for column in ([given] if np.isscalar(given) else given)]


def columns_to_prepare(config: DataConfig, names: list[str] | None, width: int, roles: Roles) -> tuple[set[int], ...]:
    """Return the columns of data.categories, and those of data.log."""
    given = {"data.categories": config.categories, "data.log": config.log}
    found = {option: set(find_columns(option, given[option], names, width)) for option in given}
    for option, columns in found.items():
        for column in sorted(columns):
            if column in roles.reserved or column not in (roles.features or [column]):
                role = roles.reserved.get(column, "not among the features")
                raise UserError(f"{option}: '{column_name(names, column)}' is {role}. Take it out of one of the two.")
    if both := set.intersection(*found.values()):
        raise UserError(f"'{column_name(names, min(both))}' is in data.categories and in data.log. Choose one.")
    return tuple(found.values())


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip().casefold()


class _Finder:
    def __init__(self, names: list[str] | None, width: int) -> None:
        self.width = width
        self.names = [column_name(names, column) for column in range(len(names or []))]
        self.exact = {name: column for column, name in enumerate(self.names)}
        self.alike: dict[str, int | None] = {}
        for name, column in self.exact.items():
            self.alike[_folded(name)] = None if _folded(name) in self.alike else column

    def by_name(self, name: str) -> int | None:
        return self.exact.get(name, self.alike.get(_folded(name)))

    def find(self, option: str, wanted: Any) -> int:
        named = self.by_name(str(wanted))
        if isinstance(wanted, int | np.integer) and not isinstance(wanted, bool) and -self.width <= wanted < self.width:
            if named not in (None, wanted):
                raise UserError(
                    f"{option}: {wanted} is the name of one column and the position of another, "
                    f"'{self.names[wanted]}'. Give a name in quotes: {option}=\"'{wanted}'\"."
                )
            return int(wanted) % self.width
        if named is None:
            choices = f"The columns are: {listing(self.names)}" if self.names else "The columns have no names"
            raise UserError(f"{option}: no column {wanted!r}. {choices}; positions run from 0 to {self.width - 1}.")
        return named


def _match_model(finder: _Finder, expected: list[str], chosen: list[int] | None) -> list[int]:
    matches = [finder.by_name(name) for name in expected]
    found = [column for column in matches if column is not None]
    if chosen and set(chosen) != set(found):
        return chosen  # data.columns stands in for renamed columns
    if missing := [repr(name) for name, column in zip(expected, matches, strict=True) if column is None]:
        raise UserError(
            f"The input lacks the model's column {listing(missing)}. It has: {listing(finder.names)}. "
            "If they were renamed, list all features in the model's order in data.columns."
        )
    return found


def check_width(name: str, width: int) -> None:
    if width > MAX_COLUMNS:
        raise UserError(
            f"{name} has {width:,} columns, and the limit is {MAX_COLUMNS:,}. "
            "Transpose it if the columns are the points, or else reduce its dimensions first."
        )
