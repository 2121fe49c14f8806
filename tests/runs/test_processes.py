"""Real processes, on gloo and over loopback: sharing the work, failing together, and being killed."""

import json
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import sklearn.cluster

from kmeans_lit import KMeansModule
from kmeans_lit.cli import main
from tests.processes import TRAIN, finish, wait_for
from tests.support import blobs, brute_force, inertia, train

ROWS = blobs(7001, 5, 12, spread=4)[0]  # 7001 is prime
OPTIONS = ["k=10", "data.path=rows.npy", "data.batch_size=500", "model.sample_size=100"]
SCORES = ("inertia", "calinski_harabasz", "davies_bouldin", "silhouette")


@pytest.fixture(autouse=True)
def _beside_the_rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("rows.npy", ROWS)


def alone(out, algorithm="minibatch", **options):
    data, model = {"path": "rows.npy", "batch_size": 500}, {"sample_size": 100, "algorithm": algorithm}
    return train(Path(out), data, model, k=10, **options)


def assert_like_one_process(folder, algorithm):
    one, many = alone(f"alone-{algorithm}", algorithm), json.loads(Path(folder, "summary.json").read_text())
    assert [many[score] for score in SCORES] == pytest.approx([one[score] for score in SCORES], rel=1e-6)
    assert (many["sizes"], many["representatives"]) == (one["sizes"], one["representatives"])
    for name in ("centers.npy", "distances.npy"):
        assert Path(folder, name).read_bytes() == Path(f"alone-{algorithm}", name).read_bytes()
    labels = brute_force(ROWS, np.load(Path(folder, "centers.npy")))[0]
    np.testing.assert_array_equal(np.load(Path(folder, "labels.npy")), labels)


@pytest.mark.parametrize("launch", ["2", "3", "two torchrun nodes"])
def test_any_number_of_processes_gives_one_answer(start, port, launch):
    arguments = [TRAIN, "-m", *OPTIONS, "model.algorithm=lloyd,minibatch", "out=many"]
    if launch.isdigit():
        finish(start(*arguments, f"trainer.devices={launch}"))
    else:
        torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
        arguments.append("trainer.num_nodes=2")
        for node in [start(*torchrun, f"--node-rank={rank}", *arguments) for rank in (0, 1)]:
            finish(node)
    for algorithm in ("lloyd", "minibatch"):
        assert_like_one_process(next(Path("many").glob(f"*{algorithm}")), algorithm)


def test_routed_mini_batches_give_the_same_bits_on_any_number_of_processes(start):
    """Rows near a plane of 12 dimensions are searched in a subspace, and have no clusters to hold the centers still."""
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((12_001, 12)) @ rng.standard_normal((12, 256)) + rng.normal(0, 0.3, (12_001, 256))
    rows[::3000] *= 50
    np.save("wide.npy", rows.astype(np.float32))
    options = ["k=1024", "data.path=wide.npy", "data.holdout=0.1", "model.sample_size=3000", "trainer.max_epochs=3"]
    options += ["model.tree=[30,5]", "results.sample=2000", "data.scale=standard", "logger=none"]
    in_chunks = "import kmeans_lit.data.first_read as f; f.CHUNK_CELLS = 2**18\n"
    Path("chunked.py").write_text(in_chunks + TRAIN.read_text())
    for devices in (1, 3):
        finish(start(Path("chunked.py").absolute(), *options, f"trainer.devices={devices}", f"out={devices}"))
    for name in ("centers", "labels", "tree", "sample"):
        assert Path(f"1/{name}.npy").read_bytes() == Path(f"3/{name}.npy").read_bytes()


