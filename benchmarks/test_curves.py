"""The fraction of a run's processor time that its curves take."""

import time

import pytest

from fsbench.training.curves import CurveRecorder
from fsbench.training.experiment import train_and_evaluate

FIXED_COST = pytest.mark.xfail(reason="the run takes 0.1 s, and each validation score over 1 ms")


@pytest.mark.parametrize("task_name", [pytest.param("digits", marks=FIXED_COST), "mnist_1000", "split_mnist"])
def test_curves_take_under_3_percent_of_a_run(build_run, benchmark, report_result, task_name):
    """`none` has the cheapest steps, and therefore the largest fraction."""
    arguments, recorder = build_run("none", task_name), CurveRecorder()
    train_and_evaluate(*arguments, 0, recorder=CurveRecorder())  # Compiles.
    start_time = time.process_time()
    benchmark.pedantic(train_and_evaluate, (*arguments, 1), {"recorder": recorder}, rounds=1)
    seconds = time.process_time() - start_time
    scored_count = sum(point.validation is not None for point in recorder.points)
    report_result(
        f"{recorder.cpu_seconds / seconds:.2%} of {seconds:.2f} s, "
        f"{len(recorder.points)} points, {scored_count} with a validation score"
    )
    assert recorder.cpu_seconds < 0.03 * seconds
