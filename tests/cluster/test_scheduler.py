"""Real processes under a stand-in for SLURM: signals, requeues, deaths and long waits."""

import fcntl
import json
import os
import signal
import time
from pathlib import Path

import pytest

from kmeans_lit import KMeans
from kmeans_lit.cli import main
from kmeans_lit.parallel import ranks
from tests.processes import ROOT, TRAIN, finish, wait_for

MEDDLE = ROOT / "tests/cluster/meddling.py"
OPTIONS = ["k=10", "data.path=rows.npy", "data.batch_size=500", "model.sample_size=100", "model.algorithm=lloyd"]
OPTIONS += ["trainer.max_epochs=3", "logger=none"]
RUN = ["train", *OPTIONS, "out=out", "resume=true"]
STEP, SEEDING = "kmeans_lit.core.lloyd.Lloyd.update", "kmeans_lit.core.init.start._seed_and_search"
LABELLING, WRITING = "kmeans_lit.runs.results.label_files.RowFiles.update", "kmeans_lit.runs.results.plan.write_centers"
OPENING = "kmeans_lit.runs.jobs._open"
MEETINGS = ["torch.distributed.init_process_group", "kmeans_lit.parallel.lifeline.hold"]
# Work returns to Python now and then. One long sleep would miss a signal that comes just as it begins.
WORK = "for _ in range(2500): time.sleep(0.1)"
# Then it breaks no wait of the main thread's, as happens after a suspension, or when it comes just before the wait.
TO_ANOTHER_THREAD = "__import__('threading').Timer(1, signal.raise_signal, [signal.SIGTERM]).start()"
ALONE = f"open('alone', 'w').close()\n{WORK}"


def signalling(name, when="call == 6"):
    return f"if {when}: signal.raise_signal(signal.{name})"


def fail(tasks):
    output = "".join(finish(task, succeeds=False) for task in tasks)
    assert "Traceback" not in output
    return output


@pytest.fixture(scope="module")
def uninterrupted():
    """The centers of a whole run, by its number of tasks."""
    return {}


@pytest.mark.parametrize(
    ("tasks", "name", "when"),
    [
        (1, "SIGUSR1", "call == 6"),
        (1, "SIGTERM", "call == 6"),
        (2, "SIGUSR1", "call == 6"),
        (2, "SIGUSR1", "call == 6 and rank == 1"),
        (2, "SIGTERM", "call == 6"),
    ],
)
def test_a_signal_saves_and_the_job_resumes_to_the_same_bits(srun, job, uninterrupted, tasks, name, when):
    stopped = srun(tasks, MEDDLE, STEP, signalling(name, when), *RUN)
    fail(stopped)
    assert {task.returncode for task in stopped} == {130}
    assert job() == (["requeue 77"] if name == "SIGUSR1" else [])
    assert [file.name for file in Path("out/checkpoints").iterdir()] == ["step-000000000007.ckpt"]
    for task in srun(tasks, TRAIN, *RUN[1:]):
        finish(task)
    if tasks not in uninterrupted:
        for task in srun(tasks, TRAIN, *OPTIONS, "out=whole"):
            finish(task)
        uninterrupted[tasks] = Path("whole/centers.npy").read_bytes()
    assert Path("out/centers.npy").read_bytes() == uninterrupted[tasks]


def test_a_sweep_on_two_devices_in_an_array_is_requeued_once(start, job, monkeypatch):
    monkeypatch.setenv("SLURM_ARRAY_JOB_ID", "70")
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "3")
    sweep = "train", "-m", *RUN[1:], "k=9,10", "trainer.devices=2"
    output = fail([start(MEDDLE, STEP, signalling("SIGUSR1", "call == 6"), *sweep)])
    assert job() == ["requeue 70_3"] and output.count("Requeueing job 70_3") == 1
    assert [path.name for path in Path("out").glob("k-*")] == ["k-9"]
    finish(start(TRAIN, *sweep[1:]))
    assert [entry["error"] for entry in json.loads(Path("out/sweep.json").read_text())["jobs"]] == [None, None]


def test_predict_is_requeued_by_the_first_task_and_starts_over(srun, job):
    assert main(["train", *OPTIONS, "out=model"]) == 0
    predict = "predict", "ckpt=model/model.ckpt", "data.path=rows.npy", "out=out"
    fail(srun(2, MEDDLE, LABELLING, signalling("SIGUSR1", "True"), *predict))
    assert job() == ["requeue 77"]
    assert main(list(predict)) == 0
    assert Path("out/labels.npy").read_bytes() == Path("model/labels.npy").read_bytes()


