"""Sending requests to workers, locally or on Slurm, and collecting their records."""

import json
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..utils.deadline import check_deadline, get_deadline
from ..utils.errors import InputError, WorkerLostError
from .local import run_locally
from .options import ExecutionOptions, RunRequest, StudyRequest
from .slurm import run_on_slurm
from .workers import WorkerCommand, WorkerResult


def dispatch_requests(
    module: str, requests: Sequence[RunRequest | StudyRequest], options: ExecutionOptions, worker_count: int
) -> list[Any]:
    """Execute each request in a worker that runs `module`, and return all their records in order.

    A worker that fails does not stop the others.
    """
    with tempfile.TemporaryDirectory(prefix=".workers", dir=options.output_directory.resolve()) as directory:
        commands = [
            WorkerCommand(
                module,
                json.dumps(request.model_dump(), default=os.fspath),
                Path(directory, f"{index}.out"),
                request.name
                if isinstance(request, StudyRequest)
                else f"{request.methods[0]} on {request.tasks[0]}",
                get_deadline(),
            )
            for index, request in enumerate(requests)
        ]
        exit_messages = (
            run_on_slurm(commands, options) if options.partition else run_locally(commands, worker_count)
        )
        records = []
        for command, exit_message in zip(commands, exit_messages, strict=True):
            if not command.result_path.exists():
                check_deadline()
                cause = f"the worker for {command.label} gave no result ({exit_message})"
                raise WorkerLostError(f"{cause}; run again to resume")
            result = WorkerResult.model_validate(json.loads(command.result_path.read_bytes()))
            if result.input_error:
                raise InputError(result.input_error)
            records += result.records
    return records
