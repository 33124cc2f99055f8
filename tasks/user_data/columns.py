"""Which columns of a table are inputs, and their encoding as standardized numbers."""

import re
from typing import Any

import numpy as np
import pandas as pd

from fsbench import InputError

from .cells import convert_numbers, fold_categories, holds_text
from .options import find_column

MAX_CATEGORY_COUNT, MAX_ENTRY_COUNT = 100, 250_000_000
#: A column with no more distinct values is a category or a count, and never an ID.
_MIN_ID_COUNT = 20
_ID_NAME = re.compile(
    r"(?i:(?:^|[\W_])(?:u?u?id|guid|identifier|mrn)(?:$|[\W_]))|(?i:^index$)|^Unnamed: 0|[a-z](?:Id|ID)$"
)
_MIN_COPY_AGREEMENT, _MIN_COPY_CORRELATION = 0.99, 0.9999


def find_id_reason(column: pd.Series) -> str | None:
    """Return why `column` identifies rows rather than describes them, or None."""
    is_text = holds_text(column)
    values = (cells := fold_categories(column))[cells != ""] if is_text else column.dropna()
    distinct = values.unique()
    if len(distinct) < _MIN_ID_COUNT or not (is_text or (distinct % 1 == 0).all()):
        return None
    if _ID_NAME.search(str(column.name)):
        return "its name is that of an ID"
    if len(distinct) <= len(values) / 2:
        return None
    if is_text:
        return "most of its texts occur once, as IDs do"
    is_enumeration = np.ptp(distinct) < 1.1 * len(distinct) or (np.diff(distinct) > 0).all()
    return (
        "it numbers the rows, as an ID does" if is_enumeration and len(distinct) > 0.9 * len(values) else None
    )


def copies_target(column: pd.Series, targets: np.ndarray, is_regression: bool) -> bool:
    """Return whether `column` is the target under other names, in other units, or on another monotonic scale."""
    is_present = (fold_categories(column) != "" if holds_text(column) else column.notna()).to_numpy()
    column, targets = column[is_present], targets[is_present]
    if len(column) < _MIN_ID_COUNT or column.nunique() < 2 or np.ptp(targets) == 0:
        return False
    if is_regression and not holds_text(column):
        return bool(abs(np.corrcoef(column.rank(), pd.Series(targets).rank())[0, 1]) >= _MIN_COPY_CORRELATION)
    codes = pd.factorize(fold_categories(column) if holds_text(column) else column)[0]
    pair_counts = pd.DataFrame({"value": codes, "target": targets}).value_counts()
    # Each must predict the other far better than its most frequent value does, which matters if one class is rare.
    for predictor, predicted in (("value", "target"), ("target", "value")):
        errors = len(codes) - pair_counts.groupby(predictor).max().sum()
        if errors > (1 - _MIN_COPY_AGREEMENT) * (len(codes) - pair_counts.groupby(predicted).sum().max()):
            return False
    return True


def fit_column(column: pd.Series) -> dict[str, Any] | None:
    """Return the encoding of `column`, which holds training rows, or None if it is constant."""
    if holds_text(column):
        counts = (
            fold_categories(column).value_counts().sort_index().sort_values(ascending=False, kind="stable")
        )
        categories = sorted(counts.index[:MAX_CATEGORY_COUNT])
        return {"name": column.name, "categories": categories} if len(counts) > 1 else None
    if column.nunique(dropna=False) < 2:
        return None
    filled = column.fillna(median := float(column.median()))
    scale = {
        "mean": float(filled.mean()),
        "deviation": float(filled.std(ddof=0)) if filled.nunique() > 1 else 1.0,
    }
    return {"name": column.name, "median": median, "marks_missing": bool(column.hasnans)} | scale


def encode_table(table: pd.DataFrame, encodings: list[dict[str, Any]], decimal: str) -> np.ndarray:
    """Return float32 features (n, d). A category that `encodings` lacks is all zeros."""
    feature_count = sum(
        len(e["categories"]) if "categories" in e else 1 + e["marks_missing"] for e in encodings
    )
    if len(table) * feature_count > MAX_ENTRY_COUNT:
        raise InputError(
            f"rows × encoded inputs must be at most {MAX_ENTRY_COUNT}, got {len(table) * feature_count}"
        )
    features = []
    for encoding in encodings:
        name = encoding["name"]
        column = table[name if name in table else find_column(name, table.columns, "the model's inputs")]
        if "categories" in encoding:
            indices = pd.Index(encoding["categories"]).get_indexer(fold_categories(column))
            features.append(indices[:, None] == np.arange(len(encoding["categories"])))
            continue
        numbers = convert_numbers(column, decimal)
        features.append(
            np.float32((numbers.fillna(encoding["median"]) - encoding["mean"]) / encoding["deviation"])
        )
        features += [numbers.isna().to_numpy()] * encoding["marks_missing"]
    return np.column_stack(features).astype(np.float32, copy=False)
