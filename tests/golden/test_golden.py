"""Every built-in method and task gives its stored losses, penalties and predictions, up to rounding.

A change that moves one of them must raise that plugin's `version`. `update.py` then writes the new values.
"""

import dataclasses
import typing

import pytest
from golden_cases import build_method, get_versions, list_cases, run_case
from golden_tasks import METHOD_CLASSES, SYNTHETIC_TASKS, TASK_CLASSES
from golden_values import (
    TOLERANCE,
    UPDATE_COMMAND,
    VALUES_DIRECTORY,
    find_mismatch,
    measure_deviations,
    read_entries,
    write_entries,
)
from update import update_values

CASES = list_cases()


def read_entry(case, directory=VALUES_DIRECTORY):
    return read_entries(directory / case.file_name).get(case.key)


def mark_case(case):
    """The first case of each method and task runs by default, except on ResNet-18 and the Mixer."""
    is_first = case is next(other for other in CASES if other.file_name == case.file_name)
    is_slow = not is_first or "cifar" in case.task_name
    return pytest.param(case, id=case.key, marks=[pytest.mark.slow] * is_slow)


@pytest.mark.parametrize("case", [mark_case(case) for case in CASES])
def test_case_matches_golden_values(case):
    if mismatch := find_mismatch(case, read_entry(case), get_versions(case), run_case(case)):
        pytest.fail(mismatch, pytrace=False)


def test_every_builtin_task_has_a_case():
    covered = {SYNTHETIC_TASKS[case.task_name][0] for case in CASES if case.file_name.startswith("tasks/")}
    assert covered == set(TASK_CLASSES), "add the task to SYNTHETIC_TASKS in golden_tasks.py"


@pytest.mark.parametrize("method_name", METHOD_CLASSES)
def test_every_option_of_a_builtin_method_has_a_case(method_name):
    methods = [build_method(case) for case in CASES if case.method_name == method_name]
    assert methods, f"add a case for {method_name} to VARIANTS in golden_cases.py"
    types = typing.get_type_hints(METHOD_CLASSES[method_name])
    for field in dataclasses.fields(methods[0]):
        options = (False, True) if types[field.name] is bool else typing.get_args(types[field.name])
        missing = set(options) - {getattr(method, field.name) for method in methods}
        assert not missing, f"add cases with {field.name} in {missing} to VARIANTS in golden_cases.py"


def test_every_stored_entry_has_a_case():
    stored = {
        (path.relative_to(VALUES_DIRECTORY).as_posix(), key)
        for path in VALUES_DIRECTORY.rglob("*.json")
        for key in read_entries(path)
    }
    assert not stored - {(case.file_name, case.key) for case in CASES}, "delete these entries"


def find_case(method_name, task_name):
    return next(case for case in CASES if (case.method_name, case.task_name) == (method_name, task_name))


def test_one_percent_change_of_strength_is_a_mismatch():
    case = find_case("map", "supervised")
    values = run_case(case._replace(settings={"strength": 1.01 * case.settings["strength"]}))
    assert measure_deviations(values, read_entry(case)["values"])["log_probs"] > TOLERANCE


@pytest.mark.parametrize("losses", [[[float("nan")]], [[1.0, 1.0]], []])
def test_nan_or_another_shape_is_a_mismatch(losses):
    assert measure_deviations({"losses": losses}, {"losses": [[1.0]]})["losses"] > TOLERANCE


@pytest.fixture
def write_changed_entry(tmp_path):
    """Stores a case in `tmp_path` with a changed loss, and with `offsets` added to its versions."""

    def write_entry(**offsets):
        case = find_case("map", "supervised")
        entry = read_entry(case)
        entry["values"]["losses"][0][0] *= 1 + 2 * TOLERANCE
        entry["versions"] = {kind: n + offsets.get(kind, 0) for kind, n in get_versions(case).items()}
        write_entries(tmp_path / case.file_name, {case.key: entry})
        return case, entry

    return write_entry


@pytest.mark.parametrize(
    ("offsets", "expected_phrases"),
    [
        ({}, ["losses by", "raise the `version`", UPDATE_COMMAND]),
        ({"method": 1}, ["must not decrease"]),
        ({"method": -1, "task": 1}, ["must not decrease"]),
    ],
)
def test_update_refuses_changed_values_without_a_higher_version(
    write_changed_entry, tmp_path, capsys, offsets, expected_phrases
):
    case, entry = write_changed_entry(**offsets)
    assert update_values(tmp_path, case.key) == 1
    assert read_entry(case, tmp_path) == entry
    message = capsys.readouterr().err
    assert all(phrase in message for phrase in [case.key, *expected_phrases]), message


@pytest.mark.parametrize("kind", ["method", "task"])
def test_update_overwrites_values_after_a_version_is_raised(write_changed_entry, tmp_path, kind):
    case, entry = write_changed_entry(**{kind: -1})
    versions, values = get_versions(case), run_case(case)
    assert UPDATE_COMMAND in find_mismatch(case, entry, versions, values)
    assert update_values(tmp_path, case.key) == 0
    assert find_mismatch(case, read_entry(case, tmp_path), versions, values) is None


def test_update_writes_a_missing_case_and_keeps_a_matching_one(tmp_path):
    case = find_case("map", "supervised")
    assert update_values(tmp_path, case.key) == 0
    entry = read_entry(case, tmp_path)
    assert find_mismatch(case, entry, get_versions(case), run_case(case)) is None

    entry["values"]["losses"][0][0] *= 1 + TOLERANCE / 2
    write_entries(tmp_path / case.file_name, {case.key: entry})
    assert update_values(tmp_path, case.key) == 0
    assert read_entry(case, tmp_path) == entry
