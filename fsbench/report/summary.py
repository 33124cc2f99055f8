"""The statistics and descriptions of each protocol, computed once for all output formats."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..records.schema import RunRecord, Settings, StorageCost
from ..utils.formatting import format_values
from .focus import Focus
from .metric_formats import BUILTIN_FORMATS, get_format, sanitize_text
from .ranking import Rank, rank_rows
from .statistics import Difference, Row, compute_mean_interval, group_by, group_into_tables, paired_difference
from .supersession import get_protocol_key, is_tuned, select_current_runs
from .timing import Timing, compute_median_times, select_main_environment, select_timing

#: The method that differences and times are relative to.
REFERENCE = "none"
_MAX_NAMED_COUNT = 4


@dataclass(frozen=True, eq=False)
class Entry:
    """A row with its statistics relative to the other rows of its protocol."""

    row: Row
    #: The method name with its `shown` settings. It is the same on every task.
    name: str
    #: `name` with the settings that distinguish this row from other rows of that name.
    label: str
    #: The ranked metric's mean and half-width, or None if no run finished.
    score: tuple[float, float | None] | None
    rank: Rank | None
    #: Why the row is shown apart from the ranking, or "" if it stands for its method.
    exclusion: str
    difference: Difference | None
    timing: Timing | None
    #: The seeds that another row of the protocol has and this row lacks.
    missing_seeds: list[int]

    @property
    def is_leader(self) -> bool:
        return self.rank == (1, 1)

    @property
    def status_counts(self) -> Counter[str]:
        """The number of seeds by status: ok, diverged, failed and missing."""
        return Counter[str](run.status for run in self.row.runs) + Counter(missing=len(self.missing_seeds))

    @cached_property
    def storage(self) -> StorageCost | None:
        """The maximum examples and bytes stored in addition to the network, or None if no run finished."""
        if not (costs := [run.stored for run in self.row.finished if run.stored]):
            return None
        return StorageCost(examples=max(c.examples for c in costs), bytes=max(c.bytes for c in costs))


class ProtocolSummary:
    """The entries of one protocol: a task at one version, with one set of task settings and one data set."""

    def __init__(
        self,
        rows: list[Row],
        is_ambiguous: bool,
        superseded: list[RunRecord],
        focus: Focus,
        omitted_methods: set[str],
    ) -> None:
        """`is_ambiguous` is True if another protocol has the same task name and changed settings."""
        self.runs = [run for row in rows for run in row.runs]
        self.latest = max((row.latest for row in rows), key=lambda run: run.created)
        self.task = sanitize_text(self.latest.task)
        self.metric = metric = self.latest.protocol.metric
        self.is_continual = self.latest.protocol.stages > 1
        self.changed_settings = _merge_changed_settings(rows)
        self.is_ambiguous, self.highlighted = is_ambiguous, focus.highlighted
        #: The methods with results under this protocol that `focus` leaves out.
        self.omitted_methods = sanitize_text(", ".join(sorted(omitted_methods)))
        #: The runs on this task whose code or inputs have since changed.
        self.superseded = [run for run in superseded if run.task == self.latest.task]

        reference = _select_representative([row for row in rows if row.latest.method == REFERENCE])
        row_times = {row: compute_median_times(row.records) for row in rows}
        reference_times = row_times[reference] if reference else {}
        self.environment = select_main_environment(list(row_times.values()), reference_times)
        labels, exclusions = _build_labels(rows), _find_exclusions(rows)
        contenders = [row for row in rows if not exclusions[row]]
        ranks, self.lead, self._tied_rows = rank_rows(contenders, metric)
        seeds = {run.seed for row in contenders or rows for run in row.runs}
        self.entries = [
            Entry(
                row,
                _format_name(row),
                labels[row],
                compute_mean_interval(row.get_values(metric)) if row.finished else None,
                ranks.get(row),
                exclusions[row],
                paired_difference(row, reference, metric) if reference and row is not reference else None,
                select_timing(row_times[row], reference_times, self.environment),
                sorted(seeds - {run.seed for run in row.runs}),
            )
            for row in sorted(rows, key=lambda row: bool(exclusions[row]))
        ]
        self.reference = next((entry for entry in self.entries if entry.row is reference), None)

    @property
    def entry_groups(self) -> list[list[Entry]]:
        """The entries that stand for their methods, then those that are shown apart. An empty group is left out."""
        return group_by(self.entries, lambda entry: bool(entry.exclusion))

    @property
    def verdict(self) -> str:
        """The sentence that opens the table."""
        labels = {entry.row: entry.label for entry in self.entries}
        if lead := self.lead:
            metric_format = get_format(self.metric)
            unit = "points" if metric_format.scale == 100 else f"in {metric_format.heading}"
            margin, p = (
                metric_format.format_number(lead.margin),
                "< 0.001" if lead.p < 0.001 else f"= {lead.p:.1g}",
            )
            return f"{labels[lead.leader]} leads {labels[lead.runner_up]} by {margin} {unit} (p {p})."
        if not (tied := [labels[row] for row in self._tied_rows]):
            return "No clear leader: a ranking needs two comparable methods with at least two seeds each."
        if len(tied) == 1:
            return f"No clear leader: only {tied[0]} is never significantly beaten, but it does not beat every other."
        names = tied if len(tied) <= _MAX_NAMED_COUNT else [*tied[:2], f"{len(tied) - 2} others"]
        return f"No clear leader: {', '.join(names[:-1])} and {names[-1]} could each be first."

    def count_left_out(self, row: Row) -> int:
        """Count the records with the settings of `row` that are superseded or repeat a seed."""
        key = get_protocol_key(row.latest), row.latest.method, row.latest.settings.method
        return row.repeated_count + sum(
            (get_protocol_key(r), r.method, r.settings.method) == key for r in self.superseded
        )

    def get_best_first_order(self, metric: str) -> str:
        return "descending" if self.latest.protocol.get_sign(metric) > 0 else "ascending"

    @cached_property
    def representatives(self) -> dict[str, Entry]:
        """One entry for each name, best first, for the overview and the figures."""
        rows = set(map(_select_representative, group_by((e.row for e in self.entries), _format_name)))
        return {entry.name: entry for entry in self.entries if entry.row in rows}

    @cached_property
    def metrics(self) -> list[str]:
        """The names of all recorded metrics, with the ranked metric first."""
        names = {metric for run in self.runs for metric in run.metrics}
        return list(dict.fromkeys([self.metric, *(m for m in BUILTIN_FORMATS if m in names), *sorted(names)]))

    @cached_property
    def caveat(self) -> str:
        return sanitize_text(" ".join(sorted({run.protocol.caveat for run in self.runs})))

    @cached_property
    def data_files(self) -> str:
        """The names of user-supplied data files. Runs may have read the same data under different names."""
        return sanitize_text(
            ", ".join(sorted({format_values(r.locations, "task.") for r in self.runs} - {""}))
        )

    @property
    def scenario(self) -> str:
        heads = "one head each" if self.latest.protocol.multi_head else "one head"
        return f"{self.latest.protocol.stages} stages, {heads}" if self.is_continual else "supervised"

    @property
    def changes_text(self) -> str:
        """The task settings that differ from their defaults, or "" if there are none."""
        settings = format_values(self.changed_settings, "task.")
        return sanitize_text(f"changed protocol: {settings}") if settings else ""

    @property
    def variant_text(self) -> str:
        """The fields that distinguish this protocol from others with its title, or "" if there are none."""
        details = [f"version {self.latest.task_version}", f"data {self.latest.data_checksum[:8]}"]
        details.append(format_values(self.latest.settings.task))
        return sanitize_text(", ".join(details)) if self.is_ambiguous else ""

    @property
    def title(self) -> str:
        scenario = "; ".join(filter(None, [self.scenario, self.changes_text]))
        return f"{self.task} ({scenario})" + f" [{self.variant_text}]" * self.is_ambiguous

    @property
    def warnings(self) -> list[str]:
        """The notes that must accompany `title` wherever these results are shown."""
        texts = {
            "Caveat": self.caveat,
            "Data": self.data_files,
            "Not shown, and not in the ranks": self.omitted_methods,
        }
        return [f"{label}: {text}" for label, text in texts.items() if text]

    @property
    def protocol_notes(self) -> list[str]:
        """The details of `title`, then `warnings`, for outputs that show only the task name."""
        details = (self.changes_text, self.variant_text)
        return [text[0].upper() + text[1:] for text in details if text] + self.warnings

    @property
    def training_size(self) -> int | None:
        size = self.latest.settings.task.get("size")
        return size if isinstance(size, int) and size > 0 else None

    @property
    def family(self) -> str | None:
        """The task name with its training size replaced by N, or None if the name does not contain it."""
        # The last match is the size: cifar10_10 belongs to cifar10_N.
        match = self.training_size and re.fullmatch(rf"(.*)(?<!\d){self.training_size}(?!\d)(.*)", self.task)
        return f"{match[1]}N{match[2]}" if match else None


def summarize_protocols(records: Iterable[RunRecord], focus: Focus | None = None) -> list[ProtocolSummary]:
    """Return a summary of each protocol, sorted by task name and, within a family, by training size."""
    current, superseded = select_current_runs(records)
    focus, tables, omitted = focus or Focus(), [], []
    for rows in group_into_tables(current):
        if shown := [row for row in rows if focus.includes(row.latest)]:
            tables.append(shown)
            omitted.append({row.latest.method for row in rows if row not in shown})
    superseded = list(filter(focus.includes, superseded))
    keys = [(sanitize_text(t[0].latest.task), format_values(_merge_changed_settings(t))) for t in tables]
    summaries = [
        ProtocolSummary(rows, keys.count(key) > 1, superseded, focus, methods)
        for rows, key, methods in zip(tables, keys, omitted, strict=True)
    ]
    return sorted(summaries, key=lambda summary: (summary.family or summary.task, summary.training_size or 0))


def _select_representative(rows: list[Row]) -> Row | None:
    """Of the version used last, prefer the newest full search's row, then most seeds. Never use test scores."""
    runs = [run for row in rows for run in row.records]
    last_run = max(runs, key=lambda run: (run.last_used, run.key), default=None)

    def get_priority(row: Row) -> tuple[Any, ...]:
        run = row.source_run
        search = (
            (not run.tuning.pinned, run.tuning_time, run.tuning.rule == "score")
            if run.tuning and is_tuned(run)
            else ()
        )
        is_last_version = last_run and run.method_version == last_run.method_version
        return is_last_version, search, not run.overridden, len(row.runs), row.latest.created, row.latest.key

    return max(rows, key=get_priority, default=None)


