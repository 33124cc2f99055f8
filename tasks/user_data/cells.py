"""From a table's text to columns of numbers and columns of categories."""

import math
import re
from collections.abc import Collection

import numpy as np
import pandas as pd

from fsbench import InputError

from .options import fold_text

#: Besides an empty cell, in any letter case.
_MISSING_VALUES = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "<na>", "?"})
_MISSING_NUMBERS = _MISSING_VALUES | {"-", "–", "."}
_UNIT = r"[$€£¥%]?\s?"
#: By `task.decimal`: a number with that decimal mark, and any other mark between its groups of three digits.
_NUMBER_PATTERNS = {
    name: re.compile(
        rf"{_UNIT}(?P<sign>[-+−]?){_UNIT}(?=[{mark}]?\d)(?P<whole>[1-9]\d{{0,2}}(?:[{separator}\s'’]\d{{3}})+|\d*)"
        rf"(?:[{mark}](?P<fraction>\d*))?(?P<exponent>[eE][-+]?\d{{1,3}})?\s?{_UNIT}"
    )
    for name, mark, separator in (("point", ".", ","), ("comma", ",", "."))
}
_MAX_NUMBER_LENGTH = 400


def parse_number(text: str, decimal: str) -> float:
    """Return NaN unless `text` is a finite number with the decimal mark `decimal`."""
    if len(text) > _MAX_NUMBER_LENGTH or not (match := _NUMBER_PATTERNS[decimal].fullmatch(text)):
        return math.nan
    whole = match["whole"] if match["whole"].isdigit() else re.sub(r"\D", "", match["whole"])
    value = float(
        f"{match['sign'].replace('−', '-')}{whole}.{match['fraction'] or 0}{match['exponent'] or ''}"
    )
    return value if math.isfinite(value) else math.nan


def is_number(text: str) -> bool:
    return any(not math.isnan(parse_number(text, decimal)) for decimal in _NUMBER_PATTERNS)


def holds_text(column: pd.Series) -> bool:
    return not pd.api.types.is_numeric_dtype(column)


def is_missing(column: pd.Series) -> pd.Series:
    if not holds_text(column):
        return column.isna()
    if (reading := _Reading(column)).is_mostly_numeric:
        return pd.Series(~reading.is_present[reading.codes], column.index)
    return fold_categories(column) == ""


def fold_categories(column: pd.Series) -> pd.Series:
    """Return each cell as text in the form of `fold_text`, or "" if it is missing."""

    def fold_cell(cell: object) -> str:
        text = fold_text(f"{cell:.15g}" if isinstance(cell, float) else str(cell))
        return "" if text in _MISSING_VALUES else re.sub(r"^(-?\d+)\.0$", r"\1", text)

    codes, cells = pd.factorize(column)
    return pd.Series(np.array([*map(fold_cell, cells), ""], object)[codes], column.index, object, column.name)


def convert_columns(
    table: pd.DataFrame, decimal: str, categorical: Collection[str]
) -> tuple[pd.DataFrame, str]:
    """Convert each text column that holds mostly numbers to floats, unless it is `categorical`.

    Returns the table, and the decimal mark: `decimal` or, if that is "auto", the one that the numbers imply.
    """
    readings = {
        name: reading
        for name, column in table.items()
        if holds_text(column) and name not in categorical and (reading := _Reading(column)).is_mostly_numeric
    }
    if decimal == "auto":
        decimal = _infer_decimal(readings.values())
    columns = {
        name: readings[name].get_numbers(decimal) if name in readings else c for name, c in table.items()
    }
    return pd.DataFrame(columns), decimal


def convert_numbers(column: pd.Series, decimal: str) -> pd.Series:
    """Return `column` as floats with NaN where it is missing, or raise `InputError` for a cell that is neither."""
    if not holds_text(column):
        return column.astype(float)
    return _Reading(column.astype(object).fillna("").map(str).astype(object)).get_numbers(decimal)


class _Reading:
    """The distinct cells of a text column, read with each decimal mark."""

    def __init__(self, column: pd.Series) -> None:
        self.column = column
        self.codes, self.cells = pd.factorize(column)
        self.is_present = np.array(
            [cell.strip().lower() not in _MISSING_NUMBERS for cell in self.cells], bool
        )
        self.values = {
            d: np.array([parse_number(cell.strip(), d) for cell in self.cells]) for d in _NUMBER_PATTERNS
        }
        self.is_valid = {decimal: ~np.isnan(values) for decimal, values in self.values.items()}

    @property
    def is_mostly_numeric(self) -> bool:
        is_numeric = self.is_valid["point"] | self.is_valid["comma"]
        return bool(2 * is_numeric[self.codes].sum() >= self.is_present[self.codes].sum())

    def describe_first(self, is_selected: np.ndarray) -> str:
        row = is_selected[self.codes].argmax()
        return f"{self.column.iloc[row][:60]!r} in row {self.column.index[row]} of the column {self.column.name!r}"

    def get_numbers(self, decimal: str) -> pd.Series:
        if (is_invalid := self.is_present & ~self.is_valid[decimal]).any():
            raise InputError(
                f"{self.describe_first(is_invalid)} is not a number with a decimal {decimal}; correct or clear the "
                "cell, or name the column in task.categorical or task.ignore"
            )
        return pd.Series(self.values[decimal][self.codes], self.column.index, float, self.column.name)


def _infer_decimal(readings: Collection[_Reading]) -> str:
    """Return the mark that more cells require. Raise `InputError` if none does, and yet the choice matters."""
    counts = {
        decimal: sum(int((r.is_valid[decimal] & ~r.is_valid[other]).sum()) for r in readings)
        for decimal, other in (("point", "comma"), ("comma", "point"))
    }
    if any(counts.values()):
        return max(counts, key=counts.__getitem__)
    for reading in readings:
        is_ambiguous = reading.is_valid["point"] & (reading.values["point"] != reading.values["comma"])
        # If every cell is like 1.234, three decimals are far more likely than no value outside 1,000 to 999,999.
        has_three_decimals = all("." in cell for cell in reading.cells[reading.is_valid["point"]])
        if is_ambiguous.any() and not has_three_decimals:
            raise InputError(
                f"{reading.describe_first(is_ambiguous)} may have a decimal mark or a thousands separator; "
                "set task.decimal=point or task.decimal=comma"
            )
    return "point"
