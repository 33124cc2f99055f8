"""The data and text of each figure, independent of the plotting library."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Literal, NamedTuple

from ..records.schema import SettingValue, TaskProtocol
from ..utils.filesystem import slugify
from ..utils.formatting import format_values
from .columns import INCOMPLETE_MARK, format_count, format_marked_label, format_statuses
from .metric_formats import get_format, sanitize_text
from .statistics import compute_mean_interval, group_by
from .summary import Entry, ProtocolSummary

_ERROR_BAR_NOTE = "Mean and 95% t interval over seeds."
#: Positive values that span a larger factor get a logarithmic axis.
_LOG_RATIO = 8


class Point(NamedTuple):
    x: float
    y: float
    half_width: float | None = None


class Series(NamedTuple):
    #: Determines the colour and marker, so that a method has the same style in every figure.
    name: str
    label: str
    points: list[Point]


Scale = Literal["linear", "log"]


@dataclass(frozen=True)
class Chart:
    #: "size", "stages", "cost", "sweep", "strength", or "setting-NAME" for another searched setting.
    kind: str
    #: The name of the task or task family.
    subject: str
    title: str
    x_label: str
    metric: str
    series: list[Series]
    #: Drawn inside the figure, so that its PDF is self-contained.
    notes: list[str]
    protocol: TaskProtocol
    x_scale: Scale = "log"
    scored_on: str = "test"
    #: The label of each tick, by its position. If empty, the ticks are chosen automatically.
    x_ticks: Mapping[float, str] = field(default_factory=dict)

    @property
    def shows_trials(self) -> bool:
        return self.kind == "strength" or self.kind.startswith("setting-")

    @property
    def y_label(self) -> str:
        details = self.scored_on + "; lower is better" * (self.protocol.get_sign(self.metric) < 0)
        return f"{get_format(self.metric).heading} ({details})"

    @property
    def max_score(self) -> int | None:
        """The upper bound of the scaled metric, or None if it has none."""
        return get_format(self.metric).scale if get_format(self.metric).is_bounded else None


def build_task_charts(summary: ProtocolSummary) -> list[Chart]:
    names = sorted({name for entry in summary.representatives.values() for name in list_trials(entry)})
    charts = [_build_stages_chart(summary), _build_cost_chart(summary)]
    # A combination's PART.KEY would have a figure to itself, which repeats the plot on the combination's page.
    charts += [_build_sensitivity_chart(summary, name) for name in names if "." not in name]
    return [chart for chart in charts if chart.series]


def list_trials(entry: Entry) -> dict[str, list[tuple[SettingValue, float | None]]]:
    """Return each trial's value and validation score, by searched setting. The score is None if it did not finish."""
    if not (tuning := entry.row.source_run.tuning):
        return {}
    columns = {"strength": [value for value, _ in tuning.history]} | tuning.trial_settings
    scores = [score for _, score in tuning.history]
    return {
        name: list(zip(values, scores, strict=False))
        for name, values in columns.items()
        if set(values) - {None}
    }


def choose_scale(values: Sequence[SettingValue]) -> tuple[Scale, dict[SettingValue, float]]:
    """Return an axis for `values`, and the position of each. Values that are not numbers are evenly spaced."""
    numbers = {
        value: float(value) for value in values if isinstance(value, int | float) and type(value) is not bool
    }
    if len(numbers) == len(set(values)):
        ordered = sorted(numbers.values())
        positive = [number for number in ordered if number > 0]
        if not positive or ordered[0] < 0 or positive[-1] <= _LOG_RATIO * positive[0]:
            return "linear", dict(numbers.items())
        if positive == ordered:
            return "log", dict(numbers.items())
        values = sorted(numbers, key=float)  # A logarithmic axis has no place for 0.
    return "linear", {value: float(index) for index, value in enumerate(dict.fromkeys(values))}


def group_families(summaries: list[ProtocolSummary]) -> list[list[ProtocolSummary]]:
    """Group tasks that differ only in training size. Default settings and data checksum may vary with size."""
    families = group_by(
        (summary for summary in summaries if summary.family),
        lambda s: [s.family, s.latest.task_version, s.metric, s.changed_settings, s.data_files],
    )
    return [family for family in families if len(_drop_ambiguous_sizes(family)) > 1]


def build_size_chart(family: list[ProtocolSummary]) -> Chart:
    """Chart the ranked metric against training size (the paper's Figure 1)."""
    members, metric = _drop_ambiguous_sizes(family), family[0].metric
    series, notes = [], [_ERROR_BAR_NOTE]
    for name in dict.fromkeys(name for member in members for name in member.representatives):
        by_size = {m.training_size or 0: entry for m in members if (entry := m.representatives.get(name))}
        points = [
            make_point(size, e.row.get_values(metric), metric) for size, e in by_size.items() if e.score
        ]
        incomplete = {size: e.status_counts for size, e in by_size.items() if not e.row.is_complete}
        details = "; ".join(f"{size}: n={format_statuses(counts)}" for size, counts in incomplete.items())
        series.append(Series(name, name + f" {INCOMPLETE_MARK}" * bool(incomplete), points))
        notes += [f"{INCOMPLETE_MARK} {name} at {details}."] * bool(incomplete)
    for note in dict.fromkeys(note for member in members for note in member.protocol_notes):
        tasks = [member.task for member in members if note in member.protocol_notes]
        notes.append(note if len(tasks) == len(members) else f"{', '.join(tasks)}. {note}")
    if omitted := dict.fromkeys(member.task for member in family if member not in members):
        notes.append(f"Not drawn, having several protocols: {', '.join(omitted)}.")
    title = "Score against training size"
    return Chart(
        "size",
        str(family[0].family),
        title,
        "Training examples",
        metric,
        series,
        notes,
        family[0].latest.protocol,
    )


