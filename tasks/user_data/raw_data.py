"""What the readers return, and the size limits that they enforce."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from fsbench import InputError

MAX_TEXT_BYTES, MAX_ARRAY_BYTES = 100 * 10**6, 2 * 10**9
MAX_ROW_COUNT, MAX_COLUMN_COUNT, MAX_IMAGE_COUNT = 1_000_000, 10_000, 200_000


class RawData(NamedTuple):
    #: A table whose index is each row's number in the file, or images (n, height, width, channels).
    inputs: pd.DataFrame | np.ndarray
    #: Text or numbers, under the target's name.
    targets: pd.Series
    #: The test rows, (n,), if the file defines them.
    is_test: np.ndarray | None = None
    remarks: tuple[str, ...] = ()


def require_at_most(quantity: str, value: int, maximum: int) -> None:
    if value > maximum:
        raise InputError(f"{quantity} must be at most {maximum}, got {value}")