def test_few_rows_no_rows_and_a_mistake_that_one_process_meets(start):
    np.save("five.npy", [[0.0], [0.1], [9], [9.1], [0.2]])
    np.save("nan.npy", [[0.0], [1], [2], [np.nan]])
    np.save("one.npy", [[1.0]])
    arguments = "k=1,2", "data.path=five.npy,nan.npy,one.npy", "data.batch_size=1", "trainer.devices=2", "out=out"
    output = finish(start(TRAIN, "-m", *arguments), succeeds=False)
    assert "3 of 6 jobs failed" in output and "nan.npy, row 3, column 0" in output and "Traceback" not in output
    labels = np.load("out/k-2_data.path-five.npy/labels.npy")
    assert (labels == labels[0]).tolist() == [True, True, False, False, True]
    assert json.loads(Path("out/k-1_data.path-one.npy/summary.json").read_text())["sizes"] == [1]


def test_sigterm_on_two_processes_saves_and_one_process_goes_on(start):
    process = start(TRAIN, *OPTIONS, "trainer.devices=2", "checkpoint.every_steps=1", "out=out")
    wait_for(process, "out/checkpoints/*.ckpt")
    os.kill(process.pid, signal.SIGTERM)
    output = finish(process, succeeds=False)
    assert "resume=true" in output and "Traceback" not in output and not Path("out/summary.json").exists()
    alone("out", resume=True)
    assert_like_one_process("out", "minibatch")


STREAMED = "import sys, kmeans_lit.cli as cli, kmeans_lit.data.loader as d; d.KEPT_BYTES = 0; sys.exit(cli.main())"


@pytest.mark.skipif(sys.platform != "linux", reason="only there can a worker tell who sent a signal")
def test_sigterm_to_the_workers_too_still_saves(start):
    process = start("-c", STREAMED, "train", *OPTIONS, "data.workers=1", "checkpoint.every_steps=3", "out=out")
    wait_for(process, "out/checkpoints/*.ckpt")
    os.killpg(process.pid, signal.SIGTERM)
    output = finish(process, succeeds=False)
    assert "resume=true" in output and "Traceback" not in output


SIGNALLED_AT_BIRTH = """
import os, signal, kmeans_lit.data.loader as loader

def begin(worker, rest=loader._outlive_signals):
    os.killpg(0, signal.SIGTERM)
    rest(worker)

loader._outlive_signals = begin
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only there can a worker tell who sent a signal")
def test_sigterm_to_a_worker_that_is_just_starting_still_saves(start):
    code = SIGNALLED_AT_BIRTH + STREAMED
    output = finish(start("-c", code, "train", *OPTIONS, "data.workers=1", "out=out"), succeeds=False)
    assert "resume=true" in output and "Traceback" not in output
    assert list(Path("out/checkpoints").glob("*.ckpt"))


@pytest.mark.skipif(sys.platform != "linux", reason="finds the child in /proc")
@pytest.mark.parametrize("victim", ["parent", "child"])
def test_the_death_of_one_process_ends_the_other(start, victim):
    process = start(TRAIN, *OPTIONS, "trainer.devices=2", "checkpoint.every_steps=1", "out=out")
    wait_for(process, "out/checkpoints/*.ckpt")
    child = int(Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()[0])
    os.kill(process.pid if victim == "parent" else child, signal.SIGKILL)
    finish(process, succeeds=False)
    assert not Path("out/summary.json").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="finds the worker in /proc")
def test_a_killed_worker_is_a_message(start):
    process = start("-c", STREAMED, "train", *OPTIONS, "data.workers=1", "checkpoint.every_steps=1", "out=out")
    wait_for(process, "out/checkpoints/*.ckpt")
    os.kill(int(Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()[-1]), signal.SIGKILL)
    output = finish(process, succeeds=False)
    assert "Error: A loader worker was killed" in output and "Traceback" not in output


DIES_WHILE_SENDING = """
import multiprocessing.reduction, os, signal, time

def die(connection, *_):
    connection.close()
    time.sleep(1)
    os.kill(os.getpid(), signal.SIGKILL)

