"""From pairs of method and task to run records, each computed once."""

import contextlib
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from ..interface.settings import get_location_settings, get_protocol_settings, get_setting_values
from ..plugins.reads import READ_LOG
from ..records import provenance
from ..records.discovery import confirm_run
from ..records.schema import (
    CurvePoint,
    Measurements,
    MethodPart,
    Probe,
    RunIdentity,
    RunRecord,
    RunSettings,
    get_timestamp,
)
from ..records.storage import compute_digest, read_run, write_record
from ..report.metric_formats import format_metric
from ..training.checkpoints import Checkpoints
from ..training.curves import CurveRecorder
from ..training.experiment import get_batched_run_count, start_run
from ..training.run_batching import Resumable, interleave, run_to_completion, split_into_groups
from ..training.saved_outputs import OutputSaver
from ..training.splits import Split
from ..training.verification_probe import compute_probe
from ..utils.compilation_cache import limit_loaded_programs
from ..utils.console import log_message, show_progress
from ..utils.deadline import check_deadline, suspend_deadline
from ..utils.errors import DivergenceError, InputError, format_exception
from ..utils.filesystem import slugify
from ..utils.rng import preserve_global_generators
from .options import RunRequest
from .pairs import MethodTaskPair
from .settings_resolution import ResolvedSettings, resolve_settings
from .tensorboard import open_event_file


