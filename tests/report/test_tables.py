"""The cells and notes of the tables."""

import shlex
import subprocess
import sys

import pytest
from report.synthetic import (
    EDITED_METHOD_CODE,
    GPU,
    LAPTOP,
    LATER_TIMESTAMP,
    MARKUP_TEXT,
    make_run,
    make_runs,
    make_tuning_fields,
)

from fsbench.records.schema import Trial, TuningRecord
from fsbench.report import overview, tables
from fsbench.report.command import build_command
from fsbench.report.render import print_table
from fsbench.report.statistics import protocols
from fsbench.report.summary import summarize_protocols

REFERENCE_RUNS = make_runs("none", [0.80, 0.81, 0.82])


def build_table(records):
    (summary,) = summarize_protocols(records)
    return tables.build_published_tables(summary)[0]


def get_column(table, heading):
    return {row["Method"]: row[heading] for row in table.rows}


def make_timed_runs(method, seconds, clock="cpu_seconds", **fields):
    return [make_run(method, seed, **{clock: value}, **fields) for seed, value in enumerate(seconds)]


def test_row_matches_hand_computed_cells():
    tuning_fields = make_tuning_fields(
        [(1, 0.9)] * 12, seeds=[7, 8], reruns=12, folds=5, on_edge=["strength"]
    )
    stored = {"examples": 40, "bytes": 1_250_000}
    table = build_table(
        make_runs("none", [0.80, 0.81, 0.82], **make_tuning_fields([(1, 0.8)] * 12))
        + make_runs("ntk", [0.89, 0.91, 0.93], cpu_seconds=5, stored=stored, **tuning_fields)
    )
    assert table.rows[0] == {
        "Method": "ntk",
        "Rank": "1",
        "Accuracy %": "91.00 ± 4.97",
        "Runs": "3",
        "Δ vs none": "+10.00 ± 2.48",
        "NLL": "0.090 ± 0.050",
        "Time vs none": "≈2.5×",
        "Stores": "40 ex., 1.25 MB",
        "Tuning": "12 trials, 36 runs of 5 folds, strength on edge",
    }
    assert table.summary == "ntk leads none by 10.00 points (p = 0.003)."
    assert table.bold_cells == {(0, "Accuracy %")}
    assert "Tuning budgets differ between rows." in table.notes


def test_diverged_failed_and_missing_runs_are_counted():
    records = (
        REFERENCE_RUNS
        + make_runs("a", [0.99, None, 0.99])
        + make_runs("b", [0.9])
        + make_runs("c", [None, None], status="failed")
    )
    table = build_table(records)
    assert get_column(table, "Runs") == {
        "b": "1 + 2 missing",
        "none": "3",
        "a": "2 + 1 diverged",
        "c": "0 + 2 failed + 1 missing",
    }
    assert list(get_column(table, "Accuracy %").values()) == ["90.00", "81.00 ± 2.48", "99.00 ± 0.00 †", "–"]
    assert table.notes[0].startswith("† ")
    (section,) = overview.build_sections(summarize_protocols(records))
    assert (
        get_column(tables.build_overview_table(section), "toy, Accuracy %")["a"]
        == "99.00 ± 0.00 † (n=2 + 1 diverged)"
    )


def test_difference_over_fewer_seeds_shows_its_seed_count():
    table = build_table(make_runs("none", [0.8, None, 0.8]) + make_runs("a", [0.9, 0.1, 0.9]))
    assert get_column(table, "Δ vs none")["a"] == "+10.00 ± 0.00 (n=2) †"


def test_time_is_median_processor_time_on_cpu_and_elapsed_time_on_gpu():
    table = build_table(make_timed_runs("none", [50, 2, 2]) + make_timed_runs("a", [90, 6, 7]))
    assert get_column(table, "Time vs none")["a"] == "≈4×"
    assert "Time: median processor time of a run on CPU (Test CPU, 2 cores)." in table.notes
    table = build_table(
        make_timed_runs("none", [9, 2, 2], "seconds", device=GPU)
        + make_timed_runs("a", [9, 3, 3], "seconds", device=GPU)
    )
    assert get_column(table, "Time vs none")["a"] == "≈1.5×"


