"""Worker processes give the same results and errors as a single process."""

import contextlib
import json
import os
import signal
import threading
import time
from collections import Counter
from pathlib import Path

import jax
import numpy as np
import pytest
from command_helpers import get_run_metrics, list_run_paths, start_command
from hypothesis import given
from hypothesis import strategies as st
from strategies import SEEDED, SETTINGS, TEXT

from fsbench import InputError
from fsbench.execution import dispatch, local, worker_count, workers
from fsbench.execution.options import ExecutionOptions, RunRequest, TuneRequest
from fsbench.utils import deadline
from fsbench.utils.compilation_cache import use_private_cache
from fsbench.workflows import session, worker

pytestmark = pytest.mark.slow

SIGKILL_PLUGIN = """
import os, signal
from pathlib import Path
from fsbench import Method
from fsbench.training import checkpoints, trainer

checkpoints.INTERVAL_SECONDS = 0

class SelfTerminating(Method):
    def learn(self, stage, params, state):
        result = stage.fit(params, state)
        if type(stage.run) is not trainer.Run:  # A probe.
            return result
        with open("log", "a") as log:
            print(stage.index, stage.run.checkpoints.restored_seconds > 0, file=log)
        if stage.index == 1 and Path("kill_flag").exists():
            {}
            os.kill(os.getpid(), signal.SIGKILL)
        return result
"""
WORKER_ERROR_PLUGIN = """
import atexit, os, sys
from fsbench import InputError, Method

class Mine(Method):
    def declines(self, task):
        if os.getpid() != {parent_pid}:
            atexit.register(print, "fsbench: printed at exit", file=sys.stderr)
            raise InputError("rejected in the worker")
"""
LOCATION_PLUGIN = """
from dataclasses import dataclass
import jax
import numpy as np
import toys
from fsbench import setting

@dataclass(frozen=True)
class Mine(toys.Blobs):
    path: str = setting("", location=True)

    def training_data(self):
        return super().training_data().take(np.load(self.path))
"""


def test_workers_give_the_results_of_one_process(fsbench, toys):
    line = f"run {toys} --method dropout --task headed_blobs --seeds 3 --set method.strength=0.3 --json"
    parallel = fsbench(f"{line} --jobs 2")
    assert get_run_metrics(parallel) == get_run_metrics(fsbench(f"{line} --out serial"))
    assert "3 of 3 runs are already" in fsbench(line).stderr


def test_workers_give_the_tuning_of_one_process(fsbench, toys):
    line = f"tune {toys} --method none,map --task blobs --trials 3 --set method.strength=0.01 --json"
    parallel, serial = fsbench(f"{line} --jobs 2").json, fsbench(f"{line} --out serial").json
    assert [(r["winner"], r["validation"]) for r in parallel] == [
        (r["winner"], r["validation"]) for r in serial
    ]


def test_a_killed_worker_resumes_from_its_checkpoint(fsbench, toys):
    Path("self_terminating.py").write_text(SIGKILL_PLUGIN.format("Path('kill_flag').unlink()"))
    Path("kill_flag").touch()
    result = fsbench(
        f"run {toys} --plugin self_terminating.py --method self_terminating --task headed_blobs --jobs 2 --json"
    )
    assert "SIGKILL" in result.stderr
    assert Path("log").read_text().splitlines() == ["0 False", "1 False", "0 True", "1 True", "2 True"]
    assert (
        get_run_metrics(result)[0][2]
        == get_run_metrics(fsbench(f"run {toys} --method none --task headed_blobs --json"))[0][2]
    )


def test_interrupting_the_command_alone_stops_its_workers(fsbench, toys):
    process = start_command(f"run {toys} --method none --task blobs --seeds 2000 --jobs 2")
    while not list_run_paths() and process.poll() is None:
        time.sleep(0.05)
    process.send_signal(signal.SIGINT)
    assert "Traceback" not in process.communicate()[1]
    assert process.returncode == 130 and 1 <= len(list_run_paths()) < 500


def test_a_worker_that_is_always_killed_is_reported(fsbench, toys, monkeypatch):
    monkeypatch.setattr(workers, "_MAX_ATTEMPTS", 1)
    Path("self_terminating.py").write_text(SIGKILL_PLUGIN.format("pass"))
    Path("kill_flag").touch()
    result = fsbench(
        f"run {toys} --plugin self_terminating.py --method self_terminating --task headed_blobs --jobs 2"
    )
    assert result.exit_code == 1
    assert "self_terminating on headed_blobs gave no result" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize(("count", "fraction"), [(2, None), (4, "0.375")])
def test_workers_are_spread_over_the_gpus_and_divide_their_memory(count, fraction, monkeypatch):
    lock, active_counts, peak_counts = threading.Lock(), Counter(), Counter()

    def record_concurrency(worker, command):
        gpu_id = worker._environment["CUDA_VISIBLE_DEVICES"]
        with lock:
            active_counts[gpu_id] += 1
            peak_counts[gpu_id] = max(peak_counts[gpu_id], active_counts[gpu_id])
        # Unequal durations expose a round-robin assignment, which would reuse the busy GPU.
        time.sleep(0.2 if gpu_id == "3" else 0.03)
        with lock:
            active_counts[gpu_id] -= 1
        return worker._environment.get("XLA_PYTHON_CLIENT_MEM_FRACTION")

    monkeypatch.setattr(local, "_list_gpu_ids", lambda: ["3", "5"])
    monkeypatch.setattr(workers.Worker, "execute", record_concurrency)
    assert local.run_locally([None] * 8, count) == [fraction] * 8
    assert set(peak_counts) == {"3", "5"} and max(peak_counts.values()) <= count // 2