@dataclass(frozen=True)
class Job:
    """One run, whose record is stored under `directory`."""

    pair: MethodTaskPair
    settings: ResolvedSettings
    split: Split
    seed: int
    directory: Path
    #: The option `--log`, which is not part of the run's identity.
    log: str | None = None
    #: The option `--save`, likewise.
    saved_kinds: tuple[str, ...] = ()

    @cached_property
    def identity(self) -> RunIdentity:
        method_settings = get_setting_values(self.settings.method)
        return RunIdentity(
            **dict(self.pair.identity),
            seed=self.seed,
            scored_on=self.split.scored_on,
            settings=RunSettings(method=method_settings, task=get_protocol_settings(self.pair.task)),
            data_checksum=self.split.checksum,
            libraries=self.pair.libraries,
            device=provenance.get_device(),
        )

    @cached_property
    def key(self) -> str:
        return compute_digest(self.identity)

    @property
    def path(self) -> Path:
        name = f"{slugify(self.pair.method_plugin.name)}-seed{self.seed}-{self.key}.json"
        return self.directory / slugify(self.pair.task_plugin.name) / name

    @property
    def saver(self) -> OutputSaver | None:
        directory = get_saved_directory(self.directory.parent, self.identity)
        return OutputSaver(directory, self.saved_kinds) if self.saved_kinds else None

    def load_cached_record(self) -> RunRecord | None:
        """Return the stored record. A failed one does not count, since the failure may be transient.

        Neither does a finished one that lacks a file of `saved_kinds`.
        """
        if not self.path.exists():
            return None
        record = read_run(self.path)
        is_same_run = all(getattr(record, name) == value for name, value in self.identity)
        is_usable = record.status == "diverged" or (record.status == "ok" and self._has_saved_outputs())
        return record if is_same_run and is_usable else None

    def _has_saved_outputs(self) -> bool:
        if not (saver := self.saver) or not self.split.is_collection:
            return not saver or saver.is_complete
        return all(saver.select_problem(index).is_complete for index in range(len(self.split.problems)))

    def update_settings_source(self, record: RunRecord) -> RunRecord:
        """Rewrite a stored record as tuned, if a search has since selected the settings that it ran."""
        updated = record.model_copy(update=self._get_source_fields())
        if not self.settings.tuning or self.settings.overridden or updated == record:
            return record
        write_record(self.path, updated)
        return updated

    def log_stored_curves(self, record: RunRecord) -> None:
        if self.log and record.curves:
            with self._open_log() as write_point:
                for point in record.curves.list_points():
                    write_point(point)

    def _open_log(self) -> contextlib.AbstractContextManager[Callable[[CurvePoint], None]]:
        if not self.log:
            return contextlib.nullcontext(lambda point: None)
        root = self.directory.parent
        directory = root / "tensorboard" / self.path.relative_to(root).with_suffix("")
        return open_event_file(directory, self.pair.task.metric)

    def add_probe(self, record: RunRecord, get_probe: Callable[[], Probe | None]) -> RunRecord:
        """Rewrite a new final record with a probe. It is stored first, so an interrupted probe loses no run."""
        if record.scored_on == "test" and record.took_steps and (probe := get_probe()):
            record = record.model_copy(update={"probe": probe})
            write_record(self.path, record)
        return record

    def execute(
        self, report_progress: Callable[[float], None], batched_run_count: int = 1
    ) -> Resumable[RunRecord]:
        """Train and evaluate, and store the record whatever its status."""
        task, method = self.pair.task, self.settings.method
        start_time, cpu_start_time = time.perf_counter(), time.process_time()
        checkpoints = Checkpoints(self.directory.parent / "checkpoints" / self.key)
        outcome: dict[str, Any] = {"status": "ok", "metrics": {}}
        recorder, is_final = CurveRecorder(), self.split.scored_on == "test"
        try:
            with self._open_log() as recorder.write_point:
                outcome |= yield from self._train_and_evaluate(
                    checkpoints, report_progress, recorder if is_final or self.log else None
                )
        except DivergenceError as error:
            # A collection's curves are those of its first problem, which may not be the one that diverged.
            curves = None if self.split.is_collection else recorder.build_curves()
            outcome.update(status="diverged", error=str(error), curves=curves)
        except Exception as error:
            outcome.update(status="failed", error=format_exception(error), traceback=traceback.format_exc())
        codes = {"method": self.pair.method_plugin.code, "task": self.pair.task_plugin.code}
        if not is_final:
            outcome["curves"] = None
        record = RunRecord(
            **dict(self.identity),
            **self._get_source_fields(),
            **outcome,
            key=self.key,
            shown=list(method.shown),
            citation=method.citation,
            plugin_files=[file.name for code in codes.values() for file in code.plugin_files],
            plugin_classes={kind: code.class_path for kind, code in codes.items() if code.class_path},
            method_parts={
                part.name: MethodPart(
                    version=part.cls.version, code=part.code.hash, class_path=part.code.class_path
                )
                for part in self.pair.method_plugin.parts
                if not part.code.is_builtin
            },
            locations={name: Path(path).name for name, path in get_location_settings(task).items() if path},
            protocol=self.pair.protocol,
            needs_stage=method.needs_stage,
            seconds=(time.perf_counter() - start_time + checkpoints.restored_seconds) / batched_run_count
            - recorder.seconds,
            cpu_seconds=(time.process_time() - cpu_start_time + checkpoints.restored_seconds)
            / batched_run_count
            - recorder.cpu_seconds,
            batched=batched_run_count,
            shared_device=provenance.is_device_shared(),
            created=get_timestamp(),
        )
        return self._store_record(record, checkpoints)

    def _store_record(self, record: RunRecord, checkpoints: Checkpoints) -> RunRecord:
        """Another command may finish this run at any moment, so a failure is written to a file of its own."""
        failure_path = self.path.with_suffix(".failed.json")
        if record.status != "failed":
            write_record(self.path, record)
            failure_path.unlink(missing_ok=True)
            checkpoints.delete()
        elif finished := self.load_cached_record():
            return finished
        else:
            write_record(failure_path, record)
        return record

    def _train_and_evaluate(
        self,
        checkpoints: Checkpoints,
        report_progress: Callable[[float], None],
        recorder: CurveRecorder | None,
    ) -> Resumable[Measurements]:
        try:
            arguments = self.settings.method, self.pair.task, self.split, self.seed
            return (
                yield from start_run(*arguments, checkpoints, report_progress, recorder, saver=self.saver)
            )
        finally:
            for version in self.pair.input_versions:
                if changed := version.code.get_read_keys() & READ_LOG.changed:
                    checkpoints.delete()
                    raise InputError(f"{min(changed)} changed while this command was running; run it again")
                version.save_evidence()

    def _get_source_fields(self) -> dict[str, Any]:
        settings = self.settings
        return {
            "settings_source": settings.source,
            "tuning": settings.tuning,
            "overridden": settings.overridden,
        }


