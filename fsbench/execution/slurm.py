"""Workers as a Slurm job array."""

import contextlib
import os
import signal
import subprocess
import threading
import time
from collections.abc import Iterator
from typing import NoReturn

from ..utils.console import log_message, show_progress
from ..utils.errors import InputError, import_extra
from .options import ExecutionOptions
from .workers import WorkerCommand

_DEFAULT_MINUTES, _CORE_COUNT, _MEMORY_GIGABYTES, _MAX_REQUEUES, _POLL_SECONDS = 240, 2, 16, 100, 5


def run_on_slurm(commands: list[WorkerCommand], options: ExecutionOptions) -> list[str]:
    """Submit the commands and wait for them. Return, for each, a message that names its log file.

    If the wait ends in any other way, such as by a signal or the deadline, the jobs are cancelled.
    """
    submitit = import_extra("submitit", "slurm")
    log_directory = options.output_directory / "slurm"
    try:
        executor = submitit.SlurmExecutor(log_directory, max_num_timeout=_MAX_REQUEUES)
        executor.update_parameters(
            job_name="fsbench",
            partition=options.partition,
            time=options.time_limit_minutes or _DEFAULT_MINUTES,
            gpus_per_node=options.gpu_count or None,
            cpus_per_task=_CORE_COUNT,
            mem=f"{_MEMORY_GIGABYTES}G",
            array_parallelism=options.explicit_worker_count or len(commands),
            # A site that enforces workload keys rejects submitit's default. SBATCH_WCKEY sets one.
            wckey=None,
            # A site's default may forbid requeueing.
            additional_parameters={"requeue": True},
            # In Slurm 22.05 and 23.02, srun does not inherit this from sbatch.
            srun_args=[f"--cpus-per-task={_CORE_COUNT}"],
        )
        jobs = executor.submit_array(commands)
    except RuntimeError as error:
        raise InputError(f"cannot submit to Slurm: {error}") from error
    array_id = jobs[0].job_id.partition("_")[0]
    try:
        with _exit_on_termination(), show_progress(f"{len(jobs)} Slurm jobs") as report_progress:
            log_message(
                f"Submitted {len(jobs)} jobs as {array_id}, logged in {log_directory}. Ctrl-C cancels them."
            )
            while active_count := _count_active_jobs(array_id, len(jobs)):
                report_progress(1 - active_count / len(jobs))
                time.sleep(_POLL_SECONDS)
    except BaseException:
        if _call_slurm("scancel", array_id).returncode:
            log_message(f"Could not cancel the jobs; run `scancel {array_id}`")
        raise
    return [f"see {job.paths.stderr}" for job in jobs]


def _count_active_jobs(array_id: str, job_count: int) -> int:
    """Count pending and running jobs. submitit would call `sacct`, which fails without job accounting."""
    listing = _call_slurm("squeue", f"--jobs={array_id}", "--all", "--array", "--noheader", "--format=%i")
    if listing.returncode:
        # The controller forgets finished jobs. After any other error, they may still be running.
        return 0 if "Invalid job id" in listing.stderr else job_count
    return len(listing.stdout.split())


def _call_slurm(*command: str) -> subprocess.CompletedProcess[str]:
    """Call it without the variables by which a user filters its jobs or makes it interactive."""
    environment = {n: value for n, value in os.environ.items() if not n.startswith(("SQUEUE_", "SCANCEL_"))}
    return subprocess.run(command, capture_output=True, text=True, env=environment)


@contextlib.contextmanager
def _exit_on_termination() -> Iterator[None]:
    """Turn SIGTERM and SIGHUP, unless they are handled or ignored as under `nohup`, into SystemExit."""

    def raise_exit(number: int, _: object) -> NoReturn:
        raise SystemExit(128 + number)

    candidates = (
        (signal.SIGTERM, signal.SIGHUP) if threading.current_thread() is threading.main_thread() else ()
    )
    with contextlib.ExitStack() as stack:
        for number in candidates:
            if signal.getsignal(number) == signal.SIG_DFL:
                stack.callback(signal.signal, number, signal.signal(number, raise_exit))
        yield
