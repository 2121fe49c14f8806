"""What users hand to the module or the estimator in place of a tensor."""

import io
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kmeans_lit.config import DataConfig, names_a_checkpoint
from kmeans_lit.core.batch import Batch, as_tensor
from kmeans_lit.core.init.seeding import SEEDINGS
from kmeans_lit.core.model import Model
from kmeans_lit.data.preparing import open_dataset
from kmeans_lit.errors import UserError
from kmeans_lit.io.remote import locate
from kmeans_lit.kernels.sparse import dense


def read_init(init: Any) -> str | Tensor:
    """Return the name of a seeding, or K x D float64 centers from an array or a file."""
    if isinstance(init, str) and init in SEEDINGS:
        return init
    try:
        values = np.load(io.BytesIO(locate(init).read_bytes())) if isinstance(init, str | os.PathLike) else init
        centers = dense(as_tensor(values)).cpu().to(torch.float64, copy=True)
    except UserError:
        raise
    except (OSError, EOFError, TypeError, ValueError) as error:
        raise UserError(
            f"model.init must be k-means++, random, a .npy file of centers or a model.ckpt: {error}"
        ) from None
    return centers[:, None] if centers.ndim == 1 else centers


def checkpoint_named(init: Any) -> Path | None:
    """Return where the model is, if `init` names one."""
    return locate(init) if names_a_checkpoint(init) else None


def classes_in(batch: Any, rows: int) -> Tensor | None:
    """Return the y of an (x, y) batch, if it is a whole number for each row, as codes from 0 up: -1 may be a class."""
    y = batch[1] if isinstance(batch, tuple | list) and len(batch) > 1 else None
    if not isinstance(y, Tensor | np.ndarray) or y.shape not in ((rows,), (rows, 1)):
        return None
    y = as_tensor(y).cpu().flatten()
    return 2 * y.long().abs() + (y < 0) if (y == y.long()).all() else None


def read_rows(rows: Any, model: Model) -> Batch:
    """Read a tensor, an array or a list, or a frame's columns by name, as the rows that `model` takes."""
    if hasattr(rows, "columns") or (model.preparation is not None and model.preparation.changes_rows):
        features = open_dataset(rows, DataConfig(), model).source.features
        rows = features.read(np.array([0]), np.array([features.shape[0]]))
    return Batch.of(np.array(rows) if isinstance(rows, list) else rows)
