"""Which records make up a row, after code or inputs have changed."""

import pytest
from report.synthetic import CODE, LAPTOP, LATER_TIMESTAMP, make_run, make_runs

from fsbench.report.statistics import protocols
from fsbench.report.tables import build_result_tables

USER_CODE = CODE.model_copy(update={"method_inputs": "a", "task_inputs": "a"})


def list_rows(records):
    return {
        (r.latest.task, r.latest.method): r.get_values("accuracy")
        for rows in protocols(records)
        for r in rows
    }


def edit(code, **fields):
    return {"code": code.model_copy(update=fields), "created": LATER_TIMESTAMP}


def test_a_users_edit_supersedes_its_method_under_all_settings_and_on_all_tasks():
    old = [make_run("mine", code=USER_CODE, task=task, settings={"strength": 1}) for task in ("toy", "other")]
    records = [*old, make_run(code=USER_CODE), make_run("mine", 0, 0.5, **edit(USER_CODE, method="m2"))]
    assert list_rows(records) == {("toy", "none"): [0.9], ("toy", "mine"): [0.5]}
    assert (
        "Left out: 1 run(s) of mine whose code or inputs have since changed."
        in build_result_tables(records)[0].notes
    )


@pytest.mark.parametrize("field", ["task", "task_inputs"])
def test_a_users_task_has_one_version_in_a_table(field):
    records = [make_run(code=USER_CODE), make_run("map", **edit(USER_CODE, **{field: "b"}))]
    assert list_rows(records) == {("toy", "map"): [0.9]}


def test_reusing_a_run_makes_its_code_current_again():
    first, second = make_runs("mine", [0.8, 0.9], code=USER_CODE)
    records = [second, make_run("mine", 0, 0.1, **edit(USER_CODE, method="m2")), first]
    assert list_rows(records) == {("toy", "mine"): [0.1]}
    assert list_rows([*records, first.model_copy(update={"confirmed": "2027"})]) == {
        ("toy", "mine"): [0.8, 0.9]
    }


def test_built_in_plugins_are_compared_by_version_across_releases_and_by_code_within_one():
    old, edited = make_runs("none", [0.8, 0.9]), edit(CODE, method="m2", task="t2")
    assert list_rows([*old, make_run("none", 2, 0.7, libraries={"fsbench": "9"}, **edited)]) == {
        ("toy", "none"): [0.8, 0.9, 0.7]
    }
    assert list_rows([*old, make_run("none", 2, 0.7, **edited)]) == {("toy", "none"): [0.7]}
    assert len(protocols([*old, make_run("map", **edited)])[0]) == 2


def test_a_diverged_seed_counts_even_if_it_finishes_on_another_device():
    ((row,),) = protocols([make_run(score=None), make_run(device=LAPTOP, created=LATER_TIMESTAMP)])
    assert [run.status for run in row.runs] == ["diverged"]


@pytest.mark.parametrize("fields", [{"device": LAPTOP}, edit(USER_CODE, method_inputs="b"), {}])
def test_a_failure_hides_no_finished_run_of_the_same_code(fields):
    fields = {"code": USER_CODE, "created": LATER_TIMESTAMP} | fields
    records = [make_run(code=USER_CODE), make_run(score=None, status="failed", **fields)]
    assert list_rows(records) == {("toy", "none"): [0.9]}
