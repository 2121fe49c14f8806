"""What each of several processes says, and the status that it ends with."""

import signal

import pytest

from kmeans_lit.errors import Interrupted, UserError
from kmeans_lit.parallel import ranks


@pytest.fixture
def waits(monkeypatch):
    seconds = []
    monkeypatch.setattr("kmeans_lit.cli._give_way", seconds.append)
    return seconds


@pytest.mark.parametrize("variable", ["LOCAL_RANK", "SLURM_LOCALID"])
@pytest.mark.parametrize("error", [UserError("no"), OSError("full"), Interrupted()])
def test_a_later_rank_gives_way_and_fails(variable, error, cli, recorded, failures, waits, monkeypatch):
    for name, value in {variable: "1", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2"}.items():
        monkeypatch.setenv(name, value)
    failures[4] = error
    result, interrupted = cli("train", "out=a"), isinstance(error, Interrupted)
    assert result.status == (128 + signal.SIGINT if interrupted else 1)
    assert len(waits) == 1
    assert bool(result.err) != interrupted


@pytest.mark.parametrize(("words", "lost"), [("[pair.cc:547] Connection closed by peer", True), ("a bug", False)])
def test_only_a_lost_peer_gets_one_line(words, lost, cli, recorded, failures, monkeypatch, capsys):
    def exit_now(status):
        raise SystemExit(status)

    monkeypatch.setattr(ranks, "joined", lambda: True)
    monkeypatch.setattr("os._exit", exit_now)
    failures[4] = RuntimeError(words)
    with pytest.raises(SystemExit, match="1"):
        cli("train", "out=a")
    assert (capsys.readouterr().err.count("\n") == 1) == lost
