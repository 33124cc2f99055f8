"""From raw data to a training and a test set, with the preprocessing fitted on the former."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fsbench import Data, InputError

from ..holdout import group_equal_rows, select_test_rows
from .arrays import read_arrays, tabulate_array
from .cells import convert_columns, fold_categories, holds_text, is_missing
from .columns import copies_target, encode_table, find_id_reason, fit_column
from .images import list_files, read_image, read_images
from .options import Options, clean_text, find_columns, fold_text, quote_names
from .raw_data import RawData
from .tables import read_labelled_table, read_table

#: A target of whole numbers with at most this many values is taken for classes.
MAX_INFERRED_CLASS_COUNT = 20
MAX_CLASS_COUNT, MIN_ROW_COUNT, MAX_CHANNEL_COUNT = 1000, 20, 16


class DataSet(NamedTuple):
    train: Data
    test: Data
    #: JSON data: the `target`, its `classes` (none in regression), and either `columns` or `channels`.
    preprocessing: dict[str, Any]
    #: What was inferred, dropped or skipped, one line each.
    remarks: list[str]


def get_signature(path: Path) -> tuple[object, ...]:
    """Return a value that changes when a file at or below `path` does."""
    if not path.exists():
        raise InputError(
            f"{path} does not exist. Give a path that contains a comma with --set task.path=PATH"
        )
    files = list_files(path) if path.is_dir() else [path]
    return tuple(
        (file.resolve(), (stat := file.stat()).st_size, stat.st_mtime_ns, stat.st_ctime_ns) for file in files
    )


def _read_raw_data(path: Path, options: Options) -> RawData:
    if path.is_dir():
        return read_images(path, options.image_size)
    if path.suffix.lower() == ".npz":
        return read_arrays(path, options.target)
    return read_labelled_table(path, options.header, options.target)


def load_data_set(path: Path, options: Options) -> DataSet:
    raw = _read_raw_data(path, options)
    remarks, name = list(raw.remarks), str(raw.targets.name)
    if (is_unlabelled := is_missing(raw.targets).to_numpy()).any() and not path.is_dir():
        rows = quote_names(raw.targets.index[is_unlabelled]).replace("'", "")
        remarks.append(f"dropped {is_unlabelled.sum()} row(s) without a target: {rows}")
        raw = RawData._make((*(None if part is None else part[~is_unlabelled] for part in raw[:3]), ()))
    if len(raw.targets) < MIN_ROW_COUNT:
        raise InputError(
            f"{path} must have at least {MIN_ROW_COUNT} rows with a target, got {len(raw.targets)}"
        )
    # The names of subdirectories are classes even if they are numbers.
    inputs, targets, decimal = (
        (raw.inputs, raw.targets, "") if path.is_dir() else _convert_cells(raw, options)
    )
    y, classes = _encode_targets(targets, options.kind, is_case_sensitive=path.is_dir())
    if classes and holds_text(targets) and (spelling_count := targets.nunique()) > len(classes):
        remarks.append(
            f"{spelling_count} spellings of {len(classes)} classes differ only in letter case or spaces"
        )
    if isinstance(inputs, pd.DataFrame):
        inputs = _drop_leaking_columns(inputs, y, not classes, options, remarks)
        groups = group_equal_rows(
            np.column_stack([_factorize_column(column) for _, column in inputs.items()])
        )
    else:
        groups = group_equal_rows(inputs := _convert_images(inputs))
    is_train, is_test = _split_rows(groups, y if classes else None, raw.is_test, remarks)
    preprocessing: dict[str, Any] = {"target": name, "classes": classes}
    if isinstance(inputs, pd.DataFrame):
        preprocessing |= {
            "decimal": decimal,
            "header": options.header,
            "columns": _fit_columns(inputs[is_train], remarks),
        }
    else:
        preprocessing |= {"shape": list(inputs.shape[1:]), "channels": _fit_channels(inputs[is_train])}
        remarks.append(f"the inputs are images of shape {inputs.shape[1:]}, standardized by channel")
    kind = f"classification into {quote_names(classes)}" if classes else "regression"
    summary = f"the target is {name!r} (task.target), for {kind} (task.kind)"
    data = Data(encode_inputs(preprocessing, inputs), y)
    return DataSet(data.take(is_train), data.take(is_test), preprocessing, [summary, *remarks])


def encode_inputs(preprocessing: dict[str, Any], raw_inputs: Any) -> np.ndarray:
    """Encode a table (a path, a DataFrame or an array), or images (an array or a list of paths)."""
    if "columns" in preprocessing:
        if isinstance(raw_inputs, str | os.PathLike):
            raw_inputs = read_table(Path(raw_inputs), preprocessing["header"])[0]
        table = tabulate_array(raw_inputs) if isinstance(raw_inputs, np.ndarray) else pd.DataFrame(raw_inputs)
        return encode_table(table.rename(columns=str), preprocessing["columns"], preprocessing["decimal"])
    shape = tuple(preprocessing["shape"])
    if all(isinstance(item, str | os.PathLike) for item in raw_inputs):
        raw_inputs = [read_image(Path(item), shape[0]) for item in raw_inputs]
    if (images := _convert_images(np.asarray(raw_inputs))).shape[1:] != shape:
        raise InputError(f"the images must have shape (n, {', '.join(map(str, shape))}), got {images.shape}")
    if images.dtype == np.uint8:
        return images
    return np.where(np.isnan(images), np.float32(preprocessing["channels"]["mean"]), images)


def _convert_cells(raw: RawData, options: Options) -> tuple[pd.DataFrame | np.ndarray, pd.Series, str]:
    """Return the inputs without the ignored columns, the targets, and the decimal mark."""
    is_table, name = isinstance(raw.inputs, pd.DataFrame), raw.targets.name
    table = pd.concat([raw.inputs, raw.targets], axis=1) if is_table else raw.targets.to_frame()
    ignored, categorical = (find_columns(options, s, table.columns) for s in ("ignore", "categorical"))
    if name in ignored:
        raise InputError(f"task.ignore names the target {name!r}; choose another with task.target")
    table, decimal = convert_columns(table.drop(columns=ignored), options.decimal, categorical)
    for column_name, column in table.items():
        if not holds_text(column) and np.isinf(column).any():
            raise InputError(f"the column {column_name!r} has infinite values; use NaN for a missing value")
        if not holds_text(column) and column_name in categorical:
            table[column_name] = fold_categories(column)
    return table.drop(columns=name) if is_table else raw.inputs, table[name], decimal


def _encode_targets(targets: pd.Series, kind: str, is_case_sensitive: bool) -> tuple[np.ndarray, list[str]]:
    """Return labels and the names of their classes, or for regression the targets and no names."""
    is_text, subject = holds_text(targets), f"the target {targets.name!r}"
    keys = targets.map(clean_text if is_case_sensitive else fold_text) if is_text else targets
    values, labels = np.unique(keys.to_numpy(), return_inverse=True)
    if len(values) < 2:
        raise InputError(
            f"{subject} has the single value {targets.iloc[0]!r}; choose another with task.target"
        )
    if is_text and (dotted := sorted({f"{value}." for value in values}.intersection(values))):
        raise InputError(
            f"{subject} has the classes {dotted[0][:-1]!r} and {dotted[0]!r}, which differ only in a period; "
            "spell them alike, or rename one"
        )
    if kind == "regression" and is_text:
        raise InputError(f"task.kind=regression requires numbers, but {subject} has {quote_names(values)}")
    is_discrete = is_text or (len(values) <= MAX_INFERRED_CLASS_COUNT and (values % 1 == 0).all())
    if kind == "regression" or (kind == "auto" and not is_discrete):
        return targets.to_numpy(float), []
    if len(values) > (maximum := min(MAX_CLASS_COUNT, len(targets) // 2)):
        raise InputError(
            f"{subject} has {len(values)} classes in {len(targets)} rows, but at most {maximum} can be learned: "
            f"{quote_names(values)}. Is task.target right?"
        )
    if not is_text:
        return labels.astype(np.int32), [f"{value:.15g}" for value in values]
    spellings = targets.groupby(labels).agg(lambda cells: clean_text(cells.mode().iloc[0]))
    return labels.astype(np.int32), spellings.tolist()


def _drop_leaking_columns(
    table: pd.DataFrame, y: np.ndarray, is_regression: bool, options: Options, remarks: list[str]
) -> pd.DataFrame:
    kept, reasons = find_columns(options, "keep", table.columns), {}
    for name, column in table.drop(columns=kept).items():
        if reason := find_id_reason(column) or "it copies the target" * copies_target(
            column, y, is_regression
        ):
            reasons[name] = f"dropped the column {name!r}: {reason} (task.keep)"
    remarks += reasons.values()
    if len(reasons) == len(table.columns):
        raise InputError("; ".join(["no input column remains", *reasons.values()]))
    return table.drop(columns=list(reasons))


def _factorize_column(column: pd.Series) -> np.ndarray:
    return pd.factorize(fold_categories(column) if holds_text(column) else column)[0]


def _split_rows(
    groups: np.ndarray, labels: np.ndarray | None, given_test: np.ndarray | None, remarks: list[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the masks of the training and the test rows. Rows of one group have equal inputs."""
    if (group_count := groups.max() + 1) < MIN_ROW_COUNT:
        raise InputError(
            f"the data must have at least {MIN_ROW_COUNT} rows with distinct inputs, got {group_count}"
        )
    if given_test is None:
        is_train = ~(is_test := select_test_rows(groups, labels))
        if repeated_count := len(groups) - group_count:
            remarks.append(
                f"{repeated_count} row(s) repeat the inputs of another, and are on its side of the split"
            )
    else:
        is_train = ~given_test
        is_test = given_test & ~np.isin(groups, groups[is_train])
        if repeated_count := (given_test & ~is_test).sum():
            remarks.append(f"dropped {repeated_count} test row(s) that repeat the inputs of a training row")
    source = "a fixed random part" if given_test is None else "the file's own"
    remarks.append(
        f"{is_train.sum()} rows are for training and validation, and {is_test.sum()} are the test set, {source}"
    )
    return is_train, is_test


