"""Rendering of charts as SVG for the HTML pages and as PDF for papers."""

import io
import itertools
import math
import re
import textwrap
import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FixedLocator, FuncFormatter, LogLocator, MaxNLocator, NullLocator

from .charts import Chart, Series
from .palette import REFERENCE_COLOUR, generate_colours
from .summary import REFERENCE

_TEXT_COLOUR, _MUTED_COLOUR, _GRID_COLOUR = "#1c2430", "#566070", "#e3e6eb"
#: The replacement for those colours and the white background in an SVG under `prefers-color-scheme: dark`.
_DARK_COLOURS = {
    _TEXT_COLOUR: "#e4e8ee",
    _MUTED_COLOUR: "#9ba6b5",
    _GRID_COLOUR: "#2b3441",
    "#ffffff": "#161c25",
}
_MARKERS = "osD^vPX<>ph"
_RC_PARAMS = {
    # For the PDF. Matplotlib ships both. STIX matches Times, and embeds much faster than DejaVu.
    "font.family": ["STIXGeneral", "DejaVu Sans"],
    "font.size": 10,
    "text.color": _TEXT_COLOUR,
    "text.parse_math": False,
    "text.hinting": "no_hinting",
    "axes.labelcolor": _TEXT_COLOUR,
    "axes.edgecolor": _GRID_COLOUR,
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": _GRID_COLOUR,
    "lines.solid_capstyle": "round",
    "xtick.bottom": False,
    "ytick.left": False,
    "xtick.color": _MUTED_COLOUR,
    "ytick.color": _MUTED_COLOUR,
    "svg.fonttype": "none",
    "svg.hashsalt": "fsbench",
    # Embed TrueType fonts, because publishers reject the default, Type 3.
    "pdf.fonttype": 42,
}
# In inches. Explicit positions avoid the extra drawing passes of a layout engine.
_WIDTH, _PLOT_HEIGHT, _TOP, _LEFT, _RIGHT, _MARGIN = 5.4, 2.7, 0.42, 0.72, 0.22, 0.14
_X_AXIS_HEIGHT, _LEGEND_LINE_HEIGHT, _NOTE_LINE_HEIGHT = 0.55, 0.19, 0.15
_LEGEND_COLUMNS, _LEGEND_CHARACTERS, _NOTE_CHARACTERS = 4, 72, 90


class _Style(NamedTuple):
    colour: str
    marker: str
    is_highlighted: bool


#: By the name of a series.
_Styles = dict[str, _Style]


class Drawing(NamedTuple):
    svg: str
    pdf: bytes
    #: In CSS pixels.
    width: int
    height: int


def draw_charts(
    charts: list[Chart], leading_names: Sequence[str] = (), highlighted: Collection[str] = ()
) -> list[Drawing]:
    """Draw `charts` with one style per method. Matplotlib's global settings are neither used nor changed."""
    styles = _assign_styles(charts, leading_names, highlighted)
    with (
        matplotlib.style.context(["default", _RC_PARAMS]),
        warnings.catch_warnings(),
    ):
        # A glyph that the font lacks is still correct in the SVG, because the browser renders its text.
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        # Reuse one figure for all charts, because creating its ticks is slower than drawing them.
        figure = Figure()
        axes = figure.add_axes((0, 0, 1, 1))
        return [_draw_chart(chart, figure, axes, styles) for chart in charts]


def _assign_styles(
    charts: list[Chart], leading_names: Sequence[str], highlighted: Collection[str]
) -> _Styles:
    """Give each method a colour of its own. Those of `leading_names` do not depend on what else is drawn."""
    names = sorted({series.name for chart in charts for series in chart.series})
    # A name with settings, such as `kernel_ntk (architecture=mlp)`, has its method's style if it is the only one.
    variant_counts = Counter(name.partition(" ")[0] for name in names)
    keys = {name: base if variant_counts[base := name.partition(" ")[0]] == 1 else name for name in names}
    order = [key for key in dict.fromkeys([*leading_names, *keys.values()]) if key != REFERENCE]
    styles = dict(zip(order, zip(generate_colours(len(order)), itertools.cycle(_MARKERS)), strict=True))
    styles[REFERENCE] = REFERENCE_COLOUR, "o"
    return {name: _Style(*styles[key], name.partition(" ")[0] in highlighted) for name, key in keys.items()}


