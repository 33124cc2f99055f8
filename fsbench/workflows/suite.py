"""Executing a suite: tuning, runs and studies. Each result is stored when it finishes, so a suite resumes."""

from pathlib import Path

from ..execution.dispatch import dispatch_requests
from ..execution.options import ExecutionOptions, RunRequest, StudyRequest, TuneRequest
from ..execution.pairs import MethodTaskPair
from ..execution.runner import plan_jobs
from ..execution.settings_resolution import resolve_settings
from ..records.descriptions import read_catalog
from ..records.discovery import get_published_directory, read_runs
from ..records.schema import RunRecord, TuningRecord
from ..report.tables import Table
from ..tuning.tuner import count_trials, is_search_successful
from ..utils.deadline import enforce_timeout
from ..utils.filesystem import slugify
from .session import WORKER_MODULE, BenchmarkSession
from .study import configure_study, execute_study, is_study_stored
from .suite_config import Group, Suite


def execute_suite(
    suite: Suite, options: ExecutionOptions, site_directory: Path
) -> tuple[list[RunRecord], bool]:
    """Return the records of the leaderboard that it writes, and whether every search and run succeeded."""
    with enforce_timeout(options.timeout_minutes):
        return _execute_suite(suite, options, site_directory)


def _execute_suite(
    suite: Suite, options: ExecutionOptions, site_directory: Path
) -> tuple[list[RunRecord], bool]:
    from ..report.site import require_site_writable, write_leaderboard

    output_directory = options.output_directory
    sessions = [open_session(group, options) for group in suite.groups]
    studies = [configure_study(name, overrides) for name, overrides in suite.studies]
    for configured in studies:
        configured.validate(output_directory)
    published = read_runs([get_published_directory()]) if suite.published else []
    for session in sessions:
        session.load_data(lambda data: data.final)  # Missing data stops the suite before any training.
    task_names = {pair.task_plugin.name for session in sessions for pair in session.pairs}
    method_names = {pair.method_plugin.name for session in sessions for pair in session.pairs}
    require_site_writable(
        task_names | {run.task for run in published},
        method_names | {run.method for run in published},
        site_directory,
    )
    tunings, runs = [], []
    for group, session in zip(suite.groups, sessions, strict=True):
        tunings += tune_group(group, session)
        runs += session.run()
    write_leaderboard(published + runs, site_directory, read_catalog([output_directory]))
    if not options.requires_workers:
        for configured in studies:
            if not is_study_stored(configured, output_directory):
                execute_study(configured, output_directory)
    elif studies:
        requests = [
            StudyRequest(name=name, overrides=overrides, output_directory=output_directory.resolve())
            for name, overrides in suite.studies
        ]
        # Local studies run one at a time, since one of them measures time.
        dispatch_requests(WORKER_MODULE, requests, options, worker_count=1)
    is_successful = all(map(is_search_successful, tunings)) and all(run.status == "ok" for run in runs)
    return published + runs, is_successful


def plan_suite(suite: Suite, options: ExecutionOptions) -> Table:
    """List what is pending, cached and declined, without training, downloading or writing."""
    rows, notes, output_directory = [], [], options.output_directory

    def add_row(work: str, tuning: str, run_count: int, cached_count: int) -> None:
        counts = {"Runs to do": str(run_count - cached_count), "Runs cached": str(cached_count)}
        rows.append({"Work": work, "Tuning": tuning} | counts)

    for group in suite.groups:
        session = open_session(group, options)
        notes += [reason for reason in map(str, session.declines) if reason not in notes]
        for pair in session.pairs:
            source, cached_count = _find_reusable_tuning(pair, group, output_directory), 0
            if source and (output_directory / "runs" / slugify(pair.task_plugin.name)).is_dir():
                jobs = plan_jobs(pair, session.request)
                cached_count = sum(job.load_cached_record() is not None for job in jobs)
            tuning = source or f"{count_trials(pair, group.trial_count)} trials to do"
            add_row(str(pair), tuning, group.seed_count, cached_count)
    for name, overrides in suite.studies:
        is_stored = is_study_stored(configure_study(name, overrides), output_directory)
        add_row(
            " ".join(["study", name, *(f"{key}={value}" for key, value in overrides.items())]),
            "–",
            1,
            int(is_stored),
        )
    return Table("Dry run", rows, notes)


def open_session(group: Group, options: ExecutionOptions) -> BenchmarkSession:
    request = RunRequest.build(group.model_dump(exclude={"trial_count"}) | options.model_dump())
    return BenchmarkSession(request)


def tune_group(group: Group, session: BenchmarkSession) -> list[TuningRecord]:
    """Tune the pairs that have no tuning under the group's budget, and return their searches."""
    request = session.request
    if not (
        untuned := [pair for pair in session.pairs if _needs_tuning(pair, group, request.output_directory)]
    ):
        return []
    budget = {"trials": group.trial_count, "seeds": 1}
    return session.tune(TuneRequest.build(request.model_dump(exclude={"saved_kinds"}) | budget), untuned)


def _needs_tuning(pair: MethodTaskPair, group: Group, output_directory: Path) -> bool:
    # Only a probe shows whether a user's plugin is unchanged. If it is, every trial is stored already.
    if group.trial_count and pair.input_versions and resolve_settings(pair, output_directory).is_own:
        return True
    return not _find_reusable_tuning(pair, group, output_directory)


def _find_reusable_tuning(pair: MethodTaskPair, group: Group, output_directory: Path) -> str | None:
    """Return the source of the pair's settings, or None if it has to be tuned under the group's budget."""
    settings = resolve_settings(pair, output_directory)
    if not group.trial_count:
        return settings.source
    is_reusable = settings.is_current and settings.budget == (count_trials(pair, group.trial_count), 1)
    return settings.source if is_reusable else None
