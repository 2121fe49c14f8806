"""The kinds of fit. Each is a client of the core, with a `Fitter` of its own."""

from kmeans_lit.core.fitter import Fitter
from kmeans_lit.core.model import Model
from kmeans_lit.core.params import Hyperparameters
from kmeans_lit.variants.codebooks.fitter import CodebookFitter
from kmeans_lit.variants.sparse import SparseAwareFitter


def fitter_for(params: Hyperparameters, model: Model | None = None) -> Fitter:
    if params.bounded:
        from kmeans_lit.variants.bounds.fitter import BoundedFitter  # imports Numba, which a tiny fit does without

        return BoundedFitter(params, model)
    return CodebookFitter(params, model) if params.books else SparseAwareFitter(params, model)