multiprocessing.reduction.send_handle = die
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the worker inherits the patch by a fork")
def test_a_worker_that_hangs_up_before_it_is_seen_to_die_is_the_same_message(start):
    process = start("-c", DIES_WHILE_SENDING + STREAMED, "train", *OPTIONS, "data.workers=1", "out=out")
    output = finish(process, succeeds=False)
    assert "Error: A loader worker was killed" in output and "Traceback" not in output


KILLED = """
import os, signal, sys, kmeans_lit.cli

call, name, once = sys.argv[1:4]

def kill(event, arguments):
    if event == call and name in str(arguments) and os.path.exists(f"out/{once}"):
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(kill)
kmeans_lit.cli.main(sys.argv[4:])
"""


@pytest.mark.parametrize(
    ("call", "name", "once"),
    [
        ("open", "writing", "checkpoints/.kmeans-lit-writing"),
        ("os.link", "17.ckpt", "."),
        ("os.remove", "writing", "checkpoints/step-000000000017.ckpt"),
        ("open", "distances.npy", ".kmeans-lit/staging/summary.json"),
        ("os.link", "centers.npy", "labels.npy"),
    ],
)
def test_a_run_killed_before_any_call_resumes_to_the_same_bits(start, call, name, once):
    arguments = "train", *OPTIONS, "checkpoint.every_steps=1", "out=out"
    process = start("-c", KILLED, call, name, once, *arguments)
    finish(process, succeeds=False)
    assert process.returncode == -signal.SIGKILL
    assert main([*arguments[:-2], "out=out", "resume=true"]) == 0
    alone("whole")
    assert Path("out/centers.npy").read_bytes() == Path("whole/centers.npy").read_bytes()
    assert [path.name for path in Path("out/.kmeans-lit").iterdir()] == ["written"]


def test_two_processes_write_a_deleted_result_again(start):
    alone("out")
    before = Path("out/labels.npy").read_bytes()
    Path("out/labels.npy").unlink()
    finish(start(TRAIN, *OPTIONS, "trainer.devices=2", "out=out", "resume=true"))
    assert Path("out/labels.npy").read_bytes() == before


STOCK_DDP = """
import lightning, numpy, torch
from kmeans_lit import KMeansDataModule, KMeansModule

rows = torch.from_numpy(numpy.load("rows.npy"))
for name, data in {"loader": torch.utils.data.DataLoader(rows[:7000], 250), "module": KMeansDataModule(rows)}.items():
    module = KMeansModule(10, "lloyd", init=rows[::701])
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=100, default_root_dir=name)
    trainer.fit(module, data)
    numpy.save(f"{name}-{trainer.global_rank}.npy", module.centers)
"""


def test_a_stock_ddp_trainer(start):
    Path("user.py").write_text(STOCK_DDP)
    finish(start("user.py"))
    for name, rows in (("loader", ROWS[:7000]), ("module", ROWS)):
        centers = np.load(f"{name}-0.npy")
        np.testing.assert_array_equal(np.load(f"{name}-1.npy"), centers)
        np.testing.assert_array_equal(
            KMeansModule.load_from_checkpoint(next(Path(name).rglob("*.ckpt"))).centers, centers
        )
        assert inertia(rows, centers) == pytest.approx(sklearn.cluster.KMeans(10, init=ROWS[::701]).fit(rows).inertia_)


ESTIMATOR = """
import numpy
from kmeans_lit import KMeans

if __name__ == "__main__":
    rows = numpy.load("rows.npy")
    print(*(KMeans(10, devices=devices, sample_size=100, random_state=0).fit(rows).inertia_ for devices in (1, 2)))
"""


def test_the_estimator_on_two_devices_is_as_silent(start, port, monkeypatch):
    monkeypatch.setenv("MASTER_PORT", str(port))  # Lightning's choice would lie free while the processes start
    Path("user.py").write_text(ESTIMATOR)
    one, two = map(float, finish(start("user.py")).split())
    assert two == pytest.approx(one, rel=1e-6) and sorted(Path().iterdir()) == [Path("rows.npy"), Path("user.py")]