@pytest.mark.parametrize(
    "environment_fields", [{"device": LAPTOP, "libraries": {"jax": "9"}}, {"batched": 3}]
)
def test_row_from_another_environment_has_a_rank_but_no_time(environment_fields):
    records = REFERENCE_RUNS + make_runs("mine", [0.89, 0.91, 0.93], **environment_fields)
    table = build_table(records)
    assert get_column(table, "Rank") == {"mine": "1", "none": "2"}
    assert get_column(table, "Time vs none") == {"mine": "–", "none": "1×"}
    assert table.notes[-1].endswith("so not compared: mine.")
    assert get_column(tables.build_result_tables(records)[0], "Seconds") == {"mine": "–", "none": "2.0"}


def test_rerunning_the_reference_gives_each_device_its_own_ratio():
    published = make_timed_runs("none", [2, 2]) + make_timed_runs("a", [4, 4]) + make_timed_runs("b", [8, 8])
    local = make_timed_runs("none", [10, 10], device=LAPTOP, created=LATER_TIMESTAMP) + make_timed_runs(
        "mine", [30, 30], device=LAPTOP
    )
    expected = {"none": "1×", "a": "≈2×", "b": "≈4×", "mine": "≈3× ‡"}
    assert get_column(build_table(published + local), "Time vs none") == expected


@pytest.mark.parametrize(
    ("ratio", "text"),
    [(0.89, "≈1×"), (1.24, "≈1×"), (1.37, "≈1.5×"), (0.123, "≈0.1×"), (4.76, "≈5×"), (137, "≈100×")],
)
def test_time_ratios_are_rounded_to_their_precision(ratio, text):
    table = build_table(make_timed_runs("none", [1]) + make_timed_runs("a", [ratio]))
    assert get_column(table, "Time vs none")["a"] == text


def test_the_time_of_older_code_is_not_shown():
    records = (
        REFERENCE_RUNS
        + make_timed_runs("a", [4, 4])
        + make_timed_runs("a", [9, 9], device=LAPTOP, code=EDITED_METHOD_CODE, created=LATER_TIMESTAMP)
    )
    assert get_column(build_table(records), "Time vs none")["a"] == "–"


def test_labels_distinguish_settings_and_the_tuned_row_is_representative():
    overridden = make_tuning_fields() | {"overridden": True}
    records = make_runs("none", [0.5, 0.5], **make_tuning_fields()) + make_runs("a", [0.6, 0.6])
    records += make_runs("none", [0.9, 0.9, 0.9], settings={"learning_rate": 1.0}, **overridden)
    records += make_runs("kernel", [0.7], settings={"architecture": "fc"}, shown=["architecture"])
    table, others = tables.build_published_tables(*summarize_protocols(records))
    assert get_column(table, "Tuning") == {"none (learning_rate=0.001)": "1 trial, 1 run"}
    assert get_column(others, "Tuning") == {
        "none (learning_rate=1.0)": "1 trial, 1 run, then set by hand",
        "kernel (architecture=fc)": "not tuned",
        "a": "not tuned",
    }
    assert others.summary.startswith("Not ranked: set by hand, or not tuned.")
    assert get_column(others, "Δ vs none")["a"] == "+10.00 ± 0.00"
    assert "The reference is none (learning_rate=0.001)." in table.notes
    (section,) = overview.build_sections(summarize_protocols(records))
    assert overview.get_score_cell(section.summaries[0], "none").sort_key == 0.5


def test_reproducing_a_tuned_row_leaves_it_tuned():
    rerun = make_run(device=LAPTOP, created=LATER_TIMESTAMP, overridden=True)
    assert get_column(build_table([make_run(**make_tuning_fields()), rerun]), "Tuning") == {
        "none": "1 trial, 1 run"
    }
    assert get_column(build_table([rerun]), "Tuning") == {"none": "not tuned, set by hand"}


def test_settings_source_text_does_not_affect_the_tuning_column():
    run = make_run(**make_tuning_fields() | {"settings_source": "own tuning, then set"})
    assert get_column(build_table([run]), "Tuning") == {"none": "1 trial, 1 run"}


def test_tuning_table_shows_winners_and_settings_on_the_range_boundary():
    identity = make_run("a").model_dump(include=TuningRecord.model_fields.keys())
    search = {"changed": {}, "pinned": {}, "space": {}, "rule": "score", "metric": "accuracy", "seeds": [7]}
    search |= {"selections": {}, "final_space": {}, "trial_budget": 2}
    ok, diverged = (Trial(settings={}, status=status, seconds=1) for status in ("ok", "diverged"))
    results = [
        {"winner": {"strength": 9}, "validation": {"accuracy": 0.5}, "on_edge": ["strength"], "trials": [ok]},
        {"winner": None, "validation": {}, "on_edge": [], "trials": [diverged] * 2},
    ]
    table = tables.build_tuning_table([TuningRecord(**identity, **search, **result) for result in results])
    assert [list(row.values()) for row in table.rows] == [
        ["a", "toy", "1", "1 run", "accuracy 50.00%", "strength=9"],
        ["a", "toy", "0 + 2 diverged", "2 runs", "–", "none finished"],
    ]
    assert table.notes == [
        "a on toy: strength=9 is on the edge of its range, so a better value may lie beyond."
    ]


