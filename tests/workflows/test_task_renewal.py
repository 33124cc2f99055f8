"""Renewing a task's shipped tunings and published records."""

from pathlib import Path

from fsbench.execution.options import ExecutionOptions
from fsbench.records.discovery import read_runs
from fsbench.records.storage import read_tuning
from fsbench.workflows.publication import publish_task, tune_task
from fsbench.workflows.suite_config import read_suite

METHOD = """
from dataclasses import dataclass
from fsbench import LogRange, Method, setting

@dataclass(frozen=True)
class Shrink(Method):
    strength: float = setting(0.01, search=LogRange(1e-4, 1))

    def penalty(self, step):
        return self.strength * (step.logits**2).mean()
"""
SUITE = 'plugins = ["toys.py", "shrink.py"]\nmethods = ["shrink"]\ntasks = ["blobs"]\nseeds = 2\ntrials = 2'


def test_publishing_ships_the_search_and_replaces_only_that_tasks_records(fsbench, toys):
    Path("shrink.py").write_text(METHOD)
    Path("suite.toml").write_text(SUITE)
    fsbench(f"run {toys} --method none --task blobs,headed_blobs --out published")
    groups, options = read_suite("suite.toml").groups, ExecutionOptions(out="work")
    tune_task(groups, options)
    assert not Path("tuned").exists() and not Path("work/runs").exists()

    publish_task(groups, options, Path("published/runs"))
    winner = read_tuning(Path("tuned/blobs/shrink.json")).winner
    renewed = read_runs([Path("published/runs/blobs")])
    assert [(run.method, run.settings_source, run.settings.method) for run in renewed] == [
        ("shrink", "shipped tuning", winner)
    ] * 2
    assert [run.method for run in read_runs([Path("published/runs/headed_blobs")])] == ["none"]
