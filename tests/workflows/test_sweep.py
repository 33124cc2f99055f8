"""`fsbench sweep`."""

from pathlib import Path

import pandas as pd
import pytest
from scipy import stats

import fsbench as api


def test_a_sweep_varies_settings_around_the_tuned_ones_without_test_data(fsbench):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fsbench_tasks.digits.DigitsData.test_data", None)
        grid = {"method.strength": [0, 1e-3, 1], "task.epochs": [1, 2]}
        runs = api.sweep("map", "digits", grid, seeds=2)
    (tuned,) = api.list_pairs("map", "digits")
    assert set(runs["method.learning_rate"]) == {tuned["settings"]["learning_rate"]}
    (path,) = Path("results/sweeps").glob("*.csv")
    assert {file.suffix for file in path.parent.glob(f"{path.stem}.*")} == {".csv", ".tex", ".svg", ".pdf"}
    table, groups = pd.read_csv(path), runs.groupby(list(grid))["accuracy"]
    assert table["accuracy.mean"].tolist() == pytest.approx(groups.mean().tolist())
    assert table["accuracy.half_width"].tolist() == pytest.approx(
        (stats.t.ppf(0.975, 1) * groups.sem()).tolist()
    )
    assert set(table["scored_on"]) == {"validation"} and groups.mean()[0, 2] > groups.mean()[1, 2]


def test_rows_of_a_sweep_on_test_data_never_enter_the_leaderboard(fsbench, toys):
    line = f"sweep {toys} --method dropout --task blobs --grid method.LAYERS=all,dense --seeds 1 --on test"
    result = fsbench(line)
    assert (
        result.exit_code == 0 and "Do not choose settings" in result.stdout and "dropout *" in result.stdout
    )
    assert fsbench(line).stdout == result.stdout
    fsbench("leaderboard results").assert_input_error("holds no run records")


@pytest.mark.slow
def test_workers_give_the_sweep_of_one_process(fsbench, toys):
    grid, options = {"method.strength": [0.1, 1]}, {"plugins": "toys.py", "seeds": 1}
    serial, parallel = (
        api.sweep(
            "map+dropout",
            "blobs",
            {"method.map.strength": grid["method.strength"]},
            jobs=n,
            out=str(n),
            **options,
        )
        for n in (1, 2)
    )
    assert serial["nll"].tolist() == parallel["nll"].tolist() and serial["nll"].nunique() == 2


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ("--grid method.strenght=1,2", "Did you mean 'method.strength'"),
        ("--grid method.strength=1,-2", "at least 0, got -2"),
        ("--grid method.strength=1,1.0", "twice"),
        ("--grid method.strength=", "1 to 1000 points"),
        ("--grid method.strength=1 --set method.strength=2", "both --set and --grid"),
        ("--grid a=1 --grid b=1 --grid c=1", "one or two settings"),
    ],
)
def test_an_invalid_grid_is_refused_before_training(fsbench, options, phrase):
    fsbench(f"sweep --method map --task digits {options}").assert_input_error(phrase)
    assert not list(Path().rglob("*.json"))
