"""The heading, scale and precision with which each metric is printed."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..utils.console import replace_control_characters
from .statistics import compute_mean_interval

NO_VALUE = "–"


def sanitize_text(text: str) -> str:
    """Collapse whitespace and replace unprintable characters, which could control a terminal or break XML."""
    return replace_control_characters(" ".join(text.split()))


class MetricFormat(NamedTuple):
    heading: str
    scale: int
    digits: int
    #: Whether it has the units of a task's target, so that a small value needs `digits` significant digits.
    has_units: bool = False
    #: Whether it is a fraction, and so at most `scale`.
    is_bounded: bool = False

    def format_number(self, value: float, sign: str = "") -> str:
        return self.format_interval(value, None, sign)

    def format_interval(self, mean: float, half_width: float | None, sign: str = "") -> str:
        magnitude = max(abs(mean), half_width or 0) if self.has_units else 0
        digits = self.digits + (max(0, -1 - math.floor(math.log10(magnitude))) if magnitude else 0)
        suffix = "" if half_width is None else f" ± {self.scale * half_width:z.{digits}f}"
        return f"{self.scale * mean:{sign}z.{digits}f}{suffix}"

    def format_sample(self, values: Sequence[float]) -> str:
        return self.format_interval(*compute_mean_interval(values)) if values else NO_VALUE


BUILTIN_FORMATS = {
    "accuracy": MetricFormat("Accuracy %", 100, 2, is_bounded=True),
    "auroc50": MetricFormat("auROC50", 1, 3, is_bounded=True),
    "auroc_fpr50": MetricFormat("auROC to FPR 0.5", 1, 3, is_bounded=True),
    "rmse": MetricFormat("RMSE", 1, 3, has_units=True),
    "nll": MetricFormat("NLL", 1, 3),
    "calibration_error": MetricFormat("ECE %", 100, 2, is_bounded=True),
    "forgetting": MetricFormat("Forgetting %", 100, 2, is_bounded=True),
    "backward_transfer": MetricFormat("Backward transfer %", 100, 2, is_bounded=True),
}


def get_format(metric: str) -> MetricFormat:
    """Return the format of `metric`. A task-defined metric has an unknown range, so it is not scaled."""
    return BUILTIN_FORMATS.get(metric) or MetricFormat(sanitize_text(metric), 1, 4)


def format_metric(metric: str, values: Mapping[str, float]) -> str:
    """Return the name and value of a metric for a message, as in `accuracy 97.50%` or `nll 0.081`."""
    metric_format = get_format(metric)
    return f"{metric} {metric_format.format_number(values[metric])}" + "%" * (metric_format.scale == 100)
