"""Rejection of inputs that would reach the network with other values or on different scales."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..interface.task import Task
from ..utils.errors import InputError

#: uint8 training inputs whose maximum is lower are counts, codes or indicators rather than pixels.
MIN_PEAK_INTENSITY = 64
#: Up to this magnitude, float32 represents every integer, and rounds a float by at most 0.001.
_SAFE_MAGNITUDE = 2**15
#: The largest accepted rounding error of a feature, as a fraction of its range in the training data.
_MAX_ROUNDING_FRACTION = 0.01


def has_default_prepare(task: Task) -> bool:
    return type(task).prepare is Task.prepare


def validate_values(task: Task, x: np.ndarray, subject: str, is_training: bool) -> None:
    """Raise `InputError` unless `x` is numeric, and the conversion for the device preserves its values."""
    if x.dtype != bool and not jnp.issubdtype(x.dtype, jnp.number):
        raise InputError(f"{subject} has inputs of dtype {x.dtype}; convert them to a numeric array")
    if x.dtype.kind == "c" and has_default_prepare(task):
        raise InputError(
            f"{subject} has {x.dtype} inputs, whose imaginary parts the default `prepare` discards; "
            "stack the real and imaginary parts, or override `prepare`"
        )
    if x.dtype.kind not in "iuf" or x.itemsize < 4 or x.dtype == np.float32:
        return
    if max(-float(x.min(initial=0)), float(x.max(initial=0))) <= _SAFE_MAGNITUDE:
        return
    with np.errstate(over="ignore"):
        converted = x.astype(jax.dtypes.canonicalize_dtype(x.dtype))
        converted = converted.astype(np.float32) if has_default_prepare(task) else converted
    tolerance: Any = 0.0 if x.dtype.kind != "f" else np.finfo(np.float32).max
    if x.dtype.kind == "f" and is_training:
        feature_ranges = np.ptp(x, axis=0)
        tolerance = np.where(
            feature_ranges > 0, np.maximum(_MAX_ROUNDING_FRACTION * feature_ranges, 1e-3), tolerance
        )
    if (is_changed := np.isinf(converted) | (np.abs(converted - x) > tolerance)).any():
        raise InputError(
            f"{subject} has the {x.dtype} input {x[is_changed][0]}, which becomes {converted[is_changed][0].item()} "
            f"in {converted.dtype}; centre and scale the inputs in NumPy"
        )


def require_same_scale(task: Task, dtypes: Mapping[str, np.dtype]) -> None:
    """Raise `InputError` if `prepare` would scale only some of the inputs, whose dtypes are given by subject."""
    scaled = [subject for subject, dtype in dtypes.items() if dtype == np.uint8]
    unscaled = [subject for subject in dtypes if subject not in scaled]
    if scaled and unscaled and has_default_prepare(task):
        raise InputError(
            f"{scaled[0]} has uint8 inputs, which the default `prepare` divides by 255, but {unscaled[0]} has "
            f"{dtypes[unscaled[0]]} inputs, which it does not; convert all inputs to one dtype and scale"
        )


def require_pixel_range(task: Task, peak: int, subject: str) -> None:
    """Raise `InputError` if `prepare` would scale uint8 training inputs, with maximum `peak`, that are not pixels."""
    if peak < MIN_PEAK_INTENSITY and has_default_prepare(task):
        raise InputError(
            f"{subject} has uint8 inputs of at most {peak}, which the default `prepare` would divide by 255 as "
            "pixels; convert features to np.float32, and tokens to np.int32"
        )
