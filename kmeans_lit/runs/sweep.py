"""A sweep's folder: whether it may be used, and the four files that sum up its jobs."""

import json
from contextlib import suppress
from functools import partial
from json import JSONDecodeError
from pathlib import Path
from typing import Any

from kmeans_lit.errors import UserError
from kmeans_lit.io.remote import Url, locate
from kmeans_lit.report.ranking import Group, JobResult, Ranking
from kmeans_lit.report.snapshot import Snapshot
from kmeans_lit.runs.folder import JOB_FOLDERS, Folder, writing_to
from kmeans_lit.runs.folder.bucket import folder_at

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


def publish_sweep(folder: Folder, ranking: Ranking) -> None:
    inputs = map(locate, {file for job in ranking.jobs for file in job.files})
    folder.protect(file for file in inputs if isinstance(file, Url) or file.exists())
    with folder.staging() as staging, writing_to(folder.path):
        folder.stage(SWEEP_FILES)
        write_sweep(folder.path, ranking, staging)
        folder.publish(SWEEP_FILES)


def write_sweep(out: Path, ranking: Ranking, staging: Path) -> None:
    """Sum up the jobs in `out`, in files that the caller will move there from `staging`."""
    # These take a second to import, which a command that is refused should not wait for.
    import pyarrow as pa

    from kmeans_lit.report.csv_files import write_table_csv
    from kmeans_lit.report.figures import curves_figure, png
    from kmeans_lit.report.page import render_page

    # Every cell is text, since an option's values may differ in type.
    rows = [{key: _encoded(cell).decode() for key, cell in _record(ranking, job).items()} for job in ranking.jobs]
    write_table_csv(staging / "sweep.csv", [pa.Table.from_pylist(rows)])
    (staging / "sweep.png").write_bytes(png(curves_figure(ranking)))
    (staging / "report.html").write_bytes(_encoded(render_page(ranking, partial(_snapshot, out))))
    (staging / "sweep.json").write_bytes(_encoded(_document(out, ranking)))


def _snapshot(out: Path, job: JobResult) -> Snapshot | None:
    if snapshot := Snapshot.load(out / job.name):
        return snapshot
    from kmeans_lit.checkpoint import format_1  # imports torch, which a parallel sweep's own process does without

    return format_1.load_snapshot(out / job.name, job.summary)


def _encoded(value: object) -> bytes:
    """Escape what UTF-8 cannot hold, as a path may have."""
    return b"" if value is None else str(value).encode(errors="backslashreplace")


def _record(ranking: Ranking, job: JobResult) -> dict[str, Any]:
    figures = {name: job.summary.get(name) for name in [*ranking.scores, "silhouette_rows", "epochs", "seconds"]}
    return {"k": job.k, "seed": job.seed, **job.options, **figures, "folder": job.name, "error": job.error}


def _document(out: Path, ranking: Ranking) -> str:
    def choice(group: Group) -> dict[str, Any]:
        best = group.best(ranking.score)
        checkpoint = str(out / best.best_job(ranking.score).name / "model.ckpt") if best else None
        ties = [tie.k for tie in group.ties(ranking.score)]
        none = group.finds_no_clusters(ranking.score)
        return {"best_k": best.k if best else None, "ties": ties, "checkpoint": checkpoint, "no_clusters": none}

    groups = [
        {
            "basis": group.settings[0].jobs[0].summary["basis"],
            **choice(group),
            "settings": [
                {"k": setting.k, **setting.jobs[0].options, "seeds": [job.seed for job in setting.jobs]}
                | {score: setting.spread(score) for score in ranking.scores}
                for setting in group.settings
            ],
        }
        for group in ranking.groups
    ]
    document = {
        "score": ranking.score,
        **choice(Group([]) if ranking.differences else ranking.groups[0]),
        "notes": ranking.notes,
        "jobs": [_record(ranking, job) for job in ranking.jobs],
        "groups": groups,
    }
    return json.dumps(document, indent=2, ensure_ascii=False, allow_nan=False) + "\n"