@pytest.mark.parametrize(
    ("code", "arguments", "variables", "calls", "words"),
    [
        ("; signal.raise_signal(signal.SIGTERM)", RUN, {}, [], "resume=true"),
        ("", RUN[:-2], {}, [], "not requeued, since without out="),
        ("", RUN, {"SLURM_JOB_ID": None}, [], "resume=true"),
        ("", RUN, {"SCONTROL_REFUSES": "Disabled"}, ["requeue 77"], "did not requeue job 77: Disabled"),
        ("", RUN, {"PATH": "nowhere"}, [], "Cannot run scontrol"),
    ],
    ids=["cancelled", "no out", "no job", "refused", "no scontrol"],
)
def test_a_job_that_is_not_requeued_still_saves(start, job, monkeypatch, code, arguments, variables, calls, words):
    for name, value in variables.items():
        monkeypatch.delenv(name) if value is None else monkeypatch.setenv(name, value)
    assert words in fail([start(MEDDLE, STEP, signalling("SIGUSR1") + code, *arguments)])
    assert job() == calls and list(Path().rglob("step-*.ckpt"))


@pytest.mark.parametrize(("place", "when", "calls"), [(SEEDING, "True", []), (STEP, "call == 6", ["requeue 77"])])
def test_a_requeued_job_is_requeued_again_only_if_it_got_further(start, job, monkeypatch, place, when, calls):
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    output = fail([start(MEDDLE, place, signalling("SIGUSR1", when), *RUN)])
    assert job() == calls and ("Give it more time" in output) == (not calls)


def test_a_requeue_that_kills_scontrol_with_the_job_is_no_failure(job, monkeypatch):
    monkeypatch.setenv("SCONTROL_IS_KILLED", "1")
    ranks.requeue()
    assert job() == ["requeue 77"]


@pytest.mark.parametrize(
    ("place", "victim", "name"),
    [
        (SEEDING, 0, "SIGTERM"),
        (SEEDING, 1, "SIGTERM"),
        (SEEDING, 1, "SIGUSR1"),
        (WRITING, 0, "SIGUSR1"),
        (WRITING, 1, "SIGINT"),
        (WRITING, 1, "SIGKILL"),
    ],
)
def test_a_signal_to_one_ends_both_while_the_leader_works_alone(srun, job, place, victim, name):
    tasks = srun(2, MEDDLE, place, ALONE, *RUN)
    wait_for(tasks[0], "alone")
    began = time.monotonic()
    os.kill(tasks[victim].pid, getattr(signal, name))
    fail(tasks)
    assert time.monotonic() - began < 100  # the leader would have needed 250
    assert job() == (["requeue 77"] if (victim, name) == (0, "SIGUSR1") else [])
    assert not Path("out/summary.json").exists()


def test_a_signal_that_does_not_break_the_wait_for_the_leader_still_ends_both(srun):
    code = f"if rank: {TO_ANOTHER_THREAD}\nelse:\n {WORK}\n open('worked', 'w').close()"
    assert "Interrupted" in fail(srun(2, MEDDLE, "kmeans_lit.core.fitter.choose_centers", code, *RUN))
    assert not Path("worked").exists()


def late_for(srun, meeting, until, *options):
    """Start two tasks, and return them once the first waits for the second, which runs the code `until` first."""
    code = f"task = os.environ['SLURM_PROCID']; open(f'task-{{task}}', 'w').close()\nif task == '1':\n {until}"
    tasks = srun(2, MEDDLE, meeting, code, *RUN, *options)
    for number, task in enumerate(tasks):
        wait_for(task, f"task-{number}")
    time.sleep(1)
    return tasks


@pytest.mark.parametrize("meeting", MEETINGS)
@pytest.mark.parametrize(("name", "calls"), [("SIGUSR1", ["requeue 77"]), ("SIGTERM", [])])
def test_a_signal_ends_a_leader_whose_peer_is_late_for_the_start(srun, job, meeting, name, calls):
    tasks = late_for(srun, meeting, WORK)
    for task in tasks:
        os.kill(task.pid, getattr(signal, name))
    assert "Interrupted" in fail(tasks)
    assert tasks[0].returncode == 130 and job() == calls


def test_a_signal_before_the_meeting_skips_pythons_exit_in_which_a_peer_could_arrive(srun):
    code = f"import atexit; atexit.register(open, 'exited', 'w'); {TO_ANOTHER_THREAD}; time.sleep(250)"
    tasks = srun(2, MEDDLE, MEETINGS[0], code, *RUN, fresh=True)
    fail(tasks)
    assert [task.returncode for task in tasks] == [130, 130] and not Path("exited").exists()


@pytest.mark.parametrize("meeting", MEETINGS)
def test_a_peer_that_dies_before_the_start_is_a_message(srun, meeting):
    output = fail(late_for(srun, meeting, "os._exit(1)", "+trainer.timeout=12"))
    assert output.count("Error: The processes of this run did not meet") == 1


def test_a_peer_that_has_given_its_address_and_then_ended_is_a_message(srun):
    code = f"""if os.environ['SLURM_PROCID'] == '1': {TO_ANOTHER_THREAD}
else:  # Gloo may wait five times the timeout, so this meeting gets a short one
 import datetime, kmeans_lit.lightning.processes as signals
 signals.patient_group = lambda _, group=signals.patient_group, short=datetime.timedelta(seconds=1): group(short)
 while not os.path.exists('gone'): time.sleep(0.05)"""
    leader, peer = srun(2, MEDDLE, MEETINGS[1], code, *RUN)
    finish(peer, succeeds=False)
    Path("gone").touch()
    assert "Error: The processes of this run did not meet" in fail([leader])


