"""What a sweep may write to its folder, beside the folders of its jobs."""

import json
from collections.abc import Iterable
from contextlib import suppress
from json import JSONDecodeError
from pathlib import Path

from kmeans_lit.errors import UserError
from kmeans_lit.io.remote.urls import Url
from kmeans_lit.report.ranking import Ranking
from kmeans_lit.runs.folder.bucket import folder_at
from kmeans_lit.runs.folder.local import JOB_FOLDERS, Folder, writing_to

SWEEP = "sweep.json"
SWEEP_FILES = ("sweep.csv", "sweep.png", "report.html", SWEEP)
_RUN_FILES = ("summary.json", "model.ckpt", "checkpoints/*.ckpt")


def sweep_folder(out: Path, resume: bool) -> Folder:
    """Refuse now what would otherwise be refused after the last job."""
    folder, finished = folder_at(out), False
    with suppress(OSError, JSONDecodeError, UnicodeError, TypeError):
        finished = {"best_k", "jobs", "groups"} <= set(json.loads((out / SWEEP).read_bytes()))
    if not resume and (finished or any(any(out.glob(f"{JOB_FOLDERS}/{name}")) for name in _RUN_FILES)):
        raise UserError(f"{out} holds a sweep. Add resume=true to go on with it, or choose another out.")
    if finished and not folder.has_ledger:
        folder.adopt(SWEEP_FILES, out / SWEEP)
    folder.require_free(SWEEP_FILES)
    return folder


def publish_sweep(folder: Folder, ranking: Ranking, inputs: Iterable[Path]) -> None:
    from kmeans_lit.report.sweep_files import write_sweep  # imports matplotlib

    folder.protect(file for file in inputs if isinstance(file, Url) or file.exists())
    with folder.staging() as staging, writing_to(folder.path):
        folder.stage(SWEEP_FILES)
        write_sweep(folder.path, ranking, staging)
        folder.publish(SWEEP_FILES)
