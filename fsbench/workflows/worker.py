"""The entry point of a worker process. It stores and reuses runs as any command does, so it resumes too."""

import contextlib
import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path

from pydantic import TypeAdapter

from ..execution.options import RunRequest, StudyRequest, SweepRequest, TuneRequest
from ..execution.workers import END_MARKER, WorkerResult
from ..records.storage import write_record
from ..utils.compilation_cache import use_private_cache
from ..utils.deadline import DeadlineReached, enforce_deadline
from ..utils.errors import InputError
from .session import BenchmarkSession
from .study import configure_study, execute_study, is_study_stored
from .sweep import run_points

Request = RunRequest | TuneRequest | SweepRequest | StudyRequest


def execute_request(request: Request) -> WorkerResult:
    try:
        if isinstance(request, StudyRequest):
            configured = configure_study(request.name, request.overrides)
            if not is_study_stored(configured, request.output_directory):
                execute_study(configured, request.output_directory)
            return WorkerResult(records=[])
        session = BenchmarkSession(request, is_worker=True)
        if isinstance(request, SweepRequest):
            return WorkerResult(records=[*run_points(session, request)])
        records = session.tune(request) if isinstance(request, TuneRequest) else session.run()
        return WorkerResult(records=[*records])
    except (InputError, OSError) as error:
        return WorkerResult(records=[], input_error=str(error))


def serve_requests(lines: Iterable[str]) -> None:
    adapter: TypeAdapter[Request] = TypeAdapter(Request)
    with use_private_cache() as synchronize_cache:
        for request_json, result_path, deadline in map(json.loads, lines):
            synchronize_cache()
            with contextlib.suppress(DeadlineReached), enforce_deadline(deadline):
                write_record(
                    Path(result_path), execute_request(adapter.validate_python(json.loads(request_json)))
                )
            synchronize_cache()
            sys.stderr.flush()
            print(END_MARKER, flush=True)


if __name__ == "__main__":
    # A plugin that reads its standard input must not consume requests.
    requests, sys.stdin = sys.stdin, Path(os.devnull).open()  # noqa: SIM115
    with contextlib.suppress(KeyboardInterrupt):
        serve_requests(requests)
