"""What each feature costs through the estimator, the module on a plain DataLoader, and the command on a .npy.

python scripts/benchmarks/interfaces.py [small] [large] [contexts] [--folder DIR]

All run in this process, the second time that they are asked for, so imports and compiling are left out.
"""

import contextlib
import io
import itertools
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import lightning
import numpy as np
import scale
import scipy.sparse
import torch
import workloads
from torch.utils.data import DataLoader, StackDataset

from kmeans_lit import KMeans, KMeansModule, Quantizer, cli
from kmeans_lit.lightning.trainer import quiet_lightning

RUNS = itertools.count()


class Feature(NamedTuple):
    model: dict[str, Any] = {}  # noqa: RUF012
    change: Callable[[np.ndarray], Any] = np.asarray
    weighted: bool = False


def features(rows: int, k: int) -> dict[str, Feature]:
    return {
        "plain": Feature(),
        "cosine": Feature({"distance": "cosine"}),
        "weights": Feature(weighted=True),
        "float16": Feature(change=lambda values: values.astype(np.float16)),
        "float64": Feature(change=lambda values: values.astype(np.float64)),
        "an offset": Feature(change=lambda values: values + np.float32(100)),
        "sparse": Feature(change=lambda values: scipy.sparse.csr_array(values * (values > np.quantile(values, 0.97)))),
        "lloyd": Feature({"algorithm": "lloyd", "tol": 1e-2}),
        "bounds": Feature({"min_size": int(0.8 * rows / k), "max_size": int(1.2 * rows / k)}),
        "2 levels": Feature({"levels": 2}),
        "8 parts": Feature({"parts": 8}),
    }


def seconds(work: Callable[[], Any]) -> float:
    began = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        work()
    return time.perf_counter() - began


def command(folder: Path, name: str, *options: str) -> Path:
    out = folder / f"out-{next(RUNS)}"
    cli.main([name, *options, f"out={out}"])
    return out


@quiet_lightning()
def fit_times(rows: Any, k: int, feature: Feature, folder: Path) -> list[float]:
    weights = np.random.default_rng(0).exponential(size=rows.shape[0]) if feature.weighted else None
    options = [f"k={k}", *(f"model.{name}={value}" for name, value in feature.model.items())]
    if weights is not None:
        np.save(folder / "weights.npy", weights)
        options.append(f"data.weight={folder / 'weights.npy'}")
    sparse = scipy.sparse.issparse(rows)
    (scipy.sparse.save_npz if sparse else np.save)(path := folder / f"rows.np{'z' if sparse else 'y'}", rows)
    estimator = Quantizer if feature.model.keys() & {"levels", "parts"} else KMeans

    def module() -> None:
        items = torch.from_numpy(rows) if weights is None else StackDataset(rows=rows, weights=weights)
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(max_epochs=-1, accelerator="cpu", enable_model_summary=False, **quiet)
        trainer.fit(KMeansModule(k, **feature.model), DataLoader(items, 8192, shuffle=True))

    return [
        seconds(lambda: estimator(k, random_state=0, **feature.model).fit(rows, sample_weight=weights)),
        np.nan if sparse or "min_size" in feature.model else seconds(module),  # which need a DataModule
        seconds(lambda: command(folder, "train", f"data.path={path}", *options)),
    ]


def use_times(rows: np.ndarray, k: int, distance: str, folder: Path) -> dict[str, list[float]]:
    np.save(path := folder / "rows.npy", rows)
    with contextlib.redirect_stdout(io.StringIO()):
        out = command(
            folder, "train", f"k={k}", f"data.path={path}", f"model.distance={distance}", "trainer.max_epochs=1"
        )
    module, tensor = KMeansModule.load_from_checkpoint(out / "model.ckpt"), torch.from_numpy(rows)
    model, given = KMeans(k, distance=distance), (f"ckpt={out / 'model.ckpt'}", f"data.path={path}")
    model.cluster_centers_ = module.centers.numpy().astype(np.float32)
    uses: dict[str, list] = {
        "predict": [lambda: model.predict(rows), lambda: module(tensor), lambda: command(folder, "predict", *given)],
        "5 nearest": [
            lambda: model.nearest(rows, 5),
            None,
            lambda: command(folder, "predict", *given, "results.nearest=5"),
        ],
        "transform": [lambda: model.transform(rows[: 2**27 // k])],
        "score": [lambda: model.score(rows)],
        "partial_fit": [
            lambda: [*map(KMeans(k, distance=distance).partial_fit, np.array_split(rows, 1 + len(rows) // 8192))]
        ],
    }
    return {f"{name}, {distance}": [seconds(way) if way else np.nan for way in ways] for name, ways in uses.items()}


def table(rows: np.ndarray, k: int, folder: Path, names: tuple[str, ...] = ()) -> None:
    print(f"\n{f'{len(rows):,} x {rows.shape[1]}, K={k}':28}{'estimator':>10}{'module':>10}{'command':>10}")

    def show(name: str, times: list[float]) -> None:
        print(f"{name:28}" + "".join(f"{'':10}" if np.isnan(one) else f"{one:10.3f}" for one in times), flush=True)

    few = rows[: max(8 * k, min(len(rows), 20_000))]
    for name, feature in features(len(rows), k).items():
        if name in names or not names:
            fit_times(feature.change(few), k, features(len(few), k)[name], folder)
            show(name, fit_times(feature.change(rows), k, feature, folder))
    for distance in ("euclidean",) if names else ("euclidean", "cosine"):
        use_times(few, k, distance, folder)
        for name, times in use_times(rows, k, distance, folder).items():
            show(name, times)


def small(folder: Path) -> None:
    table(workloads.mixture(3000, 16, 12), 10, folder)


def large(folder: Path) -> None:
    table(workloads.mixture(150_000, 256, 2000) / np.sqrt(np.arange(1, 257, dtype=np.float32)), 512, folder)


def contexts(folder: Path) -> None:
    for k in (256, 4096):
        table(workloads.contexts(), k, folder, ("plain",))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    scale.main(__doc__, small, large, contexts)
