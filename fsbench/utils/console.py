"""Terminal output without control characters. Results go to stdout; messages and progress bars to stderr."""

import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

# Without markup or emoji codes, names and messages from plugins stay text.
_stderr = Console(stderr=True, markup=False, emoji=False, highlight=False)


def replace_control_characters(text: str) -> str:
    """Return `text` as one printable line: whitespace becomes a space, and any other unprintable character U+FFFD."""
    return "".join(
        c if c.isprintable() else " " if c.isspace() else "\N{REPLACEMENT CHARACTER}" for c in text
    )


def print_line(text: str = "") -> None:
    print(replace_control_characters(text), flush=True)


def log_message(message: str) -> None:
    _stderr.print(replace_control_characters(message), soft_wrap=True)


def log_tracebacks_and_warnings() -> None:
    """Route uncaught exceptions and warnings through `log_message`, since their text may come from a plugin."""

    def log_lines(text: str) -> None:
        for line in text.rstrip().split("\n"):
            log_message(line)

    def log_warning(message: Any, category: Any, filename: str, lineno: int, *_: Any, **__: Any) -> None:
        log_lines(warnings.formatwarning(message, category, filename, lineno))

    sys.excepthook = lambda *exception_info: log_lines("".join(traceback.format_exception(*exception_info)))
    warnings.showwarning = log_warning


@contextmanager
def show_progress(label: str) -> Iterator[Callable[[float], None]]:
    """Show a transient progress bar, and yield a function that sets its fraction in [0, 1]. Bars may nest."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    with Progress(
        *columns,
        TimeElapsedColumn(),
        console=_stderr,
        transient=True,
        refresh_per_second=4,
        redirect_stdout=False,
        disable=not _stderr.is_terminal,
    ) as progress:
        bar = progress.add_task(replace_control_characters(label), total=1.0)
        yield lambda fraction: progress.update(bar, completed=fraction)