def _drop_ambiguous_sizes(family: list[ProtocolSummary]) -> list[ProtocolSummary]:
    protocol_counts = Counter(member.training_size for member in family)
    return [member for member in family if protocol_counts[member.training_size] == 1]


def _build_stages_chart(summary: ProtocolSummary) -> Chart:
    """Chart the mean accuracy on stages 1 to i after training stage i (the paper's Figure 2)."""
    series = []
    for entry in summary.representatives.values():
        if matrices := [run.accuracy_matrix for run in entry.row.finished if run.accuracy_matrix]:
            stages = range(len(matrices[0]))
            means = ([fmean(a for a in m[i][: i + 1] if a is not None) for m in matrices] for i in stages)
            points = [make_point(stage, values, "accuracy") for stage, values in enumerate(means, 1)]
            series.append(Series(entry.name, format_marked_label(entry), points))
    notes = ["Each point averages the stages learned so far.", *_build_test_score_notes(summary)]
    return Chart(
        "stages",
        summary.task,
        "Accuracy over stages",
        "Stages learned",
        "accuracy",
        series,
        notes,
        summary.latest.protocol,
        "linear",
    )


def _build_cost_chart(summary: ProtocolSummary) -> Chart:
    series, omitted, environment = [], [], summary.environment
    for entry in summary.representatives.values():
        timing = entry.timing
        if entry.score and timing and timing.environment == environment and timing.seconds > 0:
            point = make_point(timing.seconds, entry.row.get_values(summary.metric), summary.metric)
            series.append(Series(entry.name, format_marked_label(entry), [point]))
        elif entry.score:
            omitted.append(entry.label)
    notes = [*_build_test_score_notes(summary), sanitize_text(f"Timed on {environment}.")]
    notes += [f"Not drawn, having no comparable time: {', '.join(omitted)}."] * bool(omitted)
    x_label = f"Median {environment.clock if environment else 'time'} of a run (s)"
    return Chart(
        "cost",
        summary.task,
        "Score against cost",
        x_label,
        summary.metric,
        series,
        notes,
        summary.latest.protocol,
    )


def _build_sensitivity_chart(summary: ProtocolSummary, setting: str) -> Chart:
    """Chart the trials of every method that searched `setting`."""
    series, omitted, scale = [], [], get_format(summary.metric).scale
    notes = ["Each point is a tuning trial on validation data. Other settings vary too."]
    by_entry = {
        e: trials for e in summary.representatives.values() if (trials := list_trials(e).get(setting))
    }
    values = [value for trials in by_entry.values() for value, _ in trials]
    # A value of 0 turns a term off. It is left out if the others need a logarithmic axis.
    x_scale, positions = choose_scale([value for value in values if value != 0] or values)
    if x_scale != "log":
        x_scale, positions = choose_scale(values)
    for entry, trials in by_entry.items():
        points = sorted(Point(positions[x], scale * y) for x, y in trials if y is not None and x in positions)
        if points:
            series.append(Series(entry.name, entry.label, points))
        if len(points) < len(trials):
            omitted.append(f"{entry.label} {format_count(len(trials) - len(points), 'trial')}")
        tuning = entry.row.source_run.tuning
        if points and tuning and tuning.changed != entry.row.latest.protocol.changed:
            settings = format_values(tuning.changed, "task.") or "the task's default settings"
            notes.append(sanitize_text(f"{entry.label} was tuned under {settings}."))
    name, is_numeric = (
        sanitize_text(setting),
        all(isinstance(v, int | float) and type(v) is not bool for v in values),
    )
    notes += [f"Not drawn (diverged, failed or at zero {name}): {', '.join(omitted)}."] * bool(omitted)
    return Chart(
        "strength" if setting == "strength" else f"setting-{slugify(setting)[:40].lower()}",
        summary.task,
        f"Score against {name}",
        name,
        summary.metric,
        series,
        notes + summary.protocol_notes,
        summary.latest.protocol,
        x_scale,
        "validation",
        {} if is_numeric else {position: sanitize_text(str(value)) for value, position in positions.items()},
    )


def make_point(x: float, values: Iterable[float], metric: str) -> Point:
    return Point(x, *compute_mean_interval([get_format(metric).scale * value for value in values]))


def _build_test_score_notes(summary: ProtocolSummary) -> list[str]:
    incomplete = [entry for entry in summary.representatives.values() if not entry.row.is_complete]
    details = "; ".join(f"{entry.label}: n={format_statuses(entry.status_counts)}" for entry in incomplete)
    return [_ERROR_BAR_NOTE, *[f"{INCOMPLETE_MARK} {details}."] * bool(incomplete), *summary.protocol_notes]
