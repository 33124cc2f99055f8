"""Property tests: the statistics do not depend on the order of records or on duplicated records."""

from hypothesis import given, settings
from hypothesis import strategies as st
from report.synthetic import (
    CODE,
    CPU,
    EDITED_METHOD_CODE,
    LAPTOP,
    LATER_TIMESTAMP,
    TIMESTAMP,
    make_run,
    make_tuning_fields,
)

from fsbench.report.csv_export import render_csv
from fsbench.report.summary import summarize_protocols

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=40)

#: The fields that a later search can rewrite in a stored record, so that two copies of one run differ.
SOURCE_FIELDS = [
    {},
    {"overridden": True},
    make_tuning_fields(),
    make_tuning_fields(seeds=[1, 2]),
    make_tuning_fields() | {"settings_source": "shipped tuning"},
    make_tuning_fields() | {"overridden": True},
]


@st.composite
def draw_records(draw):
    """Draw series of seeds from few distinct values, so that ties, reruns and copies of a run are frequent."""
    series_fields = st.fixed_dictionaries(
        {
            "method": st.sampled_from(["none", "a", "b"]),
            "settings": st.sampled_from([{}, {}, {"strength": 2.0}]),
            "changed": st.sampled_from([{}, {}, {}, {"epochs": 1}]),
            "device": st.sampled_from([CPU, LAPTOP]),
            "code": st.sampled_from([CODE, CODE, EDITED_METHOD_CODE]),
            "created": st.sampled_from([TIMESTAMP, LATER_TIMESTAMP]),
            "cpu_seconds": st.integers(1, 9),
        }
    )
    by_key = {}
    for fields in draw(st.lists(series_fields, min_size=2, max_size=6)):
        mean = draw(st.sampled_from([0.1, 0.5, 0.9]))
        for seed in range(draw(st.integers(1, 4))):
            offset = draw(st.sampled_from([0.0, 0.001, 0.003, 0.01, 0.07, None]))
            score = None if offset is None else mean + offset
            copies = draw(st.lists(st.sampled_from(SOURCE_FIELDS), min_size=1, max_size=2))
            runs = [make_run(seed=seed, score=score, **fields, **source) for source in copies]
            # The key determines the result, so one key must not have two different scores.
            by_key[runs[0].key] = runs
    return [run for runs in by_key.values() for run in runs]


def compute_statistics(records):
    """Return every row's records, mean, interval, rank, difference and time, and the CSV, for exact comparison."""
    summaries = summarize_protocols(records)
    tables = [
        [
            (e.label, e.row.records, e.score, e.rank, e.is_leader, e.difference, e.timing)
            for e in summary.entries
        ]
        for summary in summaries
    ]
    return tables, render_csv(summaries)


@seeded
@given(draw_records(), st.data())
def test_statistics_are_independent_of_record_order(records, data):
    expected = compute_statistics(records)
    assert compute_statistics(records[::-1]) == expected
    assert compute_statistics(data.draw(st.permutations(records))) == expected


@seeded
@given(draw_records(), st.data())
def test_statistics_are_independent_of_duplicated_records(records, data):
    duplicates = [run.model_copy() for run in data.draw(st.lists(st.sampled_from(records), min_size=1))]
    expected = compute_statistics(records)
    assert compute_statistics(records + duplicates) == expected
    assert compute_statistics(duplicates + records) == expected
