"""The data of each figure."""

import re

import pytest
from report.synthetic import LAPTOP, make_run, make_runs, make_tuning_fields

from fsbench.report.charts import build_size_chart, build_task_charts, group_families
from fsbench.report.figures import draw_charts
from fsbench.report.summary import summarize_protocols


def build_chart(kind, records):
    (summary,) = summarize_protocols(records)
    return next(chart for chart in build_task_charts(summary) if chart.kind == kind)


def get_points(chart):
    return {series.label: [pytest.approx(tuple(point)) for point in series.points] for series in chart.series}


def make_sized_runs(name, size, scores=(0.5,), **fields):
    return make_runs("a", scores, task=name, task_settings={"size": size, "epochs": 1000 // size}, **fields)


def test_families_group_tasks_that_differ_only_in_size():
    records = (
        make_sized_runs("cifar10_100", 100)
        + make_sized_runs("cifar10_10", 10, data_checksum="e" * 64)
        + make_sized_runs("cifar10_20", 20)
    )
    records += (
        make_sized_runs("cifar10_10_aug", 10)
        + make_sized_runs("cifar10_100_aug", 100)
        + make_sized_runs("alone_10", 10)
    )
    records += make_sized_runs("cifar10_50", 50, changed={"batch_size": 1}) + make_sized_runs(
        "cifar10_30", 30, task_version=2
    )
    assert [
        [member.task for member in family] for family in group_families(summarize_protocols(records))
    ] == [
        ["cifar10_10", "cifar10_20", "cifar10_100"],
        ["cifar10_10_aug", "cifar10_100_aug"],
    ]


def test_size_chart_points_and_notes():
    records = make_sized_runs("d_10", 10, [0.4, 0.5, 0.6]) + make_sized_runs(
        "d_100", 100, [0.9, None], caveat="Few epochs."
    )
    records += make_sized_runs("d_50", 50) + make_sized_runs("d_50", 50, data_checksum="e" * 64)
    chart = build_size_chart(*group_families(summarize_protocols(records)))
    assert get_points(chart) == {"a †": [(10, 50, 24.841377), (100, 90, None)]}
    assert chart.notes[1:] == [
        "† a at 100: n=1 + 1 diverged.",
        "d_100. Caveat: Few epochs.",
        "Not drawn, having several protocols: d_50.",
    ]


def test_stages_chart_averages_the_trained_stages():
    matrix = [[1.0, None, None], [0.8, 0.9, None], [0.5, 0.7, 0.9]]
    chart = build_chart("stages", [make_run(stages=3, accuracy_matrix=matrix)])
    assert get_points(chart) == {"none": [(1, 100, None), (2, 85, None), (3, 70, None)]}


def test_cost_chart_omits_other_devices():
    chart = build_chart(
        "cost", [make_run(), make_run("a", score=0.95, cpu_seconds=7), make_run("mine", device=LAPTOP)]
    )
    assert get_points(chart) == {"a": [(7, 95, None)], "none": [(2, 90, None)]}
    assert chart.x_label == "Median processor time of a run (s)"
    assert chart.notes[-1] == "Not drawn, having no comparable time: mine."


def test_strength_chart_uses_validation_scores():
    history = [(10, 0.7), (1000, None), (0.1, 0.8), (0, 0.6)]
    chart = build_chart(
        "strength",
        [
            make_run("a", **make_tuning_fields(history)),
            make_run(**make_tuning_fields([(None, 0.5)])),
            make_run("b"),
        ],
    )
    assert get_points(chart) == {"a": [(0.1, 80, None), (10, 70, None)]}
    assert chart.y_label == "Accuracy % (validation)"
    assert chart.notes[-1] == "Not drawn (diverged, failed or at zero strength): a 2 trials."


def test_each_method_has_a_colour_of_its_own_in_all_figures():
    first, second = [f"m{i:02}" for i in range(0, 22, 2)], [f"m{i:02}" for i in range(1, 20, 2)] + ["m00"]
    charts = [build_chart("cost", [make_run(name) for name in ["none", *names]]) for names in (first, second)]
    colours = [set(re.findall(r"<use [^>]*fill: (#\w{6})", drawing.svg)) for drawing in draw_charts(charts)]
    assert [len(chart_colours) for chart_colours in colours] == [12, 12]
    assert len(colours[0] & colours[1]) == 2


def test_every_searched_setting_has_a_sensitivity_chart():
    columns = {"radius": [0.1, 10.0], "kernel": ["full", "trace"]}
    records = [make_run("a", **make_tuning_fields([(None, 0.7), (None, 0.8)], trial_settings=columns))]
    _, kernel, radius = build_task_charts(*summarize_protocols(records))
    assert (get_points(radius), radius.x_scale) == ({"a": [(0.1, 70, None), (10, 80, None)]}, "log")
    assert (kernel.kind, kernel.x_ticks) == ("setting-kernel", {0: "full", 1: "trace"})
