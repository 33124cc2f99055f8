"""Job arrays on a real one-node Slurm, started here on loopback. Needs root, and Debian's slurm-wlm and munge."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

BLOCKING_PLUGIN = """
import time
from pathlib import Path
from fsbench import Method
from fsbench.training import checkpoints, probe

checkpoints.INTERVAL_SECONDS = 0

class Blocking(Method):
    def end_stage(self, stage, params, state):
        if isinstance(stage.run, probe.ProbeRun):
            return
        with open("log", "a") as log:
            print(stage.index, stage.run.checkpoints.restored_seconds > 0, file=log)
        if stage.index == 1 and not Path("waiting").exists():
            Path("waiting").touch()
            time.sleep(600)
"""


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def get_stdout(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def wait_until(condition, timeout_seconds=300):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.5)


@pytest.fixture(scope="module", autouse=True)
def start_slurm(tmp_path_factory):
    directory, host = tmp_path_factory.mktemp("slurm"), socket.gethostname().partition(".")[0]
    (directory / "key").write_bytes(os.urandom(64))
    (directory / "key").chmod(0o600)
    (directory / "slurm.conf").write_text(f"""
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={find_free_port()}
SlurmdPort={find_free_port()}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket={directory}/munge,cred_expire=5
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/controller.pid
SlurmdPidFile={directory}/node.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
MpiDefault=none
JobRequeue=0
NodeName={host} NodeHostname={host} NodeAddr=127.0.0.1 CPUs=4 RealMemory=64000
PartitionName=small Nodes=ALL Default=YES State=UP
PartitionName=hidden Nodes=ALL Hidden=YES State=UP
""")
    file_options = [f"--{name}-file={directory}/{name}" for name in ("key", "pid", "seed", "log")]
    daemons = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_CONF", str(directory / "slurm.conf"))
        try:
            daemons.append(
                subprocess.Popen(
                    ["munged", "--foreground", "--force", f"--socket={directory}/munge", *file_options]
                )
            )
            wait_until((directory / "munge").exists, 10)
            daemons += [subprocess.Popen([daemon, "-D"]) for daemon in ("slurmctld", "slurmd")]
            wait_until(lambda: get_stdout("sinfo", "--noheader", "--format=%T") == "idle", 40)
            yield
            get_stdout("scancel", "--me")
        finally:
            for daemon in reversed(daemons):
                daemon.terminate()
                daemon.wait()


@pytest.fixture
def start_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return lambda line: subprocess.Popen([sys.executable, "-m", "fsbench", *line.split(), "--json"], **pipes)


def wait_for_metrics(process):
    stdout, stderr = process.communicate(timeout=400)
    assert process.returncode == 0, stderr
    return [record["metrics"] for record in json.loads(stdout)]


def test_a_job_array_gives_the_results_of_one_process(start_command):
    line = "run --method none,map --task digits --seeds 2"
    assert wait_for_metrics(start_command(f"{line} --slurm small --minutes 10")) == wait_for_metrics(
        start_command(f"{line} --out serial")
    )
    assert len(list(Path("results/slurm").glob("*_[01]_0_log.err"))) == 2


def test_a_preempted_job_is_requeued_and_resumes_from_its_checkpoint(start_command):
    Path("blocking.py").write_text(BLOCKING_PLUGIN)
    line = "run --task split_digits --set method.learning_rate=0.001"
    process = start_command(f"{line} --plugin blocking.py --method blocking --slurm small")
    wait_until(Path("waiting").exists)
    # The warning that Slurm sends before it preempts a job.
    subprocess.run(["scancel", "--signal=USR2", "--me"], check=True)
    assert wait_for_metrics(process) == wait_for_metrics(start_command(f"{line} --method none"))
    assert Path("log").read_text().splitlines()[:4] == ["0 False", "1 False", "0 True", "1 True"]


def test_an_unknown_partition_is_named(start_command):
    process = start_command("run --method none --task digits --slurm absent")
    assert "partition" in process.communicate()[1].splitlines()[-1]
    assert process.returncode == 2


def test_jobs_in_a_hidden_partition_are_awaited_whatever_filters_squeue(start_command, monkeypatch):
    monkeypatch.setenv("SQUEUE_PARTITION", "small")
    monkeypatch.setenv("SQUEUE_STATES", "FAILED")
    assert len(wait_for_metrics(start_command("run --method none --task digits --slurm hidden"))) == 1
    (script,) = (path.read_text() for path in Path("results/slurm").glob("*_submission.sh"))
    assert "#SBATCH --requeue" in script and "wckey" not in script
    assert "--cpus-per-task=2" in script.splitlines()[-1]


def test_a_terminated_command_cancels_its_jobs(start_command):
    process = start_command("run --method none --task digits --set task.epochs=100000 --slurm small")
    while "Submitted" not in process.stderr.readline():
        assert process.poll() is None
    process.terminate()
    assert process.wait(60) == 143
    wait_until(lambda: not get_stdout("squeue", "--noheader"), 60)


def test_a_suites_studies_run_as_jobs(start_command):
    Path("suite.toml").write_text(
        'methods = ["none"]\ntasks = ["digits"]\nseeds = 1\ntrials = 0\nstudies = ["cost task=digits"]\n'
    )
    command = [sys.executable, "-m", "fsbench", "suite", "suite.toml", "--slurm", "small"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0 and result.stderr.count("Submitted") == 2, result.stderr
    assert len(list(Path("results/studies").glob("cost*.csv"))) == 1 and "Wrote" not in result.stderr
