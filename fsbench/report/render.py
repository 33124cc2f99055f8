"""Terminal and Markdown output of tables. Text from plugins is never interpreted as markup."""

import html
import re
from collections.abc import Collection, Iterable

import rich.box
import rich.console
import rich.table

from ..utils.console import replace_control_characters
from .tables import LEGEND, Table

_UNLIMITED_WIDTH = 10_000


def print_table(table: Table, optional_columns: Collection[str] = ()) -> None:
    """Print `table`, dropping `optional_columns` in the given order until it fits the terminal width."""
    console = rich.console.Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _UNLIMITED_WIDTH
    headings = list(table.rows[0])
    for optional_heading in optional_columns:
        widths = (max(len(heading), *(len(row[heading]) for row in table.rows)) + 3 for heading in headings)
        if optional_heading in headings and sum(widths) > console.width:
            headings.remove(optional_heading)
    rich_table = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in headings:
        rich_table.add_column(replace_control_characters(heading), overflow="fold")
    for row in table.rows:
        rich_table.add_row(*(replace_control_characters(row[heading]) for heading in headings))
    console.print(f"\n{replace_control_characters(table.title)}", style="bold")
    if table.summary:
        console.print(replace_control_characters(table.summary))
    console.print(rich_table)
    for note in table.notes:
        console.print(replace_control_characters(note))


def render_markdown(tables: Iterable[Table]) -> str:
    lines = ["# Leaderboard"]
    for topic, text in LEGEND.items():
        lines += ["", f"**{topic}.** {text}"]
    for table in tables:
        headings = list(table.rows[0])
        lines += ["", f"## {_escape_markdown(table.title)}", ""]
        lines += [_escape_markdown(table.summary), ""] * bool(table.summary)
        lines.append(_format_row(map(_escape_markdown, headings)))
        lines.append(_format_row(["---"] * len(headings)))
        lines += map(_format_row, table.format_cells(_escape_markdown, "**{}**".format))
        for note in table.notes:
            lines += ["", _escape_markdown(note)]
    return "\n".join(lines) + "\n"


def _format_row(cells: Iterable[str]) -> str:
    return "| " + " | ".join(cells) + " |"


def _escape_markdown(text: str) -> str:
    # An underscore between letters is never emphasis, and names are more readable with it unescaped.
    text = re.sub(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
    return html.escape(text, quote=False)
