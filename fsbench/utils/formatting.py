"""Formatting of setting values for messages and tables."""

from collections.abc import Mapping
from typing import Any

#: Setting values by name.
Values = dict[str, Any]


def format_values(values: Mapping[str, Any], prefix: str = "") -> str:
    return ", ".join(f"{prefix}{name}={value}" for name, value in values.items())


def prefix_names(values: Mapping[str, Any], prefix: str) -> Values:
    return {f"{prefix}{name}": value for name, value in values.items()}
