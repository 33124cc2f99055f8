"""Writing, reading and validating records."""

import functools
import json
import operator
from pathlib import Path

import pytest
from command_helpers import list_run_paths
from hypothesis import given
from hypothesis import strategies as st
from strategies import FINITE_FLOATS, SEEDED, SETTING_VALUES, SETTINGS, TEXT

from fsbench import InputError
from fsbench.records import FORMAT
from fsbench.records.schema import RunSettings, Trial
from fsbench.records.storage import read_run, read_tuning, write_record

SAMPLE_DIRECTORY = Path(__file__).parents[1] / "formats" / str(FORMAT)
RUN_PATH, TUNING_PATH = (min(SAMPLE_DIRECTORY.glob(f"{kind}/*/*.json")) for kind in ("runs", "tuning"))
MISSING = object()


@pytest.mark.parametrize(
    ("corrupt_text", "cause"),
    [
        (lambda text: text[:200], "not JSON"),
        (lambda text: "[]", "content: Input should be"),
        (lambda text: text.replace('"nll"', '"other"', 1), "metrics.nll"),
        (lambda text: text.replace(f'"format": {FORMAT}', '"format": 99'), "upgrade"),
    ],
)
def test_a_corrupt_record_is_named_and_not_modified(fsbench, toys, corrupt_text, cause):
    fsbench(f"run {toys} --method none --task blobs")
    (path,) = list_run_paths()
    path.write_text(text := corrupt_text(path.read_text()))
    fsbench(f"run {toys} --method none --task blobs --seeds 2").assert_input_error(path.name, cause)
    fsbench("leaderboard results").assert_input_error(path.name, cause)
    assert [file.read_text() for file in list_run_paths()] == [text]


@pytest.mark.parametrize("format_number", range(1, FORMAT + 1))
@pytest.mark.parametrize(
    ("kind", "field", "value"),
    [
        ("runs", "format", "1"),
        ("runs", "format", MISSING),
        ("runs", "seed", "0"),
        ("runs", "seed", True),
        ("runs", "status", "finished"),
        ("runs", "settings_source", 5),
        ("runs", "code.engine", MISSING),
        ("runs", "metrics.accuracy", 1.5),
        ("runs", "metrics.nll", float("nan")),
        ("runs", "metrics.nll", MISSING),
        ("runs", "settings.method.strength", [1]),
        ("runs", "training.stages.1.last_loss", None),
        ("runs", "tuning.history.0", [1]),
        ("tuning", "winner", MISSING),
        ("tuning", "rule", "accuracy"),
        ("tuning", "trials.1.status", MISSING),
        ("tuning", "trials.1.nll", "0.1"),
    ],
)
def test_an_invalid_record_gives_an_error_with_its_file_and_field(
    tmp_path, format_number, kind, field, value
):
    document = json.loads(min(SAMPLE_DIRECTORY.parent.glob(f"{format_number}/{kind}/*/*.json")).read_bytes())
    *parent_keys, key = (int(part) if part.isdigit() else part for part in field.split("."))
    parent = functools.reduce(operator.getitem, parent_keys, document)
    if value is MISSING:
        del parent[key]
    else:
        parent[key] = value
    (path := tmp_path / "invalid.json").write_text(json.dumps(document))
    with pytest.raises(InputError) as error:
        (read_run if kind == "runs" else read_tuning)(path)
    assert field in str(error.value).partition(str(path))[2]


def assert_round_trip(record, read_record, directory):
    """Compare `repr` too, since 1 == 1.0 == True."""
    write_record(directory / "record.json", record)
    restored = read_record(directory / "record.json")
    assert restored == record
    assert repr(restored) == repr(record)


@SEEDED
@given(
    fields=st.fixed_dictionaries(
        {
            "seed": st.integers(0, 2**63),
            "settings": st.builds(RunSettings, method=SETTINGS, task=SETTINGS),
            "citation": TEXT,
            "status": st.sampled_from(["ok", "diverged", "failed"]),
            "overridden": st.booleans(),
            "error": st.none() | TEXT,
            "seconds": FINITE_FLOATS,
            "accuracy_matrix": st.none()
            | st.lists(st.lists(st.none() | FINITE_FLOATS, max_size=3), max_size=3),
            "problems": st.none() | st.dictionaries(TEXT, FINITE_FLOATS, max_size=3),
        },
        optional={"unknown_field": SETTINGS},
    ),
    metrics=st.fixed_dictionaries(
        {"accuracy": st.floats(0, 1), "nll": FINITE_FLOATS, "calibration_error": FINITE_FLOATS}
    ),
    history=st.none()
    | st.lists(st.tuples(st.none() | SETTING_VALUES, st.none() | FINITE_FLOATS), max_size=3),
)
def test_a_run_record_is_unchanged_by_writing_and_reading(tmp_path_factory, fields, metrics, history):
    sample = read_run(RUN_PATH)
    tuning = None if history is None else sample.tuning.model_copy(update={"history": history})
    record = sample.model_copy(update=fields | {"metrics": metrics, "tuning": tuning})
    assert_round_trip(record, read_run, tmp_path_factory.getbasetemp())


FINISHED_TRIALS = st.builds(
    Trial,
    settings=SETTINGS,
    status=st.just("ok"),
    seconds=FINITE_FLOATS,
    accuracy=FINITE_FLOATS,
    nll=FINITE_FLOATS,
)
UNFINISHED_TRIALS = st.builds(
    Trial,
    settings=SETTINGS,
    status=st.sampled_from(["diverged", "failed"]),
    seconds=FINITE_FLOATS,
    error=TEXT,
)
AXES = st.fixed_dictionaries({"low": FINITE_FLOATS, "high": FINITE_FLOATS}) | st.fixed_dictionaries(
    {"options": st.lists(SETTING_VALUES, max_size=3)}
)


@SEEDED
@given(
    fields=st.fixed_dictionaries(
        {
            "changed": SETTINGS,
            "pinned": SETTINGS,
            "winner": SETTINGS,
            "space": st.dictionaries(TEXT, AXES, max_size=2),
            "rule": st.sampled_from(["score", "nll"]),
            "trials": st.lists(FINISHED_TRIALS | UNFINISHED_TRIALS, max_size=3),
        }
    )
)
def test_a_tuning_record_is_unchanged_by_writing_and_reading(tmp_path_factory, fields):
    assert_round_trip(
        read_tuning(TUNING_PATH).model_copy(update=fields), read_tuning, tmp_path_factory.getbasetemp()
    )
