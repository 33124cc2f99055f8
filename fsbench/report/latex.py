"""Tables as LaTeX fragments and as one document. They need only booktabs, and are never scaled down."""

import re
import textwrap
import unicodedata

from .tables import LEGEND, Table

_SYMBOLS = {c: "\\" + c for c in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"{}`{}",
    # At the start of a row, these would be read as arguments of the line break before them.
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "±": r"$\pm$",
    "−": "$-$",
    "×": r"$\times$",
    "≈": r"$\approx$",
    "†": r"$\dagger$",
    "‡": r"$\ddagger$",
    "Δ": r"$\Delta$",
    "Θ": r"$\Theta$",
    "–": "--",
    "—": "---",
    "’": "'",
    "ß": r"\ss{}",
    "ø": r"\o{}",
}
_GREEK_NAMES = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi"
_SYMBOLS |= {chr(ord("α") + index): f"$\\{name}$" for index, name in enumerate(_GREEK_NAMES.split())}
_SYMBOLS |= {
    "π": r"$\pi$",
    "ρ": r"$\rho$",
    "σ": r"$\sigma$",
    "τ": r"$\tau$",
    "φ": r"$\phi$",
    "ω": r"$\omega$",
}
_ACCENTS = {
    "\u0300": "`",
    "\u0301": "'",
    "\u0302": "^",
    "\u0303": "~",
    "\u0308": '"',
    "\u030c": "v",
    "\u0327": "c",
}

_PREAMBLE = r"""\documentclass{article}
\usepackage[margin=2cm]{geometry}
\usepackage{booktabs}
\begin{document}
\section*{Leaderboard}"""


#: The characters that fit, at the size \small, on a page with margins of 2 cm and in a column of 3.25 inches.
_PAGE_CHARACTERS, _COLUMN_CHARACTERS = 100, 50
#: The lines of one float, which leave room on a page for its caption and notes.
_MAX_FLOAT_LINES, _HEADING_LINES = 36, 3
#: Longer cells wrap.
_MAX_CELL_CHARACTERS, _GAP_CHARACTERS = 20, 2


def render_fragment(table: Table, label: str, last_line: str = "") -> str:
    """Return a `table` environment for one column of a paper, labelled tab:`label`. `last_line` is LaTeX."""
    *lines, end = _render_table(table, _COLUMN_CHARACTERS, re.sub(r"[^\w-]", "-", label, flags=re.ASCII))
    return "\n".join([*lines, *filter(None, [last_line]), end, ""])


def render_latex(tables: list[Table]) -> str:
    lines = [_PREAMBLE, *(rf"\paragraph{{{topic}.}} {escape_latex(text)}" for topic, text in LEGEND.items())]
    for number, table in enumerate(tables, 1):
        # LaTeX limits the number of pending floats, and \clearpage flushes them.
        lines += ["", *_render_table(table, _PAGE_CHARACTERS), *[r"\clearpage"] * (number % 12 == 0)]
    return "\n".join([*lines, "", r"\end{document}", ""])


def escape_latex(text: str) -> str:
    """Convert `text` to ASCII that any TeX engine typesets literally. Unsupported characters become code points."""
    # A hyphen before a number is a minus sign, and two hyphens must not join into a dash.
    text = re.sub(r"(?<!\S)-(?=\d)", "−", " ".join(text.split()))
    return "".join(_escape_character(c) + "{}" * (text[i : i + 2] == "--") for i, c in enumerate(text))


def _escape_character(character: str) -> str:
    if character in _SYMBOLS:
        return _SYMBOLS[character]
    if " " <= character <= "~":
        return character
    decomposed = unicodedata.normalize("NFD", character)
    letter, accent = decomposed[0], decomposed[1:]
    if letter.isascii() and accent in _ACCENTS:
        return f"\\{_ACCENTS[accent]}{{{letter}}}"
    return f"{{[}}U+{ord(character):04X}{{]}}"


def _render_table(table: Table, max_characters: int, label: str = "") -> list[str]:
    """Columns that do not fit beside each other continue below, and then in a further float."""
    headings, cells = list(table.rows[0]), table.format_cells(escape_latex, r"\textbf{{{}}}".format)
    heading_lines = [
        textwrap.wrap(heading, _MAX_CELL_CHARACTERS, break_long_words=False) for heading in headings
    ]
    cell_lengths = [max(len(row[heading]) for row in table.rows) for heading in headings]
    widths = [
        min(max(length, *map(len, lines), 0), _MAX_CELL_CHARACTERS + 4) + _GAP_CHARACTERS
        for length, lines in zip(cell_lengths, heading_lines, strict=True)
    ]
    blocks = [[0]]
    for index in range(1, len(headings)):
        if sum(widths[i] for i in blocks[-1]) + widths[index] > max_characters and len(blocks[-1]) > 1:
            blocks.append([0])
        blocks[-1].append(index)

    def wrap_cell(text: str, index: int, length: int, position: str) -> str:
        if length <= widths[index] - _GAP_CHARACTERS:
            return text
        text = re.sub(r"\\_|[=+/]", r"\g<0>\\allowbreak{}", text)
        alignment = r"\raggedleft" if index else r"\raggedright"
        return (
            rf"\parbox[{position}]{{{(widths[index] - _GAP_CHARACTERS) / 2:g}em}}{{{alignment} {text}\strut}}"
        )

    def render_block(block: list[int]) -> list[str]:
        head = [wrap_cell(escape_latex(headings[i]), i, len(headings[i]), "b") for i in block]
        body = (
            _format_row([wrap_cell(texts[i], i, len(row[headings[i]]), "t") for i in block])
            for row, texts in zip(table.rows, cells, strict=True)
        )
        start = rf"\par\smallskip\begin{{tabular}}{{@{{}}l{'r' * (len(block) - 1)}@{{}}}}"
        return [start, r"\toprule", _format_row(head), r"\midrule", *body, r"\bottomrule", r"\end{tabular}"]

    lines, blocks_per_float = [], max(1, _MAX_FLOAT_LINES // (len(table.rows) + _HEADING_LINES))
    for first in range(0, len(blocks), blocks_per_float):
        caption = (
            f"{table.title}, continued" if first else ". ".join(filter(None, (table.title, table.summary)))
        )
        lines += [r"\begin{table}[!htbp]", r"\centering", rf"\caption{{{escape_latex(caption)}}}"]
        lines += [rf"\label{{tab:{label}}}"] * bool(label and not first) + [
            r"\small\setlength{\tabcolsep}{4pt}"
        ]
        lines += [line for block in blocks[first : first + blocks_per_float] for line in render_block(block)]
        lines += [
            r"\par\smallskip\raggedright\footnotesize",
            *(rf"{escape_latex(note)}\par" for note in table.notes),
        ]
        lines.append(r"\end{table}")
    return lines


def _format_row(cells: list[str]) -> str:
    return " & ".join(cells) + r" \\"
