"""No command sends a control character of a name or message to the terminal."""

import io
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from rich.console import Console

from fsbench.report.render import print_table
from fsbench.report.tables import Table
from fsbench.utils import console
from fsbench.workflows import study

#: ESC, BEL, backspace, DEL, the one-byte CSI, a bidirectional override and a carriage return.
TEXT = "a\x1b[2j\x07\x08\x7f\x9b\u202e\rz"
SANITIZED = "a�[2j����� z"
PLUGIN = f"""
from dataclasses import dataclass
from fsbench import Method
import toys

TEXT = {TEXT!r}

@dataclass(frozen=True)
class Named(Method):
    __doc__ = TEXT
    name = TEXT
    label: str = TEXT
    shown = ("label",)

class Failing(Method):
    def penalty(self, step):
        raise ValueError(TEXT)

class Declining(Method):
    def declines(self, task):
        return TEXT

class NamedTask(toys.Blobs):
    name = metric = caveat = TEXT

    def extra_metrics(self, log_probs, labels):
        return {{TEXT: 0.5}}
"""


def assert_sanitized(output):
    assert all(line.isprintable() for line in output.split("\n")), output
    assert SANITIZED[:-2] in output


def test_commands_print_names_and_plugin_errors_without_control_characters(fsbench, toys):
    Path(f"{TEXT}.py").write_text(PLUGIN, encoding="utf-8")
    plugin = ("--plugin", f"{TEXT}.py")
    selection = (*plugin, "--task", TEXT, "--method", TEXT)
    for exit_code, line, *arguments in (
        (0, "list", *plugin),
        (0, "tune --trials 1", *selection, "--out", TEXT),
        (1, "run --method failing,declining", *selection, "--out", TEXT),
        (0, "leaderboard", TEXT, "--out", f"site{TEXT}"),
        (0, "verify", *selection, TEXT),
        (2, "run", *selection, "--plugin", TEXT),
        (2, "suite", f"{TEXT}.toml"),
    ):
        result = fsbench(line, *arguments)
        assert result.exit_code == exit_code, result
        assert_sanitized(result.stdout + result.stderr)


def test_check_prints_failures_without_control_characters(fsbench):
    source = f"class T(fsbench.Task):\n    name = {TEXT!r}\n    def training_data(self): raise ValueError(self.name)"
    Path("mine.py").write_text(f"import fsbench\n{source}", encoding="utf-8")
    result = fsbench("check mine.py")
    assert_sanitized(result.stdout)
    assert result.stdout.startswith(f"FAIL {SANITIZED}: ") and f"ValueError: {SANITIZED}" in result.stdout


def test_a_study_summary_is_sanitized(fsbench, monkeypatch):
    monkeypatch.setattr(study, "execute_study", lambda *_: pd.DataFrame({TEXT: [TEXT]}))
    assert_sanitized(fsbench("study theorem1").stdout)


def test_every_part_of_a_table_is_sanitized(capsys):
    print_table(Table(TEXT, [{TEXT: TEXT}], [TEXT]))
    assert capsys.readouterr().out.count(SANITIZED) == 4


def test_a_message_cannot_start_another_line(capsys):
    console.log_message(f"  {TEXT}\nAll checks passed: é 核")
    assert capsys.readouterr().err == f"  {SANITIZED} All checks passed: é 核\n"


def test_a_progress_label_is_sanitized(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    terminal = io.StringIO()
    monkeypatch.setattr(console, "_stderr", Console(file=terminal, force_terminal=True, width=100))
    with console.show_progress(TEXT):
        pass
    assert SANITIZED in terminal.getvalue() and "\x1b[2j" not in terminal.getvalue()


@pytest.mark.parametrize("statement", ["raise ValueError({!r})", "warnings.warn({!r})"])
def test_uncaught_exceptions_and_warnings_are_sanitized(statement):
    script = f"import warnings\nfrom fsbench import cli\ndef app(*_, **__): {statement.format(TEXT)}\n"
    process = subprocess.run(
        [sys.executable, "-c", script + "cli.app = app\ncli.main()"], capture_output=True
    )
    assert process.returncode == statement.startswith("raise")
    assert_sanitized(process.stderr.decode())
