"""The HTML pages. Jinja escapes every value, so text from plugins is never interpreted as markup."""

import re
from collections import Counter
from collections.abc import Iterable
from importlib import resources
from statistics import fmean
from typing import NamedTuple

import jinja2
from markupsafe import Markup, escape

from ..records.descriptions import Catalog
from ..records.storage import compute_digest
from ..utils.formatting import format_values
from . import columns, inline_plots, overview, tables
from .charts import Chart
from .command import build_command
from .metric_formats import NO_VALUE, get_format, sanitize_text
from .reported import PAPER
from .statistics import group_by
from .summary import REFERENCE, Entry, ProtocolSummary
from .timing import Environment, compute_median_times

_ASSETS = ("leaderboard.css", "leaderboard.js")


class FigureFile(NamedTuple):
    #: The protocols whose results the figure shows.
    summaries: list[ProtocolSummary]
    chart: Chart
    #: Relative to the site root, without a suffix.
    path: str
    width: int
    height: int


class Downloads(NamedTuple):
    """The tables of one section or protocol, and the text of their files by path."""

    tables: list[tables.Table]
    files: dict[str, str]


class SiteContext(NamedTuple):
    sections: list[overview.Section]
    task_stems: dict[ProtocolSummary, str]
    method_stems: dict[str, str]
    figures: list[FigureFile]
    #: By a section's title, or by protocol.
    downloads: dict[object, Downloads]
    catalog: Catalog
    has_manual: bool


