"""What a checkpoint holds of ours, key by key. Released formats must always open: docs/internals/development.md."""

from typing import Any

from torch import Tensor, tensor

from kmeans_lit.checkpoint import format_1, format_2
from kmeans_lit.core.balance import Balanced, BalancedSchedule
from kmeans_lit.core.column import Column
from kmeans_lit.core.fitter import Fitter
from kmeans_lit.core.held_batches import HeldBatches
from kmeans_lit.core.lloyd import Lloyd, Refit, Textbook
from kmeans_lit.core.minibatch import MiniBatch
from kmeans_lit.core.model import Model
from kmeans_lit.core.params import Hyperparameters
from kmeans_lit.core.routing import Router
from kmeans_lit.core.running_stats import RunningStats
from kmeans_lit.core.scaler import Scaler
from kmeans_lit.core.schedule import Schedule
from kmeans_lit.core.state import Balance, TrainingState
from kmeans_lit.core.stream import DriftTest, Stream
from kmeans_lit.data.batch_plan import BatchPlan
from kmeans_lit.data.dataset import Dataset
from kmeans_lit.errors import UserError
from kmeans_lit.kernels.base import Subspace
from kmeans_lit.tabular.preparation import Preparation
from kmeans_lit.variants import fitter_for
from kmeans_lit.variants.bounds import Bounded
from kmeans_lit.variants.codebooks import Codebooks

FORMAT_VERSION = 3

# The stored keys, which are the names of attributes. To rename one takes a new format.
HYPERPARAMETERS = (
    "k", "algorithm", "init", "distance", "tol", "kernel", "seed", "sample_size", "relocate", "routing",
    "min_size", "max_size", "levels", "parts", "balance",
)  # fmt: skip
MODEL = ("columns", "missing", "cluster_names")
SCALER = ("mean", "deviation", "offset", "unit", "standardized", "cosine")
# The parts of a fit's state, by the "kind" that each is stored under.
PARTS: dict[str, tuple[type, tuple[str, ...]]] = {
    "state": (TrainingState, (
        "centers", "method", "cosine", "seed", "max_relocations", "balance", "router", "weight_unit", "shuffled",
        "passes", "steps", "pass_inertia", "pass_blur", "inertia", "stopped",
    )),
    "router": (Router, ("coarse_centers", "groups", "probes", "tolerated_misses")),
    "minibatch": (MiniBatch, ("running", "schedule", "drift", "subspace")),
    "balanced": (Balanced, ("running", "schedule", "drift", "subspace", "size_prices")),
    "balance": (Balance, ("least", "most", "weight", "price_step", "fading")),
    "subspace": (Subspace, ("origin", "basis", "alignment")),
    "running_stats": (RunningStats, ("counts", "axes", "averages")),
    "schedule": (Schedule, CLOCK := ("k", "sampled", "searched", "rows", "steps", "pass_steps", "since_relocation")),
    "balanced_schedule": (BalancedSchedule, CLOCK),
    "drift_test": (DriftTest, ("mean", "variance", "weight")),
    "stream": (Stream, ("running",)),
    "column": (Column, ("parts", "count")),
    "lloyd": (Lloyd, WHOLE_PASS := ("totals", "farthest", "far_rows", "last_inertia")),
    "textbook": (Textbook, (*WHOLE_PASS, "width", "variance")),
    "refit": (Refit, (*WHOLE_PASS, "given")),
    "bounded": (Bounded, ("prices", "sample_labels", "totals", "sizes", "last_inertia")),
}  # fmt: skip
KINDS = {part: kind for kind, (part, _) in PARTS.items()}
CODEBOOKS = ("residual", "columns", "missing")
PLAN = ("rows", "batch_size", "block", "seed", "groups", "lanes")


def _save(value: object, keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: _stored(getattr(value, key)) for key in keys}


def _stored(value: Any) -> Any:
    if (kind := KINDS.get(type(value))) is not None:
        return {"kind": kind, **_save(value, PARTS[kind][1])}
    return value.to("cpu", copy=True) if isinstance(value, Tensor) else value


