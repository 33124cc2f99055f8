"""Results as tables of plain text, independent of the output format."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from statistics import mode

from ..records.schema import RunRecord, TuningRecord
from ..utils.formatting import format_values
from . import columns, overview, ranking
from .aggregates import Estimate
from .focus import Focus
from .metric_formats import NO_VALUE, format_metric, get_format
from .reported import get_reported_columns
from .summary import REFERENCE, Entry, ProtocolSummary, summarize_protocols

INTERVALS = (
    "Mean ± half-width of the 95% Student t interval over seeds, on test data. One run has no interval."
)
#: The explanation printed with the published tables, by topic.
LEGEND = {
    "Scores": f"{INTERVALS} A seed sets the initial weights, the order of examples and any training subset. "
    "The interval does not cover the variance of the search or the sampling of the test set.",
    "Ranks": ranking.RANK_RULE,
    "Across tasks": "Mean rank is a method's rank on one seed, averaged over seeds and tasks, among the methods that "
    f"are ranked on all of them. Beats {REFERENCE} is the probability that one of its runs scores better than one of "
    f"{REFERENCE}'s, averaged over tasks. Brackets hold 95% bootstrap intervals over the seeds, not over the tasks.",
    "Differences": f"Δ vs {REFERENCE} is the mean difference to unregularized training over shared seeds, "
    "with its own 95% interval, which is not corrected for multiple comparisons.",
    "Cost": f"Time is the median over seeds, and is compared with {REFERENCE} only on the same device. "
    "Ratios are rounded, since times vary by up to a quarter. "
    "Stores is what a method keeps beside the network: examples (ex.), and all its bytes.",
    "Runs and tuning": "Runs counts the seeds that finished, then any that diverged, failed or are missing. Tuning is "
    "the search on validation data that chose a row's settings: its trials, and its runs, which include the best "
    "trials' further seeds. A setting on edge ended at the end of its search range.",
}
#: The terms of tasks and of metrics, for the pages.
GLOSSARY = {
    "Stages and heads": "Supervised learning trains on one data set. Continual learning trains on several stages in "
    "turn, and averages the score over all of them after the last. A head is a set of outputs: with one head each, "
    "the network is told an example's stage. Training size N is the number of training examples.",
    "Accuracy, NLL, ECE": "Accuracy is the share of correct predictions. NLL is the mean negative log-likelihood of "
    "the targets, in nats. ECE, the expected calibration error, is the mean gap between confidence and accuracy. "
    "Lower is better for the last two.",
    "RMSE, auROC50": "RMSE is the root mean squared error, in the target's units. auROC50 is the area under the ROC "
    "curve up to 50 false positives, and auROC to FPR 0.5 the area up to half of all negatives, both scaled to 1.",
    "Forgetting, backward transfer": "Forgetting is a stage's best accuracy minus its final one. Backward transfer "
    "is its final accuracy minus that just after learning it. Both average all stages but the last.",
    "Reported, measured, seconds": "Reported figures are printed in the paper, and measured ones come from these runs. "
    "Seconds is the median time of a run. Tasks counts those on which a method is ranked.",
}


@dataclass(frozen=True)
class Table:
    title: str
    #: Each row maps column headings to cell text.
    rows: list[dict[str, str]]
    notes: list[str] = field(default_factory=list)
    #: The (row index, heading) of each bold cell.
    bold_cells: frozenset[tuple[int, str]] = frozenset()
    #: The sentence above the rows.
    summary: str = ""

    def format_cells(self, escape: Callable[[str], str], make_bold: Callable[[str], str]) -> list[list[str]]:
        """Return the cells of each row in the markup language that `escape` and `make_bold` implement."""
        return [
            [
                make_bold(escape(text)) if (i, h) in self.bold_cells else escape(text)
                for h, text in row.items()
            ]
            for i, row in enumerate(self.rows)
        ]


def build_result_tables(records: Iterable[RunRecord], focus: Focus | None = None) -> list[Table]:
    """Return the tables of each protocol, with the columns for a terminal."""
    tables = []
    for summary in summarize_protocols(records, focus):
        notes = columns.build_notes(summary)
        if any(entry.rank for entry in summary.entries):
            notes.append("Rank: a range is a tie (paired t tests, Holm-corrected).")
        tables += build_protocol_tables(summary, columns.build_terminal_columns, notes)
    return tables


def build_published_tables(summary: ProtocolSummary) -> list[Table]:
    return build_protocol_tables(
        summary, columns.build_published_columns, columns.build_published_notes(summary)
    )


def get_opening_sentence(summary: ProtocolSummary, entries: list[Entry]) -> str:
    """Return the sentence above one of `summary.entry_groups`. A protocol with a single row compares nothing."""
    if len(summary.entries) == 1:
        return ""
    return columns.describe_exclusions(entries) if entries[0].exclusion else summary.verdict


def build_protocol_tables(
    summary: ProtocolSummary, build_columns: Callable[..., list[columns.Column]], notes: list[str]
) -> list[Table]:
    """The first table has `notes`. Each has the warnings, since it may be copied alone."""
    heading = get_format(summary.metric).heading
    return [
        Table(
            summary.title + ", other rows" * (index > 0),
            [
                {c.heading: c.get_cell(entry).text for c in build_columns(summary, entries)}
                for entry in entries
            ],
            summary.warnings + notes * (index == 0),
            frozenset((row_index, heading) for row_index, entry in enumerate(entries) if entry.is_leader)
            | {
                (i, "Method")
                for i, entry in enumerate(entries)
                if entry.row.latest.method in summary.highlighted
            },
            get_opening_sentence(summary, entries),
        )
        for index, entries in enumerate(summary.entry_groups)
    ]


def build_aggregate_table(section: overview.Section) -> Table | None:
    """Return the methods' standing across the section's tasks, or None if fewer than two tasks have ranks."""
    if not (standings := section.standings):
        return None

    def format_estimate(estimate: Estimate | None, digits: int) -> str:
        return "{1:.{0}f} [{2:.{0}f}, {3:.{0}f}]".format(digits, *estimate) if estimate else NO_VALUE

    rows = [
        {
            "Method": standing.method,
            "Tasks": f"{standing.task_count} of {len(section.ranked_summaries)}",
            "Mean rank": format_estimate(standing.mean_rank, 1),
            f"Beats {REFERENCE}": format_estimate(standing.improvement, 2),
        }
        for standing in standings
    ]
    notes = [f"Tasks: {', '.join(summary.task for summary in section.ranked_summaries)}."]
    notes += [f"{s.task}: {warning}" for s in section.ranked_summaries for warning in s.warnings]
    return Table(f"{section.title}, across tasks", rows, notes)


def build_overview_table(section: overview.Section) -> Table:
    """To fit a page, omit ranks, and show a run count only where it differs from the most common one."""
    modal_count = mode(len(e.row.runs) for s in section.summaries for e in s.representatives.values())
    rows, bold_cells = [{"Method": name} for name in section.method_names], set()
    for summary in section.summaries:
        heading = section.format_heading(summary)
        for index, row in enumerate(rows):
            row[heading] = overview.get_score_cell(summary, row["Method"]).text
            if entry := summary.representatives.get(row["Method"]):
                count_text = columns.format_statuses(entry.status_counts)
                row[heading] += f" (n={count_text})" * (count_text != str(modal_count))
                row[heading] += f" {overview.UNRANKED_MARK}" * bool(entry.exclusion)
                bold_cells |= {(index, heading)} if entry.is_leader else set()
                bold_cells |= {(index, "Method")} if entry.row.latest.method in summary.highlighted else set()
    note = f"n={modal_count} unless stated. A dash without n is a method that was not run."
    return Table(section.title, rows, [note, *section.notes], frozenset(bold_cells))


def build_reported_table(summary: ProtocolSummary) -> Table | None:
    """Return the paper's results for this task, in its order, beside the measured ones; None if it has none."""
    if not (reported := get_reported_columns(summary.task)):
        return None
    rows = []
    for method in reported[0].values:
        alias = reported[0].names.get(method)
        entry = next((e for e in summary.representatives.values() if e.row.latest.method == method), None)
        row = {"Method": (entry.label if entry else method) + f" (the paper's {alias})" * bool(alias)}
        for column in reported:
            heading = column.heading or get_format(column.metric).heading
            row[f"{heading}, reported"] = column.values.get(method, NO_VALUE)
            for measured in map(columns.make_metric_column, filter(None, (column.metric, column.or_metric))):
                row[f"{measured.heading}, measured"] = measured.get_cell(entry).text if entry else "not run"
        rows.append(row)
    notes = [f"Reported by Chen et al., {source}" for source in dict.fromkeys(c.source for c in reported)]
    notes.append("Reported figures come from other code and tuning, and are never ranked with ours.")
    if any(column.metric for column in reported):
        notes.append("Measured: mean ± 95% interval, which is wider than a standard error.")
    if any(columns.INCOMPLETE_MARK in text for row in rows for text in row.values()):
        notes.append(columns.INCOMPLETE_NOTE)
    return Table(f"Reported in the paper, not ranked: {summary.title}", rows, summary.warnings + notes)


def build_tuning_table(tunings: Iterable[TuningRecord]) -> Table:
    rows, notes = [], []
    for tuning in tunings:
        winner, statuses = tuning.winner, Counter[str](trial.status for trial in tuning.trials)
        score = NO_VALUE if winner is None else format_metric(tuning.metric, tuning.validation)
        settings = "none finished" if winner is None else format_values(winner)
        row = {"Method": tuning.method, "Task": tuning.task, "Trials": columns.format_statuses(statuses)}
        rows.append(
            row | {"Budget": columns.format_runs(tuning.summarize()), "Validation": score, "Winner": settings}
        )
        subject = f"{tuning.method} on {tuning.task}"
        for setting in [f"{name}={winner[name]}" for name in tuning.on_edge if winner]:
            notes.append(
                f"{subject}: {setting} is on the edge of its range, so a better value may lie beyond."
            )
        reruns = next((t.reruns for t in tuning.trials if t.settings | tuning.pinned == winner), [])
        if count := sum(rerun.status != "ok" for rerun in reruns):
            notes.append(f"{subject}: no finalist finished on every seed, and the winner failed on {count}.")
    return Table("Tuning", rows, notes)