def _draw_chart(chart: Chart, figure: Figure, axes: Axes, styles: _Styles) -> Drawing:
    for artist in [*axes.lines, *figure.texts, *figure.artists]:
        artist.remove()
    for series in chart.series:
        _plot_series(axes, chart, series, styles[series.name])
    _configure_axes(axes, chart)

    notes = [line for note in chart.notes for line in textwrap.wrap(note, _NOTE_CHARACTERS)]
    legend = list(_lay_out_legend(chart.series))
    legend_height = _LEGEND_LINE_HEIGHT * (legend[-1][1] + 1 if legend else 0)
    bottom = _X_AXIS_HEIGHT + legend_height + _NOTE_LINE_HEIGHT * len(notes) + _MARGIN
    height = _TOP + _PLOT_HEIGHT + bottom
    figure.set_size_inches(_WIDTH, height)
    axes.set_position((_LEFT / _WIDTH, bottom / height, 1 - (_LEFT + _RIGHT) / _WIDTH, _PLOT_HEIGHT / height))

    inches = figure.dpi_scale_trans

    def add_text(x: float, y: float, text: str, **style: Any) -> None:
        figure.text(x, y, text, transform=inches, **style)

    title = f"{chart.title}: {chart.subject}"
    add_text(_MARGIN, height - 0.26, title, size=min(11.5, 680 / len(title)))
    add_text((_LEFT + _WIDTH - _RIGHT) / 2, bottom - 0.4, chart.x_label, ha="center")
    y_centre = bottom + _PLOT_HEIGHT / 2
    add_text(0.22, y_centre, chart.y_label, ha="center", rotation=90, rotation_mode="anchor")
    for x, line, text, labelled_series in legend:
        y = bottom - _X_AXIS_HEIGHT - _LEGEND_LINE_HEIGHT * (line + 0.6)
        is_bold = labelled_series and styles[labelled_series.name].is_highlighted
        add_text(x + 0.17, y, text, size=9.5, weight="bold" if is_bold else "normal")
        if labelled_series:
            colour, marker, _ = styles[labelled_series.name]
            handle = Line2D(
                [x + 0.06], [y + 0.04], color=colour, marker=marker, markersize=5, transform=inches
            )
            figure.add_artist(handle)
    for index, note in enumerate(reversed(notes)):
        add_text(_MARGIN, _MARGIN + _NOTE_LINE_HEIGHT * index - 0.03, note, size=8, color=_MUTED_COLOUR)
    return Drawing(_export_svg(figure), _export_pdf(figure), round(96 * _WIDTH), round(96 * height))


def _plot_series(axes: Axes, chart: Chart, series: Series, style: _Style) -> None:
    colour, marker, factor = style.colour, style.marker, 1.8 if style.is_highlighted else 1
    # A NaN after each error bar breaks the line, so that one Line2D draws all the bars of a series.
    bars = [
        (x, end)
        for x, y, half_width in series.points
        if half_width is not None
        for end in (y - half_width, y + half_width, math.nan)
    ]
    if bars:
        axes.add_line(Line2D(*zip(*bars, strict=True), color=colour, linewidth=1, alpha=0.7))
    line = Line2D([p.x for p in series.points], [p.y for p in series.points], color=colour, marker=marker)
    line.set(markersize=factor * (7 if chart.kind == "cost" else 4.5), markeredgewidth=0, zorder=2 + factor)
    line.set_linewidth(factor * (0.5 if chart.shows_trials else 1.4))
    line.set_linestyle("--" if series.name == REFERENCE else "-")
    axes.add_line(line)


def _configure_axes(axes: Axes, chart: Chart) -> None:
    x_values = sorted({point.x for series in chart.series for point in series.points}) or [1]
    axes.set_xscale(chart.x_scale)
    if chart.kind == "size" or chart.x_ticks:
        axes.xaxis.set_major_locator(FixedLocator(sorted(chart.x_ticks) or x_values, nbins=8))
    elif chart.kind == "stages":
        axes.xaxis.set_major_locator(MaxNLocator(9, integer=True))
    elif chart.x_scale == "linear" or x_values[-1] < 4 * x_values[0]:
        axes.xaxis.set_major_locator(MaxNLocator(5))
    else:
        multiples = (1, 2, 3, 5) if x_values[-1] < 100 * x_values[0] else (1,)
        axes.xaxis.set_major_locator(LogLocator(subs=multiples, numticks=7))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: chart.x_ticks.get(value, f"{value:g}")))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_locator(MaxNLocator(8, steps=[1, 2, 5, 10]))
    axes.relim()
    axes.autoscale()
    # An interval from few seeds can far exceed the metric's range, which would compress the other series.
    low, high = axes.get_ylim()
    if (max_score := chart.max_score) and low < max_score:
        margin = 0.04 * (min(high, max_score) - max(low, 0))
        axes.set_ylim(max(low, -margin), min(high, max_score + margin))


def _lay_out_legend(all_series: list[Series]) -> Iterator[tuple[float, int, str, Series | None]]:
    """Yield (x, line index, text, series), with series None on continuation lines. Long labels span columns."""
    line, column = 0, 0
    for series in all_series:
        for index, text in enumerate(textwrap.wrap(series.label, _LEGEND_CHARACTERS - 4) or [""]):
            span = math.ceil((len(text) + 4) * _LEGEND_COLUMNS / _LEGEND_CHARACTERS)
            if column + span > _LEGEND_COLUMNS or index:
                line, column = line + 1, 0
            x = _MARGIN + column * (_WIDTH - 2 * _MARGIN) / _LEGEND_COLUMNS
            yield x, line, text, None if index else series
            column += span


def _export_svg(figure: Figure) -> str:
    buffer = io.StringIO()
    figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    rules = "".join(
        f'[style*="{attribute}: {light}"]{{{attribute}:{dark}!important}}'
        for light, dark in _DARK_COLOURS.items()
        for attribute in ("fill", "stroke")
    )
    style = "text{font-family:Helvetica,Arial,sans-serif!important}"
    style += f"@media (prefers-color-scheme:dark){{{rules}}}"
    compact = re.sub(r"\s*\n\s*", "\n", buffer.getvalue())
    return compact.replace("</style>", f"{style}</style>", 1)


def _export_pdf(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="pdf", metadata=dict.fromkeys(("CreationDate", "Creator", "Producer")))
    return buffer.getvalue()
