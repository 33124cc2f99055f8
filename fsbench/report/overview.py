"""The methods × tasks table, split into sections to limit its width."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .aggregates import Estimate, estimate_improvement, estimate_mean_ranks
from .columns import EMPTY_CELL, INCOMPLETE_NOTE, Cell, format_statuses, make_metric_column
from .metric_formats import get_format, sanitize_text
from .statistics import build_score_matrix, group_by
from .summary import REFERENCE, ProtocolSummary

_SETTINGS_NOTE = "Where a method ran with several settings, its tuned row is shown; the task has them all."
_MAX_HEADLINE_TASKS = 3
UNRANKED_MARK = "(not ranked)"


class Standing(NamedTuple):
    """A method across the `task_count` tasks of a section on which it is ranked."""

    method: str
    task_count: int
    mean_rank: Estimate | None
    improvement: Estimate | None


@dataclass(frozen=True)
class Section:
    title: str
    summaries: list[ProtocolSummary]

    @property
    def method_names(self) -> list[str]:
        """The reference first, then alphabetical order."""
        names = {name for summary in self.summaries for name in summary.representatives}
        return sorted(names, key=lambda name: (name != REFERENCE, name))

    def get_method(self, name: str) -> str:
        """Return the method of one of `method_names`, which may include settings."""
        return next(e.row.latest.method for s in self.summaries if (e := s.representatives.get(name)))

    @cached_property
    def ranked_summaries(self) -> list[ProtocolSummary]:
        """The default protocols that have ranks. A changed one would count its task twice."""
        return [
            s for s in self.summaries if not s.changed_settings and any(entry.rank for entry in s.entries)
        ]

    @cached_property
    def standings(self) -> list[Standing]:
        """The methods by mean rank, then the others. There are none unless two tasks have ranks."""
        if len(self.ranked_summaries) < 2:
            return []
        scores = list(map(_get_signed_scores, self.ranked_summaries))
        methods = sorted(set().union(*scores))
        common = [method for method in methods if all(method in task for task in scores)]
        matrices = [np.array([task[method] for method in common]) for task in scores]
        is_paired = len(common) > 1 and all((~np.isnan(m) @ ~np.isnan(m).T).all() for m in matrices)
        mean_ranks = dict(zip(common, estimate_mean_ranks(matrices), strict=True)) if is_paired else {}
        standings = []
        for method in methods:
            tasks = [task for task in scores if method in task]
            is_compared = method != REFERENCE and all(REFERENCE in task for task in tasks)
            pairs = [np.array([task[method], task[REFERENCE]]) for task in tasks if is_compared]
            improvement = estimate_improvement(pairs) if pairs else None
            standings.append(Standing(sanitize_text(method), len(tasks), mean_ranks.get(method), improvement))
        return sorted(standings, key=lambda s: s.mean_rank.value if s.mean_rank else math.inf)

    @property
    def headline(self) -> str:
        """What leads on this section's tasks."""
        if standings := [standing for standing in self.standings if standing.mean_rank]:
            first, *others = standings
            assert first.mean_rank
            close = [s.method for s in others if s.mean_rank and s.mean_rank.low <= first.mean_rank.high]
            text = f"{first.method} has the best mean rank on {len(self.ranked_summaries)} tasks"
            if len(standings) < len(self.standings):
                text += f" among the {len(standings)} methods that ran on all"
            return text + f", within the uncertainty of {', '.join(close)}" * bool(close) + "."
        return " ".join(f"On {s.task}: {s.verdict}" for s in self.summaries[:_MAX_HEADLINE_TASKS])

    @cached_property
    def footnote_marks(self) -> dict[ProtocolSummary, str]:
        """A mark such as `[1]` for each summary that has `protocol_notes`. Equal footnotes share a mark."""
        texts = list(dict.fromkeys(_format_footnote(s) for s in self.summaries if s.protocol_notes))
        return {s: f"[{texts.index(_format_footnote(s)) + 1}]" for s in self.summaries if s.protocol_notes}

    @property
    def notes(self) -> list[str]:
        notes = list(
            dict.fromkeys(f"{mark} {_format_footnote(s)}" for s, mark in self.footnote_marks.items())
        )
        if not all(entry.row.is_complete for s in self.summaries for entry in s.representatives.values()):
            notes.append(INCOMPLETE_NOTE)
        if any(len(s.representatives) < len(s.entries) for s in self.summaries):
            notes.append(_SETTINGS_NOTE)
        return notes + self._describe_budgets()

    def _describe_budgets(self) -> list[str]:
        """Return a note on the size of each task's largest search, or none if nothing is tuned."""
        tasks_by_count: dict[int, list[str]] = defaultdict(list)
        for summary in self.summaries:
            if tunings := [t for e in summary.representatives.values() if (t := e.row.source_run.tuning)]:
                tasks_by_count[max(tuning.run_count for tuning in tunings)].append(summary.task)
        phrases = [f"{n} on {', '.join(dict.fromkeys(tasks))}" for n, tasks in sorted(tasks_by_count.items())]
        return [f"Tuning runs for each method: up to {'; '.join(phrases)}."] * bool(phrases)

    def format_heading(self, summary: ProtocolSummary) -> str:
        mark = f" {self.footnote_marks[summary]}" if summary in self.footnote_marks else ""
        return f"{summary.task}{mark}, {get_format(summary.metric).heading}"


def build_sections(summaries: list[ProtocolSummary]) -> list[Section]:
    """Return sections for the continual tasks, each family of training sizes, and each other kind of task."""
    member_counts = Counter(summary.family for summary in summaries)

    def get_order_and_title(summary: ProtocolSummary) -> tuple[int, str]:
        if summary.family and member_counts[summary.family] > 1:
            return 1, f"Training size: {summary.family}"
        if summary.is_continual:
            return 0, "Continual learning"
        if summary.latest.protocol.is_regression:
            return 3, "Regression"
        if any(run.problems for run in summary.runs):
            return 4, "Collections of problems"
        if all(run.tuning and run.tuning.rule == "nll" for run in summary.runs):
            return 5, "Selected by NLL"
        return 2, "Supervised learning"

    return [
        Section(get_order_and_title(group[0])[1], group) for group in group_by(summaries, get_order_and_title)
    ]


def get_score_cell(summary: ProtocolSummary, method_name: str) -> Cell:
    entry = summary.representatives.get(method_name)
    return make_metric_column(summary.metric).get_cell(entry) if entry else EMPTY_CELL


def format_rank_and_runs(summary: ProtocolSummary, method_name: str) -> str:
    if not (entry := summary.representatives.get(method_name)):
        return "not run"
    rank = "not ranked, " if entry.exclusion else f"rank {entry.rank}, " * bool(entry.rank)
    return f"{rank}n={format_statuses(entry.status_counts)}"


def _get_signed_scores(summary: ProtocolSummary) -> dict[str, np.ndarray]:
    """Return each ranked method's scores by seed, higher being better."""
    rows = [entry.row for entry in summary.entries if entry.rank]
    scores = summary.latest.protocol.get_sign(summary.metric) * build_score_matrix(rows, summary.metric)
    return {row.latest.method: values for row, values in zip(rows, scores, strict=True)}


def _format_footnote(summary: ProtocolSummary) -> str:
    return " ".join(note.removesuffix(".") + "." for note in summary.protocol_notes)
