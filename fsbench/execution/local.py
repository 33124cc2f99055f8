"""Worker processes on this machine."""

import math
import os
import queue
import subprocess
from concurrent.futures import ThreadPoolExecutor

from ..utils.console import log_message, show_progress
from .workers import PYTHON_COMMAND, Worker, WorkerCommand

#: The part of a GPU's memory that its workers divide. Each also needs a CUDA context outside its share.
_SHARED_MEMORY_FRACTION = 0.75


def run_locally(commands: list[WorkerCommand], worker_count: int) -> list[str]:
    """Execute `commands` in up to `worker_count` processes, and return their exit messages."""
    workers = [
        Worker(os.environ | variables) for variables in _assign_devices(min(worker_count, len(commands)))
    ]
    idle_workers: queue.SimpleQueue[Worker] = queue.SimpleQueue()
    for worker in workers:
        idle_workers.put(worker)

    def run_command(command: WorkerCommand) -> str:
        worker = idle_workers.get()
        try:
            return worker.execute(command)
        finally:
            idle_workers.put(worker)

    exit_messages: list[str] = []
    pool = ThreadPoolExecutor(len(workers))
    try:
        with show_progress(f"{len(commands)} jobs") as report_progress:
            for exit_message in pool.map(run_command, commands):
                exit_messages.append(exit_message)
                report_progress(len(exit_messages) / len(commands))
    except KeyboardInterrupt:
        # A terminal signals the whole process group, but a notebook or `kill` signals this process alone.
        for worker in workers:
            worker.interrupt()
        raise
    finally:
        pool.shutdown(cancel_futures=True)
        for worker in workers:
            worker.close()
    return exit_messages


def _assign_devices(worker_count: int) -> list[dict[str, str]]:
    """Return each worker's variables. Workers that share a GPU compile while another one trains."""
    if not (gpu_ids := _list_gpu_ids()):
        return [{}] * worker_count
    variables = {}
    if (sharing_count := math.ceil(worker_count / len(gpu_ids))) > 1:
        log_message(f"Up to {sharing_count} workers share each GPU, so their runs' times are not compared")
        fraction = f"{_SHARED_MEMORY_FRACTION / sharing_count:.3f}"
        variables = {"XLA_PYTHON_CLIENT_MEM_FRACTION": fraction, "FSBENCH_SHARED_DEVICE": "1"}
    return [
        variables | {"CUDA_VISIBLE_DEVICES": gpu_ids[index % len(gpu_ids)]} for index in range(worker_count)
    ]


def _list_gpu_ids() -> list[str]:
    """Query a subprocess, so that this process allocates no GPU memory."""
    from importlib import metadata

    if not metadata.entry_points(group="jax_plugins"):
        return []
    script = "import jax; print(sum(device.platform == 'gpu' for device in jax.local_devices()))"
    gpu_count = int(subprocess.run([*PYTHON_COMMAND, "-c", script], capture_output=True, check=True).stdout)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:gpu_count] if visible else [str(index) for index in range(gpu_count)]
