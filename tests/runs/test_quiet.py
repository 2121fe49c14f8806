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


def test_a_quiet_spell_leaves_the_settings_as_they_were():
    before = settings()
    with trainer.quiet_lightning():
        assert settings() != before
    assert settings() == before


@pytest.mark.parametrize("terminal", [False, True])
def test_a_terminal_gets_bars_and_a_file_plain_lines(tmp_path, capsys, monkeypatch, terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    monkeypatch.setattr(trainer, "LINE_SECONDS", 0)
    train(tmp_path / "out", trainer={"enable_progress_bar": True})
    said = "".join(capsys.readouterr())
    assert ("\r" in said, "Epoch 0, step 1\n" in said) == (terminal, not terminal)
    assert progress_bar("", 1, True).disable == tracked("", [], True).disable != terminal
