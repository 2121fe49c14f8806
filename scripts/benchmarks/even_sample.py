"""How evenly `model.tree` and `results.sample` draw from long-tailed data, beside arXiv 2405.15613 on scikit-learn.

python scripts/benchmarks/even_sample.py [--seeds 3]
"""

import argparse
import io
import tempfile
from contextlib import redirect_stdout
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import entropy
from sklearn.cluster import KMeans
from sklearn.preprocessing import normalize

from kmeans_lit.config import DataConfig, ModelConfig, ResultsConfig, TrainConfig
from kmeans_lit.runs import jobs

ROWS, K, TREE, SAMPLE = 20_000, 500, [100, 20], 1_500
RESAMPLINGS = 10
SHAPES = {
    "4 columns": {"kinds": 50, "width": 4, "spread": 0.1},
    "few kinds": {"kinds": 15, "width": 24, "spread": 0.4, "tail": 2},
    "many kinds": {"kinds": 150, "width": 48, "spread": 0.5, "tail": 1.2},
    "overlapping": {"kinds": 50, "width": 16, "spread": 0.8},
    "in families": {"kinds": 100, "width": 32, "spread": 0.3, "families": 10},
    "one-sided": {"kinds": 60, "width": 96, "spread": 0.6, "offset": 1},
}


def long_tail(rows, seed, kinds, width, spread, tail=1.5, families=0, offset=0):
    """Return Gaussian blobs, of which the i-th has a share in proportion to i^-tail, and each row's kind."""
    rng = np.random.default_rng(seed)
    shares, means = np.arange(1.0, kinds + 1) ** -tail, offset + rng.standard_normal((kinds, width))
    if families:
        means += 1.5 * rng.standard_normal((families, width))[rng.integers(families, size=kinds)]
    kind, spreads = rng.choice(kinds, rows, p=shares / shares.sum()), spread * rng.uniform(0.7, 1.3, (kinds, 1))
    return (means[kind] + spreads[kind] * rng.standard_normal((rows, width))).astype(np.float32), kind


def resampled_kmeans(points, k, seed):
    """Fit again and again to the points nearest each center: half as many as an average cluster has."""
    fit, kept = KMeans(k, random_state=seed).fit(points), max(1, len(points) // k // 2)
    for step in range(RESAMPLINGS):
        distances = fit.transform(points)
        labels, order = distances.argmin(1), distances.min(1).argsort()
        nearest = np.concatenate([order[labels[order] == cluster][:kept] for cluster in range(k)])
        fit = KMeans(k, random_state=seed + step).fit(points[nearest]) if len(nearest) >= k else fit
    return fit


def top_down(rows, levels, count, rng):
    """Deal `count` draws out to the top level's clusters in turn, and so on below. `levels` label every row."""
    if not levels:
        return rng.choice(rows, count, replace=False)
    clusters = [rows[levels[-1][rows] == cluster] for cluster in rng.permutation(np.unique(levels[-1][rows]))]
    turns = sorted((turn, at) for at, cluster in enumerate(clusters) for turn in range(min(count, len(cluster))))
    quotas = np.bincount([at for _, at in turns[:count]])
    return np.concatenate([top_down(clusters[at], levels[:-1], quotas[at], rng) for at in np.flatnonzero(quotas)])


def paper(rows, distance, k, tree, count, seed):
    """Return the sampled rows' numbers, and every row's top cluster."""
    fit = KMeans(k, random_state=seed).fit(normalize(rows) if distance == "cosine" else rows)
    levels = [fit.labels_]
    for clusters in tree:
        points, fit = fit.cluster_centers_, resampled_kmeans(fit.cluster_centers_, clusters, seed)
        levels.append(fit.predict(points)[levels[-1]])
    return top_down(np.arange(len(rows)), levels, count, np.random.default_rng(seed)), levels[-1]


def ours(rows, distance, k, tree, count, seed):
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        np.save(path := Path(folder, "rows.npy"), rows)
        data, model = DataConfig(path=str(path)), ModelConfig(distance=distance, tree=tree)
        options = {"results": ResultsConfig(sample=count), "trainer": {"enable_progress_bar": False}}
        jobs.train(TrainConfig(k, seed, str(out := Path(folder, "out")), data=data, model=model, **options))
        return np.load(out / "sample.npy"), np.load(out / "tree.npy")[np.load(out / "labels.npy"), -1]


def evenness(kinds):
    """The number of equally common kinds that would have the same entropy."""
    return np.exp(entropy(np.bincount(kinds)))


def largest_share(labels):
    return np.bincount(labels).max() / len(labels)


def main(seeds):
    found = []
    for (shape, options), distance, seed in product(SHAPES.items(), ("euclidean", "cosine"), range(seeds)):
        rows, kinds = long_tail(ROWS, seed, **options)
        line = {"shape": shape, "distance": distance, "input": evenness(kinds), "top kind": largest_share(kinds)}
        line["best"] = evenness(kinds[top_down(np.arange(ROWS), [kinds], SAMPLE, np.random.default_rng(0))])
        for method in (paper, ours):
            sample, top = method(rows, distance, K, TREE, SAMPLE, seed)
            line |= {method.__name__: evenness(kinds[sample]), f"top cluster, {method.__name__}": largest_share(top)}
        found.append(line | {"as even": line["ours"] >= line["paper"]})
    table = pd.DataFrame(found)
    print(table.groupby(["shape", "distance"], sort=False).mean().round(2).to_string())
    print(f"The least ratio of ours to the paper's is {(table['ours'] / table['paper']).min():.2f}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=3)
    main(**vars(parser.parse_args()))
