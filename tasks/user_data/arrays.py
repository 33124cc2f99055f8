"""Reading an npz file."""

import zipfile
import zlib
from pathlib import Path

import numpy as np
import pandas as pd

from fsbench import InputError

from .options import find_column, quote_names
from .raw_data import MAX_ARRAY_BYTES, MAX_COLUMN_COUNT, MAX_ROW_COUNT, RawData, require_at_most


def read_arrays(path: Path, target: str) -> RawData:
    try:
        with zipfile.ZipFile(path) as members:
            size = sum(member.file_size for member in members.infolist())
        require_at_most(f"the size of the arrays of {path} in bytes", size, MAX_ARRAY_BYTES)
        with path.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as archive:
            arrays = {name.lower(): np.asarray(archive[name]) for name in archive.files}
    except (OSError, EOFError, ValueError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(
            f"{path} must be an npz file of numeric or string arrays, without objects ({error})"
        ) from error
    if arrays.keys() == {"x_train", "y_train", "x_test", "y_test"}:
        parts, target = [(arrays[f"x_{split}"], arrays[f"y_{split}"]) for split in ("train", "test")], "y"
    elif len(arrays) == 2:
        # The targets have fewer entries than the inputs. If not, they are the second array.
        target = (
            find_column(target, arrays, "task.target")
            if target
            else min(reversed(arrays), key=lambda n: arrays[n].size)
        )
        y = arrays.pop(target)
        parts = [(arrays.popitem()[1], y)]
    else:
        expected = "two arrays, the inputs and the targets, or else x_train, y_train, x_test and y_test"
        raise InputError(f"{path} must hold {expected}, but has {quote_names(arrays)}")
    for x, y in parts:
        if (
            not 1 <= x.ndim <= 4
            or y.shape not in ((len(x),), (len(x), 1))
            or x.shape[1:] != parts[0][0].shape[1:]
        ):
            expected = "inputs (n, features) or (n, height, width[, channels]), and one target for each, (n,)"
            raise InputError(f"{path} must hold {expected}, got {x.shape} and {y.shape}")
        if x.dtype.kind not in "biuf" or y.dtype.kind not in "biufUS":
            raise InputError(
                f"{path} must hold real inputs and real or string targets, got {x.dtype} and {y.dtype}"
            )
    x, y = np.concatenate([x for x, _ in parts]), np.concatenate([y.ravel() for _, y in parts])
    require_at_most(f"the number of rows of {path}", len(x), MAX_ROW_COUNT)
    is_test = np.arange(len(x)) >= len(parts[0][0]) if len(parts) > 1 else None
    targets = pd.Series(
        y.astype(str).astype(object) if y.dtype.kind in "US" else y.astype(float), name=target
    )
    return RawData(x if x.ndim > 2 else tabulate_array(x), targets, is_test)


def tabulate_array(x: np.ndarray) -> pd.DataFrame:
    """Convert inputs (n,) or (n, features) to a table."""
    x = x[:, None] if x.ndim == 1 else x
    require_at_most("the number of features", x.shape[1], MAX_COLUMN_COUNT)
    return pd.DataFrame(x, columns=[f"x{index}" for index in range(x.shape[1])], dtype=float)
