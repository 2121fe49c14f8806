"""How often each score finds the K that was planted, and whether data without clusters is called so.

python scripts/benchmarks/choosing_k.py [--seed 0] [--data FOLDER]   # FOLDER has sipu/s1.data.gz and the like
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from segments import TABLES, customers
from sklearn.metrics import calinski_harabasz_score

from kmeans_lit import KMeans, KMeansDataModule
from kmeans_lit.core.evaluate.elbow import elbow_scores
from kmeans_lit.report.ranking import JobResult, Ranking

SIPU = {"s1": 15, "s3": 15, "a1": 20, "a3": 50, "unbalance": 8, "r15": 15, "birch1": 100}


def apart(rng, k, width, gap):
    """Return random centers, of which the closest two are `gap` apart, and no two more than five times that."""
    while True:
        centers = rng.uniform(size=(k, width))
        distances = np.linalg.norm(centers[:, None] - centers, axis=2)[np.triu_indices(k, 1)]
        if distances.max() < 5 * distances.min():
            return centers * gap / distances.min()


def blobs(rng, centers, sizes, spreads=1.0):
    labels = np.repeat(np.arange(len(centers)), sizes)
    noise = rng.normal(size=(len(labels), centers.shape[1]))
    return centers[labels] + noise * np.broadcast_to(spreads, len(centers))[labels, None]


def mixed(rng, number):
    k, shape = (4, 4, 3)[number % 3], list(TABLES.values())[number % 4]
    data = KMeansDataModule(customers(1000, rng.integers(2**32), *shape, k)[0], scale="auto").dataset()
    rows = data.source.features.read(np.array([0]), np.array([1000]))
    rows = rows - rows.mean(axis=0)
    return np.hstack([rows[:, span] / np.sqrt(rows[:, span].var(axis=0).sum()) for span in data.preparation.spans]), k


def unequal(rng, number):
    k = 2 + number % 8
    centers = apart(rng, k, rng.choice([2, 3, 5, 10]), 7)
    return blobs(rng, centers, rng.integers(40, 400, k), rng.uniform(0.5, 1.5, k)), k


def nested(rng, number):
    """Blobs in groups, which lie three times as far apart as the blobs of a group."""
    groups, each, width = 2 + number % 2, 2 + number % 3, rng.choice([2, 4, 8])
    centers = np.vstack([group + apart(rng, each, width, 8) for group in apart(rng, groups, width, 24 * each**0.5)])
    return blobs(rng, centers, 100), groups * each


def wide(rng, number):
    k, width = 3 + 2 * (number % 6), (64, 256, 768)[number % 3]
    return blobs(rng, rng.normal(scale=0.5, size=(k, width)), rng.integers(50, 150, k)), k


def unclustered(rng, number):
    width, rows = (2, 1, 3, 8, 100)[number % 5], (300, 2000)[number % 2]
    draw = (rng.standard_normal, rng.random, rng.standard_exponential)[number % 3]
    return draw((rows, width)) * rng.uniform(1, 1 + number % 4, width), 1


FAMILIES = {mixed: 12, unequal: 16, nested: 6, wide: 6, unclustered: 15}


def sets(seed, data=None, share=1.0):
    """Yield each set's family, rows and K. A `share` below 1 takes the first few of each family."""
    for place, (family, count) in enumerate(FAMILIES.items()):
        for number in range(round(share * count)):
            yield family.__name__, *family(np.random.default_rng([seed, place, number]), number)
    for name, k in SIPU.items():
        if data and (path := data / "sipu" / f"{name}.data.gz").exists():
            yield "SIPU", np.loadtxt(path), k


def job(rows, k, seed=0):
    """Fit with the estimator, and score as a sweep's job does."""
    labels = (fit := KMeans(k, random_state=seed).fit(rows)).labels_
    some = np.random.default_rng(0).permutation(len(rows))[:10_000]
    summary = elbow_scores(rows[some], torch.from_numpy(labels[some]), torch.ones(len(some), dtype=torch.float64))
    summary |= {"inertia": fit.inertia_, "calinski_harabasz": calinski_harabasz_score(rows, labels)}
    return JobResult(f"k-{k}", k, seed, {}, summary | {"silhouette_rows": len(some), "outliers": [], "basis": {}})


def choice(jobs, score="elbow"):
    """Return the K that a sweep of these jobs recommends, or 1 if it finds no clusters."""
    ranking = Ranking(jobs, score)
    return 1 if ranking.groups[0].finds_no_clusters(score) else ranking.best.k


def lists_of_k(k):
    return {
        "range": range(max(2, k - 8), max(9, k + 4)),
        "ending at K": range(max(2, k - 2), max(k, 3 if k > 1 else 4) + 1),
        "uneven": sorted({2, 4, 8, 16, 64, max(k, 2)}),
    }


def main(seed, data):
    found = []
    for family, rows, k in sets(seed, data):
        lists = lists_of_k(k)
        jobs = {tried: job(rows, tried, seed) for tried in set().union(*lists.values())}
        right = {f"elbow, {name}": choice([jobs[tried] for tried in ks]) == k for name, ks in lists.items()}
        right["Calinski-Harabasz, range"] = choice([jobs[tried] for tried in lists["range"]], "calinski_harabasz") == k
        found.append({"family": family, "sets": 1} | right)
    table = pd.DataFrame(found).groupby("family", sort=False).sum()
    table.loc["all with clusters"] = table.drop(index="unclustered").sum()
    print(table.to_string())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--data", type=Path)
    main(**vars(parser.parse_args()))