def render_pages(site: SiteContext) -> dict[str, str]:
    """Return the text of each page and asset, by its path relative to the site root."""
    links = {summary: f"tasks/{stem}.html" for summary, stem in site.task_stems.items()}
    method_links = {name: f"methods/{stem}.html" for name, stem in site.method_stems.items()}
    jinja = jinja2.Environment(
        loader=jinja2.PackageLoader("fsbench.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    jinja.filters |= {"format_code": _format_code, "allow_breaks": _allow_breaks}
    jinja.globals |= site._asdict() | {"links": links, "method_links": method_links, "paper": PAPER}
    jinja.globals |= {"legend": tables.LEGEND | tables.GLOSSARY, "reference": REFERENCE}
    jinja.globals |= {
        "overview": overview,
        "tables": tables,
        "columns": columns,
        "inline_plots": inline_plots,
    }
    jinja.globals |= {"get_format": get_format, "build_command": build_command, "get_row_id": _get_row_id}
    jinja.globals |= {"describe_provenance": _describe_provenance, "describe_tuning": _describe_tuning}

    template_directory = resources.files("fsbench.report") / "templates"
    pages = {name: (template_directory / name).read_text(encoding="utf-8") for name in _ASSETS}
    for summary, link in links.items():
        pages[link] = jinja.get_template("task.html").render(
            root="../",
            summary=summary,
            description=site.catalog.get_description("task", summary.latest.task),
            protocol_facts=_describe_protocol(summary, site.catalog),
            error_bars=_compute_error_bars(summary),
            reported_table=tables.build_reported_table(summary),
            problem_table=_build_problem_table(summary),
        )
    for name, link in method_links.items():
        description = site.catalog.get_description("method", name)
        results = [(s, entry) for s in links for entry in s.entries if entry.row.latest.method == name]
        declines = {
            group[0][1]: [task for task, _ in group]
            for group in group_by(description.declines.items(), lambda item: item[1])
        }
        pages[link] = jinja.get_template("method.html").render(
            root="../", name=sanitize_text(name), description=description, results=results, declines=declines
        )
    findings = site.catalog.findings_html
    if not site.has_manual:
        findings = re.sub(r'(?s)<a href="manual/[^"]*">(.*?)</a>', r"\1", findings)
    pages["findings.html"] = jinja.get_template("findings.html").render(root="", findings=findings)
    pages["index.html"] = jinja.get_template("index.html").render(root="", totals=_format_totals(links))
    return pages


def _allow_breaks(name: str) -> Markup:
    """Let a narrow column wrap a name between its words."""
    return Markup("<wbr>").join(re.split(r"(?<=[_+=])", name))


def _format_code(text: str) -> Markup:
    """Escape a docstring's text, and mark what it puts between backticks as code."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(sanitize_text(text)))))


def _get_row_id(entry: Entry) -> str:
    """Return an anchor that stays the same while the method has one row."""
    if re.fullmatch(r"[\w+]+( \([\w=., -]+\))?", entry.label, re.ASCII):
        return "row-" + re.sub(r"[ =(,]+", "-", entry.label.rstrip(")"))
    return f"row-{compute_digest(entry.label)[:8]}"


def _format_totals(summaries: Iterable[ProtocolSummary]) -> list[str]:
    runs = [run for summary in summaries for run in summary.runs]
    counts = {"method": len({r.method for r in runs}), "task": len({r.task for r in runs}), "run": len(runs)}
    unfinished = sorted(Counter(run.status for run in runs if run.status != "ok").items())
    totals = [columns.format_count(count, noun) for noun, count in counts.items()]
    return totals + [f"{count:,} {status}" for status, count in unfinished]


def _compute_error_bars(summary: ProtocolSummary) -> dict[Entry, list[str]]:
    """Return the positions of zero and each difference's lower bound, mean and upper bound, in % of one axis."""
    bars = {
        entry: [0, *(d.mean + sign * (d.half_width or 0) for sign in (-1, 0, 1))]
        for entry in summary.entries
        if (d := entry.difference)
    }
    values = [value for bar in bars.values() for value in bar]
    low, high = min(values, default=0), max(values, default=0)
    return {e: [f"{5 + 90 * (x - low) / (high - low or 1):.1f}" for x in bar] for e, bar in bars.items()}


def _describe_protocol(summary: ProtocolSummary, catalog: Catalog) -> dict[str, str]:
    run, facts = summary.latest, catalog.get_description("task", summary.latest.task).facts
    settings, finished = run.settings.task, next((r for r in summary.runs if r.scored), None)
    direction = "higher" if run.protocol.get_sign(summary.metric) > 0 else "lower"
    per_stage = " for each stage" * summary.is_continual
    fields = {
        "Training": f"{settings.get('epochs')} epochs{per_stage}, in batches of {settings.get('batch_size')}",
        "Memory": f"A method may store {settings['memory_size']} examples{per_stage}"
        if "memory_size" in settings
        else "",
        "Ranked by": f"{get_format(summary.metric).heading}, where {direction} is better",
        "Test examples": f"{sum(finished.scored or ()):,}" if finished else "",
        "Files": f"The commands need these in the working directory: {summary.data_files}"
        * bool(summary.data_files),
    }
    return {name: sanitize_text(text) for name, text in (facts | fields).items() if text}


def _describe_tuning(entry: Entry) -> dict[str, str]:
    fields = {"Source": entry.row.source_run.settings_source}
    if tuning := entry.row.source_run.tuning:
        scores = (
            f"{get_format(m).heading} {get_format(m).format_number(v)}" for m, v in tuning.validation.items()
        )
        fields |= {
            "Search": columns.TUNING.get_cell(entry).text,
            "Selected by": f"validation {tuning.rule}",
            "Winner, on validation": ", ".join(scores),
            "Seeds of each trial": ", ".join(map(str, tuning.seeds)),
        }
    return fields


def _describe_provenance(entry: Entry) -> dict[str, str]:
    runs, latest = entry.row.runs, entry.row.latest
    dates = [run.created[:10] for run in runs]
    fields = {
        "Method": f"version {latest.method_version}",
        "Citation": latest.citation,
        "Plugin files": _join_unique(latest.plugin_files),
        "Code": format_values(latest.code.model_dump()),
        "Libraries": _join_unique(format_values(run.libraries) for run in runs),
        "Device": _join_unique(f"{env}, {env.options}" for env in map(Environment.from_run, runs)),
        "Median time": _join_unique(
            f"{columns.format_seconds(seconds)} s of {env.clock} on {env}"
            for env, seconds in compute_median_times(entry.row.records).items()
        ),
        "Run on": _join_unique([min(dates), max(dates)], " to "),
    }
    return {name: text for name, text in fields.items() if text}


def _join_unique(texts: Iterable[str], separator: str = "; ") -> str:
    return separator.join(dict.fromkeys(texts))


def _build_problem_table(summary: ProtocolSummary) -> tables.Table | None:
    """For a task that is a collection of problems, tabulate each problem's mean over the finished seeds."""
    names = dict.fromkeys(name for run in summary.runs for name in run.problems or ())
    rows, metric_format = [{"Problem": name} for name in names], get_format(summary.metric)
    for entry in summary.representatives.values():
        heading = columns.format_marked_label(entry)
        for name, row in zip(names, rows, strict=True):
            scores = [
                run.problems[name] for run in entry.row.finished if run.problems and name in run.problems
            ]
            row[heading] = metric_format.format_number(fmean(scores)) if scores else NO_VALUE
    title = f"Mean {metric_format.heading} on each of {columns.format_count(len(rows), 'problem')}"
    return tables.Table(title, rows, summary.protocol_notes) if rows else None
