"""Hypothesis settings and strategies that several test modules share."""

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

SEEDED = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=[HealthCheck.too_slow],
)

FINITE_FLOATS = st.floats(allow_nan=False, allow_infinity=False)
TEXT = st.text(max_size=12)
SETTING_VALUES = st.one_of(
    st.booleans(), st.integers(), FINITE_FLOATS, TEXT, st.sampled_from(["1", "1.0", "true"])
)
SETTINGS = st.dictionaries(TEXT, SETTING_VALUES, max_size=4)
