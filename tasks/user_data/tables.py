"""Reading a CSV or TSV file as a table of text."""

import itertools
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd

from fsbench import InputError

from .cells import fold_categories, is_number
from .options import clean_text, find_column, fold_text, quote_names
from .raw_data import MAX_COLUMN_COUNT, MAX_ROW_COUNT, MAX_TEXT_BYTES, RawData, require_at_most

_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".data")
#: The characters from which the dialect is detected.
_SAMPLE_LENGTH = 50_000
_SUMMARY_LABEL = re.compile(r"(?i)(grand )?(totals?|sum|mean|average):?")


def read_labelled_table(path: Path, header: str, target: str) -> RawData:
    table, remarks = read_table(path, header)
    table = table.loc[
        :, [not name.startswith("column ") or (cells != "").any() for name, cells in table.items()]
    ]
    target = find_column(target, table.columns, "task.target") if target else table.columns[-1]
    return RawData(table.drop(columns=target), table[target], remarks=tuple(remarks))


def read_table(path: Path, header: str) -> tuple[pd.DataFrame, list[str]]:
    """Return the cells as text, without blank rows, titles and totals, and remarks on what was skipped."""
    rows = _read_rows(path)
    filled_counts = {number: sum(map(bool, row)) for number, row in rows.items()}
    if not (numbers := [number for number, count in filled_counts.items() if count > 1]):
        raise InputError(f"{path} must have at least two columns, separated by commas, semicolons or tabs")
    # A title or a note fills few cells. A header may lack one name, that of an index column.
    typical_count = np.median([filled_counts[number] for number in numbers])
    first = next(number for number in numbers if filled_counts[number] > typical_count / 2)
    skipped = [number for number in rows if number < first]
    labels = [next(filter(None, rows[number])) for number in numbers]
    if _SUMMARY_LABEL.fullmatch(labels[-1]) and labels.count(labels[-1]) == 1:
        skipped.append(numbers[-1])
    remarks = [
        f"skipped row {n}, a title or a total: {quote_names(filter(None, rows.pop(n)))}" for n in skipped
    ]
    [(width, _)] = Counter(len(rows[number]) for number in numbers if number in rows).most_common(1)
    require_at_most(f"the number of columns of {path}", width, MAX_COLUMN_COUNT)
    for number, row in rows.items():
        if any(row[width:]) or (len(row) < width and filled_counts[number] > 1 and number != first):
            raise InputError(f"row {number} of {path} has {len(row)} cells, but most rows have {width}")
    table = pd.DataFrame([(row + [""] * width)[:width] for row in rows.values()], list(rows), dtype=object)
    if (table.iloc[:, len(rows[first]) :] != "").any(axis=None):
        raise InputError(
            f"the header of {path}, row {first}, has {len(rows[first])} cells, but most rows have {width}"
        )
    names = list(map(clean_text, table.iloc[0]))
    if header == "yes" or (header == "auto" and _is_header(names, table.iloc[1:])):
        table, names[0] = table.iloc[1:], names[0] or ("Unnamed: 0" if (table[0] != "").any() else "")
    else:
        names = [""] * width
        remarks.append("the file has no header, so its columns are numbered (task.header)")
    table.columns = [name or f"column {index + 1}" for index, name in enumerate(names)]
    if table.columns.has_duplicates:
        raise InputError(
            f"{path} has several columns named {quote_names(table.columns[table.columns.duplicated()])}"
        )
    return table, remarks[-10:]


def _read_rows(path: Path) -> dict[int, list[str]]:
    """Return the rows that are not blank, by their number in a spreadsheet."""
    import clevercsv

    if path.suffix.lower() not in _SUFFIXES:
        raise InputError(
            f"{path} must be a directory of images, or have one of the suffixes .npz, {', '.join(_SUFFIXES)}; "
            "save a spreadsheet as CSV"
        )
    require_at_most(f"the size of {path} in bytes", path.stat().st_size, MAX_TEXT_BYTES)
    try:
        dialect = clevercsv.wrappers.detect_dialect(path, _SAMPLE_LENGTH)
        if dialect is None:
            raise clevercsv.Error("unknown format")
        # The first quoted cell may come after the sample.
        dialect.quotechar = dialect.quotechar or '"'
        rows = list(itertools.islice(clevercsv.stream_table(path, dialect), MAX_ROW_COUNT + 1))
    except (clevercsv.Error, clevercsv.exceptions.NoDetectionResult, UnicodeError, LookupError) as error:
        cause = str(error) or "unknown format"
        raise InputError(f"{path} is not a readable table ({cause}); save it as UTF-8 CSV") from error
    if len(rows) > MAX_ROW_COUNT:
        raise InputError(f"the number of rows of {path} must be at most {MAX_ROW_COUNT}")
    if dialect.delimiter == " ":  # Further spaces align the columns.
        rows = [list(filter(None, row)) for row in rows]
    return {number: cells for number, row in enumerate(rows, 1) if any(cells := list(map(str.strip, row)))}


def _is_header(first_row: list[str], body: pd.DataFrame) -> bool:
    """It is unless its cells fit their columns: numbers above numbers, and categories that recur below."""
    fits = []
    for cell, (_, column) in zip(first_row, body.items(), strict=True):
        if not cell or not (sample := column[column != ""].iloc[:100]).size:
            continue
        if sample.map(is_number).mean() > 0.5:
            fits.append(is_number(cell) or fold_categories(pd.Series([cell])).item() == "")
        elif 2 * sample.nunique() <= len(sample):
            fits.append(fold_text(cell) in map(fold_text, column.unique()))
    # pandas names the columns of an array 0, 1, 2, …
    is_enumeration = len(first_row) > 3 and first_row[:-1] == list(map(str, range(len(first_row) - 1)))
    return is_enumeration or not (fits and all(fits))
