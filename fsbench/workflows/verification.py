"""Rerunning stored results, to check that they are reproducible."""

import tempfile
from pathlib import Path

from ..execution.options import RunRequest, Selection
from ..records.discovery import get_published_directory, read_runs
from ..records.schema import RunRecord
from ..report.metric_formats import NO_VALUE, get_format, sanitize_text
from ..report.statistics import Row
from ..report.tables import Table
from .comparison import ExpectedProbe, compare_runs, get_score_tolerance
from .reference_probes import find_reference
from .session import BenchmarkSession
from .stored_rows import StoredRow, get_reproducible_runs, list_names, select_stored_rows

PASSING_VERDICTS = ("identical", "close")
_NO_PROBE_NOTE = (
    "Probe `missing`: the run has no probe, so only the weaker comparison was made. "
    "It detects a penalty that has vanished, but can miss other changes of the method's code."
)


def verify_results(directories: list[Path], selection: Selection) -> Table:
    """Rerun the first seeds of each stored row of the selected methods and tasks, each in an empty directory."""
    stored_rows = select_stored_rows(read_runs(directories or [get_published_directory()]), selection)
    _validate_rows(stored_rows)
    lines = [
        _verify_run(row, stored, row_selection)
        for row, row_selection in stored_rows
        for stored in get_reproducible_runs(row)[: selection.seed_count]
    ]
    headings = dict.fromkeys(heading for line in lines for heading in line)
    # Each ranked metric has a column of its own, and these stay together.
    ordered = sorted(
        headings,
        key=lambda h: (
            h not in ("Method", "Task", "Seed"),
            not h.startswith("Stored"),
            not h.startswith("Rerun"),
        ),
    )
    method_names, task_names = list_names("method", selection.methods), list_names("task", selection.tasks)
    return Table(
        sanitize_text(f"{','.join(method_names)} on {','.join(task_names)}"),
        [{heading: line.get(heading, NO_VALUE) for heading in ordered} for line in lines],
        [_NO_PROBE_NOTE] if any(line["Probe"] == "missing" for line in lines) else [],
    )


def _validate_rows(stored_rows: list[StoredRow]) -> None:
    """Raise `InputError` for an invalid setting or missing data, before any row trains."""
    loaded_tasks = set()
    with tempfile.TemporaryDirectory() as directory:
        for _, selection in stored_rows:
            session = BenchmarkSession(RunRequest.build(selection.model_dump() | {"out": directory}))
            if selection.tasks not in loaded_tasks:
                session.load_data(lambda data: data.final)
                loaded_tasks.add(selection.tasks)


def _verify_run(row: Row, stored: RunRecord, selection: Selection) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as directory:
        keywords = {"out": directory, "first_seed": stored.seed, "seeds": 1}
        *_, rerun = BenchmarkSession(RunRequest.build(selection.model_dump() | keywords)).run()
    metric, (expected_probe, probe_source) = stored.protocol.metric, _find_probe(stored)
    comparison = compare_runs(row, stored, rerun, expected_probe)

    is_fraction = get_format(metric).is_bounded
    unit = " %" * is_fraction

    def format_value(value: float) -> str:
        return f"{100 * value:.3f}" if is_fraction else f"{value:.5g}"

    def format_score(run: RunRecord) -> str:
        return format_value(run.metrics[metric]) if metric in run.metrics else NO_VALUE

    has_scores = stored.status == rerun.status == "ok"
    return {
        "Method": sanitize_text(stored.method),
        "Task": sanitize_text(stored.task),
        "Seed": str(stored.seed),
        f"Stored {sanitize_text(metric)}{unit}": format_score(stored),
        f"Rerun{unit}": format_score(rerun),
        "Tolerance": format_value(get_score_tolerance(row, stored, rerun)) if has_scores else NO_VALUE,
        "Probe": probe_source,
        "Verdict": comparison.verdict,
        "Differs in": ", ".join(comparison.mismatches) or NO_VALUE,
    }


def _find_probe(stored: RunRecord) -> tuple[ExpectedProbe | None, str]:
    """Return the probe that a rerun of `stored` must reproduce, and its source as the table shows it."""
    if stored.probe:
        return ExpectedProbe(stored.probe, stored.device), "stored"
    if not stored.took_steps:
        return None, "no steps"
    if stored.is_published and (reference := find_reference(get_published_directory(), stored)):
        return ExpectedProbe(reference.probe, reference.device), "reference"
    return None, "missing"