def _load(stored: dict[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: _loaded(stored[key]) for key in keys}


def _loaded(value: Any) -> Any:
    if isinstance(value, dict):
        part, keys = PARTS[value["kind"]]
        return part(**_load(value, keys))
    return value.to("cpu", copy=True) if isinstance(value, Tensor) else value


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
        _require_same_kind(fitter.model, params)
        _load_optional(stored, fitter.model, params)
    fitter.held = HeldBatches([(rows.cpu(), weights.cpu()) for rows, weights in stored.get("held", [])])
    return fitter


def _save_optional(model: Model) -> dict[str, Any]:
    stored: dict[str, Any] = {} if model.sizes is None else {"sizes": list(model.sizes)}
    if model.preparation is not None:
        stored["preparation"] = model.preparation.stored()
    if model.reading:
        stored["reading"] = dict(model.reading)
    if model.tree:
        stored["tree"] = {count: level.tolist() for count, level in model.tree.items()}
    if (origin := model.origin) is not None:
        stored["origin"] = _save_model(origin) | {"sizes": origin.sizes}
    return stored


def _load_optional(stored: dict[str, Any], model: Model, params: Hyperparameters) -> None:
    model.sizes, model.reading = stored.get("sizes"), stored.get("reading", {})
    model.tree = {count: tensor(level) for count, level in stored.get("tree", {}).items()}
    if "preparation" in stored:
        model.preparation = Preparation.from_stored(stored["preparation"])
    if (before := stored.get("origin")) is not None:  # it may have had another algorithm, and other bounds
        model.origin = _load_model(before | {"format_version": stored["format_version"]}, params)
        model.origin.sizes, model.origin.preparation = before["sizes"], model.preparation


def _save_model(model: Model) -> dict[str, Any]:
    if isinstance(model, Codebooks):
        space = {"space": _save(model.scaler, SCALER)} if model.scaler.cosine else {}
        return {"books": list(map(_save_model, model.books)), **space, **_save(model, CODEBOOKS)}
    return {"space": _save(model.scaler, SCALER), "fit": _stored(model.state), **_save(model, MODEL)}


def _load_model(stored: dict[str, Any], params: Hyperparameters) -> Model:
    if "books" in stored:
        books = [_load_model(book | {"format_version": stored["format_version"]}, params) for book in stored["books"]]
        scaler = Scaler(**_load(stored["space"], SCALER)) if "space" in stored else None
        return Codebooks(books, scaler=scaler, **_load(stored, CODEBOOKS))
    if stored["format_version"] == 1:
        stored = stored | {"fit": format_1.upgrade_fit(stored["fit"])}
    if stored["format_version"] <= 2:
        stored = stored | {"fit": format_2.upgrade_fit(stored, params)}
    state = _loaded(stored["fit"])
    state.tol = params.book_tol
    return Model(Scaler(**_load(stored["space"], SCALER)), state, params.kernel, **_load(stored, MODEL))


def _require_same_kind(model: Model, params: Hyperparameters) -> None:
    """Refuse `params` that the centers were not made with."""
    books, residual = (len(model.books), model.residual) if isinstance(model, Codebooks) else (0, False)
    bounded = isinstance(model.state.method, Bounded)
    if (books, residual, bounded) != (params.books, bool(params.levels), params.bounded):
        kind = f"{'levels' if residual else 'parts'}={books}" if books else "no levels or parts"
        bounds = "size bounds" if bounded else "no size bounds"
        raise UserError(f"The checkpoint has {kind}, and {bounds}. Give the module the same, or start a new run.")
    algorithm = "lloyd" if isinstance(model.state.method, Textbook) else "minibatch"
    distance = "cosine" if model.scaler.cosine else "euclidean"
    balance = model.state.balance is not None
    if (model.k, algorithm, distance, balance) != (params.k, params.algorithm, params.distance, params.balance):
        raise UserError(
            f"The checkpoint has k={model.k}, algorithm={algorithm}, distance={distance} and balance={balance}. "
            "Give the module the same, or start a new run."
        )


def save_data(dataset: Dataset, plan: BatchPlan) -> dict[str, Any]:
    return {"plan": _save(plan, PLAN), "digest": dataset.digest}


def load_plan(stored: dict[str, Any], dataset: Dataset) -> BatchPlan:
    """Return the plan of batches to go on with. Refuse a dataset with other rows than the checkpoint was made from."""
    if "digest" not in stored:
        stored = format_1.upgrade_data(stored, dataset)
    if stored["digest"] != dataset.digest:
        raise UserError("The checkpoint was made from other data. Resume with the same rows, or start a new run.")
    return BatchPlan(**_load({"groups": (), "lanes": 0} | stored["plan"], PLAN))  # older plans have neither