def _fit_columns(table: pd.DataFrame, remarks: list[str]) -> list[dict[str, Any]]:
    fitted = {name: fit_column(column) for name, column in table.items()}
    if not (encodings := list(filter(None, fitted.values()))):
        raise InputError("every input column is constant in the training rows")
    descriptions = {
        "numeric columns, standardized": [e["name"] for e in encodings if "mean" in e],
        "missing numbers become the median, with an indicator, in": [
            e["name"] for e in encodings if e.get("marks_missing")
        ],
        "categorical columns, one-hot (task.categorical)": [
            e["name"] for e in encodings if "categories" in e
        ],
        "dropped as constant": [name for name, encoding in fitted.items() if not encoding],
    }
    remarks += [f"{text}: {quote_names(names)}" for text, names in descriptions.items() if names]
    return encodings


def _convert_images(images: np.ndarray) -> np.ndarray:
    """Return images (n, height, width, channels) in uint8 or float32."""
    images = images[..., None] if images.ndim == 3 else images
    if images.ndim != 4 or images.shape[3] > MAX_CHANNEL_COUNT:
        raise InputError(
            f"images must have shape (n, height, width[, channels]) with at most {MAX_CHANNEL_COUNT} channels, "
            f"got {images.shape}; move the channels last"
        )
    if images.dtype != np.uint8 and np.isinf(images := images.astype(np.float32, copy=False)).any():
        raise InputError("the images have infinite values; use NaN for a missing value")
    return images


def _fit_channels(images: np.ndarray) -> dict[str, list[float]]:
    # By image, since a float64 copy of all would take eight times their memory.
    counts = np.maximum(sum((~np.isnan(image)).sum(axis=(0, 1)) for image in images), 1)
    mean = sum(np.nansum(image, axis=(0, 1), dtype=np.float64) for image in images) / counts
    variance = sum(np.nansum((image - mean) ** 2, axis=(0, 1)) for image in images) / counts
    return {"mean": mean.tolist(), "deviation": np.where(variance > 0, np.sqrt(variance), 1).tolist()}
