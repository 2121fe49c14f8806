"""What a checkpoint holds of ours, key by key. Released formats must open for ever: see docs/development.md."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from kmeans_lit.checkpoint import format_1
from kmeans_lit.core.fitter import Fitter
from kmeans_lit.core.held_batches import HeldBatches
from kmeans_lit.core.model import Model
from kmeans_lit.core.params import Hyperparameters
from kmeans_lit.core.scaler import Scaler
from kmeans_lit.core.state import Phase, TrainingState
from kmeans_lit.data.batch_plan import BatchPlan
from kmeans_lit.data.dataset import Dataset
from kmeans_lit.errors import UserError
from kmeans_lit.tabular.preparation import Preparation
from kmeans_lit.variants.codebooks.model import Codebooks
from kmeans_lit.variants.fitters import fitter_for

FORMAT_VERSION = 2

# Each stored key, and the attribute that it is made from. Attributes may be renamed; keys may not.
HYPERPARAMETERS = (
    "k", "algorithm", "init", "distance", "tol", "kernel", "seed", "sample_size", "relocate", "routing",
    "min_size", "max_size", "levels", "parts",
)  # fmt: skip
MODEL = ("columns", "missing", "cluster_names")
SCALER = ("mean", "deviation", "offset", "unit", "standardized", "cosine")
STATE = (
    "centers", "phase", "cosine", "seed", "recall:window", "searched", "axes", "memory:recent", "seen", "totals",
    "strays:farthest", "passes", "steps", "pass_weight", "last_inertia", "variance", "stopped",
    "most_moves", "shuffled", "trial", "anchors", "groups", "probes",
)  # fmt: skip
BOUNDS = ("prices", "seats")
CODEBOOKS = ("residual", "columns", "missing")
PLAN = ("rows", "batch_size", "block", "seed", "groups", "lanes")


def _save(value: object, keys: tuple[str, ...]) -> dict[str, Any]:
    """A key is "stored:attribute", or one name for both."""
    found = {key.partition(":")[0]: getattr(value, key.rpartition(":")[2]) for key in keys}
    return {key: part.to("cpu", copy=True) if isinstance(part, Tensor) else part for key, part in found.items()}


def _load(stored: dict[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    found = {key.rpartition(":")[2]: stored[key.partition(":")[0]] for key in keys}
    return {name: part.to("cpu", copy=True) if isinstance(part, Tensor) else part for name, part in found.items()}


def save_hyperparameters(params: Hyperparameters) -> dict[str, Any]:
    return _save(params, HYPERPARAMETERS)


def save_fitter(fitter: Fitter) -> dict[str, Any] | None:
    """`held` is there only while a stream's first rows wait for the sample to fill, and then perhaps no model."""
    stored = {} if fitter.model is None else _save_model(fitter.model) | _save_optional(fitter.model)
    stored |= {"held": [list(part) for part in fitter.held.parts]} if fitter.held.parts else {}
    return {"format_version": FORMAT_VERSION, **stored} if stored else None


def load_fitter(stored: dict[str, Any], params: Hyperparameters) -> Fitter:
    if (version := stored["format_version"]) > FORMAT_VERSION:
        raise UserError(f"The checkpoint has format version {version}, which is newer than this kmeans_lit. Upgrade.")
    fitter = fitter_for(params, _load_model(stored, params) if stored.keys() & {"fit", "books"} else None)
    if fitter.model is not None:
        _load_optional(stored, fitter.model, params)
    fitter.held = HeldBatches([(rows.cpu(), weights.cpu()) for rows, weights in stored.get("held", [])])
    return fitter


def _save_optional(model: Model) -> dict[str, Any]:
    stored: dict[str, Any] = {} if model.sizes is None else {"sizes": list(model.sizes)}
    if model.preparation is not None:
        stored["preparation"] = model.preparation.stored()
    if (origin := model.origin) is not None:
        stored["origin"] = _save_model(origin) | {"sizes": origin.sizes}
    return stored


def _load_optional(stored: dict[str, Any], model: Model, params: Hyperparameters) -> None:
    model.sizes = stored.get("sizes")
    if "preparation" in stored:
        model.preparation = Preparation.from_stored(stored["preparation"])
    if (before := stored.get("origin")) is not None:  # it may have had another algorithm, and other bounds
        lloyd = before.get("books", [before])[0]["fit"]["phase"] == Phase.LLOYD
        least = 0 if "bounds" in before else None
        params = replace(params, algorithm="lloyd" if lloyd else "minibatch", min_size=least, max_size=None)
        model.origin = _load_model(before | {"format_version": stored["format_version"]}, params)
        model.origin.sizes, model.origin.preparation = before["sizes"], model.preparation


def _save_model(model: Model) -> dict[str, Any]:
    if isinstance(model, Codebooks):
        return {"books": list(map(_save_model, model.books)), **_save(model, CODEBOOKS)}
    state = _save(model.state, STATE) | {"phase": model.state.phase.value}
    bounds = {} if model.state.prices is None else {"bounds": _save(model.state, BOUNDS)}
    return {"space": _save(model.scaler, SCALER), "fit": state, **bounds, **_save(model, MODEL)}


def _load_model(stored: dict[str, Any], params: Hyperparameters) -> Model:
    """Refuse `params` that the centers were not made with."""
    books, residual = stored.get("books", []), stored.get("residual", False)
    if (len(books), residual, "bounds" in stored) != (params.books, bool(params.levels), params.bounded):
        kind = f"{'levels' if residual else 'parts'}={len(books)}" if books else "no levels or parts"
        bounds = "size bounds" if "bounds" in stored else "no size bounds"
        raise UserError(f"The checkpoint has {kind}, and {bounds}. Give the module the same, or start a new run.")
    if books:
        return Codebooks([_load_book(stored | book, params) for book in books], **_load(stored, CODEBOOKS))
    return _load_book(stored, params)


def _load_book(stored: dict[str, Any], params: Hyperparameters) -> Model:
    fit = stored["fit"]
    if stored["format_version"] == 1:  # such a fit relocated any centers, and routed no rows
        added = {"shuffled": True, "trial": None, "anchors": None, "groups": None, "probes": 0}
        fit = fit | added | {"most_moves": 1 + len(fit["centers"]) // 4}
    bounds = _load(stored["bounds"], BOUNDS) if "bounds" in stored else {}
    scaler, state = Scaler(**_load(stored["space"], SCALER)), TrainingState(**_load(fit, STATE), **bounds)
    k, algorithm = len(state.centers), "lloyd" if state.phase == Phase.LLOYD else "minibatch"
    distance = "cosine" if scaler.cosine else "euclidean"
    if (k, algorithm, distance) != (params.k, params.algorithm, params.distance):
        raise UserError(
            f"The checkpoint has k={k}, algorithm={algorithm} and distance={distance}. "
            "Give the module the same, or start a new run."
        )
    return Model(scaler, state, params.kernel, **_load(stored, MODEL))


def save_data(dataset: Dataset, plan: BatchPlan) -> dict[str, Any]:
    return {"plan": _save(plan, PLAN), "digest": dataset.digest}


def load_plan(stored: dict[str, Any], dataset: Dataset) -> BatchPlan:
    """Return the plan of batches to go on with. Refuse a dataset with other rows than the checkpoint was made from."""
    if "digest" not in stored:
        stored = format_1.upgrade_data(stored, dataset)
    if stored["digest"] != dataset.digest:
        raise UserError("The checkpoint was made from other data. Resume with the same rows, or start a new run.")
    return BatchPlan(**_load({"groups": (), "lanes": 0} | stored["plan"], PLAN))  # older plans have neither
