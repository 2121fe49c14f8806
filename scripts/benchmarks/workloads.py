"""The data that the benchmarks share. All of it is float32."""

import ast
import math
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path

import numpy as np
import scipy
import sklearn
from sklearn.datasets import load_sample_images


def pixels() -> np.ndarray:
    """The RGB values of scikit-learn's two sample photos."""
    return np.stack(load_sample_images().images).reshape(-1, 3).astype(np.float32) / 255


def patches() -> np.ndarray:
    """Every second 6 x 6 patch of the same photos."""
    photos = np.stack(load_sample_images().images).astype(np.float32) / 255
    windows = np.lib.stride_tricks.sliding_window_view(photos, (6, 6), axis=(1, 2))
    return windows.reshape(-1, 108)[::2].copy()


def tokens() -> np.ndarray:
    """GPT-2's token embeddings."""
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open

    with safe_open(hf_hub_download("openai-community/gpt2", "model.safetensors"), "np") as weights:
        return weights.get_tensor("wte.weight").astype(np.float32)


def contexts(rows: int = 250_000, window: int = 64) -> np.ndarray:
    """What the first three layers of all-MiniLM-L6-v2 make of each token in scikit-learn's and SciPy's docstrings."""
    if not (saved := Path("~/.cache/kmeans-lit-benchmarks", f"contexts-{rows}.npy").expanduser()).exists():
        import torch
        from transformers import AutoModel, AutoTokenizer

        name = "sentence-transformers/all-MiniLM-L6-v2"
        encode = partial(AutoTokenizer.from_pretrained(name).encode, add_special_tokens=False, verbose=False)
        stream = chain.from_iterable(map(encode, dict.fromkeys(_docstring_paragraphs())))
        windows = torch.tensor(list(islice(stream, math.ceil(rows / window) * window))).view(-1, window)
        encoder = AutoModel.from_pretrained(name, num_hidden_layers=3).requires_grad_(False)
        states = np.concatenate([encoder(batch).last_hidden_state.numpy() for batch in windows.split(64)])
        saved.parent.mkdir(parents=True, exist_ok=True)
        np.save(saved, states.reshape(-1, states.shape[-1])[:rows])
    return np.load(saved)


def _docstring_paragraphs() -> Iterator[str]:
    """Yield those of over 60 characters, less their words of mere punctuation."""
    files = [file for package in (sklearn, scipy) for file in sorted(Path(package.__file__).parent.rglob("*.py"))]
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_bytes())))
    documented = (node for node in nodes if type(node) in (ast.Module, ast.ClassDef, ast.FunctionDef))
    for docstring in filter(None, map(ast.get_docstring, documented)):
        texts = (" ".join(re.findall(r"\S*[^\W_]\S*", paragraph)) for paragraph in docstring.split("\n\n"))
        yield from (text for text in texts if len(text) > 60)


def mixture(rows: int, width: int, groups: int, seed: int = 0) -> np.ndarray:
    """Overlapping Gaussians of unequal sizes and spreads."""
    rng = np.random.default_rng(seed)
    means = rng.standard_normal((groups, width), np.float32)
    spreads = rng.uniform(0.5, 1.5, (groups, 1)).astype(np.float32)
    group = rng.choice(groups, rows, p=rng.dirichlet(np.full(groups, 2.0)))
    return means[group] + spreads[group] * rng.standard_normal((rows, width), np.float32)


def heavy_tails(rows: int, width: int) -> np.ndarray:
    """Student's t with four degrees of freedom, in columns of falling scale. It has no clusters to find."""
    values = np.random.default_rng(0).standard_t(4, (rows, width)) / np.sqrt(1 + np.arange(width))
    return values.astype(np.float32)


def exact_inertia(rows: np.ndarray, centers: np.ndarray) -> tuple[float, int]:
    """Return the inertia and the number of empty clusters, in float64, with no code of any library under test."""
    centers = centers.astype(np.float64)
    norms, total, used = (centers**2).sum(1), 0.0, np.zeros(len(centers), bool)
    for tile in np.array_split(rows, max(1, len(rows) * len(centers) // 2**22)):
        scores = tile @ (-2 * centers.T)
        labels = np.add(scores, norms, out=scores).argmin(1)
        total += ((tile - centers[labels]) ** 2).sum()
        used[labels] = True
    return float(total), int((~used).sum())


WORKLOADS: dict[str, tuple[Callable[[], np.ndarray], int]] = {
    "pixels": (pixels, 64),
    "patches": (patches, 256),
    "tokens": (tokens, 1024),
    "contexts": (contexts, 4096),
    "mixture": (lambda: mixture(200_000, 32, 500), 200),
    "heavy_tails": (lambda: heavy_tails(200_000, 20), 100),
    "gaussian": (lambda: np.random.default_rng(0).standard_normal((100_000, 256), np.float32), 1024),
    "large_k": (lambda: mixture(1_000_000, 64, 20_000), 16_384),
}