def test_protocols_of_one_task_have_different_titles():
    records = [make_run(), make_run(changed={"epochs": 1}), make_run(data_checksum="e" * 64)]
    assert [table.title for table in tables.build_result_tables(records)] == [
        "toy (supervised) [version 1, data dddddddd, epochs=10, batch_size=128]",
        "toy (supervised) [version 1, data eeeeeeee, epochs=10, batch_size=128]",
        "toy (supervised; changed protocol: task.epochs=1)",
    ]
    (section,) = overview.build_sections(summarize_protocols(records))
    assert len(tables.build_overview_table(section).rows[0]) == 4


def test_a_tasks_own_metric_is_printed_unscaled():
    run = make_run(metric="margin", metrics={"margin": -12.5})
    assert get_column(build_table([run]), "margin") == {"none": "-12.5000"}


def test_reported_values_are_shown_beside_measured_ones_and_not_ranked():
    (summary,) = summarize_protocols(make_runs("ntk", [0.5, 0.5], task="split_mnist"))
    reported = tables.build_reported_table(summary)
    assert get_column(reported, "Accuracy %, reported") == {
        "ewc": "63.1 ± 0.2",
        "si": "98.9",
        "vcl": "97.8 ± 0.0",
        "fromp": "99.0 ± 0.0",
        "frcl": "97.8 ± 0.2",
        "function_l2": "98.4 ± 0.1",
        "ntk": "99.3 ± 0.0",
    }
    assert get_column(reported, "Accuracy %, measured")["ntk"] == "50.00 ± 0.00"
    assert "standard error" in reported.notes[0]
    assert get_column(tables.build_published_tables(summary)[0], "Rank") == {"ntk": "–"}
    assert tables.build_reported_table(summarize_protocols([make_run(task="cifar100_10")])[0]) is None


@pytest.mark.parametrize(
    ("task", "row"),
    [
        ("mixer_cifar100", ["ntk", "85.2 ± 0.1", "90.00", "0.54 ± 0.00", "0.100"]),
        ("cifar10_1000_aug", ["ntk", "170"]),
        ("scop", ["ntk", "0.62 ± 0.05", "0.900", "–"]),
    ],
)
def test_reported_table_covers_mixer_cifar_and_scop(task, row):
    (summary,) = summarize_protocols(
        [make_run("ntk", task=task, metric="auroc50" if task == "scop" else "accuracy")]
    )
    assert row in [list(cells.values()) for cells in tables.build_reported_table(summary).rows]


def test_command_is_shell_quoted():
    fields = {"changed": {"epochs": 2}, "locations": {"fasta": "my data.fa"}, "plugin_files": ["it's.py"] * 2}
    ((row,),) = protocols(make_runs("a", [0.9, None, 0.9], settings={"note": "$(id); `x`"}, **fields))
    assert shlex.split(build_command(row)) == [
        *("fsbench", "run", "--method", "a", "--task", "toy", "--seeds", "3", "--plugin", "it's.py"),
        *("--set", "method.learning_rate=0.001", "--set", "method.note=$(id); `x`"),
        *("--set", "task.epochs=2", "--set", "task.fasta=my data.fa"),
    ]
    assert "'method.note=$(id); `x`'" in build_command(row)


def test_the_terminal_shows_warnings_and_no_control_codes(capsys):
    fields = {"caveat": "Stand-in data.", "locations": {"fasta": "a.fa"}, "changed": {"epochs": 1}}
    print_table(tables.build_result_tables([make_run(MARKUP_TEXT, metric="auroc50", **fields)])[0])
    output = capsys.readouterr().out
    assert all(
        text in output for text in ("Stand-in data.", "task.fasta=a.fa", "task.epochs=1", "0.900", "[b](c)")
    )
    assert "\x1b" not in output


def test_terminal_output_imports_no_slow_libraries():
    script = "import sys, fsbench.report.render, fsbench.report.tables; print(*sys.modules)"
    imported_modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"jax", "pandas", "matplotlib", "seaborn", "jinja2", "scipy.stats"} & set(imported_modules)
