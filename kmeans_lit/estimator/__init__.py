"""The scikit-learn face: arrays in and out, over the same `Fitter` as the module."""

from kmeans_lit.estimator.kmeans import KMeans
from kmeans_lit.estimator.minibatch import MiniBatchKMeans
from kmeans_lit.estimator.quantizer import Quantizer

__all__ = ["KMeans", "MiniBatchKMeans", "Quantizer"]
