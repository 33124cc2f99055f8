"""`.ci/verify-submission` accepts a reproducible row and rejects an altered one."""

import json
import runpy
import subprocess
from pathlib import Path

import pytest

SCRIPT = str(Path(__file__).parents[1] / ".ci" / "verify-submission")


def commit_files():
    for arguments in (["add", "-A"], ["commit", "--allow-empty", "-qm", "Submit"]):
        subprocess.run(
            ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", *arguments], check=True
        )


def test_a_submitted_row_must_be_reproducible(fsbench, monkeypatch, capsys):
    subprocess.run(["git", "init", "-q"], check=True)
    commit_files()
    assert fsbench("run --method map --task digits --set task.epochs=1 --out leaderboard").exit_code == 0
    commit_files()
    monkeypatch.setattr("sys.argv", [SCRIPT, "HEAD~"])
    runpy.run_path(SCRIPT, run_name="__main__")
    assert "identical" in capsys.readouterr().out

    (path,) = Path("leaderboard/runs").rglob("*.json")
    record = json.loads(path.read_bytes())
    record["metrics"]["accuracy"] = 1.0
    path.write_text(json.dumps(record))
    commit_files()
    with pytest.raises(SystemExit, match="1 check"):
        runpy.run_path(SCRIPT, run_name="__main__")
