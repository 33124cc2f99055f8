"""Each study, at a size that takes seconds."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from fsbench_studies.context_size import ContextSize
from fsbench_studies.norm import compute_subset_norm
from fsbench_studies.theorem1 import Theorem1
from fsbench_tasks.mnist import MNIST
from harness import require_data_files
from matplotlib.figure import Figure

pytestmark = pytest.mark.slow


def run_study(fsbench, line):
    result = fsbench(f"study {line}")
    assert result.exit_code == 0, result.stderr
    (csv_path,) = Path("results/studies").glob("*.csv")
    assert csv_path.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
    assert csv_path.with_suffix(".pdf").read_bytes().startswith(b"%PDF")
    return pd.read_csv(csv_path)


def test_theorem_1_gap_decreases_with_width_only_with_the_penalty():
    study = Theorem1(examples=8, strength=0.05, steps=150)
    narrow, wide = (
        np.mean([[r["gap"] for r in study.measure_gaps(w, seed)] for seed in range(2)], axis=0)
        for w in (16, 512)
    )
    assert wide[0] < narrow[0] / 3
    assert wide[0] < 0.15 < wide[1] / 2


def test_theorem_1_writes_its_data(fsbench):
    data = run_study(fsbench, "theorem1 --set widest=8 --set steps=5 --set seeds=2")
    assert list(data["training"]) == ["NTK penalty", "no penalty"] * 2


def test_context_size_runs_each_size_and_is_excluded_from_the_leaderboard(fsbench):
    data = run_study(fsbench, "context_size --set task=digits --set sizes=2 --set seeds=2")
    assert list(data["context_size"]) == [0, 0, 2, 2]
    assert data["accuracy"].min() > 0.9
    fsbench("leaderboard results").assert_input_error("no run records")


def test_context_size_has_no_mean_for_a_size_with_a_diverged_seed():
    data = pd.DataFrame({"context_size": [0, 0, 0, 2, 2, 2], "accuracy": [0.7, 0.8, 0.9, 0.9, 0.9, np.nan]})
    np.testing.assert_allclose(
        ContextSize().summarize(data), [[0, 3, 3, 0.8, 0.1], [2, 3, 2, np.nan, np.nan]]
    )


@pytest.mark.parametrize("diverged_gap", [np.nan, np.inf])
def test_theorem_1_has_no_mean_for_a_width_with_a_diverged_seed(diverged_gap):
    data = pd.DataFrame({"training": "NTK penalty", "width": [8, 8, 16, 16], "gap": [1, 3, 1, diverged_gap]})
    np.testing.assert_array_equal(Theorem1().summarize(data), [[8, 2, 0], [16, diverged_gap, 1]])
    Theorem1().draw(data, figure := Figure())
    assert figure.axes[0].lines[0].get_xydata().tolist() == [[8, 2]]
    assert "diverged runs (1)" in figure.axes[0].get_title()


def test_norm_on_a_subset_is_the_dense_quadratic_form():
    rng = np.random.default_rng(0)
    root, values, subset = rng.normal(size=(6, 20)), rng.normal(size=(6, 3)), np.array([4, 1, 2])
    block = (root @ root.T)[np.ix_(subset, subset)]
    expected = np.sum(values[subset] * np.linalg.solve(block, values[subset]))
    assert compute_subset_norm((root @ root.T)[None], values, subset) == pytest.approx(expected, rel=1e-3)


def test_norm_increases_with_the_context_up_to_that_of_the_whole_sample(fsbench):
    require_data_files(MNIST)
    data = run_study(fsbench, "norm --set examples=10").set_index("kernel")
    norms = [*data.loc["analytic, context set", "norm"], data.loc["analytic, whole sample", "norm"]]
    assert norms == sorted(norms)


def test_cost_times_each_gradient_trained_method_relative_to_map(fsbench):
    line = "cost --set task=digits --set methods=map,ntk,kernel_ntk --set steps=8"
    data = run_study(fsbench, line).set_index("method")
    assert set(data.index) == {"map", "ntk"}
    ratio = data.loc["ntk", "ms_per_step"] / data.loc["map", "ms_per_step"]
    # The CSV file has 6 significant digits.
    assert data["relative_to_map"].to_dict() == pytest.approx({"map": 1, "ntk": ratio}, rel=1e-4)
    assert (data["peak_mb"] > 10).all()


def test_an_invalid_study_or_setting_is_rejected(fsbench):
    fsbench("study norms").assert_input_error("Did you mean 'norm'?")
    fsbench("study norm --set example=5").assert_input_error("study.examples")
    fsbench("study context_size --set sizes=a").assert_input_error("comma-separated integers")
