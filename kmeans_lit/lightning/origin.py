"""A fit that goes on from an earlier model, such as last month's."""

from copy import copy, deepcopy
from typing import Any

from kmeans_lit.config import DataConfig
from kmeans_lit.core.model import Model
from kmeans_lit.errors import UserError
from kmeans_lit.tabular.columns import Kind
from kmeans_lit.variants.codebooks import Codebooks, books_of


def options_from(origin: Model, given: dict[str, Any]) -> dict[str, Any]:
    """Return the module's options that the origin settles. Refuse others."""
    books = books_of(origin)
    settled: dict[str, Any] = {"k": origin.k, "distance": "cosine" if origin.scaler.cosine else "euclidean"}
    kind = {("levels" if origin.residual else "parts"): len(books)} if isinstance(origin, Codebooks) else {}
    settled |= {"levels": None, "parts": None} | kind
    for name, value in given.items():
        if value not in (None, settled[name]):
            option, kept = name if name == "k" else f"model.{name}", settled[name] or "null"
            raise UserError(
                f"The model in model.init has {option}={kept}, not {value}, and its clusters keep their "
                f"numbers. Give {option}={kept}, or start afresh without model.init."
            )
    return settled | {"init": origin.centers}


def starting_model(origin: Model) -> Model:
    """Return a model that stands in until the fit has made its own, and gives that its columns and its origin."""
    origin = deepcopy(origin)
    origin.origin = None  # or each month's checkpoint would hold all before it
    for book in books_of(origin):
        book.forget_training()
    model = copy(origin)
    model.origin = origin
    return model


def check_data_options(origin: Model, config: DataConfig) -> None:
    """Last month's command may be repeated whole, but cannot change how the rows are measured."""
    columns = origin.preparation.columns if origin.preparation else ()
    if config.scale != "none" and not origin.scaler.standardized:
        raise _clash(f"data.scale={config.scale}")
    for option, kind in (("categories", Kind.CATEGORY), ("log", Kind.COMPRESSED)):
        given = getattr(config, option)
        names = {column.name.casefold() for column in columns if column.kind == kind}
        for name in given if isinstance(given, list | tuple) else [] if given is None else [given]:
            if not names or (isinstance(name, str) and name.strip().casefold() not in names):
                raise _clash(f"{name!r} in data.{option}")


def _clash(option: str) -> UserError:
    return UserError(
        f"The model in model.init was fitted without {option}, and its preparation and scaling are kept. "
        "Leave that out, or start afresh without model.init."
    )
