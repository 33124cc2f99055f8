"""The rows of all protocols as one CSV table of unscaled numbers."""

import csv
import io
import json
from typing import Any

from ..utils.formatting import format_values
from .command import build_command
from .metric_formats import get_format
from .reported import get_reported_columns
from .statistics import compute_mean_interval
from .summary import Entry, ProtocolSummary


def render_csv(summaries: list[ProtocolSummary]) -> str:
    metrics = list(dict.fromkeys(metric for summary in summaries for metric in summary.metrics))
    return render_rows(
        [_build_fields(summary, entry, metrics) for summary in summaries for entry in summary.entries]
    )


def render_rows(rows: list[dict[str, Any]]) -> str:
    """Return CSV in which text stays text. A field that a row lacks is empty."""
    buffer, names = io.StringIO(), dict.fromkeys(name for row in rows for name in row)
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(map(_format_cell, names))
    writer.writerows(map(_format_cell, map(row.get, names)) for row in rows)
    return buffer.getvalue()


def _build_fields(summary: ProtocolSummary, entry: Entry, metrics: list[str]) -> dict[str, Any]:
    run, timing, tuning = entry.row.latest, entry.timing, entry.row.source_run.tuning
    status_counts, reported = entry.status_counts, _parse_reported_score(summary, run.method)
    fields = {
        "task": run.task,
        "method": run.method,
        "label": entry.label,
        "metric": summary.metric,
        **_zip_fields(["mean", "half_width"], entry.score),
        "n": status_counts["ok"],
        **{status: status_counts[status] for status in ("diverged", "failed", "missing")},
        "left_out": summary.count_left_out(entry.row),
        **_zip_fields(["rank_best", "rank_worst"], entry.rank),
        "reference": summary.reference and summary.reference.label,
        **_zip_fields(
            ["difference", "difference_half_width", "difference_p", "difference_n"], entry.difference
        ),
        "changed": format_values(summary.changed_settings, "task."),
        "locations": summary.data_files,
        "caveat": summary.caveat,
        "seconds": timing and timing.seconds,
        "time_ratio": timing and timing.ratio,
        "clock": timing and timing.environment.clock,
        "device": timing and f"{timing.environment}; {timing.environment.options}",
        "stored_examples": entry.storage and entry.storage.examples,
        "stored_bytes": entry.storage and entry.storage.bytes,
        "needs_stage": run.needs_stage,
        "settings_source": entry.row.source_run.settings_source,
        "tuning_trials": tuning.trials if tuning else 0,
        "tuning_seeds": len(tuning.seeds) if tuning else 0,
        "on_edge": " ".join(tuning.on_edge) if tuning else "",
        **_zip_fields(["reported", "reported_standard_error", "reported_source"], reported),
    }
    for metric in metrics:
        interval = compute_mean_interval(values) if (values := entry.row.get_values(metric)) else None
        fields |= _zip_fields([f"{metric}.mean", f"{metric}.half_width"], interval)
    fields |= {name: getattr(run, name) for name in ("task_version", "data_checksum", "method_version")}
    fields |= {f"{kind}_settings": json.dumps(getattr(run.settings, kind)) for kind in ("task", "method")}
    fields["command"] = build_command(entry.row)
    return fields | {"tuning_runs": tuning.run_count if tuning else 0, "not_ranked": entry.exclusion}


def _zip_fields(names: list[str], values: tuple[Any, ...] | None) -> dict[str, Any]:
    return dict(zip(names, values, strict=True)) if values else dict.fromkeys(names)


def _parse_reported_score(summary: ProtocolSummary, method: str) -> tuple[float, float | None, str] | None:
    for column in get_reported_columns(summary.task):
        if column.metric == summary.metric and (text := column.values.get(method)):
            mean, *error = (float(part) / get_format(column.metric).scale for part in text.split("±"))
            return mean, error[0] if error else None, f"Chen et al., {column.source}"
    return None


def _format_cell(value: Any) -> Any:
    if isinstance(value, float):
        # The last digits of a quantile differ between builds of SciPy.
        return f"{value:z.10g}"
    if isinstance(value, str):
        # Spreadsheet programs evaluate text that starts like a formula, and start a row at a carriage return.
        return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + value.replace("\r", " ")
    return value
