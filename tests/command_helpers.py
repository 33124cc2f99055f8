"""Helpers for tests that run commands. Paths are relative to the working directory."""

import subprocess
import sys
from pathlib import Path


def list_run_paths():
    return sorted(Path("results/runs").rglob("*.json"))


def start_command(line):
    """Start `fsbench` in a new process, with its output captured."""
    command = [sys.executable, "-m", "fsbench", *line.split()]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def get_run_metrics(result):
    """Return (method, seed, metrics) for each record that a successful `run --json` printed."""
    assert result.exit_code == 0, result.stderr
    return [(record["method"], record["seed"], record["metrics"]) for record in result.json]


def replace_text(file, old, new):
    text = Path(file).read_text()
    assert old in text
    Path(file).write_text(text.replace(old, new))