def test_auto_starts_workers_only_for_long_work_that_is_not_stored(fsbench, toys, monkeypatch):
    def record_dispatch(module, requests, options, count):
        worker_counts.append(count)
        return [record for request in requests for record in worker.execute_request(request).records]

    worker_counts, line = [], f"run {toys} --method none,map --task blobs"
    monkeypatch.setattr(session, "dispatch_requests", record_dispatch)
    monkeypatch.setattr(worker_count, "count_cores", lambda: 2)
    monkeypatch.setattr(worker_count, "MIN_SECONDS", 12)
    assert fsbench(line).exit_code == 0 and not worker_counts
    monkeypatch.setattr(worker_count, "MIN_SECONDS", 1)
    for options in ("--seeds 2", "--seeds 2", "--seeds 3 --jobs 1"):
        assert fsbench(f"{line} {options}").exit_code == 0 and worker_counts == [2]
    fsbench(f"{line} --jobs many").assert_input_error("--jobs")


@pytest.mark.parametrize("option", ["", "--jobs 2"])
def test_a_timeout_stops_the_command_and_it_resumes_to_the_same_result(fsbench, toys, option):
    line = f"run {toys} --method none --task blobs --set task.epochs=50 --seeds 2 --json"
    stopped = fsbench(f"{line} {option} --timeout-minutes 1e-6")
    assert (stopped.exit_code, stopped.stdout) == (124, "") and "the same command resumes" in stopped.stderr
    assert not list(Path("results").rglob("*.failed.json"))
    assert get_run_metrics(fsbench(line)) == get_run_metrics(fsbench(f"{line} --out whole"))


def test_a_timeout_interrupts_work_that_takes_no_steps(monkeypatch):
    monkeypatch.setattr(deadline, "GRACE_SECONDS", 0.01)
    with pytest.raises(TimeoutError), deadline.enforce_timeout(1e-6):
        time.sleep(60)
    assert deadline.get_deadline() == float("inf")


def test_a_worker_publishes_whole_cache_entries_and_reads_those_of_others(tmp_path):
    (tmp_path / "old-cache").write_text("old")
    previous = jax.config.values["jax_compilation_cache_dir"]
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    try:
        with use_private_cache() as synchronize:
            private = Path(jax.config.values["jax_compilation_cache_dir"])
            (private / "new-cache").write_text("new")
            assert not (tmp_path / "new-cache").exists()
            synchronize()
            assert sorted(path.read_text() for path in private.iterdir()) == ["new", "old"]
    finally:
        jax.config.update("jax_compilation_cache_dir", previous)
    assert sorted(path.read_text() for path in tmp_path.iterdir()) == ["new", "old"]


def test_a_workers_input_error_gives_exit_code_2_whatever_the_worker_prints(fsbench, toys):
    Path("mine.py").write_text(WORKER_ERROR_PLUGIN.format(parent_pid=os.getpid()))
    result = fsbench(f"run {toys} --plugin mine.py --method mine --task blobs --jobs 2")
    assert (result.exit_code, result.stdout) == (2, "")
    assert result.stderr.splitlines()[-2:] == [
        "fsbench: printed at exit",
        "fsbench: mine: rejected in the worker",
    ]


def test_a_worker_receives_a_tasks_location_setting(fsbench, toys):
    Path("mine.py").write_text(LOCATION_PLUGIN)
    np.save("order.npy", np.arange(50))
    line = f"run {toys} --plugin mine.py --method none --task mine --set task.path=order.npy --json"
    (record,) = fsbench(f"{line} --jobs 2").json
    assert (record["status"], record["locations"]) == ("ok", {"path": "order.npy"})
    assert "path" not in record["settings"]["task"]
    assert fsbench(line).json == [record]


PATHS = st.text("ab é._", min_size=1, max_size=8).map(Path)
REQUEST_KEYWORDS = st.fixed_dictionaries(
    {"methods": st.lists(TEXT, min_size=1, max_size=2), "tasks": TEXT},
    optional={
        "seeds": st.integers(1, 100),
        "first_seed": st.integers(0, 10_000),
        "settings": SETTINGS,
        "plugins": st.lists(PATHS, max_size=2),
        "out": PATHS,
    },
)
TUNING_KEYWORDS = st.fixed_dictionaries(
    {}, optional={"trials": st.integers(1, 1000), "select": st.sampled_from(["score", "nll"])}
)


@SEEDED
@given(REQUEST_KEYWORDS, st.none() | TUNING_KEYWORDS)
def test_a_request_reaches_the_worker_with_its_values_and_types(tmp_path_factory, keywords, tuning_keywords):
    request = (
        RunRequest.build(keywords)
        if tuning_keywords is None
        else TuneRequest.build(keywords | tuning_keywords)
    )
    received_requests = []

    def record_request(request, is_worker):
        received_requests.append(request)
        raise InputError("recorded")

    def run_in_process(_, command):
        worker.serve_requests(
            [json.dumps([command.request_json, str(command.result_path), command.deadline])]
        )

    options = ExecutionOptions(out=tmp_path_factory.getbasetemp())
    with pytest.MonkeyPatch.context() as patch, pytest.raises(InputError, match="recorded"):
        patch.setattr(local, "_list_gpu_ids", list)
        patch.setattr(workers.Worker, "execute", run_in_process)
        patch.setattr(worker, "use_private_cache", lambda: contextlib.nullcontext(lambda: None))
        patch.setattr(worker, "BenchmarkSession", record_request)
        dispatch.dispatch_requests("fsbench.workflows.worker", [request], options, 1)
    # Compared by `repr`, since 1 == 1.0 == True.
    assert repr(received_requests) == repr([request])
