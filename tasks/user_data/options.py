"""The settings that override what is inferred from a file, and the names of columns in them."""

import difflib
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

from fsbench import InputError

_MAX_LISTED_COUNT, _MAX_QUOTED_LENGTH = 12, 60


class Options(NamedTuple):
    """The settings of `FileTask` with these names."""

    target: str = ""
    kind: str = "auto"
    ignore: str = ""
    keep: str = ""
    categorical: str = ""
    decimal: str = "auto"
    header: str = "auto"
    image_size: int = 32


def clean_text(text: str) -> str:
    """Compose accents, and reduce all whitespace to single spaces between words."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def fold_text(text: str) -> str:
    """Return the form in which spellings of one name or category are equal, also in full-width letters."""
    return clean_text(unicodedata.normalize("NFKC", text)).casefold()


def quote_names(names: Iterable[object]) -> str:
    quoted = [repr(str(name)[:_MAX_QUOTED_LENGTH]) for name in names]
    omitted_count = len(quoted) - _MAX_LISTED_COUNT
    return ", ".join(quoted[:_MAX_LISTED_COUNT]) + f" and {omitted_count} more" * (omitted_count > 0)


def find_column(name: str, columns: Iterable[str], subject: str) -> str:
    """Return the column that `name` means in any letter case. An error begins with `subject`."""
    by_folded_name = {fold_text(column): column for column in columns}
    if name in columns:
        return name
    if fold_text(name) in by_folded_name:
        return by_folded_name[fold_text(name)]
    closest = difflib.get_close_matches(fold_text(name), by_folded_name, n=1)
    hint = (
        f"Did you mean {by_folded_name[closest[0]]!r}?" if closest else f"There are {quote_names(columns)}."
    )
    raise InputError(f"{subject}: there is no column {name!r}. {hint}")


def find_columns(options: Options, setting: str, columns: Iterable[str]) -> set[str]:
    """Return the columns that a comma-separated setting names. A name that contains a comma may stand alone."""
    text = getattr(options, setting)
    names = [text] if fold_text(text) in map(fold_text, columns) else text.split(",")
    return {find_column(name, columns, f"task.{setting}") for name in names if name.strip()}
