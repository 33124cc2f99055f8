"""Tables for one column of a paper, with the methods' display names, and their bibliography."""

import re
from collections.abc import Iterable
from dataclasses import replace

from ..records.descriptions import Catalog, Description
from ..records.storage import compute_digest
from . import columns
from .latex import escape_latex, render_fragment
from .summary import Entry, ProtocolSummary
from .tables import INTERVALS, Table, build_protocol_tables

_RANK_NOTE = (
    "A range of ranks is a tie (paired t tests, Holm-corrected at 5%). Bold: better than every other."
)


def build_paper_tables(summary: ProtocolSummary) -> list[Table]:
    """Return the protocol's tables with fewer columns. A note gives the seeds and the tuning budgets instead."""

    def build_columns(summary: ProtocolSummary, entries: list[Entry]) -> list[columns.Column]:
        selected = [columns.METHOD, columns.make_metric_column(summary.metric)]
        selected += [columns.RANK] * any(entry.rank for entry in entries)
        selected += [columns.RUNS] * (len(run_counts) > 1)
        return selected + [columns.make_difference_column(summary)] * bool(
            summary.reference and len(run_counts) == 1
        )

    run_counts = {columns.RUNS.get_cell(entry).text for entry in summary.entries}
    budgets = {columns.format_runs(t) for e in summary.entries if (t := e.row.source_run.tuning)}
    notes = [INTERVALS + f" Seeds: {min(run_counts)}." * (len(run_counts) == 1), _RANK_NOTE]
    notes.append(
        f"Tuning on validation data: {', '.join(sorted(budgets))}." if budgets else "No method was tuned."
    )
    notes += [
        note
        for note in columns.build_published_notes(summary)
        if not note.startswith(("Time", "On edge", "‡"))
    ]
    return build_protocol_tables(summary, build_columns, notes)


def render_paper_table(table: Table, label: str, catalog: Catalog) -> str:
    """A row's first cell begins with its method's name, which becomes the display name."""
    heading, rows = next(iter(table.rows[0])), []
    cited: dict[str, str] = {}
    for row in table.rows:
        name, separator, rest = row[heading].partition(" ")
        rows.append(
            row | {heading: (catalog.get_description("method", name).display_name or name) + separator + rest}
        )
        cited |= {part.display_name or part.name: _get_key(part) for part in _list_cited([name], catalog)}
    citations = ", ".join(rf"{escape_latex(name)}~\cite{{{key}}}" for name, key in cited.items())
    return render_fragment(replace(table, rows=rows), label, citations and f"Methods: {citations}.")


def render_bibliography(method_names: Iterable[str], catalog: Catalog) -> str:
    entries = {
        _get_key(part): part.bibtex or _format_entry(part) for part in _list_cited(method_names, catalog)
    }
    return "\n".join(f"{entries[key]}\n" for key in sorted(entries))


def _list_cited(method_names: Iterable[str], catalog: Catalog) -> list[Description]:
    parts = (catalog.get_description("method", part) for name in method_names for part in name.split("+"))
    return [part for part in parts if part.citation]


def _get_key(description: Description) -> str:
    match = re.match(r"@\w+\s*\{\s*([\w:.-]+)\s*,", description.bibtex, re.ASCII)
    return match[1] if match else f"fsbench-{compute_digest(description.citation)[:8]}"


def _format_entry(description: Description) -> str:
    # BibTeX counts braces even after a backslash.
    text = escape_latex(description.citation.replace("{", "(").replace("}", ")"))
    return f"@misc{{{_get_key(description)},\n  key = {{{_get_key(description)}}},\n  note = {{{text}}},\n}}"
