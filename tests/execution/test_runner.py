"""`fsbench run`: records, the cache, failures and interruption."""

import json
import os
import signal
import time
from pathlib import Path

import pytest
from command_helpers import list_run_paths, start_command

from fsbench.execution import runner
from fsbench.records import FORMAT, read_runs

PLUGIN_TEMPLATE = """
from dataclasses import dataclass
import jax.numpy as jnp
from fsbench import Method

@dataclass(frozen=True)
class Mine(Method):
    strength: float = 0.1

    def penalty(self, step):
        print("plugin output")
        return {}
"""
SQUARED_PENALTY = "self.strength * jnp.mean(step.logits**2)"


def test_json_is_one_list_of_the_records_on_disk(fsbench, toys):
    result = fsbench(f"run {toys} --method none,MAP --task headed_blobs --seeds 2 --json")
    assert result.exit_code == 0
    assert [(r["method"], r["seed"]) for r in result.json] == [
        ("none", 0),
        ("none", 1),
        ("map", 0),
        ("map", 1),
    ]
    stored_records = [json.loads(path.read_text()) for path in list_run_paths()]
    assert sorted(stored_records, key=str) == sorted(result.json, key=str)
    record = result.json[0]
    assert (record["format"], record["status"], record["settings_source"]) == (FORMAT, "ok", "defaults")
    assert set(record["metrics"]) == {
        "accuracy",
        "nll",
        "calibration_error",
        "forgetting",
        "backward_transfer",
    }
    assert record["plugin_files"] == ["toys.py"]
    assert f"Device: {record['device']['platform'].upper()}" in result.stderr


def test_a_rerun_skips_finished_runs_in_any_order(fsbench, toys):
    first = fsbench(f"run {toys} --method none,map --task blobs --json").json
    rerun = fsbench(f"run {toys} --method map,none --task blobs --set method.strength=5e-4 --json")
    assert rerun.json == first[::-1]
    assert "2 of 2 runs are already" in rerun.stderr


def test_a_run_is_never_reused_after_its_settings_data_or_code_change(fsbench, toys):
    def get_nll(options=""):
        return fsbench(f"run {toys} --plugin mine.py --method mine --task blobs --json {options}").json[0][
            "metrics"
        ]["nll"]

    Path("mine.py").write_text(PLUGIN_TEMPLATE.format(SQUARED_PENALTY))
    nll_values = [get_nll(), get_nll("--set method.strength=0.2"), get_nll("--set task.epochs=2")]
    Path("mine.py").write_text(PLUGIN_TEMPLATE.format(SQUARED_PENALTY.replace("**2", "**4")))
    nll_values.append(get_nll())
    Path("toys.py").write_text(
        Path("toys.py").read_text().replace("_sample_points(100,", "_sample_points(110,")
    )
    nll_values.append(get_nll())
    assert len(set(nll_values)) == len(list_run_paths()) == 5


@pytest.mark.slow
def test_editing_a_module_that_a_plugin_imports_invalidates_its_runs(fsbench, toys):
    Path("mine.py").write_text(
        "from scale import SCALE\n" + PLUGIN_TEMPLATE.format(f"SCALE * {SQUARED_PENALTY}")
    )
    results = []
    for scale in (1, 9):
        Path("scale.py").write_text(f"SCALE = {scale}\n")
        output, _ = start_command(
            f"run {toys} --plugin mine.py --method mine --task blobs --json"
        ).communicate()
        results.append(json.loads(output)[0]["metrics"])
    assert results[0] != results[1]


def test_diverged_and_failed_runs_are_recorded_and_the_others_continue(fsbench, toys):
    Path("mine.py").write_text(PLUGIN_TEMPLATE.format("step.no_such_thing"))
    line = f"run {toys} --plugin mine.py --method mine,map,none --task blobs --set method.strength=3e38"
    result = fsbench(line, "--json")
    assert result.exit_code == 1
    assert [record["status"] for record in result.json] == ["failed", "diverged", "ok"]
    assert "mine.py, line 12: return step.no_such_thing" in result.json[0]["error"]
    table = fsbench(line).stdout
    assert "1 failed" in table and "1 diverged" in table


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.slow
def test_no_finished_run_is_lost_when_the_command_is_terminated(fsbench, toys, signal_number):
    line = f"run {toys} --method none --task blobs --json"
    process = start_command(f"{line} --seeds 10000 --jobs 1")
    while len(list_run_paths()) < 3 and process.poll() is None:
        time.sleep(0.05)
    os.kill(process.pid, signal_number)
    assert "Traceback" not in process.communicate()[1]
    finished_records = sorted(
        (json.loads(path.read_text()) for path in list_run_paths()), key=lambda record: record["seed"]
    )
    assert len(finished_records) >= 3
    assert fsbench(f"{line} --seeds {len(finished_records) + 1}").json[:-1] == finished_records


@pytest.mark.slow
def test_concurrent_commands_share_an_output_directory(fsbench, toys):
    processes = [start_command(f"run {toys} --method none --task blobs --seeds 30 --json") for _ in range(2)]
    first, second = ([record["metrics"] for record in json.loads(p.communicate()[0])] for p in processes)
    assert first == second
    assert len(list_run_paths()) == len(list(Path("results/runs/blobs").iterdir())) == 30


def test_a_failure_never_replaces_a_run_that_another_command_finished(fsbench, toys, monkeypatch):
    line = f"run {toys} --method none --task blobs --json"

    def finish_elsewhere_and_fail(*arguments, **options):
        assert start_command(line).wait() == 0
        raise MemoryError

    monkeypatch.setattr(runner, "start_run", finish_elsewhere_and_fail)
    (record,) = fsbench(line).json
    assert [json.loads(path.read_text()) for path in list_run_paths()] == [record]
    assert record["status"] == "ok"


def test_a_finished_run_replaces_its_failure(fsbench, toys, monkeypatch):
    line = f"run {toys} --method none --task blobs --json"
    with monkeypatch.context() as patch:
        patch.setattr(runner, "start_run", None)
        assert fsbench(line).json[0]["status"] == "failed"
    assert [run.status for run in read_runs([Path("results")])] == ["failed"]
    fsbench(line)
    assert [run.status for run in read_runs([Path("results")])] == ["ok"]
