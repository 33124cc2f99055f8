"""The protocol of a worker process: one line of JSON on its stdin for each request, and a `WorkerResult` in a file."""

import contextlib
import json
import math
import os
import signal
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from ..records.schema import Model, RunRecord, SweepPoint, TuningRecord
from ..utils.console import log_message

# -P keeps the working directory off sys.path, as the installed command does.
PYTHON_COMMAND = (sys.executable, "-P")
#: Ends the line that a worker prints when it has written a result.
END_MARKER = "\0"
#: XLA maps a step's temporary buffer anew at each call, and huge pages make that cheap. glibc reads this at start-up.
_DEFAULT_VARIABLES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
_MAX_ATTEMPTS = 3
_INTERRUPT_TIMEOUT_SECONDS = 2


class WorkerResult(Model):
    records: list[RunRecord | TuningRecord | SweepPoint]
    #: The message of the `InputError` or `OSError` that stopped the worker.
    input_error: str | None = None


@dataclass(frozen=True)
class WorkerCommand:
    #: The module that the worker executes.
    module: str
    request_json: str
    #: It is not written if `deadline`, in seconds since the epoch, comes first.
    result_path: Path
    label: str
    deadline: float = math.inf

    def __call__(self) -> str:
        """Execute this command in a worker of its own, as a Slurm job does."""
        with contextlib.closing(Worker()) as worker:
            return worker.execute(self)

    def checkpoint(self) -> object:
        """Return the job that submitit requeues on preemption or at the time limit."""
        import submitit

        return submitit.helpers.DelayedSubmission(self)


class Worker:
    """A process that executes commands in turn, so that it imports JAX once."""

    def __init__(self, environment: dict[str, str] | None = None) -> None:
        self._environment = environment
        self._process: subprocess.Popen[str] | None = None
        self._is_interrupted = False

    def execute(self, command: WorkerCommand) -> str:
        """Return how the process exited, or "" if it lives on. It is restarted if a signal kills it."""
        exit_message = ""
        for _ in range(_MAX_ATTEMPTS):
            if self._is_interrupted or time.time() >= command.deadline or self._send(command):
                return ""
            if (code := self.close()) >= 0 or code == -signal.SIGINT:
                return f"exit code {code}"
            exit_message = f"signal {signal.Signals(-code).name}"
            self._relay(f"The worker for {command.label} was terminated by {exit_message}")
        return exit_message

    def interrupt(self) -> None:
        """Stop the command that another thread executes, and discard the process's further output."""
        self._is_interrupted = True
        if process := self._process:
            process.send_signal(signal.SIGINT)
            # Python discards a KeyboardInterrupt that is raised in a callback of the garbage collector.
            timer = threading.Timer(_INTERRUPT_TIMEOUT_SECONDS, process.kill)
            timer.daemon = True
            timer.start()

    def close(self) -> int:
        """Wait for the process to exit, and return its exit code."""
        process, self._process = self._process, None
        if process is None:
            return 0
        assert process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError):
            process.stdin.close()
        with process.stdout:
            for line in process.stdout:
                self._relay(line.rstrip())
        return process.wait()

    def _relay(self, text: str) -> None:
        if not self._is_interrupted:
            log_message(text)

    def _send(self, command: WorkerCommand) -> bool:
        """Relay the worker's output, and return False if it exits before `END_MARKER`."""
        self._process = process = self._process or subprocess.Popen(
            [*PYTHON_COMMAND, "-m", command.module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=_DEFAULT_VARIABLES | (self._environment or dict(os.environ)),
            encoding="utf-8",
            errors="replace",
        )
        assert process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError):
            message = [command.request_json, str(command.result_path), command.deadline]
            print(json.dumps(message), file=process.stdin, flush=True)
        for line in process.stdout:
            if (text := line.rstrip().removesuffix(END_MARKER)) or END_MARKER not in line:
                self._relay(text)
            if line.rstrip().endswith(END_MARKER):
                return command.result_path.exists() or time.time() >= command.deadline
        return False
