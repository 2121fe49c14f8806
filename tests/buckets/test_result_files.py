"""The optional results, with `out` in a bucket."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.support import blobs


def test_members_are_added_to_a_finished_run_and_leave_with_its_centers(s3, command):
    np.save("rows.npy", blobs(300, 2, 4, spread=5)[0])
    out = f"{s3.bucket}/run"
    run = (
        "train",
        "k=9",
        "data.path=rows.npy",
        "model.algorithm=lloyd",
        "model.init=random",
        f"out={out}",
        "resume=true",
    )
    command(*run, "trainer.max_epochs=1")
    command(*run, "trainer.max_epochs=1", "results.members=true", "results.nearest=2")
    members = pq.read_table(pa.BufferReader(s3.get(f"{out}/members/part-00000.parquet")))
    assert members["cluster"].to_pylist() == sorted(s3.load(f"{out}/nearest.npy")[:, 0])
    assert "Removed members" in command(*run, "trainer.max_epochs=2")
    assert not [name for name in s3.names(out) if name.startswith(("members", "nearest"))]


def test_marks_in_a_bucket_serve_a_later_sample(s3, command):
    np.save("rows.npy", np.tile(np.eye(5), (4, 1)))
    run = "train", "k=2", "data.path=rows.npy", f"out={s3.bucket}/run", "resume=true"
    command(*run, "results.duplicates=0.9")
    command(*run, "results.sample=20")
    assert s3.load(f"{s3.bucket}/run/sample.npy").tolist() == [0, 1, 2, 3, 4]


def test_taken_codes_may_be_in_a_bucket(s3, command):
    rows = f"data.path={s3.save('rows.npy', np.arange(40.0).reshape(20, 2))}"
    command("train", "k=2", "model.levels=2", "results.unique=true", rows, f"out={s3.bucket}/day/0")
    for day, taken in enumerate(["0", "*"], 1):
        options = f"ckpt={s3.bucket}/day/0/model.ckpt", f"results.taken={s3.bucket}/day/{taken}/codes.npy"
        command("predict", rows, *options, f"out={s3.bucket}/day/{day}")
    assert len(np.unique(np.vstack([s3.load(f"{s3.bucket}/day/{day}/codes.npy") for day in range(3)]), axis=0)) == 60