def _find_exclusions(rows: list[Row]) -> dict[Row, str]:
    """Return why each row is not ranked, or "". Default settings are ranked only where no method was tuned."""
    selected = set(map(_select_representative, group_by(rows, lambda row: row.latest.method)))
    has_tuning = any(is_tuned(row.source_run) for row in rows if row in selected)

    def get_reason(row: Row) -> str:
        if any(run.over_budget for run in row.runs):
            return "stores more examples or takes more steps than the task allows"
        if row.source_run.overridden:
            return "set by hand"
        if has_tuning and not is_tuned(row.source_run):
            return "not tuned"
        return "" if row in selected else "another row of this method is ranked"

    return {row: get_reason(row) for row in rows}


def _merge_changed_settings(rows: list[Row]) -> Settings:
    return dict(sorted({n: v for row in rows for n, v in row.latest.protocol.changed.items()}.items()))


def _get_label_fields(row: Row) -> Settings:
    return {"version": row.latest.method_version, **row.latest.settings.method}


def _format_name(row: Row, extra_fields: Iterable[str] = ()) -> str:
    field_names = {*row.latest.shown, *extra_fields}
    values = {name: value for name, value in _get_label_fields(row).items() if name in field_names}
    return sanitize_text(row.latest.method + f" ({format_values(values)})" * bool(values))


def _build_labels(rows: list[Row]) -> dict[Row, str]:
    labels: dict[Row, str] = {}
    for same_name_rows in group_by(rows, _format_name):
        fields = [_get_label_fields(row) for row in same_name_rows]
        varying = [n for n in set().union(*fields) if any(f.get(n) != fields[0].get(n) for f in fields)]
        labels |= {row: _format_name(row, varying) for row in same_name_rows}
    return labels