def get_saved_directory(output_directory: Path, run: RunIdentity) -> Path:
    name = f"{slugify(run.method)}-seed{run.seed}-{getattr(run, 'key', None) or compute_digest(run)}"
    return output_directory / "saved" / slugify(run.task) / name


def format_outcome(record: RunRecord) -> str:
    if record.status != "ok":
        return f"{record.status}: {record.error}"
    return f"{format_metric(record.protocol.metric, record.metrics)} in {record.seconds:.1f} s"


def execute_jobs(jobs: Sequence[Job], label: str) -> Iterator[tuple[RunRecord, bool]]:
    """Yield (record, whether it is new) for the jobs of one pair. On a GPU, small models train in batches."""
    pair, split = jobs[0].pair, jobs[0].split
    limit_loaded_programs(str(pair))
    # Each run of a collection is batched with its own problems.
    group_size = max(
        1, get_batched_run_count(jobs[0].settings.method, pair.task, split) // len(split.problems)
    )
    get_probe = cache(lambda: _try_probe(jobs[0]))
    for group in split_into_groups(jobs, group_size):
        # Read as late as possible, since another command that shares the directory may have stored them.
        cached = [(r := job.load_cached_record()) and job.update_settings_source(r) for job in group]
        missing = [job for job, record in zip(group, cached, strict=True) if record is None]
        for job, record in zip(group, cached, strict=True):
            if record:
                job.log_stored_curves(record)
        if missing:
            check_deadline()
        with show_progress(label) as report_progress:
            with READ_LOG.track() if pair.input_versions else contextlib.nullcontext():
                records = run_to_completion(
                    interleave([job.execute(report_progress, len(missing)) for job in missing])
                )
            new = iter([job.add_probe(r, get_probe) for job, r in zip(missing, records, strict=True)])
        yield from ((record, False) if record else (next(new), True) for record in cached)


@preserve_global_generators()
def _try_probe(job: Job) -> Probe | None:
    """Return the probe of `job`'s settings, or None if it raises an exception."""
    try:
        with suspend_deadline():
            return compute_probe(job.settings.method, job.pair.task, job.split)
    except Exception as error:
        log_message(f"{job.pair}: the records have no probe for `verify`: {format_exception(error)}")
        return None


def plan_jobs(pair: MethodTaskPair, request: RunRequest) -> list[Job]:
    settings, directory = resolve_settings(pair, request.output_directory), request.output_directory / "runs"
    return [
        Job(pair, settings, pair.data.final, seed, directory, request.log, request.saved_kinds)
        for seed in request.seeds
    ]


def run_pairs(pairs: list[MethodTaskPair], request: RunRequest) -> list[RunRecord]:
    """Return a record for every pair and seed, computing only those that the output directory lacks."""
    output_directory, plans = request.output_directory, [plan_jobs(pair, request) for pair in pairs]
    # Reads every stored record now, so that an invalid one stops the command before any training.
    cached_keys = [[job.key for job in jobs if job.load_cached_record()] for jobs in plans]
    cached_count, run_count = sum(map(len, cached_keys)), len(pairs) * request.seed_count
    for keys in filter(None, cached_keys):
        confirm_run(output_directory, keys[0])
    log_message(provenance.format_device())
    for jobs in plans:
        log_message(f"{jobs[0].pair}: {jobs[0].settings.explanation}")
    if cached_count:
        log_message(f"{cached_count} of {run_count} runs are already in {output_directory}")

    records = []
    with show_progress(f"{run_count} runs") as report_progress:
        for pair, jobs in zip(pairs, plans, strict=True):
            for record, is_new in execute_jobs(jobs, str(pair)):
                records.append(record)
                if is_new:
                    label = f"[{len(records)}/{run_count}] {pair}, seed {record.seed}"
                    log_message(f"{label}: {format_outcome(record)}")
                report_progress(len(records) / run_count)
    return records
