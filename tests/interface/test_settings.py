"""Settings keep their values and types, whether they are given typed or as `--set` text."""

from dataclasses import dataclass
from typing import Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from strategies import FINITE_FLOATS, SEEDED, TEXT

from fsbench import InputError, setting
from fsbench.execution.options import parse_overrides
from fsbench.interface.settings import build_from_settings, get_setting_values


@dataclass(frozen=True)
class Example:
    count: int = 1
    scale: float = 1.0
    fraction: float = setting(0.5, at_least=0, below=1)
    enabled: bool = False
    label: str = ""
    mode: Literal["fast", "Exact", 3] = "fast"


VALUES = st.fixed_dictionaries(
    {},
    optional={
        # Integers are parsed as floats, so that `1e3` is valid. That is exact up to 2⁵³.
        "count": st.integers(-(2**53), 2**53),
        "scale": FINITE_FLOATS,
        "fraction": st.floats(0, 1, exclude_max=True),
        "enabled": st.booleans(),
        "label": TEXT.map(str.strip) | st.sampled_from(["a=b", "1", "true"]),
        "mode": st.sampled_from(["fast", "Exact", 3]),
    },
)


@SEEDED
@given(VALUES)
def test_typed_values_and_their_text_give_the_same_settings(values):
    # Compared by `repr`, since 1 == 1.0 == True.
    expected = repr(get_setting_values(Example()) | values)
    for overrides in (values, [f"{name}={value}" for name, value in values.items()]):
        assert (
            repr(get_setting_values(build_from_settings(Example, parse_overrides(overrides), "method")))
            == expected
        )


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("count", 2.5, "method.count must be an integer, got 2.5"),
        ("count", True, "method.count must be an integer, got True"),
        ("scale", None, "method.scale must be a finite number, got None"),
        ("fraction", 1, "method.fraction must be below 1, got 1"),
        ("enabled", 2, "unknown value for method.enabled: '2'"),
    ],
)
def test_an_invalid_typed_value_is_rejected(name, value, message):
    with pytest.raises(InputError, match=message):
        build_from_settings(Example, {name: value}, "method")
