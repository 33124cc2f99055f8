"""Building a leaderboard from result directories."""

from collections.abc import Iterable
from pathlib import Path

from ..records.descriptions import read_catalog
from ..records.discovery import find_runs
from ..records.schema import RunRecord
from ..report.focus import Focus
from ..report.supersession import select_current_runs
from ..utils.console import log_message


def build_leaderboard(
    directories: Iterable[Path],
    published: bool,
    site_directory: Path | None,
    methods: Iterable[str] = (),
    tasks: Iterable[str] = (),
    highlighted: Iterable[str] = (),
) -> tuple[list[RunRecord], Focus]:
    """Return all records that were read and the selection of them. With a `site_directory`, write the site."""
    runs_by_directory = find_runs(directories, published)
    records = [run for runs in runs_by_directory.values() for run in runs]
    focus = Focus.resolve(records, methods, tasks, highlighted)
    if site_directory is not None:
        from ..report.site import write_leaderboard

        write_leaderboard(records, site_directory, read_catalog(runs_by_directory), focus)
    for directory, runs in runs_by_directory.items():
        source = "the published results" if all(run.is_published for run in runs) else directory
        log_message(f"Read {len(runs)} run(s) from {source}")
    if superseded := select_current_runs(records)[1]:
        pairs = ", ".join(sorted({f"{run.method} on {run.task}" for run in superseded}))
        log_message(f"Left out {len(superseded)} run(s) whose code or inputs have since changed: {pairs}")
    return records, focus
