"""The table and the figure of a sweep."""

from collections import Counter
from pathlib import Path

from ..records.schema import RunRecord, Settings, SweepPoint
from ..records.storage import compute_digest
from ..utils.filesystem import slugify
from ..utils.formatting import format_values
from ..utils.manifest import Manifest
from .charts import Chart, Series, choose_scale, make_point
from .columns import INCOMPLETE_MARK, format_statuses
from .csv_export import render_rows
from .latex import render_fragment
from .metric_formats import get_format, sanitize_text
from .statistics import compute_mean_interval, group_by
from .tables import Table

_CENTRE_MARK = "*"


def write_sweep(points: list[SweepPoint], directory: Path) -> list[Table]:
    """Write STEM.csv, .tex, .svg and .pdf for each task, and return the tables."""
    from .figures import draw_charts

    tables = []
    for group in group_by(points, lambda point: point.runs[0].task):
        stem, table = _make_stem(group), _build_table(group)
        (drawing,) = draw_charts([_build_chart(group)])
        texts = {
            "csv": render_rows(list(map(_list_fields, group))),
            "tex": render_fragment(table, stem),
            "svg": drawing.svg,
        }
        files = {f"{stem}.{suffix}": text.encode() for suffix, text in texts.items()} | {
            f"{stem}.pdf": drawing.pdf
        }
        Manifest(directory / f".{stem}.sha256").write_files(files, ())
        tables.append(
            Table(
                table.title, table.rows, [*table.notes, f"Wrote {directory / stem}.csv, .tex, .svg and .pdf"]
            )
        )
    return tables


def _make_stem(points: list[SweepPoint]) -> str:
    """The hash keeps another grid, or other fixed settings, from replacing these files."""
    run = points[0].runs[0]
    names = [
        run.task,
        *dict.fromkeys(p.runs[0].method for p in points),
        *(n.partition(".")[2] for n in points[0].values),
    ]
    digest = compute_digest([[r.method, r.settings, r.seed, r.data_checksum] for p in points for r in p.runs])
    return f"{slugify('-'.join(names))[:80]}-{run.scored_on}-{digest[:8]}"


def _get_scores(runs: list[RunRecord], metric: str) -> list[float]:
    return [run.metrics[metric] for run in runs if run.status == "ok"]


def _list_notes(points: list[SweepPoint]) -> list[str]:
    run, sources = points[0].runs[0], {point.runs[0].method: point.source for point in points}
    notes = [f"Mean and 95% t interval over {len(points[0].runs)} seed(s), on {run.scored_on} data."]
    notes.append(
        f"Other settings: {'; '.join(f'{source} for {method}' for method, source in sources.items())}."
    )
    notes += ["Do not choose settings by these scores."] * (run.scored_on == "test")
    notes += [f"Caveat: {run.protocol.caveat}"] * bool(run.protocol.caveat)
    changed = {
        name: value for name, value in run.protocol.changed.items() if f"task.{name}" not in points[0].values
    }
    notes += [f"Changed protocol: {format_values(changed, 'task.')}."] * bool(changed)
    if incomplete := [p for p in points if any(run.status != "ok" for run in p.runs)]:
        details = "; ".join(f"{p.runs[0].method} at {format_values(p.values)}" for p in incomplete)
        notes.append(f"{INCOMPLETE_MARK} Some runs diverged or failed, and the mean omits them: {details}.")
    return list(map(sanitize_text, notes))


def _build_table(points: list[SweepPoint]) -> Table:
    first, rows = points[0].runs[0], []
    for point in points:
        statuses = Counter[str](run.status for run in point.runs)
        row = {"Method": point.runs[0].method + f" {_CENTRE_MARK}" * point.is_centre}
        row |= {
            key.rpartition(".")[2] if len(point.values) == 1 else key: str(v)
            for key, v in _align(point, points).items()
        }
        for metric in (first.protocol.metric, "nll"):
            text = get_format(metric).format_sample(_get_scores(point.runs, metric))
            row[get_format(metric).heading] = text + f" {INCOMPLETE_MARK}" * (statuses.keys() != {"ok"})
        rows.append(row | {"Runs": format_statuses(statuses)})
    notes = [f"{_CENTRE_MARK} The values that `run` would use."] * any(point.is_centre for point in points)
    return Table(sanitize_text(f"Sweep on {first.task}"), rows, _list_notes(points) + notes)


def _align(point: SweepPoint, points: list[SweepPoint]) -> Settings:
    """Return the point's values under the first point's names. A combination names a setting with its part."""
    return dict(zip(points[0].values, point.values.values(), strict=True))


def _list_fields(point: SweepPoint) -> dict[str, object]:
    run = point.runs[0]
    fields = {"task": run.task, "method": run.method, "scored_on": run.scored_on, **point.values}
    fields |= {
        "n": len(_get_scores(point.runs, "nll")),
        "seeds": len(point.runs),
        "caveat": run.protocol.caveat,
    }
    for metric in dict.fromkeys(metric for run in point.runs for metric in run.metrics):
        interval = compute_mean_interval(_get_scores(point.runs, metric))
        fields |= dict(zip((f"{metric}.mean", f"{metric}.half_width"), interval, strict=True))
    return dict(fields)


def _build_chart(points: list[SweepPoint]) -> Chart:
    first, metric = points[0].runs[0], points[0].runs[0].protocol.metric
    x_name, *other_names = points[0].values
    x_values = list(dict.fromkeys(_align(point, points)[x_name] for point in points))
    scale, positions = choose_scale(x_values)
    lines: dict[str, list[SweepPoint]] = {}
    for point in points:
        others = format_values({name.partition(".")[2]: _align(point, points)[name] for name in other_names})
        lines.setdefault(sanitize_text(", ".join(filter(None, (point.runs[0].method, others)))), []).append(
            point
        )
    series = []
    for label, line in lines.items():
        scores = {positions[_align(point, points)[x_name]]: _get_scores(point.runs, metric) for point in line}
        series.append(Series(label, label, sorted(make_point(x, y, metric) for x, y in scores.items() if y)))
    ticks = {
        position: sanitize_text(f"{value:g}" if type(value) is float else str(value))
        for value, position in positions.items()
    }
    return Chart(
        "sweep",
        sanitize_text(first.task),
        "Sweep",
        sanitize_text(x_name),
        metric,
        series,
        _list_notes(points),
        first.protocol,
        scale,
        first.scored_on,
        ticks,
    )
