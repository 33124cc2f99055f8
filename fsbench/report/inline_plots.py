"""Small plots that a page draws as SVG itself. There is one for each row and series, too many for Matplotlib."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .charts import choose_scale, list_trials
from .metric_formats import get_format, sanitize_text
from .summary import Entry

#: The runs of a row whose curves are drawn.
MAX_CURVE_COUNT = 3
_WIDTH, _HEIGHT = 200, 90
#: A series of positive values that spans this factor gets a logarithmic axis.
_LOG_RATIO = 30


class InlinePlot(NamedTuple):
    title: str
    x_label: str
    #: The labels of the axes' two ends.
    x_ends: tuple[str, str]
    y_ends: tuple[str, str]
    #: The `d` attribute of each path.
    paths: list[str]
    has_markers: bool


def build_curve_plots(entry: Entry) -> list[InlinePlot]:
    """Return a plot of each series of the training curves, with a line for each of the first seeds."""
    metric = entry.row.latest.protocol.metric
    lines: dict[str, list[list[tuple[int, float]]]] = {}
    for run in [run for run in entry.row.runs if run.curves][:MAX_CURVE_COUNT]:
        assert run.curves
        columns = {"Loss": run.curves.loss, "Penalty": run.curves.penalty} | run.curves.diagnostics
        scale = get_format(metric).scale
        columns[f"Validation {get_format(metric).heading}"] = [
            y and scale * y for y in run.curves.validation or ()
        ]
        for name, column in columns.items():
            if any(column):
                points = [(x, y) for x, y in zip(run.curves.step, column, strict=True) if y is not None]
                lines.setdefault(name, []).append(points)
    plots = []
    for name, series in lines.items():
        steps, values = zip(*(point for line in series for point in line), strict=True)
        is_log = 0 < _LOG_RATIO * min(values) < max(values)
        title, ends = name + ", log scale" * is_log, ("0", str(max(steps)))
        plots.append(
            _build_plot(title, "step", (0, max(steps)), ends, series, is_log, has_markers=len(series[0]) < 8)
        )
    return plots


def build_trial_plots(entry: Entry) -> list[InlinePlot]:
    """Return a plot of the trials' validation scores against each searched setting."""
    metric_format, plots = get_format(entry.row.latest.protocol.metric), []
    for name, trials in list_trials(entry).items():
        scale, positions = choose_scale([value for value, _ in trials])
        if points := [(positions[value], metric_format.scale * y) for value, y in trials if y is not None]:
            points = [(math.log(x) if scale == "log" else x, y) for x, y in points]
            ends = [choose(positions, key=positions.__getitem__) for choose in (min, max)]
            low, high = (math.log(positions[end]) if scale == "log" else positions[end] for end in ends)
            labels = (_format_tick(ends[0]), _format_tick(ends[1]))
            x_label = name + ", log scale" * (scale == "log")
            single_points = [[point] for point in points]
            plots.append(
                _build_plot(metric_format.heading, x_label, (low, high), labels, single_points, False, True)
            )
    return plots


def _format_tick(value: object) -> str:
    return f"{value:.3g}" if isinstance(value, float) else sanitize_text(str(value))[:12]


def _build_plot(
    title: str,
    x_label: str,
    x_range: tuple[float, float],
    x_ends: tuple[str, str],
    lines: Sequence[Iterable[tuple[float, float]]],
    is_log: bool,
    has_markers: bool,
) -> InlinePlot:
    convert = math.log if is_log else float
    low, high = (choose(y for line in lines for _, y in line) for choose in (min, max))

    def format_point(x: float, y: float) -> str:
        right = (x - x_range[0]) / (x_range[1] - x_range[0] or 1)
        down = (convert(high) - convert(y)) / (convert(high) - convert(low) or 1)
        return f"{_WIDTH * right:.0f} {_HEIGHT * down:.0f}"

    # A segment of zero length with round caps is a marker.
    separator, end = ("h0M", "h0") if has_markers else ("L", "")
    paths = [f"M{separator.join(format_point(*point) for point in line)}{end}" for line in lines]
    y_ends = f"{low:.4g}", f"{high:.4g}"
    paths = ["".join(paths)] if has_markers else paths
    return InlinePlot(sanitize_text(title), sanitize_text(x_label), x_ends, y_ends, paths, has_markers)
