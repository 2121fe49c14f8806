import json
import os
import subprocess
import sys
from pathlib import Path

TRAIN = Path(__file__).parents[2] / "scripts" / "train.py"


def run_train(out, *options, **environment):
    """Run the training command in a process of its own, and return its summary."""
    command = [sys.executable, TRAIN, *options, f"out={out}"]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    return json.loads((out / "summary.json").read_text())
