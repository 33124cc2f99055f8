"""The columns of a protocol's table, and the notes that explain them."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from ..records.schema import RunRecord, TuningSummary
from .metric_formats import NO_VALUE, get_format, sanitize_text
from .statistics import compute_mean_interval, group_by
from .summary import REFERENCE, Entry, ProtocolSummary
from .timing import round_time_ratio

INCOMPLETE_MARK = "†"
INCOMPLETE_NOTE = "† A row with diverged or failed runs averages the rest, and stands below complete rows."
OTHER_DEVICE_MARK = "‡"


class Cell(NamedTuple):
    text: str
    #: The HTML tables sort cells without a key last in either direction.
    sort_key: float | str | None = None


class Column(NamedTuple):
    heading: str
    get_cell: Callable[[Entry], Cell]


EMPTY_CELL = Cell(NO_VALUE)


def build_published_columns(summary: ProtocolSummary, entries: list[Entry]) -> list[Column]:
    """Return the columns of the HTML, Markdown and LaTeX tables, for one of `summary.entry_groups`."""
    columns = [METHOD, *[RANK] * (not entries[0].exclusion), make_metric_column(summary.metric), RUNS]
    if summary.reference:
        columns.append(make_difference_column(summary))
    secondary_metric = "forgetting" if summary.is_continual else "nll"
    if secondary_metric in summary.metrics[1:]:
        columns.append(make_metric_column(secondary_metric))
    time_column = _make_ratio_column(summary) if summary.reference else _make_seconds_column(summary)
    return [*columns, time_column, STORES, TUNING]


def build_terminal_columns(summary: ProtocolSummary, entries: list[Entry]) -> list[Column]:
    columns = [METHOD, *[RANK] * any(entry.rank for entry in entries), RUNS]
    columns += map(make_metric_column, summary.metrics)
    if summary.is_continual:
        columns += [STORES, NEEDS_STAGE]
    return [*columns, _make_seconds_column(summary), SOURCE]


def make_metric_column(metric: str) -> Column:
    def get_cell(entry: Entry) -> Cell:
        if not (values := entry.row.get_values(metric)):
            return EMPTY_CELL
        mean, half_width = compute_mean_interval(values)
        text = get_format(metric).format_interval(mean, half_width)
        return Cell(text, mean) if entry.row.is_complete else Cell(f"{text} {INCOMPLETE_MARK}")

    return Column(get_format(metric).heading, get_cell)


def make_difference_column(summary: ProtocolSummary) -> Column:
    def get_cell(entry: Entry) -> Cell:
        if not entry.difference or not summary.reference:
            return EMPTY_CELL
        mean, half_width, _, n = entry.difference
        text = get_format(summary.metric).format_interval(mean, half_width, "+")
        text += f" (n={n})" * (n != len(entry.row.finished))
        text += f" {INCOMPLETE_MARK}" * (not (entry.row.is_complete and summary.reference.row.is_complete))
        return Cell(text, mean if entry.row.is_complete else None)

    return Column(f"Δ vs {REFERENCE}", get_cell)


def _make_ratio_column(summary: ProtocolSummary) -> Column:
    def get_cell(entry: Entry) -> Cell:
        if not entry.timing or entry.timing.ratio is None:
            return EMPTY_CELL
        ratio = round_time_ratio(entry.timing.ratio)
        text = f"{'' if entry is summary.reference else '≈'}{ratio:g}×"
        if entry.timing.environment != summary.environment:
            return Cell(f"{text} {OTHER_DEVICE_MARK}")
        return Cell(text, ratio)

    return Column(f"Time vs {REFERENCE}", get_cell)


def _make_seconds_column(summary: ProtocolSummary) -> Column:
    def get_cell(entry: Entry) -> Cell:
        if not entry.timing or entry.timing.environment != summary.environment:
            return EMPTY_CELL
        return Cell(format_seconds(entry.timing.seconds), entry.timing.seconds)

    return Column("Seconds", get_cell)


def format_seconds(seconds: float) -> str:
    return f"{seconds:.{1 if seconds >= 1 else 3}f}"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_statuses(status_counts: Mapping[str, int]) -> str:
    """Return the number of finished runs, then the count of each other status, as in `8 + 2 diverged`."""
    others = (f"{count} {status}" for status, count in sorted(status_counts.items()) if status != "ok")
    return " + ".join([str(status_counts.get("ok", 0)), *others])


def format_marked_label(entry: Entry) -> str:
    return entry.label if entry.row.is_complete else f"{entry.label} {INCOMPLETE_MARK}"


def _get_storage_cell(entry: Entry) -> Cell:
    if not (storage := entry.storage):
        return EMPTY_CELL
    size_text = f"{storage.bytes / 1e6:.2f} MB" if storage.bytes >= 1e4 else f"{storage.bytes} B"
    return Cell(f"{storage.examples} ex., " * bool(storage.examples) + size_text, storage.bytes)


def _count_tuning_runs(run: RunRecord) -> int:
    return run.tuning.run_count if run.tuning else 0


def format_runs(tuning: TuningSummary) -> str:
    return format_count(tuning.run_count, "run") + f" of {tuning.folds} folds" * (tuning.folds > 1)


def _get_tuning_cell(entry: Entry) -> Cell:
    run = entry.row.source_run
    if not (tuning := run.tuning):
        return Cell("not tuned" + ", set by hand" * run.overridden, 0)
    phrases = [format_count(tuning.trials, "trial"), format_runs(tuning)]
    phrases += ["selected by NLL"] * (tuning.rule == "nll")
    phrases += ["under other task settings"] * (tuning.changed != run.protocol.changed)
    phrases += ["then set by hand"] * run.overridden
    phrases += [f"{name} on edge" for name in tuning.on_edge]
    return Cell(sanitize_text(", ".join(phrases)), _count_tuning_runs(run))


def _get_source_cell(entry: Entry) -> Cell:
    run = entry.row.source_run
    return Cell(sanitize_text(run.settings_source) + (f", {format_runs(run.tuning)}" if run.tuning else ""))


def _get_needs_stage_cell(entry: Entry) -> Cell:
    return Cell("yes" if entry.row.latest.needs_stage or entry.row.latest.protocol.multi_head else "no")


METHOD = Column("Method", lambda entry: Cell(entry.label, entry.label))
RANK = Column("Rank", lambda entry: Cell(str(entry.rank), sum(entry.rank)) if entry.rank else EMPTY_CELL)
RUNS = Column("Runs", lambda entry: Cell(format_statuses(entry.status_counts), len(entry.row.finished)))
STORES = Column("Stores", _get_storage_cell)
TUNING = Column("Tuning", _get_tuning_cell)
NEEDS_STAGE = Column("Needs stage", _get_needs_stage_cell)
SOURCE = Column("Settings", _get_source_cell)


def describe_exclusions(entries: list[Entry]) -> str:
    """Return the sentence that opens the rows that are shown apart."""
    reasons = ", or ".join(dict.fromkeys(entry.exclusion for entry in entries))
    advice = " Tuning a method gives it a ranked row." * any(e.exclusion == "not tuned" for e in entries)
    return f"Not ranked: {reasons}.{advice}"


def build_notes(summary: ProtocolSummary) -> list[str]:
    """Return the notes that every table of `summary` needs in addition to `summary.warnings`."""
    entries, environment, notes = summary.entries, summary.environment, []
    if not all(entry.row.is_complete for entry in entries):
        notes.append(INCOMPLETE_NOTE)
    if any(entry.missing_seeds for entry in entries):
        notes.append(
            "Missing: seeds that another row has run. Comparisons use the seeds that two rows share."
        )
    # A method without a searched setting needs a single run.
    if len({_count_tuning_runs(entry.row.source_run) for entry in entries if not entry.exclusion} - {1}) > 1:
        notes.append("Tuning budgets differ between rows.")
    if superseded := summary.superseded:
        methods = sanitize_text(", ".join(sorted({run.method for run in superseded})))
        notes.append(
            f"Left out: {len(superseded)} run(s) of {methods} whose code or inputs have since changed."
        )
    if count := sum(entry.row.repeated_count for entry in entries):
        notes.append(f"Left out: {count} run(s) that repeat a seed on another device or other libraries.")
    local_runs = [run for run in summary.runs if not run.is_published]
    if any(
        len({r.code.task for r in runs}) > 1
        for runs in group_by(local_runs, lambda r: r.libraries.get("fsbench"))
    ):
        notes.append("The task's code changed between these rows, though its version did not.")
    if environment:
        notes.append(sanitize_text(f"Time: median {environment.clock} of a run on {environment}."))
    if labels := [
        entry.label for entry in entries if entry.timing and entry.timing.environment != environment
    ]:
        notes.append(f"Timed on another device or in other batches, so not compared: {', '.join(labels)}.")
    return notes


def build_published_notes(summary: ProtocolSummary) -> list[str]:
    """Return the notes of `build_notes`, then those that explain `build_published_columns`."""
    entries, notes = summary.entries, build_notes(summary)
    if any(
        e.timing and e.timing.ratio is not None and e.timing.environment != summary.environment
        for e in entries
    ):
        explanation = f"Against {REFERENCE} on that other device; not comparable with the other ratios."
        notes.append(f"{OTHER_DEVICE_MARK} {explanation}")
    if summary.reference and summary.reference.label != REFERENCE:
        notes.append(f"The reference is {summary.reference.label}.")
    if any((tuning := entry.row.source_run.tuning) and tuning.on_edge for entry in entries):
        notes.append("On edge: the search ended at the end of a range, so a better value may lie beyond.")
    labels = [entry.label for entry in entries if entry.row.latest.needs_stage]
    if labels and summary.is_continual and not summary.latest.protocol.multi_head:
        notes.append(f"Told each test example's stage, which other methods are not: {', '.join(labels)}.")
    return notes
