"""What a job says, and what it leaves of the process' settings."""

import logging
import sys
import warnings

import pytest

from kmeans_lit.lightning import trainer
from kmeans_lit.progress import progress_bar, tracked
from tests.support import train


def settings():
    return list(warnings.filters), [logging.getLogger(name).level for name in trainer.CHATTY_LOGGERS]


def test_quiet_spells_may_overlap_as_those_of_threads_do():
    before, first, second = settings(), trainer.quiet_lightning(), trainer.quiet_lightning()
    first.__enter__()
    quiet = settings()
    second.__enter__()
    first.__exit__(None, None, None)
    assert settings() == quiet != before
    second.__exit__(None, None, None)
    assert settings() == before


@pytest.mark.parametrize("terminal", [False, True])
def test_a_terminal_gets_bars_and_a_file_plain_lines(tmp_path, capsys, monkeypatch, terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    monkeypatch.setattr(trainer, "LINE_SECONDS", 0)
    train(tmp_path / "out", trainer={"enable_progress_bar": True})
    said = "".join(capsys.readouterr())
    assert ("\r" in said, "Epoch 0, step 1\n" in said) == (terminal, not terminal)
    assert progress_bar("", 1, True).disable == tracked("", [], True).disable != terminal