def test_a_warning_to_a_follower_alone_before_the_job_saves_and_requeues(srun, job):
    code = "from kmeans_lit.parallel import stopping; stopping.REQUEUE_SECONDS = 250\n"
    code += signalling("SIGUSR1", "os.environ['SLURM_PROCID'] == '1'") + "; stopping.REQUEUE_SECONDS = 3"
    fail(srun(2, MEDDLE, "kmeans_lit.cli.commands._run_once", code, *RUN))
    assert job() == ["requeue 77"] and list(Path("out/checkpoints").iterdir())


def test_a_signal_ends_the_wait_for_another_process_to_fill_the_cache(start):
    Path("rows.csv").write_text("a,b\n" + "1,2\n3,4\n5,7\n" * 9)
    cached = "import kmeans_lit.io.tables as storage; storage.SMALL_FILE_BYTES = 0"
    arguments = "train", "k=2", "data.path=rows.csv", "data.cache_dir=cache"
    finish(start(MEDDLE, OPENING, cached, *arguments))
    with next(Path("cache").glob("*/writer")).open() as writer:
        fcntl.flock(writer, fcntl.LOCK_EX)
        assert "Interrupted" in fail([start(MEDDLE, OPENING, f"{cached}; {TO_ANOTHER_THREAD}", *arguments)])


# Lightning's exit handler for NCCL waits for the peers, which Gloo's lack of one would hide.
WAITS_AT_EXIT = "import atexit; atexit.register(time.sleep, 1000); "


@pytest.mark.parametrize(
    ("place", "code", "words"),
    [
        (SEEDING, "raise MemoryError('planted')", "planted"),
        (SEEDING, "from kmeans_lit.errors import UserError; raise UserError('planted')", "Error: planted"),
        (WRITING, "raise OSError(28, 'planted')", "Cannot write to out: planted"),
        (LABELLING, "1 / (1 - rank)", "ZeroDivisionError"),
        (WRITING, "signal.raise_signal(signal.SIGTERM)", "Interrupted"),
    ],
)
def test_an_error_in_one_ends_both_without_exit_handlers(srun, place, code, words):
    assert words in "".join(finish(task, False) for task in srun(2, MEDDLE, place, WAITS_AT_EXIT + code, *RUN))


@pytest.mark.parametrize("place", [SEEDING, WRITING])
def test_a_leader_may_work_alone_for_longer_than_the_timeout(srun, place):
    for task in srun(2, MEDDLE, place, "time.sleep(14)", *RUN, "+trainer.timeout=12"):
        finish(task)


def test_a_step_that_outlasts_the_timeout_ends_the_job(srun):
    tasks = srun(2, MEDDLE, STEP, "time.sleep(250 * rank)", *RUN, "+trainer.timeout=12")
    assert "12000ms" in finish(tasks[0], succeeds=False)
    finish(tasks[1], succeeds=False)


def test_the_leaders_clock_ends_all_at_one_step(srun):
    for task in srun(2, TRAIN, *RUN[1:], "trainer.max_time=0.000001"):
        finish(task)
    assert json.loads(Path("out/summary.json").read_text())["stopped"] == "max_time"


@pytest.mark.parametrize(
    "variables",
    [{}, {"STEP_ID": 0, "STEP_NUM_TASKS": 1}, {"STEP_ID": 0, "STEP_NUM_TASKS": 4, "PTY_PORT": 1, "JOB_NAME": "bash"}],
    ids=["sbatch", "one task", "a shell"],
)
def test_slurms_variables_start_no_other_processes_and_hide_none(start, job, monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    finish(start(MEDDLE, STEP, "open(f'rank-{rank}', 'w').close()", "train", *OPTIONS, "trainer.devices=2"))
    assert sorted(path.name for path in Path().glob("rank-*")) == ["rank-0", "rank-1"]
    assert len(list(Path("runs").glob("*/summary.json"))) == 1


def test_slurms_variables_and_lightnings_own_checkpoints_change_nothing(job, monkeypatch):
    def results(out):
        assert main(["train", *OPTIONS, f"out={out}"]) == 0
        assert main(["predict", f"ckpt={out}/model.ckpt", "data.path=rows.npy", f"out={out}/new"]) == 0
        fitted = KMeans(2, devices="auto", random_state=0).fit([[0], [1], [5]])
        return Path(out, "centers.npy").read_bytes(), Path(out, "new/labels.npy").read_bytes(), fitted.inertia_

    Path("a").mkdir()
    for folder in (".", "a"):
        Path(folder, "hpc_ckpt_1.ckpt").write_text("another program's")
    within = results("a")
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)
    assert within == results("b")


@pytest.mark.parametrize("devices", [1, 4])
def test_tasks_that_do_not_match_the_devices_are_refused(job, monkeypatch, capsys, devices):
    monkeypatch.setenv("SLURM_STEP_ID", "0")
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    assert main([*RUN, f"trainer.devices={devices}"]) == 1
    assert f"srun started 2 tasks, which do not match trainer.devices={devices}" in capsys.readouterr().err
    assert not Path("out").exists()
